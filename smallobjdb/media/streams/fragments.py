"""Finding the headers and clock changes of a fragmented MP4 file (ISO/IEC 14496-12), as stream recorders write it.

FFmpeg's demuxer ignores every header but the first and drops fragments whose clock runs back, so each range with one
header and one clock is read on its own.
"""

import functools
import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from smallobjdb.errors import UnreadableError
from smallobjdb.media.file_access import describe_file_error, open_file
from smallobjdb.media.gaps import MIN_GAP_SECONDS
from smallobjdb.media.streams.segments import FileExtent, MediaSegment

MAX_BACKWARD_SECONDS = 0.5  # Rounded sample durations can make fragments overlap slightly.
MAX_LOSS_SECONDS = 86_400.0  # A clock that skips more than this is another clock.
_MAX_METADATA_BYTES = 16 << 20
_MAX_INTERLEAVED_RANGES = 32  # The longest advert break after which the programme's clock is still recognised.


@dataclass(frozen=True)
class _VideoTrack:
    track_id: int
    timescale: int
    default_duration: int
    sample_description: bytes


@dataclass
class _ClockRange:
    """Consecutive fragments with one header and a continuous clock. Times are seconds of that clock."""

    track: _VideoTrack
    header: FileExtent
    first_byte: int
    clock_start: float
    clock_end: float
    end_byte: int = 0
    offset: float = 0.0
    """The offset from a clock value to the time in the file."""


def find_segments(path: Path) -> list[MediaSegment]:
    """A segment for each clock range. Empty unless the file is fragmented MP4 that FFmpeg would read wrongly."""
    try:
        status = path.stat()
        return _find_segments(path, status.st_size, (status.st_ino, status.st_mtime_ns, status.st_ctime_ns))
    except OSError as error:
        raise UnreadableError(describe_file_error(error)) from None


@functools.lru_cache(maxsize=32)
def _find_segments(path: Path, size: int, version: tuple[int, ...]) -> list[MediaSegment]:
    with open_file(path) as file:
        ranges = _scan_ranges(path, file, size)
    if not ranges or (len(ranges) == 1 and ranges[0].clock_start < MIN_GAP_SECONDS):
        return []
    segments: list[MediaSegment] = []
    for index, current in enumerate(ranges):
        start = _find_start(ranges, index, segments[-1].end) if segments else 0.0
        current.offset, extent = (
            start - current.clock_start,
            FileExtent(path, current.first_byte, current.end_byte or size),
        )
        segments.append(
            MediaSegment(index, extent, current.header, start, current.clock_end - current.clock_start, True)
        )
    return segments


def _find_start(ranges: list[_ClockRange], index: int, previous_end: float) -> float:
    """A range that continues an earlier range's clock keeps to it. Any other follows the previous range directly."""
    current, starts = ranges[index], []
    later = ranges[index + 1 : index + _MAX_INTERLEAVED_RANGES]
    for earlier in ranges[max(0, index - _MAX_INTERLEAVED_RANGES) : index]:
        skipped = current.clock_start - earlier.clock_end
        resume_from = earlier.clock_end - MAX_BACKWARD_SECONDS
        is_resumed_later = any(resume_from <= other.clock_start < current.clock_start for other in later)
        if (
            earlier.track == current.track
            and -MAX_BACKWARD_SECONDS <= skipped <= MAX_LOSS_SECONDS
            and not is_resumed_later
        ):
            starts.append(current.clock_start + earlier.offset)
    return max(previous_end, min(starts, default=previous_end))


