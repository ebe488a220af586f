"""Removal of sources, or of time ranges of recordings, with all derived data."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from smallobjdb.catalog import maintenance as object_upkeep
from smallobjdb.catalog.airings import trim_airings
from smallobjdb.catalog.transaction import refresh_totals
from smallobjdb.index.clips.pages import trim_samples
from smallobjdb.index.protocol import RemovedPictures
from smallobjdb.index.registry import list_indexes
from smallobjdb.pixels import pixel_store
from smallobjdb.records import RemovalResult
from smallobjdb.shards.shard_set import ShardSet
from smallobjdb.shards.view import PRIMARY_SHARD
from smallobjdb.storage import sources
from smallobjdb.storage.filters import PictureFilter
from smallobjdb.storage.ids import get_base_id
from smallobjdb.storage.keyspace import pack_key
from smallobjdb.storage.labels import relabel_sources
from smallobjdb.storage.pictures import compute_durations
from smallobjdb.storage.snapshot import Snapshot, Transaction
from smallobjdb.storage.sources import Source
from smallobjdb.storage.store import Store

_COMMIT_PICTURES = 20_000  # This bounds the memory of one commit.
_BATCH_GROWTH = 1.25  # LMDB reuses a page two commits after it was freed, so batches must grow slowly.
_MIN_SPAN_SECONDS = 1e-3  # A span with a shorter remainder is removed entirely.


@dataclass(frozen=True)
class RemovalTargets:
    """The paths and ids that were passed to `remove_sources`. If there are none, every source is a target."""

    roots: frozenset[str] = frozenset()
    """Absolute paths of files and directories."""
    names: frozenset[bytes] = frozenset()
    """The hashes of callers' ids and of the names of arrays. They match exactly, never as a path prefix."""

    def __bool__(self) -> bool:
        return bool(self.roots or self.names)

    def match_source(self, source: Source) -> bool:
        is_under = bool(source.stamp) and sources.is_under(source.path, self.roots)
        return not self or is_under or source.path_hash in self.names


@dataclass(frozen=True)
class Retraction:
    """A source to roll back: it was replaced, changed while it was read, or is stored in another shard.

    Unlike a removal it leaves no digest in the tombstone, so it excludes nothing from later ingests.
    """

    shard: int
    source: int
    previous_state: Source | None = None
    """If set, remove only what was added since the source had this state."""


@dataclass(frozen=True)
class _SourceRemoval:
    """The planned removal from one source."""

    source: Source
    after: Source
    pictures: NDArray[np.int64]
    """The local ids of the pictures that are removed entirely."""
    shortened: list[tuple[int, float, float]] = field(default_factory=list)
    """The pictures that remain, each with the seconds trimmed from its start and its end."""

    @property
    def is_frame(self) -> bool:
        return self.source.kind == "frame" and not self.source.removed


def remove_sources(
    shards: ShardSet, targets: RemovalTargets, selection: PictureFilter, *, dry_run: bool
) -> tuple[list[RemovalResult], NDArray[np.int64]]:
    """Remove the targets that pass `selection`. Returns a row for each source, and the full ids of the pictures."""
    with shards.read() as view:
        plans = dict(zip(view.shards, view.map_shards(_plan_removals, targets, selection), strict=True))
    if not dry_run:
        low_disk_shards = [shard for shard in plans if shards.run(shard, Store.release_reserve)]
        _apply_removals(shards, plans, is_disk_low=bool(low_disk_shards))
        shards.commit(PRIMARY_SHARD, _delete_failures, targets, selection)
        for shard in low_disk_shards:
            shards.run(shard, Store.deallocate_free_pages)
    rows = [
        RemovalResult(plan.source.path, len(plan.pictures), plan.after.removed)
        for shard_plans in plans.values()
        for plan in shard_plans
    ]
    return rows, _collect_full_ids(plans)


def retract_sources(shards: ShardSet, retractions: list[Retraction]) -> None:
    if retractions:
        with shards.read() as view:
            owners = sorted({retraction.shard for retraction in retractions})
            plans = {
                shard: view.call_shard(
                    shard, _plan_retractions, [retraction for retraction in retractions if retraction.shard == shard]
                )
                for shard in owners
            }
        _apply_removals(shards, plans)


