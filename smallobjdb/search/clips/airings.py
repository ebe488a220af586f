"""Search for every airing of a clip.

Seeds come from the hashes of its samples, and from MiniBOF on its keyframes, which also finds cropped or borderless
copies. The footage around each seed is aligned with the clip, and adjacent matches are merged into one airing.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from smallobjdb.boxes import Box
from smallobjdb.index.clips import table
from smallobjdb.index.clips.alignment import SequenceComparison, SequenceQuery, align_seed
from smallobjdb.index.clips.matches import MIN_PART_CONFIDENCE, SequenceMatch, apply_duration_prior
from smallobjdb.index.clips.seeds import Seed, vote_on_offsets
from smallobjdb.index.clips.sequences import Integers, get_selection_mask
from smallobjdb.index.clips.timelines import read_timeline_rows
from smallobjdb.index.clips.verification import PixelCheck
from smallobjdb.index.clips.viewports import (
    FULL_FRAME,
    Viewport,
    as_pose,
    compute_iou,
    intersect_viewports,
    make_portrait_crop,
    unpack_viewport,
)
from smallobjdb.index.minibof.bags import POSITION_STEPS
from smallobjdb.index.minibof.candidates import find_candidates
from smallobjdb.index.minibof.reader import ProbeOptions
from smallobjdb.pixels.decoding import read_grey
from smallobjdb.probability import to_probability
from smallobjdb.search.clips.clip import Clip
from smallobjdb.search.scenes.similar import SceneQuery, make_pixel_query
from smallobjdb.search.scenes.verification import compute_pose_log_odds
from smallobjdb.shards.view import View
from smallobjdb.storage.filters import PictureFilter
from smallobjdb.storage.ids import to_local_id
from smallobjdb.storage.snapshot import Snapshot

_PROBE_OPTIONS = table.HashProbeOptions(flips=3, max_distance=30)
_MIN_CHANGE = 4  # the minimum Hamming distance between consecutive probes
_MIN_VOTES = 0.3
_MAX_FAILURES = 16  # Stop a seed source after this many consecutive seeds yield no airing.
_SHORTLIST_SIZE, _MIN_MATCHES, _MIN_COVER = 64, 12, 0.5  # for MiniBOF
_MAX_SHEAR = 0.05  # Broadcasters scale and translate a picture, but do not rotate it.
_MARGIN_SECONDS = 3.0
_MAX_GAP_SECONDS = 1.2  # between the parts of one airing, in the recording
_MAX_REWIND_SECONDS = 0.6  # A larger backward jump in clip time starts a new airing.
_MAX_DURATION_ERROR = 0.15  # An airing that is within this many seconds of the clip's length is complete.
_MIN_STILL_FRACTION = 0.4  # A shorter static match is only a card or a set that also occurs in the clip.


@dataclass(frozen=True)
class AiringMatch:
    recording: int
    """The timeline code. `start` and `end` are timeline times."""
    start: float
    end: float
    clip_start: float
    clip_end: float
    share: float
    confidence: float
    pictures: NDArray[np.int64]
    """Full ids, in time order."""
    box: Box
    """The clip's bounding box in the displayed frame."""

    def is_continuation(self, before: AiringMatch) -> bool:
        is_compatible = self.recording == before.recording and min(self.confidence, before.confidence) >= 0.5
        return is_compatible and _is_continued(self.start - before.end, before.clip_end - self.clip_start)

    def merge_airing(self, after: AiringMatch) -> AiringMatch:
        fraction, pictures = min(self.share + after.share, 1.0), _deduplicate(np.append(self.pictures, after.pictures))
        return replace(self, end=after.end, clip_end=after.clip_end, share=fraction, pictures=pictures)

    def has_overlap(self, other: AiringMatch) -> bool:
        overlap = min(self.end, other.end) - max(self.start, other.start)
        return self.recording == other.recording and 2 * overlap > min(self.end - self.start, other.end - other.start)


@dataclass(frozen=True)
class _AiringPart:
    """A match, with its span in the recording."""

    match: SequenceMatch
    start: float
    end: float

    def is_continuation(self, before: _AiringPart) -> bool:
        rewind = (before.end - before.match.offset) - (self.start - self.match.offset)
        return _is_continued(self.start - before.end, rewind)


def _deduplicate(pictures: Integers) -> Integers:
    """Return each id once, in its original order. The parts of a recording may be stored out of time order."""
    return pictures[np.sort(np.unique(pictures, return_index=True)[1])]


def _is_continued(gap: float, rewind: float) -> bool:
    return gap < _MAX_GAP_SECONDS and rewind < _MAX_REWIND_SECONDS


