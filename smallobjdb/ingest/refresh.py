"""Replacing the reduced pixels of a migrated store when the original files are ingested again.

Only pixels change, so ids, instances and user edits are preserved.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from smallobjdb.errors import UnreadableError
from smallobjdb.ingest import content
from smallobjdb.ingest.plans import IngestPlan
from smallobjdb.ingest.run_builder import build_run
from smallobjdb.ingest.tasks import read_stills, to_task_input
from smallobjdb.media.stills import Still
from smallobjdb.pixels import pixel_store
from smallobjdb.pixels.runs import Run, find_live_pictures
from smallobjdb.shards.shard_set import ShardSet
from smallobjdb.shards.view import View
from smallobjdb.storage import sources
from smallobjdb.storage.ids import get_base_id
from smallobjdb.storage.snapshot import Snapshot, Transaction
from smallobjdb.storage.sources import Source, SourceTrack
from smallobjdb.threads import parallel_map

if TYPE_CHECKING:
    from smallobjdb.media.video import Programme

logger = logging.getLogger(__name__)

_MAX_MEAN_DIFFERENCE = 8.0  # Compression error is a few grey levels; a different frame exceeds this.
_MAX_COMMIT_RUNS = 64


@dataclass(frozen=True)
class _StaleRun:
    """A run that has only reduced pixels, with the originals of its live pictures."""

    shard: int
    run: int
    pictures: list[int]
    stills: list[Still | None]
    frames: bool

    @property
    def nbytes(self) -> int:
        return sum(still.rgb.nbytes for still in self.stills if still)


def is_refresh_due(plan: IngestPlan) -> bool:
    return bool(plan.source and plan.source.migrated) and plan.status not in ("missing", "failed", "failed-before")


def refresh_pixels(shards: ShardSet, plans: list[IngestPlan]) -> None:
    """Refresh the committed sources of `plans`. Skips runs whose originals now decode to different pixels."""
    with shards.read() as view:
        stale = {plan: view.call_shard(plan.shard, _find_stale_runs, plan.source) for plan in plans}
        deferred_runs: set[tuple[int, int]] = set()
        built = (
            result
            for result in parallel_map(partial(_rebuild_run, view), _iter_originals(view, stale, deferred_runs))
            if result
        )
        refreshed = set()
        while chunk := list(islice(built, _MAX_COMMIT_RUNS)):
            for shard, shard_results in groupby(chunk, lambda result: result[0]):
                shards.commit(shard, _write_runs, [run for _, run in shard_results])
            refreshed |= {(shard, run.id) for shard, run in chunk}
    completed_ids: dict[int, list[int]] = {}
    for plan, runs in stale.items():
        run_keys = {(plan.shard, run) for run in runs}
        if plan.source and deferred_runs.isdisjoint(run_keys):
            completed_ids.setdefault(plan.shard, []).append(plan.source.id)
        if plan.status == "unchanged" and not refreshed.isdisjoint(run_keys):
            plan.status = "refreshed"
    for shard, ids in completed_ids.items():
        shards.commit(shard, _clear_migrated_flags, ids)


def _find_stale_runs(snapshot: Snapshot, source: Source) -> dict[int, list[int]]:
    """The live pictures of each of a source's runs that has only reduced pixels."""
    pictures = source.list_picture_ids()
    runs = np.unique(pictures - snapshot.rows.get_rows(pictures)["offset"]).tolist()
    return {
        run: find_live_pictures(snapshot, run).tolist() for run in runs if pixel_store.has_reduced_pixels(snapshot, run)
    }


