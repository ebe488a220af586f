"""Object hypotheses, and operations on their instances."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from smallobjdb import boxes
from smallobjdb.boxes import Box, Pose
from smallobjdb.catalog.instances import MIN_OVERLAP_FRACTION, Instances, allocate_instances, sample_uniformly
from smallobjdb.catalog.listing import OBJECT
from smallobjdb.mining.copies import compute_copy_labels
from smallobjdb.shards.view import View
from smallobjdb.tracking.independence import select_independent

EXEMPLARS = 8  # independent instances that determine an object's extent and kind, and then represent it
MIN_FIXED_IOU = 0.7  # for boxes in different pictures to have the same screen position


@dataclass(eq=False)
class ObjectHypothesis:
    box: Box
    """Its extent in its own plane. Each instance's pose maps that plane to its picture."""
    exemplars: Instances
    """Best first."""
    instances: Instances
    """Of a stored object, only those that have been read or found in this run."""
    kind: str = OBJECT
    probability: float = 0.0
    """The kind scorer's probability that it is a complete object."""
    evidence: dict[str, float] = field(default_factory=dict)
    """The kind scorer's inputs."""
    id: int | None = None
    saved: Instances = field(default_factory=lambda: allocate_instances(0))
    """The instances as they were read or last saved."""
    searches: int = 0
    """The number of searches that expanded it."""
    hard_negatives: Instances = field(default_factory=lambda: allocate_instances(0))
    """Look-alikes that were separated from it during expansion, in its plane."""
    curated: bool = False
    absorbs: list[int] = field(default_factory=list)
    """The stored objects that have been merged into it."""


def make_instances(view: View, box: Box, pictures: ArrayLike, poses: Pose) -> Instances:
    rows = allocate_instances(np.size(pictures))
    rows["picture"], rows["pose"], rows["scene"] = (
        pictures,
        np.reshape(poses, (-1, 2, 3)),
        compute_copy_labels(view, pictures),
    )
    return project_boxes(view, rows, box)


def map_boxes(poses: Pose, box: ArrayLike) -> NDArray[np.float64]:
    """`boxes.map_box` for stacks of poses (..., 2, 3) and boxes (..., 4)."""
    box = np.asarray(box, np.float64)
    size = np.linalg.norm(poses[..., :2] * box[..., None, 2:], axis=-1)
    centre = (poses[..., :2] * (box[..., None, :2] + box[..., None, 2:] / 2)).sum(axis=-1) + poses[..., 2]
    return np.concatenate([centre - size / 2, size], axis=-1)


def project_boxes(view: View, rows: Instances, box: Box) -> Instances:
    """Return a copy of `rows` with `box` projected by each pose and clipped to the picture."""
    rows, pictures = rows.copy(), view.pictures[rows["picture"]]
    mapped, size = map_boxes(rows["pose"], box), np.column_stack([pictures["width"], pictures["height"]])
    low, high = mapped[:, :2].clip(0, size), (mapped[:, :2] + mapped[:, 2:]).clip(0, size)
    rows["box"] = np.column_stack([low, high - low])
    return rows


def filter_visible(rows: Instances, box: Box) -> Instances:
    """Drop the instances that are more than half outside their picture, which are unrecognisable."""
    return rows[2 * rows["box"][:, 2:].prod(axis=1) >= map_boxes(rows["pose"], box)[:, 2:].prod(axis=1)]


def compute_overlaps(a: ArrayLike, b: ArrayLike) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """For stacks of boxes (..., 4): their IoU, and the fraction of the smaller that lies in the larger."""
    return boxes.compute_ious(a, b), boxes.compute_containments(a, b)


def suppress_duplicates(rows: Instances) -> Instances:
    """Non-maximum suppression in the order of `rows`. Instances with a side under 4 pixels are dropped."""
    rows = rows[rows["box"][:, 2:].min(axis=1) >= 4]
    return rows[boxes.suppress_overlaps(rows["picture"], rows["box"], MIN_OVERLAP_FRACTION, boxes.compute_containments)]


def select_occurrences(view: View, rows: Instances) -> Instances:
    """Return a mutually independent subset of `rows`, in their original order."""
    return rows[np.sort(select_independent(view.pictures[rows["picture"]], rows["scene"], rows["picture"]))]


def sample_instances(rows: Instances, count: int = EXEMPLARS) -> Instances:
    """Sample uniformly from the first row on, since the most similar rows often share their background too."""
    return sample_uniformly(rows, count)


def compute_static_fraction(rows: Instances) -> float:
    """Return the fraction of the other instances at the screen position of the most typical one."""
    is_same_position = boxes.compute_ious(rows["box"][:, None], rows["box"]) >= MIN_FIXED_IOU
    return float(is_same_position.sum(axis=1).max() - 1) / max(len(rows) - 1, 1)


def change_reference_frame(rows: Instances, change: Pose) -> Instances:
    """The same instances for a new plane. `change` maps the new plane to the old one."""
    rows = rows.copy()
    rows["pose"] = boxes.compose_poses(rows["pose"].astype(np.float64), change)
    return rows


def make_box_mapping(box: Box, target: Box) -> Pose:
    """Return the pose that maps `box` to `target`."""
    pose = boxes.make_scaling(target[2] / box[2], target[3] / box[3])
    pose[:, 2] = np.subtract(target[:2], pose[:, :2] @ box[:2])
    return pose
