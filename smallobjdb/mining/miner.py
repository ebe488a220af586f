"""The mining loop: draw seeds, build proposals, expand the likely ones, and merge duplicates.

It runs in rounds. All tasks of a step read the same state, and their results are applied in a fixed order, so the
result is independent of the thread count.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from smallobjdb import boxes
from smallobjdb.boxes import Box
from smallobjdb.catalog import object_records
from smallobjdb.catalog.instances import Instances, compute_overlap_mask, concatenate_instances, get_box
from smallobjdb.catalog.listing import LISTED_KINDS, SCENERY, TEXT, list_object_views
from smallobjdb.catalog.summary import get_possible_occurrence_count
from smallobjdb.errors import UsageError
from smallobjdb.index.watermarks import Watermark
from smallobjdb.mining.clusters import MAX_RESERVED, LinkClusters
from smallobjdb.mining.comparison import ExemplarComparison
from smallobjdb.mining.completion import InstanceExpander
from smallobjdb.mining.hypotheses import (
    EXEMPLARS,
    ObjectHypothesis,
    make_instances,
    sample_instances,
    select_occurrences,
)
from smallobjdb.mining.object_cache import ObjectCache
from smallobjdb.mining.object_merger import ObjectMerger
from smallobjdb.mining.priors import LinkPrior, Prior, PriorInput
from smallobjdb.mining.proposals import MIN_OBJECTNESS, propose
from smallobjdb.mining.repeats import iter_repeated_scenes
from smallobjdb.mining.sampler import Probe, SeedSampler
from smallobjdb.progress import Progress, ignore_progress
from smallobjdb.search.regions.engine import SearchOptions
from smallobjdb.shards.view import View
from smallobjdb.storage.filters import PictureFilter
from smallobjdb.storage.ids import get_shard_number, to_local_id
from smallobjdb.storage.snapshot import Snapshot
from smallobjdb.threads import map_tasks

log = logging.getLogger(__name__)

FIRST_ROUND, MAX_ROUND = 8, 48  # seeds. The first rounds are small, since the best seeds share a few objects.
# Mining stops after 48 + picture_count / 4 consecutive seeds yield no new object.
MAX_UNPRODUCTIVE_SEEDS, PICTURES_PER_EXTRA_SEED = 48, 4
MAX_PICTURES = 50_000  # whose links are clustered at once, at about 5 kB of memory each
ALWAYS_SEARCHED = 64  # the best stored objects. The others are searched for in new pictures if a link leads to them.
MIN_SETTLED_OCCURRENCES = 16  # an object that was fitted on fewer is fitted again when they have grown by half
SEARCH_RECALL, MISS_PROBABILITY = 0.5, 0.05  # r and epsilon of equation 5
DEFAULT_COVER = 0.01  # used if only `min_frequency` is set


@dataclass(frozen=True, kw_only=True)
class MiningOptions:
    probes: int | None = None
    """The most seeds to sample."""
    min_cover: float = 0.0
    min_frequency: float = 0.0
    discover: bool = False
    """Stop at finding each object, with whatever instances its first search gives."""
    seed: int = 0
    selection: PictureFilter | None = None

    def __post_init__(self) -> None:
        for name, fraction in (("cover", self.min_cover), ("frequency", self.min_frequency)):
            if not 0 <= fraction <= 1:
                raise UsageError(f"min_{name} must be a fraction in [0, 1], got {fraction}.")
        if self.probes is not None and self.probes < 1:
            raise UsageError(f"probes must be at least 1, got {self.probes}.")
        if self.seed < 0:
            raise UsageError(f"seed must be 0 or more, got {self.seed}.")

    @property
    def bounded(self) -> bool:
        return bool(self.min_cover or self.min_frequency)

    @property
    def thorough(self) -> bool:
        """Whether a run that ends by itself leaves nothing for a later one."""
        return not (self.bounded or self.discover or self.selection)


def compute_expected_probes(statistical_cover: float, *, discover: bool) -> float:
    """Equation 4 to discover an object with this fraction of the prior's mass, or equation 5 for its instances."""
    return (1 / statistical_cover - 1) * (1 if discover else math.log(MISS_PROBABILITY) / math.log(1 - SEARCH_RECALL))


