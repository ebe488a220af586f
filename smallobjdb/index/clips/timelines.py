"""Timelines: one time axis over all the files of a recording.

Picture rows count seconds from the start of their file, and each file has its own recording code. A timeline row has
the code and the times of the whole recording instead, so alignment does not stop at a file boundary.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from smallobjdb.boxes import Box
from smallobjdb.shards.view import View
from smallobjdb.storage import sources
from smallobjdb.storage.ids import to_local_id
from smallobjdb.storage.keyspace import pack_key
from smallobjdb.storage.pictures import Rows, hash_name
from smallobjdb.storage.snapshot import Snapshot
from smallobjdb.storage.sources import Source
from smallobjdb.tracking.appearances import group_appearances

Integers = NDArray[np.int64]

_MAX_GAP_SECONDS = 1.0  # A longer gap between two pictures is a discontinuity.
_CACHED_TIMELINES = 64


@dataclass(frozen=True)
class _PictureIndex:
    """Local picture ids in time order, with their timeline spans and a label for each gapless run."""

    pictures: Integers
    starts: NDArray[np.float64]
    ends: NDArray[np.float64]
    run_labels: Integers

    @staticmethod
    def from_rows(pictures: Integers, rows: Rows) -> _PictureIndex:
        earlier, later = rows[:-1], rows[1:]
        is_adjacent = (later["recording"] == earlier["recording"]) & (later["start"] > earlier["start"])
        is_adjacent &= later["start"] - earlier["end"] < _MAX_GAP_SECONDS
        return _PictureIndex(pictures, rows["start"], rows["end"], np.append(0, np.cumsum(~is_adjacent)))

    def select_run(self, picture: int, start: float, end: float) -> Integers:
        label = self.run_labels[np.argmax(self.pictures == picture)]
        return self.pictures[(self.run_labels == label) & (self.ends > start) & (self.starts < end)]


class _Timelines:
    """The timelines of one snapshot, resolved on demand."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._positions: dict[int, tuple[int, float]] = {}
        self._undated_parts: dict[int, tuple[list[Source], float]] = {}
        self._timeline_sources: dict[int, Source] = {}
        self.get_picture_index = functools.lru_cache(_CACHED_TIMELINES)(self._build_picture_index)

    def read_rows(self, pictures: Integers) -> Rows:
        rows: Rows = self._snapshot.rows.get_rows(pictures)
        codes, first_indices, inverse = np.unique(rows["recording"], return_index=True, return_inverse=True)
        positions = list(map(self._locate_file, codes.tolist(), rows["source"][first_indices].tolist(), strict=False))
        offsets = np.array([offset for _, offset in positions])[inverse]
        rows["recording"] = np.array([timeline for timeline, _ in positions], np.uint64)[inverse]
        rows["start"] += offsets
        rows["end"] += offsets
        return rows

    def _locate_file(self, code: int, source_id: int) -> tuple[int, float]:
        """Return the timeline code of the file with recording code `code`, and the file's start on that timeline."""
        if not code:
            return 0, 0.0
        if code not in self._positions:
            source, timeline, offset = self._snapshot.get_source(source_id), code, 0.0
            if _is_part(source):
                if source.time is not None and source.recording_start is not None:
                    origin, offset = source.recording_start, source.time - source.recording_start
                else:
                    parts, offset = self._locate_undated_part(source)
                    origin = parts[0].ingested
                timeline = hash_name(source.get_labels(code)[1], source.channel, round(origin, 3))
            self._timeline_sources[timeline], self._positions[code] = source, (timeline, offset)
        return self._positions[code]

    def _locate_undated_part(self, source: Source) -> tuple[list[Source], float]:
        """Return all parts of an undated recording, which have consecutive source ids, and the offset of `source`."""

        def iter_neighbours(source_ids: range) -> Iterator[Source]:
            for source_id in source_ids:
                other = sources.SOURCE.read(self._snapshot, "source", pack_key(source_id))
                if not (other and other.time is None and _has_same_labels(other, source)):
                    return
                yield other

        if source.id not in self._undated_parts:
            parts = [*iter_neighbours(range(source.id - 1, -1, -1))][::-1]
            parts += [source, *iter_neighbours(range(source.id + 1, self._snapshot.header.next_source))]
            durations = (earlier.length - later.first_picture for earlier, later in itertools.pairwise(parts))
            for part, offset in zip(parts, itertools.accumulate(durations, initial=0.0), strict=True):
                self._undated_parts[part.id] = parts, offset
        return self._undated_parts[source.id]

    def _build_picture_index(self, timeline: int) -> _PictureIndex | None:
        """Return None for a recording of frame files, which has a source for each picture."""
        source = self._timeline_sources[timeline]
        if source.kind != "video":
            return None
        parts = [source]
        if _is_part(source) and source.time is not None and source.recording_start is not None:
            parts += sources.lookup_sources(
                self._snapshot, "by-airing", sources.hash_airing(source.channel, source.recording_start)
            )
        elif _is_part(source):
            parts = self._locate_undated_part(source)[0]
        pictures = np.unique(np.concatenate([part.list_picture_ids() for part in parts]))
        rows = self.read_rows(pictures)
        indices = np.flatnonzero(rows["recording"] == timeline)
        indices = indices[np.argsort(rows["start"][indices], kind="stable")]
        return _PictureIndex.from_rows(pictures[indices], rows[indices])


