"""Region search: retrieve candidates, verify them on pixels, learn from the hits, and track them."""

import logging
import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from smallobjdb import boxes
from smallobjdb.boxes import Box, Pose
from smallobjdb.errors import Notice
from smallobjdb.index.regions.layout import get_indexed_end
from smallobjdb.matching import confidence, tracking, verification
from smallobjdb.matching.evidence import EVIDENCE, Candidates
from smallobjdb.matching.scope import Scope
from smallobjdb.matching.template import GIVEN_LOG_ODDS, Template
from smallobjdb.probability import to_probability
from smallobjdb.search.regions import expansion
from smallobjdb.search.regions.artwork import PaddedArtwork
from smallobjdb.search.regions.hit_boxes import boxes_of
from smallobjdb.search.regions.index_lookup import look_up_regions
from smallobjdb.search.regions.query_features import QueryFeatures, choose_initial_count
from smallobjdb.search.regions.region import Region, build_part_region
from smallobjdb.search.regions.state import DOUBTFUL_TAIL, Limits, SearchState
from smallobjdb.shards.view import View
from smallobjdb.storage.filters import PictureFilter
from smallobjdb.tracking.appearances import label_appearances

log = logging.getLogger(__name__)

DEFAULT_CONFIDENCE = 0.9
MIN_FEATURES = 2
MIN_WANTED = 100  # appearances: a smaller limit cuts the same list short, so it never changes which hits come first
MAX_UNFILTERED_PICTURES = 1000  # with hits, after which a filtered search goes on within its filter alone
MAX_SHARE_INSIDE = 0.4  # of one box in another, for them to be two instances
ROUNDS = 3  # of query expansion
FEW_EXEMPLARS = 6  # with fewer, tilted copies of the region are looked up too, and then doubtful hits may serve
MAX_CONTEXTS = 5  # hits in video whose surroundings are looked up, in one round
PART_TRIAL_COUNT = 6  # proposals that are verified for each part of a logo's artwork, to choose among the parts
MIN_PART_RESEMBLANCE = 0.75  # Unrelated logos reach about 0.65.
MIN_WHOLE_IOU = 0.75  # with the artwork's content, for a part to count as all of it

NOTHING_TO_MATCH = (
    "The region has no corners or blobs to match on; try a larger box, or a sharper picture that shows it larger."
)


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    limit: int | None = 100
    """The most appearances to return, where a photo is one; None for all."""
    min_confidence: float = DEFAULT_CONFIDENCE
    expand: bool = True
    """Learn from the sure hits, and search again with their features and with tilted copies of the region."""
    follow: bool = True
    """Track the sure hits in video."""
    scan: bool = True
    """While tracking, scan frames densely for what has jumped. It finds the smallest things, and costs the most."""
    probes: int = 64
    """The cells of the inverted file that are scanned for each feature. More find hardly anything more."""
    selection: PictureFilter | None = None
    """The pictures to return hits from. Others are read too, so that a filter only narrows the answer."""
    pictures: ArrayLike | None = None
    """The only pictures to read."""
    exclude: ArrayLike | None = None
    """Pictures not to read."""
    with_refused: bool = False
    """Return also the places that are more like a look-alike, whose confidence is under a half."""
    min_near_miss_confidence: float = 1.0
    """Also return the verified candidates from this confidence up. Unlike `min_confidence`, it changes no hit."""
    warn: bool = True
    """Raise a Notice for a region that has nothing to match on."""

    @property
    def scope(self) -> Scope:
        only, exclude = (None if ids is None else np.asarray(ids, np.int64) for ids in (self.pictures, self.exclude))
        return Scope(self.selection or None, only, exclude)


@dataclass(frozen=True, eq=False)
class Match:
    picture: int
    box: Box
    """In the picture as displayed, and clipped to it."""
    confidence: float
    log_odds: float
    pose: Pose
    """From the region's picture to this one, both as displayed."""
    inverted: bool
    """Whether light and dark are swapped."""
    measured: tuple[float, ...] = field(default=(), repr=False)
    part: Box | None = None
    """Where only a part of a logo's artwork matches, that part's box in the artwork."""

    @property
    def evidence(self) -> dict[str, float]:
        """What was measured of it, under the names in `matching.evidence`."""
        return dict(zip(EVIDENCE, self.measured, strict=False))


def search(view: View, region: Region, options: SearchOptions) -> list[Match]:
    """Every instance of the region that reaches the confidence asked for, best first."""
    if options.warn:
        _warn_of_unindexed_pictures(view)
    if len(region.query_features) < MIN_FEATURES and region.instances is None:
        if options.warn:
            warnings.warn(NOTHING_TO_MATCH, Notice, stacklevel=2)
        return []
    return view.run_colocated(_search, region, options)


def _warn_of_unindexed_pictures(view: View) -> None:
    if any(header.pictures and get_indexed_end(header) < header.next_picture for header in view.headers.values()):
        message = (
            "Some pictures are not in the region index, so small objects in them may be missed; "
            f"run `smallobjdb migrate {view.origin.path}`."
        )
        warnings.warn(message, Notice, stacklevel=3)


