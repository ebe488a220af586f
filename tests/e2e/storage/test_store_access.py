"""Store creation, format checks, corruption, locking, and concurrent readers and writers."""

import multiprocessing
import os
import resource
import subprocess
import sys
import threading

import lmdb
import pytest

import smallobjdb
from smallobjdb.storage.keyspace import pack_key
from smallobjdb.storage.store import Store
from tests.support.cli import read_cli_rows, run_cli
from tests.support.pictures import render_photo, save_picture
from tests.support.stores import corrupt_value, get_data_file, simulate_read_only_account


@pytest.fixture
def store_path(tmp_path):
    path = tmp_path / "filled.store"
    with smallobjdb.open(path, writable=True) as archive:
        archive.ingest([(f"picture {n}", render_photo(n)) for n in range(4)])
    return path


def test_reading_does_not_create_store(tmp_path):
    with pytest.raises(smallobjdb.Error, match="no store at"):
        smallobjdb.open(tmp_path / "absent")
    assert not (tmp_path / "absent").exists()


def test_creation_is_logged_and_requires_parent_directory(tmp_path):
    assert "unmounted does not exist" in run_cli("init", tmp_path / "unmounted/tv.store", status=1).stderr
    assert not (tmp_path / "unmounted").exists()
    announcements = ["Created a new store" in run_cli("init", tmp_path / "tv.store").stderr for _ in range(2)]
    assert announcements == [True, False]


def test_retention_exits_with_3_if_undated_pictures_remain(store_path):
    assert "4 pictures have no time" in run_cli("remove", store_path, "--until", "90d", status=3).stderr
    run_cli("remove", store_path, "--until", "90d", "--channel", "north")


def test_foreign_directories_are_rejected_unchanged(tmp_path):
    lmdb.open(str(tmp_path / "foreign")).close()
    save_picture(render_photo(0), tmp_path / "photos" / "a.jpg")
    for name, pattern in (("foreign", "another program's LMDB"), ("photos", "directory of other files")):
        before = sorted((tmp_path / name).iterdir())
        with pytest.raises(smallobjdb.Error, match=pattern):
            smallobjdb.open(tmp_path / name, writable=True)
        assert sorted((tmp_path / name).iterdir()) == before


def test_newer_format_is_rejected(store_path, monkeypatch):
    store = Store(store_path)
    with monkeypatch.context() as patch, store.write_lock("test", 0), store.write():
        patch.setattr("smallobjdb.storage.header.FORMAT_VERSION", 7)
    with pytest.raises(smallobjdb.Error, match="format version 7"):
        smallobjdb.open(store_path, writable=True)


def test_missing_pointer_file_preserves_data(store_path):
    data = get_data_file(store_path)
    (store_path / "smallobjdb.current").unlink()
    with pytest.raises(smallobjdb.DamagedError, match="is incomplete"):
        smallobjdb.open(store_path, writable=True)
    assert data.exists()


