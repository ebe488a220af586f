"""Source records (ingested files and arrays), their secondary indexes, and records of failed files."""

import os
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from pathlib import PurePath

import numpy as np
from numpy.typing import NDArray

from smallobjdb.fields import Fields, list_match_texts
from smallobjdb.records import GapKind, RecordingGap, SourceKind
from smallobjdb.storage.keyspace import Keyspace, WritableKeyspace, hash_to_key, pack_key, unpack_key
from smallobjdb.storage.pictures import hash_name
from smallobjdb.storage.schema import Schema
from smallobjdb.stream_anchor import StreamAnchor

INDEXES = ("by-path", "by-digest", "by-field", "by-picture", "by-airing")


@dataclass
class SourceTrack:
    """One programme of a video file, which is a recording of its own."""

    stream: int
    name: str | None
    code: int
    """The value of `recording` in its pictures' rows."""
    reached: float = 0.0
    """How many seconds of it are in the store."""


@dataclass(frozen=True)
class StoredGap:
    """A time range of a recording without usable video."""

    recording: int
    """The code that the recording's pictures have in their rows. It is 0 for a frame file, whose code may change."""
    start: float
    """Seconds from the source's own time."""
    end: float
    kind: GapKind
    """unread (in the file, but not decoded), lost (never recorded), black or frozen."""
    cause: str
    signature: bytes = b""
    """For a frozen gap, the still as 32 x 18 grey levels, by which `holdings` tells slides from one freeze."""


@dataclass(kw_only=True)
class Source:
    """One airing of one content. `ingest.identity` says when two inputs are the same source."""

    id: int
    """The local id."""
    path: str
    """Absolute, or the name that came with an array. Emptied on removal."""
    path_hash: bytes
    """Of the path, or of the caller's own id if it has one."""
    kind: SourceKind
    size: int
    digest: bytes
    """Of the whole content."""
    body_digest: bytes
    """Of the content less its holes and its first bytes, which recorders rewrite when they finish a file."""
    holes: list[list[int]] = field(default_factory=list)
    """Byte ranges [start, end] of a video that held only zeros, and so may not have been written yet.

    For a playlist they are ranges of the sequence numbers of its missing segments.
    """
    pixel_digest: bytes = b""
    """Of a picture file's pixels or a video's packets, which stay the same when a caption or rating is edited."""
    stamp: list[int]
    """The file's size and times when it was last hashed. Empty for content that came from memory."""
    ingested: float
    channel: str | None = None
    time: float | None = None
    time_source: str | None = None
    """Where the time came from: given, manifest, pattern, previous-part, or one of `identity.EMBEDDED_TIME_SOURCES`."""
    manifest: bytes = b""
    """The hash of the path of the manifest that gave the time."""
    recording: str | None = None
    meta: Fields = field(default_factory=dict)
    start: float | None = None
    """A frame file's span within its recording."""
    end: float | None = None
    origin: float | None = None
    """The start time of the recording of which this is a frame file or a part."""
    fps: float | None = None
    """The rate that timed a frame file, where it had no time of its own."""
    pictures: list[list[int]] = field(default_factory=list)
    """Ranges [first, count] of its pictures. A frame file that changed nothing names the picture that stands for it."""
    tracks: list[SourceTrack] = field(default_factory=list)
    length: float = 0.0
    """A video's duration in seconds."""
    first_picture: float = 0.0
    """The second at which a transport stream has its first picture."""
    clock: float | None = None
    """A transport stream's clock value at second 0."""
    anchor: StreamAnchor | None = None
    """Set if the source is a playlist."""
    gaps: list[StoredGap] = field(default_factory=list)
    damaged: int = 0
    """The number of damaged time ranges of a video that were skipped."""
    complete: bool = True
    trimmed: bool = False
    """Some of its pictures were removed."""
    removed: bool = False
    expired: bool = False
    """It was removed by date, which excludes neither another airing nor the rest of a growing recording."""
    migrated: bool = False
    """Its pixels are an earlier format's, and the next ingest of its original improves them."""

    @property
    def recording_start(self) -> float | None:
        """When its recording began, which is its own time unless it is one of several files."""
        return self.time if self.origin is None else self.origin

    @property
    def has_id(self) -> bool:
        """Whether it came as an item, and so is known by the caller's own id and not by its path."""
        return "id" in self.meta and self.path_hash == hash_id(str(self.meta["id"]))

    def get_labels(self, code: int = 0) -> tuple[str | None, str | None]:
        """The channel and the recording's name for the pictures with this recording code."""
        if self.kind != "video":
            return self.channel, self.recording
        name = self.recording or PurePath(self.path).name
        track = next((track for track in self.tracks if track.code == code), None)
        if len(self.tracks) == 1:
            return self.channel or self.tracks[0].name, name
        if track is None:
            return self.channel, name
        return self.channel or track.name, f"{name}#{track.name or track.stream}"

    def list_gap_rows(self) -> list[RecordingGap]:
        return [RecordingGap(g.start, g.end, g.kind, g.cause, self.get_labels(g.recording)[1]) for g in self.gaps]

    def list_picture_ids(self) -> NDArray[np.int64]:
        ranges = [np.arange(first, first + count) for first, count in self.pictures]
        return np.concatenate([np.empty(0, np.int64), *ranges])

    def add_picture(self, picture: int) -> None:
        if self.pictures and sum(self.pictures[-1]) == picture:
            self.pictures[-1][1] += 1
        else:
            self.pictures.append([picture, 1])


