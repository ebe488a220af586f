"""The migration runner leaves a store unchanged until the new generation is complete and verified."""

import shutil
from types import SimpleNamespace

import pytest

import smallobjdb
from scripts.migration_trials import migrate_with_kills
from smallobjdb.index import registry
from smallobjdb.index.protocol import Index
from smallobjdb.migration import runner
from smallobjdb.storage.directory import StoreDirectory
from tests.support.cli import read_cli_rows, run_cli
from tests.support.stores import (
    PROJECT_ROOT,
    corrupt_value,
    get_data_file,
    simulate_read_only_account,
    write_shard_file,
)


@pytest.fixture
def format_1_store(tmp_path):
    shutil.unpack_archive(PROJECT_ROOT / "tests/stores/format-1.zip", tmp_path)
    return tmp_path / "old.store"


@pytest.fixture
def format_2_store(tmp_path):
    shutil.unpack_archive(PROJECT_ROOT / "tests/stores/format-2.zip", tmp_path / "2")
    return tmp_path / "2/old.store"


def test_reading_leaves_format_2_unchanged(format_2_store, tmp_path):
    original_bytes = get_data_file(format_2_store).read_bytes()
    with smallobjdb.open(format_2_store, writable=True) as archive:
        assert archive.list() and archive.objects() and archive.check() == []
        assert archive.remove(channel="north", dry_run=True)
        archive.backup(tmp_path / "copy")
    assert get_data_file(format_2_store).read_bytes() == original_bytes
    assert read_cli_rows("info", tmp_path / "copy")[0]["format"] == 2


@pytest.mark.parametrize("is_sharded", [False, True])
def test_format_1_is_backed_up_unchanged_and_read_only_after_migrate(format_1_store, tmp_path, is_sharded):
    original_bytes, path = (
        get_data_file(format_1_store).read_bytes(),
        write_shard_file(tmp_path, "old") if is_sharded else format_1_store,
    )
    assert "smallobjdb migrate" in run_cli("remove", path, "--channel", "north", "--dry-run", status=1).stderr
    run_cli("backup", path, tmp_path / "copy")
    assert get_data_file(format_1_store).read_bytes() == original_bytes
    with pytest.raises(smallobjdb.Error, match=r"format version 1.*smallobjdb migrate"):
        smallobjdb.open(tmp_path / "copy")
    assert "format version 3" in run_cli("migrate", tmp_path / "copy").stderr
    with smallobjdb.open(tmp_path / "copy") as archive:
        assert archive.prior(next(archive.sampler()).picture)


def test_write_resumes_interrupted_migration(format_2_store, monkeypatch):
    update_calls = []

    class InterruptedIndex(Index):
        def update(self, shards, progress):
            update_calls.append(shards.path)
            if len(update_calls) == 1:
                raise KeyboardInterrupt

    monkeypatch.setattr(registry, "_INDEXES", [*registry._INDEXES, InterruptedIndex()])
    with smallobjdb.open(format_2_store, writable=True) as archive:
        expected_objects = archive.objects()
        with pytest.raises(KeyboardInterrupt):
            archive.migrate()
        for _ in range(2):
            archive.relocate("/absent", "/elsewhere")
        assert (len(update_calls), archive.info().format) == (2, 3)
        archive.migrate()
        assert len(update_calls) == 3 and archive.objects() == expected_objects


def assert_refused(format_1_store, pattern):
    before = get_data_file(format_1_store).read_bytes()
    with pytest.raises(smallobjdb.Error, match=pattern):
        smallobjdb.open(format_1_store, writable=True)
    assert (
        get_data_file(format_1_store).read_bytes() == before
        and len(StoreDirectory(format_1_store).list_generations()) == 1
    )


def test_writable_open_migrates_format_1_with_progress(format_1_store):
    phases = []
    smallobjdb.open(format_1_store, writable=True, progress=lambda phase, done, total: phases.append(phase)).close()
    assert (phases[0], "migrating: verifying" in phases) == ("migrating: copying", True)
    [generation] = StoreDirectory(format_1_store).list_generations()
    smallobjdb.open(format_1_store, writable=True).close()
    assert StoreDirectory(format_1_store).list_generations() == [generation]


def test_migration_requires_write_permission(format_1_store, monkeypatch):
    with simulate_read_only_account(monkeypatch):
        assert_refused(format_1_store, "earlier release.*its owner")


def test_migration_requires_disk_space(format_1_store, monkeypatch):
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: SimpleNamespace(free=get_data_file(format_1_store).stat().st_size // 2)
    )
    assert_refused(format_1_store, "Migrating .* needs .* MB")


@pytest.mark.parametrize("prefix", [b"preview/", b"features.sift/"])
def test_migration_rejects_corrupt_values(format_1_store, prefix):
    corrupt_value(format_1_store, prefix)
    assert_refused(format_1_store, "refused.*fails its checksum")


def test_verification_detects_faulty_step(format_1_store, monkeypatch):
    steps = runner._load_steps()
    monkeypatch.setattr(
        runner, "_load_steps", lambda: [*steps, SimpleNamespace(__name__="faulty", migrate=delete_first_source)]
    )
    assert_refused(format_1_store, "refused")


def delete_first_source(format_1_store, new, progress):
    with new.write() as transaction:
        transaction.delete("source", next(transaction.iter_keys("source")))


def test_migration_survives_kills(format_1_store, tmp_path):
    assert migrate_with_kills(format_1_store, tmp_path / "new.store", kills=3, seed=0)["faults"] == []


def test_migrated_shard_works_with_new_shard(format_1_store, tmp_path):
    with smallobjdb.open(write_shard_file(tmp_path, "old", "new"), writable=True) as archive:
        before = archive.info().pictures
        archive.ingest(tmp_path / "unseen.jpg")
        assert (archive.info().shards, archive.info().pictures) == (2, before + 1)
        assert {"first", "second"} <= {candidate.name for candidate in archive.objects()}
        assert archive.check() == []
