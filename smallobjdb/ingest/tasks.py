"""Ingest tasks, which need no store and can run on any worker. `execute_task` returns read errors as results."""

import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL.Image import Image

from smallobjdb.errors import UnreadableError
from smallobjdb.features.keypoint_format import MAX_RUN_LENGTH
from smallobjdb.features.model import Model
from smallobjdb.index.clips.samples import describe_samples
from smallobjdb.ingest.content import compute_packet_digest, compute_page_digest, compute_pixel_digest
from smallobjdb.ingest.inputs import Pixels
from smallobjdb.ingest.run_builder import build_run
from smallobjdb.media.capture_times import read_capture_time
from smallobjdb.media.file_access import describe_file_error, open_file
from smallobjdb.media.gaps import DeadAirDetector, Gap, GapCollector
from smallobjdb.media.keyframes import ChangeDetector, make_thumbnail
from smallobjdb.media.pictures import convert_image_to_still, read_pictures
from smallobjdb.media.stills import Still, convert_array_to_still
from smallobjdb.pixels.runs import Run
from smallobjdb.settings import Settings
from smallobjdb.stream_anchor import StreamAnchor
from smallobjdb.threads import parallel_map
from smallobjdb.tracking.appearances import MAX_GAP_SECONDS

if TYPE_CHECKING:
    from smallobjdb.media.video import Programme, SelectedFrame

_MAX_RUN_SECONDS = 300.0  # Bounds the uncommitted footage of a static programme, which fills a run slowly.


@dataclass(frozen=True)
class TransferableFile:
    path: Path

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as the file's bytes, so that workers need no shared file system."""
        try:
            with open_file(self.path) as file:
                return bytes, (file.read(),)
        except (UnreadableError, OSError) as error:
            return UnreadableError, (describe_file_error(error),)


TaskInput = TransferableFile | bytes | Pixels | UnreadableError


def to_task_input(content: Path | Pixels) -> TaskInput:
    return TransferableFile(content) if isinstance(content, Path) else content


def read_stills(content: TaskInput, max_pixels: int) -> Iterator[Still]:
    if isinstance(content, UnreadableError):
        raise content
    if isinstance(content, np.ndarray):
        yield convert_array_to_still(content, max_pixels)
    elif isinstance(content, Image):
        yield convert_image_to_still(content, max_pixels)
    else:
        yield from read_pictures(content.path if isinstance(content, TransferableFile) else content, max_pixels)


@dataclass(frozen=True)
class PhotoResult:
    runs: list[Run]
    pixel_digest: bytes
    embedded_time: tuple[float, str] | None


@dataclass(frozen=True)
class PhotoTask:
    content: TaskInput
    needs_time: bool

    def __call__(self, settings: Settings, model: Model) -> PhotoResult:
        runs, digests, content = [], [], self.content
        for still in read_stills(content, settings.photo_pixels):
            runs.append(build_run([still], settings, model, frames=False))
            digests.append(compute_page_digest(still))
        file = content.path if isinstance(content, TransferableFile) else content
        time = read_capture_time(file, settings.zone) if self.needs_time and isinstance(file, (Path, bytes)) else None
        return PhotoResult(runs, compute_pixel_digest(digests), time)


@dataclass(frozen=True)
class FrameFileResult:
    picture: int
    """The index, across all the task's runs, of the picture that represents it."""
    pixel_digest: bytes


@dataclass(frozen=True)
class FrameFilesResult:
    runs: list[Run] = field(default_factory=list)
    files: list[FrameFileResult | UnreadableError] = field(default_factory=list)
    gaps: GapCollector = field(default_factory=GapCollector)


