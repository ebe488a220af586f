"""The command line, in real processes: rows, formats, messages and exit statuses."""

import csv
import io
import json
import os
import subprocess
import sys

import pytest

from tests.support.cli import read_cli_rows, run_cli
from tests.support.pictures import render_photo, save_picture

NON_UTF8_NAME = os.fsdecode(b"caf\xe9: 1.png")


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cli")
    for seed, name in enumerate(["a.png", "b.png", NON_UTF8_NAME]):
        save_picture(render_photo(seed, logo=2), directory / "in" / name)
    (directory / "in" / "broken.jpg").write_bytes(b"\xff\xd8\xff not a picture")
    labels = "--channel", "=north", "--time", "2026-03-02T20:00+01:00", "--meta", "desk=news\x1b[2J"
    process = run_cli("ingest", directory / "s", directory / "in", *labels, "--format", "jsonl", status=3)
    assert "broken.jpg" in process.stderr
    assert [json.loads(line)["status"] for line in process.stdout.splitlines()] == ["added", "added", "failed", "added"]
    return directory


def test_previously_failed_input_exits_with_zero(working_directory):
    assert "as before" in run_cli("ingest", working_directory / "s", working_directory / "in").stderr
    assert [row["path"] for row in read_cli_rows("list", working_directory / "s", "--failed")] == [
        str(working_directory / "in" / "broken.jpg")
    ]


def test_query_prints_the_documented_columns(working_directory):
    rows = read_cli_rows(
        "query", working_directory / "s", working_directory / "in" / "a.png", "--box", "110,70,100,100"
    )
    assert {row["path"] for row in rows} == {
        str(working_directory / "in" / name) for name in ("a.png", "b.png", NON_UTF8_NAME)
    }
    assert rows[0]["time"] == "2026-03-02T19:00:00+00:00" and rows[0]["start"] is rows[0]["recording"] is None
    assert rows[0]["box"] == pytest.approx([110, 70, 100, 100], abs=4)
    assert 1 >= rows[0]["confidence"] >= rows[-1]["confidence"] > 0.5


def test_batch_continues_after_a_failed_query(working_directory):
    lines = [{"id": "gone", "image": "in/none.png"}, {"id": 7, "image": "in/b.png"}]
    (working_directory / "batch.jsonl").write_text("\n".join(map(json.dumps, lines)))
    rows = read_cli_rows(
        "query", working_directory / "s", "--batch", working_directory / "batch.jsonl", "--limit", 1, status=3
    )
    assert [(row["query"], row["path"]) for row in rows] == [(7, str(working_directory / "in" / "b.png"))]


def test_output_escapes_untrusted_text(working_directory):
    rows = list(csv.DictReader(io.StringIO(run_cli("list", working_directory / "s", "--format", "csv").stdout)))
    assert [row["channel"] for row in rows] == ["'=north"] * 3
    assert "\x1b" not in run_cli("list", working_directory / "s").stdout


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["info", "nowhere"], 1, "no store at"),
        (["query", "s", "in/a.png", "--box", "900,0,5,5"], 1, "320 by 240"),
        (["query", "s", "in/a.png", "--box", "1,2"], 2, "four numbers"),
        (["remove", "s"], 2, "remove requires a path"),
        (["list", "s", "--since", "03/04/2026"], 2, "could be"),
        (["init", "new", "--timezone", "Mars"], 2, "timezone must be a time zone"),
    ],
)
def test_invalid_usage_prints_one_line(working_directory, arguments, status, message):
    arguments = [
        working_directory / argument if argument in ("s", "nowhere", "new", "in/a.png") else argument
        for argument in arguments
    ]
    [line] = run_cli(*arguments, status=status).stderr.splitlines()
    assert message in line
    assert not (working_directory / "nowhere").exists() and not (working_directory / "new").exists()


def test_info_imports_no_heavy_module(working_directory):
    script = "import sys, smallobjdb_cli.main, smallobjdb; smallobjdb.open(sys.argv[1]).info(); print(*sys.modules)"
    process = subprocess.run(
        [sys.executable, "-c", script, working_directory / "s"], capture_output=True, text=True, check=True
    )
    assert not {"numba", "cv2", "av", "sklearn", "fastapi", "distributed"} & set(process.stdout.split())
