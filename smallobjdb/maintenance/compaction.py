"""Reclaiming the disk space of removed pictures and merged segments."""

from smallobjdb.index.registry import list_indexes
from smallobjdb.records import CompactionResult
from smallobjdb.storage import copying
from smallobjdb.storage.store import Store


def compact_store(store: Store) -> CompactionResult:
    """Requires the write lock."""
    initial_bytes, used_bytes = store.get_file_bytes(), copying.measure_used_bytes(store)
    with store.read() as snapshot:
        store_indexes = list_indexes(snapshot.settings)
        merge_bytes = sum(index.estimate_merge_bytes(snapshot) for index in store_indexes)
    # Before the copy, merging rewrites segments, into free pages while there are any.
    copying.require_disk_space(
        store.path, used_bytes + max(0, merge_bytes - (initial_bytes - used_bytes)), "Compacting"
    )
    for index in store_indexes:
        index.merge(store, [], thorough=True)
    copying.rewrite_store(store)
    return CompactionResult(str(store.path), initial_bytes, store.get_file_bytes())
