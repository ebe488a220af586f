"""`report`: a self-contained HTML file with an overview of the objects, or the results of a search."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import numpy as np

from smallobjdb.analytics.records import Object
from smallobjdb.api import Archive
from smallobjdb.api.context import Filters, ObjectKey, PathLike, resolve_path
from smallobjdb.api.objects import Kinds
from smallobjdb.arguments import PageRange, check_arguments
from smallobjdb.cancellation import cancellable
from smallobjdb.errors import NotFoundError, UsageError
from smallobjdb.exports import findings, search_report
from smallobjdb.exports.brands import build_brand_summary
from smallobjdb.exports.coverage import compute_coverage
from smallobjdb.exports.exporter import check_one_subject
from smallobjdb.exports.files import ArchiveOrPath, open_archive, write_file
from smallobjdb.exports.rendering import format_offset, format_timestamp, render_template
from smallobjdb.exports.search_report import CompletedSearch as CompletedSearch
from smallobjdb.exports.timeline_charts import ChannelTimeline, TimelineAxis
from smallobjdb.media.drawing import encode_data_url
from smallobjdb.records import Hit
from smallobjdb.threads import parallel_map

DEFAULT_OBJECT_LIMIT = 100
_CROPS_PER_OBJECT = 8  # One row on a laptop screen.
_MAX_EVENTS = 6
_MIN_ASPECT, _MAX_ASPECT = 4 / 3, 2.5  # A crop's frame is wider for a wide object.
_CROP_SIDE = 200
_CONTEXT_SIDE = 320
_PICTURE_SIDE = 720


@dataclass(frozen=True)
class _CropFigure:
    image_url: str
    caption: str
    description: str


@dataclass(frozen=True)
class _ObjectPanel:
    object: Object
    context: str | None
    crops: list[_CropFigure]
    aspect_ratio: float
    timeline: ChannelTimeline
    mean_screen_fraction: float


@cancellable
@check_arguments
def report(
    store: ArchiveOrPath,
    output: PathLike | None = None,
    *,
    objects: Iterable[ObjectKey] = (),
    clip: PathLike | None = None,
    repeats: bool | Iterable[int] = False,
    brands: bool = False,
    limit: int = DEFAULT_OBJECT_LIMIT,
    kind: Kinds = None,
    **filters: Unpack[Filters],
) -> Path:
    """Write one HTML file with a row of crops and a timeline for each object, and return its path.

    It begins with the watched and named objects' totals by recording. `brands` omits all other objects, for a client.
    With `objects`, a `clip` or `repeats` (True, or their ids), it gives instead the totals and every appearance of
    each. Unless `output` is given, the file is named after the store and put in the current directory.
    """
    objects = list(objects)
    PageRange(limit)
    check_one_subject(objects or kind, clip, repeats)
    if brands and (kind or clip is not None or repeats):
        raise UsageError("`brands` cannot be combined with `kind`, `clip` or `repeats`.")
    with open_archive(store) as archive:
        if brands:
            page = _render_brand_report(archive, objects, filters)
        elif objects:
            selected_objects = [archive.object(object_id, **filters) for object_id in objects]
            sections = [
                search_report.build_object_section(archive, object, object.instances, **filters)
                for object in selected_objects
            ]
            page = search_report.render_search_report(archive, sections, filters)
        elif clip is not None:
            path = Path(resolve_path(clip))
            sections = [search_report.build_clip_section(archive, path, path.name, archive.airings(path, **filters))]
            page = search_report.render_search_report(archive, sections, filters)
        elif repeats:
            page = search_report.render_repeats_report(
                archive, findings.select_repeats(archive, repeats, 0, filters), filters, limit
            )
        else:
            page = render_overview(archive, archive.objects(kind=kind, **filters), filters, limit, with_brands=not kind)
        return write_file(f"{archive.path.stem}-report.html" if output is None else output, page)


def write_query_report(
    store: ArchiveOrPath,
    searches: CompletedSearch | Iterable[CompletedSearch],
    output: PathLike,
    **filters: Unpack[Filters],
) -> Path:
    """Write one HTML file with a section per query, and return its path. `filters` must be those of the queries."""
    with open_archive(store) as archive:
        sections = [
            search_report.build_search_section(archive, search)
            for search in ([searches] if isinstance(searches, CompletedSearch) else searches)
        ]
        return write_file(output, search_report.render_search_report(archive, sections, filters))


def render_overview(
    archive: Archive,
    objects: list[Object],
    filters: Filters,
    limit: int = DEFAULT_OBJECT_LIMIT,
    *,
    with_brands: bool = False,
) -> str:
    coverage = compute_coverage(archive, filters)
    axis = TimelineAxis(coverage.holdings)
    events = archive.events(min_channels=2, limit=_MAX_EVENTS, **filters)
    return render_template(
        "objects.html",
        archive,
        coverage=coverage,
        is_brand_report=False,
        brands=build_brand_summary(archive, (), filters) if with_brands else None,
        total=len(objects),
        rows=list(parallel_map(lambda object: _build_object_panel(archive, object, axis, filters), objects[:limit])),
        events=[(event, _render_event_url(archive, event, filters)) for event in events],
        prior=_render_prior_urls(archive, objects, filters),
    )


def _render_brand_report(archive: Archive, keys: list[ObjectKey], filters: Filters) -> str:
    if (summary := build_brand_summary(archive, keys, filters)) is None:
        raise NotFoundError("There is no watched or named object to report on; use `watch` or `name` first.")
    coverage = compute_coverage(archive, filters)
    axis = TimelineAxis(coverage.holdings)
    objects = [archive.object(brand.total.object, **filters) for brand in summary.brands if brand.total.appearances]
    return render_template(
        "objects.html",
        archive,
        coverage=coverage,
        is_brand_report=True,
        brands=summary,
        rows=list(parallel_map(lambda object: _build_object_panel(archive, object, axis, filters), objects)),
        events=[],
        prior=None,
    )


def _build_object_panel(archive: Archive, object: Object, axis: TimelineAxis, filters: Filters) -> _ObjectPanel:
    """Sample crops uniformly from the highest confidence to the lowest, so that false instances are visible too."""
    instances = archive.instances(object.id, **filters)
    timeline = axis.build_timeline(instances)
    if len(instances) < _CROPS_PER_OBJECT:
        instances = archive.instances(object.id, each_picture=True, **filters)
    indices = np.linspace(0, len(instances) - 1, min(_CROPS_PER_OBJECT, len(instances))).round().astype(int).tolist()
    aspect_ratio = round(min(max(object.box[2] / object.box[3] if object.box else 0, _MIN_ASPECT), _MAX_ASPECT), 2)
    crops = [_build_crop_figure(archive, instances[index], aspect_ratio, seek=index == 0) for index in indices]
    context_images = (
        archive.outline(picture=hit.picture, box=hit.box, side=_CONTEXT_SIDE, seek=False) for hit in instances
    )
    screen_fraction = next((total.mean_share for total in archive.timeline(object.id, by=(), **filters)), 0.0)
    return _ObjectPanel(
        object, next(map(encode_data_url, context_images), None), crops, aspect_ratio, timeline, screen_fraction
    )


def _build_crop_figure(
    archive: Archive, hit: Hit, aspect_ratio: float = _MIN_ASPECT, *, seek: bool = False
) -> _CropFigure:
    name, timestamp = Path(hit.path).name, format_timestamp(hit.time) if hit.time else None
    offset = None if hit.start is None else f"at {format_offset(hit.start)}"
    description = " · ".join(filter(None, [name, offset, hit.channel, timestamp, f"confidence {hit.confidence:.2f}"]))
    caption = f"{hit.channel} {hit.time:%b %d}" if hit.channel and hit.time else name
    pixels = archive.crop(hit.picture, hit.box, shape=aspect_ratio, side=_CROP_SIDE, seek=seek)
    return _CropFigure(encode_data_url(pixels), caption, description)


def _render_event_url(archive: Archive, event: Object, filters: Filters) -> str:
    return _build_crop_figure(archive, archive.instances(event.id, limit=1, **filters)[0], seek=True).image_url


def _render_prior_urls(archive: Archive, objects: list[Object], filters: Filters) -> tuple[str, str] | None:
    """Return data URLs of a picture and its prior's heat map. Prefer a picture that contains the first object."""
    first = archive.instances(objects[0].id, limit=1, **filters) if objects else []
    rows = first or archive.pictures(limit=1, **filters)
    if not rows or archive.settings.scenes_only:
        return None
    picture = rows[0].picture
    return encode_data_url(archive.crop(picture, side=_PICTURE_SIDE)), encode_data_url(
        archive.heat_map(picture, side=_PICTURE_SIDE)
    )
