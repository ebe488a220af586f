"""LMDB environments. A process may open each only once, so they are shared and reference-counted."""

import importlib
import math
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import lmdb

from smallobjdb.address_space import format_address_space_hint, get_address_space_limit
from smallobjdb.errors import BusyError, Error
from smallobjdb.storage.btree import BTree, MetaPage, PageError, read_metas
from smallobjdb.storage.directory import DATA_FILE, READER_LOCK_FILE
from smallobjdb.storage.disk_space import allocate_file
from smallobjdb.storage.transactions import make_structure_error

_MAP_BYTES = [1 << 42, 1 << 38, 1 << 34]  # Address space only. The first that the system grants is used.
_GROWTH_FRACTION = 1 / 8  # Under `ulimit -v`, the fraction of the limit that is reserved for growth.
_MAX_READERS = 1024  # There is one for each open snapshot, over all processes.
_LOCK_FILE_BYTES = 64 * (_MAX_READERS + 2)  # LMDB's header, and a cache line for each reader.
_POLL_SECONDS = 0.01


@dataclass
class _SharedEnvironment:
    environment: lmdb.Environment
    users: int = 0


_lock = threading.RLock()
_open_environments: dict[tuple[int, int], _SharedEnvironment] = {}
_inherited_environments: list[_SharedEnvironment] = []


def _abandon_inherited_environments() -> None:
    """Runs in a forked child. Closing an inherited environment would free the parent's reader slots, so none ever is.

    py-lmdb refuses files that it has already opened, even in the parent. It has no public way to forget them, so its
    file identities are made specific to this process.
    """
    global _lock
    _lock = threading.RLock()
    _inherited_environments.extend(_open_environments.values())
    _open_environments.clear()
    if _inherited_environments:
        identities: Any = importlib.import_module("lmdb._envid")
        get_file_key, process_id = identities._file_key, os.getpid()
        identities._file_key = lambda path: (file_key := get_file_key(path)) and (process_id, file_key)


if sys.platform != "win32":
    os.register_at_fork(
        before=lambda: _lock.acquire(),
        after_in_parent=lambda: _lock.release(),
        after_in_child=_abandon_inherited_environments,
    )


def create_environment(generation: Path) -> None:
    allocate_file(generation / READER_LOCK_FILE, _LOCK_FILE_BYTES)
    with _lock:
        lmdb.open(os.fspath(generation), lib_version=0, max_readers=_MAX_READERS, mode=0o777).close()


@contextmanager
def open_environment(generation: Path, *, extra_bytes: int = 0) -> Iterator[lmdb.Environment]:
    """Open a generation. `extra_bytes` is the amount that is about to be copied into it."""
    status = (generation / DATA_FILE).stat()
    identity = status.st_dev, status.st_ino
    with _lock:
        shared = _open_environments.get(identity)
        if not shared:
            shared = _open_environments[identity] = _SharedEnvironment(
                _open_environment(generation, status.st_size + extra_bytes)
            )
        shared.users += 1
    try:
        yield shared.environment
    finally:
        with _lock:
            shared.users -= 1
            if not shared.users and _open_environments.get(identity) is shared:
                del _open_environments[identity]
                shared.environment.close()


@contextmanager
def begin_transaction(
    generation: Path, environment: lmdb.Environment, *, write: bool = False
) -> Iterator[tuple[lmdb.Transaction, BTree]]:
    """Begin a transaction, and yield it with the tree of its base commit."""
    with (generation / DATA_FILE).open("rb", buffering=0) as file:
        while True:
            with ExitStack() as stack:
                metas = _try_read_metas(file)
                try:
                    read_metas(file)  # LMDB reads these pages as it begins, and the file may have been cut.
                    raw = stack.enter_context(environment.begin(write=write, buffers=True))
                    tree = BTree(file, raw.id() - write)
                except PageError as error:
                    if _try_read_metas(file) != metas:  # A writer was committing while they were read.
                        continue
                    raise make_structure_error(generation.parent, error) from None
                process_id = os.getpid()
                try:
                    yield raw, tree
                finally:
                    if os.getpid() != process_id:  # Ending it in a forked child would free the parent's reader slot.
                        stack.pop_all()
                return


def get_oldest_reader_commit(environment: lmdb.Environment) -> float:
    """The earliest commit that a registered reader of any process is reading, or infinity."""
    commits = (line.split()[-1] for line in environment.readers().splitlines())
    return min((int(commit) for commit in commits if commit.isdigit()), default=math.inf)


