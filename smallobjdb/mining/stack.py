"""Aligned instances, and maps of their edge agreement, from which extent, kind and merges are scored."""

import functools
import math

import cv2
import numpy as np
from numpy.typing import NDArray

from smallobjdb import boxes
from smallobjdb.boxes import Box, Pose
from smallobjdb.catalog.instances import Instances
from smallobjdb.matching import colour
from smallobjdb.matching.edge_fields import Floats
from smallobjdb.pixels.decoding import read_grey, read_half_rgb
from smallobjdb.shards.view import View
from smallobjdb.storage.snapshot import Snapshot

CELLS = 32  # along the side of a square box. A long box gets as many in all, but at least 13 across it.
NOISE = 16.0  # Sobel responses about this weak are what compression leaves in flat areas

# The maps of a stack. SHARED is the mean product of two instances' edges, and TOTAL of one instance's with itself.
# UPRIGHT and LEVEL are vertical and horizontal edges. A corner has both; a long rule has one.
SHARED_UPRIGHT, SHARED_LEVEL, SHARED_CORNERS, TOTAL_UPRIGHT, TOTAL_LEVEL, TOTAL_CORNERS, UNANIMOUS, TONE, VISIBLE = (
    range(9)
)


class AlignedStack:
    """A grid of cells over a box of the instances' plane and a margin around it, filled from each instance in turn."""

    def __init__(self, view: View, rows: Instances, box: Box, margin: float = 0.9) -> None:
        side, pictures = math.sqrt(boxes.compute_area(box)), view.pictures[rows["picture"]]
        poses = rows["pose"].astype(np.float64)
        self.pixel = 1 / float(np.median(np.sqrt(abs(np.linalg.det(poses[:, :, :2]))) * pictures["zoom"]) + 1e-9)
        """The size of a working pixel in the plane, for the median instance."""
        self.cell = max(min(side / CELLS, min(box[2:]) / 13), max(box[2:]) / 100, 0.6 * self.pixel)
        margin_x, margin_y = (max(margin * max(side, 0.55 * length), 3 * self.cell) for length in box[2:])
        self.rows, self.box, self.origin = rows, box, (box[0] - margin_x, box[1] - margin_y)
        self.shape = math.ceil((box[3] + 2 * margin_y) / self.cell), math.ceil((box[2] + 2 * margin_x) / self.cell)
        self._view, self._poses = (
            view,
            boxes.compose_poses(poses, np.column_stack([self.cell * np.eye(2), self.origin])),
        )
        patches = self._warp_patches(colour=False)
        self.visible = patches > 0
        self.greys: Floats = patches.astype(np.float32)
        """(n, rows, columns), with 0 beyond each picture."""
        self._pairs = 1 - np.eye(len(rows), dtype=np.float32) * (len(rows) > 1)
        for codes in pictures["channel"], pictures["recording"]:  # such pairs share their surroundings too
            self._pairs[(codes[:, None] == codes) & (codes != 0)] *= 0.2
        self._pairs /= self._pairs.sum()

    def _warp_patches(self, *, colour: bool) -> NDArray[np.uint8]:
        pictures, patches = self.rows["picture"], np.empty((len(self.rows), *self.shape, *[3] * colour), np.uint8)
        for indices, shard_patches in self._view.scatter_by_shard(
            _warp_patches_on_shard,
            pictures,
            lambda indices: (pictures[indices], self._poses[indices], self.shape, colour),
        ):
            patches[indices] = shard_patches
        return patches

    @functools.cached_property
    def colour_differences(self) -> tuple[Floats, Floats]:
        """Two (n, n) tables for the stack's box: see `colour.differences`."""
        patches = self._warp_patches(colour=True)[:, *self.to_slices(self.box)]
        swatches = np.array(
            [cv2.resize(patch, (6, 6), interpolation=cv2.INTER_AREA).reshape(-1, 3) for patch in patches]
        )
        difference, conflict = colour.differences(swatches, swatches, np.full(36, 1 / 36, np.float32))
        comparable = self.negatives[:, None] == self.negatives  # a logo's light and dark forms always differ in colour
        return difference * comparable, conflict * comparable

    def to_cells(self, box: Box) -> NDArray[np.float64]:
        """Left, top, right and bottom."""
        return (np.array([*box[:2], box[0] + box[2], box[1] + box[3]]) - np.tile(self.origin, 2)) / self.cell

    def to_plane(self, corners: NDArray[np.number]) -> NDArray[np.float64]:
        """(..., 4) left, top, right and bottom in cells -> boxes."""
        low, high = corners[..., :2] * self.cell, corners[..., 2:] * self.cell
        return np.concatenate([low + self.origin, high - low], axis=-1)

    def to_slices(self, box: Box) -> tuple[slice, slice]:
        left, top, right, bottom = np.rint(self.to_cells(box)).astype(int).clip(0, np.tile(self.shape[::-1], 2) - 1)
        return slice(top, max(bottom, top + 1)), slice(left, max(right, left + 1))

    @functools.cached_property
    def gradients(self) -> Floats:
        """(2, n, rows, columns) Sobel responses across and down, and zero where there are none."""
        tall = self.greys.reshape(-1, self.shape[1])
        valid = cv2.erode(self.visible.reshape(tall.shape).view(np.uint8), np.ones((5, 3), np.uint8))
        both = np.array([cv2.Sobel(tall, cv2.CV_32F, 1, 0), cv2.Sobel(tall, cv2.CV_32F, 0, 1)], np.float32)
        both = (both * valid).astype(np.float32, copy=False).reshape(2, *self.greys.shape)
        both[:, :, [0, -1]] = 0
        return both

    @functools.cached_property
    def edges(self) -> Floats:
        """The gradients, scaled to a norm under 1, with the first instance's polarity."""
        inside, strength = (
            self.to_slices(self.box),
            np.sqrt(np.square(self.gradients[0]) + np.square(self.gradients[1])),
        )
        normalised = self.gradients / (strength + (strength[:, *inside].mean(axis=(1, 2), keepdims=True) + NOISE))
        normalised[:, self.negatives] *= -1
        return _blur_planes(normalised, 0.7)

    @functools.cached_property
    def negatives(self) -> NDArray[np.bool_]:
        """Which instances have the opposite polarity to the first."""
        inside = self.gradients[:, :, *self.to_slices(self.box)]
        return np.asarray(np.einsum("dnrc,drc->n", inside, inside[:, 0]) < 0)

    @functools.cached_property
    def maps(self) -> Floats:
        """(9, rows, columns), in the order of the names above."""
        grad_x, grad_y = self.edges.reshape(2, len(self.greys), -1)
        x, y, count = self._pairs @ grad_x, self._pairs @ grad_y, len(grad_x)
        products = (grad_x, x), (grad_x, y), (grad_y, y), (grad_x, grad_x), (grad_x, grad_y), (grad_y, grad_y)
        tensors = np.array([np.einsum("nc,nc->c", a, b) for a, b in products]).reshape(2, 3, *self.shape)
        tensors[1] /= count
        xx, xy, yy = _blur_planes(tensors, 1.6).swapaxes(0, 1)
        corners = (xx + yy) / 2 - np.sqrt(np.square((xx - yy) / 2) + xy * xy)
        agreement = _blur_planes(
            ((grad_x * x + grad_y * y) / self._pairs.sum(axis=1, keepdims=True)).reshape(self.greys.shape), 1
        )
        agreement[~self.visible] = 1
        visibility = self.visible.mean(axis=0, dtype=np.float32)
        tone = self.greys.mean(axis=0) / (visibility + 1e-3)
        tone /= tone[self.to_slices(self.box)].std() + 8
        shared, total = ([tensors[n, 0], tensors[n, 2], corners[n]] for n in range(2))
        return np.array([*shared, *total, agreement.min(axis=0) * (visibility > 0), tone, visibility], np.float32)


