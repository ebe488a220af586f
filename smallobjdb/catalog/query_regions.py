"""Query regions for an object, built from its stored crops and exemplars."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from smallobjdb import boxes
from smallobjdb.boxes import Pose
from smallobjdb.catalog import crops
from smallobjdb.catalog.crops import StoredCrop
from smallobjdb.catalog.instances import get_box
from smallobjdb.catalog.object_records import list_member_ids
from smallobjdb.catalog.transaction import CatalogTransaction
from smallobjdb.errors import Error
from smallobjdb.media.stills import convert_array_to_still
from smallobjdb.search.regions.engine import MIN_FEATURES
from smallobjdb.search.regions.region import Region, region_of_picture, region_of_still
from smallobjdb.shards.view import View

MAX_QUERY_EXEMPLARS = 3  # These are enough for an object's light and dark forms.
DETAIL_SIDE = 48  # Pixels to which a region is reduced, which averages out its noise.
MIN_DETAIL_CONTRAST = 6.0  # Grey levels from the local mean. Gradients and compression artefacts stay below this.


class PosedRegion(NamedTuple):
    region: Region
    from_plane: Pose
    """From the object's plane to the region's picture."""


def is_blank_region(region: Region) -> bool:
    """Whether the box has no edge to match on. Features alone do not show that, since noise and context yield some."""
    box = region.artwork.box if region.artwork else region.box
    side = math.sqrt(boxes.compute_area(box))
    # Artwork gets a margin, since a solid shape has edges only at its outline.
    window = boxes.pad_box(box, side / 10) if region.artwork else box
    pixels = region.grey.crop_box(window, DETAIL_SIDE / side).pixels.astype(np.float32)
    contrast = np.abs(pixels - cv2.GaussianBlur(pixels, (0, 0), 2)).max()
    return bool(contrast < MIN_DETAIL_CONTRAST or len(region.query_features) < MIN_FEATURES)


def make_crop_region(transaction: CatalogTransaction, crop: StoredCrop) -> PosedRegion | None:
    """Return the query region of `crop`. The stored picture is used while it exists, so a watch matches `query`."""
    view = transaction.archive
    if crop.picture is not None and not crop.file_size and view.pictures.get_live_mask([crop.picture])[0]:
        return PosedRegion(region_of_picture(view, crop.picture, crop.extent), crop.from_plane)
    if not crop.window:
        return None
    pixels = crops.read_pixels(transaction, crop)
    to_content = crop.compute_content_transform(pixels.shape[1], pixels.shape[0])
    # Rounding keeps a box over the whole content exact, which is the condition for detecting opaque artwork.
    x, y, width, height = (round(value, 3) for value in boxes.map_box(to_content, crop.extent))
    box = None if crop.is_artwork else (x, y, width, height)
    region = region_of_still(convert_array_to_still(pixels, pixels.size), box, view.model)
    return PosedRegion(region, boxes.compose_poses(to_content, crop.from_plane))


def make_instance_region(view: View, row: np.void) -> PosedRegion:
    return PosedRegion(region_of_picture(view, int(row["picture"]), get_box(row)), row["pose"].astype(np.float64))


def make_object_regions(view: View, object_id: int) -> list[Region]:
    """Return a watched object's designs and its best exemplars, or its stored crops if it has neither."""
    transaction = CatalogTransaction(view)
    family = transaction.get_family(object_id)
    if any(entry.clip for entry in family):
        raise Error(f"Object {object_id} is a clip; `instances` lists its airings.")
    member_ids = list_member_ids(family)
    positive_crops = [
        crop
        for member_id in member_ids
        for crop in crops.read_crops(transaction, member_id)
        if crop.role in crops.POSITIVE_ROLES
    ]
    designs = [crop for crop in positive_crops if crop.searched is not None]
    mined_ids = [
        member_id
        for member_id in member_ids
        if not (transaction.objects[member_id].watched or transaction.objects[member_id].adopted)
    ]
    ranked = sorted(
        ((rank, row) for member_id in mined_ids for rank, row in enumerate(transaction.read_exemplars(member_id))),
        key=lambda x: x[0],
    )
    exemplar_regions = [make_instance_region(view, row) for _, row in ranked[:MAX_QUERY_EXEMPLARS]]
    query_crops = designs or ([] if exemplar_regions else positive_crops[:MAX_QUERY_EXEMPLARS])
    return [
        entry.region
        for entry in (*(make_crop_region(transaction, crop) for crop in query_crops), *exemplar_regions)
        if entry
    ]
