"""Repeats: clustering of pairwise links into pieces of footage, each with all of its airings.

Two adverts that always air together are one repeat. They become two once each has aired without the other: one link
then ends at the cut between them and another starts there, and every link that crosses the cut is split. If only one
side of a cut has aired alone, it is a cut-down of the whole and splits nothing.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from smallobjdb.index.clips.links import (
    CUT_TOLERANCE_SECONDS,
    LINKS_SPACE,
    MIN_PART_SECONDS,
    SIDE,
    Links,
    find_continuations,
    gather_links,
)
from smallobjdb.index.clips.matches import STEP_SECONDS
from smallobjdb.index.clips.sequences import Integers, Times
from smallobjdb.index.clips.timelines import gather_timeline_rows
from smallobjdb.index.scenes.groups import find_components
from smallobjdb.shards.view import View
from smallobjdb.storage.filters import PictureFilter
from smallobjdb.storage.ids import get_base_id, get_shard_number

MIN_SECONDS = 3.0  # The default minimum length. Shorter repeats are mostly wipes and stings.
_MIN_AIRING_SECONDS = 2.0  # A shorter part of a longer repeat is a reused shot, not a cut-down.
_MAX_OVERRUN_SECONDS = 2.5  # A link that extends further past a cut is not an alignment error.
_MAX_DURATION_ERROR, _MAX_RELATIVE_DURATION_ERROR = 0.5, 0.05  # A 30-second advert may be measured as 29.6 seconds.
_MAX_PERIOD_ERROR = 0.15  # Links of one loop have offsets within this many seconds.
_ENDS, _STARTS, _AT_CUT = 1, 2, 4  # Flags of a boundary: footage ends there, footage starts there, a cut is visible.
_MIN_OVERLAP_SECONDS = 2.0  # Merge two spans that overlap by this much, or by half of the shorter.


@dataclass(frozen=True)
class RepeatAiring:
    recording: int
    """The timeline code. `start` and `end` are timeline times."""
    start: float
    end: float
    confidence: float
    pictures: NDArray[np.int64]
    """Full ids, in time order."""


@dataclass(frozen=True)
class RepeatedFootage:
    id: int
    airings: list[RepeatAiring]


@dataclass
class _LinkSpan:
    """A part of one side of a link, or the union of several that overlap."""

    recording: int
    start: float
    end: float
    confidence: float
    pictures: list[tuple[int, int]]
    """Inclusive id ranges that contain its pictures, and possibly others."""
    starts: list[tuple[float, bool]]
    """The start time of each of its links, and whether that is at a cut."""
    ends: list[tuple[float, bool]]

    def merge_span(self, other: _LinkSpan) -> None:
        self.end, self.confidence = max(self.end, other.end), max(self.confidence, other.confidence)
        self.pictures += other.pictures
        self.starts += other.starts
        self.ends += other.ends

    def trim_to_cuts(self) -> None:
        max_overrun = min(_MAX_OVERRUN_SECONDS, (self.end - self.start) / 3)
        self.start = -_find_final_cut(
            -self.start, [(-position, is_cut) for position, is_cut in self.starts], max_overrun
        )
        self.end = _find_final_cut(self.end, self.ends, max_overrun)


def _find_final_cut(end: float, ends: list[tuple[float, bool]], max_overrun: float) -> float:
    """Return the last cut within `max_overrun` of `end`, unless more links extend past it than end at such cuts."""
    cuts = [position for position, is_cut in ends if is_cut and end - max_overrun < position <= end]
    return (
        max(cuts)
        if cuts and sum(position > max(cuts) + CUT_TOLERANCE_SECONDS for position, _ in ends) <= len(cuts)
        else end
    )


def _select_reliable_links(links: Links) -> Links:
    """Return the links of confidence 0.5 or more, and the other links that add an airing to an existing repeat.

    A low-confidence link can neither create a repeat nor merge two.
    """
    is_reliable, sides = links["confidence"] >= 0.5, links["sides"]
    recordings, times = sides["recording"].ravel(), sides["times"].reshape(-1, 2)
    indices_by_recording = _group_indices(recordings)

    def is_covered(side: int) -> bool:
        indices = indices_by_recording[int(recordings[side])]
        overlap = np.minimum(times[indices, 1], times[side, 1]) - np.maximum(times[indices, 0], times[side, 0])
        return bool((is_reliable[indices // 2] & (2 * overlap > np.ptp(times[side]))).any())

    for link in np.argsort(-links["confidence"], kind="stable")[np.count_nonzero(is_reliable) :].tolist():
        is_reliable[link] = is_covered(2 * link) != is_covered(2 * link + 1)
    return links[is_reliable]


def _group_indices(recordings: NDArray[np.uint64]) -> dict[int, NDArray[np.int64]]:
    """Return the indices of each distinct code in `recordings`."""
    order = np.argsort(recordings, kind="stable")
    codes, first_indices = np.unique(recordings[order], return_index=True)
    return dict(zip(codes.tolist(), np.split(order, first_indices[1:]), strict=False))


def _find_interior_ends(links: Links) -> NDArray[np.bool_]:
    """Return (links, 2): whether the start and the end of each link lie inside longer footage.

    Two different cut-downs may share only one part, so a skip between any pair of recordings applies to all links.
    """
    sides, is_interior = links["sides"], np.zeros((len(links), 2), bool)
    for indices in _group_indices(sides["recording"][:, 0] * np.uint64(3) + sides["recording"][:, 1]).values():
        is_interior[indices] = find_continuations(links[indices], links[indices])
    times, indices_by_recording = sides["times"].reshape(-1, 2), _group_indices(sides["recording"].ravel()).values()
    resumes = np.zeros(len(times), bool)
    for indices in indices_by_recording:
        resumes[indices] = is_interior[indices // 2, 0] & _is_near(
            times[indices, 0], times[indices[is_interior[indices // 2, 1]], 1]
        )
    # If both sides resume together, it was a dropout and not a skip.
    skips = resumes & ~resumes[np.arange(len(times)) ^ 1]
    for indices in indices_by_recording:
        np.logical_or.at(is_interior, indices // 2, _is_near(times[indices], times[indices[skips[indices]], 0]))
    return is_interior


def _is_near(times: Times, others: Times) -> NDArray[np.bool_]:
    return np.asarray((abs(times[..., None] - others) < CUT_TOLERANCE_SECONDS).any(axis=-1))


@dataclass(frozen=True)
class _Loop:
    recording: int
    boundaries: Times
    """The start of each play, and the end of the last."""
    links: Links
    """The self-overlapping links that it was derived from."""

    def contains(self, sides: NDArray[np.void]) -> NDArray[np.bool_]:
        starts, ends = np.moveaxis(sides["times"], -1, 0)
        is_inside = (starts > self.boundaries[0] - CUT_TOLERANCE_SECONDS) & (
            ends < self.boundaries[-1] + CUT_TOLERANCE_SECONDS
        )
        return np.asarray(is_inside & (sides["recording"] == self.recording))

    def make_links(self) -> Links:
        """Return a link from each play to the previous one."""
        plays, sides = np.zeros(len(self.boundaries) - 1, SIDE), self.links["sides"].ravel()
        plays["recording"], plays["times"] = self.recording, list(itertools.pairwise(self.boundaries))
        for play in plays:
            pictures = sides["pictures"][
                (sides["times"][:, 0] < play["times"][1]) & (sides["times"][:, 1] > play["times"][0])
            ]
            play["pictures"] = pictures.min(), pictures.max()
        links = np.repeat(self.links[:1], len(plays) - 1)
        links["sides"], links["confidence"] = np.column_stack([plays[1:], plays[:-1]]), self.links["confidence"].max()
        return links


def _find_loops(links: Links) -> list[_Loop]:
    """A loop is a chain of links within one timeline that have one offset and together overlap their own source."""
    sides, loops = links["sides"], list[_Loop]()
    links = links[(sides["recording"][:, 0] == sides["recording"][:, 1]) & (links["confidence"] >= 0.5)]
    for recording, indices in _group_indices(links["sides"]["recording"][:, 0]).items():
        times, first_loop = links["sides"]["times"][indices], len(loops)
        offsets = (times[:, 0] - times[:, 1]).mean(axis=1)
        order = np.argsort(offsets, kind="stable")
        for group in np.split(order, np.flatnonzero(np.diff(offsets[order]) > _MAX_PERIOD_ERROR) + 1):
            group = group[np.argsort(times[group, 0, 0], kind="stable")]
            is_gap = times[group[1:], 0, 0] > np.maximum.accumulate(times[group[:-1], 0, 1]) + CUT_TOLERANCE_SECONDS
            for chain in np.split(group, np.flatnonzero(is_gap) + 1):
                start, end = times[chain].min(), times[chain].max()
                period = float(np.average(offsets[chain], weights=np.ptp(times[chain, 0], axis=1)))
                is_multiple = any(
                    start < loop.boundaries[-1] - 1 and loop.boundaries[0] + 1 < end for loop in loops[first_loop:]
                )
                if end - start > 2 * period + min(period / 2, MIN_PART_SECONDS) and not is_multiple:
                    count = (end - start) / period
                    # The loop most likely ends with a whole play if the period's own error allows it.
                    if abs(count - round(count)) * period < CUT_TOLERANCE_SECONDS + count * STEP_SECONDS / 8:
                        boundaries = np.linspace(start, end, round(count) + 1)
                    else:
                        boundaries = np.append(np.arange(start, end, period), end)
                    loops.append(_Loop(recording, boundaries, links[np.sort(indices[chain])]))
    return loops


def _remove_loop_links(links: Links, loops: list[_Loop]) -> Links:
    """Drop the links within each loop, and reduce a link from inside a loop to the one play that it covers best."""
    for loop in loops:
        links = links[~loop.contains(links["sides"]).all(axis=1)]
    times, is_in_loop = links["sides"]["times"], np.any([loop.contains(links["sides"]) for loop in loops], axis=0)
    for loop in loops:
        for link, side in np.argwhere(loop.contains(links["sides"])).tolist():
            clipped = loop.boundaries.clip(*times[link, side])
            play = int(np.diff(clipped).round(1).argmax())
            span = clipped[play : play + 2]
            # Two loops may start at different phases, so a side in a loop never changes its play to fit the other.
            if not is_in_loop[link, 1 - side]:
                times[link, 1 - side] = np.interp(span, times[link, side], times[link, 1 - side])
            times[link, side] = span
    return links


def _find_boundaries(links: Links) -> list[tuple[int, float, int]]:
    """Return the timeline, the time and the flags of each point at which the two sides of a link diverge."""
    sides = links["sides"]
    recordings, times = sides["recording"].ravel(), sides["times"].reshape(-1, 2)
    is_outer = (np.ptp(sides["times"], axis=2, keepdims=True) >= MIN_PART_SECONDS) & ~_find_interior_ends(links)[
        :, None
    ]
    is_outer[links["confidence"] < 0.5] = False
    indices_by_recording, boundaries = _group_indices(recordings), []

    def is_crossed(side: int, end: int) -> bool:
        return len(_find_crossing_sides(times, indices_by_recording[int(recordings[side])], times[side, end])) > 0

    for side, end in np.argwhere(is_outer.reshape(-1, 2)).tolist():
        flags = (_STARTS, _ENDS)[end] | _AT_CUT * int(sides["cuts"][side // 2, side % 2, end])
        # If both sides go on into different repeated footage, the shared part belongs to neither.
        if sides["cuts"][side // 2, :, end].any() and is_crossed(side, end) and is_crossed(side ^ 1, end):
            flags = _STARTS | _ENDS | _AT_CUT
        boundaries.append((int(recordings[side]), float(times[side, end]), flags))
    return boundaries


def _find_crossing_sides(times: Times, sides: Integers, time: float) -> Integers:
    """Return those of `sides` that extend at least `MIN_PART_SECONDS` to both sides of `time`."""
    return sides[(times[sides, 0] + MIN_PART_SECONDS <= time) & (time <= times[sides, 1] - MIN_PART_SECONDS)]


def _find_splits(links: Links, boundaries: list[tuple[int, float, int]]) -> list[list[float]]:
    """Propagate `boundaries` through the links, and return for each link the fractions of it that have every flag."""
    recordings, times = links["sides"]["recording"].ravel(), links["sides"]["times"].reshape(-1, 2)
    indices_by_recording, durations = _group_indices(recordings), np.ptp(times, axis=1).tolist()
    flags_by_fraction: list[dict[float, int]] = [{} for _ in links]
    queue = sorted(boundaries, key=lambda boundary: -boundary[2])  # A visible cut gives the most accurate time.
    for recording, time, flags in queue:  # The queue grows during the iteration.
        for side in _find_crossing_sides(times, indices_by_recording[recording], time).tolist():
            marks, fraction = flags_by_fraction[side // 2], (time - times[side, 0]) / durations[side]
            fraction = next(
                (other for other in marks if abs(other - fraction) * durations[side] <= CUT_TOLERANCE_SECONDS), fraction
            )
            if flags & ~marks.get(fraction, 0):
                marks[fraction] = marks.get(fraction, 0) | flags
                for index in (side, side ^ 1):
                    queue.append(
                        (int(recordings[index]), times[index, 0] + fraction * durations[index], marks[fraction])
                    )
    return [
        sorted(position for position, flags in marks.items() if flags == _ENDS | _STARTS | _AT_CUT)
        for marks in flags_by_fraction
    ]


def _split_links(links: Links) -> tuple[list[int], list[_LinkSpan]]:
    """Return an id for each part of each link, and the part's two spans. The first part keeps the id after a split."""
    loops = _find_loops(links)
    links = _remove_loop_links(links, loops)
    boundaries = _find_boundaries(links)
    boundaries += [
        (loop.recording, time, _ENDS | _STARTS | _AT_CUT) for loop in loops for time in loop.boundaries[1:-1]
    ]
    links = np.concatenate([links, *(loop.make_links() for loop in loops)])
    links, ids, spans = links[np.argsort(links["number"], kind="stable")], [], []
    columns = [links["sides"][name].tolist() for name in ("recording", "times", "pictures", "cuts")]
    for link, splits, *side_columns in zip(links, _find_splits(links, boundaries), *columns, strict=True):
        _, times, pictures, _ = side_columns
        for first, last in itertools.pairwise([0.0, *splits, 1.0]):
            offset = int(first * (times[0][1] - times[0][0]))
            ids.append(int(link["number"]) + offset + get_base_id(get_shard_number(pictures[0][0])))
            for recording, (start, end), id_range, cuts in zip(*side_columns, strict=True):
                span = recording, start + first * (end - start), start + last * (end - start)
                spans.append(
                    _LinkSpan(*span, float(link["confidence"]), [tuple(id_range)], [(start, cuts[0])], [(end, cuts[1])])
                )
    return ids, spans


