"""Visual collisions filtering, equations 8 to 11: from a picture's features to their matches in the whole archive."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from smallobjdb.errors import UsageError
from smallobjdb.features.keypoint_format import FIRST_SHIFT, MAX_RUN_LENGTH, SIGNATURE_BITS, SIGNATURE_WORDS
from smallobjdb.index.rmmh import tables as rmmh_tables
from smallobjdb.index.rmmh.tables import KEY_BITS, MAX_TABLES, Integers, Words, compute_buckets
from smallobjdb.jit import kernel
from smallobjdb.mining.priors import PriorInput
from smallobjdb.simd import count_bits, prefetch, wrap_address
from smallobjdb.storage.ids import to_local_id
from smallobjdb.storage.snapshot import Snapshot
from smallobjdb.tracking.independence import compute_exclusion_mask

MIN_KEY_BITS = 16  # Sixteen tables then use each signature bit once.
MAX_MEAN_BUCKET = 64  # Features. Short keys with many collisions match more precisely than long keys with few.
# Entries per bucket and segment. It bounds the cost of very frequent features, such as a channel logo.
MAX_BUCKET_READ = 256
_MAX_WINDOW_PICTURES = 128  # An upper bound on the stored pictures in one exclusion window.
_FEATURE_NUMBER_MASK = (1 << KEY_BITS) - 1
_FILTER_SIZE = 1 << 13  # Counters in the counting filter: several per entry that a query reads, yet fast to clear.

Limits = tuple[int, int, int, int]
"""K, tau, and the range of feature numbers to skip."""

QUERY, COLLISIONS, DISTANCE, PICTURE, FRAME = range(5)
"""The columns of matches: the feature's index, f_L, the Hamming distance, and the matched picture and packed frame."""


@dataclass(frozen=True, kw_only=True)
class Hashing:
    """The visual settings, with the paper's values."""

    tables: int = 16
    """L."""
    alpha: float = 0.9
    """The probability that a bit agrees between two features at the match threshold."""
    zeta: float = 3.0
    """A feature that collides with this many features of its own picture, including itself, is dropped as texture."""
    neighbours: int = 200
    """K."""

    def __post_init__(self) -> None:
        if not 1 <= self.tables <= MAX_TABLES:
            raise UsageError(f"`tables` must be from 1 to {MAX_TABLES}, got {self.tables}.")
        if not (0 < self.alpha <= 1 and self.zeta > 1 and self.neighbours >= 1):
            raise UsageError(
                f"`alpha` must be in (0, 1], `zeta` over 1 and `neighbours` at least 1, got {self.alpha}, {self.zeta} "
                f"and {self.neighbours}."
            )

    def compute_tau(self, bits: int) -> int:
        """Return equation 10's threshold: the expected collisions at `alpha`.

        Overlapping tables collide together by chance, so it is at least the number of tables that contain any one bit.
        """
        overlapping = math.ceil(self.tables * bits / SIGNATURE_BITS)
        return min(max(math.ceil(self.tables * self.alpha**bits), overlapping), self.tables - 1)


