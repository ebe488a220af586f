"""Links between two airings of the same footage. Each ingest queries its new samples against the earlier ones.

A link holds only ids and times. It persists after its pictures are removed, so the other airings stay connected.
"""

import functools
import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from smallobjdb.index.clips import table
from smallobjdb.index.clips.alignment import SequenceComparison, SequenceQuery, align_seed, normalise_signatures
from smallobjdb.index.clips.loops import align_at_period
from smallobjdb.index.clips.matches import MIN_PART_CONFIDENCE, STEP_SECONDS, SequenceMatch, apply_duration_prior
from smallobjdb.index.clips.seeds import get_hit_times, make_stored_probes, vote_on_offsets
from smallobjdb.index.clips.sequences import FrameSequence, Probes, read_sequence
from smallobjdb.index.clips.signatures import MIN_CONTRAST, compute_signatures
from smallobjdb.index.clips.table import Entries, Hits
from smallobjdb.index.clips.timelines import gather_timeline_rows, read_timeline_rows
from smallobjdb.index.clips.verification import PixelCheck
from smallobjdb.index.clips.viewports import FULL_FRAME, Viewport, compute_area
from smallobjdb.index.protocol import LinkIndex
from smallobjdb.index.watermarks import JoinWatermark, PendingRange, Watermark
from smallobjdb.progress import Progress
from smallobjdb.shards.shard_set import ShardSet
from smallobjdb.shards.view import View
from smallobjdb.storage.ids import get_shard_number, to_local_id
from smallobjdb.storage.keyspace import pack_key
from smallobjdb.storage.snapshot import Snapshot, Transaction
from smallobjdb.threads import parallel_map

LINKS_SPACE = "clips.links"
WATERMARK = JoinWatermark("clips.marks")

SIDE = np.dtype(
    [
        ("recording", "<u8"),
        ("pictures", "<i8", 2),  # the first and the last
        ("times", "<f8", 2),  # the start and the end
        ("cuts", "?", 2),  # whether the airings diverge at each, at a cut in this recording
    ]
)
LINK = np.dtype([("number", "<i8"), ("confidence", "<f4"), ("sides", SIDE, 2)])
"""A link reserves one number per second, from `number` on, so that each part of it has a stable id."""
Links = NDArray[np.void]

CUT_TOLERANCE_SECONDS = 0.7  # Two link ends within this many seconds are at the same cut.
MIN_PART_SECONDS = 4.0  # The minimum length of an advert. No shorter part is split off.
_MIN_SECONDS = 1.0
_MIN_MOTION = 0.4  # Rejects a single cut between two static pictures, such as colour bars and a card.
_MIN_JOINING_CONFIDENCE, _MIN_JOINING_SECONDS = 0.15, 2.5  # For adding an airing to an existing repeat.
_PROBE_OPTIONS = table.HashProbeOptions(flips=2, max_distance=26, max_pages=1)
_MIN_VOTES = 0.9
_MAX_OFFSET_ERROR = 5.0  # In slow footage hashes stay similar for seconds, so a seed's offset is this uncertain.
_MIN_OFFSET_SECONDS = 3.0  # Samples of one recording at a smaller offset are similar because they are of one shot.
_MIN_AREA = 0.1  # Two viewports that both cover a smaller fraction of the frame usually contain a logo.
_LINKS_PER_SECOND = 2  # Link each second to about this many earlier airings.
_MAX_ATTEMPTS = 4  # The maximum number of alignments for each second.
_MAX_SEEDS = 1000  # per window
_MAX_SKIPPED_SECONDS = 30.0  # The maximum that a cut-down omits between two of its parts.
_WINDOW_PICTURES = 128  # The number of pictures in one batch of hash queries.
_MARGIN_SECONDS = 8.0  # Windows are padded by this much, so that the links of a long repeat overlap.
_COMMIT_PICTURES = 32 * _WINDOW_PICTURES
_CUT_COMPONENTS = 20  # Cuts are detected on the lowest frequencies, which motion changes least.
# A cut lowers the correlation of adjacent samples by _MIN_CUT + _MIN_CUT_RATIO times the neighbouring decrease.
_MIN_CUT, _MIN_CUT_RATIO = 0.1, 1.5
# Two airings diverge if their distance over _DIVERGENCE_SECONDS exceeds twice the match's plus _MIN_DIVERGENCE.
_DIVERGENCE_SECONDS, _MIN_DIVERGENCE = 2.5, 0.13
_MAX_DRIFT = 0.045  # seconds per second between a PAL copy and its film source
_MAX_CUT_ERROR = 0.25  # The maximum seconds between the end of a match and its cut.


