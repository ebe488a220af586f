"""Mapping all streams of a capture to one timeline, in seconds from the start of the file.

Each stream's timestamps are split into continuous spans. A span that starts while another stream is running is
synchronised to that stream. If all streams jump together, a forward jump is signal loss and is preserved, and any other
is a splice of two captures and is removed. The broadcaster's wall clock overrides both.
"""

import bisect
import logging
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from smallobjdb.media.transport.packets import PACKET_BYTES, Integers
from smallobjdb.media.transport.tables import TableChange

logger = logging.getLogger(__name__)

TICKS_PER_SECOND = 90_000
WRAP_TICKS = 1 << 33  # The clock wraps every 26.5 hours.
MAX_REWIND_SECONDS = 3600.0  # The largest backward jump across the wrap that counts as a splice.
MAX_STEP_SECONDS = 10.0  # Stamps that are further apart than this belong to different spans.
MAX_BACKWARD_SECONDS = 0.5  # The largest backward step that frame reordering can cause.
MAX_BUFFER_SECONDS = 2.0  # The largest lag of a PCR behind its streams' timestamps.
MAX_CLOCK_ERROR_SECONDS = 3.0  # Time tables have whole seconds, and are sent a little early or late.

_FRAME_SECONDS = 0.04
_MARK_SLACK_BYTES = 16 * PACKET_BYTES


@dataclass
class TimestampSpan:
    """A continuous range of one stream's timestamps."""

    pid: int
    positions: Integers
    stamps: NDArray[np.float64]
    """When packets are decoded, in seconds of the stream's own clock, unwrapped."""
    delay: float | None
    """PTS - DTS of the first packet, in seconds. None for a span of clock references."""
    offset: float = 0.0
    """The offset from a timestamp to the time in the file."""

    @property
    def first_stamp(self) -> float:
        return float(self.stamps[0])

    @property
    def start(self) -> float:
        return self.first_stamp + self.offset

    @property
    def end(self) -> float:
        return float(self.stamps[-1]) + self.offset

    def interpolate_time(self, position: int) -> float:
        return float(np.interp(position, self.positions, self.stamps)) + self.offset


@dataclass(frozen=True)
class FileClock:
    spans: list[TimestampSpan]
    """In the order of the file."""
    wall_time: float | None
    """The broadcaster's wall-clock time at second 0."""


