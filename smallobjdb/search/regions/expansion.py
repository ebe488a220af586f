"""Query expansion: learning from the sure hits what the thing looks like, and which features to look up next."""

import logging
import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from smallobjdb import boxes
from smallobjdb.boxes import Box, Pose
from smallobjdb.matching import embedding
from smallobjdb.matching.confidence import MIN_SURE_LOG_ODDS
from smallobjdb.matching.evidence import Candidates
from smallobjdb.matching.grid import approximate_affine
from smallobjdb.matching.template import GIVEN_LOG_ODDS, Exemplars, Template
from smallobjdb.matching.verification import exemplars_at, verify
from smallobjdb.pixels.decoding import read_grey
from smallobjdb.pixels.sift_features import read_stored_model
from smallobjdb.search.regions import lookalikes, pooling
from smallobjdb.search.regions.crops import PictureCrop
from smallobjdb.search.regions.query_features import (
    QueryFeatures,
    extract_crop_features,
    extract_region_features,
    project_features,
)
from smallobjdb.search.regions.region import CONTEXT, Region
from smallobjdb.search.regions.state import SearchState
from smallobjdb.shards.view import View
from smallobjdb.storage.snapshot import Snapshot
from smallobjdb.tracking.independence import label_windows

log = logging.getLogger(__name__)

MAX_EXEMPLARS, MAX_NEW_EXEMPLARS = 32, 16  # in all, and in one round
MIN_EXEMPLAR_LOG_ODDS = 0.5
MIN_SETTLED_LOG_ODDS = 4.0  # an exemplar that is less sure is judged again at the end
MIN_DOUBTFUL_LOG_ODDS = -3.0  # for an exemplar when there is no sure hit, and the user asks for doubtful rows
MIN_VIDEO_LOG_ODDS, MAX_VIDEO_SHORTFALL = 4.0, 0.25  # in a recording, and its similarity below the median sure hit's
MAX_INVERTED_COLOUR_DIFFERENCE = 0.3  # a negative in other colours is too often another word with the same letters
MAX_EXEMPLAR_CORRELATION = 0.93  # with one that there is already: a closer copy teaches nothing
CONSENSUS_LEAD = 0.04  # by which anything resembles a mean of exemplars more than it does one of them
SHAPE_STEP = 0.25  # hits in one recording whose shapes differ by less than this share are one view

MAX_HIT_SIDE = 90  # pixels to which a larger hit is shrunk before its features are found
FEATURES_PER_HIT = 150
MAX_POOLED = 400  # features that one round looks up
MIN_NOVELTY = 30  # bits from every feature that has been looked up; a nearer one would only bring the same neighbours
TILT = 0.55  # features bear a squeeze to about 0.75, so these copies carry on from there to about 0.4
TILTS = 4
FEATURES_PER_TILT = 60
SURROUNDINGS = 2.0  # of a hit's side: how far around it the features of its context are taken
FEATURES_PER_CONTEXT = 40


def learn(state: SearchState, *, first: bool, min_log_odds: float = MIN_EXEMPLAR_LOG_ODDS) -> Candidates:
    """Add the best new hits to the template as exemplars, and any look-alikes as negatives. Return the exemplars."""
    rivalled = _learn_lookalikes(state)
    found, template = state.found, state.template
    room = min(MAX_EXEMPLARS + 1 - len(template.positives), MAX_NEW_EXEMPLARS)
    chosen = _new_views(state.view, found, min_log_odds)[: max(room, 0)]
    if len(chosen):
        found["is_exemplar"][chosen] = True
        new = found[chosen]
        template = template.with_exemplars(_exemplars(state, new))
        # A sure hit is left alone in photos. In video it will be tracked, so it must pass the first consensus too.
        filmed = state.view.pictures[new["picture"]]["recording"].any()
        suspected = len(lookalikes.copies_and_suspects(found)[1]) >= lookalikes.MIN_WITNESSES
        state.revise(template, everything=rivalled or (first and (filmed or suspected)))
        if first and not rivalled and _learn_lookalikes(state):  # a consensus shows them better than a cluttered region
            return learn(state, first=False)
    return found[chosen]


