"""Reject, confirm and split: persistence, generalisation to similar instances, and undo."""

import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

import smallobjdb
from smallobjdb import boxes
from smallobjdb.catalog import instances, object_records
from smallobjdb.catalog.updates import ObjectUpdate, commit_updates
from smallobjdb.demos.synthetic import paste, render_emblem, render_landscape
from tests.support.cli import read_cli_rows, run_cli
from tests.support.logo_stores import get_instance_logos, get_objects_by_logo, make_logo_photos
from tests.support.pictures import save_picture

SIDE = 240
POSES = {}


def make_logo(kind):
    """The logo, or a look-alike in which a small square is turned half round."""
    pixels = render_emblem(1, SIDE).copy()
    if kind == "alike":
        pixels[85:145, 90:150] = pixels[85:145, 90:150][::-1, ::-1].copy()
    return pixels


def make_photos(kind, seeds):
    for seed in seeds:
        picture, random = render_landscape(seed, 320, 240).copy(), np.random.default_rng(seed)
        centre, side, angle = random.uniform((80, 75), (240, 165)), random.uniform(75, 115), random.uniform(-12, 12)
        paste(picture, make_logo(kind), tuple(centre), side, angle=angle)
        cos, sin = np.cos(np.radians(angle)), np.sin(np.radians(angle))
        rotation = np.array([[cos, -sin], [sin, cos]]) * side / SIDE
        POSES[f"{kind}-{seed}"] = np.column_stack([rotation, centre - rotation @ (SIDE / 2, SIDE / 2)])
        yield f"{kind}-{seed}", picture


def get_picture_ids(archive):
    return {Path(row.path).stem: row.picture for row in archive.list()}


def commit_instances(archive, object_id, names=None, **fields):
    """Commit these pictures' planted logos as one object's instances, as a run of `mine` that confuses them would."""
    selected = {name: picture for name, picture in get_picture_ids(archive).items() if name in (names or POSES)}
    rows = instances.allocate_instances(len(selected))
    rows["picture"] = rows["scene"] = [*selected.values()]
    rows["pose"], rows["confidence"] = [POSES[name] for name in selected], np.linspace(0.99, 0.9, len(rows))
    rows["box"] = [boxes.map_box(POSES[name], (0, 0, SIDE, SIDE)) for name in selected]
    with archive._shards.read() as view:
        revision = view.call_primary_shard(object_records.read_catalog_state).revision
    update = ObjectUpdate(
        id=object_id, kind="object", box=(0, 0, SIDE, SIDE), detail=1.0, cover=0.1, added=rows, **fields
    )
    return commit_updates(archive._shards, [update], revision=revision)[0]


def list_variants(archive, object_id, **options):
    return sorted(Path(row.path).name.split("-")[0] for row in archive.instances(object_id, **options))


@pytest.fixture(scope="module")
def mixed_store_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("confused") / "s"
    with smallobjdb.open(path, writable=True) as archive:
        archive.ingest(
            [*make_photos("alike", range(4)), *make_photos("true", range(4, 10)), *make_photos("alike", [10])],
            channel="old",
        )
        assert commit_instances(archive, None) == 1
    return path


@pytest.fixture
def mixed_archive(mixed_store_path, tmp_path):
    """Object 1 holds six true instances and five look-alikes, and its best exemplars are look-alikes."""
    with smallobjdb.open(shutil.copytree(mixed_store_path, tmp_path / "s"), writable=True) as archive:
        yield archive


def test_reject_excludes_similar_instances_until_undone(mixed_archive):
    before = mixed_archive.instances(1)
    assert mixed_archive.reject(1, picture=1).instance_count == 6 and list_variants(mixed_archive, 1) == ["true"] * 6
    assert sorted(row.origin for row in mixed_archive.instances(1, rejected=True)) == ["rejected"] + ["ruled out"] * 4
    assert mixed_archive.objects_in(0) == [] and mixed_archive.object(1).picture in range(4, 10)
    mixed_archive.reject(1, picture=1, undo=True)
    assert mixed_archive.instances(1) == before and not mixed_archive.check()