@dataclass(frozen=True, kw_only=True)
class FailureRecord:
    """A file that could not be ingested."""

    path: str
    cause: str
    digest: bytes
    """Empty if it could not even be read."""
    tried: float
    channel: str | None
    time: float | None
    recording: str | None
    meta: Fields
    passed_over: bool = False
    """It was skipped as a sidecar or another non-media file."""


@dataclass
class FrameSeries:
    """The time range of the frame files with one recording name and channel."""

    origin: float | None
    end: float


SOURCE = Schema(
    Source,
    "id path path_hash kind size digest body_digest holes pixel_digest stamp ingested channel time time_source "
    "manifest recording meta start end origin fps pictures tracks length first_picture clock gaps damaged complete "
    "anchor trimmed removed expired migrated",
    nested={
        "tracks": Schema(SourceTrack, "stream name code reached"),
        "gaps": Schema(StoredGap, "recording start end kind cause signature"),
        "anchor": Schema(StreamAnchor, "name sequence fingerprint start duration date is_live first_sequence"),
    },
)
_FAILURE = Schema(FailureRecord, "path cause digest tried channel time recording meta passed_over")
_SERIES = Schema(FrameSeries, "origin end")


def hash_path(path: str) -> bytes:
    return hash_to_key(os.fsencode(path))


def hash_id(item: str) -> bytes:
    """Return the path hash of a source with a caller's id. The NUL prefix prevents collisions with paths."""
    return hash_path(f"\0{item}")


def hash_airing(channel: str | None, began: float) -> bytes:
    return _hash_field(channel or "", f"{began:.3f}")


def is_under(path: str, roots: Container[str]) -> bool:
    """Return whether `path` or one of its ancestors is in `roots`, which are absolute."""
    while path not in roots:
        path, child = os.path.dirname(path), path  # noqa: PTH120 (this is called for every source, and Path is slow)
        if path == child:
            return False
    return True


def _hash_field(name: str, value: str) -> bytes:
    return hash_to_key(f"{name}\0{value}".encode("utf-8", "surrogateescape"))


def list_index_entries(source: Source) -> set[tuple[str, bytes]]:
    """Return the (space, key) pairs of a source's secondary index entries."""
    id_suffix = pack_key(source.id)
    if not source.digest:  # It has been retracted.
        return set()
    entries = {("by-path", source.path_hash + id_suffix), ("by-digest", source.digest + id_suffix)}
    if source.kind == "video" and source.time_source and source.recording_start is not None:
        entries.add(("by-airing", hash_airing(source.channel, source.recording_start) + id_suffix))
    for name, value in source.meta.items():
        entries |= {("by-field", _hash_field(name, text) + id_suffix) for text in list_match_texts(value)}
    if source.kind == "frame":
        entries |= {("by-picture", pack_key(first) + id_suffix) for first, _ in source.pictures}
    return entries