def judge_exemplars(state: SearchState) -> None:
    """Measure the less sure exemplars again, each by others alone. Most were first judged by the region by itself."""
    found, template = state.found, state.template
    learnt = np.flatnonzero(found["is_exemplar"] & (found["log_odds"] != GIVEN_LOG_ODDS))
    doubtful = np.flatnonzero(found["log_odds"][learnt] < MIN_SETTLED_LOG_ODDS)
    if len(learnt) < 2 or not len(doubtful):
        return
    given, views = _given(template), _exemplars(state, found[learnt])
    for half in filter(len, (doubtful[::2], doubtful[1::2])):
        others = replace(template, positives=given + views[np.delete(np.arange(len(learnt)), half)])
        found[learnt[half]] = verify(state.view, others, found[learnt[half]])


def _given(template: Template) -> Exemplars:
    return template.positives[template.positives.log_odds == GIVEN_LOG_ODDS]


def _exemplars(state: SearchState, hits: Candidates) -> Exemplars:
    """None is trusted more than its resemblance to trusted ones bears out, or each round would raise the next."""
    borne_out = embedding.log_odds_of(np.maximum(hits["trusted_resemblance"], hits["resemblance"] - CONSENSUS_LEAD))
    trusts = np.fmin(np.minimum(hits["log_odds"], borne_out), hits["consensus_log_odds"])
    return replace(exemplars_at(state.view, state.template.grid, hits), log_odds=trusts)


