"""The coarse quantiser: a two-level tree of centres that partitions signatures into cells.

It is trained by k-majority, the binary form of k-means, so a store can retrain it from its signatures alone.
"""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from smallobjdb.index.ivf import kernels
from smallobjdb.index.ivf.layout import ENTRY_WORDS, LANES, QUANTISER_SPACE
from smallobjdb.storage.keyspace import Keyspace, WritableKeyspace, pack_key
from smallobjdb.threads import map_slices

SAMPLES_PER_CELL = 32  # enough for a stable majority on each bit
_ROUNDS = 4  # of k-majority; later ones hardly move a centre
_MIN_BEAM = 4  # branches searched for the nearest cell; with only one, near duplicates often land in different cells


@dataclass(frozen=True)
class CoarseQuantiser:
    branches: NDArray[np.uint64]
    """(b, words), with three or four words, and b a multiple of eight."""
    starts: NDArray[np.int64]
    """(b + 1,) multiples of eight: where each branch's leaves begin."""
    leaves: NDArray[np.uint64]
    """(cells, words): the centre of each cell."""

    def __len__(self) -> int:
        return len(self.leaves)

    @functools.cached_property
    def _blocks(self) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
        return _interleave(self.branches), _interleave(self.leaves)

    def find_nearest_cells(self, signatures: NDArray[np.uint64], probes: int) -> NDArray[np.int32]:
        """(n, probes) cells, nearest first, then -1 if there are too few."""
        signatures = np.require(signatures[:, : self.leaves.shape[1]], np.uint64, ["C", "W"])
        cells = np.empty((len(signatures), probes), np.int32)
        (branches, leaves), beam = self._blocks, _MIN_BEAM + probes // 3

        def search_slice(part: slice) -> None:
            keys = _allocate_aligned(len(self.branches) + len(self.leaves))
            kernels.find_nearest_cells(signatures[part], branches, self.starts, leaves, beam, keys, cells[part])

        map_slices(search_slice, len(signatures), min_length=max(64, 16_384 // probes**2))
        return cells

    def assign_cells(self, signatures: NDArray[np.uint64]) -> NDArray[np.int32]:
        return self.find_nearest_cells(signatures, 1).ravel()


def _allocate_aligned(count: int) -> NDArray[np.uint64]:
    """Allocate cache-line-aligned words, so that no vector load crosses a line."""
    words = np.empty(count + LANES, np.uint64)
    return words[-words.ctypes.data % 64 // 8 :][:count]


def _interleave(signatures: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """(8 n, words) signatures -> n blocks, end to end."""
    blocks, words = _allocate_aligned(signatures.size), signatures.shape[1]
    blocks.reshape(-1, words, LANES)[:] = signatures.reshape(-1, LANES, words).transpose(0, 2, 1)
    return blocks


def compute_cell_starts(cells: NDArray[np.int32], count: int) -> NDArray[np.int64]:
    """Return the start offset of each cell, and the end of the last, after a sort by cell."""
    return np.concatenate([[0], np.cumsum(np.bincount(cells, minlength=count))])


def _sort_by_cell(centres: CoarseQuantiser, sample: NDArray[np.uint64]) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
    cells = centres.assign_cells(sample)
    starts = compute_cell_starts(cells, len(centres))
    order = np.empty(len(cells), np.int64)
    order[kernels.rank_by_cell(cells, starts)] = np.arange(len(cells))
    return sample.take(order, axis=0), starts


def _refine_centres(centres: CoarseQuantiser, sample: NDArray[np.uint64]) -> CoarseQuantiser:
    for _ in range(_ROUNDS):
        leaves = centres.leaves.copy()
        kernels.update_centres(*_sort_by_cell(centres, sample), leaves)
        centres = CoarseQuantiser(centres.branches, centres.starts, leaves)
    return centres


def _round_to_blocks(count: NDArray[np.floating] | float) -> NDArray[np.int64]:
    return (np.maximum(np.rint(np.asarray(count) / LANES), 1) * LANES).astype(np.int64)


def train_quantiser(sample: NDArray[np.uint64], cells: int) -> CoarseQuantiser:
    """Train about `cells` centres on shuffled signatures. Leaves are allocated in proportion to branch size."""
    count = int(_round_to_blocks(np.sqrt(cells)))
    one_level = np.array([0] + [count] * LANES)
    seeds = np.resize(sample, (count, sample.shape[1]))
    upper = _refine_centres(CoarseQuantiser(seeds[:1].repeat(LANES, axis=0), one_level, seeds), sample[: 256 * count])
    grouped, bounds = _sort_by_cell(upper, sample)
    sizes = _round_to_blocks(np.diff(bounds) * cells / len(sample))
    members = (grouped[bounds[b] : bounds[b + 1]] for b in range(count))
    leaves = [
        np.resize(member if len(member) else branch, (size, sample.shape[1]))
        for member, branch, size in zip(members, upper.leaves, sizes, strict=True)
    ]
    return _refine_centres(
        CoarseQuantiser(upper.leaves, np.concatenate([[0], np.cumsum(sizes)]), np.concatenate(leaves)), sample
    )


def write_quantiser(
    keys: WritableKeyspace, quantiser_id: int, centres: CoarseQuantiser, space: str = QUANTISER_SPACE
) -> None:
    parts = {name: getattr(centres, name).tobytes() for name in ("branches", "starts", "leaves")}
    keys.put_record(space, pack_key(quantiser_id), parts)


def read_quantiser(
    keys: Keyspace, quantiser_id: int, space: str = QUANTISER_SPACE, word_count: int = ENTRY_WORDS
) -> CoarseQuantiser:
    """Read and validate a quantiser; kernels index by `starts` without bounds checks."""
    parts = keys.read_record(space, pack_key(quantiser_id))
    if parts is None:
        raise keys.make_damaged_error(f"quantiser {quantiser_id} is missing")
    branches, leaves = (np.frombuffer(parts[n], np.uint64).reshape(-1, word_count) for n in ("branches", "leaves"))
    starts = np.frombuffer(parts["starts"], np.int64).copy()
    if (
        len(starts) != len(branches) + 1
        or len(branches) % LANES
        or not len(branches)
        or (starts[0], starts[-1]) != (0, len(leaves))
        or (starts % LANES).any()
        or (np.diff(starts) <= 0).any()
    ):
        raise keys.make_damaged_error(f"quantiser {quantiser_id} is out of order")
    return CoarseQuantiser(branches, starts, leaves)
