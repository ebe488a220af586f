"""`similar` and `scenes`, through the public API."""

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

import smallobjdb
from datasets import layouts
from datasets.edited_copies import EDITS
from smallobjdb.index.scenes.groups import get_scene_labels
from smallobjdb.search.scenes import similar
from smallobjdb.search.scenes.epipolar import find_epipolar_inliers
from tests.support.cli import read_cli_rows, run_cli
from tests.support.pictures import render_photo, save_picture
from tests.support.stores import create_archive, get_file_names

SIZE = (480, 360)


def make_photo(seed):
    return render_photo(seed, size=SIZE)


def add_channel_graphics(picture):
    """Overlay a channel logo and a caption, which have more features than `picture`."""
    frame = Image.fromarray(picture)
    draw, font = ImageDraw.Draw(frame), ImageFont.load_default(30)
    draw.rectangle((0, 275, 480, 360), "white")
    draw.text((8, 280), "BREAKING: MARKETS QUIVER\nJudges vex worldly bank", "black", font)
    draw.text((390, 10), "N24", "yellow", font, stroke_width=2, stroke_fill="red")
    return np.asarray(frame)


@pytest.fixture(scope="module", params=[False, True], ids=["full", "scenes-only"])
def populated_archive(request, tmp_path_factory):
    black = np.zeros((360, 480, 3), np.uint8)
    with create_archive(tmp_path_factory.mktemp("scenes") / "s.store", scenes_only=request.param) as archive:
        archive.ingest([(f"photo{n}", make_photo(n)) for n in range(20)], channel="north")
        archive.ingest([(f"aired{n}", add_channel_graphics(make_photo(n))) for n in range(30, 34)], channel="south")
        archive.ingest(
            [("again", add_channel_graphics(make_photo(5))), ("black", black), ("dark", black + 3)], channel="south"
        )
        archive.ingest(
            [("strap", add_channel_graphics(black)), ("strap on grey", add_channel_graphics(black + 90))],
            channel="south",
        )
        yield archive


@pytest.mark.parametrize("edit", EDITS)
def test_edited_copy_matches_only_its_original(populated_archive, edit):
    copy = np.asarray(EDITS[edit](Image.fromarray(make_photo(7)), np.random.default_rng(0)))
    rows = populated_archive.similar(copy, min_confidence=0 if populated_archive.settings.scenes_only else None)
    assert get_file_names(rows)[0] == "photo7"
    assert (rows[0].mirrored, rows[0].verified) == (edit == "mirrored", not populated_archive.settings.scenes_only)
    assert all(row.confidence < 0.5 for row in rows[1:])
    assert len(rows) == 1 or not rows[0].verified


def test_shared_logo_and_caption_do_not_match(populated_archive):
    assert get_file_names(populated_archive.similar(add_channel_graphics(make_photo(31)), min_confidence=0.5)) == [
        "aired31"
    ]
    assert populated_archive.similar(add_channel_graphics(make_photo(50)), min_confidence=0.5) == []
    assert not {"aired30", "aired32", "strap"} & set(
        get_file_names(populated_archive.similar(add_channel_graphics(make_photo(31))))
    )


def test_default_threshold_rejects_unrelated_picture(populated_archive):
    assert populated_archive.similar(make_photo(77)) == []
    assert len(populated_archive.similar(make_photo(7), min_confidence=0)) > 1


def test_blank_frames_do_not_match(populated_archive):
    black = np.zeros((360, 480, 3), np.uint8)
    assert populated_archive.similar(black) == []
    assert populated_archive.similar(add_channel_graphics(black + 40), min_confidence=0.5) == []
    assert get_file_names(
        populated_archive.similar(picture=next(r.picture for r in populated_archive.list() if r.path.endswith("black")))
    ) == ["black"]


def test_stored_picture_ranks_first_and_filters_apply(populated_archive):
    assert get_file_names(populated_archive.similar(picture=5, min_confidence=0.5)) == ["photo5", "again"]
    assert get_file_names(populated_archive.similar(picture=5, min_confidence=0.5, channel="south")) == ["again"]
    assert get_file_names(populated_archive.similar(picture=5, limit=1)) == ["photo5"]
    assert populated_archive.similar(picture=5, channel="west") == []


def test_scenes_groups_only_the_repeated_picture(populated_archive):
    rows = populated_archive.scenes()
    assert get_file_names(rows) == ["photo5", "again"]
    assert {(row.scene, row.pictures, row.appearances) for row in rows} == {(5, 2, 2)}
    assert populated_archive.scenes(channel="south") == []


@pytest.mark.parametrize(
    "arguments", [{}, {"picture": 999}, {"picture": 1, "limit": 0}, {"picture": 1, "min_confidence": 2}]
)
def test_invalid_arguments_raise_error(populated_archive, arguments):
    with pytest.raises(smallobjdb.Error):
        populated_archive.similar(**arguments)


def test_similar_handles_empty_and_single_picture_stores(archive):
    assert archive.similar(make_photo(1)) == archive.scenes() == []
    archive.ingest([("only", make_photo(1))])
    assert get_file_names(archive.similar(make_photo(1)[20:-30, 40:])) == ["only"]


def test_saturated_shortlist_grows_to_return_all_copies(archive, monkeypatch):
    monkeypatch.setattr(similar, "SHORTLIST_SIZE", 10)
    archive.ingest([(f"copy{n}", render_photo(1)) for n in range(70)] + [("other", render_photo(2))])
    assert len(archive.similar(render_photo(1))) == 70
    archive.remove(["copy0"])
    assert [row.pictures for row in archive.scenes()] == [69] * 69


