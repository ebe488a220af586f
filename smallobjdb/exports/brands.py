"""The brand summary of a report: totals by recording, artwork and unreviewed near misses."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from smallobjdb.analytics.records import Instance, ScreenTime
from smallobjdb.api import Archive
from smallobjdb.api.context import Filters, ObjectKey
from smallobjdb.exports.artwork import read_artwork
from smallobjdb.exports.rendering import format_offset
from smallobjdb.media.drawing import encode_data_url, shrink_to_fit
from smallobjdb.threads import parallel_map

_MAX_RECORDING_COLUMNS = 6  # More do not fit a printed page, so each recording then gets a row under its brand.
_MAX_NEAR_MISS_CROPS = 8  # One row on a laptop screen.
_IMAGE_SIDE = 200


@dataclass(frozen=True)
class BrandRow:
    total: ScreenTime
    by_recording: dict[str | None, ScreenTime]
    artwork_url: str | None
    design_count: int
    near_miss_count: int
    """The number of unreviewed groups."""
    near_miss_figures: list[tuple[str, str]]
    """The data URL and caption of the most confident groups."""

    @property
    def label(self) -> str:
        return self.total.name or f"Object {self.total.object}"


@dataclass(frozen=True)
class BrandSummary:
    brands: list[BrandRow]
    """By descending seconds, and then exposures."""
    recordings: list[str | None]
    """Those in which any brand appears. None stands for photos and unlabelled videos."""

    @property
    def has_recording_columns(self) -> bool:
        return len(self.recordings) <= _MAX_RECORDING_COLUMNS


def build_brand_summary(archive: Archive, keys: Sequence[ObjectKey], filters: Filters) -> BrandSummary | None:
    """Summarise the objects `keys`, or else all watched and named ones. Return None if there are none."""
    object_ids = [archive.object(key).id for key in keys] or None
    if not (totals := archive.timeline(object_ids, by="object", **filters)):
        return None
    by_object: dict[int, dict[str | None, ScreenTime]] = defaultdict(dict)
    for row in archive.timeline(object_ids, by="recording", **filters):
        by_object[row.object][row.recording] = row
    brands = parallel_map(
        lambda total: _build_brand_row(archive, total, by_object.get(total.object, {}), filters),
        sorted(totals, key=lambda total: (-total.seconds, -total.exposures)),
    )
    recordings = {recording for rows in by_object.values() for recording in rows}
    return BrandSummary(list(brands), sorted(recordings, key=lambda recording: (recording is None, recording or "")))


def _build_brand_row(
    archive: Archive, total: ScreenTime, by_recording: dict[str | None, ScreenTime], filters: Filters
) -> BrandRow:
    brand, artwork = archive.object(total.object), read_artwork(archive, total.object)
    if artwork is None and brand.picture is not None and not archive.settings.scenes_only:
        artwork = archive.crop(brand.picture, brand.box, side=_IMAGE_SIDE, seek=False)
    queue = archive.review(total.object, **filters) if brand.watched else []
    near_misses = [row for row in queue if row.origin == "candidate"]
    return BrandRow(
        total,
        by_recording,
        None if artwork is None else encode_data_url(shrink_to_fit(artwork, _IMAGE_SIDE)),
        brand.designs,
        len(near_misses),
        [_render_near_miss(archive, row) for row in near_misses[:_MAX_NEAR_MISS_CROPS]],
    )


def _render_near_miss(archive: Archive, row: Instance) -> tuple[str, str]:
    pixels = archive.crop(row.picture, row.box, shape=2, side=_IMAGE_SIDE, seek=False)
    offset = "" if row.start is None else f" {format_offset(row.start)}"
    return encode_data_url(pixels), f"{row.confidence:.2f} · {row.recording or Path(row.path).name}{offset}"
