"""Permissions of backups, and `backup --update`."""

import stat

import pytest

import smallobjdb
from smallobjdb.storage import backup
from smallobjdb.storage.store import Store
from tests.support.pictures import render_photo
from tests.support.stores import corrupt_value, get_data_file, get_picture_ids, ingest_photos, write_shard_file


@pytest.fixture
def store(tmp_path):
    ingest_photos(tmp_path / "tv.store", range(3))
    smallobjdb.backup(tmp_path / "tv.store", tmp_path / "copy", update=True)
    return tmp_path / "tv.store"


def read_entries(path):
    with Store(path).read() as snapshot:
        return {key: bytes(value) for key, value in snapshot.iter_entries(())}


@pytest.mark.parametrize("is_sharded", [False, True])
def test_backup_keeps_permissions(tmp_path, is_sharded):
    source_directory = tmp_path / "source"
    source_directory.mkdir()
    source = write_shard_file(source_directory, "a", "b") if is_sharded else source_directory / "a.store"
    ingest_photos(source, range(2))
    for file_mode, directory_mode in (0o640, 0o750), (0o600, 0o700):
        for path in [source_directory, *source_directory.rglob("*")]:
            path.chmod(directory_mode if path.is_dir() else file_mode)
        smallobjdb.backup(source, tmp_path / "copy", update=True)
        paths = [tmp_path / "copy", *(tmp_path / "copy").rglob("*")]
        assert {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in paths} == {
            (False, file_mode),
            (True, directory_mode),
        }


def test_backup_creates_no_parent_directory(store, tmp_path):
    with pytest.raises(smallobjdb.Error, match="unmounted does not exist"):
        smallobjdb.backup(store, tmp_path / "unmounted/copy", update=True)


def test_update_applies_additions_and_removals_and_replaces_damage(store, tmp_path):
    with smallobjdb.open(store, writable=True) as archive:
        archive.ingest([("new", render_photo(9))])
        archive.remove("photo1")
        archive.compact()
        corrupt_value(tmp_path / "copy", b"preview/")
        archive.backup(tmp_path / "copy", update=True)
    assert read_entries(tmp_path / "copy") == read_entries(store)


def test_update_of_unchanged_store_writes_nothing(store, tmp_path):
    original_bytes = get_data_file(tmp_path / "copy").read_bytes()
    smallobjdb.backup(store, tmp_path / "copy", update=True)
    assert get_data_file(tmp_path / "copy").read_bytes() == original_bytes


def test_update_rejects_target_that_is_not_an_earlier_backup(store, tmp_path):
    ingest_photos(tmp_path / "other", [5])
    ingest_photos(store, [7])
    smallobjdb.backup(store, tmp_path / "newer")
    for source, target, message in [
        ("copy", "tv.store", "has been written to"),
        ("copy", "newer", "is newer"),
        ("other", "copy", "another store"),
        ("copy", "copy", "the store itself"),
    ]:
        with pytest.raises(smallobjdb.Error, match=message):
            smallobjdb.backup(tmp_path / source, tmp_path / target, update=True)


def test_update_from_damaged_store_preserves_backup(store, tmp_path):
    expected_entries = read_entries(tmp_path / "copy")
    ingest_photos(store, [7])
    corrupt_value(store, b"source/")
    with pytest.raises(smallobjdb.DamagedError):
        smallobjdb.backup(store, tmp_path / "copy", update=True)
    assert read_entries(tmp_path / "copy") == expected_entries


def test_interrupted_update_of_shards_is_readable_and_resumes(tmp_path, monkeypatch):
    file, write_difference = write_shard_file(tmp_path, "a", "b"), backup._write_difference
    ingest_photos(file, range(2))
    smallobjdb.backup(file, tmp_path / "copy")
    earlier_pictures = get_picture_ids(file)
    ingest_photos(file, range(2, 4))

    def interrupt_second_shard(snapshot, transaction):
        write_difference(snapshot, transaction)
        if snapshot.shard == 1:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(backup, "_write_difference", interrupt_second_shard)
        smallobjdb.backup(file, tmp_path / "copy", update=True)
    with pytest.warns(smallobjdb.Notice, match="older than the others"):
        assert earlier_pictures.items() < get_picture_ids(tmp_path / "copy").items()
    smallobjdb.backup(file, tmp_path / "copy", update=True)
    assert get_picture_ids(tmp_path / "copy") == get_picture_ids(file)
