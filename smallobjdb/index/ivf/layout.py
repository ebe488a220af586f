"""The inverted file on disk: segments of entries, sorted by cell and split into chunks for zero-copy reads."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from smallobjdb.index.segments import Segment, SegmentSpaces
from smallobjdb.pixels.runs import compute_visibility_mask
from smallobjdb.storage.keyspace import Keyspace, pack_key

QUANTISER_SPACE, DIRECTORY_SPACE, CHUNK_SPACE = "centres.sift", "directory.sift", "chunk.sift"
SPACES = SegmentSpaces("table.sift", (DIRECTORY_SPACE, CHUNK_SPACE), (QUANTISER_SPACE,))

LANES = 8  # signatures are interleaved in blocks of eight, so that one vector holds the same word of each
# An entry stores the first 192 bits of its signature: at equal size, more features give better recall than more bits.
ENTRY_WORDS = 3
BLOCK_WORDS = LANES * ENTRY_WORDS
CHUNK_ENTRIES = 1816  # the most whole blocks that keep a chunk within 64 kB
# Offsets within a chunk, in 64-bit words. LMDB puts a large value 16 bytes into a page, and six words of padding then
# align the signatures to cache lines.
SIGNATURES_AT = 6
KEYPOINTS_AT = SIGNATURES_AT + ENTRY_WORDS * CHUNK_ENTRIES
RUNS_AT = KEYPOINTS_AT + CHUNK_ENTRIES
CHUNK_WORDS = RUNS_AT + CHUNK_ENTRIES // 2


@dataclass(frozen=True)
class IvfEntries:
    """Features with the run that each belongs to."""

    keypoints: NDArray[np.uint64]
    signatures: NDArray[np.uint64]
    """(n, ENTRY_WORDS)"""
    runs: NDArray[np.uint32]

    def __len__(self) -> int:
        return len(self.runs)

    def __getitem__(self, index: slice | NDArray[np.int64]) -> IvfEntries:
        signatures = self.signatures[index] if isinstance(index, slice) else self.signatures.take(index, axis=0)
        return IvfEntries(self.keypoints[index], signatures, self.runs[index])

    @staticmethod
    def concatenate(parts: list[IvfEntries]) -> IvfEntries:
        return IvfEntries(
            np.concatenate([np.empty(0, np.uint64), *(part.keypoints for part in parts)]),
            np.concatenate([np.empty((0, ENTRY_WORDS), np.uint64), *(part.signatures for part in parts)]),
            np.concatenate([np.empty(0, np.uint32), *(part.runs for part in parts)]),
        )

    def find_visible(self, masks: NDArray[np.uint32], first: int = 0) -> NDArray[np.int64]:
        """Return the indices of the entries in a picture that `masks` selects. masks[0] is for run `first`."""
        return np.flatnonzero(compute_visibility_mask(self.keypoints, masks[self.runs - first]))

    def compute_hashes(self) -> NDArray[np.uint64]:
        """Return a uniformly distributed hash of each entry's content."""
        return (self.keypoints ^ self.signatures[:, 0] ^ self.runs) * np.uint64(0x9E3779B97F4A7C15)

    def sort_by_run(self) -> IvfEntries:
        """Sort by run, deterministically for any input order."""
        return self[np.argsort(self.runs.astype(np.uint64) << 32 | self.compute_hashes() >> 32)]


def count_chunks(segment: Segment) -> int:
    return -(-segment.entries // CHUNK_ENTRIES)


def read_directory(keys: Keyspace, segment: Segment, cells: int) -> NDArray[np.int64]:
    """Read the start offset of each cell, and the end of the last. Validated, since kernels index by it."""
    starts = keys.read_array(DIRECTORY_SPACE, pack_key(segment.id), np.uint32).astype(np.int64)
    if len(starts) != cells + 1 or starts[0] or starts[-1] != segment.entries or (np.diff(starts) < 0).any():
        raise keys.make_damaged_error(f"the directory of segment {segment.id} is out of order")
    return starts


def read_chunk(keys: Keyspace, segment: int, chunk: int) -> NDArray[np.uint64]:
    words = keys.read_array(CHUNK_SPACE, pack_key(segment, chunk), np.uint64)
    if len(words) != CHUNK_WORDS:
        raise keys.make_damaged_error(f"chunk {chunk} of segment {segment} has the wrong size")
    return words


def read_entries(keys: Keyspace, segment: int, first: int, end: int) -> IvfEntries:
    """A copy of a range of a segment's entries."""
    chunks = range(first // CHUNK_ENTRIES, -(-end // CHUNK_ENTRIES))
    signatures = np.empty((len(chunks), CHUNK_ENTRIES // LANES, LANES, ENTRY_WORDS), np.uint64)
    keypoints, runs = (np.empty((len(chunks), CHUNK_ENTRIES), dtype) for dtype in (np.uint64, np.uint32))
    for row, index in enumerate(chunks):
        chunk = read_chunk(keys, segment, index)
        signatures[row] = chunk[SIGNATURES_AT:KEYPOINTS_AT].reshape(-1, ENTRY_WORDS, LANES).transpose(0, 2, 1)
        keypoints[row], runs[row] = chunk[KEYPOINTS_AT:RUNS_AT], chunk[RUNS_AT:].view(np.uint32)
    skip = chunks.start * CHUNK_ENTRIES
    return IvfEntries(keypoints.ravel(), signatures.reshape(-1, ENTRY_WORDS), runs.ravel())[first - skip : end - skip]


def scan_runs(keys: Keyspace, segment: Segment, first: int, end: int) -> Iterator[IvfEntries]:
    """Yield a segment's entries for runs [first, end). Entries are sorted by cell, so every chunk is read."""
    first = max(first, segment.first)
    for index in range(count_chunks(segment) if first < min(end, segment.end) else 0):
        chunk = read_chunk(keys, segment.id, index)
        runs = chunk[RUNS_AT:].view(np.uint32)[: segment.entries - index * CHUNK_ENTRIES]
        if len(slots := np.flatnonzero((first <= runs) & (runs < end))):
            blocks = chunk[SIGNATURES_AT:KEYPOINTS_AT].reshape(-1, ENTRY_WORDS, LANES)
            signatures = blocks.transpose(0, 2, 1).reshape(-1, ENTRY_WORDS).take(slots, axis=0)
            yield IvfEntries(chunk[KEYPOINTS_AT:RUNS_AT][slots], signatures, runs[slots])
