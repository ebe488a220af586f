"""One pass over a programme: yields its undamaged frames in order across codec changes, and records its gaps."""

import contextlib
import logging
import math
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path

from smallobjdb.errors import UnreadableError
from smallobjdb.media import animations
from smallobjdb.media.damage import DamageTracker
from smallobjdb.media.decoding import EXACT_SECONDS, DecodeResult, SamplingOptions, StreamDecoder
from smallobjdb.media.file_types import FileType
from smallobjdb.media.gaps import LOST, MAX_KEY_FRAME_SECONDS, MIN_DEAD_AIR_SECONDS, MIN_GAP_SECONDS, Gap, GapCollector
from smallobjdb.media.keyframes import SampledFrame, make_thumbnail
from smallobjdb.media.programmes import (
    NO_FRAME,
    Programme,
    detect_video_type,
    get_declared_duration,
    get_decoding_error,
    open_section,
    select_video_stream,
)
from smallobjdb.media.stills import apply_orientation
from smallobjdb.media.streams.runs import SegmentRun
from smallobjdb.media.timeline import Section, TimedPacket, is_broadcast, iter_timed_packets
from smallobjdb.media.transport.layout import TransportSection

logger = logging.getLogger(__name__)

MAX_SKEW_SECONDS = 3.0  # The largest offset between audio and video at a cut in a capture.
MIN_STEADY_FRAMES = 25  # In any container, a long pause after this many frames in quick succession is a loss.

_NOT_BEGUN, _STOPPED = "the pictures have not begun", "the pictures have stopped"
_UNDECODABLE = "its frames cannot be decoded"


