"""Catalogue maintenance for removal, relabelling and `check`."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from smallobjdb import boxes
from smallobjdb.catalog import crops, instances, near_misses, object_records
from smallobjdb.catalog.crops import StoredCrop
from smallobjdb.catalog.instances import EXEMPLARS, INSTANCES, PAGE_INDEX, STALE
from smallobjdb.catalog.listing import SCENE, make_object_view
from smallobjdb.catalog.object_records import CONTENTS, CROPS, SUBTOTALS, VISITED
from smallobjdb.catalog.transaction import CatalogTransaction, edit_catalog
from smallobjdb.errors import DamagedError
from smallobjdb.shards.shard_set import ShardSet
from smallobjdb.shards.view import View
from smallobjdb.storage.ids import get_shard_number
from smallobjdb.storage.keyspace import pack_key, unpack_key
from smallobjdb.storage.snapshot import Snapshot, Transaction

MAX_RETAINED_EXEMPLARS = 2  # Crops retained per curated object on removal. A scene retains one.
MIN_COPY_IOU = 0.8  # A design's file is a copy of a picture if a hit maps the one onto the other this well.
_MAX_LISTED_NAMES = 8


def invalidate_totals(transaction: Transaction, pictures: ArrayLike) -> None:
    """Mark as stale the totals of the objects in these pictures, whose channel, time or span has changed."""
    for page in instances.get_picture_pages(transaction.convert_portable_ids(np.asarray(pictures, np.int64))):
        for object_id in instances.list_page_objects(transaction, page):
            instances.mark_stale(transaction, object_id, page)


def delete_picture_instances(transaction: Transaction, pictures: ArrayLike) -> None:
    """Take removed pictures out of every object."""
    removed_ids = transaction.convert_portable_ids(
        np.asarray(pictures, np.int64)
    )  # A shard may have been mined while it was alone.
    for page in instances.get_picture_pages(removed_ids):
        for object_id in instances.list_page_objects(transaction, page):
            rows = instances.read_rows(transaction, object_id, [page])
            instances.write_rows(transaction, object_id, rows[~np.isin(rows["picture"], removed_ids)], [page])
    near_misses.delete_picture_near_misses(transaction, removed_ids)
    for picture in removed_ids.tolist():
        transaction.delete(VISITED, pack_key(picture))


def preserve_curated_crops(shards: ShardSet, pictures: ArrayLike) -> None:
    """Before `pictures` are removed, store the crops needed to detect curated objects again."""
    with edit_catalog(shards, "remove") as transaction:
        _store_curated_crops(transaction, np.asarray(pictures, np.int64))


def _store_curated_crops(transaction: CatalogTransaction, pictures: NDArray[np.int64]) -> None:
    pictures = pictures[transaction.archive.pictures.get_live_mask(pictures)]
    pages = instances.get_picture_pages(pictures)
    for member_id in sorted(
        {candidate for page in pages for candidate in instances.list_page_objects(transaction, page)}
    ):
        record = transaction.objects[member_id]
        if record.clip or record.adopted or not make_object_view(transaction.get_family(member_id)).curated:
            continue
        stored_crops = crops.read_crops(transaction, member_id)
        for crop in (candidate for candidate in stored_crops if candidate.file_size and candidate.picture is None):
            rows = instances.read_rows(transaction, member_id, pages)
            copies = (
                row for row in rows[np.isin(rows["picture"], pictures)] if _is_copy_of_file(transaction, crop, row)
            )
            if (copy := next(copies, None)) is not None:
                crops.write_crop(transaction, replace(crop, picture=int(copy["picture"])))
        free_slots = (1 if record.kind == SCENE else MAX_RETAINED_EXEMPLARS) - sum(
            candidate.role == crops.EXEMPLAR for candidate in stored_crops
        )
        if free_slots > 0 and not any(
            candidate.role == crops.DESIGN or (candidate.file_size and candidate.role == crops.EXEMPLAR)
            for candidate in stored_crops
        ):
            exemplars = transaction.read_exemplars(member_id)
            for row in exemplars[np.isin(exemplars["picture"], pictures)][:free_slots]:
                crops.store_instance_crop(transaction, member_id, row, crops.EXEMPLAR)
    for crop in crops.read_crops(transaction):
        if not crop.window and crop.picture in pictures:
            crops.materialise_crop(transaction, crop)


def _is_copy_of_file(transaction: CatalogTransaction, crop: StoredCrop, row: np.void) -> bool:
    pose = boxes.compose_poses(row["pose"].astype(np.float64), boxes.invert_pose(crop.from_plane))
    width, height = transaction.archive.pictures[int(row["picture"])][["width", "height"]].tolist()
    return (
        boxes.compute_iou(boxes.map_box(pose, (0, 0, crop.file_size[0], crop.file_size[1])), (0, 0, width, height))
        > MIN_COPY_IOU
    )


def is_picture_removed(view: View, crop: StoredCrop) -> bool:
    if crop.picture is None or get_shard_number(crop.picture) not in view.shards:
        return False
    return not view.pictures.get_live_mask([crop.picture])[0]


def format_retained_crops_notice(view: View, pictures: ArrayLike = ()) -> str | None:
    """Return a notice about retained crops of removed pictures. For a dry run, `pictures` are those to be removed."""
    transaction, pending_ids = CatalogTransaction(view), np.asarray(pictures, np.int64)
    _store_curated_crops(transaction, pending_ids)
    stored_crops = [
        entry
        for entry in crops.read_crops(transaction)
        if is_picture_removed(view, entry) or entry.picture in pending_ids
    ]
    if not stored_crops:
        return None
    owners = (make_object_view(transaction.get_family(entry.object)) for entry in stored_crops)
    names = list(dict.fromkeys(f"object {entry.id}" + (f" ({entry.name})" if entry.name else "") for entry in owners))
    suffix = f" and {len(names) - _MAX_LISTED_NAMES} more" if len(names) > _MAX_LISTED_NAMES else ""
    count = (
        "A small crop of a removed picture remains"
        if len(stored_crops) == 1
        else f"{len(stored_crops)} small crops of removed pictures remain"
    )
    return (
        f"{count}, so that {', '.join(names[:_MAX_LISTED_NAMES])}{suffix} can be recognised again; `crops` lists them, "
        "and `crops --drop` deletes them."
    )


def drop_crop(transaction: CatalogTransaction, crop: StoredCrop) -> None:
    """Delete `crop`. Deleting a design or clip also stops its watch."""
    crops.delete_crop(transaction, crop)
    if crop.role in (crops.DESIGN, crops.CLIP):
        transaction.update_object(crop.object, watched=False)
        for other in crops.read_crops(transaction, crop.object):
            crops.write_crop(transaction, replace(other, searched=None))


def check_catalog(snapshot: Snapshot) -> list[str]:
    try:
        return list(_iter_faults(snapshot))
    except DamagedError as error:
        return [str(error)]


def _iter_faults(snapshot: Snapshot) -> Iterator[str]:
    objects, ledger = object_records.read_objects(snapshot), object_records.read_catalog_state(snapshot)
    for record in objects.values():
        if record.id >= ledger.next_object:
            yield f"object {record.id} has an id that was never given out"
        if record.merged_into is not None and record.merged_into not in objects:
            yield f"object {record.id} is merged into one that is missing"
    for space in (
        INSTANCES,
        EXEMPLARS,
        SUBTOTALS,
        STALE,
        CROPS,
        CONTENTS,
        object_records.CLASSIFIERS,
        object_records.REPLACED,
        object_records.NEAR_MISSES,
        object_records.OUTLINE_HISTORY,
    ):
        for name in snapshot.iter_keys(space):
            snapshot.require_value(space, name)
            if unpack_key(name)[0] not in objects:
                yield f"object {unpack_key(name)[0]} has {space} but no record"
    pages = {unpack_key(name) for name in snapshot.iter_keys(INSTANCES)}
    if pages != {unpack_key(name)[::-1] for name in snapshot.iter_keys(PAGE_INDEX)}:
        yield "the index from pictures to objects does not match their instances"
    for object_id, page in sorted(pages):
        pictures = instances.read_rows(snapshot, object_id, [page])["picture"]
        if not snapshot.pictures.get_live_mask(pictures[get_shard_number(pictures) == 0] + snapshot.base).all():
            yield f"object {object_id} has an instance in a picture that is gone"
    for crop in crops.read_crops(snapshot):
        if crop.window:
            crops.read_content(snapshot, crop)
    for name in snapshot.iter_keys(VISITED):
        snapshot.require_value(VISITED, name)
