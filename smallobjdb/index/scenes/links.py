"""Links between pictures of the same scene. A scene is a connected component.

A link holds only two ids and persists after its pictures are removed, so the other copies stay connected.
"""

import numpy as np
from numpy.typing import NDArray

from smallobjdb.index.watermarks import JoinWatermark, Watermark
from smallobjdb.storage.keyspace import pack_key
from smallobjdb.storage.snapshot import Snapshot, Transaction

LINKS_SPACE = "scenes.links"
WATERMARK = JoinWatermark("scenes.marks")
_PAGE_BYTES = 1 << 16  # links are appended to the last value until it is this large

Links = NDArray[np.int64]
"""(n, 2) full ids."""


def read_links(snapshot: Snapshot) -> Links:
    pages = [snapshot.read_array(LINKS_SPACE, name, np.int64) for name in snapshot.iter_keys(LINKS_SPACE)]
    return snapshot.convert_portable_ids(np.concatenate([np.empty(0, np.int64), *pages])).reshape(-1, 2)


def append_links(transaction: Transaction, links: Links, watermark: Watermark) -> None:
    WATERMARK.advance(transaction, watermark)
    if len(links):
        page = max(sum(1 for _ in transaction.iter_keys(LINKS_SPACE)) - 1, 0)
        existing = bytes(transaction.get_value(LINKS_SPACE, pack_key(page)) or b"")
        if len(existing) >= _PAGE_BYTES:
            page, existing = page + 1, b""
        transaction.put(LINKS_SPACE, pack_key(page), existing, transaction.convert_portable_ids(links))
