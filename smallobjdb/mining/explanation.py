"""Explanations of an object's kind, its rank and its lowest-confidence instances."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import ArrayLike

from smallobjdb.catalog.instances import CONFIRMED, filter_accepted, get_box
from smallobjdb.catalog.listing import OVERLAY, SCENE, ObjectView, list_object_views
from smallobjdb.mining import kinds, membership
from smallobjdb.mining.explanation_record import Reason
from smallobjdb.mining.scorers import load_scorer
from smallobjdb.shards.view import View

MAX_EXPLAINED = 3  # instances, and measurements on each side of a decision


def iter_reasons(view: View, object_id: int) -> Iterator[Reason]:
    (object_view,) = list_object_views(view, [object_id])
    yield Reason(object_view.id, "kind", None, None, _explain_kind(object_view))
    yield Reason(object_view.id, "rank", None, None, _explain_rank(view, object_view))
    rows = filter_accepted(object_view.read_instances(view))
    for row in rows[np.argsort(rows["confidence"], kind="stable")[:MAX_EXPLAINED]]:
        if row["origin"] == CONFIRMED:
            explanation = "A user confirmed it."
        elif np.isnan(row["evidence"]).all():
            explanation = f"Its confidence is {row['confidence']:.2f}. Mining's membership scorer did not judge it."
        else:
            explanation = (
                f"It belongs with probability {row['confidence']:.2f}, and {membership.MIN_MEMBER_PROBABILITY} is "
                f"needed. {_format_contributions('membership', row['evidence'], membership.EVIDENCE)}"
            )
        yield Reason(object_view.id, "instance", int(row["picture"]), get_box(row), explanation)


def _explain_kind(object_view: ObjectView) -> str:
    record = next(
        (candidate for candidate in object_view.records if candidate.evidence.keys() >= kinds.EVIDENCE.keys()), None
    )
    if object_view.kind == SCENE:
        return "It is a scene, because whole pictures are shown again."
    if record is None:
        return f"Its kind is {object_view.kind}. No evidence is stored, since a watch or an earlier release made it."
    values = [record.evidence[name] for name in kinds.EVIDENCE]
    object_probability, text_probability = load_scorer("kind").compute_probabilities(values)[0].tolist()
    overlay = " It is an overlay because it keeps its place on the screen." * (object_view.kind == OVERLAY)
    return (
        f"Its kind is {object_view.kind}. It is a whole thing with probability {object_probability:.2f}, and "
        f"{kinds.MIN_OBJECT_PROBABILITY} is needed; it is text with probability {text_probability:.2f}.{overlay} "
        f"{_format_contributions('kind', values, kinds.EVIDENCE)}"
    )


def _explain_rank(view: View, object_view: ObjectView) -> str:
    peers = [
        peer.id
        for peer in list_object_views(view)
        if peer.matches_kinds(None if object_view.matches_kinds(None) else [object_view.kind])
    ]
    position = (
        f"It is number {peers.index(object_view.id) + 1} of {len(peers)}"
        if object_view.id in peers
        else "It is not listed"
    )
    summary = object_view.summary
    return (
        f"{position}{', since watched objects come first' * object_view.watched}. "
        f"Its score of {object_view.score:.2f} is "
        f"log2(1 + {summary.occurrences} occurrences) x log2(1 + {max(len(summary.channels), 1)} channels) x "
        f"{summary.confidence:.2f} mean confidence x "
        f"{max(record.detail for record in object_view.records):.2f} for being whole."
    )


def _format_contributions(name: str, values: ArrayLike, descriptions: Mapping[str, str]) -> str:
    """Format the features with the largest effects on the log-odds, each with its value and effect."""
    effects, values, phrases = (
        load_scorer(name).compute_contributions(values),
        np.asarray(values, float),
        [*descriptions.values()],
    )
    sides = []
    for heading, sign in ("For", 1), ("Against", -1):
        strongest = [
            index for index in np.argsort(-sign * effects)[:MAX_EXPLAINED].tolist() if sign * effects[index] >= 0.05
        ]
        listed = "; ".join(f"{phrases[index]} ({values[index]:.2f}, {effects[index]:+.1f})" for index in strongest)
        sides.append(f"{heading}: {listed or 'nothing'}.")
    return " ".join(sides)