def _warp_patches_on_shard(
    snapshot: Snapshot, pictures: NDArray[np.int64], poses: Pose, shape: tuple[int, int], colour: bool
) -> NDArray[np.uint8]:
    """The cells that each pose leads to, averaged over the pixels that they cover. Only cells beyond the edge are 0."""
    patches = []
    for picture, pose, width in zip(pictures.tolist(), poses, snapshot.pictures[pictures]["width"], strict=True):
        pixels = read_half_rgb(snapshot, picture) if colour else read_grey(snapshot, picture)
        oversampling = min(max(round(boxes.compute_scale(pose) * pixels.shape[1] / width), 1), 4)
        by_index = pose * (pixels.shape[1] / width) * [1 / oversampling, 1 / oversampling, 1]
        by_index[:, 2] += by_index[:, :2].sum(axis=1) / 2 - 0.5  # OpenCV puts pixel centres on whole numbers
        size, flags = (shape[1] * oversampling, shape[0] * oversampling), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        patch = cv2.warpAffine(pixels, by_index, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
        patch = cv2.resize(patch, shape[::-1], interpolation=cv2.INTER_AREA) if oversampling > 1 else patch
        corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * pixels.shape[1::-1] * (width / pixels.shape[1])
        outline = (boxes.map_points(boxes.invert_pose(pose), corners) - 0.5).clip(-3e4, 3e4).round().astype(np.int32)
        inside = cv2.fillConvexPoly(np.zeros(patch.shape, np.uint8), outline, (1, 1, 1))
        patches.append(np.maximum(patch, 1) * inside)
    return np.array(patches)


def _blur_planes(planes: Floats, sigma: float) -> Floats:
    """Blur all `planes` in one call, stacked vertically. Adjacent planes bleed slightly at their margins."""
    size = 2 * math.ceil(2 * sigma - 0.5) + 1
    blurred = cv2.GaussianBlur(np.ascontiguousarray(planes).reshape(-1, planes.shape[-1]), (size, size), sigma)
    return np.asarray(blurred, np.float32).reshape(planes.shape)
