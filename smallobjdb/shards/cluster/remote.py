"""A shard on a worker. If the worker dies, a writer continues provided that it can determine what was committed."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from smallobjdb.cancellation import Interruption
from smallobjdb.errors import BusyError, Error, UnreachableError
from smallobjdb.features.model import Model
from smallobjdb.pixels.sift_features import read_stored_model
from smallobjdb.shards.cluster.connection import LIVENESS_CHECK_SECONDS, SchedulerConnection, WorkerInfo
from smallobjdb.shards.cluster.ownership import ShardOwnership
from smallobjdb.shards.cluster.server import CommitId, LeaseToken, ShardServer, WorkerLostError
from smallobjdb.shards.protocol import ShardReader
from smallobjdb.shards.shard_file import ShardAddress
from smallobjdb.storage.header import Header
from smallobjdb.storage.pictures import PagedRows, read_pages

_MAX_CONSECUTIVE_LOSSES = 3  # After this many, the call itself is probably what kills the workers.


@dataclass(frozen=True)
class _Lease:
    """A snapshot or a write lock that a worker has been asked to hold."""

    worker: WorkerInfo
    token: LeaseToken
    future: Future[Any]


@dataclass
class _WriteLock:
    purpose: str
    lease: _Lease
    commit: CommitId
    """The store's latest commit when the last call was answered."""
    is_commit_unknown: bool = False
    """The lock was lost and reacquired, and meanwhile the store's latest commit changed from `commit`."""
    loss_count: int = 0
    """The number of lost connections since the last successful call."""


class RemoteShard:
    def __init__(self, connection: SchedulerConnection, owners: ShardOwnership, address: ShardAddress) -> None:
        self.connection, self._owners, self._address = connection, owners, address
        self._number = 0
        self._lock: _WriteLock | None = None
        self._call_mutex = threading.RLock()
        """Serialises calls under the write lock, so that at most one is in doubt when a worker is lost."""
        self._page_cache: tuple[str, dict[int, Any]] = "", {}
        self.models: dict[str, Model] = {}

    def set_shard_number(self, number: int) -> None:
        self._number = number

    def close(self) -> None:
        """The worker keeps the store open for the next client."""

    def run[R](self, function: Callable[..., R], *arguments: Any) -> R:
        with self._call_mutex:
            if self._lock:
                return self._run_write(self._lock, function, arguments)
        worker = self._owners.get_owner(self._address)
        try:
            return self.connection.call(
                worker, ShardServer.run, None, self._address.path, self._number, function, arguments
            )
        except WorkerLostError as error:
            raise self._make_unreachable_error(worker, error) from None

    @contextmanager
    def open_reader(self) -> Iterator[ShardReader]:
        reader = RemoteReader(self)
        try:
            yield reader
        finally:
            self.release_later(reader.lease)

    @contextmanager
    def write_lock(self, purpose: str, wait: float) -> Iterator[None]:
        purpose, deadline = f"{purpose} for process {os.getpid()} on {socket.gethostname()}", time.monotonic() + wait
        while True:  # The waits are short, so that the worker stops waiting when the client does.
            try:
                lock = _WriteLock(purpose, *self._begin_lock(purpose, min(wait, LIVENESS_CHECK_SECONDS)))
                break
            except BusyError:
                if time.monotonic() >= deadline:
                    raise
        self._lock = lock
        try:
            yield
        finally:
            with self._call_mutex:
                self._lock = None
            with suppress(UnreachableError):
                self.connection.call(lock.lease.worker, ShardServer.release, None, lock.lease.token)

    def begin_read(self) -> _Lease:
        lock = self._lock
        return self._acquire_lease(
            lock.lease.worker if lock else self._owners.get_owner(self._address), ShardServer.begin_read
        )

    def _acquire_lease(self, worker: WorkerInfo, method: Callable[..., Any], *arguments: Any) -> _Lease:
        token = self.connection.create_token(worker)
        begun = self.connection.send(worker, method, None, token, self._address.path, self._number, *arguments)
        return _Lease(worker, token, begun)

    def release_later(self, lease: _Lease) -> None:
        def release_lease(_: object) -> None:
            with suppress(UnreachableError):  # The session has ended, which releases everything.
                self.connection.send(lease.worker, ShardServer.release, None, lease.token)

        lease.future.add_done_callback(release_lease)

    def get_page_cache(self, snapshot: str) -> dict[int, Any]:
        """Return the cache of a snapshot's row pages, which later queries reuse."""
        cached_pages = self._page_cache if self._page_cache[0] == snapshot else (snapshot, {})
        self._page_cache = cached_pages
        return cached_pages[1]

    def recover(self, worker: WorkerInfo, error: WorkerLostError) -> None:
        """Recover from a failed read. Only a writer can, since only it knows that the store has not changed."""
        with self._call_mutex:
            if not self._lock:
                raise self._make_unreachable_error(worker, error) from None
            if self._lock.lease.worker == worker:
                self._reacquire_lock(self._lock, error)

    def _run_write[R](self, lock: _WriteLock, function: Callable[..., R], arguments: tuple[Any, ...]) -> R:
        while not lock.is_commit_unknown:
            lease = lock.lease
            try:
                result, commit = self.connection.call(lease.worker, ShardServer.write, lease.token, function, arguments)
            except WorkerLostError as error:
                self._reacquire_lock(lock, error)
                if lock.is_commit_unknown and (is_done := getattr(function, "is_done", None)):
                    lock.is_commit_unknown = False
                    if self._run_write(lock, is_done, arguments):
                        return None
                    lock.is_commit_unknown = True
            else:
                lock.commit, lock.loss_count = commit, 0
                return result
        raise UnreachableError(
            f"The worker of the shard {self._address} was lost during a write. All that was committed is safe; "
            "run the command again."
        )

    def _begin_lock(self, purpose: str, wait: float) -> tuple[_Lease, CommitId]:
        lease = self._acquire_lease(self._owners.get_owner(self._address), ShardServer.begin_write_lock, purpose, wait)
        try:
            return lease, self.connection.receive(lease.worker, lease.future)
        except WorkerLostError as error:
            self.release_later(lease)
            raise self._make_unreachable_error(lease.worker, error) from None
        except KeyboardInterrupt, Interruption:
            self.release_later(lease)
            raise

    def _reacquire_lock(self, lock: _WriteLock, error: WorkerLostError) -> None:
        """Reacquire the lock, on the restarted worker or on another with the same disk.

        A disconnected worker holds the store's lock until its last call ends, so it cannot commit after this returns.
        """
        deadline = time.monotonic() + self.connection.timeout_seconds
        self.release_later(lock.lease)
        lock.loss_count += 1
        while lock.loss_count <= _MAX_CONSECUTIVE_LOSSES and time.monotonic() < deadline:
            self._owners.assign_owners([self._address])
            try:
                lock.lease, commit = self._begin_lock(lock.purpose, 0)
            except Error:  # The worker is not back, the store is still locked, or the wrong worker was asked.
                time.sleep(LIVENESS_CHECK_SECONDS)
            else:
                lock.is_commit_unknown |= commit != lock.commit
                return
        raise self._make_unreachable_error(lock.lease.worker, error) from None

    def _make_unreachable_error(self, worker: WorkerInfo, error: WorkerLostError) -> UnreachableError:
        return UnreachableError(f"The shard {self._address.path} on worker {worker.name} cannot be reached: {error}.")