def read_source(keys: Keyspace, source: int) -> Source:
    record = SOURCE.read(keys, "source", pack_key(source))
    if record is None:
        raise keys.make_damaged_error(f"source {source} is missing")
    return record


def write_source(keys: WritableKeyspace, source: Source) -> int:
    """Write a source and its index entries. Return the change in the number of live sources."""
    previous = SOURCE.read(keys, "source", pack_key(source.id))
    old_entries, new_entries = list_index_entries(previous) if previous else set(), list_index_entries(source)
    for space, name in old_entries - new_entries:
        keys.delete(space, name)
    for space, name in new_entries - old_entries:
        keys.put(space, name)
    SOURCE.write(keys, "source", pack_key(source.id), source)
    return (not source.removed) - bool(previous and not previous.removed)


def iter_sources(keys: Keyspace, first: int = 0) -> Iterator[Source]:
    """Yield the sources in id order, including removed ones."""
    return (read_source(keys, unpack_key(name)[0]) for name in keys.iter_keys("source", start=pack_key(first)))


def _list_source_ids(keys: Keyspace, space: str, prefix: bytes) -> list[int]:
    return [unpack_key(name[-8:])[0] for name in keys.iter_keys(space, prefix)]


def lookup_sources(keys: Keyspace, index: str, name: bytes) -> list[Source]:
    """Return the sources under a hash in one of `INDEXES`, oldest first, including removed ones."""
    return [read_source(keys, source) for source in _list_source_ids(keys, index, name)]


def find_sources_at_path(keys: Keyspace, path: str) -> list[Source]:
    """Everything that was ever ingested from a path, oldest first."""
    return lookup_sources(keys, "by-path", hash_path(path))


def list_frame_files(keys: Keyspace, picture: int) -> list[Source]:
    """Return the frame files that share `picture`, in time order."""
    return sorted(lookup_sources(keys, "by-picture", pack_key(picture)), key=lambda source: source.start or 0.0)


def count_frame_files(keys: Keyspace, picture: int) -> int:
    return len(_list_source_ids(keys, "by-picture", pack_key(picture)))


def find_sources_by_metadata(keys: Keyspace, fields: tuple[tuple[str, tuple[str, ...]], ...]) -> NDArray[np.int64]:
    """The ids of the sources that have, in each of these fields, one of its values."""
    id_sets = [
        {source for value in values for source in _list_source_ids(keys, "by-field", _hash_field(name, value))}
        for name, values in fields
    ]
    return np.fromiter(set.intersection(*id_sets), np.int64)


def read_failure(keys: Keyspace, path: str) -> FailureRecord | None:
    return _FAILURE.read(keys, "failure", hash_path(path))


def list_failures(keys: Keyspace) -> list[FailureRecord]:
    return [_FAILURE.decode(fields) for _, fields in keys.iter_records("failure")]


def write_failure(keys: WritableKeyspace, failure: FailureRecord) -> None:
    _FAILURE.write(keys, "failure", hash_path(failure.path), failure)


def delete_failure(keys: WritableKeyspace, path: str) -> None:
    keys.delete("failure", hash_path(path))


def read_series(keys: Keyspace, name: str, channel: str | None) -> FrameSeries | None:
    return _SERIES.read(keys, "series", pack_key(hash_name(name, channel)))


def extend_series(keys: WritableKeyspace, frame: Source) -> None:
    assert frame.recording is not None and frame.end is not None
    series = read_series(keys, frame.recording, frame.channel)
    end = max(frame.end, series.end) if series and series.origin == frame.origin else frame.end
    _SERIES.write(keys, "series", pack_key(hash_name(frame.recording, frame.channel)), FrameSeries(frame.origin, end))


def compute_recording_code(frame: Source) -> int:
    return hash_name(frame.recording, frame.channel, frame.origin)
