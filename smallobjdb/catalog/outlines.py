"""Outlines: a user's box for an object, stored in its reference plane and projected into every instance."""

import math

import numpy as np
from numpy.typing import NDArray

from smallobjdb import boxes
from smallobjdb.boxes import Box
from smallobjdb.catalog import instances
from smallobjdb.catalog.instances import CONFIRMED, INSTANCE, Instances
from smallobjdb.catalog.object_records import OUTLINE_HISTORY, REPLACED, list_member_ids
from smallobjdb.catalog.transaction import CatalogTransaction
from smallobjdb.errors import NotFoundError
from smallobjdb.storage.keyspace import pack_key, unpack_key

MIN_AXIS_ALIGNMENT = 0.3  # cos(2 * rotation). Near 45 degrees, a bounding box does not determine the two sides.


def apply_outline(transaction: CatalogTransaction, member_id: int, rows: Instances) -> Instances:
    """Return `rows` with the boxes of the member's outline, or unchanged if it has none."""
    record = transaction.objects[member_id]
    return _project_box(transaction, rows, record.drawn_extent) if record.outline else rows


def _project_box(transaction: CatalogTransaction, rows: Instances, plane_box: Box) -> Instances:
    """A row keeps its box if the projection lies outside its picture."""
    rows, sizes = rows.copy(), transaction.archive.pictures[rows["picture"]]
    linear, offsets = rows["pose"][:, :, :2].astype(np.float64), rows["pose"][:, :, 2]
    centres, half_sides = linear @ boxes.compute_centre(plane_box) + offsets, np.abs(linear) @ plane_box[2:] / 2
    low = (centres - half_sides).clip(min=0)
    high = np.minimum(centres + half_sides, np.column_stack([sizes["width"], sizes["height"]]))
    is_visible = (high - low >= 1).all(axis=1)
    rows["box"][is_visible] = np.column_stack([low, high - low])[is_visible]
    return rows


def unproject_box(row: np.void) -> Box:
    """Return the box in the reference plane whose projection by the row's pose has the row's box as its bounds."""
    pose, box = row["pose"].astype(np.float64), instances.get_box(row)
    x, y = boxes.map_points(boxes.invert_pose(pose), np.array([boxes.compute_centre(box)]))[0].tolist()
    magnitudes, sides = np.abs(pose[:, :2]), np.zeros(2)
    if abs(np.linalg.det(magnitudes)) > MIN_AXIS_ALIGNMENT * abs(np.linalg.det(pose[:, :2])):
        sides = np.linalg.solve(magnitudes, box[2:])
    if sides.min() <= 0:
        sides = np.array(boxes.map_box(boxes.invert_pose(pose), box)[2:])
        sides *= math.sqrt(boxes.compute_area(box) / (magnitudes @ sides).prod())
    width, height = sides.tolist()
    return x - width / 2, y - height / 2, width, height


def set_outline(transaction: CatalogTransaction, object_id: int, reference: Instances, box: Box) -> list[int]:
    """Redraw all instances as `box` redraws the one row of `reference`. Return the members that are not redrawn.

    Each member has its own plane, so the outline reaches it through an instance that it shares with a redrawn member.
    """
    number, redrawn = transaction.allocate_number(), reference.copy()
    redrawn["box"] = box
    pending = {
        member_id: instances.read_rows(transaction, member_id)
        for member_id in list_member_ids(transaction.get_family(object_id))
    }
    while True:
        pairs = {member_id: instances.find_overlapping_pairs(reference, rows) for member_id, rows in pending.items()}
        member_id = next((member_id for member_id, (indices, _) in pairs.items() if len(indices)), None)
        if member_id is None:
            return [member_id for member_id, rows in pending.items() if len(instances.filter_accepted(rows))]
        rows, (reference_indices, row_indices) = pending.pop(member_id), pairs[member_id]
        shared = rows[row_indices[:1]]
        shared["box"] = redrawn["box"][reference_indices[0]]
        history = {"outline": list(transaction.objects[member_id].outline), "rows": rows.tobytes()}
        transaction.put_record(OUTLINE_HISTORY, pack_key(member_id, number), history)
        is_projected = transaction.archive.pictures.get_live_mask(rows["picture"])
        is_projected &= ~_compute_user_drawn_mask(transaction, member_id, rows)
        is_projected[row_indices[0]] = transaction.archive.pictures.get_live_mask(shared["picture"])[0]
        transaction.update_object(member_id, outline=list(unproject_box(shared[0])), protected=True)
        new_rows = rows.copy()
        new_rows[is_projected] = apply_outline(transaction, member_id, rows[is_projected])
        instances.write_rows(transaction, member_id, new_rows)
        _copy_exemplar_boxes(transaction, member_id, new_rows)
        reference = instances.concatenate_instances([reference, rows])
        redrawn = instances.concatenate_instances([redrawn, new_rows])