@pytest.mark.filterwarnings("ignore::smallobjdb.Notice")
def test_rejections_survive_updates_removal_and_compaction(mixed_archive):
    mixed_archive.reject(1, picture=1)
    commit_instances(mixed_archive, 1, replace=True)
    assert list_variants(mixed_archive, 1) == ["true"] * 6
    mixed_archive.ingest([*make_photos("alike", [20, 21]), *make_photos("true", [22, 23])], channel="new")
    mixed_archive.remove(channel="old")
    mixed_archive.compact()
    commit_instances(mixed_archive, 1)
    assert list_variants(mixed_archive, 1) == ["true"] * 2 and not mixed_archive.check()


def test_watch_rejections_survive_ingest_and_mining(mixed_archive):
    watched = mixed_archive.watch(make_logo("true"), name="One").id
    assert list_variants(mixed_archive, watched) == ["alike"] * 5 + ["true"] * 6
    mixed_archive.reject(watched, picture=1)
    mixed_archive.ingest([*make_photos("alike", [20, 21]), *make_photos("true", [22, 23])])
    mixed_archive.mine()
    assert list_variants(mixed_archive, watched) == ["true"] * 8
    mixed_archive.watch(make_logo("true")[10:-10, 10:-10], name="One")
    mixed_archive.ingest(list(make_photos("alike", [24])))
    assert list_variants(mixed_archive, watched) == ["true"] * 8


def test_incremental_watch_excludes_same_negatives_as_query(mixed_archive):
    watched = mixed_archive.watch(make_logo("true"), name="One").id
    mixed_archive.merge(watched, undo=True)
    mixed_archive.ingest([*make_photos("alike", [20]), *make_photos("true", [22])])
    assert {row.path for row in mixed_archive.instances(watched)} == {
        row.path for row in mixed_archive.query(make_logo("true"))
    }


def test_reject_of_typical_instance_does_not_generalise(mined_archive):
    one = get_objects_by_logo(mined_archive)[1]
    assert mined_archive.reject(one.id, picture=2).instance_count == 4
    watched = mined_archive.watch(render_emblem(2, 200), name="Two")
    assert mined_archive.reject(watched.id, picture=5).instance_count == watched.instance_count - 1
    mined_archive.mine()
    assert 2 not in [row.picture for row in mined_archive.instances(one.id)]


def test_ruled_out_instances_are_not_used_as_positives(mixed_archive):
    mixed_archive.reject(1, picture=1)
    assert mixed_archive.reject(1, picture=4).instance_count == 5


def test_reject_stops_at_true_instances_within_appearance(archive, tmp_path):
    samples = [*make_photos("alike", range(2)), *make_photos("true", range(4, 8)), *make_photos("alike", [10])]
    lines = [
        f"{save_picture(pixels, tmp_path / f'{name}.png')},late,2026-03-02T20:00:0{n}"
        for n, (name, pixels) in enumerate(samples)
    ]
    (tmp_path / "frames.csv").write_text("\n".join(["path,recording,time", *lines]))
    archive.ingest(manifest=tmp_path / "frames.csv")
    assert archive.object(commit_instances(archive, None)).appearances == 1
    assert (
        archive.reject(1, picture=0).instance_count == 4
        and list_variants(archive, 1, each_picture=True) == ["true"] * 4
    )
    assert archive.reject(1, picture=0, undo=True).instance_count == 7


def test_confirm_retains_adds_and_moves_instances(mixed_archive):
    before = mixed_archive.instances(1)
    mixed_archive.confirm(1, picture=4)
    mixed_archive.confirm(
        1, picture=5, box=(moved := tuple(round(row) + 6.0 for row in mixed_archive.objects_in(5)[0].box))
    )
    mixed_archive.confirm(1, picture=4, box=(0, 0, 24, 24))
    commit_instances(mixed_archive, 1, ["true-9"], replace=True)
    rows = mixed_archive.instances(1)
    assert sorted((row.picture, row.origin) for row in rows) == [(4, "confirmed")] * 2 + [
        (5, "confirmed"),
        (9, "found"),
    ]
    assert {moved, (0, 0, 24, 24)} < {row.box for row in rows}
    with pytest.raises(smallobjdb.UsageError, match="2 times; give the box"):
        mixed_archive.reject(1, picture=4)
    mixed_archive.confirm(1, picture=4, box=(0, 0, 24, 24), undo=True)
    mixed_archive.confirm(1, picture=4, undo=True)
    mixed_archive.confirm(1, picture=5, undo=True)
    assert set(map(repr, mixed_archive.instances(1))) > {repr(row) for row in before if row.picture in (4, 5)}