def _search(view: View, region: Region, options: SearchOptions) -> list[Match]:
    state = run_search(view, region, options)
    matches = _select_matches(state, options)
    # If the whole has a look-alike in the store, such as a sister channel's logo, its main part would match both.
    if region.artwork and not state.template.negatives and (part := _choose_part(view, region.artwork, options)):
        is_whole = boxes.compute_iou(part.box, region.artwork.box) >= MIN_WHOLE_IOU
        part_matches = _select_matches(run_search(view, part, options), options)
        matches += part_matches if is_whole else [replace(match, part=part.box) for match in part_matches]
    matches = distinct(matches)
    if options.limit is None:
        return matches
    pictures, places = np.unique([match.picture for match in matches], return_inverse=True)
    numbers = label_appearances(view.pictures[pictures])[places].tolist()
    best = set(list(dict.fromkeys(numbers))[: options.limit])
    return [match for match, number in zip(matches, numbers, strict=True) if number in best]


def _select_matches(state: SearchState, options: SearchOptions) -> list[Match]:
    min_confidence = min(options.min_confidence, options.min_near_miss_confidence)
    is_accepted = to_probability(state.found["log_odds"]) >= min_confidence
    candidates = state.found[is_accepted | (options.with_refused & (state.found["negative_margin"] > 0))]
    candidates = candidates[state.view.match_pictures(candidates["picture"], options.selection)]
    return _matches(state.view, state.template, candidates, boxes_of(state.template, candidates))


def _choose_part(view: View, artwork: PaddedArtwork, options: SearchOptions) -> Region | None:
    """Return the part of the artwork that the store shows most clearly, in the polarity in which it shows it."""
    proposals = look_up_regions(view, artwork.parts, replace(options.scope, selection=None), expand=False)
    best_part, best_resemblance = None, MIN_PART_RESEMBLANCE
    for index in np.unique(proposals.framing_indices).tolist():
        box, rows = artwork.get_part_box(index), np.flatnonzero(proposals.framing_indices == index)[:PART_TRIAL_COUNT]
        part = build_part_region(artwork, box, view.model)
        for match in verify(view, part, proposals.pictures[rows], proposals.poses[rows], colours=False):
            if match.evidence["resemblance"] > best_resemblance:
                best_resemblance = match.evidence["resemblance"]
                best_part = build_part_region(artwork.invert_polarity(), box, view.model) if match.inverted else part
    return best_part


def run_search(view: View, region: Region, options: SearchOptions) -> SearchState:
    """The search itself, with every candidate that it verified.

    It begins without the filter, so that the exemplars, and therefore the rows, are those of an unfiltered search. Only
    if that finds too much to finish does it go on within the filter.
    """
    wanted, scope = math.inf if options.limit is None else max(options.limit, MIN_WANTED), options.scope
    limits = Limits(math.inf, MAX_UNFILTERED_PICTURES) if scope.selection else Limits(wanted, math.inf)
    state = SearchState(view, region.template, replace(scope, selection=None), limits, options.probes)
    if options.expand and options.min_confidence < 0.5:
        state.tail = DOUBTFUL_TAIL
    searched = region.query_features.select_coarsest(choose_initial_count(len(region.query_features)))
    _add_itself(state, region)
    searched = _pursue(state, region, searched, options)
    if scope.selection and state.satisfied:
        log.debug("The unfiltered search has enough hits to learn from, and goes on within the filter")
        state.found = state.found[view.match_pictures(state.found["picture"], scope.selection)]
        state.found["is_tracked"] = False
        state.scope, state.limits, state.unfinished = scope, Limits(wanted, math.inf), []
        _pursue(state, region, searched, options)
    return state


def _pursue(state: SearchState, region: Region, features: QueryFeatures, options: SearchOptions) -> QueryFeatures:
    """Search the state's scope from some features on. Return all the features that were looked up."""
    if len(features):
        state.retrieve(features)
    state.retrieve_regions(region.framings, expand=options.expand)
    if options.expand or region.instances is not None:
        features = _expand(state, region, features, options)
    _finish(state, options)
    return features


def _add_itself(state: SearchState, region: Region) -> None:
    """A stored region is where it is, however many copies it has."""
    only, exclude = state.scope.only, state.scope.exclude
    if region.picture is None or (only is not None and region.picture not in only):
        return
    if exclude is None or region.picture not in exclude:
        own = verification.verify(state.view, state.template, region.candidates([region.picture], [region.box]))
        own["warp"], own["log_odds"] = state.template.grid.fit_warps(np.array([region.box])), GIVEN_LOG_ODDS
        own["is_exemplar"] = True
        state.add(own)


