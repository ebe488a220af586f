"""A store of each released format opens intact, and supports queries and writes."""

import shutil

import pytest

import smallobjdb
from tests.support.stores import PROJECT_ROOT

FIXTURES = sorted((PROJECT_ROOT / "tests/stores").glob("format-*.zip"))


@pytest.fixture(params=FIXTURES, ids=lambda path: path.stem)
def old_archive(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path)
    with smallobjdb.open(tmp_path / "old.store", writable=True) as archive:
        yield archive


def get_objects_by_name(archive):
    return {row.name: row for row in archive.objects()}


def test_released_format_opens_intact(old_archive):
    assert old_archive.check() == []
    rows = old_archive.list()
    assert {row.channel for row in rows} == {"press", "south", "north"}
    assert (rows[0].meta, rows[0].time.isoformat()) == ({"desk": "sport"}, "2026-03-02T00:00:00+01:00")
    assert (
        len(get_objects_by_name(old_archive)["first"].instances) >= 4
        and get_objects_by_name(old_archive)["second"].watched
    )


def test_released_format_supports_queries(old_archive, tmp_path):
    first = get_objects_by_name(old_archive)["first"]
    pictures = {row.picture for row in first.instances}
    assert pictures <= {hit.picture for hit in old_archive.query(picture=first.picture, box=first.box)}
    assert old_archive.similar(old_archive.crop(0))[0].picture == 0
    assert next(old_archive.sampler(prior="paper")).picture in {row.picture for row in old_archive.pictures()}


def test_released_format_supports_writes(old_archive, tmp_path):
    before = get_objects_by_name(old_archive)["first"]
    count = len(before.instances)
    assert old_archive.ingest(tmp_path / "unseen.jpg")[0].status == "added"
    old_archive.mine()
    after = get_objects_by_name(old_archive)["first"]
    assert after.id == before.id and len(after.instances) == count + 1
    assert old_archive.query(tmp_path / "unseen.jpg")[0].path == str(tmp_path / "unseen.jpg")
    with pytest.warns(smallobjdb.Notice, match="crops of removed pictures remain"):
        old_archive.remove(channel="south")
    old_archive.compact()
    assert old_archive.check() == []
