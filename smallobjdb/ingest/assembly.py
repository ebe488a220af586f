"""Assembling task results into batches: assigns picture ids and labels, and sets each input's final status."""

import copy
import time
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

from smallobjdb.errors import UnreadableError
from smallobjdb.ingest import content
from smallobjdb.ingest.batches import IngestBatch
from smallobjdb.ingest.plans import IngestPlan
from smallobjdb.ingest.steps import IngestStep
from smallobjdb.ingest.tasks import (
    FrameFileResult,
    FrameFilesResult,
    PhotoResult,
    ProgrammeEndedEvent,
    RunBuiltEvent,
    TaskResult,
    VideoEvent,
    VideoOpenedEvent,
)
from smallobjdb.ingest.timing import VideoPartTimer
from smallobjdb.maintenance.removal import Retraction
from smallobjdb.pixels.runs import Run
from smallobjdb.shards.view import PRIMARY_SHARD, View
from smallobjdb.storage.labels import label_rows
from smallobjdb.storage.pictures import hash_name
from smallobjdb.storage.sources import FailureRecord, Source, SourceTrack, StoredGap

_CHANGED_CAUSE = "it changed while it was being read"
_PIXELS_PER_INPUT = 50_000  # The fixed cost of one input, in equivalent working pixels.


@dataclass
class PendingCommit:
    """The writes of one round of commits, for all shards."""

    withdrawals: list[Retraction] = field(default_factory=list)
    """Applied before `batches`."""
    batches: dict[int, IngestBatch] = field(default_factory=lambda: defaultdict(IngestBatch))
    finished: list[IngestPlan] = field(default_factory=list)
    bytes: int = 0
    pixels: float = 0
    """The work done so far, in working pixels."""


