"""Routes that list objects, their instances and their totals."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, cast

from fastapi import APIRouter, Depends, HTTPException, Query, Response

from smallobjdb.analytics.records import Instance, Object, ScreenTime
from smallobjdb.analytics.timeline_totals import BUILT_IN_GROUPS, validate_groups
from smallobjdb.api.objects import Kinds
from smallobjdb.exports import findings, reports, search_report
from smallobjdb.exports.artwork import read_artwork
from smallobjdb.exports.timeline_charts import ChannelTimeline, TimelineAxis
from smallobjdb.web import downloads
from smallobjdb.web.downloads import ExportFormat, OverviewFormat, TableFormat
from smallobjdb.web.parameters import (
    FractionParameter,
    FrameIds,
    KindsParameter,
    OptionalId,
    RequestFilters,
    ResolvedObject,
    ServedArchive,
)
from smallobjdb.web.responses import (
    JPEG_ROUTE_OPTIONS,
    AsciiJsonResponse,
    Pagination,
    build_page_model,
    build_row_model,
    create_jpeg_response,
    create_list_response,
)

router = APIRouter(tags=["objects"])

NameFilter = Annotated[
    str | None, Query(description="Only those whose name or suggested name contains all of these words.")
]
Grouping = Annotated[str, Query(description="Any of day, channel, recording, hour, week, month, object and fields.")]


async def _parse_hidden(
    hidden: Annotated[bool, Query(description="Include hidden objects.")] = False,
    only_hidden: Annotated[bool, Query(description="List only hidden objects.")] = False,
) -> bool | Literal["only"]:
    return "only" if only_hidden else hidden


@dataclass
class _ThresholdParameters:
    min_seconds: Annotated[float, Query(ge=0, allow_inf_nan=False)] = 0.0
    min_share: FractionParameter = 0.0
    min_confidence: FractionParameter = 0.0


HiddenFilter = Annotated[Any, Depends(_parse_hidden)]
Thresholds = Annotated[_ThresholdParameters, Depends()]


@router.get("/objects", response_model=build_page_model(Object), name="objects")
def list_objects(
    archive: ServedArchive,
    paging: Pagination,
    filters: RequestFilters,
    hidden: HiddenFilter,
    kind: KindsParameter = None,
    name: NameFilter = None,
    sort: Literal["score", "name", "instances", "appearances", "seconds", "first", "last", "event_score"] = "score",
    format: OverviewFormat = None,
) -> Response:
    """List the objects in the selected pictures, with counts over those pictures: watched first, then by `sort`."""
    rows = archive.objects(
        kind=cast("Kinds", kind), hidden=hidden, name=name, sort=sort, **paging.get_window(format), **filters
    )
    if format == "report":
        page = reports.render_overview(archive, rows, filters, with_brands=not (kind or name or hidden))
        return downloads.create_text_response(archive, "objects.html", page)
    return (
        downloads.create_records_response(archive, "objects", Object, rows) if format else paging.paginate_window(rows)
    )


@router.get("/events", response_model=build_page_model(Object), name="events")
def list_events(
    archive: ServedArchive,
    paging: Pagination,
    filters: RequestFilters,
    hidden: HiddenFilter,
    size: Literal["small", "medium", "large"] | None = None,
    min_channels: Annotated[int, Query(ge=1, le=1 << 20)] = 1,
    all_channels: Annotated[bool, Query(description="Count over every channel what a selected one shows.")] = False,
    name: NameFilter = None,
    format: OverviewFormat = None,
) -> Response:
    """List objects and repeated scenes by event score, which is highest for many channels in few days."""
    window = paging.get_window(format)
    rows = archive.events(
        size=size, min_channels=min_channels, all_channels=all_channels, hidden=hidden, name=name, **window, **filters
    )
    if format == "report":
        return downloads.create_text_response(archive, "events.html", reports.render_overview(archive, rows, filters))
    return (
        downloads.create_records_response(archive, "events", Object, rows) if format else paging.paginate_window(rows)
    )


@router.get("/objects/{object}", response_model=build_row_model(Object), name="object")
def get_object(archive: ServedArchive, stored_object: ResolvedObject, filters: RequestFilters) -> AsciiJsonResponse:
    """Get one object, with counts over the selected pictures. A merged id resolves to its parent."""
    return AsciiJsonResponse(archive.object(stored_object.id, **filters).as_row())


@router.get("/objects/{object}/parts", response_model=build_page_model(Object), name="parts")
def list_parts(archive: ServedArchive, stored_object: ResolvedObject) -> AsciiJsonResponse:
    """List the objects that were merged into this one, each with its unmerged name, counts and crop."""
    return create_list_response(archive.parts(stored_object.id))


@router.get("/objects/{object}/artwork", **JPEG_ROUTE_OPTIONS, name="artwork")
def render_artwork(archive: ServedArchive, stored_object: ResolvedObject) -> Response:
    """Render the object's first design, or else its first retained exemplar, as a JPEG."""
    if (pixels := read_artwork(archive, stored_object.id)) is None:
        raise HTTPException(404, f"Object {stored_object.id} has no stored design or exemplar.")
    return create_jpeg_response(pixels)


