"""Standard output: records as a table, JSON Lines or CSV."""

import contextlib
import io
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import typer

from smallobjdb.escaping import escape_terminal_line
from smallobjdb_cli.display import display
from smallobjdb_cli.options import OutputFormat
from smallobjdb_cli.session import is_partial_allowed

if TYPE_CHECKING:
    from smallobjdb.api.context import Answer
    from smallobjdb.records import Record

EXIT_INCOMPLETE = 3
"""The exit status when the work was done, but some inputs could not be read."""

Row = dict[str, Any]


@contextlib.contextmanager
def open_checked_stdout() -> Iterator[None]:
    """Replace `sys.stdout` with a buffered UTF-8 stream that is flushed on exit, so that any short write raises.

    Under PYTHONUNBUFFERED, Python's own stream ignores the byte count that a write returns.
    """
    original = sys.stdout
    if not isinstance(original, io.TextIOWrapper):
        yield
        return
    buffering = 1 if original.line_buffering or original.write_through else -1
    try:
        with (
            open(original.fileno(), "w", buffering, "utf-8", "surrogateescape", "", closefd=False) as stream,
            contextlib.redirect_stdout(stream),
        ):
            yield
    except BrokenPipeError:  # The reader, such as `head`, has exited.
        sys.exit(1)


def show_records(
    records: Iterable[Record], record_type: type[Record], format: OutputFormat, *, empty: str = ""
) -> None:
    """Print records of `record_type`. In table format, `empty` goes to stderr if there are none."""
    show_rows((record.as_row() for record in records), record_type.columns(), format, empty=empty)


def show_answers(answers: Iterable[Answer[Any]], record_type: type[Record], format: OutputFormat) -> None:
    """Print a batch's rows with their query ids. Report failed queries on stderr, and then exit with status 3."""
    failed_queries = []

    def iterate_rows() -> Iterator[Row]:
        for answer in answers:
            if answer.cause:
                failed_queries.append(answer.query)
                display.print_message(f"Query {answer.query}: {answer.cause}")
            yield from ({"query": answer.query, **record.as_row()} for record in answer.rows)

    show_rows(iterate_rows(), ["query", *record_type.columns()], format, empty="Nothing was found.")
    if failed_queries:
        raise typer.Exit(EXIT_INCOMPLETE)


def show_rows(rows: Iterable[Row], columns: Sequence[str], format: OutputFormat, *, empty: str = "") -> None:
    if is_partial_allowed():
        rows, columns = ({**row, "partial": row.get("partial", False)} for row in rows), [*columns, "partial"]
    if format is OutputFormat.TABLE:
        _print_table(list(rows), columns, empty)
    elif format is OutputFormat.JSONL:
        sys.stdout.writelines(json.dumps(row) + "\n" for row in _stop_progress_before_rows(rows))
    else:
        from smallobjdb.csv_output import write_csv

        write_csv(sys.stdout, columns, _stop_progress_before_rows(rows))
    sys.stdout.flush()


def _stop_progress_before_rows(rows: Iterable[Row]) -> Iterator[Row]:
    is_terminal = sys.stdout.isatty()
    for row in rows:
        if is_terminal:
            display.stop()
        yield row


def _format_cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.3f}".rstrip("0").rstrip(".") if abs(value) >= 0.01 or not value else f"{value:.2g}"
    if isinstance(value, list):
        return ("; " if value and isinstance(value[0], (list, dict)) else ",").join(map(_format_cell, value))
    if isinstance(value, dict):
        return " ".join(f"{_format_cell(name)}={_format_cell(element)}" for name, element in value.items())
    return "" if value is None else escape_terminal_line(str(value))


def _print_table(rows: list[Row], columns: Sequence[str], empty: str) -> None:
    """Never truncate or wrap, so that paths can be copied. Omit empty columns, and put `path` last."""
    from rich.cells import cell_len

    display.stop()
    if not rows:
        if empty:
            display.print_message(empty)
        return
    padded_columns = []
    for name in sorted(columns, key=lambda name: name == "path"):
        cells = [escape_terminal_line(name), *(_format_cell(row[name]) for row in rows)]
        if any(cells[1:]):
            width, is_numeric = max(map(cell_len, cells)), any(type(row[name]) in (int, float) for row in rows)
            paddings = (" " * (width - cell_len(cell)) for cell in cells)
            padded_columns.append(
                [
                    padding + cell if is_numeric else cell + padding
                    for cell, padding in zip(cells, paddings, strict=True)
                ]
            )
    sys.stdout.writelines("  ".join(line).rstrip() + "\n" for line in zip(*padded_columns, strict=True))
