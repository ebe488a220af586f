"""Whether two sets of instances show one object. One fitted scorer decides both merges and splits."""

import math

import cv2
import numpy as np
from numpy.typing import NDArray

from smallobjdb import boxes
from smallobjdb.boxes import Box, Pose
from smallobjdb.catalog.instances import Instances, compute_overlap_mask, concatenate_instances, find_overlapping_pairs
from smallobjdb.mining import membership
from smallobjdb.mining.comparison import ExemplarComparison
from smallobjdb.mining.hypotheses import (
    ObjectHypothesis,
    change_reference_frame,
    compute_static_fraction,
    filter_visible,
    make_box_mapping,
    project_boxes,
    suppress_duplicates,
)
from smallobjdb.mining.scorers import load_scorer
from smallobjdb.mining.stack import AlignedStack
from smallobjdb.shards.view import View

MIN_MERGE_PROBABILITY = 0.5
MIN_LOOKALIKE_CORRELATION = 0.4  # Less similar sets are neither merged nor split as look-alikes.
MAX_COMPARED = 12  # objects with the closest aspect ratios, which a new one is compared with even without overlap

EVIDENCE = (
    "shared",  # the fraction of the smaller object's instances that overlap the other's
    "shared_of_larger",
    "iou",  # the median over those that do
    "within",  # the fraction of edge energy common to the instances of a set, for the less consistent set
    "across",  # the correlation between the two sets' common edges
    "worst_part",  # the largest local difference between those, relative to the mean edge energy
    "colour_difference",  # between the sets, beyond what there is within each
    "colour_conflict",
    "colour_spread",  # the difference within the sets, which is large for a logo that lets its background through
    "fixed",
    "apart",  # whether the sets have no channel in common
    "fewness",
)


def is_same(evidence: dict[str, float]) -> bool:
    return bool(
        load_scorer("merging").compute_probabilities([evidence[name] for name in EVIDENCE])[0, 0]
        >= MIN_MERGE_PROBABILITY
    )


