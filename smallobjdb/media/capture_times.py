"""A file's capture time, from its metadata: XMP sidecar, EXIF, container tags or broadcast clock."""

import contextlib
import io
import itertools
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree
from zoneinfo import ZoneInfo

from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

from smallobjdb.errors import Error
from smallobjdb.media import pictures
from smallobjdb.media.file_access import open_file
from smallobjdb.media.file_types import FileType, detect_file_type, detect_picture_format
from smallobjdb.media.time_parsing import parse_time

TimeSource = Literal["sidecar", "exif", "container", "broadcast"]

# Capture time, then scan time. The plain DateTime tag is only the modification time.
_EXIF_TIMES = (
    (Tag.DateTimeOriginal, Tag.SubsecTimeOriginal, Tag.OffsetTimeOriginal),
    (Tag.DateTimeDigitized, Tag.SubsecTimeDigitized, Tag.OffsetTimeDigitized),
)
_XMP_TIMES = [
    re.compile(rf"""{name}(?:=["']|>)([^"'<]+)""".encode())
    for name in ("exif:DateTimeOriginal", "photoshop:DateCreated", "xmp:CreateDate")
]
_SIDECAR_PROPERTIES = (
    "{http://ns.adobe.com/exif/1.0/}DateTimeOriginal",
    "{http://ns.adobe.com/photoshop/1.0/}DateCreated",
    "{http://ns.adobe.com/xap/1.0/}CreateDate",
)
_RDF = "{http://www.w3.org/1999/02/22-rdf-syntax-ns#}"
_XMP_DATE = re.compile(r"(\d{4})(?:[-:](\d\d)(?:[-:](\d\d)([T ]\d\d:\d\d.*)?)?)?")
_MAX_SIDECAR_BYTES = 16 << 20
# Apple's tag survives editing and has an offset. MXF calls the time at which it was written a modification date.
_CONTAINER_TIMES = ("com.apple.quicktime.creationdate", "creation_time", "wm/wmrvencodetime", "modification_date")
_HAS_TIME_OF_DAY = re.compile(r"\d[T ]\d\d:\d\d")
# The epochs of QuickTime, Unix, DOS, many cameras and Matroska.
_UNSET_CLOCK = re.compile(r"(1904|1970|1980|2000|2001)\D01\D01\D00:")
_MIN_YEAR = "1826"
_DV_RECORDING_TIME = re.compile(rb"\x62.(...)\x63.(...)", re.DOTALL)


def read_capture_time(source: Path | bytes, zone: ZoneInfo) -> tuple[float, TimeSource] | None:
    """Return (Unix seconds, their source), or None. For a video this is the time at offset 0.

    An XMP sidecar takes precedence. A time with no offset is interpreted in `zone`. An unset, corrupt or ambiguous time
    is ignored.
    """
    text, origin = "", None
    with contextlib.suppress(Error, OSError, ValueError):  # FFmpeg's errors are among the last two.
        text, origin = next(
            (candidate for candidate in _iterate_time_candidates(source) if _is_plausible(candidate[0])), ("", None)
        )
    # A sidecar that only repeats the file's time may have dropped its offset or its time of day.
    sidecar_date = _read_sidecar_date(source) if isinstance(source, Path) else None
    if sidecar_date and not re.sub(r"\D", "", text).startswith(re.sub(r"\.0+$|\D", "", sidecar_date[0])):
        year, month, day, time_of_day = sidecar_date.groups()
        text, origin = f"{year}-{month or '01'}-{day or '01'}{time_of_day or ''}", "sidecar"
    with contextlib.suppress(Error):
        return origin and (parse_time(text, zone), origin)
    return None


def find_sidecars(path: Path) -> list[Path]:
    """Return the existing XMP sidecars of `path`, with `a.jpg.xmp` before `a.xmp`."""
    candidates = (path.with_name(name + suffix) for name in (path.name, path.stem) for suffix in (".xmp", ".XMP"))
    return [candidate for candidate in candidates if candidate.is_file()]


def _is_plausible(text: str) -> bool:
    return bool(_HAS_TIME_OF_DAY.search(text)) and text >= _MIN_YEAR and not _UNSET_CLOCK.match(text)


