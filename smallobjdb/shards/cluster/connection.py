"""A client's connection to the scheduler, and its RPC calls to workers, all with liveness checks."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError, Future, wait
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import dask.config
import distributed
from dask.utils import parse_timedelta
from distributed.comm import Comm
from distributed.protocol import to_serialize

import smallobjdb
from smallobjdb.cancellation import check_cancellation
from smallobjdb.errors import Error, UnreachableError
from smallobjdb.shards.cluster import serialisation
from smallobjdb.shards.cluster.server import LeaseToken, WorkerLostError, prepare_worker

LIVENESS_CHECK_SECONDS = 0.5  # The interval between liveness checks while a response is pending.


@dataclass(frozen=True)
class WorkerInfo:
    name: str
    address: str
    threads: int
    memory_limit: int


class _Client(distributed.Client):
    def start(self, **options: Any) -> None:
        """Dask leaves a client that failed to start half open, and the process then hangs as it exits."""
        try:
            super().start(**options)
        except BaseException:
            self.close()
            raise


class SchedulerConnection:
    def __init__(self, address: str) -> None:
        self.address = address
        self.timeout_seconds = float(parse_timedelta(dask.config.get("distributed.comm.timeouts.connect")))
        """How long to wait for a worker that is unresponsive or restarting."""
        try:
            self.client = _Client(address, set_as_default=False, direct_to_workers=True)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            cause = (str(error.__cause__ or "") or str(error)).rstrip(".")
            raise UnreachableError(f"The scheduler at {address} cannot be reached: {cause}.") from None
        self._sessions: dict[WorkerInfo, tuple[str, Future[Comm]]] = {}
        """For each worker, the key of this client's session, and the connection that keeps the session alive."""
        self._token_numbers = itertools.count()
        self._heartbeats: dict[str, tuple[float, float]] = {}
        """For each worker, its latest heartbeat by the scheduler's clock, and the local time at which it was first
        read.
        """

    def close(self) -> None:
        self.client.close()

    def create_token(self, worker: WorkerInfo) -> LeaseToken:
        return LeaseToken(self._ensure_session(worker)[0], next(self._token_numbers))

    def list_live_workers(self) -> list[WorkerInfo]:
        """Return the live workers, by name. Heartbeats decide, as the scheduler keeps a frozen worker for minutes."""
        try:
            worker_infos = self.schedule_operation(lambda: self.client.scheduler.identity()).result(
                self.timeout_seconds
            )["workers"]
        except OSError:
            raise self._make_scheduler_error() from None
        now, live_workers = time.monotonic(), []
        for address, worker in worker_infos.items():
            if self._heartbeats.get(address, (None,))[0] != worker["last_seen"]:
                self._heartbeats[address] = worker["last_seen"], now
            if now - self._heartbeats[address][1] < self.timeout_seconds:
                live_workers.append(
                    WorkerInfo(str(worker["name"]), address, worker["nthreads"], worker["memory_limit"] or 0)
                )
        return sorted(live_workers, key=lambda worker: worker.name)

    def send(
        self, worker: WorkerInfo, method: Callable[..., Any], token: LeaseToken | None, *arguments: Any
    ) -> Future[Any]:
        """Start a method of the worker's `ShardServer`. It receives the lease of `token`, if that is not None."""
        request, session = serialisation.pack_message((method, token, arguments)), self._ensure_session(worker)

        async def call_worker() -> bytes:
            comm = None
            try:
                comm = await asyncio.shield(asyncio.wrap_future(session[1]))
                if comm.closed():
                    raise ConnectionError
                return await self.client.rpc(worker.address).smallobjdb_call(request=to_serialize(request))
            except OSError, RuntimeError, CancelledError:
                if comm:
                    comm.abort()
                if self._sessions.get(worker) is session:
                    del self._sessions[worker]
                raise WorkerLostError("the connection to it has failed") from None

        return self.schedule_operation(call_worker)

    def receive(self, worker: WorkerInfo, future: Future[Any]) -> Any:
        while not wait([future], LIVENESS_CHECK_SECONDS).done:
            check_cancellation()
            if worker not in self.list_live_workers():
                future.cancel()
                raise WorkerLostError("it does not answer")
        return serialisation.unpack_result(future.result())

    def call(self, worker: WorkerInfo, method: Callable[..., Any], token: LeaseToken | None, *arguments: Any) -> Any:
        return self.receive(worker, self.send(worker, method, token, *arguments))

    def schedule_operation[R](self, operation: Callable[[], Awaitable[R]]) -> Future[R]:
        """Schedule `operation` on the client's event loop."""

        async def run_operation() -> R:
            return await operation()

        if self.client.status != "running":
            raise self._make_scheduler_error()
        loop: Any = self.client.loop
        return asyncio.run_coroutine_threadsafe(run_operation(), loop.asyncio_loop)

    def _ensure_session(self, worker: WorkerInfo) -> tuple[str, Future[Comm]]:
        async def start_session(key: str) -> Comm:
            try:
                await self.client.run(prepare_worker, smallobjdb.__version__, workers=[worker.address])
            except (ImportError, AttributeError) as error:
                message = f"The worker {worker.name} cannot load smallobjdb {smallobjdb.__version__}: {error}."
                raise Error(message) from None
            comm = await self.client.rpc.connect(worker.address)
            await comm.write({"op": "smallobjdb_session", "session": key, "reply": False})
            await comm.read()
            return comm

        if not (session := self._sessions.get(worker)):
            key = f"smallobjdb-session-{uuid4().hex}"
            session = self._sessions.setdefault(worker, (key, self.schedule_operation(lambda: start_session(key))))
        return session

    def _make_scheduler_error(self) -> UnreachableError:
        return UnreachableError(f"The scheduler at {self.address} no longer answers.")
