"""Orientation assignment and RootSIFT descriptors.

Each is computed from the 15x15 gradients of a 16x16 patch, with one SIMD vector per row. The patch of a light blob is
negated first.
"""

import numpy as np
from numpy.typing import NDArray

from smallobjdb.features.detector import LAYER, OCTAVE, RESPONSE, SIGMA, X, Y
from smallobjdb.features.model import DESCRIPTOR_LENGTH
from smallobjdb.features.pyramid import PyramidLayout
from smallobjdb.jit import inline, kernel
from smallobjdb.simd import (
    broadcast,
    find_lowest_bit,
    load,
    load_pair,
    mask_less,
    select_less,
    store,
    sum_lanes,
    to_float,
    to_int,
    unzip_even,
    unzip_odd,
    vabs,
    vmax,
    vmin,
    vsqrt,
)

SIDE = 16
AREA = SIDE * SIDE
LEVEL_OFFSET = 2  # patches are sampled this many levels below the keypoint's, which preserves thin strokes
ANGLE_SPACING = 0.55  # between samples, in sigmas: the patch radius is 2.6 times the window's sigma
ANGLE_WINDOW = 1.5  # Lowe's sigma of the Gaussian window, in keypoint sigmas
ANGLE_BINS = 64
ANGLE_BLUR = 2.0  # sigma of the histogram's smoothing, in bins
BLUR_RADIUS = 5  # of that smoothing, in bins
MAX_ANGLES = 4  # per keypoint; the mean is 1.2, and a square has four
MIN_PEAK_RATIO = 0.8  # Lowe's fraction of the highest peak above which a secondary peak also yields a feature
DESCRIPTOR_SPACING = 1.1  # in sigmas, with three gradients to a cell; Lowe's cells are a tenth narrower
DESCRIPTOR_WINDOW = 4.0  # sigma of the Gaussian window, in cells: twice Lowe's, since whitening also downweights
CLIP = 0.16  # maximum component of a unit descriptor, for robustness to glare

_F = np.float32
SAMPLES = np.arange(SIDE, dtype=_F) - _F(7.5)
_GRADIENTS = np.append(np.arange(SIDE - 1) - 7.0, np.inf)  # the last lane is padding, with zero weight
ANGLE_WEIGHTS = np.exp(-0.5 * (_GRADIENTS * ANGLE_SPACING / ANGLE_WINDOW) ** 2).astype(_F)
ANGLE_TAPS = np.exp(-0.5 * (np.arange(-BLUR_RADIUS, BLUR_RADIUS + 1) / ANGLE_BLUR) ** 2).astype(_F)
CELL_WEIGHTS = (
    np.maximum(0, 1 - abs(_GRADIENTS / 3 - (np.arange(4)[:, None] - 1.5)))
    * np.exp(-0.5 * (_GRADIENTS / 3 / DESCRIPTOR_WINDOW) ** 2)
).astype(_F)
"""(4, SIDE) the weight of each gradient in each cell along one axis. Cell c uses the six from 3 * c on."""

# Offsets into the scratch array.
PATCH, WEIGHTS, BINS, CELLS, INTS, SCRATCH = map(int, np.cumsum([0, AREA + SIDE, AREA, 4 * AREA, 8 * AREA, 2 * AREA]))


@kernel
def _sample_patch(
    space: NDArray[np.int16],
    layout: PyramidLayout,
    keypoints: NDArray[np.float32],
    i: int,
    cos: float,
    sin: float,
    scratch: NDArray[np.float32],
    ints: NDArray[np.int32],
) -> None:
    """Sample PATCH around keypoint `i`, with a column step of (cos, sin) sigmas. Borders are replicated."""
    octave = int(keypoints[i, OCTAVE])
    level = max(int(keypoints[i, LAYER]) - LEVEL_OFFSET, 0 if octave else 1)
    start, pitch = layout.starts[octave, level], layout.pitches[octave, level]
    bottom, right = layout.shapes[octave, 0] - 1.01, layout.shapes[octave, 1] - 1.01
    cos, sin = _F(cos) * keypoints[i, SIGMA], _F(sin) * keypoints[i, SIGMA]
    sign = 1.0 if keypoints[i, RESPONSE] > 0 else -1.0
    middle_x, middle_y = load(SAMPLES, 0) * cos + keypoints[i, X], load(SAMPLES, 0) * sin + keypoints[i, Y]
    for row in range(SIDE):
        x = vmin(vmax(middle_x - SAMPLES[row] * sin, 0), right)
        y = vmin(vmax(middle_y + SAMPLES[row] * cos, 0), bottom)
        column, line = to_int(x), to_int(y)
        store(ints, row * SIDE, line * pitch + column)
        store(scratch, WEIGHTS + row * SIDE, x - to_float(column))
        store(scratch, BINS + row * SIDE, y - to_float(line))
    for j in range(AREA):  # scalar loads are faster than both gather instructions and lane inserts
        at = start + np.uint32(ints[j])
        ints[j], ints[AREA + j] = load_pair(space, at), load_pair(space, at + pitch)
    for row in range(SIDE):
        upper, lower = load(ints, row * SIDE), load(ints, AREA + row * SIDE)
        x, y = load(scratch, WEIGHTS + row * SIDE), load(scratch, BINS + row * SIDE)
        a, b = to_float(upper << 16 >> 16), to_float(upper >> 16)
        c, d = to_float(lower << 16 >> 16), to_float(lower >> 16)
        a, c = a + (b - a) * x, c + (d - c) * x
        store(scratch, PATCH + row * SIDE, (a + (c - a) * y) * sign)


