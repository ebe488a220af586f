"""Copying a store value by value: into a new generation of itself, or to a backup."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import lmdb

from smallobjdb.errors import DamagedError, Error
from smallobjdb.progress import Progress, ignore_progress
from smallobjdb.storage import environment
from smallobjdb.storage.directory import StoreDirectory
from smallobjdb.storage.keyspace import Keyspace
from smallobjdb.storage.store import Store, write_latest_seal

_DISK_MARGIN_BYTES = 1 << 20
_COMMIT_BYTES = 32 << 20  # A copy holds this much in memory at once.


def measure_used_bytes(store: Store) -> int:
    """Return the size that the store would have without its free pages."""
    with store.read() as snapshot:
        return snapshot.get_used_bytes()


def require_disk_space(directory: Path, required_bytes: int, purpose: str) -> None:
    free_bytes = shutil.disk_usage(directory).free
    if free_bytes < required_bytes + _DISK_MARGIN_BYTES:
        raise Error(
            f"{purpose} needs {required_bytes / 1e6:,.0f} MB in {directory}, "
            f"and only {free_bytes / 1e6:,.0f} MB are free."
        )


def copy_values(
    source: Keyspace, generation: Path, *, skip: Collection[str] = (), progress: Progress = ignore_progress
) -> None:
    """Copy all but the spaces in `skip` into an empty generation, verifying each checksum, the order and the count.

    LMDB's own copy is not used because it goes page by page, and the unused end of a page may hold removed data.
    """
    skipped_prefixes = tuple(f"{space}/".encode() for space in skip)
    entries, total_count, copied_count, previous_key = (
        source.iter_entries(skipped_prefixes),
        source.count_entries(),
        0,
        b"",
    )
    with environment.open_environment(generation) as target:
        while True:
            with target.begin(write=True) as transaction:
                remaining_bytes = _COMMIT_BYTES
                while remaining_bytes > 0 and (entry := next(entries, None)):
                    full_key, value = entry
                    if full_key <= previous_key or not (value is None or transaction.put(full_key, value, append=True)):
                        raise source.make_damaged_error("its keys are out of order")
                    remaining_bytes, copied_count, previous_key = (
                        remaining_bytes - len(full_key) - len(value or b""),
                        copied_count + 1,
                        full_key,
                    )
            progress("copying", copied_count, total_count)
            if remaining_bytes > 0:
                break
    if copied_count != total_count:
        raise source.make_damaged_error(f"expected {total_count:,} values, found {copied_count:,}")


@contextmanager
def build_next_generation(
    directory: StoreDirectory, required_bytes: int, purpose: str, access_source: StoreDirectory | None = None
) -> Iterator[Path]:
    """Yield an empty generation. It becomes current if the block succeeds, and is deleted if it fails.

    It takes its permissions from the current generation of `access_source`, which defaults to `directory`.
    """
    require_disk_space(directory.path, required_bytes, purpose)
    generation = None
    try:
        generation = directory.create_generation()
        environment.create_environment(generation)
        (access_source or directory).inherit_access(generation)
        with environment.open_environment(generation, extra_bytes=required_bytes):
            yield generation
        complete_generation, generation = generation, None  # From here on it may be current, so it must not be deleted.
        directory.publish_generation(complete_generation)
        write_latest_seal(complete_generation)
    except DamagedError as error:
        message = f"{purpose} was refused, and the store is unchanged, because it is damaged: {error.problem}."
        raise DamagedError(f"{message} Run `check` on it.", error.problem) from None
    except lmdb.Error as error:
        raise environment.translate_error(directory.path, error, writing=True) from None
    except OSError as error:
        raise Error(f"{purpose} failed: {error.strerror or error}.") from None
    finally:
        if generation:
            shutil.rmtree(generation, ignore_errors=True)


def rewrite_store(store: Store, progress: Progress = ignore_progress) -> None:
    """Copy the store into a new generation, under the write lock. Open snapshots finish on the old generation."""
    purpose = f"Compacting {store.path}"
    with (
        build_next_generation(store.directory, measure_used_bytes(store), purpose) as generation,
        store.read() as snapshot,
    ):
        copy_values(snapshot, generation, progress=progress)
    store.close()
    store.directory.discard_other_generations()