class RepeatLinks(LinkIndex):
    name = "repeats"
    space, watermark = LINKS_SPACE, WATERMARK

    def update(self, shards: ShardSet, progress: Progress) -> None:
        def find_pending_links(view: View, pending: PendingRange) -> Links:
            return find_links(view, pending, max(view.map_shards(_read_next_number)))

        WATERMARK.join_pending(
            shards, _COMMIT_PICTURES, find_pending_links, _append_links, functools.partial(progress, "repeats")
        )

    def read(self, snapshot: Snapshot) -> Links:
        return _read_links(snapshot)


def _convert_picture_ids(snapshot: Snapshot, links: Links) -> Links:
    links = links.copy()
    links["sides"]["pictures"] = snapshot.convert_portable_ids(links["sides"]["pictures"])
    return links


def _read_links(snapshot: Snapshot) -> Links:
    values = b"".join(snapshot.require_value(LINKS_SPACE, name) for name in snapshot.iter_keys(LINKS_SPACE))
    return _convert_picture_ids(snapshot, np.frombuffer(values, LINK))


def _get_durations(links: Links) -> NDArray[np.float64]:
    return np.ptp(links["sides"]["times"][:, 0], axis=1)


def _count_reserved_numbers(links: Links) -> NDArray[np.int64]:
    return _get_durations(links).astype(np.int64) + 1


def _get_next_number(links: Links) -> int:
    return int((links["number"] + _count_reserved_numbers(links)).max(initial=1))


def _read_next_number(snapshot: Snapshot) -> int:
    last = max(snapshot.iter_keys(LINKS_SPACE), default=None)
    return 1 if last is None else _get_next_number(np.frombuffer(snapshot.require_value(LINKS_SPACE, last), LINK))


def _append_links(transaction: Transaction, links: Links, watermark: Watermark) -> None:
    WATERMARK.advance(transaction, watermark)
    if len(links):
        transaction.put(
            LINKS_SPACE, pack_key(int(links["number"][0])), _convert_picture_ids(transaction, links).tobytes()
        )


def gather_links(view: View) -> Links:
    """Return all links in timeline times, oldest first. Pictures past the watermark are linked here."""
    batches = view.map_shards(_read_links)
    for pending in WATERMARK.iter_pending(view, _COMMIT_PICTURES):
        batches.append(find_links(view, pending, max(map(_get_next_number, batches))))
    links = np.concatenate(batches)
    return _convert_to_timeline_times(view, links[np.argsort(links["number"], kind="stable")])


def find_links(view: View, pending: PendingRange, number: int) -> Links:
    """Return the links of the `pending` pictures, numbered from `number`."""
    entries = view.call_shard(pending.shard, table.read_picture_entries, pending.first, pending.end)
    batches = parallel_map(functools.partial(_link_window, view, pending), _iter_windows(view, pending, entries))
    links = np.concatenate([np.empty(0, LINK), *itertools.chain.from_iterable(batches)])
    reserved_counts = _count_reserved_numbers(links)
    links["number"] = number + reserved_counts.cumsum() - reserved_counts
    return links


def _iter_windows(view: View, pending: PendingRange, entries: Entries) -> Iterator[tuple[Entries, float, float]]:
    """Yield the hash entries, the start and the end of each gapless, non-blank window of the `pending` pictures."""
    ids = np.arange(pending.first, pending.end)
    rows = view.call_shard(pending.shard, read_timeline_rows, ids)
    breaks = (rows["recording"][1:] != rows["recording"][:-1]) | (abs(rows["start"][1:] - rows["end"][:-1]) > 0.5)
    for run_indices in np.split(np.arange(len(ids)), np.flatnonzero(breaks) + 1):
        for index in range(0, len(run_indices) if rows["recording"][run_indices[0]] else 0, _WINDOW_PICTURES):
            first, last = run_indices[index : index + _WINDOW_PICTURES][[0, -1]]
            window_entries = entries[slice(*np.searchsorted(entries["picture"], [ids[first], ids[last] + 1]))]
            if len(window_entries := window_entries[rows["alive"][window_entries["picture"] - pending.first]]):
                yield window_entries, float(rows["start"][first]), float(rows["end"][last])


