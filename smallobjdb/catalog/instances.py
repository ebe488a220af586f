"""Stored instances, keyed by object and page of picture ids, with an index from pages to objects.

An incremental update reads and writes only an object's last pages, however long its history is.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from smallobjdb.boxes import Box
from smallobjdb.storage.keyspace import Keyspace, WritableKeyspace, pack_key, unpack_key

INSTANCES, PAGE_INDEX, EXEMPLARS, STALE = "instances", "placed", "exemplars", "stale-totals"
PAGE_SHIFT = 8  # A page of instances covers 256 picture ids.
BLOCK_SHIFT = 4  # Totals are kept for blocks of 16 pages.
MIN_OVERLAP_FRACTION = 0.45  # Two boxes are one instance above this intersection over the smaller area.

DETECTED, CONFIRMED, REJECTED, RULED_OUT, SPLIT_OFF, CANDIDATE = range(6)
"""An instance's origin. The first two are accepted; the others prevent redetection of their region.

RULED_OUT rows resemble a REJECTED one. SPLIT_OFF rows now belong to another object. CANDIDATE rows are near misses,
which are stored apart from the instances."""
ORIGINS = ("found", "confirmed", "rejected", "ruled out", "split off", "candidate")

INSTANCE = np.dtype(
    [
        ("picture", "<i8"),
        ("box", "<f4", 4),  # in the picture as displayed
        ("pose", "<f4", (2, 3)),  # from the object's own plane to the picture as displayed
        ("confidence", "<f4"),
        ("scene", "<i8"),  # a label that is equal for pictures that are nearly the same
        ("origin", "u1"),
        ("correction", "<u4"),  # the number of the correction that decided it or led to it, or 0
        ("span", "<f4", 2),  # for the airing of a clip, its start and end in seconds from its picture's start
        ("evidence", "<f2", 12),  # the inputs of mining's membership scorer
    ]
)
Instances = NDArray[np.void]


class InstanceSearchResult(NamedTuple):
    hits: Instances
    hard_negatives: Instances
    """The candidates that the search classified as look-alikes, most similar first."""
    candidates: Instances
    """The other candidates below the confidence threshold."""

    @staticmethod
    def from_hits(hits: Instances) -> InstanceSearchResult:
        return InstanceSearchResult(hits, hits[:0], hits[:0])


def allocate_instances(count: int) -> Instances:
    """Blank rows, in which NaN marks what has not been measured."""
    rows = np.zeros(count, INSTANCE)
    rows["span"], rows["evidence"] = np.nan, np.nan
    return rows


def concatenate_instances(parts: Iterable[Instances]) -> Instances:
    """`np.concatenate`, which is slow for records of many fields, on their bytes."""
    return np.frombuffer(bytearray().join(part.tobytes() for part in parts), INSTANCE)


def filter_accepted(rows: Instances) -> Instances:
    return rows[rows["origin"] <= CONFIRMED]


def is_reviewed(rows: Instances) -> NDArray[np.bool_]:
    """Return a mask of the rows that a user confirmed or rejected."""
    return np.asarray((rows["origin"] == CONFIRMED) | (rows["origin"] == REJECTED))


def get_box(row: np.void) -> Box:
    return tuple(row["box"].tolist())


def sort_by_quality(rows: Instances) -> Instances:
    """Sort by descending confidence in bins of 0.02, then by area, since confidences saturate near 1."""
    return rows[np.lexsort((-rows["box"][:, 2] * rows["box"][:, 3], -np.floor(rows["confidence"].clip(max=0.99) * 50)))]


def sample_uniformly(rows: Instances, count: int) -> Instances:
    """Return at most `count` evenly spaced rows."""
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), count)).astype(int)]


def find_overlapping_pairs(a: Instances, b: Instances) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the indices into `a` and `b` of each pair of rows that overlap in one picture."""
    order = np.argsort(b["picture"], kind="stable")
    first, end = (np.searchsorted(b["picture"][order], a["picture"], side) for side in ("left", "right"))
    a_indices = np.repeat(np.arange(len(a)), end - first)
    b_indices = order[first[a_indices] + np.arange(len(a_indices)) - np.searchsorted(a_indices, a_indices)]
    a_boxes, b_boxes = a["box"][a_indices], b["box"][b_indices]
    sides = np.minimum(a_boxes[:, :2] + a_boxes[:, 2:], b_boxes[:, :2] + b_boxes[:, 2:]) - np.maximum(
        a_boxes[:, :2], b_boxes[:, :2]
    )
    is_overlapping = sides.clip(min=0).prod(axis=1) > MIN_OVERLAP_FRACTION * np.minimum(
        a_boxes[:, 2:].prod(axis=1), b_boxes[:, 2:].prod(axis=1)
    )
    return a_indices[is_overlapping], b_indices[is_overlapping]


def compute_overlap_mask(rows: Instances, others: Instances) -> NDArray[np.bool_]:
    """Return a mask of the `rows` that overlap any of `others`."""
    mask = np.zeros(len(rows), bool)
    mask[find_overlapping_pairs(rows, others)[0]] = True
    return mask


