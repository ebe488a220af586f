"""The sources of times (path patterns, file metadata, preceding parts of a recording), and unread input."""

import shutil
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from PIL import Image

import smallobjdb
from smallobjdb.ingest.patterns import PathPattern
from tests.support.cli import run_cli
from tests.support.ingest_inputs import (
    get_statuses,
    list_source_times,
    make_small_photo,
    write_small_photo,
    write_still_shots,
)

START_TIME = "2026-03-02T20:00"


@pytest.mark.parametrize(
    ("pattern", "path", "fields", "time"),
    [
        (
            "{channel}_%Y%m%d_%H%M%S_{programme}",
            "/tv/CNNW_20200314_230000_The_Show.ts",
            {"channel": "CNNW", "programme": "The_Show"},
            "2020-03-14T23:00",
        ),
        ("{channel}/%Y-%m-%d_%H-%M", "/tv/bbc1/2026-03-02_20-00.ts", {"channel": "bbc1"}, "2026-03-02T20:00"),
        ("{channel}_%Y%m%d%H%M", "/BBC_ONE_202603022000.mkv", {"channel": "BBC_ONE"}, "2026-03-02T20:00"),
        ("%Y/%m/* (%d.%m.%Y %I.%M %p)", "/a/2026/03/x.y (2.03.2026 8.05 pm).ts", {}, "2026-03-02T20:05"),
        ("%FT%H%M%z.ts", "/a/2026-03-02T2000+0100.ts", {}, "2026-03-02T19:00"),
        ("cam-%s", "/a/cam-946684800.jpg", {}, "2000-01-01T00:00"),
        ("%d %b %y/*", "/a/14 Mar 75/1.tif", {}, "1975-03-14T00:00"),
        ("{desk name}/100%%*", "/a/sport/100% x.jpg", {"desk name": "sport"}, None),
    ],
)
def test_pattern_matches_the_end_of_a_path(pattern, path, fields, time):
    match = PathPattern(pattern, ZoneInfo("UTC")).fit(path)
    assert match.fields == fields
    assert match.time == (time and datetime.fromisoformat(time).replace(tzinfo=UTC).timestamp())


@pytest.mark.parametrize("pattern", ["", "%H%M", "%Y/%m", "{channel", "{}", "%Y%m%d%Q", "%F %I", "{time}", "%F%"])
def test_invalid_pattern_is_rejected(pattern):
    with pytest.raises(smallobjdb.UsageError, match="pattern"):
        PathPattern(pattern, ZoneInfo("UTC"))


def test_pattern_mismatch_fails_only_that_file(archive, tmp_path):
    archive.init(timezone="Europe/Paris")
    names = ["2026-03-02_20-00", "2026-03-03_20-00", "2026-03-29_02-30", "2026-13-01_20-00", "x2026-03-04_20-00"]
    for seed, name in enumerate(names):
        write_still_shots(tmp_path / "bbc1" / f"{name}.ts", [seed])
    (tmp_path / "bbc1" / "notes.txt").write_text("notes")
    outcomes = archive.ingest(tmp_path / "bbc1", pattern="{channel}/%Y-%m-%d_%H-%M")
    assert get_statuses(outcomes) == ["added"] * 2 + ["failed"] * 3
    assert ["clocks go forward" in outcomes[2].cause, "does not fit" in outcomes[4].cause] == [True, True]
    assert [(row.channel, f"{row.time:%d %H %z}", row.time_source) for row in archive.list()] == [
        ("bbc1", "02 20 +0100", "pattern"),
        ("bbc1", "03 20 +0100", "pattern"),
    ]


def test_pattern_dates_each_frame_or_frame_directory(archive, tmp_path):
    for seed in range(3):
        write_small_photo(seed, tmp_path / "a" / "late" / f"20260302_20000{2 * seed}.png")
        write_small_photo(seed, tmp_path / "b" / "early_20260303_0800" / f"{seed}.png")
    archive.ingest(tmp_path / "a", pattern="{recording}/%Y%m%d_%H%M%S")
    archive.ingest(tmp_path / "b", pattern="{recording}_%Y%m%d_%H%M/*")
    assert [(row.recording, row.time.day, row.start, row.end) for row in archive.list()] == [
        *(("late", 2, start, start + 2) for start in (0, 2, 4)),
        *(("early", 3, start, start + 1) for start in range(3)),
    ]


def test_same_start_time_for_two_videos_on_a_channel_is_rejected(archive, tmp_path):
    for seed in range(2):
        write_still_shots(tmp_path / "tv" / f"{seed}.ts", [seed])
    with pytest.raises(smallobjdb.UsageError, match="cannot both begin on north"):
        archive.ingest(tmp_path / "tv", channel="north", time=START_TIME)
    assert archive.list() == []
    assert get_statuses(archive.ingest(tmp_path / "tv", channel="north", time="2026-03-02")) == ["added"] * 2


def test_metadata_time_applies_unless_time_is_passed(archive, tmp_path):
    exif = Image.Exif()
    exif.get_ifd(0x8769).update({0x9003: "2024:12:24 18:00:00", 0x9011: "+02:00"})
    write_small_photo(1, tmp_path / "in" / "c.png")
    Image.fromarray(make_small_photo(0)).save(tmp_path / "in" / "a.jpg", exif=exif)
    video = write_still_shots(tmp_path / "in" / "b.mp4", [2])
    created = video.read_bytes().index(b"mvhd") + 8
    mp4_timestamp = int(datetime(2024, 12, 25, 9, tzinfo=UTC).timestamp()) + 2_082_844_800  # MP4 counts from 1904.
    video.write_bytes(video.read_bytes()[:created] + mp4_timestamp.to_bytes(4) + video.read_bytes()[created + 4 :])
    archive.ingest(tmp_path / "in")
    assert list_source_times(archive, "%d %H") == ["", "24 16", "25 09"]
    assert [row.time_source for row in archive.list()] == ["exif", "container", None]
    archive.ingest(video, time=START_TIME)
    archive.ingest(tmp_path / "in")
    assert [(row.time.day, row.time_source) for row in archive.list(limit=2)] == [(24, "exif"), (2, "given")]


