"""Dense template matching: finding a thing of known size and slant in a frame, where it has no features to speak of.

A frame is described by the strength of its gradients in eight directions, pooled over 2 by 2 pixels. A template becomes
a sparse filter on that map: the samples where it has most of some direction, less those where it has least. Sliding the
filter over the frame then takes only additions, as in LINE-2D (Hinterstoisser and others). The peaks of that
score are then ranked by normalised correlation on the pixels themselves.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from smallobjdb import simd
from smallobjdb.jit import inline, kernel
from smallobjdb.matching.edge_fields import BORDER, HALF, ZERO, Doubles, Floats
from smallobjdb.matching.template import Template

Integers = NDArray[np.int64]
Maps = NDArray[np.uint8]
"""(rows, DIRECTIONS / 2, columns) samples, two directions to a byte. Zeros lie above, below and to the right."""

DIRECTIONS = 8
LANES = simd.BITS // 8  # positions that are scored at once, which is also half the longest filter
PAD_ROWS = 8  # by which a filter may reach beyond the top or the bottom of a frame
TAPS, GROUP = 96, 16  # samples in a filter, and how many of them are summed in bytes
EARLY_SHARE = 0.8  # of the score that is wanted, which the first two groups must show for the rest to be summed
MAX_PAIR_GAP = 4  # samples between two taps of a pair
CHANCE = 4.0  # over the root of a filter's area in pixels: a small filter correlates well with many things
MIN_SCORE = 0.45  # of a filter's full score, for a place to be correlated
MAX_PEAKS = 4096
SLOPE_NOISE = 2.0  # grey levels
MAX_SIDE = 46.0  # pixels: a larger instance is scanned for in a frame that is halved until it is this small
NOISE = 20.0  # pooled gradients about this weak are what compression leaves in flat areas
FULL_SCALE = 13.0  # a sample whose one direction is as strong as all the directions around it
CONTRAST = 50.0  # grey levels to a standard deviation, when a template is drawn


@inline
def _add_directions(up: Floats, line: Floats, low: Floats, sums: Floats) -> None:
    """Add one line's gradients to (DIRECTIONS, width) sums. Each gradient is shared by the nearest directions."""
    right, above, below = line[2:], up[1:], low[1:]
    for direction in range(DIRECTIONS // 2):
        angle = 2 * np.pi * direction / DIRECTIONS
        cos, sin = np.float32(np.cos(angle)), np.float32(np.sin(angle))
        forward, backward = sums[direction, 1:], sums[direction + DIRECTIONS // 2, 1:]
        for i in range(len(line) - 2):
            x, y = right[i] - line[i], below[i] - above[i]
            along = x * cos + y * sin
            strength = abs(along) - HALF * abs(y * cos - x * sin)
            strength = strength if strength > ZERO else ZERO
            forward[i] += strength if along > ZERO else ZERO
            backward[i] += ZERO if along > ZERO else strength


@kernel
def _pooled(grey: Floats) -> Floats:
    """(rows, DIRECTIONS + 1, columns) strengths, pooled 2 by 2 and smoothed along the rows. The last is their sum."""
    height, width = grey.shape
    pooled = np.zeros((height // 2, DIRECTIONS + 1, width // 2), np.float32)
    sums, pairs = np.empty((DIRECTIONS, width), np.float32), np.empty(width // 2, np.float32)
    for row in range(height // 2):
        sums[:] = 0
        for y in range(max(2 * row, 1), min(2 * row + 2, height - 1)):
            _add_directions(grey[y - 1], grey[y], grey[y + 1], sums)
        for direction in range(DIRECTIONS):
            line, out, total = sums[direction], pooled[row, direction, 1:], pooled[row, DIRECTIONS, 1:]
            for i in range(len(pairs)):
                pairs[i] = line[2 * i] + line[2 * i + 1]
            here, after = pairs[1:], pairs[2:]
            for i in range(len(after)):
                value = HALF * here[i] + np.float32(0.25) * (pairs[i] + after[i])
                out[i] = value
                total[i] += value
    return pooled


@kernel
def _packed(pooled: Floats, around: Floats) -> Maps:
    """Smooth along the columns, divide by the strength around each sample, take the root, and keep four bits."""
    rows, columns = around.shape
    maps = np.zeros((rows + 2 * PAD_ROWS, DIRECTIONS // 2, columns + LANES), np.uint8)
    gains, most = np.empty(columns, np.float32), np.float32(15)
    for row in range(1, rows - 1):
        for i in range(columns):
            gains[i] = np.float32(FULL_SCALE**2 / 4) / (around[row, i] + np.float32(NOISE))
        for direction in range(DIRECTIONS):
            up, here, low = pooled[row - 1, direction], pooled[row, direction], pooled[row + 1, direction]
            out, unit = maps[row + PAD_ROWS, direction // 2], np.int32(16 if direction % 2 else 1)
            for i in range(columns):
                level = np.sqrt((up[i] + low[i] + here[i] + here[i]) * gains[i]) + HALF
                out[i] += np.uint8(np.int32(level if level < most else most) * unit)
    return maps


def halved(grey: NDArray[np.uint8]) -> NDArray[np.uint8]:
    even = np.pad(grey, ((0, len(grey) % 2), (0, grey.shape[1] % 2)), "edge")
    return np.asarray(cv2.resize(even, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA), np.uint8)


def direction_maps(grey: NDArray[np.uint8] | Floats) -> Maps:
    pooled = _pooled(
        np.pad(grey, ((0, 2), (0, 2)), "edge").astype(np.float32) if min(grey.shape) < 4 else grey.astype(np.float32)
    )
    return _packed(pooled, np.asarray(cv2.blur(pooled[:, DIRECTIONS], (5, 5)), np.float32))


def unpacked(maps: Maps) -> NDArray[np.uint8]:
    """(rows, DIRECTIONS, columns) samples, without the padding."""
    inner = maps[PAD_ROWS:-PAD_ROWS, :, :-LANES]
    return np.stack([inner & 15, inner >> 4], axis=2).reshape(len(inner), DIRECTIONS, -1)


@dataclass(frozen=True, eq=False)
class Filter:
    """A template at one size and slant."""

    shape: Doubles
    """(2, 2) from cells to pixels."""
    octave: int
    taps: NDArray[np.int64]
    """(TAPS, 3) the row, direction and column of each sample, from the centre. They are added and taken in turn."""
    full_score: float
    """What the template itself scores."""
    fine: Floats
    """(2, rows, columns) at the octave's pixels: the template's weighted slopes along x, and the squared weights."""
    chance: float

    @staticmethod
    def of(template: Template, shape: Doubles, inverted: bool) -> Filter:
        grid, ((a, b), (c, d)) = template.grid, shape.tolist()
        side, reach = (
            math.sqrt(abs(a * d - b * c) * grid.columns * grid.rows),
            abs(shape) @ [grid.columns, grid.rows] / 2,
        )
        octave = math.ceil(math.log2(max(side / MAX_SIDE, reach.max() / (2 * LANES - 8), 1)))
        half = np.ceil(reach / 2 ** (octave + 1)).astype(int) + 2  # in samples
        window = template.window.reshape(-1, grid.stride)[BORDER:-BORDER, BORDER:-BORDER]
        drawn = _drawn(template.mean_patch * (-CONTRAST if inverted else CONTRAST), shape / 2**octave, 4 * half, True)
        maps, weights = unpacked(direction_maps(drawn)), _drawn(window, shape / 2 ** (octave + 1), 2 * half, False)
        taps, full_score = _pairs(maps.astype(np.float32), weights, c / a if abs(a) > abs(c) else 0.0)
        fine = _drawn(window, shape / 2**octave, 4 * half, False)
        slopes = np.gradient(drawn, axis=1) * fine
        slopes *= fine / (np.linalg.norm(slopes) + 1e-9)
        inner = np.stack([slopes, fine**2])[:, 3:-3, 3:-3].copy()
        return Filter(
            shape, octave, taps - [half[1], 0, half[0]], full_score, inner, CHANCE / math.sqrt(fine.sum() + 1)
        )


@kernel
def _pairs(maps: Floats, weights: Floats, slope: float) -> tuple[Integers, float]:
    """Choose the taps, and return them with their score on these (rows, DIRECTIONS, columns) maps.

    Each added sample is paired with one of the same direction a little way along the baseline, which is taken away.
    The borders of boards and captions run along the baseline too, so they score nothing.
    """
    rows, _, columns = maps.shape
    gains, partners = np.zeros(maps.size, np.float32), np.zeros((maps.size, 2), np.int64)
    for y in range(rows):
        for x in range(y % 2, columns, 2):  # neighbouring samples say nearly the same
            for step in range(-MAX_PAIR_GAP, MAX_PAIR_GAP + 1):
                v, u = y + int(np.rint(step * slope)), x + step
                if 0 <= v < rows and 0 <= u < columns:
                    for direction in range(DIRECTIONS):
                        at = (y * DIRECTIONS + direction) * columns + x
                        gain = (maps[y, direction, x] - maps[v, direction, u]) * min(weights[y, x], weights[v, u])
                        if gain > gains[at]:
                            gains[at], partners[at, 0], partners[at, 1] = gain, v, u
    taps, total, groups = np.zeros((TAPS, 3), np.int64), 1.0, TAPS // GROUP
    for pair in range(TAPS // 2):
        at = gains.argmax()
        y, direction, x, v, u = (
            at // columns // DIRECTIONS,
            at // columns % DIRECTIONS,
            at % columns,
            partners[at, 0],
            partners[at, 1],
        )
        tap = pair % groups * GROUP + pair // groups * 2  # so that each group of taps is as good as the others
        taps[tap, 0], taps[tap, 1], taps[tap, 2] = y, direction, x
        taps[tap + 1, 0], taps[tap + 1, 1], taps[tap + 1, 2] = v, direction, u
        total += maps[y, direction, x] - maps[v, direction, u]
        gains[at] = 0
    return taps, max(total, TAPS)


def _drawn(cells: Floats, shape: Doubles, size: NDArray[np.int64], replicate: bool) -> Floats:
    """Cells as they look at some shape, in the middle of a picture of this width and height."""
    blur = np.minimum(0.45 / (np.hypot(*shape) + 1e-9), 8)  # in cells, along each axis: about a camera's blur
    cells = np.asarray(cv2.GaussianBlur(cells, (0, 0), blur[0], sigmaY=blur[1]), np.float32)
    offset = (size - 1) / 2 - shape @ (np.array(cells.shape[::-1]) - 1) / 2
    border = cv2.BORDER_REPLICATE if replicate else cv2.BORDER_CONSTANT
    drawn = cv2.warpAffine(cells, np.column_stack([shape, offset]), size.tolist(), borderMode=border)
    return np.asarray(drawn, np.float32)


def peaks(grey: NDArray[np.uint8], maps: Maps, filters: Sequence[Filter], window: Doubles, min_merit: float) -> Doubles:
    """(n, 4) the x, y, merit and filter of each likely place in a picture and its maps, at the filters' octave.

    `window` is a box in the full-size picture. The merit is the correlation, less what a filter of that size gains by
    chance.
    """
    taps, full = np.array([each.taps for each in filters]), np.array([each.full_score for each in filters])
    (x, y, width, height), step = window.tolist(), 2 << filters[0].octave
    bounds = int(x // step), int(y // step), int((x + width) // step) + 1, int((y + height) // step) + 1
    found = _peaks(maps, taps, full, bounds, MIN_SCORE)
    ends = np.searchsorted(found[:, 3], np.arange(len(filters) + 1)).tolist()
    for each, start, end in zip(filters, ends, ends[1:], strict=False):
        if start < end:
            _correlate(grey, each.fine, found[start:end])
            found[start:end, 2] -= each.chance
    return found[found[:, 2] > min_merit] * [1 << filters[0].octave, 1 << filters[0].octave, 1, 1]


@kernel
def _correlate(grey: NDArray[np.uint8], fine: Floats, found: Doubles) -> None:
    """Turn each peak's sample and score into the nearby pixel where the slopes correlate best, and that correlation."""
    _, rows, columns = fine.shape
    height, width = grey.shape
    stride, size = columns + 2, rows * (columns + 2)
    template, weights, patch = (
        np.zeros(size, np.float32),
        np.zeros(size, np.float32),
        np.zeros(size + 3 * stride, np.float32),
    )
    floor = ZERO
    for y in range(rows):
        for x in range(columns):
            template[y * stride + x], weights[y * stride + x] = fine[0, y, x], fine[1, y, x]
            floor += fine[1, y, x] * np.float32(SLOPE_NOISE**2)
    for peak in found:
        x, y = 2 * int(peak[0]), 2 * int(peak[1])
        left, top = x - columns // 2 - 1, y - rows // 2 - 1
        first, last = max(1 - left, 0), min(width - 1 - left, stride)
        patch[:] = 0
        for row in range(max(-top, 0), min(height - top, rows + 2) if first < last else 0):
            line, out = grey[top + row, left + first - 1 :], patch[row * stride + first :]
            for i in range(last - first):
                out[i] = np.float32(line[i + 2]) - np.float32(line[i])
        peak[2] = -1
        for shift in range(9):
            moved, shared, own = patch[shift // 3 * stride + shift % 3 :], ZERO, floor
            for i in range(size):
                shared, own = shared + moved[i] * template[i], own + moved[i] * moved[i] * weights[i]
            if shared / np.sqrt(own) > peak[2]:
                peak[0], peak[1], peak[2] = x + shift % 3 - 1, y + shift // 3 - 1, shared / np.sqrt(own)


@inline
def _group_sum(flat: NDArray[np.uint8], start: int, offsets: Integers, shifts: Integers, first: int) -> Any:
    """GROUP taps at LANES positions. A sample that is taken away is added as 15 less it, so each sum fits a byte."""
    total = simd.broadcast(np.int16(0))
    for tap in range(first, first + GROUP, 2):
        total += (simd.as_int16(simd.load(flat, start + offsets[tap])) >> shifts[tap]) & 0x0F0F
        total += ((simd.as_int16(simd.load(flat, start + offsets[tap + 1])) >> shifts[tap + 1]) & 0x0F0F) ^ 0x0F0F
    return total


@kernel
def _peaks(
    maps: Maps, taps: Integers, full_scores: Doubles, bounds: tuple[int, int, int, int], min_score: float
) -> Doubles:
    """For (filters, TAPS, 3) taps: the column, row, score and filter of the local maxima above `min_score`.

    `bounds` are the left, top, right and bottom of the samples to try.
    """
    height, planes, width = maps.shape
    flat, columns, half, bias = maps.reshape(-1), width - LANES, LANES // 2, 15 * GROUP // 2
    stride = width + 2
    scores, offsets, shifts = (
        np.zeros((height + 2) * stride, np.int16),
        np.empty(TAPS, np.int64),
        np.empty(TAPS, np.int64),
    )
    marked, found, count = np.empty(height * width // LANES + height, np.int64), np.empty((MAX_PEAKS, 4)), 0
    for filter in range(len(taps)):
        top, bottom = PAD_ROWS + max(bounds[1], 0), min(PAD_ROWS + bounds[3], height - PAD_ROWS)
        least, runs = int(min_score * full_scores[filter]), 0
        for tap in range(TAPS):
            row, direction, column = taps[filter, tap, 0], taps[filter, tap, 1], taps[filter, tap, 2]
            offsets[tap], shifts[tap] = (row * planes + direction // 2) * width + column, 4 * (direction % 2)
            top, bottom = max(top, 1 - row), min(bottom, height - 1 - row)
        early = 2 * bias + int(EARLY_SHARE * least * 2 * GROUP / TAPS)
        for y in range(top, bottom):
            for x in range(max(bounds[0], 0), min(bounds[2], columns), LANES):
                even = odd = simd.broadcast(np.int16(0))
                for first in range(0, TAPS, GROUP):
                    total = _group_sum(flat, y * planes * width + x, offsets, shifts, first)
                    even, odd = even + (total & 255), odd + ((total >> 8) & 255)
                    if first == GROUP and not simd.mask_less(early, simd.vmax(even, odd)):
                        break
                even, odd = even - bias * (TAPS // GROUP), odd - bias * (TAPS // GROUP)
                if simd.mask_less(least, simd.vmax(even, odd)):
                    marked[runs], runs = (y + 1) * stride + x + 1, runs + 1
                    simd.store(scores, marked[runs - 1], simd.zip_low(even, odd))
                    simd.store(scores, marked[runs - 1] + half, simd.zip_high(even, odd))
        for start in marked[:runs]:
            for at in range(start, start + min(LANES, columns + 1 - start % stride)):
                if scores[at] > least and count < MAX_PEAKS:
                    before = max(scores[at - stride - 1], scores[at - stride], scores[at - stride + 1], scores[at - 1])
                    after = max(scores[at + stride - 1], scores[at + stride], scores[at + stride + 1], scores[at + 1])
                    if before < scores[at] >= after:
                        found[count, 0], found[count, 1] = at % stride - 1, at // stride - 1 - PAD_ROWS
                        found[count, 2], found[count, 3], count = scores[at] / full_scores[filter], filter, count + 1
        for start in marked[:runs]:
            scores[start : start + LANES] = 0
    return found[:count]
