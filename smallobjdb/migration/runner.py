"""Migration in two phases, each of which survives a kill.

1. Format 1 is converted into a new generation, which replaces the old one only when it is complete and verified.
2. A readable format is marked as current in place, and every index catches up through its own `update`.
"""

import importlib
import logging
import pkgutil
from contextlib import closing, suppress
from types import ModuleType

from smallobjdb.errors import DamagedError, Error
from smallobjdb.migration import format2
from smallobjdb.progress import Progress, ignore_progress
from smallobjdb.shards.shard_set import ShardSet
from smallobjdb.storage import copying
from smallobjdb.storage.directory import StagingDirectory
from smallobjdb.storage.header import FORMAT_VERSION, MIN_READABLE_VERSION, read_version, write_version
from smallobjdb.storage.keyspace import Keyspace
from smallobjdb.storage.snapshot import Transaction
from smallobjdb.storage.store import Store

_log = logging.getLogger(__name__)

_DISK_SPACE_FACTOR = 1.5  # The new generation exceeds the old store while segments are being merged.
_MAX_FREE_FRACTION = 0.1  # If the merges leave more of the file free, it is copied once more.


def convert_shards(shards: ShardSet, progress: Progress = ignore_progress) -> bool:
    """Convert each shard of an unreadable format, on the machine that holds it. Return whether there was any."""
    return any(shards.run_on_listed(_convert_store, shards.wait, progress=progress))


def is_migration_pending(shards: ShardSet) -> bool:
    with shards.read() as view:
        return any(header.is_migration_pending for header in view.headers.values())


def update_indexes(shards: ShardSet, progress: Progress = ignore_progress) -> None:
    """Mark every shard as having the current format, and build whatever its indexes lack."""
    from smallobjdb.ingest.pipeline import update_derived  # It imports every index, which `open` must not.

    with shards.write_lock("migrate"):
        with shards.read() as view:
            pending_shards = [shard for shard, header in view.headers.items() if header.is_migration_pending]
        for shard in pending_shards:
            shards.commit(shard, _set_migration_pending, True)
        update_derived(shards, progress)
        for shard in pending_shards:
            shards.commit(shard, _set_migration_pending, False)


def _set_migration_pending(transaction: Transaction, is_pending: bool) -> None:
    transaction.header.is_migration_pending = is_pending


def _convert_store(store: Store, wait: float, progress: Progress) -> bool:
    """Return whether this call converted the store."""
    if not _is_outdated(store):
        return False
    if not store.directory.is_writable():
        raise Error(
            f"The store {store.path} was made by an earlier release, and you may not write to it to migrate it; have "
            "its owner run `smallobjdb migrate` on it, or migrate a copy made by `smallobjdb backup`."
        )

    def report_progress(phase: str, done: float, total: float | None) -> None:
        progress(f"migrating: {phase}", done, total)

    with store.write_lock("its migration", wait):
        if not _is_outdated(store):  # Another process migrated it while this one waited for the lock.
            return False
        store.close()
        purpose = f"Migrating {store.path} to format {FORMAT_VERSION}"
        required_bytes = int(_DISK_SPACE_FACTOR * copying.measure_used_bytes(store))
        try:
            with (
                copying.build_next_generation(store.directory, required_bytes, purpose) as generation,
                store.read_raw() as old,
                closing(Store(store.path, directory=StagingDirectory(store.path, generation))) as new,
            ):
                _run_steps(old, new, report_progress)
        except DamagedError as error:
            raise DamagedError(
                f"{purpose} was refused, and it is unchanged, because it is damaged: {error.problem}. Repair it with "
                "`check --repair` of the release that wrote it, or restore it from a backup.",
                error.problem,
            ) from None
        store.directory.discard_other_generations()
    with suppress(Error), store.write_lock("its migration", 0):  # This only saves disk space.
        if copying.measure_used_bytes(store) < (1 - _MAX_FREE_FRACTION) * store.get_file_bytes():
            copying.rewrite_store(store, report_progress)
    return True


def _is_outdated(store: Store) -> bool:
    if not store.exists():
        return False
    with store.read() as snapshot:
        return snapshot.header.format_version < MIN_READABLE_VERSION


def _load_steps() -> list[ModuleType]:
    names = sorted(module.name for module in pkgutil.iter_modules(format2.__path__))
    return [importlib.import_module(f"{format2.__name__}.{name}") for name in names]


def _run_steps(old: Keyspace, new: Store, progress: Progress) -> None:
    from smallobjdb.maintenance.integrity import (
        check_store,  # It loads every index, which opening a current store must not.
    )

    _log.info("Migrating %s from format %d to %d.", old.path, read_version(old), FORMAT_VERSION)
    steps = _load_steps()
    replaced_spaces = [space for step in steps for space in getattr(step, "REPLACES", ())]
    copying.copy_values(old, new.directory.get_current_generation(), skip=replaced_spaces, progress=progress)
    with new.write_raw() as keys:
        write_version(keys, MIN_READABLE_VERSION)
    for step in steps:
        _log.debug("Running %s.", step.__name__)
        step.migrate(old, new, progress)
    progress("verifying", 0, 1)
    if faults := [fault for fault in check_store(new, repair=True) if not fault.repaired]:
        raise DamagedError(faults[0].problem)
    progress("verifying", 1, 1)
