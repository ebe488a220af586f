"""Detecting a file's type from its content, because extensions are unreliable."""

import contextlib
import io
import re
from enum import Enum, auto
from pathlib import Path
from typing import BinaryIO

from smallobjdb.errors import UnreadableError
from smallobjdb.media.file_access import describe_file_error, open_file


class FileType(Enum):
    PICTURE = auto()
    ANIMATION = auto()
    """An animated GIF, PNG, WebP or AVIF, which Pillow decodes."""
    MOTION_JPEG = auto()
    TRANSPORT_STREAM = auto()
    PLAYLIST = auto()
    """An HLS playlist or a DASH manifest."""
    VIDEO = auto()
    """Any other container or elementary stream that FFmpeg may read."""


VIDEO_FILE_TYPES = frozenset(FileType) - {FileType.PICTURE}

CAMERA_RAW = "it is a camera raw file, which cannot be read; convert it to JPEG or TIFF"
RAW_SUFFIXES = "dng|cr[23w]|nef|nrw|arw|sr[2fw]|raf|orf|rw[2l]|pef|x3f|3fr|fff|iiq|erf|dcr|kdc|mef|mos|mrw"


class UnsupportedError(UnreadableError):
    """The file has a recognised picture or video format that cannot be decoded."""


def _compile_signatures(patterns: dict[str, bytes]) -> dict[str, re.Pattern[bytes]]:
    return {name: re.compile(pattern, re.DOTALL) for name, pattern in patterns.items()}


# Keyed by the Pillow decoder to use. AVIF precedes HEIF, because it may carry a HEIF brand.
_PICTURE_SIGNATURES = _compile_signatures(
    {
        "JPEG": rb"\xff\xd8\xff",
        "TIFF": rb"II[*+]\0|MM\0[*+]",
        "PNG": rb"\x89PNG",
        "GIF": rb"GIF8[79]a",
        "WEBP": rb"RIFF....WEBP",
        "BMP": rb"BM.{13}\0\0\0",
        "PPM": rb"P[1-6]\s+[\d#]",
        "JPEG2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
        "AVIF": rb"....ftyp(....){0,5}avi[fs]",
        "HEIF": rb"....ftyp(hei[cxms]|hev[cxms]|mif1|msf1)",
    }
)
# Keyed by error message. The `tiff` module detects raw files that are plain TIFF.
_UNSUPPORTED_SIGNATURES = _compile_signatures(
    {
        CAMERA_RAW: rb"II\*\0....(CR|IIII)|....ftypcrx |IIR[OS]|MMOR|IIU\0|FUJIFILM|FOVb|\0MRM|II....HEAPCCDR",
        "it is a PDF, which cannot be read; export its pages as pictures": rb"%PDF-",
        "it is PostScript, which cannot be read; export it as a picture": rb"%!PS|\xc5\xd0\xd3\xc6",
        "it is a Photoshop document, which cannot be read; export it as a picture": rb"8BPS",
        "it is JPEG XL, which cannot be read; convert it to JPEG or TIFF": rb"\0\0\0\x0cJXL |\xff\x0a",
    }
)
# Common containers are matched by signature, so that a damaged one is still a video. FFmpeg probes the rest.
_CONTAINER_SIGNATURE = re.compile(
    rb"\0...(ftyp|wide|free|skip)|....(moov|mdat)|\x1a\x45\xdf\xa3|RIFF....AVI|\x06\x0e\x2b\x34|\0\0\x01\xba|FLV\x01"
    rb"|\x30\x26\xb2\x75|OggS|\x1f\x07\0[\x3f\xbf]|YUV4MPEG2|\xb7\xd8\x00\x20",
    re.DOTALL,
)
# A transport stream has no signature, as a capture starts anywhere. It has a sync byte every 188, 192 or 204 bytes.
PACKET_RUN = re.compile(rb"G(?!GG)(?:(?:.{187}G){7}|(?:.{191}G){7}|(?:.{203}G){7})", re.DOTALL)
MEDIA_SEGMENT = re.compile(rb"\0...(styp|sidx|moof|emsg|prft)", re.DOTALL)
# A playlist refers to other files, so its suffix must match too. That excludes uploads and renamed files.
PLAYLIST_SUFFIXES = (".m3u8", ".m3u", ".mpd")
_PLAYLIST_SIGNATURE = re.compile(rb"(\xef\xbb\xbf)?\s*(#EXTM3U.*#EXT-X-|(<.*)?<(\w+:)?MPD\b)", re.DOTALL)
_NEXT_JPEG = re.compile(rb"\xff\xd9\0*(?=\xff\xd8\xff)")

