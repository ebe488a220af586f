"""From a seed to a proposal: verify the seed's cluster on pixels, regress its box, and classify it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from smallobjdb import boxes
from smallobjdb.boxes import Box
from smallobjdb.catalog.instances import Instances
from smallobjdb.catalog.listing import OBJECT
from smallobjdb.mining import box_regression, kinds
from smallobjdb.mining.comparison import ExemplarComparison
from smallobjdb.mining.hypotheses import (
    EXEMPLARS,
    ObjectHypothesis,
    change_reference_frame,
    compute_static_fraction,
    map_boxes,
    project_boxes,
    sample_instances,
    suppress_duplicates,
)
from smallobjdb.mining.stack import AlignedStack
from smallobjdb.shards.view import View
from smallobjdb.tracking.independence import compute_exclusion_mask

MIN_OBJECTNESS = 0.12  # the object probability at which a proposal is expanded

Candidates = Callable[[Box, Instances, int], Instances]
"""Takes a box, its instances and a maximum count, and returns other candidate regions."""


def propose(
    view: View, seed: Instances, box: Box, find_candidates: Candidates, occupied: Instances
) -> ObjectHypothesis | None:
    """Return the hypothesis that contains `seed`, or None if it does not recur. Its box avoids `occupied`.

    A first pass over a few candidates rejects most seeds. The second uses more, with a better box and poses.
    """
    hypothesis, rows = None, seed
    for count in EXEMPLARS, 2 * EXEMPLARS:
        others = np.concatenate([rows[1:], find_candidates(box, rows, count)])
        if not len(others):
            break
        rows = suppress_duplicates(
            np.concatenate([rows[:1], ExemplarComparison(view, box, rows[:1]).filter_by_similarity(others)])
        )
        if len(exemplars := select_exemplars(view, rows)) < 2:
            break
        if hypothesis is None:
            change = box_regression.estimate_shear(AlignedStack(view, exemplars[:2], box, margin=0))
            rows, exemplars, box = (
                change_reference_frame(rows, change),
                change_reference_frame(exemplars, change),
                _shrink_sheared_box(box, change),
            )
        if (hypothesis := refine_box(view, ObjectHypothesis(box, exemplars, rows), occupied)) is None:
            break
        rows, box = hypothesis.instances, hypothesis.box
        if hypothesis.probability < MIN_OBJECTNESS / 2:
            break
    return hypothesis


def _shrink_sheared_box(box: Box, change: boxes.Pose) -> Box:
    """Return the box of a sloping line of text after the shear `change`, from its bounding `box` before."""
    x, y, width, height = box
    rise = min(abs(change[1, 0]) * width / 2, height / 2)
    return x, y + rise / 2, width, height - rise


def sample_independent(view: View, rows: Instances) -> Instances:
    """Greedily select, from a sample of `rows`, instances that share no scene or exclusion window."""
    rows, selected_indices = sample_instances(rows, 8 * EXEMPLARS), []
    pictures, is_available = view.pictures[rows["picture"]], np.ones(len(rows), bool)
    while is_available.any():
        selected_indices.append(index := int(is_available.argmax()))
        is_available &= (rows["scene"] != rows["scene"][index]) & ~compute_exclusion_mask(pictures, pictures[index])
    return rows[selected_indices]


def select_exemplars(view: View, rows: Instances) -> Instances:
    """The first instance, and others that are independent of it and of each other.

    A fixed graphic is judged on its first instance's channel alone, since another channel's may differ by one digit.
    """
    independent = sample_independent(view, rows)
    channels = view.pictures[independent["picture"]]["channel"]
    same_channel = independent[channels == channels[0]]
    return sample_instances(
        same_channel if len(same_channel) > 2 and compute_static_fraction(same_channel) > 0.5 else independent
    )


def refine_box(view: View, hypothesis: ObjectHypothesis, occupied: Instances) -> ObjectHypothesis | None:
    """Return a copy of `hypothesis` with a regressed box and its kind.

    Return None if that box is visible in fewer than two exemplars.
    """
    stack = AlignedStack(view, hypothesis.exemplars, hypothesis.box)
    occupied = occupied[occupied["picture"] == hypothesis.instances["picture"][0]]
    to_plane = boxes.invert_pose(hypothesis.instances["pose"][0].astype(np.float64))
    box, quality = box_regression.find_best_box(stack, map_boxes(to_plane, occupied["box"]))
    evidence = kinds.measure(view, stack, box, quality)
    kind, probability = kinds.classify(evidence)
    if kind != OBJECT and hypothesis.probability >= kinds.MIN_OBJECT_PROBABILITY:  # The new box may be the cause.
        box, evidence = (
            hypothesis.box,
            kinds.measure(view, stack, hypothesis.box, hypothesis.evidence.get("framing", quality)),
        )
        kind, probability = kinds.classify(evidence)
    exemplars, rows = (
        suppress_duplicates(project_boxes(view, subset, box)) for subset in (hypothesis.exemplars, hypothesis.instances)
    )
    if len(exemplars) < 2:
        return None
    return replace(
        hypothesis, box=box, exemplars=exemplars, instances=rows, kind=kind, probability=probability, evidence=evidence
    )
