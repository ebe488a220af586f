"""Assigning times within a recording: to frame files by timestamp or frame rate, and to video parts in sequence."""

from dataclasses import dataclass, replace

import numpy as np

from smallobjdb.ingest.inputs import DEFAULT_FPS
from smallobjdb.ingest.plans import IngestPlan
from smallobjdb.media.directory_walk import get_natural_sort_key
from smallobjdb.media.gaps import MIN_GAP_SECONDS
from smallobjdb.media.transport.clock import TICKS_PER_SECOND, WRAP_TICKS
from smallobjdb.shards.shard_set import ShardSet
from smallobjdb.storage import sources
from smallobjdb.storage.labels import relabel_sources
from smallobjdb.storage.pictures import hash_name
from smallobjdb.storage.snapshot import Transaction
from smallobjdb.storage.sources import FrameSeries, Source

Origins = dict[tuple[str, str | None], float]

_PREVIOUS_PART = "previous-part"
_MAX_PART_OVERLAP_SECONDS = 5.0  # Audio and video are cut at different times, so parts may overlap.
_MAX_PART_GAP_SECONDS = 3600.0  # A larger jump between parts means an unrelated clock.


@dataclass
class _FrameCounter:
    """Computes frame times from an anchor and a count, so that rounding errors do not accumulate."""

    origin: float | None
    anchor: float
    fps: float
    time_source: str | None
    count: int = 0

    def allocate_span(self) -> tuple[float, float]:
        self.count += 1
        return self.anchor + (self.count - 1) / self.fps, self.anchor + self.count / self.fps


def shift_recording_origins(shards: ShardSet, origins: Origins) -> None:
    """Move a stored recording's origin back if new frames precede it. Updates `origins` in place."""
    if not origins:
        return
    with shards.read() as view:
        stored = {name: view.map_shards(sources.read_series, *name) for name in origins}
    for name, origin in origins.items():
        for shard, series in enumerate(stored[name]):
            if series and series.origin is not None:
                if origin < series.origin:
                    shards.commit(shard, _move_origin, hash_name(*name, series.origin), origin)
                origins[name] = min(origin, series.origin)


def _move_origin(transaction: Transaction, code: int, origin: float) -> None:
    pictures = np.flatnonzero(transaction.rows.load_all()["recording"] == code).tolist()
    frames = [frame for picture in pictures for frame in sources.list_frame_files(transaction, picture)]
    for frame in frames:
        _set_frame_span(frame, origin, (frame.time or 0.0), (frame.end or 0.0) - (frame.start or 0.0))
    relabel_sources(transaction, frames)


def _set_frame_span(frame: Source, origin: float, time: float, duration: float) -> None:
    frame.origin, frame.time = origin, time
    frame.start, frame.end = round(time - origin, 6), round(time - origin + duration, 6)


class FrameFileTimer:
    """Assigns each frame file its time span. Failed and removed frames still consume a frame interval."""

    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self._counters: dict[tuple[str | None, str | None], _FrameCounter] = {}

    def assign_span(self, plan: IngestPlan, series: FrameSeries | None) -> None:
        """`series` is the stored record of the input's recording."""
        source, labels = plan.source or plan.stored, plan.input.labels
        if plan.input.frame_duration is not None and plan.source and plan.source.kind == "frame":
            self._assign_by_timestamp(plan, plan.source)
        elif source and source.kind == "frame" and plan.input.frame_duration is None:
            self._assign_by_rate(plan, source, series)
        elif plan.status == "failed" and plan.input.frame_duration is None:
            self._counters.setdefault((labels.recording, labels.channel), _create_counter(plan, series)).allocate_span()

    def _assign_by_timestamp(self, plan: IngestPlan, frame: Source) -> None:
        labels, duration = plan.input.labels, plan.input.frame_duration
        assert labels.time is not None and duration is not None
        if frame.time == labels.time and frame.start is not None and frame.end is not None:
            duration = max(duration, frame.end - frame.start)  # An earlier manifest may have listed the frame after it.
        else:
            frame.time_source = labels.time_source
        default_origin = labels.time if frame.origin is None else min(labels.time, frame.origin)
        # For frames from a generator, the first frame sets the origin.
        origin = self._origins.setdefault((frame.recording or "", labels.channel), default_origin)
        _set_frame_span(frame, min(origin, labels.time), labels.time, duration)

    def _assign_by_rate(self, plan: IngestPlan, frame: Source, series: FrameSeries | None) -> None:
        labels, stored = plan.input.labels, plan.stored
        name = frame.recording, labels.channel
        if stored and stored.end is not None:
            if labels.time in (None, stored.origin) and labels.fps in (None, stored.fps):
                # Keep the stored span even if earlier frames were deleted, and continue from its end.
                self._counters[name] = _FrameCounter(
                    stored.origin, stored.end, stored.fps or DEFAULT_FPS, stored.time_source
                )
                return
            if labels.time not in (None, stored.origin) and stored.origin is not None and not plan.input.is_explicit:
                return  # It belongs to an earlier recording in the same directory.
        counter = self._counters.get(name)
        if counter is None or labels.time not in (None, counter.origin):
            counter = self._counters[name] = _create_counter(plan, series)
        start, end = counter.allocate_span()
        if plan.source:
            frame.origin, frame.start, frame.end, frame.fps = counter.origin, start, end, counter.fps
            frame.time, frame.time_source = (
                None if counter.origin is None else counter.origin + start,
                counter.time_source,
            )


