"""Box regression: selecting the box that encloses one complete object, such as one board in a row of boards.

A candidate box is described by the stack's maps in strips on both sides of each edge, and by the widest gaps in its
edge energy. A fitted scorer predicts its IoU with the true box. The best of a few hundred candidates is then refined.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from smallobjdb import boxes
from smallobjdb.boxes import Box, Pose
from smallobjdb.catalog.instances import MIN_OVERLAP_FRACTION
from smallobjdb.jit import inline, kernel
from smallobjdb.matching.edge_fields import Floats
from smallobjdb.mining.scorers import load_scorer
from smallobjdb.mining.stack import SHARED_CORNERS, SHARED_UPRIGHT, TONE, UNANIMOUS, VISIBLE, AlignedStack

STRIPS = (-0.35, -0.12, 0.0, 0.2, 0.5, 1.2)  # their bounds, outwards from an edge, in units of the box's shorter side
MIN_SIDE = 9.0  # working pixels across a box

_MAPS = VISIBLE + 1
SIDE_COLUMNS = (len(STRIPS) - 1) * _MAPS
_COLUMNS = 4 * SIDE_COLUMNS + _MAPS + 8 + 3


@inline
def _compute_box_mean(sums: Floats, left: int, top: int, right: int, bottom: int, plane: int) -> float:
    total = sums[bottom, right, plane] - sums[top, right, plane] - sums[bottom, left, plane] + sums[top, left, plane]
    return float(total / max((right - left) * (bottom - top), 1))


@kernel
def _describe_boxes(sums: Floats, corners: NDArray[np.int64], count: int, pixel: float) -> Floats:
    """sums: (rows + 1, columns + 1, maps) integral images. corners: (n, 4) boxes within them. -> (n, _COLUMNS)."""
    features, limits = np.zeros((len(corners), _COLUMNS), np.float32), (sums.shape[1] - 1, sums.shape[0] - 1)
    strip = np.empty(4, np.int64)
    for n in range(len(corners)):
        box, row, offset = corners[n], features[n], 0
        width, height = box[2] - box[0], box[3] - box[1]
        unit = min(width, height)
        for side in range(5):  # left, top, right and bottom, and then the whole box
            axis, outwards, near = side % 2, 1 if side >= 2 else -1, round(STRIPS[0] * unit) - 1
            for band in range(1, len(STRIPS) if side < 4 else 2):
                far = max(round(STRIPS[band] * unit) - (band == 1), near + 1)
                for corner in range(4):
                    strip[corner] = box[corner]
                if side < 4:
                    a, b = box[side] + outwards * near, box[side] + outwards * far
                    strip[axis], strip[axis + 2] = min(max(min(a, b), 0), limits[axis]), min(max(a, b, 0), limits[axis])
                for plane in range(_MAPS):
                    mean = _compute_box_mean(sums, strip[0], strip[1], strip[2], strip[3], plane)
                    row[offset + plane] = mean if plane == TONE else np.sqrt(max(mean, 0.0))
                offset, near = offset + _MAPS, far
        for start in range(0, 4 * SIDE_COLUMNS, SIDE_COLUMNS):  # tones count by how they differ from the rim's
            rim = row[start + _MAPS + TONE]
            for column in range(start + TONE, start + SIDE_COLUMNS, _MAPS):
                row[column] = abs(row[column] - rim) * row[column - TONE + VISIBLE]
            row[start + _MAPS + TONE] = abs(rim - row[offset - _MAPS + TONE])
        row[offset - _MAPS + TONE] = 0
        for axis in range(2):  # the emptiest band across the box, for several widths and maps
            for plane, fraction in (
                (SHARED_UPRIGHT, 0.15),
                (SHARED_UPRIGHT, 0.4),
                (SHARED_CORNERS, 0.3),
                (UNANIMOUS, 0.6),
            ):
                gap, minimum = max(round(fraction * unit), 1), 1.0
                for start in range(box[axis] + unit // 5, max(box[axis + 2] - unit // 5 - gap + 1, 0)):
                    if axis == 0:
                        minimum = min(minimum, _compute_box_mean(sums, start, box[1], start + gap, box[3], plane))
                    else:
                        minimum = min(minimum, _compute_box_mean(sums, box[0], start, box[2], start + gap, plane))
                row[offset], offset = np.sqrt(max(minimum, 0.0)) / (row[4 * SIDE_COLUMNS + plane] + 0.05), offset + 1
                row[offset - 1] = min(row[offset - 1], 1.5)
        row[offset], row[offset + 1], row[offset + 2] = (
            np.log(width / height),
            np.log(min(unit * pixel, 64.0)),
            1 / count,
        )
    return features


class BoxDescriber:
    def __init__(self, stack: AlignedStack) -> None:
        maps = np.ascontiguousarray(stack.maps.transpose(1, 2, 0))
        self._stack, self._sums = stack, np.asarray(cv2.integral(maps, sdepth=cv2.CV_32F), np.float32)

    def round_to_cells(self, corners: NDArray[np.floating]) -> NDArray[np.int64]:
        """Round `corners` to cells within the stack, with sides of at least MIN_SIDE."""
        stack, size = self._stack, np.array(self._stack.shape[::-1])
        min_size = np.minimum(max(round(MIN_SIDE * stack.pixel / stack.cell), 5), size)
        low = np.rint(corners[:, :2]).clip(0, size - min_size)
        return np.column_stack([low, np.rint(corners[:, 2:]).clip(low + min_size, size)]).astype(np.int64)

    def __call__(self, corners: NDArray[np.int64]) -> Floats:
        return _describe_boxes(self._sums, corners, len(self._stack.greys), self._stack.cell / self._stack.pixel)


def sample_boxes(stack: AlignedStack, random: np.random.Generator, count: int) -> NDArray[np.float64]:
    """Sample boxes in cells, 0.2 to 2 times the size of the stack's box and centred within it."""
    window = stack.to_cells(stack.box)
    centres = window[:2] + (window[2:] - window[:2]) * random.beta(2, 2, (count, 2))
    halves = (window[2:] - window[:2]) / 2 * np.exp(random.triangular(-1.6, 0, 0.9, (count, 2)))
    return np.column_stack([centres - halves, centres + halves])


