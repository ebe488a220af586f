"""Object records, stored on the primary shard. Merged records form a tree, called a family."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from smallobjdb.boxes import Box
from smallobjdb.catalog.summary import SUMMARY, ObjectSummary
from smallobjdb.errors import NotFoundError
from smallobjdb.index.watermarks import Watermark
from smallobjdb.storage.keyspace import Keyspace, WritableKeyspace, pack_key
from smallobjdb.storage.schema import Schema
from smallobjdb.storage.snapshot import Snapshot

STATE_SPACE, OBJECTS, VISITED, SUBTOTALS = "mining", "objects", "visited", "subtotals"
CROPS, CONTENTS, CLASSIFIERS, REPLACED = "crops", "crop-contents", "lessons", "replaced"
OUTLINE_HISTORY, NEAR_MISSES = "outline-history", "near-misses"
CROP_SPACES = CROPS, CONTENTS, CLASSIFIERS, NEAR_MISSES
"""The key spaces whose values belong to one crop."""
_OBJECTS_SHIFT = 6  # One stored value holds the records of 64 ids.


@dataclass(frozen=True)
class ObjectRecord:
    """One mined object or one design of a watch. A user-visible object is a family of these records."""

    id: int
    kind: str = "object"
    box: Sequence[float] = ()
    """Its extent in its reference plane; immutable. Empty for an alias, which has no instances."""
    outline: Sequence[float] = ()
    """A user's box in its reference plane, from which the boxes of its instances are projected, or empty."""
    detail: float = 0.0
    """Its factor in the ranking, from 0 to 1."""
    evidence: Mapping[str, float] = field(default_factory=dict)
    """The features from which mining classified its kind."""
    cover: float = 0.0
    """Equation 2: the fraction of a picture's features that lie in an instance."""
    name: str | None = None
    name_cleared: bool = False
    """A user cleared the family's name, which suppresses the names of the other members."""
    suggested_name: str | None = None
    """None if OCR has not run, and empty if it found no text."""
    hidden: bool = False
    watched: bool = False
    merged_into: int | None = None
    pinned: bool = False
    """A user or watch merged or unmerged it. It retains its instances, so the merge can be undone."""
    adopted: bool = False
    """A watch merged it in as a mined duplicate."""
    protected: bool = False
    """A user has watched it or corrected its instances."""
    split_from: int | None = None
    planes: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """By the id of a member whose classifiers apply: the pose from that member's plane to this one's."""
    clip: bool = False
    """It is a clip that is or was watched, and each of its instances is a whole airing."""
    summary: ObjectSummary = field(default_factory=ObjectSummary)
    """For the root of a family, the totals of the whole family."""

    @property
    def curated(self) -> bool:
        """Whether a user has edited it. If so, its id, kind and box are fixed, and it survives the removal of its
        pictures.
        """
        return self.name is not None or self.hidden or self.watched or self.pinned or self.protected

    @property
    def extent(self) -> Box:
        x, y, width, height = self.box
        return x, y, width, height

    @property
    def drawn_extent(self) -> Box:
        """The outline, or else the extent."""
        x, y, width, height = self.outline or self.box
        return x, y, width, height


@dataclass(frozen=True)
class CatalogState:
    next_object: int = 1
    next_number: int = 1
    """The next number for a correction or a crop."""
    revision: int = 0
    """Incremented when mine, watch or split commits objects, so that a concurrent mine restarts."""
    mined: Mapping[str, Watermark] = field(default_factory=dict)
    """For each prior, the pictures that a complete run has covered."""
    chances: int = 0
    """The maximum number of independent occurrences when the totals were last updated."""


OBJECT_RECORD = Schema(
    ObjectRecord,
    "id kind box detail evidence cover name name_cleared suggested_name hidden watched merged_into pinned adopted "
    "protected split_from planes clip summary outline",
    nested={"summary": SUMMARY},
)
CATALOG_STATE = Schema(CatalogState, "next_object next_number revision mined chances")

Objects = Mapping[int, ObjectRecord]


def read_catalog_state(keys: Keyspace) -> CatalogState:
    return CATALOG_STATE.read(keys, STATE_SPACE) or CatalogState()


def read_objects(snapshot: Snapshot) -> Objects:
    """Every record, by id."""
    pages = (page for _, page in snapshot.iter_records(OBJECTS))
    return snapshot.cache.get_or_compute(
        OBJECTS, lambda: {fields["id"]: OBJECT_RECORD.decode(fields) for page in pages for fields in page}
    )


def write_objects(keys: WritableKeyspace, changes: Mapping[int, ObjectRecord | None]) -> None:
    """Store these records by id, and delete those that are None."""
    by_page = defaultdict(list)
    for object_id in changes:
        by_page[object_id >> _OBJECTS_SHIFT].append(object_id)
    for page_number, ids in by_page.items():
        page = {
            each["id"]: each
            for each in keys.read_record(OBJECTS, pack_key(page_number)) or []
            if each["id"] not in changes
        }
        page |= {each: OBJECT_RECORD.encode(record) for each in ids if (record := changes[each])}
        if page:
            keys.put_record(OBJECTS, pack_key(page_number), [page[each] for each in sorted(page)])
        else:
            keys.delete(OBJECTS, pack_key(page_number))


def resolve_root(objects: Objects, object_id: int) -> ObjectRecord:
    """Return the root record of the family that contains `object_id`."""
    if object_id not in objects:
        raise NotFoundError(f"There is no object {object_id}; `objects` lists them.")
    record = objects[object_id]
    while record.merged_into is not None:
        record = objects[record.merged_into]
    return record


def group_families(objects: Objects) -> dict[int, list[ObjectRecord]]:
    """Map each root id to its family, with the root first."""
    by_root_id = {record.id: [record] for record in objects.values() if record.merged_into is None}
    for record in objects.values():
        if record.merged_into is not None:
            by_root_id[resolve_root(objects, record.id).id].append(record)
    return by_root_id


def list_member_ids(family: Sequence[ObjectRecord]) -> list[int]:
    """Return the ids of the members that can have instances, in order of precedence for overlapping instances."""
    return [
        record.id for record in sorted(family, key=lambda record: (record.adopted, not record.watched)) if record.box
    ]


def read_visited(keys: Keyspace, picture: int) -> list[Box]:
    """The windows in a picture that mining has probed."""
    boxes = np.frombuffer(keys.get_value(VISITED, pack_key(picture)) or b"", "<f4").reshape(-1, 4)
    return list(map(tuple, boxes.tolist()))


def add_visited(keys: WritableKeyspace, picture: int, boxes: list[Box]) -> None:
    keys.put(VISITED, pack_key(picture), np.array(read_visited(keys, picture) + boxes, "<f4").tobytes())
