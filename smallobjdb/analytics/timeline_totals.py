"""From an object's instances to appearances, and from those to seconds and share of screen by any grouping."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, time, timedelta
from typing import cast
from zoneinfo import ZoneInfo

import numpy as np

from smallobjdb.analytics.holdings import Spans, join_intervals
from smallobjdb.analytics.locations import Span, build_hit, build_spans
from smallobjdb.analytics.records import Instance, Origin, ScreenTime
from smallobjdb.catalog.instances import CONFIRMED, ORIGINS, Instances, get_box
from smallobjdb.catalog.listing import ObjectView
from smallobjdb.catalog.summary import compute_area_fractions, gather_instance_rows, is_airing
from smallobjdb.errors import UsageError
from smallobjdb.fields import format_value
from smallobjdb.index.clips.timelines import gather_timeline_rows, label_timeline_appearances
from smallobjdb.records import PictureLocation, to_datetime
from smallobjdb.shards.view import View
from smallobjdb.storage.filters import PictureFilter
from smallobjdb.storage.pictures import compute_durations

PERIODS: dict[str, Callable[[datetime], str]] = {
    "hour": lambda when: when.strftime("%Y-%m-%dT%H"),
    "day": lambda when: when.date().isoformat(),
    "week": lambda when: when.strftime("%G-W%V"),
    "month": lambda when: when.strftime("%Y-%m"),
}
BUILT_IN_GROUPS = (*PERIODS, "channel", "recording", "object")


@dataclass(frozen=True)
class Thresholds:
    """What an instance must reach to be listed or totalled. One that a user has confirmed is sure."""

    min_seconds: float = 0.0
    """For a whole appearance, once the other two have been applied."""
    min_share: float = 0.0
    min_confidence: float = 0.0

    def __post_init__(self) -> None:
        if not self.min_seconds >= 0:
            raise UsageError(f"The least duration is 0 seconds or more, not {self.min_seconds}.")
        for name, value in (("share of the screen", self.min_share), ("confidence", self.min_confidence)):
            if not 0 <= value <= 1:
                raise UsageError(f"The least {name} must be from 0 to 1, not {value}.")


@dataclass(frozen=True, eq=False)
class Appearances:
    """One object's selected instances, and the spans that they make."""

    view: View
    found: Instances
    spans: list[Span]
    """The one with the surest instance comes first."""
    selection: PictureFilter

    @staticmethod
    def of(view: View, found: Instances, selection: PictureFilter, thresholds: Thresholds) -> Appearances:
        found = found.copy()
        found["confidence"][found["origin"] == CONFIRMED] = 1
        fractions = compute_area_fractions(found, view.pictures[found["picture"]])
        found = found[(found["confidence"] >= thresholds.min_confidence) & (fractions >= thresholds.min_share)]
        found = found[(-found["confidence"]).argsort(kind="stable")]
        if is_airing(found):
            spans = _build_airing_spans(view, found, selection)
        else:
            boxes, confidences = [*map(tuple, found["box"].tolist())], found["confidence"].tolist()
            spans = build_spans(view, found["picture"], boxes, confidences, selection=selection)
        long = [
            span for span in spans if (span.place.end or 0) - (span.place.start or 0) > thresholds.min_seconds - 1e-6
        ]
        return Appearances(view, found, long, selection)

    def each_picture(self) -> list[Span]:
        """A span for each frame file or kept frame. An airing of a clip stays whole."""
        if is_airing(self.found):
            return self.spans
        members = sorted(index for span in self.spans for index in span.members)
        spans = build_spans(self.view, self.found["picture"][members], selection=self.selection, each_picture=True)
        return [Span(span.place, [members[span.members[0]]]) for span in spans]

    def instance(self, span: Span, object_id: int) -> Instance:
        rows = self.found[span.members]
        hit = build_hit(self.view, span.place, get_box(rows[0]), rows["confidence"].max())
        origins = rows["origin"].tolist()
        # One decision of a user's speaks for the appearance.
        origin = ORIGINS[max(origins) if max(origins) <= CONFIRMED else min(origins)]
        return Instance(**vars(hit), object=object_id, origin=cast("Origin", origin))


def _build_airing_spans(view: View, found: Instances, selection: PictureFilter) -> list[Span]:
    places: dict[int, PictureLocation] = {}
    for span in build_spans(view, found["picture"], selection=selection, each_picture=True):
        places.setdefault(span.members[0], span.place)
    object_view, zone = (
        gather_instance_rows(view, found, selection)[["time", "start", "end"]].tolist(),
        view.settings.zone,
    )
    return [
        Span(
            replace(
                location,
                time=to_datetime(object_view[n][0], zone),
                start=round(object_view[n][1], 3),
                end=round(object_view[n][2], 3),
            ),
            [n],
        )
        for n, location in places.items()
    ]


