"""Scanning a transport stream for its services and the byte ranges in which each has constant parameters."""

import bisect
import functools
import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from smallobjdb.errors import UnreadableError
from smallobjdb.media.file_access import describe_file_error, open_file
from smallobjdb.media.transport import clock, packets
from smallobjdb.media.transport.clock import WRAP_TICKS, FileClock, TimestampSpan
from smallobjdb.media.transport.packets import PACKET_BYTES, Integers, PacketBlock
from smallobjdb.media.transport.tables import PROGRAMME_MAP, StreamListing, TableChange, TableParser

MIN_JUNK_BYTES = 8 * PACKET_BYTES  # Anything shorter is a truncated packet.

# Stream types of ISO 13818-1: MPEG-1, -2 and -4, H.264, JPEG 2000, HEVC, VVC, the AVS family, Dirac and VC-1.
_VIDEO_TYPES = {0x01, 0x02, 0x10, 0x1B, 0x21, 0x24, 0x33, 0x42, 0xD1, 0xD2, 0xD4, 0xEA}
_LAYER_TYPES = {0x1F, 0x20, 0x25, 0x26, 0x28, 0x29, 0x2A, 0x2B, 0x36}  # These only enhance another video stream.
_PRIVATE_STREAM, _PRIVATE_TYPE = 0xBD, 0x06
_POINT_TICKS = 1 << 18  # Continuous timestamps are subsampled to two per this interval (3 seconds).


@dataclass(frozen=True)
class TransportSection:
    """A byte range in which a programme's PID, codec and name are constant."""

    pid: int
    window_byte: int
    """Where FFmpeg starts to read, so that it sees the tables just before the first frame."""
    first_byte: int
    end_byte: int
    spans: list[TimestampSpan]
    start: float
    end: float


@dataclass(eq=False)
class Service:
    """One programme's video throughout the file."""

    number: int | None
    name: str | None
    first_byte: int
    pids: list[int] = field(default_factory=list)
    sections: list[TransportSection] = field(default_factory=list)
    """Empty if it is scrambled throughout."""


@dataclass(frozen=True)
class TransportLayout:
    services: list[Service]
    clock: FileClock
    end: float
    """The time of the last audio or video of any programme."""
    size: int
    local_time: bool
    """The broadcaster's clock gives local time and not UTC."""
    lists_video: bool
    junk: list[tuple[int, int]]
    scrambled: dict[int, Integers]
    """The positions of scrambled pictures, by packet id."""

    def get_range_error(self, pids: list[int], first_byte: int, end_byte: int) -> str | None:
        """Why a byte range is undecodable, or None if the cause is signal loss."""
        for pid in self.scrambled.keys() & pids:
            if np.diff(np.searchsorted(self.scrambled[pid], [first_byte, end_byte])) > 1:
                return "it is scrambled"
        junk = sum(max(0, min(end, end_byte) - max(start, first_byte)) for start, end in self.junk)
        return (
            "that part of the file is blank or garbled"
            if junk >= max(MIN_JUNK_BYTES, (end_byte - first_byte) / 2)
            else None
        )


