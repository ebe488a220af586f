"""Repeated ingest of photos and arrays that are unchanged, moved or modified."""

import shutil

import numpy as np
import pytest

import smallobjdb
from tests.support.ingest_inputs import get_statuses
from tests.support.pictures import render_photo, save_picture


def get_sorted_paths(rows):
    return sorted(row.path for row in rows)


@pytest.fixture
def photo_directory(tmp_path):
    for seed in range(3):
        save_picture(render_photo(seed), tmp_path / "day" / f"{seed}.jpg")
    return tmp_path / "day"


def test_ingest_is_idempotent(archive, photo_directory):
    assert get_statuses(archive.ingest([photo_directory, photo_directory / "1.jpg"])) == ["added"] * 3 + ["unchanged"]
    before = archive.info().features
    (photo_directory / "0.jpg").touch()
    assert get_statuses(archive.ingest(photo_directory)) == ["unchanged"] * 3
    assert (archive.info().pictures, archive.info().features) == (3, before)


def test_move_preserves_picture_id_and_copy_adds_source(archive, photo_directory, tmp_path):
    archive.ingest(photo_directory, channel="north")
    ids = [row.picture for row in archive.list()]
    moved = photo_directory.rename(tmp_path / "moved")
    assert get_statuses(archive.ingest(moved)) == ["moved"] * 3
    assert [(row.picture, row.channel) for row in archive.list()] == [(number, "north") for number in ids]
    assert get_statuses(archive.ingest(shutil.copy(moved / "0.jpg", tmp_path / "copy.jpg"))) == ["added"]
    assert get_sorted_paths(archive.query(moved / "0.jpg")) == sorted(
        [str(moved / "0.jpg"), str(tmp_path / "copy.jpg")]
    )


def test_moved_photo_with_new_time_adds_source(archive, photo_directory):
    archive.ingest(photo_directory / "0.jpg", time="2026-03-02")
    later = (photo_directory / "0.jpg").rename(photo_directory / "later.jpg")
    assert get_statuses(archive.ingest(later, time="2026-03-03")) == ["added"]
    assert [row.time.day for row in archive.list()] == [2, 3]


def test_ingest_updates_only_specified_labels(archive, photo_directory):
    archive.ingest(photo_directory, channel="north", time="2026-03-02T20:00", meta={"desk": "news"})
    assert get_statuses(archive.ingest(photo_directory / "1.jpg", channel="south", meta={"tape": 7}, correct=True)) == [
        "updated"
    ]
    [row] = archive.list(channel="south")
    assert (row.time.hour, row.meta) == (20, {"desk": "news", "tape": 7})
    assert get_sorted_paths(archive.query(photo_directory / "1.jpg", channel="south", where={"tape": 7})) == [row.path]
    assert archive.query(photo_directory / "1.jpg", channel="north") == []


def test_reused_path_adds_source_for_earlier_content(archive, tmp_path):
    today = tmp_path / "today.png"
    for day, seed in enumerate([0, 1, 0], 1):
        assert get_statuses(archive.ingest(save_picture(render_photo(seed), today), time=f"2026-03-0{day}")) == [
            "added"
        ]
    assert sorted(hit.time.day for hit in archive.query(render_photo(0))) == [1, 3]


def test_rotated_file_is_detected_as_moved(archive, tmp_path):
    today = save_picture(render_photo(0), tmp_path / "in" / "today.png")
    archive.ingest(today.parent)
    today.rename(today.with_name("yesterday.png"))
    save_picture(render_photo(1), today)
    assert get_statuses(archive.ingest(today.parent)) == ["added", "moved"]


def test_missing_file_remains_searchable(archive, photo_directory):
    archive.ingest(photo_directory)
    (photo_directory / "2.jpg").unlink()
    assert get_statuses(archive.ingest(photo_directory / "2.jpg")) == ["missing"]
    assert get_sorted_paths(archive.query(photo_directory / "2.jpg")) == [str(photo_directory / "2.jpg")]


def test_failure_is_retried_and_cleared_on_success(archive, photo_directory):
    whole = (photo_directory / "1.jpg").read_bytes()
    (photo_directory / "1.jpg").write_bytes(whole[:900])
    assert get_statuses(archive.ingest(photo_directory)) == ["added", "failed", "added"]
    assert get_statuses(archive.ingest(photo_directory)) == ["unchanged", "failed-before", "unchanged"]
    [failure] = archive.list(failed=True)
    assert failure.path == str(photo_directory / "1.jpg") and failure.cause
    (photo_directory / "1.jpg").write_bytes(whole)
    assert get_statuses(archive.ingest(photo_directory))[1] == "added"
    assert archive.list(failed=True) == []


def test_blank_picture_is_stored_with_no_features(archive):
    archive.ingest([("blank", np.full((90, 120, 3), 128, np.uint8)), ("dot", np.zeros((1, 1, 3), np.uint8))])
    assert (archive.info().pictures, archive.info().features) == (2, 0)
    assert archive.query(render_photo(0)) == [] and archive.check() == []


def test_generator_may_reuse_array_buffer(archive):
    def generate_frames():
        buffer = np.empty((240, 320, 3), np.uint8)
        for seed in range(3):
            buffer[:] = render_photo(seed)
            yield f"shot {seed}", buffer
        yield "floats", np.zeros((8, 8, 3))

    outcomes = archive.ingest(generate_frames())
    assert get_statuses(outcomes) == ["added"] * 3 + ["failed"] and "uint8" in outcomes[3].cause
    assert get_sorted_paths(archive.query(render_photo(1))) == ["shot 1"]


def test_channel_filter_applies_before_limit(archive):
    archive.ingest([(f"common {n}", render_photo(0, logo=1)) for n in range(250)], channel="common")
    archive.ingest([("rare", render_photo(5, logo=1, centre=(200, 100)))], channel="rare")
    assert get_sorted_paths(
        archive.query(render_photo(0, logo=1), box=(110, 70, 100, 100), channel="rare", limit=5)
    ) == ["rare"]


def test_model_is_immutable_after_ingest(archive, photo_directory, tmp_path):
    archive.init(timezone="Europe/Paris", features=300)
    default = archive.info().model
    model = archive.train(
        [(str(n), render_photo(n, size=(640, 480))) for n in range(12)], output=tmp_path / "own.model"
    )
    assert archive.info().model == model.digest != default
    archive.ingest(photo_directory, time="2026-07-01T12:00")
    assert archive.info().features <= 900
    assert archive.query(photo_directory / "0.jpg")[0].as_row()["time"] == "2026-07-01T12:00:00+02:00"
    with pytest.raises(smallobjdb.Error, match="already holds pictures"):
        archive.init(model=tmp_path / "own.model")
