"""Geometric verification of two bags, in a few microseconds and without local features or pixels.

Features with the same word vote for a rotation, and RANSAC fits an affine pose to the winning matches. A grid then
measures whether the inliers cover the picture or only a part of it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smallobjdb.index.minibof.bags import (
    ANGLE_SHIFT,
    ANGLE_STEPS,
    BAG_LENGTH,
    EMPTY,
    POSITION_STEPS,
    WORDS,
    X_SHIFT,
    Y_SHIFT,
    Bags,
)
from smallobjdb.index.minibof.words import Queries
from smallobjdb.jit import inline, kernel

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]

GRID = 6  # cells to a side, which gives about seven features to a cell
_BLANK_WEIGHT = 0.08  # This fraction of a picture always counts as compared, so that one small match is not enough.
_MIDDLE = 0.15, 0.68  # Logos and lower thirds lie outside this band of the height.
_MIN_MIDDLE_COVER = 0.06  # Without agreement in that band, two blank frames with the same lower third would match.

_SUBJECT_SIZE = 0.3, 0.4  # A subject is at least this wide and high, which no caption or logo is.
_SUBJECT_BAND = 0.8  # It lies above this fraction of the height.
_SUBJECT_BLANK_WEIGHT = 0.15  # as `_BLANK_WEIGHT`, for that window

_MAX_ERROR = 5.0  # reprojection error of an inlier, in 255ths of a side
_MAX_ANGLE_ERROR = 1  # steps of angle either way
_TRIALS = 40  # RANSAC needs few, since a third or more of the matches that agree on the rotation are right.
_POSES = 2  # Footage may move behind a static overlay that has more features, so a second pose is tried.
_MAX_COVER_TO_REFIT = 0.8  # No second pose is tried above this cover.
_MIN_MATCHES = 4  # Any three matches fit an affine pose.
_MIN_STRONG_MATCHES = 8  # Random matches seldom reach this count.
_MAX_REPEATS = 6  # A word that occurs more often in a query is texture, which matches anywhere.
_MAX_MATCHES = _MAX_REPEATS * BAG_LENGTH
MAX_ZOOM = 3.0  # A part that is smaller than this along a side is a region of a picture, and not its scene.
_MAX_ANISOTROPY = 2.6  # A pillarboxed portrait photo has this anisotropy in unit coordinates.
_FULL_CELL = 4  # A cell counts in full once both pictures together have this many features in it.
_FULL_MATCH_RATIO = 0.4  # A cell agrees fully when its match rate is this fraction of the rate in the best cells.

_int: Any = np.int64  # a literal argument would have numba compile the callee once more

_X, _Y, _U, _V = range(4)  # a match leads from (x, y) in the query to (u, v) in the other picture


@dataclass(frozen=True)
class BagAgreement:
    matches: Integers
    """(n,) how many features follow the pose."""
    cover: NDArray[np.float64]
    """(n,) in [0, 1]: the fraction of the pictures' common area in which they agree."""
    mismatch: NDArray[np.float64]
    """(n,) from 0 to 1: see `compute_grid_mismatch`."""
    poses: NDArray[np.float64]
    """(n, 2, 3) from the query to the other picture, in 255ths of each one's width and height."""