def test_later_correction_overrides_earlier_until_undone(mixed_archive):
    mixed_archive.reject(1, picture=1)
    assert mixed_archive.confirm(1, picture=1).instance_count == 11
    assert mixed_archive.confirm(1, picture=1, undo=True).instance_count == 6
    assert mixed_archive.confirm(1, picture=2).instance_count == 10  # The fellows look like a confirmed view now.


def test_instance_added_to_watch_becomes_query(unmined_archive):
    watched = unmined_archive.watch(render_emblem(1, 200), name="Brand").id
    hit = unmined_archive.query(render_emblem(2, 200))[0]
    assert get_instance_logos(unmined_archive.confirm(watched, picture=hit.picture, box=hit.box)) == [1] * 5 + [2] * 4
    assert get_instance_logos(unmined_archive.confirm(watched, picture=hit.picture, undo=True)) == [1] * 5


def test_split_classifies_existing_and_new_instances(mixed_archive):
    new, old = mixed_archive.split(1, picture=[0, 3])
    assert (list_variants(mixed_archive, new.id), list_variants(mixed_archive, old.id)) == (["alike"] * 5, ["true"] * 6)
    mixed_archive.ingest([*make_photos("alike", [20, 21]), *make_photos("true", [22, 23])])
    commit_instances(mixed_archive, old.id, ["alike-20", "true-22", "alike-1"])
    commit_instances(mixed_archive, new.id, ["alike-21", "true-23"])
    assert (list_variants(mixed_archive, new.id), list_variants(mixed_archive, old.id)) == (["alike"] * 7, ["true"] * 8)
    assert mixed_archive.preview_merge(old.id, new.id).merged.instance_count == 15
    (whole,) = mixed_archive.split(1, picture=[0], undo=True)
    assert mixed_archive.objects() == [whole] == [mixed_archive.object(new.id)] and not mixed_archive.check()
    assert [row.origin for row in whole.instances] == ["found"] * 15


def test_split_separates_merged_objects(mined_archive):
    (merged,) = mined_archive.merge(get_objects_by_logo(mined_archive)[1].id, get_objects_by_logo(mined_archive)[2].id)
    assert list(map(get_instance_logos, mined_archive.split(merged.id, picture=5))) == [[2] * 4, [1] * 5]
    mined_archive.ingest([*make_logo_photos([30], 1), *make_logo_photos([31], 2)])
    mined_archive.mine()
    assert sorted(map(get_instance_logos, mined_archive.objects())) == [[1] * 6, [2] * 5]


def test_review_lists_unreviewed_by_ascending_confidence(mixed_archive):
    assert [row.picture for row in mixed_archive.review(limit=3)] == [10, 9, 8]
    mixed_archive.confirm(1, picture=9)
    mixed_archive.reject(1, picture=10)
    assert [row.picture for row in mixed_archive.review(1)] == [8, 7, 6, 5, 4]


@pytest.mark.parametrize("stripped", [False, True], ids=["as exported", "as another tool saves it"])
def test_read_review_applies_coco_edits(mixed_archive, tmp_path, stripped):
    (path,) = smallobjdb.export(mixed_archive, tmp_path / "review.json", format="coco")
    coco, before = json.loads(path.read_text()), mixed_archive.instances(1)
    names = {image["id"]: image["file_name"] for image in coco["images"]}
    coco["annotations"] = annotations = [
        row for row in coco["annotations"] if names[row["image_id"]].startswith("true")
    ]
    annotations[0]["bbox"][0] += 12
    annotations.append(annotations[1] | {"bbox": [0, 0, 20, 20]})
    if stripped:
        coco["images"] = [
            {key: image[key] for key in ("id", "file_name", "width", "height")} for image in coco["images"]
        ]
        coco["categories"] = [{"id": 1, "name": "background"}, {"id": 2, "name": "Object 1"}]
        coco["annotations"] = [row | {"category_id": 2} for row in annotations]
    path.write_text(json.dumps(coco), encoding="utf-8-sig" if stripped else "utf-8")
    (done,) = mixed_archive.read_review(path)
    assert (done.object, done.confirmed, done.moved, done.added, done.rejected) == (1, 5, 1, 1, 5)
    assert list_variants(mixed_archive, 1) == ["true"] * 7 and mixed_archive.review() == []
    mixed_archive.read_review(path, undo=True)
    assert mixed_archive.instances(1) == before and not mixed_archive.check()


