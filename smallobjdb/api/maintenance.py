"""Store maintenance: `info`, `list`, `remove`, `relocate`, `check`, `migrate`, `compact` and `backup`."""

import os
import shutil
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from smallobjdb.api.context import ArchiveContext, Filters, PathLike, operation, resolve_path, warn_of_undated
from smallobjdb.api.results import Results
from smallobjdb.arguments import PageRange, check_type
from smallobjdb.cancellation import CallOptions
from smallobjdb.errors import Notice, UsageError
from smallobjdb.maintenance import disk_usage
from smallobjdb.migration.runner import update_indexes
from smallobjdb.records import (
    CompactionResult,
    FailedSource,
    Fault,
    ListedSource,
    RelocationResult,
    RemovalResult,
    StoreInfo,
    to_datetime,
)
from smallobjdb.storage import sources
from smallobjdb.storage.disk_space import LOW_DISK_BYTES
from smallobjdb.storage.filters import PictureFilter
from smallobjdb.storage.snapshot import Snapshot
from smallobjdb.storage.store import Store

if TYPE_CHECKING:
    from smallobjdb.maintenance.removal import RemovalTargets

_SOURCES_PER_PAGE = 5000


class RemovalResults(Results[RemovalResult]):
    """The rows of `remove`."""

    undated_count = 0
    """The number of pictures that passed the other filters, and were kept because they are undated."""


@operation("info")
def get_info(context: ArchiveContext) -> StoreInfo:
    """Return the store's counts, disk usage, format and settings."""
    with context.shards.read() as view:
        headers = [view.headers[shard] for shard in view.shards]
        size = sum(context.shards.run(shard, Store.get_file_bytes) for shard in view.shards)
        usage = sum(view.map_shards(disk_usage.measure_disk_usage), disk_usage.DiskUsage())
        info = StoreInfo(
            pictures=len(view.pictures),
            features=view.feature_count,
            bytes=size,
            parts=usage.get_part_bytes(size),
            channel_hour_bytes=usage.channel_hour_bytes,
            index_memory_bytes=usage.index_bytes,
            disk_free_bytes=min(view.map_shards(_get_free_disk_bytes)),
            sources=sum(header.sources for header in headers),
            shards=len(headers),
            format=min(header.format_version for header in headers),
            model=headers[0].model,
            settings=asdict(view.settings),
        )
        return view.mark_partial(info)


@operation("list")
def list_inputs(
    context: ArchiveContext,
    *,
    failed: bool = False,
    passed_over: bool = False,
    limit: int | None = None,
    offset: int = 0,
    **filters: Unpack[Filters],
) -> Results[ListedSource] | Results[FailedSource]:
    """List the ingested files and items, or the files that `failed` or were `passed_over`."""
    if failed and passed_over:
        raise UsageError("failed=True and passed_over=True are mutually exclusive.")
    if failed or passed_over:
        return list_failures(context, passed_over=passed_over, limit=limit, offset=offset, **filters)
    return Results(iterate_sources(context, limit=limit, offset=offset, **filters), ListedSource, context.shards.origin)


@operation("sources")
def iterate_sources(
    context: ArchiveContext, *, limit: int | None = None, offset: int = 0, **filters: Unpack[Filters]
) -> Iterator[ListedSource]:
    """Iterate over the rows of `list`, in bounded memory."""
    rows = PageRange(limit, offset).paginate(_iterate_source_pages(context, context.parse_filters(filters)))
    return (row for row in rows)  # `timeout` applies to a generator.


def _iterate_source_pages(context: ArchiveContext, selection: PictureFilter) -> Iterator[ListedSource]:
    with context.shards.read() as view:
        ends = {shard: header.next_source for shard, header in view.headers.items()}
    for shard, end in ends.items():
        for first in range(0, end, _SOURCES_PER_PAGE):
            with context.shards.read() as view:
                page = view.call_shard(shard, _list_source_page, first, selection)
            yield from map(view.mark_partial, page)


