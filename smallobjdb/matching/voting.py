"""Geometric verification: each feature match proposes a pose, and the matches that agree with it are its inliers.

A query feature may come from an affine-warped copy of the region or from an earlier hit. Its shape in the region is
therefore any 2x2 matrix, and a single match can propose a full affine pose.
"""

import numpy as np
from numpy.typing import NDArray

from smallobjdb.jit import inline, kernel

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]

# Rows of one picture's match table: the position in the region and in the picture, the proposed 2x2 map and its scale,
# the stored feature's scale, polarity inversion, the weight, and the weight divided among coincident matches.
U, V, X, Y, A, B, C, D, ZOOM, SIGMA, FLIP, WEIGHT, VOTE = range(13)
# Columns of a proposal: its picture's index in the batch, the 2x3 pose, polarity inversion, the evidence, the inlier
# count, the count of matches outside its box, and the fraction of its votes near the region's centre.
GROUP, POSE, INVERTED, EVIDENCE, INLIERS, OUTLIERS, CENTRAL = 0, 1, 7, 8, 9, 10, 11

MAX_MATCHES = 1536  # of one picture, best first; with MAX_SEEDS this bounds the work for any picture
MAX_SEEDS = 192  # matches of one picture that may propose a pose
MAX_INLIERS = 48  # distinct keypoints that count as evidence; confidence saturates below this
MAX_POSES = 48  # instances in one picture
MAX_WEAK_POSES = 2  # in one picture; each further pose needs the evidence below
MIN_STRONG_EVIDENCE = 12.0
WEIGHT_BINS = 64  # matches are sorted by counting, in bins that are an eighth of a weight wide

MAX_POSITION_ERROR = 3.0  # localisation error of a matched feature, in working pixels
SEED_DRIFT, FITTED_DRIFT = 0.3, 0.14  # tolerance per pixel from the pose's centre, before and after fitting
MAX_SHAPE_ERROR = (
    0.6  # squared difference of two matches' maps, over their zooms: about 30 degrees, or 1.7 times the size
)
SHAPE_WEIGHT = 5.0  # in the fit, a feature's shape weighs like points at this multiple of its scale
CENTRAL_RADIUS = 0.35  # of the way from the region's centre to its edge
MIN_SIDE = 12.0  # working pixels: a smaller instance cannot be checked


@kernel
def _fill_table(
    query_features: Floats, keypoints: Floats, matched: Integers, weights: Floats, table: Floats, counts: Floats
) -> int:
    """Fill `table` with one picture's best matches, best first. `counts` has a zero for each query feature."""
    starts = np.zeros(WEIGHT_BINS + 1, np.int64)
    for i in range(len(matched)):
        starts[WEIGHT_BINS - min(int(8 * weights[i]), WEIGHT_BINS - 1)] += 1
        counts[matched[i]] += 1
    for level in range(WEIGHT_BINS):
        starts[level + 1] += starts[level]
    for i in range(len(matched)):
        level = WEIGHT_BINS - 1 - min(int(8 * weights[i]), WEIGHT_BINS - 1)
        j = starts[level]
        starts[level] += 1
        if j >= MAX_MATCHES:
            continue
        q = matched[i]
        cos, sin = keypoints[i, 2] * np.cos(keypoints[i, 3]), keypoints[i, 2] * np.sin(keypoints[i, 3])
        a, b = (
            cos * query_features[q, 2] - sin * query_features[q, 4],
            cos * query_features[q, 3] - sin * query_features[q, 5],
        )
        c, d = (
            sin * query_features[q, 2] + cos * query_features[q, 4],
            sin * query_features[q, 3] + cos * query_features[q, 5],
        )
        table[U, j], table[V, j], table[X, j], table[Y, j] = (
            query_features[q, 0],
            query_features[q, 1],
            keypoints[i, 0],
            keypoints[i, 1],
        )
        table[A, j], table[B, j], table[C, j], table[D, j] = a, b, c, d
        table[ZOOM, j], table[SIGMA, j] = np.sqrt(abs(a * d - b * c)), keypoints[i, 2]
        table[FLIP, j] = abs(keypoints[i, 4] - query_features[q, 6])
        table[WEIGHT, j] = weights[i] / counts[q] ** np.float32(0.25)  # many matches mean texture
    for i in range(len(matched)):
        counts[matched[i]] = 0
    count = min(len(matched), MAX_MATCHES)
    for j in range(count):
        duplicates = np.float32(0)
        for i in range(count):
            duplicates += np.float32((table[X, i] == table[X, j]) & (table[Y, i] == table[Y, j]))
        table[VOTE, j] = table[WEIGHT, j] / duplicates ** np.float32(0.75)
    return count