def validate_groups(by: str | Sequence[str]) -> list[str]:
    """Return the distinct group names in `by`."""
    names = [
        name.strip() for entry in ([by] if isinstance(by, str) else by) for name in entry.split(",") if name.strip()
    ]
    if len(set(names) & (PERIODS.keys() - {"day"})) > 1:
        raise UsageError("Group by only one of hour, week and month.")
    return list(dict.fromkeys(names))


@dataclass
class _Total:
    appearances: set[int] = field(default_factory=set)
    exposures: set[int] = field(default_factory=set)
    screens: dict[tuple[int, float], list[float]] = field(default_factory=dict)
    """By picture and time: for how many seconds it is shown, and the share of it that the object's boxes take."""
    intervals: dict[int, list[tuple[float, float]]] = field(default_factory=lambda: defaultdict(list))
    """By timeline code: the start and end of each screen on that timeline."""
    first: float = math.inf
    last: float = -math.inf

    @property
    def seconds(self) -> float:
        return sum(length for length, _ in self.screens.values())


_GroupKey = tuple[str | None, ...]


def compute_screen_times(
    objects: Iterable[tuple[ObjectView, Appearances]], by: Sequence[str], zone: ZoneInfo, *, with_unseen: bool
) -> list[ScreenTime]:
    """Return a row per object and group. `with_unseen` adds a row of zeros for an object that is in no group."""
    object_totals = [(object_view, _compute_totals(appearances, by)) for object_view, appearances in objects]
    groups: dict[_GroupKey, dict[int, _Total]] = defaultdict(dict)
    for object_view, totals in object_totals:
        for key, total in totals.items():
            groups[key][object_view.id] = total
    group_seconds = {key: sum(total.seconds for total in totals.values()) for key, totals in groups.items()}
    seconds_alone = {key: _compute_seconds_alone(totals) for key, totals in groups.items()}
    rows = []
    for object_view, totals in object_totals:
        if with_unseen and not totals:
            meta = dict[str, str | None].fromkeys(name for name in by if name not in BUILT_IN_GROUPS)
            rows.append(ScreenTime(object_view.id, object_view.name, None, None, 0, 0.0, meta=meta))
        for key in sorted(totals, key=lambda values: [value or "" for value in values]):
            row = _build_screen_time(object_view, dict(zip(by, key, strict=True)), totals[key], zone)
            share = totals[key].seconds / group_seconds[key] if group_seconds[key] else 0.0
            alone = min(round(seconds_alone[key][object_view.id], 3), row.seconds)
            rows.append(replace(row, share_of_voice=round(share, 6), seconds_alone=alone))
    return rows


def _compute_seconds_alone(totals: dict[int, _Total]) -> dict[int, float]:
    """Map each object id to the seconds in which none of the other objects of `totals` is on screen."""
    seconds = dict.fromkeys(totals, 0.0)
    timelines: dict[int, dict[int, Spans]] = defaultdict(dict)
    for object_id, total in totals.items():
        for timeline, intervals in total.intervals.items():
            starts, ends = np.array(intervals).T
            timelines[timeline][object_id] = join_intervals(starts, ends, 0)
    for object_intervals in timelines.values():
        starts, ends = np.sort(np.concatenate([*object_intervals.values()]), axis=0).T
        edges = np.union1d(starts, ends)
        object_counts = np.searchsorted(starts, edges[:-1], "right") - np.searchsorted(ends, edges[:-1], "right")
        cumulative_seconds = np.append(0, np.cumsum(np.diff(edges) * (object_counts == 1)))
        for object_id, spans in object_intervals.items():
            seconds[object_id] += float(np.diff(cumulative_seconds[np.searchsorted(edges, spans)]).sum())
    return seconds


