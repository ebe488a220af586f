"""Maintenance of the inverted file: adding, merging and requantising segments."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from smallobjdb.features.keypoint_format import Features
from smallobjdb.index.ivf import kernels
from smallobjdb.index.ivf.layout import (
    CHUNK_ENTRIES,
    CHUNK_SPACE,
    CHUNK_WORDS,
    DIRECTORY_SPACE,
    ENTRY_WORDS,
    SPACES,
    IvfEntries,
    count_chunks,
    read_directory,
    read_entries,
    scan_runs,
)
from smallobjdb.index.ivf.quantiser import (
    SAMPLES_PER_CELL,
    compute_cell_starts,
    read_quantiser,
    train_quantiser,
    write_quantiser,
)
from smallobjdb.index.ivf.reader import read_indexed_features
from smallobjdb.index.protocol import Index, RemovedPictures
from smallobjdb.index.segments import MergePolicy, Segment, SegmentManifest
from smallobjdb.pixels.runs import Run, compute_picture_masks, find_live_pictures
from smallobjdb.pixels.sift_features import load_run_features
from smallobjdb.storage.keyspace import pack_key
from smallobjdb.storage.snapshot import Snapshot, Transaction
from smallobjdb.storage.store import Store
from smallobjdb.threads import map_slices, parallel_map

CELL_ENTRIES = 500  # on average, when a quantiser is trained. Smaller cells scan less, but each visit misses the cache.
MAX_CELLS = 1 << 18  # bounds the memory and time of training
RETRAIN_GROWTH = 2  # keeps the size of cells, and so the cost of a query, within a factor of two
REQUANTISED_PER_ADDED = 4  # old entries requantised per new entry: finishes long before the next doubling
REQUANTISED_IMMEDIATELY = 1 << 18  # entries requantised immediately after training, so a small store never lags
MAX_PASSES = 32  # Each requantising step reads a whole segment, so it moves at least 1 / MAX_PASSES of it.
BATCH_ENTRIES = 1 << 20  # per batch in memory, at about 150 bytes each
POLICY = MergePolicy(max_entries=1 << 27)  # bounds the longest merge, and the spare disk that it needs
_REBUILD_BATCH_PICTURES = 2048  # in one commit


class InvertedFile(Index):
    name = "table"

    def add(self, transaction: Transaction, runs: list[Run]) -> None:
        manifest = SPACES.read_manifest(transaction)
        entries = IvfEntries.concatenate([_make_entries(run.id, run.features, run.indexed) for run in runs])
        _append_segment(transaction, manifest, entries, transaction.header.features)
        _publish_live(transaction, manifest)

    def remove(self, transaction: Transaction, removal: RemovedPictures) -> None:
        """Update the counts only. Searches skip removed entries until a merge drops them."""
        heads, manifest = transaction.rows.get_rows(removal.runs), SPACES.read_manifest(transaction)
        before = heads["stored"].astype(np.int64)
        for index, run in enumerate(removal.runs.tolist()):
            live = find_live_pictures(transaction, run) - run
            parts = [
                part
                for segment in manifest.segments
                if len(live)
                for part in scan_runs(transaction, segment, run, run + 1)
            ]
            heads["stored"][index] = len(
                IvfEntries.concatenate(parts).find_visible(np.array([(1 << live).sum()], np.uint32), run)
            )
        transaction.write_rows(removal.runs, heads)
        manifest.record_removals(removal.runs, before - heads["stored"])
        _publish_live(transaction, manifest)

    def merge(self, store: Store, added: list[Run], *, thorough: bool = False) -> None:
        manifest = requantise_entries(store, thorough)
        while segments := POLICY.select_merge(manifest, thorough):
            _merge_segments(store, manifest, segments)

    def estimate_merge_bytes(self, snapshot: Snapshot) -> int:
        return 8 * CHUNK_WORDS * sum(map(count_chunks, SPACES.read_manifest(snapshot).segments))

    def check(self, snapshot: Snapshot) -> Iterator[str]:
        rows, manifest = snapshot.rows.load_all(), SPACES.read_manifest(snapshot)
        visible, indexed = compute_picture_masks(rows, rows["alive"]), np.zeros(len(rows), np.int64)
        if manifest.quantiser:
            read_quantiser(snapshot, manifest.quantiser)
        for segment in manifest.segments:
            read_directory(snapshot, segment, len(read_quantiser(snapshot, segment.quantiser)))
            for first in range(0, segment.entries, BATCH_ENTRIES):
                entries = read_entries(snapshot, segment.id, first, min(segment.entries, first + BATCH_ENTRIES))
                if entries.runs.max() >= min(segment.end, len(rows)):
                    yield f"segment {segment.id} contains runs outside its range"
                    return
                runs = entries.runs[entries.find_visible(visible)]
                indexed += np.bincount(runs[runs >= segment.first], minlength=len(rows))
        for run in np.flatnonzero(indexed != rows["stored"]).tolist():
            yield f"run {run} has {rows['stored'][run]} features, and the table has {indexed[run]} of them"

    def rebuild(self, store: Store) -> None:
        """Extract the features of every run again from its pixels."""
        with store.read() as snapshot:
            rows, manifest = snapshot.rows.load_all(), SegmentManifest()
            runs = np.flatnonzero(compute_picture_masks(rows, rows["alive"]))
        # This segment has no parts, so readers report damage until the last of its runs has been indexed.
        unfinished = Segment(manifest.allocate_id(), 0, 0, len(rows), 1)
        with store.write() as transaction:
            SPACES.publish_manifest(transaction, SegmentManifest())
            SPACES.publish_manifest(transaction, replace(manifest, segments=[unfinished]))
        for batch in np.split(runs, np.flatnonzero(np.diff(runs // _REBUILD_BATCH_PICTURES)) + 1):
            with store.read() as snapshot:
                parts = list(
                    parallel_map(lambda run: _make_entries(run, *load_run_features(snapshot, run)), batch.tolist())
                )
            with store.write() as transaction:
                heads = transaction.rows.get_rows(batch)
                heads["stored"] = [len(part) for part in parts]
                transaction.write_rows(batch, heads)
                entries = IvfEntries.concatenate(parts)
                _append_segment(
                    transaction, manifest, entries, sum(segment.live for segment in manifest.segments) + len(entries)
                )
                SPACES.publish_manifest(transaction, replace(manifest, segments=[*manifest.segments, unfinished]))
        with store.write() as transaction:
            _publish_live(transaction, manifest)
        self.merge(store, [], thorough=True)


def _make_entries(run: int, features: Features, indexed: NDArray[np.int64]) -> IvfEntries:
    signatures = features.signatures.take(indexed, axis=0)[:, :ENTRY_WORDS]
    return IvfEntries(features.keypoints[indexed], signatures, np.full(len(indexed), run, np.uint32))


def _append_segment(transaction: Transaction, manifest: SegmentManifest, entries: IvfEntries, total: int) -> None:
    """Add the entries of the newest runs as a segment. `total` is the entry count including them."""
    if not len(entries):
        return
    if not manifest.quantiser or total >= RETRAIN_GROWTH * manifest.trained_on:
        _train_quantiser(transaction, manifest, entries, 1 << total.bit_length() - 1)
    manifest.segments.append(_write_segment(transaction, manifest, entries.sort_by_run()))


def _train_quantiser(transaction: Transaction, manifest: SegmentManifest, new: IvfEntries, total: int) -> None:
    """Train on the oldest `total` features, so that the cells do not depend on commit boundaries."""
    cells, rows = min(MAX_CELLS, max(1, total // CELL_ENTRIES)), transaction.rows.load_all()
    end = int(np.searchsorted(np.cumsum(rows["stored"]), total)) + 1
    max_hash = np.uint64((2**64 - 1) // max(1, total // (SAMPLES_PER_CELL * max(cells, 64))))
    stored = (part for segment in manifest.segments for part in scan_runs(transaction, segment, 0, end))
    parts = itertools.chain(stored, [new[np.flatnonzero(new.runs < end)]])
    sample = IvfEntries.concatenate([part[np.flatnonzero(part.compute_hashes() <= max_hash)] for part in parts])
    sample = sample[sample.find_visible(compute_picture_masks(rows, rows["alive"]))]
    quantiser = train_quantiser(sample[np.argsort(sample.compute_hashes())].signatures, cells)
    write_quantiser(transaction, manifest.allocate_quantiser(total), quantiser)


def _fill_chunks(entries: IvfEntries, indices: NDArray[np.int64], chunks: NDArray[np.uint64]) -> None:
    def fill_slice(part: slice) -> None:
        kernels.fill_chunks(
            entries.signatures[part], entries.keypoints[part], entries.runs[part], indices[part], chunks
        )

    map_slices(fill_slice, len(entries), min_length=65_536)


def _write_segment(transaction: Transaction, manifest: SegmentManifest, entries: IvfEntries) -> Segment:
    """Write entries that are in the order of their runs as one segment."""
    quantiser = read_quantiser(transaction, manifest.quantiser)
    segment = Segment(
        manifest.allocate_id(), manifest.quantiser, int(entries.runs[0]), int(entries.runs[-1]) + 1, len(entries)
    )
    cells = quantiser.assign_cells(entries.signatures)
    starts = compute_cell_starts(cells, len(quantiser))
    chunks = np.zeros((count_chunks(segment), CHUNK_WORDS), np.uint64)
    _fill_chunks(entries, kernels.rank_by_cell(cells, starts), chunks)
    for number, chunk in enumerate(chunks):
        transaction.put(CHUNK_SPACE, pack_key(segment.id, number), chunk)
    transaction.put(DIRECTORY_SPACE, pack_key(segment.id), starts.astype(np.uint32))
    return segment


def count_outdated_entries(snapshot: Snapshot) -> int:
    """Count the live entries under an outdated quantiser."""
    manifest = SPACES.read_manifest(snapshot)
    return sum(segment.live for segment in manifest.segments if segment.quantiser != manifest.quantiser)


def requantise_entries(store: Store, thorough: bool) -> SegmentManifest:
    """Requantise the overdue entries, or all outdated ones if `thorough`."""
    with store.read() as snapshot:
        manifest = SPACES.read_manifest(snapshot)
    while count := _count_overdue_entries(manifest, thorough):
        with store.write() as transaction:
            _requantise_batch(transaction, manifest, count)
    return manifest


def _count_overdue_entries(manifest: SegmentManifest, thorough: bool) -> int:
    """How many entries should move to the current quantiser in the next commit."""
    outdated = [segment for segment in manifest.segments if segment.quantiser != manifest.quantiser]
    if not outdated:
        return 0
    added = sum(segment.live for segment in manifest.segments) + manifest.removed - manifest.trained_on
    allowed = 0 if thorough else manifest.trained_on - REQUANTISED_IMMEDIATELY - REQUANTISED_PER_ADDED * added
    overdue, min_step = sum(segment.live for segment in outdated) - allowed, outdated[0].entries // MAX_PASSES
    return max(min_step, min(overdue, BATCH_ENTRIES)) if overdue > (min_step if allowed > 0 else 0) else 0


def _requantise_batch(transaction: Transaction, manifest: SegmentManifest, count: int) -> None:
    """Move about `count` entries, from the first runs of the oldest outdated segments, to a new segment."""
    outdated = POLICY.select_outdated(manifest)
    first = outdated[0].first
    sizes = transaction.rows.load_all()["stored"][first : outdated[-1].end]
    end = min(first + int(np.searchsorted(np.cumsum(sizes), count)) + 1, outdated[-1].end)
    entries = read_indexed_features(transaction, first, end)
    position = manifest.segments.index(outdated[0])
    for segment in outdated:
        if segment.end <= end:
            segment.moved = segment.entries
        elif segment.first < end:
            segment.moved += int(sizes[segment.first - first : end - first].sum())
            segment.first = end
    if len(entries):
        manifest.segments.insert(position, _write_segment(transaction, manifest, entries))
    _publish_live(transaction, manifest)


def _split_cells(offsets: NDArray[np.int64]) -> Iterator[tuple[int, int]]:
    """Split the cells into ranges of about `BATCH_ENTRIES` entries."""
    cuts = np.flatnonzero(np.diff(offsets[:-1] // BATCH_ENTRIES)) + 1
    bounds = [0, *cuts.tolist(), len(offsets) - 1]
    return itertools.pairwise(bounds)


def _merge_segments(store: Store, manifest: SegmentManifest, segments: list[Segment]) -> None:
    with store.write() as transaction:
        merged = Segment(manifest.allocate_id(), manifest.quantiser, segments[0].first, segments[-1].end, 0)
        _publish_live(transaction, manifest)  # reserves the id, even if this merge is interrupted
        cell_count = len(read_quantiser(transaction, manifest.quantiser))
        directories = [read_directory(transaction, segment, cell_count) for segment in segments]
        masks = None
        if any(segment.removed for segment in segments):
            masks = compute_picture_masks(transaction.rows.load_all(), transaction.get_filter_mask(None))
    starts, partial_chunk = np.zeros(cell_count + 1, np.int64), np.zeros(CHUNK_WORDS, np.uint64)
    for low, high in _split_cells(np.sum(directories, axis=0)):
        with store.write() as transaction:
            ranges = zip(segments, directories, strict=True)
            entries = IvfEntries.concatenate(
                [read_entries(transaction, s.id, int(d[low]), int(d[high])) for s, d in ranges]
            )
            batch_cells = np.arange(high - low, dtype=np.int32)
            cells = np.concatenate([np.repeat(batch_cells, np.diff(d[low : high + 1])) for d in directories])
            if masks is not None:
                visible = entries.find_visible(masks)
                entries, cells = entries[visible], cells[visible]
            starts[low : high + 1] = merged.entries + compute_cell_starts(cells, high - low)
            first_chunk = merged.entries // CHUNK_ENTRIES
            merged.entries += len(entries)
            chunks = np.zeros((merged.entries // CHUNK_ENTRIES - first_chunk + 1, CHUNK_WORDS), np.uint64)
            chunks[0] = partial_chunk
            _fill_chunks(
                entries, kernels.rank_by_cell(cells, starts[low : high + 1] - first_chunk * CHUNK_ENTRIES), chunks
            )
            partial_chunk = chunks[-1].copy()
            for number in range(first_chunk, count_chunks(merged)):
                transaction.put(CHUNK_SPACE, pack_key(merged.id, number), chunks[number - first_chunk])
            if high == cell_count:
                transaction.put(DIRECTORY_SPACE, pack_key(merged.id), starts.astype(np.uint32))
                manifest.replace_segments(segments, merged)
                _publish_live(transaction, manifest)


def _publish_live(transaction: Transaction, manifest: SegmentManifest) -> None:
    manifest.segments = [segment for segment in manifest.segments if segment.live > 0]
    SPACES.publish_manifest(transaction, manifest)
