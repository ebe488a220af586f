"""A logo's artwork: its content without the padding, and the parts that a broadcast may show alone."""

import functools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import cv2
import numpy as np
from numpy.typing import NDArray

from smallobjdb import boxes
from smallobjdb.boxes import Box
from smallobjdb.features.regions.records import compute_bounding_boxes, convert_boxes_to_quads
from smallobjdb.search.regions.crops import PictureCrop
from smallobjdb.search.regions.framings import Framings, detect_parts, embed_quads

if TYPE_CHECKING:
    from smallobjdb.media.stills import Still

MAX_BACKGROUND_ERROR = 24  # levels by which a pixel of a plain background may differ from its median, as in a JPEG
MIN_PLAIN_BORDER_FRACTION = 0.9
ARTWORK_SIDE = 200  # pixels to which the content is reduced
PART_DETECTION_SIDES = 40, 70, 120  # The detector splits a logo differently at each size.
MIN_PART_COVERAGE = 0.45  # of the edge energy: one word of a name, or one letter, has less and is not the brand


@dataclass(frozen=True, eq=False)
class PaddedArtwork:
    """The pixels have a plain margin, since artwork often touches its file's edges."""

    box: Box
    grey: PictureCrop
    rgb: PictureCrop

    @functools.cached_property
    def parts(self) -> Framings:
        """The whole content, and each detected region that covers much of it."""
        quads = [convert_boxes_to_quads(np.array([self.box]))]
        for side in PART_DETECTION_SIDES:
            detected, coverages = detect_parts(self.grey, self.box, side)
            quads.append(detected[coverages > MIN_PART_COVERAGE])
        return embed_quads(self.grey, np.concatenate(quads))

    def get_part_box(self, index: int) -> Box:
        box = tuple(compute_bounding_boxes(self.parts.quads[index]).tolist())
        return boxes.intersect_boxes(box, boxes.pad_box(self.box, math.sqrt(boxes.compute_area(self.box)) / 20))

    def invert_polarity(self) -> PaddedArtwork:
        return PaddedArtwork(self.box, *(PictureCrop(~crop.pixels, crop.pose) for crop in (self.grey, self.rgb)))


def _get_border(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])


def extract_artwork(still: Still, box: Box) -> PaddedArtwork | None:
    """Return the content of `box`, or None unless the picture is transparent, or all of it is on a plain background."""
    size = still.width, still.height
    if still.alpha is not None:
        box = PictureCrop.from_picture(still.alpha, *size).find_nonzero_box(box)
    elif box != (0, 0, *size):
        return None
    # Opaque padding may lie inside transparent padding, and its antialiased edge is not part of it.
    inner = PictureCrop.from_picture(still.rgb, *size).crop_box(boxes.pad_box(box, -min(box[2:]) / 100))
    border = _get_border(inner.pixels)
    background = np.median(border, axis=0)
    if (abs(border - background).max(axis=1) <= MAX_BACKGROUND_ERROR).mean() >= MIN_PLAIN_BORDER_FRACTION:
        is_padding = cv2.inRange(inner.pixels, background - MAX_BACKGROUND_ERROR, background + MAX_BACKGROUND_ERROR)
        box = PictureCrop(~np.asarray(is_padding, np.uint8), inner.pose).find_nonzero_box(box)
    elif still.alpha is None:
        return None
    return PaddedArtwork(
        box, *(_pad_content(PictureCrop.from_picture(plane, *size), box) for plane in (still.grey, still.rgb))
    )


def _pad_content(picture: PictureCrop, box: Box) -> PictureCrop:
    side = math.sqrt(boxes.compute_area(box))
    crop = picture.crop_box(boxes.pad_box(box, side / 20), ARTWORK_SIDE / side)
    margin, colour = math.ceil(side * boxes.compute_scale(crop.pose) / 2), np.median(_get_border(crop.pixels), axis=0)
    padded = cv2.copyMakeBorder(
        crop.pixels, margin, margin, margin, margin, cv2.BORDER_CONSTANT, value=colour.reshape(-1).tolist()
    )
    return PictureCrop(np.asarray(padded, np.uint8), crop.pose + np.array([0, 0, margin]))
