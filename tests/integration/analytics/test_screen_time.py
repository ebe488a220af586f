"""Screen time and screen fraction, on instances with known boxes."""

from datetime import UTC, datetime

import numpy as np
import pytest

import smallobjdb
from smallobjdb.catalog import instances
from smallobjdb.catalog.updates import ObjectUpdate, commit_updates
from smallobjdb.demos.synthetic import paste, render_emblem
from tests.support.cli import read_cli_rows
from tests.support.pictures import render_photo, save_picture
from tests.support.videos import make_scenery, write_slides, write_test_video

WIDTH, HEIGHT = 160, 120
SMALL, LARGE = (0, 0, 16, 12), (80, 60, 32, 24)  # 0.01 and 0.04 of the screen.
INSTANCES = [(1, SMALL, 0.99), (2, SMALL, 0.99), (2, LARGE, 0.92), (3, SMALL, 0.99), (5, LARGE, 0.95), (7, LARGE, 0.99)]


def build_archive(directory):
    """North has six frames of ten seconds, of which the third crosses midnight, and south has three."""
    lines = ["path,channel,time,recording,match"]
    for number in range(9):
        frame = render_photo(number, size=(WIDTH, HEIGHT))
        frame[:16, :20] = render_photo(0)[:16, :20]  # Every instance's pose leads here, so they all look the same.
        save_picture(frame, directory / f"{number}.png")
        start = datetime(2026, 3, 1, 23, 59, 35, tzinfo=UTC) if number < 6 else datetime(2026, 3, 2, 12, tzinfo=UTC)
        timestamp = datetime.fromtimestamp(start.timestamp() + 10 * (number % 6), UTC).isoformat()
        labels = f"north,{timestamp},late,final" if number < 6 else f"south,{timestamp},noon,semi"
        lines.append(f"{number}.png,{labels}")
    (directory / "frames.csv").write_text("\n".join(lines))
    archive = smallobjdb.open(directory / "s", writable=True)
    archive.ingest(manifest=directory / "frames.csv")
    rows = instances.allocate_instances(len(INSTANCES))
    rows["picture"], rows["box"], rows["confidence"] = zip(*INSTANCES, strict=True)
    rows["scene"], rows["pose"] = rows["picture"], np.eye(2, 3)
    commit_updates(archive._shards, [ObjectUpdate(box=SMALL, detail=1.0, cover=0.1, added=rows)], revision=0)
    return archive


@pytest.fixture(scope="module")
def timeline_archive(tmp_path_factory):
    with build_archive(tmp_path_factory.mktemp("timeline")) as archive:
        yield archive


def get_totals(archive, *names, **options):
    return [tuple(row.as_row()[name] for name in names) for row in archive.timeline(1, **options)]


def test_days_split_at_midnight_and_simultaneous_instances_count_once(timeline_archive):
    assert get_totals(timeline_archive, "day", "channel", "appearances", "seconds", "max_share") == [
        ("2026-03-01", "north", 2, 15, 0.05),
        ("2026-03-02", "north", 3, 25, 0.05),
        ("2026-03-02", "south", 1, 10, 0.04),
    ]
    assert get_totals(timeline_archive, "first", "last")[0] == (
        "2026-03-01T23:59:45+00:00",
        "2026-03-02T00:00:00+00:00",
    )
    assert get_totals(timeline_archive, "mean_share")[0][0] == pytest.approx((10 * 0.01 + 5 * 0.05) / 15, abs=1e-5)


