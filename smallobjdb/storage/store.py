"""One store on a local disk: creation, snapshots and write transactions."""

import os
import shutil
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import lmdb

from smallobjdb.errors import DamagedError, Error, NotFoundError
from smallobjdb.settings import Settings
from smallobjdb.storage import disk_space, environment
from smallobjdb.storage.directory import DATA_FILE, StoreDirectory, read_seal, write_seal
from smallobjdb.storage.header import Header, require_readable_format, write_header
from smallobjdb.storage.keyspace import Keyspace, WritableKeyspace
from smallobjdb.storage.snapshot import Snapshot, Transaction
from smallobjdb.storage.transactions import CheckedTransaction

# An idle snapshot is kept for its warm caches, but once outdated it stops writers from reusing pages.
_IDLE_CHECK_SECONDS = 1.0
_MAX_READER_WAIT_SECONDS = 3600.0  # A backup that is made under another account may well take this long.


class SerialisableModel(Protocol):
    """A feature model, which storage treats as opaque bytes."""

    @property
    def digest(self) -> str: ...

    def to_bytes(self) -> bytes: ...


@dataclass
class _SharedSnapshot:
    """A snapshot that readers share for as long as it is the latest."""

    snapshot: Snapshot
    generation: Path
    environment: lmdb.Environment
    stamp: tuple[int, int]
    """The data file's size and modified time, by which a change that LMDB did not make is noticed."""
    resources: ExitStack
    process: int
    users: int = 0


