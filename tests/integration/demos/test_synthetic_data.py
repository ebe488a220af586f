"""The synthetic data sets agree with their ground truth."""

from zoneinfo import ZoneInfo

import numpy as np
import pytest

from datasets.tv_week import write_week
from smallobjdb.demos.synthetic import paste, read_jsonl, render_emblem, render_landscape, write_planted_dataset
from smallobjdb.media.manifests import read_batch, read_manifest
from smallobjdb.media.pictures import read_picture
from smallobjdb.media.video import read_frame_at
from tests.support.videos import compute_mean_difference


def test_paste_returns_box_of_modified_pixels():
    picture = np.zeros((200, 300, 3), np.uint8)
    x, y, width, height = paste(picture, render_emblem(1, 128), (270, 80), 90, angle=20, tilt=(0.05, -0.05))
    rows, columns = np.nonzero(picture.max(axis=2) > 127)
    assert (x, y, x + width - 1, y + height - 1) == pytest.approx((columns.min(), rows.min(), 299, rows.max()), abs=1)


def test_scenery_is_determined_by_seed():
    assert np.array_equal(render_landscape(1, 90, 60), render_landscape(1, 90, 60))
    assert compute_mean_difference(render_landscape(1, 90, 60), render_landscape(2, 90, 60)) > 15


def test_planted_set_has_one_query_per_instance(tmp_path):
    write_planted_dataset(tmp_path, pictures=5, objects=2)
    truth = read_jsonl(tmp_path / "truth.jsonl")
    assert len(list((tmp_path / "pictures").iterdir())) == 5
    assert (len(truth), len({instance["label"] for instance in truth})) == (4, 2)
    queries = [(line.image, list(line.box)) for line in read_batch(tmp_path / "queries.jsonl")]
    assert queries == [(tmp_path / instance["path"], instance["box"]) for instance in truth]


def test_overlay_is_at_its_box_from_start_to_end(tmp_path):
    write_week(tmp_path, days=1, channels=1, seconds=12)
    (entry,) = read_manifest(tmp_path / "manifest.csv", ZoneInfo("UTC"))
    images = {line.id: line.image for line in read_batch(tmp_path / "queries.jsonl")}
    truth = read_jsonl(tmp_path / "truth.jsonl")
    assert sorted(row["kind"] for row in truth) == ["advert", "event", "inset", "inset", "logo"]

    def is_visible(row, seconds):
        x, y, width, height = row["box"]
        crop = read_frame_at(entry.path, seconds, 921_600).rgb[y : y + height, x : x + width]
        return (
            compute_mean_difference(crop_centre(crop), crop_centre(read_picture(images[row["label"]], 921_600).rgb))
            < 25
        )

    def crop_centre(rgb):
        return rgb[len(rgb) // 4 : -(len(rgb) // 4), len(rgb) // 4 : -(len(rgb) // 4)]

    for row in (row for row in truth if row["kind"] != "logo"):
        times = row["start"] - 0.02, row["start"], row["end"] - 0.02, row["end"]
        assert [is_visible(row, seconds) for seconds in times] == [False, True, True, False]
