"""The process-wide thread pool. Kernels release the GIL, so threads use every core without copying data."""

import contextvars
import functools
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from threadpoolctl import LibController, OpenBLASController, ThreadpoolController

from smallobjdb.arguments import check_arguments
from smallobjdb.cancellation import check_cancellation
from smallobjdb.errors import Error, UsageError

_MAX_PENDING_BYTES = 128 << 20  # of a map's pending items, per thread
_CONTROL_GROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = ("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")  # in versions 2 and 1

_configured_count: int | None = None
_local = threading.local()
_blas_lock = threading.RLock()  # Reentrant, because a signal handler or a finalizer may call the library.
_blas_holders: set[object] = set()
_shared_blas_counts: dict[LibController, int] = {}


@check_arguments
def set_threads(count: int | None) -> None:
    """Use `count` threads in this process from now on, or with None every core that it is allowed."""
    global _configured_count
    if count is not None and count < 1:
        raise UsageError(f"The thread count must be at least 1, got {count}.")
    _configured_count = count


def get_thread_count() -> int:
    return _configured_count or _count_allowed_cores()


@functools.cache
def _count_allowed_cores() -> int:
    """Apply CPU affinity and the cgroup quota. joblib does the same, but takes 50 ms to import."""
    cores = os.process_cpu_count() or 1
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # There is no such control group, or its quota is "max".
            quota, period = map(int, " ".join((_CONTROL_GROUP / name).read_text() for name in names).split())
            if quota > 0:
                return min(cores, math.ceil(quota / period))
    return cores


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. Its idle threads spin between products, which takes whole cores from the pool.

    OpenBLAS on pthreads has one thread count for the process, which the last of overlapping calls restores. Any other
    BLAS may have a count per thread, so each call restores what it changed itself.
    """
    holder = object()
    thread_counts: dict[LibController, int] = {}
    try:
        with _blas_lock:
            _blas_holders.add(holder)
            for library in _find_blas_libraries():
                if (count := library.num_threads) > 1:
                    is_shared = isinstance(library, OpenBLASController) and library.threading_layer != "openmp"
                    saved_counts = _shared_blas_counts if is_shared else thread_counts
                    saved_counts[library] = count
                    library.set_num_threads(1)
                    if library.num_threads != 1:  # threadpoolctl ignores this thread while another holds a limit.
                        del saved_counts[library]
            if _shared_blas_counts:
                OpenBLASController.clear_controlling_thread()
        yield
    finally:
        with _blas_lock:
            _blas_holders.discard(holder)
            _restore_blas_counts(thread_counts)
            if not _blas_holders:
                _restore_blas_counts(_shared_blas_counts)


@functools.cache
def _find_blas_libraries() -> list[LibController]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


def _restore_blas_counts(saved_counts: dict[LibController, int]) -> None:
    """A count other than 1 was set by the application in the meantime, and is kept."""
    for library, count in list(saved_counts.items()):
        if library.num_threads == 1:
            OpenBLASController.clear_controlling_thread(force=True)
            library.set_num_threads(count)
            OpenBLASController.clear_controlling_thread()
    saved_counts.clear()


def _reset_after_fork() -> None:
    """The child inherits the pool without its threads, and BLAS limits whose holders will never exit."""
    _get_pool.cache_clear()
    _count_allowed_cores.cache_clear()
    _local.pooled = False
    _blas_holders.clear()
    _restore_blas_counts(_shared_blas_counts)
    _blas_lock.release()


os.register_at_fork(before=_blas_lock.acquire, after_in_parent=_blas_lock.release, after_in_child=_reset_after_fork)


class _Pool(ThreadPoolExecutor):
    def __init__(self, size: int) -> None:
        super().__init__(size, "smallobjdb", initializer=lambda: setattr(_local, "pooled", True))
        self._size = size
        self._unfinished: set[Future[Any]] = set()

    def start[T, R](self, function: Callable[[T], R], item: T) -> Future[R]:
        future = self.submit(contextvars.copy_context().run, function, item)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    @property
    def has_idle_thread(self) -> bool:
        return len(self._unfinished) < self._size


@functools.cache
def _get_pool(size: int) -> _Pool:
    return _Pool(size)


def _count_usable_threads() -> int:
    return 1 if getattr(_local, "pooled", False) else get_thread_count()


def parallel_map[T, R](function: Callable[[T], R], items: Iterable[T], *, prefetch: int = 4) -> Generator[R]:
    """Map in parallel and in order, with at most `prefetch` pending results per thread.

    The `nbytes` of pending items is bounded too. A nested call uses idle threads, and runs the other items inline. No
    task is running once the generator exits, for any reason, so the caller may then release the tasks' inputs.
    """

    def run_task(item: T) -> R:
        check_cancellation()
        return function(item)

    size = get_thread_count()
    if size == 1:
        yield from map(run_task, items)
        return
    pool, nested, process_id = _get_pool(size), _count_usable_threads() == 1, os.getpid()
    pending: deque[tuple[Future[R], T | None, int]] = deque()
    pending_bytes = 0

    def check_process() -> None:
        if os.getpid() != process_id:
            raise Error(f"A call that began in process {process_id} cannot continue in its forked child.")

    def pop_result() -> R:
        nonlocal pending_bytes
        future, item, nbytes = pending[0]
        check_cancellation()
        # A pool thread never waits for an unstarted task, which prevents deadlock.
        result = run_task(cast(T, item)) if nested and future.cancel() else future.result()
        pending.popleft()
        pending_bytes -= nbytes
        return result

    try:
        for item in items:
            future = pool.start(run_task, item) if not nested or pool.has_idle_thread else _run_inline(run_task, item)
            pending.append((future, item if nested else None, getattr(item, "nbytes", 0)))
            pending_bytes += pending[-1][2]
            while pending and (
                pending[0][0].done()
                or len(pending) >= prefetch * size
                or (len(pending) > 2 and pending_bytes > _MAX_PENDING_BYTES * size)
            ):
                yield pop_result()
                check_process()
        while pending:
            yield pop_result()
            check_process()
    finally:
        if os.getpid() == process_id:
            wait([future for future, _, _ in pending if not future.cancel()])


def _run_inline[T, R](function: Callable[[T], R], item: T) -> Future[R]:
    future: Future[R] = Future()
    try:
        future.set_result(function(item))
    except Exception as error:  # It is raised in order, after the preceding results.
        future.set_exception(error)
    return future


def map_tasks[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Eager `parallel_map` for a few uneven tasks: none blocks another, and a single task may use every core."""
    return [function(items[0])] if len(items) == 1 else list(parallel_map(function, items, prefetch=len(items)))


def map_slices[R](
    function: Callable[[slice], R], length: int, *, min_length: int = 1, slices_per_thread: int = 4
) -> list[R]:
    """Map over `slices_per_thread` slices of range(length) per thread, of at least `min_length` items."""
    check_cancellation()
    threads = _count_usable_threads()
    step = max(min_length, -(-length // (slices_per_thread * threads))) if threads > 1 else length
    if length <= step:
        return [function(slice(0, length))]
    return list(parallel_map(function, (slice(i, min(i + step, length)) for i in range(0, length, step))))
