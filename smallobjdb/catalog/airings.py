"""The instances of a watched clip: one per airing, anchored at its first picture, with a span relative to it."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from smallobjdb.catalog import crops, instances, object_records
from smallobjdb.catalog.crops import StoredCrop
from smallobjdb.catalog.instances import Instances
from smallobjdb.catalog.transaction import CatalogTransaction, edit_catalog
from smallobjdb.index.clips.timelines import find_adjacent_pictures, gather_timeline_rows
from smallobjdb.shards.shard_set import ShardSet
from smallobjdb.shards.view import View
from smallobjdb.storage.ids import get_base_id, get_shard_number, to_local_id
from smallobjdb.storage.pictures import Rows

_MIN_REMAINING_SECONDS = 0.25  # The ends of an airing are only this accurate, so a shorter remainder is dropped.


def find_clip_airings(transaction: CatalogTransaction, crop: StoredCrop, first_pictures: dict[int, int]) -> Instances:
    """Return the airings that include a picture with a local id of at least `first_pictures[shard]`."""
    from smallobjdb.search.clips.airings import find_airings
    from smallobjdb.search.clips.clip import Clip

    view, clip = transaction.archive, Clip.from_bytes(crops.read_content(transaction, crop))
    airings = find_airings(view, clip, first_pictures=first_pictures)
    rows = instances.allocate_instances(len(airings))
    for row, airing in zip(rows, airings, strict=True):
        row["picture"] = row["scene"] = airing.pictures[0]
        row["box"], row["confidence"] = airing.box, airing.confidence
        row["pose"] = crops.compute_box_transform(crop.extent, airing.box)
    rows["span"] = (
        np.reshape([(airing.start, airing.end) for airing in airings], (-1, 2))
        - gather_timeline_rows(view, rows["picture"])["start"][:, None]
    )
    return rows


def _get_airing_rows(view: View, airings: Instances) -> Rows:
    """Return the timeline row of each airing's first picture, with the start and end of the airing."""
    rows = gather_timeline_rows(view, airings["picture"])
    rows["start"], rows["end"] = rows["start"] + airings["span"].T
    return rows


def insert_airings(transaction: CatalogTransaction, member_id: int, airings: Instances) -> None:
    """Store `airings`. Of two that overlap, the longer is retained, unless a user has reviewed the stored one."""
    for airing, new in zip(airings[:, None], _get_airing_rows(transaction.archive, airings), strict=True):
        (page,), duration = instances.get_picture_pages(airing["picture"]), new["end"] - new["start"]
        pages, should_store = list(range(max(page - 1, 0), page + 2)), True
        for object_id in object_records.list_member_ids(transaction.get_family(member_id)):
            stored = transaction.filter_alive(instances.read_rows(transaction, object_id, pages))
            rows = _get_airing_rows(transaction.archive, stored)
            durations = rows["end"] - rows["start"]
            overlap = np.minimum(rows["end"], new["end"]) - np.maximum(rows["start"], new["start"])
            is_same = (rows["recording"] == new["recording"]) & (2 * overlap > np.minimum(durations, duration))
            should_store &= not (is_same & (instances.is_reviewed(stored) | (durations >= duration))).any()
            if should_store and is_same.any():
                instances.write_rows(transaction, object_id, stored[~is_same], pages)
        if should_store:
            merged = instances.concatenate_instances([instances.read_rows(transaction, member_id, [page]), airing])
            instances.write_rows(transaction, member_id, merged, [page])


def trim_airings(shards: ShardSet, removed: NDArray[np.int64], shortened: Mapping[int, tuple[float, float]]) -> None:
    """Before a removal, replace each stored airing by the parts of it that will remain.

    `removed` holds the full ids of the pictures to be removed. `shortened` maps the full id of each picture that stays
    with a shorter span to the seconds that it loses at its start and at its end.
    """
    affected = np.union1d(removed, np.fromiter(shortened, np.int64))
    if not len(affected):
        return
    with edit_catalog(shards, "remove") as transaction:
        view = transaction.archive
        for object_id in [record.id for record in transaction.objects.values() if record.clip]:
            airings = instances.read_rows(transaction, object_id)
            rows, timelines = _get_airing_rows(view, airings), gather_timeline_rows(view, affected)["recording"]
            is_affected = rows["alive"] & np.isin(rows["recording"], timelines)
            remainders = [
                remainder
                for airing, row in zip(airings[is_affected, None], rows[is_affected], strict=True)
                for remainder in _split_airing(view, airing, (row["start"], row["end"]), removed, shortened)
            ]
            instances.write_rows(
                transaction, object_id, instances.concatenate_instances([airings[~is_affected], *remainders])
            )


def _split_airing(
    view: View,
    airing: Instances,
    span: tuple[float, float],
    removed: NDArray[np.int64],
    shortened: Mapping[int, tuple[float, float]],
) -> list[Instances]:
    """Return one instance for each contiguous part of `airing` that remains. `span` is its timeline span."""
    anchor = int(airing["picture"][0])
    pictures = view.call_shard(
        get_shard_number(anchor), find_adjacent_pictures, to_local_id(anchor), *span
    ) + get_base_id(get_shard_number(anchor))
    is_removed = np.isin(pictures, removed)
    head, tail = np.reshape([shortened.get(picture, (0.0, 0.0)) for picture in pictures.tolist()], (-1, 2)).T
    if not (is_removed.any() or head.any() or tail.any() or anchor in removed):
        return [airing]
    rows, remainders = gather_timeline_rows(view, pictures), []
    starts, ends = rows["start"] + head, rows["end"] - tail
    run_labels = np.cumsum(is_removed | (head > 0) | np.append(False, tail[:-1] > 0))
    is_retained = ~is_removed & (ends > span[0]) & (starts < span[1])
    for label in np.unique(run_labels[is_retained]):
        first, last = np.flatnonzero(is_retained & (run_labels == label))[[0, -1]]
        start, end = max(span[0], starts[first]), min(span[1], ends[last])
        if end - start >= _MIN_REMAINING_SECONDS:
            remainder = airing.copy()
            remainder["picture"] = remainder["scene"] = pictures[first]
            remainder["span"] = start - starts[first], end - starts[first]
            remainders.append(remainder)
    return remainders
