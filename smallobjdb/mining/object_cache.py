"""The state of a run: its hypotheses, and the stored objects that it has loaded."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from smallobjdb.catalog import object_records
from smallobjdb.catalog.instances import (
    Instances,
    allocate_instances,
    concatenate_instances,
    read_exemplars,
    read_instances,
    read_instances_in_pictures,
)
from smallobjdb.catalog.listing import LISTED_KINDS, SCENE
from smallobjdb.mining.hypotheses import ObjectHypothesis
from smallobjdb.shards.view import View


class ObjectCache:
    """Loads a stored object's instances only for the pictures that the run visits."""

    def __init__(self, view: View) -> None:
        self._view, self.records = view, view.call_primary_shard(object_records.read_objects)
        self.hypotheses: dict[ObjectHypothesis, None] = {}
        """In a fixed order, which a set would not have."""
        self._stored: dict[int, ObjectHypothesis] = {}
        self._read = np.empty(0, np.int64)
        self._fully_read_ids: set[int] = set()
        self.index()

    def load_object(self, object_id: int) -> ObjectHypothesis:
        if object_id not in self._stored:
            record, rows = (
                self.records[object_id],
                self._view.call_primary_shard(read_exemplars, [object_id])[object_id],
            )
            self._stored[object_id] = hypothesis = ObjectHypothesis(
                record.extent,
                rows[self._view.pictures.get_live_mask(rows["picture"])],
                allocate_instances(0),
                record.kind,
                record.detail,
                dict(record.evidence),
                object_id,
                curated=record.curated or object_records.resolve_root(self.records, object_id).curated,
            )
            self.hypotheses[hypothesis] = None
        return self._stored[object_id]

    def read(self, pictures: ArrayLike) -> None:
        """Load the stored instances in `pictures`."""
        unread = np.setdiff1d(np.asarray(pictures, np.int64), self._read)
        if self.records and len(unread):
            owners, rows = self._view.call_primary_shard(read_instances_in_pictures, unread)
            self._read = np.union1d(self._read, unread)
            for owner in sorted(set(owners.tolist()) - self._fully_read_ids):
                self._append_rows(self.load_object(owner), rows[owners == owner])
            self.index()

    def read_all_instances(self, hypothesis: ObjectHypothesis) -> None:
        """Load all instances of `hypothesis`, as required to move its box or merge it."""
        if hypothesis.id is not None and hypothesis.id in self.records and hypothesis.id not in self._fully_read_ids:
            rows = self._view.call_primary_shard(read_instances, [hypothesis.id])
            self._append_rows(
                hypothesis,
                rows[self._view.pictures.get_live_mask(rows["picture"]) & ~np.isin(rows["picture"], self._read)],
            )
            self._fully_read_ids.add(hypothesis.id)

    @staticmethod
    def _append_rows(hypothesis: ObjectHypothesis, rows: Instances) -> None:
        hypothesis.instances, hypothesis.saved = (
            concatenate_instances([hypothesis.instances, rows]),
            concatenate_instances([hypothesis.saved, rows]),
        )

    def index(self) -> None:
        """Sort all instances by picture. Call it after the hypotheses change, and before a lookup."""
        self._owners = list(self.hypotheses)
        rows = concatenate_instances(hypothesis.instances for hypothesis in self._owners)
        order = np.argsort(rows["picture"], kind="stable")
        self._rows, self._pictures = rows[order], rows["picture"][order]
        self._numbers = np.arange(len(self._owners)).repeat([len(owner.instances) for owner in self._owners])[order]
        self._blocking = np.array(
            [_is_blocking(hypothesis, hypothesis.id in self.records) for hypothesis in self._owners], bool
        )

    def _find_row_indices(self, pictures: ArrayLike) -> NDArray[np.int64]:
        first, end = (np.searchsorted(self._pictures, np.unique(pictures), side) for side in ("left", "right"))
        return np.arange((end - first).sum()) + (end - np.cumsum(end - first)).repeat(end - first)

    def find_in_pictures(self, pictures: ArrayLike) -> list[ObjectHypothesis]:
        """Return the hypotheses that have an instance in any of `pictures`."""
        numbers: Iterable[int] = np.unique(self._numbers[self._find_row_indices(pictures)]).tolist()
        return [self._owners[number] for number in numbers if self._owners[number] in self.hypotheses]

    def get_occupied(self, pictures: ArrayLike) -> Instances:
        """Return the regions of `pictures` in which no other object is searched for."""
        within = self._find_row_indices(pictures)
        return self._rows[within[self._blocking[self._numbers[within]]]]


def _is_blocking(hypothesis: ObjectHypothesis, is_stored: bool) -> bool:
    """A scene may contain objects, and text or scenery from an earlier run is classified again when it recurs."""
    return hypothesis.kind != SCENE and (hypothesis.kind in LISTED_KINDS or hypothesis.curated or not is_stored)
