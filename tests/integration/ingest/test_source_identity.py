"""Source identity: which inputs match a stored source, and which are a new airing."""

import os
import shutil

import av
import pytest
from PIL import Image

import smallobjdb
from smallobjdb.ingest import pipeline, steps, tasks
from smallobjdb.storage import sources
from tests.support.ingest_inputs import (
    get_statuses,
    list_source_times,
    make_small_photo,
    rewrite_unchanged,
    write_small_photo,
    write_still_shots,
)


def format_day(number):
    return f"2026-03-{number:02}T20:00"


def write_manifest(path, name, days):
    path.write_text("\n".join(["path,channel,time", *(f"{name},north,{format_day(number)}" for number in days)]))
    return path


@pytest.fixture(params=["advert.ts", "advert.png"])
def advert(request, tmp_path):
    path = tmp_path / request.param
    return write_still_shots(path, [0, 1]) if path.suffix == ".ts" else write_small_photo(0, path)


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return write_still_shots(tmp_path_factory.mktemp("recording") / "whole.ts", range(12)).read_bytes()


def is_stored_once(archive, seconds=12):
    [row] = archive.list()
    starts = [round(picture.start) for picture in archive.pictures()]
    return row.complete and sorted(set(starts)) == list(range(seconds)) and len(starts) <= seconds + 1


def test_manifest_rows_add_several_airings_of_one_file(archive, advert, tmp_path):
    log = tmp_path / "log.csv"
    assert get_statuses(archive.ingest(manifest=write_manifest(log, advert.name, [2, 3, 4, 4]))) == ["added"] * 3 + [
        "unchanged"
    ]
    assert set(get_statuses(archive.ingest(advert, manifest=log))) == {"unchanged"}
    assert get_statuses(archive.ingest(manifest=write_manifest(log, advert.name, [4, 9, 2]), correct=True)) == [
        "unchanged",
        "updated",
        "unchanged",
    ]
    assert get_statuses(archive.ingest(manifest=write_manifest(log, advert.name, [11, 12, 13]))) == ["added"] * 3
    assert list_source_times(archive) == ["02", "04", "09", "11", "12", "13"]
    archive.remove(until="2026-04-01")
    assert get_statuses(archive.ingest(manifest=write_manifest(log, advert.name, [13, 14]))) == ["removed", "added"]
    assert archive.check() == []


def test_overwritten_manifest_adds_an_airing_each_day(archive, advert, tmp_path):
    for number in (2, 3, 4):
        assert get_statuses(archive.ingest(manifest=write_manifest(tmp_path / "today.csv", advert.name, [number]))) == [
            "added"
        ]
    today = write_manifest(tmp_path / "today.csv", advert.name, [5])
    assert get_statuses(archive.ingest(manifest=today, correct=True)) == ["updated"]
    assert list_source_times(archive) == ["02", "03", "05"]
    advert.unlink()
    assert get_statuses(archive.ingest(manifest=write_manifest(today, advert.name, [6]))) == ["missing"]
    assert list_source_times(archive) == ["02", "03", "05"]


def test_only_correct_moves_an_airing_on_a_channel(archive, tmp_path):
    path = write_still_shots(tmp_path / "drop" / "advert.ts", [0])
    archive.ingest(path, channel="north", time=format_day(2))
    assert get_statuses(archive.ingest(path, channel="north", time=format_day(3))) == ["added"]
    assert get_statuses(archive.ingest(path.parent, channel="south", time=format_day(3))) == ["added"]
    rewrite_unchanged(path)
    assert get_statuses(archive.ingest(path, channel="east", time=format_day(2), correct=True)) == ["updated"]
    assert get_statuses(archive.ingest(path.parent, time=format_day(7), correct=True)) == ["updated"]
    assert sorted((row.channel, row.time.day) for row in archive.list()) == [("east", 2), ("north", 3), ("south", 7)]


