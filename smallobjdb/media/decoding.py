"""Decoding one stream into sampled frames, sequentially or in parallel chunks.

One thread reads the packets and splits them into chunks at key frames. Each chunk has its own decoder. The split
depends only on the file, so the result is independent of the thread count.
"""

import contextlib
import heapq
import itertools
import math
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.video.codeccontext import VideoCodecContext
from av.video.frame import PictureType
from av.video.stream import VideoStream

from smallobjdb.cancellation import check_cancellation
from smallobjdb.media.conversion import DecodedFrame, get_frame_orientation
from smallobjdb.media.keyframes import Thumbnail
from smallobjdb.media.timeline import TimedPacket, get_format_name, has_decoding_times_only, is_broadcast
from smallobjdb.threads import get_thread_count, parallel_map

MAX_FRAME_PIXELS = 40_000_000  # This is above 8K.
MAX_DECODER_THREADS = 8  # Each holds frames of its own, and more add little.
MAX_PIXEL_ASPECT = 4  # Anything beyond this is a damaged header.
EXACT_SECONDS = 0.5  # Within this distance of the requested time, every frame is decoded.

CHUNK_SECONDS = 20.0  # A chunk ends at the first key frame after this duration,
CHUNK_BYTES = 64 << 20  # or after its packets and sampled frames take this much memory.
MAX_CHUNK_BYTES = 256 << 20  # With no key frame by this size, the consumer decodes the rest sequentially.
MAX_LEADING_PACKETS = 16  # The frames that are stored after a key frame but shown before it are among this many.
MAX_BUFFERED_BYTES = 64 << 20  # The buffer limit while waiting for the first key frame.
_PACKET_OVERHEAD_BYTES = 1024
_INTERLACED_FIELD_ORDERS = range(2, 6)  # FFmpeg's AV_FIELD_TT, BB, TB and BT.
_MAX_REORDERED_FRAMES = 64
_EMPTY_THUMBNAIL: Thumbnail = np.empty((0, 0), np.uint8)


class DecodeResult(NamedTuple):
    """A sampled frame, or a marker for a key frame or decoding error, which delimit damage."""

    time: float
    is_key: bool = False
    is_bad: bool = False
    frame: DecodedFrame | None = None
    cells: Thumbnail = _EMPTY_THUMBNAIL
    """It is left empty where the sampling is exact."""
    orientation: int | None = None
    """The EXIF orientation from its display matrix. Only the stream's original decoder has the container's matrix."""


@dataclass(frozen=True)
class SamplingOptions:
    start: float
    spacing: float
    """Seconds between sampled frames. Other frames may not be decoded."""
    exact: bool = False
    """Also yield every frame up to `start`."""


