"""Instances and stored crops warped to their object's reference plane, for comparison."""

import math

import cv2
import numpy as np
from numpy.typing import NDArray

from smallobjdb import boxes
from smallobjdb.boxes import Box, Pose
from smallobjdb.catalog import crops
from smallobjdb.catalog.crops import StoredCrop, compute_box_transform
from smallobjdb.catalog.instances import Instances
from smallobjdb.catalog.transaction import CatalogTransaction
from smallobjdb.media.stills import convert_array_to_still
from smallobjdb.pixels.decoding import read_rgb
from smallobjdb.shards.view import View
from smallobjdb.storage.snapshot import Snapshot

Pixels = NDArray[np.uint8]
Size = tuple[int, int]

_MAX_SUPERSAMPLING = 8


def extract_instance_patches(view: View, rows: Instances, box: Box, size: Size) -> Pixels:
    """(n, height, width, 3): a box of the object's plane, as each instance shows it. The shards do the work."""
    patches = np.empty((len(rows), size[1], size[0], 3), np.uint8)
    for indices, shard_patches in view.scatter_by_shard(
        _extract_patches_on_shard, rows["picture"], lambda indices: (rows[indices], box, size)
    ):
        patches[indices] = shard_patches
    return patches


def _extract_patches_on_shard(snapshot: Snapshot, rows: Instances, box: Box, size: Size) -> Pixels:
    patches = np.empty((len(rows), size[1], size[0], 3), np.uint8)
    for picture in np.unique(rows["picture"]).tolist():
        rgb, row = read_rgb(snapshot, picture), snapshot.pictures[picture]
        to_pixels = boxes.make_scaling(rgb.shape[1] / row["width"], rgb.shape[0] / row["height"])
        for index in np.flatnonzero(rows["picture"] == picture).tolist():
            patches[index] = warp_patch(
                rgb, boxes.compose_poses(to_pixels, rows["pose"][index].astype(np.float64)), box, size
            )
    return patches


def extract_crop_patches(transaction: CatalogTransaction, stored_crops: list[StoredCrop], size: Size) -> Pixels:
    patches = np.empty((len(stored_crops), size[1], size[0], 3), np.uint8)
    for index, crop in enumerate(stored_crops):
        crop = crop if crop.window else crops.materialise_crop(transaction, crop)
        pixels = crops.read_pixels(transaction, crop)
        rgb = convert_array_to_still(pixels, pixels.size).rgb
        pose = boxes.compose_poses(crop.compute_content_transform(rgb.shape[1], rgb.shape[0]), crop.from_plane)
        patches[index] = warp_patch(rgb, pose, transaction.objects[crop.object].extent, size)
    return patches


def warp_patch(rgb: Pixels, pose: Pose, box: Box, size: Size) -> Pixels:
    """A box of a plane, which `pose` maps into the pixels, as a picture of this size with no aliasing."""
    supersampling = min(
        math.ceil(boxes.compute_scale(boxes.compose_poses(pose, compute_box_transform((0, 0, *size), box)))),
        _MAX_SUPERSAMPLING,
    )
    samples = size[0] * supersampling, size[1] * supersampling
    warp = boxes.compose_poses(pose, compute_box_transform((0, 0, *samples), box))
    warp[:, 2] += warp[:, :2].sum(axis=1) / 2 - 0.5  # OpenCV puts pixel centres on whole numbers.
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    sampled = cv2.warpAffine(rgb, warp, samples, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return np.asarray(cv2.resize(sampled, size, interpolation=cv2.INTER_AREA), np.uint8)