@inline
def _load_gradients(scratch: NDArray[np.float32], row: int):  # type: ignore[no-untyped-def]
    at = PATCH + row * SIDE
    falling, rising = load(scratch, at + SIDE + 1) - load(scratch, at), load(scratch, at + 1) - load(scratch, at + SIDE)
    return falling + rising, falling - rising


@kernel
def _find_angles(scratch: NDArray[np.float32], ints: NDArray[np.int32]) -> int:
    """Write PATCH's smoothed orientation histogram at CELLS, from bin -1 on. Return a bit mask of its peaks."""
    for row in range(SIDE - 1):
        gx, gy = _load_gradients(scratch, row)
        ax, ay = vabs(gx), vabs(gy)
        t = vmin(ax, ay) / (vmax(ax, ay) + 1e-6)
        eighths = t * (1 + (1 - t) * (0.3116 + 0.0844 * t))  # the arctangent, to a tenth of a degree
        eighths = select_less(ax, ay, 2 - eighths, eighths)
        eighths = select_less(gx, 0, 4 - eighths, eighths)
        eighths = select_less(gy, 0, 8 - eighths, eighths)
        store(ints, row * SIDE, to_int(eighths * (ANGLE_BINS / 8) + 0.5) & ANGLE_BINS - 1)
        store(scratch, WEIGHTS + row * SIDE, vsqrt(gx * gx + gy * gy) * load(ANGLE_WEIGHTS, 0) * ANGLE_WEIGHTS[row])
    # Adjacent gradients often hit the same bin, so four histograms avoid a store-to-load dependency.
    for i in range(0, 4 * ANGLE_BINS, SIDE):
        store(scratch, BINS + i, broadcast(_F(0)))
    for row in range(SIDE - 1):
        for column in range(SIDE - 1):
            i = row * SIDE + column
            scratch[np.uint32(BINS + (column & 3) * ANGLE_BINS + ints[i])] += scratch[WEIGHTS + i]
    for i in range(BINS, BINS + ANGLE_BINS, SIDE):
        votes = load(scratch, i) + load(scratch, i + ANGLE_BINS)
        votes += load(scratch, i + 2 * ANGLE_BINS) + load(scratch, i + 3 * ANGLE_BINS)
        for period in range(3):
            store(scratch, i + period * ANGLE_BINS, votes)
    highest = broadcast(_F(0))
    for i in range(0, ANGLE_BINS + SIDE, SIDE):
        votes = broadcast(_F(0))
        for j in range(2 * BLUR_RADIUS + 1):
            votes += load(scratch, BINS + ANGLE_BINS - 1 - BLUR_RADIUS + i + j) * ANGLE_TAPS[j]
        store(scratch, CELLS + i, votes)
        highest = vmax(highest, votes)
    for _ in range(4):
        highest = vmax(unzip_even(highest, highest), unzip_odd(highest, highest))
    peaks = 0
    for i in range(0, ANGLE_BINS, SIDE):
        left, votes, right = load(scratch, CELLS + i), load(scratch, CELLS + i + 1), load(scratch, CELLS + i + 2)
        peaks |= (mask_less(vmax(left, highest * MIN_PEAK_RATIO), votes) & ~mask_less(votes, right)) << i
    return peaks