class BatchAssembler:
    def __init__(self, view: View) -> None:
        self._next_picture = {shard: header.next_picture for shard, header in view.headers.items()}
        self._part_timer = VideoPartTimer()
        self._programme_errors: list[str | None] = []
        """The read error, or None, of each finished programme of the current video."""
        self.pending = PendingCommit()
        self.sealed: list[PendingCommit] = []
        """Closed to further results, in commit order."""

    def finalize_pending(self) -> None:
        """Close the pending commit. Incomplete sources are copied, because later results mutate them."""
        for batch in self.pending.batches.values():
            batch.sources = {
                source_id: source if source.complete else copy.deepcopy(source)
                for source_id, source in batch.sources.items()
            }
        self.sealed.append(self.pending)
        self.pending = PendingCommit()

    def add_result(self, step: IngestStep, result: TaskResult) -> None:
        plan, source = step.plans[0], step.plans[0].source
        if isinstance(result, FrameFilesResult):
            self._add_frames(step.plans, result)
        elif source and source.kind == "video" and plan.needs_reading:
            self._add_to_video(plan, source, result, step.is_last)
        elif isinstance(result, UnreadableError):
            for plan in step.plans:
                _mark_failed(plan, str(result))
        elif source and isinstance(result, PhotoResult):
            self._add_pages(plan, source, result)
        else:
            self._update_labels(plan)
        for plan in step.plans if step.is_last else ():
            self._finish_plan(plan)

    def _update_labels(self, plan: IngestPlan) -> None:
        source, stored = plan.source, plan.stored
        if (part := source or stored) and part.kind == "video":
            if source:
                self._part_timer.assign_time(source, None)
            self._part_timer.record_part(part, failed=False)
        if source and stored and source != stored:
            self.pending.batches[plan.shard].relabelled.append(source)
            if plan.status == "unchanged" and replace(source, stamp=stored.stamp) != stored:
                plan.status = "updated"
        self._remove_replaced_sources(plan)

    def _add_pages(self, plan: IngestPlan, source: Source, pages: PhotoResult) -> None:
        if _has_changed(plan, source):
            return _mark_failed(plan, _CHANGED_CAUSE)
        self._remove_replaced_sources(plan)
        source.pixel_digest = pages.pixel_digest
        if pages.embedded_time:
            source.time, source.time_source = pages.embedded_time
        for run in pages.runs:
            label_rows(run.rows, source)
            source.add_picture(self._append_run(plan.shard, run))
        self.pending.batches[plan.shard].sources[source.id] = source

    def _add_frames(self, plans: list[IngestPlan], frames: FrameFilesResult) -> None:
        decoded: list[tuple[IngestPlan, Source, FrameFileResult]] = []
        for plan, file in zip(plans, frames.files, strict=True):
            if isinstance(file, UnreadableError):
                _mark_failed(plan, str(file))
            elif plan.source:
                decoded.append((plan, plan.source, file))
                self._remove_replaced_sources(plan)
        shard = plans[0].shard
        first_id, rows = (
            self._next_picture[shard],
            [run.rows[index : index + 1] for run in frames.runs for index in range(len(run.rows))],
        )
        owners: list[Source] = []
        for _, frame, file in decoded:
            if file.picture == len(owners):
                label_rows(rows[file.picture], frame)
                owners.append(frame)
            rows[file.picture]["end"], frame.pixel_digest = frame.end, file.pixel_digest
            frame.add_picture(first_id + file.picture)
            self.pending.batches[shard].sources[frame.id] = frame
        # Store each gap on the first file of every picture that it overlaps, which is the source in the picture's row.
        for gap in frames.gaps.get_merged_gaps(0):
            for owner, row in zip(owners, rows, strict=True):
                start, end = max(gap.start, float(row["start"][0])), min(gap.end, float(row["end"][0]))
                if start < end:
                    owner_start = owner.start or 0.0
                    owner.gaps.append(
                        StoredGap(
                            0,
                            round(start - owner_start, 3),
                            round(end - owner_start, 3),
                            gap.kind,
                            gap.cause,
                            gap.signature,
                        )
                    )
        for run in frames.runs:
            self._append_run(shard, run)
        changed = [plan for plan, frame, _ in decoded if _has_changed(plan, frame)]
        for plan in changed:
            _mark_failed(plan, _CHANGED_CAUSE)
        self._enqueue_withdrawals([Retraction(shard, plan.source.id) for plan in changed if plan.source])

    def _add_to_video(self, plan: IngestPlan, source: Source, result: TaskResult, is_last: bool) -> None:
        if isinstance(result, UnreadableError):
            plan.cause = str(result)
        for event in result if isinstance(result, list) else ():
            self._handle_video_event(plan, source, event)
        if is_last:
            self._finish_video(plan, source)
            self._part_timer.record_part(source, failed=plan.status == "failed")
            self._programme_errors = []

    def _handle_video_event(self, plan: IngestPlan, source: Source, event: VideoEvent) -> None:
        tracks = {track.stream: track for track in source.tracks}
        if isinstance(event, VideoOpenedEvent):
            for stream, name in event.programmes:
                if stream not in tracks:
                    source.tracks.append(SourceTrack(stream, name, hash_name(source.ingested, source.id, stream)))
            source.first_picture, source.clock, source.pixel_digest = (
                event.first_picture,
                event.clock,
                event.packet_digest,
            )
            self._part_timer.assign_time(source, plan.previous_part)
            if plan.stored and source.pictures:  # A resumed video's new labels also apply to its stored pictures.
                self.pending.batches[plan.shard].relabelled.append(copy.deepcopy(source))
            return
        track = tracks[event.stream]
        if isinstance(event, RunBuiltEvent):
            rows = event.run.rows
            rows["recording"] = track.code
            label_rows(rows, source)
            first = self._append_run(plan.shard, event.run)
            for picture in range(first, first + len(rows)):
                source.add_picture(picture)
            track.reached = float(rows["end"][-1])
            self.pending.batches[plan.shard].sources[source.id] = source
        else:
            self._programme_errors.append(event.cause)
            source.length = max(source.length, event.length)
            source.gaps = _merge_gaps(source, track, plan.stored, event)

    def _finish_video(self, plan: IngestPlan, source: Source) -> None:
        """An unreadable programme of a multiplex becomes a gap. The input fails if all are, or if the file is gone."""
        path, causes = plan.input.readable, [cause for cause in self._programme_errors if cause]
        assert isinstance(path, Path)
        stamp = content.read_file_stamp(path) if source.stamp else None
        is_modified = stamp is not None and stamp[:2] != source.stamp[:2]
        if is_modified and not _contains_source(path, source):
            _mark_failed(plan, _CHANGED_CAUSE)
            return self._enqueue_withdrawals([Retraction(plan.shard, source.id, previous_state=plan.stored)])
        if plan.cause or (causes and (len(causes) == len(self._programme_errors) or not path.exists())):
            return _mark_failed(plan, plan.cause or causes[0])
        if not (source.pictures or source.trimmed):
            return _mark_failed(plan, "it holds no picture that can be decoded")
        # A grown file is resumed because its size differs. A same-size rewrite may have been read while truncated.
        source.complete = not (stamp and is_modified and stamp[0] == source.size)
        source.damaged = sum(gap.kind == "unread" for gap in source.gaps) or source.damaged * source.migrated
        self._remove_replaced_sources(plan)
        batch = self.pending.batches[plan.shard]
        if source.pictures:
            batch.sources[source.id] = source
        else:  # Retention removed all its pictures, and none were added.
            batch.sources[source.id] = replace(source, path="", meta={}, removed=True, expired=True)

    def _append_run(self, shard: int, run: Run) -> int:
        """Returns the id of the run's first picture."""
        first, rows = self._next_picture[shard], run.rows
        self._next_picture[shard] += len(rows)
        self.pending.batches[shard].runs.append(replace(run, id=first))
        self.pending.bytes += run.nbytes
        self.pending.pixels += len(rows) * int(rows["width"][0]) * int(rows["height"][0]) * float(rows["zoom"][0]) ** 2
        return first

    def _remove_replaced_sources(self, plan: IngestPlan) -> None:
        self._enqueue_withdrawals([Retraction(shard, source) for shard, source in plan.replaces])

    def _enqueue_withdrawals(self, withdrawals: list[Retraction]) -> None:
        """Seal first if a withdrawn source is pending, because only a committed source can be withdrawn."""
        for withdrawal in withdrawals:
            batch = self.pending.batches[withdrawal.shard]
            if withdrawal.source in batch.sources or any(source.id == withdrawal.source for source in batch.relabelled):
                self.finalize_pending()
        self.pending.withdrawals += withdrawals

    def _finish_plan(self, plan: IngestPlan) -> None:
        request, failure, batch = plan.input, plan.failure, self.pending.batches[PRIMARY_SHARD]
        is_excluded = plan.status in ("failed", "passed-over")
        if is_excluded and failure and (failure.cause, failure.digest) == (plan.cause, plan.digest):
            plan.status = "failed-before" if plan.status == "failed" and plan.cause != _CHANGED_CAUSE else plan.status
        elif is_excluded:
            batch.failures.append(
                FailureRecord(
                    path=request.path,
                    cause=plan.cause or "",
                    digest=plan.digest,
                    tried=time.time(),
                    channel=request.labels.channel,
                    time=request.labels.time,
                    recording=request.labels.recording,
                    meta=request.labels.meta,
                    passed_over=plan.status == "passed-over",
                )
            )
        elif failure:
            batch.recovered.append(request.path)
        if plan.source and plan.source.migrated:  # The refresh needs the content, so it is released after the commit.
            self.pending.bytes += 0 if request.content is None else plan.source.size
        else:
            request.release()
        self.pending.finished.append(plan)
        self.pending.pixels += _PIXELS_PER_INPUT


