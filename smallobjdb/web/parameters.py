"""Route parameters and dependencies: the archive, filters, boxes and resolved ids."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

from fastapi import Depends, HTTPException, Path, Query, Request
from pydantic import Field

from smallobjdb.analytics.records import Object
from smallobjdb.api import Archive
from smallobjdb.api.context import Filters
from smallobjdb.api.pictures import Picture
from smallobjdb.boxes import Box
from smallobjdb.errors import Error, NotFoundError
from smallobjdb.web.error_messages import rewrite_error_message

ID_LIMIT = 1 << 53  # JavaScript represents every smaller integer exactly.
_NUMBER_PATTERN = r"-?[0-9]{1,7}(\.[0-9]{1,20})?"

Id = Annotated[int, Field(ge=0, lt=ID_LIMIT)]
OptionalId = Annotated[int | None, Query(ge=0, lt=ID_LIMIT)]
Name = Annotated[str, Field(max_length=1000)]
FractionParameter = Annotated[float, Query(ge=0, le=1)]
SecondsParameter = Annotated[float | None, Query(ge=0, le=1e9, description="Seconds from the start of the video.")]


async def _get_archive(request: Request) -> Archive:
    return request.app.state.archive


ServedArchive = Annotated[Archive, Depends(_get_archive)]


async def _get_writable_archive(archive: ServedArchive) -> Archive:
    if not archive.writable:
        raise HTTPException(403, "This server is read-only.")
    return archive


WritableArchive = Annotated[Archive, Depends(_get_writable_archive)]


async def _parse_filters(
    channel: Annotated[list[str] | None, Query(description="Only these channels.")] = None,
    since: Annotated[str | None, Query(description="Only from this ISO date or time on.")] = None,
    until: Annotated[str | None, Query(description="Only before this ISO date or time.")] = None,
    where: Annotated[list[str] | None, Query(description="Only with all of these fields, each NAME=VALUE.")] = None,
) -> Filters:
    fields = dict(pair.partition("=")[::2] for pair in where or ())
    if not all("=" in pair for pair in where or ()) or len(fields) < len(set(where or ())):
        raise HTTPException(422, "Each `where` must be NAME=VALUE, with one value for each name.")
    return {"channel": channel, "since": since, "until": until, "where": fields}


RequestFilters = Annotated[Filters, Depends(_parse_filters)]


async def _parse_box(
    box: Annotated[
        str | None,
        Query(
            pattern=rf"^{_NUMBER_PATTERN}(,{_NUMBER_PATTERN}){{3}}$",
            description="X,Y,WIDTH,HEIGHT in the picture as displayed.",
        ),
    ] = None,
) -> Box | None:
    return as_box(box and box.split(","))


def as_box(numbers: Sequence[float | str] | None) -> Box | None:
    if not numbers:
        return None
    x, y, width, height = map(float, numbers)
    return x, y, width, height


BoxParameter = Annotated[Box | None, Depends(_parse_box)]
SideParameter = Annotated[int, Query(ge=16, le=2048, description="The maximum length of the longer side, in pixels.")]
KindsParameter = Annotated[list[str] | None, Query(description="object, overlay, text, scenery, scene or all.")]


@contextmanager
def _convert_error_to_404(archive: Archive) -> Iterator[None]:
    try:
        yield
    except Error as error:
        if type(error) not in (Error, NotFoundError):
            raise
        raise HTTPException(404, rewrite_error_message(error, archive.path)) from None


def _resolve_object(archive: ServedArchive, object: Annotated[int, Path(ge=0, lt=ID_LIMIT)]) -> Object:
    with _convert_error_to_404(archive):
        return archive.object(object)


def _resolve_picture(archive: ServedArchive, picture: Annotated[int, Path(ge=0, lt=ID_LIMIT)]) -> Picture:
    with _convert_error_to_404(archive):
        return archive.picture(picture)


ResolvedObject = Annotated[Object, Depends(_resolve_object)]
ResolvedPicture = Annotated[Picture, Depends(_resolve_picture)]


def _select_frames(
    archive: ServedArchive,
    frames_of: Annotated[
        int | None,
        Query(ge=0, lt=ID_LIMIT, description="Only rows in this picture's recording, from `start` to `end`."),
    ] = None,
    start: SecondsParameter = None,
    end: SecondsParameter = None,
) -> set[int] | None:
    return None if frames_of is None else {frame.picture for frame in archive.frames(frames_of, start=start, end=end)}


FrameIds = Annotated[set[int] | None, Depends(_select_frames)]