@kernel
def _describe_patch(scratch: NDArray[np.float32], descriptors: NDArray[np.float32], start: int) -> None:
    """Write PATCH's descriptor, ordered by column of cells, row of cells and direction."""
    # Decompose each gradient along the two nearest of eight directions, which needs no arctangent.
    for row in range(SIDE - 1):
        gx, gy = _load_gradients(scratch, row)
        ax, ay, dx, dy, at = vabs(gx), vabs(gy), gx * 2**0.5, gy * 2**0.5, CELLS + row * 8 * SIDE
        store(scratch, at, vmax(gx - ay, 0))
        store(scratch, at + SIDE, vmax(vmin(dx, dy), 0))
        store(scratch, at + 2 * SIDE, vmax(gy - ax, 0))
        store(scratch, at + 3 * SIDE, vmax(vmin(0 - dx, dy), 0))
        store(scratch, at + 4 * SIDE, vmax(0 - gx - ay, 0))
        store(scratch, at + 5 * SIDE, vmax(0 - vmax(dx, dy), 0))
        store(scratch, at + 6 * SIDE, vmax(0 - gy - ax, 0))
        store(scratch, at + 7 * SIDE, vmax(vmin(dx, 0 - dy), 0))
    for cell in range(4):
        for direction in range(8):
            pooled = broadcast(_F(0))
            for j in range(6):
                row = 3 * cell + j
                pooled += load(scratch, CELLS + (row * 8 + direction) * SIDE) * CELL_WEIGHTS[cell, row]
            store(scratch, BINS + (cell * 8 + direction) * SIDE, pooled)
    # Four deinterleaving passes transpose 32x16 to 16x32, so that columns can be pooled like rows.
    source, target = BINS, BINS + 512
    for _ in range(4):
        for i in range(0, 256, SIDE):
            a, b = load(scratch, source + 2 * i), load(scratch, source + 2 * i + SIDE)
            store(scratch, target + i, unzip_even(a, b))
            store(scratch, target + i + 256, unzip_odd(a, b))
        source, target = target, source
    squares = broadcast(_F(0))
    for i in range(8):
        pooled = broadcast(_F(0))
        for j in range(6):
            column = 3 * (i // 2) + j
            pooled += load(scratch, BINS + (2 * column + i % 2) * SIDE) * CELL_WEIGHTS[i // 2, column]
        store(scratch, CELLS + i * SIDE, pooled)
        squares += pooled * pooled
    cap, mass = _F(CLIP) * np.sqrt(sum_lanes(squares)), broadcast(_F(1e-9))
    for i in range(0, DESCRIPTOR_LENGTH, SIDE):
        mass += vmin(load(scratch, CELLS + i), cap)
    scale = _F(1) / sum_lanes(mass)
    for i in range(0, DESCRIPTOR_LENGTH, SIDE):
        store(descriptors, start + i, vsqrt(vmin(load(scratch, CELLS + i), cap) * scale))


@kernel
def describe_keypoints(
    space: NDArray[np.int16],
    layout: PyramidLayout,
    keypoints: NDArray[np.float32],
    order: NDArray[np.int64],
    max_count: int,
    scratch: NDArray[np.float32],
) -> tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.float32]]:
    """Return up to `max_count` oriented keypoints, descriptors and responses: one per angle, ordered by `order`.

    Keypoints are processed in detection order, row by row, for cache locality.
    """
    ints = scratch[INTS:].view(np.int32)
    angles = np.empty((len(keypoints), MAX_ANGLES), np.float32)
    counts, offsets = np.zeros(len(keypoints), np.int64), np.empty(len(keypoints), np.int64)
    for i in order[:max_count]:
        counts[i] = MAX_ANGLES
    for i in range(len(keypoints)):
        if counts[i]:
            _sample_patch(space, layout, keypoints, i, ANGLE_SPACING, 0.0, scratch, ints)
            peaks, j = _find_angles(scratch, ints), 0
            while peaks and j < MAX_ANGLES:
                peak = find_lowest_bit(peaks)
                peaks &= peaks - 1
                left, top, right = scratch[CELLS + peak], scratch[CELLS + peak + 1], scratch[CELLS + peak + 2]
                centre = peak + (right - left) / (2 * ((top - left) + (top - right)))
                angles[i, j] = (centre + ANGLE_BINS if centre < 0 else centre) * (2 * np.pi / ANGLE_BINS)
                j += 1
            counts[i] = j
    count = 0
    for i in order[:max_count]:
        offsets[i], counts[i] = count, min(counts[i], max_count - count)
        count += counts[i]
    oriented, descriptors = np.empty((count, 5), np.float32), np.empty((count, DESCRIPTOR_LENGTH), np.float32)
    responses = np.empty(count, np.float32)
    for i in range(len(keypoints)):
        scale = (1 << int(keypoints[i, OCTAVE])) / 2
        for j in range(counts[i]):
            cos, sin = np.cos(angles[i, j]) * DESCRIPTOR_SPACING, np.sin(angles[i, j]) * DESCRIPTOR_SPACING
            _sample_patch(space, layout, keypoints, i, cos, sin, scratch, ints)
            row = offsets[i] + j
            _describe_patch(scratch, descriptors, row * DESCRIPTOR_LENGTH)
            oriented[row, 0], oriented[row, 1] = keypoints[i, X] * scale + 0.5, keypoints[i, Y] * scale + 0.5
            oriented[row, 2], oriented[row, 3] = keypoints[i, SIGMA] * scale, angles[i, j]
            oriented[row, 4], responses[row] = keypoints[i, RESPONSE] < 0, abs(keypoints[i, RESPONSE])
    return oriented, descriptors, responses
