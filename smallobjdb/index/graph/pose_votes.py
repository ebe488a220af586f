"""Pose voting for the match graph: find local groups of a run's nearest neighbours that agree on a pose."""

import numpy as np
from numpy.typing import NDArray

from smallobjdb.features.keypoint_format import (
    ANGLE_SHIFT,
    ANGLE_STEPS,
    FIRST_SHIFT,
    LIGHT_SHIFT,
    MAX_RUN_LENGTH,
    MIN_SCALE,
    POSITION_STEPS,
    SCALE_SHIFT,
    SCALE_STEPS,
    Y_SHIFT,
)
from smallobjdb.index.graph.link_store import MAX_ROW_DISTORTION, MAX_ROW_SHIFT
from smallobjdb.jit import inline, kernel

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]

MAX_DISTANCE = 64  # bits: half of all true matches lie within it
SUPPORT_RADIUS = 100.0  # working pixels between a seed and its inliers: the size of a small object
TOLERANCE, DRIFT = 3.0, 0.25  # reprojection tolerance in pixels, and its growth per pixel from the seed
MAX_ANGLE_ERROR = 72  # angle steps: 25 degrees
MAX_SCALE_ERROR = 36  # scale steps: a factor of 1.5
MIN_MATCHES = 3
MIN_SCORE = 3.3  # random matches seldom reach it
MAX_SEEDS, MAX_MATCHES, MAX_INLIERS = 192, 2048, 48  # bound the work on one pair of pictures
PER_PAIR = 4  # links between two pictures
PER_REGION = 3  # links from one region, so that the picture's other regions get links too
PER_PICTURE = 16
MAX_MARGIN = 10.0  # working pixels of padding around a feature in its link's box

# Rows of the match table: position and scale in each picture, and weight.
X, Y, SIGMA, U, V, TAU, WEIGHT = range(7)
# Columns of a link: its picture's offset in the run, its box as (left, top, right, bottom), and the rest of
# `link_store.STORED_LINK`.
OFFSET, BOX, TARGET, ROTATION, SCORE = 0, 1, 5, 7, 9

_SIGMAS = (MIN_SCALE * np.exp2(np.arange(1024) / SCALE_STEPS)).astype(np.float32)
_COSINES = np.cos(np.arange(ANGLE_STEPS) * 2 * np.pi / ANGLE_STEPS).astype(np.float32)


@inline
def _get_bits(word: int, shift: int, size: int) -> int:
    return (word >> shift) & (size - 1)


@inline
def _pack_pair(source: int, run: int, target: int) -> int:
    """Pack the first pictures of a match's two features, and its polarity inversion, into one integer."""
    partner = run + _get_bits(target, FIRST_SHIFT, MAX_RUN_LENGTH)
    return (partner * MAX_RUN_LENGTH + _get_bits(source, FIRST_SHIFT, MAX_RUN_LENGTH)) * 2 + _get_bits(
        source ^ target, LIGHT_SHIFT, 2
    )


@inline
def _hash_pair(pair: int, bits: int) -> int:
    return ((pair * 0x1E3779B97F4A7C15) >> (63 - bits)) & ((1 << bits) - 1)


