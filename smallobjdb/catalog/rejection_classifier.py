"""A nearest-mean classifier that separates an object from a rejected hard negative.

A hard negative resembles the object almost everywhere, so whole-patch distances are uninformative. The classifier is
fitted by two-means clustering of the instances, seeded with the rejected and confirmed patches. Distances use only the
zone where the means differ by more than their members do, such as one letter. Without two clear clusters there is no
classifier, and only the rejected instance is excluded.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from smallobjdb.boxes import Box
from smallobjdb.storage.schema import Schema

SIDE = 48  # A square patch has this many cells along each side.
MAX_ASPECT = 9.0
EDGE_BLUR, ZONE_BLUR = 0.7, 2.0  # These are the sigmas, in cells, before gradients and for local distances.
MARGIN = 0.15  # Cells count less within this share of a patch's sides, which is mostly background.
GREY_CHROMA = 12.0  # A hue counts half at this chroma in CIELAB, and not at all in grey.
# Distances are relative to at least this energy, so that noise on a plain background is no difference.
FAINT_ENERGY = 0.5
ROUNDS = 3
MIN_ZONE_DISTANCE = 0.25  # Blur and slight misalignment stay below this local distance.
MIN_PEAK_DISTANCE = {"edges": 0.5, "hues": 0.8}  # Two looks are distinct if they are this far apart somewhere.
MAX_MEMBER_RATIO = 0.8  # A patch joins a mean if its distance to it is at most this share of that to the other.
MAX_REJECTION_RATIO = 0.6  # The same ratio, under which an instance is ruled out as a copy of a rejected look-alike.
MIN_POSITIVE_FRACTION = (
    0.25  # This share of the instances must have the true look, so that one mistake cannot take them all.
)
MIN_UNSUPPORTED_REJECTIONS = 3  # This many rejections of one look need no such support.

Fields = NDArray[np.float32]
"""(..., rows, columns, 2): a vector for each cell of each patch."""


def compute_patch_size(box: Box) -> tuple[int, int]:
    aspect_scale = math.sqrt(min(max(box[2] / box[3], 1 / MAX_ASPECT), MAX_ASPECT))
    return round(SIDE * aspect_scale), round(SIDE / aspect_scale)


def describe_patches(patches: NDArray[np.uint8], aspect: str) -> Fields:
    """The "edges" or the "hues" of RGB patches. An edge's angle is doubled, so light on dark equals dark on light."""
    fields = np.empty((*patches.shape[:3], 2), np.float32)
    for field, patch in zip(fields, patches, strict=True):
        lab = _blur_fields(cv2.cvtColor(patch, cv2.COLOR_RGB2Lab).astype(np.float32), EDGE_BLUR)
        if aspect == "hues":
            field[:] = (chroma := lab[..., 1:] - 128) / (np.linalg.norm(chroma, axis=2, keepdims=True) + GREY_CHROMA)
        else:
            grad_y, grad_x = np.gradient(2 * lab[..., 0])
            slope = grad_x + 1j * grad_y
            edge = slope**2 / (abs(slope) + 1e-6) / np.sqrt(np.mean(abs(slope) ** 2) + 1)
            field[..., 0], field[..., 1] = edge.real, edge.imag
    return fields


@dataclass(frozen=True)
class RejectionClassifier:
    aspect: str
    """Whether the looks differ in "edges" or in "hues"."""
    zone: bytes
    """Rows of `_CELL`, for the cells in which they differ."""

    def compute_distance_ratios(self, fields: Fields) -> NDArray[np.float32]:
        """For each patch, its distance to the rejected look over its distance to the true one."""
        return _compute_distance_ratios(fields, np.frombuffer(self.zone, _CELL))


REJECTION_CLASSIFIER = Schema(RejectionClassifier, "aspect zone")
_CELL = np.dtype([("cell", "<u4"), ("weight", "<f4"), ("rejected", "<f4", 2), ("true", "<f4", 2)])


