"""The tracker: from sure hits in video to the instances around them, on pixels alone.

`query`, `watch` and `mine` all use it, so they agree on where an appearance starts and ends. It has three moves:

1. Hold. Each hit is looked for at its own place in the frames before and after it, for as long as it is found there.
2. Scan. Where it has moved, nearby frames are scanned densely at about its size and slant. So is its own frame, since a
   sponsor's boards stand in rows.
3. Sweep. A place on the screen where a channel keeps showing the thing is checked in that channel's other frames.

Each place is verified and scored like any other candidate, and each new hit is tracked in its turn.
"""

import functools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from smallobjdb import boxes
from smallobjdb.boxes import Box
from smallobjdb.matching import parcels, screen_places
from smallobjdb.matching.confidence import MIN_SURE_LOG_ODDS
from smallobjdb.matching.evidence import Candidates, candidates_at, join, no_candidates
from smallobjdb.matching.frame_scanner import FrameScanner, Peak, Shape, shapes_of
from smallobjdb.matching.scope import Scope
from smallobjdb.matching.screen_places import MIN_STATIC_IOU, ScreenPlace
from smallobjdb.matching.template import Template
from smallobjdb.matching.verification import verify_here
from smallobjdb.shards.view import View
from smallobjdb.storage.ids import get_base_id, get_shard_number, to_local_id
from smallobjdb.storage.snapshot import Snapshot
from smallobjdb.threads import map_tasks
from smallobjdb.tracking.appearances import is_contiguous

MIN_SAME_IOU = 0.3  # of two boxes in one frame that are one instance
MAX_STRIDE = 64  # frames that are checked at once beyond the end of an appearance; the stride doubles up to this
MIN_KEPT_LOG_ODDS = -5.0  # a place that is less likely is not reported, even to those who ask for doubtful rows
FRAMES_AT_ONCE = 32  # that are worked on together, in the order of time, so that their pixels are decoded once

SCALE_STEPS = (-1, 0, 1)  # around a hit's own size
SCAN_REACH = 480, 120  # working pixels to either side of a hit, and above and below it
SCAN_CHECKS = 2  # the best peaks that are verified, for each frame of a batch

MAX_SWEEP_MISSES = 3  # for each hit at a usual place, after which its sweep is given up
MIN_OVERLAY_ODDS = 2  # hits for each miss at a usual place, for it to count as an overlay's
SWEEP_RUN = 8  # consecutive frames that a sweep takes together

_KNOWN = np.dtype(
    [("picture", "i8"), ("warp", "f4", (3, 3)), ("log_odds", "f4"), ("inverted", "?"), ("is_tracked", "?")]
)


@dataclass(frozen=True, kw_only=True)
class Effort:
    scan: bool = True
    """Without it, a thing that jumps between frames is not followed."""
    max_pictures: float = math.inf
    """Each shard stops once it has hits in this many."""


def track(view: View, template: Template, hits: Candidates, scope: Scope, effort: Effort) -> Candidates:
    """The new candidates that follow from sure hits. Hits marked `is_tracked` only say what is known already."""
    hits = hits[screen_places.screens(view.pictures[hits["picture"]])[:, 0] != 0]
    if not len(hits) or hits["is_tracked"].all():
        return no_candidates()
    places = screen_places.usual_places(template.grid, hits, view.pictures[hits["picture"]])
    known = hits[list(_KNOWN.names or ())].astype(_KNOWN)
    # A usual place is swept on every shard, and so each is named by an id even if it has no hit.
    shards = np.array(
        [get_base_id(shard) for shard in (view.shards if places else np.unique(get_shard_number(hits["picture"])))]
    )
    found = parcels.by_owner(
        view,
        _track_here,
        template,
        shards,
        lambda which: (
            known[get_shard_number(known["picture"]) == get_shard_number(shards[which[0]])],
            scope,
            places,
            effort,
        ),
    )
    return join(*(part for _, part in found))


def _track_here(
    snapshot: Snapshot,
    template: Template,
    known: NDArray[np.void],
    scope: Scope,
    places: list[ScreenPlace],
    effort: Effort,
) -> Candidates:
    hits = candidates_at(known["picture"], known["warp"])
    hits["log_odds"], hits["inverted"] = known["log_odds"], known["inverted"]
    tracker = _Tracker(snapshot, template, scope, effort)
    tracker.note(hits)
    tracker.follow(hits[~known["is_tracked"]])
    for place in places:
        tracker.sweep(place)
    return join(no_candidates(), *tracker.found)


