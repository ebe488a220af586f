"""CSV output, escaped against formula injection and terminal control sequences."""

import csv
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, zip_longest
from typing import Any, TextIO

from smallobjdb.escaping import escape_terminal_controls, escape_terminal_line

# A formula's first character, in ASCII, full width or small form, after anything that an import may strip.
_FORMULA = r"""(?=[\s"\u200b-\u200f\u2060\ufeff]*+[=+\-@\uff1d\uff0b\uff0d\uff20\ufe66\ufe62\ufe63\ufe6b])"""
# Where the list separator is a semicolon or a tab, a spreadsheet ignores our quotes and starts a cell after each one.
_FORMULA_START = re.compile(rf"(?:^|(?<=[;\t\r\n])){_FORMULA}|^(?=[\t\r\n])")
_JSON_SEPARATOR = re.compile(f";{_FORMULA}")
_BOX_COLUMNS = ("box_x", "box_y", "box_width", "box_height")


def escape_csv_cell(value: Any) -> Any:
    """Prefix text that a spreadsheet would evaluate with an apostrophe. Serialise lists, dicts and bools as JSON."""
    if isinstance(value, (list, dict, bool)):
        return _JSON_SEPARATOR.sub(r"\\u003b", json.dumps(value, ensure_ascii=False)) if value != {} else ""
    return _FORMULA_START.sub("'", value) if isinstance(value, str) else value


def write_csv(file: TextIO, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """A `box` column is repeated as four numeric columns at the end, since spreadsheets cannot compute with a list."""
    if "box" in columns:
        columns = [*columns, *_BOX_COLUMNS]
        rows = ({**row, **dict(zip_longest(_BOX_COLUMNS, row["box"] or ()))} for row in rows)
    writer, escape_text = csv.writer(file), escape_terminal_line if file.isatty() else escape_terminal_controls
    for values in chain([columns], ([row[name] for name in columns] for row in rows)):
        writer.writerow(
            [escape_text(value) if isinstance(value, str) else value for value in map(escape_csv_cell, values)]
        )
