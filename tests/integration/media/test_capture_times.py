"""A capture time is read from metadata only if it is valid."""

from zoneinfo import ZoneInfo

import av
import pytest
from PIL import Image
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

from smallobjdb.media.capture_times import read_capture_time
from smallobjdb.media.time_parsing import format_time
from tests.support.picture_variants import encode_with_pillow

PARIS = ZoneInfo("Europe/Paris")
CAPTURE_TAGS = {Tag.DateTimeOriginal: "2024:12:24 18:00:00"}


def read_formatted_time(source):
    time = read_capture_time(source, PARIS)
    return time and (format_time(time[0], PARIS), time[1])


def encode_photo(tags, image_format="JPEG", **options):
    exif = Image.Exif()
    exif[Tag.DateTime] = "2026:01:01 12:00:00"
    exif[IFD.Exif] = tags
    return encode_with_pillow(Image.new("RGB", (16, 16)), image_format, exif=exif.tobytes(), **options)


def write_tagged_video(path, muxer, codec, tags, **options):
    with av.open(path, "w", muxer, container_options=options) as container:
        container.metadata.update(tags)
        stream = container.add_stream(codec, 25, width=720, height=576, pix_fmt="yuv420p")
        for _ in range(5):
            container.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (720, 576)))))
        container.mux(stream.encode(None))
    return path


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
def test_photo_time_comes_from_exif(image_format):
    assert read_formatted_time(encode_photo(CAPTURE_TAGS | {Tag.OffsetTimeOriginal: "-05:00"}, image_format)) == (
        "2024-12-25T00:00:00+01:00",
        "exif",
    )


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        (CAPTURE_TAGS, "2024-12-24T18:00:00+01:00"),
        (
            CAPTURE_TAGS | {Tag.SubsecTimeOriginal: "25", Tag.OffsetTimeOriginal: "   :  "},
            "2024-12-24T18:00:00.250+01:00",
        ),
        (
            {Tag.DateTimeOriginal: "    :  :     :  :  ", Tag.DateTimeDigitized: "2024:07:01 09:00:00"},
            "2024-07-01T09:00:00+02:00",
        ),
        ({Tag.DateTimeOriginal: "0000:00:00 00:00:00"}, None),
        ({Tag.DateTimeOriginal: "1970:01:01 00:00:07"}, None),
        ({Tag.DateTimeOriginal: "2026:10:25 02:30:00"}, None),
        ({Tag.ExifVersion: b"0232"}, None),
    ],
    ids=["local", "fraction", "scanned", "blank", "never set", "repeated hour", "only edited"],
)
def test_exif_variants_are_parsed_or_ignored(tags, expected):
    assert read_formatted_time(encode_photo(tags)) == (expected and (expected, "exif"))


def test_xmp_is_the_fallback_for_exif():
    xmp = b'<rdf:Description photoshop:DateCreated="1987-05-04T10:00:00Z"/>'
    assert read_formatted_time(encode_photo({Tag.ExifVersion: b"0232"}, xmp=xmp)) == (
        "1987-05-04T12:00:00+02:00",
        "exif",
    )


@pytest.mark.parametrize(
    ("muxer", "tags"),
    [
        *[(muxer, {"creation_time": "2024-12-25T09:00:00Z"}) for muxer in ("mp4", "matroska", "mxf")],
        (
            "mov",
            {"creation_time": "2025-06-01T00:00:00Z", "com.apple.quicktime.creationdate": "2024-12-25T04:00:00-0500"},
        ),
    ],
)
def test_video_time_comes_from_container_tags(tmp_path, muxer, tags):
    options = {"movflags": "use_metadata_tags"} if muxer == "mov" else {}
    assert read_formatted_time(write_tagged_video(tmp_path / "plain", muxer, "mpeg2video", {})) is None
    path = write_tagged_video(tmp_path / "dated", muxer, "mpeg2video", tags, **options)
    assert read_formatted_time(path) == ("2024-12-25T10:00:00+01:00", "container")


def test_dv_time_comes_from_the_camcorder_clock(tmp_path):
    path = write_tagged_video(tmp_path / "tape", "dv", "dvvideo", {"creation_time": "1999-12-25T09:00:05Z"})
    assert read_formatted_time(path) == ("1999-12-25T09:00:05+01:00", "container")


def test_unreadable_file_has_no_time(tmp_path):
    assert (
        read_formatted_time(tmp_path / "gone.jpg")
        is read_formatted_time(b"\xff\xd8\xff")
        is read_formatted_time(b"words")
        is None
    )
