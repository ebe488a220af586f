"""Watches: named queries that run over the stored pictures and then on every ingest.

Each design is a separate record, with its own reference plane, in the named object's family. It uses the same search as
`query` and mining adds nothing to it, so the two agree.
"""

import itertools
import logging
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from smallobjdb.catalog import airings, crops, curation, instances, near_misses, object_records
from smallobjdb.catalog.crops import StoredCrop
from smallobjdb.catalog.insertion import apply_feedback, delete_detected_instances, insert_instances
from smallobjdb.catalog.instances import DETECTED, SPLIT_OFF, Instances, InstanceSearchResult
from smallobjdb.catalog.listing import OBJECT, SCENE, make_object_view
from smallobjdb.catalog.object_records import ObjectRecord
from smallobjdb.catalog.transaction import CatalogTransaction, edit_catalog, refresh_totals
from smallobjdb.catalog.updates import measure_cover
from smallobjdb.errors import Error, NotFoundError, Notice
from smallobjdb.index import watermarks
from smallobjdb.progress import Progress, ignore_progress
from smallobjdb.shards.shard_set import ShardSet
from smallobjdb.shards.view import View
from smallobjdb.storage.ids import get_base_id
from smallobjdb.threads import map_tasks

if TYPE_CHECKING:
    from smallobjdb.search.regions.region import Region

_log = logging.getLogger(__name__)

MIN_ADOPTION_FRACTION = 0.5  # Adopt a mined object if more than this fraction of its instances overlap the watch's.
MAX_HARD_NEGATIVES = 8  # The number of pictures with a hard negative that are stored per design.
MIN_EXPECTED_MISSES = 1.5  # The sum of the near misses' confidences, below which one doubtful candidate explains it.
MAX_AREA_RATIO = 3.0  # Above this, one box is a part or the context of the other.


@dataclass(frozen=True, eq=False)
class WatchDesign:
    """One image or clip that a user supplied for a watch."""

    name: str
    crop: StoredCrop
    """It has no object and no number yet."""
    content: bytes
    region: Region | None = None
    """The region at its full size, with which the past is searched. A clip has none."""


def start_watches(
    transaction: CatalogTransaction,
    designs: Sequence[WatchDesign],
    *,
    replacing: bool,
    progress: Progress = ignore_progress,
) -> list[int]:
    """Watch these designs, and return an id for each name. A design that is watched already changes nothing."""
    names = list(dict.fromkeys(design.name for design in designs))
    for name in names if replacing else ():
        if owner := _find_named_record(transaction, name):
            _drop_designs(transaction, owner.id)
    added = {crop.number: (crop, design.region) for design in designs if (crop := _add_design(transaction, design))}
    search_pending(transaction, progress, {number: region for number, (_, region) in added.items() if region})
    for crop, _ in added.values():
        if crop.role == crops.DESIGN:
            _resolve_duplicates(transaction, crop)
            apply_feedback(transaction, crop.object, fit=False)
    transaction.update_totals()
    for root_id in dict.fromkeys(transaction.get_family(crop.object)[0].id for crop, _ in added.values()):
        _warn_of_near_misses(transaction, root_id)
    if added:
        transaction.increment_revision()
    return [owner.id for name in names if (owner := _find_named_record(transaction, name))]


def stop_watch(transaction: CatalogTransaction, name_or_id: str | int) -> list[int]:
    """Stop the watch of an object, given by its name or id. Its designs stay as exemplars, for `mine` to find."""
    owner = (
        _find_named_record(transaction, name_or_id)
        if isinstance(name_or_id, str)
        else object_records.resolve_root(transaction.objects, name_or_id)
    )
    if owner is None or not make_object_view(transaction.get_family(owner.id)).watched:
        raise NotFoundError(
            f"No watched object is named {name_or_id!r}."
            if isinstance(name_or_id, str)
            else f"Object {name_or_id} is not watched."
        )
    for member_id in _list_watched_members(transaction, owner.id):
        transaction.update_object(member_id, watched=False)
        for crop in crops.read_crops(transaction, member_id):
            if crop.role == crops.CLIP:
                crops.delete_crop(transaction, crop)
            elif crop.searched is not None:
                role = crops.EXEMPLAR if crop.role == crops.DESIGN else crop.role
                crops.write_crop(transaction, replace(crop, role=role, searched=None))
    return [owner.id]


