"""What is searched for: a box in a picture, with the pixels around it and any exemplars that are known of it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from smallobjdb import boxes
from smallobjdb.boxes import Box
from smallobjdb.matching import colour
from smallobjdb.matching.evidence import Candidates, candidates_at
from smallobjdb.matching.grid import SamplingGrid
from smallobjdb.matching.template import GIVEN_LOG_ODDS, Exemplars, Template
from smallobjdb.matching.verification import MAX_WRONG_SIMILARITY, exemplars_at, verify
from smallobjdb.pixels.decoding import read_grey, read_half_rgb
from smallobjdb.search.regions.artwork import PaddedArtwork, extract_artwork
from smallobjdb.search.regions.crops import PictureCrop
from smallobjdb.search.regions.framings import Framings, describe_framings
from smallobjdb.search.regions.query_features import QueryFeatures, extract_region_features

if TYPE_CHECKING:
    from smallobjdb.features.model import Model
    from smallobjdb.media.stills import Still
    from smallobjdb.shards.view import View
    from smallobjdb.storage.snapshot import Snapshot

CONTEXT = 0.2  # of the region's side: how much of its surroundings is kept, for the features near its edge
MAX_SIDE = 640  # pixels along a region that are kept: only the coarse features of a larger one are looked up
MIN_WHOLE_SHARE, MIN_WHOLE_SIDE = 0.5, 200  # of its picture, and in pixels, for a region to count as a whole picture
SUBJECT_SHARE = 1 / 3, 0.5  # of a whole picture's width and height. An upright video between side panels is this wide.
MIN_SUBJECT_CONTRAST = 12.0  # the standard deviation of a subject's grey levels; a blank middle is no subject
ARTWORK_MARGIN = 0.06  # of the content's side: the padding that is kept, so that the outline is inside the region
COLOUR_SIDE = 32  # pixels along a region when its colours are sampled


@dataclass(frozen=True, eq=False)
class Region:
    box: Box
    """In its picture, as displayed."""
    grey: PictureCrop
    template: Template
    model: Model
    picture: int | None = None
    """The stored picture that it is part of, if any."""
    instances: Candidates | None = None
    """Stored exemplars, whose features are searched for too."""
    artwork: PaddedArtwork | None = None
    """For a logo's artwork, whose main part is searched for too."""

    def __getstate__(self) -> dict[str, Any]:
        """A region travels with its features in place of the model, which is large."""
        return vars(self) | {"query_features": self.query_features, "framings": self.framings, "model": None}

    @functools.cached_property
    def query_features(self) -> QueryFeatures:
        return extract_region_features(self.grey, self.box, self.model)

    @functools.cached_property
    def framings(self) -> Framings:
        return describe_framings(self.grey, self.box)

    def candidates(self, pictures: ArrayLike, places: ArrayLike) -> Candidates:
        """`places` are (n, 4) boxes, or (n, 2, 3) poses from the region's picture."""
        given, grid = np.asarray(places, np.float64), self.template.grid
        return candidates_at(
            pictures, grid.convert_poses(given) if given.ndim == 3 else grid.fit_warps(given.reshape(-1, 4))
        )

    def with_instances(self, view: View, pictures: ArrayLike, places: ArrayLike, *, negative: bool = False) -> Region:
        """The region with more exemplars, or with views of a look-alike to refuse. They are aligned with it first."""
        given = self.candidates(pictures, places)
        if not len(given):
            return self
        aligned = verify(view, self.template, given, colours=False)
        fitting = aligned["similarity"] > MAX_WRONG_SIMILARITY
        given["warp"][fitting], given["inverted"] = aligned["warp"][fitting], aligned["inverted"]
        given["log_odds"] = GIVEN_LOG_ODDS
        views = exemplars_at(view, self.template.grid, given)
        if negative:
            return replace(self, template=self.template.with_lookalike(views))
        instances = given if self.instances is None else np.concatenate([self.instances, given])
        return replace(self, template=self.template.with_exemplars(views), instances=instances)

    def with_regions(self, others: Sequence[Region]) -> Region:
        """`with_instances` for regions that need not be in the store."""
        template, grid = self.template, self.template.grid
        for other in others:
            warps = other.grey.map_warps(grid.fit_warps(np.array([other.box])))
            patches, own = self.template.align([other.grey.pixels], warps), other.template
            swatch = colour.resampled(own.positives.swatches[0], own.grid, grid)
            template = template.with_exemplars(Exemplars.of(patches, swatch[None]))
        return replace(self, template=template)


