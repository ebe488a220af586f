"""Selection of the features to store in the inverted file, within a budget.

Logos and text match through high-contrast blobs, so those have the highest priority. Adjacent features are redundant,
so priority falls with rank in a grid cell, which retains a low-contrast logo beside a caption or a crowd.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from smallobjdb.features.detector import MAX_RANKING_RESPONSE
from smallobjdb.features.keypoint_format import SCALE, X, Y
from smallobjdb.jit import kernel

MAX_RESPONSE = 1250.0  # A blob this strong is repeatable in any view, so priority saturates here.
FINE_SCALE = 2.0  # working pixels. Text under about 16 pixels high has only finer features.
CELL_SIDE = 48  # working pixels: about one small logo
RANK_POWER = -0.4  # of a feature's rank in its cell
# Keypoints per megapixel: a full stadium has about 10,000 and a page of text 30,000. Between these densities, the
# exponent of the penalty on frequent keypoint bins rises from 0 to its maximum.
TEXT_DENSITIES, MAX_TEXT_POWER = (12_000, 24_000), 0.8
RARE_BIN_DENSITY = 20  # keypoints per megapixel up to which a (scale, response, polarity) bin is not penalised
COARSE_KEYPOINTS = 256  # Scene search uses a picture's coarsest features, so they are always described.
REPEAT_COST = 0.18  # budget charged per further picture that a static feature covers: static scenes need fewer features
EXTRA_ANGLE_FACTOR = 0.3  # A query uses every angle of a keypoint, so one stored angle is usually enough.


def argsort_descending(values: NDArray[np.floating]) -> NDArray[np.int64]:
    """Stable descending argsort of non-negative values, compared as float32.

    Non-negative floats order like their bit patterns, and numpy's integer sort is five times as fast as its stable
    argsort.
    """
    bits = values.astype(np.float32).view(np.int32).astype(np.int64)
    return np.sort(-bits << 32 | np.arange(len(bits))) & 0xFFFF_FFFF


def compute_priorities(
    keypoints: NDArray[np.float32], responses: NDArray[np.float32], *, favour_fine: bool
) -> NDArray[np.float32]:
    """Return each feature's indexing priority. The angles of one keypoint must be adjacent."""
    if favour_fine:
        responses = responses * np.sqrt(np.clip(FINE_SCALE / keypoints[:, SCALE], 1, 2))
    priority = np.minimum(responses, MAX_RESPONSE)
    priority[1:][(keypoints[1:, X] == keypoints[:-1, X]) & (keypoints[1:, Y] == keypoints[:-1, Y])] *= (
        EXTRA_ANGLE_FACTOR
    )
    columns, rows = (keypoints[:, axis].astype(np.int64) // CELL_SIDE for axis in (X, Y))
    ranks = _rank_in_cells(argsort_descending(priority), rows * (columns.max(initial=0) + 1) + columns)
    return priority * ranks**RANK_POWER


@kernel
def _rank_in_cells(order: NDArray[np.int64], cells: NDArray[np.int64]) -> NDArray[np.float32]:
    """Each item's rank within its cell, from 1, when the items are taken in `order`."""
    counts, ranks = np.zeros(cells.max() + 1 if len(cells) else 0, np.int64), np.empty(len(cells), np.float32)
    for i in order:
        counts[cells[i]] += 1
        ranks[i] = counts[cells[i]]
    return ranks


def downweight_text(
    keypoints: NDArray[np.float32], responses: NDArray[np.float32], megapixels: float
) -> NDArray[np.float32]:
    """Lower the signed responses of frequent keypoint bins, if the picture is as dense as a page of text.

    Text yields thousands of keypoints of equal scale, response and polarity, and a logo on the page is an outlier.
    Sparser pictures are unchanged, because their small text is in the frequent bins too.
    """
    power = np.interp(len(keypoints) / megapixels, TEXT_DENSITIES, (0, MAX_TEXT_POWER))
    if not power:
        return responses
    scales, strengths = (
        (4 * np.log2(value)).astype(np.int64) for value in (4 * keypoints[:, SCALE], 1 + abs(responses))
    )
    bins = (scales * 64 + strengths) * 2 + (responses < 0)
    excess = np.bincount(bins)[bins] / (RARE_BIN_DENSITY * max(megapixels, 0.5))
    lowered = responses.clip(-MAX_RANKING_RESPONSE, MAX_RANKING_RESPONSE) / excess**power
    return np.where(excess > 1, lowered, responses).astype(np.float32)


def select_shortlist(
    keypoints: NDArray[np.float32], responses: NDArray[np.float32], count: int, max_count: int
) -> NDArray[np.int64]:
    """Select keypoints to describe: the top `count` by priority, and the coarsest of the first `max_count`."""
    selected = np.zeros(len(keypoints), bool)
    selected[argsort_descending(compute_priorities(keypoints, responses, favour_fine=True))[:count]] = True
    selected[argsort_descending(keypoints[:max_count, SCALE])[:COARSE_KEYPOINTS]] = True
    return np.flatnonzero(selected)


def select_features(
    tracks: Sequence[NDArray[np.int64]], priorities: Sequence[NDArray[np.float32]], budget: float, min_priority: float
) -> NDArray[np.int64]:
    """Return the ascending indices of a run's best features, from each picture's feature indices and priorities.

    The pictures have one common budget, so a sparse frame leaves more for a dense one. A static feature covers several
    pictures with one entry, and its priority grows with the square root of their count.
    """
    indices = np.concatenate(tracks)
    span_lengths = np.bincount(indices)
    total = np.bincount(indices, np.concatenate(priorities)) / np.sqrt(span_lengths)
    order = argsort_descending(total)
    costs = np.cumsum(1 + REPEAT_COST * (span_lengths[order] - 1))
    return np.sort(order[(costs <= budget) & (total[order] >= min_priority)])
