"""Copying the curated objects of other shards into the home shard, which alone is read through a shard file."""

from dataclasses import dataclass, replace

import numpy as np

from smallobjdb.catalog import crops, curation, instances, object_records
from smallobjdb.catalog.crops import StoredCrop
from smallobjdb.catalog.instances import Instances
from smallobjdb.catalog.listing import make_object_view
from smallobjdb.catalog.near_misses import NEAR_MISS, NearMisses
from smallobjdb.catalog.object_records import (
    CLASSIFIERS,
    CONTENTS,
    NEAR_MISSES,
    OUTLINE_HISTORY,
    REPLACED,
    ObjectRecord,
)
from smallobjdb.catalog.transaction import CatalogTransaction, edit_catalog
from smallobjdb.shards.shard_set import ShardSet
from smallobjdb.shards.view import PRIMARY_SHARD, View
from smallobjdb.storage.keyspace import Keyspace, pack_key, unpack_key
from smallobjdb.storage.snapshot import Snapshot

IMPORTED_SPACE = "imported-objects"
"""In the home shard, by store UUID: pairs of an object's id in that store and its id here."""


@dataclass(frozen=True)
class _ExportedObject:
    """One record and all that is keyed by its id. Picture ids are full; all other numbers are the source's."""

    record: ObjectRecord
    instances: Instances
    exemplars: Instances
    replaced_instances: dict[int, Instances]
    near_misses: dict[int, NearMisses]
    outline_history: dict[int, tuple[list[float], Instances]]
    crops: list[StoredCrop]
    opaque_values: dict[tuple[str, int], bytes]
    """By key space and crop number."""


def find_pending_imports(view: View) -> dict[int, list[int]]:
    """Map each shard other than home to the ids of its curated objects that have not been imported, if it has any."""
    pending_ids = {
        shard: view.call_shard(shard, _find_curated_ids, view.call_primary_shard(_read_id_map, header.uuid))
        for shard, header in view.headers.items()
        if shard != PRIMARY_SHARD and PRIMARY_SHARD in view.shards
    }
    return {shard: object_ids for shard, object_ids in pending_ids.items() if object_ids}


def import_catalogues(shards: ShardSet) -> None:
    """Import in one commit. It takes the write lock only if there is something to import."""
    with shards.read() as view:
        if not find_pending_imports(view):
            return
    with edit_catalog(shards, "importing objects") as draft:
        for shard, object_ids in find_pending_imports(draft.archive).items():
            _import_objects(draft, shard, object_ids)
        draft.increment_revision()


def _read_id_map(keys: Keyspace, uuid: str) -> dict[int, int]:
    return dict(keys.read_record(IMPORTED_SPACE, uuid.encode()) or [])


def _find_curated_ids(snapshot: Snapshot, imported_ids: dict[int, int]) -> list[int]:
    families = object_records.group_families(object_records.read_objects(snapshot)).values()
    curated_families = (family for family in families if any(record.curated for record in family))
    return sorted(record.id for family in curated_families for record in family if record.id not in imported_ids)


def _export_object(snapshot: Snapshot, object_id: int) -> _ExportedObject:
    def convert_rows(rows: Instances) -> Instances:
        rows = rows.copy()
        rows["picture"], rows["scene"] = (
            snapshot.convert_portable_ids(rows["picture"]),
            snapshot.convert_portable_ids(rows["scene"]),
        )
        return rows

    def read_values(space: str) -> dict[int, bytes]:
        return {
            unpack_key(name)[1]: bytes(snapshot.require_value(space, name))
            for name in snapshot.iter_keys(space, pack_key(object_id))
        }

    near_misses = {number: np.frombuffer(value, NEAR_MISS).copy() for number, value in read_values(NEAR_MISSES).items()}
    for rows in near_misses.values():
        rows["instance"] = convert_rows(rows["instance"])
    outline_history = {
        unpack_key(name)[1]: (history["outline"], convert_rows(np.frombuffer(history["rows"], instances.INSTANCE)))
        for name in snapshot.iter_keys(OUTLINE_HISTORY, pack_key(object_id))
        if (history := snapshot.read_record(OUTLINE_HISTORY, name))
    }
    return _ExportedObject(
        object_records.read_objects(snapshot)[object_id],
        convert_rows(instances.read_rows(snapshot, object_id)),
        convert_rows(instances.read_exemplars(snapshot, [object_id])[object_id]),
        {
            number: convert_rows(np.frombuffer(value, instances.INSTANCE))
            for number, value in read_values(REPLACED).items()
        },
        near_misses,
        outline_history,
        [
            replace(
                crop,
                picture=None if crop.picture is None else snapshot.convert_portable_ids(crop.picture),
                look_alikes=[snapshot.convert_portable_ids(picture) for picture in crop.look_alikes],
            )
            for crop in crops.read_crops(snapshot, object_id)
        ],
        {(space, number): value for space in (CONTENTS, CLASSIFIERS) for number, value in read_values(space).items()},
    )


