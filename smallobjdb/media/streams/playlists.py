"""Loading a local playlist, and relating it to the version that was ingested earlier."""

import re
import stat
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import ParseError

import xxhash

from smallobjdb.errors import UnreadableError
from smallobjdb.media.file_access import describe_file_error, open_file
from smallobjdb.media.file_types import MEDIA_SEGMENT, is_playlist
from smallobjdb.media.streams.dash import parse_dash
from smallobjdb.media.streams.hls import parse_hls
from smallobjdb.media.streams.segments import (
    MISSING,
    NO_INITIALISATION,
    FileExtent,
    MediaSegment,
    Playlist,
    UriResolver,
)
from smallobjdb.stream_anchor import StreamAnchor

_FINGERPRINT_BYTES = 4096  # This covers a segment's first timestamps and the start of its key frame.
_MAX_TIMELINE_SECONDS = 3e9
_DIGITS = re.compile(r"-*\d+")  # A `$Time$` in a name may be negative.


def parse_playlist(path: Path, resolver: UriResolver) -> Playlist:
    try:
        playlist = (parse_dash if path.suffix.lower() == ".mpd" else parse_hls)(path, resolver)
        if not all(0 <= segment.start <= segment.end < _MAX_TIMELINE_SECONDS for segment in playlist.video):
            raise ValueError("a segment's start or duration is out of range")
    except (ValueError, KeyError, ArithmeticError, ParseError) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else describe_file_error(error)
        raise UnreadableError(f"the playlist is malformed ({cause})") from None
    return playlist


def load_playlist(path: Path) -> Playlist:
    """The playlist with every extent bounded by its file's size, and an `error` on each segment that is unavailable.

    Raises `UnreadableError` if no video segment is available.
    """
    playlist = parse_playlist(path, UriResolver(path.parent))
    playlist.video, playlist.audio = (list(map(_check_segment, track)) for track in (playlist.video, playlist.audio))
    first = next((segment for segment in playlist.video if not segment.error), None)
    if first is None:
        causes = (segment.error for segment in playlist.video if segment.error != MISSING)
        raise UnreadableError(next(causes, MISSING if playlist.video else "the playlist lists no video segments"))
    if first.initialisation is None and MEDIA_SEGMENT.match(_read_head(first)):
        raise UnreadableError(NO_INITIALISATION)
    return playlist


def _check_segment(segment: MediaSegment) -> MediaSegment:
    if segment.error:
        return segment
    extent, initialisation = _clamp_extent(segment.extent), _clamp_extent(segment.initialisation)
    if extent is None or (segment.initialisation and initialisation is None):
        return replace(segment, error=NO_INITIALISATION if extent else MISSING)
    return replace(segment, extent=extent, initialisation=initialisation)


def _clamp_extent(extent: FileExtent | None) -> FileExtent | None:
    """None if the file is absent or has no bytes in that range."""
    if extent is None:
        return None
    try:
        status = extent.path.stat()
    except OSError, ValueError:
        return None
    end_byte = status.st_size if extent.end_byte is None else min(extent.end_byte, status.st_size)
    is_readable = stat.S_ISREG(status.st_mode) and 0 <= extent.first_byte < end_byte
    return extent._replace(end_byte=end_byte) if is_readable else None


def _read_head(segment: MediaSegment) -> bytes:
    assert segment.extent
    try:
        with open_file(segment.extent.path) as file:
            file.seek(segment.extent.first_byte)
            return file.read(min(_FINGERPRINT_BYTES, segment.extent.size))
    except OSError, UnreadableError:  # A live recorder has deleted it since it was checked.
        return b""


def compute_fingerprint(segment: MediaSegment) -> bytes:
    return xxhash.xxh3_64_digest(_read_head(segment))


def create_anchor(playlist: Playlist, offset: float, date: float | None, first_sequence: int) -> StreamAnchor:
    """`offset` is the time on the recording's timeline of the playlist's second 0."""
    last = next(segment for segment in reversed(playlist.video) if not segment.error)
    assert last.extent
    name, start = last.extent.path.name, last.start + offset
    return StreamAnchor(
        name, last.sequence, compute_fingerprint(last), start, last.duration, date, playlist.is_live, first_sequence
    )


def find_offset(playlist: Playlist, anchor: StreamAnchor) -> float | None:
    """The time on the anchor's timeline of the playlist's second 0, or None if it is another recording."""
    namesakes = [segment for segment in playlist.video if segment.extent and segment.extent.path.name == anchor.name]
    for segment in sorted(namesakes, key=lambda segment: abs(segment.sequence - anchor.sequence)):
        is_same = (
            segment.sequence == anchor.sequence if segment.error else compute_fingerprint(segment) == anchor.fingerprint
        )
        if is_same:
            return anchor.start - segment.start
    skipped_count = playlist.video[0].sequence - anchor.sequence - 1
    if not anchor.is_live or skipped_count < 0:
        return None
    # The window has moved past the anchor. Without dates, the skipped segments are assumed to be of its duration.
    end = anchor.start + anchor.duration
    if playlist.date is not None and anchor.date is not None:
        offset, min_offset = playlist.date - anchor.date, end - playlist.video[0].start
        return max(offset, min_offset) if offset > min_offset - anchor.duration else None
    return end + skipped_count * anchor.duration - playlist.video[0].start


class PlaylistIndex:
    """The files that belong to the playlists found so far in a directory walk."""

    def __init__(self) -> None:
        self.owned_paths: set[Path] = set()
        self._name_patterns: set[tuple[Path, str]] = set()

    def add_playlists(self, paths: Iterable[Path]) -> None:
        """Register the playlists among `paths`. One whose files all belong to another is owned like those files."""
        references: dict[Path, set[Path]] = {}
        for path in paths:
            if path not in self.owned_paths and is_playlist(path):
                resolver = UriResolver(path.parent)
                references[path] = resolver.paths
                try:
                    parse_playlist(path, resolver)
                except UnreadableError:  # The error is reported when the playlist is ingested.
                    continue
        for path in sorted(references, key=lambda path: -len(references[path])):
            if references[path] and references[path] <= self.owned_paths:
                self.owned_paths.add(path)
            self.owned_paths |= references[path] - {path}
            self._name_patterns |= {_get_name_pattern(file) for file in references[path] if _DIGITS.search(file.stem)}

    def is_unlisted_segment(self, path: Path) -> bool:
        """Whether `path` differs from a listed segment only in its numbers."""
        return bool(self._name_patterns) and _get_name_pattern(path) in self._name_patterns and not is_playlist(path)


def _get_name_pattern(path: Path) -> tuple[Path, str]:
    return path.parent, _DIGITS.sub("0", path.name)
