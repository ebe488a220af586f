"""Split an object that mixes two designs, and undo a split."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from smallobjdb.boxes import Box
from smallobjdb.catalog import crops, instances
from smallobjdb.catalog.corrections import (
    MAX_CROPS,
    expand_to_appearances,
    make_missing_instance_error,
    read_picture_instances,
    select_instance,
)
from smallobjdb.catalog.insertion import apply_feedback
from smallobjdb.catalog.instances import CONFIRMED, DETECTED, SPLIT_OFF, Instances
from smallobjdb.catalog.object_records import REPLACED, list_member_ids
from smallobjdb.catalog.transaction import CatalogTransaction
from smallobjdb.errors import Error, NotFoundError
from smallobjdb.storage.keyspace import pack_key, unpack_key


def split_object(
    transaction: CatalogTransaction, object_id: int, pictures: Sequence[int], box: Box | None
) -> list[int]:
    """Move an object's instances in these pictures, and those more like them, to a new object. Returns both ids."""
    root_id = transaction.get_family(object_id)[0].id
    if any(element.clip for element in transaction.get_family(root_id)):
        raise Error(f"Object {object_id} is a clip, which cannot be split; reject the airings that are wrong.")
    if box is None:
        examples = instances.filter_accepted(read_picture_instances(transaction, root_id, pictures))
    else:
        examples = instances.filter_accepted(
            instances.concatenate_instances(select_instance(transaction, root_id, element, box) for element in pictures)
        )
    if missing := [element for element in pictures if element not in examples["picture"]]:
        raise make_missing_instance_error(object_id, missing[0], box)
    regions, halves = expand_to_appearances(transaction, root_id, examples), list[int]()
    for member_id in list_member_ids(transaction.get_family(root_id)):
        if instances.compute_overlap_mask(instances.read_instances(transaction, [member_id]), regions).any():
            halves.append(_split_member(transaction, member_id, examples, regions))
    for element in halves[1:]:
        transaction.update_object(element, merged_into=halves[0])
    apply_feedback(transaction, root_id)
    if not (
        transaction.get_family(root_id)[0].watched
        or len(
            instances.filter_accepted(
                instances.read_merged(transaction, list_member_ids(transaction.get_family(root_id)))
            )
        )
    ):
        raise Error(f"That would take every instance of object {root_id}, and leave nothing to split them from.")
    transaction.increment_revision()
    return [halves[0], root_id]


def _split_member(transaction: CatalogTransaction, member_id: int, examples: Instances, regions: Instances) -> int:
    """Create the new object in the same reference plane. The split's classifier assigns later instances."""
    old = transaction.objects[member_id]
    half = transaction.create_object(
        kind=old.kind,
        box=old.box,
        outline=old.outline,
        detail=old.detail,
        cover=old.cover,
        protected=True,
        split_from=member_id,
    )
    transaction.update_object(member_id, protected=True)
    rows = instances.read_rows(transaction, member_id)
    selected = instances.compute_overlap_mask(rows, regions) & (rows["origin"] <= CONFIRMED)
    moved = rows[selected]
    moved["origin"], rows["origin"][selected] = CONFIRMED, SPLIT_OFF
    instances.write_rows(transaction, member_id, rows)
    instances.write_rows(transaction, half.id, moved)
    for row in moved[instances.compute_overlap_mask(moved, examples)][: MAX_CROPS[crops.CONFIRMED]]:
        crops.store_instance_crop(transaction, member_id, row, crops.REJECTED, receiver=half.id)
    return half.id


def undo_split(transaction: CatalogTransaction, object_id: int, pictures: Sequence[int]) -> list[int]:
    """Give a split-off object's instances back. It is named by its own id, or by the other half's and a picture."""
    family = transaction.get_family(object_id)
    ids, halves = {record.id for record in family}, []
    for half in (
        record for record in transaction.objects.values() if record.split_from in ids and record.id not in ids
    ):
        if np.isin(instances.read_instances(transaction, [half.id])["picture"], pictures).any() or not pictures:
            halves.append(half)
    split_members = [record for record in family if record.split_from is not None]
    halves = split_members if split_members and not (pictures and halves) else halves[-1:]
    if not halves:
        raise NotFoundError(
            f"There is no split to undo for object {object_id}{' at those pictures' if pictures else ''}."
        )
    for half in [record for record in transaction.get_family(halves[0].id) if record.split_from is not None]:
        assert half.split_from is not None
        _merge_split_member(transaction, half.id, half.split_from)
    apply_feedback(transaction, halves[0].id, restore=True)
    transaction.increment_revision()
    return [transaction.get_family(halves[0].id)[0].id]


def _merge_split_member(transaction: CatalogTransaction, half: int, member_id: int) -> None:
    rows, split_rows = instances.read_rows(transaction, member_id), instances.read_rows(transaction, half)
    split_rows = split_rows[split_rows["origin"] != SPLIT_OFF]
    split_rows["origin"][(split_rows["origin"] == CONFIRMED) & (split_rows["correction"] == 0)] = DETECTED
    instances.write_rows(
        transaction,
        member_id,
        instances.concatenate_instances([rows[~instances.compute_overlap_mask(rows, split_rows)], split_rows]),
    )
    instances.write_rows(transaction, half, split_rows[:0])
    instances.write_exemplars(transaction, half, split_rows[:0])
    for name in transaction.iter_keys(REPLACED, pack_key(half)):
        transaction.put(REPLACED, pack_key(member_id, unpack_key(name)[1]), transaction.require_value(REPLACED, name))
        transaction.delete(REPLACED, name)
    for crop in (*crops.read_crops(transaction, member_id), *crops.read_crops(transaction, half)):
        if crop.object == half and crop.role in MAX_CROPS:
            crops.write_crop(transaction, replace(crop, object=member_id), crops.read_content(transaction, crop))
        if half in (crop.object, crop.receiver):
            crops.delete_crop(transaction, crop)
    for record in [record for record in transaction.objects.values() if record.split_from == half]:
        transaction.update_object(record.id, split_from=member_id)
    merged_into = None if transaction.get_family(member_id)[0].id == half else member_id
    transaction.update_object(
        half, merged_into=merged_into, box=(), name=None, hidden=False, pinned=False, split_from=None
    )
