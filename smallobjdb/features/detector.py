"""Keypoint detection: scale-space extrema of the difference of Gaussians (DoG), and their spatial ranking."""

import numpy as np
from numpy.typing import NDArray

from smallobjdb.jit import kernel
from smallobjdb.simd import find_lowest_bit, load, mask_less, vmax, vmin

LAYERS = 5  # DoG layers per octave, three per doubling of sigma; the outer two are only neighbours
LEVEL_SIGMA = 1.6 / 2 ** (1 / 3)  # of level 0: one level below Lowe's, which moves a layer to the next, smaller octave
RING = 3  # buffered rows per layer
BORDER = 4  # octave pixels in which padding dominates the blur
MAX_EDGE_RATIO = 40  # ratio of principal curvatures; Lowe's 10 would reject the strokes of text
MAX_POSITION_OFFSET = 3.0  # pixels: a refined peak farther from its extremum is noise
MAX_SCALE_OFFSET = 0.6  # layers: larger offsets are clamped, since a wedge responds at every scale
STRONG_FACTOR = 2.2  # times the threshold: a stronger spatial peak is compared with only two neighbours in scale
OCTAVE_FACTORS = (1.7, 1.35, 1.0)  # times the threshold, by octave: weak fine blobs are mostly noise and foliage
MAX_RESPONSE = 4096  # upper bound on any response: a white dot on black gives about 2,800
MAX_RANKING_RESPONSE = 600  # Responses are capped at this value for ranking.
CELL_FEATURES = 4  # mean features per grid cell: low, so that a logo seldom competes with an adjacent caption

COLUMNS = 6
X, Y, SIGMA, RESPONSE, OCTAVE, LAYER = range(COLUMNS)
"""Keypoint columns. Position and sigma are in octave pixels; the response is negative for a light blob."""


@kernel
def _refine_extremum(
    space: NDArray[np.int16], above: int, at: int, below: int, plane: int
) -> tuple[float, float, float, float]:
    """Fit a quadratic to an extremum. Return its peak's (x, y, layer) offset and value, or zeros if it is unstable.

    `above`, `at` and `below` index the extremum's column in three rows; `plane` is the stride between layers.
    """
    value = float(space[at])
    dx, dy = (space[at + 1] - space[at - 1]) / 2, (space[below] - space[above]) / 2
    ds = (space[at + plane] - space[at - plane]) / 2
    xx, yy = space[at + 1] + space[at - 1] - 2 * value, space[below] + space[above] - 2 * value
    ss = space[at + plane] + space[at - plane] - 2 * value
    xy = (space[below + 1] - space[below - 1] - space[above + 1] + space[above - 1]) / 4
    det = xx * yy - xy * xy
    if (xx + yy) * (xx + yy) * MAX_EDGE_RATIO >= (MAX_EDGE_RATIO + 1) ** 2 * det:
        return 0.0, 0.0, 0.0, 0.0
    xs = (space[at + plane + 1] - space[at + plane - 1] - space[at - plane + 1] + space[at - plane - 1]) / 4
    ys = (space[below + plane] - space[above + plane] - space[below - plane] + space[above - plane]) / 4
    # Solve for the spatial peak, its drift per layer, and the peak along that drift.
    x, y = (xy * dy - yy * dx) / det, (xy * dx - xx * dy) / det
    drift_x, drift_y = (xy * ys - yy * xs) / det, (xy * xs - xx * ys) / det
    slope, curvature = ds + xs * x + ys * y, ss + xs * drift_x + ys * drift_y
    s = min(max(-slope / curvature, -MAX_SCALE_OFFSET), MAX_SCALE_OFFSET) if curvature * value < 0 else 0.0
    x, y = x + s * drift_x, y + s * drift_y
    if abs(x) < MAX_POSITION_OFFSET and abs(y) < MAX_POSITION_OFFSET:
        return x, y, s, value + (dx * x + dy * y + ds * s) / 2
    return 0.0, 0.0, 0.0, 0.0


