"""Parsing user-written input lists: CSV manifests for ingest, and JSON Lines batches for queries."""

import csv
import itertools
import json
import math
import os
import re
import reprlib
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from smallobjdb.errors import Error, Notice, UsageError, get_error_type
from smallobjdb.fields import normalise_value
from smallobjdb.media.file_access import describe_file_error
from smallobjdb.media.listed_paths import ListedPathResolver
from smallobjdb.media.time_parsing import DATE_ORDERS, IncompleteTimeError, find_possible_date_orders, parse_time

MAX_LINE_CHARACTERS = 131_072  # This is the csv module's limit for a field, and far above any path with its notes.
MAX_HEADER_LINE = 100  # Titles and notes may precede the header.

_DELIMITERS = ",;\t|"
_END_SENTINEL = "\0"  # Appended after the last line, to detect an unclosed quote.
_BUILT_IN_COLUMNS = ("path", "channel", "time", "recording")
# Signatures of files commonly mistaken for UTF-8 text, after decoding with surrogateescape.
_BINARY_SIGNATURES = {
    ("PK\3\4", "\udcd0\udccf\x11"): "This is a workbook; save its sheet as CSV UTF-8",
    ("\udcff\udcfe", "\udcfe\udcff"): "This is UTF-16, or Unicode Text; save the file as UTF-8",
}
# Spreadsheets and databases put their own day zero before a time of day.
_DAY_ZERO = re.compile(r"^(1899\D12\D3[01]|(3[01]\D12|12\D3[01])\D1899|1900\D01\D0[01]|0?[01]\D0?[01]\D1900)[T ]")
_MIDNIGHT = re.compile(r"[T ](00?:00(:00(\.0+)?)?|12:00(:00)? AM)$")
_BATCH_KEYS = ("id", "image", "box", "at")


@dataclass(frozen=True, slots=True)
class ManifestEntry:
    path: Path
    channel: str | None
    time: float | None
    """Seconds since the epoch."""
    recording: str | None
    meta: dict[str, str]
    """The other columns that have a value."""


@dataclass(frozen=True, slots=True)
class BatchLine:
    id: str | int | float
    """Defaults to the `image` string, or to the query's index if `image` is not a path."""
    image: Any
    """A `Path` if it comes from a file, else any content of an `Item`."""
    box: tuple[float, float, float, float] | None
    at: float | None
    """Seconds into a video."""


def read_manifest(path: Path, zone: ZoneInfo) -> Iterator[ManifestEntry]:
    """The rows of a manifest. Times with no offset are read in `zone`."""
    rows, paths = list(_read_rows(path)), ListedPathResolver(path)
    date_column = next((name for _, row in rows for name in row if name.lower() == "date"), "")
    orders, unparsed_dates = _infer_date_orders(path, rows, date_column), []
    for line_number, row in rows:
        try:
            if "path" not in row:
                raise UsageError("The row has no path.")
            file_path = paths.find(row.pop("path"))
            meta = {name: _normalise_text(cell) for name, cell in row.items()}
            channel, time, recording = (meta.pop(name, None) for name in ("channel", "time", "recording"))
            seconds = _parse_row_time(meta.get(date_column), time, zone, orders)
        except UsageError as error:
            raise _create_line_error(path, line_number, error) from None
        if seconds is None and date_column in meta:
            unparsed_dates.append(f"{meta[date_column]!r} on line {line_number}")
        yield ManifestEntry(file_path, channel, seconds, recording, meta)
    if unparsed_dates:
        examples = f"{unparsed_dates[0]} ({len(unparsed_dates):,} in all)"
        message = f"{path} has dates that give no time, such as {examples}; they are kept as fields."
        warnings.warn(message, Notice, stacklevel=2)


def read_batch(path: Path) -> Iterator[BatchLine]:
    paths = ListedPathResolver(path)
    for line_number, line in enumerate(_read_lines(path), 1):
        if line.strip():
            try:
                yield _parse_batch_line(line, paths)
            except UsageError as error:
                raise _create_line_error(path, line_number, error) from None


