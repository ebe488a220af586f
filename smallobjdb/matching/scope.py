"""Which pictures a search may read."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from smallobjdb.storage.filters import PictureFilter
from smallobjdb.storage.ids import get_shard_number, to_local_id
from smallobjdb.storage.snapshot import Snapshot

Ids = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Scope:
    selection: PictureFilter | None = None
    only: Ids | None = None
    exclude: Ids | None = None

    def without(self, pictures: ArrayLike) -> Scope:
        more = np.asarray(pictures, np.int64)
        return replace(self, exclude=more if self.exclude is None else np.union1d(self.exclude, more))

    def mask(self, snapshot: Snapshot) -> NDArray[np.bool_]:
        """For each id within one shard, whether its picture is alive and may be read."""
        allowed = snapshot.get_filter_mask(self.selection).copy()
        if self.only is not None:
            allowed &= _marked(snapshot, self.only)
        if self.exclude is not None:
            allowed &= ~_marked(snapshot, self.exclude)
        return allowed


def _marked(snapshot: Snapshot, pictures: Ids) -> NDArray[np.bool_]:
    marks, own = (
        np.zeros(snapshot.rows.length, bool),
        to_local_id(pictures[get_shard_number(pictures) == snapshot.shard]),
    )
    marks[own[own < len(marks)]] = True
    return marks