@operation("failures")
def list_failures(
    context: ArchiveContext,
    *,
    passed_over: bool = False,
    limit: int | None = None,
    offset: int = 0,
    **filters: Unpack[Filters],
) -> Results[FailedSource]:
    """List the unreadable files, or those that were `passed_over`, each with the cause."""
    page, selection = PageRange(limit, offset), context.parse_filters(filters, quiet=True)
    with context.shards.read() as view:
        zone, records = (
            view.settings.zone,
            [entry for shard_rows in view.map_shards(sources.list_failures) for entry in shard_rows],
        )
        rows = (
            FailedSource(
                f.path, f.cause, f.channel, to_datetime(f.time, zone), f.recording, f.meta, to_datetime(f.tried, zone)
            )
            for f in sorted(records, key=lambda failure: failure.path)
            if f.passed_over == passed_over and selection.match_instant(f.channel, f.time, f.meta)
        )
        return Results(page.paginate(rows), FailedSource, view)


@operation("remove")
def remove_sources(
    context: ArchiveContext,
    paths: PathLike | Iterable[PathLike] = (),
    *,
    ids: str | int | Iterable[str | int] | None = None,
    dry_run: bool = False,
    **filters: Unpack[Filters],
) -> RemovalResults:
    """Remove what passes all the filters and is at or under any of `paths`, or has any of `ids`.

    `paths` may also contain ids and array names. Later ingests skip removed sources.
    """
    from smallobjdb.catalog.maintenance import format_retained_crops_notice
    from smallobjdb.maintenance.removal import remove_sources

    targets, selection = (
        _resolve_targets(context, _convert_to_list(paths), _convert_to_list(ids)),
        context.parse_filters(filters, quiet=True),
    )
    if ids is not None and not targets:  # An empty list of ids selects nothing, whatever the filters.
        return RemovalResults([], RemovalResult, context.shards.origin)
    if not targets and not selection:
        raise UsageError("remove requires a path, --id, --channel, --since, --until or --where.")
    if not dry_run:
        context.require_writable()
        context.merge_shard_changes()
    with nullcontext() if dry_run else context.shards.write_lock("remove"):
        rows, pictures = remove_sources(context.shards, targets, selection, dry_run=dry_run)
    # Migration comes last, since it may fail on the removed pictures, and it must not refill a full disk.
    if not dry_run and _get_min_free_disk_bytes(context) >= LOW_DISK_BYTES:
        context.finish_migration()
    with context.shards.read() as view:
        results = RemovalResults(rows, RemovalResult, view)
        if selection.has_time_range and targets:
            results.undated_count = len(
                remove_sources(context.shards, targets, selection.make_undated_filter(), dry_run=True)[1]
            )
        elif selection.has_time_range:
            results.undated_count = len(view.select_pictures(selection.make_undated_filter()))
        warn_of_undated(results.undated_count)
        if rows and (retained_notice := format_retained_crops_notice(view, pictures if dry_run else ())):
            warnings.warn(retained_notice, Notice, stacklevel=1)
        return results


def _get_min_free_disk_bytes(context: ArchiveContext) -> int:
    with context.shards.read() as view:
        return min(view.map_shards(_get_free_disk_bytes))


def _resolve_targets(context: ArchiveContext, paths: Sequence[Any], ids: Sequence[Any]) -> RemovalTargets:
    from smallobjdb.maintenance.removal import RemovalTargets

    check_type("remove", "paths", paths, Sequence[PathLike])
    texts = [os.fspath(path) for path in paths]
    with context.shards.read() as view:
        is_name = np.any(view.map_shards(_test_source_names, texts), axis=0).tolist()
    roots = [resolve_path(text) for text, is_named in zip(texts, is_name, strict=True) if not is_named]
    names = [*map(sources.hash_path, texts), *(sources.hash_id(str(entry)) for entry in [*texts, *ids])]
    return RemovalTargets(frozenset(roots), frozenset(names))


@operation("relocate")
def relocate_sources(
    context: ArchiveContext, old: PathLike, new: PathLike, *, dry_run: bool = False, **options: Unpack[CallOptions]
) -> list[RelocationResult]:
    """Replace the path prefix `old` with `new`, after a file or directory has moved."""
    from smallobjdb.maintenance.relocation import relocate_sources

    if dry_run:
        return relocate_sources(context.shards, resolve_path(old), resolve_path(new), dry_run=True)
    context.prepare_write()
    with context.shards.write_lock("relocate"):
        return relocate_sources(context.shards, resolve_path(old), resolve_path(new), dry_run=False)


