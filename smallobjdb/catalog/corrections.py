"""Instance corrections (reject, confirm, move) and their undo.

Each correction has a number. The rows that it sets carry that number, and the rows that it replaces are stored under
it.
"""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from smallobjdb import boxes
from smallobjdb.boxes import Box
from smallobjdb.catalog import crops, instances, near_misses, outlines
from smallobjdb.catalog.insertion import apply_feedback
from smallobjdb.catalog.instances import CONFIRMED, INSTANCE, REJECTED, SPLIT_OFF, Instances, get_box
from smallobjdb.catalog.object_records import REPLACED, list_member_ids
from smallobjdb.catalog.summary import is_airing
from smallobjdb.catalog.transaction import CatalogTransaction
from smallobjdb.errors import Error, NotFoundError, Notice, UsageError
from smallobjdb.index.clips.timelines import gather_timeline_rows, group_timeline_appearances
from smallobjdb.storage.keyspace import pack_key

MAX_CROPS = {crops.REJECTED: 64, crops.CONFIRMED: 8}  # Only the latest corrections are training examples.
MIN_UNMOVED_IOU = 0.9  # A box with at least this IoU selects an instance without moving it.

_ROLES = {CONFIRMED: crops.CONFIRMED, REJECTED: crops.REJECTED}


def reject_instance(
    transaction: CatalogTransaction, object_id: int, picture: int, box: Box | None, *, each_picture: bool = False
) -> None:
    if len(near_miss := _select_near_miss(transaction, object_id, picture, box)):
        # It is no training example: a near miss may be a true instance that is badly aligned.
        _insert_reviewed_row(transaction, int(near_miss["member"][0]), near_miss["instance"].copy(), REJECTED)
        return
    row = select_instance(transaction, object_id, picture, box)
    if not len(row):
        raise make_missing_instance_error(object_id, picture, box)
    targets, number = (
        row if each_picture else expand_to_appearances(transaction, object_id, row),
        transaction.state.next_number,
    )
    record_correction(transaction, object_id, targets, REJECTED)
    apply_feedback(transaction, object_id)
    # An appearance may include true instances, which the new classifier can identify.
    if (is_positive := _compute_positive_mask(transaction, object_id, number, targets[1:])).any():
        revert_corrections(transaction, object_id, number)
        record_correction(transaction, object_id, targets[np.append(True, ~is_positive)], REJECTED)
        apply_feedback(transaction, object_id)


def _compute_positive_mask(
    transaction: CatalogTransaction, object_id: int, number: int, targets: Instances
) -> NDArray[np.bool_]:
    from smallobjdb.catalog import feedback

    is_positive = np.zeros(len(targets), bool)
    for member_id in list_member_ids(transaction.get_family(object_id)) if len(targets) else ():
        rows = instances.read_rows(transaction, member_id, instances.get_picture_pages(targets["picture"]))
        is_positive |= instances.compute_overlap_mask(
            targets,
            feedback.select_clear_positives(
                transaction, member_id, number, rows[instances.compute_overlap_mask(rows, targets)]
            ),
        )
    return is_positive


def confirm_instance(
    transaction: CatalogTransaction, object_id: int, picture: int, box: Box | None, *, each_picture: bool = False
) -> None:
    near_miss = _select_near_miss(transaction, object_id, picture, box)
    row = select_instance(transaction, object_id, picture, box)
    if len(near_miss) and (box is None or boxes.compute_iou(box, get_box(near_miss["instance"][0])) >= MIN_UNMOVED_IOU):
        member_id = int(near_miss["member"][0])
        added = outlines.apply_outline(transaction, member_id, near_miss["instance"].copy())
        _add_confirmed_row(transaction, member_id, added, search=True)
    elif len(row):
        targets = row if each_picture else expand_to_appearances(transaction, object_id, row)
        record_correction(
            transaction,
            object_id,
            targets,
            CONFIRMED,
            None if box is None else validate_picture_box(transaction, picture, box),
        )
    elif box is None:
        raise NotFoundError(f"Object {object_id} has no instance in picture {picture}; give a box to add one.")
    else:
        add_instance(transaction, object_id, picture, box, search=True)
    apply_feedback(transaction, object_id, fit=False, restore=bool((row["origin"] == REJECTED).any()))


