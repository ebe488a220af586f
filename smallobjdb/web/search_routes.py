"""Routes that search: by a stored picture, an object, an earlier upload, or a file in the request itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import anyio
from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import BaseModel

from smallobjdb.analytics.records import Object
from smallobjdb.api.clips import MIN_REPEAT_SECONDS, Airing, Repeat
from smallobjdb.api.scenes import MIN_CONFIDENCE, Similar
from smallobjdb.exports import findings, search_report
from smallobjdb.media.drawing import shrink_to_fit
from smallobjdb.records import PictureLocation, QueryHit
from smallobjdb.threads import get_thread_count
from smallobjdb.web import downloads
from smallobjdb.web.downloads import ExportFormat
from smallobjdb.web.parameters import (
    BoxParameter,
    FrameIds,
    Id,
    Name,
    OptionalId,
    RequestFilters,
    SecondsParameter,
    ServedArchive,
    SideParameter,
    WritableArchive,
    as_box,
)
from smallobjdb.web.responses import (
    JPEG_ROUTE_OPTIONS,
    AsciiJsonResponse,
    BoxField,
    Pagination,
    build_page_model,
    build_row_model,
    create_jpeg_response,
)
from smallobjdb.web.uploads import (
    FILE_BODY,
    CachedUploads,
    UploadBody,
    decode_still,
    is_clip,
    require_picture,
    write_temporary_clip,
)

router = APIRouter(tags=["search"])

UploadId = Annotated[str | None, Query(description="From POST /api/uploads.")]
MinConfidence = Annotated[float | None, Query(ge=0, le=1)]


class Upload(BaseModel):
    upload: str
    kind: Literal["picture", "clip"]
    width: int
    height: int


class WatchRequest(BaseModel):
    name: Name
    picture: Id | None = None
    upload: str | None = None
    box: BoxField | None = None
    replace: bool = False


@dataclass
class _PictureSearch:
    """The parameters common to all picture searches."""

    request: Request
    archive: ServedArchive
    paging: Pagination
    filters: RequestFilters
    frame_ids: FrameIds
    min_confidence: MinConfidence = None
    each_picture: bool = False
    sort: Literal["confidence", "time"] = "confidence"
    format: ExportFormat = None

    async def run(
        self, record_type: type[PictureLocation], image: bytes | None, *, expand: bool = True, **subject: Any
    ) -> Response:
        """Run the search. `subject` contains any of `picture`, `object` and `box`."""
        return await _run_in_worker_thread(
            self.request, lambda: self._build_response(record_type, image and require_picture(image), expand, subject)
        )

    def _build_response(
        self, record_type: type[PictureLocation], image: bytes | None, expand: bool, subject: dict[str, Any]
    ) -> Response:
        archive, needs_all_rows = self.archive, self.format or self.sort == "time" or self.frame_ids is not None
        options: dict[str, Any] = {
            "limit": None if needs_all_rows else self.paging.required_row_count,
            **subject,
            **self.filters,
        }
        options |= {"min_confidence": self.min_confidence, "each_picture": self.each_picture}
        rows: list[Any] = (
            archive.query(image, expand=expand, **options)
            if record_type is QueryHit
            else archive.similar(image, **options)
        )
        if self.frame_ids is not None:
            rows = [row for row in rows if row.picture in self.frame_ids]
        if self.sort == "time":
            rows = sorted(rows, key=findings.get_time_sort_key)
        if self.format == "report":
            search = search_report.CompletedSearch(rows, image, min_confidence=self.min_confidence, **subject)
            page = search_report.render_search_report(
                archive, [search_report.build_search_section(archive, search, record_type)], self.filters
            )
            return downloads.create_text_response(archive, "hits.html", page)
        if self.format:
            return downloads.create_export_response(
                archive, "hits", findings.collect_search_findings(archive, "Query", record_type, rows), self.format
            )
        return self.paging.paginate(rows)


@dataclass
class _ClipSearch:
    """The parameters common to all clip searches."""

    request: Request
    archive: ServedArchive
    paging: Pagination
    filters: RequestFilters
    min_confidence: Annotated[float, Query(ge=0, le=1)] = MIN_CONFIDENCE
    start: SecondsParameter = None
    end: SecondsParameter = None
    name: Annotated[str, Query(max_length=1000, description="The clip's name in a download.")] = "Clip"
    format: ExportFormat = None

    async def run(self, clip: bytes) -> Response:
        return await _run_in_worker_thread(self.request, lambda: self._build_response(clip))

    def _build_response(self, clip: bytes) -> Response:
        archive, min_confidence = self.archive, self.min_confidence
        with write_temporary_clip(clip) as path:
            rows = archive.airings(path, start=self.start, end=self.end, min_confidence=min_confidence, **self.filters)
            if self.format == "report":
                answer = search_report.build_clip_section(archive, path, self.name, rows, min_confidence)
                return downloads.create_text_response(
                    archive, "airings.html", search_report.render_search_report(archive, [answer], self.filters)
                )
        if self.format:
            return downloads.create_export_response(
                archive, "airings", findings.collect_search_findings(archive, self.name, Airing, rows), self.format
            )
        return self.paging.paginate(rows)


PictureSearch = Annotated[_PictureSearch, Depends()]
ClipSearch = Annotated[_ClipSearch, Depends()]


async def _run_in_worker_thread[R](request: Request, task: Callable[[], R]) -> R:
    """Run at most one task per core. More would add memory and delay other requests, with no gain in throughput."""
    state = request.app.state
    if not hasattr(state, "search_limiter"):
        state.search_limiter = anyio.CapacityLimiter(get_thread_count())
    return await anyio.to_thread.run_sync(task, limiter=state.search_limiter)


@router.get("/query", response_model=build_page_model(QueryHit), name="query")
async def search_regions(
    search: PictureSearch,
    uploads: CachedUploads,
    box: BoxParameter,
    picture: OptionalId = None,
    object: OptionalId = None,
    upload: UploadId = None,
    expand: bool = True,
) -> Response:
    """Find a stored picture, an object or an upload, or a box in a picture."""
    content = None if upload is None else uploads.get(upload)
    return await search.run(QueryHit, content, box=box, picture=picture, object=object, expand=expand)


@router.post("/query", response_model=build_page_model(QueryHit), openapi_extra=FILE_BODY, name="query_by_picture")
async def search_regions_by_body(
    search: PictureSearch, content: UploadBody, box: BoxParameter, expand: bool = True
) -> Response:
    """Find the picture in the request's body, or a box in it."""
    return await search.run(QueryHit, content, box=box, expand=expand)