def _is_part(source: Source) -> bool:
    """A part that follows an unreadable one has an origin but no time, so its offset is unknown."""
    return (
        source.kind == "video"
        and source.recording is not None
        and (source.time is None) == (source.recording_start is None)
    )


def _has_same_labels(left: Source, right: Source) -> bool:
    return _is_part(left) and (left.recording, left.channel) == (right.recording, right.channel)


def _get_timelines(snapshot: Snapshot) -> _Timelines:
    return snapshot.cache.get_or_compute("clips.timelines", lambda: _Timelines(snapshot))


def read_timeline_rows(snapshot: Snapshot, pictures: Integers) -> Rows:
    """Return the timeline row of each local picture id. The row of a removed picture is all zeros."""
    return _get_timelines(snapshot).read_rows(pictures)


def gather_timeline_rows(view: View, pictures: Integers) -> Rows:
    """`read_timeline_rows` for full picture ids on any shards."""
    rows = view.pictures[pictures]
    frames = np.flatnonzero(rows["recording"])  # A photo is on no timeline, so it needs no call to its shard.
    for indices, shard_rows in view.scatter_by_shard(
        read_timeline_rows, pictures[frames], lambda indices: (to_local_id(pictures[frames[indices]]),)
    ):
        rows[frames[indices]] = shard_rows
    return rows


def convert_to_timeline_rows(view: View, pictures: Integers, rows: Rows) -> Rows:
    """Return a copy of the file rows `rows`, whose spans may have been clipped, with timeline codes and times."""
    timeline_rows, rows = gather_timeline_rows(view, pictures), rows.copy()
    offsets = timeline_rows["start"] - view.pictures[pictures]["start"]
    rows["recording"], rows["start"], rows["end"] = (
        timeline_rows["recording"],
        rows["start"] + offsets,
        rows["end"] + offsets,
    )
    return rows


def group_timeline_appearances(view: View, pictures: Integers, boxes: Sequence[Box] | None = None) -> list[list[int]]:
    """`group_appearances` across the consecutive files of each recording."""
    return group_appearances(
        pictures, gather_timeline_rows(view, pictures), boxes, view.pictures[pictures]["recording"]
    )


def label_timeline_appearances(view: View, pictures: Integers) -> Integers:
    """Return a label for each of `pictures`, which may repeat. Contiguous frames of a recording share a label."""
    distinct_pictures, inverse = np.unique(pictures, return_inverse=True)
    labels = np.empty(len(distinct_pictures), np.int64)
    for label, indices in enumerate(group_timeline_appearances(view, distinct_pictures)):
        labels[indices] = label
    return labels[inverse]


def get_file_offset(snapshot: Snapshot, picture: int) -> float:
    """Return the timeline time at which the file that holds local id `picture` starts."""
    return float(
        read_timeline_rows(snapshot, np.array([picture]))["start"][0] - snapshot.rows.get_rows(picture)["start"]
    )


def find_adjacent_pictures(snapshot: Snapshot, picture: int, start: float, end: float) -> Integers:
    """Return, in time order, the local ids that overlap [start, end) and have no discontinuity before `picture`."""
    timelines = _get_timelines(snapshot)
    if not (timeline := int(timelines.read_rows(np.array([picture]))["recording"][0])):
        return np.empty(0, np.int64)
    if index := timelines.get_picture_index(timeline):
        return index.select_run(picture, start, end)
    radius, last_id = 16 + int(2 * (end - start)), snapshot.rows.length - 1
    while True:
        ids = np.arange(max(picture - radius, 0), min(picture + radius, last_id) + 1)
        run = _PictureIndex.from_rows(ids, snapshot.rows.get_rows(ids)).select_run(picture, start, end)
        if not len(run) or not (0 < ids[0] == run[0] or run[-1] == ids[-1] < last_id):
            return run
        radius *= 4