def redraw_instances(transaction: CatalogTransaction, object_id: int, picture: int, old_box: Box, box: Box) -> None:
    """Change the box of every instance as the one at `old_box` changes to `box`, and confirm that one."""
    row = instances.filter_accepted(select_instance(transaction, object_id, picture, old_box))
    if not len(row):
        raise make_missing_instance_error(object_id, picture, old_box)
    if is_airing(row):
        raise Error(f"Object {object_id} is a clip, so its airings have no box to redraw.")
    if skipped_ids := outlines.set_outline(
        transaction, object_id, row, validate_picture_box(transaction, picture, box)
    ):
        message = (
            f"{len(skipped_ids)} of the designs or merged parts of object {object_id} share no instance with this one, "
            "so their boxes are unchanged; redraw an instance of each."
        )
        warnings.warn(message, Notice, stacklevel=2)
    confirm_instance(transaction, object_id, picture, box)


def undo_redraw(transaction: CatalogTransaction, object_id: int, picture: int, box: Box) -> None:
    """Undo the latest `redraw_instances`, and its confirmation, which has the number after the outline's."""
    confirmation_numbers = select_instance(transaction, object_id, picture, box, CONFIRMED)["correction"].tolist()
    if outlines.get_latest_number(transaction, object_id) + 1 in confirmation_numbers:
        undo_correction(transaction, object_id, picture, box, CONFIRMED)
    outlines.revert_outline(transaction, object_id)


def move_instance(transaction: CatalogTransaction, object_id: int, picture: int, old_box: Box, new_box: Box) -> None:
    """Move the instance at `old_box` to `new_box` in one picture, by any distance, and confirm it."""
    row = select_instance(transaction, object_id, picture, old_box)
    if not len(row):
        raise make_missing_instance_error(object_id, picture, old_box)
    if is_airing(row):
        raise Error(f"Object {object_id} is a clip, so its airings have no box to move.")
    occupant = select_instance(transaction, object_id, picture, new_box)
    if not len(occupant):  # The old region shows something else, so it must not become an exemplar.
        record_correction(transaction, object_id, row, REJECTED, use_as_example=False)
        add_instance(transaction, object_id, picture, new_box, search=True)
    elif get_box(occupant[0]) == get_box(row[0]):
        record_correction(
            transaction,
            object_id,
            row,
            CONFIRMED,
            validate_picture_box(transaction, picture, new_box),
            min_unmoved_iou=1,
        )
    else:
        raise Error(
            f"Object {object_id} already has a {instances.ORIGINS[occupant[0]['origin']]} instance at the new box."
        )
    apply_feedback(transaction, object_id, fit=False, restore=bool(row[0]["origin"] == REJECTED))


def undo_move(transaction: CatalogTransaction, object_id: int, picture: int, old_box: Box, new_box: Box) -> None:
    undo_correction(transaction, object_id, picture, new_box, CONFIRMED)
    if not len(select_instance(transaction, object_id, picture, new_box)):  # The move was a rejection and an addition.
        undo_correction(transaction, object_id, picture, old_box, REJECTED)


def undo_correction(
    transaction: CatalogTransaction, object_id: int, picture: int, box: Box | None, origin: int
) -> None:
    """Revert a confirmation or rejection. If `picture` has been removed, the correction is located by its crop."""
    member_ids = list_member_ids(transaction.get_family(object_id))
    if transaction.archive.pictures.get_live_mask([picture])[0]:
        correction_numbers = select_instance(transaction, object_id, picture, box, origin)["correction"].tolist()
    else:
        stored_crops = (
            crop
            for member_id in member_ids
            for crop in crops.read_crops(transaction, member_id)
            if crop.receiver is None
        )
        correction_numbers = [
            crop.number for crop in stored_crops if (crop.picture, crop.role) == (picture, _ROLES[origin])
        ]
    if not correction_numbers or not any(
        transaction.get_value(REPLACED, pack_key(member_id, correction_numbers[-1])) is not None
        for member_id in member_ids
    ):
        action = "confirmation" if origin == CONFIRMED else "rejection"
        raise NotFoundError(f"Object {object_id} has no {action} to undo there in picture {picture}.")
    revert_corrections(transaction, object_id, correction_numbers[-1])
    apply_feedback(transaction, object_id, restore=origin == REJECTED)


