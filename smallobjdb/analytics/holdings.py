"""What the archive holds for each day and channel, and what it lacks."""

import time as clock
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray

from smallobjdb.analytics.locations import locate_picture
from smallobjdb.analytics.slides import ChannelGap, drop_slides
from smallobjdb.errors import UsageError
from smallobjdb.records import Record, to_datetime
from smallobjdb.shards.view import View
from smallobjdb.storage import sources
from smallobjdb.storage.filters import PictureFilter
from smallobjdb.storage.pictures import Rows, compute_durations, hash_name
from smallobjdb.storage.snapshot import Snapshot

MIN_GAP_SECONDS = 5.0  # Recorders lose a second or two between one file and the next, which is no gap.
_MAX_EXPECTED_DAYS = 40_000
_DAY_SECONDS = 86_400

Spans = NDArray[np.float64]
"""(n, 2): from when until when, in seconds since the epoch."""


@dataclass(frozen=True)
class Outage(Record):
    """A time for which a channel has nothing to show."""

    start: datetime
    end: datetime
    cause: str
    """not recorded, or else lost, unread, black or frozen within a recording."""


@dataclass(frozen=True)
class FailedInput(Record):
    time: datetime | None
    path: str
    cause: str


@dataclass(frozen=True)
class Holding(Record):
    day: str | None
    """An ISO date in the store's time zone, or None where the time is unknown."""
    channel: str | None
    pictures: int
    seconds: float
    """How much of the day its recordings cover. Black and frozen stretches do not count."""
    gaps: int
    """How many breaks there are between the first and the last of those recordings."""
    stretches: list[tuple[datetime, datetime]]
    """From when until when it holds something. A photo on its own is a stretch of no length."""
    outages: list[Outage] = field(default_factory=list)
    """The times of the gaps, and for an expected channel also the time before and after its recordings."""
    failures: list[FailedInput] = field(default_factory=list)
    """The files of this channel and day that could not be read."""
    short: bool = False
    """The channel is expected, and has less than it should."""


def join_intervals(starts: NDArray[np.float64], ends: NDArray[np.float64], gap: float) -> Spans:
    """Stretches, in order, from spans that overlap or lie within `gap` of each other."""
    if not len(starts):
        return np.empty((0, 2))
    order = np.argsort(starts, kind="stable")
    starts, reached = starts[order], np.maximum.accumulate(ends[order])
    breaks = starts[1:] > reached[:-1] + gap
    return np.column_stack([starts[np.r_[True, breaks]], reached[np.r_[breaks, True]]])


def _merge_spans(spans: Spans, gap: float = 1e-3) -> Spans:
    return join_intervals(spans[:, 0], spans[:, 1], gap)


def get_channel_names(view: View, ids: NDArray[np.int64]) -> dict[int, str | None]:
    """The name behind each channel's code in these pictures' rows."""
    codes, firsts = np.unique(view.pictures[ids]["channel"], return_index=True)
    picture_rows = view.map_pictures(locate_picture, ids[firsts])
    return {code: channel_rows[0].channel for code, channel_rows in zip(codes.tolist(), picture_rows, strict=True)}


@dataclass(frozen=True)
class _Channel:
    """All that one channel has within the dates."""

    starts: NDArray[np.float64]
    """Of its pictures, in order."""
    held: Spans
    covered: Spans
    """What its recordings show that is neither black nor frozen."""
    gaps: list[tuple[float, float, str]]
    """Those within its recordings, with their kinds."""


