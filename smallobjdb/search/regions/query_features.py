"""Query features in the region's coordinate frame, from the query picture or from a hit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import cv2
import numpy as np
from numpy.typing import NDArray

from smallobjdb import boxes
from smallobjdb.boxes import Box, Pose
from smallobjdb.features import keypoint_format
from smallobjdb.features.extraction import extract_features
from smallobjdb.features.keypoint_format import MAX_PICTURE_SIDE, Features
from smallobjdb.search.regions.crops import PictureCrop

if TYPE_CHECKING:
    from smallobjdb.features.model import Model

MIN_SIDE = 100  # a smaller region is enlarged to this, for the detail that larger instances show
MAX_ENLARGEMENT = 2.0
MAX_WARPED_SIDE = 160  # an affine-warped copy is downscaled to this, since only its coarse features are looked up
MAX_GAIN = 3.0  # maximum contrast gain, which gives a faint region the features of its high-contrast instances
MAX_FEATURES = 4000
FIRST_COUNTS = (120, 800)


@dataclass(frozen=True, eq=False)
class QueryFeatures:
    shapes: NDArray[np.float32]
    """(n, 7) the position from the region's centre, the 2x2 map from the region to the feature's axes, and polarity."""
    signatures: NDArray[np.uint64]

    def __len__(self) -> int:
        return len(self.shapes)

    @staticmethod
    def concatenate(parts: Sequence[QueryFeatures]) -> QueryFeatures:
        return QueryFeatures(
            *map(np.concatenate, zip(*((part.shapes, part.signatures) for part in parts), strict=True))
        )

    def __getitem__(self, index: NDArray[np.integer]) -> QueryFeatures:
        return QueryFeatures(self.shapes[index], self.signatures[index])

    @property
    def inverse_areas(self) -> NDArray[np.float32]:
        """One over the square of each feature's scale in the region."""
        return self.shapes[:, 2] * self.shapes[:, 5] - self.shapes[:, 3] * self.shapes[:, 4]

    def select_coarsest(self, count: int) -> QueryFeatures:
        """At most `count`. Coarse features are the ones that survive in smaller and blurred instances."""
        return self[np.argsort(self.inverse_areas, kind="stable")[:count]]


def choose_initial_count(available: int) -> int:
    """Return the feature count of the first search. A large region may match only in part, so it needs more."""
    return int(np.clip(available // 3, *FIRST_COUNTS))


def project_features(features: Features, pose: Pose, box: Box, *, inverted: bool = False) -> QueryFeatures:
    """Return the features inside the region, in its frame. `pose` maps the region into the features' picture."""
    keypoints = keypoint_format.unpack_keypoints(features.keypoints)
    positions = boxes.map_points(boxes.invert_pose(pose), keypoints[:, :2])
    inside = boxes.contains_points(box, positions)
    keypoints = keypoints[inside]
    angle, scale = keypoints[:, keypoint_format.ANGLE, None], keypoints[:, keypoint_format.SCALE, None]
    cos, sin = np.cos(angle) / scale, np.sin(angle) / scale
    shapes = np.empty((len(keypoints), 7), np.float32)
    shapes[:, :2] = positions[inside] - boxes.compute_centre(box)
    shapes[:, 2:4] = cos * pose[0, :2] + sin * pose[1, :2]
    shapes[:, 4:6] = cos * pose[1, :2] - sin * pose[0, :2]
    shapes[:, 6] = keypoints[:, keypoint_format.LIGHT] != inverted
    return QueryFeatures(shapes, features.signatures[inside])


def extract_region_features(grey: PictureCrop, box: Box, model: Model, warp: Pose | None = None) -> QueryFeatures:
    """The features of a region's own pixels, or of a copy of them that is first mapped by `warp`."""
    side = math.sqrt(boxes.compute_area(box)) * boxes.compute_scale(grey.pose)
    zoom = min(np.clip(side, MIN_SIDE, math.inf if warp is None else MAX_WARPED_SIDE) / side, MAX_ENLARGEMENT)
    grey = grey.scale_by(min(zoom, MAX_PICTURE_SIDE / 2 / max(grey.pixels.shape)))
    grey = grey if warp is None else grey.apply_warp(warp)
    return project_features(extract_crop_features(grey, model), grey.pose, box)


def extract_crop_features(grey: PictureCrop, model: Model) -> Features:
    darkest, lightest = float(grey.pixels.min()), float(grey.pixels.max())
    gain = min(255 / max(lightest - darkest, 1), MAX_GAIN)
    return extract_features(
        np.asarray(cv2.convertScaleAbs(grey.pixels, alpha=gain, beta=-gain * darkest)), model, max_count=MAX_FEATURES
    )
