"""Helpers that create, inspect and corrupt stores and shard sets."""

import json
import os
from contextlib import contextmanager
from pathlib import Path

import lmdb

import smallobjdb
from smallobjdb.storage.ids import get_shard_number
from smallobjdb.storage.store import Store
from tests.support.pictures import render_photo

PROJECT_ROOT = next(path for path in Path(__file__).parents if (path / "pyproject.toml").exists())
LOGO_BOX = (110, 70, 100, 100)


def write_shard_file(directory, *names, name="all.toml"):
    (directory / name).write_text(f"shards = {json.dumps([f'{item}.store' for item in names])}\n")
    return directory / name


def ingest_photos(path, seeds, logo=None):
    with smallobjdb.open(path, writable=True) as archive:
        archive.ingest([(f"photo{seed}", render_photo(seed, logo)) for seed in seeds])


def get_picture_ids(path, **options):
    with smallobjdb.open(path, **options) as archive:
        return {row.path: row.picture for row in archive.list()}


def find_logo_object(archive):
    """The one object that is in the first three photos, which are on three shards."""
    expected_shards = {f"photo{seed}": seed for seed in range(3)}
    [logo] = [
        item
        for item in archive.objects()
        if {i.path: get_shard_number(i.picture) for i in item.instances} == expected_shards
    ]
    return logo


def get_data_file(path):
    return Store(path).directory.get_current_generation() / "data.mdb"


def corrupt_value(path, prefix):
    """Flip one bit of the first value under `prefix` through raw LMDB, leaving its checksum stale."""
    with lmdb.open(str(get_data_file(path).parent), map_size=1 << 30) as raw, raw.begin(write=True) as transaction:
        cursor = transaction.cursor()
        assert cursor.set_range(prefix) and cursor.key().startswith(prefix)
        value = bytearray(cursor.value())
        value[len(value) // 2] ^= 1
        transaction.put(cursor.key(), bytes(value))


@contextmanager
def simulate_read_only_account(monkeypatch):
    """Deny write access by patching `os.access`, since permissions do not apply to root."""
    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda path, mode: mode != os.W_OK)
        yield


def get_file_names(rows):
    return [row.path.rpartition("/")[2] for row in rows]


def create_archive(path, *, scenes_only):
    archive = smallobjdb.open(path, writable=True)
    archive.init(scenes_only=scenes_only)
    return archive