@kernel
def compute_grid_cover(compared: NDArray[np.float64], agreeing: NDArray[np.float64]) -> float:
    """Return the weighted agreement of a square grid. `compared` and `agreeing` are per cell, in [0, 1].

    Overlays lie near the borders, so central cells have more weight.
    """
    side = int(np.sqrt(len(compared)) + 0.5)
    total = support = agreed = in_middle = 0.0
    for cell in range(side * side):
        x, y = (cell % side + 0.5) / side, (cell // side + 0.5) / side
        weight = x * (1 - x) * (y * (1 - y)) ** 1.5
        total, support = total + weight, support + weight * compared[cell]
        agreed += weight * compared[cell] * agreeing[cell]
        in_middle += weight * compared[cell] * agreeing[cell] * (_MIDDLE[0] < y < _MIDDLE[1])
    fraction = agreed * (1 + _BLANK_WEIGHT) / (support + _BLANK_WEIGHT * total)
    return fraction * min(in_middle / (_MIN_MIDDLE_COVER * total), 1)


@kernel
def compute_grid_mismatch(compared: NDArray[np.float64], agreeing: NDArray[np.float64]) -> float:
    """Return the disagreeing fraction of the worst subject-sized window, discounted away from the centre.

    Side panels or a studio can make most of two pictures agree although their subjects differ.
    """
    side = int(np.sqrt(len(compared)) + 0.5)
    wide, high, worst = round(_SUBJECT_SIZE[0] * side), round(_SUBJECT_SIZE[1] * side), 0.0
    for top in range(round(_SUBJECT_BAND * side) - high + 1):
        for left in range(side - wide + 1):
            support = differing = 0.0
            for y in range(top, top + high):
                for cell in range(y * side + left, y * side + left + wide):
                    support, differing = support + compared[cell], differing + compared[cell] * (1 - agreeing[cell])
            off_centre = ((left + wide / 2) / side - 0.5) ** 2 + ((top + high / 2) / side - 0.45) ** 2
            worst = max(
                worst, (1 - 3 * off_centre) * differing / max(support, _SUBJECT_BLANK_WEIGHT * wide * high, 2.0)
            )
    return worst


@inline
def _unpack_xy(entry: np.uint32) -> tuple[float, float]:
    return (entry >> X_SHIFT & 255) + 0.5, (entry >> Y_SHIFT) + 0.5


@kernel
def _fit_affine(points: Floats, subset: Integers, count: int, pose: NDArray[np.float64]) -> bool:
    """Fit an affine `pose` (6,) to `subset` by least squares. Return whether it is plausible for a copy."""
    x = y = u = v = xx = xy = yy = xu = yu = xv = yv = 0.0
    for i in range(count):
        a, b, c, d = points[_X, subset[i]], points[_Y, subset[i]], points[_U, subset[i]], points[_V, subset[i]]
        x, y, u, v = x + a, y + b, u + c, v + d
        xx, xy, yy, xu, yu, xv, yv = xx + a * a, xy + a * b, yy + b * b, xu + a * c, yu + b * c, xv + a * d, yv + b * d
    xx, xy, yy = xx - x * x / count, xy - x * y / count, yy - y * y / count
    xu, yu, xv, yv = xu - x * u / count, yu - y * u / count, xv - x * v / count, yv - y * v / count
    det = xx * yy - xy * xy
    if det < _MAX_ERROR**4:
        return False
    pose[0], pose[1] = (xu * yy - yu * xy) / det, (yu * xx - xu * xy) / det
    pose[3], pose[4] = (xv * yy - yv * xy) / det, (yv * xx - xv * xy) / det
    pose[2], pose[5] = (u - pose[0] * x - pose[1] * y) / count, (v - pose[3] * x - pose[4] * y) / count
    area, squares = pose[0] * pose[4] - pose[1] * pose[3], pose[0] ** 2 + pose[1] ** 2 + pose[3] ** 2 + pose[4] ** 2
    return MAX_ZOOM**-2 < area < MAX_ZOOM**2 and squares < area * (_MAX_ANISOTROPY + 1 / _MAX_ANISOTROPY)


@kernel
def _find_inliers(points: Floats, ranks: Integers, count: int, pose: NDArray[np.float64], subset: Integers) -> int:
    """List the matches that follow a pose, once for each feature of the other picture, and return their number."""
    total, last = _int(0), -1
    for i in range(count):
        du = pose[0] * points[_X, i] + pose[1] * points[_Y, i] + pose[2] - points[_U, i]
        dv = pose[3] * points[_X, i] + pose[4] * points[_Y, i] + pose[5] - points[_V, i]
        if du * du + dv * dv < _MAX_ERROR**2 and ranks[i] != last:
            subset[total], last = i, ranks[i]
            total += 1
    return total


@kernel
def _run_ransac(points: Floats, ranks: Integers, count: int, pose: NDArray[np.float64], subset: Integers) -> int:
    """Run RANSAC from the identity pose, with a fixed random sequence for determinism. Return the inlier count."""
    trial = np.zeros(6)
    trial[0] = trial[4] = 1
    best, draw = _int(0), 1
    for attempt in range(_TRIALS):
        for i in range(3):
            draw = (draw * 1103515245 + 12345) & 0x7FFFFFFF
            subset[i] = draw * count >> 31
        is_valid = attempt == 0 or _fit_affine(points, subset, _int(3), trial)
        while is_valid:
            total = _find_inliers(points, ranks, count, trial, subset)
            if total <= best:
                break
            best = total
            for i in range(6):
                pose[i] = trial[i]
            is_valid = total >= _MIN_MATCHES and _fit_affine(points, subset, total, trial)
        if 3 * best > 2 * count:
            break
    if best < _MIN_MATCHES:
        return 0
    if _fit_affine(points, subset, _find_inliers(points, ranks, count, pose, subset), trial):
        for i in range(6):
            pose[i] = trial[i]
    return _find_inliers(points, ranks, count, pose, subset)


@inline
def _drop_matches(points: Floats, ranks: Integers, count: int, subset: Integers) -> int:
    """Drop the matches in the ascending `subset`, and return the remaining count."""
    dropped = 0
    for i in range(count):
        if dropped < len(subset) and subset[dropped] == i:
            dropped += 1
        else:
            ranks[i - dropped] = ranks[i]
            for column in range(4):
                points[column, i - dropped] = points[column, i]
    return count - dropped


@inline
def _find_cell(x: float, y: float) -> int:
    inside = 0 <= x < POSITION_STEPS and 0 <= y < POSITION_STEPS
    return int(y * GRID / POSITION_STEPS) * GRID + int(x * GRID / POSITION_STEPS) if inside else -1


@kernel
def _measure_cover(
    query: NDArray[np.uint32], bag: NDArray[np.uint32], pose: NDArray[np.float64], points: Floats, subset: Integers
) -> tuple[float, float]:
    """Return the cover and mismatch on a grid over the query, ignoring empty cells and unshared areas."""
    counts, matched = np.zeros(GRID * GRID), np.zeros(GRID * GRID)
    area = pose[0] * pose[4] - pose[1] * pose[3]
    for rank in range(BAG_LENGTH):
        x, y = _unpack_xy(query[rank])
        if (
            query[rank] != EMPTY
            and _find_cell(pose[0] * x + pose[1] * y + pose[2], pose[3] * x + pose[4] * y + pose[5]) >= 0
        ):
            counts[_find_cell(x, y)] += 1
        u, v = _unpack_xy(bag[rank])
        u, v = u - pose[2], v - pose[5]
        cell = _find_cell((pose[4] * u - pose[1] * v) / area, (pose[0] * v - pose[3] * u) / area)
        if bag[rank] != EMPTY and cell >= 0:
            counts[cell] += 1
    for i in subset:
        matched[_find_cell(points[_X, i], points[_Y, i])] += 2
    rate = 0.0  # the match rate of a cell, averaged over the matches
    for cell in range(GRID * GRID):
        rate += matched[cell] * min(matched[cell] / max(counts[cell], 1), 1) / (2 * len(subset))
    for cell in range(GRID * GRID):
        matched[cell] = min(matched[cell] / (_FULL_MATCH_RATIO * rate * max(counts[cell], 1)), 1)
        counts[cell] = min(counts[cell] / _FULL_CELL, 1)
    return compute_grid_cover(counts, matched), compute_grid_mismatch(counts, matched)


@kernel
def _compare_pairs(
    queries: Queries,
    bags: Bags,
    pairs: Integers,
    matches: Integers,
    cover: NDArray[np.float64],
    mismatch: NDArray[np.float64],
    poses: NDArray[np.float64],
) -> None:
    repeats, entries = np.zeros(WORDS, np.int64), np.empty((WORDS, _MAX_REPEATS), np.uint32)
    points, ranks = np.empty((4, _MAX_MATCHES), np.float32), np.empty(_MAX_MATCHES, np.int64)
    rotations, subset = np.empty(_MAX_MATCHES, np.int64), np.empty(_MAX_MATCHES, np.int64)
    partners, votes = np.empty(_MAX_MATCHES, np.uint32), np.empty(ANGLE_STEPS, np.int64)
    pose = np.zeros(6)
    for p in range(len(pairs)):
        query, bag = queries[pairs[p, 0]], bags[pairs[p, 1]]
        if p == 0 or pairs[p, 0] != pairs[p - 1, 0]:
            repeats[:] = 0
            for choice in range(len(query)):
                for entry in query[choice]:
                    word = entry & WORDS - 1
                    if entry != EMPTY and repeats[word] < _MAX_REPEATS:
                        entries[word, repeats[word]] = entry
                        repeats[word] += 1
        votes[:], count = 0, 0
        for rank in range(BAG_LENGTH):
            word = bag[rank] & WORDS - 1
            for i in range(repeats[word] if bag[rank] != EMPTY else 0):
                rotation = _int(bag[rank] >> ANGLE_SHIFT) - _int(entries[word, i] >> ANGLE_SHIFT) & ANGLE_STEPS - 1
                partners[count], ranks[count], rotations[count] = entries[word, i], rank, rotation
                count += 1
                for shift in range(-_MAX_ANGLE_ERROR, _MAX_ANGLE_ERROR + 1):
                    votes[rotation + shift & ANGLE_STEPS - 1] += 3 - abs(shift)
        mode, size = 0, _int(0)
        for rotation in range(ANGLE_STEPS):
            mode = rotation if votes[rotation] > votes[mode] else mode
        for i in range(count):
            if rotations[i] - mode + _MAX_ANGLE_ERROR & ANGLE_STEPS - 1 <= 2 * _MAX_ANGLE_ERROR:
                points[_X, size], points[_Y, size] = _unpack_xy(partners[i])
                points[_U, size], points[_V, size] = _unpack_xy(bag[ranks[i]])
                ranks[size] = ranks[i]
                size += 1
        for attempt in range(_POSES):
            total = _run_ransac(points, ranks, size, pose, subset) if size >= _MIN_MATCHES else 0
            covered, differing = _measure_cover(query[0], bag, pose, points, subset[:total]) if total else (0.0, 1.0)
            if not attempt or (covered > cover[p] and total >= _MIN_STRONG_MATCHES):
                matches[p], cover[p], mismatch[p] = total, covered, differing
                for i in range(6):
                    poses[p, i] = pose[i]
            if total < _MIN_STRONG_MATCHES or covered > _MAX_COVER_TO_REFIT:
                break
            size = _drop_matches(points, ranks, size, subset[:total])


def compare_bags(queries: Queries, bags: Bags, pairs: Integers) -> BagAgreement:
    """Verify (n, 2) `pairs` of indices into `queries` and `bags`. The pairs of one query should be adjacent."""
    count = len(pairs)
    result = BagAgreement(np.zeros(count, np.int64), np.zeros(count), np.zeros(count), np.zeros((count, 2, 3)))
    _compare_pairs(
        np.ascontiguousarray(queries),
        bags,
        pairs,
        result.matches,
        result.cover,
        result.mismatch,
        result.poses.reshape(-1, 6),
    )
    return result