def _label_repeats(pairs: Integers, seconds: Times, lengths: Times) -> Integers:
    """Return a repeat label for each airing of `lengths`, from the airing `pairs` and the `seconds` of each link part.

    Airings that share half of the longer are one repeat. A short repeat then merges into the single longer repeat that
    contains most of it, so that a shared end card or sting does not merge all the adverts that use it.
    """
    pairs, pair_indices = np.unique(np.sort(pairs, axis=1), axis=0, return_inverse=True)
    overlap, self_pairs = np.bincount(pair_indices.ravel(), seconds), np.arange(len(lengths)).repeat(2).reshape(-1, 2)
    pairs = np.take_along_axis(pairs, np.argsort(lengths[pairs], axis=1), axis=1)
    covers_shorter, covers_longer = (2 * overlap[:, None] >= lengths[pairs]).T
    equivalent_pairs = np.concatenate([self_pairs, pairs[covers_longer]])
    groups = find_components(equivalent_pairs)[1][pairs]
    contained = np.flatnonzero(covers_shorter & (groups[:, 0] != groups[:, 1]))
    contained = contained[np.argsort(-overlap[contained], kind="stable")]
    return find_components(
        np.concatenate([equivalent_pairs, pairs[contained[np.unique(groups[contained, 0], return_index=True)[1]]]])
    )[1]