def _find_named_record(transaction: CatalogTransaction, name: str) -> ObjectRecord | None:
    """Return the record with `name`, preferring a watched one even if its family now has another name."""
    named_records = [
        (record, make_object_view(transaction.get_family(record.id)))
        for record in transaction.objects.values()
        if record.name == name
    ]
    candidates = [
        pair for pair in named_records if pair[1].name == name or _list_watched_members(transaction, pair[0].id)
    ]
    return min(candidates, key=lambda pair: (not pair[1].watched, -pair[1].score))[0] if candidates else None


def _list_watched_members(transaction: CatalogTransaction, owner: int) -> list[int]:
    """The watched records among one and all that have been merged into it."""

    def is_descendant(record: ObjectRecord) -> bool:
        return record.id == owner or (
            record.merged_into is not None and is_descendant(transaction.objects[record.merged_into])
        )

    family = transaction.get_family(owner)
    includes_family = make_object_view(family).name == transaction.objects[owner].name
    return [member.id for member in family if member.watched and (includes_family or is_descendant(member))]


def _drop_designs(transaction: CatalogTransaction, owner: int) -> None:
    """Delete a watch's designs and their detections. Retain reviewed instances and unmerge adopted objects."""
    for record in transaction.get_family(owner):
        if record.adopted:
            curation.unmerge_objects(transaction, [record.id])
            transaction.update_object(record.id, pinned=False)
    for member_id in _list_watched_members(transaction, owner):
        for crop in crops.read_crops(transaction, member_id):
            if crop.role == crops.DESIGN:
                _restore_shared_instances(transaction, crop)
            if crop.searched is not None:
                crops.delete_crop(transaction, crop)
        rows = instances.read_rows(transaction, member_id)
        instances.write_rows(transaction, member_id, rows[instances.is_reviewed(rows)])
        transaction.update_object(member_id, watched=False)


def _add_design(transaction: CatalogTransaction, design: WatchDesign) -> StoredCrop | None:
    clip, owner = design.crop.role == crops.CLIP, _find_named_record(transaction, design.name)
    family = transaction.get_family(owner.id) if owner else []
    if family and any(member.clip for member in family) != clip and make_object_view(family).watched:
        raise Error(f"A clip and a picture cannot both be watched as {design.name!r}; choose another name.")
    if any(member.clip for member in family) != clip:
        owner, family = None, []
    if owner:
        curation.set_hidden(transaction, [owner.id], False)
    for crop in (crop for member in family for crop in crops.read_crops(transaction, member.id) if crop.window):
        if tuple(crop.box) == tuple(design.crop.box) and crops.read_content(transaction, crop) == design.content:
            if crop.searched is not None:
                return None
            if crop.role == crops.EXEMPLAR and tuple(transaction.objects[crop.object].box) == tuple(crop.box):
                transaction.update_object(crop.object, watched=True)
                crops.write_crop(transaction, crop := replace(crop, role=crops.DESIGN, searched={}))
                return crop
    record = transaction.create_object(
        kind=SCENE if clip else OBJECT,
        box=design.crop.box,
        detail=1.0,
        name=None if owner else design.name,
        watched=True,
        protected=True,
        clip=clip,
    )
    if owner:
        transaction.update_object(record.id, merged_into=owner.id)
    crop = replace(design.crop, object=record.id, number=transaction.allocate_number(), searched={})
    crops.write_crop(transaction, crop, design.content)
    return crop


def _warn_of_near_misses(transaction: CatalogTransaction, object_id: int) -> None:
    """Warn if the object's near misses probably hold more true appearances than its hits."""
    groups = near_misses.list_unreviewed_groups(transaction, object_id)
    expected_count = sum(float(group["confidence"].sum()) for group in groups)
    watch = make_object_view(transaction.get_family(object_id))
    if expected_count > max(watch.summary.appearances, MIN_EXPECTED_MISSES):
        message = (
            f"{watch.name!r} has {watch.summary.appearances:,} appearances but {sum(map(len, groups))} near misses, so "
            f"its totals may be too low; run `review` on object {watch.id}, or watch a box from the footage."
        )
        warnings.warn(message, Notice, stacklevel=2)