def _link_window(view: View, pending: PendingRange, window: tuple[Entries, float, float]) -> list[Links]:
    entries, start, end = window
    limits = start - _MARGIN_SECONDS, end + _MARGIN_SECONDS
    footage = view.call_shard(pending.shard, read_sequence, int(entries["picture"][0]), *limits)
    if not len(footage.times):
        return []
    probes, verified = make_stored_probes(footage, entries), []
    for target in pending.targets:
        links, checks = view.call_shard(target, _find_shard_links, footage, probes, limits)
        if not view.settings.scenes_only:
            links = links[np.array([not check.is_mismatch(view.read_grey, view.read_grey) for check in checks], bool)]
        verified.append(_convert_to_file_times(view, links))
    return verified


def _convert_to_file_times(view: View, links: Links) -> Links:
    """Make each side relative to the file of its last picture, so that relabelling a recording does not affect it."""
    sides = links["sides"]
    pictures = sides["pictures"][..., 1]
    file_rows, timeline_rows = view.pictures[pictures], gather_timeline_rows(view, pictures.ravel()).reshape(-1, 2)
    sides["recording"] = file_rows["recording"]
    sides["times"] -= (timeline_rows["start"] - file_rows["start"])[..., None]
    return links


def _convert_to_timeline_times(view: View, links: Links) -> Links:
    """Invert `_convert_to_file_times`. A side in a file that has no linked picture left keeps its file times."""
    sides = links["sides"]
    pictures = np.unique(sides["pictures"])
    pictures = pictures[view.pictures.get_live_mask(pictures)]
    files, indices = np.unique(view.pictures[pictures]["recording"], return_index=True)
    rows, is_stored = gather_timeline_rows(view, pictures[indices]), np.isin(sides["recording"], files)
    file_indices = np.searchsorted(files, sides["recording"][is_stored])
    sides["recording"][is_stored] = rows["recording"][file_indices]
    sides["times"][is_stored] += (rows["start"] - view.pictures[pictures[indices]]["start"])[file_indices, None]
    return links