def _group_parts(comparison: SequenceComparison, matches: list[SequenceMatch]) -> list[list[_AiringPart]]:
    """Return the parts of each airing. A low-confidence match forms its own group, so it extends no other."""
    groups: list[list[_AiringPart]] = []
    low_confidence_groups = []
    for match in matches:
        part = _AiringPart(match, *comparison.get_span(match))
        if match.confidence < MIN_PART_CONFIDENCE and not match.is_still:
            low_confidence_groups.append([part])
        elif groups and part.is_continuation(groups[-1][-1]):
            groups[-1].append(part)
        else:
            groups.append([part])
    return groups + low_confidence_groups


def find_airings(
    view: View,
    clip: Clip,
    selection: PictureFilter | None = None,
    first_pictures: Mapping[int, int] | None = None,
    min_confidence: float = 0.5,
) -> list[AiringMatch]:
    """Return each complete airing of `clip` that has a picture in `selection`.

    With `first_pictures`, that picture's local id must also be at least `first_pictures[shard]`.
    """
    keyframes = make_pixel_query(view, list(clip.keyframes))
    shard_results = view.map_shards(
        _search_shard, clip, keyframes, selection, dict(first_pictures or {}), min_confidence
    )
    airings: list[AiringMatch] = []
    for airing in sorted(
        itertools.chain.from_iterable(shard_results), key=lambda candidate: (candidate.recording, candidate.start)
    ):
        # The parts of one recording may be on several shards, each of which returns a part of the airing.
        if airings and airing.is_continuation(airings[-1]):
            airing = airings.pop().merge_airing(airing)
        airings.append(airing)
    return airings


def _search_shard(
    snapshot: Snapshot,
    clip: Clip,
    keyframes: SceneQuery,
    selection: PictureFilter | None,
    first_pictures: dict[int, int],
    min_confidence: float,
) -> list[AiringMatch]:
    def is_selected(pictures: Integers) -> NDArray[np.bool_]:
        return get_selection_mask(snapshot, pictures, selection) & (pictures >= first_pictures.get(snapshot.shard, 0))

    crops = make_portrait_crop(clip.keyframes.shape[2] / clip.keyframes.shape[1]) if len(clip.keyframes) else ()
    probes = clip.footage.make_probes(_MIN_CHANGE, map(unpack_viewport, crops))
    hits = table.lookup_hashes(snapshot, probes.values, _PROBE_OPTIONS)
    search = _AiringSearch(snapshot, clip, keyframes, min_confidence)
    search.align_seeds(
        vote_on_offsets(
            snapshot, clip.footage, probes, hits[is_selected(hits.entries["picture"].astype(np.int64))], _MIN_VOTES
        )
    )
    search.align_seeds(
        seed
        for seed in _iter_minibof_seeds(snapshot, clip, keyframes, selection)
        if is_selected(np.array([seed.picture]))[0]
    )
    return [
        airing
        for airings in search.airings_by_timeline.values()
        for airing in airings
        if is_selected(to_local_id(airing.pictures)).any()
    ]


def _iter_minibof_seeds(
    snapshot: Snapshot, clip: Clip, keyframes: SceneQuery, selection: PictureFilter | None
) -> Iterator[Seed]:
    if not len(keyframes.queries):
        return
    shortlist = find_candidates(snapshot, keyframes.queries[::2], _SHORTLIST_SIZE, ProbeOptions(), selection)
    is_upright = (shortlist["pose"][:, [0, 1], [0, 1]] > 0).all(axis=1)
    is_upright &= np.abs(shortlist["pose"][:, [0, 1], [1, 0]]).max(axis=1) < _MAX_SHEAR
    shortlist = shortlist[is_upright & (shortlist["matches"] >= _MIN_MATCHES) & (shortlist["cover"] >= _MIN_COVER)]
    for candidate in shortlist[np.argsort(-shortlist["cover"], kind="stable")]:
        picture, time = to_local_id(int(candidate["picture"])), clip.keyframe_times[candidate["query"], None]
        row = read_timeline_rows(snapshot, np.array([picture]))[0]
        scale, shift = candidate["pose"].diagonal(), candidate["pose"][:, 2] / POSITION_STEPS
        viewport = intersect_viewports(FULL_FRAME, (*shift.tolist(), *(shift + scale).tolist()))
        query_viewport = tuple(((np.reshape(viewport, (2, 2)) - shift) / scale).ravel().round(3).tolist())
        if row["recording"]:
            start = float(row["start"])
            yield Seed(int(row["recording"]), picture, start, start - time[0], query_viewport, viewport, time)