@kernel
def find_row_keypoints(
    space: NDArray[np.int16],
    ring: int,
    pitch: int,
    width: int,
    octave: int,
    y: int,
    threshold: float,
    keypoints: NDArray[np.float32],
    count: int,
) -> int:
    """Append the keypoints of row `y`, from the ring buffer of rows y - 1 to y + 1. Return the new count."""
    step = RING * pitch
    floor = int(min(threshold * OCTAVE_FACTORS[min(octave, 2)], 32767))
    strong = int(min(STRONG_FACTOR * floor, 32767))
    for layer in range(1 if octave else 2, LAYERS - 1):
        first = ring + layer * step
        above, row, below = first + (y - 1) % RING * pitch, first + y % RING * pitch, first + (y + 1) % RING * pitch
        for x in range(0, width - BORDER, 32):
            value = load(space, row + x)
            if not mask_less(floor - 1, vmax(value, 0 - value)):
                continue
            # Early rejection by the six axis neighbours.
            a, b = load(space, above + x), load(space, below + x)
            c, d = load(space, row + x - 1), load(space, row + x + 1)
            e, f = load(space, row + x - step), load(space, row + x + step)
            high = vmax(vmax(vmax(a, b), vmax(c, d)), vmax(vmax(e, f), floor))
            low = vmin(vmin(vmin(a, b), vmin(c, d)), vmin(vmin(e, f), -floor))
            if mask_less(value, high) & mask_less(low, value) == 0xFFFFFFFF:
                continue
            # Graphics have plateaus; only a plateau's first pixel is an extremum.
            high, low = vmax(vmax(high - 1, e), vmax(a, c)), vmin(vmin(low + 1, e), vmin(a, c))
            for side in (-1, 1):
                a, b = load(space, above + x + side), load(space, below + x + side)
                high, low = vmax(high, vmax(a, b - 1)), vmin(low, vmin(a, b + 1))
            extrema = mask_less(high, value) | mask_less(value, low)
            for other in (x - step, x + step):
                for side in range(-1, 2):
                    a, b = load(space, above + other + side), load(space, below + other + side)
                    c = load(space, row + other + side)
                    high, low = vmax(vmax(high, a), vmax(b, c)), vmin(vmin(low, a), vmin(b, c))
            dominated = mask_less(value, high) & mask_less(low, value)
            extrema &= ~(dominated & mask_less(value, strong) & mask_less(-strong, value))
            while extrema:
                column = x + find_lowest_bit(extrema)
                extrema &= extrema - 1
                if BORDER <= column < width - BORDER and count < len(keypoints):
                    dx, dy, ds, response = _refine_extremum(space, above + column, row + column, below + column, step)
                    if response:
                        keypoints[count, X], keypoints[count, Y] = column + dx, y + dy
                        keypoints[count, SIGMA] = LEVEL_SIGMA * np.exp2((layer + ds) / 3)
                        keypoints[count, RESPONSE] = response
                        keypoints[count, OCTAVE], keypoints[count, LAYER] = octave, layer
                        count += 1
    return count


@kernel
def _sort_by_key(order: NDArray[np.int64], keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """Stable counting sort of `order` by keys[order]. Keys are small and non-negative."""
    max_key = 0
    for key in keys:
        max_key = max(max_key, key)
    offsets, result = np.zeros(max_key + 2, np.int64), np.empty(len(order), np.int64)
    for key in keys:
        offsets[key + 1] += 1
    for key in range(max_key):
        offsets[key + 1] += offsets[key]
    for i in order:
        result[offsets[keys[i]]] = i
        offsets[keys[i]] += 1
    return result


@kernel
def rank_keypoints(keypoints: NDArray[np.float32], height: int, width: int, max_count: int) -> NDArray[np.int64]:
    """Order keypoints by response / sqrt(rank within a grid cell), descending.

    Response alone would select only captions, and rank alone would weight texture as highly as a logo. The response is
    capped, so that black text on white does not displace a low-contrast image on the same page.
    """
    order, keys = np.empty(len(keypoints), np.int64), np.empty(len(keypoints), np.int64)
    for k in range(len(keypoints)):
        order[k], keys[k] = k, MAX_RESPONSE - min(int(abs(keypoints[k, RESPONSE])), MAX_RESPONSE)
    order = _sort_by_key(order, keys)
    side = np.sqrt(height * width * CELL_FEATURES / max_count)
    rows, columns = int(height / side) + 1, int(width / side) + 1
    cell_counts = np.zeros(rows * columns, np.int64)
    for i in order:
        scale = (1 << int(keypoints[i, OCTAVE])) / 2
        cell = int(keypoints[i, Y] * scale * rows / height) * columns + int(keypoints[i, X] * scale * columns / width)
        cell_counts[cell] += 1
        keys[i] = MAX_RESPONSE - int(
            MAX_RESPONSE * min((MAX_RESPONSE - keys[i]) / MAX_RANKING_RESPONSE, 1) / np.sqrt(cell_counts[cell])
        )
    return _sort_by_key(order, keys)
