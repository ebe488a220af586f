"""Mapping a function over items as Dask tasks, which the scheduler runs again elsewhere when a worker dies."""

import functools
import pickle
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, wait
from typing import Any
from uuid import uuid4

import dask.config
import distributed

import smallobjdb
from smallobjdb.cancellation import check_cancellation
from smallobjdb.errors import Error, UnreachableError
from smallobjdb.shards.cluster.connection import LIVENESS_CHECK_SECONDS, SchedulerConnection
from smallobjdb.shards.cluster.serialisation import pack_result, unpack_result
from smallobjdb.shards.cluster.server import prepare_worker

# A task's overhead is about that of one small picture, so items are batched. Long tasks would leave workers idle at the
# end of a short job, so a batch has at most this fraction of the items that precede it.
_MAX_TASK_FRACTION = 0.1
_MAX_TASK_ITEMS = 32
_MAX_TASK_BYTES = 4 << 20
_MAX_GATHER_SECONDS = 0.5  # Items that come slowly, as from a camera, do not wait for a full task.
_TASKS_PER_THREAD = 4

Batch = list[bytes | None]


def map_on_workers[T, R](
    connection: SchedulerConnection, function: Callable[[T], R], items: Iterable[T]
) -> Generator[R]:
    """Map in order. An item that is None is processed locally, since there is nothing to send."""
    tasks: deque[tuple[list[bool], Future[bytes] | None]] = deque()
    pickled, thread_count = pickle.dumps(function), 0

    def pop_oldest_results() -> list[R]:
        sent_flags, task = tasks[0]
        results = iter(_wait_for_results(connection, task) if task else ())
        tasks.popleft()
        return [next(results) if is_sent else function(None) for is_sent in sent_flags]  # type: ignore[arg-type]

    try:
        for batch in _pickle_batches(items):
            sent_flags = [item is not None for item in batch]
            if any(sent_flags) and len(tasks) >= _TASKS_PER_THREAD * thread_count - 1:  # More workers may have come.
                thread_count = _count_worker_threads(connection)
            tasks.append((sent_flags, _submit_batch(connection, pickled, batch) if any(sent_flags) else None))
            while tasks and (not tasks[0][1] or tasks[0][1].done() or len(tasks) >= _TASKS_PER_THREAD * thread_count):
                yield from pop_oldest_results()
        while tasks:
            yield from pop_oldest_results()
    finally:
        for _, task in tasks:
            if task:
                task.cancel()


def _pickle_batches(items: Iterable[Any]) -> Iterator[Batch]:
    batch: Batch = []
    size, start_time = 0, time.monotonic()
    for item_index, item in enumerate(items):
        batch.append(None if item is None else pickle.dumps(item, pickle.HIGHEST_PROTOCOL))
        size += len(batch[-1] or b"")
        is_full = len(batch) >= min(_MAX_TASK_FRACTION * item_index, _MAX_TASK_ITEMS) or size >= _MAX_TASK_BYTES
        if is_full or time.monotonic() - start_time >= _MAX_GATHER_SECONDS:
            yield batch
            batch, size, start_time = [], 0, time.monotonic()
    if batch:
        yield batch


def _submit_batch(connection: SchedulerConnection, function: bytes, batch: Batch) -> Future[bytes]:
    """The function goes with every task. As a shared dependency it would draw all tasks to one worker."""
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"}):  # A picture may be large.
        task = connection.client.submit(
            _run_batch, smallobjdb.__version__, function, batch, key=f"extract-{uuid4().hex}"
        )
    return connection.schedule_operation(functools.partial(connection.client.gather, task, asynchronous=True))


def _wait_for_results(connection: SchedulerConnection, task: Future[bytes]) -> list[Any]:
    while not wait([task], LIVENESS_CHECK_SECONDS).done:
        check_cancellation()
        _count_worker_threads(connection)
    try:
        response = task.result()
    except (ImportError, AttributeError) as error:
        raise Error(f"A worker cannot load smallobjdb {smallobjdb.__version__}: {error}.") from None
    except distributed.KilledWorker:
        raise Error("Workers keep dying on the same pictures, perhaps from lack of memory; see their logs.") from None
    except CancelledError, OSError:
        raise UnreachableError(f"The scheduler at {connection.address} has dropped the work.") from None
    return unpack_result(response)


def _count_worker_threads(connection: SchedulerConnection) -> int:
    """Return the total over all workers, waiting for one if there are none."""
    deadline = time.monotonic() + connection.timeout_seconds
    while not (workers := connection.list_live_workers()):
        if time.monotonic() >= deadline:
            raise UnreachableError(f"The scheduler at {connection.address} has no workers.")
        check_cancellation()
        time.sleep(LIVENESS_CHECK_SECONDS)
    return sum(worker.threads for worker in workers)


_unpickle_cached = functools.lru_cache(1)(pickle.loads)


def _run_batch(release: str, function: bytes, batch: Batch) -> bytes:
    prepare_worker(release, distributed.get_worker())
    return pack_result(lambda: [_unpickle_cached(function)(pickle.loads(item)) for item in batch if item is not None])
