"""The ways to name a picture or an object, and the error when it is missing."""

import io

import numpy as np
import pytest
from PIL import Image

import smallobjdb
from smallobjdb import Item
from tests.support.pictures import render_photo, save_picture
from tests.support.videos import make_pan_frame, write_test_video

LOGO_BOX = (110, 70, 100, 100)


@pytest.fixture
def item_archive(archive):
    archive.ingest([Item("INA/1", render_photo(1, 1)), Item(7, render_photo(2, 1)), ("unnamed", render_photo(3, 1))])
    return archive


def test_whatever_is_missing_raises_not_found_error(item_archive, tmp_path):
    missing_path = tmp_path / "missing"
    for call in (
        lambda: smallobjdb.open(missing_path),
        lambda: item_archive.picture(99),
        lambda: item_archive.object(99),
        lambda: item_archive.instances("Nobody"),
        lambda: item_archive.unwatch("Nobody"),
        lambda: item_archive.query(id="INA/2"),
        lambda: item_archive.query(missing_path),
        lambda: item_archive.airings(missing_path),
        lambda: item_archive.ingest(manifest=missing_path),
        lambda: item_archive.read_review(missing_path),
        lambda: list(item_archive.query_batch(missing_path)),
    ):
        with pytest.raises(smallobjdb.NotFoundError):
            call()
    with pytest.raises(smallobjdb.UnreadableError, match="no such file"):
        item_archive.similar(missing_path)


def test_name_stands_for_an_object_id(mined_archive):
    first_id, second_id = (entry.id for entry in mined_archive.objects())
    mined_archive.name(first_id, "Café")
    assert mined_archive.object("CAFE\u0301").id == first_id
    assert mined_archive.instances(object="Café") == mined_archive.instances(first_id)
    assert mined_archive.query(object="Café") == mined_archive.query(object=first_id)
    assert mined_archive.hide(second_id, ["Café"])[1].id == first_id
    assert mined_archive.name("Café", "Tea").id == first_id
    mined_archive.name(second_id, "TEA")
    assert mined_archive.object("TEA").id == second_id
    with pytest.raises(smallobjdb.UsageError, match="all named 'tea'"):
        mined_archive.object("tea")


def test_rows_have_the_id_and_queries_take_it(item_archive):
    hits = item_archive.query(id=7, box=LOGO_BOX)
    assert {hit.id for hit in hits} == set(hits.to_pandas()["id"].replace({np.nan: None})) == {"INA/1", 7, None}
    assert item_archive.similar(id="INA/1")[0].as_row()["id"] == "INA/1"
    assert [source.id for source in item_archive.list()] == ["INA/1", 7, None]
    assert [type(item_id) for item_id in item_archive.list()[1:].to_pandas()["id"]] == [int, type(None)]
    assert item_archive.watch(id="INA/1", box=LOGO_BOX, name="Logo").instance_count == 3
    item_archive.ingest(Item(7, render_photo(4)))
    assert [row.picture for row in item_archive.similar(id=7)] == [3]
    item_archive.remove(ids=7)
    with pytest.raises(smallobjdb.NotFoundError, match="id=7"):
        item_archive.similar(id=7)


def test_each_kind_of_content_gives_the_same_hits(item_archive, tmp_path):
    pixels = render_photo(5, 1)
    path = save_picture(pixels, tmp_path / "query.png")
    data, expected = path.read_bytes(), item_archive.query(path, box=LOGO_BOX)
    assert len(expected) == 3
    with path.open("rb") as file, Image.open(path) as image:
        for content in (pixels, data, bytearray(data), memoryview(data), io.BytesIO(data), file, image):
            assert item_archive.query(content, box=LOGO_BOX) == expected
        assert item_archive.watch(image, name="Logo", box=LOGO_BOX).instance_count == 3
        queries = [{"image": str(path), "box": LOGO_BOX}, {"id": "a", "image": file, "box": np.array(LOGO_BOX)}]
        answers = list(item_archive.query_batch([*queries, {"image": b"text"}]))
    assert [(answer.query, answer.rows) for answer in answers] == [(str(path), expected), ("a", expected), (2, [])]
    assert "cannot be read" in answers[2].cause
    with pytest.raises(smallobjdb.UsageError, match=r'batch\[1\].*"image"'):
        list(item_archive.query_batch([queries[0], {"path": path}]))
    with path.open() as file, pytest.raises(smallobjdb.UsageError, match="text mode"):
        item_archive.query(file)
    with pytest.raises(smallobjdb.UnreadableError, match=r"^The image cannot be read"):
        item_archive.query(io.BytesIO(b"text"))


def test_video_is_accepted_as_bytes_a_file_or_an_id(archive, tmp_path):
    path = tmp_path / "clip.mp4"
    write_test_video(path, lambda seconds: make_pan_frame(1, seconds), 5, rate=10)
    archive.ingest(Item("tape", path.read_bytes()))
    with path.open("rb") as file:
        for content in (path.read_bytes(), file):
            assert archive.similar(content, at=1)[0].id == "tape"
            assert [airing.id for airing in archive.airings(content)] == ["tape"]
    assert archive.similar(id="tape", at=1)[0].id == "tape"
