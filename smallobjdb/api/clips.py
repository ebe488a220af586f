"""Clip search: `airings` and `repeats`."""

import os
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Unpack, cast

import numpy as np

from smallobjdb.analytics.locations import build_spans, round_box
from smallobjdb.api.context import (
    ArchiveContext,
    Filters,
    PathLike,
    operation,
    require_file,
    resolve_path,
    validate_limits,
)
from smallobjdb.api.results import Results
from smallobjdb.arguments import PageRange
from smallobjdb.boxes import Box
from smallobjdb.errors import UsageError
from smallobjdb.items import EncodedContent
from smallobjdb.records import PictureLocation
from smallobjdb.shards.view import View
from smallobjdb.storage.filters import PictureFilter

if TYPE_CHECKING:
    from smallobjdb.index.clips.repeats import RepeatAiring, RepeatedFootage
    from smallobjdb.search.clips.airings import AiringMatch

MIN_REPEAT_SECONDS = 3.0
_MAX_TIME_ERROR = 0.1  # An airing that starts this close to the end of a file is attributed to the next file.


@dataclass(frozen=True)
class Airing(PictureLocation):
    """One continuous showing of a clip, whole or in part."""

    clip_start: float
    """Its start offset in the clip's file, in seconds."""
    clip_end: float
    share: float
    """The fraction of the clip that was shown. A shortened edit may skip parts between `clip_start` and `clip_end`."""
    confidence: float
    """The probability that this row is a true match."""
    box: Box
    """The clip's area: the whole frame, an inset, or the area between letterbox bars."""


@dataclass(frozen=True)
class Repeat(PictureLocation):
    """One airing of footage that is shown more than once."""

    repeat: int
    """The id of the footage, which is stable across ingests and removals."""
    airings: int
    """The number of its airings in the store."""
    confidence: float
    """The probability that this row is a true match."""


@operation("airings")
def list_airings(
    context: ArchiveContext,
    clip: EncodedContent,
    *,
    start: float | None = None,
    end: float | None = None,
    min_confidence: float = 0.5,
    limit: int | None = None,
    offset: int = 0,
    **filters: Unpack[Filters],
) -> Results[Airing]:
    """Find every airing of a video file, or of its part from `start` to `end` seconds, in time order.

    `clip` is a path, bytes or an open file. The path of an ingested file need not exist any more.
    """
    from smallobjdb.search.clips.airings import find_airings
    from smallobjdb.search.clips.clip import read_clip, read_stored_clip

    page, selection = PageRange(limit, offset), context.parse_filters(filters)
    validate_limits(None, min_confidence)
    path = Path(resolve_path(cast(PathLike, clip)))  # `operation` has copied any other content to a file.
    with context.shards.read() as view:
        stored = () if os.path.exists(path) else view.map_shards(read_stored_clip, path, start, end)  # noqa: PTH110
        if not any(stored):
            require_file(path)
        query, rows = next(filter(None, stored), None) or read_clip(path, start, end), []
        for match in find_airings(view, query, selection, min_confidence=min_confidence):
            if located := _locate_airing(view, match, selection):
                rows.append(_build_airing(match, *located))
        return Results(page.paginate(sorted(rows, key=_get_time_key)), Airing, view)


@operation("repeats")
def list_repeats(
    context: ArchiveContext,
    *,
    min_seconds: float = MIN_REPEAT_SECONDS,
    repeat: int | None = None,
    limit: int | None = None,
    offset: int = 0,
    **filters: Unpack[Filters],
) -> Results[Repeat]:
    """List each airing of all footage that is shown more than once, or of one `repeat`. The most aired come first.

    A repeat is omitted unless two of its airings last `min_seconds`.
    """
    from smallobjdb.index.clips.repeats import find_repeats

    page, selection = PageRange(limit, offset), context.parse_filters(filters)
    if not min_seconds >= 0:
        raise UsageError(f"min_seconds must be at least 0, got {min_seconds}.")
    with context.shards.read() as view:
        selected_footage = [
            footage for footage in find_repeats(view, None, min_seconds) if repeat in (None, footage.id)
        ]
        selected_footage.sort(key=lambda footage: -len(footage.airings))
        return Results(
            page.paginate(row for footage in selected_footage for row in _build_repeat_rows(view, footage, selection)),
            Repeat,
            view,
        )


def _get_time_key(location: PictureLocation) -> tuple[float, str, str, float]:
    """Recordings with no date come last."""
    return (
        location.time.timestamp() if location.time else float("inf"),
        location.recording or "",
        location.path,
        location.start or 0,
    )


def _locate_airing(
    view: View, airing: AiringMatch | RepeatAiring, selection: PictureFilter
) -> tuple[PictureLocation, float] | None:
    """Return the airing's location, clipped to the selected time range, and the seconds clipped from its start.

    `start` and `end` count from the start of the file of that location. None if no picture is selected.
    """
    from smallobjdb.index.clips.timelines import gather_timeline_rows

    pictures = airing.pictures[view.match_pictures(airing.pictures, selection)]
    if not len(pictures):
        return None
    rows, duration = gather_timeline_rows(view, pictures), airing.end - airing.start
    timestamp = float(rows["time"][0] - rows["start"][0]) + airing.start
    first, last = selection.clip_span(timestamp, duration) if selection.has_time_range else (0, duration)
    # Prefer a picture that starts during the airing, since it shows the footage, but only in the airing's first file.
    files = view.pictures[pictures]["recording"]
    first_file = files[np.argmax(rows["end"] > airing.start + first + _MAX_TIME_ERROR)]
    indices = np.flatnonzero(files == first_file)
    index = indices[min(int(np.searchsorted(rows["start"][indices], airing.start + first - 1e-3)), len(indices) - 1)]
    spans = build_spans(view, pictures[[index]], selection=selection)
    if not spans or last <= first:
        return None
    offset = float(rows["start"][index] - view.pictures[int(pictures[index])]["start"])
    location, start = spans[0].place, round(max(airing.start + first - offset, 0), 3)
    time = location.time and location.time + timedelta(seconds=round(start - (location.start or 0), 3))
    return replace(location, time=time, start=start, end=round(airing.start + last - offset, 3)), first


def _build_repeat_rows(view: View, footage: RepeatedFootage, selection: PictureFilter) -> list[Repeat]:
    rows = [
        Repeat(
            **vars(located[0]), repeat=footage.id, airings=len(footage.airings), confidence=round(airing.confidence, 6)
        )
        for airing in footage.airings
        if (located := _locate_airing(view, airing, selection))
    ]
    return sorted(rows, key=_get_time_key)


def _build_airing(airing: AiringMatch, location: PictureLocation, skipped_seconds: float) -> Airing:
    assert location.start is not None and location.end is not None
    duration, full_duration = location.end - location.start, airing.end - airing.start
    return Airing(
        **vars(location),
        clip_start=round(max(airing.clip_start + skipped_seconds, 0), 3),
        clip_end=round(airing.clip_end - (full_duration - skipped_seconds - duration), 3),
        share=round(airing.share * duration / full_duration, 3),
        confidence=round(airing.confidence, 6),
        box=round_box(airing.box),
    )
