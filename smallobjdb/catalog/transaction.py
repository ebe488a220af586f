"""Catalogue transactions: writes are buffered while all shards are readable, then committed atomically."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smallobjdb.catalog import instances, object_records
from smallobjdb.catalog.instances import BLOCK_SHIFT, PAGE_SHIFT, Instances
from smallobjdb.catalog.object_records import SUBTOTALS, ObjectRecord, list_member_ids
from smallobjdb.catalog.summary import (
    SUBTOTAL,
    ObjectSummary,
    compute_subtotal,
    get_possible_occurrence_count,
    sum_subtotals,
)
from smallobjdb.shards.shard_set import ShardSet
from smallobjdb.shards.view import PRIMARY_SHARD, View
from smallobjdb.storage.ids import get_shard_number
from smallobjdb.storage.keyspace import WritableKeyspace, pack_key
from smallobjdb.storage.snapshot import Snapshot, Transaction
from smallobjdb.tracking.independence import select_independent

MIN_EXEMPLARS = 3  # Below this, exemplars are refilled from the best other instances.
MIN_WATCHED_EXEMPLARS = 12  # Additional exemplars improve a watch's recall on small instances.

PendingWrites = dict[str, dict[bytes, bytes | None]]
"""By space and name, each new value, or None for one that is deleted."""


class CatalogTransaction(WritableKeyspace):
    """A write buffer over the primary shard's keys. Only `edit_catalog` commits it."""

    def __init__(self, archive: View) -> None:
        self.archive, self.path = archive, archive.origin.path
        self.writes: PendingWrites = defaultdict(dict)
        self.state = archive.call_primary_shard(object_records.read_catalog_state)
        self.objects = dict(archive.call_primary_shard(object_records.read_objects))
        self._names_by_prefix: dict[tuple[str, bytes], set[bytes]] = defaultdict(set)
        self._changed_ids: set[int] = set()
        self._families: dict[int, list[ObjectRecord]] | None = None

    def get_value(self, space: str, name: bytes = b"") -> memoryview | None:
        pending = self.writes.get(space, {})
        value = pending[name] if name in pending else self.archive.call_primary_shard(_read_value, space, name)
        return None if value is None else memoryview(value)

    def iter_keys(self, space: str, prefix: bytes = b"", start: bytes = b"") -> Iterator[bytes]:
        pending = self.writes.get(space, {})
        candidate_names = self._names_by_prefix.get((space, prefix[:8]), ()) if len(prefix) >= 8 else pending
        stored_names = [
            name for name in self.archive.call_primary_shard(_list_names, space, prefix, start) if name not in pending
        ]
        added_names = [name for name in candidate_names if pending[name] is not None and name.startswith(prefix)]
        return iter(sorted(stored_names + [name for name in added_names if name >= start]))

    def put(self, space: str, name: bytes, *member_ids: bytes | memoryview | NDArray[Any]) -> None:
        self.writes[space][name] = b"".join(map(bytes, member_ids))
        self._names_by_prefix[space, name[:8]].add(name)

    def delete(self, space: str, name: bytes = b"") -> None:
        self.writes[space][name] = None

    def create_object(self, **fields: Any) -> ObjectRecord:
        record = ObjectRecord(self.state.next_object, **fields)
        self.state = replace(self.state, next_object=record.id + 1)
        self.objects[record.id], self._families = record, None
        self._changed_ids.add(record.id)
        instances.mark_stale(self, record.id)
        return record

    def update_object(self, object_id: int, **fields: Any) -> None:
        old, new = self.objects[object_id], replace(self.objects[object_id], **fields)
        self.objects[object_id] = new
        self._changed_ids.add(object_id)
        if new.merged_into != old.merged_into:
            self._families = None
            self.clear(SUBTOTALS, pack_key(object_id))
            for affected_id in (object_id, old.merged_into or object_id):
                self._invalidate_family(affected_id)
        if old.curated and not new.curated:
            instances.mark_stale(self, object_id)

    def get_family(self, object_id: int) -> list[ObjectRecord]:
        """Return the records of the family that contains `object_id`, with the root first."""
        if self._families is None:
            self._families = object_records.group_families(self.objects)
        return [
            self.objects[member.id]
            for member in self._families[object_records.resolve_root(self.objects, object_id).id]
        ]

    def _invalidate_family(self, object_id: int) -> None:
        """Invalidate all subtotals of the family that contains `object_id`."""
        root_id = object_records.resolve_root(self.objects, object_id).id
        self.clear(SUBTOTALS, pack_key(root_id))
        instances.mark_stale(self, root_id)

    def allocate_number(self) -> int:
        self.state = replace(self.state, next_number=self.state.next_number + 1)
        return self.state.next_number - 1

    def increment_revision(self) -> None:
        self.state = replace(self.state, revision=self.state.revision + 1)

    def filter_alive(self, rows: Instances) -> Instances:
        return rows[self.archive.pictures.get_live_mask(rows["picture"])]

    def read_exemplars(self, object_id: int) -> Instances:
        return self.filter_alive(instances.read_exemplars(self, [object_id])[object_id])

    def update_totals(self) -> None:
        """Update the exemplars and totals of changed objects, and delete uncurated objects with no instances."""
        blocks_by_root: dict[int, set[int]] = defaultdict(set)
        for object_id, blocks in instances.read_stale(self).items():
            # A shard that is opened alone cannot count the others' pictures, so their blocks stay stale.
            for block in filter(self._can_count, blocks):
                self.delete(instances.STALE, pack_key(object_id, block))
                blocks_by_root[object_records.resolve_root(self.objects, object_id).id].add(block)
        empty_ids = [
            member
            for root_id, blocks in blocks_by_root.items()
            for member in self._update_family_totals(self.get_family(root_id), blocks)
        ]
        for object_id in empty_ids:
            del self.objects[object_id]
            self._changed_ids.add(object_id)
            self._families = None

    def _can_count(self, block: int) -> bool:
        return get_shard_number(block << BLOCK_SHIFT << PAGE_SHIFT) in self.archive.shards

    def _update_family_totals(self, family: list[ObjectRecord], blocks: set[int]) -> list[int]:
        """Returns the ids that are to be deleted."""
        root_id, member_ids = family[0].id, list_member_ids(family)
        pages = sorted({page for member in member_ids for page in instances.list_object_pages(self, member)})
        if not any(self.iter_keys(SUBTOTALS, pack_key(root_id))):
            blocks = blocks | {page >> BLOCK_SHIFT for page in pages}
        for member in member_ids:
            self._refill_exemplars(self.objects[member])
        for block in blocks:
            block_pages = [page for page in pages if page >> BLOCK_SHIFT == block]
            if not self._can_count(block):
                instances.mark_stale(self, root_id, block_pages[0])
            elif len(
                accepted := self.filter_alive(
                    instances.filter_accepted(instances.read_merged(self, member_ids, block_pages))
                )
            ):
                SUBTOTAL.write(self, SUBTOTALS, pack_key(root_id, block), compute_subtotal(self.archive, accepted))
            else:
                self.delete(SUBTOTALS, pack_key(root_id, block))
        if not any(member.curated for member in family):
            for record, space in itertools.product(
                family, (*object_records.CROP_SPACES, object_records.OUTLINE_HISTORY)
            ):
                self.clear(space, pack_key(record.id))
            if not pages:
                for record in family:
                    self.clear(instances.STALE, pack_key(record.id))
                return [member.id for member in family]
        subtotals = [SUBTOTAL.decode(fields) for _, fields in self.iter_records(SUBTOTALS, pack_key(root_id))]
        self.update_object(
            root_id,
            summary=sum_subtotals(subtotals, instances.concatenate_instances(map(self.read_exemplars, member_ids))),
        )
        for record in family[1:]:
            if record.summary.instances:
                self.update_object(record.id, summary=ObjectSummary())
        return []

    def _refill_exemplars(self, record: ObjectRecord) -> None:
        """Drop exemplars that are no longer accepted, and refill from the best recent instances."""
        stored = instances.read_exemplars(self, [record.id])[record.id]
        rows = instances.filter_accepted(
            instances.read_rows(self, record.id, instances.get_picture_pages(stored["picture"]))
        )
        rows = rows[
            self.archive.pictures.get_live_mask(rows["picture"])
            | ~np.isin(get_shard_number(rows["picture"]), self.archive.shards)
        ]
        exemplars = rows[list(dict.fromkeys(instances.find_overlapping_pairs(stored, rows)[1].tolist()))]
        target_count = MIN_WATCHED_EXEMPLARS if record.watched else MIN_EXEMPLARS
        pages = instances.list_object_pages(self, record.id) if len(exemplars) < target_count else []
        while pages:
            pages, latest = pages[: -(1 << BLOCK_SHIFT)], pages[-(1 << BLOCK_SHIFT) :]
            if len(rows := self.filter_alive(instances.filter_accepted(instances.read_rows(self, record.id, latest)))):
                rows = instances.sort_by_quality(rows[~np.isin(rows["scene"], exemplars["scene"])])
                exemplars = instances.concatenate_instances(
                    [exemplars, self._select_independent(rows)[: target_count - len(exemplars)]]
                )
                break
        if exemplars.tobytes() != stored.tobytes():
            instances.write_exemplars(self, record.id, exemplars)

    def _select_independent(self, rows: Instances) -> Instances:
        """One instance for each occurrence, in the order given."""
        return rows[np.sort(select_independent(self.archive.pictures[rows["picture"]], rows["scene"], rows["picture"]))]

    def collect_writes(self) -> PendingWrites:
        self.update_totals()
        object_records.write_objects(self, {object_id: self.objects.get(object_id) for object_id in self._changed_ids})
        if instances.STALE in self.writes:
            self.state = replace(self.state, chances=sum(self.archive.map_shards(get_possible_occurrence_count)))
        if self.state != self.archive.call_primary_shard(object_records.read_catalog_state):
            object_records.CATALOG_STATE.write(self, object_records.STATE_SPACE, b"", self.state)
        return dict(self.writes)


