"""Terminal control sequences in names, channels and fields are escaped in every output format."""

import io
import json

import pytest

import smallobjdb
from smallobjdb.csv_output import write_csv
from tests.support.cli import run_cli
from tests.support.ingest_inputs import write_small_photo

CONTROL_SEQUENCE_NAME = "a\x1b]0;title\x07\x9b2J\u202eb"


def is_escaped(text):
    return not set(text) & set("\x1b\x07\x9b\u202e")


def test_commands_escape_control_sequences(tmp_path):
    write_small_photo(0, tmp_path / "in" / f"{CONTROL_SEQUENCE_NAME}.png")
    (tmp_path / "in" / f"{CONTROL_SEQUENCE_NAME}.jpg").write_text("damaged")
    labels = "--channel", CONTROL_SEQUENCE_NAME, "--meta", f"{CONTROL_SEQUENCE_NAME}={CONTROL_SEQUENCE_NAME}"
    for process in (
        run_cli("ingest", tmp_path / "s", tmp_path / "in", *labels, "--format", "csv", "-vv", status=3),
        run_cli("list", tmp_path / "s"),
        run_cli("list", tmp_path / CONTROL_SEQUENCE_NAME, status=1),
    ):
        assert is_escaped(process.stdout + process.stderr) and "x1b]0;title" in process.stdout + process.stderr
    stdout = run_cli("list", tmp_path / "s", "--format", "jsonl").stdout
    assert is_escaped(stdout) and json.loads(stdout)["channel"] == CONTROL_SEQUENCE_NAME


@pytest.mark.parametrize("is_terminal", [True, False])
def test_csv_escapes_line_ends_only_on_a_terminal(is_terminal):
    file = type("File", (io.StringIO,), {"isatty": lambda self: is_terminal})()
    write_csv(
        file,
        [CONTROL_SEQUENCE_NAME],
        [{CONTROL_SEQUENCE_NAME: {CONTROL_SEQUENCE_NAME: CONTROL_SEQUENCE_NAME}}, {CONTROL_SEQUENCE_NAME: "one\rtwo"}],
    )
    assert is_escaped(file.getvalue()) and ("one\rtwo" in file.getvalue()) != is_terminal


def test_errors_and_warnings_escape_control_sequences():
    assert is_escaped(str(smallobjdb.UsageError(CONTROL_SEQUENCE_NAME)) + str(smallobjdb.Notice(CONTROL_SEQUENCE_NAME)))
