"""From a candidate's evidence to the log-odds that it is right.

A small neural network does most of it. `training/fit_confidence.py` writes its weights to `confidence.json`. It
is monotonic in most inputs, so that it stays sensible on material unlike any that it was fitted on.
A few rules then bring in what the network cannot see. Each is explained where `log_odds` applies it.
"""

import functools
import json
from importlib import resources

import numpy as np

from smallobjdb.matching.edge_fields import Doubles
from smallobjdb.matching.embedding import RESEMBLANCES
from smallobjdb.matching.evidence import Candidates

MIN_SURE_LOG_ODDS = 2.0  # a hit this sure needs no more looking for, and is tracked
NEIGHBOUR_PRIOR = 3.0  # log-odds that a place gains from a sure hit in its recording
LEGIBLE_SIDES, DIFFERING_PARTS = (50, 80), (0.6, 0.8)  # the working pixels and resemblances over which that gain fades
FAINT_RESEMBLANCES = 0.55, 0.72  # over which it sets in
OVERLAY_PRIOR = 4.6  # log-odds from being where most of a channel's frames have the thing
MIN_SUBJECT_INLIERS = 4  # in the middle, for the subject to make a hit on its own
MAX_SUBJECT_LEAD = 3.0  # log-odds by which a whole picture may be surer than its subject, given its share of votes
SUBJECT_VOTE_SHARE = 0.15  # of a whole match's votes that usually come from its subject
SURROUNDINGS_SLOPE = 2.0  # log-odds for each unit of the whole picture's similarity
PRINT_SLOPE, MAX_INVERTED_CONFLICT = 25.0, 0.5  # log-odds for each unit of conflict beyond the second
TRUSTS = -4.0, 6.0  # log-odds of an exemplar: beyond these it is plainly wrong, or as good as the region itself
NEGATIVE_SLOPE = 20.0  # log-odds for each unit of `negative_margin`
LOOKALIKE_LOG_ODDS = -1.2  # What is taken for a look-alike is about this often another design of the same thing.
MIN_VOTES_OVER_CHANCE = 0.5  # a place that no features proposed counts as having this ratio


def inputs(found: Candidates) -> dict[str, Doubles]:
    """The network's inputs. Each is signed so that more of it speaks for the candidate, unless it is in `UNSIGNED`."""
    columns = {name: found[name] for name in _RISING + _EITHER} | {name: -found[name] for name in _FALLING}
    # In a near copy, a part or a colour that differs marks another thing. In a rough match it is just wear.
    copied = np.interp(found["strong_parts"], (0.85, 0.98), (0, 1))
    edges_copied = np.interp(found["strong_parts_similarity"], (0.7, 0.95), (0, 1))
    # A part differs only if both measures say so. Blur alone spoils the similarity of fine print.
    worst, weak = (np.maximum(found[name], found[f"{name}_similarity"]) for name in ("worst_part", "weak_parts"))
    return columns | {
        "worst_part_of_copy": copied * (worst - 1),
        "weak_parts_of_copy": copied * (weak - 1),
        "worst_part_of_lone_copy": copied * (found["worst_part"] - 1) * (found["exemplars"] == 0),
        "conflict_of_copy": -edges_copied * np.minimum(found["conflict"], found["edge_conflict"]),
        "colour_of_copy": -copied * np.sqrt(found["colour_conflict"]),
        "votes": np.log(np.clip(found["votes"] / np.maximum(found["chance_votes"], 1), MIN_VOTES_OVER_CHANCE, 30)),
        "inliers": np.log1p(found["inliers"]),
        "smoothness": -found["smoothness"].clip(0.5),
        "side": np.log(found["side"].clip(10, 80)),
        "squeeze": -(found["squeeze"].clip(max=2.5) ** 2),
        "inverted": -found["inverted"].astype(np.float32),
        "exemplars": np.log1p(found["exemplars"]),
        "worst_resemblance_of_copy": copied * (found["worst_part_resemblance"] - 1),
        # Photos show a brand in many designs. Television repeats one, so there a large rough match is another thing.
        "broadcast": found["is_broadcast"].astype(np.float32),
        "roughness_on_air": found["is_broadcast"] * _legible(found) * (found["inner_resemblance"] - 0.9).clip(-0.3, 0),
        "has_exemplars": np.minimum(found["exemplars"], 1),
        "hue_conflict": -np.sqrt(found["colour_conflict"] * found["hue_spread"].clip(0)) * ~found["inverted"],
        # Exemplars may be wrong themselves, and then a likeness to them says nothing.
        "consensus_trust": np.fmin(found["consensus_log_odds"], TRUSTS[1]).clip(TRUSTS[0]),
        "exemplar_trust": found["exemplar_log_odds"].clip(*TRUSTS),
        "lost_colours": -(found["colourfulness"] - found["usual_colour_correlation"]).clip(0),
    }


