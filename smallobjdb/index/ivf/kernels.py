"""Kernels of the inverted file: cell assignment, sorting by cell, and the nearest-neighbour scan."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from smallobjdb.features.keypoint_format import FIRST_SHIFT, LAST_SHIFT, MAX_RUN_LENGTH, SIGNATURE_BITS
from smallobjdb.index.ivf.layout import (
    BLOCK_WORDS,
    CHUNK_ENTRIES,
    CHUNK_WORDS,
    ENTRY_WORDS,
    KEYPOINTS_AT,
    LANES,
    RUNS_AT,
    SIGNATURES_AT,
)
from smallobjdb.jit import inline, kernel
from smallobjdb.simd import (
    as_uint32,
    borrow,
    find_lowest_bit,
    load,
    mask_less,
    popcount,
    prefetch,
    reduce_min,
    store,
    vmin,
    wrap_address,
)

Words = NDArray[np.uint64]
Integers = NDArray[np.int64]

_LINES_PER_BLOCK = ENTRY_WORDS + 1  # cache lines prefetched per block read: one more than a block's size
# A ranking key is (distance << _INDEX_BITS) + centre index + 1, so the minimum key is the nearest centre. It fits in 32
# bits, because AVX2 has no 64-bit minimum instruction.
_INDEX_BITS = 22
_MAX_UNFILTERED_KEYS = 6  # To extract more keys than this in order, a histogram prefilter is faster.
_LANE_NUMBERS = np.arange(LANES, dtype=np.uint64)
_GROUP_SIZE = 512  # queries scanned together, so that each cell is loaded once for all of them
_SMALL_GROUP = 8  # the same for single-probe queries; the rows of the next group are prefetched


@inline
def _load_query(signatures: Words, i: int) -> tuple[int, int, int, int]:
    return signatures[i, 0], signatures[i, 1], signatures[i, 2], signatures[i, signatures.shape[1] - 1]


@inline
def _count_diffs(blocks: Words, at: int, query: tuple[int, int, int, int], words: int) -> Any:
    """Hamming distances from `query` to the eight signatures, of three or four words, in the block at `at`."""
    total = popcount(load(blocks, at) ^ query[0]) + popcount(load(blocks, at + LANES) ^ query[1])
    total += popcount(load(blocks, at + 2 * LANES) ^ query[2])
    if words == 4:
        total += popcount(load(blocks, at + 3 * LANES) ^ query[3])
    return total


@inline
def _append_keys(
    blocks: Words, first: int, end: int, query: tuple[int, int, int, int], words: int, keys: Words, count: int
) -> int:
    """Append the ranking keys of centres `first` to `end`, both multiples of eight."""
    lanes = load(_LANE_NUMBERS, 0) + 1
    for index in range(first, end, LANES):
        store(keys, count, (_count_diffs(blocks, index * words, query, words) << _INDEX_BITS) + lanes + index)
        count += LANES
    return count


@inline
def _find_next_key(keys: Words, count: int, previous: int) -> int:
    """Return the minimum key above `previous`. Smaller keys and zeros wrap around, which avoids a branch."""
    floor = previous + 1
    lanes = as_uint32(load(keys, 0)) - floor
    for at in range(LANES, count, LANES):
        lanes = vmin(lanes, as_uint32(load(keys, at)) - floor)
    return int(reduce_min(lanes)) + floor


@kernel
def _filter_keys(keys: Words, count: int, k: int, histogram: NDArray[np.int32]) -> int:
    """Move the `k` smallest keys, and those at the same distance, to the front. Return their padded count."""
    if k <= _MAX_UNFILTERED_KEYS or count <= k + LANES:
        return count
    for bits in range(len(histogram)):
        histogram[bits] = 0
    for at in range(count):
        histogram[keys[at] >> np.uint64(_INDEX_BITS)] += 1
    limit = nearer = size = 0
    while nearer < k:
        nearer, limit = nearer + histogram[limit], limit + 1
    for at in range(count):
        keys[np.uint64(size)] = key = keys[at]
        size += key < np.uint64(limit << _INDEX_BITS)
    while size % LANES:
        keys[size], size = 0, size + 1
    return size


@inline
def _get_index(key: int) -> int:
    return (key - 1) & ((1 << _INDEX_BITS) - 1)


@kernel
def find_nearest_cells(
    signatures: Words,
    branches: Words,
    starts: Integers,
    leaves: Words,
    beam: int,
    keys: Words,
    cells: NDArray[np.int32],
) -> None:
    """Fill cells (n, probes) with the nearest leaves, in order, under each signature's `beam` nearest branches.

    Branch b owns leaves starts[b] to starts[b + 1]. Rows are padded with -1. `keys` is scratch space of one word per
    branch and leaf.
    """
    branch_count, words = len(starts) - 1, signatures.shape[1]
    upper, lower = borrow(keys), borrow(keys[branch_count:])
    branches, leaves, histogram = borrow(branches), borrow(leaves), np.empty(SIGNATURE_BITS + 1, np.int32)
    for i in range(len(signatures)):
        query = _load_query(signatures, i)
        _append_keys(branches, 0, branch_count, query, words, upper, 0)
        count = key = 0
        filtered = _filter_keys(upper, branch_count, beam, histogram)
        for _ in range(min(beam, branch_count)):
            key = _find_next_key(upper, filtered, key)
            count = _append_keys(
                leaves, starts[_get_index(key)], starts[_get_index(key) + 1], query, words, lower, count
            )
        filtered, key = _filter_keys(lower, count, cells.shape[1], histogram), 0
        for probe in range(cells.shape[1]):
            key = _find_next_key(lower, filtered, key)
            cells[i, probe] = _get_index(key) if probe < count else -1


@kernel
def rank_by_cell(cells: NDArray[np.int32], starts: Integers) -> Integers:
    """Return each item's index after a stable sort by cell, given the cells' start offsets."""
    cursors, indices = starts.copy(), np.empty(len(cells), np.int64)
    for i in range(len(cells)):
        indices[i] = cursors[cells[i]]
        cursors[cells[i]] += 1
    return indices


@kernel
def update_centres(signatures: Words, starts: Integers, centres: Words) -> None:
    """One step of k-majority over signatures sorted by cell: each centre takes the commoner value of every bit."""
    votes, lanes = np.empty(SIGNATURE_BITS, np.uint64), load(_LANE_NUMBERS, 0)
    for cell in range(len(centres)):
        size = starts[cell + 1] - starts[cell]
        if size == 0:
            continue
        for word in range(signatures.shape[1]):
            for bit in range(0, 64, LANES):
                ones = lanes * 0
                for i in range(starts[cell], starts[cell + 1]):
                    ones += (signatures[i, word] >> (lanes + bit)) & 1
                store(votes, bit, ones)
            for bit in range(64):
                if 2 * np.int64(votes[bit]) != size:
                    flag = np.uint64(1) << np.uint64(bit)
                    bits = centres[cell, word]
                    centres[cell, word] = bits | flag if 2 * np.int64(votes[bit]) > size else bits & ~flag


@kernel
def fill_chunks(
    signatures: Words, keypoints: Words, runs: NDArray[np.uint32], indices: Integers, chunks: Words
) -> None:
    """Write each entry at its index in chunks (count, CHUNK_WORDS)."""
    for i in range(len(indices)):
        chunk, slot = chunks[indices[i] // CHUNK_ENTRIES], indices[i] % CHUNK_ENTRIES
        at = SIGNATURES_AT + slot // LANES * BLOCK_WORDS + slot % LANES
        for word in range(ENTRY_WORDS):
            chunk[at + word * LANES] = signatures[i, word]
        chunk[KEYPOINTS_AT + slot] = keypoints[i]
        wrap_address(np.int64(chunk.ctypes.data) + 8 * RUNS_AT, CHUNK_ENTRIES, np.uint32)[slot] = runs[i]


@kernel
def mark_needed_chunks(cells: NDArray[np.int32], starts: Integers, is_needed: NDArray[np.bool_]) -> None:
    """Mark the chunks that contain any of `cells`. `starts` is as for `scan_cells`."""
    for i in range(cells.shape[0]):
        for probe in range(cells.shape[1]):
            cell = cells[i, probe]
            for segment in range(starts.shape[1] if cell >= 0 else 0):
                first, end = starts[cell, segment], starts[cell + 1, segment]
                for chunk in range(first // CHUNK_ENTRIES, (end + CHUNK_ENTRIES - 1) // CHUNK_ENTRIES):
                    is_needed[chunk] = True


@inline
def _prefetch_row(array: NDArray[Any], row: int) -> None:
    prefetch(np.int64(array.ctypes.data) + row * array.strides[0])


@inline
def _get_run(address: int, slot: int) -> int:
    return np.int64(wrap_address(address + 8 * RUNS_AT, CHUNK_ENTRIES, np.uint32)[slot])  # type: ignore[return-value]


@inline
def _is_visible(address: int, slot: int, masks: NDArray[np.uint32]) -> bool:
    """Whether an entry's span includes a picture that `masks` selects."""
    run, keypoint = _get_run(address, slot), wrap_address(address, CHUNK_WORDS, np.uint64)[KEYPOINTS_AT + slot]
    first = np.int64(keypoint >> np.uint64(FIRST_SHIFT)) & (MAX_RUN_LENGTH - 1)
    last = np.int64(keypoint >> np.uint64(LAST_SHIFT))
    return run < len(masks) and (np.int64(masks[run]) & ((2 << last) - (1 << first))) != 0