@operation("check")
def check_store(context: ArchiveContext, *, repair: bool = False, **options: Unpack[CallOptions]) -> list[Fault]:
    """Verify every checksum and the store's structure. `repair` rebuilds what is damaged and derived."""
    from smallobjdb.maintenance.integrity import check_store
    from smallobjdb.maintenance.shard_repair import check_restored_shards

    if repair:
        context.require_writable()
    faults = check_restored_shards(context.shards, repair=repair)
    with context.shards.write_lock("check") if repair else nullcontext():
        faults += [
            fault for shard in range(len(context.shards)) for fault in context.shards.run(shard, check_store, repair)
        ]
        if repair and all(fault.repaired for fault in faults):
            migrate_store(context)
    return faults


@operation("migrate")
def migrate_store(context: ArchiveContext, **options: Unpack[CallOptions]) -> None:
    """Bring the store to the current format, and build the indexes that it lacks from its own pixels.

    If it is interrupted, the next call resumes it.
    """
    context.require_writable()
    context.merge_shard_changes()
    update_indexes(context.shards, context.progress)


@operation("compact")
def compact_store(context: ArchiveContext, **options: Unpack[CallOptions]) -> list[CompactionResult]:
    """Rewrite the store without its free pages, which also erases the remaining bytes of removed data."""
    from smallobjdb.maintenance.compaction import compact_store

    context.prepare_write()
    with context.shards.write_lock("compact"):
        return [context.shards.run(shard, compact_store) for shard in range(len(context.shards))]


@operation("backup")
def back_up_store(
    context: ArchiveContext, target: PathLike, *, update: bool = False, **options: Unpack[CallOptions]
) -> None:
    """Copy the latest commit to a new directory, which is then a store itself. It does not block writers.

    With `update`, `target` may be an earlier backup, and only what has changed is written.
    """
    context.shards.write_backup(Path(resolve_path(target)), update=update)


def _get_free_disk_bytes(snapshot: Snapshot) -> int:
    return shutil.disk_usage(snapshot.path).free


def _convert_to_list(value: Any) -> list[Any]:
    return (
        [] if value is None else list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    )


def _test_source_names(snapshot: Snapshot, texts: list[str]) -> list[bool]:
    """Return whether each text is an item's id or an array's name, rather than a path."""
    return [
        bool(sources.lookup_sources(snapshot, "by-path", sources.hash_id(text)))
        or any(not source.stamp for source in sources.find_sources_at_path(snapshot, text))
        for text in texts
    ]


def _list_source_page(snapshot: Snapshot, first: int, selection: PictureFilter) -> list[ListedSource]:
    zone, records = snapshot.settings.zone, []
    for source in sources.iter_sources(snapshot, first):
        if source.id >= first + _SOURCES_PER_PAGE:
            break
        pictures = source.list_picture_ids()
        if selection and source.kind == "video":
            pictures = pictures[snapshot.get_filter_mask(selection)[pictures]]
        elif not selection.match_instant(source.channel, source.time, source.meta):
            continue
        if not len(pictures):
            continue
        rows, start, end = snapshot.rows.get_rows(pictures), source.start, source.end
        if source.kind == "video":
            start, end = float(rows["start"].min()), float(rows["end"].max())
        codes = np.unique(rows["recording"])  # A multiplex has a single channel only if the filters select one.
        channel, recording = source.get_labels(int(codes[0]) if len(codes) == 1 else 0)
        records.append(
            ListedSource(
                path=source.path,
                picture=int(pictures[0]) + snapshot.base,
                channel=channel,
                time=to_datetime(float(rows["time"].min()) if source.kind == "video" else source.time, zone),
                start=start if start is None else round(start, 3),
                end=end if end is None else round(end, 3),
                recording=recording,
                meta=source.meta,
                kind=source.kind,
                pictures=len(pictures),
                width=int(rows["width"][0]),
                height=int(rows["height"][0]),
                size=source.size,
                damaged=source.damaged,
                complete=source.complete,
                ingested=to_datetime(source.ingested, zone),
                time_source=source.time_source,
                gaps=source.list_gap_rows(),
            )
        )
    return records
