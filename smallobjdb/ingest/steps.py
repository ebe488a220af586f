"""Splitting plans into steps whose tasks can run in parallel.

The split depends only on the inputs, so the stored result is independent of the thread count.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from smallobjdb.errors import UnreadableError
from smallobjdb.ingest.inputs import MAX_FRAME_SECONDS
from smallobjdb.ingest.plans import IngestPlan
from smallobjdb.ingest.tasks import (
    FrameFilesTask,
    IngestTask,
    PhotoTask,
    RunTask,
    ShortVideoTask,
    TaskResult,
    TransferableFile,
    read_video,
    to_task_input,
)
from smallobjdb.settings import Settings
from smallobjdb.storage.sources import Source, compute_recording_code
from smallobjdb.tracking.appearances import MAX_GAP_SECONDS

MAX_SHORT_VIDEO_BYTES = 2 << 20  # A video up to this size is one task. A larger one is committed incrementally.
_MAX_FRAME_FILES = 256
_MAX_FRAME_BYTES = 128 << 20  # Bounds the in-memory frames of one task.


@dataclass
class IngestStep:
    plans: list[IngestPlan]
    """One plan, or the frame files of one task."""
    task: IngestTask | None = None
    result: TaskResult = None
    """The result of a step that has no task."""
    progress_fraction: float = 1.0
    """The fraction of each plan that is complete after this step."""
    is_last: bool = True


def generate_steps(plans: Iterable[IngestPlan], settings: Settings) -> Iterator[IngestStep]:
    frames: list[IngestPlan] = []
    size = 0
    for plan in plans:
        source = plan.source if plan.needs_reading else None
        if frames and source and not (size < _MAX_FRAME_BYTES and _can_extend_group(frames, plan, source)):
            yield _create_frames_step(frames)
            frames, size = [], 0
        if source and source.kind == "frame":
            frames.append(plan)
            size += 0 if isinstance(plan.input.readable, Path) else source.size
        elif source is None:
            if frames and not plan.input.skip_reason:
                yield _create_frames_step(frames)
                frames, size = [], 0
            yield IngestStep([plan])
        elif source.kind == "video":
            yield from _iter_video_steps(plan, source, settings.frame_pixels)
        else:
            yield IngestStep([plan], PhotoTask(to_task_input(plan.input.readable), needs_time=source.time is None))
    if frames:
        yield _create_frames_step(frames)


def _can_extend_group(frames: list[IngestPlan], plan: IngestPlan, frame: Source) -> bool:
    first, last = frames[0].source, frames[-1].source
    assert first and last and first.start is not None and last.end is not None
    return (
        frame.kind == "frame"
        and frame.start is not None
        and (plan.shard, compute_recording_code(frame)) == (frames[0].shard, compute_recording_code(first))
        and abs(frame.start - last.end) < MAX_GAP_SECONDS
        and frame.start - first.start < MAX_FRAME_SECONDS
        and len(frames) < _MAX_FRAME_FILES
    )


def _create_frames_step(frames: list[IngestPlan]) -> IngestStep:
    files = [(to_task_input(p.input.readable), p.source.start or 0.0, p.source.end or 0.0) for p in frames if p.source]
    return IngestStep(frames, FrameFilesTask(files))


def _iter_video_steps(plan: IngestPlan, source: Source, max_pixels: int) -> Iterator[IngestStep]:
    path, resume_times = plan.input.readable, {track.stream: track.reached for track in source.tracks}
    assert isinstance(path, Path)
    if source.size <= MAX_SHORT_VIDEO_BYTES and not source.anchor:  # A playlist cannot be sent to a worker as one file.
        yield IngestStep([plan], ShortVideoTask(TransferableFile(path), resume_times))
        return
    progress_fraction = 0.0
    try:
        for event in read_video(path, resume_times, max_pixels, source.anchor):
            if isinstance(event, RunTask):
                yield IngestStep(
                    [plan], event, progress_fraction=(progress_fraction := event.progress_fraction), is_last=False
                )
            else:
                yield IngestStep([plan], result=[event], progress_fraction=progress_fraction, is_last=False)
    except UnreadableError as error:
        yield IngestStep([plan], result=error.with_traceback(None))
    else:
        yield IngestStep([plan], result=[])