def compute_holdings(
    view: View, selection: PictureFilter, expect: Sequence[str], min_hours: float | None
) -> list[Holding]:
    zone, ids = view.settings.zone, view.select_pictures(selection)
    # An open-ended check of expected channels ends today, whatever the date of a file from a wrong clock.
    last_day = date.max
    if (expect or min_hours is not None) and selection.until is None:
        last_day = _convert_to_datetime(max(clock.time(), selection.since or 0.0), zone).date()
        ids = ids[~(view.pictures[ids]["time"] >= datetime.combine(last_day, time.max, zone).timestamp())]
    rows, names = view.pictures[ids], get_channel_names(view, ids)
    expected: set[str | None] = set(expect)
    if min_hours is not None and not expect:
        expected = {*names.values(), *selection.channels}
    gaps = [gap for channel_rows in view.map_shards(_read_gaps, selection) for gap in channel_rows]
    failures: dict[tuple[str | None, str | None], list[FailedInput]] = defaultdict(list)
    for entry in (
        failure
        for channel_rows in view.map_shards(sources.list_failures)
        for failure in channel_rows
        if not failure.passed_over
    ):
        if selection.match_instant(entry.channel, entry.time, entry.meta):
            at = to_datetime(entry.time, zone)
            if at and at.date() > last_day:
                continue
            failures[at.date().isoformat() if at else None, entry.channel].append(
                FailedInput(at, entry.path, entry.cause)
            )
    channels: dict[str | None, _Channel] = {}
    matches: dict[tuple[str | None, str | None], Holding] = {}
    for name in {*names.values(), *expected}:
        code = hash_name(name) if name else 0
        channel_rows = rows[rows["channel"] == np.uint64(code)]
        undated = np.isnan(channel_rows["time"])
        channels[name] = _summarise_channel(
            channel_rows[~undated], [gap for gap_code, gap in gaps if gap_code == code], selection
        )
        if undated.any():
            matches[None, name] = Holding(
                None, name, int(undated.sum()), round(compute_durations(channel_rows[undated]).sum(), 3), 0, []
            )
    days = {
        name: {day for day in _get_covered_days(channel.held, zone) if day <= last_day}
        for name, channel in channels.items()
    }
    due = _get_expected_days(selection, set().union(*days.values()), zone) if expected else []
    for name, channel in channels.items():
        for day in days[name].union(due if name in expected else ()):
            hours = (min_hours or 0.0) if name in expected else None
            matches[day.isoformat(), name] = _build_holding(day, name, channel, selection, zone, hours)
        if name in expected and not due:
            matches[None, name] = replace(matches.get((None, name), Holding(None, name, 0, 0.0, 0, [])), short=True)
    for (text, name), failed in failures.items():
        failed.sort(key=lambda entry: (entry.time.timestamp() if entry.time else 0, entry.path))
        matches[text, name] = replace(matches.get((text, name), Holding(text, name, 0, 0.0, 0, [])), failures=failed)
    return sorted(matches.values(), key=lambda entry: (entry.day or "", entry.channel or ""))


def _read_gaps(snapshot: Snapshot, selection: PictureFilter) -> list[tuple[int, ChannelGap]]:
    """Each gap in the selected recordings, with its channel's code."""
    rows = snapshot.rows.load_all()[snapshot.get_filter_mask(selection)]
    rows = rows[(rows["recording"] != 0) & ~np.isnan(rows["time"])]
    # There is a source for every frame file. Those in a gap have changed nothing, so their pictures last long.
    numbers, counts = np.unique(rows["source"], return_counts=True)
    matches = []
    for number in np.union1d(numbers[counts > 1], rows["source"][compute_durations(rows) > 2]).tolist():
        source = sources.read_source(snapshot, number)
        zero = source.time or 0.0
        for gap in source.gaps:
            channel = source.get_labels(gap.recording)[0]
            code = hash_name(channel) if channel else 0
            recording = gap.recording or sources.compute_recording_code(source)
            matches.append((code, ChannelGap(zero + gap.start, zero + gap.end, gap.kind, recording, gap.signature)))
    return matches


def _summarise_channel(rows: Rows, gaps: list[ChannelGap], selection: PictureFilter) -> _Channel:
    starts, ends, filmed = rows["time"], rows["time"] + compute_durations(rows), rows["recording"] != 0
    limits = _get_time_bounds(selection)
    spans = np.column_stack([starts, ends])[filmed]
    gaps = drop_slides(gaps, spans)
    # A gap is taken only from its own recording, since another recorder may have had the picture at that time.
    dead: dict[int, list[tuple[float, float]]] = defaultdict(list)
    for gap in gaps:
        dead[gap.recording].append((gap.start, gap.end))
    order = np.argsort(rows["recording"][filmed], kind="stable")
    codes, firsts = np.unique(rows["recording"][filmed][order], return_index=True)
    alive = [
        _subtract_spans(_merge_spans(channel_rows), _merge_spans(np.array(dead[code])))
        if code in dead
        else channel_rows
        for code, channel_rows in zip(codes.tolist(), np.split(spans[order], firsts[1:]), strict=False)
    ]
    held, covered = (
        join_intervals(starts, ends, MIN_GAP_SECONDS),
        _merge_spans(np.concatenate([spans[:0], *alive]), MIN_GAP_SECONDS),
    )
    return _Channel(
        np.sort(starts), _clip_spans(held, *limits), _clip_spans(covered, *limits), [gap[:3] for gap in gaps]
    )


