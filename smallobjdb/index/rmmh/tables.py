"""The paper's L RMMH tables, each sorted by a range of signature bits. They are stored only on request.

Collisions are checked on whole signatures, which the store does not otherwise retain, so each segment also has a record
of every feature of its runs. A run's entries are valid until one of its pictures is removed. A reader builds missing
tables in temporary files. The manifest's `quantiser` field holds the table count.
"""

import mmap
import tempfile
import threading
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from smallobjdb.errors import Error
from smallobjdb.features.keypoint_format import SIGNATURE_WORDS
from smallobjdb.index.segments import SegmentSpaces
from smallobjdb.pixels.runs import compute_picture_masks, unpack_features
from smallobjdb.pixels.sift_features import load_run_features
from smallobjdb.storage.keyspace import pack_key
from smallobjdb.storage.snapshot import Snapshot
from smallobjdb.threads import parallel_map

Integers = NDArray[np.int64]
Words = NDArray[np.uint64]

RUNS_SPACE, RECORD_SPACE, TABLE_SPACE = "rmmh-runs.sift", "rmmh-features.sift", "rmmh-table.sift"
SPACES = SegmentSpaces("rmmh.sift", (RUNS_SPACE, RECORD_SPACE, TABLE_SPACE))
KEY_BITS = 32  # an entry is key << 32 | feature index. The bucket of any key prefix is a range of entries.
MAX_TABLES = 64
MAX_FEATURES = 1 << 23  # in a segment. One of its tables is in memory at a time, at about 30 bytes a feature.
FIRST_BITS = [int(f"{table:08b}"[::-1], 2) for table in range(MAX_TABLES)]
"""The first bit of each table's key: 0, 128, 64, 192, 32... so that the first L keys overlap minimally."""
_RECORD_WORDS = 1 + SIGNATURE_WORDS
_BATCH_RUNS = 16  # their signatures fit the cache


def _extract_keys(signatures: Words, table: int) -> Words:
    """Return a table's keys. The bit range wraps around at the end of the signature."""
    word, shift = divmod(FIRST_BITS[table], 64)
    joined = signatures[:, word] >> shift | signatures[:, (word + 1) % SIGNATURE_WORDS] << 64 - shift
    return (joined & (1 << KEY_BITS) - 1).view(np.uint64)


def compute_buckets(signatures: Words, tables: int, bits: int) -> Words:
    """(n, tables) h_l(x), for keys of this many bits."""
    return np.stack([_extract_keys(signatures, table) >> KEY_BITS - bits for table in range(tables)], axis=1)


class HashTables:
    """One segment's tables, over the concatenated features of its runs. Valid as long as its snapshot."""

    def __init__(self, snapshot: Snapshot, listing: Integers, id: int = 0, stored: int = 0) -> None:
        """`listing` has three rows: the runs, their numbers of features, and their masks of live pictures."""
        self.id, self.listing = id, listing
        self.runs, sizes, masks = listing
        self.starts, now = np.cumsum(np.r_[0, sizes]), _get_live_masks(snapshot)[self.runs]
        self.current = now == masks
        """Mask of the runs that are unchanged since indexing. The entries of the others are stale."""
        self.live = int(sizes[self.current].sum())
        self.altered = bool(now[~self.current].any())
        """Whether a run is partly removed, so that its remaining pictures' features are in no table."""
        self.slot_bits = max(int(self.starts[-1]).bit_length() - 3, 1)  # four to eight entries to a slot
        self.stored = stored
        self._lock = threading.Lock()
        self.records: list[Words] = []
        """Of the current runs, once they have been read or made."""
        self._tables: list[Words] = []
        self._record_addresses = np.zeros(len(self.runs), np.int64)

    @property
    def directory_words(self) -> int:
        return (1 << self.slot_bits) // 2 + 1

    def read_records(self, snapshot: Snapshot) -> list[Words]:
        if not self.records:
            names = [pack_key(self.id, run) for run in self.runs[self.current].tolist()]
            records = [snapshot.read_array(RECORD_SPACE, name, np.uint64) for name in names]
            if list(map(len, records)) != (_RECORD_WORDS * self.listing[1, self.current]).tolist():
                raise snapshot.make_damaged_error(f"a record of RMMH segment {self.id} has the wrong size")
            self.records = records
        return self.records

    def make_table(self, snapshot: Snapshot, table: int) -> Words:
        """A directory of where each slot of keys starts, and then the sorted entries of the current runs."""
        words = np.zeros(self.directory_words + self.live, np.uint64)
        entries, records, at = words[self.directory_words :], self.read_records(snapshot), 0
        entries[:] = np.flatnonzero(self.current.repeat(np.diff(self.starts)))
        for first in range(0, len(records), _BATCH_RUNS):
            batch = [unpack_features(record).signatures for record in records[first : first + _BATCH_RUNS]]
            keys = _extract_keys(np.concatenate(batch), table)
            entries[at : at + len(keys)] |= keys << KEY_BITS
            at += len(keys)
        entries.sort()
        words.view(np.uint32)[1 : (1 << self.slot_bits) + 1] = self._compute_slot_ends(entries)
        return words

    def _compute_slot_ends(self, entries: Words) -> Integers:
        return np.bincount((entries >> 64 - self.slot_bits).view(np.int64), minlength=1 << self.slot_bits).cumsum()

    def read_table(self, snapshot: Snapshot, table: int) -> Words:
        words = snapshot.read_array(TABLE_SPACE, pack_key(self.id, table), np.uint64)
        if len(words) != self.directory_words + self.starts[-1]:
            raise snapshot.make_damaged_error(f"RMMH table {table} of segment {self.id} has the wrong size")
        return words

    def is_table_valid(self, snapshot: Snapshot, table: int) -> bool:
        words = self.read_table(snapshot, table)
        entries, directory = words[self.directory_words :], words.view(np.uint32)[: (1 << self.slot_bits) + 1]
        counting = np.r_[self.current.repeat(np.diff(self.starts)), True]
        counted = entries[counting.take(entries.astype(np.uint32), mode="clip")]
        return np.array_equal(directory, np.r_[0, self._compute_slot_ends(entries)]) and np.array_equal(
            counted, self.make_table(snapshot, table)[self.directory_words :]
        )

    def load_addresses(self, snapshot: Snapshot, tables: int) -> tuple[Integers, Integers]:
        """Return the addresses of the first `tables` tables, and of each run's record (0 if stale)."""
        with self._lock:
            if not self._tables:
                self._record_addresses[self.current] = _get_addresses(self.read_records(snapshot))
            self._tables += [self.read_table(snapshot, n) for n in range(len(self._tables), min(tables, self.stored))]
            if len(self._tables) < tables:
                self._tables += _spill_arrays(self.make_table(snapshot, n) for n in range(len(self._tables), tables))
            return _get_addresses(self._tables[:tables]), self._record_addresses


