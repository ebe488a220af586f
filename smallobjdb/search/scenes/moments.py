"""Search for a picture among the video frames that are not keyframes.

Such a frame lies between two samples, and after pan compensation is closer to them than they are to each other. Where
that does not hold, as in a static shot, the keyframe's pixels are compared instead.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from smallobjdb.index.clips import table
from smallobjdb.index.clips.alignment import normalise_signatures
from smallobjdb.index.clips.samples import detect_viewports
from smallobjdb.index.clips.seeds import get_hit_times
from smallobjdb.index.clips.sequences import FrameSequence, get_selection_mask, read_sequence
from smallobjdb.index.clips.signatures import MIN_CONTRAST, compute_signatures, get_component_mask
from smallobjdb.index.clips.spectra import Floats, Spectra, compute_spectra
from smallobjdb.index.clips.timelines import read_timeline_rows
from smallobjdb.index.clips.viewports import (
    FULL_FRAME,
    Viewport,
    as_pose,
    get_shorter_side,
    select_bar_viewports,
    unpack_viewport,
)
from smallobjdb.index.minibof.candidates import CANDIDATE, SceneCandidates
from smallobjdb.media.keyframes import Thumbnail
from smallobjdb.pixels.decoding import read_grey
from smallobjdb.search.scenes.block_matching import compute_block_distances, render_band_pass
from smallobjdb.search.scenes.verification import QueryImage, compute_pose_log_odds
from smallobjdb.storage.filters import PictureFilter
from smallobjdb.storage.ids import to_local_id
from smallobjdb.storage.snapshot import Snapshot

_PROBE_OPTIONS = table.HashProbeOptions(flips=4, max_distance=36)
_PANS = np.array([(0, 0), *itertools.product(np.linspace(-0.12, 0.12, 13), np.linspace(-0.06, 0.06, 5))])
"""The candidate (x, y) translations from the nearest sample, as fractions of the frame."""
# Stop after this many consecutive hits are rejected. Until the first match, a long uniform shot may supply many more.
_MAX_FAILURES, _MAX_INITIAL_FAILURES = 12, 48
_MAX_TIE_RATIO = 1.25  # Samples whose distances differ by less than this factor are indistinguishable.
_WINDOW_SECONDS = 1.0  # on each side of a hit
_NOISE, _BLOCK_NOISE = 0.002, 0.02  # in squared distance between unit signatures, and between blocks
_MIN_SHOT_CORRELATION = 0.4  # A sample with a lower correlation to the query is in another shot.
_MAX_SAMPLE_GAP_SECONDS = 0.45  # Sparser samples are frame files or keyframes, and cannot be interpolated.
_MIN_LOG_ODDS = -2.0

WEIGHTS = np.array([-32.12, -2.9, 1.88, -4.77, 0.69, 4.97])
"""The weights of the logistic model over `Moment.evidence`, from `python -m training.fit_clips`."""


@dataclass(frozen=True)
class Moment:
    """A candidate position of the query in a recording. Distances are squared, and between unit signatures."""

    time: float
    """The time of the nearest sample."""
    pictures: set[int]
    """The pictures of the samples that it may lie between."""
    distance: float
    """The distance from the best-panned query to the line segment between two samples."""
    block_distances: tuple[float, float]
    """The result of `block_distances` against the nearest sample and its neighbours."""
    step: float
    """The median distance between consecutive samples nearby."""
    components: int
    """The signature length. A small viewport has few components, and so more false matches."""
    pose: NDArray[np.float64]
    is_dense: bool
    """Whether the nearby samples are within `_MAX_SAMPLE_GAP_SECONDS` of each other."""

    @property
    def is_between_samples(self) -> bool:
        return self.is_dense and self.distance + _NOISE < self.step

    @property
    def evidence(self) -> list[float]:
        distances = self.distance + _NOISE, self.step + _NOISE, *np.add(self.block_distances, _BLOCK_NOISE)
        return [1.0, *np.log([*distances, self.components]).tolist()]


def _find_nearest_moment(
    stored: FrameSequence, spectra: Spectra, panned: Floats, query_viewport: Viewport, viewport: Viewport
) -> Moment:
    component_mask = get_component_mask(viewport) & get_component_mask(query_viewport)
    samples, queries = (
        normalise_signatures(compute_signatures(stored.spectra, viewport)[:, component_mask]),
        normalise_signatures(panned[:, component_mask]),
    )
    steps = np.diff(samples, axis=0, append=samples[-1:])
    lengths, correlations, projections = (steps**2).sum(axis=1), queries @ samples.T, queries @ steps.T
    fractions = (projections / (lengths + 1e-9) + 0.5).clip(0, 1)
    distances = 2 - 2 * (correlations + fractions * projections) / np.sqrt(1 - fractions * (1 - fractions) * lengths)
    pan, segment = np.unravel_index(distances.argmin(), distances.shape)
    nearest, best = min(int(segment + (fractions[pan, segment] > 0.5)), len(samples) - 1), correlations.max(axis=0)
    neighbours = [index for index in (nearest - 1, nearest + 1) if 0 <= index < len(samples)]
    # In a static shot or a held frame, several consecutive samples fit equally well, and any of them may be the moment.
    run_labels = np.cumsum(np.diff(1 - best < _MAX_TIE_RATIO * (1 - best[nearest]) + _NOISE / 2, prepend=False))
    first, last = np.flatnonzero(run_labels == run_labels[nearest])[[0, -1]].tolist()
    is_exact = first == last and correlations[0, nearest] > 1 - _NOISE / 2
    is_dense = bool(neighbours) and bool(
        abs(stored.times[neighbours] - stored.times[nearest]).max() < _MAX_SAMPLE_GAP_SECONDS
    )
    includes_previous = bool(is_dense and first > 0 and not is_exact and best[first - 1] > _MIN_SHOT_CORRELATION)
    neighbour_spectra, sharpness = (
        stored.spectra[max(nearest - 1, 0) : nearest + 2],
        min(map(get_shorter_side, (query_viewport, viewport))),
    )
    return Moment(
        float(stored.times[nearest]),
        set(stored.pictures[first - includes_previous : last + 1].tolist()),
        max(float(distances[pan, segment]), 0),
        compute_block_distances(
            render_band_pass(spectra, query_viewport, sharpness, 2)[0],
            render_band_pass(neighbour_spectra, viewport, sharpness, 1),
        ),
        float(np.median(lengths[max(nearest - 2, 0) : nearest + 2])),
        int(component_mask.sum()),
        as_pose(query_viewport, viewport),
        is_dense,
    )


def iter_nearest_moments(snapshot: Snapshot, cells: Thumbnail, selection: PictureFilter | None) -> Iterator[Moment]:
    """Yield one moment for each cluster of hash hits for thumbnail `cells`, by ascending Hamming distance."""
    if not table.open_segments(snapshot):
        return
    spectra, query_viewports = (
        compute_spectra([cells]),
        [
            FULL_FRAME,
            *(unpack_viewport(encoded) for encoded in select_bar_viewports(detect_viewports([cells])) if encoded[2]),
        ],
    )
    panned_viewports = (
        np.array(viewport) + np.tile(_PANS * np.ptp(np.reshape(viewport, (2, 2)), axis=0), 2)
        for viewport in query_viewports
    )
    values = np.array(
        [[compute_signatures(spectra, tuple(edges))[0] for edges in pans.tolist()] for pans in panned_viewports]
    )
    if np.linalg.norm(values[0, 0]) < MIN_CONTRAST:
        return
    hits = table.lookup_hashes(snapshot, np.concatenate(values), _PROBE_OPTIONS)
    hits = hits[get_selection_mask(snapshot, hits.entries["picture"].astype(np.int64), selection)]
    hits = hits[np.argsort(hits.distances, kind="stable")]
    pictures, times = hits.entries["picture"].astype(np.int64), get_hit_times(snapshot, hits)
    recordings, is_pending = read_timeline_rows(snapshot, pictures)["recording"], np.ones(len(pictures), bool)
    is_full_frame = table.is_full_frame(hits.entries) & (hits.probes < len(_PANS))
    while is_pending.any():
        hit = int(is_pending.argmax())
        is_nearby = (recordings == recordings[hit]) & (abs(times - times[hit]) < _WINDOW_SECONDS / 2)
        is_pending &= ~(is_nearby & (is_full_frame[hit] | ~is_full_frame))
        stored = read_sequence(snapshot, int(pictures[hit]), times[hit] - _WINDOW_SECONDS, times[hit] + _WINDOW_SECONDS)
        if len(stored.times):
            viewport_index = hits.probes[hit] // len(_PANS)
            yield _find_nearest_moment(
                stored,
                spectra,
                values[viewport_index],
                query_viewports[viewport_index],
                unpack_viewport(hits.entries["viewport"][hit]),
            )


def find_moments(
    snapshot: Snapshot, cells: Thumbnail, images: list[QueryImage], selection: PictureFilter | None
) -> tuple[SceneCandidates, NDArray[np.float64]]:
    """Return the pictures whose spans contain a frame that matches thumbnail `cells`, and the log-odds of each."""
    best: dict[int, float] = {}
    failure_count, max_failures = 0, _MAX_INITIAL_FAILURES
    for moment in iter_nearest_moments(snapshot, cells, selection):
        log_odds, failure_count = float(WEIGHTS @ moment.evidence), failure_count + 1
        unconfirmed = [picture for picture in moment.pictures if best.get(picture, -np.inf) <= 0]
        if log_odds > _MIN_LOG_ODDS and unconfirmed and not moment.is_between_samples:
            pixel_log_odds = (
                compute_pose_log_odds(images[0], read_grey(snapshot, picture_id), moment.pose)
                for picture_id in moment.pictures
                if images
            )
            log_odds = min(log_odds, max(pixel_log_odds, default=-np.inf))
        if log_odds > _MIN_LOG_ODDS:
            best |= {picture: max(log_odds, best.get(picture, log_odds)) for picture in unconfirmed}
        if log_odds > 0:
            failure_count, max_failures = 0, _MAX_FAILURES
        elif failure_count == max_failures:
            break
    candidates = np.zeros(len(best), CANDIDATE)
    candidates["picture"] = list(best)
    selected = get_selection_mask(snapshot, to_local_id(candidates["picture"]), selection)
    return candidates[selected], np.array(list(best.values()))[selected]
