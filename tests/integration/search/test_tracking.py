"""Tracking in video: instances too small or dim for features, and filters that only narrow the result."""

import cv2
import numpy as np
import pytest

import smallobjdb
from datasets import lookalikes
from smallobjdb import boxes
from smallobjdb.demos.synthetic import paste, render_landscape
from smallobjdb.media.stills import convert_array_to_still
from smallobjdb.search.regions import engine
from smallobjdb.search.regions.engine import SearchOptions
from smallobjdb.search.regions.region import region_of_still
from smallobjdb.shards.shard_set import ShardSet
from tests.support.pictures import save_picture

BOARD, OTHER = lookalikes.render_word(1, 0), lookalikes.render_word(5, 0)
QUERY_PICTURE = render_landscape(0, 320, 180).copy()
BOX = paste(QUERY_PICTURE, BOARD, (160, 90), 130)
# For each second, its shot, and the centre and width of each board. A pan moves them further than their own width.
SECONDS = [(1, [((60 + 65 * n, 50), 100 - 14 * n)]) for n in range(4)]
SECONDS += [(2, [((50 + 9 * n + 70 * k, 120), 44) for k in range(4)]) for n in range(2)]
SECONDS += [(3, []), (4, []), (5, []), (6, [((90, 110), 52)]), (7, []), (8, [((300, 60), 64)]), (9, [])]


def render_frame(shot, boards, second):
    picture = np.roll(render_landscape(shot, 320, 180), 30 * second, axis=1)
    paste(picture, OTHER, (200, 20), 50)
    board_boxes = [boxes.clip_box(paste(picture, BOARD, centre, width), 320, 180) for centre, width in boards]
    return cv2.GaussianBlur(picture, (0, 0), 0.6), board_boxes


FRAMES = [render_frame(*entry, second) for second, entry in enumerate(SECONDS)]


@pytest.fixture(scope="module")
def sports_store(tmp_path_factory):
    """The same footage on two days."""
    folder = tmp_path_factory.mktemp("tracking")
    with smallobjdb.open(folder / "test.store", writable=True) as archive:
        for day in 1, 2:
            for second, (picture, _) in enumerate(FRAMES):
                save_picture(picture, folder / f"day{day}" / f"{second:02}.png")
            archive.ingest(
                folder / f"day{day}", fps=1, recording=str(day), channel="sport", time=f"2026-03-0{day}T20:00"
            )
        yield archive


@pytest.fixture(scope="module")
def hits(sports_store):
    return sports_store.query(QUERY_PICTURE, box=BOX, each_picture=True, explain=True)


def test_query_finds_exactly_the_small_moving_and_clipped_boards(hits):
    for second, (_, board_boxes) in enumerate(FRAMES):
        results = [hit.box for hit in hits if hit.start == second and hit.time.day == 1]
        assert len(results) == len(board_boxes), second
        assert all(max(boxes.compute_iou(box, true) for box in results) > 0.4 for true in board_boxes), second
    assert {hit.found_by for hit in hits} > {"features"}


def test_filtered_rows_are_subset_of_unfiltered_rows(sports_store, hits):
    narrowed = sports_store.query(QUERY_PICTURE, box=BOX, each_picture=True, explain=True, since="2026-03-02")
    assert list(narrowed) == [hit for hit in hits if hit.time.day == 2] != []


def test_filtered_search_continues_after_outside_budget_is_spent(sports_store, hits, monkeypatch):
    monkeypatch.setattr(engine, "MAX_UNFILTERED_PICTURES", 2)
    narrowed = sports_store.query(QUERY_PICTURE, box=BOX, each_picture=True, since="2026-03-02")
    assert {hit.picture for hit in narrowed} >= {hit.picture for hit in hits if hit.time.day == 2 and hit.start < 6}
    assert {hit.time.day for hit in narrowed} == {2}


def test_restricted_search_reads_only_its_pictures_and_agrees_with_tracker(sports_store):
    with ShardSet(sports_store.path).read() as view:
        region, options = (
            region_of_still(convert_array_to_still(QUERY_PICTURE, 10**6), BOX, view.model),
            SearchOptions(pictures=[0, 1, 2]),
        )
        results = engine.search(view, region, options)
        tracked = engine.track(view, region, [min(results, key=lambda entry: entry.picture)], options)
    assert sorted(entry.picture for entry in results) == sorted(entry.picture for entry in tracked) == [0, 1, 2]