@inline
def _drop_farther(distances: NDArray[np.int16], indices: Integers, row: int, count: int, limit: int) -> int:
    size = 0
    for i in range(count):
        distances[row, size], indices[row, size] = distances[row, i], indices[row, i]
        size += distances[row, i] <= limit
    return size


@kernel
def _plan_visits(cells: NDArray[np.int32], queries: Integers, cell_count: int, visits: Integers) -> int:
    """Fill `visits` with the order in which a group of queries reads its cells, and return their count.

    A visit is cell * _GROUP_SIZE + the query's index in the group. Each query reads its nearest cell first, which
    tightens its distance limit. The other visits are sorted by cell, so that a cell is loaded once per group. A query's
    order is independent of the other queries, so ties are broken deterministically.
    """
    first_probes = total = 0
    for member in range(len(queries)):
        visits[first_probes] = np.int64(cells[queries[member], 0]) * _GROUP_SIZE + member
        first_probes += cells[queries[member], 0] >= 0
    if cells.shape[1] == 1:
        return first_probes
    starts = np.zeros(cell_count + 1, np.int64)
    for member in range(len(queries)):
        for probe in range(1, cells.shape[1]):
            starts[cells[queries[member], probe] + 1] += 1
    for cell in range(cell_count):
        starts[cell + 1], total = first_probes + total, total + starts[cell + 1]
    for member in range(len(queries)):
        for probe in range(1, cells.shape[1]):
            cell = int(cells[queries[member], probe])
            if cell >= 0:
                visits[starts[cell + 1]] = cell * _GROUP_SIZE + member
                starts[cell + 1] += 1
    return first_probes + total


