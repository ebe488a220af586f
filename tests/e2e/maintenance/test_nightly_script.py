"""The script in docs/unattended.md, run as cron would run it."""

import json
import os
import re
import subprocess
import sys
from datetime import UTC, datetime

import pytest

import smallobjdb
from tests.support.pictures import render_photo, save_picture
from tests.support.stores import PROJECT_ROOT


@pytest.fixture
def run_script(tmp_path):
    page = (PROJECT_ROOT / "docs/unattended.md").read_text()
    (tmp_path / "nightly").write_text(re.search(r"^```bash\n(.*?)^```", page, re.MULTILINE | re.DOTALL)[1])
    (tmp_path / "smallobjdb").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m smallobjdb_cli "$@"\n')
    (tmp_path / "smallobjdb").chmod(0o755)
    save_picture(render_photo(0), tmp_path / f"drop/north/{datetime.now(UTC):%Y-%m-%d_%H-%M%z}.jpg")

    def run_with_variables(**variables):
        variables |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "BACKUP": str(tmp_path / "copy")}
        result = subprocess.run(["sh", tmp_path / "nightly"], env=os.environ | variables, capture_output=True)
        summary = json.loads((tmp_path / "last-run.json").read_text())
        assert result.returncode == summary["failed"] == bool(result.stdout)
        return summary

    return run_with_variables


def test_script_does_not_create_a_missing_store(run_script, tmp_path):
    summary = run_script()
    assert (summary["failed"], summary["steps"], summary["info"]) == (1, {"open": 1}, None)
    assert not (tmp_path / "tv.store").exists()


def test_summary_records_status_of_every_step(run_script, tmp_path):
    smallobjdb.open(tmp_path / "tv.store", writable=True).close()
    summary = run_script(MIN_FREE_GB="0")
    expected_steps = dict.fromkeys(["open", "ingest", "remove", "mine", "check", "backup", "disk"], 0) | {"holdings": 1}
    assert summary["steps"] == expected_steps
    assert 0 < summary["info"]["index_memory_bytes"] < summary["info"]["bytes"]
    with smallobjdb.open(tmp_path / "copy") as backup:
        assert backup.info().pictures == 1
    assert run_script(MIN_FREE_GB="9000000", MINE_TIMEOUT="0.01")["steps"] == expected_steps | {"mine": 124, "disk": 1}
