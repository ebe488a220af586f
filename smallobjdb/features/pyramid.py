"""The Gaussian scale space in int16 planes. Keypoints are detected row by row, while each row is in the cache.

Octave 0 is the picture doubled; pixel i of octave o lies on pixel i * 2**(o - 1) of the picture. An octave has six
levels, and its first three are the last three of the octave before, halved. Octave 0 computes each level directly
from the picture, and omits level 0, which is finer than the picture's resolution.

Grey values are centred on zero and every rounding is symmetric, so a negative picture gives exactly the negated planes.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from smallobjdb.features.detector import BORDER, COLUMNS, LAYERS, LEVEL_SIGMA, RING, find_row_keypoints
from smallobjdb.jit import inline, kernel
from smallobjdb.simd import as_int16, borrow, broadcast, load, multiply_q15, store, unzip_even, zip_high, zip_low

LEVELS = LAYERS + 1
GREY_STEPS = 64  # per grey level: a sum of two pixels stays below 2**14, where rounding could tie
TRUNCATE = 3.5  # filter radius in sigmas; shorter filters create false extrema in scale
LANES = 32
STEP = 4 * LANES  # pixels filtered at once; rows are padded to it
MAX_TAPS = 12
UNIT_STEP: Any = np.int64(1)  # not a literal, for which numba would compile the filter a second time


class PyramidLayout(NamedTuple):
    """Offsets into one int16 workspace. They count elements, and are vector-aligned."""

    shapes: NDArray[np.int64]
    """(octaves, 2) height and width."""
    starts: NDArray[np.int64]
    """(octaves, LEVELS) the offset of each plane."""
    pitches: NDArray[np.int64]
    """(octaves, LEVELS) row stride; 0 for a level that is not stored because it is never read again."""
    picture: int
    """The picture itself, with the pitch of octave 1."""
    lines: int
    """A row of scratch for each level, of that pitch too, after a margin."""
    ring: int
    """The latest rows of each difference of Gaussians."""
    size: int


@functools.lru_cache(maxsize=64)
def compute_layout(height: int, width: int) -> PyramidLayout:
    shapes = [(2 * height - 1, 2 * width - 1), (height, width)]
    while min(shapes[-1]) > 4 * BORDER:
        shapes.append(((shapes[-1][0] + 1) // 2, (shapes[-1][1] + 1) // 2))
    padded = [-(-columns // STEP) * STEP for _, columns in shapes]
    padded[0] = 2 * padded[1]
    pitch = np.array(padded) + 3 * LANES  # an odd number of vectors, to avoid cache set conflicts between rows
    pitches = np.repeat(pitch[:, None], LEVELS, axis=1)
    pitches[0, [0, 2, 3, 4, 5]] = 0
    sizes = (pitches * np.array(shapes)[:, :1] + pitch[:, None]).ravel()
    ends = np.cumsum([*sizes, height * pitch[1] + LANES, LEVELS * pitch[1], LAYERS * RING * pitch[0] + LANES])
    starts = (ends[: len(sizes)] - sizes).reshape(-1, LEVELS)
    return PyramidLayout(np.array(shapes), starts, pitches, *map(int, ends[-4:]))


def _compute_taps(variance: float, shift: float) -> NDArray[np.int32]:
    """Return half of a Gaussian filter centred on a pixel (`shift` 0) or between two (0.5), zero-terminated.

    Tap j weights the sum of the two pixels at distance j + shift. Each int32 holds its tap twice, for broadcasting.
    """
    distance = np.arange(round(TRUNCATE * variance**0.5 - shift) + 1) + shift
    width = variance
    for _ in range(20):  # widen the Gaussian until the truncated filter has the requested variance
        weights = np.exp(-(distance**2) / (2 * width)) / np.where(distance, 1, 2)
        weights /= 2 * weights.sum()
        width *= variance / float(2 * weights @ distance**2)
    odd = 2 * np.floor(weights * 2**14) + 1  # an odd tap never rounds a tie, which would favour one sign
    return np.pad(odd * 0x10001, (0, MAX_TAPS - len(odd))).astype(np.int32)


_VARIANCES = (LEVEL_SIGMA * 2 ** (np.arange(LEVELS) / 3)) ** 2
DOUBLING_TAPS = np.array([[_compute_taps(v / 4, shift) for v in _VARIANCES] for shift in (0, 0.5)])
"""(2, LEVELS, MOST_TAPS) from the picture to the even and the odd pixels of each level of octave 0."""
DOUBLING_RADIUS = int(np.count_nonzero(DOUBLING_TAPS, axis=2).max())
CASCADE_TAPS = np.array([_compute_taps(v, 0) for v in np.diff(_VARIANCES, prepend=0)])
"""(LEVELS, MOST_TAPS) to each level from the one before."""


@inline
def _weigh(pixels: Any, tap: int) -> Any:
    return multiply_q15(pixels, as_int16(broadcast(tap)))


@inline
def _pad_line(space: NDArray[np.int16], line: int, width: int) -> None:
    """Replicate a line's border pixels."""
    store(space, line - LANES, broadcast(space[line]))
    store(space, line + width, broadcast(space[line + width - 1]))


