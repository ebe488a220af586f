"""Response types: paginated JSON records and JPEG images."""

import functools
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Any, get_type_hints

import xxhash
from fastapi import Depends, Query, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field, FiniteFloat, create_model

from smallobjdb.api import Archive
from smallobjdb.boxes import Box
from smallobjdb.media.drawing import Pixels, encode_jpeg
from smallobjdb.records import Record

MAX_ROWS = 1000
BoxField = Annotated[list[FiniteFloat], Field(min_length=4, max_length=4, description="x, y, width, height")]
_SCHEMA_TYPES: dict[object, object] = {Box: BoxField, Box | None: BoxField | None}
JPEG_ROUTE_OPTIONS: dict[str, Any] = {"response_class": Response, "responses": {200: {"content": {"image/jpeg": {}}}}}


class ErrorBody(BaseModel):
    error: str


class AsciiJsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        """Encode as ASCII, so that file names with surrogate escapes can be serialised."""
        return json.dumps(content, separators=(",", ":")).encode()


@functools.cache
def build_row_model(record_type: type[Record]) -> type[BaseModel]:
    """Build the OpenAPI model of a record's row. The columns that `Object` renames are integers."""
    hints = {name: _SCHEMA_TYPES.get(hint, hint) for name, hint in get_type_hints(record_type).items()}
    columns: dict[str, Any] = {name: (hints.get(name, int), ...) for name in record_type.columns()}
    return create_model(record_type.__name__, **columns)


@functools.cache
def build_page_model(record_type: type[Record]) -> type[BaseModel]:
    rows: Any = list[build_row_model(record_type)]  # type: ignore[misc,arg-type]
    next_field = Field(description="The offset of the next page, or null on the last.")
    return create_model(f"{record_type.__name__}Page", rows=(rows, ...), next=(int | None, next_field))


@dataclass
class _Pagination:
    limit: Annotated[int, Query(ge=1, le=MAX_ROWS)] = 100
    offset: Annotated[int, Query(ge=0, lt=1 << 40)] = 0

    @property
    def required_row_count(self) -> int:
        """The number of rows needed to fill this page and detect a next one."""
        return self.offset + self.limit + 1

    def get_window(self, format: str | None) -> dict[str, Any]:
        """Return `limit` and `offset` keywords for `paginate_window`, or none if `format` requests a download."""
        return {} if format else {"limit": self.limit + 1, "offset": self.offset}

    def paginate(self, records: Iterable[Record]) -> AsciiJsonResponse:
        """Return the page from `records` that start at row 0."""
        return self.paginate_window(islice(records, self.offset, None))

    def paginate_window(self, records: Iterable[Record]) -> AsciiJsonResponse:
        """Return the page from `records` that start at `offset`."""
        page_records = list(islice(records, self.limit + 1))
        next_offset = self.offset + self.limit if len(page_records) > self.limit else None
        return AsciiJsonResponse(
            {"rows": [record.as_row() for record in page_records[: self.limit]], "next": next_offset}
        )


Pagination = Annotated[_Pagination, Depends()]


def create_list_response(records: Iterable[Record]) -> AsciiJsonResponse:
    return AsciiJsonResponse({"rows": [record.as_row() for record in records], "next": None})


def create_jpeg_response(pixels: Pixels) -> Response:
    return Response(encode_jpeg(pixels), media_type="image/jpeg")


def create_conditional_response(
    request: Request, archive: Archive, picture: int, draw: Callable[[], Pixels]
) -> Response:
    """Return the JPEG of `draw()`, or status 304 if the request's ETag matches.

    The ETag hashes the preview and not the picture id, because another store may later be served at the same URL.
    """
    if archive.settings.scenes_only:
        return create_jpeg_response(draw())
    etag = f'"{xxhash.xxh3_64_hexdigest(archive.preview(picture))}"'
    response = (
        Response(status_code=304) if request.headers.get("if-none-match") == etag else create_jpeg_response(draw())
    )
    response.headers["etag"] = etag
    return response