def _expand(state: SearchState, region: Region, searched: QueryFeatures, options: SearchOptions) -> QueryFeatures:
    """Learn and search in turns until nothing new turns up. Return all the features that were looked up."""
    shown = [] if region.instances is None else expansion.features_of_hits(state.view, region, region.instances)
    untilted, asked = options.expand, np.clip(options.min_confidence, 1e-9, DEFAULT_CONFIDENCE)
    doubtful = np.clip(math.log(asked / (1 - asked)), expansion.MIN_DOUBTFUL_LOG_ODDS, expansion.MIN_EXEMPLAR_LOG_ODDS)
    for round in range(ROUNDS if options.expand else 1):
        least = expansion.MIN_EXEMPLAR_LOG_ODDS if untilted or len(shown) >= FEW_EXEMPLARS else doubtful
        new = expansion.learn(state, first=not round, min_log_odds=least) if options.expand else state.found[:0]
        log.debug("Round %d has %d sure hits, and %d new exemplars", round, state.sure.sum(), len(new))
        if state.satisfied:
            break
        shown += expansion.features_of_hits(state.view, region, new)
        parts = [expansion.pooled(shown, searched)] if shown and (len(new) or not round) else []
        if untilted and len(shown) < FEW_EXEMPLARS:
            parts, untilted = parts + expansion.tilted(state.view, region), False
        before = np.count_nonzero(state.sure)
        if sum(map(len, parts)):
            state.retrieve(QueryFeatures.concatenate(parts))
            searched = QueryFeatures.concatenate([searched, *parts])
        if options.follow:
            in_video = new[state.view.pictures[new["picture"]]["recording"] != 0]
            smallest = in_video[np.argsort(in_video["side"], kind="stable")[:MAX_CONTEXTS]]
            around = expansion.features_of_hits(state.view, region, smallest, context=True)
            if sum(map(len, around)):
                state.retrieve(QueryFeatures.concatenate(around), of_context=True)
            state.track(scan=options.scan)
        if np.count_nonzero(state.sure) == before and (len(shown) >= FEW_EXEMPLARS or (round and not len(new))):
            break
    if options.expand:
        state.retrieve_regions(region.framings, expand=True)  # The exemplars now vouch for fainter proposals.
        expansion.learn(state, first=False)
        expansion.judge_exemplars(state)
    return searched


def _finish(state: SearchState, options: SearchOptions) -> None:
    """Track every hit. That joins hits into fewer appearances, so a look-up that had found enough may have to go on."""
    while True:
        if options.follow:
            state.track(scan=options.scan)
        if state.satisfied or not state.unfinished:
            return
        state.retrieve(state.unfinished.pop())


def verify(view: View, region: Region, pictures: ArrayLike, places: ArrayLike, *, colours: bool = True) -> list[Match]:
    """For each picture, whether the region is at about that box or pose: aligned and judged on pixels alone."""
    found = verification.verify(view, region.template, region.candidates(pictures, places), colours=colours)
    return _matches(view, region.template, found, region.template.grid.compute_boxes(found["warp"]))


def track(view: View, region: Region, matches: Sequence[Match], options: SearchOptions) -> list[Match]:
    """The matches, which are taken to be sure, and after them the new ones that the tracker finds from them."""
    template = region.template
    hits = region.candidates([match.picture for match in matches], np.reshape([m.pose for m in matches], (-1, 2, 3)))
    hits["log_odds"] = np.maximum([match.log_odds for match in matches], confidence.MIN_SURE_LOG_ODDS + 1)
    hits["inverted"] = [match.inverted for match in matches]
    new = tracking.track(view, template, hits, options.scope, tracking.Effort(scan=options.scan))
    new = new[to_probability(new["log_odds"]) >= options.min_confidence]
    return [*matches, *distinct(_matches(view, template, new, template.grid.compute_boxes(new["warp"])))]


def _matches(view: View, template: Template, hits: Candidates, outlines: ArrayLike) -> list[Match]:
    columns = (
        hits[["picture", "log_odds", "inverted"]].tolist(),
        view.pictures[hits["picture"]][["width", "height"]].tolist(),
        np.asarray(outlines).tolist(),
        to_probability(hits["log_odds"]).tolist(),
        template.grid.compute_poses(hits["warp"]),
        hits[list(EVIDENCE)].tolist(),
    )
    return [
        Match(picture, boxes.clip_box(box, *size), chance, log_odds, pose, inverted, measured)
        for (picture, log_odds, inverted), size, box, chance, pose, measured in zip(*columns, strict=True)
    ]


def distinct(matches: Iterable[Match]) -> list[Match]:
    """The best match for each instance, best first."""
    taken: dict[int, list[Box]] = {}
    kept = []
    for match in sorted(matches, key=_rank_match):
        box, others = match.box, taken.setdefault(match.picture, [])
        shares = (
            max(boxes.compute_fraction_inside(box, other), boxes.compute_fraction_inside(other, box))
            for other in others
        )
        if boxes.compute_area(box) and all(share < MAX_SHARE_INSIDE for share in shares):
            others.append(box)
            kept.append(match)
    return sorted(kept, key=lambda match: -match.log_odds)


def _rank_match(match: Match) -> tuple[bool, bool, bool, float]:
    """Among accepted matches, a whole logo replaces its main part, unless another part of it is missing."""
    is_accepted, is_part = match.confidence >= DEFAULT_CONFIDENCE, match.part is not None
    is_intact = not is_part and match.evidence["worst_part_resemblance"] > MIN_PART_RESEMBLANCE
    return not is_accepted, not (is_accepted and is_intact), not (is_accepted and is_part), -match.log_odds