def read_layout(path: Path, until: float = math.inf) -> TransportLayout:
    """The layout of the file as it is now. With `until`, reading stops a little after that many seconds."""
    try:
        status = path.stat()
        return _scan_layout(path, until, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    except OSError as error:
        raise UnreadableError(describe_file_error(error)) from None


@functools.lru_cache(maxsize=32)
def _scan_layout(path: Path, until: float, version: tuple[int, ...]) -> TransportLayout:
    scan, next_check = _LayoutScanner(), 8
    with open_file(path) as file:
        for count, block in enumerate(packets.read_blocks(file), 1):
            scan.add(block)
            if count == next_check and until < math.inf:
                next_check += count // 2
                # A minute more takes in the time table that follows any jump before `until`.
                layout = scan.build_layout(file.tell())
                if layout.services and layout.end > until + 60:
                    return layout
        return scan.build_layout(file.tell())


class _LayoutScanner:
    def __init__(self) -> None:
        self._tables = TableParser()
        self._listings: dict[int, list[TableChange[StreamListing]]] = {}
        self._points: dict[tuple[int, bool], list[Integers]] = defaultdict(list)
        """(position, stamp, delay) by packet id, and by whether they are clock references."""
        self._video_pids: set[int] = set()
        self._scrambled: dict[int, list[Integers]] = defaultdict(list)
        self._new_clocks: list[int] = []
        self._junk: list[tuple[int, int]] = []

    def add(self, block: PacketBlock) -> None:
        self._junk += [(start, end) for start, end in block.junk if end - start >= MIN_JUNK_BYTES]
        starts, scrambled = block.starts_unit, block.scrambled
        rows = np.flatnonzero(starts & ~scrambled)
        heads = block.extract_payload_heads(rows)
        self._tables.pids.update(block.pids[rows[(heads[:, 0] == 0) & (heads[:, 1] == PROGRAMME_MAP)]].tolist())
        for row in np.flatnonzero(np.isin(block.pids, list(self._tables.pids)) & ~scrambled).tolist():
            self._tables.add(int(block.pids[row]), int(block.positions[row]), block.packets[row].tobytes())
        self._add_stamps(block, rows, heads)
        for pid in np.unique(block.pids[starts & scrambled]).tolist():
            self._scrambled[pid].append(block.positions[starts & scrambled & (block.pids == pid)])
        rows, references, is_new = block.extract_clock_references()
        self._new_clocks += block.positions[rows[is_new]].tolist()
        self._add_points(block, rows, references, np.zeros_like(references), is_reference=True)

    def _add_stamps(self, block: PacketBlock, rows: Integers, heads: Integers) -> None:
        """Collect audio and video timestamps. Those of subtitles and teletext are sparse and often wrong."""
        is_stamped = (heads[:, :3] == (0, 0, 1)).all(axis=1) & (heads[:, 6] >> 6 == 2) & (heads[:, 7] >= 0x80)
        is_text = (heads[:, 3] == _PRIVATE_STREAM) & (heads[:, 8] > 10)  # Teletext pads its header.
        is_text |= (heads[:, 3] == _PRIVATE_STREAM) & (heads[:, 14] == 0x20) & (heads[:, 15] == 0)
        rows, heads = rows[is_stamped & ~is_text], heads[is_stamped & ~is_text]
        pts = packets.unpack_timestamps(heads[:, 9:14])
        dts = np.where(heads[:, 7] >= 0xC0, packets.unpack_timestamps(heads[:, 14:19]), pts)
        self._video_pids.update(block.pids[rows[heads[:, 3] >> 4 == 0xE]].tolist())
        delays = np.where(clock.is_smooth(pts - dts), (pts - dts) % WRAP_TICKS, 0)
        self._add_points(block, rows, dts, delays * (delays < WRAP_TICKS // 2), is_reference=False)

    def _add_points(
        self, block: PacketBlock, rows: Integers, stamps: Integers, delays: Integers, is_reference: bool
    ) -> None:
        points, pids = np.column_stack([block.positions[rows], stamps, delays]), block.pids[rows]
        for pid in np.unique(pids).tolist():
            pid_points = points[pids == pid]
            is_boundary = (np.diff(pid_points[:, 1] // _POINT_TICKS) != 0) | ~clock.is_smooth(np.diff(pid_points[:, 1]))
            self._points[pid, is_reference].append(pid_points[np.r_[True, is_boundary] | np.r_[is_boundary, True]])

    def build_layout(self, size: int) -> TransportLayout:
        listings = self._listings = self._tables.build_listings()
        spans = [
            span
            for (pid, is_reference), points in self._points.items()
            # A lone packet with an id that no table lists is a damaged packet of another stream.
            if pid in listings or not listings or sum(map(len, points)) > 2
            for span in clock.split_into_spans(pid, np.concatenate(points), is_reference=is_reference)
        ]
        retuned = [change.position for changes in self._tables.names.values() for change in changes[1:]]
        retuned += [changes[0].position for changes in listings.values()]
        for changes in listings.values():
            retuned += [
                new.position
                for old, new in itertools.pairwise(changes)
                if set(old.value.services).isdisjoint(new.value.services)
            ]
        file_clock = clock.build_file_clock(spans, sorted(self._new_clocks + retuned), self._tables.times)
        listed = {
            pid
            for pid, changes in listings.items()
            if any(change.value.stream_type in _VIDEO_TYPES for change in changes)
        }
        scrambled = {pid: np.concatenate(self._scrambled[pid]) for pid in listed & self._scrambled.keys()}
        services = self._build_services(listed | self._video_pids, file_clock.spans, size)
        for pid in sorted(scrambled.keys() - {pid for service in services for pid in service.pids}):
            if len(scrambled[pid]) > 1:
                for number in listings[pid][0].value.services:
                    services.append(Service(number, self._get_service_name(number, 0), int(scrambled[pid][0]), [pid]))
        end = max((span.end + (span.delay or 0) for span in file_clock.spans), default=0.0)
        return TransportLayout(
            services, file_clock, end, size, self._tables.is_isdb, bool(listed), self._junk, scrambled
        )

    def _build_services(self, video_pids: set[int], spans: list[TimestampSpan], size: int) -> list[Service]:
        """A section continues the service with its name, or else its number, unless that is still running."""
        sections = [
            entry
            for pid in sorted(video_pids)
            for entry in self._find_sections(
                pid, [span for span in spans if span.pid == pid and span.delay is not None], size
            )
        ]
        services: list[Service] = []
        for section, number, name in sorted(sections, key=lambda entry: entry[0].first_byte):
            service = next(
                (candidate for candidate in services if _is_continuation(candidate, section, number, name)), None
            )
            if service is None:
                scrambled_positions = [int(position[0]) for position in self._scrambled.get(section.pid, [])[:1]]
                services.append(service := Service(number, name, min([section.first_byte, *scrambled_positions])))
            service.sections.append(section)
            service.pids.append(section.pid)
        # Sort programmes that are present from the start first, then by number.
        return sorted(
            services,
            key=lambda candidate: (max(0, candidate.sections[0].start // 10), candidate.number or 0, candidate.pids[0]),
        )

    def _find_sections(
        self, pid: int, spans: list[TimestampSpan], size: int
    ) -> list[tuple[TransportSection, int | None, str | None]]:
        """(section, service number, service name) for each service that uses `pid`."""
        listings = self._listings.get(pid) or [TableChange(0, StreamListing((0,), _PRIVATE_TYPE))]
        sections = []
        for number in sorted({number for change in listings for number in change.value.services}):
            types = [
                TableChange(position, listing.stream_type if number in listing.services else None)
                for position, listing in listings
            ]
            retyped = [new.position for old, new in itertools.pairwise(types) if old.value != new.value]
            renamed = [change.position for change in self._tables.names.get(number, [])[1:]]
            for edge, end in itertools.pairwise(sorted({0, size, *renamed, *retyped})):
                inside = [span for span in spans if span.positions[0] < end and span.positions[-1] >= edge]
                stream_type = _get_value_at(types, edge)
                is_video = stream_type in _VIDEO_TYPES or (stream_type is not None and pid in self._video_pids)
                if inside and is_video and stream_type not in _LAYER_TYPES:
                    first = max(edge, int(inside[0].positions[0]))
                    start, stop = (
                        inside[index].interpolate_time(byte) + (inside[index].delay or 0)
                        for index, byte in ((0, first), (-1, end))
                    )
                    section = TransportSection(
                        pid, max(edge, first - 8 * PACKET_BYTES), first, end, inside, start, stop
                    )
                    sections.append((section, number or None, self._get_service_name(number, first)))
        return sections

    def _get_service_name(self, number: int | None, position: int) -> str | None:
        return None if self._tables.is_isdb else _get_value_at(self._tables.names.get(number or 0, []), position)


def _is_continuation(service: Service, section: TransportSection, number: int | None, name: str | None) -> bool:
    last = service.sections[-1]
    is_over = min(last.end_byte, last.spans[-1].positions[-1]) <= section.first_byte
    return bool(is_over) and service.name == name and (name is not None or service.number in (number, None))


def _get_value_at[T](changes: list[TableChange[T]], position: int) -> T | None:
    """The value at byte `position`. Tables repeat, so the first value also applies before it."""
    index = bisect.bisect(changes, position, key=lambda change: change.position)
    return changes[max(0, index - 1)].value if changes else None
