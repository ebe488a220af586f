"""Mapping annotated boxes to a stored picture, when the tool has resized the image or ignored its EXIF orientation."""

import math

import numpy as np

from smallobjdb import boxes
from smallobjdb.boxes import Box, Pose

type Size = tuple[float, float]

_MAX_ASPECT_ERROR = 0.02  # Relative. It allows for the rounding of a resized image's width and height.
_MIN_SUPPORTING_IOU = 0.5  # The usual threshold at which two boxes count as the same detection.


def choose_transform(
    image_size: Size | None, picture_size: Size, annotated_boxes: list[Box], instance_boxes: list[Box]
) -> Pose | None:
    """Return the transform from image to picture coordinates, or None if the sizes and boxes leave it ambiguous.

    Of the transforms that the two sizes allow, it is the one that best aligns `annotated_boxes` with `instance_boxes`.
    """
    (width, height), (image_width, image_height) = picture_size, image_size or picture_size
    axis_scales = boxes.make_scaling(width / image_width, height / image_height)
    aspect_error = abs(math.log(axis_scales[0, 0] / axis_scales[1, 1]))
    transposed_error = abs(math.log(image_width / image_height * width / height))
    if not (aspect_error and annotated_boxes):
        return axis_scales

    def measure_support(transform: Pose) -> float:
        mapped = np.array([boxes.map_box(transform, box) for box in annotated_boxes])
        overlaps = boxes.compute_ious(mapped[:, None], np.reshape(instance_boxes, (1, -1, 4)))
        best_overlaps = overlaps.max(axis=1, initial=0)
        return float(best_overlaps[best_overlaps > _MIN_SUPPORTING_IOU].sum())

    if transposed_error >= min(aspect_error, _MAX_ASPECT_ERROR):
        scale = max(axis_scales[0, 0], axis_scales[1, 1])
        offsets = (width - scale * image_width) / 2, (height - scale * image_height) / 2
        letterbox = np.column_stack([scale * np.eye(2), offsets])
        return max(axis_scales, letterbox, key=measure_support)

    # The size is the one before EXIF rotation. Some tools give the boxes in the upright picture, and others do not.
    scale = width / image_height
    upright = boxes.make_scaling(scale, scale)
    clockwise = np.array([[0, -scale, width], [scale, 0, 0]])
    anticlockwise = np.array([[0, scale, 0], [-scale, 0, height]])
    candidates = [upright, clockwise, anticlockwise]
    support = [measure_support(transform) for transform in candidates]
    return candidates[support.index(max(support))] if support.count(max(support)) == 1 else None
