"""The date in an XMP sidecar takes precedence over the file's metadata."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from PIL import ExifTags, Image

from smallobjdb.media.capture_times import read_capture_time

EXIF_TIME = "2025-05-06T07:08:09+09:00"
TEMPLATE = """<?xpacket begin="" id="W5M0MpCehiHzreSzNTczkc9d"?><x:xmpmeta xmlns:x="adobe:ns:meta/">
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"><rdf:Description xmlns:e="http://ns.adobe.com/exif/1.0/"
xmlns:p="http://ns.adobe.com/photoshop/1.0/" xmlns:xap="http://ns.adobe.com/xap/1.0/" {}</rdf:Description></rdf:RDF>
</x:xmpmeta><?xpacket end="w"?>"""


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jpg.xmp", 'e:DateTimeOriginal="1998-07-10T14:00:00">', "1998-07-10T14:00Z"),
        ("a.xmp", "><p:DateCreated>1998-07-10T14:00+02:00</p:DateCreated>", "1998-07-10T12:00Z"),
        ("a.XMP", 'xap:CreateDate="2024-01-02T03:04" p:DateCreated="1998-07">', "1998-07-01T00:00Z"),
        ("a.xmp", 'e:DateTimeOriginal="1998:07:10 14:00:00.000">', "1998-07-10T14:00Z"),
        ("a.xmp", 'e:DateTimeOriginal="2025:05:06 07:08:09.000">', EXIF_TIME),
        ("a.xmp", 'xap:ModifyDate="1998-07-10T14:00:00" e:DateTimeOriginal="0000-00-00">', EXIF_TIME),
        ("a.xmp", "malformed", EXIF_TIME),
        ("b.xmp", 'e:DateTimeOriginal="1998-07-10T14:00:00">', EXIF_TIME),
    ],
)
def test_sidecar_date_overrides_exif(tmp_path, name, content, expected):
    exif = Image.Exif()
    tags = {ExifTags.Base.DateTimeOriginal: "2025:05:06 07:08:09", ExifTags.Base.OffsetTimeOriginal: "+09:00"}
    exif.get_ifd(ExifTags.IFD.Exif).update(tags)
    Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg", exif=exif)
    (tmp_path / name).write_text(TEMPLATE.format(content))
    source = "exif" if expected == EXIF_TIME else "sidecar"
    assert read_capture_time(tmp_path / "a.jpg", ZoneInfo("UTC")) == (
        datetime.fromisoformat(expected).timestamp(),
        source,
    )