def _iter_originals(
    view: View, stale: dict[IngestPlan, dict[int, list[int]]], deferred_runs: set[tuple[int, int]]
) -> Iterator[_StaleRun]:
    """Yield each stale run once. Runs with unreadable originals go to `deferred_runs`, for a later ingest."""
    visited_runs: set[tuple[int, int]] = set()
    for plan, all_runs in stale.items():
        source, shard = plan.source, plan.shard
        runs = {run: pictures for run, pictures in all_runs.items() if (shard, run) not in visited_runs}
        visited_runs |= {(shard, run) for run in runs}
        if not (source and runs):
            continue
        try:
            if source.kind == "video":
                yield from _iter_video_runs(view, plan, source, runs)
            elif source.kind == "photo" and len(source.list_picture_ids()) == len(all_runs):
                pages = read_stills(to_task_input(plan.input.readable), view.settings.photo_pixels)
                for (run, pictures), page in zip(runs.items(), pages, strict=False):
                    yield _StaleRun(shard, run, pictures, [page], frames=False)
            else:
                for run, pictures in runs.items():
                    files = view.call_shard(shard, _read_picture_sources, pictures)
                    yield _StaleRun(shard, run, pictures, [_read_frame_file(view, file) for file in files], frames=True)
        except UnreadableError as error:
            logger.info("%s is not refreshed: %s.", source.path, error)
            deferred_runs |= {(shard, run) for run in runs}


def _read_picture_sources(snapshot: Snapshot, pictures: list[int]) -> list[Source]:
    return [
        snapshot.get_source(source_id) for source_id in snapshot.rows.get_rows(np.array(pictures))["source"].tolist()
    ]


def _read_frame_file(view: View, file: Source) -> Still:
    if not file.stamp or content.compute_file_identity(Path(file.path)).digest != file.digest:
        raise UnreadableError(f"its neighbour {file.path} is no longer there")
    return next(read_stills(to_task_input(Path(file.path)), view.settings.frame_pixels))


def _iter_video_runs(view: View, plan: IngestPlan, source: Source, runs: dict[int, list[int]]) -> Iterator[_StaleRun]:
    from smallobjdb.media import video

    path, base = plan.input.readable, get_base_id(plan.shard)
    assert isinstance(path, Path)
    programmes = video.list_programmes(path)
    for track in source.tracks:
        track_runs = {run: ids for run, ids in runs.items() if view.pictures[ids[0] + base]["recording"] == track.code}
        if track_runs and (programme := find_track_programme(track, source, programmes)):
            # Format 1 counted a broadcast's seconds from its first picture, and not from the start of its file.
            starts = view.pictures[np.concatenate(list(track_runs.values())) + base]["start"] + programme.start
            stills = video.read_frames_at(path, programme, starts.tolist(), view.settings.frame_pixels)
            for run, pictures in track_runs.items():
                yield _StaleRun(plan.shard, run, pictures, list(islice(stills, len(pictures))), frames=True)


def find_track_programme(track: SourceTrack, source: Source, programmes: list[Programme]) -> Programme | None:
    """Match a migrated track by name first, because format 1 numbered programmes differently."""
    if len(source.tracks) == 1:
        return programmes[0]
    name_matches = (programme for programme in programmes if programme.name and programme.name == track.name)
    return next(name_matches, None) or next(
        (programme for programme in programmes if programme.stream == track.stream), None
    )


def _rebuild_run(view: View, stale: _StaleRun) -> tuple[int, Run] | None:
    stills = [still for still in stale.stills if still]
    ids = np.array(stale.pictures) + get_base_id(stale.shard)
    if len(stills) != len(ids) or not all(map(partial(_is_same_picture, view), ids.tolist(), stills, strict=False)):
        logger.info("Picture %d is not refreshed, because its original now decodes to other pixels.", ids[0])
        return None
    return stale.shard, replace(build_run(stills, view.settings, view.model, frames=stale.frames), id=stale.run)


def _is_same_picture(view: View, picture: int, still: Still) -> bool:
    row = view.pictures[picture]
    if (still.width, still.height) != (row["width"], row["height"]):
        return False
    return bool(content.compute_thumbnail_difference(still.grey, view.read_grey(picture)).mean() < _MAX_MEAN_DIFFERENCE)


def _write_runs(transaction: Transaction, runs: list[Run]) -> None:
    for run in runs:
        pixel_store.replace_pixels(transaction, run.id, run)


def _clear_migrated_flags(transaction: Transaction, ids: list[int]) -> None:
    for source_id in ids:
        transaction.write_source(replace(sources.read_source(transaction, source_id), migrated=False))
