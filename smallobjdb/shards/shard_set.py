"""The shards of one archive: a standalone store, or those that a shard file lists."""

import logging
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from smallobjdb.cache import LruCache
from smallobjdb.errors import DamagedError, Error, Notice, UnreachableError
from smallobjdb.features.model import Model
from smallobjdb.progress import Progress, ignore_progress
from smallobjdb.settings import Settings
from smallobjdb.shards.discovery import Discovery
from smallobjdb.shards.extents import find_restored_shards, get_own_extent, write_extents
from smallobjdb.shards.membership import Members, ShardSlot, list_members
from smallobjdb.shards.protocol import LocalBackend, LocalShard, ShardBackend, ShardReader, run_in_transaction
from smallobjdb.shards.shard_file import (
    DEFAULT_SHARD_FILE_NAME,
    ShardAddress,
    find_shard_file,
    read_addresses,
    write_addresses,
    write_member_names,
)
from smallobjdb.shards.view import PRIMARY_SHARD, OpenArguments, View
from smallobjdb.storage.backup import create_backup_directory, write_backup
from smallobjdb.storage.directory import StoreDirectory, copy_access
from smallobjdb.storage.header import require_readable_format
from smallobjdb.storage.snapshot import Snapshot, Transaction
from smallobjdb.storage.store import Store

_log = logging.getLogger(__name__)

DEFAULT_WAIT = 3600.0  # In seconds. A night's ingest may well queue behind another.


