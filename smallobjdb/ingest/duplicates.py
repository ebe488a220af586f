"""Removing sources stored in two shards, which happens when a shard is opened and ingested into on its own."""

import logging
from itertools import islice
from pathlib import Path

from smallobjdb.errors import UnreadableError
from smallobjdb.index.watermarks import Watermark
from smallobjdb.ingest import content
from smallobjdb.ingest.identity import StoredSource, get_airing_key
from smallobjdb.maintenance.removal import Retraction, retract_sources
from smallobjdb.shards.shard_set import ShardSet
from smallobjdb.shards.view import PRIMARY_SHARD, View
from smallobjdb.storage import sources
from smallobjdb.storage.snapshot import Snapshot, Transaction
from smallobjdb.storage.sources import Source

logger = logging.getLogger(__name__)

_SPACE = "sources-compared"
"""In the primary shard: for each store, the first source id not yet compared with the other stores."""
_PAGE_SOURCES = 5000


def remove_duplicates(shards: ShardSet) -> None:
    """Takes the write lock only if there are duplicates."""
    if len(shards) > 1 and _find_duplicates(shards):
        with shards.write_lock("removing duplicates"):
            retract_sources(shards, _find_duplicates(shards))
            mark_compared(shards)


def mark_compared(shards: ShardSet) -> None:
    """Advance the watermark. Requires the write lock, and that no duplicates remain."""
    if len(shards) > 1:
        with shards.read() as view:
            ends, compared = (
                {h.uuid: h.next_source for h in view.headers.values()},
                view.call_primary_shard(_read_watermark),
            )
        if ends != compared:
            shards.commit(PRIMARY_SHARD, _write_watermark, ends)


def _find_duplicates(shards: ShardSet) -> list[Retraction]:
    duplicate_keys: dict[tuple[int, int], None] = {}
    with shards.read() as view:
        compared = view.call_primary_shard(_read_watermark) if PRIMARY_SHARD in view.shards else {}
        for shard, header in view.headers.items():
            for first in range(compared.get(header.uuid, 0), header.next_source, _PAGE_SOURCES):
                duplicate_keys |= dict.fromkeys(
                    _find_page_duplicates(view, shard, view.call_shard(shard, _read_source_page, first))
                )
    return [Retraction(shard, source) for shard, source in duplicate_keys]


def _find_page_duplicates(view: View, shard: int, page: list[Source]) -> list[tuple[int, int]]:
    duplicate_keys = []
    for other_shard in set(view.shards) - {shard}:
        for source, candidates in zip(page, view.call_shard(other_shard, _find_candidates, page), strict=True):
            for candidate in candidates:
                if redundant := _select_redundant(StoredSource(shard, source), StoredSource(other_shard, candidate)):
                    logger.info(
                        "%s is in two shards; removing it from shard %d.", redundant.source.path, redundant.shard
                    )
                    duplicate_keys.append(redundant.key)
    return duplicate_keys


def _select_redundant(left: StoredSource, right: StoredSource) -> StoredSource | None:
    """The duplicate to remove, or None if they differ. The older stays unless the newer extends or replaces it."""
    older, newer = sorted((left, right), key=lambda stored: (stored.source.ingested, stored.shard))
    old, new = older.source, newer.source
    labels = (old.channel, new.channel), (old.recording_start, new.recording_start)
    is_same_origin = old.path_hash == new.path_hash and all(None in pair or pair[0] == pair[1] for pair in labels)
    if old.digest == new.digest:
        if not (is_same_origin or (get_airing_key(old) and get_airing_key(old) == get_airing_key(new))):
            return None
        return older if new.complete and not old.complete else newer
    if new.has_id and old.path_hash == new.path_hash:
        return older
    if is_same_origin and old.pixel_digest and old.pixel_digest == new.pixel_digest:
        return newer
    try:
        return (
            older if is_same_origin and old.kind == "video" and content.contains_source(Path(new.path), old) else None
        )
    except UnreadableError:
        return None


def _read_source_page(snapshot: Snapshot, first: int) -> list[Source]:
    page = islice(sources.iter_sources(snapshot, first), _PAGE_SOURCES)
    return [source for source in page if not source.removed and source.id < first + _PAGE_SOURCES]


def _find_candidates(snapshot: Snapshot, page: list[Source]) -> list[list[Source]]:
    """For each source, this shard's sources with the same path, or with the same digest and airing."""
    by_digest: dict[bytes, dict[object, Source]] = {}
    candidates = []
    for source in page:
        if get_airing_key(source) and source.digest not in by_digest:
            copies = sources.lookup_sources(snapshot, "by-digest", source.digest)
            by_digest[source.digest] = {
                get_airing_key(same_airing): same_airing
                for same_airing in copies
                if get_airing_key(same_airing) and not same_airing.removed
            }
        same_airing = by_digest.get(source.digest, {}).get(get_airing_key(source))
        same_path = sources.lookup_sources(snapshot, "by-path", source.path_hash)
        candidates.append([candidate for candidate in [*same_path, same_airing] if candidate and not candidate.removed])
    return candidates


def _read_watermark(snapshot: Snapshot) -> Watermark:
    return snapshot.read_record(_SPACE) or {}


def _write_watermark(transaction: Transaction, watermark: Watermark) -> None:
    transaction.put_record(_SPACE, b"", watermark)
