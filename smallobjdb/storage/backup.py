"""Backups of one store: a full copy, or an update that writes only the values that differ."""

from pathlib import Path

from smallobjdb.errors import DamagedError, Error, NotFoundError
from smallobjdb.storage import copying, environment
from smallobjdb.storage.directory import StoreDirectory, copy_access
from smallobjdb.storage.snapshot import Snapshot
from smallobjdb.storage.store import Store
from smallobjdb.storage.transactions import CheckedTransaction


def write_backup(snapshot: Snapshot, target: Path, update: bool = False, wait: float = 0) -> None:
    """Make `target` a store that equals `snapshot`, in its format and with its permissions. It locks no source."""
    source_directory, target_directory = StoreDirectory(snapshot.path), StoreDirectory(target)
    if target_directory.contains_store():
        if not update:
            raise Error(f"{target} already holds a store; back up to a new directory, or use --update.")
        _update_backup(snapshot, Store(target), wait)
    else:
        target_directory.reject_foreign_contents()
        create_backup_directory(target)
        copy_access(snapshot.path, target)
        purpose = f"The backup of {snapshot.path}"
        with copying.build_next_generation(
            target_directory, snapshot.get_used_bytes(), purpose, source_directory
        ) as generation:
            copying.copy_values(snapshot, generation)
        target_directory.discard_other_generations()
    target_directory.copy_access_from(source_directory)


def create_backup_directory(target: Path) -> None:
    """Create `target`, but none of its parents, with access for its owner alone."""
    try:
        target.mkdir(0o700, exist_ok=True)
    except FileNotFoundError:
        raise NotFoundError(
            f"The backup cannot be made at {target}: the directory {target.parent} does not exist."
        ) from None
    except OSError as error:
        raise Error(f"The backup cannot be made at {target}: {error.strerror}.") from None


def _update_backup(snapshot: Snapshot, backup: Store, wait: float) -> None:
    """Apply the difference in one commit, so that a kill leaves either the earlier backup or the new one."""
    if snapshot.path.samefile(backup.path):
        raise Error(f"{backup.path} is the store itself, and cannot be its backup.")
    with backup.directory.acquire_lock(wait):
        _require_earlier_backup(snapshot, backup)
        with backup.begin_write() as transaction:
            _write_difference(snapshot, transaction)
        generation = backup.directory.get_current_generation()
        with (
            environment.open_environment(generation) as opened,
            environment.begin_transaction(generation, opened) as begun,
        ):
            _verify_copy(snapshot, CheckedTransaction(*begun, backup.path), backup.path)


def _require_earlier_backup(snapshot: Snapshot, backup: Store) -> None:
    """Refuse a target whose contents an update would lose, as when the two arguments are swapped."""
    with backup.read() as backup_snapshot:
        header = backup_snapshot.header
    backup.close()
    if header.uuid != snapshot.uuid:
        problem = "is another store"
    elif backup.directory.has_had_writer():
        problem = "has been written to since it was made"
    elif header.next_source > snapshot.header.next_source or header.next_picture > snapshot.header.next_picture:
        problem = "is newer than the store"
    else:
        return
    raise Error(f"{backup.path} cannot be updated from {snapshot.path}: it {problem}; back up to a new directory.")


def _write_difference(snapshot: Snapshot, transaction: CheckedTransaction) -> None:
    """Merge the two sorted key sequences. Whole values are compared, so a damaged one in the backup is replaced."""
    backup_keys = transaction.iter_keys(b"", b"")
    backup_key, source_count, deleted_keys, changed_keys = next(backup_keys, None), 0, [], []
    for source_key, value in snapshot.iter_entries(()):
        source_count += 1
        while backup_key is not None and backup_key < source_key:
            deleted_keys.append(backup_key)
            backup_key = next(backup_keys, None)
        if backup_key != source_key or not _is_equal(transaction.get(source_key), value):
            changed_keys.append(source_key)
        if backup_key == source_key:
            backup_key = next(backup_keys, None)
    if source_count != snapshot.count_entries():
        raise snapshot.make_damaged_error(f"expected {snapshot.count_entries():,} values, found {source_count:,}")
    for deleted_key in deleted_keys if backup_key is None else [*deleted_keys, backup_key, *backup_keys]:
        transaction.delete(deleted_key)
    for changed_key in changed_keys:
        transaction.put(changed_key, bytes(snapshot.read_verified(changed_key) or b""))


def _verify_copy(snapshot: Snapshot, copy: CheckedTransaction, path: Path) -> None:
    copy.verify_all()
    is_equal = copy.count_entries() == snapshot.count_entries() and all(
        _is_equal(copy.get(source_key), value) for source_key, value in snapshot.iter_entries(())
    )
    if not is_equal:
        raise DamagedError(f"The backup {path} differs from {snapshot.path} after its update; make a new backup.")


def _is_equal(first: memoryview | None, second: memoryview | None) -> bool:
    """Comparing `bytes` uses memcmp, while comparing memoryviews unpacks each item."""
    return first is not None and second is not None and bytes(first) == bytes(second)
