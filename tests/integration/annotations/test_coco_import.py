"""COCO files as annotation tools write them."""

import json
import shutil

import pytest

import smallobjdb
from smallobjdb import boxes
from smallobjdb.catalog import instances
from smallobjdb.catalog.transaction import edit_catalog
from smallobjdb.errors import Notice
from tests.support.pictures import render_photo, save_picture

HASH = "3fa91c07" * 4
BOX = (30, 40, 100, 50)
FILE_NAMES = ["day1/market.jpg", "day1/Café stall (2).jpg", "day1/0001.jpg", "day2/0001.jpg", "day2/scan.png"]


@pytest.fixture(scope="module")
def template_store(tmp_path_factory):
    """A store of 320 by 240 pictures, in each of which the object Acme has one instance at BOX."""
    directory = tmp_path_factory.mktemp("coco")
    with smallobjdb.open(directory / "template.store", writable=True) as archive:
        for seed, name in enumerate(FILE_NAMES):
            archive.ingest(save_picture(render_photo(seed), directory / name))
        rows = instances.allocate_instances(len(FILE_NAMES))
        rows["picture"] = rows["scene"] = range(len(rows))
        rows["box"], rows["pose"], rows["confidence"] = BOX, boxes.make_scaling(1, 1), 0.9
        with edit_catalog(archive._shards, "curation") as draft:
            instances.write_rows(draft, draft.create_object(name="Acme Inc", box=BOX).id, rows)
    return directory / "template.store"


@pytest.fixture
def archive(template_store, tmp_path):
    with smallobjdb.open(shutil.copytree(template_store, tmp_path / "copy.store"), writable=True) as opened:
        yield opened


def import_coco(archive, images, annotations, category="Acme Inc", undo=False):
    document = {
        "images": [{"id": index, "width": 320, "height": 240, **image} for index, image in enumerate(images)],
        "annotations": [{"id": 70, "image_id": "0", "category_id": 5, **annotation} for annotation in annotations],
        "categories": [{"id": 5, "name": category}],
    }
    path = archive.path.parent / "review.json"
    path.write_text(json.dumps(document))
    (result,) = archive.read_review(path, undo=undo)
    return result.confirmed, result.moved, result.added, result.rejected


def get_confirmed(archive):
    return [(row.picture, row.box) for row in archive.instances(1) if row.origin == "confirmed"]


@pytest.mark.parametrize(
    ("file_name", "expected_picture"),
    [
        ("images/3fa91c07-market.jpg", 0),
        ("/data/upload/1/3fa91c07__market.jpg", 0),
        (f"market_jpg.rf.{HASH}.jpg", 0),
        (f"train/3fa91c07-market_jpg.rf.{HASH}.jpg", 0),
        ("C:\\labels\\images\\MARKET.JPG", 0),
        ("3fa91c07-Cafe\u0301_stall_2.jpg", 1),
        ("/data/local-files/?d=Caf%C3%A9%20stall%20(2).jpg", 1),
        ("/mnt/copy/day2/0001.jpg", 3),
        (f"scan_png.rf.{HASH}.jpg", 4),
    ],
)
def test_renamed_image_is_matched(archive, file_name, expected_picture):
    assert import_coco(archive, [{"file_name": file_name}], [{"bbox": BOX}], category="acme-inc") == (1, 0, 0, 0)
    assert get_confirmed(archive) == [(expected_picture, BOX)]


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([{"file_name": "day3/market.jpg"}], "None of the images.*day3/market.jpg"),
        ([{"file_name": "20260302-market.jpg"}], "None of the images"),
        ([{"file_name": "removed/market.jpg", "picture": 99}], "None of the images"),
        ([{"file_name": "images/3fa91c07-0001.jpg"}], "matches 2 stored pictures"),
        ([{"file_name": f"market_jpg.rf.{digit}{HASH}.jpg"} for digit in "12"], "match the same stored picture"),
    ],
)
def test_different_or_ambiguous_image_is_not_matched(archive, images, message):
    with pytest.raises(smallobjdb.Error, match=message):
        import_coco(archive, images, [{"bbox": BOX}])


