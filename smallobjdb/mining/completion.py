"""Instance expansion for a proposal or a stored object: first along links, then by search."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from smallobjdb import boxes
from smallobjdb.boxes import Box
from smallobjdb.catalog.instances import Instances, allocate_instances, compute_overlap_mask, concatenate_instances
from smallobjdb.catalog.listing import LISTED_KINDS
from smallobjdb.mining import kinds, membership, merging
from smallobjdb.mining.clusters import LinkClusters
from smallobjdb.mining.comparison import ExemplarComparison
from smallobjdb.mining.hypotheses import (
    EXEMPLARS,
    ObjectHypothesis,
    change_reference_frame,
    filter_visible,
    project_boxes,
    sample_instances,
    select_occurrences,
    suppress_duplicates,
)
from smallobjdb.mining.proposals import MIN_OBJECTNESS, refine_box, sample_independent, select_exemplars
from smallobjdb.search.regions import engine
from smallobjdb.shards.view import View
from smallobjdb.storage.filters import PictureFilter

Pictures = NDArray[np.int64]

MAX_SEARCHES = 5  # for one object in one run
MIN_GAIN = 0.25  # relative increase in instances that a search must give for another to follow
MIN_OVERLAP_WITH_INSTANCES = 0.7  # the fraction of an expanded query's hits that must be instances already
MIN_HIT_CONFIDENCE = 0.5  # for a hit to reach the membership scorer
MIN_LEAD_PROBABILITY = 0.4  # of membership against the first exemplar, for another exemplar to be retained
MIN_STEADY_IOU = 0.5  # between the boxes before and after a refit; below it, instances are scored again
MAX_FRONTIER = 256  # instances whose links are followed at once


class _InstanceCollector:
    """Accumulates one object's instances. The membership scorer sees each region once."""

    def __init__(
        self,
        expander: InstanceExpander,
        hypothesis: ObjectHypothesis,
        hard_negatives: Instances,
        pictures: Pictures | None = None,
    ) -> None:
        """If `pictures` is not None, only those pictures are searched."""
        self._expander, self._hypothesis, self.hard_negatives, self._pictures = (
            expander,
            hypothesis,
            hard_negatives,
            pictures,
        )
        # If exemplars and hard negatives have disjoint channels, the channel separates them better than pixels do.
        exemplar_channels, negative_channels = (
            expander.view.pictures[rows["picture"]]["channel"] for rows in (hypothesis.exemplars, hard_negatives)
        )
        by_channel = not np.isin(negative_channels, exemplar_channels).any()
        self._excluded_channels, self._negatives = (
            (negative_channels, hard_negatives[:0]) if by_channel else (negative_channels[:0], hard_negatives)
        )
        self._comparison = ExemplarComparison(
            expander.view, hypothesis.box, sample_instances(hypothesis.exemplars, EXEMPLARS // 2 + 1), self._negatives
        )
        self._options = engine.SearchOptions(
            limit=None,
            min_confidence=MIN_HIT_CONFIDENCE,
            expand=False,
            follow=False,
            scan=False,
            selection=expander.selection,
            pictures=pictures,
            warn=False,
        )
        self.instances, self._tried = allocate_instances(0), hard_negatives

    def add_members(self, scored_rows: Instances) -> Instances:
        """Add the members among `scored_rows`, and return the new ones."""
        new_rows = suppress_duplicates(
            membership.filter_members(filter_visible(self._filter_channels(scored_rows), self._hypothesis.box))
        )
        new_rows = new_rows[~compute_overlap_mask(new_rows, self.instances)]
        self.instances, self._tried = (
            concatenate_instances([self.instances, new_rows]),
            concatenate_instances([self._tried, scored_rows]),
        )
        return new_rows

    def follow_links(self, scored_rows: Instances) -> None:
        """Add the members among `scored_rows`, then transitively the members that are linked to them."""
        frontier, find_neighbours = self.add_members(scored_rows), self._expander.clusters.find_linked
        while len(frontier):
            neighbours = find_neighbours(self._hypothesis.box, frontier[:MAX_FRONTIER], 8 * MAX_FRONTIER, one_step=True)
            frontier = concatenate_instances(
                [frontier[MAX_FRONTIER:], self.add_members(self.score_candidates(neighbours))]
            )

    def score_candidates(self, rows: Instances) -> Instances:
        rows = suppress_duplicates(self._filter_channels(rows[~compute_overlap_mask(rows, self._tried)]))
        rows = rows if self._pictures is None else rows[np.isin(rows["picture"], self._pictures)]
        self._tried = concatenate_instances([self._tried, rows])
        return membership.score_matches(self._hypothesis, self._comparison, self._comparison.verify(rows))

    def _filter_channels(self, rows: Instances) -> Instances:
        return rows[~np.isin(self._expander.view.pictures[rows["picture"]]["channel"], self._excluded_channels)]

    def search(self, query_instance: Instances) -> None:
        """Search with the features of `query_instance`, score the hits, and follow their links.

        Pictures that have an instance are excluded when a second is unlikely: for a static graphic, and after the first
        search.
        """
        hypothesis, comparison, is_first = (
            self._hypothesis,
            self._comparison,
            compute_overlap_mask(query_instance, self._hypothesis.exemplars[:1]).all(),
        )
        if not is_first:
            comparison = ExemplarComparison(
                self._expander.view,
                hypothesis.box,
                concatenate_instances([query_instance, sample_instances(hypothesis.exemplars, EXEMPLARS // 2)]),
                self._negatives,
            )
        is_exhaustive = is_first and hypothesis.evidence.get("fixed", 0) < 0.5
        options = replace(self._options, exclude=None if is_exhaustive else np.unique(self.instances["picture"]))
        self.follow_links(membership.score_matches(hypothesis, comparison, comparison.search(options)))

    def query(self, query_instances: Instances) -> None:
        """Search with query expansion. Only `query_instances` are trusted, which limits drift.

        The hits are discarded unless most overlap existing instances, since the query then shows another object.
        """
        comparison = ExemplarComparison(self._expander.view, self._hypothesis.box, query_instances, self._negatives)
        matches = comparison.search(replace(self._options, expand=True), pooled=True)
        hits = membership.filter_members(
            membership.score_matches(self._hypothesis, comparison, matches, self._comparison)
        )
        if (
            self._pictures is not None
            or not len(self.instances)
            or compute_overlap_mask(hits, self.instances).sum() >= MIN_OVERLAP_WITH_INSTANCES * len(hits)
        ):
            self.add_members(hits)

    def track(self) -> None:
        """Track the instances into neighbouring frames, and a static graphic into all frames of its channel."""
        matches = self._comparison.track(self.instances, self._options)
        self.add_members(membership.score_matches(self._hypothesis, self._comparison, matches))


@dataclass(frozen=True)
class InstanceExpander:
    """Finds the instances of hypotheses. Its methods are read-only and can run concurrently."""

    view: View
    clusters: LinkClusters
    selection: PictureFilter | None
    discover: bool

    def complete(self, hypothesis: ObjectHypothesis) -> ObjectHypothesis | None:
        """Return a copy with all instances in the selected pictures, and with the box and kind refitted to them.

        Return None if fewer than two instances verify each other.
        """
        if hypothesis.id is None:
            linked = self.clusters.find_linked(hypothesis.box, hypothesis.instances, 2 * EXEMPLARS)
            rows = concatenate_instances(
                [
                    hypothesis.instances,
                    ExemplarComparison(self.view, hypothesis.box, hypothesis.exemplars[:1]).filter_by_similarity(
                        linked
                    ),
                ]
            )
            hypothesis = self._refit_hypothesis(
                _rotate_upright(replace(hypothesis, instances=suppress_duplicates(rows))), use_confidence=True
            )
            if hypothesis.probability < 2 * MIN_OBJECTNESS:
                return hypothesis
        hypothesis, collector = self._start_collection(hypothesis, allocate_instances(0), is_scored=False)
        if collector is None:
            return None
        expand, initial_count = self._should_expand(hypothesis), len(collector.instances)
        (collector.query if expand else collector.search)(hypothesis.exemplars[:1])
        has_gained = expand or len(collector.instances) > (1 + MIN_GAIN) * initial_count
        if len(select_occurrences(self.view, collector.instances)) > len(hypothesis.exemplars):
            previous, hypothesis = (
                hypothesis,
                self._refit_hypothesis(replace(hypothesis, instances=collector.instances)),
            )
            if hypothesis.kind not in LISTED_KINDS:
                return replace(hypothesis, searches=1)
            hypothesis, collector = self._start_collection(
                hypothesis,
                collector.hard_negatives,
                is_scored=boxes.compute_iou(hypothesis.box, previous.box) >= MIN_STEADY_IOU,
            )
            if collector is None:
                return None
        searches = 1
        if hypothesis.kind in LISTED_KINDS and not self.discover:
            searches += self._run_requeries(hypothesis, collector, expand=expand) if has_gained else 0
            collector.track()
        rows = collector.instances
        if len(rows) < 2:
            return None
        kind = kinds.classify_overlay(self.view, rows) if hypothesis.kind in LISTED_KINDS else hypothesis.kind
        evidence = hypothesis.evidence | {"fitted_on": 0 if self.discover else len(select_occurrences(self.view, rows))}
        hard_negatives = project_boxes(self.view, collector.hard_negatives, hypothesis.box)
        return replace(
            hypothesis, instances=rows, kind=kind, evidence=evidence, searches=searches, hard_negatives=hard_negatives
        )

    def extend(self, hypothesis: ObjectHypothesis, pictures: Pictures) -> Instances:
        """Return a stored object's instances in `pictures`, from its exemplars and the new links."""
        collector = _InstanceCollector(self, hypothesis, allocate_instances(0), pictures)
        collector.follow_links(concatenate_instances([hypothesis.exemplars, hypothesis.instances]))
        if self._should_expand(hypothesis):
            collector.query(sample_instances(hypothesis.exemplars, EXEMPLARS // 2 + 1))
        else:
            collector.search(hypothesis.exemplars[:1])
        collector.track()
        instances = collector.instances[np.isin(collector.instances["picture"], pictures)]
        samples = sample_instances(hypothesis.exemplars), sample_instances(sample_independent(self.view, instances))
        hard_negatives = merging.split_appearance_clusters(
            self.view, suppress_duplicates(concatenate_instances(samples)), hypothesis.box
        )
        if len(hard_negatives) and not compute_overlap_mask(hard_negatives, hypothesis.exemplars).any():
            collector = _InstanceCollector(self, hypothesis, hard_negatives)
            instances = collector.add_members(collector.score_candidates(instances))
        return instances

    def _should_expand(self, hypothesis: ObjectHypothesis) -> bool:
        """Only photos need query expansion. In video, links and the tracker recover what features miss."""
        return not self.discover and hypothesis.evidence.get("broadcast", 0) < 0.5

    def _start_collection(
        self, hypothesis: ObjectHypothesis, hard_negatives: Instances, *, is_scored: bool
    ) -> tuple[ObjectHypothesis, _InstanceCollector | None]:
        """Retain the exemplars that are members and match the first, and create a collector for them."""
        # Exemplars of two objects would verify each other in pairs, so each must also match the first.
        reference = ExemplarComparison(self.view, hypothesis.box, hypothesis.exemplars[:1])
        matches_reference = (
            membership.score_matches(hypothesis, reference, reference.verify(hypothesis.exemplars))["confidence"]
            >= MIN_LEAD_PROBABILITY
        )
        hypothesis, is_scored = (
            replace(hypothesis, exemplars=hypothesis.exemplars[np.r_[True, matches_reference[1:]]]),
            is_scored and bool(matches_reference.mean() > 0.5),
        )
        if len(hypothesis.exemplars) < 2:
            return hypothesis, None
        sample = sample_instances(
            sample_independent(self.view, concatenate_instances([hypothesis.exemplars, hypothesis.instances])),
            2 * EXEMPLARS,
        )
        if not len(hard_negatives) and len(
            others := merging.split_appearance_clusters(self.view, sample, hypothesis.box)
        ):
            hypothesis, hard_negatives, is_scored = (
                replace(hypothesis, exemplars=sample_instances(sample[~compute_overlap_mask(sample, others)])),
                others,
                False,
            )
        exemplars = membership.score_exemplars(self.view, hypothesis)
        hypothesis = replace(
            hypothesis, exemplars=exemplars[exemplars["confidence"] >= membership.MIN_MEMBER_PROBABILITY]
        )
        if len(hypothesis.exemplars) < 2:
            return hypothesis, None
        collector = _InstanceCollector(self, hypothesis, hard_negatives)
        if is_scored:
            collector.add_members(hypothesis.instances)
            collector.add_members(hypothesis.exemplars)
        elif not self._should_expand(hypothesis):  # Among photos, links join any two words that share a few letters.
            collector.follow_links(hypothesis.exemplars)
            collector.follow_links(collector.score_candidates(hypothesis.instances))
        return hypothesis, collector

    def _run_requeries(self, hypothesis: ObjectHypothesis, collector: _InstanceCollector, *, expand: bool) -> int:
        """Requery from the high-confidence instance with the lowest correlation, and return the search count.

        Stop when the gain is at most `MIN_GAIN` (zero with `expand`), or at `MAX_SEARCHES`.
        """
        query_instances = hypothesis.exemplars[:1]
        if is_restart := expand and not len(collector.instances):  # the box has moved, so the collector is empty
            collector.query(query_instances)
        while len(query_instances) + is_restart < MAX_SEARCHES:
            rows = collector.instances
            candidates = rows[
                (rows["confidence"] >= membership.MIN_CONFIDENT_PROBABILITY)
                & ~compute_overlap_mask(rows, query_instances)
            ]
            if not len(candidates := _select_clearest_half(self.view, candidates, hypothesis.box)):
                break
            query_instances = concatenate_instances(
                [query_instances, candidates[[candidates["evidence"][:, membership.CORRELATION].argmin()]]]
            )
            (collector.query if expand else collector.search)(query_instances[-1:])
            if len(collector.instances) <= len(rows) * (1 if expand else 1 + MIN_GAIN):
                break
        return len(query_instances) - 1 + is_restart

    def _refit_hypothesis(self, hypothesis: ObjectHypothesis, *, use_confidence: bool = False) -> ObjectHypothesis:
        """Return `hypothesis` with exemplars reselected from its instances, and its box and kind refitted."""
        rows = hypothesis.instances
        similarities = (
            rows["confidence"] if use_confidence else rows["evidence"][:, membership.RESEMBLANCE].astype(np.float32)
        )
        rows = rows[np.argsort(-similarities * _compute_clarity(self.view, rows, hypothesis.box), kind="stable")]
        exemplars = select_exemplars(self.view, rows[: max(len(rows) * 2 // 3, EXEMPLARS // 2)])
        if len(exemplars) < 2:
            exemplars = select_exemplars(self.view, rows)
        if len(exemplars) < 2:
            return hypothesis
        return (
            refine_box(self.view, replace(hypothesis, exemplars=exemplars, instances=rows), allocate_instances(0))
            or hypothesis
        )


def _compute_clarity(view: View, rows: Instances, box: Box) -> NDArray[np.float64]:
    """Return a score for each instance, higher if it is large, fully visible, unsheared and upright."""
    visible_area = project_boxes(view, rows, box)["box"][:, 2:].prod(axis=1)
    full_area = abs(np.linalg.det(rows["pose"][:, :, :2])) * boxes.compute_area(box)
    (a, b), (c, d) = rows["pose"][:, :, :2].transpose(1, 2, 0)
    size_score = np.minimum(np.sqrt(visible_area) * view.pictures[rows["picture"]]["zoom"], 100) ** 0.3
    alignment_score = np.minimum(full_area / (visible_area + 1), 1) * ((a + d) / np.hypot(a + d, c - b)).clip(0.5)
    return np.asarray(size_score * np.minimum(visible_area / full_area, 1) ** 2 * alignment_score**0.7, np.float64)


def _select_clearest_half(view: View, rows: Instances, box: Box) -> Instances:
    return rows[np.argsort(-_compute_clarity(view, rows, box), kind="stable")[: (len(rows) + 1) // 2]]


def _rotate_upright(hypothesis: ObjectHypothesis) -> ObjectHypothesis:
    """Rotate the plane of `hypothesis` to its instances' median rotation, in which its box is tightest."""
    (a, b), (c, d) = hypothesis.instances["pose"][:, :, :2].transpose(1, 2, 0)
    rotations = np.exp(1j * np.arctan2(c - b, a + d))
    median_rotation = rotations[abs(rotations[:, None] - rotations).sum(axis=1).argmin()]
    if median_rotation.real > math.cos(0.35):
        return hypothesis
    linear, centre = (
        np.array([[median_rotation.real, median_rotation.imag], [-median_rotation.imag, median_rotation.real]]),
        boxes.compute_centre(hypothesis.box),
    )
    change = np.column_stack([linear, centre - linear @ centre])
    box = boxes.map_box(boxes.invert_pose(change), hypothesis.box)
    return replace(
        hypothesis,
        box=box,
        instances=change_reference_frame(hypothesis.instances, change),
        exemplars=change_reference_frame(hypothesis.exemplars, change),
    )
