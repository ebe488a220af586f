"""Detecting a shard that was restored from an older backup, and would reuse picture ids that others refer to.

A shard's *extent* is its `next_picture` as of the last write through the shard file. Each header records the extent of
every shard. A shard records its own first, and the others do before they commit anything that refers to the new ids, so
a shard whose own record is lower than another's has been rolled back. Writes to a shard alone change no record.
"""

import time
from collections.abc import Mapping

from smallobjdb.storage.header import Header
from smallobjdb.storage.snapshot import Transaction


def get_own_extent(header: Header) -> int:
    return header.extents.get(header.uuid, 0)


def find_restored_shards(headers: Mapping[int, Header]) -> dict[int, int]:
    """Map each shard that is behind the others' records to the extent that they expect of it."""
    expected_extents = {
        shard: max(other.extents.get(header.uuid, 0) for other in headers.values()) for shard, header in headers.items()
    }
    return {shard: extent for shard, extent in expected_extents.items() if get_own_extent(headers[shard]) < extent}


def write_extents(transaction: Transaction, extents: dict[str, int]) -> None:
    transaction.header.extents |= extents
    transaction.header.extents_time = time.time()
