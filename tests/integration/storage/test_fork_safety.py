"""A forked child that opens a store which its parent is reading."""

import multiprocessing
import threading

import pytest

import smallobjdb
from smallobjdb.pixels import decoding
from smallobjdb.pixels.decoding import read_grey
from smallobjdb.storage import environment
from smallobjdb.storage.store import Store
from tests.support.stores import ingest_photos

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def read_pixels(path):
    with smallobjdb.open(path) as archive, Store(path).read() as snapshot:
        assert archive.info().pictures == 1 and read_grey(snapshot, 0).size


def run_forked_reader(path):
    child = multiprocessing.get_context("fork").Process(target=read_pixels, args=(path,))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_child_preserves_parent_reader_slot(tmp_path):
    ingest_photos(tmp_path / "s", [0])
    store = Store(tmp_path / "s")
    with store.read() as snapshot, environment.open_environment(store.directory.get_current_generation()) as opened:
        run_forked_reader(store.path)
        assert environment.get_oldest_reader_commit(opened) == snapshot.commit


@pytest.mark.parametrize("get_lock", [lambda: environment._lock, lambda: decoding._cache._lock])
def test_child_does_not_inherit_acquired_locks(tmp_path, get_lock):
    ingest_photos(tmp_path / "s", [0])
    is_acquired = threading.Event()

    def acquire_lock_briefly():
        with get_lock():
            is_acquired.set()
            threading.Event().wait(0.5)

    thread = threading.Thread(target=acquire_lock_briefly)
    thread.start()
    is_acquired.wait()
    run_forked_reader(tmp_path / "s")
    thread.join()