def _import_objects(draft: CatalogTransaction, shard: int, object_ids: list[int]) -> None:
    uuid = draft.archive.headers[shard].uuid
    heads_by_name = {
        (make_object_view(family).name, any(record.clip for record in family)): head_id
        for head_id, family in object_records.group_families(draft.objects).items()
    }
    id_map = _read_id_map(draft, uuid) | {object_id: draft.create_object().id for object_id in object_ids}
    draft.put_record(IMPORTED_SPACE, uuid.encode(), list(id_map.items()))
    live_id_map = {source_id: new_id for source_id, new_id in id_map.items() if new_id in draft.objects}
    number_offset = draft.state.next_number - 1
    source_state = draft.archive.call_shard(shard, object_records.read_catalog_state)
    draft.state = replace(draft.state, next_number=number_offset + source_state.next_number)
    for object_id in object_ids:
        _write_object(draft, draft.archive.call_shard(shard, _export_object, object_id), live_id_map, number_offset)
    for new_id in (id_map[object_id] for object_id in object_ids):
        family = draft.get_family(new_id)
        name, is_clip = make_object_view(family).name, any(record.clip for record in family)
        if family[0].id == new_id and name is not None and (name, is_clip) in heads_by_name:
            curation.merge_objects(draft, [heads_by_name[name, is_clip], new_id])


def _write_object(
    draft: CatalogTransaction, exported: _ExportedObject, id_map: dict[int, int], number_offset: int
) -> None:
    """Write an object under its new id. `number_offset` is added to the numbers of its corrections and crops."""

    def map_id(object_id: int | None) -> int | None:
        return None if object_id is None else id_map.get(object_id)

    def renumber_rows(rows: Instances) -> Instances:
        rows = rows.copy()
        rows["correction"][rows["correction"] > 0] += number_offset
        return rows

    record, new_id = exported.record, id_map[exported.record.id]
    remapped_fields = {
        "id": new_id,
        "merged_into": map_id(record.merged_into),
        "split_from": map_id(record.split_from),
        "planes": {str(id_map[int(part)]): pose for part, pose in record.planes.items() if int(part) in id_map},
    }
    draft.update_object(new_id, **vars(record) | remapped_fields)
    instances.write_rows(draft, new_id, renumber_rows(exported.instances))
    instances.write_exemplars(draft, new_id, renumber_rows(exported.exemplars))
    for number, rows in exported.replaced_instances.items():
        draft.put(REPLACED, pack_key(new_id, number + number_offset), renumber_rows(rows).tobytes())
    for number, near_misses in exported.near_misses.items():
        near_misses = near_misses.copy()
        near_misses["member"] = new_id
        draft.put(NEAR_MISSES, pack_key(new_id, number + number_offset), near_misses.tobytes())
    for number, (outline, rows) in exported.outline_history.items():
        history = {"outline": outline, "rows": renumber_rows(rows).tobytes()}
        draft.put_record(OUTLINE_HISTORY, pack_key(new_id, number + number_offset), history)
    for crop in exported.crops:
        number = crop.number + number_offset
        crops.write_crop(draft, replace(crop, object=new_id, number=number, receiver=map_id(crop.receiver)))
    for (space, number), value in exported.opaque_values.items():
        draft.put(space, pack_key(new_id, number + number_offset), value)
