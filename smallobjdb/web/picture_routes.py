"""Routes for stored pictures. They select a picture by id, never by path."""

from typing import Annotated, cast

from fastapi import APIRouter, Query, Request, Response

from smallobjdb.analytics.records import Instance, Weight
from smallobjdb.api.objects import Kinds
from smallobjdb.api.pictures import Picture
from smallobjdb.web import downloads
from smallobjdb.web.downloads import TableFormat
from smallobjdb.web.parameters import (
    BoxParameter,
    KindsParameter,
    RequestFilters,
    ResolvedPicture,
    SecondsParameter,
    ServedArchive,
    SideParameter,
)
from smallobjdb.web.responses import (
    JPEG_ROUTE_OPTIONS,
    AsciiJsonResponse,
    Pagination,
    build_page_model,
    build_row_model,
    create_conditional_response,
    create_jpeg_response,
    create_list_response,
)

router = APIRouter(tags=["pictures"])

# A video is decoded only for `side` values of at least this, because a page requests dozens of smaller images.
_MIN_SEEKING_SIDE = 640
Seek = Annotated[bool, Query(description="Open a video for more detail than its preview has.")]


@router.get("/pictures", response_model=build_page_model(Picture), name="pictures")
def list_pictures(
    archive: ServedArchive, paging: Pagination, filters: RequestFilters, format: TableFormat = None
) -> Response:
    """List the selected pictures in reverse order of ingest."""
    rows = archive.pictures(**paging.get_window(format), **filters)
    return (
        downloads.create_records_response(archive, "pictures", Picture, rows)
        if format
        else paging.paginate_window(rows)
    )


@router.get("/pictures/{picture}", response_model=build_row_model(Picture), name="picture")
def get_picture(stored_picture: ResolvedPicture) -> AsciiJsonResponse:
    """Get a picture's source, time and size."""
    return AsciiJsonResponse(stored_picture.as_row())


@router.get("/pictures/{picture}/image", **JPEG_ROUTE_OPTIONS, name="picture_image")
def render_picture(
    request: Request,
    archive: ServedArchive,
    stored_picture: ResolvedPicture,
    box: BoxParameter,
    side: SideParameter = 1280,
    seek: Seek = True,
) -> Response:
    """Render the whole picture as a JPEG, with `box` highlighted."""
    return create_conditional_response(
        request,
        archive,
        stored_picture.picture,
        lambda: archive.outline(
            picture=stored_picture.picture, box=box, side=side, seek=seek and side >= _MIN_SEEKING_SIDE
        ),
    )


@router.get("/pictures/{picture}/crop", **JPEG_ROUTE_OPTIONS, name="crop")
def render_crop(
    request: Request,
    archive: ServedArchive,
    stored_picture: ResolvedPicture,
    box: BoxParameter,
    side: SideParameter = 320,
    shape: Annotated[float | None, Query(ge=0.25, le=4, description="Make a tile: width over height.")] = None,
    seek: Seek = True,
) -> Response:
    """A box as a JPEG: from the original file while that is unchanged, and otherwise from the preview."""
    return create_conditional_response(
        request,
        archive,
        stored_picture.picture,
        lambda: archive.crop(stored_picture.picture, box, shape=shape, side=side, seek=seek),
    )


@router.get("/pictures/{picture}/heat", **JPEG_ROUTE_OPTIONS, name="heat_map")
def render_heat_map(archive: ServedArchive, stored_picture: ResolvedPicture, side: SideParameter = 1280) -> Response:
    """The prior as a heat map over the picture."""
    return create_jpeg_response(archive.heat_map(stored_picture.picture, side=side))


@router.get("/pictures/{picture}/prior", response_model=build_page_model(Weight), name="prior")
def list_prior_weights(
    archive: ServedArchive, stored_picture: ResolvedPicture, paging: Pagination
) -> AsciiJsonResponse:
    """List each feature's position and prior score."""
    return paging.paginate(archive.prior(stored_picture.picture))


@router.get("/pictures/{picture}/objects", response_model=build_page_model(Instance), name="objects_in")
def list_picture_instances(
    archive: ServedArchive, stored_picture: ResolvedPicture, paging: Pagination, kind: KindsParameter = None
) -> AsciiJsonResponse:
    """The instances in a picture."""
    return paging.paginate(archive.objects_in(stored_picture.picture, kind=cast("Kinds", kind)))


@router.get("/pictures/{picture}/around", response_model=build_page_model(Picture), name="around")
def list_neighbours(
    archive: ServedArchive,
    stored_picture: ResolvedPicture,
    count: Annotated[int, Query(ge=0, le=100)] = 4,
    end: SecondsParameter = None,
) -> AsciiJsonResponse:
    """List a picture and `count` frames on each side, continuing into its channel's adjacent recordings.

    With `end`, the following frames are those after that second. A photo's neighbours are adjacent in ingest order.
    """
    return create_list_response(archive.around(stored_picture.picture, count, end=end))


@router.get("/pictures/{picture}/frames", response_model=build_page_model(Picture), name="frames")
def list_frames(
    archive: ServedArchive,
    stored_picture: ResolvedPicture,
    paging: Pagination,
    start: SecondsParameter = None,
    end: SecondsParameter = None,
) -> AsciiJsonResponse:
    """List the stored frames of a picture's recording from `start` to `end`, in time order."""
    return paging.paginate_window(
        archive.frames(stored_picture.picture, start=start, end=end, **paging.get_window(None))
    )