@kernel
def scan_cells(
    signatures: Words,
    cells: NDArray[np.int32],
    order: Integers,
    starts: Integers,
    addresses: Integers,
    first_runs: Integers,
    masks: NDArray[np.uint32],
    skips: Integers,
    radius: int,
    scaled: NDArray[np.int16],
    outputs: tuple[NDArray[np.int16], Integers, Words, Words, NDArray[np.int32]],
) -> None:
    """Find the k nearest entries within `radius` in each query's cells, processing the queries in `order`.

    starts (cells + 1, segments) indexes the concatenated chunks of all segments, and `addresses` locates each chunk. An
    entry is skipped if its run is below its segment's `first_runs`, if `masks` (by run; may be empty) selects none of
    its pictures, or if its run is in the query's range in skips (n, 2; may be empty).

    `outputs` is distances, runs and keypoints (n, k), nearest first; signatures (n, k, 3; may be empty); and per query
    the count of candidates that `skips` excluded. Slots after the last neighbour are unchanged. Distances are mapped
    through `scaled`.
    """
    out_distances, out_runs, out_keypoints, out_signatures, out_skipped = outputs
    k, size = out_distances.shape[1], min(len(order), _GROUP_SIZE if cells.shape[1] > 1 else _SMALL_GROUP)
    capacity = 8 * k + 64
    distances, indices = np.empty((size, capacity), np.int16), np.empty((size, capacity), np.int64)
    histograms, lanes = np.empty((size, SIGNATURE_BITS + 2), np.int32), np.empty(LANES, np.uint64)
    states, visits = np.empty((size, 3), np.int64), np.empty(size * cells.shape[1], np.int64)
    masks = borrow(masks)
    for begin in range(0, len(order), max(size, 1)):
        group = order[begin : begin + size]
        for member in range(len(group)):
            future = order[min(begin + member + _SMALL_GROUP, len(order) - 1)]
            _prefetch_row(signatures, future)
            _prefetch_row(cells, future)
            _prefetch_row(skips, future)
            _prefetch_row(out_distances, future)
            _prefetch_row(out_runs, future)
            _prefetch_row(out_keypoints, future)
            _prefetch_row(out_skipped, future)
            states[member, 0], states[member, 1], states[member, 2] = radius + 1, 0, 0
            for bits in range(radius + 2):
                histograms[member, bits] = 0
        total, lookahead = _plan_visits(cells, group, len(starts), visits), 0
        for visit in range(total):
            cell, member = visits[visit] // _GROUP_SIZE, visits[visit] % _GROUP_SIZE
            is_first = lookahead == visit  # of the visits to this cell
            while is_first and lookahead < total and visits[lookahead] // _GROUP_SIZE == cell:
                lookahead += 1
            next_cell = visits[lookahead] // _GROUP_SIZE if is_first and lookahead < total else -1
            i = group[member]
            query = _load_query(signatures, i)
            skip_from, skip_to = (skips[i, 0], skips[i, 1]) if len(skips) else (0, 0)
            # Only distances below `limit` matter. It decreases once k entries are at or below it.
            limit, closer, count = states[member, 0], states[member, 1], states[member, 2]
            for segment in range(starts.shape[1]):
                ahead = ahead_end = 0
                if next_cell >= 0 and starts[next_cell, segment] < starts[next_cell + 1, segment]:
                    position = starts[next_cell, segment]
                    block_at = SIGNATURES_AT + position % CHUNK_ENTRIES // LANES * BLOCK_WORDS
                    ahead = addresses[position // CHUNK_ENTRIES] + 8 * block_at
                    ahead_end = ahead + 8 * ENTRY_WORDS * (starts[next_cell + 1, segment] - position + LANES)
                position, end = starts[cell, segment], starts[cell + 1, segment]
                is_filtered = len(masks) > 0 or first_runs[segment] > 0 or skip_to > skip_from
                while position < end and limit > 0:
                    chunk, first = position // CHUNK_ENTRIES, position % CHUNK_ENTRIES
                    last = min(CHUNK_ENTRIES, first + end - position)
                    address = addresses[chunk]
                    words = wrap_address(address, CHUNK_WORDS, np.uint64)
                    for block in range(first // LANES, (last + LANES - 1) // LANES):
                        if ahead < ahead_end:  # the scan is memory-bound, so prefetch the next cell
                            for line in range(_LINES_PER_BLOCK):
                                prefetch(ahead + 64 * line)
                            ahead += 64 * _LINES_PER_BLOCK
                        vector = _count_diffs(words, SIGNATURES_AT + block * BLOCK_WORDS, query, ENTRY_WORDS)
                        hits = mask_less(vector, limit)
                        if not hits:
                            continue
                        store(lanes, 0, vector)
                        while hits:
                            lane = find_lowest_bit(hits)
                            hits &= hits - 1
                            slot, distance = block * LANES + lane, np.int64(lanes[lane])
                            if slot < first or slot >= last or distance >= limit:
                                continue
                            if is_filtered:
                                run = _get_run(address, slot)
                                if run < first_runs[segment] or (len(masks) and not _is_visible(address, slot, masks)):
                                    continue
                                if skip_from <= run < skip_to:
                                    out_skipped[i] += 1
                                    continue
                            if count == capacity:
                                count = _drop_farther(distances, indices, member, count, limit)
                            distances[member, count], indices[member, count] = distance, chunk * CHUNK_ENTRIES + slot
                            count, closer = count + 1, closer + 1
                            histograms[member, distance] += 1
                            while closer >= k:
                                limit -= 1
                                closer -= histograms[member, limit]
                    position += last - first
            states[member, 0], states[member, 1], states[member, 2] = limit, closer, count
        for member in range(len(group)):
            i, limit, rank = group[member], states[member, 0], 0
            for bits in range(min(limit, radius) + 1):
                rank, histograms[member, bits] = rank + histograms[member, bits], rank
            for j in range(_drop_farther(distances, indices, member, states[member, 2], limit)):
                rank = histograms[member, distances[member, j]]
                histograms[member, distances[member, j]] += 1
                if rank < k:
                    address, slot = addresses[indices[member, j] // CHUNK_ENTRIES], indices[member, j] % CHUNK_ENTRIES
                    words = wrap_address(address, CHUNK_WORDS, np.uint64)
                    out_distances[i, rank], out_runs[i, rank] = scaled[distances[member, j]], _get_run(address, slot)
                    out_keypoints[i, rank] = words[KEYPOINTS_AT + slot]
                    for word in range(ENTRY_WORDS if len(out_signatures) else 0):
                        at = SIGNATURES_AT + slot // LANES * BLOCK_WORDS + word * LANES + slot % LANES
                        out_signatures[i, rank, word] = words[at]


@kernel
def merge_nearest(
    best: tuple[NDArray[np.int16], Integers, Words, Words], other: tuple[NDArray[np.int16], Integers, Words, Words]
) -> None:
    """Merge `other` into `best`, which wins ties. Each is the first four outputs of `scan_cells`."""
    distances, runs, keypoints, signatures = best
    other_distances, other_runs, other_keypoints, other_signatures = other
    count, k = distances.shape
    for i in range(count):
        right = 0
        while right < k and other_distances[i, right] < distances[i, k - 1 - right]:
            right += 1
        left = k - right
        while right:  # Fill the row from its end, so that no entry is overwritten before it is moved.
            to = left + right - 1
            if left and distances[i, left - 1] > other_distances[i, right - 1]:
                left -= 1
                distances[i, to], runs[i, to], keypoints[i, to] = distances[i, left], runs[i, left], keypoints[i, left]
                for word in range(ENTRY_WORDS if len(signatures) else 0):
                    signatures[i, to, word] = signatures[i, left, word]
            else:
                right -= 1
                distances[i, to], runs[i, to] = other_distances[i, right], other_runs[i, right]
                keypoints[i, to] = other_keypoints[i, right]
                for word in range(ENTRY_WORDS if len(signatures) else 0):
                    signatures[i, to, word] = other_signatures[i, right, word]


@kernel
def expand_spans(
    distances: NDArray[np.int16], runs: Integers, keypoints: Words, masks: NDArray[np.uint32], radius: int
) -> Integers:
    """Expand (n, k) neighbours to one word per picture of their spans: picture << 31 | flat neighbour index."""
    words, count = np.empty(0, np.int64), 0
    for filling in (False, True):
        words, count = np.empty(count, np.int64), 0
        for i in range(distances.shape[0]):
            for rank in range(distances.shape[1]):
                if distances[i, rank] > radius:
                    break
                run, keypoint = runs[i, rank], keypoints[i, rank]
                first = np.int64(keypoint >> np.uint64(FIRST_SHIFT)) & (MAX_RUN_LENGTH - 1)
                for offset in range(first, np.int64(keypoint >> np.uint64(LAST_SHIFT)) + 1):
                    if len(masks) == 0 or np.int64(masks[run]) >> offset & 1:
                        if filling:
                            words[count] = (run + offset) << 31 | i * distances.shape[1] + rank
                        count += 1
    return words
