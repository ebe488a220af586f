"""Full ids of pictures and sources: the low 32 bits are the local id in a store, the high bits the shard number."""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

SHARD_SHIFT = 32

Ids = TypeVar("Ids", int, NDArray[np.int64])


def get_shard_number[Ids: (int, NDArray[np.int64])](ids: Ids) -> Ids:
    return ids >> SHARD_SHIFT


def to_local_id[Ids: (int, NDArray[np.int64])](ids: Ids) -> Ids:
    return ids & (1 << SHARD_SHIFT) - 1


def get_base_id(shard: int) -> int:
    return shard << SHARD_SHIFT
