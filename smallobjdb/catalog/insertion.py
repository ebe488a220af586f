"""The single insertion path for detected instances, which applies the user's corrections to them."""

import numpy as np

from smallobjdb.catalog import crops, instances
from smallobjdb.catalog.instances import DETECTED, RULED_OUT, SPLIT_OFF, Instances
from smallobjdb.catalog.object_records import list_member_ids
from smallobjdb.catalog.outlines import apply_outline
from smallobjdb.catalog.transaction import CatalogTransaction


def insert_instances(
    transaction: CatalogTransaction,
    object_id: int,
    rows: Instances,
    *,
    replace: bool = False,
    use_feedback: bool = True,
) -> None:
    """Insert `rows`, skipping those that overlap a stored instance. With `replace`, they overwrite unreviewed
    detections.
    """
    rows = apply_outline(transaction, object_id, transaction.filter_alive(rows))
    pages = instances.get_picture_pages(rows["picture"])
    stored = instances.read_rows(transaction, object_id, pages)
    rows = rows[~instances.compute_overlap_mask(rows, stored[stored["origin"] != DETECTED] if replace else stored)]
    stored = stored[(stored["origin"] != DETECTED) | ~instances.compute_overlap_mask(stored, rows)]
    rows["origin"] = DETECTED
    if use_feedback and (transaction.objects[object_id].protected or transaction.objects[object_id].planes):
        _classify_rows(transaction, object_id, rows)
    instances.write_rows(transaction, object_id, instances.concatenate_instances([stored, rows]), pages)


def delete_detected_instances(transaction: CatalogTransaction, object_id: int, regions: Instances) -> None:
    """Delete the detected instances that overlap `regions`. Reviewed instances are retained."""
    pages = instances.get_picture_pages(regions["picture"])
    stored = instances.read_rows(transaction, object_id, pages)
    instances.write_rows(
        transaction,
        object_id,
        stored[(stored["origin"] != DETECTED) | ~instances.compute_overlap_mask(stored, regions)],
        pages,
    )


def _classify_rows(transaction: CatalogTransaction, object_id: int, rows: Instances) -> None:
    """Set the origin of each row that resembles a rejected instance. After a split, insert it into the other object."""
    if not (len(rows) and (transaction.objects[object_id].split_from or _has_rejections(transaction, object_id))):
        return
    from smallobjdb.catalog import feedback

    labels = feedback.classify_instances(transaction, object_id, rows)
    for label in np.unique(labels[labels != feedback.ACCEPT]).tolist():
        if label != feedback.REJECT:
            insert_instances(transaction, label, rows[labels == label], use_feedback=False)
        rows["origin"][labels == label] = RULED_OUT if label == feedback.REJECT else SPLIT_OFF


def _has_rejections(transaction: CatalogTransaction, object_id: int) -> bool:
    return any(
        crop.role == crops.REJECTED
        for member_id in list_member_ids(transaction.get_family(object_id))
        for crop in crops.read_crops(transaction, member_id)
    )


def apply_feedback(transaction: CatalogTransaction, object_id: int, *, fit: bool = True, restore: bool = False) -> None:
    """Update an object's rejection classifiers from its corrections and apply them to its instances.

    `fit` fits classifiers for rejections that have none. `restore` also reclassifies ruled-out instances, after an
    undo.
    """
    if not (restore or _has_rejections(transaction, object_id)):
        return
    from smallobjdb.catalog import feedback

    member_ids = list_member_ids(transaction.get_family(object_id))
    restore |= sum(feedback.drop_contradicted(transaction, member_id) for member_id in member_ids) > 0
    fitted = (fit or restore) and sum(feedback.fit_missing(transaction, member_id) for member_id in member_ids) > 0
    transaction.update_totals()  # Members are related through exemplars, which a new design lacks until now.
    for member_id in member_ids:
        if (
            origins := [DETECTED] * (feedback.link_classifiers(transaction, member_id) or fitted)
            + [RULED_OUT] * restore
        ):
            rows = instances.read_rows(transaction, member_id)
            is_candidate = np.isin(rows["origin"], origins) & transaction.archive.pictures.get_live_mask(
                rows["picture"]
            )
            candidates = rows[is_candidate]
            candidates["origin"] = DETECTED
            _classify_rows(transaction, member_id, candidates)
            rows[is_candidate] = candidates
            instances.write_rows(transaction, member_id, rows)