def _mark_failed(plan: IngestPlan, cause: str) -> None:
    plan.status, plan.cause = "failed", cause


def _has_changed(plan: IngestPlan, picture: Source) -> bool:
    """Whether a picture file was modified after it was hashed, so that its pixels may not match its digest."""
    path = Path(plan.input.path)
    stamp = content.read_file_stamp(path) if picture.stamp else None
    if stamp is None or content.is_same_stamp(stamp, picture.stamp):
        return False
    try:
        return content.compute_file_identity(path).digest != picture.digest
    except UnreadableError:
        return True


def _contains_source(path: Path, source: Source) -> bool:
    try:
        return content.contains_source(path, source)
    except UnreadableError:
        return False


def _merge_gaps(
    source: Source, track: SourceTrack, stored: Source | None, event: ProgrammeEndedEvent
) -> list[StoredGap]:
    """The source's gaps, with those of `track` replaced from the time at which decoding resumed."""
    resume_time = (
        next((stored_track.reached for stored_track in stored.tracks if stored_track.code == track.code), 0.0)
        if stored
        else 0.0
    )
    retained_gaps = [gap for gap in source.gaps if gap.recording != track.code or gap.start < resume_time - 0.5]
    new_gaps = [StoredGap(track.code, gap.start, gap.end, gap.kind, gap.cause, gap.signature) for gap in event.gaps]
    if event.cause and not any(gap.kind == "unread" for gap in new_gaps):
        new_gaps.append(StoredGap(track.code, track.reached, max(event.length, track.reached), "unread", event.cause))
    return [
        replace(gap, end=min(gap.end, resume_time)) if gap.recording == track.code else gap for gap in retained_gaps
    ] + new_gaps
