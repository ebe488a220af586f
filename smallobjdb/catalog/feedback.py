"""Fit classifiers to an object's rejections, and apply them to its instances."""

import logging
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from smallobjdb import boxes
from smallobjdb.catalog import crops, instances, patches, rejection_classifier
from smallobjdb.catalog.crops import StoredCrop
from smallobjdb.catalog.instances import Instances
from smallobjdb.catalog.object_records import CLASSIFIERS, list_member_ids
from smallobjdb.catalog.patches import Pixels, Size
from smallobjdb.catalog.rejection_classifier import MAX_REJECTION_RATIO, REJECTION_CLASSIFIER, RejectionClassifier
from smallobjdb.catalog.transaction import CatalogTransaction
from smallobjdb.storage.keyspace import pack_key
from smallobjdb.threads import parallel_map

_log = logging.getLogger(__name__)

MAX_SAMPLE = 64  # A lesson is fitted on this many of an object's instances.
MAX_FITS = 8  # One correction fits lessons to this many of the latest rejections that have none.
_BATCH = 128  # One thread has this many patches in memory at once.

ACCEPT, REJECT = -1, 0
"""Verdicts on an instance. Any other is the id of the object to which a split sends it."""


def _iter_classifiers(
    transaction: CatalogTransaction, member_id: int
) -> Iterator[tuple[StoredCrop, RejectionClassifier]]:
    for crop in crops.read_crops(transaction, member_id):
        if classifier := REJECTION_CLASSIFIER.read(transaction, CLASSIFIERS, pack_key(member_id, crop.number)):
            yield crop, classifier


def classify_instances(transaction: CatalogTransaction, member_id: int, rows: Instances) -> NDArray[np.int64]:
    """Label each row. The new object of a split applies the original's classifier inverted."""
    record, labels = transaction.objects[member_id], np.full(len(rows), ACCEPT)
    rules = [
        (classifier, crop.receiver or REJECT, False) for crop, classifier in _iter_classifiers(transaction, member_id)
    ]
    if (other := record.split_from) is not None:
        rules += [
            (classifier, other, True)
            for crop, classifier in _iter_classifiers(transaction, other)
            if crop.receiver == member_id
        ][:1]
    for ratios, (_, label, reverse) in zip(
        _compute_distance_ratios(transaction, member_id, rows, [rule[0] for rule in rules]), rules, strict=True
    ):
        # A rejection needs a close match, while a split loses nothing by taking the nearer side.
        applies = ratios > 1 if reverse else ratios < (MAX_REJECTION_RATIO if label == REJECT else 1)
        labels[applies & (labels == ACCEPT)] = label
    for other in (
        other_id for other_id in list_member_ids(transaction.get_family(member_id)) if str(other_id) in record.planes
    ):
        transformed = rows.copy()
        transformed["pose"] = boxes.compose_poses(
            rows["pose"].astype(np.float64), np.reshape(record.planes[str(other)], (2, 3))
        )
        ratios = _compute_distance_ratios(
            transaction, other, transformed, [classifier for _, classifier in _iter_classifiers(transaction, other)]
        )
        labels[(ratios < MAX_REJECTION_RATIO).any(axis=0) & (labels == ACCEPT)] = REJECT
    _log.info("Object %d: %d of %d instances look like rejected ones.", member_id, (labels != ACCEPT).sum(), len(rows))
    return labels


def link_classifiers(transaction: CatalogTransaction, member_id: int) -> bool:
    """Link the classifiers of members whose instances overlap those of `member_id`. Return whether any is new."""
    linked_planes, member_rows = transaction.objects[member_id].planes, transaction.read_exemplars(member_id)
    planes = dict(linked_planes)
    for other in list_member_ids(transaction.get_family(member_id)):
        if (
            other != member_id
            and str(other) not in linked_planes
            and any(transaction.iter_keys(CLASSIFIERS, pack_key(other)))
        ):
            other_rows = instances.read_rows(transaction, other, instances.get_picture_pages(member_rows["picture"]))
            pairs = zip(*instances.find_overlapping_pairs(member_rows, other_rows), strict=True)
            if poses := [
                boxes.compose_poses(boxes.invert_pose(member_rows["pose"][a]), other_rows["pose"][b]) for a, b in pairs
            ]:
                planes[str(other)] = np.median(poses, axis=0).ravel().tolist()
    transaction.update_object(member_id, planes=planes)
    return planes != linked_planes


def select_clear_positives(transaction: CatalogTransaction, member_id: int, number: int, rows: Instances) -> Instances:
    """Return the rows that the classifier of rejection `number`, if any, labels as clearly positive."""
    classifier = REJECTION_CLASSIFIER.read(transaction, CLASSIFIERS, pack_key(member_id, number))
    return (
        rows[_compute_distance_ratios(transaction, member_id, rows, [classifier])[0] > 1 / MAX_REJECTION_RATIO]
        if classifier
        else rows[:0]
    )


def _compute_distance_ratios(
    transaction: CatalogTransaction, member_id: int, rows: Instances, classifiers: list[RejectionClassifier]
) -> NDArray[np.float32]:
    """Return (classifiers, rows) distance ratios. Each row decodes a picture, so batches run in parallel."""
    box = transaction.objects[member_id].extent

    def compute_batch_ratios(start: int) -> list[NDArray[np.float32]]:
        patch_pixels = patches.extract_instance_patches(
            transaction.archive, rows[start : start + _BATCH], box, rejection_classifier.compute_patch_size(box)
        )
        fields = {
            aspect: rejection_classifier.describe_patches(patch_pixels, aspect)
            for aspect in {classifier.aspect for classifier in classifiers}
        }
        return [classifier.compute_distance_ratios(fields[classifier.aspect]) for classifier in classifiers]

    if not (classifiers and len(rows)):
        return np.empty((len(classifiers), len(rows)), np.float32)
    return np.concatenate(list(parallel_map(compute_batch_ratios, range(0, len(rows), _BATCH))), axis=1)


