"""The shard interface: a store that is accessed only by sending it functions, so it may be remote.

A function must be defined at module level. Its arguments and result must be picklable, and hold no memory views into
the store.
"""

import functools
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from smallobjdb.errors import UsageError
from smallobjdb.features.model import Model
from smallobjdb.pixels.sift_features import read_stored_model
from smallobjdb.shards.shard_file import ShardAddress
from smallobjdb.storage.header import Header
from smallobjdb.storage.pictures import PagedRows
from smallobjdb.storage.snapshot import Snapshot
from smallobjdb.storage.store import Store
from smallobjdb.threads import parallel_map


def mark_recoverable[Write: Callable[..., None]](is_done: Callable[..., bool]) -> Callable[[Write], Write]:
    """Attach to a write for `Shard.run` a predicate, of the same arguments, that tells whether it was committed.

    If a worker dies before it responds to such a write, the writer continues instead of failing.
    """

    def mark_write(write: Write) -> Write:
        write.is_done = is_done  # type: ignore[attr-defined]
        return write

    return mark_write


class ShardReader(Protocol):
    """One snapshot of a shard."""

    def get_header(self) -> Header: ...

    def get_commit_id(self) -> Hashable:
        """Equal for two readers only if they see the same data."""

    def get_rows(self) -> PagedRows: ...

    def get_model(self) -> Model: ...

    def start_call[R](self, function: Callable[..., R], *arguments: Any) -> Callable[[], R]:
        """Return a callable that returns function(snapshot, *arguments). A remote reader starts it immediately."""


class Shard(Protocol):
    def set_shard_number(self, number: int) -> None:
        """Set the shard number, before the object is shared between threads."""

    def run[R](self, function: Callable[..., R], *arguments: Any) -> R:
        """Call function(store, *arguments)."""

    def open_reader(self) -> AbstractContextManager[ShardReader]: ...

    def write_lock(self, purpose: str, wait: float) -> AbstractContextManager[None]:
        """Hold the shard's lock for writers."""

    def close(self) -> None: ...


class ShardBackend(Protocol):
    """Hosts shards and runs tasks: this machine, or a cluster."""

    address: str | None
    """The scheduler's, for a cluster."""

    def open_shards(self, addresses: list[ShardAddress]) -> list[Shard]: ...

    def map_tasks[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> Generator[R]: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class LocalReader:
    snapshot: Snapshot

    def get_header(self) -> Header:
        return self.snapshot.header

    def get_commit_id(self) -> Hashable:
        return self.snapshot.identity

    def get_rows(self) -> PagedRows:
        return self.snapshot.rows

    def get_model(self) -> Model:
        return read_stored_model(self.snapshot)

    def start_call[R](self, function: Callable[..., R], *arguments: Any) -> Callable[[], R]:
        return functools.partial(function, self.snapshot, *arguments)


class LocalShard:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.store = Store(path)

    def set_shard_number(self, number: int) -> None:
        if number != self.store.shard:
            self.store.close()
            self.store = Store(self.path, number)

    def run[R](self, function: Callable[..., R], *arguments: Any) -> R:
        return function(self.store, *arguments)

    @contextmanager
    def open_reader(self) -> Iterator[ShardReader]:
        with self.store.read() as snapshot:
            yield LocalReader(snapshot)

    def write_lock(self, purpose: str, wait: float) -> AbstractContextManager[None]:
        return self.store.write_lock(purpose, wait)

    def close(self) -> None:
        self.store.close()


class LocalBackend:
    address: str | None = None

    def open_shards(self, addresses: list[ShardAddress]) -> list[Shard]:
        if pinned := next((address for address in addresses if address.worker), None):
            raise UsageError(f"The shard {pinned} can only be reached through --scheduler ADDRESS.")
        return [LocalShard(address.path) for address in addresses]

    def map_tasks[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> Generator[R]:
        return parallel_map(function, items, prefetch=8)

    def close(self) -> None:
        """A local shard has no resources to release."""


def run_in_transaction[R](store: Store, function: Callable[..., R], *arguments: Any) -> R:
    with store.write() as transaction:
        return function(transaction, *arguments)
