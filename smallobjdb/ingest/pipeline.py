"""One `ingest` call. The calling thread plans and demuxes, the pool runs tasks, and one thread commits."""

import contextvars
import time
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from datetime import datetime
from datetime import time as time_of_day
from functools import partial
from pathlib import Path

from smallobjdb.catalog import maintenance as object_upkeep
from smallobjdb.catalog.transaction import refresh_totals
from smallobjdb.catalog.watches import update_watches
from smallobjdb.errors import Notice, UsageError
from smallobjdb.index.registry import list_indexes
from smallobjdb.ingest import batches, duplicates, refresh
from smallobjdb.ingest.assembly import BatchAssembler, PendingCommit
from smallobjdb.ingest.inputs import Input, Inputs
from smallobjdb.ingest.planner import IngestPlanner
from smallobjdb.ingest.plans import IngestPlan
from smallobjdb.ingest.steps import IngestStep, generate_steps
from smallobjdb.ingest.tasks import IngestTask, execute_task
from smallobjdb.ingest.timing import shift_recording_origins
from smallobjdb.maintenance.removal import retract_sources
from smallobjdb.media.file_types import is_video
from smallobjdb.media.time_parsing import format_time
from smallobjdb.progress import Progress
from smallobjdb.records import IngestResult
from smallobjdb.shards.shard_set import ShardSet
from smallobjdb.shards.view import PRIMARY_SHARD
from smallobjdb.storage import sources
from smallobjdb.storage.ids import get_base_id
from smallobjdb.storage.snapshot import Snapshot, Transaction

# Commits are triggered by work done, not elapsed time, so that the store is deterministic. The threshold grows during
# the call to amortise the serial cost of a commit.
MIN_COMMIT_PIXELS, MAX_COMMIT_PIXELS = 60e6, 480e6  # One core describes about 20 million working pixels a second.
_COMMIT_GROWTH_FRACTION = 0.25
COMMIT_BYTES = 48 << 20  # A commit holds about four times this in memory.
COMMIT_SECONDS = 3.0  # Commit after waiting this long for a slow generator, such as a camera.
_MAX_CLOCK_SKEW_SECONDS = 300.0  # A recorder's clock may be this far ahead of this machine's without a warning.

ResultCallback = Callable[[IngestResult], None]


def ingest(shards: ShardSet, inputs: Inputs, *, force: bool, progress: Progress, report: ResultCallback) -> None:
    """`report` is called for each input after its commit."""
    with shards.write_lock("ingest"):
        duplicates.remove_duplicates(shards)
        _reject_conflicting_start_times(shards, inputs, force)
        shift_recording_origins(shards, inputs.origins)
        _run_pipeline(shards, inputs, force, progress, report)
        duplicates.mark_compared(shards)
        update_derived(shards, progress)


def update_derived(shards: ShardSet, progress: Progress) -> None:
    """Update the cross-picture indexes, totals and watches, each from its watermark."""
    with shards.read() as view:
        settings = view.settings
    for index in list_indexes(settings):
        index.update(shards, progress)
    refresh_totals(shards)
    if not settings.scenes_only:
        update_watches(shards, progress)


def _reject_conflicting_start_times(shards: ShardSet, inputs: Inputs, force: bool) -> None:
    """Reject two videos with one channel and start time, unless it is a bare date or they are parts of a recording."""
    with shards.read() as view:
        zone = view.settings.zone
    inputs_by_start: dict[tuple[str, float], list[Input]] = defaultdict(list)
    for request in inputs.eager_inputs:
        labels = request.labels
        is_file = (
            request.content is None
            and request.id is None
            and not (request.error or request.pattern_error or request.skip_reason)
        )
        if (
            is_file
            and labels.channel
            and labels.time is not None
            and not labels.recording
            and labels.time_source == "given"
        ):
            inputs_by_start[labels.channel, labels.time].append(request)
    for (channel, start_time), files in inputs_by_start.items():
        if len(files) < 2 or datetime.fromtimestamp(start_time, zone).time() == time_of_day():
            continue
        videos = [request for request in files if is_video(Path(request.path))]
        plans = IngestPlanner(shards, {}, force=force).plan_inputs(videos) if len(videos) > 1 else ()
        conflicting_paths = [
            plan.input.path
            for plan in plans
            if plan.source and plan.source.time == start_time and not (plan.stored and plan.stored.time == start_time)
        ]
        if len(conflicting_paths) > 1:
            raise UsageError(
                f"{conflicting_paths[0]} and {conflicting_paths[1]} cannot both begin on {channel} at the same time; "
                "give each its own with --pattern or a manifest, name them as parts of one --recording, "
                "or give only the date."
            )