def _select_hits(snapshot: Snapshot, footage: FrameSequence, probes: Probes, hits: Hits) -> NDArray[np.bool_]:
    """Return which `hits` are on earlier footage and are explained by neither a logo nor a slowly changing shot."""
    pictures, samples = hits.entries["picture"].astype(np.int64), probes.sample_indices[hits.probes]
    rows, times = read_timeline_rows(snapshot, pictures), get_hit_times(snapshot, hits)
    areas = (
        np.array([compute_area(viewport) for viewport in probes.viewports])[hits.probes],
        table.compute_entry_areas(hits.entries),
    )
    is_same_timeline = rows["recording"] == footage.recording
    mask = (
        rows["alive"]
        & (np.maximum(*areas) > _MIN_AREA)
        & ~(is_same_timeline & (footage.times[samples] - times < _MIN_OFFSET_SECONDS))
    )
    if get_shard_number(int(footage.pictures[0])) == snapshot.shard:
        mask &= pictures + snapshot.base <= footage.pictures[samples]
    # A repeated sample is more similar to its earlier airing than to the sample midway between them.
    nearby_indices = np.flatnonzero(
        mask & is_same_timeline & (times >= footage.start) & ((areas[0] == 1) == (areas[1] == 1))
    )
    vectors = normalise_signatures(compute_signatures(footage.spectra, FULL_FRAME))
    later_samples, earlier_samples = (
        samples[nearby_indices],
        np.searchsorted(footage.times, times[nearby_indices] - 0.01),
    )
    mask[nearby_indices] = (
        vectors[later_samples] * (vectors[earlier_samples] - vectors[(later_samples + earlier_samples) // 2])
    ).sum(axis=1) > 0
    return mask


def _find_shard_links(
    snapshot: Snapshot, footage: FrameSequence, probes: Probes, limits: tuple[float, float]
) -> tuple[Links, list[PixelCheck]]:
    hits = table.lookup_hashes(snapshot, probes.values, _PROBE_OPTIONS)
    query, links, checks = SequenceQuery(footage), np.empty(0, LINK), []
    frame_times, first_samples = np.unique(footage.picture_starts, return_index=True)
    link_counts, attempt_counts = np.zeros((2, len(footage.times)))
    seeds = vote_on_offsets(snapshot, footage, probes, hits[_select_hits(snapshot, footage, probes, hits)], _MIN_VOTES)
    for seed in itertools.islice(seeds, _MAX_SEEDS):
        samples = np.searchsorted(footage.times, seed.query_times)
        if (
            (link_counts[samples] >= _LINKS_PER_SECOND) | (attempt_counts[samples] >= _MAX_ATTEMPTS)
        ).mean() > 0.8 or _is_linked(links, seed.recording, seed.time, seed.offset):
            continue
        first, last = seed.query_times.min(), seed.query_times.max()
        offsets = seed.offset - _MAX_OFFSET_ERROR, seed.offset + _MAX_OFFSET_ERROR
        if seed.recording == footage.recording:
            offsets = offsets[0], min(offsets[1], -_MIN_OFFSET_SECONDS)
        comparison, matches = align_seed(
            snapshot, query, seed, first + seed.offset - 4, last + seed.offset + 4, offsets
        )
        attempt_counts += (first <= footage.times) & (footage.times <= last)
        best = max(matches, key=lambda match: match.score, default=None)
        if best and best.confidence >= 0.5 and seed.recording == footage.recording and comparison.query is query:
            comparison, matches = align_at_period(comparison, best) or (comparison, matches)
        for match in matches:
            if match.confidence < MIN_PART_CONFIDENCE or match.steady_motion < _MIN_MOTION:
                continue
            is_duplicate = _is_linked(links, seed.recording, sum(comparison.get_span(match)) / 2, match.offset)
            if (
                not is_duplicate
                and not _is_simulcast(snapshot, comparison, match)
                and (sides := _make_sides(comparison, match, limits))
            ):
                start, end = sides[0][2]
                checks.append(PixelCheck.from_match(comparison, match, footage.pictures[first_samples], frame_times))
                confidence = apply_duration_prior(match.confidence, end - start)
                links = np.append(links, np.array([(0, confidence, sides)], LINK))
                link_counts += (start <= footage.times) & (footage.times < end) & (confidence >= 0.5)
    is_confident = links["confidence"] >= 0.5
    is_plausible = (links["confidence"] >= _MIN_JOINING_CONFIDENCE) & (_get_durations(links) >= _MIN_JOINING_SECONDS)
    is_retained = is_confident | is_plausible | find_continuations(links, links[is_confident]).any(axis=1)
    return links[is_retained], list(itertools.compress(checks, is_retained))


def _is_simulcast(snapshot: Snapshot, comparison: SequenceComparison, match: SequenceMatch) -> bool:
    """Return whether `match` pairs two services of one file at the same time, as when they share a video stream."""
    footage, picture = comparison.query.footage, int(comparison.stored.pictures[match.first])
    if abs(match.offset) > CUT_TOLERANCE_SECONDS or get_shard_number(int(footage.pictures[0])) != snapshot.shard:
        return False
    return bool(
        snapshot.rows.get_rows(to_local_id(picture))["source"]
        in snapshot.rows.get_rows(to_local_id(footage.pictures))["source"]
    )


def _is_linked(links: Links, recording: int, time: float, offset: float) -> bool:
    """Return whether a link of confidence 0.5 or more already covers stored `time` and query `time - offset`."""
    times, ends = links["sides"]["times"], np.array([time - offset, time])
    is_inside = ((times[..., 0] <= ends) & (ends <= times[..., 1])).all(axis=1)
    return bool((is_inside & (links["sides"]["recording"][:, 1] == recording) & (links["confidence"] >= 0.5)).any())


def find_continuations(links: Links, others: Links) -> NDArray[np.bool_]:
    """Return (links, 2): whether one of `others` directly precedes each link, and whether one directly follows it.

    The parts of a cut-down are adjacent in one recording, and in the same order with a gap in the other. After a
    dropout, the next link has the same offset and starts within `MIN_PART_SECONDS`.
    """
    a, b = links["sides"][:, None], others["sides"][None]
    is_adjacent = np.zeros((len(links), 2), bool)
    for end, (earlier, later) in enumerate(((b, a), (a, b))):
        gaps = later["times"][..., 0] - earlier["times"][..., 1]
        min_gap, max_gap = gaps.min(axis=2), gaps.max(axis=2)
        is_skip = (abs(min_gap) < CUT_TOLERANCE_SECONDS) & (max_gap < _MAX_SKIPPED_SECONDS)
        is_extension = (later["times"] - earlier["times"])[..., 0, end] > CUT_TOLERANCE_SECONDS
        is_continued = is_skip | (
            is_extension
            & (max_gap - min_gap < CUT_TOLERANCE_SECONDS / 2 + _MAX_DRIFT * abs(min_gap))
            & (max_gap < MIN_PART_SECONDS)
        )
        is_adjacent[:, end] = (is_continued & (a["recording"] == b["recording"]).all(axis=2)).any(axis=1)
    return is_adjacent


def _make_sides(
    comparison: SequenceComparison, match: SequenceMatch, limits: tuple[float, float]
) -> list[tuple] | None:
    """Return the query side and the stored side of `match` without blank ends, or None if under `_MIN_SECONDS` remain.

    A cut is recorded only where the two airings diverge, and not where the window's `limits` end the match.
    """
    stored, (start, end) = comparison.stored, comparison.get_span(match)
    values = compute_signatures(stored.spectra[match.first : match.end], comparison.viewport)
    nonblank_samples = match.first + np.flatnonzero(np.linalg.norm(values, axis=1) >= MIN_CONTRAST)
    if not len(nonblank_samples):
        return None
    start = (
        start
        if nonblank_samples[0] == match.first
        else stored.times[nonblank_samples[0] - 1 : nonblank_samples[0] + 1].mean()
    )
    end = (
        end
        if nonblank_samples[-1] == match.end - 1
        else stored.times[nonblank_samples[-1] : nonblank_samples[-1] + 2].mean()
    )
    if end - start < _MIN_SECONDS:
        return None
    query_footage, offset, cuts = comparison.query.footage, match.offset, np.zeros((2, 2), bool)
    for index, (time, outside) in enumerate(((start, start - _DIVERGENCE_SECONDS), (end, end + _DIVERGENCE_SECONDS))):
        outer_correlation = comparison.compute_correlation(min(time, outside), max(time, outside), offset)
        if (
            limits[0] + 1 < comparison.to_query_time(match, time) < limits[1] - 1
            and 1 - (outer_correlation or 0) > 2 * (1 - match.correlation) + _MIN_DIVERGENCE
        ):
            query_cut, stored_cut = (
                _find_cut(query_footage, comparison.query_viewport, time - offset),
                _find_cut(stored, comparison.viewport, time),
            )
            # A cut-down may end near an unrelated cut, so cuts on both sides must be simultaneous.
            if (
                not (query_cut and stored_cut)
                or max(query_cut[0], stored_cut[0]) < min(query_cut[1], stored_cut[1]) + STEP_SECONDS
            ):
                cuts[:, index] = bool(query_cut), bool(stored_cut)
    recording, pictures, _, _ = _make_side(query_footage, (start - offset, end - offset), cuts[0])
    query_span = comparison.to_query_time(match, start), comparison.to_query_time(match, end)
    return [(recording, pictures, query_span, cuts[0]), _make_side(stored, (start, end), cuts[1])]


def _make_side(footage: FrameSequence, span: tuple[float, float], cuts: NDArray[np.bool_]) -> tuple:
    samples = (np.searchsorted(footage.times, span, "right") - 1).clip(0)
    return footage.recording, footage.pictures[samples], span, cuts


def _find_cut(footage: FrameSequence, viewport: Viewport, time: float) -> tuple[float, float] | None:
    """Return the times, relative to `time`, of the samples around a nearby cut or blank frame, or None."""
    first, last = np.searchsorted(footage.times, [time - _MAX_CUT_ERROR, time + _MAX_CUT_ERROR]).tolist()
    if first < 2 or last + 2 > len(footage.times):
        return None
    values, times = (
        compute_signatures(footage.spectra[first - 2 : last + 2], viewport),
        footage.times[first - 2 : last + 2] - time,
    )
    if (np.linalg.norm(values[1:-1], axis=1) < MIN_CONTRAST).any():
        return times[1], times[-2]
    vectors = normalise_signatures(values[:, :_CUT_COMPONENTS])
    steps = 1 - (vectors[1:] * vectors[:-1]).sum(axis=1)
    index = 1 + int(steps[1:-1].argmax())
    motion = max(steps[index - 1], steps[index + 1])
    return (times[index], times[index + 1]) if steps[index] > _MIN_CUT + _MIN_CUT_RATIO * motion else None