class RemoteReader:
    def __init__(self, shard: RemoteShard) -> None:
        self._shard, self._connection = shard, shard.connection
        self._mutex = threading.Lock()
        self._header_and_id: tuple[Header, str] | None = None
        self.lease = shard.begin_read()

    def get_header(self) -> Header:
        return self._wait_for_snapshot()[0]

    def get_commit_id(self) -> str:
        return self._wait_for_snapshot()[1]

    def get_rows(self) -> PagedRows:
        header, snapshot_id = self._wait_for_snapshot()
        cached_pages = self._shard.get_page_cache(snapshot_id)

        def fetch_pages(pages: list[int]) -> list[Any]:
            if missing_pages := [page for page in pages if page not in cached_pages]:
                cached_pages.update(zip(missing_pages, self.start_call(read_pages, missing_pages)(), strict=True))
            return [cached_pages[page] for page in pages]

        return PagedRows(header.next_picture, header.pictures, fetch_pages)

    def get_model(self) -> Model:
        digest = self.get_header().model
        if digest not in self._shard.models:
            self._shard.models[digest] = self.start_call(read_stored_model)()
        return self._shard.models[digest]

    def start_call[R](self, function: Callable[..., R], *arguments: Any) -> Callable[[], R]:
        self._wait_for_snapshot()
        lease = self.lease
        future = self._connection.send(lease.worker, ShardServer.read, lease.token, function, arguments)

        def wait_for_result() -> R:
            try:
                return self._connection.receive(lease.worker, future)
            except WorkerLostError as error:
                with self._mutex:
                    self._reopen_snapshot(lease, error)
                return self.start_call(function, *arguments)()

        return wait_for_result

    def _wait_for_snapshot(self) -> tuple[Header, str]:
        with self._mutex:
            while not self._header_and_id:
                try:
                    self._header_and_id = self._connection.receive(self.lease.worker, self.lease.future)
                except WorkerLostError as error:
                    self._reopen_snapshot(self.lease, error)
            return self._header_and_id

    def _reopen_snapshot(self, lost_lease: _Lease, error: WorkerLostError) -> None:
        if self.lease is lost_lease:
            self._shard.recover(lost_lease.worker, error)
            self._shard.release_later(lost_lease)
            self.lease, self._header_and_id = self._shard.begin_read(), None
