"""Grouping segments into runs, each of which one demuxer reads as if it were a single file."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, replace

import av
from av.container import InputContainer

from smallobjdb.errors import UnreadableError
from smallobjdb.media.containers import list_video_streams, open_extents
from smallobjdb.media.streams.fragments import is_truncated
from smallobjdb.media.streams.segments import FileExtent, MediaSegment

_MAX_ROUNDING_SECONDS = 0.1


@dataclass(frozen=True)
class SegmentRun:
    """Consecutive segments with one clock and one initialisation section, or with the same error."""

    segments: list[MediaSegment]
    offset: float
    """The time on the recording's timeline of the playlist's second 0."""

    @property
    def start(self) -> float:
        """The time of its first video frame, or of its first sample if it has no video."""
        return self.segments[0].start + self.offset

    @property
    def end(self) -> float:
        return self.segments[-1].end + self.offset

    @property
    def error(self) -> str | None:
        return self.segments[0].error

    def open(self) -> contextlib.AbstractContextManager[InputContainer]:
        return open_extents(self._list_extents())

    def get_remainder(self, position: int | None) -> SegmentRun | None:
        """The segments after the one at byte `position` of the open run, or after the first if that is None."""
        initialisation = self.segments[0].initialisation
        end_byte = initialisation.size if initialisation else 0
        for index, segment in enumerate(self.segments[:-1], 1):
            end_byte += segment.extent.size if segment.extent else 0
            if position is None or position < end_byte:
                return replace(self, segments=self.segments[index:])
        return None

    def _list_extents(self) -> list[FileExtent]:
        """A truncated fragment ends the list, because the demuxer would take the next one's bytes for its samples."""
        initialisation = self.segments[0].initialisation
        extents = [initialisation] if initialisation else []
        for extent in filter(None, (segment.extent for segment in self.segments)):
            extents.append(extent)
            if initialisation and len(self.segments) > 1 and is_truncated(extent):
                break
        return extents


def group_segments(segments: Iterable[MediaSegment], offset: float) -> list[SegmentRun]:
    runs: list[SegmentRun] = []
    for segment in segments:
        if runs and _is_continuation(runs[-1].segments[-1], segment):
            runs[-1].segments.append(segment)
        else:
            runs.append(SegmentRun([segment], offset))
    return runs


def _is_continuation(previous: MediaSegment, segment: MediaSegment) -> bool:
    if segment.is_discontinuous or abs(segment.start - previous.end) > _MAX_ROUNDING_SECONDS:
        return False
    return (segment.error, segment.initialisation) == (previous.error, previous.initialisation)


def get_start_time(container: InputContainer) -> float | None:
    """The container's own timestamp, in seconds, that corresponds to `SegmentRun.start`."""
    for stream in list_video_streams(container) or container.streams.audio:
        if stream.start_time is not None and stream.time_base:
            return float(stream.start_time * stream.time_base)
    return None


def measure_video_delay(segments: list[MediaSegment]) -> float:
    """Seconds from the first audio sample to the first video frame.

    Playlists time their video, whereas a recording's timeline starts with its first sample of either kind.
    """
    if not segments[0].error:
        with contextlib.suppress(UnreadableError), SegmentRun(segments[:1], 0.0).open() as container:
            if container.start_time is not None and (video_start := get_start_time(container)) is not None:
                return round(max(0.0, video_start - container.start_time / av.time_base), 3)
    return 0.0