def _scan_ranges(path: Path, file: BinaryIO, size: int) -> list[_ClockRange]:
    ranges: list[_ClockRange] = []
    track, header_start, has_header_samples = None, None, False
    try:
        for kind, box_start, body_start, box_end in _iterate_boxes(file, size):
            if kind in (b"ftyp", b"moov") and header_start is None:
                header_start, has_header_samples = box_start, False
            has_header_samples |= kind == b"mdat"
            if kind not in (b"moov", b"moof"):
                continue
            if box_end - body_start > _MAX_METADATA_BYTES:
                break
            body = file.read(box_end - body_start)
            if kind == b"moov":
                if (track := _parse_video_track(body)) is None:
                    break
                continue
            if track is None or (timing := _parse_fragment(body, track)) is None:
                continue
            start, duration, is_relocatable = timing
            last = ranges[-1] if ranges else None
            start = (last.clock_end if last else 0.0) if start is None else start
            if last and header_start is None:
                if not is_relocatable or -MAX_BACKWARD_SECONDS <= start - last.clock_end <= MIN_GAP_SECONDS:
                    last.clock_end = start + duration
                    continue
                header, last.end_byte = last.header, box_start
            else:
                header = FileExtent(path, header_start or 0, box_start)
                if last:
                    last.end_byte = header.first_byte
            first = 0.0 if header_start is not None and has_header_samples else start
            ranges.append(_ClockRange(track, header, box_start, first, start + duration))
            header_start = None
    except struct.error, IndexError, ValueError, ZeroDivisionError:
        pass  # The last range extends over the damage, which the decoder reports.
    return ranges


def is_truncated(extent: FileExtent) -> bool:
    """Whether the last box in a bounded extent claims more bytes than the extent has."""
    end_byte = extent.first_byte + extent.size
    with open_file(extent.path) as file:
        return any(box_end > end_byte for *_, box_end in _iterate_boxes(file, end_byte, extent.first_byte))


def _iterate_boxes(file: BinaryIO, end: int, position: int = 0) -> Iterator[tuple[bytes, int, int, int]]:
    """The type, start, body start and end of each box. The file is positioned at the body."""
    while position + 8 <= end:
        file.seek(position)
        size, kind = struct.unpack(">I4s", file.read(8))
        size = int.from_bytes(file.read(8)) if size == 1 else size
        if size < 8 or not kind.isalnum():
            return
        yield kind, position, file.tell(), position + size
        position += size


def _find_boxes(data: bytes, path: bytes) -> list[bytes]:
    """The bodies of the boxes at a slash-separated path."""
    name, _, rest = path.partition(b"/")
    bodies = [data[start:end] for kind, _, start, end in _iterate_boxes(io.BytesIO(data), len(data)) if kind == name]
    return [inner for body in bodies for inner in _find_boxes(body, rest)] if rest else bodies


def _parse_video_track(moov: bytes) -> _VideoTrack | None:
    """None if the file is not fragmented or has no video."""
    durations = dict(struct.unpack_from(">4xI4xI", trex) for trex in _find_boxes(moov, b"mvex/trex"))
    for trak in _find_boxes(moov, b"trak") if durations else ():
        if _find_boxes(trak, b"mdia/hdlr")[0][8:12] == b"vide":
            headers = (_find_boxes(trak, path)[0] for path in (b"tkhd", b"mdia/mdhd"))
            track_id, timescale = (struct.unpack_from(">I", box, 20 if box[0] else 12)[0] for box in headers)
            description = b"".join(_find_boxes(trak, b"mdia/minf/stbl/stsd"))
            return _VideoTrack(track_id, timescale, durations.get(track_id, 0), description)
    return None


def _parse_fragment(moof: bytes, track: _VideoTrack) -> tuple[float | None, float, bool] | None:
    """The track's decode time and duration in seconds, and whether its data offsets are relative to the fragment."""
    for traf in _find_boxes(moof, b"traf"):
        tfhd = _find_boxes(traf, b"tfhd")[0]
        flags, track_id = struct.unpack_from(">II", tfhd)
        if track_id != track.track_id:
            continue
        default_duration, ticks = track.default_duration, 0
        if flags & 0x8:
            (default_duration,) = struct.unpack_from(">I", tfhd, 8 + 8 * (flags & 0x1) + 2 * (flags & 0x2))
        for trun in _find_boxes(traf, b"trun"):
            run_flags, sample_count = struct.unpack_from(">II", trun)
            if run_flags & 0x100:
                field_count, offset = (run_flags & 0xF00).bit_count(), 8 + 4 * (run_flags & 0x5).bit_count()
                ticks += int(np.frombuffer(trun, ">u4", sample_count * field_count, offset)[::field_count].sum())
            else:
                ticks += sample_count * default_duration
        starts = [
            int.from_bytes(tfdt[4 : 12 if tfdt[0] else 8]) / track.timescale for tfdt in _find_boxes(traf, b"tfdt")
        ]
        return starts[0] if starts else None, ticks / track.timescale, not flags & 0x1
    return None
