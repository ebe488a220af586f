"""The backend that runs shards and tasks on a Dask cluster."""

from collections.abc import Callable, Generator, Iterable

from smallobjdb.shards.cluster.connection import SchedulerConnection
from smallobjdb.shards.cluster.ownership import ShardOwnership
from smallobjdb.shards.cluster.remote import RemoteShard
from smallobjdb.shards.cluster.tasks import map_on_workers
from smallobjdb.shards.protocol import Shard
from smallobjdb.shards.shard_file import ShardAddress


class ClusterBackend:
    def __init__(self, address: str) -> None:
        self.address: str | None = address
        self._connection = SchedulerConnection(address)
        self._owners = ShardOwnership(self._connection)

    def open_shards(self, addresses: list[ShardAddress]) -> list[Shard]:
        self._owners.assign_owners(addresses)
        return [RemoteShard(self._connection, self._owners, address) for address in addresses]

    def map_tasks[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> Generator[R]:
        return map_on_workers(self._connection, function, items)

    def close(self) -> None:
        self._connection.close()
