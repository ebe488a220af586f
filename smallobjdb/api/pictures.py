"""Read access to stored pictures: locations, pixels, adjacent frames and daily holdings."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from numpy.typing import NDArray

from smallobjdb.analytics.holdings import Holding, compute_holdings, get_channel_names
from smallobjdb.analytics.locations import locate_picture
from smallobjdb.api.context import ArchiveContext, Filters, Image, operation
from smallobjdb.api.mining import compute_prior
from smallobjdb.api.results import Results
from smallobjdb.arguments import PageRange
from smallobjdb.boxes import Box, pad_box
from smallobjdb.errors import UsageError
from smallobjdb.records import FailedSource, PictureLocation, SourceKind, to_datetime
from smallobjdb.shards.view import View
from smallobjdb.storage.filters import PictureFilter
from smallobjdb.storage.ids import to_local_id
from smallobjdb.storage.pictures import compute_durations
from smallobjdb.storage.snapshot import Snapshot

if TYPE_CHECKING:
    from smallobjdb.api.originals import Original

_TILE_MARGIN = 0.1  # The padding of a tile, as a fraction of the box's shorter side. It keeps the outline visible.
_ROUNDING_SECONDS = 0.002
_MAX_FRAME_SECONDS = 2  # A frame file rarely lasts longer.


@dataclass(frozen=True)
class Picture(PictureLocation):
    kind: SourceKind
    width: int
    """As displayed."""
    height: int
    page: int | None = None
    """Counted from 1, in a TIFF that has several pages."""


@operation("picture")
def get_picture(context: ArchiveContext, picture: int) -> Picture:
    """Return a stored picture's file, channel, time, span and size."""
    with context.shards.read() as view:
        context.resolve_picture(view, None, None, picture)
        return view.mark_partial(view.call_owner_shard(picture, _build_picture_record))


@operation("pictures")
def list_pictures(
    context: ArchiveContext, *, limit: int | None = None, offset: int = 0, **filters: Unpack[Filters]
) -> Results[Picture]:
    """List the selected pictures by descending id, which in one store is newest first."""
    page, selection = PageRange(limit, offset), context.parse_filters(filters)
    with context.shards.read() as view:
        ids = view.select_pictures(selection)[::-1][page.slice]
        return Results(view.map_pictures(_build_picture_record, ids), Picture, view)


@operation("around")
def list_adjacent_pictures(
    context: ArchiveContext, picture: int, count: int = 4, *, end: float | None = None
) -> Results[Picture]:
    """List a picture and up to `count` neighbours on each side. A photo's neighbours are photos.

    At either end of a recording, the list continues into the channel's previous or next recording. If
    `picture` starts an appearance that lasts until `end` seconds, the following frames are those from `end` on.
    """
    with context.shards.read() as view:
        ids = _get_recording_ids(context, view, picture)
        index, rows = int(np.flatnonzero(ids == picture)[0]), view.pictures[ids]
        before, after = ids[:index], ids[index + 1 :]
        if end is not None and rows["recording"][0]:
            after = after[rows["start"][index + 1 :] > end - _ROUNDING_SECONDS]
        if rows["recording"][0] and min(len(before), len(after)) < count:
            channel_ids = np.concatenate(view.map_shards(_get_channel_ids, int(rows["channel"][0])))
            channel_ids = channel_ids[np.argsort(view.pictures[channel_ids]["time"], kind="stable")]
            times = view.pictures[channel_ids]["time"]
            before, after = (
                np.r_[channel_ids[times < rows["time"][0]], before],
                np.r_[after, channel_ids[times > rows["time"][-1]]],
            )
        selected_ids = np.r_[before[max(len(before) - count, 0) :], picture, after[:count]]
        return Results(view.map_pictures(_build_picture_record, selected_ids), Picture, view)