def test_future_time_warns_once(archive, advert, recwarn):
    with pytest.warns(smallobjdb.Notice, match="dated in the future, at 2097-03-02"):
        archive.ingest(advert, time="2097-03-02T20:00")
    archive.ingest(advert, time="2097-03-02T20:00")
    assert not recwarn.list


def test_resolved_ambiguous_time_is_kept_until_the_file_is_replaced(archive, tmp_path):
    archive.init(timezone="Europe/Paris")
    path = write_still_shots(tmp_path / "drop" / "north" / "2026-10-25_02-00.ts", [0])

    def ingest_directory():
        return get_statuses(archive.ingest(tmp_path / "drop", pattern="{channel}/%Y-%m-%d_%H-%M"))

    assert ingest_directory() == ["failed"]
    archive.ingest(path, channel="north", time="2026-10-25T02:00+02:00")
    assert ingest_directory() == ["unchanged"] and archive.list(failed=True) == []
    assert list_source_times(archive, "%H%z") == ["02+0200"]
    write_still_shots(path, [1])
    assert ingest_directory() == ["failed"]


def test_different_manifest_adds_video_airing(archive, tmp_path):
    write_still_shots(tmp_path / "advert.ts", [0])
    for number in (2, 3):
        archive.ingest(manifest=write_manifest(tmp_path / f"{number}.csv", "advert.ts", [number]))
    assert list_source_times(archive) == ["02", "03"]


def test_rewritten_file_with_new_time_is_new_source(archive, advert):
    archive.ingest(advert, time=format_day(2))
    rewrite_unchanged(advert)
    assert get_statuses(archive.ingest(advert, time=format_day(3))) == ["added"]
    archive.remove(until="2026-04-01")
    assert get_statuses(archive.ingest(advert, time=format_day(3))) == ["removed"]
    rewrite_unchanged(advert)
    assert get_statuses(archive.ingest(advert.parent, time=format_day(4))) == ["added"]
    rewrite_unchanged(advert)
    assert get_statuses(archive.ingest(advert, time=format_day(4))) == ["unchanged"]
    advert.chmod(0o600)
    assert get_statuses(archive.ingest(advert, time=format_day(5))) == ["updated"] and list_source_times(archive) == [
        "05"
    ]


def test_source_removed_by_path_requires_force(archive, advert):
    archive.ingest(advert, time=format_day(2))
    archive.remove(advert)
    assert get_statuses(archive.ingest(advert, time=format_day(3))) == ["removed"]
    assert get_statuses(archive.ingest(advert, time=format_day(3), force=True)) == ["added"]
    assert get_statuses(archive.ingest(advert, time=format_day(2), force=True)) == ["updated"]


