"""Feature extraction from greyscale pictures, and the indexing budget."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from smallobjdb.features import selection
from smallobjdb.features.keypoint_format import Features, pack_keypoints, unpack_keypoints
from smallobjdb.features.model import Model
from smallobjdb.features.rmmh import hash_descriptors
from smallobjdb.features.sift import compute_sift
from smallobjdb.features.static_tracks import track_static_features
from smallobjdb.settings import MAX_FEATURES, Settings

PHOTO_DENSITY = 5800  # indexed features per megapixel; high, because photos have no temporal redundancy
# Smaller pictures get the budget of these sizes, since they contain as many objects.
MIN_PHOTO_MEGAPIXELS, MIN_FRAME_MEGAPIXELS = 0.27, 0.14
SHORTLIST_RATIO = 2.2  # keypoints described per frame, as a multiple of the frame's budget
MIN_FRAME_PRIORITY = 150.0  # Features of lower priority seldom match, so they are dropped even within the budget.
EXTRA_FRAME_BUDGETS = 1  # per run of frames, whose first frame also contributes all the static features


def extract_features(grey: NDArray[np.uint8], model: Model, *, max_count: int) -> Features:
    sift = compute_sift(grey, max_count=max_count)
    return Features(pack_keypoints(sift.keypoints), hash_descriptors(model, sift.descriptors))


@dataclass(frozen=True)
class PictureFeatures:
    """The features of one picture, with the inputs to their selection for indexing."""

    features: Features
    responses: NDArray[np.float32]
    megapixels: float


def _compute_frame_budget(megapixels: float, settings: Settings) -> float:
    return settings.frame_density * max(megapixels, MIN_FRAME_MEGAPIXELS)


def extract_picture_features(
    grey: NDArray[np.uint8], model: Model, settings: Settings, *, frames: bool = False
) -> PictureFeatures:
    """Extract from a picture at working size. The feature limit grows for strips that exceed the pixel limit.

    With `frames`, keypoints whose priority is too low for indexing are not described.
    """
    area_ratio = max(1, grey.size / max(settings.photo_pixels, settings.frame_pixels))
    shortlist = int(SHORTLIST_RATIO * _compute_frame_budget(grey.size / 1e6, settings)) if frames else None
    sift = compute_sift(grey, max_count=min(int(area_ratio * settings.features), MAX_FEATURES), shortlist=shortlist)
    features = Features(pack_keypoints(sift.keypoints), hash_descriptors(model, sift.descriptors))
    return PictureFeatures(features, sift.responses, grey.size / 1e6)


def merge_run_features(
    pictures: Sequence[PictureFeatures], settings: Settings, *, frames: bool
) -> tuple[Features, NDArray[np.int64]]:
    """Return a run's deduplicated features with their spans, and the indices of those selected for indexing."""
    features, tracks = track_static_features([picture.features for picture in pictures])
    megapixels = max(picture.megapixels for picture in pictures)
    if frames:
        budget = _compute_frame_budget(megapixels, settings) * (len(pictures) + EXTRA_FRAME_BUDGETS)
    else:
        budget = PHOTO_DENSITY * max(megapixels, MIN_PHOTO_MEGAPIXELS)
    if not frames and len(features) <= budget:
        return features, np.arange(len(features))
    priorities = [
        selection.compute_priorities(unpack_keypoints(p.features.keypoints), p.responses, favour_fine=frames)
        for p in pictures
    ]
    return features, selection.select_features(tracks, priorities, budget, MIN_FRAME_PRIORITY if frames else 0)
