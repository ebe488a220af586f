"""Batches: what one commit adds to one shard."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from smallobjdb.catalog.maintenance import invalidate_totals
from smallobjdb.index.registry import list_indexes
from smallobjdb.pixels import pixel_store
from smallobjdb.pixels.runs import Run
from smallobjdb.shards.protocol import mark_recoverable
from smallobjdb.storage import sources
from smallobjdb.storage.labels import relabel_sources
from smallobjdb.storage.snapshot import Transaction
from smallobjdb.storage.sources import FailureRecord, Source
from smallobjdb.storage.store import Store


@dataclass
class IngestBatch:
    runs: list[Run] = field(default_factory=list)
    sources: dict[int, Source] = field(default_factory=dict)
    """The sources of `runs`, by id."""
    relabelled: list[Source] = field(default_factory=list)
    """Stored sources with new labels. They are written first."""
    failures: list[FailureRecord] = field(default_factory=list)
    recovered: list[str] = field(default_factory=list)
    """Paths whose failure records are deleted."""

    def get_relabelled_picture_ids(self) -> NDArray[np.int64]:
        return np.concatenate([source.list_picture_ids() for source in self.relabelled])

    def __bool__(self) -> bool:
        return any(vars(self).values())


def _is_committed(store: Store, batch: IngestBatch) -> bool:
    """Whether the last pictures in the store are this batch's."""
    with store.read() as snapshot:
        if not batch.runs or snapshot.header.next_picture != batch.runs[-1].id + len(batch.runs[-1].rows):
            return False
        last = snapshot.get_source(int(snapshot.rows.get_rows(batch.runs[-1].id)["source"]))
        return last.id in batch.sources and last.ingested == batch.sources[last.id].ingested


@mark_recoverable(_is_committed)
def commit_batch(store: Store, batch: IngestBatch) -> None:
    """Write `batch` atomically, then run the index merges that are due."""
    with store.write() as transaction:
        relabel_sources(transaction, batch.relabelled)
        if batch.relabelled:
            invalidate_totals(transaction, batch.get_relabelled_picture_ids() + transaction.base)
        for source in batch.sources.values():
            transaction.write_source(source)
        for path in batch.recovered:
            sources.delete_failure(transaction, path)
        for failure in batch.failures:
            sources.write_failure(transaction, failure)
        if batch.runs:
            _add_runs(transaction, batch.runs)
    for index in list_indexes(transaction.settings) if batch.runs else ():
        index.merge(store, batch.runs)


def _add_runs(transaction: Transaction, runs: list[Run]) -> None:
    rows, first = np.concatenate([run.rows for run in runs]), transaction.header.next_picture
    assert runs[0].id == first, "run ids must be allocated under the write lock"
    transaction.write_rows(np.arange(first, first + len(rows)), rows)
    for run in runs:
        pixel_store.write_pixels(transaction, run)
    for index in list_indexes(transaction.settings):
        index.add(transaction, runs)
