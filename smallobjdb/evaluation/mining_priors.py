"""Precision-recall curves of priors and of the paper's parameter sweeps. They need no search."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from smallobjdb.evaluation.mining_truth import MiningTruth
from smallobjdb.mining.paper.collisions import Hashing, find_visual_matches
from smallobjdb.mining.paper.geometry import Geometry, accumulate_votes, compute_match_attributes
from smallobjdb.mining.paper.priors import Paper
from smallobjdb.mining.priors import Prior, PriorInput
from smallobjdb.mining.sampler import compute_masses, quantise_scores
from smallobjdb.progress import Progress
from smallobjdb.shards.view import View
from smallobjdb.threads import parallel_map

_ATTRIBUTE_SUBSETS = ((), ("angle",), ("scale",), ("angle", "scale"), ("x", "y"), Geometry().attributes)

SWEEPS: dict[str, dict[str, Prior]] = {
    "attributes": {
        ", ".join(subset) or "none": Paper(geometry=Geometry(attributes=subset)) for subset in _ATTRIBUTE_SUBSETS
    },
    "k'": {f"k' = {value}": Paper(geometry=Geometry(projections=value)) for value in (1, 2, 3, 6, 10, 16)},
    "gamma": {f"gamma = {value}": Paper(geometry=Geometry(gamma=value)) for value in range(1, 7)},
    "L'": {
        **{f"L' = {value}": Paper(geometry=Geometry(histograms=value)) for value in (1, 2, 4, 8)},
        "fixed grid": Paper(geometry=Geometry(grid=True)),
    },
    "L": {f"L = {value}": Paper(Hashing(tables=value)) for value in (1, 2, 4, 8, 16, 32, 64)},
}
"""Figures 4 to 7. Each varies one setting, and leaves the others as the paper has them."""


@dataclass(frozen=True)
class PrecisionRecallCurve:
    """One point per threshold on the sampling mass, in descending order of threshold."""

    recall: NDArray[np.float64]
    precision: NDArray[np.float64]

    def get_precision_at(self, recall: float) -> float | None:
        """Return the precision at the highest threshold that reaches `recall`, or None."""
        return next(iter(self.precision[self.recall >= recall].tolist()), None)


@dataclass
class ScoreHistogram:
    """Feature counts per score level, overall and inside instances, and the levels present in each instance."""

    feature_counts: Counter[int] = field(default_factory=Counter)
    positive_counts: Counter[int] = field(default_factory=Counter)
    instance_levels: list[set[int]] = field(default_factory=list)

    def add(self, scores: NDArray[np.floating], instance_masks: NDArray[np.bool_]) -> None:
        levels, instance_masks = quantise_scores(scores)[scores > 0], instance_masks[:, scores > 0]
        unique_levels, counts = np.unique(levels, return_counts=True)
        self.feature_counts.update(dict(zip(unique_levels.tolist(), counts.tolist(), strict=True)))
        self.positive_counts.update(levels[instance_masks.any(axis=0)].tolist())
        self.instance_levels += [set(levels[instance_mask].tolist()) for instance_mask in instance_masks]

    def compute_curve(self) -> PrecisionRecallCurve:
        levels, counts = (
            np.array(list(self.feature_counts), np.int16),
            np.array(list(self.feature_counts.values()), np.int64),
        )
        order = np.argsort(-compute_masses(levels, counts), kind="stable")
        ranks = {level: rank for rank, level in enumerate(levels[order].tolist())}
        best_ranks = np.array(
            [min(map(ranks.__getitem__, hit_levels)) for hit_levels in self.instance_levels if hit_levels],
            np.int64,
        )
        return PrecisionRecallCurve(
            np.bincount(best_ranks, minlength=len(ranks)).cumsum() / len(self.instance_levels),
            np.cumsum([self.positive_counts[level] for level in ranks]) / counts[order].cumsum(),
        )


def sample_pictures(view: View, truth: MiningTruth, max_count: int) -> list[int]:
    """Sample pictures evenly, stratified by whether they contain instances."""
    ordered = [*sorted(truth.by_picture), *np.setdiff1d(view.pictures.ids, list(truth.by_picture)).tolist()]
    return [ordered[index] for index in np.unique(np.arange(max_count) * len(ordered) // max_count)]


def _get_settings_key(prior: Prior) -> Hashable:
    return (prior.hashing, prior.geometry) if isinstance(prior, Paper) else prior


def compute_curves(
    view: View, truth: MiningTruth, priors: Iterable[Prior], pictures: Sequence[int], progress: Progress
) -> dict[Prior, PrecisionRecallCurve]:
    """Compute each prior's curve in one pass over `pictures`. Priors with equal `hashing` reuse the same matches."""
    priors = list(priors)
    priors_by_key = {_get_settings_key(prior): prior for prior in priors}
    pictures_with_features = np.array(
        [picture for picture in sorted(pictures) if view.pictures[picture]["features"]], np.int64
    )
    prepared_pictures = {
        key: set(prior.prepare(view, pictures_with_features).tolist()) for key, prior in priors_by_key.items()
    }

    def score_picture(picture: int) -> tuple[list[NDArray[np.floating]], NDArray[np.bool_]]:
        context, matches_by_hashing, scores = PriorInput(view, picture), {}, list[NDArray[np.floating]]()
        for key, prior in priors_by_key.items():
            if picture not in prepared_pictures[key]:
                scores.append(np.zeros(len(context)))
            elif isinstance(prior, Paper):
                if prior.hashing not in matches_by_hashing:
                    matches = find_visual_matches(context, prior.hashing)
                    matches_by_hashing[prior.hashing] = matches, compute_match_attributes(context, matches)
                scores.append(
                    accumulate_votes(*matches_by_hashing[prior.hashing], prior.geometry.functions, len(context))
                )
            else:
                scores.append(prior.compute_scores(context))
        return scores, truth.compute_feature_masks(context)

    histograms = {key: ScoreHistogram() for key in priors_by_key}
    for done_count, (scores, instance_masks) in enumerate(parallel_map(score_picture, pictures), 1):
        progress("weighing the priors", done_count, len(pictures))
        for histogram, prior_scores in zip(histograms.values(), scores, strict=True):
            histogram.add(prior_scores, instance_masks)
    return {prior: histograms[_get_settings_key(prior)].compute_curve() for prior in priors}
