"""Watches with several designs, and persistence of curation after removal."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw

import smallobjdb
from smallobjdb import boxes
from smallobjdb.catalog.query_regions import make_object_regions
from smallobjdb.demos.synthetic import render_emblem
from tests.support.cli import read_cli_rows
from tests.support.logo_stores import GROUND_TRUTH, get_instance_logos, get_objects_by_logo, make_logo_photos
from tests.support.pictures import render_photo
from tests.support.videos import make_pan_frame, write_test_video


def test_watch_matches_query_results(unmined_archive):
    watched = unmined_archive.watch(picture=0, box=GROUND_TRUTH["1-0"][1], name="One")
    locations = [
        {(row.picture, row.box) for row in rows}
        for rows in (watched.instances, unmined_archive.query(picture=0, box=GROUND_TRUTH["1-0"][1]))
    ]
    assert locations[0] == locations[1] and len(locations[0]) == 5


def test_watch_adds_or_replaces_designs_of_existing_name(mined_archive):
    two = get_objects_by_logo(mined_archive)[2].id
    first = mined_archive.watch(render_emblem(1, 200), name="Brand")
    both = mined_archive.watch(render_emblem(2, 200), name="Brand")
    assert (both.id, both.designs, get_instance_logos(both)) == (first.id, 2, [1] * 5 + [2] * 4)
    assert mined_archive.watch(render_emblem(2, 200), name="Brand") == both and mined_archive.objects() == [both]
    assert len(mined_archive.query(object=both.id)) == 9
    mined_archive.ingest([*make_logo_photos([30], 1), *make_logo_photos([31], 2)])
    assert mined_archive.object(both.id).instance_count == 11
    replaced = mined_archive.watch(render_emblem(1, 180), name="Brand", replace=True)
    assert (replaced.id, replaced.designs, get_instance_logos(replaced)) == (first.id, 1, [1] * 6)
    assert get_instance_logos(mined_archive.object(two)) == [2] * 4 and not mined_archive.check()


def test_watch_adopts_mined_object_without_duplicates(mined_archive):
    one, two = (get_objects_by_logo(mined_archive)[logo].id for logo in (1, 2))
    mined_archive.name(two, "Two")
    assert mined_archive.watch(render_emblem(2, 200), name="Two").id == two
    watched = mined_archive.watch(render_emblem(1, 200), name="One")
    assert watched.merged == (one,) and len(mined_archive.objects_in(0)) == 1 and len(mined_archive.instances()) == 9
    for logo in (render_emblem(1, 200), render_emblem(1, 160)):
        mined_archive.unwatch("One")
        again = mined_archive.watch(logo, name="One")
        assert (again.id, again.designs, again.instance_count) == (watched.id, 1, 5)
    assert sum(row.appearances for row in mined_archive.timeline()) == 9 and len(mined_archive.objects()) == 2


def test_unwatch_accepts_member_name_or_id(mined_archive):
    two = mined_archive.name(get_objects_by_logo(mined_archive)[2].id, "Two").id
    mined_archive.merge(two, mined_archive.watch(render_emblem(1, 200), name="One").id)
    for name_or_id in ("Two", "One", two):
        assert mined_archive.watch(render_emblem(1, 200), name="Two").designs == 1
        with pytest.raises(smallobjdb.Error, match="needs a name"):
            mined_archive.name(two, undo=True)
        assert not mined_archive.unwatch(name_or_id).watched


def test_interrupted_watch_commits_nothing(unmined_archive):
    def raise_interrupt(phase, done, total):
        if phase == "watching" and done:
            raise KeyboardInterrupt

    with (
        smallobjdb.open(unmined_archive.path, writable=True, progress=raise_interrupt) as other,
        pytest.raises(KeyboardInterrupt),
    ):
        other.watch(render_emblem(1, 200), name="One")
    assert unmined_archive.objects(kind="all") == [] and unmined_archive.crops() == []


def test_watch_accepts_directory(unmined_archive, tmp_path):
    (tmp_path / "logos" / "Both").mkdir(parents=True)
    for name, logo in (("One.png", 1), ("Both/a.png", 2), ("Both/b.png", 3)):
        Image.fromarray(render_emblem(logo, 200)).save(tmp_path / "logos" / name)
    Image.new("RGB", (80, 80), "white").save(tmp_path / "logos" / "Blank.png")
    with pytest.warns(smallobjdb.Notice, match="Blank.png.*no detail"):
        result = unmined_archive.watch(tmp_path / "logos")
    assert {row.name: (row.designs, row.instance_count) for row in result} == {"One": (1, 5), "Both": (2, 4)}
    stopped = read_cli_rows("watch", unmined_archive.path, tmp_path / "logos", "--undo")
    assert {row["name"] for row in stopped} == {"One", "Both"}
    assert not any(row.watched for row in unmined_archive.objects())


@pytest.mark.filterwarnings("ignore::smallobjdb.Notice")
def test_curation_survives_removal_of_all_pictures(mined_archive):
    mined_archive.ingest(
        [
            *make_logo_photos(range(40, 43), 3),
            *make_logo_photos(range(43, 46), 4),
            *make_logo_photos(range(46, 49), 5),
            *make_logo_photos(range(49, 52), 6),
        ],
        channel="north",
    )
    mined_archive.mine()
    ids = {logo: result.id for logo, result in get_objects_by_logo(mined_archive).items()}
    watched = mined_archive.watch(picture=0, box=GROUND_TRUTH["1-0"][1], name="One").id
    mined_archive.name(ids[2], "Two")
    mined_archive.hide(ids[3])
    mined_archive.merge(ids[4], ids[5])
    mined_archive.remove(channel=["north", "south"])
    mined_archive.compact()
    with pytest.raises(smallobjdb.Error, match="no object"):
        mined_archive.object(ids[6])
    mined_archive.ingest(
        [row for logo in range(1, 6) for row in make_logo_photos(range(50 + 3 * logo, 53 + 3 * logo), logo)]
    )
    mined_archive.mine()
    assert {row.id: get_instance_logos(row) for row in mined_archive.objects()} == {
        watched: [1] * 3,
        ids[2]: [2] * 3,
        ids[4]: [4] * 3 + [5] * 3,
    }
    assert [(row.id, get_instance_logos(row)) for row in mined_archive.objects(hidden="only")] == [(ids[3], [3] * 3)]
    assert mined_archive.object(ids[2]).name == "Two" and not mined_archive.check()


def test_remove_reports_retained_crops_and_drop_erases_them(archive):
    whole = render_photo(7, size=(640, 480))
    archive.ingest([("whole", whole), *make_logo_photos([1], 1)], channel="old")
    archive.watch(whole, name="Whole")
    archive.watch(render_emblem(1, 200), name="Logo")
    with pytest.warns(smallobjdb.Notice, match=r"A small crop .* object 1 \(Whole\) can be recognised"):
        archive.remove(channel="old")
    retained, logo = archive.crops()
    assert (retained.removed, logo.removed) == (True, False) and max(Image.open(io.BytesIO(retained.png)).size) < 270
    assert archive.crops(drop=True) == [retained] and archive.crops() == [logo] and not archive.object(1).watched
    archive.compact()
    stored = b"".join(path.read_bytes() for path in archive.path.rglob("*.mdb"))
    assert logo.png[200:400] in stored and retained.png[200:400] not in stored


def test_clip_watch_accumulates_airings(archive, tmp_path):
    def render_advert(seconds):
        return make_pan_frame(3 + int(seconds // 2), seconds)

    def make_programme(*starts):
        return lambda t: next(
            (render_advert(t - start) for start in starts if 0 <= t - start < 4), make_pan_frame(20 + int(t // 3), t)
        )

    archive.ingest(
        write_test_video(tmp_path / "monday.mp4", make_programme(2.4), 9), channel="north", time="2026-03-02T20:00"
    )
    watched = archive.watch(write_test_video(tmp_path / "advert.mp4", render_advert, 4), name="Advert")
    archive.ingest(
        write_test_video(tmp_path / "tuesday.mp4", make_programme(1.2, 5.2), 11),
        channel="north",
        time="2026-03-03T20:00",
    )
    assert [(row.day, row.appearances) for row in archive.timeline()] == [("2026-03-02", 1), ("2026-03-03", 2)]
    assert [row.seconds for row in archive.timeline()] == pytest.approx([4, 8], abs=0.7)
    airings = archive.instances(watched.id, sort="time")
    assert [row.start for row in airings] == pytest.approx([2.4, 1.2, 5.2], abs=0.4)
    assert archive.reject(watched.id, picture=airings[0].picture).appearances == 2 and not archive.check()
    with pytest.raises(smallobjdb.Error, match="clip and a picture"):
        archive.watch(render_emblem(1, 200), name="Advert")


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_watch_of_padded_artwork_matches_its_main_part_in_later_ingests(unmined_archive, mode):
    artwork = Image.new(mode, (1103, 907), (255, 255, 255, 0)[: len(mode)])
    emblem = Image.fromarray(render_emblem(1, 200)).convert("RGBA")
    artwork.paste(emblem, (400, 300), emblem)
    ImageDraw.Draw(artwork).text((410, 310 + emblem.height), "since 1923", fill="grey", font_size=34)
    watched = unmined_archive.watch(np.asarray(artwork), name="One")
    unmined_archive.ingest(list(make_logo_photos([30, 31, 32], 1)))
    rows = unmined_archive.instances(watched.id)
    assert sorted(row.path for row in rows) == sorted(f"1-{seed}" for seed in (0, 1, 2, 3, 4, 30, 31, 32))
    assert all(boxes.compute_fraction_inside(row.box, GROUND_TRUTH[row.path][1]) > 0.7 for row in rows)
    with unmined_archive._shards.read() as view:
        (region,) = make_object_regions(view, watched.id)
    assert region.artwork and min(region.artwork.box[2:]) > 100  # Scaling the whole file to a crop would give 30.


def test_watch_rejects_blank_box(archive):
    pixels = render_photo(3, size=(400, 300)).copy()
    noise = np.random.default_rng(0).normal(0, 4, (140, 200, 1))
    pixels[80:220, 100:300] = np.linspace(150, 180, 200)[None, :, None] + noise
    archive.ingest([("wall", pixels)])
    for source in {"image": pixels}, {"picture": 0}:
        with pytest.raises(smallobjdb.Error, match="no detail"):
            archive.watch(**source, box=(104, 84, 192, 132), name="Wall")
    assert archive.objects() == []


def test_watch_takes_shared_instances_from_a_partly_covered_object(mined_archive):
    objects = get_objects_by_logo(mined_archive)
    (mixture,) = mined_archive.merge(objects[1].id, objects[2].id)
    watched = mined_archive.watch(render_emblem(2, 200), name="Brand")
    assert get_instance_logos(watched) == [2] * 4 and get_instance_logos(mined_archive.object(mixture.id)) == [1] * 5
    mined_archive.watch(render_emblem(3, 200), name="Brand", replace=True)
    assert mined_archive.object(mixture.id).instance_count == 9 and not mined_archive.check()


@pytest.mark.parametrize("is_watched", [False, True])
def test_confirm_all_instances_redraws_present_and_future_boxes(mined_archive, is_watched):
    def get_boxes():
        return {row.path: row.box for row in mined_archive.instances(object_id)}

    def get_left_half(box):
        return box[0], box[1], box[2] / 2, box[3]

    object_id = get_objects_by_logo(mined_archive)[1].id
    if is_watched:
        object_id = mined_archive.watch(render_emblem(1, 200), name="One").id
    original = get_boxes()
    arguments = {"picture": 0, "box": get_left_half(original["1-0"]), "all_instances": True}
    mined_archive.confirm(object_id, **arguments)
    redrawn = get_boxes()
    assert redrawn["1-0"] == pytest.approx(arguments["box"], abs=0.2) and redrawn.keys() == original.keys()
    for path, box in original.items():  # The instances are rotated differently, so the halves are not exact.
        assert boxes.compute_fraction_inside(redrawn[path], get_left_half(box)) > 0.75
        assert 0.25 < boxes.compute_area(redrawn[path]) / boxes.compute_area(box) < 0.65
    mined_archive.ingest(list(make_logo_photos([30], 1)))
    mined_archive.mine()
    assert boxes.compute_fraction_inside(get_boxes()["1-30"], get_left_half(GROUND_TRUTH["1-30"][1])) > 0.75
    mined_archive.confirm(object_id, **arguments, undo=True)
    assert get_boxes().items() > original.items() and not mined_archive.check()
    assert {row.origin for row in mined_archive.instances(object_id)} == {"found"}
    with pytest.raises(smallobjdb.NotFoundError, match="no redrawn box"):
        mined_archive.confirm(object_id, **arguments, undo=True)