def _learn_lookalikes(state: SearchState) -> bool:
    found, template = state.found, state.template
    occurrences = _occurrences(state.view, found["picture"])
    copies, suspects = (
        each[_firsts(occurrences[each])][: lookalikes.MAX_VIEWS] for each in lookalikes.copies_and_suspects(found)
    )
    asked = np.concatenate([suspects, copies])
    asked = asked[_firsts(occurrences[asked])]
    if len(suspects) < lookalikes.MIN_WITNESSES or len(asked) < 2 * lookalikes.MIN_WITNESSES:
        return False
    views = exemplars_at(state.view, template.grid, found[asked])
    if (sides := lookalikes.find(template, views)) is None:
        return False
    ours, theirs = (views[side] for side in sides)
    log.debug("%d hits differ from the region in the same way, and are taken for a look-alike", len(theirs))
    template = replace(template, positives=_given(template) + ours[-MAX_NEW_EXEMPLARS // 2 :]).with_lookalike(theirs)
    found["is_exemplar"] &= found["log_odds"] == GIVEN_LOG_ODDS
    state.revise(template, everything=True)
    return True


def _new_views(view: View, found: Candidates, min_log_odds: float) -> NDArray[np.int64]:
    """The sure hits that show the thing in a new way: one from each photo, and from each size and slant in a video."""
    fit = (found["log_odds"] > min_log_odds) & (found["nearest"] < MAX_EXEMPLAR_CORRELATION)
    fit &= (found["visible"] > 0.9) & ~found["is_exemplar"] & (found["negative_margin"] < 0)
    if (sure := (found["log_odds"] > MIN_SURE_LOG_ODDS) & ~found["is_exemplar"]).any():
        # A wrong exemplar in video brings in every frame of another board, and there are plenty of right ones to take.
        safe = found["log_odds"] > min(MIN_VIDEO_LOG_ODDS, found["log_odds"][sure & fit].max(initial=0) - 1)
        safe &= found["similarity"] > np.median(found["similarity"][sure]) - MAX_VIDEO_SHORTFALL
        safe &= ~(found["inverted"] & (found["colour_difference"] > MAX_INVERTED_COLOUR_DIFFERENCE))
        fit &= safe | (view.pictures[found["picture"]]["recording"] == 0)
    chosen = np.flatnonzero(fit)
    chosen = chosen[np.argsort(-found["log_odds"][chosen], kind="stable")]
    if len(chosen):  # doubtful hits serve only where there are none much better
        chosen = chosen[found["log_odds"][chosen] > min(MIN_EXEMPLAR_LOG_ODDS, found["log_odds"][chosen[0]] - 1)]
    hits = found[chosen]
    recordings, shapes = view.pictures[hits["picture"]]["recording"], approximate_affine(hits["warp"])[:, :, :2]
    lengths = np.hypot(shapes[:, 0], shapes[:, 1]) + 1e-9
    steps = np.column_stack([np.log(lengths), shapes[:, 1, 0] / lengths[:, 0], hits["colour_difference"]]) / SHAPE_STEP
    in_video = (recordings != 0)[:, None]
    owners = np.where(in_video[:, 0], recordings.view(np.int64), hits["picture"])
    return chosen[_firsts(np.column_stack([owners, np.rint(steps).astype(np.int64) * in_video]))]


def _firsts(keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """The index of the first row that has each key, in their order."""
    return np.sort(np.unique(keys, axis=0, return_index=True)[1])


def _occurrences(view: View, pictures: NDArray[np.int64]) -> NDArray[np.int64]:
    rows = view.pictures[pictures]
    return np.where(rows["recording"] != 0, label_windows(rows), pictures)


def features_of_hits(view: View, region: Region, hits: Candidates, *, context: bool = False) -> list[QueryFeatures]:
    """The features on each hit, or with `context` those around it, placed in the region."""
    poses, pictures, flips = region.template.grid.compute_poses(hits["warp"]), hits["picture"], hits["inverted"]
    parts = view.scatter_by_shard(
        _features_here, pictures, lambda w: (region.box, pictures[w], poses[w], flips[w], context)
    )
    return [features for _, part in parts for features in part]


def _features_here(
    snapshot: Snapshot, box: Box, pictures: NDArray[np.int64], poses: Pose, flips: NDArray[np.bool_], context: bool
) -> list[QueryFeatures]:
    side, found = math.sqrt(boxes.compute_area(box)), []
    wanted = boxes.pad_box(box, SURROUNDINGS * side) if context else box
    for picture, pose, inverted in zip(pictures.tolist(), poses, flips.tolist(), strict=True):
        row, seen = snapshot.pictures[picture], side * boxes.compute_scale(pose)
        whole = PictureCrop.from_picture(read_grey(snapshot, picture), int(row["width"]), int(row["height"]))
        around = boxes.pad_box(boxes.map_box(pose, wanted), CONTEXT * seen)
        crop = whole.crop_box(around, MAX_HIT_SIDE / (3 if context else 1) / seen)
        own = project_features(
            extract_crop_features(crop, read_stored_model(snapshot)),
            boxes.compose_poses(crop.pose, pose),
            wanted,
            inverted=inverted,
        )
        found.append(own.select_coarsest(FEATURES_PER_CONTEXT if context else FEATURES_PER_HIT))
    return found


def pooled(shown: list[QueryFeatures], searched: QueryFeatures) -> QueryFeatures:
    """The features that most hits share, that are coarse, and that are least like any that has been looked up."""
    joined = QueryFeatures.concatenate(shown)
    shapes, signatures, groups = pooling.pool(joined.shapes, joined.signatures)
    merged = QueryFeatures(shapes.T.copy(), signatures.T.copy())
    novelty = pooling.novelty(merged.shapes, merged.signatures, searched.shapes.T.copy(), searched.signatures.T.copy())
    worth = np.bincount(groups) * np.minimum(novelty, pooling.MAX_DISTANCE) * abs(merged.inverse_areas) ** -0.25
    best = np.argsort(-worth, kind="stable")
    return merged[best[novelty[best] > MIN_NOVELTY][:MAX_POOLED]]


def tilted(view: View, region: Region) -> list[QueryFeatures]:
    """The features of the region as it would look from the side, from several directions."""
    return [
        extract_region_features(region.grey, region.box, view.model, _squeeze(math.pi * n / TILTS)).select_coarsest(
            FEATURES_PER_TILT
        )
        for n in range(TILTS)
    ]


def _squeeze(angle: float) -> Pose:
    along = np.array([math.cos(angle), math.sin(angle), 0])
    return boxes.make_scaling(1, 1) - (1 - TILT) * np.outer(along[:2], along)