def test_timeline_groups_by_any_key(timeline_archive):
    assert get_totals(timeline_archive, "appearances", "seconds", "mean_share", "day", by=()) == [(4, 50, 0.03, None)]
    assert get_totals(timeline_archive, "recording", "seconds", by="recording") == [("late", 40), ("noon", 10)]
    assert get_totals(timeline_archive, "match", "day", "seconds", by="match,day") == [
        ("final", "2026-03-01", 15),
        ("final", "2026-03-02", 25),
        ("semi", "2026-03-02", 10),
    ]
    assert get_totals(timeline_archive, "period", "seconds", by=["hour"])[1] == ("2026-03-02T00", 25)
    assert get_totals(timeline_archive, "period", "seconds", by="week") == [("2026-W09", 15), ("2026-W10", 35)]
    with pytest.warns(smallobjdb.Notice, match="a field named 'mach'"):
        timeline_archive.timeline(1, by="mach")
    (row,) = read_cli_rows("timeline", timeline_archive.path, 1, "--by", "match", "--channel", "south")
    assert (row["match"], row["seconds"], row["mean_share"]) == ("semi", 10, 0.04)


def test_timeline_applies_thresholds(timeline_archive):
    assert get_totals(timeline_archive, "appearances", "seconds", by=(), min_seconds=20) == [(1, 30)]
    assert get_totals(timeline_archive, "appearances", "seconds", by=(), min_share=0.02) == [(3, 30)]
    assert get_totals(timeline_archive, "seconds", "max_share", by=(), min_confidence=0.98) == [(40, 0.04)]
    with pytest.raises(smallobjdb.UsageError, match="share of the screen"):
        timeline_archive.timeline(1, min_share=5)


def test_rows_carry_duration_and_size_and_sort_by_time(timeline_archive):
    rows = timeline_archive.instances(1, sort="time")
    assert [(row.picture, row.duration) for row in rows] == [(1, 30), (2, 10), (5, 10), (7, 10)]
    assert {(row.width, row.height, row.origin) for row in rows} == {(WIDTH, HEIGHT, "found")}


def test_counts_and_events_follow_a_filter(timeline_archive):
    unfiltered, (day,) = timeline_archive.object(1), timeline_archive.objects(until="2026-03-02")
    assert (
        unfiltered.instance_count,
        unfiltered.appearances,
        unfiltered.seconds,
        unfiltered.channels,
        unfiltered.days,
    ) == (6, 4, 50, 2, 2)
    assert (day.instance_count, day.appearances, day.seconds, day.channels, day.days) == (3, 2, 15, 1, 1)
    assert day.last.isoformat() == "2026-03-02T00:00:00+00:00" and len(day.instances) == 2
    assert (
        timeline_archive.object(1, channel="south").picture == 7
        and timeline_archive.object(1, channel="east").instance_count == 0
    )
    assert timeline_archive.events(min_channels=2, until="2026-03-02") == []
    assert [row.first.day for row in timeline_archive.events(min_channels=2, since="2026-03-02")] == [2]


def test_reject_removes_the_appearance_unless_each_picture(tmp_path):
    with build_archive(tmp_path) as archive:
        assert archive.reject(1, picture=3).instance_count == 3
        assert archive.reject(1, picture=1, undo=True).instance_count == 6
        assert archive.reject(1, picture=3, each_picture=True).instance_count == 5


def test_incremental_save_reads_only_new_instances_and_keeps_totals_exact(archive, tmp_path, monkeypatch):
    """One picture's row is copied to make a recording of many blocks, in which a logo is always on screen."""
    archive.ingest(write_slides(tmp_path / "a.mp4", [1]), channel="north", time="2026-03-02")
    rows_per_day, read_batches, read_rows = 5000, [], instances.read_rows

    def extend_recording(transaction):
        rows = transaction.rows.get_rows(np.zeros(4 * rows_per_day, np.int64))
        rows["start"] = np.arange(len(rows))
        rows["end"], rows["time"] = rows["start"] + 1, rows["time"] + rows["start"]
        transaction.write_rows(np.arange(len(rows)), rows)

    with archive._shards.write_lock("test"):
        archive._shards.commit(0, extend_recording)
    for number in range(4):
        rows = instances.allocate_instances(rows_per_day)
        rows["picture"] = rows["scene"] = np.arange(rows_per_day) + number * rows_per_day
        rows["box"], rows["confidence"] = SMALL, 1
        if number == 3:
            monkeypatch.setattr(
                instances,
                "read_rows",
                lambda *arguments: read_batches.append(read_rows(*arguments)) or read_batches[-1],
            )
        commit_updates(
            archive._shards, [ObjectUpdate(id=1 if number else None, box=SMALL, cover=0.1, added=rows)], revision=number
        )
    assert (
        np.concatenate(read_batches)["picture"] < 2 * rows_per_day
    ).sum() < rows_per_day / 5  # These are the pages of its exemplars.
    object = archive.object(1)
    assert (object.instance_count, object.appearances, object.seconds) == (4 * rows_per_day, 1, 4 * rows_per_day)
    assert object.occurrences == pytest.approx(4 * rows_per_day / 20, abs=5)
    assert archive.object(1, since="2026-03-02T02:00", until="2026-03-02T03:00").seconds == 3600