def region_of_still(still: Still, box: Box | None, model: Model) -> Region:
    """A box, or with None all, of a picture that need not be in the store. Transparent parts do not count."""
    size = still.width, still.height
    box = boxes.validate_box(box, *size)
    artwork, opacity = extract_artwork(still, box), None if still.alpha is None else _crop(still.alpha, size, box)
    if artwork:
        box = boxes.intersect_boxes(
            boxes.pad_box(artwork.box, ARTWORK_MARGIN * math.sqrt(boxes.compute_area(artwork.box))), box
        )
    grey, rgb = _crop(still.grey, size, box), _crop(still.rgb, size, box, COLOUR_SIDE)
    return replace(_region(box, size, grey, rgb, model, opacity), artwork=artwork)


def build_part_region(artwork: PaddedArtwork, box: Box, model: Model) -> Region:
    rgb = artwork.rgb.crop_box(artwork.box, COLOUR_SIDE / math.sqrt(boxes.compute_area(box)))
    return Region(box, artwork.grey, _template(box, artwork.grey, rgb, None), model)


def region_of_picture(view: View, picture: int, box: Box | None) -> Region:
    """A box, or with None all, of a stored picture. It does not read the original file."""
    row = view.pictures[picture]
    size = int(row["width"]), int(row["height"])
    box = boxes.validate_box(box, *size)
    return replace(_region(box, size, *view.call_owner_shard(picture, _crops, size, box), view.model), picture=picture)


def _crops(snapshot: Snapshot, picture: int, size: tuple[int, int], box: Box) -> tuple[PictureCrop, PictureCrop]:
    return _crop(read_grey(snapshot, picture), size, box), _crop(
        read_half_rgb(snapshot, picture), size, box, COLOUR_SIDE
    )


def _crop(pixels: np.ndarray, size: tuple[int, int], box: Box, max_side: int = MAX_SIDE) -> PictureCrop:
    side = math.sqrt(boxes.compute_area(box))
    return PictureCrop.from_picture(pixels, *size).crop_box(boxes.pad_box(box, CONTEXT * side), max_side / side)


def _region(
    box: Box,
    size: tuple[int, int],
    grey: PictureCrop,
    rgb: PictureCrop,
    model: Model,
    opacity: PictureCrop | None = None,
) -> Region:
    template = _template(box, grey, rgb, opacity)
    if (
        opacity is None
        and boxes.compute_area(box) > MIN_WHOLE_SHARE * size[0] * size[1]
        and template.side > MIN_WHOLE_SIDE
    ):
        (x, y), (width, height) = boxes.compute_centre(box), np.multiply(box[2:], SUBJECT_SHARE).tolist()
        subject = _template((x - width / 2, y - height / 2, width, height), grey, rgb, None)
        if subject.positives.greys[0][subject.window > 0].std() > MIN_SUBJECT_CONTRAST:
            template = replace(template, subject=subject)
    return Region(box, grey, template, model)


def _template(box: Box, grey: PictureCrop, rgb: PictureCrop, opacity: PictureCrop | None) -> Template:
    grid = SamplingGrid.from_box(box)
    warps = grid.fit_warps(np.array([box]))
    own = Exemplars.of(
        grid.sample_patches([grey.pixels], grey.map_warps(warps)),
        colour.swatch(grid, rgb.pixels, rgb.map_warps(warps)[0])[None],
    )
    mask = (
        None
        if opacity is None
        else grid.sample_patches([opacity.pixels], opacity.map_warps(warps))[0].clip(0, 255).astype(np.uint8)
    )
    return Template(grid, own, math.sqrt(boxes.compute_area(box)) * boxes.compute_scale(grey.pose), mask)