class StreamDecoder:
    def __init__(self, container: InputContainer, stream: VideoStream, sampling: SamplingOptions) -> None:
        self._sampling, self._context = sampling, stream.codec_context
        self._unordered = has_decoding_times_only(container, stream)
        # Broadcasts and tapes change aspect ratio midstream. In other files the container overrides the codec.
        changes_shape = is_broadcast(container) or get_format_name(container) in ("dv", "mpegvideo", "h264", "hevc")
        self._aspect = None if changes_shape else _get_pixel_aspect(stream)
        self._is_interlaced = not changes_shape and self._context.field_order in _INTERLACED_FIELD_ORDERS
        self._name, self._intra_only = self._context.codec.name, self._context.codec.intra_only
        self._frame_bytes = 2 * (self._context.width * self._context.height or 1920 * 1080)
        names = "extradata width height pix_fmt bits_per_coded_sample sample_aspect_ratio reorder_depth color_range"
        settings = {name: getattr(self._context, name) for name in [*names.split(), "colorspace"]}
        with contextlib.suppress(ValueError):  # A tag need not be text.
            settings["codec_tag"] = self._context.codec_tag
        self._settings = {name: value for name, value in settings.items() if value}
        self._can_cut = False

    def decode_sequentially(self, packets: Iterator[TimedPacket]) -> Generator[DecodeResult]:
        """Decode lazily with one decoder, using FFmpeg's threads."""
        self._context.thread_type = "AUTO"
        self._context.thread_count = min(get_thread_count() + (get_thread_count() > 1), MAX_DECODER_THREADS)
        decoder, packets = self._create_session(self._context), _skip_to_key_frame(packets, self._sampling.start)
        if self._unordered and self._sampling.start:
            first = list(itertools.islice(packets, MAX_LEADING_PACKETS))
            decoder.undecodable, packets = self._count_undecodable(first), itertools.chain(first, packets)
        yield from decoder.decode(packets)

    def decode_in_parallel(self, packets: Iterator[TimedPacket]) -> Generator[DecodeResult]:
        if self._unordered:  # Such frames are timed by counting, which cannot restart in a chunk.
            yield from self.decode_sequentially(packets)
            return
        self._context.thread_count = 1
        chunks = self._split_chunks(_skip_to_key_frame(packets, self._sampling.start))
        with contextlib.closing(parallel_map(_Chunk.decode_packets, chunks, prefetch=1)) as results:
            for decoded in results:
                yield from decoded

    def _create_session(self, context: VideoCodecContext, start: float = -math.inf) -> _DecoderSession:
        context.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
        return _DecoderSession(context, self._sampling, self._aspect, self._unordered, start, self._is_interlaced)

    def _split_chunks(self, packets: Iterator[TimedPacket]) -> Iterator[_Chunk]:
        chunk, size, split_index = _Chunk(self._create_session(self._context), []), 0.0, 0
        for timed in packets:
            buffered = chunk.packets
            if timed.packet.is_keyframe and timed.packet.has_sidedata("new_extradata"):
                self._settings["extradata"] = bytes(timed.packet.get_sidedata("new_extradata"))
            is_long = buffered and (size >= CHUNK_BYTES or timed.time - buffered[0].time >= CHUNK_SECONDS)
            if is_long and not split_index and timed.packet.is_keyframe and self._is_random_access_point(timed):
                split_index, context = len(buffered), self._create_context()
            buffered.append(timed)
            sampled_fraction = self._sampling.spacing and min(1.0, (timed.end - timed.time) / self._sampling.spacing)
            size += timed.packet.size + _PACKET_OVERHEAD_BYTES + (sampled_fraction or 1) * self._frame_bytes
            if split_index and (self._intra_only or len(buffered) - split_index > MAX_LEADING_PACKETS):
                # Leading frames of an open GOP reference both the previous chunk and the key frame.
                key_time, rest = buffered[split_index].time, buffered[split_index:]
                leading = [count for count, timed in enumerate(rest, 1) if timed.time < key_time]
                chunk.packets, chunk.stop = buffered[: split_index + max(leading, default=0)], key_time
                yield chunk
                chunk, size, split_index = _Chunk(self._create_session(context, key_time), rest), 0.0, 0
            elif not split_index and size >= MAX_CHUNK_BYTES:
                chunk.is_last = False
                yield chunk
                chunk, size = _Chunk(chunk.decoder, [], is_first=False), CHUNK_BYTES
        yield chunk

    def _create_context(self) -> VideoCodecContext:
        context = av.CodecContext.create(self._name, "r")
        assert isinstance(context, VideoCodecContext)
        for name, value in self._settings.items():
            setattr(context, name, value)
        context.thread_count, context.options = 1, {"max_pixels": str(MAX_FRAME_PIXELS)}
        return context

    def _try_decode(self, packets: list[TimedPacket]) -> list[av.VideoFrame]:
        """The frames that a new decoder produces from `packets`."""
        try:
            context = self._create_context()
            return [
                frame for packet in [*(timed.packet for timed in packets), None] for frame in context.decode(packet)
            ]
        except av.FFmpegError, ValueError:
            return []

    def _count_undecodable(self, packets: list[TimedPacket]) -> int:
        """The number of leading frames after the initial key frame that reference earlier packets."""
        frames = self._try_decode(packets)
        return len(packets) - len(frames) if frames else 0

    def _is_random_access_point(self, timed: TimedPacket) -> bool:
        """Whether a new decoder can start here. Some packets flagged as key frames only begin an intra refresh."""
        if self._can_cut and self._intra_only:
            return True
        self._can_cut = any(
            (self._intra_only or frame.pict_type == PictureType.I)
            and not (frame.is_corrupt or frame.format.has_palette)
            for frame in self._try_decode([timed])
        )
        return self._can_cut


@dataclass
class _Chunk:
    decoder: _DecoderSession
    packets: list[TimedPacket]
    stop: float = math.inf
    is_first: bool = True
    """Among the chunks that share its decoder."""
    is_last: bool = True

    def decode_packets(self) -> Iterable[DecodeResult]:
        """A continuation chunk is decoded lazily, because it must follow its predecessor."""
        decoded = self.decoder.decode(self.packets, self.stop, flush=self.is_last)
        return list(decoded) if self.is_first else decoded


