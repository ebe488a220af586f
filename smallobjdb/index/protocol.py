"""The index interface, which is all that ingest, removal, compaction and checking know of an index."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from smallobjdb.index.watermarks import JoinWatermark
from smallobjdb.pixels.runs import Run
from smallobjdb.progress import Progress
from smallobjdb.shards.shard_set import ShardSet
from smallobjdb.storage.snapshot import Snapshot, Transaction
from smallobjdb.storage.store import Store


@dataclass(frozen=True)
class RemovedPictures:
    """The pictures that one commit removes. Every shard receives `pictures`, and only their owner receives `runs`."""

    pictures: NDArray[np.int64]
    """Full ids."""
    runs: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    """Local ids."""


class Index:
    """Data derived from the stored pictures. Instances are stateless.

    New pictures are indexed in `add` if the index needs only them, or in `update` if it compares them with the rest of
    the archive. Every method but `check` is called under the write lock, and may be interrupted at any point.
    """

    name: str
    """The `part` under which `check` reports its faults."""
    needs_features = True
    """Whether a scenes-only store omits it."""

    def add(self, transaction: Transaction, runs: list[Run]) -> None:
        """Index runs within the commit that stores them."""

    def update(self, shards: ShardSet, progress: Progress) -> None:
        """Catch up with every picture that has been committed, on every shard.

        `ingest`, `migrate` and `check --repair` call it. It builds whatever the index lacks, in resumable commits.
        """

    def remove(self, transaction: Transaction, removal: RemovedPictures) -> None:
        """Exclude pictures from results, within the commit that removes them."""

    def merge(self, store: Store, added: list[Run], *, thorough: bool = False) -> None:
        """Merge segments, with work proportional to `added`. If `thorough`, purge all removed entries."""

    def estimate_merge_bytes(self, snapshot: Snapshot) -> int:
        """Return the free disk space that a thorough merge needs."""
        return 0

    def check(self, snapshot: Snapshot) -> Iterable[str]:
        """Describe each fault. It may also raise `DamagedError`."""
        raise NotImplementedError

    def rebuild(self, store: Store) -> None:
        """Discard the index, and rebuild it now or in the next `update`."""
        raise NotImplementedError


class LinkIndex(Index):
    """Links between parts of the archive, which `update` finds by a self-join and appends to one key space."""

    needs_features = False
    space: str
    watermark: JoinWatermark

    def read(self, snapshot: Snapshot) -> NDArray:
        """All the links in one store."""
        raise NotImplementedError

    def check(self, snapshot: Snapshot) -> list[str]:
        """Reading verifies the checksums. Any pair of endpoints is valid, so there is nothing else to check."""
        self.read(snapshot)
        self.watermark.read(snapshot)
        return []

    def rebuild(self, store: Store) -> None:
        with store.write() as transaction:
            transaction.clear(self.space)
            transaction.clear(self.watermark.space)
