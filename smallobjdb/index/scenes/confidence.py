"""The probability that two pictures are one scene: logistic models over their bags and over their aligned pixels.

`python -m training.fit_scenes` fits the weights.
"""

import numpy as np
from numpy.typing import NDArray

from smallobjdb.index.minibof.candidates import SceneCandidates
from smallobjdb.index.minibof.reader import SCORE_STD

Floats = NDArray[np.float64]

BAG_WEIGHTS = np.array([-6.13, 3.1, -8.77, 0.24, 2.04])
PIXEL_WEIGHTS = np.array([-2.62, 6.6, -16.15])
_TIE_BREAK = 0.2
_MIN_POSE_MATCHES = 8  # A pose with fewer inliers is random, so its cover is ignored.


def compute_pixel_features(candidates: SceneCandidates) -> Floats:
    """Return (n, 3) features. The mismatch is cubed, because small values are normal and only large ones matter.

    Nearly blank pictures have no subject that could differ, so 1 - cover is its lower bound.
    """
    mismatch = np.maximum(candidates["mismatch"], 1 - candidates["cover"])
    return np.column_stack([np.ones(len(candidates)), candidates["cover"], mismatch**3])


def compute_bag_features(candidates: SceneCandidates, minibofs: int) -> Floats:
    """Return (n, 5) features. Matches and score are capped, because a texture or a shared layout inflates both."""
    score = np.minimum(candidates["score"] / (SCORE_STD * minibofs), 2.5)
    evidence = np.column_stack([compute_pixel_features(candidates), np.log(candidates["matches"].clip(4, 64)), score])
    evidence[candidates["matches"] < _MIN_POSE_MATCHES, 1:3] = 0, 1
    return evidence


def compute_bag_log_odds(candidates: SceneCandidates, minibofs: int) -> Floats:
    return compute_bag_features(candidates, minibofs) @ BAG_WEIGHTS


def compute_pixel_log_odds(candidates: SceneCandidates) -> Floats:
    """Return the log-odds of verified `candidates`. The match count breaks ties."""
    return compute_pixel_features(candidates) @ PIXEL_WEIGHTS + _TIE_BREAK * np.log(
        np.maximum(candidates["matches"], 4) / 32
    )