def _try_read_metas(file: BinaryIO) -> list[MetaPage] | None:
    with suppress(PageError):
        return read_metas(file)
    return None


@contextmanager
def lock_if_unregistered(generation: Path) -> Iterator[None]:
    """Block commits with a shared lock, if this process cannot register as a reader in LMDB's lock file."""
    with ExitStack() as stack:
        if sys.platform != "win32" and not _can_register_reader(generation):
            import fcntl

            file, process_id = stack.enter_context((generation / DATA_FILE).open("rb")), os.getpid()
            fcntl.flock(file, fcntl.LOCK_SH)
            # Closing the file is not enough if a child has been forked meanwhile.
            stack.callback(lambda: fcntl.flock(file, fcntl.LOCK_UN) if os.getpid() == process_id else None)
        yield


@contextmanager
def exclude_unregistered_readers(generation: Path, wait: float) -> Iterator[None]:
    """Hold the exclusive side of the lock of `lock_if_unregistered` for one commit."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    deadline = time.monotonic() + wait
    with (generation / DATA_FILE).open("rb") as file:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise BusyError(
                        f"The store {generation.parent} is still being read by a user who cannot write to "
                        f"{generation / READER_LOCK_FILE}; grant that permission, so that readers block no writer."
                    ) from None
                time.sleep(_POLL_SECONDS)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # Closing it is not enough if a child has been forked meanwhile.


def translate_error(store: Path, error: Exception, *, writing: bool = False) -> Error:
    """Translate an LMDB error into one that names its cause."""
    if isinstance(error, (PageError, lmdb.CorruptedError, lmdb.PageNotFoundError, lmdb.InvalidError)):
        return make_structure_error(store, error)
    if isinstance(error, (lmdb.MemoryError, lmdb.MapFullError, lmdb.MapResizedError)):
        advice = format_address_space_hint() or "This system gives a process too little address space."
        return Error(f"The store {store} does not fit in this process's memory map. {advice}")
    if isinstance(error, lmdb.LockError):
        return Error(
            f"The store {store} is open in another container whose process also has the id {os.getpid()}, and LMDB "
            "tells readers apart by that id; give the containers one PID namespace, as with `docker run --pid=host`."
        )
    if not writing:
        return Error(f"The store {store} cannot be read: {getattr(error, 'strerror', error)}.")
    # LMDB reports a full disk as a plain input/output error, so the free space is always part of the message.
    return Error(
        f"Writing to {store} failed ({error}) with {shutil.disk_usage(store).free / 1e6:,.0f} MB free on its disk; if "
        "the disk is full, free some space and run the command again. All that was committed is safe."
    )


def _can_write(generation: Path) -> bool:
    return os.access(generation / DATA_FILE, os.W_OK) and os.access(generation, os.W_OK)


def _can_register_reader(generation: Path) -> bool:
    return os.access(generation / READER_LOCK_FILE, os.W_OK) or _can_write(generation)


def _allocate_lock_file(generation: Path) -> None:
    """LMDB would map a sparse lock file, and the first write to it on a full disk would raise SIGBUS."""
    path = generation / READER_LOCK_FILE
    block_count: int = getattr(path.stat(), "st_blocks", 1) if path.exists() else 0
    if not block_count and _can_register_reader(generation):
        try:
            allocate_file(path, _LOCK_FILE_BYTES)
        except OSError as error:
            raise Error(
                f"The store {generation.parent} cannot be opened: its lock file {path} needs "
                f"{_LOCK_FILE_BYTES:,} bytes, and cannot be created: {error.strerror}."
            ) from None


def _open_environment(generation: Path, size: int) -> lmdb.Environment:
    _allocate_lock_file(generation)
    limit = get_address_space_limit()
    *larger_sizes, min_size = [size + int(limit * _GROWTH_FRACTION)] if limit else _MAP_BYTES
    try:
        with (generation / DATA_FILE).open("rb") as file:
            read_metas(file)
        for map_bytes in larger_sizes:
            with suppress(lmdb.MemoryError):
                return _open_with_map_size(generation, map_bytes)
        return _open_with_map_size(generation, min_size)
    except (PageError, lmdb.Error) as error:
        raise translate_error(generation.parent, error) from None


def _open_with_map_size(generation: Path, map_bytes: int) -> lmdb.Environment:
    return lmdb.open(
        os.fspath(generation),
        map_size=map_bytes,
        max_readers=_MAX_READERS,
        max_spare_txns=0,
        readonly=not _can_write(generation),
        lock=_can_register_reader(generation),
        create=False,
        mode=0o777,
    )
