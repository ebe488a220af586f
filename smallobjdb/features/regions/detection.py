"""The region detector: words, symbols, whole logos and panels, as parallelograms."""

import cv2
import numpy as np
from numpy.typing import NDArray

from smallobjdb.features.regions.records import REGION, Regions
from smallobjdb.features.regions.runtime import run_network
from smallobjdb.jit import inline, kernel

MIN_DETECTION_SCORE = 0.25
MAX_REGIONS = 128  # in one picture, which bounds the cost of a page of text
PYRAMID_RATIO = 3  # The network is trained on a range of sizes that is wider than this.
MAX_PART_IOU, MIN_DUPLICATE_IOU = 0.35, 0.7
_INPUT_MULTIPLE = 32
_STRIDES = 8, 16  # of the map of parts and the map of groups
# The columns of a detection, after the six of its quad.
_SCORE, _IS_TEXT, _IS_GROUP = 6, 7, 8

type Floats = NDArray[np.float32]


@kernel
def _decode_map(output: Floats, stride: int, scale_x: float, scale_y: float, min_score: float) -> Floats:
    """From a (9, rows, columns) map of `training.networks.Detector`, the (n, 9) cells that reach `min_score`."""
    rows, columns = np.nonzero(output[0] > np.log(min_score / (1 - min_score)))
    detections = np.empty((len(rows), _IS_GROUP + 1), np.float32)
    for index in range(len(rows)):
        cell, detection = output[:, rows[index], columns[index]], detections[index]
        width, height, angle = np.exp(cell[4]), np.exp(cell[5]), np.arctan2(cell[7], cell[6]) / 2
        cosine, sine = np.cos(angle), np.sin(angle)
        detection[0], detection[3] = width * cosine * scale_x, width * sine * scale_y
        detection[1] = height * (cell[8] * cosine - sine) * scale_x
        detection[4] = height * (cell[8] * sine + cosine) * scale_y
        detection[2] = (columns[index] + 0.5 + cell[2]) * stride * scale_x
        detection[5] = (rows[index] + 0.5 + cell[3]) * stride * scale_y
        detection[_SCORE], detection[_IS_TEXT] = 1 / (1 + np.exp(-cell[0])), cell[1] > 0
        detection[_IS_GROUP] = stride == _STRIDES[1]
    return detections


@inline
def measure_overlap(first: Floats, second: Floats) -> tuple[float, float]:
    """Return the IoU of two flattened quads, and the fraction of `second` that is inside `first`.

    Both are measured in the axes of `first`, so that two slanted words side by side do not overlap.
    """
    determinant = first[0] * first[4] - first[1] * first[3]
    intersection = area = 1.0
    for a, b in (first[4], -first[1]), (-first[3], first[0]):
        centre = (a * (second[2] - first[2]) + b * (second[5] - first[5])) / determinant
        half_size = np.hypot(a * second[0] + b * second[3], a * second[1] + b * second[4]) / abs(determinant)
        intersection *= max(min(centre + half_size, 1) - max(centre - half_size, -1), 0)
        area *= 2 * half_size
    return intersection / (4 + area - intersection), intersection / area


@kernel
def _merge_detections(detections: Floats) -> Floats:
    """Non-maximum suppression of detections that are sorted by score. A survivor is the mean of its duplicates."""
    merged, count = np.empty((MAX_REGIONS, _IS_GROUP + 1), np.float32), 0
    is_suppressed = np.zeros(len(detections), np.bool_)
    for index in range(len(detections)):
        if is_suppressed[index] or count == MAX_REGIONS:
            continue
        best, total_weight = detections[index], 0.0
        merged[count] = best
        merged[count, :_SCORE] = 0
        for other_index in range(index, len(detections)):
            if is_suppressed[other_index]:
                continue
            other = detections[other_index]
            iou, containment = measure_overlap(best, other)
            if other[_IS_GROUP] != best[_IS_GROUP]:
                is_suppressed[other_index] = iou > MIN_DUPLICATE_IOU + 0.15
                continue
            is_fragment = containment > MIN_DUPLICATE_IOU and other[_IS_TEXT] == best[_IS_TEXT]
            is_suppressed[other_index] = iou > MAX_PART_IOU or is_fragment
            if iou > MIN_DUPLICATE_IOU and best[0] * other[0] + best[3] * other[3] > 0:
                weight = other[_SCORE] ** 4
                total_weight += weight
                for column in range(_SCORE):
                    merged[count, column] += weight * other[column]
        if total_weight > 0:
            for column in range(_SCORE):
                merged[count, column] /= total_weight
            count += 1
    return merged[:count]


def detect_regions(grey: NDArray[np.uint8], scale: float = 1, min_score: float = MIN_DETECTION_SCORE) -> Regions:
    """Return regions without embeddings, best first, in the pixels of `grey`. The pyramid starts at `scale`."""
    levels, image = list[Floats](), grey
    while not levels or min(grey.shape) * scale >= _INPUT_MULTIPLE * 1.5:
        size = max(1, round(grey.shape[1] * scale)), max(1, round(grey.shape[0] * scale))
        if size != image.shape[::-1]:
            interpolation = cv2.INTER_AREA if size[0] < image.shape[1] else cv2.INTER_CUBIC
            image = np.asarray(cv2.resize(image, size, interpolation=interpolation), np.uint8)
        bottom, right = (-side % _INPUT_MULTIPLE for side in image.shape)
        padded = cv2.copyMakeBorder(image, 0, bottom, 0, right, cv2.BORDER_REPLICATE)
        tensor = np.asarray(cv2.addWeighted(padded, 2 / 255, padded, 0, -1, dtype=cv2.CV_32F), np.float32)
        for output, stride in zip(run_network("detector", tensor[None, None]), _STRIDES, strict=True):
            levels.append(_decode_map(output[0], stride, grey.shape[1] / size[0], grey.shape[0] / size[1], min_score))
        scale /= PYRAMID_RATIO
    detections = np.concatenate(levels)
    detections = _merge_detections(detections[np.argsort(-detections[:, _SCORE], kind="stable")])
    regions = np.zeros(len(detections), REGION)
    regions["quad"], regions["score"] = detections[:, :_SCORE].reshape(-1, 2, 3), detections[:, _SCORE] * 255
    regions["is_group"] = detections[:, _IS_GROUP]
    return regions
