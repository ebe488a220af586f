"""Reading video files: the frames selected for indexing, the frame at a time, and the thumbnails of a clip."""

import contextlib
import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from smallobjdb.errors import UnreadableError, UsageError
from smallobjdb.media.decoding import SamplingOptions
from smallobjdb.media.gaps import MIN_GAP_SECONDS, DeadAirDetector, Gap
from smallobjdb.media.keyframes import MAX_STILL_SECONDS, SampledFrame, Thumbnail, select_keyframes
from smallobjdb.media.programme_reader import MAX_SKEW_SECONDS, ProgrammeReader
from smallobjdb.media.programmes import Programme, list_programmes
from smallobjdb.media.stills import Still

SAMPLE_INTERVAL_SECONDS = 0.24  # The sampling interval: six frames at 25 Hz, and four samples fit in a second.
_ROUNDING_SECONDS = 0.002


@dataclass(frozen=True)
class SelectedFrame:
    """The frame at `start` and the span that it represents, in seconds from the start of the file."""

    start: float
    end: float
    size: tuple[int, int]
    """As displayed."""
    samples: list[tuple[float, Thumbnail]] = field(repr=False)
    """The time and the upright thumbnail of every frame that was sampled in the span."""
    _convert: Callable[[], Still] = field(repr=False)

    @property
    def nbytes(self) -> int:
        """The approximate memory use before `still` is converted."""
        return 2 * self.size[0] * self.size[1] + sum(grid.nbytes for _, grid in self.samples)

    @property
    def still(self) -> Still:
        """Converted lazily, so that another thread can do the work."""
        return self._convert()


class SelectedFrameReader:
    """The selected frames of one programme, from `after` seconds on. It can be iterated once.

    Their spans are contiguous, except across long lost or unread gaps.
    """

    def __init__(self, path: Path, programme: Programme, pixels: int, *, after: float = 0.0) -> None:
        self._pixels, self._after = pixels, after
        self._reader = ProgrammeReader(
            path, programme, SamplingOptions(after, SAMPLE_INTERVAL_SECONDS), is_parallel=True
        )
        self._dead_air = DeadAirDetector(self._reader.gaps)
        self._pending: deque[tuple[float, Thumbnail]] = deque()
        self._breaks: list[float] = []
        """The end time of each contiguous part."""

    @property
    def gaps(self) -> list[Gap]:
        """Complete only after iteration has finished."""
        return self._reader.gaps.get_merged_gaps(self._after)

    @property
    def end(self) -> float:
        return self._reader.end

    def __iter__(self) -> Iterator[SelectedFrame]:
        with contextlib.closing(self._reader.iter_samples()) as samples:
            for part, group in itertools.groupby(self._track_samples(samples), lambda _: len(self._breaks)):
                selected = select_keyframes(group)
                current = next(selected)
                for sample in selected:
                    yield from self._split_span(current, sample.time)
                    current = sample
                yield from self._split_span(current, self._breaks[part])
        if not self._breaks and self._after <= 0:
            raise UnreadableError(self._reader.cause)

    def _track_samples(self, samples: Iterator[SampledFrame]) -> Iterator[SampledFrame]:
        """Yield `samples`, recording breaks and black or frozen ranges."""
        latest = None
        for sample in samples:
            if latest is not None and (end := self._find_break(latest, sample.time)):
                self._record_break(end)
            self._dead_air.add(sample.time, sample.cells)
            self._pending.append((sample.time, sample.cells))
            latest = sample.time
            yield sample
        if latest is not None:
            self._record_break(self._find_break(latest, self.end) or round(max(self.end, latest + 0.001), 3))

    def _find_break(self, latest: float, following: float) -> float | None:
        """The start of a gap between two sample times, or None if the first frame simply has a long duration."""
        if following - latest <= MIN_GAP_SECONDS:
            return None
        start = self._reader.gaps.find_first_interruption(latest, following)
        if start is None or following - start <= MIN_GAP_SECONDS - SAMPLE_INTERVAL_SECONDS:
            return None
        return round(max(start, latest + 0.001), 3)

    def _record_break(self, end: float) -> None:
        self._breaks.append(end)
        self._dead_air.end(end)

    def _split_span(self, sample: SampledFrame, end: float) -> Iterator[SelectedFrame]:
        """Repeat a frame that lasts longer than `MAX_STILL_SECONDS`."""
        start, convert = sample.time, functools.cache(functools.partial(sample.still, self._pixels))
        while start < end:
            stop, samples = min(end, round(start + MAX_STILL_SECONDS, 3)), []
            while self._pending and self._pending[0][0] < stop:
                samples.append(self._pending.popleft())
            yield SelectedFrame(start, stop, sample.size, samples, convert)
            start = stop


def read_frame_at(path: Path, seconds: float, pixels: int, programme: Programme | None = None) -> Still:
    """The frame displayed at `seconds`, by default in the first programme that lasts until then."""
    if not 0 <= seconds < math.inf:
        raise UsageError(f"A time in a video must be 0 or more seconds, got {seconds:g}.")
    programme = programme or _find_programme_at(path, seconds, seconds)
    if programme.runs and seconds < programme.runs[0].offset - MAX_SKEW_SECONDS:
        raise UnreadableError(f"its playlist no longer lists second {seconds:g}")
    reader, current = (
        ProgrammeReader(
            path, programme, SamplingOptions(seconds, SAMPLE_INTERVAL_SECONDS, exact=True), is_parallel=False
        ),
        None,
    )
    with contextlib.closing(reader.iter_samples()) as samples:
        for sample in samples:
            if sample.time > seconds:
                return (current or sample).still(pixels)
            current = sample
    if current is None:
        raise UnreadableError(reader.cause)
    if seconds > reader.end:
        raise UsageError(f"{path} ends at {reader.end:g} seconds, so it has no frame at {seconds:g}.")
    return current.still(pixels)


def read_frames_at(path: Path, programme: Programme, times: Sequence[float], pixels: int) -> Iterator[Still | None]:
    """The frame displayed at each of the ascending `times`, in one pass. None within a gap."""
    if not times:
        return
    reader = ProgrammeReader(path, programme, SamplingOptions(times[0], 0, exact=True), is_parallel=False)
    with contextlib.closing(reader.iter_samples()) as samples:
        current, following = None, next(samples, None)
        for time in times:
            while following and following.time <= time + _ROUNDING_SECONDS:
                current, following = following, next(samples, None)
            is_on = current and time <= reader.end and reader.gaps.find_first_interruption(current.time, time) is None
            yield current.still(pixels) if current and is_on else None


def iter_thumbnails(
    path: Path, start: float = 0.0, end: float = math.inf, step: float = 0.0, programme: Programme | None = None
) -> Iterator[tuple[float, Thumbnail, Callable[[int], Still]]]:
    """Frames about `step` seconds apart: the time, the thumbnail, and a function from pixels to the still."""
    reader = ProgrammeReader(
        path, programme or _find_programme_at(path, start, end), SamplingOptions(start, step), is_parallel=False
    )
    sample = None
    with contextlib.closing(reader.iter_samples()) as samples:
        for sample in samples:
            if sample.time >= end:
                return
            yield sample.time, sample.cells, sample.still
    if sample is None and not start:
        raise UnreadableError(reader.cause)


def _find_programme_at(path: Path, start: float, end: float) -> Programme:
    candidates = list_programmes(path, until=end)
    active = (
        programme
        for programme in candidates
        if programme.service and (programme.duration or -1) + SAMPLE_INTERVAL_SECONDS > start
    )
    return next(active, None) or max(candidates, key=lambda programme: (programme.service and programme.duration) or 0)
