"""Extraction of a video excerpt as a widely playable MP4.

It is re-encoded from the frames that ingest decodes, so it starts at the exact frame, uses the same timeline as result
rows, and is upright and deinterlaced, with square pixels.
"""

import contextlib
import heapq
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import Colorspace
from av.video.stream import VideoStream
from numpy.typing import NDArray

from smallobjdb.errors import UnreadableError
from smallobjdb.media.conversion import require_h264_encoder
from smallobjdb.media.decoding import MAX_FRAME_PIXELS, SamplingOptions
from smallobjdb.media.programme_reader import ProgrammeReader
from smallobjdb.media.programmes import Programme, iterate_audio_streams, iterate_video_streams
from smallobjdb.media.timeline import iter_timed_packets

TimedFrames = Iterable[tuple[float, NDArray[np.uint8]]]
"""(offset in seconds, RGB picture) pairs."""
TimedAudio = Iterable[tuple[float, NDArray[np.float32]]]
"""(offset in seconds, stereo samples of shape (2, n)) pairs."""

DEFAULT_FRAME_RATE = Fraction(25)
_SAMPLE_RATE = 48_000
_MAX_DRIFT_SECONDS = 0.05  # Audio that drifts further from its timestamp is padded or trimmed.
_LEAD_IN_SECONDS = 0.5  # An audio decoder needs a few packets of pre-roll.
_ROUNDING_SECONDS = 0.002
_MAX_FRAME_RATE = 300  # A higher value is the time base of a variable-rate file.
_NTSC_RATES = [Fraction(1000 * rate, 1001) for rate in (24, 30, 48, 60, 120)]
_TIMECODE = re.compile(r"(\d+):(\d\d):(\d\d)([:;.])(\d+)")
_BT709 = 1  # This is its code in ITU-T H.273.


@dataclass(frozen=True)
class SourceTiming:
    rate: Fraction = DEFAULT_FRAME_RATE
    start_frame: int = 0
    """The timecode of the first frame, as a frame count."""
    start_seconds: float = 0.0
    """The time at which the timecode is `start_frame`."""
    is_drop_frame: bool = False


def write_video_excerpt(path: Path, programme: Programme, start: float, end: float, target: Path) -> None:
    """Write the seconds from `start` to `end` of a programme at its frame rate, with its sound if it has any."""
    frames, audio_blocks = _decode_frames(path, programme, start, end), _decode_audio(path, programme, start, end)
    write_mp4(target, frames, end - start, audio_blocks, probe_timing(path, programme, start).rate)


def probe_timing(path: Path, programme: Programme, seconds: float = 0.0) -> SourceTiming:
    """Read the frame rate in effect at `seconds`, and the file's start timecode."""
    for container, stream, _ in iterate_video_streams(path, programme, seconds, float("inf")):
        declared_rates = (stream.guessed_rate, stream.average_rate)
        rates = (Fraction(rate.numerator, rate.denominator) for rate in declared_rates if rate)
        rate = next((rate for rate in rates if rate <= _MAX_FRAME_RATE), DEFAULT_FRAME_RATE)
        rate = next((ntsc_rate for ntsc_rate in _NTSC_RATES if abs(ntsc_rate - rate) < 0.005), rate)
        metadata = [stream.metadata, container.metadata, *(other.metadata for other in container.streams)]
        tags = (tag for mapping in metadata for tag in mapping.items())
        timecode = _TIMECODE.fullmatch(next((value for name, value in tags if name.lower() == "timecode"), ""))
        if not timecode:
            return SourceTiming(rate)
        minutes, nominal_rate = 60 * int(timecode[1]) + int(timecode[2]), round(rate)
        is_drop_frame = timecode[4] != ":" and rate in (Fraction(30_000, 1001), Fraction(60_000, 1001))
        dropped_count = is_drop_frame * nominal_rate // 15 * (minutes - minutes // 10)
        start_frame = (60 * minutes + int(timecode[3])) * nominal_rate + int(timecode[5]) - dropped_count
        video_start = (stream.start_time or 0) * float(stream.time_base or 0)
        return SourceTiming(rate, start_frame, video_start - (container.start_time or 0) / av.time_base, is_drop_frame)
    return SourceTiming()


