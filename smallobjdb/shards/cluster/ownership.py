"""Assignment of shards to workers: the one that the shard file names, or else one that has the directory."""

import warnings
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

from distributed import Lock

from smallobjdb.errors import Error, Notice, UnreachableError
from smallobjdb.shards.cluster.connection import SchedulerConnection, WorkerInfo
from smallobjdb.shards.cluster.server import ShardServer, WorkerLostError, WorkerStatus
from smallobjdb.shards.shard_file import ShardAddress

_MAX_MAPPED_FRACTION = 0.5  # Dask pauses a worker at 0.8 of its memory limit, and tasks need memory too.

_StatusByWorker = dict[WorkerInfo, WorkerStatus]


class ShardOwnership:
    """A worker remembers what it owns for as long as it lives, so every client finds the same owner."""

    def __init__(self, connection: SchedulerConnection) -> None:
        self._connection = connection
        self._owners: dict[ShardAddress, WorkerInfo | None] = {}

    def get_owner(self, address: ShardAddress) -> WorkerInfo:
        if owner := self._owners.get(address):
            return owner
        cause = "that worker is not running" if address.worker else "no worker that could have it answers"
        raise UnreachableError(f"The shard {address} cannot be reached: {cause}.")

    def assign_owners(self, addresses: list[ShardAddress]) -> None:
        owners, claims = self._choose_owners(addresses)
        if claims:
            with Lock(
                "smallobjdb-owners", scheduler_rpc=self._connection.client.scheduler, loop=self._connection.client.loop
            ):
                owners, claims = self._choose_owners(addresses)
                for worker, paths in claims.items():
                    with suppress(WorkerLostError):  # The shard's first call will report it by name.
                        self._connection.call(worker, ShardServer.register_owned_paths, None, paths)
        self._owners.update(owners)

    def _choose_owners(
        self, addresses: list[ShardAddress]
    ) -> tuple[dict[ShardAddress, WorkerInfo | None], dict[WorkerInfo, list[Path]]]:
        """Return each shard's owner, and the paths that each worker has yet to claim."""
        statuses = self._fetch_statuses(addresses)
        candidates = {address: _list_candidate_workers(address, statuses) for address in addresses}
        owners = {
            address: next((worker for worker in workers if address.path in statuses[worker].owned_paths), None)
            for address, workers in candidates.items()
        }
        shard_counts, claims = Counter(owners.values()), defaultdict(list)
        for address, workers in candidates.items():
            if workers and not owners[address]:
                owners[address] = least_loaded = min(
                    workers, key=lambda worker: (shard_counts[worker], statuses[worker].store_count)
                )
                shard_counts[least_loaded] += 1
                claims[least_loaded].append(address.path)
        for worker, status in statuses.items():
            _warn_of_memory_limit(
                worker,
                sum(status.store_bytes.get(address.path, 0) for address in addresses if owners[address] == worker),
            )
        return owners, claims

    def _fetch_statuses(self, addresses: list[ShardAddress]) -> _StatusByWorker:
        paths, names = [address.path for address in addresses], {address.worker for address in addresses}
        queried_workers = [
            worker for worker in self._connection.list_live_workers() if None in names or worker.name in names
        ]
        futures = {
            worker: self._connection.send(worker, ShardServer.get_status, None, paths) for worker in queried_workers
        }
        statuses = {}
        for worker, future in futures.items():
            with suppress(WorkerLostError):
                statuses[worker] = self._connection.receive(worker, future)
        return statuses


def _warn_of_memory_limit(worker: WorkerInfo, mapped_bytes: int) -> None:
    if 0 < _MAX_MAPPED_FRACTION * worker.memory_limit < mapped_bytes:
        message = (
            f"Dask counts the shards of worker {worker.name} as its memory, and may kill it for reading them; "
            "start it with --memory-limit 0."
        )
        warnings.warn(message, Notice, stacklevel=1)


def _list_candidate_workers(address: ShardAddress, statuses: _StatusByWorker) -> list[WorkerInfo]:
    if address.worker:
        return [worker for worker in statuses if worker.name == address.worker]
    workers_with_store = [worker for worker, status in statuses.items() if address.path in status.store_bytes]
    if len(hosts := sorted({statuses[worker].host for worker in workers_with_store})) > 1:
        raise Error(
            f"Both {hosts[0]} and {hosts[1]} have a store at {address.path}. A shard must be on one machine's own "
            'disk; say which worker has it, as { path = "...", worker = "NAME" }.'
        )
    return (
        workers_with_store
        or [worker for worker, status in statuses.items() if address.path in status.creatable_paths]
        or list(statuses)
    )
