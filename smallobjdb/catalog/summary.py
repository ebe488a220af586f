"""Instance statistics for an object: counts, times, channels and the paper's event score.

A `Subtotal` covers one block of pictures and an `ObjectSummary` sums them, so an ingest or removal recounts only the
changed blocks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray

from smallobjdb.catalog.instances import Instances
from smallobjdb.index.clips.timelines import convert_to_timeline_rows, group_timeline_appearances
from smallobjdb.shards.view import View
from smallobjdb.storage.filters import PictureFilter
from smallobjdb.storage.pictures import Rows, compute_durations
from smallobjdb.storage.schema import Schema
from smallobjdb.storage.snapshot import Snapshot
from smallobjdb.tracking.appearances import MAX_GAP_SECONDS
from smallobjdb.tracking.independence import count_possible_occurrences, select_independent

_QUARTER_HOUR = 900  # Midnight falls on a multiple of this many seconds in every time zone.


@dataclass(frozen=True, kw_only=True)
class ObjectSummary:
    instances: int = 0
    appearances: int = 0
    occurrences: int = 0
    """Instances that are independent of each other."""
    seconds: float = 0.0
    features: int = 0
    """The feature count of its instances' pictures. Times the cover, this is the sum in equation 1."""
    channels: Sequence[int] = ()
    """Their codes."""
    days: int = 0
    first: float | None = None
    last: float | None = None
    area: float = 0.0
    """The median instance's area, as a fraction of its picture."""
    confidence: float = 0.0
    """The mean over its instances."""
    picture: int | None = None
    """With `box`, its best crop."""
    box: Sequence[float] | None = None

    @property
    def event_score(self) -> float:
        """Equation 22, over appearances."""
        return max(len(self.channels), 1) * self.appearances / self.days if self.days else 0.0


@dataclass(frozen=True, kw_only=True)
class Subtotal:
    instances: int
    appearances: int
    scenes: list[int]
    """The scene label of each independent occurrence."""
    seconds: float
    features: int
    channels: list[int]
    days: list[int]
    """Their ordinals."""
    times: list[float]
    """The first and the last, or nothing if none is known."""
    area: float
    confidence: float
    ends: list[tuple[int, float, int, float, int]]
    """Per recording: its timeline code, the first start and its instance count, the last end and its instance count."""


SUMMARY = Schema(
    ObjectSummary,
    "instances appearances occurrences seconds features channels days first last area confidence picture box",
)
SUBTOTAL = Schema(Subtotal, "instances appearances scenes seconds features channels days times area confidence ends")


def gather_instance_rows(view: View, instance_rows: Instances, selection: PictureFilter | None = None) -> Rows:
    """Each instance's picture row, with the span for which the instance is shown within the selection's dates."""
    rows: Rows = view.pictures[instance_rows["picture"]]
    first, last = instance_rows["span"].astype(np.float64).T
    first, last = np.nan_to_num(first), np.where(np.isnan(last), compute_durations(rows), last)
    if selection and selection.since is not None:
        first = np.fmax(first, selection.since - rows["time"])
    if selection and selection.until is not None:
        last = np.fmin(last, selection.until - rows["time"])
    rows["time"], rows["end"] = rows["time"] + first, rows["start"] + np.maximum(first, last)
    rows["start"] += first
    return rows


def compute_area_fractions(instance_rows: Instances, rows: Rows) -> NDArray[np.float64]:
    """Return each instance's area as a fraction of its picture."""
    return np.asarray(instance_rows["box"][:, 2:].prod(axis=1, dtype=np.float64) / rows["width"] / rows["height"])


def is_airing(instance_rows: Instances) -> bool:
    """Whether these are the airings of a clip. Each is an appearance by itself, even if the next follows at once."""
    return not np.isnan(instance_rows["span"]).all()


def compute_subtotal(view: View, instance_rows: Instances, selection: PictureFilter | None = None) -> Subtotal:
    """Count one or more instances, whose pictures must be alive and selected."""
    pictures, rows = instance_rows["picture"], gather_instance_rows(view, instance_rows, selection)
    dated, is_clip = rows[~np.isnan(rows["time"])], is_airing(instance_rows)
    return Subtotal(
        instances=len(instance_rows),
        appearances=len(instance_rows if is_clip else group_timeline_appearances(view, pictures)),
        scenes=instance_rows["scene"][select_independent(rows, instance_rows["scene"], pictures)].tolist(),
        seconds=float(compute_durations(rows if is_clip else rows[np.unique(pictures, return_index=True)[1]]).sum()),
        features=int(rows["features"].sum()),
        channels=[code for code in np.unique(rows["channel"]).tolist() if code],
        days=np.unique(_compute_day_ordinals(dated["time"], view.settings.zone)).tolist(),
        times=[float(dated["time"].min()), float((dated["time"] + compute_durations(dated)).max())]
        if len(dated)
        else [],
        area=float(np.median(compute_area_fractions(instance_rows, rows))),
        confidence=float(instance_rows["confidence"].mean()),
        ends=[] if is_clip else _compute_recording_ends(convert_to_timeline_rows(view, pictures, rows)),
    )


def _compute_recording_ends(rows: Rows) -> list[tuple[int, float, int, float, int]]:
    ends = []
    for recording in np.unique(rows["recording"][rows["recording"] != 0]).tolist():
        recording_rows = rows[rows["recording"] == recording]
        start, end = float(recording_rows["start"].min()), float(recording_rows["end"].max())
        ends.append(
            (
                recording,
                start,
                int((recording_rows["start"] == start).sum()),
                end,
                int((recording_rows["end"] == end).sum()),
            )
        )
    return ends


def _compute_day_ordinals(times: NDArray[np.float64], zone: ZoneInfo) -> NDArray[np.int64]:
    steps = np.unique(times // _QUARTER_HOUR).tolist()
    return np.array([datetime.fromtimestamp(step * _QUARTER_HOUR, zone).toordinal() for step in steps], np.int64)


def sum_subtotals(parts: Sequence[Subtotal], best: Instances) -> ObjectSummary:
    """Sum the subtotals `parts`. The first row of `best` becomes the best crop."""
    if not parts:
        return ObjectSummary()
    counts, times = [part.instances for part in parts], [time for part in parts for time in part.times]
    # An appearance that runs from one block into the next has been counted in both.
    continued = sum(
        min(a[4], b[2])
        for a, b in pairwise(sorted(tuple(end) for part in parts for end in part.ends))
        if a[0] == b[0] and abs(b[1] - a[3]) < MAX_GAP_SECONDS
    )
    areas = sorted((part.area, part.instances) for part in parts)
    return ObjectSummary(
        instances=sum(counts),
        appearances=sum(part.appearances for part in parts) - int(continued),
        occurrences=len({scene for part in parts for scene in part.scenes}),
        seconds=sum(part.seconds for part in parts),
        features=sum(part.features for part in parts),
        channels=sorted({code for part in parts for code in part.channels}),
        days=len({day for part in parts for day in part.days}),
        first=min(times, default=None),
        last=max(times, default=None),
        area=areas[int(np.searchsorted(np.cumsum([count for _, count in areas]), sum(counts) / 2))][0],
        confidence=sum(part.confidence * part.instances for part in parts) / sum(counts),
        picture=int(best["picture"][0]) if len(best) else None,
        box=best["box"][0].tolist() if len(best) else None,
    )


def get_possible_occurrence_count(snapshot: Snapshot) -> int:
    """The denominator of frequency, for one store."""
    return snapshot.cache.get_or_compute(
        "possible occurrences", lambda: count_possible_occurrences(snapshot.rows.load_all())
    )
