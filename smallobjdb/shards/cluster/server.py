"""The worker's side: its stores, and the snapshots and write locks that it holds for clients."""

import asyncio
import os
import pickle
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import distributed
from distributed.comm import Comm
from distributed.protocol import to_serialize

import smallobjdb
from smallobjdb.errors import Error, UnreachableError
from smallobjdb.shards.cluster.serialisation import pack_result
from smallobjdb.storage.directory import StoreDirectory
from smallobjdb.storage.header import Header
from smallobjdb.storage.snapshot import Snapshot
from smallobjdb.storage.store import Store

_MAX_CALLS = 64  # Calls run on threads of their own, so that a search never queues behind extraction.
_handlers_lock = threading.Lock()


class WorkerLostError(UnreachableError):
    """The worker did not answer, or no longer holds what the call needs."""


class LeaseToken(NamedTuple):
    """Names a lease: a snapshot or a write lock that a worker holds for a client."""

    session: str
    number: int


class CommitId(NamedTuple):
    """A store's latest commit."""

    uuid: str
    generation: str
    commit: int


@dataclass(frozen=True)
class WorkerStatus:
    """One worker's status for a list of paths."""

    host: str
    store_bytes: dict[Path, int]
    """The size in bytes of each store that exists on its machine."""
    creatable_paths: set[Path]
    """The paths whose parent directory exists on its machine."""
    owned_paths: set[Path]
    store_count: int
    """The total number of stores that it owns."""


@dataclass
class _ServerLease:
    store: Store
    resources: ExitStack
    snapshot: Snapshot | None = None
    users: int = 1
    """Reference count: the client and each running call, so that a commit keeps its lock if the client disconnects."""


def prepare_worker(release: str, dask_worker: distributed.Worker) -> None:
    """Refuse a client of another `release`, and start the worker's `ShardServer` if it has none."""
    if release != smallobjdb.__version__:
        raise Error(f"The worker {dask_worker.name} has smallobjdb {smallobjdb.__version__}, and this is {release}.")
    smallobjdb.set_threads(dask_worker.state.nthreads)
    server = ShardServer()
    handlers: dict[str, Any] = {"smallobjdb_session": server.handle_session, "smallobjdb_call": server.handle_call}
    with _handlers_lock:
        if "smallobjdb_call" not in dask_worker.handlers:
            dask_worker.handlers.update(handlers)


class ShardServer:
    """One on each worker. It outlives clients, so that stores stay open and their owner stays the same.

    Its calls are RPC handlers of the worker and not tasks, so a worker that is busy or paused still answers them.
    """

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(_MAX_CALLS, "smallobjdb-call")
        self.sessions: set[str] = set()
        self._lock = threading.Lock()
        self._owned_paths: set[str] = set()
        self._stores: dict[tuple[Path, int], Store] = {}
        self._leases: dict[LeaseToken, _ServerLease] = {}

    async def handle_session(self, comm: Comm, session: str) -> None:
        """Keep a client's leases for as long as its connection `comm` is open."""
        self.sessions.add(session)
        try:
            with suppress(OSError):
                await comm.write("started")
                await comm.read()
        finally:
            self.sessions.remove(session)
            self.pool.submit(self._release_abandoned)

    async def handle_call(self, request: bytes) -> Any:
        return to_serialize(await asyncio.wrap_future(self.pool.submit(self.execute_request, request)))

    def execute_request(self, request: bytes) -> bytes:
        """A request is one of the methods below, the token of a lease or None, and the method's other arguments."""
        with ExitStack() as stack:
            stack.callback(self._release_abandoned)  # The client may have gone while this call was taking a lease.

            def call_method() -> Any:
                method, token, arguments = pickle.loads(request)
                leases = [stack.enter_context(self._acquire_lease(token))] if token else []
                return method(self, *leases, *arguments)

            return pack_result(call_method)

    def _release_abandoned(self) -> None:
        for token in self._leases.copy():
            if token.session not in self.sessions:
                self.release(token)

    def get_status(self, paths: list[Path]) -> WorkerStatus:
        return WorkerStatus(
            socket.gethostname(),
            {path: _get_store_bytes(path) for path in paths if StoreDirectory(path).contains_store()},
            {path for path in paths if path.parent.is_dir()},
            {path for path in paths if os.path.realpath(path) in self._owned_paths},
            len(self._owned_paths),
        )

    def register_owned_paths(self, paths: list[Path]) -> None:
        self._owned_paths.update(map(os.path.realpath, paths))

    def run(self, path: Path, number: int, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        return function(self._get_store(path, number), *arguments)

    def begin_read(self, token: LeaseToken, path: Path, number: int) -> tuple[Header, str]:
        """Lease a snapshot, and return its header and its identifier."""
        store, resources = self._get_store(path, number), ExitStack()
        snapshot = resources.enter_context(store.read())
        self._leases[token] = _ServerLease(store, resources, snapshot)
        return snapshot.header, snapshot.identity

    def read(self, lease: _ServerLease, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        return function(lease.snapshot, *arguments)

    def begin_write_lock(self, token: LeaseToken, path: Path, number: int, purpose: str, wait: float) -> CommitId:
        store = self._get_store(path, number)
        with ExitStack() as resources:
            resources.enter_context(store.write_lock(purpose, wait))
            commit = _read_commit_id(store)
            self._leases[token] = _ServerLease(store, resources.pop_all())
        return commit

    def write(
        self, lease: _ServerLease, function: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> tuple[Any, CommitId]:
        return function(lease.store, *arguments), _read_commit_id(lease.store)

    def release(self, token: LeaseToken) -> None:
        if lease := self._leases.pop(token, None):
            self._release_lease(lease)

    def _get_store(self, path: Path, number: int) -> Store:
        return self._stores.setdefault((path, number), Store(path, number))

    @contextmanager
    def _acquire_lease(self, token: LeaseToken) -> Iterator[_ServerLease]:
        with self._lock:
            if not (lease := self._leases.get(token)):
                raise WorkerLostError("its session with this client has ended")
            lease.users += 1
        try:
            yield lease
        finally:
            self._release_lease(lease)

    def _release_lease(self, lease: _ServerLease) -> None:
        with self._lock:
            lease.users -= 1
            is_last_user = not lease.users
        if is_last_user:
            lease.resources.close()


def _get_store_bytes(path: Path) -> int:
    try:
        return Store(path).get_file_bytes()
    except Error, OSError:  # Opening it will say what is wrong.
        return 0


def _read_commit_id(store: Store) -> CommitId:
    with store.read() as snapshot:
        return CommitId(snapshot.uuid, store.directory.get_current_generation().name, snapshot.commit)