class Store:
    def __init__(self, path: Path, shard: int = 0, directory: StoreDirectory | None = None) -> None:
        self.path, self.shard = path, shard
        self.directory = directory or StoreDirectory(path)
        self._lock = threading.RLock()
        self._cached_snapshot: _SharedSnapshot | None = None
        _stores.add(self)

    def exists(self) -> bool:
        return self.directory.contains_store()

    def create(self, settings: Settings, model: SerialisableModel, wait: float) -> bool:
        """Create the store unless it exists, and return whether this call created it."""
        if self.exists():
            return False
        self.directory.reject_foreign_contents()
        if not self.path.parent.is_dir():
            raise NotFoundError(
                f"A store cannot be made at {self.path}: the directory {self.path.parent} does not exist; check the "
                "path and that its disk is mounted."
            )
        try:
            self.path.mkdir(exist_ok=True)
            with self.directory.write_lock("init", max(wait, 5)):
                if self.exists():
                    return False
                self._discard_failed_creation()
                generation = self.directory.create_generation()
                environment.create_environment(generation)
                with (
                    environment.open_environment(generation) as lmdb_env,
                    environment.begin_transaction(generation, lmdb_env, write=True) as handles,
                ):
                    keys = WritableKeyspace(CheckedTransaction(*handles, self.path), self.path)
                    write_header(keys, Header(uuid.uuid4().hex, settings, model.digest))
                    keys.put("model", b"", model.to_bytes())
                self.directory.publish_generation(generation)
                write_latest_seal(generation)
        except (OSError, lmdb.Error) as error:
            raise Error(f"A store cannot be made at {self.path}: {getattr(error, 'strerror', error)}.") from None
        return True

    def _discard_failed_creation(self) -> None:
        """Delete leftover generations, but raise if one is sealed: it may hold data and lack only its pointer."""
        if any(read_seal(generation) for generation in self.directory.list_generations()):
            self.directory.get_current_generation()
        for generation in self.directory.list_generations():
            shutil.rmtree(generation)

    @contextmanager
    def write_lock(self, purpose: str, wait: float) -> Iterator[None]:
        """Hold the writer's lock, which `write` requires."""
        self.directory.get_current_generation()
        with self.directory.write_lock(purpose, wait), ExitStack() as stack:
            with self._translate_errors():
                stack.enter_context(environment.open_environment(self.directory.get_current_generation()))
            self.directory.discard_other_generations()
            yield
            disk_space.allocate_reserve(self.directory)

    def release_reserve(self) -> bool:
        """Under the write lock: if the disk is nearly full, delete the reserve file and return True."""
        return disk_space.release_reserve(self.directory)

    def deallocate_free_pages(self) -> None:
        """Under the write lock: return to the file system the free pages that no reader or recent commit needs."""
        for _ in range(2):  # LMDB keeps the pages of its last two commits.
            with self.write():
                pass
        generation = self.directory.get_current_generation()
        with (
            environment.open_environment(generation) as lmdb_env,
            environment.exclude_unregistered_readers(generation, _MAX_READER_WAIT_SECONDS),
            environment.begin_transaction(generation, lmdb_env) as (raw, tree),
        ):
            oldest_commit = int(min(raw.id() - 1, environment.get_oldest_reader_commit(lmdb_env)))
            disk_space.punch_holes(generation / DATA_FILE, tree.find_free_ranges(oldest_commit))

    @contextmanager
    def write(self) -> Iterator[Transaction]:
        """Yield a transaction, and commit it with its header."""
        with self.begin_write() as checked:
            transaction = Transaction(checked, self.path, self.shard)
            require_readable_format(self.path, transaction.header)
            yield transaction
            write_header(transaction, transaction.header)

    @contextmanager
    def write_raw(self) -> Iterator[WritableKeyspace]:
        """One commit that does not read the header, for a store that is being migrated."""
        with self.begin_write() as checked:
            yield WritableKeyspace(checked, self.path)

    @contextmanager
    def read_raw(self) -> Iterator[Keyspace]:
        """The latest commit, whatever its format. Needs the write lock."""
        generation = self.directory.get_current_generation()
        with (
            environment.open_environment(generation) as lmdb_env,
            environment.begin_transaction(generation, lmdb_env) as handles,
        ):
            yield Keyspace(CheckedTransaction(*handles, self.path), self.path)

    @contextmanager
    def begin_write(self) -> Iterator[CheckedTransaction]:
        """One commit of whole keys and values, in any format."""
        generation = self.directory.get_current_generation()
        self._drop_cached_snapshot(even_if_latest=True)
        with environment.open_environment(generation) as lmdb_env:
            try:
                lmdb_env.reader_check()  # A killed reader would keep its pages from being reused.
                with (
                    environment.exclude_unregistered_readers(generation, _MAX_READER_WAIT_SECONDS),
                    environment.begin_transaction(generation, lmdb_env, write=True) as (raw, tree),
                ):
                    checked = CheckedTransaction(raw, tree, self.path)
                    # A damaged list of free pages would have this commit overwrite live ones. The whole tree is walked
                    # only if the list is not the one that the last writer left, as after a kill.
                    if tree.compute_digest() != read_seal(generation):
                        checked.verify_all()
                    yield checked
                write_latest_seal(generation)
            except lmdb.Error as error:
                raise environment.translate_error(self.path, error, writing=True) from None

    @contextmanager
    def read(self) -> Iterator[Snapshot]:
        """Yield the latest snapshot. Only a reader without write access to LMDB's lock file waits, for one commit."""
        with ExitStack() as stack:
            shared = self._acquire_snapshot(stack)
            try:
                yield shared.snapshot
            finally:
                with self._lock:
                    shared.users -= 1
                    if not shared.users and shared is not self._cached_snapshot:
                        shared.resources.close()

    def _acquire_snapshot(self, stack: ExitStack) -> _SharedSnapshot:
        """Increment the reference count of the latest snapshot, beginning one if necessary."""
        while True:
            generation = self.directory.get_current_generation()
            try:
                with self._translate_errors():
                    stack.enter_context(environment.lock_if_unregistered(generation))
                    with self._lock:
                        if not (self._cached_snapshot and self._is_latest(self._cached_snapshot, generation)):
                            self._replace_cached_snapshot(None)
                            self._replace_cached_snapshot(self._begin_snapshot(generation))
                        assert self._cached_snapshot
                        self._cached_snapshot.users += 1
                        return self._cached_snapshot
            except Error:
                if self.directory.get_current_generation() == generation:  # Else `compact` has just replaced it.
                    raise

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise DamagedError(f"The store {self.path} is damaged: its data file is missing.") from None
        except (OSError, lmdb.Error) as error:
            raise environment.translate_error(self.path, error) from None

    def close(self) -> None:
        with self._lock:
            self._replace_cached_snapshot(None)

    def get_file_bytes(self) -> int:
        return (self.directory.get_current_generation() / DATA_FILE).stat().st_size

    def _is_latest(self, shared: _SharedSnapshot, generation: Path | None = None) -> bool:
        try:
            return (
                shared.process == os.getpid()
                and shared.generation == (generation or self.directory.get_current_generation())
                and shared.stamp == _get_file_stamp(shared.generation)
                and shared.snapshot.commit == shared.environment.info()["last_txnid"]
            )
        except Error, OSError:
            return False

    def _replace_cached_snapshot(self, replacement: _SharedSnapshot | None) -> None:
        previous, self._cached_snapshot = self._cached_snapshot, replacement
        if previous and not previous.users and previous.process == os.getpid():
            previous.resources.close()
        if replacement:
            references = weakref.ref(self), weakref.ref(replacement)
            threading.Thread(target=_watch_idle_snapshot, args=references, name="smallobjdb-idle", daemon=True).start()

    def _drop_cached_snapshot(self, *, even_if_latest: bool = False) -> None:
        with self._lock:
            if self._cached_snapshot and (even_if_latest or not self._is_latest(self._cached_snapshot)):
                self._replace_cached_snapshot(None)

    def _begin_snapshot(self, generation: Path) -> _SharedSnapshot:
        file_stamp = _get_file_stamp(generation)
        with ExitStack() as resources:
            lmdb_env = resources.enter_context(environment.open_environment(generation))
            handles = resources.enter_context(environment.begin_transaction(generation, lmdb_env))
            snapshot = Snapshot(CheckedTransaction(*handles, self.path), self.path, self.shard)
            return _SharedSnapshot(snapshot, generation, lmdb_env, file_stamp, resources.pop_all(), os.getpid())


_stores: weakref.WeakSet[Store] = weakref.WeakSet()


def _reset_locks() -> None:
    """Runs in a forked child, where the threads that held these locks do not exist."""
    for store in _stores:
        store._lock = threading.RLock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_locks)


def write_latest_seal(generation: Path) -> None:
    """Mark the latest commit as written by this program onto a verified store."""
    with (
        environment.open_environment(generation) as lmdb_env,
        environment.begin_transaction(generation, lmdb_env) as (_, tree),
    ):
        write_seal(generation, tree.compute_digest())


def _get_file_stamp(generation: Path) -> tuple[int, int]:
    status = (generation / DATA_FILE).stat()
    return status.st_size, status.st_mtime_ns


def _watch_idle_snapshot(store_reference: weakref.ref[Store], shared_reference: weakref.ref[_SharedSnapshot]) -> None:
    while True:
        time.sleep(_IDLE_CHECK_SECONDS)
        store = store_reference()
        if store is None or store._cached_snapshot is None or store._cached_snapshot is not shared_reference():
            return
        store._drop_cached_snapshot()
        del store
