"""Kernels that score one block of the inverted lists."""

import numpy as np
from numpy.typing import NDArray

from smallobjdb.index.minibof.layout import BITS, CHUNK_ENTRIES, LANES
from smallobjdb.jit import inline, kernel
from smallobjdb.simd import (
    broadcast,
    count_bits,
    find_lowest_bit,
    load,
    mask_less,
    popcount,
    prefetch,
    store,
    sum_lanes,
    vabs,
    wrap_address,
)

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]

_FLOAT_LANES, _SCORE_LANES = 16, 32
_HALF = BITS // 2
_MAX_LIST_SCORE = _HALF + BITS


@inline
def _embed_query(vectors: Floats, at: int, bits: Integers) -> None:
    """Fill `bits` with a query's signature (two words) and its mask of strong bits (two more).

    A bit is strong where the magnitude of its component exceeds the RMS of all components.
    """
    squares = broadcast(np.float32(0))
    for c in range(0, BITS, _FLOAT_LANES):
        part = load(vectors, at + c)
        squares += part * part
    rms = np.sqrt(sum_lanes(squares) / BITS)
    bits[0] = bits[1] = bits[2] = bits[3] = 0
    for c in range(0, BITS, _FLOAT_LANES):
        part = load(vectors, at + c)
        bits[c // 64] |= mask_less(0, part) << c % 64
        bits[2 + c // 64] |= mask_less(rms, vabs(part)) << c % 64


@kernel
def _add_cell(
    addresses: Integers,
    capacity: int,
    first: int,
    end: int,
    bits: Integers,
    gains: Integers,
    first_picture: int,
    scores: NDArray[np.int16],
) -> None:
    """Rank fusion: each entry adds half the signature length minus its distance, so an unvisited entry adds 0.

    A strong bit has weight 3, in both the length and the distance.
    """
    low, high, mask_low, mask_high = bits[0], bits[1], bits[2], bits[3]
    half = _HALF + count_bits(mask_low) + count_bits(mask_high)
    while first < end:
        chunk = first // CHUNK_ENTRIES
        base = chunk * CHUNK_ENTRIES
        size, start, stop = min(CHUNK_ENTRIES, capacity - base), first - base, min(end - base, CHUNK_ENTRIES)
        halves = wrap_address(addresses[chunk], 2 * size, np.int64)
        pictures = wrap_address(addresses[chunk] + 16 * size, size, np.uint32)
        for i in range(start - start % LANES, stop, LANES):
            prefetch(addresses[chunk] + 16 * size + 4 * i)
            a, b = load(halves, i) ^ low, load(halves, size + i) ^ high
            strong = popcount(a & mask_low) + popcount(b & mask_high)
            store(gains, i, half - (popcount(a) + popcount(b) + strong + strong))
        for i in range(np.uint64(start), np.uint64(stop)):
            slot = np.uint64(pictures[i] - first_picture)
            if slot < np.uint64(len(scores)):
                scores[slot] += gains[i]
        first = base + stop


@kernel
def _select_top(
    scores: NDArray[np.int16], length: int, allowed: NDArray[np.bool_], k: int, histogram: Integers, slots: Integers
) -> int:
    """Move the indices of the `k` best positive scores to the start of `slots`, and return their count."""
    histogram[:] = 0
    floor = above = count = 0
    for at in range(0, length, _SCORE_LANES):
        lanes = mask_less(floor, load(scores, at))
        while lanes:
            slot = at + find_lowest_bit(lanes)
            lanes &= lanes - 1
            if slot < length and scores[slot] > floor and (not len(allowed) or allowed[slot]):
                slots[count] = slot
                count, above = count + 1, above + 1
                histogram[scores[slot]] += 1
                while above >= k:
                    floor += 1
                    above -= histogram[floor]
    size, ties = 0, k - above
    for i in range(count):
        tie = scores[slots[i]] == floor and ties > 0
        if scores[slots[i]] > floor or tie:
            slots[size] = slots[i]
            size, ties = size + 1, ties - tie
    return size


@kernel
def search_block(
    vectors: Floats,
    cells: Integers,
    starts: Integers,
    addresses: Integers,
    first_picture: int,
    span: int,
    allowed: NDArray[np.bool_],
    before: Integers,
    pictures: Integers,
    best: Integers,
) -> None:
    """For queries (n, m, 128) and their cells (n, m, probes), fill `pictures` and `best` scores (n, k).

    Cells are numbered across all lists. A picture is eligible if its id is below before (n,) and `allowed` (span,) is
    empty or marks it. Unused slots are unchanged. `addresses` locates each chunk that the cells overlap.
    """
    minibofs, capacity = vectors.shape[1], -(-starts[-1] // LANES) * LANES
    scores, slots = np.empty(span + _SCORE_LANES, np.int16), np.empty(span, np.int64)
    bits, gains = np.empty(4, np.int64), np.empty(CHUNK_ENTRIES, np.int64)
    histogram = np.empty(minibofs * _MAX_LIST_SCORE + 1, np.int64)
    for q in range(len(vectors)):
        if before[q] <= first_picture:
            continue
        scores[:] = 0
        for j in range(minibofs):
            _embed_query(vectors, (q * minibofs + j) * BITS, bits)
            for probe in range(cells.shape[2]):
                cell = cells[q, j, probe]
                _add_cell(addresses, capacity, starts[cell], starts[cell + 1], bits, gains, first_picture, scores)
        length = min(span, before[q] - first_picture)
        for i in range(_select_top(scores, length, allowed, pictures.shape[1], histogram, slots)):
            pictures[q, i], best[q, i] = first_picture + slots[i], scores[slots[i]]