def _run_pipeline(shards: ShardSet, inputs: Inputs, force: bool, progress: Progress, report: ResultCallback) -> None:
    with shards.read() as view:
        settings, model, assembler = view.settings, view.model, BatchAssembler(view)
    queued_steps: deque[IngestStep] = deque()
    committer = _Committer(shards, report)

    def iter_tasks() -> Iterator[IngestTask | None]:
        for step in generate_steps(
            IngestPlanner(shards, inputs.origins, force=force).plan_inputs(committer.measure_input_wait(inputs)),
            settings,
        ):
            queued_steps.append(step)
            task, step.task = step.task, None
            yield task

    done_count = 0
    progress("ingest", done_count, inputs.count)
    with committer, closing(shards.map_tasks(partial(execute_task, settings, model), iter_tasks())) as results:
        for result in results:
            step = queued_steps.popleft()
            assembler.add_result(step, step.result if result is None else result)
            file_count = sum(not plan.input.skip_reason for plan in step.plans)
            progress("ingest", done_count + file_count * step.progress_fraction, inputs.count)
            done_count += file_count * step.is_last
            if committer.is_due(assembler.pending):
                assembler.finalize_pending()
            committer.submit_sealed(assembler.sealed)
        assembler.finalize_pending()
        committer.submit_sealed(assembler.sealed)
        committer.wait()
    _prune_skipped_records(shards, inputs.directories, committer.excluded_paths)
    if committer.ignored_time_count and not committer.has_added:
        advice = "A file that is found in a directory keeps its time; pass --correct to change it"
        warnings.warn(
            f"The time was not changed for {committer.ignored_time_count:,} files. {advice}.", Notice, stacklevel=1
        )
    if future := committer.future_sources:
        others = f" (and {len(future) - 1:,} more)" if len(future) > 1 else ""
        path, timestamp = future[0]
        message = f"{path}{others} is dated in the future, at {format_time(timestamp, settings.zone)}"
        warnings.warn(f"{message}; ingest it with --time and --correct to change that.", Notice, stacklevel=1)


class _Committer(ThreadPoolExecutor):
    """Runs one round of commits at a time, concurrently with the assembly of the next."""

    def __init__(self, shards: ShardSet, report: ResultCallback) -> None:
        super().__init__(1, "smallobjdb-commit")
        self._shards, self._report = shards, report
        self._commit_future: Future[list[IngestPlan]] | None = None
        self._committed_pixels = self._waited_seconds = 0.0
        self.excluded_paths: set[str] = set()
        """The paths that failed or were passed over."""
        self.ignored_time_count, self.has_added = 0, False
        self.future_sources: list[tuple[str, float]] = []
        """The path and the time of each source that this run dated in the future."""

    def measure_input_wait(self, inputs: Inputs) -> Iterator[Input]:
        """Yield `inputs`, accumulating the time spent waiting for a generator."""
        wait_start = time.monotonic()
        for request in inputs:
            self._waited_seconds += time.monotonic() - wait_start if inputs.count is None else 0
            yield request
            wait_start = time.monotonic()

    def is_due(self, pending: PendingCommit) -> bool:
        target_pixels = min(max(_COMMIT_GROWTH_FRACTION * self._committed_pixels, MIN_COMMIT_PIXELS), MAX_COMMIT_PIXELS)
        return (
            pending.pixels >= target_pixels or pending.bytes >= COMMIT_BYTES or self._waited_seconds >= COMMIT_SECONDS
        )

    def submit_sealed(self, sealed: list[PendingCommit]) -> None:
        if self._commit_future and self._commit_future.done():
            self.wait()
        while sealed:
            pending = sealed.pop(0)
            self.wait()
            retract_sources(self._shards, pending.withdrawals)
            self._committed_pixels, self._waited_seconds = self._committed_pixels + pending.pixels, 0.0
            self._commit_future = self.submit(contextvars.copy_context().run, self._commit_batches, pending)

    def wait(self) -> None:
        running, self._commit_future = self._commit_future, None
        finished = running.result() if running else []
        if stale := [plan for plan in finished if refresh.is_refresh_due(plan)]:
            refresh.refresh_pixels(self._shards, stale)
        for plan in finished:
            plan.input.release()
            if plan.status in ("failed", "failed-before", "passed-over"):
                self.excluded_paths.add(plan.input.path)
            self.has_added |= plan.needs_reading
            self.ignored_time_count += plan.is_time_ignored
            if (timestamp := plan.new_time) and timestamp > time.time() + _MAX_CLOCK_SKEW_SECONDS:
                self.future_sources.append((plan.input.path, timestamp))
            self._report(plan.to_result())

    def _commit_batches(self, pending: PendingCommit) -> list[IngestPlan]:
        for shard, batch in pending.batches.items():
            if batch.relabelled and shard != PRIMARY_SHARD:
                self._shards.commit(
                    PRIMARY_SHARD,
                    object_upkeep.invalidate_totals,
                    batch.get_relabelled_picture_ids() + get_base_id(shard),
                )
            if batch:
                self._shards.run(shard, batches.commit_batch, batch)
        return pending.finished


def _prune_skipped_records(shards: ShardSet, directories: list[str], excluded_paths: set[str]) -> None:
    """Delete the records of skipped files that this walk no longer found, such as deleted sidecars."""
    with shards.read() as view:
        stale_paths = (
            [
                path
                for path in view.call_primary_shard(_list_skipped_paths, set(directories))
                if path not in excluded_paths
            ]
            if directories
            else []
        )
    if stale_paths:
        shards.commit(PRIMARY_SHARD, _delete_failures, stale_paths)


def _list_skipped_paths(snapshot: Snapshot, directories: set[str]) -> list[str]:
    paths = (failure.path for failure in sources.list_failures(snapshot) if failure.passed_over)
    return [path for path in paths if sources.is_under(path, directories)]


def _delete_failures(transaction: Transaction, paths: list[str]) -> None:
    for path in paths:
        sources.delete_failure(transaction, path)