def test_invalid_corrections_raise_and_change_nothing(mixed_archive, tmp_path):
    before = mixed_archive.instances(1)
    image = {"id": 1, "file_name": "true-4"}
    box = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 9, 9]}
    files = {
        "not a COCO file": [],
        "no object has that name": {"images": [image], "annotations": [box], "categories": [{"id": 1, "name": "X"}]},
        "None of the images": {"images": [image | {"file_name": "x"}], "annotations": [], "categories": []},
    }
    for message, content in files.items():
        (tmp_path / "bad.json").write_text(json.dumps(content))
        with pytest.raises(smallobjdb.Error, match=message):
            mixed_archive.read_review(tmp_path / "bad.json")
    for call, message in [
        (lambda: mixed_archive.reject(1, picture=99), "no picture 99"),
        (lambda: mixed_archive.reject(9, picture=0), "no object 9"),
        (lambda: mixed_archive.reject(1, picture=0, box=(0, 0, 5, 5)), "no instance at that box"),
        (lambda: mixed_archive.reject(1, picture=0, undo=True), "no rejection to undo"),
        (lambda: mixed_archive.confirm(1, picture=0, box=(900, 0, 5, 5)), "covers no pixel"),
        (lambda: mixed_archive.split(1, picture=range(11)), "every instance"),
        (lambda: mixed_archive.split(1, picture=0, undo=True), "no split to undo"),
    ]:
        with pytest.raises(smallobjdb.Error, match=message):
            call()
    assert mixed_archive.instances(1) == before and mixed_archive.crops() == []


def test_curation_survives_concurrent_ingest_and_mining(mined_archive):
    one, two = (get_objects_by_logo(mined_archive)[logo].id for logo in (1, 2))
    mining, decided = threading.Event(), threading.Event()

    def wait_for_curation(phase, done, total):
        if phase == "mining" and not mining.is_set():
            mining.set()
            decided.wait(60)

    def run_ingest_and_mine():
        with smallobjdb.open(mined_archive.path, writable=True, progress=wait_for_curation) as other:
            other.ingest([*make_logo_photos([30, 31], 1), *make_logo_photos([32], 2)])
            other.mine()

    (worker := threading.Thread(target=run_ingest_and_mine)).start()
    mined_archive.confirm(one, picture=0)
    assert mining.wait(300)
    mined_archive.reject(one, picture=1)
    mined_archive.name(one, "One")
    mined_archive.hide(two)
    decided.set()
    worker.join()
    (listed,) = mined_archive.objects()
    assert (listed.name, get_instance_logos(listed), get_instance_logos(mined_archive.object(two))) == (
        "One",
        [1] * 6,
        [2] * 5,
    )
    assert {row.picture: row.origin for row in listed.instances if row.picture < 2} == {0: "confirmed"}


def test_cli_applies_corrections(mixed_archive):
    new, old = read_cli_rows("split", mixed_archive.path, 1, "--picture", 0, 3)
    assert (new["instances"], old["instances"]) == (5, 6)
    assert read_cli_rows("reject", mixed_archive.path, 1, "--picture", 4)[0]["instances"] == 5
    assert read_cli_rows("confirm", mixed_archive.path, 1, "--picture", 4, "--box", "0,0,30,30")[0]["instances"] == 6
    assert run_cli("review", mixed_archive.path, 1, "--format", "csv").stdout.count("found") == 5


@pytest.mark.filterwarnings("ignore::smallobjdb.Notice")
def test_corrections_and_watches_work_across_shards(tmp_path):
    (tmp_path / "all.toml").write_text('shards = ["a", "b"]')
    with smallobjdb.open(tmp_path / "all.toml", writable=True) as archive:
        archive.ingest([*make_photos("alike", range(3)), *make_photos("true", range(4, 8))], channel="old")
        assert max(get_picture_ids(archive).values()) >> 32 == 1
        commit_instances(archive, None)
        assert archive.reject(1, picture=get_picture_ids(archive)["alike-1"]).instance_count == 4
        samples = archive.instances(1)[-1]
        watched = archive.watch(samples, name="One").id
        archive.remove(channel="old")
        archive.ingest(list(make_photos("true", [22, 23])))
        assert list_variants(archive, watched) == ["true"] * 2 and not archive.check()
