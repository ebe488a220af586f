"""Download responses. Every list route accepts `format`, which returns all rows as a file without pagination."""

import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from typing import Annotated, BinaryIO, Literal
from urllib.parse import quote

from fastapi import Query, Response
from fastapi.responses import StreamingResponse

from smallobjdb.api import Archive
from smallobjdb.errors import Error
from smallobjdb.exports import text_formats
from smallobjdb.exports.exporter import DEFAULT_FILE_NAMES, write_findings
from smallobjdb.exports.files import sanitize_file_name
from smallobjdb.exports.findings import Findings
from smallobjdb.records import Record

_FORMAT_DESCRIPTION = "Return all rows as a file download, ignoring `limit` and `offset`."
_CHUNK_BYTES = 1 << 20

TableFormat = Annotated[Literal["csv"] | None, Query(description=_FORMAT_DESCRIPTION)]
OverviewFormat = Annotated[Literal["csv", "report"] | None, Query(description=_FORMAT_DESCRIPTION)]
ExportFormat = Annotated[
    Literal["csv", "report", "coco", "annotations", "webvtt", "crops", "clips", "edl", "otio", "xmp"] | None,
    Query(description=f"{_FORMAT_DESCRIPTION} A format that has many files comes as a ZIP."),
]


def create_csv_response(archive: Archive, name: str, columns: list[str], rows: Iterable[Record]) -> Response:
    return create_text_response(
        archive, f"{name}.csv", text_formats.format_csv(columns, [row.as_row() for row in rows])
    )


def create_records_response(archive: Archive, name: str, record_type: type[Record], rows: Iterable[Record]) -> Response:
    return create_csv_response(archive, name, record_type.columns(), rows)


def create_text_response(archive: Archive, name: str, text: str) -> Response:
    # Excel decodes a CSV file as UTF-8 only if it starts with a byte order mark.
    content = text.encode("utf-8-sig" if name.endswith(".csv") else "utf-8", "backslashreplace")
    return Response(content, media_type="application/octet-stream", headers=_build_attachment_headers(archive, name))


def create_export_response(archive: Archive, name: str, findings: Findings, format: str) -> Response:
    """Export `findings` in one of the formats of `export`, or as `otio`, the edit list in JSON."""
    with tempfile.TemporaryDirectory(prefix="smallobjdb-") as directory:
        if format in (*DEFAULT_FILE_NAMES, "otio"):
            extension = {"coco": "json", "annotations": "jsonld"}.get(format, format)
            paths = write_findings(
                archive, findings, "edl" if format == "otio" else format, f"{directory}/{name}.{extension}"
            )
            if len(paths) == 1:  # A long EDL is split into several files.
                return create_text_response(archive, f"{name}.{extension}", paths[0].read_bytes().decode())
        elif not (paths := write_findings(archive, findings, format, directory)):
            raise Error(
                f"None of these is in a {'photo' if format == 'xmp' else 'recording'}, so there is no such file."
            )
        zip_file = tempfile.TemporaryFile()  # noqa: SIM115 (It is closed once it has been sent.)
        with zipfile.ZipFile(zip_file, "w") as zip_writer:
            for path in paths:
                zip_writer.write(path, str(path.relative_to(directory)).encode(errors="replace").decode())
    headers = _build_attachment_headers(archive, f"{name}-{format}.zip")
    return StreamingResponse(_iter_chunks(zip_file), media_type="application/zip", headers=headers)


def _iter_chunks(file: BinaryIO) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk


def _build_attachment_headers(archive: Archive, name: str) -> dict[str, str]:
    file_name = f"{sanitize_file_name(archive.path.stem)}-{name}"
    return {"content-disposition": f"attachment; filename*=UTF-8''{quote(file_name)}"}