def _plan_removals(snapshot: Snapshot, targets: RemovalTargets, selection: PictureFilter) -> list[_SourceRemoval]:
    selected_mask = snapshot.get_filter_mask(selection)
    plans = []
    for source in _iter_candidate_sources(snapshot, selected_mask) if selection else sources.iter_sources(snapshot):
        if source.removed or not targets.match_source(source):
            continue
        pictures = source.list_picture_ids()
        if source.kind == "video":
            plans.append(_plan_video_removal(snapshot, source, pictures[selected_mask[pictures]], selection))
        elif selection.match_instant(source.channel, source.time, source.meta):
            plans.append(_SourceRemoval(source, _make_tombstone(source, expired=selection.has_time_range), pictures))
    return _exclude_shared_pictures(
        snapshot, [plan for plan in plans if plan.after.removed or len(plan.pictures) or plan.shortened]
    )


def _plan_retractions(snapshot: Snapshot, retractions: list[Retraction]) -> list[_SourceRemoval]:
    plans = {}
    for retraction in retractions:
        source = sources.SOURCE.read(snapshot, "source", pack_key(retraction.source))
        if source and source.digest:
            after = retraction.previous_state or replace(_make_tombstone(source, expired=False), digest=b"")
            plans[source.id] = _SourceRemoval(
                source, after, np.setdiff1d(source.list_picture_ids(), after.list_picture_ids())
            )
    return _exclude_shared_pictures(snapshot, list(plans.values()))


def _exclude_shared_pictures(snapshot: Snapshot, plans: list[_SourceRemoval]) -> list[_SourceRemoval]:
    """A picture that several frame files share is removed with the last of them."""
    frame_pictures = {int(plan.pictures[0]) for plan in plans if plan.is_frame}
    remaining_counts = Counter({picture: sources.count_frame_files(snapshot, picture) for picture in frame_pictures})
    adjusted_plans = []
    for plan in plans:
        if plan.is_frame:
            remaining_counts[int(plan.pictures[0])] -= 1
            plan = replace(plan, pictures=plan.pictures[:0]) if remaining_counts[int(plan.pictures[0])] else plan
        adjusted_plans.append(plan)
    return adjusted_plans


def _make_tombstone(source: Source, *, expired: bool) -> Source:
    """Keep only the fields needed to recognise a removed source, and to resume it if it grows."""
    tracks = source.tracks if expired else []
    return replace(
        source, path="", meta={}, pictures=[], gaps=[], tracks=tracks, removed=True, trimmed=True, expired=expired
    )


def _iter_candidate_sources(snapshot: Snapshot, selected_mask: NDArray[np.bool_]) -> Iterator[Source]:
    for number in np.unique(snapshot.rows.load_all()["source"][selected_mask]).tolist():
        source = sources.read_source(snapshot, number)
        yield from sources.list_frame_files(snapshot, source.pictures[0][0]) if source.kind == "frame" else [source]


def _plan_video_removal(
    snapshot: Snapshot, source: Source, pictures: NDArray[np.int64], selection: PictureFilter
) -> _SourceRemoval:
    rows = snapshot.rows.get_rows(pictures)
    is_removed, shortened = np.ones(len(pictures), bool), []
    for index, (time, seconds) in enumerate(zip(rows["time"].tolist(), compute_durations(rows).tolist(), strict=True)):
        first, last = selection.clip_span(time, seconds)
        if first > _MIN_SPAN_SECONDS or last < seconds - _MIN_SPAN_SECONDS:
            is_removed[index] = False
            # A span cannot have a hole, so a time range inside it also removes the shorter remainder.
            keeps_beginning = first >= seconds - last
            shortened.append(
                (int(pictures[index]), 0.0, seconds - first) if keeps_beginning else (int(pictures[index]), last, 0.0)
            )
    after = replace(source, pictures=[], trimmed=True)
    for picture in np.setdiff1d(source.list_picture_ids(), pictures[is_removed]).tolist():
        after.add_picture(picture)
    return _SourceRemoval(
        source,
        after if after.pictures else _make_tombstone(source, expired=selection.has_time_range),
        pictures[is_removed],
        shortened,
    )


def _collect_full_ids(plans: dict[int, list[_SourceRemoval]]) -> NDArray[np.int64]:
    parts = [plan.pictures + get_base_id(shard) for shard, shard_plans in plans.items() for plan in shard_plans]
    return np.concatenate([np.empty(0, np.int64), *parts])


