"""Updating the paths of sources whose files have moved."""

import os
from dataclasses import replace

from smallobjdb.records import RelocationResult
from smallobjdb.shards.shard_set import ShardSet
from smallobjdb.storage import sources
from smallobjdb.storage.snapshot import Snapshot, Transaction
from smallobjdb.storage.sources import Source, is_under

_MAX_COMMIT_SOURCES = 50_000  # This bounds the memory of one commit.


def relocate_sources(shards: ShardSet, old: str, new: str, *, dry_run: bool) -> list[RelocationResult]:
    """Replace the prefix `old` with `new` in the paths of the sources at or under `old`."""
    with shards.read() as view:
        sources_by_shard = view.map_shards(_find_sources_under, old)
    moves = []
    for shard, shard_sources in enumerate(sources_by_shard):
        moved_sources = []
        for source in shard_sources:
            relative_path = source.path[len(old) :].lstrip(os.sep)
            path = f"{new.rstrip(os.sep)}{os.sep}{relative_path}" if relative_path else new
            path_hash = source.path_hash if source.has_id else sources.hash_path(path)
            # Clear the mtime: a copy's is unrelated to the recording, and must not make the next ingest see a new
            # airing.
            moved_sources.append(replace(source, path=path, path_hash=path_hash, stamp=[*source.stamp[:2], 0]))
            moves.append(RelocationResult(path, source.path))
        for start in () if dry_run else range(0, len(moved_sources), _MAX_COMMIT_SOURCES):
            shards.commit(shard, _write_sources, moved_sources[start : start + _MAX_COMMIT_SOURCES])
    return moves


def _find_sources_under(snapshot: Snapshot, root: str) -> list[Source]:
    files = (source for source in sources.iter_sources(snapshot) if source.stamp and not source.removed)
    return [source for source in files if is_under(source.path, [root])]


def _write_sources(transaction: Transaction, moved_sources: list[Source]) -> None:
    for source in moved_sources:
        sources.write_source(transaction, source)