def _cluster_links(links: Links) -> dict[int, list[_LinkSpan]]:
    """Return the airings of each repeat, removed ones included, by the id of the repeat's oldest link part."""
    ids, spans = _split_links(links)
    seconds = np.array([showing_span.end - showing_span.start for showing_span in spans[::2]])
    showings: list[_LinkSpan] = []
    showing_indices = np.empty(len(spans), np.int64)
    for index in sorted(range(len(spans)), key=lambda index: (spans[index].recording, spans[index].start)):
        span, last = spans[index], showings[-1] if showings else None
        shorter = min(span.end - span.start, last.end - last.start) if last else 0
        if last and last.recording == span.recording and last.end - span.start > min(_MIN_OVERLAP_SECONDS, shorter / 2):
            last.merge_span(span)
        else:
            showings.append(span)
        showing_indices[index] = len(showings) - 1
    for showing in showings:
        showing.trim_to_cuts()
    pairs = showing_indices.reshape(-1, 2)
    labels = _label_repeats(
        pairs, seconds, np.array([showing_span.end - showing_span.start for showing_span in showings])
    )
    internal_parts = np.flatnonzero(labels[pairs[:, 0]] == labels[pairs[:, 1]])[::-1]
    id_by_label = dict(
        zip(labels[pairs[internal_parts, 0]].tolist(), np.array(ids, np.int64)[internal_parts].tolist(), strict=True)
    )
    clusters = defaultdict(list)
    for label, showing in zip(labels.tolist(), showings, strict=True):
        if label in id_by_label:
            clusters[id_by_label[label]].append(showing)
    return {repeat_id: _merge_cut_downs(cluster_spans) for repeat_id, cluster_spans in sorted(clusters.items())}


