"""Watermarks: the progress of incremental work through each store's pictures."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from smallobjdb.shards.shard_set import ShardSet
from smallobjdb.shards.view import View
from smallobjdb.storage.snapshot import Snapshot, Transaction

Watermark = dict[str, int]
"""Store UUID -> id of the first unprocessed picture; 0 for a missing key.

The key is the UUID because a store's shard number changes when a standalone store is added to a shard file.
"""


def get_end_watermark(view: View) -> Watermark:
    """The watermark of work that has covered every picture in the view."""
    return {header.uuid: header.next_picture for header in view.headers.values()}


def is_behind(view: View, watermark: Watermark) -> bool:
    return any(watermark.get(uuid, 0) < end for uuid, end in get_end_watermark(view).items())


@dataclass(frozen=True)
class PendingRange:
    """Pictures of one shard, by id within it, that are still to be looked up in the `targets` shards."""

    shard: int
    first: int
    end: int
    targets: tuple[int, ...]


@dataclass(frozen=True)
class JoinWatermark:
    """The watermark of a self-join. Each shard records how many of its own pictures it has looked up in each store."""

    space: str

    def read(self, snapshot: Snapshot) -> Watermark:
        watermark: Watermark = snapshot.read_record(self.space) or {}
        if max(watermark.values(), default=0) > snapshot.header.next_picture:
            raise snapshot.make_damaged_error(f"the watermark {self.space} is past the last picture")
        return watermark

    def advance(self, transaction: Transaction, watermark: Watermark) -> None:
        transaction.put_record(self.space, b"", self.read(transaction) | watermark)

    def iter_pending(self, view: View, max_pictures: int = sys.maxsize) -> Iterator[PendingRange]:
        for shard, marks in zip(view.shards, view.map_shards(self.read), strict=True):
            # For a new pair of shards, only the one with the higher number looks up its existing pictures.
            self_mark = marks.get(view.headers[shard].uuid, 0)
            done = {
                other: marks.get(view.headers[other].uuid, self_mark if other > shard else 0) for other in view.shards
            }
            first, last = min(done.values()), view.headers[shard].next_picture
            while first < last:
                end = min(first + max_pictures, last, *(mark for mark in done.values() if mark > first))
                yield PendingRange(shard, first, end, tuple(other for other, mark in done.items() if mark <= first))
                first = end

    def join_pending[T](
        self,
        shards: ShardSet,
        max_pictures: int,
        find: Callable[[View, PendingRange], T],
        store: Callable[[Transaction, T, Watermark], None],
        progress: Callable[[int, int], None],
    ) -> None:
        """Join each pending range with `find`. `store` commits the result, and advances the watermark that it gets."""
        with shards.read() as view:
            ranges = list(self.iter_pending(view, max_pictures))
        done, total = 0, sum(pending.end - pending.first for pending in ranges)
        for pending in ranges:
            with shards.read() as view:
                result = find(view, pending)
                watermark = {view.headers[target].uuid: pending.end for target in pending.targets}
            shards.commit(pending.shard, store, result, watermark)
            done += pending.end - pending.first
            progress(done, total)
