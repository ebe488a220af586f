"""A shard that is restored from an older backup, and stores that were curated before they became shards."""

import shutil

import pytest

import smallobjdb
from smallobjdb.catalog import instance_search
from tests.support.pictures import render_photo
from tests.support.stores import LOGO_BOX, ingest_photos, write_shard_file


def get_instance_paths(archive, name):
    [match] = [candidate for candidate in archive.objects() if candidate.name == name]
    return {instance.path for instance in archive.instances(match.id)}


@pytest.mark.filterwarnings("ignore:.*older than the others")
@pytest.mark.parametrize(("restored_name", "is_ingested_alone"), [("a", False), ("b", False), ("b", True)])
def test_restored_shard_is_refused_until_repaired(tmp_path, restored_name, is_ingested_alone):
    file, restored_store = write_shard_file(tmp_path, "a", "b"), tmp_path / f"{restored_name}.store"
    ingest_photos(file, range(2), logo=1)
    with smallobjdb.open(file, writable=True) as archive:
        archive.watch(render_photo(0, 1), box=LOGO_BOX, name="logo")
        archive.backup(tmp_path / "copy")
    ingest_photos(file, range(2, 4), logo=1)
    shutil.rmtree(restored_store)
    shutil.copytree(tmp_path / "copy" / restored_store.name, restored_store)
    if is_ingested_alone:
        ingest_photos(restored_store, range(10, 13), logo=2)
    message = rf"{restored_name}\.store is older.*--repair"
    with smallobjdb.open(file, writable=True) as archive:
        with pytest.raises(smallobjdb.DamagedError, match=message):
            archive.ingest([("other", render_photo(20, 2))])
        with pytest.raises(smallobjdb.DamagedError, match=message):
            archive.backup(tmp_path / "copy", update=True)
        assert [(fault.store, fault.part) for fault in archive.check()] == [(str(restored_store), "shard")]
        assert [fault.repaired for fault in archive.check(repair=True)] == [True]
        archive.ingest([("other", render_photo(20, 2))])
        archive.ingest([(f"photo{seed}", render_photo(seed, 1)) for seed in range(4)])
        assert get_instance_paths(archive, "logo") == {f"photo{seed}" for seed in range(4)}
        assert archive.check() == []


def test_curated_objects_of_a_second_store_are_imported_once(tmp_path):
    for name, seed in ("a", 0), ("b", 10):
        ingest_photos(tmp_path / f"{name}.store", [seed], logo=1)
        ingest_photos(tmp_path / f"{name}.store", range(seed + 1, seed + 4), logo=2)
        with smallobjdb.open(tmp_path / f"{name}.store", writable=True) as archive:
            archive.watch(render_photo(0, 1), box=LOGO_BOX, name="shared")
    with smallobjdb.open(tmp_path / "b.store", writable=True) as archive:
        archive.reject(archive.watch(render_photo(11, 2), box=LOGO_BOX, name="second").id, picture=3)
    file = write_shard_file(tmp_path, "a", "b")
    with pytest.warns(smallobjdb.Notice, match="apply only after they are imported"):
        smallobjdb.open(file).close()
    for seed in 20, 21:
        ingest_photos(file, [seed], logo=2)
    with smallobjdb.open(file, writable=True) as archive:
        assert get_instance_paths(archive, "shared") == {"photo0", "photo10"}
        assert get_instance_paths(archive, "second") == {f"photo{seed}" for seed in (1, 2, 3, 11, 12, 20, 21)}
        [second] = [candidate for candidate in archive.objects() if candidate.name == "second"]
        archive.reject(second.id, picture=(1 << 32) + 3, undo=True)
        assert "photo13" in get_instance_paths(archive, "second")
        assert archive.check() == []


@pytest.mark.filterwarnings("ignore:.*(near misses|after they are imported)")
def test_import_keeps_near_misses_and_outline_history(tmp_path, monkeypatch):
    def list_boxes(rows):
        return sorted((row.path, row.box) for row in rows)

    def list_near_misses(archive):
        return list_boxes(row for row in archive.review() if row.origin == "candidate")

    ingest_photos(tmp_path / "a.store", [0], logo=3)
    ingest_photos(tmp_path / "b.store", range(10, 13), logo=1)
    ingest_photos(tmp_path / "b.store", range(13, 16), logo=2)
    with smallobjdb.open(tmp_path / "b.store", writable=True) as archive:
        redrawn_id = archive.watch(render_photo(0, 1), box=LOGO_BOX, name="redrawn").id
        original_rows = archive.instances(redrawn_id)
        x, y, width, height = original_rows[0].box
        archive.confirm(
            redrawn_id, picture=original_rows[0].picture, box=(x, y, width, height * 0.7), all_instances=True
        )
        with monkeypatch.context() as patch:
            patch.setattr(instance_search, "DEFAULT_CONFIDENCE", 2.0)
            archive.watch(render_photo(0, 2), box=LOGO_BOX, name="missed")
        expected_near_misses = list_near_misses(archive)
    file = write_shard_file(tmp_path, "a", "b")
    ingest_photos(file, [20], logo=3)
    with smallobjdb.open(file, writable=True) as archive:
        assert expected_near_misses and list_near_misses(archive) == expected_near_misses
        redrawn_rows = archive.instances("redrawn")
        assert list_boxes(redrawn_rows) != list_boxes(original_rows)
        [picture] = [row.picture for row in redrawn_rows if row.path == original_rows[0].path]
        archive.confirm("redrawn", picture=picture, box=(x, y, width, height * 0.7), all_instances=True, undo=True)
        assert list_boxes(archive.instances("redrawn")) == list_boxes(original_rows)
        assert archive.check() == []