class _AiringSearch:
    """The search state of one shard: its airings and its searched ranges, by timeline."""

    def __init__(self, snapshot: Snapshot, clip: Clip, keyframes: SceneQuery, min_confidence: float) -> None:
        self._snapshot, self._clip, self._keyframes, self._min_confidence = snapshot, clip, keyframes, min_confidence
        self._query = SequenceQuery(clip.footage)
        self._searched: dict[int, list[tuple[float, float, Viewport, Viewport]]] = {}
        self.airings_by_timeline: dict[int, list[AiringMatch]] = {}

    def align_seeds(self, seeds: Iterable[Seed]) -> None:
        failure_count, footage = 0, self._clip.footage
        for seed in seeds:
            if self._is_searched(seed):
                continue
            start, end = seed.offset + footage.start - _MARGIN_SECONDS, seed.offset + footage.end + _MARGIN_SECONDS
            comparison, matches = align_seed(self._snapshot, self._query, seed, start, end)
            searched = comparison.stored.start, comparison.stored.end, seed.query_viewport, seed.viewport
            self._searched.setdefault(seed.recording, []).append(searched)
            failure_count += 1
            for parts in _group_parts(comparison, matches):
                airing = self._make_airing(comparison, parts)
                if (
                    airing.confidence >= self._min_confidence
                    and self._is_improvement(airing)
                    and not self._is_mismatch(comparison, parts)
                ):
                    airings = self.airings_by_timeline[airing.recording]
                    airings[:] = [*(other for other in airings if not other.has_overlap(airing)), airing]
                    failure_count *= airing.confidence < 0.5
            if failure_count == _MAX_FAILURES:
                return

    def _is_searched(self, seed: Seed) -> bool:
        return any(
            airing.confidence >= 0.5 and airing.start <= seed.time <= airing.end
            for airing in self.airings_by_timeline.get(seed.recording, ())
        ) or any(
            start + 1 < seed.time < end - 1
            and min(compute_iou(query_viewport, seed.query_viewport), compute_iou(viewport, seed.viewport)) > 0.9
            for start, end, query_viewport, viewport in self._searched.get(seed.recording, ())
        )

    def _is_improvement(self, airing: AiringMatch) -> bool:
        """Return whether `airing` explains more seconds, weighted by confidence, than the airings that it overlaps."""
        overlapping = [
            other for other in self.airings_by_timeline.setdefault(airing.recording, []) if other.has_overlap(airing)
        ]
        weights = [other.confidence * (other.end - other.start) for other in (airing, *overlapping)]
        return weights[0] > sum(weights[1:])

    def _is_mismatch(self, comparison: SequenceComparison, parts: list[_AiringPart]) -> bool:
        """Return whether the stored pixels contradict the best of `parts`."""
        if self._snapshot.settings.scenes_only:
            return False
        match, times = max(parts, key=lambda part: part.match.score).match, self._clip.keyframe_times
        check = PixelCheck.from_match(comparison, match, np.arange(len(times)), times)
        return check.is_mismatch(self._clip.keyframes.__getitem__, functools.partial(read_grey, self._snapshot))

    def _make_airing(self, comparison: SequenceComparison, parts: list[_AiringPart]) -> AiringMatch:
        first, last, stored = parts[0], parts[-1], comparison.stored
        seconds = sum(part.end - part.start for part in parts) / comparison.query.time_scale
        fraction = 1.0 if seconds > self._clip.seconds - _MAX_DURATION_ERROR else seconds / self._clip.seconds
        confidence = apply_duration_prior(
            max(part.match.confidence for part in parts), fraction * self._clip.seconds, self._clip.seconds
        )
        if confidence < 0.5 and first.match.is_still and fraction >= _MIN_STILL_FRACTION:
            confidence = self._compute_still_confidence(comparison, max(parts, key=lambda part: part.match.score).match)
        pictures = _deduplicate(stored.pictures[first.match.first : last.match.end])
        row, (left, top, right, bottom) = (
            self._snapshot.rows.get_rows(to_local_id(int(pictures[0]))),
            intersect_viewports(comparison.viewport, FULL_FRAME),
        )
        width, height = int(row["width"]), int(row["height"])
        return AiringMatch(
            stored.recording,
            first.start,
            last.end,
            max(comparison.to_query_time(first.match, first.start), self._clip.footage.start),
            min(comparison.to_query_time(last.match, last.end), self._clip.footage.end),
            fraction,
            confidence,
            pictures,
            (left * width, top * height, (right - left) * width, (bottom - top) * height),
        )

    def _compute_still_confidence(self, comparison: SequenceComparison, match: SequenceMatch) -> float:
        """Compare a clip keyframe with a stored picture, since thumbnails cannot separate two cards of one design."""
        if not self._keyframes.images:
            return 0.0
        stored, times = comparison.stored, comparison.query.from_source_time(self._clip.keyframe_times) + match.offset
        keyframe = int(np.abs(times - stored.times[match.first : match.end].mean()).argmin())
        sample = np.clip(np.searchsorted(stored.times, times[keyframe]), match.first, match.end - 1)
        grey, pose = (
            read_grey(self._snapshot, int(stored.pictures[sample])),
            as_pose(comparison.query_viewport, comparison.viewport),
        )
        return float(to_probability(np.array(compute_pose_log_odds(self._keyframes.images[keyframe], grey, pose))))
