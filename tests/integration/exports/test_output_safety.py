"""Names stay intact and inert in exports, and a failed write is an error."""

import csv
import io
import json
import os
import subprocess
import sys
from xml.etree import ElementTree

import av
import pytest

import smallobjdb
from smallobjdb.csv_output import write_csv
from smallobjdb.escaping import escape_terminal_line
from smallobjdb.exports.exporter import get_available_formats
from smallobjdb.media.excerpts import write_mp4
from tests.support.pictures import render_photo, save_picture
from tests.support.report_stores import LOGO_BOX

PERSIAN_NAME = "\u0645\u06cc\u200c\u062e\u0648\u0627\u0647\u0645\u200f \U0001f469\u200d\U0001f4bb\u00a0co\u00adop"


def format_csv(value):
    write_csv(stream := io.StringIO(), ["first", "value"], [{"first": 1, "value": value}])
    return stream.getvalue()


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "value", ["x;=1+1", "x; +1", 'x;"@A1', "x\t-1", "x\n=1", "\uff1d1+1", "\u200b=1", " \uff0b1", {"a": "x;=1+1"}]
)
def test_no_csv_cell_is_a_formula_under_any_delimiter(value, delimiter):
    cells = [cell for row in csv.reader(io.StringIO(format_csv(value)), delimiter=delimiter) for cell in row]
    assert not any(cell.lstrip(' "\u200b').startswith(tuple("=+-@\uff1d\uff0b")) for cell in cells)


def test_other_csv_values_round_trip():
    def read_back(value):
        return next(csv.DictReader(io.StringIO(format_csv(value))))["value"]

    assert [read_back(value) for value in ("a; b=c-d", -1.5, PERSIAN_NAME)] == ["a; b=c-d", "-1.5", PERSIAN_NAME]
    assert json.loads(read_back({"a": "x;=1+1"})) == {"a": "x;=1+1"}


def test_printable_keeps_format_characters():
    assert escape_terminal_line(f"{PERSIAN_NAME}\n\udcff\u202e") == rf"{PERSIAN_NAME}\n\udcff\u202e"


def test_sidecars_keep_format_characters_and_survive_long_names(archive, tmp_path):
    names = ["a" * 249 + ".png", "b" * 253, "c.png"]
    archive.ingest(
        [
            save_picture(render_photo(seed, logo=3), tmp_path / "x.png").rename(tmp_path / name)
            for seed, name in enumerate(names)
        ]
    )
    archive.watch(picture=0, box=LOGO_BOX, name=PERSIAN_NAME)
    with pytest.warns(smallobjdb.Notice, match="bbb gets no sidecar"):
        paths = smallobjdb.export(archive, tmp_path / "out", format="xmp")
    assert [path.name for path in paths] == ["a" * 249 + ".xmp", "c.png.xmp"]
    assert ElementTree.parse(paths[0]).findtext(".//{*}li") == archive.objects()[0].name
    assert "\u200c" in archive.objects()[0].name


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize(
    "statement",
    [
        "from smallobjdb_cli.output import open_checked_stdout\nwith open_checked_stdout(): print(2000 * 'x')",
        "from smallobjdb.exports.files import write_stream\nwrite_stream(sys.stdout, 2000 * 'x')",
    ],
    ids=["cli", "library"],
)
def test_short_write_to_stdout_fails(tmp_path, statement, unbuffered):
    script = f"import resource, sys\nresource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))\n{statement}"
    with (tmp_path / "out").open("wb") as stdout:
        environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
        process = subprocess.run(
            [sys.executable, "-Bc", script], stdout=stdout, stderr=subprocess.PIPE, env=environment
        )
    assert process.returncode and b"too large" in process.stderr


def test_formats_with_missing_dependencies_are_unavailable(tmp_path, monkeypatch):
    assert "clips" in get_available_formats()
    monkeypatch.setitem(sys.modules, "opentimelineio", None)
    monkeypatch.setattr(av, "codecs_available", av.codecs_available - {"libx264"})
    assert get_available_formats() == ["csv", "coco", "annotations", "webvtt", "crops", "xmp"]
    with pytest.raises(smallobjdb.Error, match="without libx264"):
        write_mp4(tmp_path / "a.mp4", [(0.0, render_photo(1))], 1)
