"""Nearest-neighbour search in one store's inverted file, and the merge of results across shards."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from smallobjdb.features.keypoint_format import MAX_RUN_LENGTH, SIGNATURE_BITS
from smallobjdb.index.ivf import kernels
from smallobjdb.index.ivf.layout import (
    CHUNK_ENTRIES,
    ENTRY_WORDS,
    SPACES,
    IvfEntries,
    count_chunks,
    read_chunk,
    read_directory,
    scan_runs,
)
from smallobjdb.index.ivf.quantiser import compute_cell_starts, read_quantiser
from smallobjdb.index.segments import Segment
from smallobjdb.pixels.runs import compute_picture_masks
from smallobjdb.shards.view import View
from smallobjdb.storage.filters import PictureFilter
from smallobjdb.storage.ids import get_shard_number, to_local_id
from smallobjdb.storage.snapshot import Snapshot
from smallobjdb.threads import map_slices

NO_NEIGHBOUR = SIGNATURE_BITS + 1
"""The distance that pads a row after the query's last neighbour."""

_SCALED = np.linspace(0, SIGNATURE_BITS, 64 * ENTRY_WORDS + 1).round().astype(np.int16)
"""Maps a distance between truncated entries to the scale of a whole signature, which the interface uses."""

_MIN_SORTED_QUERIES = 4096  # sorting a batch this large by cell keeps each cell in the cache


@dataclass(frozen=True)
class SignatureQuery:
    """A batch of query signatures, with search parameters and filters."""

    signatures: NDArray[np.uint64]
    k: int
    probes: int
    radius: int
    """The greatest distance that counts."""
    selection: PictureFilter | None = None
    exclude: NDArray[np.int64] | None = None
    """Pictures to exclude."""
    skips: NDArray[np.int64] | None = None
    """(n, 2): for each query, a range of run ids to exclude, such as the query's run."""
    with_signatures: bool = False


@dataclass(frozen=True)
class RunNeighbours:
    """(n, k) arrays, nearest first. Each stored feature is listed once, under the id of its run."""

    distance: NDArray[np.int16]
    run: NDArray[np.int64]
    keypoint: NDArray[np.uint64]
    signatures: NDArray[np.uint64]
    """(n, k, ENTRY_WORDS) where asked for, and else empty."""
    skipped: NDArray[np.int32]
    """(n,) the count of candidates that `skips` excluded."""

    @staticmethod
    def allocate(lookup: SignatureQuery) -> RunNeighbours:
        shape = len(lookup.signatures), lookup.k
        signatures = np.zeros((shape[0] * lookup.with_signatures, lookup.k, ENTRY_WORDS), np.uint64)
        runs, frames = np.zeros(shape, np.int64), np.zeros(shape, np.uint64)
        return RunNeighbours(
            np.full(shape, NO_NEIGHBOUR, np.int16), runs, frames, signatures, np.zeros(shape[0], np.int32)
        )

    @staticmethod
    def merge_parts(parts: list[RunNeighbours]) -> RunNeighbours:
        """Merge the k nearest of all parts. May overwrite the first part's arrays."""
        if len(parts) == 1:
            return parts[0]
        best = parts[0]._get_writable_arrays()
        for part in parts[1:]:
            kernels.merge_nearest(best, part._get_writable_arrays())
        return RunNeighbours(*best, np.add.reduce([part.skipped for part in parts], dtype=np.int32))

    def _get_writable_arrays(self) -> tuple[NDArray, NDArray, NDArray, NDArray]:
        """Arrays that come from another machine are read-only, and are copied."""
        require = partial(np.require, requirements=["C", "W", "A"])
        return require(self.distance), require(self.run), require(self.keypoint), require(self.signatures)


@dataclass(frozen=True)
class PictureNeighbours:
    """Flat arrays sorted by picture. A static feature is listed once per picture of its span."""

    query_index: NDArray[np.int64]
    """The index of the query signature."""
    rank: NDArray[np.int64]
    """How many stored features are nearer to that signature."""
    distance: NDArray[np.int16]
    picture: NDArray[np.int64]
    keypoint: NDArray[np.uint64]
    signatures: NDArray[np.uint64]
    """(m, ENTRY_WORDS) where asked for, and else empty."""

    def __len__(self) -> int:
        return len(self.picture)


