"""Per-channel timelines, on a time axis that omits the gaps between recordings."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from smallobjdb.analytics.holdings import MIN_GAP_SECONDS, Holding, join_intervals
from smallobjdb.records import PictureLocation, Record

_MIN_MARK_GAP = 1 / 400  # Marks closer than this fraction of the axis are merged.
_MAX_LABELS = 7

Span = tuple[float, float]


@dataclass(frozen=True)
class ChannelLane(Record):
    channel: str | None
    held: list[Span]
    """The time ranges in which the channel has pictures, as fractions of the axis."""
    seen: list[Span]
    """The appearances, likewise. Both field names are keys of the HTTP API."""


@dataclass(frozen=True)
class ChannelTimeline(Record):
    lanes: list[ChannelLane]
    days: list[tuple[float, str]]
    """(position, date) of the labelled days."""


class TimelineAxis:
    """A piecewise linear map from time to [0, 1] that skips gaps. Each day with pictures has the same width.

    On a linear axis, recordings that are months apart would be too narrow to see.
    """

    def __init__(self, holdings: Iterable[Holding]) -> None:
        recorded_spans: dict[str | None, list[Span]] = defaultdict(list)
        days: dict[str, list[Span]] = defaultdict(list)
        for holding in holdings:
            if holding.day is not None and holding.stretches:  # A day may contain only failed files.
                spans = [(first.timestamp(), last.timestamp()) for first, last in holding.stretches]
                recorded_spans[holding.channel] += spans
                days[holding.day] += spans
        times, positions = [], []
        for day_index, day in enumerate(sorted(days)):
            merged_spans = join_intervals(*_split_spans(days[day]), MIN_GAP_SECONDS)
            cumulative_seconds = np.r_[0, np.cumsum(np.diff(merged_spans)[:, 0])]
            times += merged_spans.ravel().tolist()
            day_fractions = np.repeat(cumulative_seconds, 2)[1:-1] / cumulative_seconds[-1]
            positions += ((day_index + day_fractions) / len(days)).tolist()
        self._times, self._positions = np.array(times), np.array(positions)
        self._recorded_marks = {
            channel: self._project_spans(recorded_spans[channel])
            for channel in sorted(recorded_spans, key=lambda name: name or "")
        }
        dates = [(round(day_index / len(days), 4), day) for day_index, day in enumerate(sorted(days))]
        labels = dates[:: len(days) // (_MAX_LABELS + 1) + 1]
        self._day_labels = [label for label in labels if label[0] < 1 - 1 / (_MAX_LABELS + 1)]

    def build_timeline(self, rows: Iterable[PictureLocation]) -> ChannelTimeline:
        """Return a lane for every channel with dated pictures, including those that have no `rows`."""
        appearance_spans: dict[str | None, list[Span]] = defaultdict(list)
        for row in rows:
            if row.time is not None:
                start = row.time.timestamp()
                appearance_spans[row.channel].append((start, start + (row.end or 0) - (row.start or 0)))
        lanes = [
            ChannelLane(channel, recorded_marks, self._project_spans(appearance_spans[channel]))
            for channel, recorded_marks in self._recorded_marks.items()
        ]
        return ChannelTimeline(lanes, self._day_labels) if any(lane.seen for lane in lanes) else ChannelTimeline([], [])

    def _project_spans(self, spans: list[Span]) -> list[Span]:
        starts, ends = (np.interp(times, self._times, self._positions) for times in _split_spans(spans))
        return list(map(tuple, join_intervals(starts, ends, _MIN_MARK_GAP).round(4).tolist()))


def _split_spans(spans: Iterable[Span]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return (starts, ends). A photo gets a duration of one second, so that it has a width."""
    starts, ends = np.array(list(spans), np.float64).reshape(-1, 2).T
    return starts, np.where(ends > starts, ends, starts + 1)
