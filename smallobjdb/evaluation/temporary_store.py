"""A temporary MiniBOF store built from bags, for comparing settings with the production search code."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from smallobjdb.features.model import Model
from smallobjdb.index.minibof import layout
from smallobjdb.index.minibof import writer as minibof_writer
from smallobjdb.index.minibof.bags import PAGE_BAGS, Bags, write_bags
from smallobjdb.settings import Settings
from smallobjdb.storage.snapshot import Snapshot
from smallobjdb.storage.store import Store

_BAGS_PER_COMMIT = 4096 * PAGE_BAGS


@contextmanager
def create_temporary_store(bags: Bags, minibofs: int) -> Iterator[Store]:
    """Yield a temporary store that indexes `bags`. Picture ids start at 0 and have no picture rows."""
    with (
        tempfile.TemporaryDirectory(prefix="smallobjdb-") as directory,
        closing(Store(Path(directory) / "lists")) as store,
    ):
        store.create(Settings(minibofs=minibofs, scenes_only=True), Model.load_default(), 0)
        with store.write_lock("evaluate", 0):
            for start in range(0, len(bags), _BAGS_PER_COMMIT):
                with store.write() as transaction:
                    ids = np.arange(start, min(start + _BAGS_PER_COMMIT, len(bags)))
                    write_bags(transaction, ids, bags[start : start + _BAGS_PER_COMMIT])
                    transaction.header.next_picture = transaction.header.pictures = start + len(ids)
            minibof_writer.add_missing_segments(store)
            yield store


def measure_posting_bytes(snapshot: Snapshot) -> int:
    """Return the stored size of the posting lists."""
    return sum(len(snapshot.require_value(layout.CHUNK_SPACE, name)) for name in snapshot.iter_keys(layout.CHUNK_SPACE))
