"""Region search, through the public `query` where that shows enough."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest

import smallobjdb
from datasets import signs
from smallobjdb import boxes
from smallobjdb.demos.synthetic import paste, render_emblem, render_landscape
from smallobjdb.errors import Notice
from smallobjdb.matching import parcels, verification
from smallobjdb.media.stills import convert_array_to_still
from smallobjdb.search.regions.engine import SearchOptions, search, verify
from smallobjdb.search.regions.region import region_of_still
from smallobjdb.shards.shard_set import ShardSet

LOGO = render_emblem(1, 200)


def render_with_artwork(seed, artwork, *placements):
    """Scenery with the artwork at each (centre, width, angle), and its boxes."""
    picture = render_landscape(seed, 400, 300).copy()
    return picture, [paste(picture, artwork, centre, width, angle=angle) for centre, width, angle in placements]


QUERY, (BOX,) = render_with_artwork(0, LOGO, ((150, 120), 100, 0))
POSITIVES = {
    "same": render_with_artwork(1, LOGO, ((250, 150), 100, 0)),
    "small": render_with_artwork(2, LOGO, ((80, 70), 52, 0)),
    "large": render_with_artwork(3, LOGO, ((200, 150), 230, 0)),
    "turned": render_with_artwork(4, LOGO, ((200, 150), 110, 130)),
    "negative": render_with_artwork(5, np.dstack([255 - LOGO[..., :3], LOGO[..., 3]]), ((120, 180), 100, 0)),
    "three": render_with_artwork(6, LOGO, ((70, 70), 80, 0), ((200, 200), 110, 20), ((330, 80), 90, -10)),
    "cut off": render_with_artwork(7, LOGO, ((370, 150), 110, 0)),
}
NEGATIVES = {
    f"other {n}": render_with_artwork(20 + n, render_emblem(n, 200), ((200, 150), 100, 0))[0] for n in range(2, 10)
}
NEGATIVES["edge"] = cv2.circle(np.full((300, 400, 3), 220, np.uint8), (200, 330), 190, (40, 40, 40), -1)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with smallobjdb.open(tmp_path_factory.mktemp("search") / "test.store", writable=True) as archive:
        archive.ingest([*((name, sample[0]) for name, sample in POSITIVES.items()), *NEGATIVES.items()])
        yield archive


def filter_by_name(hits, name):
    return [hit for hit in hits if Path(hit.path).name == name]


def get_picture_id(store, name):
    return filter_by_name(store.list(), name)[0].picture


@pytest.mark.parametrize("expand", [False, True])
def test_query_returns_exactly_one_row_per_instance(store, expand):
    hits = store.query(QUERY, box=BOX, expand=expand)
    assert {Path(hit.path).name for hit in hits} == POSITIVES.keys()
    for name, (_, true) in POSITIVES.items():
        assert len(filter_by_name(hits, name)) == len(true), name
        assert all(max(boxes.compute_iou(hit.box, box) for hit in filter_by_name(hits, name)) > 0.75 for box in true), (
            name
        )
    assert [hit.confidence for hit in hits] == sorted((hit.confidence for hit in hits), reverse=True)


def test_expansion_finds_oblique_views(archive):
    squeezed = [cv2.resize(LOGO, size, interpolation=cv2.INTER_AREA) for size in [(62, 200), (200, 62)] * 5]
    views = [
        render_with_artwork(n, art, ((200, 150), art.shape[1] * (0.4 + n / 50), 7 * n))[0]
        for n, art in enumerate(squeezed)
    ]
    archive.ingest([(str(n), view) for n, view in enumerate(views)])
    plain, expanded = (archive.query(QUERY, box=BOX, expand=expand) for expand in (False, True))
    assert len(plain) <= 6 < 9 <= len(expanded)
    assert all(boxes.compute_centre(hit.box) == pytest.approx((200, 150), abs=15) for hit in expanded)


def test_large_query_finds_small_instances(store):
    assert {Path(hit.path).name for hit in store.query(render_emblem(1, 1200))} >= POSITIVES.keys()


@pytest.mark.parametrize("seed", range(10, 16))
def test_absent_logo_returns_no_rows(store, seed):
    picture, (box,) = render_with_artwork(100 + seed, render_emblem(seed, 200), ((150, 120), 100, 0))
    assert store.query(picture, box=box) == store.query(picture) == []


def test_featureless_stored_region_warns_and_returns_no_rows(store):
    with pytest.warns(Notice, match="try a larger box"):
        assert store.query(picture=get_picture_id(store, "edge"), box=(10, 20, 80, 40)) == []


def test_stored_picture_query_needs_no_file(store):
    hits = store.query(picture=get_picture_id(store, "same"), box=POSITIVES["same"][1][0])
    assert Path(hits[0].path).name == "same"
    assert {Path(hit.path).name for hit in hits} >= POSITIVES.keys()


def test_limit_returns_prefix_and_concurrent_queries_agree(store):
    with ThreadPoolExecutor(4) as pool:
        full, again, few = pool.map(lambda limit: store.query(QUERY, box=BOX, limit=limit), (100, 100, 2))
    assert list(full) == list(again)
    assert list(few) == full[:2]


@pytest.mark.parametrize("box", [None, (5, 5, 1, 1), (0, 0, 200, 1)])
def test_blank_region_warns(store, box):
    with pytest.warns(Notice, match="try a larger box"):
        assert store.query(np.full((100, 200, 3), 90, np.uint8), box=box) == []


@pytest.mark.parametrize("box", [(500, 10, 50, 50), (-80, 10, 50, 50), (10, 10, 0, 50), (10, 10, float("nan"), 5)])
def test_invalid_box_is_rejected(store, box):
    with pytest.raises(smallobjdb.Error, match="box"):
        store.query(QUERY, box=box)


def test_matches_carry_their_pose_and_polarity_and_rough_poses_are_refined(store):
    same, negative, other = (get_picture_id(store, name) for name in ("same", "negative", "other 2"))
    with ShardSet(store.path).read() as view:
        region = region_of_still(convert_array_to_still(QUERY, 10**6), BOX, view.model)
        matches = {match.picture: match for match in search(view, region, SearchOptions(exclude=[other]))}
        rough = np.array([[1.08, 0.05, 87], [-0.05, 0.95, 40]])
        there, elsewhere, outside = verify(view, region, [same, other, same], [rough, rough, rough + 5000])
        assert verify(view, region, [], []) == []
        assert same not in [match.picture for match in search(view, region, SearchOptions(exclude=[same]))]
    assert (matches[same].inverted, matches[negative].inverted) == (False, True)
    corners = np.array([[100.0, 70], [200, 170]])
    for match in matches[same], there:
        assert boxes.map_points(match.pose, corners) == pytest.approx(corners + np.array([100, 30]), abs=1.5)
    assert there.confidence > 0.95 > 0.2 > max(elsewhere.confidence, outside.confidence)


def test_frequent_logo_is_not_truncated_by_shortlists(archive):
    random, background = np.random.default_rng(0), render_landscape(50, 400, 300)
    pictures = [background[y : y + 96, x : x + 96].copy() for x, y in random.integers(0, 200, (600, 2))]
    for picture in pictures:
        paste(picture, LOGO, (48, 48), random.uniform(60, 85), angle=random.uniform(-10, 10))
    archive.ingest([(str(n), picture) for n, picture in enumerate(pictures)])
    hits = archive.query(QUERY, box=BOX, limit=None, expand=False)
    assert len(hits) == len({hit.picture for hit in hits}) == 600
    assert len(archive.query(QUERY, box=BOX, limit=250)) == 250


def test_tiled_logo_returns_one_row_per_tile(archive):
    wall = np.full((500, 700, 3), 128, np.uint8)
    for x, y in np.ndindex(7, 5):
        paste(wall, LOGO, (50 + 100 * x, 50 + 100 * y), 80)
    archive.ingest([("wall", wall)])
    assert len(archive.query(QUERY, box=BOX)) == 35


def test_empty_store_returns_no_rows(archive):
    archive.ingest([("blank", np.zeros((40, 40, 3), np.uint8))])
    assert archive.query(QUERY, box=BOX) == []


def test_caption_is_found_among_text_in_same_typeface(archive):
    def render_notice(number, seed):
        picture = render_landscape(seed, *signs.SIZE).copy()
        return picture, signs.paste_notice(picture, number, np.random.default_rng(seed))

    archive.ingest([(f"notice {number}", render_notice(number, number)[0]) for number in range(24)])
    asked = (render_notice(number, 100 + number) for number in range(12, 48))
    results = [[hit.path for hit in archive.query(picture, box=box)] for picture, box in asked]
    assert results[:12] == [[f"notice {number}"] for number in range(12, 24)]
    assert sum(map(len, results[12:])) <= 1, "of 24 captions that are not in the store"


def test_filter_without_pictures_returns_no_rows(store):
    assert store.query(QUERY, box=BOX, channel="none such") == []


def test_full_picture_matches_by_subject_not_background(archive):
    def render_display(subject, seed):
        picture = signs.render_clutter(7)
        picture[80:280, 110:370] = signs.render_clutter(subject)[80:280, 110:370]
        return np.clip(picture + np.random.default_rng(seed).normal(0, 6, picture.shape), 0, 255).astype(np.uint8)

    archive.ingest([(f"subject {number}", render_display(number, number)) for number in range(20, 26)])
    assert [hit.path for hit in archive.query(render_display(22, 0), min_confidence=0.05)] == ["subject 22"]


def test_exemplar_is_resent_to_shard_only_after_eviction(store, monkeypatch):
    sizes, names = [], ("same", "small", "large")
    pictures, placements = [get_picture_id(store, name) for name in names], [POSITIVES[name][1][0] for name in names]
    with ShardSet(store.path).read() as view:
        region = region_of_still(convert_array_to_still(QUERY, 10**6), BOX, view.model).with_instances(
            view, pictures, placements
        )
        candidates, by_owner = region.candidates(pictures, placements), view.scatter_by_shard
        expected = verification.verify(view, region.template, candidates)["log_odds"].tolist()

        def pickle_arguments(arguments):
            sizes.append(len(sent := pickle.dumps(arguments)))
            return pickle.loads(sent)

        monkeypatch.setattr(
            view,
            "scatter_by_shard",
            lambda f, ids, make: by_owner(f, ids, lambda indices: pickle_arguments(make(indices))),
        )
        monkeypatch.setattr(parcels, "MAX_KEPT", 1)  # so the second call finds that three are gone
        for _ in range(2):
            assert verification.verify(view, region.template, candidates)["log_odds"].tolist() == expected
    assert sizes[0] - sizes[1] == pytest.approx(region.template.positives.greys.nbytes, abs=100)