_HEADER_BYTES = 4096
_MAX_RUN_IN_BYTES = 66_000  # An MXF file or a recorder may put up to 64 KB of its own before the video.
_MAX_MOTION_JPEG_FRAME_BYTES = 4 << 20


def detect_picture_format(file: BinaryIO) -> str | None:
    """Pillow's name for the format of a picture file or an animation."""
    header = _read_header(file, _HEADER_BYTES)
    for cause, signature in _UNSUPPORTED_SIGNATURES.items():
        if signature.match(header):
            raise UnsupportedError(cause)
    name = next((name for name, signature in _PICTURE_SIGNATURES.items() if signature.match(header)), None)
    if name == "TIFF" and re.search(rf"\.({RAW_SUFFIXES})$", _get_file_name(file)):
        raise UnsupportedError(CAMERA_RAW)
    return name


def detect_file_type(file: BinaryIO) -> FileType:
    """Leaves the file at its start."""
    name, header = detect_picture_format(file), _read_header(file, _HEADER_BYTES)
    if name == "JPEG":
        return FileType.MOTION_JPEG if _is_motion_jpeg(file, header) else FileType.PICTURE
    if name:
        return FileType.ANIMATION if _is_animated(file, name) else FileType.PICTURE
    if _CONTAINER_SIGNATURE.match(header):
        return FileType.VIDEO
    if _get_file_name(file).endswith(PLAYLIST_SUFFIXES) and _PLAYLIST_SIGNATURE.match(header):
        return FileType.PLAYLIST
    if MEDIA_SEGMENT.match(header):
        raise UnsupportedError(
            "it is a stream segment with no initialisation file; ingest the playlist that lists both"
        )
    header = _read_header(file, _MAX_RUN_IN_BYTES)
    if PACKET_RUN.search(header):
        return FileType.TRANSPORT_STREAM
    if b"\0" in header:  # Skip the probe for text, so that sidecars do not load FFmpeg.
        from smallobjdb.media.containers import probe_format

        if name := probe_format(file):
            return FileType.TRANSPORT_STREAM if name == "mpegts" else FileType.VIDEO
    raise UnreadableError("it is not a picture or video in a known format" if header else "it is empty")


def try_detect_file_type(path: Path) -> FileType | None:
    """The file's kind, or None if it is unreadable."""
    with contextlib.suppress(UnreadableError), open_file(path) as file:
        return detect_file_type(file)
    return None


def is_video(path: Path) -> bool:
    """Whether the file has timed frames. Animations count."""
    return try_detect_file_type(path) in VIDEO_FILE_TYPES


def is_playlist(path: Path) -> bool:
    return path.name.lower().endswith(PLAYLIST_SUFFIXES) and try_detect_file_type(path) is FileType.PLAYLIST


def is_picture(path: Path) -> bool:
    """Whether `read_picture` accepts the file. It reads the first frame of an animation."""
    return try_detect_file_type(path) in (FileType.PICTURE, FileType.ANIMATION, FileType.MOTION_JPEG)


def _get_file_name(file: BinaryIO) -> str:
    return str(getattr(file, "name", "")).lower()


def _read_header(file: BinaryIO, size: int) -> bytes:
    try:
        file.seek(0)
        header = file.read(size)
        file.seek(0)
    except OSError as error:
        raise UnreadableError(describe_file_error(error)) from None
    return header


def _is_animated(file: BinaryIO, name: str) -> bool:
    if name not in ("GIF", "PNG", "WEBP", "AVIF"):
        return False
    from PIL import Image

    try:
        return bool(getattr(Image.open(file, formats=[name]), "is_animated", False))
    except Exception:  # The decoder reports the error later.
        return False
    finally:
        file.seek(0)


def _is_motion_jpeg(file: BinaryIO, header: bytes) -> bool:
    """Whether a JPEG is followed by another of the same size that is not an MPO view or depth map."""
    if b"Exif\0" in header[:64] and not _get_file_name(file).endswith((".mjpeg", ".mjpg")):
        return False
    data = _read_header(file, _MAX_MOTION_JPEG_FRAME_BYTES)
    if not (boundary := _NEXT_JPEG.search(data)):
        return False
    from PIL import Image

    try:
        first, second = (Image.open(io.BytesIO(data[offset:]), formats=["JPEG"]) for offset in (0, boundary.end()))
    except Exception:
        return False
    return first.size == second.size and "mp" not in first.info
