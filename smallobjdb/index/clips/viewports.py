"""Viewports: rectangles of a frame that may contain separate footage, such as a letterboxed film or an inset.

A viewport is bounded by straight edges or by the frame. A false detection costs only a few hash table entries.
"""

import numpy as np
from numpy.typing import NDArray

from smallobjdb.jit import inline, kernel

Viewport = tuple[float, float, float, float]
"""Left, top, right and bottom, as fractions of the frame's width and height."""

FULL_FRAME: Viewport = (0.0, 0.0, 1.0, 1.0)
STEPS = 255  # A stored viewport has one byte for each edge.
MAX_VIEWPORTS = 2  # besides the whole frame

_MIN_EDGE = 2.5  # grey levels between neighbouring cells
_CANDIDATE_LINE_COUNT = 20  # Only the longest straight edges in each direction are tried as sides.
_MIN_SUPPORT = 0.62  # Texture gives an edge along about a quarter of any line.
_MIN_SIDE = 0.2  # of the frame
_MAX_AREA = 0.9  # A larger viewport has nearly the hash of the whole frame.
_MIN_ASPECT, _MAX_ASPECT = 0.28, 1.9  # relative to the frame's: from portrait video to widescreen film in a 4:3 frame
_COMMON_LOG_ASPECT_RATIO = 0.288  # log(16:9 / 4:3); most viewports have this relative aspect ratio or the frame's
_MAX_OFF_CENTRE = 0.04
_MAX_IOU = 0.85  # between two viewports of one frame


@kernel
def _find_vertical_edges(cells: NDArray[np.float32]) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Return the sorted candidate columns for a side, with the frame's two, and each column's cumulative edge count."""
    height, width = cells.shape
    counts = np.zeros((height + 1, width + 1), np.float32)
    longest, running = np.zeros(width + 1, np.float32), np.zeros(width + 1, np.float32)
    for y in range(height):
        row, above, below = cells[y], counts[y], counts[y + 1]
        for x in range(width - 5):
            step = abs(row[x + 3] - row[x + 2])
            neighbour_step = min(abs(row[x + 1] - row[x]), abs(row[x + 5] - row[x + 4]))
            edge = np.float32(step > np.float32(_MIN_EDGE) + neighbour_step + neighbour_step)
            below[x + 3] = above[x + 3] + edge
            running[x + 3] = max(running[x + 3] + edge - np.float32(0.5), np.float32(0))
            longest[x + 3] = max(longest[x + 3], running[x + 3])
    is_selected = np.zeros(width + 1, np.bool_)
    is_selected[0] = is_selected[width] = True
    for _ in range(_CANDIDATE_LINE_COUNT):
        best = 3
        for x in range(3, width - 2):
            best = x if longest[x] > longest[best] else best
        is_selected[best] = True
        longest[best - 1] = longest[best] = longest[best + 1] = -1
    return np.nonzero(is_selected)[0], counts


@inline
def _compute_support(counts: NDArray[np.float32], line: int, first: int, end: int) -> float:
    """Return the fraction of [first, end) along `line` that is an edge. A side of the frame gets `_MIN_SUPPORT`."""
    return (counts[end, line] - counts[first, line]) / (end - first) if 0 < line < counts.shape[1] - 1 else _MIN_SUPPORT


@kernel
def _score_rectangles(
    columns: NDArray[np.int64],
    vertical_counts: NDArray[np.float32],
    rows: NDArray[np.int64],
    horizontal_counts: NDArray[np.float32],
) -> NDArray[np.float64]:
    """Return (n, 5): each viewport with at least two sides inside the frame, and its edge and shape score."""
    width, height = columns[-1], rows[-1]
    rectangles, count = np.empty(((len(columns) * len(rows)) ** 2 // 4, 5)), 0
    supported_columns = np.empty(len(columns), np.int64)
    for top in rows:
        for bottom in rows:
            relative_height, supported_count = (bottom - top) / height, 0
            if relative_height < _MIN_SIDE:
                continue
            for column in columns:
                supported_columns[supported_count] = column
                supported_count += _compute_support(vertical_counts, column, top, bottom) >= _MIN_SUPPORT
            for i in range(supported_count):
                for j in range(i + 1, supported_count):
                    left, right = supported_columns[i], supported_columns[j]
                    relative_width = (right - left) / width
                    if (
                        relative_width < _MIN_SIDE
                        or relative_width * relative_height > _MAX_AREA
                        or not _MIN_ASPECT < relative_width / relative_height < _MAX_ASPECT
                    ):
                        continue
                    a, b = (
                        _compute_support(vertical_counts, left, top, bottom),
                        _compute_support(vertical_counts, right, top, bottom),
                    )
                    c, d = (
                        _compute_support(horizontal_counts, top, left, right),
                        _compute_support(horizontal_counts, bottom, left, right),
                    )
                    sides = (left > 0) + (right < width) + (top > 0) + (bottom < height)
                    if sides < 2 or min(c, d) < _MIN_SUPPORT:
                        continue
                    score, log_aspect_ratio = (
                        a + b + c + d - 4 * _MIN_SUPPORT,
                        abs(np.log(relative_width / relative_height)),
                    )
                    off_centre = max(abs((left + right) / width - 1), abs((top + bottom) / height - 1))
                    if sides == 2 and off_centre <= _MAX_OFF_CENTRE:
                        score *= 2  # Bars have only two visible sides, and any aspect ratio.
                    else:
                        score -= 3 * min(log_aspect_ratio, abs(log_aspect_ratio - _COMMON_LOG_ASPECT_RATIO) + 0.05, 0.2)
                    rectangles[count, 0], rectangles[count, 1] = left / width, top / height
                    rectangles[count, 2], rectangles[count, 3], rectangles[count, 4] = (
                        right / width,
                        bottom / height,
                        score,
                    )
                    count += 1
    return rectangles[:count]


def compute_area(viewport: Viewport) -> float:
    return max(viewport[2] - viewport[0], 0) * max(viewport[3] - viewport[1], 0)


def get_shorter_side(viewport: Viewport) -> float:
    return min(viewport[2] - viewport[0], viewport[3] - viewport[1])


def intersect_viewports(a: Viewport, b: Viewport) -> Viewport:
    return max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])


def compute_iou(a: Viewport, b: Viewport) -> float:
    overlap = compute_area(intersect_viewports(a, b))
    return overlap / (compute_area(a) + compute_area(b) - overlap)


def unpack_viewport(stored: NDArray[np.uint8]) -> Viewport:
    left, top, right, bottom = stored.tolist()
    return left / STEPS, top / STEPS, right / STEPS, bottom / STEPS


def as_pose(source: Viewport, target: Viewport) -> NDArray[np.float64]:
    """Return the (3, 3) transform from `source` to `target`."""
    a, b = (
        np.array([[right - left, 0, left], [0, bottom - top, top], [0, 0, 1]])
        for left, top, right, bottom in (source, target)
    )
    return b @ np.linalg.inv(a)


def select_bar_viewports(stored: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return `stored` (..., 4) with off-centre viewports zeroed, which leaves letterboxes and pillarboxes."""
    off_centre = np.abs(stored[..., :2].astype(np.int64) + stored[..., 2:] - STEPS).max(axis=-1, keepdims=True)
    return stored * (off_centre <= _MAX_OFF_CENTRE * STEPS)


