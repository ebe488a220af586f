"""Opening a file with FFmpeg, with no access to other files or the network."""

import bisect
import contextlib
import io
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from smallobjdb.errors import UnreadableError
from smallobjdb.media.file_access import describe_file_error, open_file
from smallobjdb.media.streams.segments import FileExtent

# The allowed demuxers. Others would interpret playlists, scripts and plain text as video.
_CONTAINERS = "mpegts mpeg mov matroska avi mxf flv live_flv asf ogg wtv rm ivr dv gxf lxf nut nsv nuv ty pva dhav ifv"
_ELEMENTARY = "h261 h263 h264 hevc vvc mpegvideo m4v vc1 av1 obu ivf dirac dnxhd cavsvideo mjpeg mpjpeg yuv4mpegpipe"
_OPTIONS = {
    # FFmpeg reads through a Python file that is already open, and may open nothing itself.
    "protocol_whitelist": "none",
    "format_whitelist": ",".join(f"{_CONTAINERS} {_ELEMENTARY}".split()),
    "probesize": "50000000",  # A full multiplex exceeds the default before every programme has a key frame.
}
_BUFFER_BYTES = 1 << 18


class _FileWindow(io.RawIOBase):
    """A byte range of a file as a nameless file object. Its size is fixed even if the file grows."""

    def __init__(self, file: BinaryIO, first: int = 0, end: int | None = None) -> None:
        self._file, self._first_byte, self._position = file, first, 0
        self._size = (file.seek(0, os.SEEK_END) if end is None else end) - first

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int = -1, /) -> bytes:
        if not 0 <= self._position < self._size:
            return b""
        self._file.seek(self._first_byte + self._position)
        data = self._file.read(min(size, self._size - self._position))
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = offset + {os.SEEK_CUR: self._position, os.SEEK_END: self._size}.get(whence, 0)
        return self._position


class _Concatenation(_FileWindow):
    """Extents of several files, as one file. Only one of them is open at a time."""

    def __init__(self, extents: Sequence[FileExtent]) -> None:
        self._extents, self._ends = extents, list(itertools.accumulate(extent.size for extent in extents))
        self._position, self._size = 0, self._ends[-1]
        self._file, self._path = io.BytesIO(), Path()

    def read(self, size: int = -1, /) -> bytes:
        if not 0 <= self._position < self._size:
            return b""
        index = bisect.bisect(self._ends, self._position)
        extent, remaining = self._extents[index], self._ends[index] - self._position
        if extent.path != self._path:
            self._file.close()
            self._file, self._path = open_file(extent.path), extent.path
        self._file.seek(extent.first_byte + extent.size - remaining)
        data = self._file.read(min(size, remaining))
        self._position += len(data)
        return data

    def close(self) -> None:
        self._file.close()


def _open_window(window: _FileWindow, demuxer: str | None, options: dict[str, str]) -> InputContainer:
    return av.open(window, "r", demuxer, container_options=options, buffer_size=_BUFFER_BYTES)


def probe_format(file: BinaryIO) -> str | None:
    """FFmpeg's format name, or None if the format is not allowed or the file has no video."""
    try:
        with _open_window(_FileWindow(file), None, _OPTIONS | {"probesize": "5000000"}) as container:
            has_size = any(stream.codec_context and stream.codec_context.width for stream in container.streams.video)
            return container.format.name if has_size or container.format.name in _CONTAINERS.split() else None
    except av.FFmpegError, OSError:
        return None
    finally:
        file.seek(0)


@contextlib.contextmanager
def open_container(
    path: Path, demuxer: str | None = None, first_byte: int = 0, end_byte: int | None = None
) -> Iterator[InputContainer]:
    """The file, or a range of its bytes. FFmpeg chooses the demuxer from the content unless one is given."""
    with open_file(path) as file, _open_video(_FileWindow(file, first_byte, end_byte), demuxer) as container:
        yield container


@contextlib.contextmanager
def open_extents(extents: Sequence[FileExtent]) -> Iterator[InputContainer]:
    """The concatenation of bounded extents, as one container."""
    with _Concatenation(extents) as window, _open_video(window, None) as container:
        yield container


def _open_video(window: _FileWindow, demuxer: str | None) -> InputContainer:
    try:
        container = _open_window(window, demuxer, dict(_OPTIONS))
        if not container.streams.video and container.format.name in ("mpeg", "flv"):
            container.close()  # These formats declare no streams, and the default probe misses video that starts late.
            window.seek(0)
            container = _open_window(window, demuxer, _OPTIONS | {"analyzeduration": "1e10"})
    except av.FFmpegError as error:
        raise UnreadableError(f"the video is damaged or unfinished ({describe_file_error(error)})") from None
    except OSError as error:
        raise UnreadableError(describe_file_error(error)) from None
    return container


def list_video_streams(container: InputContainer) -> list[VideoStream]:
    """The video streams, excluding cover art and chapter thumbnails."""
    artwork = av.stream.Disposition.attached_pic | av.stream.Disposition.timed_thumbnails
    return [stream for stream in container.streams.video if not stream.disposition & artwork]
