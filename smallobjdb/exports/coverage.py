"""Search coverage: each channel's recordings and photos within the filters, and the gaps between them."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise

from smallobjdb.analytics.holdings import MIN_GAP_SECONDS, Holding, Outage
from smallobjdb.api import Archive
from smallobjdb.api.context import Filters
from smallobjdb.records import to_datetime

_NOT_RECORDED = "not recorded"


@dataclass(frozen=True)
class ChannelCoverage:
    channel: str | None
    pictures: int
    undated: int
    seconds: float
    first: datetime | None
    last: datetime | None
    gaps: list[Outage]
    """Empty for photos, which have no expected schedule."""
    failures: int
    """The number of unreadable files."""


@dataclass(frozen=True)
class SearchCoverage:
    holdings: list[Holding]
    channels: list[ChannelCoverage]
    zone: str
    since: datetime | None
    until: datetime | None
    requested_channels: tuple[str, ...]
    where: list[str]
    excluded_undated_count: int
    """The number of undated pictures that the time filter excludes."""

    @property
    def pictures(self) -> int:
        return sum(channel.pictures for channel in self.channels)


def compute_coverage(archive: Archive, filters: Filters) -> SearchCoverage:
    """Find gaps within the requested time range, which defaults to that of the recordings."""
    selection, zone = archive.context.parse_filters(filters, quiet=True), archive.settings.zone
    holdings, by_channel = archive.holdings(**filters), defaultdict(list)
    for holding in holdings:
        by_channel[holding.channel].append(holding)
    since, until = to_datetime(selection.since, zone), to_datetime(selection.until, zone)
    recorded = [
        time for holding in holdings if holding.seconds for time_range in holding.stretches for time in time_range
    ]
    period = since or min(recorded, default=None), until or max(recorded, default=None)
    # Include channels with no pictures in the time range, so that a reader does not assume they were searched.
    names = {*by_channel, *(selection.channels or (archive.channels() if selection.has_time_range else ()))}
    undated = archive.holdings(**(filters | {"since": None, "until": None})) if selection.has_time_range else []
    return SearchCoverage(
        holdings=holdings,
        channels=[
            _compute_channel_coverage(name, by_channel[name], *period)
            for name in sorted(names, key=lambda name: name or "")
        ],
        zone=zone.key,
        since=since,
        until=until,
        requested_channels=selection.channels,
        where=[f"{name}={' or '.join(values)}" for name, values in selection.where],
        excluded_undated_count=sum(holding.pictures for holding in undated if holding.day is None),
    )


def _compute_channel_coverage(
    name: str | None, days: list[Holding], since: datetime | None, until: datetime | None
) -> ChannelCoverage:
    time_ranges = [time_range for day in days for time_range in day.stretches]
    gaps = [outage for day in days for outage in day.outages if outage.cause != _NOT_RECORDED]
    recorded = [(first, last) for first, last in time_ranges if last > first]
    if recorded and since and until:
        # A gap within a recording is reported once, with its specific cause.
        explained_ranges = sorted(
            [*recorded, *((gap.start, gap.end) for gap in gaps)], key=lambda span: span[0].timestamp()
        )
        covered_until = since
        for (_, last), (first, _) in pairwise([(since, since), *explained_ranges, (until, until)]):
            covered_until = max(covered_until, last, key=datetime.timestamp)
            if first.timestamp() - covered_until.timestamp() > MIN_GAP_SECONDS:
                gaps.append(Outage(covered_until, first, _NOT_RECORDED))
    return ChannelCoverage(
        channel=name,
        pictures=sum(day.pictures for day in days),
        undated=sum(day.pictures for day in days if day.day is None),
        seconds=sum(day.seconds for day in days),
        first=time_ranges[0][0] if time_ranges else None,
        last=time_ranges[-1][1] if time_ranges else None,
        gaps=sorted(gaps, key=lambda gap: gap.start.timestamp()),
        failures=sum(len(day.failures) for day in days),
    )
