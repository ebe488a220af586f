"""Adding expanded hypotheses to the run's objects: merging duplicates and assigning contested instances."""

import logging
from collections.abc import Sequence

import numpy as np

from smallobjdb import boxes
from smallobjdb.catalog.instances import Instances, compute_overlap_mask, concatenate_instances, find_overlapping_pairs
from smallobjdb.catalog.listing import LISTED_KINDS, SCENE
from smallobjdb.mining import merging
from smallobjdb.mining.hypotheses import ObjectHypothesis, sample_instances, select_occurrences, suppress_duplicates
from smallobjdb.mining.membership import CORRELATION, LOG_ODDS
from smallobjdb.mining.object_cache import ObjectCache
from smallobjdb.shards.view import View

log = logging.getLogger(__name__)

MIN_CONTESTED_IOU = 0.4  # at which instances of two objects claim the same region
MAX_PART_AREA = 1 / 3  # of another object's area; a smaller object is a part, and never absorbs it
MIN_NESTED_CORRELATION = 0.7  # with its exemplars, for an instance nested in a better one


class ObjectMerger:
    def __init__(self, view: View, cache: ObjectCache) -> None:
        self._view, self._cache = view, cache
        self.changed: dict[ObjectHypothesis, None] = {}
        """The objects that the run has made or changed, in order."""
        self.unsaved: dict[ObjectHypothesis, None] = {}

    def mark_changed(self, hypothesis: ObjectHypothesis) -> None:
        self._cache.hypotheses[hypothesis] = self.changed[hypothesis] = self.unsaved[hypothesis] = None

    def add(self, hypothesis: ObjectHypothesis) -> None:
        cache = self._cache
        cache.read(hypothesis.instances["picture"])
        neighbours = cache.find_in_pictures(hypothesis.instances["picture"])
        if hypothesis.kind == SCENE:
            self._add_scene(hypothesis, [other for other in neighbours if other.kind == SCENE])
        elif hypothesis.kind in LISTED_KINDS:
            listed = [other for other in cache.hypotheses if other.kind in LISTED_KINDS and len(other.exemplars)]
            self.mark_changed(hypothesis)
            self.merge_duplicates(hypothesis, merging.find_lookalikes(self._view, hypothesis, listed) if listed else ())
        elif (
            compute_overlap_mask(
                hypothesis.instances,
                concatenate_instances(other.instances for other in neighbours if other.kind != SCENE),
            ).mean()
            < 0.5
        ):
            self.mark_changed(hypothesis)  # Text and scenery are retained only as samples, in uncovered regions.

    def merge_duplicates(self, hypothesis: ObjectHypothesis, similar: Sequence[ObjectHypothesis] = ()) -> None:
        """Merge `hypothesis` with its duplicates, among the overlapping objects and `similar`."""
        cache = self._cache
        neighbours = dict.fromkeys([*cache.find_in_pictures(hypothesis.instances["picture"]), *similar])
        others = [
            candidate
            for candidate in neighbours
            if candidate.kind in LISTED_KINDS or (candidate.curated and candidate.kind != SCENE)
        ]
        sizes = {candidate: len(candidate.instances) for candidate in (hypothesis, *others)}
        for other in others:
            if other is hypothesis or other not in cache.hypotheses:
                continue
            indices, other_indices = find_overlapping_pairs(hypothesis.instances, other.instances)
            areas = hypothesis.instances["box"][indices, 2:].prod(axis=1) / other.instances["box"][
                other_indices, 2:
            ].prod(axis=1)
            area = float(np.median(areas)) if len(areas) else 1.0
            winner, loser = (
                (hypothesis, other)
                if self._compute_merge_priority(hypothesis, area) > self._compute_merge_priority(other, 1 / area)
                else (other, hypothesis)
            )
            if (area if winner is hypothesis else 1 / area) < MAX_PART_AREA:
                continue
            related = other in similar or len(indices) > 1
            if (
                related
                and not loser.curated
                and (between := merging.match_objects(self._view, winner, loser)) is not None
            ):
                log.debug("An object of %d instances absorbs one of %d", len(winner.instances), len(loser.instances))
                cache.read_all_instances(loser)
                self._merge_pair(winner, loser, merging.select_new_members(self._view, winner, loser, between))
                hypothesis = winner
            else:
                self._assign_contested_instances(hypothesis, other)
        for candidate, size in sizes.items():  # Drop a new hypothesis if over 50% of its instances were reassigned.
            is_new = candidate.id is None and not candidate.absorbs
            if is_new and (
                2 * len(candidate.instances) < size or len(select_occurrences(self._view, candidate.instances)) < 2
            ):
                self._drop_hypothesis(candidate)
        cache.index()

    def _compute_merge_priority(self, hypothesis: ObjectHypothesis, area: float) -> tuple[bool, bool, float]:
        """Return a sort key. In a merge, the hypothesis with the higher key retains its id and box.

        `area` is its size relative to the other's. The key penalises a letter, which recurs more often than the name
        that contains it, and a blur that weakly matches many objects.
        """
        record = self._cache.records.get(hypothesis.id or 0)
        count = max(len(hypothesis.instances), record.summary.instances if record else 0)
        mean_log_odds = (
            np.nan_to_num(hypothesis.instances["evidence"][:, LOG_ODDS], nan=1).clip(0).mean(dtype=float)
            if len(hypothesis.instances)
            else 0
        )
        return (
            hypothesis.curated,
            record is not None,
            count
            * mean_log_odds**2
            * hypothesis.probability
            * hypothesis.evidence.get("framing", 0.7) ** 2
            * area**0.25,
        )

    def _assign_contested_instances(self, hypothesis: ObjectHypothesis, other: ObjectHypothesis) -> None:
        """Assign each contested region to the curated object, or else to the one with higher log-odds."""
        indices, other_indices = find_overlapping_pairs(hypothesis.instances, other.instances)
        correlations, other_correlations = (
            hypothesis.instances["evidence"][indices, CORRELATION],
            other.instances["evidence"][other_indices, CORRELATION],
        )
        # An object may be nested in a larger one, like a logo on a poster, but only with a high correlation.
        inner = hypothesis.instances["box"][indices, 2:].prod(axis=1) < other.instances["box"][other_indices, 2:].prod(
            axis=1
        )
        contested = (
            boxes.compute_ious(hypothesis.instances["box"][indices], other.instances["box"][other_indices])
            >= MIN_CONTESTED_IOU
        )
        contested |= (np.minimum(correlations, other_correlations) < MIN_NESTED_CORRELATION) & (
            inner == (correlations < other_correlations)
        )
        indices, other_indices = indices[contested], other_indices[contested]
        won = hypothesis.instances["evidence"][indices, LOG_ODDS] > other.instances["evidence"][other_indices, LOG_ODDS]
        won = np.full(len(indices), hypothesis.curated) if hypothesis.curated or other.curated else won
        for loser, lost in (hypothesis, indices[~won]), (other, other_indices[won]):
            if len(lost) and not loser.curated:
                retained = loser.exemplars[~compute_overlap_mask(loser.exemplars, loser.instances[lost])]
                loser.instances = np.delete(loser.instances, lost)
                loser.exemplars = (
                    retained
                    if len(retained) > 1
                    else sample_instances(suppress_duplicates(concatenate_instances([retained, loser.instances])))
                )
                self.mark_changed(loser)

    def _add_scene(self, scene: ObjectHypothesis, same: list[ObjectHypothesis]) -> None:
        if not same:
            return self.mark_changed(scene)
        first, *others = sorted(same, key=lambda stored: (not stored.curated, stored.id or 0))
        for other in scene, *(stored for stored in others if not stored.curated):
            self._cache.read_all_instances(other)
            self._merge_pair(first, other, other.instances)

    def _merge_pair(self, winner: ObjectHypothesis, loser: ObjectHypothesis, rows: Instances) -> None:
        winner.instances = concatenate_instances(
            [winner.instances, suppress_duplicates(rows[~compute_overlap_mask(rows, winner.instances)])]
        )
        winner.absorbs = [*winner.absorbs, *loser.absorbs, *filter(None, [loser.id])]
        self._drop_hypothesis(loser)
        self.mark_changed(winner)

    def _drop_hypothesis(self, hypothesis: ObjectHypothesis) -> None:
        for collection in self._cache.hypotheses, self.changed, self.unsaved:
            collection.pop(hypothesis, None)