def _read_positive_crops(transaction: CatalogTransaction, member_id: int) -> list[StoredCrop]:
    """Return the user-verified crops. Mined exemplars are excluded, since they may be false positives."""
    return [crop for crop in crops.read_crops(transaction, member_id) if crop.role in (crops.DESIGN, crops.CONFIRMED)]


def drop_contradicted(transaction: CatalogTransaction, member_id: int) -> bool:
    """Delete classifiers that reject a confirmed crop. Return whether any was deleted."""
    classified_crops = [
        (crop, classifier) for crop, classifier in _iter_classifiers(transaction, member_id) if crop.receiver is None
    ]
    positives = patches.extract_crop_patches(
        transaction,
        _read_positive_crops(transaction, member_id) if classified_crops else [],
        rejection_classifier.compute_patch_size(transaction.objects[member_id].extent),
    )
    contradicted = [
        crop
        for crop, classifier in classified_crops
        if (
            classifier.compute_distance_ratios(rejection_classifier.describe_patches(positives, classifier.aspect))
            < MAX_REJECTION_RATIO
        ).any()
    ]
    for crop in contradicted:
        transaction.delete(CLASSIFIERS, pack_key(member_id, crop.number))
    return bool(contradicted)


def fit_missing(transaction: CatalogTransaction, member_id: int) -> bool:
    """Fit a classifier to each recent rejection that has none. Return whether any was fitted."""
    record, fitted_numbers = (
        transaction.objects[member_id],
        {crop.number for crop, _ in _iter_classifiers(transaction, member_id)},
    )
    rejected = [
        rejected_crop
        for rejected_crop in crops.read_crops(transaction, member_id)
        if rejected_crop.role == crops.REJECTED
    ]
    missing = [index for index, rejected_crop in enumerate(rejected) if rejected_crop.number not in fitted_numbers][
        -MAX_FITS:
    ]
    if not missing:
        return False
    size, rows = (
        rejection_classifier.compute_patch_size(record.extent),
        transaction.filter_alive(instances.read_rows(transaction, member_id)),
    )
    # A few frames of the latest rejected appearance take part too, since it may run on into the true thing.
    latest = rejected[missing[-1]]
    appearance_rows = rows[(rows["correction"] == latest.number) & (rows["picture"] != latest.picture)]
    rows = instances.concatenate_instances(
        [
            instances.sample_uniformly(instances.filter_accepted(rows), MAX_SAMPLE),
            instances.sample_uniformly(appearance_rows, MAX_SAMPLE // 8),
        ]
    )
    sample = patches.extract_instance_patches(transaction.archive, rows, record.extent, size)
    negatives, positives = (
        patches.extract_crop_patches(transaction, rejected, size),
        patches.extract_crop_patches(transaction, _read_positive_crops(transaction, member_id), size),
    )
    others, fitted = _extract_member_patches(transaction, member_id, size), False
    for index in missing:
        crop = rejected[index]
        group = negatives[
            [
                index,
                *(
                    n
                    for n, rejected_crop in enumerate(rejected)
                    if n != index and rejected_crop.receiver == crop.receiver
                ),
            ]
        ]
        split = crop.receiver is not None
        classifier = rejection_classifier.fit_classifier(group, positives, sample)
        if (
            classifier is None and len(others) and not len(positives)
        ):  # The whole of a merged part may be the wrong thing.
            classifier = rejection_classifier.fit_classifier(
                group, others[:1], np.concatenate([sample, others]), insist=split
            )
        if classifier is None and split:
            classifier = rejection_classifier.fit_classifier(group, positives, sample, insist=True)
        _log.info(
            "Object %d: the instance in picture %s %s.",
            member_id,
            crop.picture,
            f"differs in {classifier.aspect}" if classifier else "is like the rest",
        )
        if classifier:
            REJECTION_CLASSIFIER.write(transaction, CLASSIFIERS, pack_key(member_id, crop.number), classifier)
            _drop_rejected_exemplars(transaction, member_id, classifier, size)
            fitted = True
    return fitted


def _extract_member_patches(transaction: CatalogTransaction, member_id: int, size: Size) -> Pixels:
    """The exemplars of the other objects that a user has merged with this one.

    There are none if any of those lies on this object's instances, since it is then the same thing and no look-alike.
    """
    batches = [np.empty((0, size[1], size[0], 3), np.uint8)]
    for other in (
        transaction.objects[other_id]
        for other_id in list_member_ids(transaction.get_family(member_id))
        if other_id != member_id
    ):
        rows = transaction.read_exemplars(other.id)
        if (
            transaction.objects[member_id].adopted
            or instances.compute_overlap_mask(
                rows, instances.read_rows(transaction, member_id, instances.get_picture_pages(rows["picture"]))
            ).any()
        ):
            return batches[0]
        batches.append(patches.extract_instance_patches(transaction.archive, rows, other.extent, size))
    return np.concatenate(batches)


def _drop_rejected_exemplars(
    transaction: CatalogTransaction, member_id: int, classifier: RejectionClassifier, size: Size
) -> None:
    stored_crops = [crop for crop in crops.read_crops(transaction, member_id) if crop.role == crops.EXEMPLAR]
    for crop, ratio in zip(
        stored_crops,
        classifier.compute_distance_ratios(
            rejection_classifier.describe_patches(
                patches.extract_crop_patches(transaction, stored_crops, size), classifier.aspect
            )
        ),
        strict=True,
    ):
        if ratio < MAX_REJECTION_RATIO:
            crops.delete_crop(transaction, crop)