@pytest.mark.parametrize("layout", layouts.WINDOWS)
def test_one_layout_around_another_subject_is_not_the_same_scene(archive, monkeypatch, layout):
    monkeypatch.setattr(similar, "_SAMPLED_COPIES", 2)
    subjects = [Image.fromarray(make_photo(n)) for n in range(3)] + [layouts.render_post(n) for n in range(3)]
    frames = [
        np.asarray(layouts.compose_layout(subject, layout, Image.fromarray(make_photo(40)))) for subject in subjects
    ]
    archive.ingest([(str(n), frame) for n, frame in enumerate([*frames, frames[0]])])
    assert sorted(get_file_names(archive.similar(frames[0]))) == ["0", "6"]
    assert get_file_names(archive.similar(frames[4])) == ["4"]


def render_stereo_view(texture, baseline):
    """Return `texture` on an undulating surface, from a camera that is `baseline` pixels of parallax to one side."""
    y, x = np.mgrid[: SIZE[1], : SIZE[0]].astype(np.float32)
    disparity = baseline * (1.3 + np.sin(x / 70) * np.cos(y / 45))
    return cv2.remap(texture, x + disparity, y, cv2.INTER_LINEAR)


def test_scene_with_depth_is_found_from_another_viewpoint(archive):
    textures = [render_photo(seed, size=(560, 360)) for seed in range(6)]
    archive.ingest([(f"left{n}", render_stereo_view(texture, 0)) for n, texture in enumerate(textures[:5])])
    assert [get_file_names(archive.similar(render_stereo_view(textures[n], 24))) for n in (1, 3, 5)] == [
        ["left1"],
        ["left3"],
        [],
    ]


def test_epipolar_inliers_exclude_random_matches():
    random = np.random.default_rng(0)
    left = random.uniform(size=(300, 2))
    right = left + np.outer(0.1 + 0.05 * np.sin(6 * left[:, 0]) * np.cos(5 * left[:, 1]), [1, 0])
    right[200:] = random.uniform(size=(100, 2))
    is_inlier = find_epipolar_inliers(left, right, 0.005)
    assert is_inlier[:200].mean() > 0.9 and is_inlier[200:].sum() <= 2
    assert not find_epipolar_inliers(left[200:], right[200:], 0.005).any()
    assert not find_epipolar_inliers(left[:3], right[:3], 0.005).any()


def test_screenshot_is_found_among_many_close_copies(archive):
    page = np.asarray(layouts.render_screenshot(Image.fromarray(make_photo(1)), 0))
    archive.ingest(
        [(f"copy{n}", make_photo(1)[n:]) for n in range(12)] + [("screenshot", page), ("other", make_photo(2))]
    )
    assert sorted(get_file_names(archive.similar(make_photo(1))))[11:] == ["copy9", "screenshot"]


def test_footage_is_one_row_for_each_airing_even_across_shards(tmp_path):
    (tmp_path / "all.toml").write_text('shards = ["a.store", "b.store"]')
    pan = [render_photo(3, size=(640, 360))[:, 30 * n : 30 * n + 480] for n in range(5)]
    with smallobjdb.open(tmp_path / "all.toml", writable=True) as archive:
        for day, frames in (
            ("monday", [make_photo(10), *pan, make_photo(11)]),
            ("friday", [make_photo(12), make_photo(13), *map(add_channel_graphics, pan)]),
        ):
            for n, frame in enumerate(frames):
                save_picture(frame, tmp_path / day / f"{n}.jpg")
            archive.ingest([tmp_path / day], recording=day, fps=1)
        spans = [("friday", 2, 7), ("monday", 1, 6)]
        assert sorted((row.recording, row.start, row.end) for row in archive.similar(pan[2])) == spans
        assert sorted((row.recording, row.start, row.end) for row in archive.scenes(repeated=True)) == spans
        pictures = [row.picture for row in archive.scenes(each_picture=True)]
        assert {picture >> 32 for picture in pictures} == {0, 1}
        with archive._shards.read() as view:
            assert len(set(get_scene_labels(view, view.pictures.ids))) == 5


def test_existing_stores_are_linked_when_combined_as_shards(tmp_path):
    for name in "ab":
        with smallobjdb.open(tmp_path / f"{name}.store", writable=True) as archive:
            archive.ingest([(name, make_photo(1)), (f"{name} alone", make_photo(ord(name)))])
    (tmp_path / "all.toml").write_text('shards = ["a.store", "b.store"]')
    with smallobjdb.open(tmp_path / "all.toml", writable=True) as archive:
        assert get_file_names(archive.scenes()) == ["a", "b"]


def test_cli_similar_and_scenes(populated_archive, tmp_path):
    save_picture(make_photo(5)[:, 50:], tmp_path / "copy.jpg")
    (tmp_path / "batch.jsonl").write_text('{"id": "q", "image": "copy.jpg"}\n{"id": "lost", "image": "lost.jpg"}\n')
    rows = read_cli_rows("similar", populated_archive.path, "--batch", tmp_path / "batch.jsonl", "--limit", 2, status=3)
    assert [(row["query"], row["channel"]) for row in rows] == [("q", "north"), ("q", "south")]
    assert "again" in run_cli("scenes", populated_archive.path).stdout
    if populated_archive.settings.scenes_only:
        assert "--scenes-only" in run_cli("query", populated_archive.path, tmp_path / "copy.jpg", status=1).stderr