def _apply_removals(shards: ShardSet, plans: dict[int, list[_SourceRemoval]], *, is_disk_low: bool = False) -> None:
    """With `is_disk_low`, commits start small so that later ones reuse their pages, and segments are not merged."""
    with shards.read() as view:
        settings = view.settings
    if len(pictures := _collect_full_ids(plans)):
        object_upkeep.preserve_curated_crops(shards, pictures)
    trimmed_seconds = {
        picture + get_base_id(shard): (head, tail)
        for shard, shard_plans in plans.items()
        for plan in shard_plans
        for picture, head, tail in plan.shortened
    }
    trim_airings(shards, pictures, trimmed_seconds)
    for shard, shard_plans in plans.items():
        for batch in _split_into_batches(shard_plans, 1 if is_disk_low else _COMMIT_PICTURES):
            _apply_on_all_shards(shards, shard, batch)
        for index in list_indexes(settings) if shard_plans and not is_disk_low else ():
            shards.run(shard, index.merge, [])
    refresh_totals(shards)


def _split_into_batches(plans: list[_SourceRemoval], batch_pictures: float) -> Iterator[list[_SourceRemoval]]:
    """Yield batches that grow from `batch_pictures` to `_COMMIT_PICTURES` pictures."""
    batch, size = [], 0
    for plan in plans:
        batch.append(plan)
        size += max(1, len(plan.pictures))
        if size >= batch_pictures:
            yield batch
            batch, size, batch_pictures = [], 0, min(_BATCH_GROWTH * batch_pictures, _COMMIT_PICTURES)
    if batch:
        yield batch


def _apply_on_all_shards(shards: ShardSet, owner: int, plans: list[_SourceRemoval]) -> None:
    """Commit on `owner` last, so that an interrupted removal still finds its pictures when it is rerun."""
    pictures, shortened_ids = _collect_full_ids({owner: plans}), _find_shortened_pictures(plans) + get_base_id(owner)
    for shard in range(len(shards)):
        if shard != owner:
            shards.commit(shard, _remove_derived_data, RemovedPictures(pictures), shortened_ids)
    shards.commit(owner, _apply_on_owner, plans)


def _find_shortened_pictures(plans: list[_SourceRemoval]) -> NDArray[np.int64]:
    """The pictures that may stay with a shorter span."""
    shared = [plan.source.pictures[0][0] for plan in plans if plan.is_frame]
    return np.unique(np.array(shared + [picture for plan in plans for picture, _, _ in plan.shortened], np.int64))


def _remove_derived_data(transaction: Transaction, removal: RemovedPictures, shortened_ids: NDArray[np.int64]) -> None:
    object_upkeep.invalidate_totals(transaction, shortened_ids)
    if len(removal.pictures):
        for index in list_indexes(transaction.settings):
            index.remove(transaction, removal)
        object_upkeep.delete_picture_instances(transaction, removal.pictures)


def _apply_on_owner(transaction: Transaction, plans: list[_SourceRemoval]) -> None:
    pictures = np.unique(np.concatenate([plan.pictures for plan in plans]))
    for plan in plans:
        transaction.write_source(plan.after)
    for picture, head, tail in (span for plan in plans for span in plan.shortened):
        row = transaction.rows.get_rows(np.array([picture]))
        row["time"], row["start"], row["end"] = row["time"] + head, row["start"] + head, row["end"] - tail
        transaction.write_rows(np.array([picture]), row)
        trim_samples(transaction, picture, head, float(compute_durations(row)[0]))
    shared = {plan.source.pictures[0][0] for plan in plans if plan.is_frame} - set(pictures.tolist())
    relabel_sources(
        transaction, [frame for picture in shared for frame in sources.list_frame_files(transaction, picture)[:1]]
    )
    removal = RemovedPictures(pictures + transaction.base, pixel_store.remove_pictures(transaction, pictures))
    _remove_derived_data(transaction, removal, _find_shortened_pictures(plans) + transaction.base)


def _delete_failures(transaction: Transaction, targets: RemovalTargets, selection: PictureFilter) -> None:
    for failure in sources.list_failures(transaction):
        is_named = sources.is_under(failure.path, targets.roots) or sources.hash_path(failure.path) in targets.names
        if (is_named or not targets) and selection.match_instant(failure.channel, failure.time, failure.meta):
            sources.delete_failure(transaction, failure.path)