@kernel
def _score_pose(table: Floats, count: int, pose: Floats, drift: float, fits: Floats) -> np.float32:
    """Write each match's fit to `pose`, in [0, 1], and return their weighted sum. `pose` has a match's layout."""
    u, v, x, y, a, b, c, d = pose[U], pose[V], pose[X], pose[Y], pose[A], pose[B], pose[C], pose[D]
    zoom, flip, total = pose[ZOOM], pose[FLIP], np.float32(0)
    variance = np.float32(drift * drift) * zoom * zoom
    for j in range(count):
        du, dv, sigma = table[U, j] - u, table[V, j] - v, table[SIGMA, j]
        dx, dy = a * du + b * dv + x - table[X, j], c * du + d * dv + y - table[Y, j]
        offset = (dx * dx + dy * dy) / (
            np.float32(MAX_POSITION_ERROR * MAX_POSITION_ERROR) + sigma * sigma + variance * (du * du + dv * dv)
        )
        da, db, dc, dd = table[A, j] - a, table[B, j] - b, table[C, j] - c, table[D, j] - d
        shape = (da * da + db * db + dc * dc + dd * dd) / (np.float32(MAX_SHAPE_ERROR) * zoom * table[ZOOM, j])
        misfit = np.float32(0.5) * (offset * offset + shape * shape) + abs(table[FLIP, j] - flip)
        fit = np.float32(1) - misfit if misfit < np.float32(1) else np.float32(0)
        fits[j] = fit
        total += fit * table[VOTE, j]
    return total


@kernel
def _fit_pose(table: Floats, count: int, fits: Floats, pose: Floats) -> None:
    """Fit `pose` by weighted least squares to the matches' positions and shapes, so that one match is enough."""
    mass = u = v = x = y = 0.0
    for j in range(count):
        w = fits[j] * table[VOTE, j]
        mass, u, v = mass + w, u + w * table[U, j], v + w * table[V, j]
        x, y = x + w * table[X, j], y + w * table[Y, j]
    if mass <= 0:
        return
    u, v, x, y = u / mass, v / mass, x / mass, y / mass
    uu = uv = vv = xu = xv = yu = yv = 0.0
    for j in range(count):
        if fits[j] > 0:
            w = fits[j] * table[VOTE, j]
            du, dv, dx, dy = table[U, j] - u, table[V, j] - v, table[X, j] - x, table[Y, j] - y
            prior = w * (SHAPE_WEIGHT * table[SIGMA, j] / table[ZOOM, j]) ** 2 / 4
            uu, uv, vv = uu + w * du * du + prior, uv + w * du * dv, vv + w * dv * dv + prior
            xu, xv = xu + w * dx * du + prior * table[A, j], xv + w * dx * dv + prior * table[B, j]
            yu, yv = yu + w * dy * du + prior * table[C, j], yv + w * dy * dv + prior * table[D, j]
    det = uu * vv - uv * uv
    a, b = (xu * vv - xv * uv) / det, (xv * uu - xu * uv) / det
    c, d = (yu * vv - yv * uv) / det, (yv * uu - yu * uv) / det
    if a * d - b * c > 0:
        pose[U], pose[V], pose[X], pose[Y] = u, v, x, y
        pose[A], pose[B], pose[C], pose[D], pose[ZOOM] = a, b, c, d, np.sqrt(a * d - b * c)


@kernel
def _sum_evidence(table: Floats, count: int, fits: Floats, inlier_rows: Floats) -> tuple[float, int]:
    """Return the inliers' total weight, discounted for overlap, and their count of distinct keypoints."""
    total, size = 0.0, 0
    for j in range(count):
        if fits[j] <= 0:
            continue
        x, y, sigma = table[X, j], table[Y, j], table[SIGMA, j]
        overlap, duplicate = 1.0, -1
        for i in range(size):
            gap = ((inlier_rows[i, 0] - x) ** 2 + (inlier_rows[i, 1] - y) ** 2) / (inlier_rows[i, 2] * sigma)
            overlap += 1.5 / (1 + gap / 9) ** 2
            if gap < 0.25:
                duplicate = i
        if duplicate >= 0:  # repeated matches of one stored feature have diminishing weight
            inlier_rows[duplicate, 3] += 1
            total += fits[j] * table[WEIGHT, j] / (overlap * inlier_rows[duplicate, 3] ** 1.5)
        elif size < MAX_INLIERS:
            inlier_rows[size, 0], inlier_rows[size, 1], inlier_rows[size, 2], inlier_rows[size, 3] = x, y, sigma, 1
            total, size = total + fits[j] * table[WEIGHT, j] / overlap, size + 1
    return total, size