def add_named_object(archive, name, rows, revision):
    added = instances.allocate_instances(len(rows))
    added["picture"], added["box"] = zip(*rows, strict=True)
    added["scene"], added["pose"], added["confidence"] = added["picture"], np.eye(2, 3), 0.99
    (object_id,) = commit_updates(archive._shards, [ObjectUpdate(box=SMALL, cover=0.1, added=added)], revision=revision)
    return archive.name(object_id, name).id


def test_share_of_voice_seconds_alone_and_exposures_cover_the_listed_objects(tmp_path):
    def list_totals(*objects, **options):
        rows = archive.timeline(*objects, **options)
        return [(row.name, row.seconds, round(row.share_of_voice, 3), row.seconds_alone, row.exposures) for row in rows]

    with build_archive(tmp_path) as archive:
        assert archive.timeline() == []
        archive.name(1, "A")
        other_id = add_named_object(archive, "B", [(picture, (100, 0, 16, 12)) for picture in (2, 3, 4)], 1)
        expected = [("A", 50, 0.625, 30, 3), ("B", 30, 0.375, 10, 1)]
        assert list_totals(by="object") == list_totals(1, other_id, by=()) == expected
        assert list_totals(other_id, by=()) == [("B", 30, 1, 30, 1)]
        assert list_totals(by="day", until="2026-03-02") == [("A", 15, 0.75, 10, 1), ("B", 5, 0.25, 0, 1)]
        assert list_totals(by="match") == [("A", 40, 0.571, 20, 2), ("A", 10, 1, 10, 1), ("B", 30, 0.429, 10, 1)]
        assert list_totals(channel="south") == [("A", 10, 1, 10, 1)]
        for by in "object", "object,match":
            assert list_totals(by=by, channel="south") == [("A", 10, 1, 10, 1), ("B", 0, 0, 0, 0)]
        rows = read_cli_rows("timeline", archive.path, other_id, 1, "--by", "object")
        assert [(row["name"], row["share_of_voice"]) for row in rows] == [("B", 0.375), ("A", 0.625)]


@pytest.mark.parametrize("time", ["2026-03-02T20:00", None])
def test_appearance_continues_across_the_files_of_a_recording(archive, tmp_path, time):
    def write_part(index):
        frame = make_scenery(index).copy()
        if index != 3:
            paste(frame, render_emblem(1, 200), (200, 90), 90)
        return write_test_video(tmp_path / f"{index}.mp4", lambda _: frame, 2)

    archive.ingest([write_part(index) for index in range(5)], recording="evening", channel="north", time=time)
    watched = archive.watch(render_emblem(1, 200), name="One")
    for rows in archive.query(render_emblem(1, 200)), archive.instances(watched.id):
        assert sorted((row.path[-5:], row.start, row.end) for row in rows) == [("0.mp4", 0, 6), ("4.mp4", 0, 2)]
    assert (watched.appearances, watched.seconds) == (2, 8)
    assert get_totals(archive, "appearances", "exposures", "seconds", "seconds_alone", by=()) == [(2, 2, 8, 8)]
    assert archive.reject(watched.id, picture=0).seconds <= 2