def _merge_cut_downs(spans: list[_LinkSpan]) -> list[_LinkSpan]:
    """Merge adjacent `spans` into one cut-down airing if together they are no longer than the longest span."""
    longest, merged = max(span.end - span.start for span in spans), spans[:1]
    for span in spans[1:]:
        last = merged[-1]
        is_adjacent = span.recording == last.recording and span.start - last.end < 2 * CUT_TOLERANCE_SECONDS
        if is_adjacent and span.end - last.start < longest + CUT_TOLERANCE_SECONDS:
            last.merge_span(span)
        else:
            if span.recording == last.recording and span.start < last.end:  # Two airings cannot overlap.
                span.start = last.end = (span.start + last.end) / 2
            merged.append(span)
    return merged


def _resolve_span(view: View, span: _LinkSpan) -> RepeatAiring | None:
    ids = np.unique(np.concatenate([np.arange(min(ends), max(ends) + 1) for ends in span.pictures]))
    ids = ids[view.pictures.get_live_mask(ids)]
    rows = gather_timeline_rows(view, ids)
    order = np.argsort(rows["start"], kind="stable")
    ids, rows = ids[order], rows[order]
    is_inside = (rows["recording"] == span.recording) & (rows["end"] > span.start) & (rows["start"] < span.end)
    if not is_inside.any():
        return None
    start, end = max(span.start, rows["start"][is_inside].min()), min(span.end, rows["end"][is_inside].max())
    if end - start < min(2 * CUT_TOLERANCE_SECONDS, (span.end - span.start) / 2):
        return None
    # Assign a picture that spans the cut between two adverts to only one of them.
    is_mostly_inside = is_inside & (
        2 * (rows["end"].clip(max=end) - rows["start"].clip(start)) > rows["end"] - rows["start"]
    )
    pictures = ids[is_mostly_inside if is_mostly_inside.any() else is_inside]
    return RepeatAiring(int(rows["recording"][is_inside][0]), float(start), float(end), span.confidence, pictures)