@kernel
def _upsample_y(space: NDArray[np.int16], top: int, height: int, width: int, pitch: int, y: int, lines: int) -> None:
    """Run the vertical pass for row `y` of octave 0. One read of the pixels serves the lines of all levels."""
    for x in range(0, width, LANES):
        a = b = c = d = e = broadcast(np.int16(0))
        for j in range(DOUBLING_RADIUS):
            above, below = max((y >> 1) - j, 0), min((y + 1 >> 1) + j, height - 1)
            pixels = load(space, top + above * pitch + x) + load(space, top + below * pitch + x)
            a += _weigh(pixels, DOUBLING_TAPS[y & 1, 1, j])
            b += _weigh(pixels, DOUBLING_TAPS[y & 1, 2, j])
            c += _weigh(pixels, DOUBLING_TAPS[y & 1, 3, j])
            d += _weigh(pixels, DOUBLING_TAPS[y & 1, 4, j])
            e += _weigh(pixels, DOUBLING_TAPS[y & 1, 5, j])
        store(space, lines + pitch + x, a)
        store(space, lines + 2 * pitch + x, b)
        store(space, lines + 3 * pitch + x, c)
        store(space, lines + 4 * pitch + x, d)
        store(space, lines + 5 * pitch + x, e)
    for level in range(1, LEVELS):
        _pad_line(space, lines + level * pitch, width)


@inline
def _store_doubled(space: NDArray[np.int16], at: int, even: Any, odd: Any) -> None:
    store(space, at, zip_low(even, odd))
    store(space, at + LANES, zip_high(even, odd))


