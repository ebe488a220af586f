"""Kernels that compare aligned patches with a template: as a whole, in each direction, and part by part.

Two kinds of measure are taken. A *similarity* compares edge fields, which have no sign and forgive a rough fit; it is
about 0.25 by chance. A *correlation* compares gradients with their signs, allowing only that the whole patch is a
negative; it is stricter, and about 0.15 by chance. Both are 1 for a copy. Cells outside the picture do not count.
"""

import numpy as np

from smallobjdb.jit import kernel
from smallobjdb.matching.edge_fields import (
    DIRECTIONS,
    ONE,
    ZERO,
    EdgeFields,
    Floats,
    allocate_fields,
    describe_patch,
    dot,
    pool_cells,
)

MEASURES = (
    "query_similarity",  # to the region itself
    "similarity",  # to the consensus: the mean of the region and its exemplars
    "coarse_similarity",
    "query_correlation",
    "correlation",
    "nearest",  # the correlation with the exemplar that correlates best, which may be the region itself
    "coarse_correlation",
    "worst_direction",  # the correlation of the gradients along the direction in which they agree least
    "worst_part",  # the lowest correlation in any part where the consensus has edges
    "weak_parts",  # the quartiles of the parts' correlations
    "median_part",
    "strong_parts",
    "conflict",  # from 0 to 1: how far some part has strong edges in both, and different ones
    "smoothness",
    "visible",  # the share of the consensus's edges that lie inside the picture
    "worst_part_similarity",  # the five measures of parts again, on the edge fields
    "weak_parts_similarity",
    "median_part_similarity",
    "strong_parts_similarity",
    "edge_conflict",
)
_COUNT = len(MEASURES)
BLOCK = 5  # cells along a block. A part is two blocks by two, so parts overlap by half.
INK = 0.5  # of the energy of a typical part that has edges: a part with less counts for less
MIN_SIMILARITY = 0.25  # A patch that is no more alike than chance is not compared with each exemplar, or embedded.
_BINS = 64
_TINY = np.float32(1e-12)


@kernel
def _similarity(field: Floats, other: Floats, core: Floats, seen: Floats) -> float:
    """The mean of three correlations of two edge fields.

    They are of the whole; of the worst direction, which stripes and boxes fail; and of the core, which things that
    share only an outline fail.
    """
    size, worst = len(core), ONE
    shared = own = theirs = core_shared = core_own = core_theirs = ZERO
    for direction in range(DIRECTIONS):
        a, b = field[direction * size :], other[direction * size :]
        ab = aa = bb = ZERO
        for i in range(size):
            x, y = a[i], b[i] * seen[i]
            ab, aa, bb = ab + x * y, aa + x * x, bb + y * y
            x, y = x * core[i], y * core[i]
            core_shared, core_own, core_theirs = core_shared + x * y, core_own + x * x, core_theirs + y * y
        worst = min(worst, ab / np.sqrt(aa * bb + _TINY))
        shared, own, theirs = shared + ab, own + aa, theirs + bb
    return (shared / np.sqrt(own * theirs + _TINY) + worst + core_shared / np.sqrt(core_own * core_theirs + _TINY)) / 3


@kernel
def _worst_direction(own: Floats, other: Floats, seen: Floats, sign: float) -> tuple[float, np.float32]:
    """The lowest correlation of the gradients along four directions, and the energy of `other` that is in view."""
    size = len(seen)
    own_y, other_y = own[size:], other[size:]
    xx = xy = yy = own_xx = own_xy = own_yy = other_xx = other_xy = other_yy = ZERO
    for i in range(size):
        a, b, c, d = own[i], own_y[i], other[i] * seen[i], other_y[i] * seen[i]
        xx, xy, yy = xx + a * c, xy + a * d + b * c, yy + b * d
        own_xx, own_xy, own_yy = own_xx + a * a, own_xy + a * b, own_yy + b * b
        other_xx, other_xy, other_yy = other_xx + c * c, other_xy + c * d, other_yy + d * d
    worst = 1.0
    for x, y, both in (1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.5, 0.5, 0.5), (0.5, 0.5, -0.5):
        energies = (x * own_xx + y * own_yy + 2 * both * own_xy) * (x * other_xx + y * other_yy + 2 * both * other_xy)
        # numba promotes both arguments of `max` to float64, where mypy finds no common type for them.
        worst = min(worst, sign * (x * xx + y * yy + both * xy) / np.sqrt(max(energies, 1e-12)))  # type: ignore[call-overload]
    return worst, other_xx + other_yy


