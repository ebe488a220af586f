"""Making the other shards consistent with one that was restored from an older backup."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from smallobjdb.catalog import crops
from smallobjdb.catalog import maintenance as object_upkeep
from smallobjdb.catalog.object_records import CATALOG_STATE, STATE_SPACE, read_catalog_state
from smallobjdb.index.graph.writer import MatchGraph
from smallobjdb.index.protocol import LinkIndex
from smallobjdb.index.registry import list_indexes
from smallobjdb.index.watermarks import Watermark
from smallobjdb.records import Fault
from smallobjdb.shards.extents import find_restored_shards, get_own_extent
from smallobjdb.shards.protocol import run_in_transaction
from smallobjdb.shards.shard_set import ShardSet
from smallobjdb.shards.view import PRIMARY_SHARD
from smallobjdb.storage.ids import get_base_id
from smallobjdb.storage.snapshot import Transaction
from smallobjdb.storage.store import Store


def check_restored_shards(shards: ShardSet, *, repair: bool) -> list[Fault]:
    """Report each restored shard. `repair` drops every reference to the picture ids that it has lost."""
    with shards.write_lock("check", allow_restored=True) if repair else nullcontext():
        with shards.read_consistent() as view:
            headers, settings = view.headers, view.settings
        restored_shards = find_restored_shards(headers)
        if repair and restored_shards:
            for shard, expected_extent in restored_shards.items():
                extents_time = max(header.extents_time for header in headers.values())
                lost_ids = range(shards.run(shard, _find_first_lost_id, extents_time), expected_extent)
                if shard != PRIMARY_SHARD:  # The catalogue is restored together with the home shard.
                    shards.run(
                        PRIMARY_SHARD, run_in_transaction, _drop_lost_pictures, shard, headers[shard].uuid, lost_ids
                    )
            for index in list_indexes(settings):
                for shard in headers if isinstance(index, (LinkIndex, MatchGraph)) else ():
                    shards.run(shard, index.rebuild)
            shards.record_extents()
    problem = "it is older than the other shards, as if restored from a backup"
    return [Fault(str(shards.get_address(shard)), "shard", problem, True, repair) for shard in restored_shards]


def _find_first_lost_id(store: Store, extents_time: float) -> int:
    """The first id that is unused, or was reused by an ingest into the restored shard alone after `extents_time`."""
    with store.read() as snapshot:
        ids = np.arange(get_own_extent(snapshot.header), snapshot.header.next_picture)
        rows = snapshot.rows.get_rows(ids)
        for picture, source in zip(ids[rows["alive"]].tolist(), rows["source"][rows["alive"]].tolist(), strict=True):
            if snapshot.get_source(source).ingested > extents_time:
                return int(picture)
        return snapshot.header.next_picture


def _drop_lost_pictures(transaction: Transaction, shard: int, uuid: str, lost_ids: range) -> None:
    """Drop the catalogue's instances in `lost_ids` of a shard, and rewind its watermarks to the first of them."""

    def rewind_watermark(watermark: Watermark) -> Watermark:
        return watermark | {uuid: lost_ids.start} if watermark.get(uuid, 0) > lost_ids.start else watermark

    pictures = range(get_base_id(shard) + lost_ids.start, get_base_id(shard) + lost_ids.stop)
    object_upkeep.delete_picture_instances(transaction, np.arange(pictures.start, pictures.stop))
    for crop in crops.read_crops(transaction):
        picture = None if crop.picture is not None and crop.picture in pictures else crop.picture
        if picture is None and crop.picture is not None and not crop.window:  # Its pixels were only in that picture.
            crops.delete_crop(transaction, crop)
        else:
            searched = crop.searched and rewind_watermark(crop.searched)
            crops.write_crop(transaction, replace(crop, picture=picture, searched=searched))
    ledger = read_catalog_state(transaction)
    mined = {prior: rewind_watermark(watermark) for prior, watermark in ledger.mined.items()}
    CATALOG_STATE.write(transaction, STATE_SPACE, b"", replace(ledger, mined=mined, revision=ledger.revision + 1))