@dataclass(frozen=True)
class FrameFilesTask:
    """Consecutive frame files as (content, start, end). An unchanged frame extends the previous picture."""

    files: list[tuple[TaskInput, float, float]]

    @property
    def nbytes(self) -> int:
        return sum(getattr(content, "nbytes", 0) for content, _, _ in self.files)

    def __call__(self, settings: Settings, model: Model) -> FrameFilesResult:
        frames = FrameFilesResult()
        for _, group in groupby(self._select_frames(frames, settings.frame_pixels), lambda pair: pair[0]):
            stills = (still for _, still in group)
            for first in stills:
                descriptors: list[Any] = []
                run = build_run(
                    _collect_descriptors(first, islice(stills, MAX_RUN_LENGTH - 1), descriptors),
                    settings,
                    model,
                    frames=True,
                )
                frames.runs.append(replace(run, samples=descriptors))
        return frames

    def _select_frames(self, frames: FrameFilesResult, max_pixels: int) -> Iterator[tuple[int, Still]]:
        """Yield (group index, frame) for each selected frame. A read error or size change starts a new group."""

        def read_frame(file: tuple[TaskInput, float, float]) -> Still | UnreadableError:
            try:
                return next(read_stills(file[0], max_pixels))
            except UnreadableError as error:
                return error.with_traceback(None)

        detector, dead_air, size, group_index, selected_count = (
            ChangeDetector(),
            DeadAirDetector(frames.gaps),
            None,
            0,
            0,
        )
        for (_, start, end), still in zip(self.files, parallel_map(read_frame, self.files, prefetch=1), strict=True):
            if isinstance(still, UnreadableError):
                frames.files.append(still)
                dead_air.end(start)
                size = None
                continue
            if (still.width, still.height) != size:
                detector, size, group_index = ChangeDetector(), (still.width, still.height), group_index + 1
            dead_air.add(start, make_thumbnail(still.grey))
            is_selected = detector.detect_change(still.grey, elapsed=end - start)
            selected_count += is_selected
            frames.files.append(FrameFileResult(selected_count - 1, compute_pixel_digest([compute_page_digest(still)])))
            if is_selected:
                yield group_index, still
        dead_air.end(self.files[-1][2])


def _collect_descriptors(first: Still, rest: Iterator[Still], descriptors: list[Any]) -> Iterator[Still]:
    for stills in ([first], rest):
        for still in stills:
            descriptors.append(describe_samples([], still.grey))
            yield still


@dataclass(frozen=True)
class VideoOpenedEvent:
    """The first event of a video."""

    programmes: list[tuple[int, str | None]]
    """The stream and the name of each."""
    first_picture: float
    clock: float | None
    packet_digest: bytes


@dataclass(frozen=True)
class RunBuiltEvent:
    stream: int
    run: Run
    """Its rows have `start` and `end` set."""


@dataclass(frozen=True)
class ProgrammeEndedEvent:
    """The last event of a programme."""

    stream: int
    length: float
    gaps: list[Gap]
    cause: str | None
    """The read error, if any."""


@dataclass(frozen=True)
class _SerialisedFrame:
    start: float
    end: float
    samples: list[Any]
    still: Still


@dataclass(frozen=True)
class RunTask:
    """Consecutive selected frames of one programme. Each is released after feature extraction."""

    streams: list[int]
    """Several if the programmes share their video, which is then decoded and described once."""
    frames: deque[SelectedFrame | _SerialisedFrame]
    progress_fraction: float = 0.0
    """The fraction of the video that has been read after this task."""
    nbytes: int = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return RunTask, (self.streams, deque(_SerialisedFrame(k.start, k.end, k.samples, k.still) for k in self.frames))

    def __call__(self, settings: Settings, model: Model) -> list[RunBuiltEvent]:
        spans, descriptors = [(frame.start, frame.end) for frame in self.frames], []

        def iter_stills() -> Iterator[Still]:
            while self.frames:
                frame = self.frames.popleft()
                descriptors.append(
                    describe_samples([(time - frame.start, cells) for time, cells in frame.samples], frame.still.grey)
                )
                yield frame.still

        run = build_run(iter_stills(), settings, model, frames=True)
        run.rows["start"], run.rows["end"] = np.array(spans).T
        return [
            RunBuiltEvent(stream, replace(run, rows=run.rows.copy(), samples=descriptors)) for stream in self.streams
        ]


