"""Writes a timeline as CMX 3600. OpenTimelineIO's adapter has one rate for all sources, no FCM lines and no limits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from opentimelineio import opentime, schema

from smallobjdb.escaping import escape_terminal_line

MAX_EVENT_COUNT = 999  # An event number has three digits.
_SMPTE_RATES = (24000 / 1001, 24, 25, 30000 / 1001, 30, 48000 / 1001, 48, 50, 60000 / 1001, 60)


@dataclass(frozen=True)
class Timebase:
    rate: float
    is_drop_frame: bool

    @classmethod
    def from_clip(cls, clip: schema.Clip) -> Timebase:
        """Use the clip's rate if SMPTE has it, else an integer rate that is a multiple or divisor of it, else 25."""
        rate = clip.source_range.start_time.rate
        smpte_rates = (smpte for smpte in _SMPTE_RATES if math.isclose(smpte, rate))
        related_rates = (related for related in (25, 30, 24) if related % rate == 0 or rate % related == 0)
        return cls(next(smpte_rates, None) or next(related_rates, 25), clip.metadata["smallobjdb"]["drop_frame"])

    @property
    def frames_per_day(self) -> int:
        """Drop-frame skips one fifteenth of a second's frame numbers in 54 minutes of each hour."""
        nominal_rate = round(self.rate)
        return 24 * (3600 * nominal_rate - self.is_drop_frame * 54 * nominal_rate // 15)

    def format_mode(self) -> str:
        return "FCM: DROP FRAME" if self.is_drop_frame else "FCM: NON-DROP FRAME"

    def format_range(self, start: int, end: int) -> str:
        """Format the frames [start, end) of one day. An `end` at midnight is 24:00:00:00, to follow `start`."""
        first, last = (
            opentime.to_timecode(
                opentime.RationalTime(frame % self.frames_per_day, self.rate), self.rate, self.is_drop_frame
            )
            for frame in (start, end)
        )
        return f"{first} {'24' + last[2:] if end == self.frames_per_day else last}"


def format_lists(timeline: schema.Timeline) -> list[str]:
    """Return one list, or several if there are over `MAX_EVENT_COUNT` events or 24 hours. Each starts at 00:00:00:00.

    Source timecodes are in each clip's timebase, and record timecodes in the first clip's.
    """
    clips = list(timeline.find_clips())
    record = previous = Timebase.from_clip(clips[0])
    lists: list[list[str]] = [[]]
    record_start = 0
    for clip in clips:
        source = Timebase.from_clip(clip)
        for day, start, end in _split_at_midnight(clip.source_range, source):
            duration = min(max(1, round((end - start) * record.rate / source.rate)), record.frames_per_day)
            if len(lists[-1]) == MAX_EVENT_COUNT or record_start + duration > record.frames_per_day:
                lists.append([])
                record_start, previous = 0, record
            ranges = source.format_range(start, end), record.format_range(record_start, record_start + duration)
            lines = [source.format_mode()] if source.is_drop_frame != previous.is_drop_frame else []
            lines += [
                f"{len(lists[-1]) + 1:03}  {clip.metadata['cmx_3600']['reel']:8} V     C        {' '.join(ranges)}",
                f"* FROM CLIP NAME:  {clip.name}",
                f"* FROM CLIP: {clip.media_reference.target_url}",
                f"* SOURCE RATE: {source.rate:.5g}" + (f", TIMECODE DAY {day + 1}" if day else ""),
                *(f"* {comment}" for comment in clip.metadata["cmx_3600"]["comments"]),
            ]
            lists[-1].append("".join(f"{escape_terminal_line(line)}\n" for line in lines))
            record_start, previous = record_start + duration, source
    title = f"TITLE: {escape_terminal_line(timeline.name)}"
    titles = [f"{title} {index + 1}/{len(lists)}" if len(lists) > 1 else title for index in range(len(lists))]
    return [f"{name}\n{record.format_mode()}\n\n{''.join(events)}" for name, events in zip(titles, lists, strict=True)]


def _split_at_midnight(source_range: opentime.TimeRange, timebase: Timebase) -> Iterator[tuple[int, int, int]]:
    """Yield (day, start frame, end frame) for each part of `source_range`, since timecode wraps at 24 hours."""
    start = round(source_range.start_time.value_rescaled_to(timebase.rate))
    end = max(start + 1, round(source_range.end_time_exclusive().value_rescaled_to(timebase.rate)))
    day_length = timebase.frames_per_day
    for day in range(start // day_length, (end - 1) // day_length + 1):
        yield day, max(start - day * day_length, 0), min(end - day * day_length, day_length)