def _compute_totals(appearances: Appearances, by: Sequence[str]) -> dict[_GroupKey, _Total]:
    """An appearance that crosses into another period counts in both, each with its own seconds."""
    view, found, zone = appearances.view, appearances.found, appearances.view.settings.zone
    fields = [name for name in by if name not in BUILT_IN_GROUPS]
    numbers = {index: number for number, span in enumerate(appearances.spans) for index in span.members}
    exposure_labels = numbers
    if not is_airing(found):
        run_labels = label_timeline_appearances(view, found["picture"][list(numbers)])
        exposure_labels = dict(zip(numbers, run_labels.tolist(), strict=True))
    rows, timeline_rows = view.pictures[found["picture"]], gather_timeline_rows(view, found["picture"])
    timelines, file_offsets = timeline_rows["recording"].tolist(), (timeline_rows["start"] - rows["start"]).tolist()
    fractions, pictures = compute_area_fractions(found, rows).tolist(), found["picture"].tolist()
    periods = _Periods(zone, [name for name in by if name in PERIODS])
    totals: dict[_GroupKey, _Total] = defaultdict(_Total)
    for index, location, begins, file_start, seconds in _iterate_segments(
        appearances, by_file=bool(fields or appearances.selection.where)
    ):
        labels = {"channel": location.channel, "recording": location.recording} | {
            name: format_value(location.meta.get(name)) for name in fields
        }
        position = file_start + file_offsets[index]
        for period, start, length in periods.cut(begins, seconds):
            total = totals[tuple(period[name] if name in PERIODS else labels[name] for name in by)]
            total.appearances.add(numbers[index])
            total.exposures.add(exposure_labels[index])
            screen_key = pictures[index], (file_start if length else 0) if math.isnan(start) else start
            total.screens.setdefault(screen_key, [length, 0.0])[1] += fractions[index]
            if length > 0:
                total.intervals[timelines[index]].append((position, position + length))
                position += length
            if not math.isnan(start):
                total.first, total.last = min(total.first, start), max(total.last, start + length)
    return totals


def _iterate_segments(
    appearances: Appearances, *, by_file: bool
) -> Iterator[tuple[int, PictureLocation, float, float, float]]:
    """Each instance's index, labels, time, start and seconds. One picture's frame files may differ in fields."""
    if by_file:
        for span in appearances.each_picture():
            location = span.place
            begins = location.time.timestamp() if location.time else math.nan
            yield span.members[0], location, begins, location.start or 0, (location.end or 0) - (location.start or 0)
        return
    rows = gather_instance_rows(appearances.view, appearances.found, appearances.selection)
    times, starts, seconds = rows["time"].tolist(), rows["start"].tolist(), compute_durations(rows).tolist()
    yield from ((n, span.place, times[n], starts[n], seconds[n]) for span in appearances.spans for n in span.members)


class _Periods:
    """Cuts spans of time where the hour or the day changes. It remembers the last period, which most spans are in."""

    def __init__(self, zone: ZoneInfo, names: list[str]) -> None:
        self._zone, self._names = zone, names
        self._from = self._until = 0.0
        self._labels: dict[str, str | None] = {}

    def cut(self, begins: float, seconds: float) -> Iterator[tuple[dict[str, str | None], float, float]]:
        if math.isnan(begins) or not self._names:
            yield dict.fromkeys(self._names), begins, seconds
            return
        begins, ends = round(begins, 3), round(begins + seconds, 3)
        while True:
            if not self._from <= begins < self._until:
                self._enter(begins)
            yield self._labels, begins, min(ends, self._until) - begins
            if ends <= self._until:
                return
            begins = self._until

    def _enter(self, begins: float) -> None:
        when = to_datetime(begins, self._zone)
        assert when is not None
        self._labels, self._from = {name: PERIODS[name](when) for name in self._names}, begins
        if "hour" in self._names:
            self._until = when.replace(minute=0, second=0, microsecond=0).timestamp() + 3600
        else:
            self._until = datetime.combine(when.date() + timedelta(days=1), time(), self._zone).timestamp()


def _build_screen_time(
    object_view: ObjectView, groups: dict[str, str | None], total: _Total, zone: ZoneInfo
) -> ScreenTime:
    """The mean share is weighted by time, or for photos by picture."""
    screens = [(length, min(fraction, 1.0)) for length, fraction in total.screens.values()]
    seconds = total.seconds
    mean = (
        sum(length * fraction for length, fraction in screens) / seconds
        if seconds
        else sum(s for _, s in screens) / len(screens)
    )
    dated = math.isfinite(total.first)
    return ScreenTime(
        object=object_view.id,
        name=object_view.name,
        channel=groups.get("channel"),
        day=groups.get("day"),
        appearances=len(total.appearances),
        exposures=len(total.exposures),
        seconds=round(seconds, 3),
        mean_share=round(mean, 6),
        max_share=round(max(fraction for _, fraction in screens), 6),
        first=to_datetime(total.first, zone) if dated else None,
        last=to_datetime(total.last, zone) if dated else None,
        recording=groups.get("recording"),
        period=next((value for name, value in groups.items() if name in PERIODS and name != "day"), None),
        meta={name: value for name, value in groups.items() if name not in BUILT_IN_GROUPS},
    )