@contextmanager
def edit_catalog(shards: ShardSet, purpose: str) -> Iterator[CatalogTransaction]:
    """Yield a transaction under the write lock, and commit it unless the block raises."""
    with shards.write_lock(purpose):
        with shards.read() as view:
            yield (transaction := CatalogTransaction(view))
            writes = transaction.collect_writes()
        if writes:
            shards.commit(PRIMARY_SHARD, _apply_writes, writes)


def refresh_totals(shards: ShardSet) -> None:
    """Update stale totals after a removal or relabelling, and delete uncurated objects with no instances."""
    with shards.read() as view:
        stale = view.call_primary_shard(instances.read_stale)
    if stale:
        with edit_catalog(shards, "counting objects"):
            pass


def _read_value(snapshot: Snapshot, space: str, name: bytes) -> bytes | None:
    value = snapshot.get_value(space, name)
    return None if value is None else bytes(value)


def _list_names(snapshot: Snapshot, space: str, prefix: bytes, start: bytes) -> Sequence[bytes]:
    return list(snapshot.iter_keys(space, prefix, start))


def _apply_writes(transaction: Transaction, writes: PendingWrites) -> None:
    for space, values in writes.items():
        for name, value in values.items():
            if value is None:
                transaction.delete(space, name)
            else:
                transaction.put(space, name, value)
