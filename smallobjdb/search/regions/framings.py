"""The framings of a query: its box, and the detected regions that cover most of it, with their embeddings."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from smallobjdb import boxes
from smallobjdb.boxes import Box
from smallobjdb.features.regions.description import embed_patches, rectify_patches
from smallobjdb.features.regions.detection import detect_regions
from smallobjdb.features.regions.extraction import add_reversed_regions
from smallobjdb.features.regions.records import Quads, compute_bounding_boxes, convert_boxes_to_quads, decode_embeddings
from smallobjdb.search.regions.crops import PictureCrop

DETECTION_SIDES = 36, 80  # pixels: the box's side is brought into this range for the detector
MIN_FRAMING_COVERAGE = 0.5
MAX_DETECTED_FRAMINGS = 3


@dataclass(frozen=True, eq=False)
class Framings:
    quads: Quads
    """(n, 2, 3) in the query's picture, as displayed."""
    embeddings: NDArray[np.float32]


def detect_parts(grey: PictureCrop, box: Box, side: float) -> tuple[Quads, NDArray[np.float64]]:
    """Return the regions that lie mostly in `box`, and the fraction of its edge energy in each, greatest first.

    The detector sees the box scaled to `side` pixels.
    """
    grey = grey.scale_by(side / (math.sqrt(boxes.compute_area(box)) * boxes.compute_scale(grey.pose)))
    quads = add_reversed_regions(detect_regions(grey.pixels))["quad"].astype(np.float64)
    quads = boxes.compose_poses(boxes.invert_pose(grey.pose), quads)
    bounds = compute_bounding_boxes(quads).tolist()
    quads = quads[
        np.array([boxes.compute_fraction_inside(bound, box) > MIN_FRAMING_COVERAGE for bound in bounds], bool)
    ]
    inner = grey.crop_box(box)
    energy = sum(np.square(cv2.Scharr(inner.pixels, cv2.CV_32F, dx, 1 - dx)) for dx in (0, 1))
    rows, columns = np.indices(inner.pixels.shape) + 0.5
    coverages = np.zeros(len(quads))
    for index, quad in enumerate(boxes.compose_poses(inner.pose, quads)):
        us, vs = (x * columns + y * rows + offset for x, y, offset in boxes.invert_pose(quad).tolist())
        coverages[index] = np.sum(energy * (np.maximum(abs(us), abs(vs)) < 1.1)) / (np.sum(energy) + 1e-6)
    order = np.argsort(-coverages, kind="stable")
    return quads[order], coverages[order]


def describe_framings(grey: PictureCrop, box: Box) -> Framings:
    """A user's box is often looser than the detector's would be, or upright around a slanted word."""
    side = float(np.clip(math.sqrt(boxes.compute_area(box)) * boxes.compute_scale(grey.pose), *DETECTION_SIDES))
    quads, coverages = detect_parts(grey, box, side)
    ious = boxes.compute_ious(compute_bounding_boxes(quads), np.array(box))
    quads = quads[np.maximum(coverages, ious) > MIN_FRAMING_COVERAGE][:MAX_DETECTED_FRAMINGS]
    return embed_quads(grey, np.concatenate([quads, convert_boxes_to_quads(np.array([box]))]))


def embed_quads(grey: PictureCrop, quads: Quads) -> Framings:
    patches = rectify_patches(grey.pixels, boxes.compose_poses(grey.pose, quads))
    return Framings(quads, decode_embeddings(embed_patches(patches)))
