"""The sampling grid of a query region. Every candidate is resampled onto it for comparison."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from smallobjdb import boxes
from smallobjdb.boxes import Box, Pose
from smallobjdb.matching import edge_fields
from smallobjdb.matching.edge_fields import BORDER, Doubles, Floats

SIDE = 44  # cells along a square region: enough to tell one word from another
MIN_CELLS = 16  # across a thin region

_NO_FIELD, _NO_SOLVERS = np.empty((0, 0), np.float32), np.empty((0, 0, 0), np.float32)


@dataclass(frozen=True)
class SamplingGrid:
    """Cells laid over a box. A warp is a 3x3 homography from cells, counted from the centre, into some picture."""

    box: Box
    columns: int
    rows: int

    @staticmethod
    def from_box(box: Box) -> SamplingGrid:
        aspect = min(max(math.sqrt(box[2] / box[3]), MIN_CELLS / SIDE), SIDE / MIN_CELLS)
        return SamplingGrid(box, 2 * round(SIDE * aspect / 2), 2 * round(SIDE / aspect / 2))  # even, to be pooled

    @property
    def stride(self) -> int:
        return self.columns + 2 * BORDER

    @property
    def cells(self) -> tuple[Floats, Floats]:
        """The (u, v) position of each cell of a patch, relative to the centre."""
        return _compute_layout(self.columns, self.rows)[:2]

    @property
    def window(self) -> Floats:
        """The weight of each cell: lower towards the border, and lowest in the corners, which are mostly background."""
        return _compute_layout(self.columns, self.rows)[2]

    @property
    def core(self) -> Floats:
        """1 for the cells of the middle quarter or so, and 0 for the rest."""
        return _compute_layout(self.columns, self.rows)[3]

    @property
    def to_picture(self) -> Pose:
        """From cells to the region's own picture."""
        x, y = boxes.compute_centre(self.box)
        return np.array([[self.box[2] / self.columns, 0, x], [0, self.box[3] / self.rows, y]])

    def convert_poses(self, poses: Pose) -> Doubles:
        """(n, 2, 3) poses from the region's picture -> (n, 3, 3) warps."""
        warps = np.zeros((len(poses), 3, 3))
        warps[:, :2], warps[:, 2, 2] = boxes.compose_poses(poses, self.to_picture), 1
        return warps

    def fit_warps(self, targets: Doubles) -> Doubles:
        """(n, 4) boxes -> the warps that stretch the grid over them."""
        warps = np.zeros((len(targets), 3, 3))
        warps[:, 0, 0], warps[:, 1, 1] = targets[:, 2] / self.columns, targets[:, 3] / self.rows
        warps[:, :2, 2], warps[:, 2, 2] = targets[:, :2] + targets[:, 2:] / 2, 1
        return warps

    def compute_poses(self, warps: Doubles) -> Pose:
        """Return the affine approximations of the warps at the region's centre, as poses."""
        return boxes.compose_poses(approximate_affine(warps), boxes.invert_pose(self.to_picture))

    def compute_boxes(self, warps: Doubles) -> Doubles:
        """(n, 4) boxes of the whole grid, as `boxes.map_box` draws them."""
        maps = approximate_affine(warps)
        sizes = np.hypot(maps[:, :, 0] * self.columns, maps[:, :, 1] * self.rows)
        return np.column_stack([maps[:, :, 2] - sizes / 2, sizes])

    def sample_patches(
        self,
        greys: Sequence[NDArray[np.uint8]],
        warps: Doubles,
        window: Floats | None = None,
        field: Floats = _NO_FIELD,
        solvers: Floats = _NO_SOLVERS,
    ) -> Floats:
        """Sample (n, cells) patches, one per picture. With `field` and `solvers`, align `warps` in place."""
        greys = [np.ascontiguousarray(grey) for grey in greys]
        pictures = np.array([(grey.ctypes.data, *grey.shape) for grey in greys], np.int64).reshape(-1, 3)
        window = self.window if window is None else window
        return edge_fields.align_patches(pictures, warps, self.cells, self.stride, window, field, solvers)


def approximate_affine(warps: Doubles) -> Pose:
    """(n, 3, 3) homographies -> the (n, 2, 3) affine maps that agree with them at the origin."""
    maps = warps[:, :2] / warps[:, 2:, 2:]
    maps[:, :, :2] -= maps[:, :, 2:] * warps[:, 2:, :2] / warps[:, 2:, 2:]
    return maps


@functools.cache
def _compute_layout(columns: int, rows: int) -> tuple[Floats, Floats, Floats, Floats]:
    stride, lines = columns + 2 * BORDER, rows + 2 * BORDER
    v, u = np.divmod(np.arange(stride * lines, dtype=np.float32), stride)
    u, v = u - np.float32((stride - 1) / 2), v - np.float32((lines - 1) / 2)
    inset, radius = np.minimum(columns / 2 - abs(u), rows / 2 - abs(v)), (2 * u / columns) ** 2 + (2 * v / rows) ** 2
    window = np.clip((inset - 0.5) / 3, 0, 1) * (1 - 0.15 * radius**2)
    return u, v, window.astype(np.float32), (radius < 0.6**2).astype(np.float32)
