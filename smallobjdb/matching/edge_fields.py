"""Kernels that resample a patch, describe it by edge orientations, and align it with a template.

A patch is a small grid of intensities with a border of BORDER cells, flattened row by row. Its edge field has one such
plane for each of four orientations. Orientations are unsigned, so a logo matches itself in any colours. Every loop runs
over flat arrays from zero, so that the compiler vectorises it.

Alignment needs only smoothed fields, which are pooled over 2x2 cells to make its steps cheaper.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from smallobjdb.jit import inline, kernel
from smallobjdb.simd import wrap_address

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Quads = NDArray[np.uint32]
"""Each pixel with its right, lower and diagonal neighbours, a byte each: one load per bilinear sample."""

BORDER = 2  # two borders together stop the widest smoothing step from reaching the next row or plane
DIRECTIONS = 4
OUTSIDE = -1e4  # the intensity of a cell outside the picture
NOISE = 12.0  # the Sobel response of JPEG noise in flat areas
CONTEXT_RATIO = 1.6  # the size of the context that alignment can read, relative to the initial patch
MAX_STEPS = (7, 5)  # of alignment, on the coarse field and then on the middle one
MIN_SIMILARITY = 0.46  # a patch below this after three steps is almost never a hit, so its alignment stops
MIN_GAIN = 0.006  # a step that gains less similarity ends its level

ZERO, HALF, ONE = np.float32(0), np.float32(0.5), np.float32(1)


class EdgeFields(NamedTuple):
    """Described patches, one to a row. Each row has length 1."""

    fine: Floats
    """The edge field, smoothed over about 0.7 cells."""
    middle: Floats
    """The same pooled, and smoothed over about 1.5 cells."""
    coarse: Floats
    """The same over about 3.2 cells."""
    signed: Floats
    """The gradients with their signs, x and then y, smoothed like `fine`."""
    middle_signed: Floats
    """The same, pooled and smoothed like `middle`."""


@kernel
def _smooth_along(source: Floats, target: Floats, step: int) -> None:
    size, quarter = len(source), np.float32(0.25)
    before, centre, after, out = source[: size - 2 * step], source[step:], source[2 * step :], target[step:]
    for i in range(len(before)):
        out[i] = quarter * (before[i] + after[i]) + HALF * centre[i]
    last, before, out = source[size - step :], source[size - 2 * step :], target[size - step :]
    for i in range(step):
        target[i] = HALF * source[i] + quarter * centre[i]
        out[i] = HALF * last[i] + quarter * before[i]


@kernel
def _smooth_planes(planes: Floats, scratch: Floats, stride: int, level: int) -> None:
    """A 1-2-1 filter whose taps lie 2 ** level apart. Applying levels from 0 upwards makes a Gaussian."""
    _smooth_along(planes, scratch[: len(planes)], 1 << level)
    _smooth_along(scratch[: len(planes)], planes, stride << level)


@kernel
def pool_cells(planes: Floats, stride: int, pooled: Floats) -> None:
    """The means of two by two cells. The planes must have an even number of rows and of columns."""
    half = stride // 2
    for row in range(len(planes) // (2 * stride)):
        upper, lower, out = planes[2 * row * stride :], planes[(2 * row + 1) * stride :], pooled[row * half :]
        for i in range(half):
            out[i] = np.float32(0.25) * (upper[2 * i] + upper[2 * i + 1] + lower[2 * i] + lower[2 * i + 1])


@kernel
def _compute_gradients(patch: Floats, stride: int, grad_x: Floats, grad_y: Floats, valid: Floats) -> None:
    """Write Sobel responses, and 1 in `valid` for the cells that have them. The first and last rows are skipped."""
    up, left, right, low = patch, patch[stride:], patch[stride + 2 :], patch[2 * stride :]
    gx, gy, ok, two = grad_x[stride + 1 :], grad_y[stride + 1 :], valid[stride + 1 :], np.float32(2)
    for i in range(len(patch) - 2 * stride - 2):
        a, b, c, d = up[i], up[i + 2], low[i], low[i + 2]
        ok[i] = ONE if a + b + c + d > np.float32(OUTSIDE / 2) else ZERO
        gx[i] = ok[i] * (b - a + d - c + two * (right[i] - left[i]))
        gy[i] = ok[i] * (c - a + d - b + two * (low[i + 1] - up[i + 1]))


@kernel
def compute_edges(patch: Floats, stride: int, work: Floats) -> None:
    """Write locally normalised edge strengths per orientation to work[0], and the gradients to work[1]."""
    size = len(patch)
    grad_x, grad_y, valid, energy = (
        work[1, :size],
        work[1, size : 2 * size],
        work[1, 2 * size : 3 * size],
        work[1, 3 * size :],
    )
    _compute_gradients(patch, stride, grad_x, grad_y, valid)
    total, cells = ZERO, ONE
    for i in range(size):
        energy[i] = np.sqrt(grad_x[i] * grad_x[i] + grad_y[i] * grad_y[i])
        total, cells = total + energy[i], cells + valid[i]
    for level in range(3):
        _smooth_planes(energy, work[2], stride, level)
    floor = np.float32(0.3) * total / cells + np.float32(NOISE)
    for i in range(size):
        gain = ONE / (energy[i] + floor)
        grad_x[i], grad_y[i] = grad_x[i] * gain, grad_y[i] * gain
    horizontal, rising, vertical, falling = work[0], work[0, size:], work[0, 2 * size :], work[0, 3 * size :]
    for i in range(size):
        x, y = grad_x[i], grad_y[i]
        scale = ONE / (np.sqrt(x * x + y * y) + np.float32(1e-6))
        cos, sin = (x * x - y * y) * scale, np.float32(2) * x * y * scale
        horizontal[i], vertical[i] = (cos if cos > ZERO else ZERO), (-cos if cos < ZERO else ZERO)
        rising[i], falling[i] = (sin if sin > ZERO else ZERO), (-sin if sin < ZERO else ZERO)


@kernel
def _normalise_field(planes: Floats, window: Floats, field: Floats) -> None:
    """Write the square roots of `planes` to `field`: centred, windowed and L2-normalised."""
    size, mass, overall = len(window), np.float32(1e-9), ZERO
    for i in range(size):
        mass += window[i] * window[i]
    for i in range(len(planes)):
        field[i] = np.sqrt(planes[i] + np.float32(0.01))
    means = np.empty(DIRECTIONS, np.float32)
    for direction in range(DIRECTIONS):
        plane, total = field[direction * size :], ZERO
        for i in range(size):
            total += plane[i] * window[i] * window[i]
        means[direction] = total / mass
        overall += means[direction] / np.float32(DIRECTIONS)
    length = np.float32(1e-9)
    for direction in range(DIRECTIONS):
        plane, mean = field[direction * size :], np.float32(0.8) * means[direction] + np.float32(0.2) * overall
        for i in range(size):
            plane[i] = (plane[i] - mean) * window[i]
            length += plane[i] * plane[i]
    gain = ONE / np.sqrt(length)
    for i in range(len(field)):
        field[i] *= gain


@kernel
def _subtract_row_means(field: Floats, stride: int, window: Floats) -> None:
    """Subtract each row's mean, because any two lines of text or banners have horizontal edges in common."""
    for start in range(0, len(field), stride):
        row, weights = field[start:], window[start % len(window) :]
        total, mass = ZERO, np.float32(1e-9)
        for i in range(stride):
            total, mass = total + row[i] * weights[i], mass + weights[i] * weights[i]
        for i in range(stride):
            row[i] -= total / mass * weights[i]


