"""Assigning each packet a time from the start of the file. It does not decode, so all passes agree on the times."""

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import av
from av.audio.stream import AudioStream
from av.container import InputContainer
from av.video.stream import VideoStream

from smallobjdb.cancellation import check_cancellation
from smallobjdb.errors import UnreadableError
from smallobjdb.media.file_access import describe_file_error
from smallobjdb.media.gaps import MIN_DEAD_AIR_SECONDS
from smallobjdb.media.streams.runs import SegmentRun, get_start_time
from smallobjdb.media.transport.clock import MAX_BACKWARD_SECONDS, MAX_STEP_SECONDS, wrap_tick_difference
from smallobjdb.media.transport.layout import TransportSection
from smallobjdb.media.transport.packets import PACKET_BYTES

MAX_FRAME_DURATION_SECONDS = 86_400.0  # The longest duration of one frame. Screen recordings have very long ones.
MAX_DELAY_SECONDS = 5.0  # The largest PTS - DTS of a broadcast frame.
MAX_REORDER_SECONDS = 60.0  # In a file with few frames, they may be stored this far out of order.
MAX_BRIEF_SECONDS = 0.07  # Shorter frames may be skipped when sampling.
LOOKAHEAD_PACKETS = 8
MAX_FAILURES = 100  # Demuxing stops after this many consecutive errors.

Stream = VideoStream | AudioStream
Section = TransportSection | SegmentRun | None
"""The part of a programme that a container was opened on. None is the whole file."""

_MPEG_CLOCKS = ("mpegts", "mpeg")
_EXACT_TIMES = ("mpegts", "mov", "matroska", "flv", "live_flv", "wtv", "nut")


class TimedPacket(NamedTuple):
    packet: av.Packet
    """Its pts is `time` in milliseconds."""
    time: float
    end: float
    position: int
    """The byte offset in the file."""
    is_skippable: bool
    """The local frame rate is high enough for it to be skipped when sampling."""
    follows_discontinuity: bool
    """The stream's clock jumped just before it."""


def get_format_name(container: InputContainer) -> str:
    return container.format.name.partition(",")[0]


def is_broadcast(container: InputContainer) -> bool:
    """Whether the format has a constant frame rate, so that a pause means signal loss."""
    return get_format_name(container) in (*_MPEG_CLOCKS, "wtv")


def has_decoding_times_only(container: InputContainer, stream: Stream) -> bool:
    """Whether frames are reordered but the container stores no presentation times."""
    if not isinstance(stream, VideoStream):
        return False
    codec = stream.codec_context
    return (
        codec.name in ("h264", "hevc", "vvc") and codec.has_b_frames and get_format_name(container) not in _EXACT_TIMES
    )


def iter_timed_packets(
    container: InputContainer, stream: Stream, section: Section, seek_time: float
) -> Iterator[TimedPacket]:
    """Yield packets in stored order, from the start or, for MP4, from shortly before `seek_time` seconds."""
    for other in container.streams:
        if other.index != stream.index:
            other.discard = av.stream.Discard.all
    clock, transport_section = (
        _TimestampMapper(container, stream, section),
        section if isinstance(section, TransportSection) else None,
    )
    seek_time -= clock.origin / clock.rate
    # Only MP4 has a monotonic sample table. In other formats a time depends on all earlier clock repairs.
    if seek_time > MAX_DELAY_SECONDS and get_format_name(container) == "mov":
        with contextlib.suppress(av.FFmpegError):
            container.seek(round((seek_time - MAX_DELAY_SECONDS) * clock.rate) - (clock.shift or 0), stream=stream)
    packets, base, position = (
        _demux_packets(container, stream),
        transport_section.window_byte if transport_section else 0,
        0,
    )
    lookahead = deque(itertools.islice(packets, LOOKAHEAD_PACKETS))
    brief_ticks = LOOKAHEAD_PACKETS * MAX_BRIEF_SECONDS * clock.rate
    while lookahead:
        packet, timestamp = lookahead.popleft()
        lookahead.extend(itertools.islice(packets, 1))
        position = max(position, base + (packet.pos or 0))
        presentation_ticks = clock.map_packet(packet, timestamp, position, lookahead)
        last_timestamp = lookahead[-1][1] if len(lookahead) > 2 else None
        brief = last_timestamp is not None and timestamp is not None and 0 <= last_timestamp - timestamp <= brief_ticks
        packet.pts, packet.dts = (milliseconds := round(1000 * presentation_ticks / clock.rate)), None
        end = round((presentation_ticks + clock.step) / clock.rate, 3)
        brief |= len(lookahead) > 2 and timestamp is None and clock.step <= MAX_BRIEF_SECONDS * clock.rate
        yield TimedPacket(packet, milliseconds / 1000, end, position, brief, clock.jumped)


