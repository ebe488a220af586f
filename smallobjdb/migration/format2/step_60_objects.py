"""The catalogue: wider instance rows, separately stored exemplars, and a design crop for each watch.

The totals stay marked as stale, because they need the pictures of every shard. The next writer recomputes them.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from smallobjdb import boxes
from smallobjdb.catalog import crops, instances, object_records
from smallobjdb.catalog.crops import StoredCrop
from smallobjdb.catalog.instances import Instances
from smallobjdb.catalog.object_records import CATALOG_STATE, OBJECT_RECORD, STATE_SPACE, ObjectRecord
from smallobjdb.progress import Progress
from smallobjdb.storage.keyspace import Keyspace, pack_key, unpack_key
from smallobjdb.storage.snapshot import Transaction
from smallobjdb.storage.store import Store

REPLACES = ("objects", "instances", "placed", "watch", "mining")

_OLD_INSTANCE = np.dtype(
    [
        ("picture", "<i8"),
        ("box", "<f4", 4),
        ("pose", "<f4", (2, 3)),
        ("confidence", "<f4"),
        ("scene", "<u4"),
        ("exemplar", "u1"),
    ]
)
_MAX_COMMIT_ROWS = 300_000


def migrate(old: Keyspace, new: Store, progress: Progress) -> None:
    records = _read_records(old)
    exemplars: dict[int, Instances] = {}
    for batch in _convert_page_batches(old, records, exemplars, progress):
        with new.write() as transaction:
            for object_id, page, rows in batch:
                instances.write_rows(transaction, object_id, rows, [page])
    if (ledger := CATALOG_STATE.read(old, STATE_SPACE)) is None:
        return
    with new.write() as transaction:
        object_records.write_objects(transaction, records)
        for object_id, rows in exemplars.items():
            instances.write_exemplars(transaction, object_id, rows)
        watches = [(unpack_key(name)[0], fields) for name, fields in old.iter_records("watch")]
        for number, (object_id, fields) in enumerate(watches, 1):
            _write_design(
                transaction, StoredCrop(object=object_id, number=number, role=crops.DESIGN), fields, exemplars
            )
        CATALOG_STATE.write(transaction, STATE_SPACE, b"", replace(ledger, next_number=len(watches) + 1))


def _read_records(old: Keyspace) -> dict[int, ObjectRecord]:
    records = {}
    for fields in (fields for _, page in old.iter_records("objects") for fields in page):
        cover = (fields["summary"] or {}).get("cover", 0.0)
        records[fields["id"]] = OBJECT_RECORD.decode(
            fields | {"summary": {}, "cover": cover, "protected": fields["watched"]}
        )
    # A merged object was hidden if its head was, and is now hidden if all its parts are.
    for head, *parts in object_records.group_families(records).values():
        records |= {part.id: replace(part, hidden=True) for part in parts if head.hidden and part.pinned}
    return records


def _convert_page_batches(
    old: Keyspace, records: dict[int, ObjectRecord], exemplars: dict[int, Instances], progress: Progress
) -> Iterator[list[tuple[int, int, Instances]]]:
    """Yield converted pages in batches of one commit, and add each object's exemplars to `exemplars`."""
    batch, size = [], 0
    for object_index, object_id in enumerate(records):
        progress("objects", object_index, len(records))
        pages = [
            old.read_array("instances", name, _OLD_INSTANCE) for name in old.iter_keys("instances", pack_key(object_id))
        ]
        old_rows = np.concatenate([np.empty(0, _OLD_INSTANCE), *pages])
        rows = instances.allocate_instances(len(old_rows))
        for name in ("picture", "box", "pose", "confidence"):
            rows[name] = old_rows[name]
        # Scenes were numbered within each object. A label that holds everywhere is the id of the scene's first picture.
        _, first_indices, scenes = np.unique(old_rows["scene"], return_index=True, return_inverse=True)
        rows["scene"] = old_rows["picture"][first_indices][scenes]
        ranked = np.flatnonzero(old_rows["exemplar"])
        ranked = ranked[np.argsort(old_rows["exemplar"][ranked])]
        exemplars[object_id] = rows[ranked] if len(ranked) else rows[np.argsort(-rows["confidence"], kind="stable")[:1]]
        for page_rows in np.split(rows, np.cumsum([*map(len, pages)])[:-1]) if pages else ():
            batch.append((object_id, int(page_rows["picture"][0]) >> instances.PAGE_SHIFT, page_rows))
            if (size := size + len(page_rows)) > _MAX_COMMIT_ROWS:
                yield batch
                batch, size = [], 0
    yield batch


def _write_design(
    transaction: Transaction, crop: StoredCrop, watch: dict[str, Any], exemplars: dict[int, Instances]
) -> None:
    """A design in a stored picture, possibly on another shard, is cropped only when that picture is removed."""
    crop = replace(crop, searched=watch["followed"]).with_geometry(watch["box"], boxes.make_scaling(1, 1))
    if watch["crop"] is not None:
        grey = np.frombuffer(watch["crop"], np.uint8).reshape(-1, watch["width"])
        size = grey.shape[1], grey.shape[0]
        window, content = crops.encode_crop(np.dstack([grey] * 3), size, crop.extent)
        crops.write_crop(transaction, replace(crop, window=window, file_size=size), content)
    elif watch["picture"] is not None:
        crops.write_crop(transaction, replace(crop, picture=watch["picture"]))
    else:
        for row in exemplars[crop.object][:1]:
            crop = replace(crop, picture=int(row["picture"]))
            crops.write_crop(transaction, crop.with_geometry(instances.get_box(row), row["pose"]))
