"""Applying a reviewed COCO file to the instances of objects, as confirmations and rejections."""

import re
import warnings
from collections import Counter, defaultdict

import numpy as np

from smallobjdb import boxes
from smallobjdb.annotations.coco import CocoAnnotation, CocoFile
from smallobjdb.annotations.geometry import choose_transform
from smallobjdb.annotations.image_matching import match_images, normalize_name
from smallobjdb.boxes import Box
from smallobjdb.catalog import corrections, crops, instances, object_records
from smallobjdb.catalog.insertion import apply_feedback
from smallobjdb.catalog.instances import CONFIRMED, DETECTED, REJECTED, Instances, get_box
from smallobjdb.catalog.listing import make_object_view
from smallobjdb.catalog.transaction import CatalogTransaction
from smallobjdb.errors import Error, Notice

type BoxesByPicture = dict[int, list[Box]]


def apply_review(draft: CatalogTransaction, coco: CocoFile, *, undo: bool) -> dict[int, Counter[str]]:
    """Return, by object id, the counts of confirmed, moved, added and rejected instances."""
    picture_by_image = match_images(draft.archive, coco)
    object_by_category = _match_categories(draft, coco)
    rows_by_object = {
        object_id: corrections.read_picture_instances(draft, object_id, sorted(set(picture_by_image.values())))
        for object_id in object_by_category.values()
    }
    boxes_by_object: dict[int, BoxesByPicture] = defaultdict(lambda: defaultdict(list))
    mapped, skipped_pictures = _map_boxes(
        draft, coco, picture_by_image, instances.concatenate_instances(rows_by_object.values())
    )
    for annotation, picture_id, box in mapped:
        picture_boxes = boxes_by_object[object_by_category[annotation.category_id]][picture_id]
        if box not in picture_boxes:  # Frame files that share a picture repeat its boxes.
            picture_boxes.append(box)
    counts = {}
    for object_id, rows in rows_by_object.items():
        rows = rows[~np.isin(rows["picture"], skipped_pictures)]
        if undo:
            counts[object_id] = _undo_corrections(draft, object_id, rows)
        else:
            counts[object_id] = _apply_boxes(draft, object_id, rows, boxes_by_object[object_id], coco.min_confidence)
        apply_feedback(draft, object_id, restore=True)
    return counts


def _match_categories(draft: CatalogTransaction, coco: CocoFile) -> dict[str, int]:
    """Match by name, because tools renumber categories. An unused one, such as a background class, may match none."""
    names = {
        head: make_object_view(family).name for head, family in object_records.group_families(draft.objects).items()
    }
    first_use = {annotation.category_id: annotation for annotation in reversed(coco.annotations)}
    matches = {}
    for category_id, category_name in coco.category_names.items():
        object_ids = [object_id for object_id, name in names.items() if name == category_name]
        if not object_ids and (number := re.fullmatch(r"Object[ _-](\d{1,18})", category_name)):
            object_ids = [int(number[1])] if int(number[1]) in draft.objects else []
        # An unused category rejects all of its object's instances, so it must have the exact name.
        if not object_ids and category_id in first_use and (normalized := normalize_name(category_name)):
            object_ids = [object_id for object_id, name in names.items() if normalize_name(name or "") == normalized]
        object_ids = [object_id for object_id in object_ids if str(object_id) == category_id] or object_ids
        if len(object_ids) == 1:
            matches[category_id] = draft.get_family(object_ids[0])[0].id
        elif object_ids or category_id in first_use:
            label = first_use[category_id].label if category_id in first_use else "the file"
            cause = "several objects have" if object_ids else "no object has"
            raise Error(f"In {coco.path}, {label} has the category {category_name!r}, but {cause} that name.")
    return matches