@router.get("/objects/{object}/instances", response_model=build_page_model(Instance), name="instances")
def list_instances(
    archive: ServedArchive,
    stored_object: ResolvedObject,
    paging: Pagination,
    filters: RequestFilters,
    thresholds: Thresholds,
    frame_ids: FrameIds,
    each_picture: bool = False,
    rejected: Annotated[bool, Query(description="Instead, the rejected ones and their look-alikes.")] = False,
    sort: Literal["confidence", "time"] = "confidence",
    format: ExportFormat = None,
) -> Response:
    """List an object's instances in the order of `sort`."""
    selection, name = {**vars(thresholds), **filters}, f"object-{stored_object.id}"
    if format == "report":
        rows: list[Instance] = archive.instances(stored_object.id, rejected=rejected, **selection)
        answer = search_report.build_object_section(archive, stored_object, rows, **selection)
        if rejected:
            name = f"{name}-rejected"
            description = f"Rejected for object {stored_object.id}, or ruled out as look-alikes."
            description += " These rows do not count in its totals."
            answer = replace(answer, description=description, noun=f"rejected {answer.noun}", mean_screen_fractions={})
        return downloads.create_text_response(
            archive, f"{name}.html", search_report.render_search_report(archive, [answer], filters)
        )
    each_picture = each_picture or format == "coco"  # A COCO annotation belongs to one image.
    window = paging.get_window(format) if frame_ids is None else {}
    rows = archive.instances(
        stored_object.id, each_picture=each_picture, rejected=rejected, sort=sort, **window, **selection
    )
    if frame_ids is not None:
        rows = [row for row in rows if row.picture in frame_ids]
    if format is None:
        return paging.paginate_window(rows) if window else paging.paginate(rows)
    return downloads.create_export_response(
        archive,
        name,
        findings.collect_object_findings(archive, [stored_object], rows, thresholds.min_confidence),
        format,
    )


@router.get("/objects/{object}/timeline", response_model=build_page_model(ScreenTime), name="timeline")
def get_object_timeline(
    archive: ServedArchive,
    stored_object: ResolvedObject,
    paging: Pagination,
    filters: RequestFilters,
    thresholds: Thresholds,
    by: Grouping = "day,channel",
    format: TableFormat = None,
) -> Response:
    """An object's appearances, seconds and share of screen, by day and channel unless `by` says otherwise."""
    return get_timeline(archive, paging, filters, thresholds, stored_object.id, by, format)


@router.get("/timeline", response_model=build_page_model(ScreenTime), name="exposure")
def get_timeline(
    archive: ServedArchive,
    paging: Pagination,
    filters: RequestFilters,
    thresholds: Thresholds,
    object: OptionalId = None,
    by: Grouping = "day,channel",
    format: TableFormat = None,
) -> Response:
    """The appearances, seconds and share of screen of each watched or named object, or of one `object`."""
    rows = archive.timeline(object, by=by, **vars(thresholds), **paging.get_window(format), **filters)
    columns = ScreenTime.columns_with(name for name in validate_groups(by) if name not in BUILT_IN_GROUPS)
    return downloads.create_csv_response(archive, "timeline", columns, rows) if format else paging.paginate_window(rows)


@router.get("/objects/{object}/lanes", response_model=build_row_model(ChannelTimeline), name="lanes")
def get_lanes(archive: ServedArchive, stored_object: ResolvedObject, filters: RequestFilters) -> AsciiJsonResponse:
    """Get an object's timeline for drawing: per channel, spans as fractions of the store's time range."""
    return AsciiJsonResponse(
        TimelineAxis(archive.holdings(**filters))
        .build_timeline(archive.instances(stored_object.id, **filters))
        .as_row()
    )


@router.get("/review", response_model=build_page_model(Instance), name="review")
def list_review_queue(
    archive: ServedArchive,
    paging: Pagination,
    filters: RequestFilters,
    object: OptionalId = None,
    kind: KindsParameter = None,
    format: TableFormat = None,
) -> Response:
    """List the near misses of one `object` or of all, and then the unreviewed appearances by ascending confidence."""
    rows = archive.review(object, kind=cast("Kinds", kind), **paging.get_window(format), **filters)
    return (
        downloads.create_records_response(archive, "review", Instance, rows) if format else paging.paginate_window(rows)
    )
