"""One search in progress: the candidates that have been verified so far, and the template that they are judged by."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from smallobjdb import boxes
from smallobjdb.matching import confidence, tracking
from smallobjdb.matching.confidence import MIN_SURE_LOG_ODDS
from smallobjdb.matching.evidence import Candidates, candidates_at, join, no_candidates
from smallobjdb.matching.scope import Scope
from smallobjdb.matching.template import Template
from smallobjdb.matching.verification import MAX_CHANCE_INLIERS, MAX_WRONG_SIMILARITY, verify
from smallobjdb.search.regions.framings import Framings
from smallobjdb.search.regions.index_lookup import look_up_regions
from smallobjdb.search.regions.query_features import QueryFeatures
from smallobjdb.search.regions.retrieval import Retrieval, neighbours_for, propose
from smallobjdb.shards.view import View
from smallobjdb.tracking.appearances import label_appearances

FIRST_BATCH = 32  # proposals of a look-up that are verified in any case
TAIL, MIN_PROMISING = 24, 1  # verification goes on down the list while the last TAIL hold this many that may be hits
DOUBTFUL_TAIL = 48  # the same for a user who asks for rows that are less likely than not
MIN_PROMISING_LOG_ODDS = -1.0
MAX_BATCH = 256
MAX_NEIGHBOURS = 800
MAX_STATIC_SHIFT = 8.0  # displayed pixels: proposals this close in one run of frames are most likely the same thing
MIN_REVISED_LOG_ODDS = -3.5  # a less likely candidate is not measured again when the template improves
MIN_SAME_IOU = 0.6  # of two candidates in one picture that are one place
# How many votes a candidate gets by chance is the geometric mean over the best BEST_WRONG wrong candidates. The mean is
# drawn towards a usual number of votes, which counts as USUAL_WEIGHT further candidates.
BEST_WRONG, USUAL_CHANCE_VOTES, USUAL_WEIGHT = 24, 7.4, 3


@dataclass(frozen=True)
class Limits:
    """A search stops once it has sure hits in this many appearances, or in this many pictures."""

    appearances: float
    pictures: float


class SearchState:
    def __init__(self, view: View, template: Template, scope: Scope, limits: Limits, probes: int) -> None:
        self.view, self.template, self.scope, self.limits, self._probes = view, template, scope, limits, probes
        self.tail = TAIL
        self.found: Candidates = no_candidates()
        self.unfinished: list[QueryFeatures] = []
        """Features whose look-up was cut short by the limits."""
        self._chance_votes = (
            0.0  # in the first look-up. A later one meets the same clutter, even if it sees less of it.
        )

    @property
    def sure(self) -> NDArray[np.bool_]:
        return self.found["log_odds"] > MIN_SURE_LOG_ODDS

    @property
    def satisfied(self) -> bool:
        pictures, limits = np.unique(self.found["picture"][self.sure]), self.limits
        if len(pictures) < min(limits.appearances, limits.pictures):
            return False
        return (
            len(pictures) >= limits.pictures
            or label_appearances(self.view.pictures[pictures])[-1] >= limits.appearances
        )

    def retrieve(self, features: QueryFeatures, *, of_context: bool = False) -> None:
        """Look features up, and again without the hits for as long as those fill the lists of neighbours.

        Features `of_context` lie around the thing. They say where to look, but are no evidence that it is there.
        """
        k = neighbours_for(self.view, features)
        while not self.satisfied:
            sure = self.found["picture"][self.sure]
            proposed = propose(
                self.view, Retrieval(features, self.template.grid, k, self._probes, self.scope.without(sure))
            )
            if of_context:
                proposed["votes"] = proposed["inliers"] = proposed["crowding"] = 0
            self._verify_best(proposed)
            if np.count_nonzero(self.sure) - len(sure) < k / 2 and not self.satisfied:
                return
            k = min(2 * k, MAX_NEIGHBOURS)
        if not of_context:
            self.unfinished.append(features)

    def retrieve_regions(self, framings: Framings, *, expand: bool) -> None:
        """Verify the region index's proposals, and look again without the hits for as long as those fill a lookup."""
        scope = self.scope
        while not self.satisfied:
            proposals, hits = look_up_regions(self.view, framings, scope, expand=expand), self.found[self.sure]
            candidates = candidates_at(proposals.pictures, self.template.grid.convert_poses(proposals.poses))
            candidates["region_similarity"] = proposals.similarities
            combined = join(hits, candidates)
            is_new = boxes.suppress_overlaps(
                combined["picture"], self.template.grid.compute_boxes(combined["warp"]), MIN_SAME_IOU
            )
            candidates = candidates[is_new[len(hits) :]]
            self._raise_priors(candidates)
            self._verify_best(candidates)
            if not proposals.is_truncated or (np.count_nonzero(self.sure) == len(hits) and scope is not self.scope):
                return
            scope = self.scope.without(self.found["picture"][self.sure])

    def track(self, *, scan: bool) -> None:
        sure = self.sure
        effort = tracking.Effort(scan=scan, max_pictures=self.limits.pictures)
        new = tracking.track(self.view, self.template, self.found[sure], self.scope, effort)
        self.found["is_tracked"] |= sure
        new["is_tracked"] = new["log_odds"] > MIN_SURE_LOG_ODDS
        self.add(new)

    def revise(self, template: Template, *, everything: bool) -> None:
        """Take a better template, and measure the doubtful candidates again, or the sure ones too."""
        self.template, odds = template, self.found["log_odds"]
        again = (odds > MIN_REVISED_LOG_ODDS) & ~self.found["is_exemplar"] & (everything | ~self.sure)
        self.found[again] = verify(self.view, template, self.found[again])

    def _verify_best(self, proposed: Candidates) -> None:
        """Verify proposals in order while that pays. Of those that repeat one another, one goes ahead of the rest."""
        families = _families(self.view, proposed)
        waiting, size = np.flatnonzero(families == np.arange(len(proposed))), max(FIRST_BATCH, self.tail)
        wrong: list[float] = []
        proposed["chance_votes"] = least = self._chance_votes or USUAL_CHANCE_VOTES
        while len(waiting) and not self.satisfied:
            chosen, waiting = waiting[:size], waiting[size:]
            checked = verify(self.view, self.template, proposed[chosen])
            unlike = checked["similarity"] < MAX_WRONG_SIMILARITY
            wrong += checked["votes"][unlike & (checked["votes"] > 0)].tolist()
            logs = np.log([*wrong[:BEST_WRONG], *[least] * USUAL_WEIGHT])
            checked["chance_votes"] = proposed["chance_votes"] = max(np.exp(logs.mean()), self._chance_votes)
            checked["log_odds"] = confidence.log_odds(checked)
            promising = checked["log_odds"] > MIN_PROMISING_LOG_ODDS
            repeats = np.isin(families, chosen[promising | (checked["inliers"] > MAX_CHANCE_INLIERS)])
            repeats[chosen] = False
            self.add(join(checked, verify(self.view, self.template, proposed[repeats])))
            if np.count_nonzero(promising[-self.tail :]) < MIN_PROMISING:
                break
            size = min(2 * size, MAX_BATCH) if promising.mean() > 0.75 else self.tail
        if len(proposed) and not self._chance_votes:
            self._chance_votes = float(proposed["chance_votes"][0])

    def add(self, new: Candidates) -> None:
        """Keep only the best candidate for each place. An exemplar stays, whatever its odds."""
        found = join(self.found, new)
        order = np.lexsort((-found["log_odds"], ~found["is_exemplar"]))
        kept = boxes.suppress_overlaps(
            found["picture"][order], self.template.grid.compute_boxes(found["warp"][order]), MIN_SAME_IOU
        )
        self.found = found[order[kept]]
        self._raise_priors(self.found)

    def _raise_priors(self, candidates: Candidates) -> None:
        """A recording that has an accepted hit is likely to show the object again, so its other candidates gain."""
        hits = self.found[self.sure]
        hit_recordings, recordings = (self.view.pictures[rows["picture"]]["recording"] for rows in (hits, candidates))
        for recording in np.unique(hit_recordings[hit_recordings != 0]):
            is_raised = (
                (recordings == recording) & np.isnan(candidates["neighbour_log_odds"]) & ~candidates["is_exemplar"]
            )
            if is_raised.any():
                candidates["neighbour_log_odds"][is_raised] = hits["log_odds"][hit_recordings == recording].max()
                candidates["log_odds"][is_raised] = confidence.log_odds(candidates[is_raised])


def _families(view: View, candidates: Candidates) -> NDArray[np.int64]:
    """For each candidate, the first that has about its pose in the same run of frames. A photo is a run of its own."""
    runs = candidates["picture"] - view.pictures[candidates["picture"]]["offset"]
    if (runs == candidates["picture"]).all():
        return np.arange(len(runs))
    warps = candidates["warp"]
    keys = np.column_stack([runs, warps[:, :2, 2] // MAX_STATIC_SHIFT, np.rint(warps[:, :2, 0] * 4)]).astype(np.int64)
    _, first, family = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    return first[family]