def find_repeats(
    view: View, selection: PictureFilter | None = None, min_seconds: float = MIN_SECONDS
) -> list[RepeatedFootage]:
    """Return the repeats with at least two airings in `selection` that last `min_seconds`, within measurement error."""

    def compute_repeats() -> list[RepeatedFootage]:
        repeats = []
        for repeat_id, spans in _cluster_links(_select_reliable_links(gather_links(view))).items():
            min_duration = min(_MIN_AIRING_SECONDS, max(span.end - span.start for span in spans) / 2)
            showings = filter(None, (_resolve_span(view, span) for span in spans))
            repeats.append(
                RepeatedFootage(
                    repeat_id, [showing for showing in showings if showing.end - showing.start >= min_duration]
                )
            )
        return repeats

    def filter_showing(showing: RepeatAiring) -> RepeatAiring:
        return replace(showing, pictures=showing.pictures[view.match_pictures(showing.pictures, selection)])

    results, min_seconds = [], min_seconds - min(_MAX_DURATION_ERROR, _MAX_RELATIVE_DURATION_ERROR * min_seconds)
    for repeat in view.cache.get_or_compute(LINKS_SPACE, compute_repeats):
        showings = repeat.airings
        showings = (
            [airing for airing in map(filter_showing, showings) if len(airing.pictures)] if selection else showings
        )
        if sum(airing.end - airing.start >= min_seconds for airing in showings) > 1:
            results.append(RepeatedFootage(repeat.id, showings))
    return results