class _Scan(NamedTuple):
    """What one frame is to be scanned for, and where."""

    shapes: list[Shape]
    window: Box
    log_odds: float
    """Of the best hit nearby."""


class _Tracker:
    def __init__(self, snapshot: Snapshot, template: Template, scope: Scope, effort: Effort) -> None:
        self._snapshot, self._template, self._effort = snapshot, template, effort
        self._allowed, self._scanner = scope.mask(snapshot), FrameScanner(snapshot, template)
        self._hits: dict[int, list[Box]] = {}
        self._next = functools.cache(functools.partial(_next_frame, snapshot, self._allowed))
        self.found: list[Candidates] = []

    @property
    def _has_enough(self) -> bool:
        return len(self._hits) >= self._effort.max_pictures

    def note(self, hits: Candidates) -> NDArray[np.bool_]:
        """Remember these hits, and return which of them are new."""
        new = np.zeros(len(hits), bool)
        for index, (picture, box) in enumerate(zip(hits["picture"].tolist(), self._boxes(hits), strict=True)):
            if not self._has(picture, box, MIN_SAME_IOU):
                self._hits.setdefault(picture, []).append(box)
                new[index] = True
        return new

    def follow(self, hits: Candidates) -> None:
        """Track hits that have been noted, and all that they lead to, in the order of time."""
        hits = hits[self._snapshot.pictures[hits["picture"]]["recording"] != 0]
        while len(hits) and not self._has_enough:
            pictures = np.unique(hits["picture"])
            now = hits["picture"] <= pictures[:FRAMES_AT_ONCE][-1]
            held = join(hits[now], self._hold(hits[now]))
            hits = join(hits[~now], self._scan(held)) if self._effort.scan else hits[~now]

    def sweep(self, place: ScreenPlace) -> None:
        """Check one place in a screen's frames, in a scattered order, for as long as enough of them show the thing."""
        own = (screen_places.screens(self._snapshot.rows.load_all()) == place.screen).all(axis=1)
        pictures, (box,) = np.flatnonzero(own & self._allowed), self._boxes(candidates_at([0], place.warp))
        scatter = (pictures // SWEEP_RUN * (math.sqrt(5) - 1) / 2) % 1
        misses, hits = 0, screen_places.MIN_FRAMES
        for some in _batches(pictures[np.argsort(scatter, kind="stable")] + self._snapshot.base):
            if misses > MAX_SWEEP_MISSES * hits or self._has_enough:
                return
            unknown = [picture for picture in some if not self._has(picture, box, MIN_SAME_IOU)]
            guesses, hits = candidates_at(unknown, place.warp, place.log_odds), hits + len(some) - len(unknown)
            guesses["is_overlay"] = hits > MIN_OVERLAY_ODDS * (misses + len(unknown))
            new = self._verified(guesses)
            misses, hits = misses + len(unknown) - len(new), hits + len(new)
            self.follow(new)

    def _hold(self, hits: Candidates) -> Candidates:
        """The new hits at about the same places in the frames that follow on, in both directions."""
        found, stride = [no_candidates()], 1
        ends, directions = join(hits, hits), np.repeat([1, -1], len(hits))
        while len(ends) and not self._has_enough:
            pictures, origins, lasts = list[int](), list[int](), dict[int, int]()
            own = zip(ends["picture"].tolist(), self._boxes(ends), directions.tolist(), strict=True)
            for index, (picture, box, direction) in enumerate(own):
                for _ in range(stride):
                    picture = self._next(picture, direction)
                    if picture is None or self._has(picture, box, MIN_SAME_IOU):
                        break
                    pictures.append(picture)
                    origins.append(index)
                    lasts[index] = len(pictures) - 1
            guesses = candidates_at(pictures, ends["warp"][origins], ends["log_odds"][origins])
            checked, new = self._verify(guesses)
            found.append(checked[new])
            # Go on from the last hit of each stretch. If that is not its end, the next frame is tried at its new pose.
            onward = dict(zip(np.array(origins)[new].tolist(), np.flatnonzero(new).tolist(), strict=True))
            ends, directions = checked[list(onward.values())], directions[list(onward)]
            stride = min(2 * stride, MAX_STRIDE) if all(lasts[index] == at for index, at in onward.items()) else 1
        return join(*found)

    def _scan(self, hits: Candidates) -> Candidates:
        """The new hits that a dense scan finds in the frames around these, at about their shapes."""
        leads, found, shapes = defaultdict(list), self._boxes(hits), shapes_of(hits)
        for index, origin in enumerate(hits["picture"].tolist()):
            for picture in self._frames_to_scan(origin, found[index]):
                leads[picture].append(index)
        zooms, odds = self._snapshot.pictures[hits["picture"]]["zoom"].tolist(), hits["log_odds"].tolist()
        jobs = {
            picture: _Scan(
                list(dict.fromkeys(shapes[index].scaled(steps) for index in own for steps in SCALE_STEPS)),
                _around([found[index] for index in own], SCAN_REACH, zooms[own[0]]),
                max(odds[index] for index in own),
            )
            for picture, own in leads.items()
        }
        return self._scanned_hits(jobs)

    def _frames_to_scan(self, origin: int, box: Box) -> list[int]:
        """Nothing is scanned for in the middle of a stretch in which a hit stays put."""
        around = (self._next(origin, direction) for direction in (1, -1))
        lost = [picture for picture in around if picture is not None and not self._has(picture, box, MIN_SAME_IOU)]
        return lost if self._has(origin - 1, box, MIN_STATIC_IOU) else [origin, *lost]

    def _scanned_hits(self, jobs: dict[int, _Scan]) -> Candidates:
        def scan(picture: int) -> list[Peak]:
            return self._scanner.scan(picture, jobs[picture].shapes, jobs[picture].window, self._hits.get(picture, ()))

        peaks = [peak for own in (map_tasks(scan, sorted(jobs)) if jobs else ()) for peak in own]
        peaks = sorted(peaks, key=lambda peak: -peak.merit)[: SCAN_CHECKS * len(jobs)]
        for peak in peaks:
            self._scanner.tried[peak.picture].append(peak.box)
        pictures, warps = [peak.picture for peak in peaks], np.reshape([peak.warp for peak in peaks], (-1, 3, 3))
        return self._verified(candidates_at(pictures, warps, [jobs[picture].log_odds for picture in pictures]))

    def _verify(self, guesses: Candidates) -> tuple[Candidates, NDArray[np.bool_]]:
        """The guesses as measured, and which of them are new hits."""
        checked = verify_here(self._snapshot, self._template, guesses)
        checked["is_tracked"], odds = True, checked["log_odds"]
        order = np.argsort(-odds, kind="stable")[: np.count_nonzero(odds > MIN_SURE_LOG_ODDS)]
        new = np.zeros(len(checked), bool)
        new[order] = self.note(checked[order])
        self.found.append(checked[new | ((odds > MIN_KEPT_LOG_ODDS) & (odds <= MIN_SURE_LOG_ODDS))])
        return checked, new

    def _verified(self, guesses: Candidates) -> Candidates:
        checked, new = self._verify(guesses)
        return checked[new]

    def _has(self, picture: int, box: Box, min_iou: float) -> bool:
        return any(boxes.compute_iou(box, other) >= min_iou for other in self._hits.get(picture, ()))

    def _boxes(self, hits: Candidates) -> list[Box]:
        return list(map(tuple, self._template.grid.compute_boxes(hits["warp"]).tolist()))


def _next_frame(snapshot: Snapshot, allowed: NDArray[np.bool_], picture: int, direction: int) -> int | None:
    """The frame straight after a picture in its recording, or with -1 before it, if there is one that may be read."""
    other = to_local_id(picture) + direction
    if not (0 <= other < len(allowed) and allowed[other]):
        return None
    rows = snapshot.rows.get_rows(np.array(sorted((to_local_id(picture), other))))
    return picture + direction if is_contiguous(rows[0], rows[1]) else None


def _batches(pictures: NDArray[np.int64]) -> list[list[int]]:
    return [pictures[start : start + FRAMES_AT_ONCE].tolist() for start in range(0, len(pictures), FRAMES_AT_ONCE)]


def _around(found: list[Box], reach: tuple[int, int], zoom: float) -> Box:
    """The box that holds the centres of these, and a reach in working pixels beyond them."""
    xs, ys = zip(*map(boxes.compute_centre, found), strict=True)
    across, down = reach[0] / zoom, reach[1] / zoom
    return min(xs) - across, min(ys) - down, max(xs) - min(xs) + 2 * across, max(ys) - min(ys) + 2 * down