@router.get("/similar", response_model=build_page_model(Similar), name="similar")
async def search_scenes(
    search: PictureSearch, uploads: CachedUploads, picture: OptionalId = None, upload: UploadId = None
) -> Response:
    """Find the same scene as a stored picture or an upload, and its edited copies."""
    return await search.run(Similar, None if upload is None else uploads.get(upload), picture=picture)


@router.post("/similar", response_model=build_page_model(Similar), openapi_extra=FILE_BODY, name="similar_by_picture")
async def search_scenes_by_body(search: PictureSearch, content: UploadBody) -> Response:
    """Find the same scene as the picture in the request's body."""
    return await search.run(Similar, content)


@router.get("/airings", response_model=build_page_model(Airing), name="airings")
async def search_airings(search: ClipSearch, uploads: CachedUploads, upload: str) -> Response:
    """Find every airing of an uploaded clip, or of its part from `start` to `end`, in the order of time."""
    return await search.run(uploads.get(upload))


@router.post("/airings", response_model=build_page_model(Airing), openapi_extra=FILE_BODY, name="airings_by_clip")
async def search_airings_by_body(search: ClipSearch, content: UploadBody) -> Response:
    """Find every airing of the clip in the request's body."""
    return await search.run(content)


@router.get("/repeats", response_model=build_page_model(Repeat), name="repeats")
def list_repeats(
    archive: ServedArchive,
    paging: Pagination,
    filters: RequestFilters,
    repeat: OptionalId = None,
    min_seconds: Annotated[float, Query(ge=0, allow_inf_nan=False)] = MIN_REPEAT_SECONDS,
    format: ExportFormat = None,
) -> Response:
    """Each airing of all footage that is shown more than once, or of one `repeat`. The most aired come first."""
    rows = archive.repeats(repeat=repeat, min_seconds=min_seconds, **paging.get_window(format), **filters)
    if format == "report":
        return downloads.create_text_response(
            archive, "repeats.html", search_report.render_repeats_report(archive, rows, filters)
        )
    return (
        downloads.create_export_response(archive, "repeats", findings.collect_repeat_findings(archive, rows), format)
        if format
        else paging.paginate_window(rows)
    )


@router.post("/watch", response_model=build_row_model(Object), name="watch")
async def watch_object(
    request: Request, archive: WritableArchive, uploads: CachedUploads, body: WatchRequest
) -> AsciiJsonResponse:
    """Make a box in a picture, or an uploaded clip, an object that is found in the past and in every later ingest.

    Under a name that is watched already it adds a design, unless `replace` is set.
    """
    content = None if body.upload is None else uploads.get(body.upload)
    options: dict[str, Any] = {"picture": body.picture, "box": as_box(body.box), "replace": body.replace}

    def create_watch() -> Object:
        if content is None or not is_clip(content):
            return archive.watch(content, name=body.name, **options)
        with write_temporary_clip(content) as path:
            return archive.watch(path, name=body.name, picture=body.picture, replace=body.replace)

    return AsciiJsonResponse((await _run_in_worker_thread(request, create_watch)).as_row())


@router.post("/uploads", openapi_extra=FILE_BODY, name="upload")
async def create_upload(request: Request, uploads: CachedUploads, content: UploadBody) -> Upload:
    """Cache a picture or a clip in memory for later searches. It is not added to the store."""
    properties = await _run_in_worker_thread(request, lambda: _describe_upload(content))
    return Upload(upload=uploads.add(content), **properties)


@router.get("/uploads/{upload}", name="uploaded")
async def get_upload(request: Request, uploads: CachedUploads, upload: str) -> Upload:
    """An upload's kind, and its size as displayed."""
    return Upload(upload=upload, **await _run_in_worker_thread(request, lambda: _describe_upload(uploads.get(upload))))


@router.get("/uploads/{upload}/image", **JPEG_ROUTE_OPTIONS, name="uploaded_image")
async def render_upload(request: Request, uploads: CachedUploads, upload: str, side: SideParameter = 1280) -> Response:
    """An uploaded picture, or a frame of a clip, upright, as a JPEG."""
    return await _run_in_worker_thread(
        request, lambda: create_jpeg_response(shrink_to_fit(decode_still(uploads.get(upload), side).rgb, side))
    )


def _describe_upload(data: bytes) -> dict[str, Any]:
    still = decode_still(data, 64)
    return {"kind": "clip" if is_clip(data) else "picture", "width": still.width, "height": still.height}
