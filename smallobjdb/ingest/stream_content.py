"""The content identity of a playlist, which is that of its video segments."""

import contextlib
import itertools
from dataclasses import replace
from pathlib import Path

import xxhash

from smallobjdb.errors import UnreadableError
from smallobjdb.media.file_types import is_playlist
from smallobjdb.media.streams.playlists import compute_fingerprint, create_anchor, find_offset, load_playlist
from smallobjdb.media.streams.segments import Playlist
from smallobjdb.storage.sources import Source
from smallobjdb.stream_anchor import StreamAnchor


def get_change_time(playlist: Playlist) -> int:
    """A value that changes when any video segment is written, added or deleted."""
    hasher = xxhash.xxh3_64()
    for segment in playlist.video:
        if segment.extent and not segment.error:
            with contextlib.suppress(OSError):
                hasher.update(f"{segment.sequence} {segment.extent.path.stat().st_mtime_ns},".encode())
    return hasher.intdigest() >> 1


def compute_digest(playlist: Playlist) -> tuple[int, bytes]:
    """The total size of the available video segments, and a hash of their sizes and fingerprints."""
    hasher, size = xxhash.xxh3_128(), 0
    for segment in playlist.video:
        if segment.extent and not segment.error:
            size += segment.extent.size
            hasher.update(size.to_bytes(8) + compute_fingerprint(segment))
    return size, hasher.digest()


def list_unavailable_ranges(playlist: Playlist) -> list[list[int]]:
    """Half-open ranges of the sequence numbers of the segments that cannot be read."""
    groups = (list(group) for failed, group in itertools.groupby(playlist.video, lambda s: bool(s.error)) if failed)
    return [[group[0].sequence, group[-1].sequence + 1] for group in groups]


def is_continuation(path: Path, source: Source) -> bool:
    """Whether the playlist at `path` is a later state of the stream that `source` was read from."""
    if source.anchor is None or not is_playlist(path):
        return False
    # At another path, a later sequence number alone does not identify the stream.
    anchor = source.anchor if str(path) == source.path else replace(source.anchor, is_live=False)
    try:
        return find_offset(load_playlist(path), anchor) is not None
    except UnreadableError:
        return False


def needs_reread(source: Source, playlist: Playlist) -> bool:
    """Whether segments that were missing have arrived, and every ingested segment is still there to be read again."""
    assert source.anchor
    last, available = source.anchor.sequence, {segment.sequence for segment in playlist.video if not segment.error}
    missing = {number for first, end in source.holes for number in range(first, min(end, last))}
    ingested = set(range(source.anchor.first_sequence, last + 1)) - missing
    listed = {segment.sequence for segment in playlist.video}
    is_whole = playlist.video[0].sequence <= source.anchor.first_sequence and ingested & listed <= available
    return is_whole and not missing.isdisjoint(available)


def update_anchor(playlist: Playlist, previous: StreamAnchor | None) -> StreamAnchor:
    """The anchor for the playlist's current state, on the timeline of `previous` if there is one."""
    from smallobjdb.media.streams.runs import measure_video_delay

    if previous is None or (offset := find_offset(playlist, previous)) is None:
        return create_anchor(playlist, measure_video_delay(playlist.video), playlist.date, playlist.video[0].sequence)
    date = previous.date if previous.date is not None or playlist.date is None else playlist.date - offset
    return create_anchor(playlist, offset, date, previous.first_sequence)
