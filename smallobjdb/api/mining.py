"""Object discovery: `mine`, and its seed sampler."""

from collections.abc import Callable, Iterable
from typing import Self, Unpack

import numpy as np

from smallobjdb.analytics.records import Mined, Weight
from smallobjdb.api.context import ArchiveContext, Filters, ObjectKey, operation
from smallobjdb.api.results import Results
from smallobjdb.api.search import Boxed
from smallobjdb.arguments import PageRange, check_arguments
from smallobjdb.errors import UsageError
from smallobjdb.mining.explanation_record import Reason
from smallobjdb.mining.priors import DEFAULT_PRIOR, PriorInput, PriorLike, resolve_prior
from smallobjdb.mining.sampler import Probe, SeedSampler
from smallobjdb.shards.shard_set import ShardSet


class Sampler:
    """An iterator of probes that ends when the prior has no mass left. It writes nothing."""

    def __init__(self, get_shards: Callable[[], ShardSet], seeds: SeedSampler) -> None:
        self._get_shards, self._seeds = get_shards, seeds

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Probe:
        with self._get_shards().read() as view:
            probe = self._seeds.draw_probe(view)
        if probe is None:
            raise StopIteration
        return probe

    @check_arguments
    def update(self, probe: Boxed, hits: Iterable[Boxed]) -> None:
        """Remove the prior's mass from a probe and its hits, so that they are not sampled again."""
        for region in (probe, *hits):
            self._seeds.mark_visited(region.picture, region.box)

    @property
    def spent(self) -> float:
        """The fraction of the prior's mass that is known to be visited, from 0 to 1."""
        return self._seeds.spent


@operation("mine")
def mine_objects(
    context: ArchiveContext,
    *,
    probes: int | None = None,
    prior: PriorLike = DEFAULT_PRIOR,
    min_cover: float = 0.0,
    min_frequency: float = 0.0,
    discover: bool = False,
    seed: int = 0,
    **filters: Unpack[Filters],
) -> Mined:
    """Discover objects in the pictures that have not been mined, and extend the known ones into them.

    It stops automatically unless `probes` sets the number of seeds. `prior` is a name, or a function from a
    picture's features to a score for each. `discover` stops at finding each object. `min_cover` and
    `min_frequency` are fractions below which an object may be missed, and set the budget.
    """
    from smallobjdb.mining.miner import MiningOptions
    from smallobjdb.mining.run import run_mining

    context.prepare_write()
    options = MiningOptions(
        probes=probes,
        min_cover=min_cover,
        min_frequency=min_frequency,
        discover=discover,
        seed=seed,
        selection=context.parse_filters(filters) or None,
    )
    return Mined(**vars(run_mining(context.shards, resolve_prior(prior), options, context.progress)))


@operation("explain")
def explain_object(context: ArchiveContext, object: ObjectKey) -> Results[Reason]:
    """Explain an object's kind and rank, and the admission of its lowest-confidence instances."""
    from smallobjdb.mining.explanation import iter_reasons

    with context.shards.read() as view:
        return Results(list(iter_reasons(view, int(object))), Reason, view)


@operation("sampler")
def create_sampler(
    context: ArchiveContext, *, prior: PriorLike = DEFAULT_PRIOR, seed: int = 0, **filters: Unpack[Filters]
) -> Sampler:
    """Return the seed sampler for a custom mining loop. It starts from the whole prior, ignoring earlier mining."""
    if seed < 0:
        raise UsageError(f"seed must be at least 0, got {seed}.")
    resolved_prior, selection = resolve_prior(prior), context.parse_filters(filters)
    with context.shards.read() as view:
        view.require_features("sampler")
        seeds = SeedSampler(view, resolved_prior, view.select_pictures(selection), seed, progress=context.progress)
    return Sampler(lambda: context.shards, seeds)


@operation("prior")
def compute_prior(
    context: ArchiveContext,
    picture: int,
    *,
    prior: PriorLike = DEFAULT_PRIOR,
    limit: int | None = None,
    offset: int = 0,
) -> list[Weight]:
    """List the features of a stored picture that have a positive score under `prior`."""
    resolved_prior, page = resolve_prior(prior), PageRange(limit, offset)
    with context.shards.read() as view:
        view.require_features("prior")
        context.resolve_picture(view, None, None, picture)
        features = PriorInput(view, int(picture))
        if not len(features) or not len(resolved_prior.prepare(view, np.array([picture], np.int64))):
            return []
        rows = np.column_stack([features.places, features.scales, resolved_prior.compute_scores(features)]).astype(
            np.float64
        )
        return [view.mark_partial(Weight(*row)) for row in rows[rows[:, 3] > 0][page.slice].round(3).tolist()]