@operation("frames")
def list_frames(
    context: ArchiveContext,
    picture: int,
    *,
    start: float | None = None,
    end: float | None = None,
    limit: int | None = None,
    offset: int = 0,
) -> Results[Picture]:
    """List the stored frames of a picture's recording, in order, that are on screen from `start` to `end` seconds."""
    page = PageRange(limit, offset)
    with context.shards.read() as view:
        ids = _get_recording_ids(context, view, picture)
        rows = view.pictures[ids]
        first, last = (start or 0) + _ROUNDING_SECONDS, np.inf if end is None else end - _ROUNDING_SECONDS
        selected_ids = ids[(rows["end"] > first) & (rows["start"] < last) if rows["recording"][0] else ids == picture]
        return Results(view.map_pictures(_build_picture_record, selected_ids[page.slice]), Picture, view)


@operation("original")
def find_original(context: ArchiveContext, picture: int) -> Original | None:
    """Return a picture's source file, or None if it is missing or its content has changed."""
    from smallobjdb.api import originals

    with context.shards.read() as view:
        context.resolve_picture(view, None, None, picture)
        origin = view.call_owner_shard(picture, originals.get_picture_origin)
    return originals.locate_original(origin)


def _get_recording_ids(context: ArchiveContext, view: View, picture: int) -> NDArray[np.int64]:
    """Return the picture ids of the same recording in order, or of all photos if `picture` is one."""
    context.resolve_picture(view, None, None, picture)
    ids = np.concatenate(view.map_shards(_get_shard_recording_ids, int(view.pictures[picture]["recording"])))
    return ids[np.argsort(view.pictures[ids]["start"], kind="stable")]


@operation("preview")
def read_preview(context: ArchiveContext, picture: int) -> bytes:
    """Return the stored preview as a JPEG."""
    with context.shards.read() as view:
        context.resolve_picture(view, None, None, picture)
        return view.read_preview(picture)


@operation("crop")
def crop_picture(
    context: ArchiveContext,
    picture: int,
    box: Box | None = None,
    *,
    shape: float | None = None,
    side: int | None = None,
    seek: bool = True,
) -> NDArray[np.uint8]:
    """Return the RGB pixels of a box, or of the whole picture, at full size or downscaled to at most `side` pixels.

    They come from the original file while that is unchanged, and otherwise from the preview, which is smaller.
    Without `seek`, a video is never opened. `shape`, an aspect ratio, pads the crop to a tile with a margin.
    """
    from smallobjdb.api import originals
    from smallobjdb.media.drawing import pad_to_aspect_ratio, shrink_to_fit

    with context.shards.read() as view:
        context.resolve_picture(view, None, None, picture)
        origin = view.call_owner_shard(picture, originals.get_picture_origin)
    if shape is None:
        return originals.crop_pixels(origin, box, side, seek)
    window = box and pad_box(box, _TILE_MARGIN * min(box[2:]))
    return shrink_to_fit(pad_to_aspect_ratio(originals.crop_pixels(origin, window, side, seek), shape), side)


@operation("outline")
def draw_outline(
    context: ArchiveContext,
    image: Image | None = None,
    *,
    box: Box | None = None,
    at: float | None = None,
    picture: int | None = None,
    side: int | None = None,
    seek: bool = True,
) -> NDArray[np.uint8]:
    """Return a picture with `box` outlined. `image`, `at` and `picture` are as for `query`."""
    from smallobjdb.media.drawing import draw_box_outline, shrink_to_fit

    with context.shards.read() as view:
        source = context.resolve_picture(view, image, at, picture)
    if isinstance(source, int):
        rgb, width = crop_picture(context, source, side=side, seek=seek), get_picture(context, source).width
    else:
        rgb, width = shrink_to_fit(source.rgb, side), source.width
    return rgb if box is None else draw_box_outline(rgb, box, width)


@operation("heat_map")
def draw_heat_map(context: ArchiveContext, picture: int, *, side: int | None = None) -> NDArray[np.uint8]:
    """Return a picture overlaid with its prior, as RGB pixels."""
    from smallobjdb.media.drawing import draw_heat_map

    weights = [(weight.x, weight.y, weight.score) for weight in compute_prior(context, picture)]
    return draw_heat_map(crop_picture(context, picture, side=side), weights, get_picture(context, picture).width)


@operation("channels")
def list_channels(context: ArchiveContext, *, limit: int | None = None, offset: int = 0) -> list[str]:
    """List the names of the channels that have pictures, sorted."""
    page = PageRange(limit, offset)
    with context.shards.read() as view:
        return sorted(filter(None, get_channel_names(view, view.pictures.ids).values()))[page.slice]


