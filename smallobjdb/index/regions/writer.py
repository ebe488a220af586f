"""Keeping the region index in step with the stored pictures and the shipped weights."""

import functools
from collections.abc import Iterator
from itertools import pairwise, takewhile

import numpy as np
from numpy.typing import NDArray

from smallobjdb.features.keypoint_format import MAX_RUN_LENGTH
from smallobjdb.features.regions.extraction import Detections, describe_run, detect_in_picture
from smallobjdb.features.regions.records import Regions, compute_weights_digest, decode_embeddings
from smallobjdb.index.ivf.quantiser import SAMPLES_PER_CELL, compute_cell_starts, train_quantiser, write_quantiser
from smallobjdb.index.protocol import Index, RemovedPictures
from smallobjdb.index.regions import layout
from smallobjdb.index.regions.layout import (
    CELL_SPACE,
    ENTRY,
    MIN_QUANTISED_ENTRIES,
    QUANTISER_SPACE,
    RUN_SPACE,
    SPACES,
)
from smallobjdb.index.regions.reader import read_cell, read_segment_quantiser
from smallobjdb.index.segments import MergePolicy, Segment, SegmentManifest
from smallobjdb.pixels.decoding import read_grey
from smallobjdb.pixels.runs import Run, compute_picture_masks, find_live_pictures
from smallobjdb.progress import Progress
from smallobjdb.shards.shard_set import ShardSet
from smallobjdb.storage.keyspace import Keyspace, pack_key, unpack_key
from smallobjdb.storage.snapshot import Snapshot, Transaction
from smallobjdb.storage.store import Store
from smallobjdb.threads import parallel_map

ENTRIES_PER_CELL = 1024
POLICY = MergePolicy(max_entries=1 << 23)  # A merge holds its entries in memory, at about 100 bytes each.
_PICTURES_PER_COMMIT = 512  # when regions are rebuilt from stored pixels


class RegionIndex(Index):
    name = "regions"

    def add(self, transaction: Transaction, runs: list[Run]) -> None:
        """If the index is behind, `update` indexes these runs too, from their stored pixels."""
        if layout.get_indexed_end(transaction.header) == runs[0].id:
            _append_runs(transaction, {run.id: run.regions for run in runs}, runs[-1].id + len(runs[-1].rows))

    def update(self, shards: ShardSet, progress: Progress) -> None:
        with shards.read() as view:
            pending_counts = [header.next_picture - layout.get_indexed_end(header) for header in view.headers.values()]
        total = sum(pending_counts)
        for shard in range(len(pending_counts)):
            while pending_counts[shard]:
                pending_counts[shard] = shards.run(shard, self._index_next_runs)
                progress("regions", total - sum(pending_counts), total)

    def _index_next_runs(self, store: Store) -> int:
        """Index one commit's worth of stored pixels, and return how many pictures remain."""
        with store.read() as snapshot:
            first, length = layout.get_indexed_end(snapshot.header), snapshot.header.next_picture
            end = first + _PICTURES_PER_COMMIT
            end = length if end >= length else end - int(snapshot.rows.get_rows(end)["offset"])
            rows = snapshot.rows.get_rows(np.arange(first, end))
            runs = (first + np.flatnonzero(compute_picture_masks(rows, rows["alive"]))).tolist()
            regions = dict(zip(runs, parallel_map(functools.partial(_extract_stored_run, snapshot), runs), strict=True))
        with store.write() as transaction:
            _append_runs(transaction, regions, end)
        self.merge(store, [])
        return length - end

    def remove(self, transaction: Transaction, removal: RemovedPictures) -> None:
        """Regions are deleted at once. Their signatures remain until a merge, and lead to nothing."""
        if not (len(removal.runs) and transaction.header.region_end):
            return
        manifest, removed_counts = SPACES.read_manifest(transaction), []
        for run in removal.runs.tolist():
            regions = layout.read_run_regions(transaction, run).copy()
            regions["frame_mask"] &= np.uint32((1 << find_live_pictures(transaction, run) - run).sum())
            layout.write_run_regions(transaction, run, regions[regions["frame_mask"] != 0])
            removed_counts.append(np.count_nonzero(regions["frame_mask"] == 0))
        manifest.record_removals(removal.runs, np.array(removed_counts))
        _publish_manifest(transaction, manifest)

    def merge(self, store: Store, added: list[Run], *, thorough: bool = False) -> None:
        with store.read() as snapshot:
            manifest = SPACES.read_manifest(snapshot) if layout.get_indexed_end(snapshot.header) else SegmentManifest()
        while segments := POLICY.select_merge(manifest, thorough):
            with store.write() as transaction:
                manifest.replace_segments(
                    segments, _write_segment(transaction, manifest, segments[0].first, segments[-1].end)
                )
                _publish_manifest(transaction, manifest)

    def estimate_merge_bytes(self, snapshot: Snapshot) -> int:
        return snapshot.header.sizes.get(CELL_SPACE, 0)

    def check(self, snapshot: Snapshot) -> Iterator[str]:
        """An index that is behind, or that other weights made, has no fault: `update` completes it."""
        rows = snapshot.rows.load_all()
        live_masks, missing_counts = compute_picture_masks(rows, rows["alive"]), np.zeros(len(rows), np.int64)
        for (run,) in map(unpack_key, snapshot.iter_keys(RUN_SPACE)):
            masks = layout.read_run_regions(snapshot, run)["frame_mask"]
            if run >= len(rows) or (masks & ~live_masks[run]).any():
                yield f"run {run} has regions in pictures that are not stored"
                return
            missing_counts[run] = len(masks)
        for segment in SPACES.read_manifest(snapshot).segments:
            if (count := missing_counts[segment.first : segment.end].sum()) != segment.live:
                yield f"region segment {segment.id} lists {segment.live} regions, and its runs have {count}"
            quantiser = read_segment_quantiser(snapshot, segment)
            for cell in range(len(quantiser) if quantiser else 1):
                np.subtract.at(missing_counts, read_cell(snapshot, segment, cell)[1].clip(max=len(rows) - 1), 1)
        for run in np.flatnonzero(missing_counts > 0).tolist():
            yield f"{missing_counts[run]} regions of run {run} have no signature"

    def rebuild(self, store: Store) -> None:
        with store.write() as transaction:
            _clear_index(transaction)


