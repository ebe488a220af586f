"""Arithmetic on boxes, which are (x, y, width, height), and on poses, which are 2x3 affine maps of (x, y)."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from smallobjdb.errors import Error

Box = tuple[float, float, float, float]
Pose = NDArray[np.float64]


def compute_area(box: Box) -> float:
    return box[2] * box[3]


def compute_centre(box: Box) -> tuple[float, float]:
    return box[0] + box[2] / 2, box[1] + box[3] / 2


def intersect_boxes(a: Box, b: Box) -> Box:
    """Return the intersection, which has zero area for disjoint boxes."""
    x, y = max(a[0], b[0]), max(a[1], b[1])
    return x, y, max(min(a[0] + a[2], b[0] + b[2]) - x, 0), max(min(a[1] + a[3], b[1] + b[3]) - y, 0)


def compute_iou(a: Box, b: Box) -> float:
    """Intersection over union."""
    overlap = compute_area(intersect_boxes(a, b))
    return overlap / (compute_area(a) + compute_area(b) - overlap) if overlap else 0.0


def _compute_intersection_areas(a: NDArray[np.float64], b: NDArray[np.float64]) -> NDArray[np.float64]:
    sides = np.minimum(a[..., :2] + a[..., 2:], b[..., :2] + b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    return np.asarray(np.maximum(sides[..., 0], 0) * np.maximum(sides[..., 1], 0))


def compute_ious(a: ArrayLike, b: ArrayLike) -> NDArray[np.float64]:
    """`compute_iou` for arrays of boxes, which broadcast."""
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    overlap = _compute_intersection_areas(a, b)
    return np.asarray(overlap / (a[..., 2] * a[..., 3] + b[..., 2] * b[..., 3] - overlap + 1e-12))


def compute_containments(a: ArrayLike, b: ArrayLike) -> NDArray[np.float64]:
    """For arrays of boxes, which broadcast, the fraction of the smaller box that lies in the larger."""
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    return _compute_intersection_areas(a, b) / (np.minimum(a[..., 2] * a[..., 3], b[..., 2] * b[..., 3]) + 1e-12)


def suppress_overlaps(
    pictures: NDArray[np.int64],
    boxes: NDArray[np.float64],
    max_overlap: float,
    measure_overlaps: Callable[[NDArray[np.float64], NDArray[np.float64]], NDArray[np.float64]] = compute_ious,
) -> NDArray[np.bool_]:
    """Non-maximum suppression: mask the (n, 4) boxes within `max_overlap` of all earlier ones in their picture."""
    order, is_retained = np.argsort(pictures, kind="stable"), np.ones(len(pictures), bool)
    for gap in range(1, len(order)):
        pairs = np.flatnonzero(pictures[order[gap:]] == pictures[order[:-gap]])
        if not len(pairs):
            break
        earlier, later = order[pairs], order[pairs + gap]
        is_retained[later[measure_overlaps(boxes[earlier], boxes[later]) > max_overlap]] = False
    return is_retained


def compute_fraction_inside(inner: Box, outer: Box) -> float:
    """Return the fraction of `inner` that lies in `outer`."""
    overlap = compute_area(intersect_boxes(inner, outer))
    return overlap / compute_area(inner) if overlap else 0.0


def clip_box(box: Box, width: float, height: float) -> Box:
    """The part of a box that lies in a picture of this size."""
    return intersect_boxes(box, (0, 0, width, height))


def validate_box(box: Box | None, width: int, height: int) -> Box:
    """Validate a user's box and clip it to a picture of this size. None is the whole picture."""
    if box is None:
        return 0.0, 0.0, float(width), float(height)
    text = ",".join(f"{value:g}" for value in box)
    if len(box) != 4 or not all(map(math.isfinite, box)) or min(box[2:]) <= 0:
        raise Error(f"The box {text} must be four numbers (x, y, width, height) with width and height above zero.")
    x, y, box_width, box_height = map(float, clip_box(box, width, height))
    if min(box_width, box_height) < 1:
        raise Error(f"The box {text} covers no pixel of the picture, which is {width} by {height}.")
    return x, y, box_width, box_height


def pad_box(box: Box, margin: float) -> Box:
    return box[0] - margin, box[1] - margin, box[2] + 2 * margin, box[3] + 2 * margin


def contains_points(box: Box, points: NDArray[np.floating]) -> NDArray[np.bool_]:
    """Return a mask of the (n, 2) points that lie in the box."""
    x, y = points[:, 0], points[:, 1]
    return (x >= box[0]) & (x < box[0] + box[2]) & (y >= box[1]) & (y < box[1] + box[3])


def make_scaling(x: float, y: float) -> Pose:
    return np.array([[x, 0.0, 0.0], [0.0, y, 0.0]])


def compose_poses(second: Pose, first: Pose) -> Pose:
    """The pose that applies `first`, then `second`. Either may be a stack of poses."""
    pose = second[..., :2] @ first
    pose[..., 2] += second[..., 2]
    return pose


def compute_scale(pose: Pose) -> float:
    """Return the pose's mean scale factor, which is always positive."""
    return float(abs(pose[0, 0] * pose[1, 1] - pose[0, 1] * pose[1, 0]) ** 0.5 + 1e-9)


def invert_pose(pose: Pose) -> Pose:
    (a, b, x), (c, d, y) = pose.tolist()
    return np.array([[d, -b, b * y - d * x], [-c, a, c * x - a * y]]) / (a * d - b * c)


def map_points(pose: Pose, points: NDArray[np.floating]) -> NDArray[np.float64]:
    """Apply a pose to (n, 2) points."""
    return points[:, :1] * pose[:, 0] + points[:, 1:2] * pose[:, 1] + pose[:, 2]


def map_box(pose: Pose, box: Box) -> Box:
    """Return the bounding box of the transformed inscribed ellipse, which does not grow under rotation."""
    (a, b, x), (c, d, y) = pose.tolist()
    u, v = compute_centre(box)
    width, height = math.hypot(a * box[2], b * box[3]), math.hypot(c * box[2], d * box[3])
    return a * u + b * v + x - width / 2, c * u + d * v + y - height / 2, width, height