def make_portrait_crop(aspect_ratio: float) -> NDArray[np.uint8]:
    """Return the 9:16 centre crop of a frame as (1, 4) in stored form, or (0, 4) if it is no usable viewport.

    Any two centre crops of one video contain it, whatever their own aspect ratios.
    """
    width = 9 / 16 / aspect_ratio
    margin = round(STEPS * (1 - width) / 2)
    return np.array([[margin, 0, STEPS - margin, STEPS]] * bool(_MIN_SIDE < width < _MAX_AREA), np.uint8).reshape(-1, 4)


def expand_centre_crops(left: Viewport, right: Viewport) -> tuple[Viewport, Viewport]:
    """Widen two full-height, centred viewports by one factor until one fills its frame. Others are unchanged."""
    if any(top > 0 or bottom < 1 or abs(x0 + x1 - 1) > 1e-3 for x0, top, x1, bottom in (left, right)):
        return left, right
    margins = [
        round((1 - compute_area(viewport) / max(compute_area(left), compute_area(right))) / 2, 3)
        for viewport in (left, right)
    ]
    return (margins[0], 0.0, 1 - margins[0], 1.0), (margins[1], 0.0, 1 - margins[1], 1.0)


def find_viewports(cells: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Return (MAX_VIEWPORTS, 4) in stored form, best first, padded with zeros."""
    scored = _score_rectangles(*_find_vertical_edges(cells), *_find_vertical_edges(np.ascontiguousarray(cells.T)))
    selected: list[Viewport] = []
    for left, top, right, bottom, _ in scored[np.argsort(-scored[:, 4])[:32]].tolist():
        if all(compute_iou((left, top, right, bottom), other) < _MAX_IOU for other in selected):
            selected.append((left, top, right, bottom))
            if len(selected) == MAX_VIEWPORTS:
                break
    stored = np.zeros((MAX_VIEWPORTS, 4), np.uint8)
    stored[: len(selected)] = np.rint(STEPS * np.reshape(selected, (-1, 4)))
    return stored