def read_video(
    path: Path, reached: dict[int, float], max_pixels: int, anchor: StreamAnchor | None = None
) -> Iterator[VideoOpenedEvent | RunTask | ProgrammeEndedEvent]:
    """Decode each programme from its resume time in seconds, and group its selected frames into runs."""
    from smallobjdb.media import video

    programmes = video.list_programmes(path, anchor=anchor)
    first = min(programmes, key=lambda programme: programme.start)
    yield VideoOpenedEvent(
        [(member.stream, member.name) for member in programmes], first.start, first.clock, compute_packet_digest(path)
    )
    groups: dict[object, list[Programme]] = {}
    for programme in programmes:
        sections = programme.service.sections if programme.service else []
        extents = tuple((piece.pid, piece.first_byte, piece.end_byte) for piece in sections)
        groups.setdefault((extents or programme.stream, reached.get(programme.stream, 0.0)), []).append(programme)
    for group_index, group in enumerate(groups.values()):
        programme, streams = group[0], [member.stream for member in group]
        footage, cause = (
            video.SelectedFrameReader(path, programme, max_pixels, after=reached.get(programme.stream, 0.0)),
            None,
        )
        try:
            for frames in _group_into_runs(iter(footage)):
                fraction = min(1.0, frames[-1].end / programme.duration) if programme.duration else 0.0
                nbytes = sum(member.nbytes for member in frames)
                yield RunTask(streams, deque(frames), (group_index + fraction) / len(groups), nbytes)
                frames.clear()
        except UnreadableError as error:
            cause = str(error)
        length = max(footage.end, programme.duration or 0 if cause else 0)
        yield from (ProgrammeEndedEvent(stream, length, footage.gaps, cause) for stream in streams)


def _group_into_runs(frames: Iterator[SelectedFrame]) -> Iterator[list[SelectedFrame]]:
    run: list[SelectedFrame] = []
    for frame in frames:
        if run and not (
            abs(frame.start - run[-1].end) < MAX_GAP_SECONDS
            and frame.start - run[0].start < _MAX_RUN_SECONDS
            and frame.size == run[0].size
        ):
            yield run
            run = []
        run.append(frame)
        if len(run) == MAX_RUN_LENGTH:
            yield run
            run = []
    if run:
        yield run


VideoEvent = VideoOpenedEvent | RunBuiltEvent | ProgrammeEndedEvent


@dataclass(frozen=True)
class ShortVideoTask:
    """A whole short video as one task, so that many videos are decoded in parallel."""

    content: TransferableFile | bytes | UnreadableError
    reached: dict[int, float]

    def __call__(self, settings: Settings, model: Model) -> list[VideoEvent]:
        def execute_event(event: VideoOpenedEvent | RunTask | ProgrammeEndedEvent) -> Sequence[VideoEvent]:
            return event(settings, model) if isinstance(event, RunTask) else [event]

        if isinstance(self.content, UnreadableError):
            raise self.content
        if isinstance(self.content, TransferableFile):
            events = read_video(self.content.path, self.reached, settings.frame_pixels)
            return [result for results in parallel_map(execute_event, events, prefetch=1) for result in results]
        with tempfile.TemporaryDirectory(prefix="smallobjdb-") as directory:
            (path := Path(directory, "clip")).write_bytes(self.content)
            return ShortVideoTask(TransferableFile(path), self.reached)(settings, model)


IngestTask = PhotoTask | FrameFilesTask | RunTask | ShortVideoTask
TaskResult = PhotoResult | FrameFilesResult | Sequence[VideoEvent] | UnreadableError | None


def execute_task(settings: Settings, model: Model, task: IngestTask | None) -> TaskResult:
    try:
        return None if task is None else task(settings, model)
    except UnreadableError as error:
        return error.with_traceback(None)