class ProgrammeReader:
    """Decodes each section of a programme, and records the gaps before, between and after them."""

    def __init__(self, path: Path, programme: Programme, sampling: SamplingOptions, *, is_parallel: bool) -> None:
        self.gaps = GapCollector()
        self.end = 0.0
        """The end time of the latest packet read."""
        self.cause = NO_FRAME
        """The error to report if no frame is decoded."""
        self._path, self._programme, self._sampling, self._is_parallel = path, programme, sampling, is_parallel
        self._position: int | None = None
        self._last_sample_time = -1.0
        self._first_packet_time: float | None = None
        """Within the current section."""
        self._first_frame_time: float | None = None

    def iter_samples(self) -> Generator[SampledFrame]:
        """Yield the undamaged sampled frames in time order."""
        kind, service = detect_video_type(self._path), self._programme.service
        if kind is FileType.MOTION_JPEG:  # It declares no frame rate, so sample every frame.
            self._sampling = replace(self._sampling, spacing=0)
        if kind is FileType.ANIMATION:
            spacing = 0 if self._sampling.exact else self._sampling.spacing
            for sample, end in animations.sample_animation_frames(self._path, spacing, self.gaps):
                self.end = end
                if self._sampling.exact or sample.time >= self._sampling.start:
                    yield sample
        elif self._programme.runs:
            yield from self._read_runs(self._programme.runs)
        elif service is None:
            yield from self._read_section(None)
        else:
            for transport_section, next_section in zip(service.sections, [*service.sections[1:], None], strict=False):
                if next_section and next_section.start + MAX_SKEW_SECONDS < self._sampling.start:
                    self.end, self._position = transport_section.end, transport_section.end_byte
                else:
                    yield from self._read_section(transport_section)
            self._record_tail()

    def _read_runs(self, runs: list[SegmentRun]) -> Iterator[SampledFrame]:
        for run, next_section in zip(runs, [*runs[1:], None], strict=True):
            if next_section and next_section.start + MAX_SKEW_SECONDS < self._sampling.start:
                self.end = run.end
                continue
            if run.start > self.end:
                self.gaps.add(Gap(self.end, run.start, "lost", LOST))
                self.end = run.start
            if run.error:
                self._record_unread(run.end, run.error)
                continue
            # A demuxer may stop at a damaged segment, so a new one resumes at the segment after it.
            remainder: SegmentRun | None = run
            while remainder:
                self._position = None
                yield from self._read_section(remainder)
                remainder = remainder.get_remainder(self._position)
                end = remainder.start if remainder else run.end
                if (remainder or self._position is None) and end > self.end + EXACT_SECONDS:
                    self._record_unread(end, _UNDECODABLE)

    def _record_unread(self, end: float, cause: str) -> None:
        if end > self.end:
            self.gaps.add(Gap(self.end, end, "unread", cause))
            self.end = end

    def _read_section(self, section: Section) -> Iterator[SampledFrame]:
        transport_section = section if isinstance(section, TransportSection) else None
        with contextlib.ExitStack() as stack:
            try:
                container = stack.enter_context(open_section(self._path, section))
            except UnreadableError as error:
                if not (section and self._path.exists()):
                    raise
                return self._reject_section(transport_section, str(error))
            stream = select_video_stream(container, self._programme, section)
            if stream is None or get_decoding_error(stream):
                return self._reject_section(
                    transport_section, (stream and get_decoding_error(stream)) or "its codec cannot be told"
                )
            logger.debug("Reading %s as %s from %.1f s.", self._path, stream.codec_context.name, self.end)
            self._first_packet_time = self._first_frame_time = None
            packets = iter_timed_packets(container, stream, section, self._sampling.start)
            decoder = StreamDecoder(container, stream, self._sampling)
            decode = decoder.decode_in_parallel if self._is_parallel else decoder.decode_sequentially
            with contextlib.closing(decode(self._track_packet_gaps(packets, is_broadcast(container)))) as decoded:
                yield from self._filter_damaged(decoded)
            if self._first_packet_time is not None or not isinstance(section, SegmentRun):
                self._record_lead_in(transport_section)
            self.gaps.add(Gap(self.end, self.end, "lost", LOST))  # A capture may stop in the middle of a picture.
            declared_end = (
                transport_section.end
                if transport_section
                else 0
                if section
                else get_declared_duration(container, stream) or 0
            )
            if declared_end > self.end + MIN_GAP_SECONDS:
                self.gaps.add(
                    Gap(
                        self.end, declared_end, "unread", _UNDECODABLE if transport_section else "the file is cut short"
                    )
                )
                self.end = declared_end if transport_section else self.end

    def _filter_damaged(self, decoded: Iterator[DecodeResult]) -> Iterator[SampledFrame]:
        damage, orientation, sampling = DamageTracker(self.gaps), 1, self._sampling
        for time, is_key, is_bad, frame, grid, frame_orientation in decoded:
            orientation = frame_orientation or orientation
            if is_bad:
                damage.record_error(time)
            if frame is None and not is_key:
                continue
            self._first_frame_time = time if self._first_frame_time is None else self._first_frame_time
            # At the requested time, prefer a damaged frame to one from another time.
            is_usable = damage.accept_frame(time, is_key) or (sampling.start and time <= sampling.start + EXACT_SECONDS)
            if is_usable and frame and time > self._last_sample_time:
                frame.orientation, self._last_sample_time = orientation, time
                grid = (
                    grid if orientation == 1 or sampling.exact else make_thumbnail(apply_orientation(grid, orientation))
                )
                yield SampledFrame(time, grid, frame.size, frame.to_still)
        damage.end(self.end)

    def _track_packet_gaps(self, packets: Iterator[TimedPacket], is_capture: bool) -> Iterator[TimedPacket]:
        """Yield `packets`, recording signal loss between them."""
        last_pause, steady = 0.0, 0
        for timed in packets:
            pause = timed.time - self.end
            if self._first_packet_time is None:
                self._first_packet_time = timed.time
                if is_capture or not self._sampling.start:  # Otherwise reading may have begun with a seek.
                    self._record_pause(timed.time, timed.position)
            elif is_capture:
                is_slide_show = math.isclose(pause, last_pause, rel_tol=0.1)
                if (pause > MIN_GAP_SECONDS and not is_slide_show) or (
                    timed.follows_discontinuity and pause <= MIN_GAP_SECONDS
                ):
                    self._record_pause(timed.time, timed.position)
            elif pause >= MIN_DEAD_AIR_SECONDS and steady >= MIN_STEADY_FRAMES:
                self._record_pause(timed.time, timed.position)
            last_pause, steady = pause, steady + 1 if pause <= EXACT_SECONDS else 0
            self.end, self._position = max(self.end, timed.end), timed.position
            yield timed

    def _record_pause(self, until: float, position: int, cause: str = "") -> None:
        """Record a gap from the end of the latest packet to `until` seconds and byte `position`."""
        cause = cause or (_NOT_BEGUN if self._position is None and not (self._programme.runs and self.end) else LOST)
        layout, service = self._programme.layout, self._programme.service
        fault = layout.get_range_error(service.pids, self._position or 0, position) if layout and service else None
        start = min(self.end, until)
        is_unread = fault is not None and until - start > MIN_GAP_SECONDS
        self.gaps.add(Gap(start, until, "unread", fault or "") if is_unread else Gap(start, until, "lost", cause))
        self.cause = fault or self.cause

    def _record_lead_in(self, transport_section: TransportSection | None) -> None:
        """Record the gap before the first frame: lost if it is a normal wait for a key frame, else unread."""
        start = self._first_packet_time or (transport_section.start if transport_section else 0)
        first, end = self._first_frame_time, max(self.end, transport_section.end if transport_section else 0)
        if self._sampling.start > max(0, start):
            return
        if first is not None and first - start <= MAX_KEY_FRAME_SECONDS:
            self.gaps.add(Gap(start, max(start, first), "lost", _NOT_BEGUN))
        elif (end if first is None else first) - start > MIN_GAP_SECONDS:
            self.gaps.add(Gap(start, end if first is None else first, "unread", _UNDECODABLE))

    def _record_tail(self) -> None:
        """Record a gap after the last frame. The duration of trailing junk is extrapolated from the bit rate."""
        layout = self._programme.layout
        assert layout
        end = layout.end
        if layout.junk and layout.junk[-1][1] >= layout.size:
            end *= layout.size / max(1, layout.junk[-1][0])
        if end > self.end + MAX_SKEW_SECONDS or self._position is None:
            self._record_pause(end, layout.size, _STOPPED)

    def _reject_section(self, transport_section: TransportSection | None, cause: str) -> None:
        self.cause = cause
        if transport_section:
            self._record_pause(transport_section.start, transport_section.first_byte)
            if transport_section.end - transport_section.start > EXACT_SECONDS:
                self.gaps.add(Gap(transport_section.start, transport_section.end, "unread", cause))
            self.end, self._position = max(self.end, transport_section.end), transport_section.end_byte
