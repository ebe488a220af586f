"""Map picture ids to locations: file, channel, time and span."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from smallobjdb.boxes import Box
from smallobjdb.index.clips.timelines import gather_timeline_rows, group_timeline_appearances
from smallobjdb.records import Hit, PictureLocation, to_datetime
from smallobjdb.shards.view import View
from smallobjdb.storage import sources
from smallobjdb.storage.filters import PictureFilter
from smallobjdb.storage.ids import to_local_id
from smallobjdb.storage.snapshot import Snapshot

_MIN_JOINED_CONFIDENCE = 0.5  # a less sure instance would falsely lengthen the span of a sure one


@dataclass(frozen=True)
class Span:
    """A row's place, and which of the instances that were given it stands for."""

    place: PictureLocation
    members: list[int]
    """Their indices, in the order of time."""


def build_spans(
    view: View,
    pictures: ArrayLike,
    boxes: Sequence[Box] | None = None,
    confidences: Sequence[float] | None = None,
    *,
    selection: PictureFilter | None = None,
    each_picture: bool = False,
) -> list[Span]:
    """One span for each appearance, or for each frame file or kept frame, in the order of their least index.

    The pictures must be alive and selected. Spans are cut to the selection's dates. One that continues into a later
    file of its recording has times from the start of its first file.
    """
    ids = np.asarray(pictures, np.int64)
    if each_picture:
        return [
            Span(location, [index])
            for index, picture_locations in enumerate(_locate_pictures(view, ids, selection))
            for location in picture_locations
        ]
    likely = np.ones(len(ids), bool) if confidences is None else np.asarray(confidences) >= _MIN_JOINED_CONFIDENCE
    groups = []
    for subset in (np.flatnonzero(likely), np.flatnonzero(~likely)):
        subset_boxes = None if boxes is None else [boxes[index] for index in subset.tolist()]
        groups += [subset[group].tolist() for group in group_timeline_appearances(view, ids[subset], subset_boxes)]
    groups.sort(key=min)
    ends = np.unique([ids[group[end]] for group in groups for end in (0, -1)]).astype(np.int64)
    locations = dict(zip(ends.tolist(), _locate_pictures(view, ends, selection), strict=True))
    file_offsets = gather_timeline_rows(view, ends)["start"] - view.pictures[ends]["start"]
    offsets = dict(zip(ends.tolist(), file_offsets.tolist(), strict=True))
    spans = []
    for group in groups:
        first, last = locations[int(ids[group[0]])], locations[int(ids[group[-1]])]
        if first or last:
            location, end = (first or last)[0], (last or first)[-1].end
            if end is not None and first and last and len(group) > 1:
                end = round(end + offsets[last[-1].picture] - offsets[location.picture], 3)
            spans.append(
                Span(location if end == location.end else PictureLocation(**{**vars(location), "end": end}), group)
            )
    return spans


def build_hit(view: View, location: PictureLocation, box: Box, confidence: float) -> Hit:
    width, height = view.pictures[location.picture][["width", "height"]].tolist()
    duration = None if location.start is None or location.end is None else round(location.end - location.start, 3)
    return Hit(
        **vars(location),
        box=round_box(box),
        confidence=round(float(confidence), 6),
        duration=duration,
        width=width,
        height=height,
    )


def round_box(box: Sequence[float]) -> Box:
    """To a tenth of a pixel, by its edges, so that a box that ends at the picture's edge still does."""
    x, y, right, bottom = (round(float(edge), 1) for edge in (box[0], box[1], box[0] + box[2], box[1] + box[3]))
    return x, y, round(right - x, 1), round(bottom - y, 1)


def _locate_pictures(view: View, pictures: ArrayLike, selection: PictureFilter | None) -> list[list[PictureLocation]]:
    return view.map_pictures(locate_picture, pictures, selection)


def locate_picture(snapshot: Snapshot, picture: int, selection: PictureFilter | None = None) -> list[PictureLocation]:
    """One place, or one for each selected frame file that the picture stands for."""
    row, zone = snapshot.rows.get_rows(to_local_id(picture)), snapshot.settings.zone
    source = snapshot.get_source(int(row["source"]))
    if source.kind == "frame":
        return [
            PictureLocation(
                f.path,
                picture,
                f.channel,
                to_datetime(f.time, zone),
                _round_to_milliseconds(f.start),
                _round_to_milliseconds(f.end),
                f.recording,
                f.meta,
            )
            for f in sources.list_frame_files(snapshot, to_local_id(picture))
            if not selection or selection.match_instant(f.channel, f.time, f.meta)
        ]
    time, start, end = float(row["time"]), float(row["start"]), float(row["end"])
    if selection and selection.has_time_range and source.kind == "video":
        first, last = selection.clip_span(time, end - start)
        time, start, end = time + first, start + first, start + last
    channel, recording = source.get_labels(int(row["recording"]))
    return [
        PictureLocation(
            source.path,
            picture,
            channel,
            to_datetime(time, zone),
            _round_to_milliseconds(start),
            _round_to_milliseconds(end),
            recording,
            dict(source.meta),
        )
    ]


def _round_to_milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None or math.isnan(seconds) else round(seconds, 3)
