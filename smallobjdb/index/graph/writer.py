"""Building the match graph: a k-nearest-neighbour join of new features with the whole archive, then pose voting."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from smallobjdb.features.keypoint_format import unpack_spans
from smallobjdb.index.graph import link_store
from smallobjdb.index.graph.link_store import LINK, Links
from smallobjdb.index.ivf.layout import IvfEntries
from smallobjdb.index.ivf.reader import SignatureQuery, read_indexed_features, search_runs
from smallobjdb.index.ivf.writer import count_outdated_entries, requantise_entries
from smallobjdb.index.protocol import Index, RemovedPictures
from smallobjdb.index.watermarks import Watermark
from smallobjdb.progress import Progress, ignore_progress
from smallobjdb.shards.shard_set import ShardSet
from smallobjdb.shards.view import View
from smallobjdb.storage.ids import get_shard_number
from smallobjdb.storage.pictures import Rows
from smallobjdb.storage.snapshot import Snapshot, Transaction
from smallobjdb.storage.store import Store
from smallobjdb.threads import parallel_map
from smallobjdb.tracking.independence import compute_exclusion_mask

NEIGHBOURS = 8
PROBES = 1  # cells per feature. An object has many features, and enough of them fall in their match's cell.
BATCH_FEATURES = 1 << 19  # joined and committed at once, at about 250 bytes each
LARGE_STORE, LARGER_BATCH = 1 << 24, 3 << 20  # each batch reads most of the index, so a large store uses fewer
MAX_SELF_MATCHES = 2  # a feature with more matches in its own picture is texture or a glyph (the paper's zeta)


class MatchGraph(Index):
    name = "prior"

    def update(self, shards: ShardSet, progress: Progress) -> None:
        update_match_graph(shards, progress)

    def remove(self, transaction: Transaction, removal: RemovedPictures) -> None:
        link_store.delete_links(transaction, removal.pictures)

    def check(self, snapshot: Snapshot) -> Iterator[str]:
        return link_store.check_links(snapshot)

    def rebuild(self, store: Store) -> None:
        with store.write() as transaction:
            link_store.clear_links(transaction)


def update_match_graph(shards: ShardSet, progress: Progress = ignore_progress) -> None:
    """Join all pending pictures, with one commit per batch. The caller holds the write lock."""
    with shards.read() as view:
        starts = find_backlog(view)
        uuids = [header.uuid for header in view.headers.values()]
        batch_size = LARGER_BATCH if view.feature_count > LARGE_STORE else BATCH_FEATURES
        batches = {
            shard: view.call_shard(shard, _plan_batches, start, batch_size) for shard, start in sorted(starts.items())
        }
        total, done = sum(size for ranges in batches.values() for _, _, size in ranges), 0
        # A lookup under a second quantiser costs more than requantising an entry.
        lagging = [
            shard for shard in view.shards if total and 0 < view.call_shard(shard, count_outdated_entries) <= total
        ]
    for shard in lagging:
        shards.run(shard, requantise_entries, True)
    for shard, ranges in batches.items():
        for first, end, size in ranges:
            progress("linking features", done, total)
            with shards.read() as view:
                links = _join_batch(view, shard, first, end)
            for other in set(get_shard_number(links["picture"]).tolist()) - {shard}:
                shards.commit(other, link_store.add_links, _filter_by_shard(links, other))
            shards.commit(shard, _commit_links, _filter_by_shard(links, shard), dict.fromkeys(uuids, end))
            done += size
    if total:
        progress("linking features", total, total)


def find_backlog(view: View) -> dict[int, int]:
    """Return the local id of the first unjoined picture of each shard that has one."""
    ranges = [] if view.settings.scenes_only else list(link_store.WATERMARK.iter_pending(view))
    return {pending.shard: pending.first for pending in reversed(ranges)}


def _plan_batches(snapshot: Snapshot, start: int, batch_size: int) -> list[tuple[int, int, int]]:
    """Split the pictures from `start` into (first, end, feature count) ranges of about `batch_size` features."""
    offsets = np.cumsum(
        np.r_[0, snapshot.rows.get_rows(np.arange(start, snapshot.rows.length))["stored"]], dtype=np.int64
    )
    cuts = [0, *(np.flatnonzero(np.diff(offsets[:-1] // batch_size)) + 1).tolist(), len(offsets) - 1]
    return [(start + a, start + b, int(offsets[b] - offsets[a])) for a, b in pairwise(cuts)]


def _commit_links(transaction: Transaction, links: Links, done: Watermark) -> None:
    link_store.add_links(transaction, links)
    link_store.WATERMARK.advance(transaction, done)


def _filter_by_shard(links: Links, shard: int) -> Links:
    return links[get_shard_number(links["picture"]) == shard]


def _read_runs(snapshot: Snapshot, first: int, end: int) -> tuple[NDArray[np.int64], NDArray[np.int64], IvfEntries]:
    """Return the runs that start in [first, end), their exclusion ranges and their indexed features."""
    ids = np.arange(first, end)
    runs = ids[snapshot.rows.get_rows(ids)["stored"] > 0]
    margin_start = max(first - 256, 0)
    rows = snapshot.rows.get_rows(np.arange(margin_start, min(end + 256, snapshot.rows.length)))
    ranges = np.array([*_iter_exclusion_ranges(rows, runs - margin_start)], np.int64).reshape(-1, 2) + margin_start
    return runs + snapshot.base, ranges + snapshot.base, read_indexed_features(snapshot, first, end)


def _iter_exclusion_ranges(rows: Rows, runs: NDArray[np.int64]) -> Iterator[tuple[int, int]]:
    """Yield for each run the id range of the runs of its recording within the exclusion window."""
    owners, recordings = np.arange(len(rows)) - rows["offset"], rows["recording"]
    for run in runs.tolist():
        if not recordings[run]:
            yield run, run + 1
            continue
        last = int(np.searchsorted(owners, run, side="right")) - 1
        window = slice(max(run - 256, 0), last + 256)
        nearby_runs = owners[window][compute_exclusion_mask(rows[window], rows[run], rows[last])]
        yield int(nearby_runs.min(initial=run)), int(nearby_runs.max(initial=run)) + 1


def _join_batch(view: View, shard: int, first: int, end: int) -> Links:
    from smallobjdb.index.graph import pose_votes

    runs, ranges, features = view.call_shard(shard, _read_runs, first, end)
    if not len(runs):
        return np.empty(0, LINK)
    rows = view.pictures[runs]
    sizes = rows["stored"].astype(np.int64)
    bounds = np.r_[0, np.cumsum(sizes)]
    skips = ranges.repeat(sizes, axis=0)
    nearest = search_runs(
        view, SignatureQuery(features.signatures, NEIGHBOURS, PROBES, pose_votes.MAX_DISTANCE, skips=skips)
    )
    keypoints, matched = features.keypoints.view(np.int64), nearest.keypoint.view(np.int64)

    def link_run(index: int) -> tuple[NDArray[np.float32], NDArray[np.int64], NDArray[np.int64]]:
        part = slice(bounds[index], bounds[index + 1])
        # A moving feature is stored once per picture of the exclusion range; those are not self-matches.
        pictures = ranges[index, 1] - ranges[index, 0] + int(unpack_spans(features.keypoints[part])[1].max())
        weights = (nearest.skipped[part] <= (1 + MAX_SELF_MATCHES) * pictures).astype(np.float32)
        table, partners = pose_votes.find_links(
            keypoints[part], weights, nearest.distance[part], nearest.run[part], matched[part]
        )
        best = pose_votes.select_links(table, np.argsort(-table[:, pose_votes.SCORE], kind="stable"))
        return table[best], runs[index] + table[best, pose_votes.OFFSET].astype(np.int64), partners[best]

    table, sources, targets = map(np.concatenate, zip(*parallel_map(link_run, range(len(runs))), strict=True))
    alive = view.pictures.get_live_mask(sources) & view.pictures.get_live_mask(targets)
    links, table = np.empty(alive.sum(), LINK), table[alive]
    links["picture"], links["partner"], links["score"] = sources[alive], targets[alive], table[:, pose_votes.SCORE]
    corner = table[:, pose_votes.BOX : pose_votes.BOX + 2]
    links["box"] = np.column_stack([corner, table[:, pose_votes.BOX + 2 : pose_votes.TARGET] - corner])
    links["target"] = table[:, pose_votes.TARGET : pose_votes.ROTATION]
    links["rotation"] = table[:, pose_votes.ROTATION : pose_votes.SCORE]
    return np.concatenate([links, link_store.reverse_links(links)])