class _QuantiserGroup:
    """The segments with one quantiser, scanned together. Chunks are fetched lazily."""

    def __init__(self, snapshot: Snapshot, segments: list[Segment]) -> None:
        self.quantiser = read_quantiser(snapshot, segments[0].quantiser)
        self.segments = segments
        self.first_chunks = np.cumsum([0, *map(count_chunks, segments)])
        directories = np.stack([read_directory(snapshot, segment, len(self.quantiser)) for segment in segments], axis=1)
        self.starts = directories + self.first_chunks[:-1] * CHUNK_ENTRIES
        self.first_runs = np.array([segment.first if segment.moved else 0 for segment in segments])
        self.addresses = np.zeros(self.first_chunks[-1], np.int64)
        self.copies: list[NDArray[np.uint64]] = []

    def fetch_chunks(self, snapshot: Snapshot, cells: NDArray[np.int32]) -> None:
        if self.addresses.all():
            return
        is_needed = np.zeros(len(self.addresses), bool)
        kernels.mark_needed_chunks(cells, self.starts, is_needed)
        missing = np.flatnonzero(is_needed & (self.addresses == 0))
        owners = np.searchsorted(self.first_chunks, missing, side="right") - 1
        numbers = missing - self.first_chunks[owners]
        for index, owner, number in zip(missing.tolist(), owners.tolist(), numbers.tolist(), strict=True):
            chunk = read_chunk(snapshot, self.segments[owner].id, number)
            if chunk.flags.owndata:
                self.copies.append(chunk)
            self.addresses[index] = chunk.__array_interface__["data"][0]

    def find_neighbours(self, snapshot: Snapshot, lookup: SignatureQuery, masks: NDArray[np.uint32]) -> RunNeighbours:
        signatures = np.require(lookup.signatures[:, :ENTRY_WORDS], np.uint64, ["C", "W"])
        cells = self.quantiser.find_nearest_cells(signatures, min(lookup.probes, len(self.quantiser)))
        self.fetch_chunks(snapshot, cells)
        order = np.arange(len(cells))
        if len(cells) >= _MIN_SORTED_QUERIES:
            primary = cells[:, 0].copy()
            order[kernels.rank_by_cell(primary, compute_cell_starts(primary, len(self.quantiser)))] = np.arange(
                len(cells)
            )
        skips = np.empty((0, 2), np.int64) if lookup.skips is None else np.asarray(lookup.skips) - snapshot.base
        result = RunNeighbours.allocate(lookup)
        table = self.starts, self.addresses, self.first_runs, masks, np.ascontiguousarray(skips, np.int64)
        results = result.distance, result.run, result.keypoint, result.signatures, result.skipped
        radius = int(np.searchsorted(_SCALED, min(lookup.radius, SIGNATURE_BITS), side="right")) - 1
        slice_count = 4 if len(cells) >= _MIN_SORTED_QUERIES else 1  # A slice loads each of its cells once.
        map_slices(
            lambda part: kernels.scan_cells(signatures, cells, order[part], *table, radius, _SCALED, results),
            len(cells),
            min_length=max(64, 2048 // lookup.probes),
            slices_per_thread=slice_count,
        )
        return result


def _get_groups(snapshot: Snapshot) -> list[_QuantiserGroup]:
    def load_groups() -> list[_QuantiserGroup]:
        segments = SPACES.read_manifest(snapshot).segments
        versions = sorted({segment.quantiser for segment in segments})
        return [
            _QuantiserGroup(snapshot, [segment for segment in segments if segment.quantiser == version])
            for version in versions
        ]

    return snapshot.cache.get_or_compute("table", load_groups)


def _compute_masks(snapshot: Snapshot, lookup: SignatureQuery) -> NDArray[np.uint32]:
    """Return each run's bit mask of eligible pictures, or an empty array if all are eligible."""
    exclude = np.asarray([] if lookup.exclude is None else lookup.exclude, np.int64)
    exclude = to_local_id(exclude[get_shard_number(exclude) == snapshot.shard])
    if not (lookup.selection or len(exclude) or snapshot.header.pictures < snapshot.header.next_picture):
        return np.empty(0, np.uint32)
    rows, selection = snapshot.rows.load_all(), lookup.selection or None
    masks = snapshot.cache.get_or_compute(
        ("masks", selection), lambda: compute_picture_masks(rows, snapshot.get_filter_mask(selection))
    )
    if len(exclude):
        masks, offsets = masks.copy(), rows["offset"][exclude]
        np.bitwise_and.at(masks, exclude - offsets, ~(np.uint32(1) << offsets))
    return masks


def _search_groups(snapshot: Snapshot, lookup: SignatureQuery, masks: NDArray[np.uint32]) -> RunNeighbours:
    groups = _get_groups(snapshot) if len(lookup.signatures) and lookup.k > 0 else []
    return RunNeighbours.merge_parts(
        [group.find_neighbours(snapshot, lookup, masks) for group in groups] or [RunNeighbours.allocate(lookup)]
    )


def find_run_neighbours(snapshot: Snapshot, lookup: SignatureQuery) -> RunNeighbours:
    result = _search_groups(snapshot, lookup, _compute_masks(snapshot, lookup))
    if snapshot.base:
        result.run[:] += snapshot.base
    return result


def find_picture_neighbours(snapshot: Snapshot, lookup: SignatureQuery) -> PictureNeighbours:
    masks = _compute_masks(snapshot, lookup)
    result = _search_groups(snapshot, lookup, masks)
    words = kernels.expand_spans(result.distance, result.run, result.keypoint, masks, SIGNATURE_BITS)
    words.sort()
    index = words & (1 << 31) - 1
    queries, rank = np.divmod(index, lookup.k)
    signatures = result.signatures.reshape(-1, ENTRY_WORDS)
    return PictureNeighbours(
        queries,
        rank,
        result.distance.ravel()[index],
        (words >> 31) + snapshot.base,
        result.keypoint.ravel()[index],
        signatures.take(index, axis=0) if lookup.with_signatures else signatures,
    )


def read_indexed_features(snapshot: Snapshot, first: int, end: int) -> IvfEntries:
    """The live entries of the runs that start in a range of ids within the store, sorted by run."""
    rows = snapshot.rows.get_rows(np.arange(first, min(end + MAX_RUN_LENGTH, snapshot.rows.length)))
    masks = compute_picture_masks(rows, rows["alive"] & (rows["offset"] <= np.arange(len(rows))))
    segments = SPACES.read_manifest(snapshot).segments
    entries = IvfEntries.concatenate(
        [part for segment in segments for part in scan_runs(snapshot, segment, first, end)]
    )
    if any(segment.removed for segment in segments):
        entries = entries[entries.find_visible(masks, first)]
    return entries.sort_by_run()


def search_runs(view: View, lookup: SignatureQuery) -> RunNeighbours:
    """Each signature's k nearest features on any shard, by run and in dense arrays, which suits a large join."""
    return RunNeighbours.merge_parts(view.map_shards(find_run_neighbours, lookup))
