"""Parsing the transport stream tables that give stream types, service names and the time.

They are the programme association and map tables (ISO 13818-1), the service description and time tables of DVB
(ETSI EN 300 468), and the channel and time tables of ATSC (A/65).
"""

import bisect
import contextlib
import re
import zlib
from collections import defaultdict, deque
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from smallobjdb.media.transport.text import decode_dvb_text, strip_unprintable

_PROGRAMME_ASSOCIATION, PROGRAMME_MAP = 0x00, 0x02
_SERVICE_DESCRIPTION, _DVB_TIME, _DVB_TIME_WITH_OFFSET = 0x42, 0x70, 0x73
_ATSC_CHANNELS, _ATSC_TIME = (0xC8, 0xC9), 0xCD
_ISDB_BROADCASTER = 0xC4
_SERVICE_DESCRIPTOR, _ISDB_COMPONENT = 0x48, 0xFD
_ISDB_CAPTIONS_OR_DATA = b"\0\x08", b"\0\x0c", b"\0\x12"
_CHECKSUM_BYTES = 4
_MAX_MAP_INTERVAL_BYTES = 4 << 20  # Every map repeats within half a second, which is less than this in any multiplex.
_PLACEHOLDER_NAME = re.compile(r"Service\d\d")  # FFmpeg's default service name.

_UNIX_EPOCH_DAY = 40_587  # DVB counts modified Julian days.
_GPS_EPOCH = datetime(1980, 1, 6, tzinfo=UTC).timestamp()
_MIN_TIME = datetime(1994, 1, 1, tzinfo=UTC).timestamp()  # A clock that is older than digital television was never set.
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class StreamListing(NamedTuple):
    """The programme map entry of one stream."""

    services: tuple[int, ...]
    """Several if they share the stream, as regional variants do."""
    stream_type: int


class TableChange[T](NamedTuple):
    position: int
    value: T