@pytest.mark.parametrize("damage", ["cut", "zeroed", "empty", "header"])
def test_corrupt_data_file_gives_error(store_path, damage):
    data = get_data_file(store_path)
    size = data.stat().st_size
    with data.open("r+b") as file:
        if damage in ("cut", "empty"):
            file.truncate(size // 3 if damage == "cut" else 0)
        else:
            file.seek(8192 if damage == "zeroed" else 0)
            file.write(bytes(size - 8192))
    assert "damaged" in run_cli("list", store_path, status=1).stderr


@pytest.mark.parametrize(("prefix", "part"), [(b"chunk.sift/", "table"), (b"by-path/", "indexes")])
def test_corrupt_index_is_reported_and_repaired(store_path, prefix, part):
    corrupt_value(store_path, prefix)
    with smallobjdb.open(store_path, writable=True) as archive:
        assert {(fault.part, fault.derived) for fault in archive.check()} == {(part, True)}
        if part == "table":
            with pytest.raises(smallobjdb.DamagedError, match="checksum"):
                archive.query(render_photo(2))
        assert all(fault.repaired for fault in archive.check(repair=True))
        assert archive.check() == []
        assert archive.query(render_photo(2))[0].path == "picture 2"


def test_corrupt_picture_is_reported_and_replaceable(store_path):
    corrupt_value(store_path, b"preview/" + pack_key(1))
    with smallobjdb.open(store_path, writable=True) as archive:
        [fault] = archive.check(repair=True)
        assert "picture 1" in fault.problem and not fault.derived
        archive.remove("picture 1")
        archive.ingest([("picture 1", render_photo(1))], force=True)
        assert archive.check() == []


def test_write_lock_blocks_only_writers_and_names_holder(store_path, tmp_path):
    with Store(store_path).write_lock("the night's ingest", 0):
        busy = run_cli("compact", store_path, "--wait", "0.1", status=4)
        assert read_cli_rows("info", store_path)[0]["pictures"] == 4
    assert "the night's ingest" in busy.stderr and str(os.getpid()) in busy.stderr


def test_open_reader_sees_commits_of_other_processes(store_path, tmp_path):
    with smallobjdb.open(store_path) as reader:
        assert reader.query(render_photo(1))[0].path == "picture 1"
        run_cli("ingest", store_path, save_picture(render_photo(9), tmp_path / "new.png"))
        assert reader.info().pictures == 5
        run_cli("compact", store_path)
        assert reader.query(render_photo(9))[0].path == str(tmp_path / "new.png")
        with pytest.raises(smallobjdb.Error, match="writable=True"):
            reader.compact()


def test_queries_run_concurrently_with_ingest_and_compact(store_path):
    stop, results, picture = threading.Event(), [], render_photo(1)

    def run_queries():
        while not stop.is_set():
            try:
                results.append(archive.query(picture, expand=False)[0].path)
            except Exception as error:
                results.append(error)

    with smallobjdb.open(store_path, writable=True) as archive:
        threads = [threading.Thread(target=run_queries) for _ in range(2)]
        for thread in threads:
            thread.start()
        try:
            for seed in (10, 11, 12):
                archive.ingest([(f"more {seed}", render_photo(seed))])
                archive.compact()
        finally:
            stop.set()
            for thread in threads:
                thread.join()
    assert set(results) == {"picture 1"}


def count_pictures(path):
    with smallobjdb.open(path) as archive:
        sys.exit(archive.info().pictures)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_child_opens_store_open_in_parent(store_path):
    with smallobjdb.open(store_path) as archive:
        child = multiprocessing.get_context("fork").Process(target=count_pictures, args=(store_path,))
        child.start()
        child.join()
        assert child.exitcode == archive.info().pictures == 4


def test_ingest_resumes_after_write_failure(store_path, tmp_path):
    for seed in range(20, 26):
        save_picture(render_photo(seed), tmp_path / "day" / f"{seed}.png")
    size = get_data_file(store_path).stat().st_size
    result = subprocess.run(
        [sys.executable, "-m", "smallobjdb_cli", "ingest", store_path, tmp_path / "day"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size + 5000, size + 5000)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and "disk" in result.stderr and "Traceback" not in result.stderr
    with smallobjdb.open(store_path, writable=True) as archive:
        assert archive.check() == []
        archive.ingest(tmp_path / "day")
        assert archive.info().pictures == 10


def test_unregistered_reader_blocks_commits_only_while_reading(store_path, monkeypatch):
    script = (
        "import smallobjdb, smallobjdb.storage.store, sys\n"
        "smallobjdb.storage.store._MAX_READER_WAIT_SECONDS = 0.1\n"
        "smallobjdb.open(sys.argv[1], writable=True).remove('picture 0')"
    )
    command, store = [sys.executable, "-c", script, store_path], Store(store_path)
    with simulate_read_only_account(monkeypatch):
        with store.read() as snapshot:
            result = subprocess.run(command, capture_output=True, text=True)
            assert "BusyError" in result.stderr and "lock.mdb" in result.stderr
            assert snapshot.header.pictures == 4
        subprocess.run(command, check=True)
        with store.read() as snapshot:
            assert snapshot.header.pictures == 3


def test_new_generation_inherits_permissions(store_path):
    modes = {"data.mdb": 0o640, "lock.mdb": 0o660, ".": 0o750}
    for name, mode in modes.items():
        (get_data_file(store_path).parent / name).chmod(mode)
    with smallobjdb.open(store_path, writable=True) as archive:
        archive.compact()
    assert {name: (get_data_file(store_path).parent / name).stat().st_mode & 0o777 for name in modes} == modes


def test_process_id_collision_is_reported(store_path):
    """LMDB locks the byte at its process id, so a process that locks ours is just like one with the same id."""
    script = (
        "import fcntl, lmdb, os, sys\n"
        "opened, file = lmdb.open(sys.argv[1]), open(sys.argv[1] + '/lock.mdb', 'r+b')\n"
        "fcntl.lockf(file, fcntl.LOCK_EX, 1, os.getppid()); print(flush=True); sys.stdin.read()"
    )
    command = [sys.executable, "-c", script, get_data_file(store_path).parent]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(smallobjdb.Error, match=rf"container.*{os.getpid()}.*--pid=host"):
            smallobjdb.open(store_path)


def test_dead_reader_does_not_block_page_reuse(store_path):
    script = "import lmdb, os, sys; reader = lmdb.open(sys.argv[1], readonly=True).begin(); os._exit(0)"
    store = Store(store_path)
    with store.write_lock("test", 0):
        subprocess.run([sys.executable, "-c", script, get_data_file(store_path).parent], check=True)
        before = store.get_file_bytes()
        for _ in range(30):
            with store.write() as transaction:
                transaction.put("spare", b"", bytes(1 << 20))
    assert store.get_file_bytes() - before < 8 << 20


def test_address_space_limit_is_reported(store_path, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (8_000_000, 8_000_000))
    store = Store(store_path)
    with (
        pytest.raises(smallobjdb.Error, match="8 MB by `ulimit -v`"),
        store.write_lock("test", 0),
        store.write() as keys,
    ):
        keys.put("spare", b"", bytes(1 << 23))
    with store.read() as snapshot:
        assert snapshot.header.pictures == 4