def select_instance(
    transaction: CatalogTransaction, object_id: int, picture: int, box: Box | None, origin: int | None = None
) -> Instances:
    """Return the instance that `picture` and `box` identify, or no rows. Without `box`, accepted instances take
    precedence.
    """
    rows = read_picture_instances(transaction, object_id, [picture])
    rows = rows if origin is None else rows[rows["origin"] == origin]
    if box is not None:
        target = instances.allocate_instances(1)
        target["picture"], target["box"] = picture, validate_picture_box(transaction, picture, box)
        rows = rows[instances.compute_overlap_mask(rows, target)]
        return rows[np.argsort([-boxes.compute_iou(get_box(row), box) for row in rows], kind="stable")[:1]]
    rows = instances.filter_accepted(rows) if len(instances.filter_accepted(rows)) else rows
    if len(rows) > 1:
        choices = " or ".join(",".join(f"{value:.0f}" for value in get_box(row)) for row in rows)
        raise UsageError(f"Object {object_id} is in picture {picture} {len(rows)} times; give the box {choices}.")
    return rows


def _select_near_miss(
    transaction: CatalogTransaction, object_id: int, picture: int, box: Box | None
) -> near_misses.NearMisses:
    """Return the near miss that `picture` and `box` identify, or no rows. An instance takes precedence."""
    rows = near_misses.read_object_near_misses(transaction, object_id)
    rows = rows[rows["instance"]["picture"] == picture]
    if not len(rows) or len(select_instance(transaction, object_id, picture, box)):
        return rows[:0]
    if box is not None:
        ious = boxes.compute_ious(rows["instance"]["box"].astype(np.float64), np.array(box))
        return rows[[ious.argmax()]] if ious.max() > instances.MIN_OVERLAP_FRACTION else rows[:0]
    return rows[:1]


def read_picture_instances(transaction: CatalogTransaction, object_id: int, pictures: Sequence[int]) -> Instances:
    """Return the deduplicated rows of all origins that `object_id` has in `pictures`."""
    member_ids = list_member_ids(transaction.get_family(object_id))
    for picture in pictures:
        if not (0 <= picture < 1 << 62 and transaction.archive.pictures.get_live_mask([picture])[0]):
            raise NotFoundError(f"There is no picture {picture} in {transaction.path}.")
    rows = instances.read_merged(transaction, member_ids, instances.get_picture_pages(pictures))
    return rows[np.isin(rows["picture"], pictures)]


def validate_picture_box(transaction: CatalogTransaction, picture: int, box: Box) -> Box:
    row = transaction.archive.pictures[picture]
    return boxes.validate_box(box, int(row["width"]), int(row["height"]))


def make_missing_instance_error(object_id: int, picture: int, box: Box | None = None) -> Error:
    return Error(f"Object {object_id} has no instance {'' if box is None else 'at that box '}in picture {picture}.")


def expand_to_appearances(transaction: CatalogTransaction, object_id: int, selected: Instances) -> Instances:
    """Return `selected`, followed by the other rows of their appearances. Accepted and excluded rows never mix."""
    view = transaction.archive
    recordings = gather_timeline_rows(view, selected["picture"])["recording"]
    if is_airing(selected) or not recordings.any():
        return selected
    member_ids, pages = (
        list_member_ids(transaction.get_family(object_id)),
        set(instances.get_picture_pages(selected["picture"])),
    )
    while True:
        rows = transaction.filter_alive(
            instances.read_merged(
                transaction, member_ids, sorted({p + step for p in pages for step in (-1, 0, 1)} - {-1})
            )
        )
        rows = rows[np.isin(rows["origin"] <= CONFIRMED, selected["origin"] <= CONFIRMED)]
        rows = rows[np.isin(gather_timeline_rows(view, rows["picture"])["recording"], recordings)]
        is_selected = instances.compute_overlap_mask(rows, selected)
        groups = group_timeline_appearances(view, rows["picture"], [*map(get_box, rows)])
        remaining = rows[
            [index for group in groups if is_selected[group].any() for index in group if not is_selected[index]]
        ]
        if pages.issuperset(required_pages := instances.get_picture_pages(remaining["picture"])):
            return instances.concatenate_instances([selected, remaining])
        pages.update(required_pages)