def list_unmined_pictures(view: View, selection: PictureFilter | None, watermark: Watermark) -> NDArray[np.int64]:
    """The selected pictures that lie at or past a watermark."""
    pictures, firsts = view.select_pictures(selection), np.zeros(max(view.shards) + 1, np.int64)
    firsts[view.shards] = [watermark.get(header.uuid, 0) for header in view.headers.values()]
    return pictures[to_local_id(pictures) >= firsts[get_shard_number(pictures)]]


class Miner:
    """Mines one view without writing. `changed` is the result of the rounds so far."""

    def __init__(self, view: View, prior: Prior, options: MiningOptions, progress: Progress = ignore_progress) -> None:
        self.view, self.options, self.catalog_state = (
            view,
            options,
            view.call_primary_shard(object_records.read_catalog_state),
        )
        self.probes = self.searches = 0
        self.complete = False
        self.visited: dict[int, list[Box]] = defaultdict(list)
        """The probed windows, which a later run skips if this one is interrupted."""
        self._prior, self._progress, self._cache = prior, progress, ObjectCache(view)
        self._merger = ObjectMerger(view, self._cache)
        self.changed, self.unsaved = self._merger.changed, self._merger.unsaved
        self._pictures = list_unmined_pictures(view, options.selection, self.catalog_state.mined.get(prior.name, {}))
        self._possible_occurrence_count = sum(view.map_shards(get_possible_occurrence_count)) if options.bounded else 0
        self._budget = options.probes or self._compute_budget(prior)
        self._sampler: SeedSampler | None = None

    def _compute_budget(self, prior: Prior) -> float:
        if not self.options.bounded:
            return math.inf
        cover = self.options.min_cover or DEFAULT_COVER
        frequency = self.options.min_frequency or 2 / max(self._possible_occurrence_count, 2)
        expected = compute_expected_probes(min(prior.gain * cover * frequency, 0.5), discover=self.options.discover)
        return math.ceil(-math.log(MISS_PROBABILITY) * expected) + MAX_ROUND

    def iter_rounds(self) -> Iterator[None]:
        """Yield after each round, when every hypothesis can be committed."""
        for start in range(0, len(self._pictures), MAX_PICTURES):
            pictures = self._pictures[start : start + MAX_PICTURES]
            self._start_batch(pictures)
            yield
            size, unproductive_seed_count = FIRST_ROUND, 0
            while self.probes < self._budget and (
                self.options.probes
                or unproductive_seed_count < MAX_UNPRODUCTIVE_SEEDS + len(pictures) / PICTURES_PER_EXTRA_SEED
            ):
                done = start + len(pictures) * (self._sampler or self._clusters).spent
                self._progress("mining", 100 * max(done / len(self._pictures), self.probes / self._budget), 100)
                if not (seeds := self._draw_seeds(int(min(size, self._budget - self.probes)))):
                    break
                size, unproductive_seed_count = (
                    min(2 * size, MAX_ROUND),
                    0 if self._run_round(seeds) else unproductive_seed_count + len(seeds),
                )
                yield
        self.complete = self.probes < self._budget
        self._progress("mining", 100, 100)

    def _start_batch(self, pictures: NDArray[np.int64]) -> None:
        """Cluster the links of new pictures, extend the stored objects into them, and add their repeated scenes."""
        view, options, cache = self.view, self.options, self._cache
        self._clusters = LinkClusters(view, pictures, options.selection, options.seed)
        self._expander = InstanceExpander(view, self._clusters, options.selection, options.discover)
        cache.read(np.union1d(pictures, self._clusters.pictures))
        for scene in iter_repeated_scenes(view, pictures, options.selection):
            if len(scene.instances) >= options.min_frequency * self._possible_occurrence_count:
                self._merger.add(scene)
        if not options.discover:
            self._extend_stored(pictures)
        cache.index()
        self._clusters.visit(cache.get_occupied(self._clusters.pictures), is_object=True)
        probed = view.call_primary_shard(_read_visited, pictures) if self.catalog_state.revision else {}
        for picture, windows in probed.items():
            for window in windows:
                self._clusters.visit(make_instances(view, window, [picture], boxes.make_scaling(1, 1)), is_object=False)
        if not isinstance(self._prior, LinkPrior):

            def list_visited_boxes(picture: int) -> list[Box]:
                return [*map(get_box, cache.get_occupied([picture])), *probed.get(picture, ())]

            self._sampler = SeedSampler(view, self._prior, pictures, options.seed, list_visited_boxes, self._progress)

    def _extend_stored(self, pictures: NDArray[np.int64]) -> None:
        cache = self._cache
        best = (
            [stored.id for stored in list_object_views(self.view) if stored.kind in LISTED_KINDS]
            if cache.records
            else []
        )
        linked = [
            hypothesis
            for hypothesis in cache.hypotheses
            if len(self._clusters.find_linked(hypothesis.box, hypothesis.instances, 1))
        ]
        hypotheses = dict.fromkeys([*map(cache.load_object, best[:ALWAYS_SEARCHED]), *linked])
        targets = [
            stored
            for stored in hypotheses
            if stored.kind in LISTED_KINDS and len(stored.exemplars) and not stored.curated
        ]
        self.searches += len(targets)
        grown = []
        for hypothesis, rows in zip(
            targets, map_tasks(lambda stored: self._expander.extend(stored, pictures), targets), strict=True
        ):
            added, fitted = (
                rows[~compute_overlap_mask(rows, hypothesis.instances)],
                hypothesis.evidence.get("fitted_on", 0),
            )
            hypothesis.instances = concatenate_instances([hypothesis.instances, added])
            if fitted < MIN_SETTLED_OCCURRENCES and (len(added) or not fitted) and len(hypothesis.exemplars) > 1:
                cache.read_all_instances(hypothesis)
                if len(select_occurrences(self.view, hypothesis.instances)) >= 1.5 * fitted:
                    grown.append(hypothesis)
            if len(added):
                self._merger.mark_changed(hypothesis)
        for hypothesis, refitted in zip(grown, map_tasks(self._expander.complete, grown), strict=True):
            self.searches += refitted.searches if refitted else 0
            if (
                refitted
                and refitted.kind in LISTED_KINDS
                and len(select_occurrences(self.view, refitted.instances)) > 1
            ):
                vars(hypothesis).update(vars(refitted))
                self._merger.mark_changed(hypothesis)
        cache.index()
        for hypothesis in [stored for stored in targets if stored in self.changed]:
            if hypothesis in cache.hypotheses:
                self._merger.merge_duplicates(hypothesis)

    def _draw_seeds(self, count: int) -> list[Probe]:
        if self._sampler is None:
            return list(self._clusters.iter_seeds(count))
        return [probe for _ in range(count) if (probe := self._sampler.draw_probe(self.view))]

    def _run_round(self, seeds: list[Probe]) -> bool:
        """Process `seeds`. Return whether that gave a new, probable object with more than two exemplars."""
        self.probes += len(seeds)
        self.searches += len(seeds) * (self._sampler is not None)
        proposals = [candidate for candidate in map_tasks(self._propose_from_seed, seeds) if candidate]
        for seed in seeds:
            self._mark_visited(make_instances(self.view, seed.box, [seed.picture], boxes.make_scaling(1, 1)))
        proposals.sort(key=lambda candidate: -candidate.probability)
        waiting, before = (
            [candidate for candidate in proposals if candidate.probability >= MIN_OBJECTNESS],
            set(self.changed),
        )
        while waiting:
            batch, waiting = self._partition_proposals(waiting)
            for proposal, hypothesis in zip(batch, map_tasks(self._expander.complete, batch), strict=True):
                self._mark_visited(proposal.instances[:1])
                if hypothesis:
                    self.searches += hypothesis.searches
                    self._add_hypothesis(hypothesis)
                # A look-alike's links may all lead to the new object, so it would never get a seed.
                if (
                    hypothesis
                    and len(hypothesis.hard_negatives) > 1
                    and proposal in proposals
                    and not self.options.discover
                ):
                    waiting.append(
                        ObjectHypothesis(
                            hypothesis.box, sample_instances(hypothesis.hard_negatives), hypothesis.hard_negatives
                        )
                    )
        for proposal in proposals:
            if proposal.probability < MIN_OBJECTNESS:
                self._add_hypothesis(proposal)
                if proposal.evidence["level"] > 0.5:
                    self._clusters.visit_zone(proposal.instances[0], is_text=proposal.kind == TEXT)
        self._cache.index()
        new = (candidate for candidate in self.changed if candidate not in before and candidate.kind in LISTED_KINDS)
        return any(len(candidate.exemplars) > 2 and candidate.probability > 1 - 2 * MIN_OBJECTNESS for candidate in new)

    def _propose_from_seed(self, seed: Probe) -> ObjectHypothesis | None:
        view, cache = self.view, self._cache
        seed_rows = make_instances(view, seed.box, [seed.picture], boxes.make_scaling(1, 1))

        def find_candidates(box: Box, rows: Instances, count: int) -> Instances:
            if self._sampler is not None and len(rows) == 1:
                comparison = ExemplarComparison(view, box, rows)
                options = SearchOptions(
                    limit=2 * count, expand=False, follow=False, selection=self.options.selection, warn=False
                )
                candidates = comparison.to_instances(comparison.search(options)[: 8 * count])
            else:
                candidates = self._clusters.find_linked(box, rows, count)
            return candidates[~compute_overlap_mask(candidates, cache.get_occupied(candidates["picture"]))]

        return (
            propose(view, seed_rows, seed.box, find_candidates, cache.get_occupied([seed.picture]))
            if min(seed.box[2:]) >= 4
            else None
        )

    def _partition_proposals(
        self, proposals: list[ObjectHypothesis]
    ) -> tuple[list[ObjectHypothesis], list[ObjectHypothesis]]:
        """Split `proposals` into those that can be expanded in parallel, and those deferred as linked to them.

        A proposal that mostly overlaps existing objects is dropped.
        """
        batch, waiting, reserved = list[ObjectHypothesis](), list[ObjectHypothesis](), concatenate_instances([])
        listed_instances = concatenate_instances(
            hypothesis.instances for hypothesis in self._cache.hypotheses if hypothesis.kind in LISTED_KINDS
        )
        for proposal in proposals:
            if compute_overlap_mask(proposal.instances, listed_instances).mean() >= 0.5:
                self._mark_visited(proposal.instances, is_object=True)
                continue
            neighbourhood = concatenate_instances(
                [proposal.instances, self._clusters.find_linked(proposal.box, proposal.instances, 2 * MAX_RESERVED)]
            )
            (waiting if compute_overlap_mask(neighbourhood, reserved).mean() > 0.2 else batch).append(proposal)
            reserved = concatenate_instances([reserved, neighbourhood])
        return batch, waiting

    def _mark_visited(self, rows: Instances, *, is_object: bool = False) -> None:
        self._clusters.visit(rows, is_object=is_object)
        if self._sampler:
            for row in rows:
                self._sampler.mark_visited(int(row["picture"]), get_box(row))
        for row in rows[:EXEMPLARS] if self.options.thorough else ():
            self.visited[int(row["picture"])].append(get_box(row))

    def _add_hypothesis(self, hypothesis: ObjectHypothesis) -> None:
        log.debug(
            "%d instances are %s, with object probability %.2f",
            len(hypothesis.instances),
            hypothesis.kind,
            hypothesis.probability,
        )
        self._mark_visited(hypothesis.instances, is_object=hypothesis.kind != SCENERY)
        if self._has_min_support(hypothesis):
            self._merger.add(hypothesis)

    def _has_min_support(self, hypothesis: ObjectHypothesis) -> bool:
        count, options = len(select_occurrences(self.view, hypothesis.instances)), self.options
        if count < max(2, options.min_frequency * self._possible_occurrence_count):
            return False
        covers = (
            boxes.contains_points(get_box(row), PriorInput(self.view, int(row["picture"])).places)
            for row in hypothesis.exemplars[:3]
        )
        return bool(
            not options.min_cover or np.mean([mask.sum() / max(len(mask), 1) for mask in covers]) >= options.min_cover
        )


def _read_visited(snapshot: Snapshot, pictures: NDArray[np.int64]) -> dict[int, list[Box]]:
    return {
        picture: windows for picture in pictures.tolist() if (windows := object_records.read_visited(snapshot, picture))
    }
