"""Membership of a region in an object. A fitted scorer decides, and its inputs are stored with the instance."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from smallobjdb import boxes
from smallobjdb.catalog.instances import Instances, concatenate_instances
from smallobjdb.mining.comparison import ExemplarComparison
from smallobjdb.mining.hypotheses import MIN_FIXED_IOU, ObjectHypothesis
from smallobjdb.mining.scorers import load_scorer
from smallobjdb.search.regions.engine import Match
from smallobjdb.shards.view import View

MIN_MEMBER_PROBABILITY = 0.8
MIN_CONFIDENT_PROBABILITY = 0.95  # for an instance to be used as a query

EVIDENCE = {
    "log_odds": "the log-odds that search gave it",
    "resemblance": "its resemblance to the exemplars",
    "correlation": "the correlation of its gradients with theirs",
    "worst_part": "the correlation in its least alike part",
    "colour_difference": "the difference in colour",
    "colour_conflict": "the share of it that has another hue",
    "side": "the log of its size",
    "pooled_resemblance": "the resemblance of it and its closest fellows to the leading exemplar",
    "votes": "the log of the votes of matching features",
    "tracked": "whether a neighbouring frame led to it",
    "broadcast": "whether the thing is on television",
    "in_place": "the share of the exemplars that lie at its place on the screen",
}
"""The columns of an instance's `evidence`, with their descriptions for `mine --explain`."""
LOG_ODDS, RESEMBLANCE, CORRELATION = range(3)


def score_matches(
    hypothesis: ObjectHypothesis,
    comparison: ExemplarComparison,
    matches: Sequence[Match],
    exemplars: ExemplarComparison | None = None,
) -> Instances:
    """Convert `matches` to instances, with their evidence and membership probability.

    A match that is closer to the hard negatives than to the exemplars is dropped. An expanded query may have drifted,
    so its matches are verified again against `exemplars`.
    """
    rows = comparison.to_instances(matches)
    static_fractions = (boxes.compute_ious(rows["box"][:, None], hypothesis.exemplars["box"]) >= MIN_FIXED_IOU).mean(
        axis=1
    )
    compared = exemplars.verify(rows, colours=False) if exemplars else matches
    for row, match, reverified, static_fraction in zip(
        rows["evidence"], matches, compared, static_fractions, strict=True
    ):
        evidence = match.evidence
        evidence |= {
            "log_odds": min(max(match.log_odds, -10), 15),
            "resemblance": reverified.evidence["inner_resemblance"],
            "side": math.log(evidence["side"] + 1),
            "votes": math.log1p(evidence["votes"]),
            "tracked": not math.isnan(evidence["neighbour_log_odds"]),
            "broadcast": hypothesis.evidence.get("broadcast", 0) >= 0.5,
            "in_place": static_fraction,
        }
        if match.inverted:  # a logo's light and dark forms always differ in colour
            evidence |= dict.fromkeys(("colour_difference", "colour_conflict"), math.nan)
        row[:] = [evidence[name] for name in EVIDENCE]
    rows["confidence"] = load_scorer("membership").compute_probabilities(rows["evidence"])[:, 0]
    return rows[np.array([match.evidence["negative_margin"] <= 0 for match in matches], bool)]


def filter_members(rows: Instances) -> Instances:
    """Return the rows that reach MIN_MEMBER_PROBABILITY, by descending confidence."""
    rows = rows[rows["confidence"] >= MIN_MEMBER_PROBABILITY]
    return rows[np.argsort(-rows["confidence"], kind="stable")]


def score_exemplars(view: View, hypothesis: ObjectHypothesis) -> Instances:
    """Return the exemplars in order, each scored against the other half, so that none verifies itself."""
    halves, parts = (hypothesis.exemplars[::2], hypothesis.exemplars[1::2]), []
    for queries, references in halves, halves[::-1]:
        comparison = ExemplarComparison(view, hypothesis.box, references)
        parts.append(score_matches(replace(hypothesis, exemplars=references), comparison, comparison.verify(queries)))
    rows = hypothesis.exemplars.copy()
    order = np.r_[0 : len(rows) : 2, 1 : len(rows) : 2]
    for name in "confidence", "evidence":
        rows[name][order] = concatenate_instances(parts)[name]
    return rows
