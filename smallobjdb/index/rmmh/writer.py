"""Maintenance of the RMMH tables, in stores that have them."""

from collections.abc import Iterator

import numpy as np

from smallobjdb.errors import DamagedError
from smallobjdb.index.protocol import Index
from smallobjdb.index.rmmh import tables
from smallobjdb.index.rmmh.tables import RECORD_SPACE, RUNS_SPACE, SPACES, TABLE_SPACE
from smallobjdb.index.segments import MergePolicy, Segment, SegmentManifest
from smallobjdb.pixels.runs import Run
from smallobjdb.progress import Progress
from smallobjdb.shards.shard_set import ShardSet
from smallobjdb.storage.keyspace import pack_key
from smallobjdb.storage.snapshot import Snapshot
from smallobjdb.storage.store import Store


class RmmhTables(Index):
    name = "RMMH tables"

    def update(self, shards: ShardSet, progress: Progress) -> None:
        for shard in range(len(shards)):
            shards.run(shard, update_tables)

    def merge(self, store: Store, added: list[Run], *, thorough: bool = False) -> None:
        if not added:  # new runs wait for `update`, which indexes a whole ingest as one segment
            update_tables(store, thorough=thorough)

    def check(self, snapshot: Snapshot) -> Iterator[str]:
        for segment in tables.read_segments(snapshot):
            for table in range(segment.stored):
                if not segment.is_table_valid(snapshot, table):
                    yield f"RMMH table {table} of segment {segment.id} does not fit the features"

    def rebuild(self, store: Store) -> None:
        with store.write() as transaction:
            try:
                count = SPACES.read_manifest(transaction).quantiser
            except DamagedError:  # the next `mine` that needs the tables sets their count
                count = 0
            SPACES.publish_manifest(transaction, SegmentManifest(quantiser=count))
        update_tables(store)


def update_tables(store: Store, count: int = 0, *, thorough: bool = False) -> None:
    """Raise the stored table count to at least `count`, and bring the tables up to date."""
    with store.read() as snapshot:
        manifest, end = SPACES.read_manifest(snapshot), snapshot.header.next_picture
        altered = set()
        for listed, segment in zip(manifest.segments, tables.read_segments(snapshot), strict=True):
            listed.removed = listed.entries - segment.live
            altered |= {listed.id} if segment.altered else set()
    if not (count or manifest.quantiser):
        return
    if count > manifest.quantiser or manifest.end < end:
        manifest.quantiser = max(count, manifest.quantiser)
        _rewrite_segments(store, manifest, manifest.end, end)
    for listed in [segment for segment in manifest.segments if segment.id in altered]:
        _rewrite_segments(store, manifest, listed.first, listed.end)
    policy = MergePolicy(max_entries=tables.MAX_FEATURES // 2)
    while due := policy.select_outdated(manifest) or policy.select_merge(manifest, thorough):
        _rewrite_segments(store, manifest, due[0].first, due[-1].end)


def _rewrite_segments(store: Store, manifest: SegmentManifest, first: int, end: int) -> None:
    """Replace the segments of a range of runs, with a commit for each table."""
    with store.write() as transaction:
        SPACES.publish_manifest(transaction, manifest)  # clears what an interrupted rewrite left under the next ids
    with store.read() as snapshot:
        parts = list(tables.build_segments(snapshot, np.arange(first, end)))
    segments = [segment for segment in manifest.segments if not first <= segment.first < end]
    for part in parts:
        segment_id = manifest.allocate_id()
        segments.append(Segment(segment_id, manifest.quantiser, int(part.runs[0]), int(part.runs[-1]) + 1, part.live))
        with store.write() as transaction:
            transaction.put(RUNS_SPACE, pack_key(segment_id), part.listing.astype(np.uint32))
            for run, record in zip(part.runs.tolist(), part.records, strict=True):
                transaction.put(RECORD_SPACE, pack_key(segment_id, run), record)
        for table in range(manifest.quantiser):
            with store.write() as transaction:
                transaction.put(TABLE_SPACE, pack_key(segment_id, table), part.make_table(transaction, table))
    manifest.segments = sorted(segments, key=lambda segment: segment.first)
    with store.write() as transaction:
        SPACES.publish_manifest(transaction, manifest)
