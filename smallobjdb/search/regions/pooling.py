"""Pooling the features of sure hits into a few, so that one search does the work of one from each hit.

Where several hits show the same feature, the majority of their bits is nearer to every other view of it than any one
of them is (Hamming query expansion, after Tolias and Jégou).
"""

import numpy as np
from numpy.typing import NDArray

from smallobjdb.features.keypoint_format import SIGNATURE_BITS, SIGNATURE_WORDS
from smallobjdb.jit import kernel
from smallobjdb.matching.edge_fields import Floats
from smallobjdb.simd import count_bits

Words = NDArray[np.uint64]

MAX_OFFSET = 2.0  # in the feature's own scales
MAX_SHAPE_ERROR = 0.7  # squared difference of two features' maps, over their zooms
MAX_DISTANCE = 70  # bits: most true matches are nearer than this
_EVERY_OTHER = np.uint64(0x5555555555555555)


@kernel
def _nearest_alike(
    shape: Floats, signature: Words, shapes: Floats, signatures: Words, count: int, bits: NDArray[np.int64]
) -> tuple[int, int]:
    """The index and Hamming distance of the nearest feature that has about the same place and shape, or -1 and 256.

    The features are the first `count` columns of (7, n) shapes and (4, n) signatures.
    """
    u, v, a, b, c, d, light = shape[0], shape[1], shape[2], shape[3], shape[4], shape[5], shape[6]
    room = np.float32(MAX_SHAPE_ERROR**2) * (a * d - b * c)
    w0, w1, w2, w3 = signature[0], signature[1], signature[2], signature[3]
    least = SIGNATURE_BITS
    for j in range(count):
        du, dv = shapes[0, j] - u, shapes[1, j] - v
        x, y = a * du + b * dv, c * du + d * dv
        da, db, dc, dd = shapes[2, j] - a, shapes[3, j] - b, shapes[4, j] - c, shapes[5, j] - d
        unlike, area = da * da + db * db + dc * dc + dd * dd, shapes[2, j] * shapes[5, j] - shapes[3, j] * shapes[4, j]
        alike = (x * x + y * y < np.float32(MAX_OFFSET**2)) & (unlike * unlike < room * area) & (shapes[6, j] == light)
        apart = count_bits(signatures[0, j] ^ w0) + count_bits(signatures[1, j] ^ w1)
        apart += count_bits(signatures[2, j] ^ w2) + count_bits(signatures[3, j] ^ w3)
        bits[j] = np.int64(apart) if alike else SIGNATURE_BITS
        least = min(least, bits[j])
    for j in range(count if least < SIGNATURE_BITS else 0):
        if bits[j] == least:
            return j, least
    return -1, least


@kernel
def novelty(shapes: Floats, signatures: Words, searched_shapes: Floats, searched: Words) -> NDArray[np.int64]:
    """For each feature, its distance from the nearest one at its place that was searched for. Those are columns."""
    least, bits = np.empty(len(shapes), np.int64), np.empty(searched.shape[1], np.int64)
    for i in range(len(shapes)):
        least[i] = _nearest_alike(shapes[i], signatures[i], searched_shapes, searched, len(bits), bits)[1]
    return least


@kernel
def pool(shapes: Floats, signatures: Words) -> tuple[Floats, Words, NDArray[np.int64]]:
    """Join each feature to the nearest group so far.

    Returns the groups' mean shapes and majority bits, as columns, and each feature's group.
    """
    total, count = len(shapes), 0
    groups, sizes, bits = np.empty(total, np.int64), np.zeros(total, np.int64), np.empty(total, np.int64)
    means, majority = np.zeros((shapes.shape[1], total), np.float32), np.zeros((SIGNATURE_WORDS, total), np.uint64)
    votes, one = np.zeros((total, SIGNATURE_BITS), np.uint16), np.uint64(1)
    for i in range(total):
        group, distance = _nearest_alike(shapes[i], signatures[i], means, majority, count, bits)
        if distance >= MAX_DISTANCE:
            group, count = count, count + 1
        groups[i], size = group, sizes[group] + 1
        sizes[group] = size
        for row in range(shapes.shape[1]):
            means[row, group] += (shapes[i, row] - means[row, group]) / size
        for word in range(SIGNATURE_WORDS):
            own, tally, word_bits = signatures[i, word], votes[group, 64 * word :], np.uint64(0)
            ties = own & _EVERY_OTHER | majority[word, group] & ~_EVERY_OTHER  # two views meet halfway
            for bit in range(64):
                tally[bit] += np.uint16(own >> np.uint64(bit) & one)
                ones = 2 * np.int64(tally[bit]) + np.int64(ties >> np.uint64(bit) & one)
                word_bits |= np.uint64(ones > size) << np.uint64(bit)
            majority[word, group] = word_bits
    return means[:, :count], majority[:, :count], groups