def _extract_stored_run(snapshot: Snapshot, run: int) -> Regions:
    live_pictures = find_live_pictures(snapshot, run).tolist()
    pictures: list[Detections | None] = [None] * MAX_RUN_LENGTH
    row = snapshot.rows.get_rows(live_pictures[0])
    for picture in live_pictures:
        grey = read_grey(snapshot, snapshot.base + picture)
        pictures[picture - run] = detect_in_picture(grey, is_frame=bool(row["recording"]))
    return describe_run(pictures, int(row["width"]))


def _clear_index(transaction: Transaction) -> None:
    transaction.header.region_end = 0
    transaction.clear(RUN_SPACE)
    SPACES.publish_manifest(transaction, SegmentManifest())


def _append_runs(transaction: Transaction, regions: dict[int, Regions], end: int) -> None:
    if not (first := layout.get_indexed_end(transaction.header)):
        _clear_index(transaction)  # It may hold the regions of other weights.
    for run, run_regions in regions.items():
        layout.write_run_regions(transaction, run, run_regions)
    manifest = SPACES.read_manifest(transaction)
    manifest.segments.append(_write_segment(transaction, manifest, first, end))
    _publish_manifest(transaction, manifest)
    transaction.header.region_weights, transaction.header.region_end = compute_weights_digest(), end


def _compute_entries(keys: Keyspace, first: int, end: int) -> NDArray[np.void]:
    parts = []
    for (run,) in takewhile(
        lambda name: name[0] < end, map(unpack_key, keys.iter_keys(RUN_SPACE, start=pack_key(first)))
    ):
        regions = layout.read_run_regions(keys, run)
        parts.append(np.empty(len(regions), ENTRY))
        parts[-1]["signature"], parts[-1]["run"] = (
            layout.compute_signatures(decode_embeddings(regions["embedding"])),
            run,
        )
    return layout.concatenate_records(parts, ENTRY)


def _write_segment(transaction: Transaction, manifest: SegmentManifest, first: int, end: int) -> Segment:
    """Index the stored regions of the runs from `first` to `end`, under a quantiser of the segment's own."""
    entries = _compute_entries(transaction, first, end)
    segment, starts = Segment(manifest.allocate_id(), 0, first, end, len(entries)), np.array([0, len(entries)])
    if len(entries) >= MIN_QUANTISED_ENTRIES:
        signatures, cell_count = np.ascontiguousarray(entries["signature"]), len(entries) // ENTRIES_PER_CELL
        quantiser = train_quantiser(
            np.random.default_rng(0).choice(signatures, 2 * SAMPLES_PER_CELL * cell_count, replace=False), cell_count
        )
        write_quantiser(transaction, segment.id, quantiser, QUANTISER_SPACE)
        cells = quantiser.assign_cells(signatures)
        entries, starts = entries[np.argsort(cells, kind="stable")], compute_cell_starts(cells, len(quantiser))
    for cell, (start, stop) in enumerate(pairwise(starts.tolist())):
        # Signatures come first, so that they are aligned.
        transaction.put(
            CELL_SPACE, pack_key(segment.id, cell), entries["signature"][start:stop], entries["run"][start:stop]
        )
    return segment


def _publish_manifest(transaction: Transaction, manifest: SegmentManifest) -> None:
    manifest.segments = [segment for segment in manifest.segments if segment.live]
    SPACES.publish_manifest(transaction, manifest)