@kernel
def _upsample_x(space: NDArray[np.int16], layout: PyramidLayout, y: int) -> None:
    """Run the horizontal pass: write row `y` of octave 0's DoG layers, and of the levels that are stored."""
    wide, pitch = layout.pitches[0, 1], layout.pitches[1, 0]
    sharpest, ring = layout.starts[0, 1] + y * wide, layout.ring + y % RING * wide
    for x in range(0, layout.shapes[1, 1], LANES):
        finer_even = finer_odd = broadcast(np.int16(0))
        for level in range(1, LEVELS):
            even = odd = broadcast(np.int16(0))
            middle, j = layout.lines + level * pitch + x, np.uint64(0)
            right = load(space, middle)
            while DOUBLING_TAPS[0, level, j]:
                on, between, left = DOUBLING_TAPS[0, level, j], DOUBLING_TAPS[1, level, j], load(space, middle - j)
                even += _weigh(left + right, on)
                j += np.uint64(1)
                right = load(space, middle + j)
                odd += _weigh(left + right, between)
            if level == 1:
                _store_doubled(space, sharpest + 2 * x, even, odd)
            else:
                _store_doubled(space, ring + (level - 1) * RING * wide + 2 * x, even - finer_even, odd - finer_odd)
            if level >= 3 and y % 2 == 0:
                store(space, layout.starts[1, level - 3] + y // 2 * pitch + x, even)
            finer_even, finer_odd = even, odd


@kernel
def _blur_row(
    space: NDArray[np.int16], level: int, row: int, step: int, first: int, last: int, target: int, width: int
) -> None:
    """Blur one row: vertically if `step` is the pitch, horizontally if it is 1. Reads are clamped to first..last."""
    for x in range(0, width, STEP):
        a = b = c = d = broadcast(np.int16(0))
        before, after, j = row, row, np.uint64(0)
        while CASCADE_TAPS[np.uint64(level), j]:
            tap, u, v = CASCADE_TAPS[np.uint64(level), j], max(before, first) + x, min(after, last) + x
            a += _weigh(load(space, u) + load(space, v), tap)
            b += _weigh(load(space, u + LANES) + load(space, v + LANES), tap)
            c += _weigh(load(space, u + 2 * LANES) + load(space, v + 2 * LANES), tap)
            d += _weigh(load(space, u + 3 * LANES) + load(space, v + 3 * LANES), tap)
            before, after, j = before - step, after + step, j + np.uint64(1)
        store(space, target + x, a)
        store(space, target + x + LANES, b)
        store(space, target + x + 2 * LANES, c)
        store(space, target + x + 3 * LANES, d)


@kernel
def find_keypoints(
    grey: NDArray[np.uint8], space: NDArray[np.int16], layout: PyramidLayout, threshold: float
) -> NDArray[np.float32]:
    """Fill the planes, and return the (n, COLUMNS) keypoints whose response reaches `threshold`, in plane units."""
    space, shapes, starts, pitches, line = borrow(space), layout.shapes, layout.starts, layout.pitches, layout.lines
    for y in range(grey.shape[0]):
        row = space[layout.picture + y * pitches[1, 0] :]
        for x in range(grey.shape[1]):
            row[x] = grey[y, x] * GREY_STEPS - 255 * GREY_STEPS // 2
    # Blobs are wider than two pixels, so this cannot overflow; untouched pages cost no memory.
    keypoints = np.empty((grey.size // 4, COLUMNS), np.float32)
    count: Any = np.int64(0)
    output = borrow(keypoints)
    for octave in range(len(shapes)):
        height, width, pitch = shapes[octave, 0], shapes[octave, 1], pitches[octave, 1]
        for level in range(3 if octave else LEVELS, LEVELS):
            top, target = starts[octave, level - 1], starts[octave, level]
            for y in range(height):
                _blur_row(space, level, top + y * pitch, pitch, top, top + (height - 1) * pitch, line, width)
                _pad_line(space, line, width)
                _blur_row(space, level, line, UNIT_STEP, top, layout.size, target + y * pitch, width)
        for y in range(height):
            if not octave:
                _upsample_y(space, layout.picture, shapes[1, 0], shapes[1, 1], pitches[1, 0], y, line)
                _upsample_x(space, layout, y)
            for level in range(1 if octave else LEVELS, LEVELS):
                plane, finer = starts[octave, level] + y * pitch, starts[octave, level - 1] + y * pitch
                target = layout.ring + ((level - 1) * RING + y % RING) * pitch
                for x in range(0, width, LANES):
                    store(space, target + x, load(space, plane + x) - load(space, finer + x))
                if level >= 3 and y % 2 == 0 and octave + 1 < len(shapes):
                    target = starts[octave + 1, level - 3] + y // 2 * pitches[octave + 1, 0]
                    for x in range(0, width, 2 * LANES):
                        store(
                            space, target + x // 2, unzip_even(load(space, plane + x), load(space, plane + x + LANES))
                        )
            if BORDER <= y - 1 < height - BORDER:
                count = find_row_keypoints(space, layout.ring, pitch, width, octave, y - 1, threshold, output, count)
    return keypoints[:count]