def choose_key_bits(feature_count: int) -> int:
    """Return k, which grows with the feature count so that the mean bucket size is bounded."""
    return min(max((feature_count // MAX_MEAN_BUCKET).bit_length(), MIN_KEY_BITS), KEY_BITS)


def count_self_collisions(buckets: Words) -> NDArray[np.float64]:
    """Equation 9, from (n, L) buckets."""
    table_keys = buckets | np.arange(buckets.shape[1], dtype=np.uint64) << KEY_BITS
    _, inverse, counts = np.unique(table_keys.ravel(), return_inverse=True, return_counts=True)
    return counts[inverse].reshape(buckets.shape).mean(axis=1)


@kernel
def select_nearest_matches(matches: Integers, first: int, end: int, max_neighbours: int) -> int:
    """Apply equation 11 in place to rows `first:end`, which are grouped by query. Return the new end row."""
    write_row, counts = first, np.empty(SIGNATURE_BITS + 1, np.int64)
    while first < end:
        last = first
        counts[:] = 0
        while last < end and matches[last, QUERY] == matches[first, QUERY]:
            counts[matches[last, DISTANCE]] += 1
            last += 1
        radius, remaining = 0, max_neighbours
        while radius < SIGNATURE_BITS and counts[radius] < remaining:
            radius, remaining = radius + 1, remaining - counts[radius]
        for row in range(first, last):
            remaining -= matches[row, DISTANCE] == radius
            if matches[row, DISTANCE] < radius or (matches[row, DISTANCE] == radius and remaining >= 0):
                for column in range(FRAME + 1):
                    matches[write_row, column] = matches[row, column]
                write_row += 1
        first = last
    return write_row


@kernel
def _find_buckets(buckets: Integers, bits: int, tables: Integers, slot_bits: int, bucket_addresses: Integers) -> None:
    """Fill `bucket_addresses` (n, L, 2) with each bucket's start and end address."""
    slots = 1 << slot_bits
    for table in range(len(tables)):
        directory = wrap_address(tables[table], slots + 1, np.uint32)
        base = tables[table] + 4 * slots + 8
        entries = wrap_address(base, directory[slots], np.int64)
        for i in range(len(buckets)):  # Three passes, so that the cache misses of each overlap.
            prefetch(tables[table] + 4 * (buckets[i, table] << slot_bits >> bits))
        for i in range(len(buckets)):
            prefetch(base + 8 * np.int64(directory[buckets[i, table] << slot_bits >> bits]))
        for i in range(len(buckets)):
            for end in range(2):
                bucket = buckets[i, table] + end
                slot = bucket << slot_bits >> bits
                low = high = np.int64(directory[slot])
                if bits > slot_bits and slot < slots:
                    high = np.int64(directory[slot + 1])
                while low < high:
                    middle = (low + high) >> 1
                    is_before = (entries[middle] >> 64 - bits) & (1 << bits) - 1 < bucket
                    low, high = (middle + 1, high) if is_before else (low, middle)
                bucket_addresses[i, table, end] = base + 8 * low


@kernel
def _filter_candidates(
    bucket_addresses: Integers, i: int, limits: Limits, filter_counts: NDArray[np.uint8], numbers: NDArray[np.int32]
) -> int:
    """Write to `numbers` the entries that may be in over tau of query `i`'s buckets, and return their count.

    Most entries are in one bucket only, and a branchless counting filter on the low bits of their numbers drops them.
    `filter_counts` is zero on entry and on exit.
    """
    _, tau, skip_from, skip_to = limits
    entry_count, next_query = 0, min(i + 1, len(bucket_addresses) - 1)
    for table in range(bucket_addresses.shape[1]):
        for address in range(
            bucket_addresses[next_query, table, 0],
            min(bucket_addresses[next_query, table, 1], bucket_addresses[next_query, table, 0] + 1024),
            64,
        ):
            prefetch(address)
        entries = wrap_address(
            bucket_addresses[i, table, 0],
            (bucket_addresses[i, table, 1] - bucket_addresses[i, table, 0]) >> 3,
            np.int64,
        )
        entry_limit = entry_count + MAX_BUCKET_READ
        for j in range(len(entries)):
            numbers[entry_count] = number = entries[j] & _FEATURE_NUMBER_MASK
            entry_count += (number < skip_from) | (number >= skip_to)
            if entry_count == entry_limit:
                break
    for j in range(entry_count):
        filter_counts[numbers[j] & _FILTER_SIZE - 1] = min(filter_counts[numbers[j] & _FILTER_SIZE - 1] + 1, MAX_TABLES)
    candidate_count = 0
    for j in range(entry_count):
        if filter_counts[numbers[j] & _FILTER_SIZE - 1] > tau:
            numbers[candidate_count], candidate_count = numbers[j], candidate_count + 1
    filter_counts[:] = 0
    return candidate_count


@kernel
def _count_collisions(
    signatures: Integers,
    bucket_addresses: Integers,
    runs: tuple[Integers, Integers, Integers],
    limits: Limits,
    matches: Integers,
) -> int:
    """Apply equation 10 to one segment. Fill `matches` and return the row count.

    `runs` contains the run ids, each run's first feature number and each run's record address.
    """
    ids, starts, records = runs
    max_neighbours, tau, _, _ = limits
    size = 2 * MAX_BUCKET_READ
    while size < 2 * MAX_BUCKET_READ * bucket_addresses.shape[1]:
        size *= 2
    slot_numbers, counts, used_slots = np.empty(size, np.int32), np.zeros(size, np.uint8), np.empty(size, np.int32)
    filter_counts, numbers, match_count = np.zeros(_FILTER_SIZE, np.uint8), np.empty(size, np.int32), 0
    for i in range(len(signatures)):
        used_count = 0
        for j in range(_filter_candidates(bucket_addresses, i, limits, filter_counts, numbers)):
            slot = (numbers[j] * 0x9E3779B1 >> 16) & size - 1
            while counts[slot] and slot_numbers[slot] != numbers[j]:
                slot = (slot + 1) & size - 1
            used_slots[used_count], slot_numbers[slot] = slot, numbers[j]
            used_count += counts[slot] == 0
            counts[slot] += 1
        first = match_count
        for j in range(used_count):
            number, collisions = np.int64(slot_numbers[used_slots[j]]), counts[used_slots[j]]
            counts[used_slots[j]] = 0
            if collisions <= tau:
                continue
            run, upper_run = 0, len(ids)
            while upper_run - run > 1:
                middle = (run + upper_run) >> 1
                run, upper_run = (middle, upper_run) if starts[middle] <= number else (run, middle)
            if not records[run]:
                continue
            length, index = starts[run + 1] - starts[run], number - starts[run]
            record, distance = wrap_address(records[run], length * (1 + SIGNATURE_WORDS), np.int64), 0
            for word in range(SIGNATURE_WORDS):
                distance += count_bits(signatures[i, word] ^ record[length + index * SIGNATURE_WORDS + word])
            matches[match_count, QUERY], matches[match_count, COLLISIONS], matches[match_count, DISTANCE] = (
                i,
                collisions,
                distance,
            )
            matches[match_count, PICTURE] = ids[run] + ((record[index] >> FIRST_SHIFT) & MAX_RUN_LENGTH - 1)
            matches[match_count, FRAME], match_count = record[index], match_count + 1
        if match_count - first > max_neighbours:
            match_count = select_nearest_matches(matches, first, match_count, max_neighbours)
    return match_count


def _merge_matches(parts: list[Integers], max_neighbours: int) -> Integers:
    if len(parts) == 1:
        return parts[0]
    matches = np.concatenate([np.empty((0, FRAME + 1), np.int64), *parts])
    matches = matches[np.argsort(matches[:, QUERY], kind="stable")]
    return matches[: select_nearest_matches(matches, 0, len(matches), max_neighbours)]


def _find_matches_on_shard(
    snapshot: Snapshot, signatures: Words, hashing: Hashing, bits: int, excluded_runs: Integers
) -> Integers:
    buckets = compute_buckets(signatures, hashing.tables, bits).view(np.int64)
    bucket_addresses, signed = np.empty((*buckets.shape, 2), np.int64), signatures.astype(np.int64)
    buffer = np.empty((len(signatures) * hashing.neighbours + hashing.tables * MAX_BUCKET_READ, FRAME + 1), np.int64)
    parts: list[Integers] = []
    for segment in rmmh_tables.get_segments(snapshot):
        tables, records = segment.load_addresses(snapshot, hashing.tables)
        skip_from, skip_to = segment.starts[np.searchsorted(segment.runs, excluded_runs - snapshot.base)].tolist()
        _find_buckets(buckets, bits, tables, segment.slot_bits, bucket_addresses)
        runs = segment.runs + snapshot.base, segment.starts, records
        limits = hashing.neighbours, hashing.compute_tau(bits), skip_from, skip_to
        segment_matches = buffer[: _count_collisions(signed, bucket_addresses, runs, limits, buffer)].copy()
        parts = [_merge_matches([*parts, segment_matches], hashing.neighbours)]
    return _merge_matches(parts, hashing.neighbours)


def find_visual_matches(context: PriorInput, hashing: Hashing) -> Integers:
    """Return Z_Q as rows, excluding the query picture and its temporal neighbours in the same recording."""
    view, signatures, bits = context.view, context.features.signatures, choose_key_bits(context.view.feature_count)
    candidates = np.flatnonzero(
        count_self_collisions(compute_buckets(signatures, hashing.tables, bits)) < hashing.zeta
    )  # 8
    if not len(candidates):
        return _merge_matches([], hashing.neighbours)
    excluded_runs = view.call_owner_shard(context.picture, _find_excluded_run_range)
    matches = _merge_matches(
        view.map_shards(_find_matches_on_shard, signatures[candidates], hashing, bits, excluded_runs),
        hashing.neighbours,
    )
    matches[:, QUERY] = candidates[matches[:, QUERY]]
    return matches


def _find_excluded_run_range(snapshot: Snapshot, picture: int) -> Integers:
    """Return the half-open range of run ids that covers `picture` and its exclusion window."""
    local_id = to_local_id(picture)
    ids = np.arange(max(local_id - _MAX_WINDOW_PICTURES, 0), min(local_id + _MAX_WINDOW_PICTURES, snapshot.rows.length))
    rows, row = snapshot.rows.get_rows(ids), snapshot.rows.get_rows(local_id)
    runs = (ids - rows["offset"])[(ids == local_id) | compute_exclusion_mask(rows, row)]
    return np.array([runs.min(), runs.max() + 1]) + snapshot.base
