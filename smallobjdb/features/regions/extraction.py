"""The regions of a run of pictures. A region that does not change between frames is embedded and stored once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from smallobjdb.features.regions.description import PATCH_WIDTH, Patches, embed_patches, rectify_patches
from smallobjdb.features.regions.detection import MAX_PART_IOU, Floats, detect_regions, measure_overlap
from smallobjdb.features.regions.records import REGION, Regions
from smallobjdb.jit import kernel

MAX_PHOTO_PIXELS = 640 * 480  # A larger photo is reduced for the detector. SIFT finds its details.
MAX_STATIC_ERROR = 0.2  # mean squared difference of standardised patches, in the strip where it is greatest
MAX_UNAMBIGUOUS_SLOPE = 3.0  # about 72 degrees
_STRIP_COUNT = PATCH_WIDTH // 8  # A strip is about one letter of a long word.


@dataclass(frozen=True)
class Detections:
    grey: NDArray[np.uint8]
    regions: Regions
    """In the pixels of `grey`, with no embedding."""


def add_reversed_regions(regions: Regions) -> Regions:
    """Nearly vertical text may read upwards or downwards, so it is also described turned by 180 degrees."""
    baselines = abs(regions["quad"][:, :, 0])
    reversed_regions = regions[baselines[:, 1] > MAX_UNAMBIGUOUS_SLOPE * baselines[:, 0]]
    reversed_regions["quad"][:, :, :2] *= -1
    return np.concatenate([regions, reversed_regions]) if len(reversed_regions) else regions


def detect_in_picture(grey: NDArray[np.uint8], *, is_frame: bool) -> Detections:
    scale = 1 if is_frame else min(1, (MAX_PHOTO_PIXELS / grey.size) ** 0.5)
    return Detections(grey, add_reversed_regions(detect_regions(grey, scale)))


@kernel
def _find_duplicates(
    static_quads: Floats, static_groups: NDArray[np.bool_], quads: Floats, groups: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    is_duplicate = np.zeros(len(quads), np.bool_)
    for index in range(len(quads)):
        for other in range(len(static_quads)):
            if groups[index] == static_groups[other]:
                is_duplicate[index] |= measure_overlap(static_quads[other], quads[index])[0] > 2 * MAX_PART_IOU
    return is_duplicate


def _is_unchanged(first: Patches, second: Patches) -> NDArray[np.bool_]:
    errors = np.square(first - second).mean(axis=1).reshape(len(first), _STRIP_COUNT, PATCH_WIDTH // _STRIP_COUNT)
    return np.asarray(errors.mean(axis=2).max(axis=1) < MAX_STATIC_ERROR)


def describe_run(pictures: Sequence[Detections | None], displayed_width: int) -> Regions:
    """Link and embed the detections of consecutive pictures of one size. None stands for a removed picture."""
    regions, patches = np.zeros(sum(len(picture.regions) for picture in pictures if picture), REGION), list[Patches]()
    active, zoom = np.zeros(0, np.int64), 1.0
    for offset, picture in enumerate(pictures):
        if picture is None:
            continue
        detected, zoom = picture.regions, picture.grey.shape[1] / displayed_width
        if len(active):
            first_patches = np.array([patches[index] for index in active.tolist()])
            active = active[_is_unchanged(first_patches, rectify_patches(picture.grey, regions["quad"][active]))]
            columns = [
                (rows["quad"].reshape(-1, 6).copy(), rows["is_group"].copy()) for rows in (regions[active], detected)
            ]
            detected = detected[~_find_duplicates(*columns[0], *columns[1])]
        added = np.arange(len(patches), len(patches) + len(detected))
        regions[added], active = detected, np.concatenate([active, added])
        regions["frame_mask"][active] |= np.uint32(1 << offset)
        patches.extend(rectify_patches(picture.grey, detected["quad"]))
    regions = regions[: len(patches)].copy()
    regions["embedding"] = embed_patches(np.array(patches))
    regions["quad"] /= zoom
    return regions