class ShardSet:
    def __init__(
        self, path: Path, *, wait: float = DEFAULT_WAIT, partial: bool = False, backend: ShardBackend | None = None
    ) -> None:
        """With `partial`, reads omit unreachable shards. A standalone store is always local."""
        self.path, self.wait, self.partial = path, wait, partial
        self._backend = backend or LocalBackend()
        self.origin = OpenArguments(path, self._backend.address, partial)
        self._file = find_shard_file(path)
        self._lock = threading.RLock()
        self._writer = threading.local()
        self._is_writing = False
        self._creates_new_shards = False
        self._are_extents_stale = False
        self._cache: tuple[object, LruCache] = None, LruCache()
        """The commit ids of the latest view, and its cache."""
        address = ShardAddress(path)
        self._discovery = (
            Discovery([], [], {})
            if self._file
            else Discovery([address], [ShardSlot(address)], {address: LocalShard(path)})
        )

    def __len__(self) -> int:
        return len(self._get_discovery().slots)

    def get_address(self, shard: int) -> ShardAddress:
        return self._discovery.slots[shard].address

    def create(self, settings: Settings | None = None, model: Model | None = None) -> list[str]:
        """Create the stores that have never existed, and return their addresses. Shards listed later are too."""
        if self._file:
            created_stores = self._get_discovery().create_missing(settings, model, self.wait)
            self._creates_new_shards = True
        elif self.run(PRIMARY_SHARD, Store.exists):
            return []
        else:
            is_created = self.run(
                PRIMARY_SHARD, Store.create, settings or Settings(), model or Model.load_default(), self.wait
            )
            created_stores = [str(self.path)] if is_created else []
        for address in created_stores:
            _log.warning("Created a new store at %s.", address)
        return created_stores

    def configure(self, settings: Settings | None, model: Model | None) -> None:
        """Change the settings or the model. Every shard must be empty, and never have had a source."""
        with self.write_lock("init"):
            with self.read() as view:
                if any(header.next_source for header in view.headers.values()):
                    raise Error(f"{self.path} already holds pictures, so its settings and model are fixed.")
            for shard in view.shards:
                self.commit(shard, _write_configuration, settings, model)

    @contextmanager
    def read(self) -> Iterator[View]:
        with self.read_consistent() as view:
            self.require_readable_formats(view)
            for shard in find_restored_shards(view.headers):
                header = view.headers[shard]
                if header.next_picture > get_own_extent(header):  # It has already reused ids, while opened alone.
                    raise DamagedError(self._describe_restored(shard))
                warnings.warn(self._describe_restored(shard), Notice, stacklevel=1)
            yield view

    @contextmanager
    def read_consistent(self) -> Iterator[View]:
        """`read_unchecked`, in which a shard is behind the others only if it was restored, and not by a race."""
        suspected_extents: dict[int, int] = {}
        while True:
            with self.read_unchecked() as view:
                expected_extents = find_restored_shards(view.headers)
                if expected_extents == suspected_extents or not expected_extents:
                    yield view
                    return
            suspected_extents = expected_extents

    def require_readable_formats(self, view: View) -> None:
        for shard, header in view.headers.items():
            require_readable_format(self.get_address(shard).path, header)

    def _reject_restored_shards(self, view: View) -> None:
        if restored_shards := find_restored_shards(view.headers):
            raise DamagedError(" ".join(map(self._describe_restored, restored_shards)))

    def _describe_restored(self, shard: int) -> str:
        return (
            f"The shard {self.get_address(shard)} is older than the others, as if restored from a backup; put its "
            f"latest copy back, or run `smallobjdb check {self.path} --repair` and ingest the lost files again."
        )

    @contextmanager
    def read_unchecked(self) -> Iterator[View]:
        """A view whose shards may have an unreadable format, so only its headers and raw values can be used."""
        with ExitStack() as stack:
            discovery = self._get_discovery()
            try:
                view = self._open_view(discovery, stack)
                is_outdated = (
                    bool(self._file) and not self._is_writing and not discovery.is_consistent_with(view.headers)
                )
            except Error:
                if not self._file:
                    raise
                is_outdated = True
            if is_outdated:  # Rediscovery either follows the change or raises the error that explains it.
                stack.close()
                view = self._open_view(self._get_discovery(rediscover=True), stack)
            if view.missing:
                warnings.warn(f"These results are partial: {', '.join(view.missing)} could not be reached.", Notice, 1)
            yield view

    @contextmanager
    def write_lock(self, purpose: str, *, allow_restored: bool = False) -> Iterator[None]:
        """Hold the write lock of every shard. Reentrant within a thread."""
        if getattr(self._writer, "holding", False):
            yield
            return
        with ExitStack() as stack:
            if self._file:
                self._lock_all_shards(purpose, stack)
                with self.read_unchecked() as view:
                    if not allow_restored:
                        self._reject_restored_shards(view)
            else:
                stack.enter_context(self._discovery.get_shard(PRIMARY_SHARD).write_lock(purpose, self.wait))
            self._writer.holding = True
            stack.callback(setattr, self._writer, "holding", False)
            self._are_extents_stale = True
            yield
            self.record_extents()

    def record_extents(self) -> None:
        """Under the write lock: record every shard's extent, first in its own header and then in the others'."""
        if self._file and len(self) > 1:
            with self.read_unchecked() as view:
                headers = view.headers
            extents = {header.uuid: header.next_picture for header in headers.values()}
            for shard, header in headers.items():
                if get_own_extent(header) != header.next_picture:
                    self.run(shard, run_in_transaction, write_extents, {header.uuid: header.next_picture})
            for shard, header in headers.items():
                if any(
                    header.extents.get(uuid, 0) != extent for uuid, extent in extents.items() if uuid != header.uuid
                ):
                    self.run(shard, run_in_transaction, write_extents, extents)
        self._are_extents_stale = False

    def run[R](self, shard: int, function: Callable[..., R], *arguments: Any) -> R:
        """function(store, *arguments) on one shard. Under the write lock it may make any number of commits."""
        try:
            return self._get_discovery().get_shard(shard).run(function, *arguments)
        finally:
            self._are_extents_stale = True

    def run_on_listed[R](self, function: Callable[..., R], *arguments: Any, progress: Progress) -> list[R]:
        """function(store, *arguments, progress) on each listed store that can be reached, before any is identified."""
        if not self._file:
            return [self.run(PRIMARY_SHARD, function, *arguments, progress)]
        results = []
        for shard in self._backend.open_shards(read_addresses(self._file)):
            with closing(shard), suppress(UnreachableError):
                results.append(
                    shard.run(function, *arguments, progress if isinstance(shard, LocalShard) else ignore_progress)
                )
        return results

    def commit[R](self, shard: int, function: Callable[..., R], *arguments: Any) -> R:
        """Under the write lock: function(transaction, *arguments) on one shard, as one commit."""
        if self._are_extents_stale:  # The commit may refer to pictures that `run` has added to another shard.
            self.record_extents()
        return self._get_discovery().get_shard(shard).run(run_in_transaction, function, *arguments)

    def map_tasks[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> Generator[R]:
        """Map, in order, over work that needs no store: on this machine's cores, or on a cluster's."""
        return self._backend.map_tasks(function, items)

    def write_backup(self, target: Path, *, update: bool = False) -> None:
        """Copy one consistent view. With `update`, `target` may be an earlier backup, or one that was interrupted."""
        if self._file:
            self._get_discovery(rediscover=True)
        with self.read_consistent() as view:
            if not self._file:
                return view.call_primary_shard(write_backup, target, update, self.wait)
            addresses = [self.get_address(shard) for shard in range(len(self))]
            if view.missing:
                raise UnreachableError(f"A backup needs every shard, and {', '.join(view.missing)} cannot be reached.")
            self._reject_restored_shards(view)
            name_counts = Counter(address.path.name for address in addresses)
            copies = []
            for shard, address in enumerate(addresses):
                name = address.path.name if name_counts[address.path.name] == 1 else f"{shard}-{address.path.name}"
                copies.append(ShardAddress(target / name, address.worker))
            _prepare_backup_directory(target, copies if update else None)
            copy_access(self._file.parent, target)
            for shard, copy in enumerate(copies):
                view.call_shard(shard, _write_shard_backup, copy.path, update, self.wait)
        write_addresses(target / DEFAULT_SHARD_FILE_NAME, copies)
        copy_access(self._file, target / DEFAULT_SHARD_FILE_NAME)

    def close(self) -> None:
        self._discovery.close()
        self._backend.close()

    def _get_discovery(self, *, rediscover: bool = False) -> Discovery:
        """Return the shards that the file lists now. They do not change while the write lock is held."""
        with self._lock:
            previous = self._discovery
            if not self._file or self._is_writing:
                return previous
            if rediscover or not previous.is_complete or read_addresses(self._file) != previous.addresses:
                discovery = Discovery.discover_shards(self._file, self._backend)
                if self._creates_new_shards and discovery.create_missing(None, None, self.wait):
                    discovery.close()
                    discovery = Discovery.discover_shards(self._file, self._backend)
                # Reuse the shards if the list is unchanged, since their snapshots are cached.
                if (discovery.addresses, discovery.slots) != (previous.addresses, previous.slots):
                    self._discovery, discovery = discovery, previous
                discovery.close()
            return self._discovery

    def _open_view(self, discovery: Discovery, stack: ExitStack) -> View:
        readers: dict[int, ShardReader] = {}
        failures: dict[int, UnreachableError] = {}
        for number in range(len(discovery.slots)):
            try:
                readers[number] = stack.enter_context(discovery.get_shard(number).open_reader())
            except UnreachableError as error:
                failures[number] = error
        for number, reader in list(readers.items()):  # A second loop, so that all workers begin at once.
            try:
                reader.get_header()
            except UnreachableError as error:
                failures[number] = error
                del readers[number]
        if failures and not (self.partial and readers and not self._is_writing):
            raise UnreachableError(" ".join(str(failures[number]) for number in sorted(failures)))
        commits = {number: reader.get_commit_id() for number, reader in readers.items()}
        self._cache = cache = self._cache if self._cache[0] == commits else (commits, LruCache())
        missing = tuple(str(discovery.slots[number].address) for number in sorted(failures))
        return View(readers, missing, self.origin, cache[1])

    def _lock_all_shards(self, purpose: str, stack: ExitStack) -> None:
        """Lock every shard, and record the list of members in each."""
        while True:
            discovery = self._get_discovery(rediscover=True)
            shards = [discovery.get_shard(number) for number in range(len(discovery.slots))]
            members = list_members(discovery.slots)
            # All writers lock in the same order, whatever their shard files list, to prevent deadlock.
            for number in sorted(range(len(shards)), key=members.__getitem__):
                stack.enter_context(shards[number].write_lock(purpose, self.wait))
            with self._lock:
                if self._get_discovery(rediscover=True) is discovery:  # An earlier writer may have changed the shards.
                    self._is_writing = True
                    break
            stack.close()
        stack.callback(setattr, self, "_is_writing", False)
        for shard, slot in zip(shards, discovery.slots, strict=True):
            if slot.identity and slot.identity.members != members:
                shard.run(run_in_transaction, _write_members, members)
        assert self._file
        write_member_names(self._file, [name for _, name in members])


def _prepare_backup_directory(target: Path, updated_copies: list[ShardAddress] | None) -> None:
    """Create `target`. It must be empty, or for an update hold a backup of a shard file or a part of this one."""
    create_backup_directory(target)
    names = {path.name for path in target.iterdir()}
    if updated_copies is not None and not StoreDirectory(target).contains_store():
        allowed_names = {f"{DEFAULT_SHARD_FILE_NAME}.new", *(copy.path.name for copy in updated_copies)}
        if DEFAULT_SHARD_FILE_NAME in names:
            allowed_names |= {DEFAULT_SHARD_FILE_NAME, f"{DEFAULT_SHARD_FILE_NAME}.members"}
        names -= allowed_names
    if names:
        raise Error(f"{target} is not an empty directory: it contains {min(names)}; back up to a new directory.")


def _write_shard_backup(snapshot: Snapshot, target: Path, update: bool, wait: float) -> None:
    if not target.parent.exists():  # On a worker's machine, the backup's directory has not been created yet.
        create_backup_directory(target.parent)
    write_backup(snapshot, target, update, wait)


def _write_members(transaction: Transaction, members: Members) -> None:
    transaction.header.members = members


def _write_configuration(transaction: Transaction, settings: Settings | None, model: Model | None) -> None:
    transaction.header.settings = settings or transaction.header.settings
    if model:
        transaction.header.model = model.digest
        transaction.put("model", b"", model.to_bytes())