def parse_batch(queries: Iterable[Mapping[str, Any] | BatchLine]) -> Iterator[BatchLine]:
    """Convert dicts with the keys of a batch file's lines. A relative path starts at the working directory."""
    for index, query in enumerate(queries):
        if isinstance(query, BatchLine):
            yield query
            continue
        try:
            if not isinstance(query, Mapping) or (image := query.get("image")) is None:
                raise UsageError(f'A query must be a dict with the key "image", got {reprlib.repr(query)}.')
            default_id = os.fspath(image) if isinstance(image, (str, os.PathLike)) else index
            yield _build_batch_line(
                image, default_id, *(normalise_value(query.get(key)) for key in ("id", "box", "at"))
            )
        except UsageError as error:
            raise UsageError(f"batch[{index}]: {error}") from None


def _read_rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's line number and non-empty cells."""
    lines = _read_lines(path)
    preamble_count, header, delimiter = _find_header(path, lines)
    rows = csv.reader(itertools.chain([header], lines, [_END_SENTINEL]), delimiter=delimiter, skipinitialspace=True)
    line_number = preamble_count + 1
    try:
        columns = _parse_header(next(rows))
        line_number = preamble_count + rows.line_num + 1
        for row in rows:
            if row == [_END_SENTINEL]:
                return
            if row and row[-1].endswith(_END_SENTINEL):
                raise UsageError("A closing quote is missing.")
            cells = [cell.strip() for cell in row]
            if any(cells[len(columns) :]):
                raise UsageError(
                    "The row has more values than the header has columns; quote any that hold the delimiter."
                )
            if (
                any(cells) and [_normalise_column(cell) for cell in cells] != columns
            ):  # Joined files repeat their header.
                yield line_number, {name: cell for name, cell in zip(columns, cells, strict=False) if name and cell}
            line_number = preamble_count + rows.line_num + 1
    except (UsageError, csv.Error) as error:
        raise _create_line_error(path, line_number, error) from None


def _infer_date_orders(path: Path, rows: list[tuple[int, dict[str, str]]], date_column: str) -> frozenset[str]:
    """The day/month/year orders consistent with every row. One 14/03/2026 disambiguates the rest."""
    orders, settled_by = DATE_ORDERS, (0, "")
    for line_number, row in rows:
        time_orders = find_possible_date_orders(row.get("time", ""))
        text = row.get(date_column, "") if time_orders == DATE_ORDERS else row["time"]
        compatible = orders & find_possible_date_orders(text)
        if not compatible:
            other = f"{settled_by[1]!r} on line {settled_by[0]}"
            raise _create_line_error(path, line_number, f"{text!r} and {other} have day and month in different orders")
        if compatible != orders:
            orders, settled_by = compatible, (line_number, text)
    return orders


def _parse_row_time(day: str | None, time: str | None, zone: ZoneInfo, orders: frozenset[str]) -> float | None:
    """Combine the `date` and `time` cells. A date such as "about 1950" gives None and stays a field."""
    time = time and _DAY_ZERO.sub("", time)
    try:
        return parse_time(time or day or "", zone, orders)
    except IncompleteTimeError:
        if not time:
            return None
        if not day:
            raise
    day = _MIDNIGHT.sub("", day)
    parse_time(day, zone, orders)  # An error in the date alone is clearer than one in both together.
    return parse_time(f"{day} {time}", zone, orders)


def _create_line_error(path: Path, line_number: int, cause: Exception | str) -> Error:
    return Error(f"{path}, line {line_number}: {str(cause).rstrip('.')}.")