@kernel
def _find_inliers(table: Floats, deltas: NDArray[np.int32], count: int, seed: int, inliers: Integers) -> int:
    """List the matches near `seed` that fit its pose. deltas: (3, m) picture pair, rotation and log scale."""
    pairs, angles, scales = deltas[0], deltas[1], deltas[2]
    pair, angle, scale, total = pairs[seed], angles[seed], scales[seed], 0
    gain = table[TAU, seed] / table[SIGMA, seed]
    cos, sin = gain * _COSINES[angle], gain * _COSINES[(angle - ANGLE_STEPS // 4) % ANGLE_STEPS]
    for j in range(count):
        is_rotated = ((angles[j] - angle + MAX_ANGLE_ERROR) & (ANGLE_STEPS - 1)) > 2 * MAX_ANGLE_ERROR
        if is_rotated | (abs(scales[j] - scale) > MAX_SCALE_ERROR) | (pairs[j] != pair):
            continue
        dx, dy = table[X, j] - table[X, seed], table[Y, j] - table[Y, seed]
        du = cos * dx - sin * dy - (table[U, j] - table[U, seed])
        dv = sin * dx + cos * dy - (table[V, j] - table[V, seed])
        distance = np.sqrt(dx * dx + dy * dy)
        if distance < SUPPORT_RADIUS and du * du + dv * dv < (gain * (TOLERANCE + DRIFT * distance)) ** 2:
            inliers[total], total = j, total + 1
            if total == MAX_INLIERS:
                break
    return total


@kernel
def _fit_link(table: Floats, inliers: Integers, angle: int, link: Floats) -> None:
    """Fill a link's box, pose and score. Matches whose patches overlap divide their weight.

    The pose is a least-squares fit to the positions, regularised towards `angle` and each match's scale ratio. The
    regulariser determines the pose when the matches are close together.
    """
    link[SCORE], link[BOX], link[BOX + 1], link[BOX + 2], link[BOX + 3] = 0, np.inf, np.inf, -np.inf, -np.inf
    source = target = rotation = 0j
    for i in inliers:
        source += complex(table[X, i], table[Y, i]) / len(inliers)
        target += complex(table[U, i], table[V, i]) / len(inliers)
        margin = min(2 * table[SIGMA, i], MAX_MARGIN)
        for axis in range(2):
            link[BOX + axis] = min(link[BOX + axis], table[X + axis, i] - margin)
            link[BOX + axis + 2] = max(link[BOX + axis + 2], table[X + axis, i] + margin)
    direction, weight = complex(_COSINES[angle], _COSINES[(angle - ANGLE_STEPS // 4) % ANGLE_STEPS]), 0.0
    for i in inliers:
        p, q = complex(table[X, i], table[Y, i]) - source, complex(table[U, i], table[V, i]) - target
        rotation += p.conjugate() * q + 4 * table[SIGMA, i] * table[TAU, i] * direction
        weight += p.real**2 + p.imag**2 + 4 * table[SIGMA, i] ** 2
    rotation /= weight
    target += rotation * (complex(link[BOX] + link[BOX + 2], link[BOX + 1] + link[BOX + 3]) / 2 - source)
    link[TARGET], link[TARGET + 1], link[ROTATION], link[ROTATION + 1] = (
        target.real,
        target.imag,
        rotation.real,
        rotation.imag,
    )
    for i in inliers:
        redundancy = 0.0
        for j in inliers:
            gap = ((table[X, i] - table[X, j]) ** 2 + (table[Y, i] - table[Y, j]) ** 2) / table[SIGMA, i]
            target_gap = ((table[U, i] - table[U, j]) ** 2 + (table[V, i] - table[V, j]) ** 2) / table[TAU, i]
            redundancy += 1 / (1 + min(gap / table[SIGMA, j], target_gap / table[TAU, j]) / 16) ** 2
        link[SCORE] += table[WEIGHT, i] / redundancy


@inline
def _is_same_region(a: Floats, b: Floats) -> bool:
    """Whether two links have the same source region: either box contains the other's centre."""
    dx = abs(a[BOX] + a[BOX + 2] - b[BOX] - b[BOX + 2])
    dy = abs(a[BOX + 1] + a[BOX + 3] - b[BOX + 1] - b[BOX + 3])
    width, height = max(a[BOX + 2] - a[BOX], b[BOX + 2] - b[BOX]), a[BOX + 3] - a[BOX + 1]
    return a[OFFSET] == b[OFFSET] and dx < width and dy < max(height, b[BOX + 3] - b[BOX + 1])


@inline
def is_row_preserving(link: Floats) -> bool:
    """Whether a link preserves screen height and scale, as the links of overlays and tickers do."""
    is_level = abs(link[TARGET + 1] - (link[BOX + 1] + link[BOX + 3]) / 2) < MAX_ROW_SHIFT
    return bool(is_level and abs(link[ROTATION] - 1) + abs(link[ROTATION + 1]) < MAX_ROW_DISTORTION)


@kernel
def select_links(links: Floats, order: Integers) -> Integers:
    """Select links in `order` (best first), within the quotas per region and per picture.

    Row-preserving links have a separate quota, because a scoreboard's high scores would displace all other links.
    """
    slots, counts = np.empty((MAX_RUN_LENGTH, 2, PER_PICTURE), np.int64), np.zeros((MAX_RUN_LENGTH, 2), np.int64)
    selected, total = np.empty(len(order), np.int64), 0
    for i in order:
        offset, kind, overlaps = int(links[i, OFFSET]), int(is_row_preserving(links[i])), 0
        for j in range(counts[offset, kind]):
            overlaps += _is_same_region(links[i], links[slots[offset, kind, j]])
        if overlaps < PER_REGION >> kind and counts[offset, kind] < PER_PICTURE >> kind:
            slots[offset, kind, counts[offset, kind]] = selected[total] = i
            counts[offset, kind], total = counts[offset, kind] + 1, total + 1
    return selected[:total]


@kernel
def find_links(
    keypoints: Integers, weights: Floats, distances: NDArray[np.int16], runs: Integers, matched: Integers
) -> tuple[Floats, Integers]:
    """Return the links from one run's pictures, and the partner picture of each.

    keypoints (n,) and matched (n, k) are packed keypoints viewed as int64. A feature with weight 0 is ignored.
    distances and runs (n, k) describe each feature's neighbours, nearest first.
    """
    n, k = distances.shape
    bits = 4
    while 1 << bits < n * k:
        bits += 1
    starts, buckets = np.zeros((1 << bits) + 2, np.int32), np.full((k, n), -1, np.int32)
    for i in range(n):
        for rank in range(k if weights[i] > 0 else 0):
            if distances[i, rank] > MAX_DISTANCE:
                break
            buckets[rank, i] = _hash_pair(_pack_pair(keypoints[i], runs[i, rank], matched[i, rank]), bits)
            starts[buckets[rank, i] + 2] += 1
    for bucket in range(2, len(starts)):
        starts[bucket] += starts[bucket - 1]
    queries, ranks = np.empty(starts[-1], np.int32), np.empty(starts[-1], np.int32)
    for rank in range(k):  # the nearest come first in each bucket, and so become the seeds
        for i in range(n):
            if buckets[rank, i] >= 0:
                at = starts[buckets[rank, i] + 1]
                queries[at], ranks[at], starts[buckets[rank, i] + 1] = i, rank, at + 1

    capacity = len(queries) // MIN_MATCHES + 1
    links, partners, total = np.empty((capacity + 1, SCORE + 1), np.float32), np.empty(capacity + 1, np.int64), 0
    table, deltas = np.empty((WEIGHT + 1, MAX_MATCHES), np.float32), np.empty((3, MAX_MATCHES), np.int32)
    inliers, scores = np.empty(MAX_INLIERS, np.int64), np.empty(MAX_SEEDS, np.float32)
    for bucket in range(1 << bits):
        first, count = starts[bucket], min(starts[bucket + 1] - starts[bucket], MAX_MATCHES)
        if count < MIN_MATCHES:
            continue
        for j in range(count):
            i, rank = queries[first + j], ranks[first + j]
            source, target = keypoints[i], matched[i, rank]
            for word, row in ((source, X), (target, U)):
                table[row, j] = _get_bits(word, 0, 1 << 16) / POSITION_STEPS
                table[row + 1, j] = _get_bits(word, Y_SHIFT, 1 << 16) / POSITION_STEPS
                table[row + 2, j] = _SIGMAS[_get_bits(word, SCALE_SHIFT, 1024)]
            table[WEIGHT, j] = weights[i] * (1.2 - 0.5 * rank / k)
            deltas[0, j] = _hash_pair(_pack_pair(source, runs[i, rank], target), 31)
            deltas[1, j] = _get_bits((target >> ANGLE_SHIFT) - (source >> ANGLE_SHIFT), 0, ANGLE_STEPS)
            deltas[2, j] = _get_bits(target, SCALE_SHIFT, 1024) - _get_bits(source, SCALE_SHIFT, 1024)
        seeds = min(count, MAX_SEEDS)
        for seed in range(seeds):
            scores[seed] = _find_inliers(table, deltas, count, seed, inliers)
        for _ in range(PER_PAIR):
            best = 0
            for seed in range(seeds):
                if scores[seed] > scores[best]:
                    best = seed
            if scores[best] < MIN_MATCHES or total == capacity:
                break
            link, i, rank = links[total], queries[first + best], ranks[first + best]
            _fit_link(table, inliers[: _find_inliers(table, deltas, count, best, inliers)], deltas[1, best], link)
            link[OFFSET] = _get_bits(keypoints[i], FIRST_SHIFT, MAX_RUN_LENGTH)
            partners[total] = _pack_pair(keypoints[i], runs[i, rank], matched[i, rank]) // (2 * MAX_RUN_LENGTH)
            total += link[SCORE] >= MIN_SCORE
            for seed in range(seeds):
                x, y = table[X, seed], table[Y, seed]
                if link[BOX] <= x <= link[BOX + 2] and link[BOX + 1] <= y <= link[BOX + 3]:
                    scores[seed] = 0
    return links[:total], partners[:total]
