"""A candidate: a place in a stored picture where the region may be, with all that has been measured of it."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from smallobjdb.matching.comparison import MEASURES
from smallobjdb.matching.edge_fields import Doubles
from smallobjdb.matching.embedding import RESEMBLANCES

EVIDENCE = (
    *MEASURES,
    *RESEMBLANCES,
    "colour_difference",  # from the exemplar that is nearest in colour: see `colour.differences`
    "colour_conflict",
    "colour_correlation",  # with the exemplar that correlates best: see `colour.correlations`
    "usual_colour_correlation",
    "negative_margin",  # from -1 for the thing itself to 1 for one of its negative exemplars
    "side",  # the root of its area, in working pixels
    "rotation",  # against the region: 0 upright, 1 on its side, 2 upside down
    "squeeze",  # the log of the ratio of the pose's largest scale to its least
    "votes",  # the summed weights of the feature matches that agree on it; 0 if no features proposed it
    "chance_votes",  # the votes that wrong candidates reached in the same look-up
    "inliers",
    "region_similarity",  # of the embeddings, if the region index proposed it; else 0
    "crowding",  # the log of how many times more matches than usual lie elsewhere in its picture
    "central",  # the share of its votes that come from the middle of the region
    "exemplars",  # how many the template had, besides the region
    "plainness",  # this and the next two describe the region: see `Template`
    "hue_spread",
    "colourfulness",
    "exemplar_log_odds",  # of the nearest exemplar
    "consensus_log_odds",  # of the surest exemplar besides the region; NaN if there is none
    "neighbour_log_odds",  # of a sure hit in its recording, such as the one that led to it; NaN if there is none
    "subject_log_odds",  # of a large region's middle alone; NaN if that was not looked at
)
CANDIDATE = np.dtype(
    [
        ("picture", np.int64),
        ("warp", np.float64, (3, 3)),  # from the region's grid to the picture as displayed
        ("log_odds", np.float64),
        *((name, np.float32) for name in EVIDENCE),
        ("inverted", np.bool_),
        ("is_exemplar", np.bool_),
        ("is_tracked", np.bool_),
        ("is_broadcast", np.bool_),  # its picture belongs to a recording or a channel
        ("is_overlay", np.bool_),  # most of its channel's frames have the thing at just this place
    ],
    align=True,
)
Candidates = NDArray[np.void]


def candidates_at(pictures: ArrayLike, warps: Doubles, neighbour_log_odds: ArrayLike = np.nan) -> Candidates:
    """Candidates of which nothing has been measured yet."""
    found = np.zeros(np.size(pictures), CANDIDATE)
    found["picture"], found["warp"] = pictures, warps
    found["neighbour_log_odds"] = neighbour_log_odds
    found["subject_log_odds"] = found["consensus_log_odds"] = np.nan
    return found


def no_candidates() -> Candidates:
    return np.zeros(0, CANDIDATE)


def join(*parts: Candidates) -> Candidates:
    """`np.concatenate`, which is slow for records of many fields, on their bytes."""
    return np.concatenate([np.ascontiguousarray(part).view(np.uint8) for part in parts]).view(CANDIDATE)
