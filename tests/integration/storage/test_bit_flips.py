"""A single bit flip gives a correct result or an `Error`, never a crash, a hang or data loss."""

import random
import shutil
import subprocess
import sys
from pathlib import Path

import lmdb
import pytest

import smallobjdb
from scripts.flip_trials import copy_with_flipped_bit, find_live_offsets, read_all_values, run_trials
from smallobjdb.features.model import Model
from smallobjdb.settings import Settings
from smallobjdb.storage import btree
from smallobjdb.storage.copying import rewrite_store
from smallobjdb.storage.keyspace import pack_key
from smallobjdb.storage.store import Store
from tests.support.stores import PROJECT_ROOT

SPACES = ("even", "odd")


def create_filled_store(path, count=200):
    """Small and large values under long keys, which make the tree deep, with older copies of them in free pages."""
    store, rng, expected_values = Store(path), random.Random(0), {}
    store.create(Settings(), Model.load_default(), 0)
    with store.write_lock("test", 0):
        for _ in range(5):
            with store.write() as transaction:
                for number in rng.sample(range(count), count // 4):
                    name = SPACES[number % 2], pack_key(number // 20, number).ljust(rng.choice([16, 200]), b"\0")
                    expected_values[name] = rng.randbytes(rng.choice([0, 0, 9, 40, 300, 2500]))
                    transaction.put(*name, expected_values[name])
    return store, expected_values


def count_rejected_reads(path, expected_values):
    """Assert that each read is correct or raises, independently, so that one error cannot mask a wrong result."""
    store, rejected_count = Store(path), 0
    try:
        with store.read() as snapshot:
            for space, name in expected_values:
                try:
                    assert snapshot.get_value(space, name) == expected_values[space, name]
                except smallobjdb.DamagedError:
                    rejected_count += 1
            for space, prefix in {(space, name[:size]) for space, name in expected_values for size in (0, 8)}:
                try:
                    actual_values = {
                        name: snapshot.get_value(space, name) for name in snapshot.iter_keys(space, prefix)
                    }
                    assert actual_values == {
                        n: v for (s, n), v in expected_values.items() if s == space and n.startswith(prefix)
                    }
                except smallobjdb.DamagedError:
                    rejected_count += 1
    except smallobjdb.Error:
        rejected_count += 1
    store.close()
    return rejected_count


def apply_random_write(path, expected_values, rng):
    """Delete a range of keys and add large values. Return the expected contents."""
    store, first = Store(path), rng.randrange(len(expected_values))
    deleted_keys, added = (
        sorted(expected_values)[first : first + 25],
        {("odd", pack_key(99, n)): bytes([n]) * 3000 for n in range(12)},
    )
    try:
        with store.write_lock("test", 0), store.write() as transaction:
            for name in deleted_keys:
                transaction.delete(*name)
            for name, value in added.items():
                transaction.put(*name, value)
    except smallobjdb.Error:
        return expected_values
    return {name: value for name, value in expected_values.items() if name not in deleted_keys} | added


def run_bit_flips(directory, flips, seed):
    store, expected_values = create_filled_store(Path(directory, "clean"))
    rng, copy, rejected_count = random.Random(seed), Path(directory, "copy"), 0
    assert count_rejected_reads(store.path, expected_values) == 0
    for kind, offsets in (list(find_live_offsets(store.path).items()) * flips)[:flips]:
        flip = rng.choice(offsets), rng.randrange(8)
        print(kind, flip, flush=True)
        copy_with_flipped_bit(store.path, copy, *flip)
        before = count_rejected_reads(copy, expected_values)
        after = count_rejected_reads(copy, apply_random_write(copy, expected_values, rng))
        assert before or not after, "a write has spread damage to data that was whole"
        rejected_count += bool(before)
    assert flips / 2 < rejected_count < flips


def test_reads_and_writes_are_correct_or_rejected(tmp_path):
    script = f"from {__name__} import run_bit_flips; run_bit_flips({str(tmp_path)!r}, 132, 0)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=PROJECT_ROOT)
    assert result.returncode == 0, result.stdout[-100:] + result.stderr


def test_commands_are_correct_or_rejected(tmp_path):
    result = run_trials(tmp_path, flips=11, seed=0)
    assert result["faults"] == []
    assert all(counts["refused"] for counts in result["outcomes"].values()) and result["outcomes"]["list"]["right"]


@pytest.mark.parametrize("kind", ["key", "value"])
def test_copy_of_damaged_store_fails_and_preserves_original(tmp_path, kind):
    clean, _ = create_filled_store(tmp_path / "clean")
    flip = find_live_offsets(clean.path)[kind][500], 0
    copy_with_flipped_bit(clean.path, tmp_path / "flipped", *flip)
    store = Store(tmp_path / "flipped")
    with pytest.raises(smallobjdb.DamagedError, match="refused"):
        smallobjdb.backup(store.path, tmp_path / "backup")
    with store.write_lock("test", 0), pytest.raises(smallobjdb.DamagedError, match="unchanged"):
        rewrite_store(store)
    store.close()
    assert not Store(tmp_path / "backup").exists() and len(store.directory.list_generations()) == 1
    copy_with_flipped_bit(store.path, tmp_path / "mended", *flip)
    assert read_all_values(tmp_path / "mended") == read_all_values(clean.path)


def test_insert_next_to_corrupt_key_is_rejected(tmp_path):
    store, _ = create_filled_store(tmp_path / "clean", 20)
    with store.write_lock("test", 0), store.write() as transaction:
        transaction.put("last", pack_key(1), b"value")
    offset = (store.directory.get_current_generation() / "data.mdb").read_bytes().index(b"last/") + len(b"last/") + 7
    copy_with_flipped_bit(store.path, tmp_path / "copy", offset, 2)
    copy = Store(tmp_path / "copy")
    with pytest.raises(smallobjdb.DamagedError, match="last/5"), copy.write_lock("test", 0), copy.write() as keys:
        keys.put("last", pack_key(2), b"between")


def test_corrupt_commit_number_never_exposes_previous_commit(tmp_path):
    store, expected_values = create_filled_store(tmp_path / "clean", 20)
    for offset in find_live_offsets(store.path)["commit header"][144::152]:
        for bit in range(8):
            copy_with_flipped_bit(store.path, tmp_path / "copy", offset, bit)
            count_rejected_reads(tmp_path / "copy", expected_values)


def test_page_verification_is_lazy(tmp_path, monkeypatch):
    store, expected_values = create_filled_store(tmp_path / "clean", 4000)
    shutil.copytree(store.path, tmp_path / "copy", copy_function=shutil.copy)
    parsed, parse = [], btree.BTree._parse_page
    monkeypatch.setattr(btree.BTree, "_parse_page", lambda *args, **kwargs: parsed.append(1) or parse(*args, **kwargs))
    copy = Store(tmp_path / "copy")
    with copy.read() as snapshot:
        assert snapshot.get_value(*min(expected_values)) == expected_values[min(expected_values)]
    with copy.write_lock("test", 0), copy.write() as transaction:
        transaction.delete(*max(expected_values))
    with lmdb.open(str(store.directory.get_current_generation()), readonly=True) as raw:
        assert len(parsed) < raw.stat()["leaf_pages"] / 4
