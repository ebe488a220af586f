"""Finding the 188-byte packets of a transport stream, and reading their headers a block at a time (ISO 13818-1)."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from smallobjdb.media.file_types import PACKET_RUN

PACKET_BYTES = 188
BLOCK_BYTES = 4 << 20

_SYNC = 0x47
_PES_HEADER_BYTES = 19  # The header of an elementary packet is this long when it has both of its time stamps.
_MAX_RUN_BYTES = 8 * 204  # `PACKET_RUN` needs this much to recognise packets.

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class PacketBlock:
    """Consecutive packets, excluding those with the transport error indicator."""

    packets: NDArray[np.uint8]
    """(n, 188)."""
    positions: Integers
    """Byte offsets in the file."""
    pids: Integers
    junk: list[tuple[int, int]]
    """The ranges of the file, before or among these packets, that hold no packets."""

    @property
    def starts_unit(self) -> NDArray[np.bool_]:
        """Which packets begin a table or an elementary packet."""
        return self.packets[:, 1] & 0x40 > 0

    @property
    def scrambled(self) -> NDArray[np.bool_]:
        return self.packets[:, 3] & 0xC0 > 0

    def extract_payload_heads(self, rows: Integers) -> Integers:
        """(len(rows), 19): the first bytes of each packet's payload."""
        has_adaptation = self.packets[rows, 3] & 0x20 > 0
        start = np.where(has_adaptation, 5 + self.packets[rows, 4].astype(np.int64), 4)
        columns = np.minimum(start[:, None] + np.arange(_PES_HEADER_BYTES), PACKET_BYTES - 1)
        return self.packets[rows[:, None], columns].astype(np.int64)

    def extract_clock_references(self) -> tuple[Integers, Integers, NDArray[np.bool_]]:
        """The rows that carry a programme clock reference, its value at 90 kHz, and whether it starts a new clock."""
        rows = np.flatnonzero(self.packets[:, 3] & 0x20)
        rows = rows[(self.packets[rows, 4] >= 7) & (self.packets[rows, 5] & 0x10 > 0)]
        field = self.packets[rows, 5:11].astype(np.int64)
        return rows, (field[:, 1:] << np.array([32, 24, 16, 8, 0])).sum(axis=1) >> 7, field[:, 0] & 0x80 > 0


def unpack_timestamps(fields: Integers) -> Integers:
    """Unpack (n, 5) bytes into 33-bit time stamps."""
    a, b, c, d, e = fields.T
    return (a >> 1 & 7) << 30 | b << 22 | c >> 1 << 15 | d << 7 | e >> 1


def read_blocks(file: BinaryIO) -> Iterator[PacketBlock]:
    """A capture may start at any byte, pad its packets to 192 or 204 bytes, and lose sync where it is damaged."""
    base = synced_until = stride = 0
    while True:
        file.seek(base)
        data = file.read(BLOCK_BYTES)
        array, offset, starts, junk = np.frombuffer(data, np.uint8), 0, [np.empty(0, np.int64)], []
        while offset + PACKET_BYTES <= len(data):
            if not stride or data[offset] != _SYNC:
                run = PACKET_RUN.search(data, offset)
                if run is None:
                    offset, stride = max(offset, len(data) - _MAX_RUN_BYTES), 0
                    break
                offset, stride = run.start(), _get_stride(run)
                junk.append((synced_until, base + offset))
            # Bound the lookahead, or frequent sync loss would take quadratic time.
            is_synced = array[offset : min(offset + 4096 * stride, len(data) - PACKET_BYTES + 1) : stride] == _SYNC
            count = len(is_synced) if is_synced.all() else int(is_synced.argmin())
            starts.append(offset + stride * np.arange(count))
            offset += stride * count
            synced_until = base + offset
        is_last = len(data) < BLOCK_BYTES
        if is_last:
            junk.append((synced_until, base + len(data)))
        yield _create_block(array, np.concatenate(starts), base, junk)
        if is_last:
            return
        base += offset


def _get_stride(run: re.Match[bytes]) -> int:
    return (len(run[0]) - 1) // 7


def _create_block(data: NDArray[np.uint8], starts: Integers, base: int, junk: list[tuple[int, int]]) -> PacketBlock:
    starts = starts[data[starts + 1] < 0x80]
    packets = sliding_window_view(data, PACKET_BYTES)[starts] if len(starts) else np.empty((0, PACKET_BYTES), np.uint8)
    return PacketBlock(packets, base + starts, (packets[:, 1].astype(np.int64) & 0x1F) << 8 | packets[:, 2], junk)