def merge_member_instances(parts: Sequence[Instances]) -> Instances:
    """Merge the rows of family members, sorted by picture. On overlap, reviewed rows win, then the earlier member."""
    parts = [rows[rows["origin"] != SPLIT_OFF] for rows in parts]
    if len(parts) == 1:
        return parts[0]
    merged = concatenate_instances([])
    for rows in (*(rows[is_reviewed(rows)] for rows in parts), *(rows[~is_reviewed(rows)] for rows in parts)):
        merged = concatenate_instances([merged, rows[~compute_overlap_mask(rows, merged)]])
    return merged[np.argsort(merged["picture"], kind="stable")]


def get_picture_pages(pictures: ArrayLike) -> list[int]:
    pages: list[int] = np.unique(np.asarray(pictures, np.int64) >> PAGE_SHIFT).tolist()
    return pages


def list_object_pages(keys: Keyspace, object_id: int) -> list[int]:
    return [unpack_key(name)[1] for name in keys.iter_keys(INSTANCES, pack_key(object_id))]


def read_rows(keys: Keyspace, object_id: int, pages: Iterable[int] | None = None) -> Instances:
    """An object's rows of every origin, on these pages or on all. Pictures on other shards may have gone since."""
    values = (
        keys.get_value(INSTANCES, pack_key(object_id, page))
        for page in (list_object_pages(keys, object_id) if pages is None else pages)
    )
    return np.frombuffer(bytearray().join(value for value in values if value is not None), INSTANCE)


def write_rows(keys: WritableKeyspace, object_id: int, rows: Instances, pages: Iterable[int] | None = None) -> None:
    """Replace an object's rows on these pages, or on all. The totals of the pages that change are marked as stale."""
    rows = rows[np.argsort(rows["picture"], kind="stable")]
    row_pages = rows["picture"] >> PAGE_SHIFT
    for page in {*list_object_pages(keys, object_id), *row_pages.tolist()} if pages is None else pages:
        value = rows[slice(*np.searchsorted(row_pages, (page, page + 1)))].tobytes()
        if value == bytes(keys.get_value(INSTANCES, pack_key(object_id, page)) or b""):
            continue
        if value:
            keys.put(INSTANCES, pack_key(object_id, page), value)
            keys.put(PAGE_INDEX, pack_key(page, object_id))
        else:
            keys.delete(INSTANCES, pack_key(object_id, page))
            keys.delete(PAGE_INDEX, pack_key(page, object_id))
        mark_stale(keys, object_id, page)


def mark_stale(keys: WritableKeyspace, object_id: int, page: int = 0) -> None:
    keys.put(STALE, pack_key(object_id, page >> BLOCK_SHIFT))


def read_stale(keys: Keyspace) -> dict[int, set[int]]:
    """For each object whose totals are out of date, the blocks that must be counted again."""
    stale = defaultdict(set)
    for object_id, block in map(unpack_key, keys.iter_keys(STALE)):
        stale[object_id].add(block)
    return dict(stale)


def read_merged(keys: Keyspace, ids: Sequence[int], pages: Sequence[int] | None = None) -> Instances:
    """Return the deduplicated rows of the family members `ids`."""
    return merge_member_instances([read_rows(keys, object_id, pages) for object_id in ids])


def read_instances(keys: Keyspace, ids: Iterable[int]) -> Instances:
    """Return the accepted instances of `ids`, concatenated."""
    return filter_accepted(concatenate_instances(read_rows(keys, object_id) for object_id in ids))


def list_page_objects(keys: Keyspace, page: int) -> list[int]:
    return [unpack_key(name)[1] for name in keys.iter_keys(PAGE_INDEX, pack_key(page))]


def read_instances_in_pictures(keys: Keyspace, pictures: ArrayLike) -> tuple[NDArray[np.int64], Instances]:
    """Return the object id and row of every accepted instance in `pictures`."""
    object_pages = [
        (object_id, page) for page in get_picture_pages(pictures) for object_id in list_page_objects(keys, page)
    ]
    parts = [filter_accepted(read_rows(keys, object_id, [page])) for object_id, page in object_pages]
    object_ids, rows = (
        np.repeat(np.array([object_id for object_id, _ in object_pages], np.int64), [*map(len, parts)]),
        concatenate_instances(parts),
    )
    is_requested = np.isin(rows["picture"], np.asarray(pictures, np.int64))
    return object_ids[is_requested], rows[is_requested]


def read_exemplars(keys: Keyspace, ids: Iterable[int]) -> dict[int, Instances]:
    """Map each of `ids` to its representative instances, best first."""
    return {
        object_id: np.frombuffer(bytearray(keys.get_value(EXEMPLARS, pack_key(object_id)) or b""), INSTANCE)
        for object_id in ids
    }


def write_exemplars(keys: WritableKeyspace, object_id: int, rows: Instances) -> None:
    if len(rows):
        keys.put(EXEMPLARS, pack_key(object_id), rows.tobytes())
    else:
        keys.delete(EXEMPLARS, pack_key(object_id))