@pytest.mark.parametrize("suffix", ["ts", "mp4"])
def test_recording_parts_get_consecutive_times(archive, tmp_path, suffix):
    parts = [write_still_shots(tmp_path / "rec" / f"{n}.{suffix}", [n], shot_seconds=3) for n in (8, 9, 10, 11)]
    labels = {"recording": "film", "channel": "north", "time": START_TIME}
    archive.ingest(parts[:2], **labels)
    archive.ingest(parts[2], **labels)
    parts[2].unlink()
    assert get_statuses(archive.ingest(tmp_path / "rec", **labels)) == ["unchanged", "unchanged", "added"]
    assert list_source_times(archive, "%S") == ["00", "03", "06", "09"]
    assert [row.time_source for row in archive.list()] == ["given"] + ["previous-part"] * 3
    assert set(get_statuses(archive.ingest(tmp_path / "rec", **labels))) == {"unchanged"}


def test_sidecar_written_after_ingest_dates_the_stored_photo(archive, tmp_path):
    path = write_small_photo(0, tmp_path / "a.jpg")
    archive.ingest(path)
    path.with_suffix(".xmp").write_text(
        '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#" xmlns:exif="http://ns.adobe.com/exif/1.0/">'
        '<rdf:Description exif:DateTimeOriginal="1987-06-05T10:00:00"/></rdf:RDF>'
    )
    assert get_statuses(archive.ingest(path)) + get_statuses(archive.ingest(path)) == ["updated", "unchanged"]
    assert list_source_times(archive, "%F") == ["1987-06-05"]


def test_parts_with_identical_bytes_are_both_stored(archive, tmp_path):
    for index, seed in enumerate([1, 2, 1, 3]):
        write_still_shots(tmp_path / "rec" / f"{index}.mp4", [seed], shot_seconds=2)
    labels = {"recording": "film", "channel": "north", "time": START_TIME}
    assert get_statuses(archive.ingest(tmp_path / "rec", **labels)) == ["added"] * 4
    assert get_statuses(archive.ingest(tmp_path / "rec", **labels)) == ["unchanged"] * 4
    assert (
        get_statuses(archive.ingest(shutil.copytree(tmp_path / "rec", tmp_path / "copy"), **labels))
        == ["duplicate"] * 4
    )
    assert list_source_times(archive, "%S") == ["00", "02", "04", "06"]


def test_parts_follow_the_broadcast_clock_and_are_undated_after_an_unreadable_part(archive, tmp_path):
    for number, first in enumerate([100, 102, 134, 136, 138]):
        write_still_shots(tmp_path / "rec" / f"{number}.ts", [number], shot_seconds=2, first=first)
    original_bytes = (broken := tmp_path / "rec" / "3.ts").read_bytes()
    broken.write_bytes((b"G" + bytes(range(187))) * 50)
    archive.ingest(tmp_path / "rec", recording="film", time=START_TIME)
    assert list_source_times(archive, "%S") == ["", "00", "02", "34"]
    broken.write_bytes(original_bytes)
    archive.ingest(tmp_path / "rec", recording="film", time=START_TIME)
    assert list_source_times(archive, "%S") == ["00", "02", "34", "36", "38"] and archive.check() == []


def test_ingest_reports_unread_ranges_and_skipped_files(tmp_path):
    video = write_still_shots(
        tmp_path / "card" / "a.mp4", range(12), container_options={"movflags": "frag_keyframe+empty_moov"}
    )
    data = bytearray(video.read_bytes())
    mdat_offsets = [offset for offset in range(len(data)) if data.startswith(b"mdat", offset)]
    for offset in mdat_offsets[4:8]:
        length = int.from_bytes(data[offset - 4 : offset]) - 8
        data[offset + 4 : offset + 4 + length] = b"\xaa" * length
    video.write_bytes(data)
    (tmp_path / "card" / "a.srt").write_text("1")
    stderr = run_cli("ingest", tmp_path / "s", tmp_path / "card", status=3).stderr
    assert "a.mp4: seconds 4 to 8 are unread" in stderr and "1 added, 1 passed over" in stderr
    with smallobjdb.open(tmp_path / "s", writable=True) as archive:
        assert [(gap.start, gap.end, gap.kind) for gap in archive.list()[0].gaps] == [(4, 8, "unread")]
        assert [(row.path[-5:], row.cause) for row in archive.list(passed_over=True)] == [("a.srt", "a sidecar")]
        (tmp_path / "card" / "a.srt").unlink()
        assert [(outcome.status, outcome.cause) for outcome in archive.ingest(tmp_path / "card")] == [
            ("unchanged", None)
        ]
        assert archive.list(passed_over=True) == archive.list(failed=True) == []


def test_time_filters_accept_durations(archive):
    for days in (100, 80, 0.1):
        archive.ingest([(str(days), make_small_photo(round(days)))], time=datetime.now(UTC) - timedelta(days=days))
    assert [row.path for row in archive.list(since="12h")] == ["0.1"]
    assert [row.path for row in archive.list(since="13w", until=timedelta(days=1))] == ["80"]
    assert [row.path for row in archive.remove(until="90d")] == ["100"]
    with pytest.raises(smallobjdb.UsageError, match="must end in"):
        archive.remove(until="3m")