@kernel
def part_products(a: Floats, b: Floats, seen: Floats, stride: int) -> Floats:
    """For each part, the dot product of two fields, which may have any number of planes, over the cells in view."""
    size = len(seen)
    across, down = -(-stride // BLOCK), -(-(size // stride) // BLOCK)
    cells, columns = np.zeros(size, np.float32), np.empty(across * BLOCK, np.float32)
    for start in range(0, len(a), size):
        x, y = a[start:], b[start:]
        for i in range(size):
            cells[i] += x[i] * y[i] * seen[i]
    parts = np.empty((down - 1) * (across - 1), np.float32)
    for top in range(down - 1):
        columns[:] = 0
        for start in range(top * BLOCK * stride, min((top + 2) * BLOCK * stride, size), stride):
            row = cells[start:]
            for i in range(stride):
                columns[i] += row[i]
        for left in range(across - 1):
            total, some = ZERO, columns[left * BLOCK :]
            for i in range(2 * BLOCK):
                total += some[i]
            parts[top * (across - 1) + left] = total
    return parts


@kernel
def _judge_parts(own: Floats, other: Floats, seen: Floats, stride: int, weights: Floats, out: Floats) -> None:
    """Write the worst part's correlation, the three quartiles of them all, and the conflict.

    `weights` are the parts' energies in the consensus. A part may be a negative on its own, as an outline is when the
    background changes from dark to light.
    """
    shared, ours = part_products(own, other, seen, stride), part_products(own, own, seen, stride)
    theirs, masses, total, whole = part_products(other, other, seen, stride), np.zeros(_BINS + 1), 1e-12, 1e-12
    for part in range(len(shared)):
        total, whole = total + weights[part], whole + theirs[part]
    ink, usual = INK * dot(weights, weights) / total + 1e-12, INK * dot(theirs, theirs) / whole + 1e-12
    worst, conflict, signed = 1.0, 0.0, len(own) == 2 * len(seen)
    for part in range(len(shared)):
        r = shared[part] / np.sqrt((ours[part] + 0.02 * usual) * theirs[part] + 1e-12)
        r = min(abs(r) if signed else max(r, 0), 1)
        worst = min(worst, 1 - (1 - r) * min(weights[part] / ink, 1))
        conflict = max(conflict, (1 - r) * min(min(weights[part] / ink, ours[part] / usual), 1))
        masses[int(r * _BINS)] += weights[part] / total
    out[0], out[1], out[2], out[3], out[4] = worst, 0, 0, 0, conflict
    below = 0.0
    for level in range(_BINS + 1):
        for quartile in range(1, 4):
            if below < quartile / 4 <= below + masses[level]:
                out[quartile] = min((level + (quartile / 4 - below) / masses[level]) / _BINS, 1)
        below += masses[level]


@kernel
def compare(
    patches: Floats,
    stride: int,
    window: Floats,
    core: Floats,
    consensus: EdgeFields,
    exemplars: EdgeFields,
    negatives: Floats,
) -> tuple[Floats, Floats]:
    """(n, cells) patches -> their (n, MEASURES), and their (n, 1 + m + k) signed dot products with the references.

    The consensus has one row, and the exemplars m, of which the region's is the first. negatives: (k, 2 * cells) signed
    gradients. The products are with the consensus, the exemplars and the negatives.
    """
    size, count = len(window), len(exemplars.fine)
    measures = np.empty((len(patches), _COUNT), np.float32)
    products = np.empty((len(patches), 1 + count + len(negatives)), np.float32)
    work, own, seen = np.zeros((4, DIRECTIONS * size), np.float32), allocate_fields(1, size), np.empty(size, np.float32)
    fine, signed, common = own.fine[0], own.signed[0], consensus.signed[0]
    pooled_core, pooled_seen = np.empty(size // 4, np.float32), np.empty(size // 4, np.float32)
    pool_cells(core, stride, pooled_core)
    for n in range(len(patches)):
        out, dots, nearest = measures[n], products[n], 0
        out[13] = describe_patch(patches[n], stride, window, work, seen, own, 0)
        for i in range(size):
            seen[i] = ONE if seen[i] > ZERO else ZERO
        pool_cells(seen, stride, pooled_seen)
        dots[0] = dot(signed, common)
        out[1] = _similarity(fine, consensus.fine[0], core, seen)
        dots[1 : 1 + count] = 0
        for m in range(count if out[1] > MIN_SIMILARITY else 1):
            dots[1 + m] = dot(signed, exemplars.signed[m])
            if abs(dots[1 + m]) > abs(dots[1 + nearest]):
                nearest = m
        for k in range(len(negatives)):
            dots[1 + count + k] = dot(signed, negatives[k])
        sign = 1.0 if dots[0] >= 0 else -1.0
        out[7], out[14] = _worst_direction(signed, common, seen, sign)
        gain = 1 / np.sqrt(max(out[14], 0.3))
        out[0] = _similarity(fine, exemplars.fine[0], core, seen) if count > 1 else out[1]
        out[2] = _similarity(own.middle[0], consensus.middle[0], pooled_core, pooled_seen)
        out[3], out[4] = min(gain * abs(dots[1]), 1), min(gain * abs(dots[0]), 1)
        out[5] = min(gain * abs(dots[1 + nearest]), 1)
        out[6] = min(gain * sign * dot(own.middle_signed[0], consensus.middle_signed[0]), 1)
        weights = part_products(common, common, seen, stride)
        _judge_parts(signed, common, seen, stride, weights, out[8:13])
        _judge_parts(fine, consensus.fine[0], seen, stride, weights, out[15:20])
    return measures, products
