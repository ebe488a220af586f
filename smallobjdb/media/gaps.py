"""Gaps in a recording: time ranges that are undecodable, lost, black or frozen."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from smallobjdb.media.keyframes import Thumbnail, compute_change_mask
from smallobjdb.media.stills import resize_antialiased

MIN_GAP_SECONDS = 1.5  # The previous frame covers a shorter interruption.
MIN_DEAD_AIR_SECONDS = 10.0  # Fades to black and held captions are rarely this long.
MIN_SLIDE_SECONDS = 5.0  # A still this long beside another still makes a slide show, not a freeze.
MAX_SLIDE_SECONDS = 600.0  # A still that lasts longer is a freeze even in a slide show.
MAX_TRANSITION_SECONDS = 3.0  # The longest dissolve or wipe between two slides.
MAX_KEY_FRAME_SECONDS = 11.0  # Encoders send a key frame at least every 250 frames.
MAX_BLACK_LEVEL = 32  # Limited-range black is 16, plus tape noise.
MIN_BLACK_FRACTION = 0.98  # Allows for a channel logo.
MAX_FROZEN_CELLS = 20  # Re-encoding a frozen picture may change this many thumbnail cells.
SIGNATURE_SIZE = (32, 18)
_MAX_MERGE_DISTANCE_SECONDS = 0.5

DAMAGED, LOST = "the data is damaged", "the signal was lost"


@dataclass(frozen=True)
class Gap:
    """A time range of a recording, in seconds, with no usable pictures."""

    start: float
    end: float
    kind: Literal["unread", "lost", "black", "frozen"]
    """`unread` is in the file but undecodable. `lost` was never recorded."""
    cause: str
    """A lower-case clause for messages. It is stored."""
    signature: bytes = field(default=b"", compare=False, repr=False)
    """For a frozen gap, the still's grey levels at `SIGNATURE_SIZE`."""


class GapCollector:
    """Collects the gaps of one programme in any order, and merges them."""

    def __init__(self) -> None:
        self._gaps: list[Gap] = []

    def add(self, gap: Gap) -> None:
        """Add a gap. A zero-length loss marks a splice, to which adjacent damage is attributed."""
        self._gaps.append(gap)

    def discard(self, gap: Gap) -> None:
        if gap in self._gaps:
            self._gaps.remove(gap)

    def find_first_interruption(self, after: float, before: float) -> float | None:
        """Return the start of the first unread or lost gap that overlaps (`after`, `before`), if any."""
        interruptions = (gap for gap in self._gaps if gap.kind in ("unread", "lost") and gap.start < gap.end)
        return min((gap.start for gap in interruptions if gap.start < before and gap.end > after + 0.1), default=None)

    def get_merged_gaps(self, after: float) -> list[Gap]:
        """Return the merged gaps in order, clipped to start at `after`. Damage adjacent to a loss joins that loss."""
        gaps = _merge_adjacent_gaps(self._gaps)
        interruptions = [gap for gap in gaps if gap.cause == LOST or (gap.kind == "unread" and gap.cause != DAMAGED)]
        interruptions.sort(key=lambda gap: gap.start - gap.end)
        merged = _merge_adjacent_gaps(
            [_attribute_damage(gap, interruptions) if gap.cause == DAMAGED else gap for gap in gaps]
        )
        return [
            replace(gap, start=round(max(gap.start, after), 3), end=round(gap.end, 3))
            for gap in merged
            if gap.end - max(gap.start, after) > (MIN_GAP_SECONDS if gap.kind == "lost" else 0)
        ]


def _merge_adjacent_gaps(gaps: list[Gap]) -> list[Gap]:
    merged: list[Gap] = []
    for gap in sorted(gaps, key=lambda gap: (gap.cause, gap.start)):
        if merged and merged[-1].cause == gap.cause and gap.start <= merged[-1].end + _MAX_MERGE_DISTANCE_SECONDS:
            merged[-1] = replace(merged[-1], end=max(merged[-1].end, gap.end))
        else:
            merged.append(gap)
    return sorted(merged, key=lambda gap: (gap.start, gap.end))


def _attribute_damage(damage: Gap, interruptions: list[Gap]) -> Gap:
    """Give `damage` an interruption's cause if it starts there and ends within one key frame interval."""
    for gap in interruptions:
        is_adjacent = gap.start - _MAX_MERGE_DISTANCE_SECONDS <= damage.start <= gap.end + _MAX_MERGE_DISTANCE_SECONDS
        if is_adjacent and damage.end - gap.end < MAX_KEY_FRAME_SECONDS:
            return replace(damage, kind=gap.kind, cause=gap.cause)
    return damage


class DeadAirDetector:
    """Detects black and frozen time ranges in one programme's sampled frames. Slides do not count as frozen."""

    def __init__(self, gaps: GapCollector) -> None:
        self._gaps = gaps
        self._run_thumbnail: Thumbnail = np.empty(0, np.uint8)
        self._run_start: float | None = None
        self._is_black = False
        self._sample_count = 0
        self._previous_still: Gap | None = None
        self._is_first_run = True

    def add(self, time: float, cells: Thumbnail) -> None:
        is_black = np.count_nonzero(cells <= MAX_BLACK_LEVEL) >= MIN_BLACK_FRACTION * cells.size
        is_same_kind = self._run_start is not None and is_black == self._is_black
        if is_same_kind and (
            is_black or np.count_nonzero(compute_change_mask(self._run_thumbnail, cells)) <= MAX_FROZEN_CELLS
        ):
            self._sample_count += 1
            return
        if self._run_start is not None:
            self._finish_run(self._run_start, time, is_truncated=self._is_first_run)
            self._is_first_run = False
        self._run_thumbnail, self._run_start, self._is_black, self._sample_count = cells, time, bool(is_black), 1

    def end(self, time: float) -> None:
        if self._run_start is not None:
            self._finish_run(self._run_start, time, is_truncated=True)
        self._run_start, self._previous_still, self._is_first_run = None, None, True

    def _finish_run(self, start: float, end: float, *, is_truncated: bool) -> None:
        """End a run of equal samples. One that `is_truncated` by the input's start or end may be a longer still."""
        kind: Literal["black", "frozen"] = "black" if self._is_black else "frozen"
        gap, is_gap = Gap(start, end, kind, f"the picture is {kind}"), end - start >= MIN_DEAD_AIR_SECONDS
        if not self._is_black:
            # A single sample is no evidence of a freeze, whatever the interval to the next.
            if self._sample_count == 1 or not (is_truncated or end - start >= MIN_SLIDE_SECONDS):
                return
            gap = replace(gap, signature=resize_antialiased(self._run_thumbnail, SIGNATURE_SIZE).tobytes())
            previous, self._previous_still = self._previous_still, gap
            if previous and start - previous.end <= MAX_TRANSITION_SECONDS:
                is_gap = end - start > MAX_SLIDE_SECONDS
                if previous.end - previous.start <= MAX_SLIDE_SECONDS:
                    self._gaps.discard(previous)
        if is_gap:
            self._gaps.add(gap)