class TableParser:
    """Parses table packets in file order, and records each change with its byte position."""

    def __init__(self) -> None:
        self.pids = {0x00, 0x11, 0x14, 0x24, 0x1FFB}
        """The packet ids that carry tables. The caller adds those of programme maps."""
        self.names: dict[int, list[TableChange[str]]] = defaultdict(list)
        """By the number of the service."""
        self.times: list[TableChange[float]] = []
        """Readings of the broadcaster's clock, in seconds since 1970."""
        self.is_isdb = False
        """ISDB uses DVB's tables, but with local time and a different character encoding."""
        self._associations: list[TableChange[frozenset[int]]] = []
        """The numbers of the services in the multiplex."""
        self._maps: list[tuple[int, int, dict[int, int]]] = []
        """The position, the service and the stream type by packet id of each programme map that changes anything."""
        self._current_maps: dict[int, dict[int, int]] = {}
        self._partial_sections: dict[int, bytes] = {}
        self._latest_sections: dict[int, bytes] = {}
        self._bad_crc_sections: dict[int, deque[bytes]] = defaultdict(lambda: deque(maxlen=8))

    def add(self, pid: int, position: int, packet: bytes) -> None:
        payload = packet[5 + packet[4] :] if packet[3] & 0x20 else packet[4:]
        if packet[1] & 0x40 and payload:
            self._append_payload(pid, position, payload[1 : 1 + payload[0]])
            self._partial_sections[pid], payload = b"", payload[1 + payload[0] :]
        self._append_payload(pid, position, payload)

    def build_listings(self) -> dict[int, list[TableChange[StreamListing]]]:
        """By packet id. Services of one association table share a stream; any other service takes it over."""
        listings: dict[int, list[TableChange[StreamListing]]] = defaultdict(list)
        stream_types: dict[int, dict[int, int]] = {}
        for position, service, streams in self._maps:
            previous, stream_types[service] = stream_types.get(service, {}), streams
            siblings = self._find_multiplex(service, position)
            for pid in streams | previous:
                if not (services := tuple(sorted(other for other in siblings if pid in stream_types.get(other, ())))):
                    continue
                listing, changes = StreamListing(services, stream_types[services[0]][pid]), listings[pid]
                # A service's first map may merely come later in the same cycle of tables as its sibling's.
                last = changes[-1] if changes and not previous and len(services) > 1 else None
                if (
                    last
                    and position - last.position < _MAX_MAP_INTERVAL_BYTES
                    and service in self._find_multiplex(last.value.services[0], last.position)
                ):
                    changes[-1] = TableChange(last.position, listing)
                else:
                    _append_change(changes, position, listing)
        return dict(listings)

    def _find_multiplex(self, service: int, position: int) -> frozenset[int]:
        """The services of the association table in force at `position`, or of the next, if that lists `service`."""
        index = max(0, bisect.bisect(self._associations, position, key=lambda change: change.position) - 1)
        candidates = (change.value for change in self._associations[index : index + 2])
        return next((services for services in candidates if service in services), frozenset([service]))

    def _append_payload(self, pid: int, position: int, payload: bytes) -> None:
        """A section of a table may span packets, and a packet may hold several sections."""
        if pid not in self._partial_sections:
            return
        data = self._partial_sections.pop(pid) + payload
        while data and data[0] != 0xFF:
            if len(data) < 3 or len(data) < (length := 3 + _read_bits(data, 1, 12)):
                self._partial_sections[pid] = data
                return
            section, data = data[:length], data[length:]
            if section != self._latest_sections.get(pid) and self._is_valid_section(pid, section):
                self._latest_sections[pid] = section
                with contextlib.suppress(IndexError, ValueError):  # Ignore a malformed table.
                    self._parse_section(pid, position, section)

    def _is_valid_section(self, pid: int, section: bytes) -> bool:
        """Accept a bad CRC if the section repeats exactly, because some muxers always compute it wrongly."""
        is_repeat = section in self._bad_crc_sections[pid]
        if section[0] == _DVB_TIME or is_repeat or _has_valid_crc(section):  # The time table has no checksum.
            return True
        self._bad_crc_sections[pid].append(section)
        return False

    def _parse_section(self, pid: int, position: int, section: bytes) -> None:
        table, body = section[0], section[:-_CHECKSUM_BYTES]
        if (
            table in (_PROGRAMME_ASSOCIATION, PROGRAMME_MAP, _SERVICE_DESCRIPTION, *_ATSC_CHANNELS)
            and not section[5] & 1
        ):
            return  # current_next_indicator is 0: the table announces a version that does not apply yet.
        if table == _PROGRAMME_ASSOCIATION and pid == 0x00:
            services = frozenset(_read_bits(body, offset, 16) for offset in range(8, len(body) - 3, 4)) - {0}
            if not self._associations or self._associations[-1].value != services:
                self._associations.append(TableChange(position, services))
                self._latest_sections, self._current_maps = {pid: section}, {}
        elif table == PROGRAMME_MAP:
            service, streams = _read_bits(body, 3, 16), {}
            for entry, descriptors in _iter_entries(body[12 + _read_bits(body, 10, 12) :], 5):
                self.is_isdb |= _find_descriptor(descriptors, _ISDB_COMPONENT).startswith(_ISDB_CAPTIONS_OR_DATA)
                streams[_read_bits(entry, 1, 13)] = entry[0]
            if self._current_maps.get(service) != streams:
                is_listed = bool(self._associations) and service in self._associations[-1].value
                self._current_maps = (self._current_maps if is_listed else {}) | {service: streams}
                self._maps.append((position, service, streams))
        elif table == _SERVICE_DESCRIPTION:
            for entry, descriptors in _iter_entries(body[11:], 5):
                _append_change(self.names[_read_bits(entry, 0, 16)], position, _parse_service_name(descriptors))
        elif table in _ATSC_CHANNELS:
            for entry, _ in _iter_entries(body[10:], 32):
                if entry[22:24] == body[3:5]:  # The table also lists the channels of other multiplexes.
                    _append_change(
                        self.names[_read_bits(entry, 24, 16)],
                        position,
                        strip_unprintable(entry[:14].decode("utf-16-be")),
                    )
        elif table in (_DVB_TIME, _DVB_TIME_WITH_OFFSET) and pid == 0x14:
            hour, minute, second = (int(f"{byte:x}") for byte in section[5:8])
            day = _read_bits(section, 3, 16) - _UNIX_EPOCH_DAY
            self._record_time(position, ((day * 24 + hour) * 60 + minute) * 60 + second)
        elif table == _ATSC_TIME:
            self._record_time(position, _GPS_EPOCH + int.from_bytes(section[9:13]) - section[13])
        elif table == _ISDB_BROADCASTER and pid == 0x24:
            self.is_isdb = True

    def _record_time(self, position: int, seconds: float) -> None:
        if seconds >= _MIN_TIME:
            _append_change(self.times, position, seconds)


def _append_change[T](changes: list[TableChange[T]], position: int, value: T) -> None:
    if value and (not changes or changes[-1].value != value):
        changes.append(TableChange(position, value))


def _has_valid_crc(section: bytes) -> bool:
    """MPEG's checksum is zlib's with the bits of each byte in the other order."""
    return zlib.crc32(section.translate(_REVERSED_BITS)) == 0xFFFFFFFF


def _read_bits(data: bytes, offset: int, bits: int) -> int:
    """The low `bits` bits of the big-endian 16-bit value at `offset`."""
    return (data[offset] << 8 | data[offset + 1]) & (1 << bits) - 1


def _iter_entries(loop: bytes, size: int) -> Iterator[tuple[bytes, bytes]]:
    """Each entry of a table is `size` bytes that end in a length, and then that many bytes of descriptors."""
    while len(loop) >= size:
        end = size + _read_bits(loop, size - 2, 10)
        yield loop[:size], loop[size:end]
        loop = loop[end:]


def _find_descriptor(descriptors: bytes, tag: int) -> bytes:
    """The content of the first descriptor with this tag, which is empty if there is none."""
    while len(descriptors) > 1 and descriptors[0] != tag:
        descriptors = descriptors[2 + descriptors[1] :]
    return descriptors[2 : 2 + descriptors[1]] if len(descriptors) > 1 else b""


def _parse_service_name(descriptors: bytes) -> str:
    if not (service := _find_descriptor(descriptors, _SERVICE_DESCRIPTOR)):
        return ""
    offset = 2 + service[1]  # The provider's name comes first.
    name = decode_dvb_text(service[offset + 1 : offset + 1 + service[offset]])
    return "" if _PLACEHOLDER_NAME.fullmatch(name) else name