@kernel
def _normalise_signed(gradients: Floats, window: Floats, field: Floats) -> None:
    """Write two gradient planes to `field`: windowed and L2-normalised."""
    size = len(window)
    grad_y, lower = gradients[size:], field[size:]
    for i in range(size):
        field[i], lower[i] = gradients[i] * window[i], grad_y[i] * window[i]
    gain = ONE / np.sqrt(dot(field, field) + np.float32(1e-9))
    for i in range(len(field)):
        field[i] *= gain


@inline
def _mask_window(work: Floats, stride: int, window: Floats, visible: Floats, pooled: Floats) -> None:
    """Write `window` without the cells outside the picture to `visible`, and its pooled form to `pooled`."""
    valid = work[1, 2 * len(window) :]
    for i in range(len(window)):
        visible[i] = window[i] * valid[i]
    pool_cells(visible, stride, pooled)


@inline
def allocate_fields(count: int, cells: int) -> EdgeFields:
    return EdgeFields(
        np.empty((count, DIRECTIONS * cells), np.float32),
        np.empty((count, cells), np.float32),
        np.empty((count, cells), np.float32),
        np.empty((count, 2 * cells), np.float32),
        np.empty((count, cells // 2), np.float32),
    )


@kernel
def describe_patch(
    patch: Floats, stride: int, window: Floats, work: Floats, visible: Floats, fields: EdgeFields, row: int
) -> float:
    """Fill one row of `fields` and the `visible` part of the window, and return the patch's smoothness.

    Smoothness is the similarity of the patch to its blurred self. A smooth patch is less discriminative.
    """
    size, scratch = len(window), work[2]
    pooled, unsmoothed, weights = work[3, :size], work[3, size : 2 * size], work[3, 2 * size : 2 * size + size // 4]
    compute_edges(patch, stride, work)
    _mask_window(work, stride, window, visible, weights)
    pool_cells(work[0], stride, pooled)
    _normalise_field(pooled, weights, unsmoothed)
    for level in range(2):
        _smooth_planes(pooled, scratch, stride // 2, level)
        _normalise_field(pooled, weights, fields.coarse[row] if level else fields.middle[row])
    _smooth_planes(work[0], scratch, stride, 0)
    _normalise_field(work[0], visible, fields.fine[row])
    _subtract_row_means(fields.fine[row], stride, visible)
    gradients, pooled = work[1, : 2 * size], pooled[: size // 2]
    pool_cells(gradients, stride, pooled)
    _smooth_planes(pooled, scratch, stride // 2, 0)
    _normalise_signed(pooled, weights, fields.middle_signed[row])
    _smooth_planes(gradients, scratch, stride, 0)
    _normalise_signed(gradients, visible, fields.signed[row])
    return float(dot(unsmoothed, fields.coarse[row]))


@kernel
def describe_patches(patches: Floats, stride: int, window: Floats) -> EdgeFields:
    """(n, cells) patches -> their fields."""
    fields, work = allocate_fields(len(patches), len(window)), np.zeros((4, DIRECTIONS * len(window)), np.float32)
    visible = np.empty(len(window), np.float32)
    for n in range(len(patches)):
        describe_patch(patches[n], stride, window, work, visible, fields, n)
    return fields


@kernel
def dot(a: Floats, b: Floats) -> np.float32:
    total = ZERO
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@kernel
def _crop_context(pixels: NDArray[np.uint8], width: int, warp: Doubles, stride: int, rows: int) -> Quads:
    """Box-filter the pixels around a patch to about one per cell, and update `warp` to map into the result."""
    height = len(pixels) // width
    shrink = max(1, int(np.sqrt(abs(warp[0, 0] * warp[1, 1] - warp[0, 1] * warp[1, 0])) + 0.4))
    radius_x = CONTEXT_RATIO / 2 * (abs(warp[0, 0]) * stride + abs(warp[0, 1]) * rows) + shrink
    radius_y = CONTEXT_RATIO / 2 * (abs(warp[1, 0]) * stride + abs(warp[1, 1]) * rows) + shrink
    left, top = int(min(max(warp[0, 2] - radius_x, 0), width)), int(min(max(warp[1, 2] - radius_y, 0), height))
    right, bottom = int(min(max(warp[0, 2] + radius_x, 0), width)), int(min(max(warp[1, 2] + radius_y, 0), height))
    columns, lines = (right - left) // shrink, (bottom - top) // shrink
    context, sums = np.zeros((max(lines, 2), max(columns, 2)), np.float32), np.empty(columns * shrink, np.float32)
    for y in range(lines):
        sums[:] = 0
        for extra in range(shrink):
            line = pixels[(top + y * shrink + extra) * width + left :]
            for x in range(len(sums)):
                sums[x] += np.float32(line[x])
        gain = ONE / np.float32(shrink * shrink)
        for extra in range(shrink):
            for x in range(columns):
                context[y, x] += gain * sums[np.uint64(x * shrink + extra)]
    for column in range(3):
        warp[0, column] = (warp[0, column] - left * warp[2, column]) / shrink
        warp[1, column] = (warp[1, column] - top * warp[2, column]) / shrink
    warp[3, 0], warp[3, 1], warp[3, 2] = left, top, shrink
    return _pack_quads(context)


@kernel
def _pack_quads(pixels: Floats) -> Quads:
    quads, upper = np.zeros(pixels.shape, np.uint32), pixels.reshape(-1)
    out, lower = quads.reshape(-1), upper[pixels.shape[1] :]
    for i in range(len(lower) - 1):
        first = np.int32(upper[i] + HALF) | np.int32(upper[i + 1] + HALF) << 8
        out[i] = first | np.int32(lower[i] + HALF) << 16 | np.int32(lower[i + 1] + HALF) << 24
    return quads


@inline
def _get_byte(quad: np.uint32, index: int) -> np.float32:
    return np.float32(np.int32(quad >> np.uint32(8 * index) & np.uint32(255)))


@kernel
def _sample_patch(context: Quads, warp: Doubles, u: Floats, v: Floats, patch: Floats) -> None:
    """Fill a patch by linear interpolation. `warp` maps its cells, which lie at u and v from its centre, to pixels."""
    width, flat = np.int32(context.shape[1]), context.reshape(-1)
    right, bottom = np.float32(context.shape[1] - 1.001), np.float32(context.shape[0] - 1.001)
    last_u, last_v = u[-1] - np.float32(BORDER), v[-1] - np.float32(BORDER)
    xu, xv, x0 = np.float32(warp[0, 0]), np.float32(warp[0, 1]), np.float32(warp[0, 2])
    yu, yv, y0 = np.float32(warp[1, 0]), np.float32(warp[1, 1]), np.float32(warp[1, 2])
    wu, wv, w0 = np.float32(warp[2, 0]), np.float32(warp[2, 1]), np.float32(warp[2, 2])
    words, fractions = np.empty(len(patch), np.uint32), np.empty((2, len(patch)), np.float32)
    for i in range(len(patch)):
        depth = ONE / (wu * u[i] + wv * v[i] + w0)
        x, y = (xu * u[i] + xv * v[i] + x0) * depth - HALF, (yu * u[i] + yv * v[i] + y0) * depth - HALF
        inside = (x > -ONE) & (x < right + ONE) & (y > -ONE) & (y < bottom + ONE)
        inside &= (abs(u[i]) <= last_u) & (abs(v[i]) <= last_v)
        x, y = (x if x > ZERO else ZERO), (y if y > ZERO else ZERO)
        x, y = (x if x < right else right), (y if y < bottom else bottom)
        column, line = np.int32(x), np.int32(y)
        words[i], fractions[0, i] = line * width + column, x - np.float32(column)
        fractions[1, i] = y - np.float32(line) if inside else -ONE
    for i in range(len(patch)):  # the gather has a separate loop, so that the other two are vectorised
        words[i] = flat[words[i]]
    for i in range(len(patch)):
        quad, x, y = words[i], fractions[0, i], fractions[1, i]
        upper = _get_byte(quad, 0) + x * (_get_byte(quad, 1) - _get_byte(quad, 0))
        lower = _get_byte(quad, 2) + x * (_get_byte(quad, 3) - _get_byte(quad, 2))
        patch[i] = upper + y * (lower - upper) if y >= ZERO else np.float32(OUTSIDE)


@inline
def _copy_warp(source: Doubles, target: Doubles) -> None:
    for row in range(3):
        for column in range(3):
            target[row, column] = source[row, column]


@inline
def _update_warp(warp: Doubles, solver: Floats, field: Floats, gain: float) -> None:
    """Undo the small homography by which the field differs from the template (inverse compositional Gauss-Newton)."""
    change = np.zeros(9)
    for k in range(len(solver)):
        change[k] = gain * dot(solver[k], field)
    for row in range(3):
        a, b, c = warp[row, 0], warp[row, 1], warp[row, 2]
        for column in range(3):
            warp[row, column] -= a * change[column] + b * change[3 + column] + c * change[6 + column]


@kernel
def align_patches(
    pictures: NDArray[np.int64],
    warps: Doubles,
    cells: tuple[Floats, Floats],
    stride: int,
    window: Floats,
    template: Floats,
    solvers: Floats,
) -> Floats:
    """Optimise each warp for similarity to the template, and return the (n, cells) patches.

    pictures: (n, 3) the address, height and width of grey pixels. warps: (n, 3, 3) from cells to those pixels.
    template: (2, cells) its coarse and middle fields. solvers: (2, 8, cells) from such a field to its update step. With
    no solvers, the patches are sampled without alignment.
    """
    size, (u, v) = len(window), cells
    patches, work = np.empty((len(warps), size), np.float32), np.zeros((3, DIRECTIONS * size), np.float32)
    field, pooled, visible = np.empty(size, np.float32), np.empty(size, np.float32), np.empty(size, np.float32)
    warp, weights = np.empty((4, 3)), np.empty(size // 4, np.float32)
    for n in range(len(warps)):
        best = warps[n]
        _copy_warp(best, warp)
        pixels = wrap_address(pictures[n, 0], pictures[n, 1] * pictures[n, 2], np.uint8)
        context = _crop_context(pixels, pictures[n, 2], warp, stride, size // stride)
        _copy_warp(warp, best)
        for level in range(len(solvers)):
            highest = -1.0
            for step in range(MAX_STEPS[level]):
                _sample_patch(context, warp, u, v, patches[n])
                compute_edges(patches[n], stride, work)
                _mask_window(work, stride, window, visible, weights)
                pool_cells(work[0], stride, pooled)
                for finer in range(len(solvers) - level):
                    _smooth_planes(pooled, work[2], stride // 2, finer)
                _normalise_field(pooled, weights, field)
                in_view = max(dot(visible, visible) / dot(window, window), HALF)
                similarity = float(dot(field, template[level]) / np.sqrt(in_view))
                if similarity > highest:
                    _copy_warp(warp, best)
                if not similarity > highest + MIN_GAIN or similarity < MIN_SIMILARITY * min(step, 3) / 3:
                    break
                highest = similarity
                _update_warp(warp, solvers[level], field, 1.3 / max(similarity, 0.4))
            _copy_warp(best, warp)
            if highest < MIN_SIMILARITY:
                break
        _sample_patch(context, warp, u, v, patches[n])
        for column in range(3):
            best[0, column] = warp[0, column] * warp[3, 2] + warp[3, 0] * warp[2, column]
            best[1, column] = warp[1, column] * warp[3, 2] + warp[3, 1] * warp[2, column]
    return patches