def record_correction(
    transaction: CatalogTransaction,
    object_id: int,
    targets: Instances,
    origin: int,
    box: Box | None = None,
    *,
    use_as_example: bool = True,
    min_unmoved_iou: float = MIN_UNMOVED_IOU,
) -> bool:
    """Set the origin of `targets` in every member of an object, and return whether the first target was moved.

    The first target is the instance that the user reviewed. `box` is its new box.
    """
    is_moved = box is not None and boxes.compute_iou(box, get_box(targets[0])) < min_unmoved_iou
    if (targets["origin"] == origin).all() and not is_moved:
        return False
    number, pages = transaction.allocate_number(), instances.get_picture_pages(targets["picture"])
    for member_id in list_member_ids(transaction.get_family(object_id)):
        rows = instances.read_rows(transaction, member_id, pages)
        selected = instances.compute_overlap_mask(rows, targets) & (rows["origin"] != SPLIT_OFF)
        reviewed_indices = np.flatnonzero(selected & instances.compute_overlap_mask(rows, targets[:1]))[:1]
        if not selected.any():
            continue
        _begin_correction(transaction, member_id, number, rows[selected])
        rows["origin"][selected], rows["correction"][selected] = origin, number
        # Store the detection's aligned crop, since a user's box is imprecise.
        if use_as_example and len(reviewed_indices) and not transaction.objects[member_id].clip:
            _store_correction_crop(transaction, member_id, rows[reviewed_indices[0]], number)
        if box is not None and is_moved:
            rows["box"][reviewed_indices] = box
        instances.write_rows(transaction, member_id, rows, pages)
        if origin == CONFIRMED and use_as_example:
            _add_exemplar(transaction, member_id, rows[reviewed_indices])
    return is_moved


def add_instance(
    transaction: CatalogTransaction, object_id: int, picture: int, box: Box, *, search: bool = False
) -> None:
    """Add an undetected instance. With `search`, a watch also uses it as a query."""
    from smallobjdb.index.scenes.groups import get_scene_labels

    family = transaction.get_family(object_id)
    record = transaction.objects[list_member_ids(family)[0]]
    if record.clip:
        raise Error(f"Object {object_id} is a clip, so an airing cannot be added to it by a box.")
    row, box = instances.allocate_instances(1), validate_picture_box(transaction, picture, box)
    row["picture"], row["box"], row["pose"] = picture, box, crops.compute_box_transform(record.drawn_extent, box)
    row["scene"] = get_scene_labels(transaction.archive, [picture])
    _add_confirmed_row(transaction, record.id, row, search=search)


def _add_confirmed_row(transaction: CatalogTransaction, member_id: int, row: Instances, *, search: bool) -> None:
    row["confidence"] = 1
    number = _insert_reviewed_row(transaction, member_id, row, CONFIRMED)
    crop = _store_correction_crop(transaction, member_id, row[0], number)
    _add_exemplar(transaction, member_id, row)
    if search and transaction.objects[member_id].watched:
        crops.write_crop(transaction, replace(crop, searched={}))


def _insert_reviewed_row(transaction: CatalogTransaction, member_id: int, row: Instances, origin: int) -> int:
    """Set the origin of the one new `row`, store it as a correction, and return the correction's number."""
    number, pages = transaction.allocate_number(), instances.get_picture_pages(row["picture"])
    row["origin"], row["correction"] = origin, number
    _begin_correction(transaction, member_id, number, row[:0])
    rows = instances.concatenate_instances([instances.read_rows(transaction, member_id, pages), row])
    instances.write_rows(transaction, member_id, rows, pages)
    return number