def measure(
    view: View, stack: AlignedStack, is_primary: NDArray[np.bool_], overlap_features: tuple[float, ...]
) -> dict[str, float]:
    """Compare the stack's instances where `is_primary` with the rest. `overlap_features` are the first three values."""
    inside, sets = stack.to_slices(stack.box), (is_primary, ~is_primary)
    edges = [stack.edges[:, mask][:, :, *inside] for mask in sets]
    energies = [np.square(set_edges).sum(axis=0).mean(axis=0) for set_edges in edges]
    means, counts = [member.mean(axis=1) for member in edges], [int(member.sum()) for member in sets]
    # Leaving out each instance's product with itself makes noise and background add nothing to a set's common edges.
    common = [
        (n * np.square(m).sum(axis=0) - o * (n > 1)) / max(n - 1, 1)
        for n, m, o in zip(counts, means, energies, strict=True)
    ]
    across, total = (means[0] * means[1]).sum(axis=0), common[0] + common[1]
    part = max(min(across.shape) // 3, 5)
    worst = cv2.blur(total - 2 * across, (part, part)).max() / (max(total.mean(), 0) + 1e-3)
    difference, conflict = stack.colour_differences
    same = is_primary[:, None] == is_primary
    pairs = same & ~np.eye(len(is_primary), dtype=bool)
    channels = [set(view.pictures[stack.rows["picture"][mask]]["channel"].tolist()) for mask in sets]
    values = (
        *overlap_features,
        min(shared.mean() / (energy.mean() + 1e-3) for shared, energy in zip(common, energies, strict=True)),
        np.clip(2 * across.mean() / (max(total.mean(), 0) + 1e-3), 0, 1.2),
        math.log(max(worst, 0.1)),
        *(table[~same].mean() - table[pairs].sum() / max(pairs.sum(), 1) for table in (difference, conflict)),
        difference[pairs].sum() / max(pairs.sum(), 1),
        min(compute_static_fraction(stack.rows[mask]) for mask in sets),
        channels[0].isdisjoint(channels[1]),
        1 / min(counts),
    )
    return dict(zip(EVIDENCE, map(float, values), strict=True))


def find_lookalikes(view: View, hypothesis: ObjectHypothesis, others: list[ObjectHypothesis]) -> list[ObjectHypothesis]:
    """Return the `others` whose first exemplar is a high-confidence member of `hypothesis`, with boxes aligned."""
    others = sorted(
        others, key=lambda other: abs(math.log(other.box[2] / other.box[3] * hypothesis.box[3] / hypothesis.box[2]))
    )
    first_exemplars = concatenate_instances(
        change_reference_frame(other.exemplars[:1], make_box_mapping(hypothesis.box, other.box))
        for other in others[:MAX_COMPARED]
    )
    comparison = ExemplarComparison(view, hypothesis.box, hypothesis.exemplars[:3])
    scored_rows = membership.score_matches(hypothesis, comparison, comparison.verify(first_exemplars))
    return [
        other
        for other, row in zip(others, scored_rows, strict=False)
        if row["confidence"] >= membership.MIN_CONFIDENT_PROBABILITY
    ]


def match_objects(view: View, winner: ObjectHypothesis, loser: ObjectHypothesis) -> Pose | None:
    """Return the pose from the plane of `winner` to that of `loser`, or None if they are different objects."""
    if not (len(winner.exemplars) and len(loser.exemplars)):
        return None
    winner_indices, loser_indices = find_overlapping_pairs(winner.instances, loser.instances)
    between, overlap_features = make_box_mapping(winner.box, loser.box), (0.0, 0.0, 1.0)
    if len(winner_indices) > 1:
        ious = boxes.compute_ious(winner.instances["box"][winner_indices], loser.instances["box"][loser_indices])
        median_index = np.argsort(ious, kind="stable")[len(ious) // 2]
        poses = (
            winner.instances["pose"][winner_indices[median_index]],
            loser.instances["pose"][loser_indices[median_index]],
        )
        between = boxes.compose_poses(boxes.invert_pose(poses[1].astype(np.float64)), poses[0].astype(np.float64))
        fractions = (
            len(set(winner_indices.tolist())) / len(winner.instances),
            len(set(loser_indices.tolist())) / len(loser.instances),
        )
        overlap_features = max(fractions), min(fractions), ious[median_index]
    comparison = ExemplarComparison(view, winner.box, winner.exemplars[:3])
    others = comparison.to_instances(comparison.verify(change_reference_frame(loser.exemplars, between), colours=False))
    stack = AlignedStack(view, concatenate_instances([winner.exemplars, others]), winner.box, margin=0)
    evidence = measure(view, stack, np.arange(len(stack.rows)) < len(winner.exemplars), overlap_features)
    return between if evidence["across"] >= MIN_LOOKALIKE_CORRELATION and is_same(evidence) else None


def select_new_members(view: View, winner: ObjectHypothesis, loser: ObjectHypothesis, between: Pose) -> Instances:
    """Return the instances of `loser` that are new members of `winner`, in the plane of `winner`.

    If at least half of them overlap instances of `winner`, the high-confidence ones are accepted unverified.
    """
    comparison = ExemplarComparison(view, winner.box, winner.exemplars)
    rest = project_boxes(view, change_reference_frame(loser.instances, between), winner.box)
    is_duplicate = compute_overlap_mask(rest, winner.instances)
    rest = rest[~is_duplicate]
    passed = membership.filter_members(membership.score_matches(winner, comparison, comparison.verify(rest)))
    is_confident = (rest["confidence"] >= membership.MIN_CONFIDENT_PROBABILITY) & (
        2 * is_duplicate.sum() >= len(is_duplicate)
    )
    return suppress_duplicates(filter_visible(concatenate_instances([passed, rest[is_confident]]), winner.box))


def split_appearance_clusters(view: View, rows: Instances, box: Box) -> Instances:
    """Return the independent `rows` that form a second cluster, of a different object than the first row's.

    The scorer tests three partitions: by channel, by edges and by colour.
    """
    if len(rows) < 4:
        return rows[:0]
    stack, channels = AlignedStack(view, rows, box, margin=0), view.pictures[rows["picture"]]["channel"]
    edges = stack.edges[:, :, *stack.to_slices(box)].swapaxes(0, 1).reshape(len(rows), -1)
    edges = edges / (np.linalg.norm(edges, axis=1, keepdims=True) + 1e-6)
    for is_primary in (
        channels == channels[0],
        _split_by_principal_component(edges @ edges.T),
        _split_by_principal_component(-np.add(*stack.colour_differences)),
    ):
        if 1 < is_primary.sum() < len(rows) - 1:
            evidence = measure(view, stack, is_primary, (0, 0, 1))
            if evidence["across"] >= MIN_LOOKALIKE_CORRELATION and not is_same(evidence):
                return rows[~is_primary]
    return rows[:0]


def _split_by_principal_component(similarities: NDArray[np.floating]) -> NDArray[np.bool_]:
    """Split (n, n) `similarities` along the first principal component, and mask the side of instance 0."""
    # Self-similarity is mostly background, and would make each instance a cluster.
    table = np.where(np.eye(len(similarities), dtype=bool), -np.inf, similarities)
    np.fill_diagonal(table, table.max(axis=1))
    component = np.linalg.eigh(table - table.mean(axis=0) - table.mean(axis=1, keepdims=True) + table.mean())[1][:, -1]
    above = component > (component.min() + component.max()) / 2
    return np.asarray(above == above[0])