def _create_counter(plan: IngestPlan, series: FrameSeries | None) -> _FrameCounter:
    labels, stored = plan.input.labels, plan.stored
    fps = labels.fps or (stored and stored.fps) or DEFAULT_FPS
    if labels.time is not None:
        return _FrameCounter(labels.time, 0.0, fps, labels.time_source)
    if stored:
        return _FrameCounter(stored.recording_start, 0.0, fps, stored.time_source)
    if series:
        return _FrameCounter(series.origin, series.end, fps, None if series.origin is None else _PREVIOUS_PART)
    return _FrameCounter(None, 0.0, fps, None)


def find_previous_part(part: Source, same_airing: list[Source]) -> Source | None:
    """The last of the stored parts of a new video's recording that come before it by name."""
    sort_key = get_natural_sort_key(part.path)
    parts = (other for other in same_airing if part.recording is not None and other.recording == part.recording)
    earlier = (
        other for other in parts if (other.expired if other.removed else get_natural_sort_key(other.path) < sort_key)
    )
    return max(earlier, key=_get_part_sort_key, default=None)


def _get_part_sort_key(part: Source) -> float:
    return np.inf if part.time is None else part.time


def _compute_part_offset(previous: Source, part: Source) -> float:
    """Seconds between the parts' starts: by the broadcast clock if it is continuous, else with no gap."""
    if previous.clock is not None and part.clock is not None:
        by_clock = (part.clock - previous.clock) % (WRAP_TICKS / TICKS_PER_SECOND)
        if (
            by_clock > previous.length / 2
            and -_MAX_PART_OVERLAP_SECONDS < by_clock - previous.length < _MAX_PART_GAP_SECONDS
        ):
            return by_clock
    return previous.length - (part.first_picture if part.first_picture < MIN_GAP_SECONDS else 0.0)


class VideoPartTimer:
    """Times the parts of a recording (videos with one name and one time, or none) consecutively."""

    def __init__(self) -> None:
        self._last_parts: dict[tuple[str | None, str | None], Source] = {}

    def assign_time(self, part: Source, stored: Source | None) -> None:
        """Never moves a part earlier, because preceding parts may have been deleted."""
        candidates = (self._last_parts.get((part.recording, part.channel)), stored)
        compatible = (
            candidate
            for candidate in candidates
            if candidate
            and candidate.recording_start is not None
            and part.recording_start in (None, candidate.recording_start)
        )
        if previous := max(compatible, key=_get_part_sort_key, default=None):
            part.origin = previous.recording_start
            if previous.time is None:
                part.time, part.time_source = None, None
            elif (time := round(previous.time + _compute_part_offset(previous, part), 3)) > (part.time or -np.inf):
                part.time, part.time_source = time, _PREVIOUS_PART

    def record_part(self, part: Source, *, failed: bool) -> None:
        """Record the latest part. After a failed part, the following parts get no time."""
        if part.recording is not None:
            self._last_parts[part.recording, part.channel] = (
                replace(part, origin=part.recording_start, time=None) if failed else part
            )