def fit_classifier(
    rejected: NDArray[np.uint8], true: NDArray[np.uint8], sample: NDArray[np.uint8], *, insist: bool = False
) -> RejectionClassifier | None:
    """The lesson of the first of the rejected patches, given any true ones and a sample of the object's instances.

    Hues count only where edges make no difference, since a logo often comes in several colours. With `insist`,
    the true look needs no support from the sample.
    """
    for aspect in MIN_PEAK_DISTANCE:
        negatives, positives, unlabelled = (describe_patches(values, aspect) for values in (rejected, true, sample))
        zone = _fit_zone(
            negatives, positives, unlabelled, MIN_PEAK_DISTANCE[aspect], 0 if insist else MIN_POSITIVE_FRACTION
        )
        if zone is not None:
            return RejectionClassifier(aspect, zone.tobytes())
    return None


def _fit_zone(
    rejected: Fields, true: Fields, sample: Fields, min_peak: float, min_positive_fraction: float
) -> NDArray[np.void] | None:
    negatives, positives = rejected[:1], true
    if not len(true):  # Nobody has shown the true look, so the half of the sample that is furthest off stands in.
        distances = ((sample - rejected[0]) ** 2).sum(axis=(1, 2, 3))
        positives = sample[np.argsort(-distances, kind="stable")[: math.ceil(len(sample) / 2)]]
    for _ in range(ROUNDS):
        if not len(positives) or not len(zone := _compute_zone(negatives, positives)):
            return None
        agreeing, ratios = (
            rejected[1:][_compute_distance_ratios(rejected[1:], zone) < MAX_MEMBER_RATIO],
            _compute_distance_ratios(sample, zone),
        )
        negatives = np.concatenate([rejected[:1], agreeing, sample[ratios < MAX_MEMBER_RATIO]])
        positives = np.concatenate([true, sample[ratios > 1 / MAX_MEMBER_RATIO]])
    support = len(positives) - len(true)
    if support < min_positive_fraction * len(sample) and 1 + len(agreeing) < MIN_UNSUPPORTED_REJECTIONS:
        return None
    if (
        not len(positives)
        or not len(zone := _compute_zone(negatives, positives))
        or zone["weight"].max() + MIN_ZONE_DISTANCE < min_peak
    ):
        return None
    return (
        zone
        if _compute_distance_ratios(rejected[:1], zone)[0] < MAX_REJECTION_RATIO
        and (_compute_distance_ratios(true, zone) > MAX_MEMBER_RATIO).all()
        else None
    )


def _compute_zone(negatives: Fields, positives: Fields) -> NDArray[np.void]:
    """The cells in which the means of two groups differ, each weighted by how clearly."""
    a, b = negatives.mean(axis=0), positives.mean(axis=0)
    scatter = negatives.var(axis=0) + positives.var(axis=0)
    difference, energy = (
        _blur_fields(values.sum(axis=2), ZONE_BLUR) for values in ((a - b) ** 2, a**2 + b**2 + scatter)
    )
    insets = (np.minimum(np.arange(length), np.arange(length)[::-1]) / (MARGIN * length) for length in a.shape[:2])
    window = np.outer(*(values.clip(max=1) for values in insets))
    weights = (window * (difference / (energy + FAINT_ENERGY) - MIN_ZONE_DISTANCE)).ravel()
    zone = np.empty(len(cells := np.flatnonzero(weights > 0)), _CELL)
    zone["cell"], zone["weight"] = cells, weights[cells]
    zone["rejected"], zone["true"] = a.reshape(-1, 2)[cells], b.reshape(-1, 2)[cells]
    return zone


def _compute_distance_ratios(fields: Fields, zone: NDArray[np.void]) -> NDArray[np.float32]:
    cells = fields.reshape(len(fields), math.prod(fields.shape[1:3]), 2)[:, zone["cell"]]

    def compute_distances(reference: Fields) -> NDArray[np.float32]:
        """0 for the same look, and about 1 for an unrelated one."""
        energy = ((cells**2 + reference**2).sum(axis=2) + FAINT_ENERGY) @ zone["weight"]
        return np.asarray(((cells - reference) ** 2).sum(axis=2) @ zone["weight"] / energy)

    return compute_distances(zone["rejected"]) / (compute_distances(zone["true"]) + 1e-6)


def _blur_fields(values: Fields, sigma: float) -> Fields:
    return np.asarray(cv2.GaussianBlur(values, (0, 0), sigma), np.float32)
