"""The search report: the query, the coverage, the totals, and every appearance in chronological order."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np

from smallobjdb.analytics.holdings import join_intervals
from smallobjdb.analytics.records import Instance, Object
from smallobjdb.api import Archive
from smallobjdb.api.clips import Airing, Repeat
from smallobjdb.api.context import Filters, Image
from smallobjdb.api.scenes import MIN_CONFIDENCE
from smallobjdb.api.search import DEFAULT_LIMIT
from smallobjdb.arguments import PageRange
from smallobjdb.boxes import Box
from smallobjdb.errors import Error, NotFoundError
from smallobjdb.exports import findings
from smallobjdb.exports.artwork import read_artwork
from smallobjdb.exports.coverage import compute_coverage
from smallobjdb.exports.findings import Finding, Findings, get_time_sort_key
from smallobjdb.exports.rendering import format_count, format_offset, render_template
from smallobjdb.exports.timeline_charts import TimelineAxis
from smallobjdb.media.drawing import encode_data_url
from smallobjdb.records import Hit, PictureLocation
from smallobjdb.threads import parallel_map

_MAX_CROPS = 500  # All rows are listed, but more crops per section make the file too large to open.
_CROP_SIDE, _QUERY_IMAGE_SIDE = 160, 720


@dataclass(frozen=True)
class CompletedSearch:
    """The arguments of a call to `Archive.query` or `Archive.similar`, with its rows."""

    hits: Sequence[PictureLocation]
    image: Image | None = None
    box: Box | None = None
    at: float | None = None
    picture: int | None = None
    object: int | None = None
    limit: int | None = None
    offset: int = 0
    min_confidence: float | None = None


@dataclass(frozen=True)
class ReportSection:
    """One section of the report: a subject, how it was searched for, and its rows."""

    results: Findings
    description: str
    """The query and its thresholds, in full sentences."""
    image_url: str | None
    """The query image, as a data URL."""
    noun: str = "appearance"
    is_truncated: bool = False
    mean_screen_fractions: dict[str | None, float] = field(default_factory=dict)
    """Mean fraction of the screen, by channel. Only objects have the per-frame boxes that this needs."""


@dataclass(frozen=True)
class _AppearanceTotals:
    count: int
    seconds: float
    first: datetime | None
    last: datetime | None


def build_search_section(archive: Archive, search: CompletedSearch, kind: type[PictureLocation] = Hit) -> ReportSection:
    picture, box = search.picture, search.box
    if search.object is not None:
        object = archive.object(search.object)
        picture, box, title = object.picture, object.box, object.name or f"Object {object.id}"
        description = f"A search for the exemplars of object {object.id}."
    else:
        is_file = isinstance(search.image, (str, Path))
        title = Path(str(search.image)).name if is_file else "The query" if picture is None else f"Picture {picture}"
        source = title if is_file else "a given picture" if picture is None else f"stored picture {picture}"
        region_text = "the whole" if box is None else f"the box {','.join(f'{value:g}' for value in box)}"
        at_text = "" if search.at is None else f" at {format_offset(search.at)}"
        description = f"A search for {region_text if issubclass(kind, Hit) else 'the scene'} of {source}{at_text}."
    image_url = None
    if picture is not None or search.image is not None:
        image_url = encode_data_url(
            archive.outline(search.image, at=search.at, picture=picture, box=box, side=_QUERY_IMAGE_SIDE)
        )
    results = findings.collect_search_findings(archive, title, kind, search.hits)
    is_truncated = search.offset > 0 or len(search.hits) == search.limit
    description += f" {_describe_threshold(search.min_confidence)}"
    return ReportSection(results, description, image_url, "hit", is_truncated)


def build_object_section(archive: Archive, object: Object, rows: Sequence[Instance], **selection: Any) -> ReportSection:
    """Build an object's section. `selection` is the filters and thresholds with which `rows` was listed."""
    watch_status = f"watched with {format_count(object.designs, 'design')}" if object.watched else "not watched"
    description = f"Object {object.id}, which is {watch_status}."
    if object.name is None and object.suggested_name:
        description += f" Its suggested name, read by machine, is “{object.suggested_name}”."
    confirmed_count = sum(row.origin == "confirmed" for row in rows)
    rejected_count = len(archive.instances(object.id, rejected=True, **selection))
    description += f" A user has confirmed {confirmed_count:,} of these rows,"
    description += f" and {rejected_count:,} more are rejected and left out."
    image_url = None
    if object.picture is not None:
        image_url = encode_data_url(archive.outline(picture=object.picture, box=object.box, side=_QUERY_IMAGE_SIDE))
    elif (artwork := read_artwork(archive, object.id)) is not None:
        image_url = encode_data_url(artwork)
    is_clip = object.watched and object.kind == "scene"
    fractions = {total.channel: total.mean_share for total in archive.timeline(object.id, by="channel", **selection)}
    results = findings.collect_object_findings(archive, [object], rows)
    noun = "airing" if is_clip else "appearance"
    return ReportSection(results, description, image_url, noun, mean_screen_fractions=fractions)


