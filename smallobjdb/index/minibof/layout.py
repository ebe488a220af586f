"""The MiniBOF inverted lists on disk. A segment's entries are sorted by MiniBOF, then by cell, and cut into chunks.

In the manifest, the quantiser is a codebook, entries are counted in pictures, and the segments' ranges adjoin from 0.
"""

from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray

from smallobjdb.index.minibof.bags import WORDS
from smallobjdb.index.segments import Segment, SegmentSpaces
from smallobjdb.storage.keyspace import Keyspace, WritableKeyspace, pack_key

CODEBOOK_SPACE, DIRECTORY_SPACE, CHUNK_SPACE = "scenes.codebook", "scenes.directory", "scenes.chunk"
SPACES = SegmentSpaces("scenes.lists", (DIRECTORY_SPACE, CHUNK_SPACE), (CODEBOOK_SPACE,))

BITS = 128  # of a signature, and so the number of components of a MiniBOF
FAMILY = WORDS // BITS  # words summed into one component; as many aggregators with orthogonal signs lose nothing
ENTRY_BYTES = 20  # a signature and a picture's id
LANES = 8  # a chunk is padded to a multiple of this many entries, so that no vector load overruns it
CHUNK_ENTRIES = 3272  # the most that keep a chunk within 64 kB


@dataclass(frozen=True)
class Codebook:
    """The parameters that map a bag to MiniBOFs, cells and signatures."""

    idf: NDArray[np.float32]
    """(2048,)"""
    common: NDArray[np.float32]
    """(2048,) of unit length: the direction of the mean histogram, which is not discriminative."""
    orders: NDArray[np.int32]
    """(families, 2048): the words in a random order for each family of 16 aggregators."""
    signs: NDArray[np.float32]
    """(m, 16): component c of aggregator j sums signs[j, s] times the word at orders[j // 16, 128 s + c]."""
    rotation: NDArray[np.float32]
    """(128, 128): the random projection of the Hamming embedding."""
    centres: NDArray[np.float32]
    """(m, cells, 128), after the rotation."""

    @property
    def cells(self) -> int:
        return int(self.centres.shape[1])


@dataclass(frozen=True)
class Codes:
    """Encoded pictures, as the inverted lists store them."""

    pictures: NDArray[np.int64]
    """(n,) ids within the store."""
    cells: NDArray[np.int16]
    """(n, m)"""
    signatures: NDArray[np.uint64]
    """(n, m, 2)"""


def write_codebook(keys: WritableKeyspace, number: int, codebook: Codebook) -> None:
    parts = {part.name: getattr(codebook, part.name).tobytes() for part in fields(codebook)}
    keys.put_record(CODEBOOK_SPACE, pack_key(number), parts)


def read_codebook(keys: Keyspace, number: int, minibofs: int) -> Codebook:
    parts = keys.read_record(CODEBOOK_SPACE, pack_key(number))

    def parse_array(name: str, *shape: int) -> NDArray:
        return np.frombuffer(parts[name], np.int32 if name == "orders" else np.float32).reshape(shape).copy()

    try:
        return Codebook(
            parse_array("idf", WORDS),
            parse_array("common", WORDS),
            parse_array("orders", -1, WORDS),
            parse_array("signs", minibofs, FAMILY),
            parse_array("rotation", BITS, BITS),
            parse_array("centres", minibofs, -1, BITS),
        )
    except TypeError, KeyError, ValueError:
        raise keys.make_damaged_error(f"codebook {number} is missing or has the wrong size") from None


def write_segment(keys: WritableKeyspace, number: int, codes: Codes, cells: int) -> None:
    count, minibofs = codes.cells.shape
    capacity = -(-count * minibofs // LANES) * LANES
    signatures, pictures = np.zeros((capacity, 2), np.uint64), np.zeros(capacity, np.uint32)
    sizes = [np.zeros(1, np.int64)]
    for j in range(minibofs):
        order = np.argsort(codes.cells[:, j], kind="stable")
        part = slice(j * count, (j + 1) * count)
        signatures[part] = codes.signatures.reshape(-1, 2).take(order * minibofs + j, axis=0)
        pictures[part] = codes.pictures[order]
        sizes.append(np.bincount(codes.cells[:, j], minlength=cells))
    keys.put(DIRECTORY_SPACE, pack_key(number), np.concatenate(sizes).cumsum().astype(np.uint32))
    for chunk, first in enumerate(range(0, capacity, CHUNK_ENTRIES)):
        part = slice(first, first + CHUNK_ENTRIES)
        keys.put(CHUNK_SPACE, pack_key(number, chunk), signatures[part].T, pictures[part])


def read_directory(keys: Keyspace, segment: Segment, codebook: Codebook) -> NDArray[np.int64]:
    """Read the start offset of each MiniBOF's cells, and the last end. Validated, since kernels index by it."""
    starts, minibofs = (
        keys.read_array(DIRECTORY_SPACE, pack_key(segment.id), np.uint32).astype(np.int64),
        len(codebook.signs),
    )
    if (
        len(starts) != minibofs * codebook.cells + 1
        or (starts[0], starts[-1]) != (0, minibofs * segment.entries)
        or (np.diff(starts) < 0).any()
    ):
        raise keys.make_damaged_error(f"the directory of segment {segment.id} of the MiniBOF lists is out of order")
    return starts


def read_chunk(keys: Keyspace, segment: int, chunk: int, entries: int) -> NDArray[np.uint64]:
    """The low halves of its signatures, the high halves, then the ids. `entries` counts those of the whole segment."""
    words = keys.read_array(CHUNK_SPACE, pack_key(segment, chunk), np.uint64)
    capacity = min(CHUNK_ENTRIES, -(-entries // LANES) * LANES - chunk * CHUNK_ENTRIES)
    if words.nbytes != ENTRY_BYTES * capacity:
        raise keys.make_damaged_error(f"chunk {chunk} of segment {segment} of the MiniBOF lists has the wrong size")
    return words