def _get_live_masks(snapshot: Snapshot) -> NDArray[np.uint32]:
    return snapshot.cache.get_or_compute(
        ("masks", None), lambda: compute_picture_masks(snapshot.rows.load_all(), snapshot.get_filter_mask(None))
    )


def _spill_arrays(arrays: Iterable[Words]) -> list[Words]:
    """Write arrays to an unlinked temporary file, and return memory-mapped views of them."""
    try:
        with tempfile.TemporaryFile(prefix="smallobjdb-") as file:
            ends = np.cumsum([file.write(array.data) // 8 for array in arrays])
            file.flush()
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise Error(f"The RMMH tables cannot be written to {tempfile.gettempdir()}: {error.strerror}.") from None
    return np.split(np.frombuffer(mapped, np.uint64), ends[:-1])


def _get_addresses(arrays: list[Words]) -> Integers:
    return np.array([array.__array_interface__["data"][0] for array in arrays], np.int64)


def read_segments(snapshot: Snapshot) -> list[HashTables]:
    result = []
    for listed in SPACES.read_manifest(snapshot).segments:
        listing = snapshot.read_array(RUNS_SPACE, pack_key(listed.id), np.uint32).astype(np.int64).reshape(3, -1)
        result.append(HashTables(snapshot, listing, listed.id, listed.quantiser))
    return result


def build_segments(snapshot: Snapshot, ids: Integers) -> Iterator[HashTables]:
    """Yield temporary segments of bounded size for the runs among `ids`, reusing valid stored records."""
    rows, masks = snapshot.rows.load_all(), _get_live_masks(snapshot)
    runs = ids[masks[ids] > 0]
    owners = {run: segment.id for segment in read_segments(snapshot) for run in segment.runs[segment.current].tolist()}

    def load_record(run: int) -> Words:
        if run in owners:
            return snapshot.read_array(RECORD_SPACE, pack_key(owners[run], run), np.uint64)
        features, _ = load_run_features(snapshot, run)
        return np.concatenate([features.keypoints, features.signatures.ravel()])

    estimates = np.bincount(np.arange(len(rows)) - rows["offset"], rows["features"], len(rows))[runs]
    for batch in np.split(runs, np.flatnonzero(np.diff(estimates.cumsum() // MAX_FEATURES)) + 1):
        # The last word keeps the file from being empty, which could not be mapped.
        *records, _ = _spill_arrays(chain(parallel_map(load_record, batch.tolist()), [np.zeros(1, np.uint64)]))
        sizes = np.array([len(record) // _RECORD_WORDS for record in records], np.int64)
        if len(batch):
            segment = HashTables(snapshot, np.stack([batch, sizes, masks[batch]]))
            segment.records = records
            yield segment


def get_segments(snapshot: Snapshot) -> list[HashTables]:
    """Return stored and temporary segments that together contain every feature once."""

    def load_segments() -> list[HashTables]:
        stored, missing = read_segments(snapshot), np.ones(snapshot.rows.length, bool)
        for segment in stored:
            missing[segment.runs[segment.current]] = False
        return [*stored, *build_segments(snapshot, np.flatnonzero(missing))]

    return snapshot.cache.get_or_compute(SPACES.manifest, load_segments)


def has_current_tables(snapshot: Snapshot, tables: int) -> bool:
    stored, runs = read_segments(snapshot), np.count_nonzero(_get_live_masks(snapshot))
    enough = SPACES.read_manifest(snapshot).quantiser >= tables and all(segment.stored >= tables for segment in stored)
    return enough and sum(int(segment.current.sum()) for segment in stored) == runs
