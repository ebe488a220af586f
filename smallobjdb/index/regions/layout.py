"""The keys and values of the region index.

The regions of a run are one value. A segment lists the signatures of a range of runs by quantiser cell, and each
signature only names its run: a reader then scores all the regions of that run on their embeddings.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from smallobjdb.features.keypoint_format import SIGNATURE_WORDS
from smallobjdb.features.regions.records import REGION, WEIGHTS_DIRECTORY, Regions, compute_weights_digest
from smallobjdb.index.segments import SegmentSpaces
from smallobjdb.storage.header import Header
from smallobjdb.storage.keyspace import Keyspace, WritableKeyspace, pack_key

RUN_SPACE = "regions.run"
CELL_SPACE, QUANTISER_SPACE = "regions.cell", "regions.quantiser"
SPACES = SegmentSpaces("regions.manifest", (CELL_SPACE, QUANTISER_SPACE))
MIN_QUANTISED_ENTRIES = 1 << 16  # A smaller segment is one cell, since a lookup would probe all of it.
ENTRY = np.dtype([("signature", "<u8", SIGNATURE_WORDS), ("run", "<u4")])


def get_indexed_end(header: Header) -> int:
    """Return the id of the first picture that the shipped weights have not indexed."""
    return header.region_end if header.region_weights == compute_weights_digest() else 0


def read_run_regions(keys: Keyspace, run: int) -> Regions:
    """Return a view that is valid until the transaction ends or writes."""
    return np.frombuffer(keys.get_value(RUN_SPACE, pack_key(run)) or b"", REGION)


def write_run_regions(keys: WritableKeyspace, run: int, regions: Regions) -> None:
    if len(regions):
        keys.put(RUN_SPACE, pack_key(run), regions.tobytes())
    else:
        keys.delete(RUN_SPACE, pack_key(run))


def concatenate_records(parts: list[NDArray[np.void]], dtype: np.dtype) -> NDArray[np.void]:
    """`np.concatenate` is slow for structured arrays, because it promotes each field's type."""
    return np.frombuffer(bytearray().join(np.ascontiguousarray(part).view(np.uint8).data for part in parts), dtype)


@functools.cache
def _load_hyperplanes() -> NDArray[np.float32]:
    return np.asarray(np.load(WEIGHTS_DIRECTORY / "hyperplanes.npy"), np.float32)


def compute_signatures(embeddings: NDArray[np.float32]) -> NDArray[np.uint64]:
    """RMMH (equation 7) with no offsets, since the embedder centres its output."""
    return np.packbits(embeddings @ _load_hyperplanes() > 0, axis=1).view(np.uint64)