def _read_sidecar_date(path: Path) -> re.Match[str] | None:
    """Return the date of capture from the first well-formed sidecar that has one. It may be only a year or a month."""
    for sidecar in find_sidecars(path):
        with (
            contextlib.suppress(Error, OSError, ValueError, LookupError, ElementTree.ParseError),
            open_file(sidecar) as file,
        ):
            root = ElementTree.fromstring(file.read(_MAX_SIDECAR_BYTES).lstrip())
            descriptions = [description for graph in root.iter(f"{_RDF}RDF") for description in graph]
            for name, description in itertools.product(_SIDECAR_PROPERTIES, descriptions):
                text = (description.get(name) or description.findtext(name) or "").strip()
                if (date := _XMP_DATE.fullmatch(text)) and text >= _MIN_YEAR and not _UNSET_CLOCK.match(text):
                    return date
    return None


def _iterate_time_candidates(source: Path | bytes) -> Iterator[tuple[str, TimeSource]]:
    """Yield (text, source) in order of preference."""
    with io.BytesIO(source) if isinstance(source, bytes) else open_file(source) as file:
        kind = FileType.PICTURE if detect_picture_format(file) else detect_file_type(file)
    if kind is FileType.PICTURE:
        yield from ((text, "exif") for text in _read_picture_times(source))
    elif isinstance(source, Path) and kind is FileType.TRANSPORT_STREAM:
        yield from ((text, "broadcast") for text in _read_broadcast_times(source))
    elif isinstance(source, Path):
        yield from ((text, "container") for text in _read_container_times(source))


def _read_picture_times(source: Path | bytes) -> Iterator[str]:
    with pictures.open_picture(source) as image:
        # Pillow would decode a whole PNG to search for trailing EXIF.
        exif = {} if image.format == "PNG" and "exif" not in image.info else image.getexif().get_ifd(IFD.Exif)
        xmp = image.info.get("xmp") or b""
    for tags in _EXIF_TIMES:
        time, fraction, offset = (str(exif.get(tag, "")).strip("\0 :") for tag in tags)
        offset = offset or str(exif.get(Tag.OffsetTime, "")).strip("\0 :")
        yield time + (f".{fraction}" if fraction.isdigit() else "") + offset
    for pattern in _XMP_TIMES:
        if match := pattern.search(xmp if isinstance(xmp, bytes) else str(xmp).encode()):
            yield match[1].decode(errors="replace")


def _read_broadcast_times(path: Path) -> Iterator[str]:
    from smallobjdb.media.transport.layout import read_layout

    layout = read_layout(path, until=0)
    if layout.clock.wall_time is not None:
        timestamp = datetime.fromtimestamp(round(layout.clock.wall_time), UTC)
        yield (timestamp.replace(tzinfo=None) if layout.local_time else timestamp).isoformat()


def _read_container_times(path: Path) -> Iterator[str]:
    from smallobjdb.media.containers import list_video_streams, open_container

    with open_container(path) as container:
        streams = list_video_streams(container)[:1]
        for metadata in container.metadata, *(stream.metadata for stream in streams):
            tags = {name.lower(): value for name, value in metadata.items()}
            yield from (tags[name] for name in _CONTAINER_TIMES if name in tags)
        # A capture of a DV tape has the camcorder's clock in each frame, which FFmpeg does not read.
        for stream in streams:
            if stream.codec_context and stream.codec_context.name == "dvvideo":
                yield from _read_dv_times(bytes(next(container.demux(stream))))


def _read_dv_times(frame: bytes) -> Iterator[str]:
    """Blocks 3 to 5 of a DV frame hold packs of five bytes, two of which give the date and the time (IEC 61834-4)."""
    packs = b"".join(frame[80 * block + 3 : 80 * block + 78] for block in (3, 4, 5))
    for match in _DV_RECORDING_TIME.finditer(packs):
        digits = [
            f"{byte & mask:02x}" for byte, mask in zip(match[1] + match[2], b"\x3f\x1f\xff\x7f\x7f\x3f", strict=True)
        ]
        day, month, year, second, minute, hour = digits
        if match.start() % 5 == 0 and "".join(digits).isdigit():
            yield f"{19 if year >= '70' else 20}{year}-{month}-{day} {hour}:{minute}:{second}"
