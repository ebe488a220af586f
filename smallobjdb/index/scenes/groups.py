"""Scenes: groups of near-identical pictures, within a recording and across recordings and shards.

Each picture is queried once, against the earlier pictures of its store and all pictures of other shards. The first
frame of a shot has no earlier frames of that shot, so it finds the previous airing whatever the shot's length.
"""

from functools import partial

import numpy as np
from numpy.typing import ArrayLike, NDArray

from smallobjdb.index.minibof.bag_geometry import compare_bags
from smallobjdb.index.minibof.bags import PAGE_BAGS, Bags, make_empty_bags, read_bags
from smallobjdb.index.minibof.candidates import CANDIDATE, find_candidates
from smallobjdb.index.minibof.reader import ProbeOptions
from smallobjdb.index.protocol import LinkIndex
from smallobjdb.index.scenes.confidence import compute_bag_log_odds
from smallobjdb.index.scenes.links import LINKS_SPACE, WATERMARK, Links, append_links, read_links
from smallobjdb.index.watermarks import PendingRange
from smallobjdb.probability import to_probability
from smallobjdb.progress import Progress
from smallobjdb.shards.shard_set import ShardSet
from smallobjdb.shards.view import View
from smallobjdb.storage.ids import get_base_id, get_shard_number, to_local_id
from smallobjdb.storage.snapshot import Snapshot
from smallobjdb.threads import parallel_map

Integers = NDArray[np.int64]

# One false link merges two scenes permanently, so these thresholds are stricter than those of `similar`.
MIN_MATCHES = 20
MIN_COVER = 0.74
MAX_MISMATCH = 0.6  # Above this, two pictures share only a layout.
COVER_PER_MATCH = 0.001  # With many matches, a lower cover from a moving low-contrast backdrop is accepted.
CANDIDATES_PER_PICTURE = 8  # per shard; one correct link is sufficient
PROBE_OPTIONS = ProbeOptions(
    fraction=1 / 256, min_entries=2048
)  # Near-identical pictures share their nearest cells in at least one list.
COMMIT_PICTURES = 512 * PAGE_BAGS  # pictures queried per commit
_BATCH_SIZE = 128
_NEIGHBOUR_OFFSETS = (-3, -2, -1, 1, 2, 3)


class SceneLinks(LinkIndex):
    name = "scene links"
    space, watermark = LINKS_SPACE, WATERMARK

    def update(self, shards: ShardSet, progress: Progress) -> None:
        WATERMARK.join_pending(shards, COMMIT_PICTURES, find_links, append_links, partial(progress, "scenes"))

    def read(self, snapshot: Snapshot) -> Links:
        return read_links(snapshot)


def _find_shard_links(snapshot: Snapshot, pictures: Integers, bags: Bags) -> Links:
    before = pictures - snapshot.base if get_shard_number(int(pictures[0])) == snapshot.shard else None

    def find_batch_links(first: int) -> Links:
        part = slice(first, first + _BATCH_SIZE)
        results = find_candidates(
            snapshot,
            bags[part, None],
            CANDIDATES_PER_PICTURE,
            PROBE_OPTIONS,
            None,
            None if before is None else before[part],
        )
        cover = results["cover"] + COVER_PER_MATCH * results["matches"]
        results = results[
            (results["matches"] >= MIN_MATCHES) & (cover >= MIN_COVER) & (results["mismatch"] <= MAX_MISMATCH)
        ]
        return np.column_stack([pictures[part][results["query"]], results["picture"]])

    return np.concatenate(list(parallel_map(find_batch_links, range(0, len(bags), _BATCH_SIZE))))


def find_links(view: View, pending: PendingRange) -> Links:
    """Return a spanning forest of the links of the `pending` pictures."""
    ids = np.arange(pending.first, pending.end)
    bags, pictures = view.call_shard(pending.shard, read_bags, ids), ids + get_base_id(pending.shard)
    members, labels = find_components(
        np.concatenate([view.call_shard(target, _find_shard_links, pictures, bags) for target in pending.targets])
    )
    return np.column_stack([members, labels])[members != labels]


def find_components(links: Links) -> tuple[Integers, Integers]:
    """Return every linked id in ascending order, and the minimum id of each one's connected component."""
    members, ends = np.unique(links.ravel(), return_inverse=True)
    a, b, roots = ends[::2], ends[1::2], np.arange(len(members))
    while len(a):
        np.minimum.at(roots, np.maximum(a, b), np.minimum(a, b))
        while not np.array_equal(parents := roots[roots], roots):
            roots = parents
        is_unmerged = roots[a] != roots[b]
        a, b = roots[a[is_unmerged]], roots[b[is_unmerged]]
    return members, members[roots]


def get_scene_members(view: View) -> tuple[Integers, Integers]:
    """Return the ascending ids of the pictures that share a scene, removed ones included, and their scene labels.

    Pictures past the watermark, from an ingest that is running or was killed, are linked here.
    """

    def compute_components() -> tuple[Integers, Integers]:
        unstored = [find_links(view, pending) for pending in WATERMARK.iter_pending(view, COMMIT_PICTURES)]
        return find_components(np.concatenate([*view.map_shards(read_links), *unstored]))

    return view.cache.get_or_compute(LINKS_SPACE, compute_components)


def get_scene_labels(view: View, pictures: ArrayLike) -> Integers:
    """Return the scene label of each of `pictures`: the minimum id that its scene has ever contained."""
    ids, (members, labels) = np.asarray(pictures, np.int64), get_scene_members(view)
    if not len(members):
        return ids.copy()
    indices = np.searchsorted(members, ids).clip(max=len(members) - 1)
    return np.where(members[indices] == ids, labels[indices], ids)


def compute_member_confidences(view: View, pictures: ArrayLike) -> NDArray[np.float64]:
    """Return for each of `pictures`, which form one group, the probability that it shows the same scene as the others.

    It is the maximum over its neighbours at `_NEIGHBOUR_OFFSETS` in the given order.
    """
    ids = np.asarray(pictures, np.int64)
    member_bags = make_empty_bags(len(ids))
    for indices, bags in view.scatter_by_shard(read_bags, ids, lambda indices: (to_local_id(ids[indices]),)):
        member_bags[indices] = bags
    member_indices = np.arange(len(ids)).repeat(len(_NEIGHBOUR_OFFSETS))
    pairs = np.column_stack([member_indices, (member_indices + np.tile(_NEIGHBOUR_OFFSETS, len(ids))) % len(ids)])
    agreement, results = compare_bags(member_bags[:, None], member_bags, pairs), np.zeros(len(pairs), CANDIDATE)
    results["matches"], results["cover"], results["mismatch"] = agreement.matches, agreement.cover, agreement.mismatch
    results["score"] = np.iinfo(np.int16).max  # A linked picture had one of the top scores.
    log_odds = np.where(pairs[:, 0] != pairs[:, 1], compute_bag_log_odds(results, view.settings.minibofs), -40)
    return to_probability(log_odds.reshape(-1, len(_NEIGHBOUR_OFFSETS)).max(axis=1))
