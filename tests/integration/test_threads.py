"""The thread pool: ordering, nested maps, back pressure, BLAS limits and forks."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from numba.core.compiler_lock import global_compiler_lock
from PIL import Image
from threadpoolctl import threadpool_info, threadpool_limits

import smallobjdb
from smallobjdb import jit, threads
from smallobjdb.threads import parallel_map


@pytest.fixture(autouse=True)
def four_threads():
    threads.set_threads(4)
    yield
    threads.set_threads(None)


def test_nested_map_uses_idle_threads():
    barrier = threading.Barrier(3, timeout=60)

    def run_outer(_):
        return list(parallel_map(lambda number: (barrier.wait(), number)[1], range(3)))

    assert list(parallel_map(run_outer, [0])) == [[0, 1, 2]]


def test_nested_maps_preserve_order_in_saturated_pool():
    def compute_row(a):
        return list(parallel_map(lambda b: sum(parallel_map(lambda c: a * b * c, range(5))), range(20)))

    assert list(parallel_map(compute_row, range(30))) == [[a * b * 10 for b in range(20)] for a in range(30)]


def test_nested_exception_is_raised_in_order():
    def run_outer(_):
        observed = []
        with pytest.raises(ZeroDivisionError):
            observed.extend(parallel_map(lambda number: 6 // number, [3, 2, 1, 0, 6]))
        return observed

    assert list(parallel_map(run_outer, range(8))) == [[2, 3, 6]] * 8


def test_pending_bytes_are_bounded():
    consumed = []
    items = (consumed.append(number) or SimpleNamespace(nbytes=1 << 40) for number in range(20))
    for done, _ in enumerate(parallel_map(lambda item: threading.Event().wait(0.002), items)):
        assert len(consumed) - done <= 3


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "6400000 100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_cgroup_quota_limits_core_count(files, cores, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(threads, "_CONTROL_GROUP", tmp_path)
    monkeypatch.setattr(threads.os, "process_cpu_count", lambda: 8)
    assert threads._count_allowed_cores.__wrapped__() == cores


def get_blas_threads():
    return next(library["num_threads"] for library in threadpool_info() if "numpy" in library["filepath"])


def test_blas_limit_lasts_until_last_overlapping_call_exits():
    first, second = threads.limit_blas_threads(), threads.limit_blas_threads()
    with threadpool_limits(2, user_api="blas"), ThreadPoolExecutor(1) as other_thread:
        with first:
            other_thread.submit(second.__enter__).result()
        count_during = get_blas_threads()
        other_thread.submit(second.__exit__, None, None, None).result()
        assert (count_during, get_blas_threads()) == (1, 2)


def test_archive_call_limits_and_restores_blas_threads(tmp_path):
    observed = []
    Image.fromarray(np.zeros((64, 64), np.uint8)).save(tmp_path / "black.png")
    with (
        threadpool_limits(2, user_api="blas"),
        smallobjdb.open(
            tmp_path / "store", writable=True, progress=lambda *_: observed.append(get_blas_threads())
        ) as archive,
    ):
        archive.ingest(tmp_path / "black.png")
        assert (set(observed), get_blas_threads()) == ({1}, 2)


def test_blas_count_set_by_application_during_call_is_preserved():
    with threadpool_limits(3, user_api="blas"), ThreadPoolExecutor(1) as other_thread:
        call = threads.limit_blas_threads()
        with threadpool_limits(2, user_api="blas"):
            other_thread.submit(call.__enter__).result()
        other_thread.submit(call.__exit__, None, None, None).result()
        assert get_blas_threads() == 3


def assert_passes_in_forked_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("lock", [threads._blas_lock, global_compiler_lock], ids=["blas", "compiler"])
def test_forked_child_inherits_no_lock_pool_or_blas_limit(lock):
    is_locked = threading.Event()

    def acquire_lock():
        with lock:
            is_locked.set()
            threading.Event().wait(0.3)

    def check_child():
        assert get_blas_threads() == 2
        with threads.limit_blas_threads():
            assert get_blas_threads() == 1
            assert list(parallel_map(jit.inline(lambda number: number + 1), range(3))) == [1, 2, 3]
        assert get_blas_threads() == 2

    list(parallel_map(abs, range(8)))
    with threadpool_limits(2, user_api="blas"), threads.limit_blas_threads(), ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(acquire_lock)
        is_locked.wait()
        assert_passes_in_forked_child(check_child)
        assert get_blas_threads() == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_inherited_map_raises_in_forked_child():
    is_released = threading.Event()
    results = parallel_map(lambda number: number and is_released.wait(), range(3))
    next(results)

    def check_child():
        with pytest.raises(smallobjdb.Error, match="forked child"):
            next(results)

    try:
        assert_passes_in_forked_child(check_child)
    finally:
        is_released.set()
    assert list(results) == [True, True]