def _resolve_duplicates(transaction: CatalogTransaction, design: StoredCrop) -> None:
    """Make each instance that `design` shares with an unnamed mined object count once.

    The watch adopts an object that it mostly covers. Any other loses the shared instances until the design is dropped.
    """
    watch_rows = instances.read_instances(transaction, [design.object])
    watch = make_object_view(transaction.get_family(design.object))
    owners, rows = instances.read_instances_in_pictures(transaction, watch_rows["picture"])
    row_indices, watch_indices = instances.find_overlapping_pairs(rows, watch_rows)
    ratios = rows["box"][row_indices, 2:].prod(axis=1) / watch_rows["box"][watch_indices, 2:].prod(axis=1)
    matched_indices = np.unique(row_indices[abs(np.log(ratios)) < np.log(MAX_AREA_RATIO)])
    root_ids = np.array([transaction.get_family(owner)[0].id for owner in owners[matched_indices].tolist()], np.int64)
    for root_id, count in Counter(root_ids[root_ids != watch.id].tolist()).items():
        other = make_object_view(transaction.get_family(root_id))
        if other.name is not None or other.watched:
            if count > MIN_ADOPTION_FRACTION * min(len(watch_rows), other.summary.instances or len(watch_rows)):
                message = (
                    f"{watch.name!r} shares {count:,} instances with {other.name!r}, and both count them; "
                    f"if they are one brand, merge objects {watch.id} and {root_id}."
                )
                warnings.warn(message, Notice, stacklevel=2)
        elif count > MIN_ADOPTION_FRACTION * other.summary.instances and other.record.split_from is None:
            _log.info("Object %d lies on the watched object %d, and is merged into it.", root_id, watch.id)
            curation.merge_objects(transaction, [watch.id, root_id])
            transaction.update_object(root_id, adopted=True)
        else:
            for member_id in other.member_ids:
                member_rows = instances.read_rows(transaction, member_id)
                is_shared = instances.compute_overlap_mask(member_rows, rows[matched_indices[root_ids == root_id]])
                is_shared &= member_rows["origin"] == DETECTED
                member_rows["origin"][is_shared], member_rows["correction"][is_shared] = SPLIT_OFF, design.number
                instances.write_rows(transaction, member_id, member_rows)


def _restore_shared_instances(transaction: CatalogTransaction, design: StoredCrop) -> None:
    """Return to mined objects the instances that `_resolve_duplicates` took for `design`."""
    for page in instances.list_object_pages(transaction, design.object):
        for object_id in instances.list_page_objects(transaction, page):
            rows = instances.read_rows(transaction, object_id, [page])
            is_shared = (rows["origin"] == SPLIT_OFF) & (rows["correction"] == design.number)
            if object_id != design.object and is_shared.any():
                rows["origin"][is_shared], rows["correction"][is_shared] = DETECTED, 0
                instances.write_rows(transaction, object_id, rows, [page])


def _select_pending_crops(view: View, stored_crops: Sequence[StoredCrop]) -> list[StoredCrop]:
    return [crop for crop in stored_crops if crop.searched is not None and watermarks.is_behind(view, crop.searched)]


def has_pending_watches(view: View) -> bool:
    return bool(_select_pending_crops(view, view.call_primary_shard(crops.read_crops)))


def update_watches(shards: ShardSet, progress: Progress = ignore_progress) -> None:
    """Run every watch over the pictures ingested since its watermark."""
    with shards.read() as view:
        is_pending = has_pending_watches(view)
    if is_pending:
        with edit_catalog(shards, "watching") as transaction:
            search_pending(transaction, progress)
    refresh_totals(shards)