def _begin_correction(transaction: CatalogTransaction, member_id: int, number: int, replaced: Instances) -> None:
    """Store the rows that a correction replaces, and delete the crops of the corrections that it overrides."""
    transaction.put(REPLACED, pack_key(member_id, number), replaced.tobytes())
    transaction.update_object(member_id, protected=True)
    overruled = set(replaced[instances.is_reviewed(replaced)][["correction", "picture"]].tolist())
    for crop in crops.read_crops(transaction, member_id) if overruled else ():
        if (crop.number, crop.picture) in overruled:
            crops.delete_crop(transaction, crop)


def _store_correction_crop(
    transaction: CatalogTransaction, member_id: int, row: np.void, number: int
) -> crops.StoredCrop:
    role = _ROLES[int(row["origin"])]
    earlier = [crop for crop in crops.read_crops(transaction, member_id) if crop.role == role and crop.receiver is None]
    for crop in earlier[: 1 - MAX_CROPS[role]]:
        if crop.searched is None:
            crops.delete_crop(transaction, crop)
    return crops.store_instance_crop(transaction, member_id, row, role, number)


def _add_exemplar(transaction: CatalogTransaction, member_id: int, row: Instances) -> None:
    old = instances.read_exemplars(transaction, [member_id])[member_id]
    oldest = np.flatnonzero(old["origin"] == CONFIRMED)[: 1 - MAX_CROPS[crops.CONFIRMED]]
    instances.write_exemplars(transaction, member_id, instances.concatenate_instances([np.delete(old, oldest), row]))


def revert_corrections(transaction: CatalogTransaction, object_id: int, *numbers: int) -> None:
    """Undo the corrections with these `numbers`, except where a later one has overridden them.

    The instances that a watch found through them are deleted. The time is linear in the number of rows.
    """
    for member_id in list_member_ids(transaction.get_family(object_id)):
        snapshots = {
            number: transaction.get_value(REPLACED, pack_key(member_id, number))
            for number in sorted(set(numbers), reverse=True)
        }
        replaced = {number: np.frombuffer(value, INSTANCE) for number, value in snapshots.items() if value is not None}
        if not replaced:
            continue
        rows = instances.read_rows(transaction, member_id)
        is_undone = np.isin(rows["correction"], list(replaced))
        pictures_by_correction, restored_rows = defaultdict(set), []
        for number, picture in rows[is_undone][["correction", "picture"]].tolist():
            pictures_by_correction[number].add(picture)
        for number, previous_rows in replaced.items():  # Newest first: a restored row may belong to an older one.
            for row in previous_rows:
                if row["picture"] not in pictures_by_correction[number]:
                    continue
                if row["correction"] in replaced:
                    pictures_by_correction[row["correction"]].add(row["picture"])
                else:
                    restored_rows.append(row)
            transaction.delete(REPLACED, pack_key(member_id, number))
        restored = transaction.filter_alive(np.array(restored_rows, INSTANCE))
        is_detected = ~instances.is_reviewed(restored)
        restored[is_detected] = outlines.apply_outline(transaction, member_id, restored[is_detected])
        instances.write_rows(transaction, member_id, instances.concatenate_instances([rows[~is_undone], restored]))
        stored_crops = {crop.number: crop for crop in crops.read_crops(transaction, member_id)}
        for number in stored_crops.keys() & replaced.keys():
            crops.delete_crop(transaction, stored_crops[number])
        for origin, role in () if transaction.objects[member_id].clip else _ROLES.items():
            decided = restored[restored["origin"] == origin]
            for row in decided[np.unique(decided["correction"], return_index=True)[1]][-MAX_CROPS[role] :]:
                if row["correction"] not in stored_crops:
                    _store_correction_crop(transaction, member_id, row, int(row["correction"]))
        record = transaction.objects[member_id]
        if not (
            any(transaction.iter_keys(REPLACED, pack_key(member_id)))
            or crops.read_crops(transaction, member_id)
            or record.outline
            or record.merged_into
            or record.split_from
        ):
            transaction.update_object(member_id, protected=False)