def build_clip_section(
    archive: Archive, clip: Path, name: str, rows: Sequence[Airing], min_confidence: float | None = None
) -> ReportSection:
    midpoint = (rows[0].clip_start + rows[0].clip_end) / 2 if rows else 0.5
    image_url = encode_data_url(archive.outline(clip, at=midpoint, side=_QUERY_IMAGE_SIDE))
    description = f"A search for the clip {name}, whole or cut down. {_describe_threshold(min_confidence)}"
    return ReportSection(
        findings.collect_search_findings(archive, name, Airing, rows), description, image_url, "airing"
    )


def render_repeats_report(
    archive: Archive, rows: Sequence[Repeat], filters: Filters, limit: int = DEFAULT_LIMIT
) -> str:
    groups = defaultdict(list)
    for row in rows:
        groups[row.repeat].append(row)
    answers = [
        ReportSection(
            findings.collect_repeat_findings(archive, airings),
            f"Footage that the store holds {airings[0].airings:,} times, found with no query.",
            _render_crop_url(archive, airings[0].picture, None, _QUERY_IMAGE_SIDE, None),
            "airing",
        )
        for airings in PageRange(limit).paginate(groups.values())
    ]
    note = f"These are the {limit:,} most aired of {len(groups):,} repeats." if len(groups) > limit else None
    return render_search_report(archive, answers, filters, note)


def render_search_report(
    archive: Archive, answers: Sequence[ReportSection], filters: Filters, note: str | None = None
) -> str:
    coverage = compute_coverage(archive, filters)
    axis = TimelineAxis(coverage.holdings)
    sections = [_build_section(archive, answer, axis) for answer in answers]
    return render_template("answers.html", archive, coverage=coverage, sections=sections, note=note)


def _build_section(archive: Archive, answer: ReportSection, axis: TimelineAxis) -> dict[str, Any]:
    rows, by_channel = (
        sorted(answer.results.rows, key=lambda finding: get_time_sort_key(finding.row)),
        defaultdict(list),
    )
    for finding in rows:
        by_channel[finding.row.channel].append(finding)
    crops = parallel_map(
        lambda finding: _render_crop_url(archive, finding.row.picture, finding.box, _CROP_SIDE, 3 / 2),
        rows[:_MAX_CROPS],
    )
    return {
        "answer": answer,
        "description": answer.description,
        "screen_fractions": answer.mean_screen_fractions,
        "title": answer.results.subjects[0].label,
        "rows": [(finding, Path(finding.row.path).name, _get_end_time(finding)) for finding in rows],
        "crops": list(crops),
        "total": _compute_totals(rows),
        "channels": {
            name: _compute_totals(by_channel[name]) for name in sorted(by_channel, key=lambda name: name or "")
        },
        "timeline": axis.build_timeline(finding.row for finding in rows),
    }


def _compute_totals(rows: list[Finding]) -> _AppearanceTotals:
    """Total chronologically sorted `rows`. Overlapping time ranges count once towards `seconds`."""
    spans = defaultdict(list)
    for finding in rows:
        row = finding.row
        if finding.duration:
            # `start` is relative to a file, so the dated files of one recording are compared by their times.
            is_dated_part = row.time is not None and row.recording is not None
            video = row.path if finding.picture.kind == "video" and not is_dated_part else None
            start = row.time.timestamp() if row.time and is_dated_part else row.start or 0
            spans[video, row.channel, row.recording].append((start, start + finding.duration))
    seconds = 0.0
    for recording_spans in spans.values():
        starts, ends = np.array(recording_spans, np.float64).T
        seconds += float(np.diff(join_intervals(starts, ends, 0)).sum())
    last = max(filter(None, map(_get_end_time, rows)), key=datetime.timestamp, default=None)
    return _AppearanceTotals(len(rows), seconds, rows[0].row.time if rows else None, last)


def _get_end_time(finding: Finding) -> datetime | None:
    """Add the duration in UTC, because a DST transition may fall within the appearance."""
    time = finding.row.time
    return time and (time.astimezone(UTC) + timedelta(seconds=finding.duration or 0)).astimezone(time.tzinfo)


def _render_crop_url(
    archive: Archive, picture: int, box: Box | None, side: int, aspect_ratio: float | None
) -> str | None:
    try:
        return encode_data_url(
            archive.crop(picture, box, shape=aspect_ratio, side=side, seek=archive.settings.scenes_only)
        )
    except Error as error:
        if type(error) not in (Error, NotFoundError):
            raise
        return None  # A scenes-only store has no pixels if the original file is missing.


def _describe_threshold(min_confidence: float | None) -> str:
    return f"Rows have a confidence of at least {MIN_CONFIDENCE if min_confidence is None else min_confidence:g}."