def jitter_boxes(
    corners: NDArray[np.number], random: np.random.Generator, count: int, step: float
) -> NDArray[np.float64]:
    """`count` copies of each box, with about half of their edges moved by about `step` of the box's size."""
    sides = np.tile(corners[:, 2:] - corners[:, :2], 2)
    moves = random.laplace(0, step, (count, *corners.shape)) * (random.random((count, *corners.shape)) < 0.5)
    return np.asarray(corners + moves * (sides + sides.min(axis=1, keepdims=True)) / 2).reshape(-1, 4)


def find_best_box(stack: AlignedStack, occupied_boxes: NDArray[np.floating]) -> tuple[Box, float]:
    """Return the best box near the stack's box that avoids `occupied_boxes`, and its predicted IoU."""
    describe, random = BoxDescriber(stack), np.random.default_rng(0)
    corners = np.vstack([stack.to_cells(stack.box), sample_boxes(stack, random, 200)])
    for retained_count, step in (6, 0.2), (3, 0.1), (1, 0.0):
        cells = describe.round_to_cells(corners)
        candidates, scores = stack.to_plane(cells), load_scorer("extent")(describe(cells))[:, 0]
        scores -= boxes.compute_containments(candidates, stack.box) < 0.3
        scores -= (boxes.compute_containments(candidates[:, None], occupied_boxes) >= MIN_OVERLAP_FRACTION).any(axis=1)
        best = np.argsort(-scores, kind="stable")[:retained_count]
        corners = np.vstack([cells[best], jitter_boxes(cells[best], random, 24, step)])
    x, y, width, height = candidates[best[0]].tolist()
    return (x, y, width, height), float(scores[best[0]])


def estimate_shear(stack: AlignedStack) -> Pose:
    """The vertical shear from a plane in which the stack's lines of edges run level to its present plane.

    A board that recedes from the camera slopes across the picture, and a box around it would hold much else.
    """
    strength = np.square(stack.edges).sum(axis=(0, 1))[stack.to_slices(boxes.pad_box(stack.box, 2 * stack.cell))]
    y, x = np.indices(strength.shape, np.float32).reshape(2, -1)
    slopes, weights = np.linspace(-0.48, 0.48, 17), (strength - strength.mean()).ravel()
    lines = np.rint(y - slopes[:, None] * (x - x.mean()) + strength.shape[1]).astype(np.int64)
    sharpness = np.array([np.square(np.bincount(line, weights)).sum() for line in lines]) * np.where(
        slopes == 0, 1.15, 1
    )
    slope = slopes[np.argmax(sharpness)] if sharpness.any() else 0.0
    return np.array([[1, 0, 0], [slope, 1, -slope * boxes.compute_centre(stack.box)[0]]])