def _read_lines(path: Path) -> Iterator[str]:
    """Invalid UTF-8 is surrogate-escaped, since a file name may contain it."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            for line_number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
                for signatures, cause in _BINARY_SIGNATURES.items():
                    if line.startswith(signatures):
                        raise _create_line_error(path, line_number, cause)
                if "\0" in line:
                    raise _create_line_error(path, line_number, "This is not UTF-8 text; save the file as UTF-8")
                if len(line) > MAX_LINE_CHARACTERS:
                    raise _create_line_error(
                        path, line_number, f"The line has more than {MAX_LINE_CHARACTERS:,} characters"
                    )
                yield line
    except OSError as error:
        raise get_error_type(error)(f"Cannot read {path}: {describe_file_error(error)}.") from None


def _find_header(path: Path, lines: Iterator[str]) -> tuple[int, str, str]:
    """The number of lines before the header, the header line, and the delimiter that yields a `path` column."""
    for preamble_count, line in enumerate(itertools.islice(lines, MAX_HEADER_LINE)):
        for delimiter in _DELIMITERS:
            if "path" in map(
                _normalise_column, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            ):
                return preamble_count, line, delimiter
    raise Error(f"{path} has no header with a column named path in its first {MAX_HEADER_LINE} lines.")


def _normalise_column(cell: str) -> str:
    """Lower-case the built-in column names. Others keep their case."""
    name = cell.replace("\ufeff", "").strip()
    return name.lower() if name.lower() in _BUILT_IN_COLUMNS else name


def _parse_header(header: list[str]) -> list[str]:
    columns = [_normalise_column(_normalise_text(cell)) for cell in header]
    for name in columns:
        if name and columns.count(name) > 1:
            raise UsageError(f"Two columns are named {name}.")
    return columns


def _normalise_text(cell: str) -> str:
    """Validate UTF-8 and normalise to NFC."""
    try:
        cell.encode()
    except UnicodeEncodeError:
        raise UsageError(f"{cell!a} is not UTF-8 text; save the file as UTF-8.") from None
    return unicodedata.normalize("NFC", cell)


def _parse_batch_line(line: str, paths: ListedPathResolver) -> BatchLine:
    if line.strip("\ufeff \t\r\n").startswith("["):
        raise UsageError("This is a JSON array; each line must be an object, with no brackets or commas around it.")
    try:
        record = json.loads(line.lstrip("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"This is not one JSON object on one line ({getattr(error, 'msg', error)}).") from None
    if not isinstance(record, dict):
        raise UsageError('Each line must be an object such as {"id": 1, "image": "a.jpg", "box": [x, y, w, h]}.')
    name, image, box, at = map({key.strip().lower(): value for key, value in record.items()}.get, _BATCH_KEYS)
    if not isinstance(image, str) or not image.strip() or "\0" in image:
        raise UsageError(f'The line needs an "image" with the path of a file, got {json.dumps(image)}.')
    return _build_batch_line(paths.find(image.strip()), image.strip(), name, box, at)


def _build_batch_line(image: object, default_id: str | int, name: object, box: object, at: object) -> BatchLine:
    if not isinstance(name, str | int | None) and not (isinstance(name, float) and math.isfinite(name)):
        raise UsageError(f'The "id" must be text or a number, got {json.dumps(name)}.')
    return BatchLine(
        default_id if name is None else name,
        image,
        None if box is None else _parse_box(box),
        None if at is None else _parse_number(at, "at"),
    )


def _parse_box(value: object) -> tuple[float, float, float, float]:
    parts = value.split(",") if isinstance(value, str) else value
    if not isinstance(parts, list) or len(parts) != 4:
        raise UsageError(f'The "box" must be [x, y, width, height], not {json.dumps(value)}.')
    x, y, width, height = (_parse_number(part, "box") for part in parts)
    if width <= 0 or height <= 0:
        raise UsageError(f'The "box" must have a width and height above 0, not {width:g} and {height:g}.')
    return x, y, width, height


def _parse_number(value: object, key: str) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise UsageError(f'{json.dumps(value)} in "{key}" is not a number.')
    return number