def _map_boxes(
    draft: CatalogTransaction, coco: CocoFile, picture_by_image: dict[str, int], rows: Instances
) -> tuple[list[tuple[CocoAnnotation, int, Box]], list[int]]:
    """Return each annotation with its picture id and its box in that picture, and the ids of the skipped pictures."""
    annotations_by_image, instance_boxes = defaultdict(list), defaultdict(list)
    for annotation in coco.annotations:
        annotations_by_image[annotation.image_id].append(annotation)
    for row in rows:
        instance_boxes[int(row["picture"])].append(get_box(row))
    mapped, skipped_names = [], {}
    for image_id, picture_id in picture_by_image.items():
        image, annotations = coco.images[image_id], annotations_by_image[image_id]
        size = draft.archive.pictures[picture_id][["width", "height"]].tolist()
        annotated_boxes = [annotation.box for annotation in annotations]
        transform = choose_transform(image.size, size, annotated_boxes, instance_boxes[picture_id])
        if transform is None:
            skipped_names[picture_id] = image.file_name
            continue
        for annotation in annotations:
            try:
                mapped.append(
                    (annotation, picture_id, boxes.validate_box(boxes.map_box(transform, annotation.box), *size))
                )
            except Error as error:
                raise Error(f"In {coco.path}, {annotation.label} of {image.file_name!r} is invalid. {error}") from None
    if skipped_names:
        warnings.warn(
            f"Skipped {len(skipped_names)} of the images of {coco.path}, because width and height are exchanged and "
            f"the orientation of the boxes is ambiguous; the first is {next(iter(skipped_names.values()))!r}.",
            Notice,
            stacklevel=4,
        )
    return [entry for entry in mapped if entry[1] not in skipped_names], list(skipped_names)


def _apply_boxes(
    draft: CatalogTransaction, object_id: int, rows: Instances, boxes_by_picture: BoxesByPicture, min_confidence: float
) -> Counter[str]:
    """Confirm or move each row that has a box, add the other boxes, and reject the other rows."""
    counts, box_by_row = Counter[str](), dict[int, Box]()
    for picture_id, picture_boxes in boxes_by_picture.items():
        row_indexes = np.flatnonzero(rows["picture"] == picture_id)
        annotated = instances.allocate_instances(len(picture_boxes))
        annotated["picture"], annotated["box"] = picture_id, picture_boxes
        box_indexes, overlapping = instances.find_overlapping_pairs(annotated, rows[row_indexes])
        row_indexes, unmatched_boxes = row_indexes[overlapping], dict(enumerate(picture_boxes))
        order = np.argsort(-boxes.compute_ious(annotated["box"][box_indexes], rows["box"][row_indexes]), kind="stable")
        for box_index, row_index in zip(box_indexes[order].tolist(), row_indexes[order].tolist(), strict=True):
            if box_index in unmatched_boxes and row_index not in box_by_row:
                box_by_row[row_index] = unmatched_boxes.pop(box_index)
        for box in unmatched_boxes.values():
            corrections.add_instance(draft, object_id, picture_id, box)
            counts["added"] += 1
    # An object keeps few exemplars, and the confirmed instances of lowest confidence are the most informative.
    exemplars = sorted(box_by_row, key=lambda index: rows["confidence"][index])[
        : corrections.MAX_CROPS[crops.CONFIRMED]
    ]
    for index, row in enumerate(rows):
        if new_box := box_by_row.get(index):
            has_moved = corrections.record_correction(
                draft, object_id, rows[[index]], CONFIRMED, new_box, use_as_example=index in exemplars
            )
            counts["moved" if has_moved else "confirmed"] += 1
        elif row["origin"] == CONFIRMED or (row["origin"] == DETECTED and row["confidence"] >= min_confidence):
            corrections.record_correction(draft, object_id, rows[[index]], REJECTED)
            counts["rejected"] += 1
    return counts


def _undo_corrections(draft: CatalogTransaction, object_id: int, rows: Instances) -> Counter[str]:
    corrected = rows[instances.is_reviewed(rows) & (rows["correction"] > 0)]
    corrections.revert_corrections(draft, object_id, *corrected["correction"].tolist())
    return Counter(instances.ORIGINS[origin] for origin in corrected["origin"].tolist())
