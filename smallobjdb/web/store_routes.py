"""Routes that describe the store and its sources."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel

from smallobjdb.analytics.holdings import Holding
from smallobjdb.exports.exporter import get_available_formats
from smallobjdb.records import FailedSource, ListedSource, StoreInfo
from smallobjdb.web import downloads
from smallobjdb.web.downloads import TableFormat
from smallobjdb.web.parameters import RequestFilters, ServedArchive
from smallobjdb.web.responses import AsciiJsonResponse, Pagination, build_page_model, build_row_model

router = APIRouter(tags=["store"])


class ServerState(BaseModel):
    store: str
    writable: bool
    scenes_only: bool
    partial: bool
    channels: list[str]
    formats: list[str]


@router.get("/server", response_model=ServerState, name="server")
def get_server_state(archive: ServedArchive) -> AsciiJsonResponse:
    """The store's name and channels, the available export formats, and whether it is writable and fully reachable."""
    store_info = archive.info()
    state = {
        "writable": archive.writable,
        "scenes_only": store_info.settings["scenes_only"],
        "partial": store_info.partial,
    }
    return AsciiJsonResponse(
        {"store": archive.path.name, **state, "channels": archive.channels(), "formats": get_available_formats()}
    )


@router.get("/info", response_model=build_row_model(StoreInfo), name="info")
def get_info(archive: ServedArchive) -> AsciiJsonResponse:
    """The store's counts and settings."""
    return AsciiJsonResponse(archive.info().as_row())


@router.get("/holdings", response_model=build_page_model(Holding), name="holdings")
def list_holdings(
    archive: ServedArchive, paging: Pagination, filters: RequestFilters, format: TableFormat = None
) -> Response:
    """What has been ingested for each day and channel, the latest day first."""
    rows = sorted(archive.holdings(**filters), key=lambda holding: holding.day or "", reverse=True)
    return downloads.create_records_response(archive, "holdings", Holding, rows) if format else paging.paginate(rows)


@router.get("/list", response_model=build_page_model(ListedSource), name="sources")
def list_sources(
    archive: ServedArchive, paging: Pagination, filters: RequestFilters, format: TableFormat = None
) -> Response:
    """List every ingested file."""
    rows = archive.sources(**filters)
    return downloads.create_records_response(archive, "files", ListedSource, rows) if format else paging.paginate(rows)


@router.get("/failures", response_model=build_page_model(FailedSource), name="failures")
def list_failures(
    archive: ServedArchive,
    paging: Pagination,
    filters: RequestFilters,
    undated: Annotated[bool, Query(description="Also those that have no time, whatever the dates.")] = False,
    partial: Annotated[bool, Query(description="Also the videos that were read in part.")] = False,
    format: TableFormat = None,
) -> Response:
    """The files that could not be read."""
    rows: list[FailedSource] = archive.failures(**filters)
    if undated and (filters["since"] or filters["until"]):
        rows = rows + [
            row for row in archive.failures(channel=filters["channel"], where=filters["where"]) if not row.time
        ]
    if partial:
        rows = rows + archive.partial_failures(**filters)
    return (
        downloads.create_records_response(archive, "failures", FailedSource, rows) if format else paging.paginate(rows)
    )