def write_mp4(
    target: Path,
    frames: TimedFrames,
    seconds: float,
    audio_blocks: TimedAudio = (),
    rate: Fraction = DEFAULT_FRAME_RATE,
) -> None:
    """H.264 and AAC, at the size of the first frame. Frame times are rounded to multiples of 1 / `rate`."""
    require_h264_encoder()
    pictures, blocks = _align_frames(frames, seconds, rate), _align_audio(audio_blocks, seconds)
    first, first_block = next(pictures, None), next(blocks, None)
    if first is None:
        raise UnreadableError("it has no picture at that time")
    with target.open("wb") as file, av.open(file, "w", "mp4") as container:
        video = container.add_stream("libx264", rate, {"crf": "18", "preset": "veryfast", "bf": "0"})
        codec = video.codec_context
        codec.height, codec.width = (max(2, side & ~1) for side in first[1].shape[:2])
        codec.time_base, codec.colorspace = 1 / rate, _BT709
        audio = container.add_stream("aac", _SAMPLE_RATE, layout="stereo") if first_block else None
        all_blocks = itertools.chain([first_block], blocks) if first_block else blocks
        for time, content in heapq.merge(itertools.chain([first], pictures), all_blocks, key=lambda entry: entry[0]):
            if audio and content.dtype == np.float32:
                container.mux(audio.encode(_make_audio_frame(content, time)))
            else:
                container.mux(video.encode(_make_video_frame(content, time, video, rate)))
        container.mux([*video.encode(None), *(audio.encode(None) if audio else ())])


def _make_video_frame(rgb: NDArray, time: float, stream: VideoStream, rate: Fraction) -> av.VideoFrame:
    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), "rgb24")
    codec = stream.codec_context
    frame = frame.reformat(codec.width, codec.height, "yuv420p", dst_colorspace=Colorspace.ITU709)
    frame.pts, frame.time_base = round(time * rate), 1 / rate
    return frame


def _make_audio_frame(samples: NDArray, time: float) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "fltp", "stereo")
    frame.sample_rate, frame.time_base = _SAMPLE_RATE, Fraction(1, _SAMPLE_RATE)
    frame.pts = round(time * _SAMPLE_RATE)
    return frame


def _align_frames(frames: TimedFrames, seconds: float, rate: Fraction) -> Iterator[tuple[float, NDArray]]:
    """Move frames to distinct multiples of 1 / `rate`, and repeat the last just before `seconds` if it is held."""
    last_index, phase, rgb = -1, None, None
    for time, rgb in frames:
        # An excerpt starts between two frames. All later ones move by the same phase, so rounding skips none.
        if phase is None and time > 0:
            phase = round(time * rate) - time * rate
        if (index := round(time * rate + (phase or 0))) > last_index:
            last_index = index
            yield float(index / rate), rgb
    if rgb is not None and (index := round(seconds * rate) - 1) > last_index + 1:
        yield float(index / rate), rgb


def _align_audio(audio_blocks: TimedAudio, seconds: float) -> Iterator[tuple[float, NDArray]]:
    """Yield contiguous blocks from offset 0, with silence in place of lost ones."""
    written_count, total_count = 0, round(seconds * _SAMPLE_RATE)
    for time, samples in audio_blocks:
        drift = min(round(time * _SAMPLE_RATE), total_count) - written_count
        if abs(drift) > _MAX_DRIFT_SECONDS * _SAMPLE_RATE or not written_count:
            samples = np.pad(samples, ((0, 0), (drift, 0))) if drift > 0 else samples[:, -drift:]
        if (samples := samples[:, : total_count - written_count]).size:
            yield written_count / _SAMPLE_RATE, samples
            written_count += samples.shape[1]


def _decode_frames(path: Path, programme: Programme, start: float, end: float) -> TimedFrames:
    """Yield the frames of [`start`, `end`), beginning with the one displayed at `start`."""
    reading, initial_frame = (
        ProgrammeReader(path, programme, SamplingOptions(start, 0, exact=True), is_parallel=False),
        None,
    )
    with contextlib.closing(reading.iter_samples()) as sampled_frames:
        for frame in itertools.takewhile(lambda frame: frame.time < end - _ROUNDING_SECONDS, sampled_frames):
            if frame.time <= start + _ROUNDING_SECONDS:
                initial_frame = frame
                continue
            if initial_frame:
                yield 0.0, initial_frame.still(MAX_FRAME_PIXELS).rgb
                initial_frame = None
            yield frame.time - start, frame.still(MAX_FRAME_PIXELS).rgb
    if initial_frame:
        yield 0.0, initial_frame.still(MAX_FRAME_PIXELS).rgb


def _decode_audio(path: Path, programme: Programme, start: float, end: float) -> TimedAudio:
    for container, stream, section in iterate_audio_streams(path, programme, start, end):
        resampler = None
        for timed in iter_timed_packets(container, stream, section, start):
            if timed.time >= end:
                return
            if timed.end < start - _LEAD_IN_SECONDS:
                continue
            try:
                resampler = resampler or av.AudioResampler("fltp", "stereo", _SAMPLE_RATE)
                blocks = []
                for frame in stream.decode(timed.packet):
                    frame.pts = None
                    blocks += [resampled.to_ndarray() for resampled in resampler.resample(frame)]
            except av.FFmpegError, ValueError:  # The packet is damaged, or the broadcast has changed its format.
                resampler = None
                continue
            if blocks:
                yield timed.time - start, np.hstack(blocks).astype(np.float32)
