"""One run of `run_mining`: update the prior and watches, mine a snapshot, and commit results incrementally."""

from dataclasses import dataclass

import numpy as np

from smallobjdb.catalog import object_records
from smallobjdb.catalog.instances import Instances
from smallobjdb.catalog.suggestions import suggest_names
from smallobjdb.catalog.updates import ObjectUpdate, commit_updates
from smallobjdb.catalog.watches import find_curated, has_pending_watches, update_watches
from smallobjdb.index.graph.writer import find_backlog, update_match_graph
from smallobjdb.index.watermarks import Watermark, get_end_watermark
from smallobjdb.mining.hypotheses import ObjectHypothesis
from smallobjdb.mining.miner import Miner, MiningOptions, list_unmined_pictures
from smallobjdb.mining.priors import PRIORS, Prior
from smallobjdb.progress import Progress
from smallobjdb.shards.shard_set import ShardSet

ROUNDS_PER_COMMIT = 4  # Commits allocate ids, so a time-based interval would make them nondeterministic.


@dataclass
class MiningCounts:
    probes: int = 0
    searches: int = 0
    new: int = 0
    extended: int = 0
    complete: bool = False


def run_mining(shards: ShardSet, prior: Prior, options: MiningOptions, progress: Progress) -> MiningCounts:
    """If another process changes the objects meanwhile, it starts again from what both have committed."""
    counts = MiningCounts()
    while True:
        with shards.read() as view:
            view.require_features("mine")
            is_stale = bool(find_backlog(view)) or has_pending_watches(view)
        if is_stale:
            with shards.write_lock("mine"):
                update_match_graph(shards, progress)
                update_watches(shards, progress)
        prior.prepare_index(shards)
        with shards.read() as view:
            pictures = list_unmined_pictures(
                view,
                options.selection,
                view.call_primary_shard(object_records.read_catalog_state).mined.get(prior.name, {}),
            )
        find_curated(shards, pictures, progress)
        with shards.read() as view:
            miner = Miner(view, prior, options, progress)
            finished = _run_rounds(shards, miner, prior)
        counts.probes, counts.searches = counts.probes + miner.probes, counts.searches + miner.searches
        if finished:
            counts.new = sum((hypothesis.id or 0) >= miner.catalog_state.next_object for hypothesis in miner.changed)
            counts.extended, counts.complete = len(miner.changed) - counts.new, miner.complete
            suggest_names(shards, progress)
            return counts


def _run_rounds(shards: ShardSet, miner: Miner, prior: Prior) -> bool:
    revision = miner.catalog_state.revision

    def commit(mined: dict[str, Watermark]) -> bool:
        nonlocal revision
        if not (miner.unsaved or miner.visited or mined):
            return True
        ids = commit_updates(
            shards, [*map(_make_update, miner.unsaved)], revision=revision, visited=miner.visited, mined=mined
        )
        for hypothesis, number in zip(miner.unsaved, ids or (), strict=False):
            hypothesis.id, hypothesis.saved, hypothesis.absorbs = number, hypothesis.instances, []
        miner.unsaved.clear()
        miner.visited.clear()
        revision += 1
        return ids is not None

    if not all(number % ROUNDS_PER_COMMIT != 1 or commit({}) for number, _ in enumerate(miner.iter_rounds())):
        return False
    previous_watermark = miner.catalog_state.mined.get(prior.name, {})
    watermark = previous_watermark | get_end_watermark(miner.view)
    is_covered = miner.complete and miner.options.thorough and prior.name in PRIORS and not find_backlog(miner.view)
    return commit({prior.name: watermark} if is_covered and watermark != previous_watermark else {})


def _make_update(hypothesis: ObjectHypothesis) -> ObjectUpdate:
    """Return the changes since `hypothesis` was read or last committed."""
    return ObjectUpdate(
        id=hypothesis.id,
        kind=hypothesis.kind,
        box=hypothesis.box,
        detail=hypothesis.probability,
        evidence=hypothesis.evidence,
        added=_subtract_rows(hypothesis.instances, hypothesis.saved),
        dropped=_subtract_rows(hypothesis.saved, hypothesis.instances),
        exemplars=None if hypothesis.curated else hypothesis.exemplars,
        absorbs=hypothesis.absorbs,
    )


def _subtract_rows(rows: Instances, others: Instances) -> Instances:
    as_bytes = f"V{rows.dtype.itemsize}"
    return rows[~np.isin(np.ascontiguousarray(rows).view(as_bytes), np.ascontiguousarray(others).view(as_bytes))]
