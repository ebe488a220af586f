"""A resampled part of a picture, with the transform from the picture's coordinates."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from smallobjdb import boxes
from smallobjdb.boxes import Box, Pose
from smallobjdb.media.stills import resize_antialiased


@dataclass(frozen=True, eq=False)
class PictureCrop:
    pixels: NDArray[np.uint8]
    pose: Pose
    """From the picture as displayed to `pixels`."""

    @staticmethod
    def from_picture(pixels: NDArray[np.uint8], width: int, height: int) -> PictureCrop:
        """Wrap all the pixels of a picture whose display size is `width` by `height`."""
        return PictureCrop(pixels, boxes.make_scaling(pixels.shape[1] / width, pixels.shape[0] / height))

    def crop_box(self, box: Box, max_zoom: float = math.inf) -> PictureCrop:
        """A copy of the pixels under a box, shrunk to at most `max_zoom` pixels for each displayed one."""
        height, width = self.pixels.shape[:2]
        x, y, box_width, box_height = boxes.map_box(self.pose, box)
        left, top = min(max(int(x), 0), width - 1), min(max(int(y), 0), height - 1)
        right, bottom = max(math.ceil(x + box_width), left + 1), max(math.ceil(y + box_height), top + 1)
        part = PictureCrop(self.pixels[top:bottom, left:right].copy(), self.pose - [[0, 0, left], [0, 0, top]])
        return part.scale_by(min(max_zoom / boxes.compute_scale(self.pose), 1))

    def scale_by(self, factor: float) -> PictureCrop:
        height, width = self.pixels.shape[:2]
        size = max(1, round(factor * width)), max(1, round(factor * height))
        if factor <= 1:
            pixels = resize_antialiased(self.pixels, size)
        else:
            pixels = np.asarray(cv2.resize(self.pixels, size, interpolation=cv2.INTER_CUBIC), np.uint8)
        return PictureCrop(pixels, self.pose * [[size[0] / width], [size[1] / height]])

    def apply_warp(self, warp: Pose) -> PictureCrop:
        """Apply the linear part of `warp`, on a canvas that fits the result."""
        height, width = self.pixels.shape[:2]
        corners = boxes.map_points(warp, np.array([[0.0, 0], [width, 0], [0, height], [width, height]]))
        pose = np.column_stack([warp[:, :2], -corners.min(axis=0)])
        size = np.ceil(np.ptp(corners, axis=0)).astype(int).tolist()
        by_index = pose.copy()  # OpenCV puts pixel centres at integer coordinates
        by_index[:, 2] += pose[:, :2].sum(axis=1) / 2 - 0.5
        pixels = cv2.warpAffine(self.pixels, by_index, size, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
        return PictureCrop(np.asarray(pixels, np.uint8), boxes.compose_poses(pose, self.pose))

    def map_warps(self, warps: NDArray[np.float64]) -> NDArray[np.float64]:
        """(n, 3, 3) warps into the picture as displayed -> the same into `pixels`."""
        return np.vstack([self.pose, [0, 0, 1]]) @ warps

    def find_nonzero_box(self, box: Box) -> Box:
        """Return the bounding box of the non-zero pixels in `box`, or `box` if there are none."""
        inside = self.crop_box(box)
        x, y, width, height = cv2.boundingRect(inside.pixels)
        tight = boxes.map_box(boxes.invert_pose(inside.pose), (x, y, width, height))
        return boxes.intersect_boxes(tight, box) if width else box