def _compute_user_drawn_mask(transaction: CatalogTransaction, member_id: int, rows: Instances) -> NDArray[np.bool_]:
    """Return a mask of the confirmed rows whose box is neither the detected one nor the outline's."""
    is_drawn = (rows["origin"] == CONFIRMED) & transaction.archive.pictures.get_live_mask(rows["picture"])
    for index in np.flatnonzero(is_drawn).tolist():
        row = rows[index : index + 1]
        replaced = transaction.get_value(REPLACED, pack_key(member_id, int(row["correction"][0])))
        automatic = [np.frombuffer(replaced, INSTANCE) if replaced is not None else row]
        automatic += [apply_outline(transaction, member_id, row)] if transaction.objects[member_id].outline else []
        is_drawn[index] = not any(np.isclose(part["box"], row["box"]).all(axis=1).any() for part in automatic)
    return np.asarray(is_drawn)


def _index_by_pose(rows: Instances) -> dict[tuple[int, bytes], np.void]:
    """A picture and a pose identify an instance, whatever its box."""
    return {(int(row["picture"]), row["pose"].tobytes()): row for row in rows}


def _copy_boxes(rows: Instances, sources: Instances) -> Instances:
    """Return `rows`, each with the box of the same instance in `sources` if there is one."""
    rows, sources_by_pose = rows.copy(), _index_by_pose(sources)
    for key, row in _index_by_pose(rows).items():
        row["box"] = sources_by_pose.get(key, row)["box"]
    return rows


def _copy_exemplar_boxes(transaction: CatalogTransaction, member_id: int, rows: Instances) -> None:
    exemplars = instances.read_exemplars(transaction, [member_id])[member_id]
    rows = rows[np.isin(rows["picture"], exemplars["picture"])]
    instances.write_exemplars(transaction, member_id, _copy_boxes(exemplars, rows))


def get_latest_number(transaction: CatalogTransaction, object_id: int) -> int:
    """Return the number under which the object's latest `set_outline` stored its history."""
    numbers = [
        unpack_key(name)[1]
        for member_id in list_member_ids(transaction.get_family(object_id))
        for name in transaction.iter_keys(OUTLINE_HISTORY, pack_key(member_id))
    ]
    if not numbers:
        raise NotFoundError(f"Object {object_id} has no redrawn box to undo.")
    return max(numbers)


def revert_outline(transaction: CatalogTransaction, object_id: int) -> None:
    """Undo the latest `set_outline`. Instances that were detected since get the earlier outline, or the extent."""
    latest_number = get_latest_number(transaction, object_id)
    for member_id in list_member_ids(transaction.get_family(object_id)):
        history = transaction.read_record(OUTLINE_HISTORY, pack_key(member_id, latest_number))
        if history is None:
            continue
        transaction.delete(OUTLINE_HISTORY, pack_key(member_id, latest_number))
        rows = instances.read_rows(transaction, member_id)
        is_projected = transaction.archive.pictures.get_live_mask(rows["picture"])
        is_projected &= ~_compute_user_drawn_mask(transaction, member_id, rows)
        transaction.update_object(member_id, outline=history["outline"])
        projected = _project_box(transaction, rows[is_projected], transaction.objects[member_id].drawn_extent)
        rows[is_projected] = _copy_boxes(projected, np.frombuffer(history["rows"], INSTANCE))
        instances.write_rows(transaction, member_id, rows)
        _copy_exemplar_boxes(transaction, member_id, rows)
