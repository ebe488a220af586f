"""Recall against probes and time, from a read-only run of the mining loop that ignores stored objects."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from smallobjdb.catalog import object_records
from smallobjdb.catalog.instances import get_box
from smallobjdb.catalog.listing import LISTED_KINDS
from smallobjdb.evaluation.mining_truth import MiningTruth
from smallobjdb.mining.miner import Miner, MiningOptions
from smallobjdb.mining.priors import Prior
from smallobjdb.shards.view import View

_EMPTY_RESULT_FACTORIES: dict[Callable[..., Any], Callable[[], Any]] = {
    object_records.read_catalog_state: object_records.CatalogState,
    object_records.read_objects: dict,
}


@dataclass(frozen=True)
class MiningCheckpoint:
    """The state of a run after one round."""

    probes: int
    seconds: float
    """Since the start of the run, including the computation of the prior."""
    instance_recall: float
    object_recall: float


class UnminedView(View):
    """A view with an empty object catalogue."""

    def __init__(self, view: View) -> None:
        vars(self).update(vars(view))

    def call_primary_shard(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return (
            _EMPTY_RESULT_FACTORIES[function]()
            if function in _EMPTY_RESULT_FACTORIES
            else super().call_primary_shard(function, *arguments)
        )


def iter_checkpoints(
    view: View, truth: MiningTruth, prior: Prior, probes: int, seed: int
) -> Iterator[MiningCheckpoint]:
    """Yield a checkpoint at 0 probes and after each round. The time excludes the computation of recall."""
    start_time = time.perf_counter()
    miner = Miner(UnminedView(view), prior, MiningOptions(probes=probes, seed=seed))
    rounds, seconds = miner.iter_rounds(), 0.0
    while True:
        seconds += time.perf_counter() - start_time
        listed_instances = (draft.instances for draft in miner.changed if draft.kind in LISTED_KINDS)
        object_regions = ([(int(row["picture"]), get_box(row)) for row in rows] for rows in listed_instances)
        yield MiningCheckpoint(miner.probes, seconds, *truth.compute_recall(object_regions))
        start_time = time.perf_counter()
        if next(rounds, StopIteration) is StopIteration:
            return