def test_rewritten_frame_directory_is_new_recording(archive, tmp_path):
    frames = [write_small_photo(number // 2, tmp_path / "frames" / f"{number}.png") for number in range(4)]
    for number in (2, 3, 4):
        assert (
            get_statuses(archive.ingest(frames[0].parent, recording="news", time=format_day(number))) == ["added"] * 4
        )
        archive.remove(until=format_day(3))
        for frame in frames:
            rewrite_unchanged(frame)
    assert list_source_times(archive, "%d %S") == [f"0{number} 0{second}" for number in (3, 4) for second in range(4)]


@pytest.mark.parametrize("recording", [None, "news"])
def test_directory_time_applies_only_to_new_files(archive, tmp_path, recording):
    directory = tmp_path / "drop"
    for number in (2, 3, 4):
        write_small_photo(number, directory / f"{number}.png")
        archive.ingest(directory, time=format_day(number), recording=recording)
    with pytest.warns(smallobjdb.Notice, match="not changed for 3 files"):
        assert set(get_statuses(archive.ingest(directory, time=format_day(5), recording=recording))) == {"unchanged"}
    assert list_source_times(archive, "%d %S") == ["02 00", "03 00", "04 00"]
    archive.ingest(directory / "2.png", time=format_day(12), recording=recording)
    archive.ingest(manifest=write_manifest(tmp_path / "fix.csv", "drop/3.png", [13]))
    assert list_source_times(archive) == ["04", "12", "13"] and archive.check() == []


def test_relocated_copy_is_unchanged(archive, tmp_path):
    archive.ingest(write_small_photo(0, tmp_path / "old" / "a.png"), time=format_day(2))
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    rewrite_unchanged(tmp_path / "new" / "a.png")
    archive.relocate(tmp_path / "old", tmp_path / "new")
    write_small_photo(1, tmp_path / "new" / "b.png")
    assert get_statuses(archive.ingest(tmp_path / "new", time=format_day(3))) == ["unchanged", "added"]


def test_resumed_recording_retains_time(archive, recording, tmp_path):
    (growing := tmp_path / "drop" / "a.ts").parent.mkdir()
    growing.write_bytes(recording[: len(recording) // 2])
    archive.ingest(growing.parent, time=format_day(2))
    growing.write_bytes(recording)
    assert get_statuses(archive.ingest(growing.parent, time=format_day(3))) == ["resumed"]
    assert is_stored_once(archive) and list_source_times(archive) == ["02"]


def test_expired_recording_resumes_when_file_grows(archive, recording, tmp_path):
    (growing := tmp_path / "a.ts").write_bytes(recording[: len(recording) // 2])
    archive.ingest(growing, time=format_day(2))
    [first] = archive.list()
    assert archive.remove(until=format_day(3))[0].whole
    assert get_statuses(archive.ingest(growing, time=format_day(2))) == ["removed"]
    growing.write_bytes(recording)
    assert get_statuses(archive.ingest(growing, time=format_day(2))) == ["resumed"]
    [rest] = archive.list()
    assert rest.start == pytest.approx(first.end, abs=0.3) and round(rest.end) == 12 and archive.check() == []


def test_identical_frames_are_added_after_expiry_and_rotation(archive, tmp_path):
    def ingest_frames(numbers):
        for number in numbers:
            os.utime(write_small_photo(0, tmp_path / "frames" / f"{number}.png"), (0, number))
        return get_statuses(archive.ingest(tmp_path / "frames", recording="card", time=format_day(2)))

    ingest_frames([0, 1])
    archive.remove(until=format_day(3))
    assert ingest_frames([2, 3]) == ["removed", "removed", "added", "added"]
    (tmp_path / "frames" / "2.png").unlink()
    assert ingest_frames([4])[-1] == "added" and list_source_times(archive, "%S") == ["02", "03", "04"]


@pytest.mark.parametrize("modification", ["cut", "overwritten"])
def test_video_modified_during_ingest_is_rolled_back(archive, recording, tmp_path, monkeypatch, modification):
    other = write_still_shots(tmp_path / "other.ts", range(20, 34)).read_bytes()
    (path := tmp_path / "a.ts").write_bytes(recording)
    monkeypatch.setattr(steps, "MAX_SHORT_VIDEO_BYTES", 0)
    monkeypatch.setattr(tasks, "MAX_RUN_LENGTH", 2)
    monkeypatch.setattr(pipeline, "COMMIT_BYTES", 1)

    def corrupt_file(phase, done, total):
        if phase == "ingest" and 0 < done < 1 and path.read_bytes() == recording:
            path.write_bytes(recording[: len(recording) // 2] if modification == "cut" else other)

    with monkeypatch.context() as patch:
        patch.setattr(archive.context, "progress", corrupt_file)
        [outcome] = archive.ingest(path)
    assert (outcome.status, outcome.cause) == ("failed", "it changed while it was being read")
    assert archive.info().pictures == 0 and archive.check() == []
    path.write_bytes(recording)
    assert (
        get_statuses(archive.ingest(path)) == ["added"] and is_stored_once(archive) and archive.list(failed=True) == []
    )


@pytest.mark.parametrize("written", [[(0, 0.5)], [(0, 0.4), (0.7, 1)]], ids=["in order", "in pieces"])
@pytest.mark.parametrize("suffix", ["ts", "mp4", "mkv"])
def test_complete_file_supersedes_preallocated_partial_copy(archive, tmp_path, suffix, written):
    flags = {"movflags": "frag_keyframe+empty_moov"} if suffix == "mp4" else {}
    path = write_still_shots(tmp_path / f"a.{suffix}", range(12), container_options=flags)
    whole = path.read_bytes()
    half = bytearray(len(whole))
    for fractions in written:
        byte_range = slice(*(round(fraction * len(whole)) for fraction in fractions))
        half[byte_range] = whole[byte_range]
    path.write_bytes(half)
    archive.ingest(path, channel="north", time=format_day(2))
    assert 0 < archive.info().pictures < 12
    path.write_bytes(whole)
    [outcome] = archive.ingest(path)
    assert outcome.cause is None and is_stored_once(archive) and archive.check() == []
    assert (archive.list()[0].channel, archive.list()[0].gaps) == ("north", [])


def test_photo_tag_edit_preserves_identity(archive, tmp_path):
    def ingest_with_tags(rating, seed=0):
        exif = Image.Exif()
        exif[0x4746], exif.get_ifd(0x8769)[0x9003] = rating, f"2024:12:0{rating} 10:00:00"
        Image.fromarray(make_small_photo(seed)).save(tmp_path / "a.jpg", exif=exif)
        return get_statuses(archive.ingest(tmp_path / "a.jpg"))

    assert ingest_with_tags(1) + ingest_with_tags(2) == ["added", "updated"]
    assert [(row.picture, row.time.day) for row in archive.list()] == [(0, 2)]
    archive.remove(tmp_path / "a.jpg")
    assert ingest_with_tags(3) + ingest_with_tags(3, seed=1) == ["removed", "added"]


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_video_tag_edit_preserves_identity(archive, tmp_path, suffix):
    path = write_still_shots(tmp_path / f"a.{suffix}", range(3))
    archive.ingest(path)
    with av.open(path) as old, av.open(tmp_path / f"b.{suffix}", "w") as new:
        new.metadata["comment"], stream = "caption " * 500, new.add_stream_from_template(old.streams.video[0])
        for packet in (candidate for candidate in old.demux() if candidate.size):
            packet.stream = stream
            new.mux(packet)
    (tmp_path / f"b.{suffix}").replace(path)
    assert get_statuses(archive.ingest(path)) == ["updated"] and archive.info().pictures == 3
    assert get_statuses(archive.ingest(write_still_shots(path, [0, 1, 5]))) == ["added"]


def test_link_or_copy_at_same_airing_is_duplicate(archive, tmp_path):
    path = write_still_shots(tmp_path / "in" / "a.ts", [0, 1])
    (link := tmp_path / "in" / "b.ts").symlink_to(path)
    labels = {"channel": "north", "time": format_day(2)}
    assert get_statuses(archive.ingest(path.parent, **labels)) == ["added", "duplicate"]
    copy = shutil.copy(path, tmp_path / "copy.ts")
    assert get_statuses(archive.ingest([copy, link], **labels)) == ["duplicate"] * 2
    assert get_statuses(archive.ingest(copy, channel="south", time=format_day(2))) == ["added"]
    archive.remove(channel="north", until=format_day(3))
    assert get_statuses(archive.ingest(link, **labels)) == ["removed"]


def test_copied_frame_directory_is_duplicate(archive, tmp_path):
    for number in range(3):
        write_small_photo(number // 2, tmp_path / "frames" / f"{number}.png")
    archive.ingest(tmp_path / "frames", recording="news", time=format_day(2))
    copy = shutil.copytree(tmp_path / "frames", tmp_path / "copy")
    write_small_photo(5, copy / "3.png")
    assert get_statuses(archive.ingest(copy, recording="news", time=format_day(2))) == ["duplicate"] * 3 + ["added"]
    assert list_source_times(archive, "%S") == ["00", "01", "02", "03"]
    other = shutil.copytree(copy, tmp_path / "other")
    assert get_statuses(archive.ingest(other, recording="another camera", time=format_day(2))) == ["added"] * 4


@pytest.mark.parametrize("name", ["a.ts", "copy.ts"])
def test_partial_copy_is_deduplicated_when_complete(archive, recording, tmp_path, name):
    for path, length in ("a.ts", None), (name, len(recording) // 2), (name, None):
        (tmp_path / path).write_bytes(recording[:length])
        archive.ingest(tmp_path / path, channel="north", time=format_day(2))
    assert is_stored_once(archive) and archive.list()[0].picture == 0 and archive.check() == []


def test_renamed_finished_recording_is_resumed(archive, recording, tmp_path):
    (tmp_path / "recording.ts").write_bytes(recording[: len(recording) // 2])
    archive.ingest(tmp_path / "recording.ts", channel="north", time=format_day(2))
    (done := (tmp_path / "recording.ts").rename(tmp_path / "done.ts")).write_bytes(recording)
    assert get_statuses(archive.ingest(done, channel="north", time=format_day(2))) == ["resumed"] and is_stored_once(
        archive
    )


@pytest.mark.parametrize("write", ["ingest", "compact"])
def test_next_write_removes_cross_shard_duplicates(tmp_path, write):
    files = [write_small_photo(seed, tmp_path / f"{seed}.png") for seed in range(3)]
    (tmp_path / "all.toml").write_text('shards = ["a.store", "b.store"]')
    with smallobjdb.open(tmp_path / "all.toml", writable=True) as whole:
        whole.ingest(files[:2])
        before = [row.picture for row in whole.list()]
        with smallobjdb.open(tmp_path / "b.store", writable=True) as alone:
            assert get_statuses(alone.ingest(files)) == ["added", "unchanged", "added"]
        whole.compact() if write == "compact" else whole.ingest(files[1])
        assert [row.path for row in whole.list()] == list(map(str, files))
        assert [row.picture for row in whole.list()][:2] == before
        assert set(get_statuses(whole.ingest(files))) == {"unchanged"} and whole.check() == []


def test_remove_matches_array_names_exactly(archive):
    archive.ingest(
        [("INA/1", make_small_photo(0)), ("INA/1/thumb", make_small_photo(1)), ("/INA/2", make_small_photo(2))]
    )
    assert [row.path for row in archive.remove(["INA/1", "INA", "/INA"])] == ["INA/1"]


def test_date_filter_warns_with_undated_count(archive, tmp_path):
    archive.ingest([("dated", make_small_photo(0))], time=format_day(2))
    archive.ingest(
        [("a", make_small_photo(1)), ("b", make_small_photo(2)), write_small_photo(3, tmp_path / "c.png")],
        channel="north",
    )
    with pytest.warns(smallobjdb.Notice, match="3 pictures have no time"):
        assert len(archive.list(since="2026-01-01")) == 1
    with pytest.warns(smallobjdb.Notice, match="1 picture has no time"):
        assert archive.remove(tmp_path, until=format_day(9)) == []
    with pytest.warns(smallobjdb.Notice, match="3 pictures have no time"):
        assert len(archive.remove(until=format_day(9))) == 1


def test_identical_frames_need_linear_source_reads(archive, tmp_path, monkeypatch):
    card, count = write_small_photo(0, tmp_path / "card.png").read_bytes(), 200
    (directory := tmp_path / "frames").mkdir()
    for number in range(count):
        (directory / f"{number}.png").write_bytes(card)
    archive.ingest(directory, recording="card", fps=25, time=format_day(2))
    reads, read_source = [], sources.read_source
    monkeypatch.setattr(sources, "read_source", lambda keys, number: reads.append(number) or read_source(keys, number))
    assert (
        len(archive.remove(directory, dry_run=True)) == len(archive.remove(until=format_day(3), dry_run=True)) == count
    )
    moved = directory.rename(tmp_path / "moved")
    assert set(get_statuses(archive.ingest(moved, recording="card", fps=25, time=format_day(2)))) == {"moved"}
    assert count < len(reads) < 10 * count
    assert [row.path for row in archive.list()] == [str(moved / f"{number}.png") for number in range(count)]
