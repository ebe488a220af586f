"""Near misses: a watch's best candidates below the confidence threshold, stored per design and grouped by look."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from smallobjdb import boxes
from smallobjdb.catalog import crops, instances
from smallobjdb.catalog.crops import StoredCrop
from smallobjdb.catalog.instances import CANDIDATE, INSTANCE, REJECTED, Instances
from smallobjdb.catalog.object_records import NEAR_MISSES, list_member_ids
from smallobjdb.catalog.outlines import unproject_box
from smallobjdb.catalog.transaction import CatalogTransaction
from smallobjdb.features.regions.records import EMBEDDING_SIZE, convert_boxes_to_quads, decode_embeddings
from smallobjdb.index.clips.timelines import group_timeline_appearances
from smallobjdb.pixels.decoding import read_grey
from smallobjdb.storage.keyspace import Keyspace, WritableKeyspace, pack_key
from smallobjdb.storage.snapshot import Snapshot

MAX_NEAR_MISSES = 48  # Per design. Each costs one decoded picture and 233 bytes.
MIN_CONFIDENCE = 0.05  # Below this, a reviewer would reject over 19 of 20.
MIN_GROUP_SIMILARITY = 0.7  # The cosine of two region embeddings. Unrelated regions rarely exceed 0.6.

NEAR_MISS = np.dtype([("member", "<i8"), ("instance", INSTANCE), ("embedding", "i1", EMBEDDING_SIZE)])
NearMisses = NDArray[np.void]


def _read_near_misses(keys: Keyspace, name: bytes) -> NearMisses:
    return np.frombuffer(bytearray(keys.get_value(NEAR_MISSES, name) or b""), NEAR_MISS)


def _write_near_misses(keys: WritableKeyspace, name: bytes, rows: NearMisses) -> None:
    if len(rows):
        keys.put(NEAR_MISSES, name, rows.tobytes())
    else:
        keys.delete(NEAR_MISSES, name)


def delete_picture_near_misses(keys: WritableKeyspace, pictures: NDArray[np.int64]) -> None:
    for name in list(keys.iter_keys(NEAR_MISSES)):
        rows = _read_near_misses(keys, name)
        if (is_removed := np.isin(rows["instance"]["picture"], pictures)).any():
            _write_near_misses(keys, name, rows[~is_removed])


def _read_family_rows(transaction: CatalogTransaction, object_id: int, candidates: Instances) -> Instances:
    member_ids = list_member_ids(transaction.get_family(object_id))
    return instances.read_merged(transaction, member_ids, instances.get_picture_pages(candidates["picture"]))


def _embed_instances(snapshot: Snapshot, rows: Instances) -> NDArray[np.int8]:
    """Embed each row's box, rectified by its pose so that rotation does not split a group."""
    from smallobjdb.features.regions.description import embed_patches, rectify_patches

    patches = []
    for row in rows:
        grey, size = read_grey(snapshot, int(row["picture"])), snapshot.pictures[int(row["picture"])]
        to_pixels = boxes.make_scaling(grey.shape[1] / size["width"], grey.shape[0] / size["height"])
        pose = boxes.compose_poses(to_pixels, row["pose"].astype(np.float64))
        quads = convert_boxes_to_quads(np.array([unproject_box(row)]))
        patches.append(rectify_patches(grey, boxes.compose_poses(pose, quads)))
    return embed_patches(np.concatenate(patches))


def update_near_misses(transaction: CatalogTransaction, crop: StoredCrop, candidates: Instances) -> None:
    """Merge the best row of each run of `candidates` into the near misses of `crop`, and keep the most confident."""
    view, name = transaction.archive, pack_key(crop.object, crop.number)
    stored = _read_near_misses(transaction, name)
    stored = stored[view.pictures.get_live_mask(stored["instance"]["picture"])]
    known_rows = _read_family_rows(transaction, crop.object, candidates)
    candidates = candidates[~instances.compute_overlap_mask(candidates, known_rows)]
    candidates = candidates[~instances.compute_overlap_mask(candidates, stored["instance"])]
    if not len(candidates):
        return
    candidates = candidates[np.argsort(-candidates["confidence"], kind="stable")]
    runs = group_timeline_appearances(view, candidates["picture"], [*map(instances.get_box, candidates)])
    added = np.zeros(len(runs), NEAR_MISS)
    added["member"], added["instance"] = crop.object, candidates[[min(run) for run in runs]]
    added["instance"]["origin"] = CANDIDATE
    rows = np.concatenate([stored, added])
    order = np.argsort(-rows["instance"]["confidence"], kind="stable")[:MAX_NEAR_MISSES]
    added_indices = np.sort(order[order >= len(stored)])
    added_rows = rows["instance"][added_indices]
    for indices, embeddings in view.scatter_by_shard(
        _embed_instances, added_rows["picture"], lambda indices: (added_rows[indices],)
    ):
        rows["embedding"][added_indices[indices]] = embeddings
    _write_near_misses(transaction, name, rows[order])


def read_object_near_misses(transaction: CatalogTransaction, object_id: int) -> NearMisses:
    """Return the near misses of all of an object's active queries, most confident first."""
    parts = [
        _read_near_misses(transaction, pack_key(crop.object, crop.number))
        for member in transaction.get_family(object_id)
        if member.watched
        for crop in crops.read_crops(transaction, member.id)
        if crop.searched is not None
    ]
    rows = np.concatenate([np.zeros(0, NEAR_MISS), *parts])
    rows = rows[transaction.archive.pictures.get_live_mask(rows["instance"]["picture"])]
    return rows[np.argsort(-rows["instance"]["confidence"], kind="stable")]


def list_unreviewed_groups(transaction: CatalogTransaction, object_id: int) -> Sequence[Instances]:
    """Group an object's near misses by look, with the most confident group and row first.

    A row that has become an instance is omitted, and so is every group that contains a rejected row.
    """
    rows = read_object_near_misses(transaction, object_id)
    candidates, embeddings = rows["instance"].copy(), decode_embeddings(rows["embedding"])
    known_rows = _read_family_rows(transaction, object_id, candidates)
    is_rejected = instances.compute_overlap_mask(candidates, known_rows[known_rows["origin"] == REJECTED])
    is_pending = ~instances.compute_overlap_mask(candidates, known_rows)
    is_similar = embeddings @ embeddings.T >= MIN_GROUP_SIMILARITY
    is_pending &= ~is_similar[is_rejected].any(axis=0)
    # Two queries of one object can propose the same box.
    first_indices, second_indices = instances.find_overlapping_pairs(candidates, candidates)
    is_pending[second_indices[first_indices < second_indices]] = False
    groups = []
    for index in range(len(rows)):
        if is_pending[index]:
            is_member = is_pending & (is_similar[index] | (np.arange(len(rows)) == index))
            groups.append(candidates[is_member])
            is_pending &= ~is_member
    return groups
