"""Reading the region index of one shard: by run, or by similarity to some embeddings."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from smallobjdb.features.keypoint_format import SIGNATURE_BITS, SIGNATURE_WORDS
from smallobjdb.features.regions.records import REGION, Regions
from smallobjdb.index.ivf.quantiser import CoarseQuantiser, read_quantiser
from smallobjdb.index.regions import layout
from smallobjdb.index.regions.layout import CELL_SPACE, ENTRY, MIN_QUANTISED_ENTRIES, QUANTISER_SPACE, SPACES
from smallobjdb.index.segments import Segment
from smallobjdb.jit import kernel
from smallobjdb.simd import count_bits
from smallobjdb.storage.keyspace import pack_key
from smallobjdb.storage.snapshot import Snapshot

PROBES_PER_ROOT_CELL = 6  # A lookup probes this many times the square root of a segment's cell count.


def read_regions(snapshot: Snapshot, runs: Sequence[int]) -> tuple[NDArray[np.int64], Regions]:
    """Return the run of each region of `runs`, and a copy of the regions. Run ids are within the store."""
    parts = [layout.read_run_regions(snapshot, run) for run in runs]
    return np.repeat(np.array(runs, np.int64), [len(part) for part in parts]), layout.concatenate_records(parts, REGION)


def read_segment_quantiser(snapshot: Snapshot, segment: Segment) -> CoarseQuantiser | None:
    if segment.entries < MIN_QUANTISED_ENTRIES:
        return None
    return read_quantiser(snapshot, segment.id, QUANTISER_SPACE, SIGNATURE_WORDS)


def read_cell(snapshot: Snapshot, segment: Segment, cell: int) -> tuple[NDArray[np.uint64], NDArray[np.uint32]]:
    """Return views of the signatures and the run ids in one cell."""
    value = snapshot.require_value(CELL_SPACE, pack_key(segment.id, cell))
    count = len(value) // ENTRY.itemsize
    signatures = np.require(np.frombuffer(value, np.uint64, count * SIGNATURE_WORDS), requirements="A")
    return signatures.reshape(count, SIGNATURE_WORDS), np.frombuffer(value, np.uint32, count, signatures.nbytes)


@kernel
def _compute_min_distances(signatures: NDArray[np.uint64], queries: NDArray[np.uint64]) -> NDArray[np.int16]:
    distances = np.empty(len(signatures), np.int16)
    for index in range(len(signatures)):
        min_distance = SIGNATURE_BITS
        for query in range(len(queries)):
            distance = 0
            for word in range(SIGNATURE_WORDS):
                distance += count_bits(signatures[index, word] ^ queries[query, word])
            min_distance = min(min_distance, distance)
        distances[index] = min_distance
    return distances


def find_similar_runs(
    snapshot: Snapshot,
    embeddings: NDArray[np.float32],
    min_similarity: float,
    run_masks: NDArray[np.uint32] | None = None,
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Return the runs that have a region like one of `embeddings`, and its estimated cosine similarity, best first.

    The estimate's standard deviation is about 0.07. `run_masks`, by run id within the store, is 0 for a run to skip.
    """
    queries, max_distance = layout.compute_signatures(embeddings), SIGNATURE_BITS * math.acos(min_similarity) / math.pi
    queries.flags.writeable = False

    def load_segments() -> list[tuple[Segment, CoarseQuantiser | None]]:
        segments = SPACES.read_manifest(snapshot).segments if layout.get_indexed_end(snapshot.header) else []
        return [(segment, read_segment_quantiser(snapshot, segment)) for segment in segments]

    run_parts, distance_parts = [np.zeros(0, np.uint32)], [np.zeros(0, np.int16)]
    for segment, quantiser in snapshot.cache.get_or_compute(CELL_SPACE, load_segments):
        if run_masks is not None and not run_masks[segment.first : segment.end].any():
            continue
        cells = np.zeros(1, np.int32)
        if quantiser:
            probe_count = min(len(quantiser), int(PROBES_PER_ROOT_CELL * len(quantiser) ** 0.5))
            cells = np.unique(quantiser.find_nearest_cells(queries, probe_count))
        for cell in cells[cells >= 0].tolist():
            signatures, runs = read_cell(snapshot, segment, cell)
            distances = _compute_min_distances(signatures, queries)
            indices = np.flatnonzero(distances <= max_distance)
            run_parts.append(runs[indices])
            distance_parts.append(distances[indices])
    runs, distances = np.concatenate(run_parts).astype(np.int64), np.concatenate(distance_parts)
    order = np.argsort(distances, kind="stable")
    order = order if run_masks is None else order[run_masks[runs[order]] != 0]
    order = order[np.sort(np.unique(runs[order], return_index=True)[1])]
    return runs[order], np.cos(distances[order] * (math.pi / SIGNATURE_BITS))