def wrap_tick_difference(ticks: int) -> int:
    """Reduce a timestamp difference modulo the clock's range to the value nearest 0."""
    return (ticks + WRAP_TICKS // 2) % WRAP_TICKS - WRAP_TICKS // 2


def is_smooth(steps: Integers) -> NDArray[np.bool_]:
    shortest = (steps + round(MAX_BACKWARD_SECONDS * TICKS_PER_SECOND)) % WRAP_TICKS
    return shortest <= (MAX_BACKWARD_SECONDS + MAX_STEP_SECONDS) * TICKS_PER_SECOND


def split_into_spans(pid: int, points: Integers, *, is_reference: bool) -> list[TimestampSpan]:
    """Split one stream's (position, timestamp, delay) points at each jump, dropping isolated outliers."""
    stamps = points[:, 1]
    smooth = is_smooth(np.diff(stamps))
    if smooth.any():
        is_isolated = np.r_[True, ~smooth] & np.r_[~smooth, True]
        points = points[~(is_isolated & np.r_[True, is_smooth(stamps[2:] - stamps[:-2]), True])]
    spans = []
    for part in np.split(points, np.flatnonzero(~is_smooth(np.diff(points[:, 1]))) + 1):
        seconds = np.unwrap(part[:, 1].astype(np.float64), period=WRAP_TICKS) / TICKS_PER_SECOND
        spans.append(
            TimestampSpan(pid, part[:, 0], seconds, None if is_reference else int(part[0, 2]) / TICKS_PER_SECOND)
        )
    return spans


def build_file_clock(
    spans: list[TimestampSpan], new_clocks: Sequence[int], times: Sequence[TableChange[float]]
) -> FileClock:
    """Set the offset of each span. `new_clocks` are the sorted byte positions of clock discontinuities."""
    spans = sorted(spans, key=lambda span: (span.positions[0], span.delay is None))
    groups: list[list[TimestampSpan]] = []  # Within each, some stream is always running.
    running: list[TimestampSpan] = []
    for span in spans:
        running = [other for other in running if other.positions[-1] >= span.positions[0]]
        if running:
            span.offset = _compute_concurrent_offset(span, running)
        elif groups:
            span.offset = _compute_following_offset(span, groups[-1], new_clocks)
        if not running and not (groups and _is_contiguous(span, groups[-1])):
            groups.append([])
        groups[-1].append(span)
        running.append(span)
    if not groups:
        return FileClock([], None)
    origin = min(span.start + (MAX_BUFFER_SECONDS if span.delay is None else span.delay) for span in groups[0])
    if not any(span.delay is not None and span.start + span.delay <= origin for span in groups[0]):
        origin -= MAX_BUFFER_SECONDS  # The file begins with a clock that runs before any sound or picture does.
    for span in spans:
        span.offset -= origin
    return FileClock(spans, _align_to_wall_clock(groups, times))


def _compute_step(span: TimestampSpan, offset: float, current_time: float) -> float:
    """How long after `current_time` the span starts, if it is on the clock that has this offset."""
    return wrap_tick_difference(round((span.first_stamp + offset - current_time) * TICKS_PER_SECOND)) / TICKS_PER_SECOND


def _compute_concurrent_offset(span: TimestampSpan, running: list[TimestampSpan]) -> float:
    """The streams of one programme share a clock, but the programmes of a multiplex need not."""
    position = int(span.positions[0])
    for other in running:
        current_time = other.interpolate_time(position)
        if abs(step := _compute_step(span, other.offset, current_time)) <= MAX_STEP_SECONDS:
            return current_time + step - span.first_stamp
    return running[0].interpolate_time(position) - span.first_stamp


def _compute_following_offset(
    span: TimestampSpan, previous_group: list[TimestampSpan], new_clocks: Sequence[int]
) -> float:
    last = max(previous_group, key=lambda other: (other.pid == span.pid, other.delay is not None, other.positions[-1]))
    step, wrap = _compute_step(span, last.offset, last.end), WRAP_TICKS / TICKS_PER_SECOND
    if step < -MAX_REWIND_SECONDS and span.first_stamp > last.stamps[-1] % wrap:
        step += wrap  # The stamp is simply larger, so the loss has lasted for over half of the clock's range.
    marks = (
        bisect.bisect(new_clocks, position) for position in (last.positions[-1], span.positions[0] + _MARK_SLACK_BYTES)
    )
    is_new_clock = len(set(marks)) > 1
    if step >= -MAX_BACKWARD_SECONDS and (step <= MAX_STEP_SECONDS or not is_new_clock):
        return last.end + step - span.first_stamp
    logger.debug("The clock jumps by %.1f s at byte %d, which is taken for a join.", step, span.positions[0])
    return last.end + (last.delay or 0) + _FRAME_SECONDS - (span.delay or 0) - span.first_stamp


def _is_contiguous(span: TimestampSpan, previous_group: list[TimestampSpan]) -> bool:
    """Whether `span` continues a span of `previous_group` on the same clock."""
    return any(
        abs(span.offset - other.offset) < 1e-3 and span.start - other.end <= MAX_STEP_SECONDS
        for other in previous_group
    )


def _align_to_wall_clock(groups: list[list[TimestampSpan]], times: Sequence[TableChange[float]]) -> float | None:
    """Shift each group to match the time tables, without overlapping the previous one. Return the time of second 0."""
    wall_time, shift, previous_end = None, 0.0, 0.0
    for group in groups:
        longest = max(group, key=lambda span: span.positions[-1] - span.positions[0])
        first, last = (
            bisect.bisect(times, longest.positions[index], key=lambda change: change.position) for index in (0, -1)
        )
        if group is groups[0]:
            first = 0
        if readings := [value - longest.interpolate_time(position) for position, value in times[first:last][:99]]:
            origin = statistics.median(readings)
            if wall_time is None:
                wall_time = origin
            elif abs(origin - wall_time - shift) > MAX_CLOCK_ERROR_SECONDS and group[0].start + origin - wall_time >= (
                previous_end - MAX_CLOCK_ERROR_SECONDS
            ):
                shift = max(origin - wall_time, previous_end - group[0].start)
        for span in group:
            span.offset += shift
        previous_end = max(span.end for span in group)
    return wall_time