@pytest.mark.parametrize(
    ("size", "annotation"),
    [
        pytest.param((240, 320), {"bbox": BOX}, id="exchanged size"),
        pytest.param((240, 320), {"bbox": [40, 190, 50, 100]}, id="EXIF orientation 6 ignored"),
        pytest.param((120, 160), {"bbox": [75, 15, 25, 50]}, id="EXIF orientation 8 ignored, resized"),
        pytest.param((640, 640), {"bbox": [60, 106.7, 200, 133.3]}, id="stretched"),
        pytest.param((640, 640), {"bbox": [60, 160, 200, 100]}, id="letterboxed"),
        pytest.param((320, 240), {"bbox": [55, 15, 50, 100], "attributes": {"rotation": 270}}, id="CVAT"),
        pytest.param((320, 240), {"bbox": [80, 65, 50, 100, 90], "bbox_mode": 4}, id="Detectron2"),
        pytest.param((320, 240), {"bbox": [80, 40, 130, 65, 80, 90, 30, 65]}, id="corners"),
        pytest.param((320, 240), {"segmentation": [[80, 40, 130, 65, 80, 90, 30, 65]]}, id="polygon"),
    ],
)
def test_boxes_are_mapped_to_the_upright_picture(archive, size, annotation):
    image = {"file_name": "market.jpg", "width": size[0], "height": size[1]}
    assert import_coco(archive, [image], [annotation]) == (1, 0, 0, 0)
    assert get_confirmed(archive) == [(0, BOX)]


def test_rotated_box_becomes_its_bounding_box(archive):
    import_coco(archive, [{"file_name": "market.jpg"}], [{"bbox": BOX, "attributes": {"rotation": 30}}])
    assert get_confirmed(archive)[0][1] == pytest.approx((24.199, 18.349, 111.603, 93.301), abs=0.1)


def test_image_with_ambiguous_orientation_is_skipped(archive):
    image = {"file_name": "market.jpg", "width": 240, "height": 320}
    with pytest.warns(Notice, match="exchanged.*market.jpg"):
        assert import_coco(archive, [image], [{"bbox": [150, 150, 40, 40]}]) == (0, 0, 0, 0)


@pytest.mark.parametrize(
    "annotation",
    [
        {},
        {"bbox": [1, 2, 3, 4, 0.5]},
        {"bbox": [1, 2, 0, 4]},
        {"bbox": [1, 2, "wide", 4]},
        {"bbox": [900, 2, 30, 40]},
        {"bbox": BOX, "image_id": 9},
        {"bbox": BOX, "category_id": 9},
        {"bbox": BOX, "attributes": {"rotation": "left"}},
    ],
)
def test_error_names_annotation(archive, annotation):
    with pytest.raises(smallobjdb.Error, match="annotation 71"):
        import_coco(archive, [{"file_name": "market.jpg"}], [{"bbox": BOX}, {"id": 71, **annotation}])
    assert get_confirmed(archive) == []


def test_undo_writes_the_instances_a_constant_number_of_times(archive, monkeypatch):
    archive.confirm(1, picture=0)
    before, images = archive.instances(1), [{"file_name": "market.jpg"}]
    annotations = [{"bbox": [10 * index, 200, 8, 8]} for index in range(30)]
    assert import_coco(archive, images, annotations) == (0, 0, 30, 1)
    calls, write_rows = [], instances.write_rows
    monkeypatch.setattr(instances, "write_rows", lambda *arguments: calls.append(write_rows(*arguments)))
    assert import_coco(archive, images, annotations, undo=True) == (30, 0, 0, 1)
    assert 0 < len(calls) <= 2
    assert archive.instances(1) == before and len(archive.crops(1)) == 1 and not archive.check()
