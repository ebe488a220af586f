"""`holdings`: coverage and outages by channel and day."""

import json
import re
import shlex
import subprocess
import sys
import warnings
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

import smallobjdb
from smallobjdb.media.gaps import DeadAirDetector, GapCollector
from tests.support.cli import run_cli
from tests.support.ingest_inputs import SIZE, make_small_photo, write_still_shots
from tests.support.videos import make_scenery, write_test_video


def draw_frame(second):
    """A shot every two seconds, but black from 10 to 30 and frozen from 40 to 60."""
    if 10 <= second < 30:
        return np.zeros((*SIZE[::-1], 3), np.uint8)
    return make_scenery(0 if 40 <= second < 60 else 1 + int(second // 2) % 3, *SIZE)


def get_zone_at_noon():
    """A time zone in which no day will end while a test runs."""
    return f"Etc/GMT{datetime.now(UTC).hour - 12:+}"


def list_outages(holding):
    return [(f"{row.start:%H:%M:%S}", f"{row.end:%H:%M:%S}", row.cause) for row in holding.outages]


@pytest.mark.parametrize("kind", ["video", "frames"])
def test_coverage_excludes_black_and_frozen_intervals(archive, tmp_path, kind):
    if kind == "video":
        archive.ingest(
            write_test_video(tmp_path / "a.mp4", draw_frame, 70, rate=2), channel="north", time="2026-03-02T20:00"
        )
    else:
        frames = ((str(second), draw_frame(second)) for second in range(70))
        archive.ingest(frames, recording="news", channel="north", time="2026-03-02T20:00")
    [day] = archive.holdings()
    assert (day.seconds, day.gaps) == (pytest.approx(30, abs=1), 2)
    assert list_outages(day) == [("20:00:10", "20:00:30", "black"), ("20:00:40", "20:01:00", "frozen")]
    archive.ingest(
        write_still_shots(tmp_path / "spare.ts", [1, 2] * 5, shot_seconds=2),
        channel="north",
        time="2026-03-02T20:00:10",
    )
    assert [row.cause for row in archive.holdings()[0].outages] == ["frozen"]


def test_each_expected_channel_has_a_row_for_each_day(tmp_path):
    with smallobjdb.open(tmp_path / "s", writable=True) as archive:
        archive.ingest(
            write_still_shots(tmp_path / "a.ts", range(6), shot_seconds=3), channel="north", time="2026-03-02T23:59:52"
        )
        (tmp_path / "b.ts").write_bytes(b"")
        archive.ingest(tmp_path / "b.ts", channel="south", time="2026-03-03T08:00")
        days = archive.holdings(expect=["north", "south"], since="2026-03-02", until="2026-03-05")
        assert [(row.day[-1], row.channel, round(row.seconds), row.short) for row in days] == [
            ("2", "north", 8, False),
            ("2", "south", 0, True),
            ("3", "north", 10, False),
            ("3", "south", 0, True),
            ("4", "north", 0, True),
            ("4", "south", 0, True),
        ]
        assert list_outages(days[2]) == [("00:00:10", "00:00:00", "not recorded")]
        assert [(row.time.hour, row.cause) for row in days[3].failures] == [(8, "it is empty")]
        assert [row.short for row in archive.holdings(expect="north", min_hours=9 / 3600)][:2] == [True, False]
        assert [round(row.seconds) for row in archive.holdings(channel="north", since="2026-03-03")] == [10]
    assert not run_cli("holdings", tmp_path / "s", "--expect", "north").stderr
    done = run_cli("holdings", tmp_path / "s", "--expect", "south", "--limit", "1", "--format", "jsonl", status=1)
    assert json.loads(done.stdout)["channel"] == "north" and "south falls short on 2026-03-02" in done.stderr


def test_short_flag_marks_only_completed_days(archive):
    assert [row.short for row in archive.holdings(expect="north")] == [True]
    archive.init(timezone=get_zone_at_noon())
    frames = [(str(seed), make_small_photo(seed)) for seed in range(2)]
    archive.ingest(frames, recording="news", channel="north", time=datetime.now(UTC) - timedelta(days=1))
    assert [row.short for row in archive.holdings(expect="north", since="30h")] == [False, False]
    assert [row.short for row in archive.holdings(expect="north", since="30h", min_hours=20)] == [True, True]
    assert [row.short for row in archive.holdings(expect="north", since="6h")] == [True]


def test_documented_drop_directory_recipe(tmp_path):
    page = (Path(__file__).parents[3] / "docs" / "unattended.md").read_text("utf-8")
    [script] = re.findall(r"^```bash\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    (tmp_path / "smallobjdb").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m smallobjdb_cli "$@"\n')
    (tmp_path / "smallobjdb").chmod(0o755)
    variables = 'PATH="$(dirname "$0"):$PATH" BACKUP=copy.store MIN_FREE_GB=0\n'
    (tmp_path / "nightly").write_text(variables + script.replace("--min-hours 22", "--min-hours 0.0001"))
    with smallobjdb.open(tmp_path / "tv.store", writable=True) as archive:
        archive.init(timezone=get_zone_at_noon())
        now = datetime.now(archive.settings.zone)

    def write_recording(channel, days_ago):
        write_still_shots(
            tmp_path / "drop" / channel / f"{now - timedelta(days=days_ago):%Y-%m-%d_20-00%z}.ts", [days_ago % 7]
        )

    def run_nightly_recipe():
        done = subprocess.run(["sh", tmp_path / "nightly"], capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    for days_ago in (1, 80, 100):
        write_recording("north", days_ago)
    status, mail = run_nightly_recipe()
    assert status == 1 and "south falls short" in mail and "north falls short" not in mail
    write_recording("south", 1)
    assert run_nightly_recipe() == (0, "")
    with smallobjdb.open(tmp_path / "tv.store") as archive:
        assert sorted((now.date() - row.time.date()).days for row in archive.list()) == [1, 1, 80]


@pytest.mark.parametrize("since", ["1d", None])
def test_future_file_does_not_extend_the_expected_days(archive, since):
    now = datetime.now(UTC)
    archive.ingest([("past", make_small_photo(1))], channel="north", time=now - timedelta(hours=1))
    with warnings.catch_warnings(action="ignore", category=smallobjdb.Notice):
        archive.ingest([("future", make_small_photo(2))], channel="north", time=now + timedelta(days=3000))
    days = archive.holdings(expect=["north"], since=since)
    assert 1 <= len(days) <= 2 and days[-1].day <= datetime.now(UTC).date().isoformat()
    assert len(archive.holdings()) == 2


@pytest.mark.parametrize(("kind", "rate"), [("video", 1), ("frames", 1), ("frames", 1 / 60)])
@pytest.mark.parametrize(("period", "phase"), [(60, 25), (60, 0), (120, 30)])
def test_slide_show_counts_as_coverage(archive, tmp_path, kind, rate, period, phase):
    def draw_slide(second):
        return make_scenery(int(second + phase) // period % 3, *SIZE)

    labels = {"channel": "north", "time": "2026-03-02T20:00"}
    if kind == "video":
        archive.ingest(write_test_video(tmp_path / "a.mp4", draw_slide, 420, rate=rate), **labels)
    else:
        frames = ((str(second), draw_slide(second)) for second in range(0, 420, round(1 / rate)))
        archive.ingest(frames, recording="slides", fps=rate, **labels)
    [day] = archive.holdings()
    assert (day.seconds, day.outages) == (pytest.approx(420, abs=1), [])


def test_freeze_across_batches_of_frames_is_an_outage(archive):
    frames = ((str(second), make_scenery(0 if 20 <= second < 200 else 1 + second % 2, *SIZE)) for second in range(220))
    archive.ingest(frames, recording="news", channel="north", time="2026-03-02T20:00")
    assert list_outages(archive.holdings()[0]) == [("20:00:20", "20:03:20", "frozen")]


def test_stalled_slide_show_is_frozen():
    dead_air = DeadAirDetector(gaps := GapCollector())
    for second in range(0, 1200, 5):
        dead_air.add(second, np.full((108, 192), 60 + 40 * min(second // 60, 3), np.uint8))
    dead_air.end(1200)
    assert [(gap.start, gap.end, gap.kind) for gap in gaps.get_merged_gaps(0)] == [(180, 1200, "frozen")]