def _demux_packets(container: InputContainer, stream: Stream) -> Iterator[tuple[av.Packet, int | None]]:
    """Yield (packet, DTS). Unparsable data is skipped, and the next packet is marked corrupt."""
    failures = 0
    while failures < MAX_FAILURES:
        try:
            for packet in container.demux(stream):
                check_cancellation()
                if not packet.size:
                    continue
                if failures:
                    packet.is_corrupt, failures = True, 0
                yield packet, packet.pts if packet.dts is None else packet.dts
            return
        except av.FFmpegError:
            failures += 1
        except OSError as error:  # An I/O error is not stream damage, so fail and allow a retry.
            raise UnreadableError(describe_file_error(error)) from None


class _TimestampMapper:
    """Maps a stream's timestamps to ticks from the start of the file."""

    def __init__(self, container: InputContainer, stream: Stream, section: Section) -> None:
        assert stream.time_base
        transport_section = section if isinstance(section, TransportSection) else None
        self.rate = stream.time_base.denominator / stream.time_base.numerator
        frame_rate = stream.guessed_rate if isinstance(stream, VideoStream) else None
        self.step = max(1, round(self.rate / float(frame_rate or 25)))
        """The duration of the latest packet, in ticks."""
        self.shift: int | None = None
        """Added to each timestamp. If the container has no start time, the first frame is at 0."""
        self.jumped = False
        name, unordered = get_format_name(container), has_decoding_times_only(container, stream)
        if container.start_time is not None and name != "avi" and not (name == "asf" and unordered):
            self.shift = -round(container.start_time / av.time_base * self.rate)
        self.origin = 0
        """Ticks from the start of the recording to the start of this container."""
        if isinstance(section, SegmentRun):
            start_time, self.origin = get_start_time(container), round(section.start * self.rate)
            self.shift = None if start_time is None else -round(start_time * self.rate)
        self._wraps, self._fixed_delay, self._delay = name in _MPEG_CLOCKS, unordered, 0
        self._spans = deque(transport_section.spans if transport_section else ())
        self._section_start_byte = transport_section.first_byte if transport_section else 0
        self._min_step = -self.rate * (MAX_BACKWARD_SECONDS if self._wraps else MAX_REORDER_SECONDS)
        # A transport stream's real discontinuities are between its spans.
        self._max_step = self.rate * (MAX_STEP_SECONDS if section and self._wraps else MAX_FRAME_DURATION_SECONDS)
        self._max_delay = self.rate * (MAX_DELAY_SECONDS if self._wraps else math.inf)
        self._last_timestamp: int | None = None

    def map_packet(self, packet: av.Packet, timestamp: int | None, position: int, lookahead: deque) -> int:
        """The presentation time of the next packet, in ticks."""
        is_first, self.jumped = self._last_timestamp is None, False
        if is_first or not self._fixed_delay:
            delay = 0 if packet.pts is None or timestamp is None else packet.pts - timestamp
            self._delay = delay if self._min_step <= delay <= self._max_delay else 0
        while self._spans and (
            self._last_timestamp is None or position + PACKET_BYTES // 2 > self._spans[0].positions[0]
        ):
            span, self.jumped = self._spans.popleft(), True
            self.shift = round(span.offset * self.rate)
            self._last_timestamp = round((span.interpolate_time(self._section_start_byte) - span.offset) * self.rate)
        if self._last_timestamp is None:
            self._last_timestamp = timestamp or 0
            if self.shift is None or (self._wraps and abs(self._last_timestamp + self.shift) > 3600 * self.rate):
                self.shift = -self._last_timestamp - self._delay
        step = self.step * (not is_first) if timestamp is None else self._compute_step(timestamp)
        assert self.shift is not None
        if abs(step) > 2 * self.step and self._is_outlier(step, lookahead):
            step = self.step
        elif not self._min_step <= step <= self._max_step:
            self.shift, self.jumped = self.shift + self.step - step, True
        # An MP4 duration is only the time to the next frame. Ignore a long one after short ones, so that the reader can
        # distinguish a static frame from signal loss.
        is_pause = (
            bool(lookahead) and self.step < self.rate and (packet.duration or 0) >= MIN_DEAD_AIR_SECONDS * self.rate
        )
        if 0 < (packet.duration or 0) <= self._max_step and not is_pause:
            self.step = packet.duration or self.step
        self._last_timestamp += step
        return self._last_timestamp + self._delay + self.shift + self.origin

    def _compute_step(self, timestamp: int) -> int:
        step = timestamp - (self._last_timestamp or 0)
        return wrap_tick_difference(step) if self._wraps else step

    def _is_outlier(self, step: int, lookahead: deque) -> bool:
        """Whether a timestamp is corrupt, judged by the following packets continuing the previous clock."""
        later_steps = (
            [self._compute_step(timestamp) for _, timestamp in lookahead if timestamp is not None]
            if self._wraps
            else []
        )
        plausible_steps = [later_step for later_step in later_steps if 0 <= later_step <= MAX_STEP_SECONDS * self.rate]
        return bool(plausible_steps) and not self._min_step <= step <= plausible_steps[0] - self._min_step