class _DecoderSession:
    """One FFmpeg decoder, from the key frame at `start` on."""

    def __init__(
        self,
        context: VideoCodecContext,
        sampling: SamplingOptions,
        aspect: Fraction | None,
        unordered: bool,
        start: float,
        is_interlaced: bool,
    ) -> None:
        self._context, self._sampling, self._start = context, sampling, start
        self._fixed_aspect, self._aspect = aspect, aspect
        self._is_interlaced = is_interlaced
        """The container declares it. Uncompressed and lossless codecs have no flag of their own."""
        # With decoding times only, frames still come out in display order, so each takes the earliest pending time.
        self._pending_times: list[float] | None = [] if unordered else None
        self.undecodable = 0
        """The number of initial times whose frames cannot be decoded."""
        self._next_frame_time = self._next_packet_time = -math.inf if sampling.exact else max(start, sampling.start)
        self._entry_time = math.inf
        """The time of the first packet. Earlier frames reference packets that this decoder did not receive."""
        self._is_first, self._is_damaged = True, False

    def decode(
        self, packets: Iterable[TimedPacket], stop: float = math.inf, flush: bool = True
    ) -> Iterator[DecodeResult]:
        context, seek_time, intra_only = self._context, self._sampling.start, self._context.codec.intra_only
        for timed in packets:
            self._entry_time = timed.time if self._entry_time == math.inf else self._entry_time
            if self._pending_times is not None:
                push = heapq.heappush if len(self._pending_times) < _MAX_REORDERED_FRAMES else heapq.heappushpop
                push(self._pending_times, timed.time)
            optional = timed.is_skippable and self._pending_times is None and self._sampling.spacing > 0
            optional = optional and (not seek_time or abs(timed.time - seek_time) > EXACT_SECONDS)
            if intra_only and optional and timed.time < self._next_packet_time:
                continue
            self._next_packet_time = self._get_next_sample_time(self._next_packet_time, timed.time)
            check_cancellation()
            context.skip_frame = "NONREF" if optional and not intra_only else "DEFAULT"
            try:
                frames, is_bad = context.decode(timed.packet), timed.packet.is_corrupt
            except av.FFmpegError:
                frames, is_bad = [], True
            if is_bad and self._entry_time <= timed.time < stop:
                self._is_damaged = True
                yield DecodeResult(timed.time, is_bad=True)
            yield from self._sample_frames(frames, stop)
        if flush:
            with contextlib.suppress(av.FFmpegError):
                yield from self._sample_frames(context.decode(None), stop)

    def _get_next_sample_time(self, due: float, time: float) -> float:
        """A late sample does not delay the next."""
        spacing = 0 if self._sampling.exact else self._sampling.spacing
        return due if time < due else round(max(due + spacing, time + spacing / 2), 3)

    def _sample_frames(self, frames: list[av.VideoFrame], stop: float) -> Iterator[DecodeResult]:
        for decoded in frames:
            if decoded.pts is None:
                continue
            time, is_key, is_bad = self._get_presentation_time(decoded), decoded.key_frame, decoded.is_corrupt
            if self._fixed_aspect is None and (is_key or self._aspect is None):
                self._aspect = _get_pixel_aspect(self._context)
            if not self._start <= time < stop or (is_bad and time < self._entry_time):
                continue
            self._is_damaged |= is_bad
            # Amid damage, key frames may be all that can be used.
            if time >= self._next_frame_time or (is_key and self._is_damaged and time >= self._sampling.start):
                self._is_damaged &= not is_key
                self._next_frame_time = self._get_next_sample_time(self._next_frame_time, time)
                # FFmpeg gives the fields of interlaced HEVC one by one, and those of other codecs woven together.
                is_combed = (decoded.interlaced_frame or self._is_interlaced) and not self._is_hevc
                frame = DecodedFrame(decoded, self._aspect or Fraction(1), is_combed)
                orientation, self._is_first = get_frame_orientation(decoded) if self._is_first else None, False
                cells = _EMPTY_THUMBNAIL if self._sampling.exact else frame.to_thumbnail()
                yield DecodeResult(time, is_key, is_bad, frame, cells, orientation)
            elif is_key or is_bad:
                yield DecodeResult(time, is_key, is_bad)

    @property
    def _is_hevc(self) -> bool:
        return self._context.name == "hevc"

    def _get_presentation_time(self, decoded: av.VideoFrame) -> float:
        stamped = (decoded.pts or 0) / 1000
        while self._pending_times and decoded.key_frame and self._pending_times[0] < stamped:
            heapq.heappop(self._pending_times)  # That frame was lost.
        while self._pending_times and self.undecodable:
            heapq.heappop(self._pending_times)
            self.undecodable -= 1
        return max(0.0, heapq.heappop(self._pending_times) if self._pending_times else stamped)


def _get_pixel_aspect(source: VideoStream | VideoCodecContext) -> Fraction:
    aspect = source.sample_aspect_ratio
    if aspect and 1 / MAX_PIXEL_ASPECT <= float(aspect) <= MAX_PIXEL_ASPECT:
        return Fraction(aspect.numerator, aspect.denominator)
    return Fraction(1)


def _skip_to_key_frame(packets: Iterator[TimedPacket], seek_time: float) -> Iterator[TimedPacket]:
    """Drop the packets before the last key frame at or before `seek_time`, or else before the first one."""
    buffered: list[TimedPacket] = []
    size, has_key_frame = 0, False
    for timed in packets:
        if timed.packet.is_keyframe and (timed.time <= seek_time or not has_key_frame):
            buffered, size, has_key_frame = [], 0, True
        buffered.append(timed)
        size += timed.packet.size + _PACKET_OVERHEAD_BYTES
        if has_key_frame and timed.time > seek_time:
            break
        if size > MAX_BUFFERED_BYTES:
            yield from buffered
            buffered, size, has_key_frame = [], 0, True
    yield from buffered
    buffered.clear()
    yield from packets