def _legible(found: Candidates) -> Doubles:
    return np.interp(found["side"], LEGIBLE_SIDES, (0, 1))


_RISING = (
    *RESEMBLANCES,
    *("similarity", "worst_direction", "weak_parts_similarity", "median_part_similarity", "visible"),
    *("colour_correlation", "usual_colour_correlation"),
)
_FALLING = "edge_conflict", "rotation", "crowding"
# Edges that match better than the embeddings do are those of a plain shape, or of another word in the same face.
_EITHER = "coarse_similarity", "coarse_correlation", "query_correlation", "weak_parts", "strong_parts", "plainness"
UNSIGNED = *_EITHER, "inliers", "side", "exemplars", "broadcast"


@functools.cache
def weights() -> dict[str, Doubles]:
    stored = json.loads(resources.files(__package__).joinpath("confidence.json").read_text())
    return {name: np.asarray(values) for name, values in stored.items()}


def network(values: Doubles, fitted: dict[str, Doubles]) -> Doubles:
    """(n, inputs) -> (n,) log-odds: a linear term, and one hidden layer."""
    hidden = np.tanh(values @ fitted["hidden"] + fitted["hidden_bias"])
    return np.asarray(values @ fitted["linear"] + hidden @ fitted["output"] + fitted["bias"], np.float64)


def log_odds(found: Candidates, fitted: dict[str, Doubles] | None = None) -> Doubles:
    fitted, columns = fitted or weights(), inputs(found)
    odds = network(np.array([columns[name] for name in fitted["inputs"].tolist()]).T, fitted)
    # The middle of a whole picture is its subject. Sharing that is enough, and sharing only a frame around it is not.
    subject, matched = found["subject_log_odds"], found["inliers"] * found["central"] >= MIN_SUBJECT_INLIERS
    lead = MAX_SUBJECT_LEAD * np.minimum(found["central"] / SUBJECT_VOTE_SHARE, 1)
    odds = np.fmin(np.where(matched, np.fmax(odds, subject), odds), subject + lead)
    # Of two pictures with the same subject, the one that is more like the whole comes first.
    odds -= np.isfinite(subject) * SURROUNDINGS_SLOPE * (1 - found["query_similarity"])
    # On screen, the same letters in the other polarity with a part that differs are print, and not a hidden logo.
    printed = found["is_broadcast"] & found["inverted"] & ~found["is_overlay"]
    odds -= printed * PRINT_SLOPE * (found["edge_conflict"] - MAX_INVERTED_CONFLICT).clip(0)
    # A hit in the same recording raises the prior odds, but cannot make this one surer than it is itself.
    # A large place with a part that differs gains nothing, since a programme repeats its layouts around other things.
    telling = _legible(found) * np.interp(found["worst_part_resemblance"], DIFFERING_PARTS, (1, 0))
    # Nor does one that is hardly more alike than chance, since the network gives even a blank place about -3.
    likeness = np.interp(found["nearest_resemblance"], FAINT_RESEMBLANCES, (0, 1))
    prior = np.where(found["is_overlay"], OVERLAY_PRIOR, NEIGHBOUR_PRIOR * (1 - telling) * likeness)
    odds = np.fmax(odds, np.minimum(odds + prior, found["neighbour_log_odds"]))
    # A place that is as near a negative exemplar as it is to the thing has even odds at best.
    most = np.maximum(-NEGATIVE_SLOPE * found["negative_margin"], LOOKALIKE_LOG_ODDS)
    return np.where(found["negative_margin"] > -1, np.minimum(odds, most), odds)
