"""Commit mining results without overwriting concurrent changes by users or other runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from smallobjdb import boxes
from smallobjdb.boxes import Box
from smallobjdb.catalog import instances, object_records
from smallobjdb.catalog.insertion import delete_detected_instances, insert_instances
from smallobjdb.catalog.instances import CONFIRMED, Instances
from smallobjdb.catalog.listing import LISTED_KINDS
from smallobjdb.catalog.summary import compute_area_fractions
from smallobjdb.catalog.transaction import CatalogTransaction, edit_catalog
from smallobjdb.features.keypoint_format import unpack_keypoints
from smallobjdb.index.watermarks import Watermark
from smallobjdb.pixels.sift_features import load_picture_features
from smallobjdb.shards.shard_set import ShardSet
from smallobjdb.storage.ids import get_shard_number
from smallobjdb.storage.snapshot import Snapshot

MAX_COVER_SAMPLES = 2  # Cover is measured on this many instances, since each costs its picture's features.


@dataclass(frozen=True, eq=False, kw_only=True)
class ObjectUpdate:
    """A new object, or a change to a stored one. A field that is None stays as it is."""

    id: int | None = None
    kind: str | None = None
    box: Box | None = None
    detail: float | None = None
    evidence: Mapping[str, float] | None = None
    cover: float | None = None
    """It is measured here for an object that has none."""
    added: Instances = field(default_factory=lambda: instances.allocate_instances(0))
    """Each replaces any detected instance that it overlaps."""
    dropped: Instances = field(default_factory=lambda: instances.allocate_instances(0))
    replace: bool = False
    """Drop all the instances that were found before."""
    exemplars: Instances | None = None
    absorbs: Sequence[int] = ()
    """Stored objects that become aliases of this one. Their instances are dropped, so `added` must hold them."""


def commit_updates(
    shards: ShardSet,
    updates: Sequence[ObjectUpdate],
    *,
    revision: int,
    visited: Mapping[int, list[Box]] | None = None,
    mined: Mapping[str, Watermark] | None = None,
) -> list[int] | None:
    """Commit `updates` and return their object ids, or return None on a conflict with a concurrent change.

    `revision` is the catalogue revision that the updates were computed from. Each commit increments it.
    """
    with edit_catalog(shards, "mine") as transaction:
        absorbed = [
            transaction.objects[entry] for update in updates for entry in update.absorbs if entry in transaction.objects
        ]
        if transaction.state.revision != revision or any(entry.curated for entry in absorbed):
            return None
        ids = [_apply_update(transaction, update) for update in updates]
        for picture, windows in (visited or {}).items():
            if transaction.archive.pictures.get_live_mask([picture])[0]:
                object_records.add_visited(transaction, picture, windows)
        if mined:
            transaction.clear(object_records.VISITED)
        transaction.state = replace(
            transaction.state, revision=revision + 1, mined={**transaction.state.mined, **(mined or {})}
        )
        return ids


def _apply_update(transaction: CatalogTransaction, update: ObjectUpdate) -> int:
    # An object whose pictures were all removed during the run has been deleted, and its id is not used again.
    record = transaction.objects[update.id] if update.id in transaction.objects else transaction.create_object()
    for alias in (entry for entry in update.absorbs if entry in transaction.objects):
        instances.write_rows(transaction, alias, instances.allocate_instances(0))
        instances.write_exemplars(transaction, alias, instances.allocate_instances(0))
        transaction.update_object(
            alias, merged_into=record.id, box=(), detail=0.0, evidence={}, cover=0.0, suggested_name=None
        )
    if record.watched or record.adopted or not (record.box or update.box):
        return record.id
    fields: dict[str, object] = {"detail": update.detail, "evidence": update.evidence, "cover": update.cover}
    if not record.curated:
        fields |= {"kind": update.kind, "box": update.box and [*map(float, update.box)]}
    transaction.update_object(record.id, **{name: value for name, value in fields.items() if value is not None})
    stored = instances.read_rows(transaction, record.id) if update.replace else update.dropped
    delete_detected_instances(
        transaction, record.id, stored[np.isin(get_shard_number(stored["picture"]), transaction.archive.shards)]
    )
    insert_instances(transaction, record.id, update.added, replace=True)
    if update.exemplars is not None:
        stored = transaction.read_exemplars(record.id)
        instances.write_exemplars(
            transaction,
            record.id,
            instances.concatenate_instances([update.exemplars, stored[stored["origin"] == CONFIRMED]]),
        )
        instances.mark_stale(transaction, record.id)
    if (
        record.box
        and not record.curated
        and boxes.compute_iou(record.extent, transaction.objects[record.id].extent) < 0.9
    ):
        transaction.update_object(record.id, suggested_name=None, cover=update.cover or 0.0)
    measure_cover(transaction, record.id, update.added)
    return record.id


def measure_cover(transaction: CatalogTransaction, object_id: int, rows: Instances) -> None:
    """Set an object's cover from `rows` if it is unset. Unlisted kinds use the area fraction instead."""
    record, view, rows = transaction.objects[object_id], transaction.archive, transaction.filter_alive(rows)
    if record.cover or not len(rows):
        return
    if record.kind in LISTED_KINDS:
        sample = instances.sample_uniformly(rows, MAX_COVER_SAMPLES)
        fractions = np.array(
            [view.call_owner_shard(row["picture"], _compute_feature_fraction, instances.get_box(row)) for row in sample]
        )
    else:
        fractions = compute_area_fractions(rows, view.pictures[rows["picture"]])
    transaction.update_object(object_id, cover=float(fractions.mean()))


def _compute_feature_fraction(snapshot: Snapshot, picture: int, box: Box) -> float:
    positions = (
        unpack_keypoints(load_picture_features(snapshot, picture).keypoints)[:, :2] / snapshot.pictures[picture]["zoom"]
    )
    return float(boxes.contains_points(box, positions).sum() / max(len(positions), 1))
