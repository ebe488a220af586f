"""A store's directory: its generations, its write lock, and the seal that marks a commit as verified."""

import os
import re
import shutil
import socket
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from smallobjdb.cancellation import check_cancellation
from smallobjdb.errors import BusyError, DamagedError, Error, NotFoundError

POINTER_FILE = "smallobjdb.current"
DATA_FILE, READER_LOCK_FILE, RESERVE_FILE = "data.mdb", "lock.mdb", "reserve"
_LOCK, _HOLDER, _SEAL = "writer.lock", "writer.holder", "seal"
_SEAL_BYTES = 64
_GENERATION = re.compile(r"generation-(\d+)")
_STORE_ENTRY_NAME = re.compile(rf"{_GENERATION.pattern}|{_LOCK}|{_HOLDER}|{RESERVE_FILE}|{POINTER_FILE}\.new")


@dataclass(frozen=True)
class StoreDirectory:
    path: Path

    def contains_store(self) -> bool:
        return (self.path / POINTER_FILE).is_file()

    def reject_foreign_contents(self) -> None:
        """Raise unless the directory is a store, missing, empty, or left by an interrupted creation."""
        if self.contains_store() or not self.path.exists():
            return
        if (self.path / DATA_FILE).exists():
            raise Error(f"{self.path} is another program's LMDB database, not a smallobjdb store.")
        if not self.path.is_dir():
            raise Error(f"{self.path} is a file, not a smallobjdb store; the store comes first in every command.")
        has_other_files = not all(_STORE_ENTRY_NAME.fullmatch(entry.name) for entry in self.path.iterdir())
        if has_other_files and not self.contains_store():
            raise Error(f"{self.path} is a directory of other files, not a smallobjdb store.")

    def get_current_generation(self) -> Path:
        """Return the generation that the pointer file names."""
        try:
            name = (self.path / POINTER_FILE).read_text("ascii", "replace").strip()
        except FileNotFoundError, NotADirectoryError:
            self.reject_foreign_contents()
            if self.list_generations():
                raise DamagedError(f"The store {self.path} is incomplete: it has no {POINTER_FILE} file.") from None
            raise NotFoundError(f"There is no store at {self.path}; `ingest` or `init` makes one.") from None
        except OSError as error:
            raise Error(f"The store {self.path} cannot be read: {error.strerror}.") from None
        if not _GENERATION.fullmatch(name):
            raise DamagedError(f"The store {self.path} is damaged: {POINTER_FILE} names no generation.")
        return self.path / name

    def list_generations(self) -> list[Path]:
        return sorted(path for path in self.path.glob("generation-*") if _GENERATION.fullmatch(path.name))

    def create_generation(self) -> Path:
        last_number = max((int(path.name.partition("-")[2]) for path in self.list_generations()), default=0)
        generation = self.path / f"generation-{last_number + 1:06}"
        generation.mkdir()
        return generation

    def discard_other_generations(self) -> None:
        for generation in set(self.list_generations()) - {self.get_current_generation()}:
            shutil.rmtree(generation, ignore_errors=True)

    def is_writable(self) -> bool:
        generation = self.get_current_generation()
        return all(os.access(path, os.W_OK) for path in (self.path, generation, generation / DATA_FILE))

    def inherit_access(self, generation: Path) -> None:
        """Give a new generation the owner and permissions of the current one."""
        write_seal(generation, "")
        self._copy_generation_access(generation)

    def copy_access_from(self, source: StoreDirectory) -> None:
        """Give every file of this store the owner and permissions of its counterpart in `source`."""
        source._copy_generation_access(self.get_current_generation())
        for name in POINTER_FILE, _LOCK, ".":
            copy_access(source.path / name, self.path / name)

    def _copy_generation_access(self, generation: Path) -> None:
        for name in DATA_FILE, READER_LOCK_FILE, _SEAL, ".":
            original = self.get_current_generation() / name
            copy_access(original if original.exists() else self.get_current_generation() / DATA_FILE, generation / name)

    def has_had_writer(self) -> bool:
        """False for a backup that has only been read or updated."""
        return (self.path / _HOLDER).exists()

    def publish_generation(self, generation: Path) -> None:
        """Make a complete generation current, atomically and durably."""
        temporary_file = self.path / f"{POINTER_FILE}.new"
        temporary_file.write_text(generation.name + "\n", "ascii")
        _sync_paths(generation / DATA_FILE, generation, temporary_file)
        copy_access(self.path / POINTER_FILE, temporary_file)
        temporary_file.replace(self.path / POINTER_FILE)
        _sync_paths(self.path)

    @contextmanager
    def acquire_lock(self, wait: float) -> Iterator[None]:
        """Hold the write lock without recording a holder. The system frees the lock when its holder dies."""
        import filelock

        lock = filelock.FileLock(self.path / _LOCK, thread_local=False)
        try:
            lock.acquire(timeout=max(wait, 0), cancel_check=check_cancellation)  # type: ignore[arg-type]
        except filelock.Timeout:
            holder = self._read_lock_holder()
            raise BusyError(f"The store {self.path} is still held by {holder}; try a longer --wait.") from None
        except OSError as error:
            raise Error(f"The store {self.path} cannot be written: {error.strerror}.") from None
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def write_lock(self, purpose: str, wait: float) -> Iterator[None]:
        """Hold the write lock, and record `purpose` for the error message of writers that time out."""
        with self.acquire_lock(wait):
            with suppress(OSError):  # A full disk must not block the removal that would free space.
                since = time.strftime("%Y-%m-%d %H:%M:%S %Z")
                holder = f"{purpose} (process {os.getpid()} on {socket.gethostname()}, since {since})"
                (self.path / _HOLDER).write_text(holder, "utf-8")
            yield

    def _read_lock_holder(self) -> str:
        with suppress(OSError):
            if holder := (self.path / _HOLDER).read_text("utf-8", "replace"):
                return holder
        return "another writer"


@dataclass(frozen=True)
class StagingDirectory(StoreDirectory):
    """A directory as seen by the writer of a generation that is not current yet."""

    staged_generation: Path

    def get_current_generation(self) -> Path:
        return self.staged_generation


def _sync_paths(*paths: Path) -> None:
    for path in paths if os.name == "posix" else ():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def copy_access(source: Path, target: Path) -> None:
    """Give `target` the owner and permissions of `source` where permitted. Its owner can always write to it."""
    with suppress(OSError):
        status = source.stat()
        mode = stat.S_IMODE(status.st_mode) | stat.S_IRUSR | stat.S_IWUSR
        if os.name == "posix":
            with suppress(OSError):
                os.chown(target, -1, status.st_gid)
                os.chown(target, status.st_uid, -1)
            if target.stat().st_gid != status.st_gid:  # Another group gets only the permissions that everyone has.
                mode = mode & ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
        target.chmod(mode)


def write_seal(generation: Path, digest: str) -> None:
    """Mark the latest commit as verified. Failure is safe: the next writer then verifies the commit again."""
    with suppress(OSError):
        descriptor = os.open(generation / _SEAL, os.O_WRONLY | os.O_CREAT, 0o666)
        try:  # It is overwritten in place, since a full disk would not give a truncated file its block back.
            os.write(descriptor, digest.ljust(_SEAL_BYTES).encode())
        finally:
            os.close(descriptor)


def read_seal(generation: Path) -> str:
    try:
        return (generation / _SEAL).read_text("ascii", "replace").strip()
    except OSError:
        return ""
