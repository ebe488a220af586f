"""The records that every segmented format is parsed into, and the rule for which files a playlist may refer to."""

import functools
import os
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from smallobjdb.errors import UnreadableError
from smallobjdb.media.file_access import describe_file_error, open_file

MAX_PLAYLIST_BYTES = 64 << 20
MAX_SEGMENT_COUNT = 1_000_000  # 23 days of 2-second segments.

ENCRYPTED = "the stream is encrypted"
REMOTE = "the playlist refers to URLs, which are never opened; download the stream first"
OUTSIDE = "the playlist refers to files outside its own directory, which are never opened"
MISSING = "the segment files are missing"
NO_INITIALISATION = "the segments have no initialisation file (such as init.mp4)"


class FileExtent(NamedTuple):
    """A byte range of a file. `end_byte` None means the end of the file."""

    path: Path
    first_byte: int = 0
    end_byte: int | None = None

    @property
    def size(self) -> int:
        assert self.end_byte is not None
        return self.end_byte - self.first_byte


@dataclass(frozen=True, slots=True)
class MediaSegment:
    sequence: int
    extent: FileExtent | None
    """None if its URI may not be opened."""
    initialisation: FileExtent | None
    start: float
    """Seconds from the start of the playlist."""
    duration: float
    is_discontinuous: bool = False
    """Its timestamps or codec parameters do not continue those of the previous segment."""
    error: str | None = None
    """Why it cannot be read."""

    @property
    def end(self) -> float:
        return self.start + self.duration


@dataclass
class Playlist:
    video: list[MediaSegment]
    audio: list[MediaSegment] = field(default_factory=list)
    """Empty if the audio is multiplexed with the video."""
    date: float | None = None
    """Unix time of the playlist's second 0."""
    is_live: bool = False


class UriResolver:
    """Maps URIs to files in or below `root`, and records the files that it has returned."""

    def __init__(self, root: Path) -> None:
        self._root = os.path.realpath(root)
        self._resolve_directory = functools.cache(os.path.realpath)
        self.paths: set[Path] = set()

    def resolve(self, directory: Path, uri: str) -> Path:
        """Raises `UnreadableError` for a URL, and for a path or symbolic link that leaves `root`."""
        parts = urlsplit(uri)
        if parts.scheme or parts.netloc:
            raise UnreadableError(REMOTE)
        # Downloaders save a segment under its decoded name, and FFmpeg writes names without encoding them.
        name = unquote(parts.path)
        if name != uri and os.path.lexists(directory / uri):
            name = uri
        path = Path(os.path.normpath(directory / name.replace("\\", "/")))
        is_link = path.is_symlink()
        parent = Path(os.path.realpath(path)).parent if is_link else Path(self._resolve_directory(path.parent))
        if not parent.is_relative_to(self._root):
            raise UnreadableError(OUTSIDE)
        self.paths.add(path)
        return path


def read_playlist_bytes(path: Path) -> bytes:
    try:
        with open_file(path) as file:
            data = file.read(MAX_PLAYLIST_BYTES + 1)
    except OSError as error:
        raise UnreadableError(describe_file_error(error)) from None
    if len(data) > MAX_PLAYLIST_BYTES:
        raise UnreadableError(f"the playlist is larger than {MAX_PLAYLIST_BYTES >> 20} MB")
    return data


def has_files(segments: list[MediaSegment]) -> bool:
    return any(segment.extent and os.path.lexists(segment.extent.path) for segment in segments)


def parse_date(text: str) -> float | None:
    """Unix time from ISO 8601, in UTC if there is no offset. None if `text` is not a date."""
    try:
        date = datetime.fromisoformat(text.strip())
    except ValueError:
        return None
    return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