@inline
def _measure_centrality(table: Floats, count: int, fits: Floats, half: Floats) -> float:
    total = middle = 1e-6
    for j in range(count):
        weight = fits[j] * table[VOTE, j]
        total += weight
        middle += weight * ((table[U, j] / half[0]) ** 2 + (table[V, j] / half[1]) ** 2 < CENTRAL_RADIUS**2)
    return middle / total


@inline
def _remove_inliers(table: Floats, count: int, fits: Floats, pose: Floats, half: Floats, clear_box: bool) -> int:
    """Remove a pose's inliers, or with `clear_box` every match in its box. Return the match count outside the box."""
    det, outliers = pose[ZOOM] * pose[ZOOM], 0
    for j in range(count):
        dx, dy = table[X, j] - pose[X], table[Y, j] - pose[Y]
        u, v = pose[U] + (pose[D] * dx - pose[B] * dy) / det, pose[V] + (pose[A] * dy - pose[C] * dx) / det
        inside = abs(u) < half[0] and abs(v) < half[1]
        if fits[j] > 0 or (clear_box and inside):
            table[VOTE, j] = table[WEIGHT, j] = 0
        outliers += not inside and table[WEIGHT, j] > 0
    return outliers


@kernel
def propose_poses(
    query_features: Floats,
    half: Floats,
    starts: Integers,
    keypoints: Floats,
    matched: Integers,
    weights: Floats,
    min_evidence: float,
) -> Floats:
    """Return the proposals with at least `min_evidence`, picture by picture.

    query_features: (n, 7) position from the region's centre, the 2x2 map to the feature's axes, and polarity. half:
    half the region's width and height. starts: (pictures + 1,) the offset of each picture's matches. keypoints: (m, 5)
    the stored features. matched: (m,) their query features. weights: (m,) positive.
    """
    proposals, total = np.empty((min(len(matched), MAX_POSES * len(starts)), CENTRAL + 1), np.float32), 0
    table, counts = np.empty((VOTE + 1, MAX_MATCHES), np.float32), np.zeros(len(query_features), np.float32)
    fits, support = np.empty(MAX_MATCHES, np.float32), np.empty(MAX_SEEDS, np.float32)
    pose, inlier_rows = np.empty(VOTE + 1, np.float32), np.empty((MAX_INLIERS, 4), np.float32)
    side = 2 * np.sqrt(half[0] * half[1])
    for group in range(len(starts) - 1):
        lo, hi = starts[group], starts[group + 1]
        count = _fill_table(query_features, keypoints[lo:hi], matched[lo:hi], weights[lo:hi], table, counts)
        seeds = min(count, MAX_SEEDS)
        for seed in range(seeds):
            for row in range(VOTE):
                pose[row] = table[row, seed]
            support[seed] = _score_pose(table, count, pose, SEED_DRIFT, fits) if pose[ZOOM] * side > MIN_SIDE else 0
        for attempt in range(min(MAX_POSES, count)):
            best = 0
            for seed in range(seeds):
                if support[seed] > support[best]:
                    best = seed
            if support[best] < 0.5 * (min_evidence if attempt < MAX_WEAK_POSES else MIN_STRONG_EVIDENCE):
                break
            for row in range(VOTE):
                pose[row] = table[row, best]
            _score_pose(table, count, pose, SEED_DRIFT, fits)
            for _ in range(2):
                _fit_pose(table, count, fits, pose)
                _score_pose(table, count, pose, FITTED_DRIFT, fits)
            evidence, inliers = _sum_evidence(table, count, fits, inlier_rows)
            central = _measure_centrality(table, count, fits, half)
            outliers = _remove_inliers(table, count, fits, pose, half, evidence >= 2 * MIN_STRONG_EVIDENCE)
            if evidence >= (min_evidence if attempt < MAX_WEAK_POSES else MIN_STRONG_EVIDENCE):
                out, total = proposals[total], total + 1
                out[GROUP], out[INVERTED], out[EVIDENCE], out[INLIERS] = group, pose[FLIP], evidence, inliers
                out[OUTLIERS], out[CENTRAL] = outliers, central
                out[POSE], out[POSE + 1], out[POSE + 3], out[POSE + 4] = pose[A], pose[B], pose[C], pose[D]
                out[POSE + 2] = pose[X] - pose[A] * pose[U] - pose[B] * pose[V]
                out[POSE + 5] = pose[Y] - pose[C] * pose[U] - pose[D] * pose[V]
            support[best] = 0
            for seed in range(seeds):
                if table[VOTE, seed] == 0:
                    support[seed] = 0
    return proposals[:total]