def _build_holding(
    day: date, name: str | None, channel: _Channel, selection: PictureFilter, zone: ZoneInfo, min_hours: float | None
) -> Holding:
    """A picture counts on the day when it begins, and a stretch that passes midnight is cut there."""
    midnight, next_midnight = (datetime.combine(entry, time(), zone).timestamp() for entry in (day, day + timedelta(1)))
    first, last = (float(np.clip(limit, midnight, next_midnight)) for limit in _get_time_bounds(selection))
    held, covered, now = _clip_spans(channel.held, first, last), _clip_spans(channel.covered, first, last), clock.time()
    seconds, pictures = (
        float(np.diff(covered).sum()),
        int(np.diff(np.searchsorted(channel.starts, [midnight, last]))[0]),
    )
    gaps = [gap for gap in channel.gaps if gap[0] < last and gap[1] > first]
    watched = _merge_spans(np.array([gap[:2] for gap in gaps]).reshape(-1, 2).clip(first, last))
    if min_hours is not None:
        watched = np.array([[first, max(first, min(last, now))]])
    elif len(covered):
        watched = _merge_spans(np.r_[watched, [[covered[0, 0], covered[-1, 1]]]])
    is_short = False
    if min_hours is not None:
        # Of a day that the dates cut too short for the hours, the same share is wanted.
        wanted = 3600 * min_hours * (1 if 3600 * min_hours <= last - first else (last - first) / _DAY_SECONDS)
        still_to_come = max(0.0, last - max(now, first))
        has_any = bool(seconds or (pictures and not np.diff(held).sum()))  # Photos alone take no time.
        is_silent = not has_any and not (still_to_come and len(channel.covered))
        is_short = is_silent or seconds + still_to_come < wanted - MIN_GAP_SECONDS * (wanted > 3600)
    return Holding(
        day=day.isoformat(),
        channel=name,
        pictures=pictures,
        seconds=round(seconds, 3),
        gaps=max(len(covered) - 1, 0),
        stretches=[
            (_convert_to_datetime(start, zone), _convert_to_datetime(end, zone)) for start, end in held.tolist()
        ],
        outages=list(_iterate_outages(_subtract_spans(watched, covered), gaps, zone)),
        short=is_short,
    )


def _iterate_outages(missing: Spans, gaps: list[tuple[float, float, str]], zone: ZoneInfo) -> Iterator[Outage]:
    """Each stretch that is lacking, cut where its cause changes."""
    for first, last in missing[np.diff(missing)[:, 0] > MIN_GAP_SECONDS].tolist():
        pieces: list[tuple[float, str]] = []
        reached = first
        for start, end, kind in sorted(gap for gap in gaps if gap[0] < last and gap[1] > first):
            if start > reached + MIN_GAP_SECONDS:
                pieces.append((reached, "not recorded"))
                reached = start
            if end > reached and not (pieces and pieces[-1][1] == kind):
                pieces.append((reached, kind))
            reached = max(reached, end)
        if reached < last - MIN_GAP_SECONDS:
            pieces.append((reached, "not recorded"))
        for (start, cause), end in zip(pieces, [*(start for start, _ in pieces[1:]), last], strict=False):
            yield Outage(_convert_to_datetime(start, zone), _convert_to_datetime(end, zone), cause)


def _get_covered_days(covered: Spans, zone: ZoneInfo) -> set[date]:
    return {day for first, last in covered.tolist() for day in _iterate_days(first, max(first, last - 1e-3), zone)}


def _get_expected_days(selection: PictureFilter, covered: set[date], zone: ZoneInfo) -> list[date]:
    """The days on which an expected channel should have something. With only a first date they run until today."""
    noons = [datetime.combine(day, time(12), zone).timestamp() for day in covered]
    first = min(noons, default=None) if selection.since is None else selection.since
    if selection.until is not None:
        last = selection.until - 1e-3
    elif selection.since is not None:
        last = max(clock.time(), selection.since)
    else:
        last = max(noons, default=0.0)
    if first is not None and last - first > _MAX_EXPECTED_DAYS * _DAY_SECONDS:
        raise UsageError(f"Channels can be expected on at most {_MAX_EXPECTED_DAYS:,} days; give nearer dates.")
    return [] if first is None else list(_iterate_days(first, last, zone))


def _iterate_days(first: float, last: float, zone: ZoneInfo) -> Iterator[date]:
    return map(
        date.fromordinal,
        range(_convert_to_datetime(first, zone).toordinal(), _convert_to_datetime(last, zone).toordinal() + 1),
    )


def _get_time_bounds(selection: PictureFilter) -> tuple[float, float]:
    return (
        -np.inf if selection.since is None else selection.since,
        np.inf if selection.until is None else selection.until,
    )


def _clip_spans(intervals: Spans, since: float, until: float) -> Spans:
    starts, ends = intervals.T
    return intervals[(starts < until) & ((starts >= since) | (ends > since))].clip(since, until)


def _subtract_spans(intervals: Spans, excluded: Spans) -> Spans:
    """What is left of stretches once others are taken out. Both are in order, and neither overlaps itself."""
    edges = np.unique(np.r_[intervals.ravel(), excluded.ravel()])
    middles = (edges[:-1] + edges[1:]) / 2
    inside, gone = (np.searchsorted(spans.ravel(), middles) % 2 == 1 for spans in (intervals, excluded))
    return join_intervals(edges[:-1][inside & ~gone], edges[1:][inside & ~gone], 0)


def _convert_to_datetime(seconds: float, zone: ZoneInfo) -> datetime:
    known = to_datetime(seconds, zone)
    assert known is not None
    return known