def search_pending(
    transaction: CatalogTransaction, progress: Progress = ignore_progress, regions: dict[int, Region] | None = None
) -> None:
    """Search for each design that is behind its watermark. `regions` overrides the query region by crop number."""
    view = transaction.archive
    pending, counter = _select_pending_crops(view, crops.read_crops(transaction)), itertools.count(1)

    def search_crop(crop: StoredCrop) -> InstanceSearchResult:
        if crop.role == crops.CLIP:
            result = InstanceSearchResult.from_hits(
                airings.find_clip_airings(transaction, crop, _get_first_unsearched_ids(view, crop))
            )
        else:
            result = _find_design(transaction, crop, (regions or {}).get(crop.number))
        progress("watching", next(counter), len(pending))
        return result

    if pending:
        progress("watching", 0, len(pending))
    for crop, (rows, hard_negatives, candidates) in zip(pending, map_tasks(search_crop, pending), strict=True):
        if crop.role == crops.CLIP:
            airings.insert_airings(transaction, crop.object, rows)
        else:
            rows["correction"] = crop.number if crop.role == crops.CONFIRMED else 0
            delete_detected_instances(transaction, crop.object, hard_negatives)
            insert_instances(transaction, crop.object, rows)
            near_misses.update_near_misses(transaction, crop, candidates)
        measure_cover(transaction, crop.object, rows)
        negative_pictures = [*dict.fromkeys([*hard_negatives["picture"].tolist(), *crop.look_alikes])][
            :MAX_HARD_NEGATIVES
        ]
        searched = (crop.searched or {}) | watermarks.get_end_watermark(view)
        crops.write_crop(transaction, replace(crop, searched=searched, look_alikes=negative_pictures))


def _get_first_unsearched_ids(view: View, crop: StoredCrop) -> dict[int, int]:
    return {shard: (crop.searched or {}).get(header.uuid, 0) for shard, header in view.headers.items()}


def _find_design(transaction: CatalogTransaction, crop: StoredCrop, region: Region | None) -> InstanceSearchResult:
    from smallobjdb.catalog.instance_search import find_instances
    from smallobjdb.catalog.query_regions import PosedRegion, make_crop_region

    view, new = transaction.archive, None
    if crop.searched:
        first_pictures = _get_first_unsearched_ids(view, crop).items()
        new = np.concatenate(
            [np.arange(first, view.headers[n].next_picture) + get_base_id(n) for n, first in first_pictures]
        )
    posed = PosedRegion(region, crop.from_plane) if region else make_crop_region(transaction, crop)
    return find_instances(transaction, crop.object, posed, new, crop.look_alikes)


def find_curated(shards: ShardSet, pictures: NDArray[np.int64], progress: Progress = ignore_progress) -> None:
    """Search `pictures` for each curated object and store the hits.

    Mining then assigns a recurrence to the existing object, even if all its earlier pictures were removed.
    """
    with shards.read() as view:
        transaction = CatalogTransaction(view)
        curated = [
            record
            for family in object_records.group_families(transaction.objects).values()
            if any(record.curated for record in family)
            for record in family
        ]
        member_ids = [
            record.id for record in curated if record.box and not (record.watched or record.adopted or record.clip)
        ]
        if not (member_ids and len(pictures)):
            return
        progress("finding curated objects", 0, len(member_ids))
        rows_by_member = map_tasks(
            lambda member_id: _find_curated_instances(transaction, member_id, pictures), member_ids
        )
        progress("finding curated objects", len(member_ids), len(member_ids))
    if any(map(len, rows_by_member)):
        with edit_catalog(shards, "mine") as transaction:
            for member_id, rows in zip(member_ids, rows_by_member, strict=True):
                if member_id in transaction.objects and transaction.objects[member_id].box:
                    insert_instances(transaction, member_id, rows)


def _find_curated_instances(transaction: CatalogTransaction, member_id: int, pictures: NDArray[np.int64]) -> Instances:
    from smallobjdb.catalog.instance_search import find_instances
    from smallobjdb.catalog.query_regions import PosedRegion, make_crop_region, make_instance_region

    exemplars = transaction.read_exemplars(member_id)
    stored_crops = (
        make_crop_region(transaction, entry)
        for entry in crops.read_crops(transaction, member_id)
        if entry.role in crops.POSITIVE_ROLES
    )
    regions = [
        entry
        for entry in (*stored_crops, *(make_instance_region(transaction.archive, row) for row in exemplars[:1]))
        if entry
    ]
    # Mining extends a scene that has instances from the footage that repeats.
    if not regions or (len(exemplars) and transaction.objects[member_id].kind == SCENE):
        return instances.allocate_instances(0)
    (region, from_plane), *rest = regions
    return find_instances(
        transaction, member_id, PosedRegion(region.with_regions([entry.region for entry in rest]), from_plane), pictures
    ).hits