@operation("partial_failures")
def list_partial_failures(
    context: ArchiveContext, *, limit: int | None = None, offset: int = 0, **filters: Unpack[Filters]
) -> Results[FailedSource]:
    """List the selected videos that were partially ingested, with the offsets and causes of their gaps."""
    page, selection = PageRange(limit, offset), context.parse_filters(filters, quiet=True)
    with context.shards.read() as view:
        rows = [row for shard_rows in view.map_shards(_list_partial_failures, selection) for row in shard_rows]
        return Results(page.paginate(sorted(rows, key=lambda row: row.path)), FailedSource, view)


@operation("holdings")
def list_holdings(
    context: ArchiveContext,
    *,
    expect: str | Iterable[str] | None = None,
    min_hours: float | None = None,
    limit: int | None = None,
    offset: int = 0,
    **filters: Unpack[Filters],
) -> Results[Holding]:
    """List the ingested material by day and channel, with the times of gaps and failures.

    Each channel in `expect` has a row for every day, which is `short` if it has nothing or less than `min_hours`.
    With `min_hours` alone, every channel with material is expected.
    """
    page, selection = PageRange(limit, offset), context.parse_filters(filters)
    if min_hours is not None and not 0 <= min_hours <= 24:
        raise UsageError(f"min_hours must be from 0 to 24, got {min_hours}.")
    expected = [expect] if isinstance(expect, str) else list(expect or ())
    if selection.channels and (excluded_channels := set(expected) - set(selection.channels)):
        raise UsageError(f"expect includes {excluded_channels.pop()!r}, which the channel filter excludes.")
    with context.shards.read() as view:
        return Results(page.paginate(compute_holdings(view, selection, expected, min_hours)), Holding, view)


def _build_picture_record(snapshot: Snapshot, picture: int) -> Picture:
    from smallobjdb.api.originals import get_page_number

    locations, row = locate_picture(snapshot, picture), snapshot.rows.get_rows(to_local_id(picture))
    source, (width, height) = snapshot.get_source(int(row["source"])), row[["width", "height"]].tolist()
    location_fields: dict[str, Any] = vars(locations[0]) | {"end": locations[-1].end}
    return Picture(
        **location_fields, kind=source.kind, width=width, height=height, page=get_page_number(source, picture)
    )


def _list_partial_failures(snapshot: Snapshot, selection: PictureFilter) -> list[FailedSource]:
    rows, zone = snapshot.rows.load_all()[snapshot.get_filter_mask(selection)], snapshot.settings.zone
    rows = rows[rows["recording"] != 0]
    # Reading the source of every frame file would be slow. One that has a single short picture is taken as a frame.
    source_ids, picture_counts = np.unique(rows["source"], return_counts=True)
    failures = []
    for source_id in np.union1d(
        source_ids[picture_counts > 1], rows["source"][compute_durations(rows) > _MAX_FRAME_SECONDS]
    ):
        source = snapshot.get_source(int(source_id))
        if gaps := [gap for gap in source.gaps if gap.kind in ("unread", "lost")]:
            cause = "Read in part. " + "; ".join(f"{gap.start:.1f} to {gap.end:.1f} s: {gap.cause}" for gap in gaps)
            channel, recording = source.get_labels(gaps[0].recording)
            start_time, ingest_time = to_datetime(source.time, zone), to_datetime(source.ingested, zone)
            failures.append(FailedSource(source.path, cause, channel, start_time, recording, source.meta, ingest_time))
    return failures


def _get_channel_ids(snapshot: Snapshot, code: int) -> NDArray[np.int64]:
    """Return the picture ids of a channel's recordings, excluding photos."""
    rows = snapshot.rows.load_all()
    return np.flatnonzero(rows["alive"] & (rows["channel"] == code) & (rows["recording"] != 0)) + snapshot.base


def _get_shard_recording_ids(snapshot: Snapshot, code: int) -> NDArray[np.int64]:
    rows = snapshot.rows.load_all()
    return np.flatnonzero(rows["alive"] & (rows["recording"] == code)) + snapshot.base
