"""Searching one store's inverted lists for the pictures whose MiniBOFs are nearest."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from smallobjdb.index.minibof import kernels, layout
from smallobjdb.index.minibof.bags import EMPTY
from smallobjdb.index.minibof.encoding import MiniBofQuantiser, compute_minibofs
from smallobjdb.index.minibof.layout import CHUNK_ENTRIES, Codebook
from smallobjdb.index.minibof.words import Queries
from smallobjdb.index.segments import Segment
from smallobjdb.storage.filters import PictureFilter
from smallobjdb.storage.keyspace import Keyspace
from smallobjdb.storage.snapshot import Snapshot

Integers = NDArray[np.int64]

SCORE_STD = 10.8  # the standard deviation of what one list adds for an unrelated picture
_EVERY_PICTURE = np.zeros(0, bool)


@dataclass(frozen=True)
class ProbeOptions:
    """Multiple assignment: how much of each list a query visits, nearest cells first."""

    fraction: float = 1 / 32
    min_entries: int = 16_384
    """A scan of this many entries takes negligible time, so a small store is searched exhaustively."""

    def count_probes(self, cells: int, pictures: int) -> int:
        return min(cells, math.ceil(cells * max(self.fraction, self.min_entries / max(pictures, 1))))


@dataclass(frozen=True)
class Shortlist:
    pictures: Integers
    """(n, most) ids, best first, then -1."""
    scores: Integers
    """(n, most), positive where there is a picture."""
    visited: int
    """How many entries were read, for all queries."""


class _OpenSegment:
    """A segment with the addresses of the chunks that this snapshot has fetched and validated."""

    def __init__(self, keys: Keyspace, segment: Segment, codebook: Codebook) -> None:
        self.segment, self._keys = segment, keys
        self.starts = layout.read_directory(keys, segment, codebook)
        self.addresses = np.zeros(-(-int(self.starts[-1]) // CHUNK_ENTRIES), np.int64)
        self._chunks: dict[int, NDArray[np.uint64]] = {}

    def fetch_chunks(self, cells: Integers) -> int:
        """Fetch the chunks of `cells`, which are numbered across all MiniBOFs. Return the cells' entry count."""
        first, end, count = self.starts[cells], self.starts[cells + 1], len(self.addresses)
        if not self.addresses.all():
            opened = np.bincount(first // CHUNK_ENTRIES, minlength=count + 1)
            closed = np.bincount(-(-end // CHUNK_ENTRIES), minlength=count + 1)
            for number in np.flatnonzero(((opened - closed).cumsum()[:count] > 0) & (self.addresses == 0)).tolist():
                chunk = layout.read_chunk(self._keys, self.segment.id, number, int(self.starts[-1]))
                self.addresses[number] = self._chunks.setdefault(number, chunk).ctypes.data
        return int((end - first).sum())


class _SegmentGroup:
    """Some segments that share a codebook."""

    def __init__(self, keys: Keyspace, codebook: Codebook, segments: list[Segment]) -> None:
        self.codebook, self.quantiser = codebook, MiniBofQuantiser(codebook.centres)
        self.segments = [_OpenSegment(keys, segment, codebook) for segment in segments]


def _open_segments(snapshot: Snapshot) -> list[_SegmentGroup]:
    manifest = layout.SPACES.read_manifest(snapshot)
    if manifest.end != snapshot.header.next_picture:
        raise snapshot.make_damaged_error("the MiniBOF lists do not cover every picture")
    segments = [segment for segment in manifest.segments if segment.entries]
    return [
        _SegmentGroup(
            snapshot,
            layout.read_codebook(snapshot, number, snapshot.settings.minibofs),
            [segment for segment in segments if segment.quantiser == number],
        )
        for number in sorted({segment.quantiser for segment in segments})
    ]


def _get_allowed_mask(snapshot: Snapshot, segment: Segment, selection: PictureFilter | None) -> NDArray[np.bool_]:
    if selection:
        return snapshot.get_filter_mask(selection)[segment.first : segment.end]
    if not segment.removed:
        return _EVERY_PICTURE
    alive: dict[int, NDArray[np.bool_]] = snapshot.cache.get_or_compute("scenes.alive", dict)
    if segment.id not in alive:
        alive[segment.id] = snapshot.rows.get_rows(np.arange(segment.first, segment.end))["alive"].copy()
    return alive[segment.id]


def search_lists(
    snapshot: Snapshot,
    queries: Queries,
    max_count: int,
    options: ProbeOptions,
    selection: PictureFilter | None = None,
    before: Integers | None = None,
) -> Shortlist:
    """Return each query's best pictures by local id, restricted to ids below `before` if it is set."""
    population = int(np.count_nonzero(snapshot.get_filter_mask(selection))) if selection else snapshot.header.pictures
    limits = np.full(len(queries), snapshot.header.next_picture) if before is None else before
    limits = np.where(queries[:, 0, 0] == EMPTY, 0, limits)  # a blank query matches nothing
    pictures, scores, visited = (
        [np.full((len(queries), max_count), -1)],
        [np.zeros((len(queries), max_count), np.int64)],
        0,
    )
    for group in snapshot.cache.get_or_compute("scenes.lists", lambda: _open_segments(snapshot)):
        codebook = group.codebook
        vectors = compute_minibofs(queries, codebook)
        near = group.quantiser.find_nearest_cells(vectors, options.count_probes(codebook.cells, population))
        cells = np.ascontiguousarray(near + codebook.cells * np.arange(near.shape[1])[:, None])
        for opened in group.segments:
            segment = opened.segment
            visited += opened.fetch_chunks(cells.ravel())
            pictures.append(pictures[0].copy())
            scores.append(scores[0].copy())
            kernels.search_block(
                *(vectors, cells, opened.starts, opened.addresses),
                *(segment.first, segment.end - segment.first, _get_allowed_mask(snapshot, segment, selection), limits),
                *(pictures[-1], scores[-1]),
            )
    all_scores = np.hstack(scores)
    order = np.argsort(-all_scores.astype(np.int16), axis=1, kind="stable")[:, :max_count]
    return Shortlist(
        np.take_along_axis(np.hstack(pictures), order, 1), np.take_along_axis(all_scores, order, 1), visited
    )
