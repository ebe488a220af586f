"""Temporal alignment of a query with a stored frame sequence.

Two samples match in appearance if their signatures correlate. That alone accepts any two moments of one studio shot, so
their temporal differences over the next or the previous half second must correlate too. A static logo or caption
cancels in the difference.
"""

import copy
import functools

import numpy as np
from numpy.typing import NDArray

from smallobjdb.index.clips.matches import (
    MIN_PART_CONFIDENCE,
    MOTION_LAG_STEPS,
    STEP_SECONDS,
    SequenceMatch,
    measure_match,
)
from smallobjdb.index.clips.seeds import Seed
from smallobjdb.index.clips.sequences import FrameSequence, Integers, Times, read_sequence
from smallobjdb.index.clips.signatures import (
    MIN_CONTRAST,
    compute_quantisation_noise,
    compute_signatures,
    get_component_mask,
)
from smallobjdb.index.clips.spectra import Floats
from smallobjdb.index.clips.viewports import Viewport, expand_centre_crops
from smallobjdb.jit import inline, kernel
from smallobjdb.storage.snapshot import Snapshot

Offsets = tuple[float, float]
_Run = tuple[int, int, int, float]
"""The first and the end index of a range of stored samples, its diagonal and its score."""

_MIN_CORRELATION, _MIN_MOTION_AGREEMENT = 0.5, 0.4  # A sample below either threshold scores negative.
_SWITCH_COST = 0.4  # The penalty for starting a match, in seconds of perfect agreement.
_MIN_SCORE = 0.25  # Discard a match whose score, net of _SWITCH_COST, is lower.
_NOISE_FACTOR = 2.5  # A difference counts as motion above this multiple of the quantisation variance.
_RELATIVE_NOISE = 0.002  # Compression and scaling noise, as a fraction of a signature's energy.
_MAX_CORRELATION_TO_REFINE, _MIN_MOTION_TO_REFINE = 0.92, 0.4  # Refine the viewport only within both limits.
# The squared error of linear interpolation is about this fraction of the squared second difference.
_INTERPOLATION_ERROR_FRACTION, _MAX_INTERPOLATION_ERROR = 0.15, 0.5
_MAX_MOTION_ERROR = 0.04  # Caps the motion tolerance, so that two unrelated fast shots do not match.
_HALF_PENALTY_ERROR = 0.1  # At this interpolation error, the penalty for a mismatch is halved.
_MAX_DROPOUT_SECONDS = 2.0  # Merge matches at one offset that are separated by less than this.
_REFINEMENT_SAMPLE_COUNT = 12
_MAX_EXPANSIONS = 4
_PAL_SPEED_UP = 1.042  # 25 frames per second over 24 or 23.976
_MIN_SCORE_TO_RETIME = 1.0  # A shorter match drifts by less than one STEP.
_RETIMING_OFFSET_RADIUS = 0.6  # seconds
_MIN_RETIMING_GAIN, _MIN_RETIMING_RATIO = 0.1, 1.01  # Another speed must beat the score by both margins.


class SequenceQuery:
    """The frame sequence to search for, with its signatures cached by viewport."""

    def __init__(self, footage: FrameSequence) -> None:
        self.footage = footage
        self.time_scale, self._time_shift = 1.0, 0.0
        self._signatures = functools.lru_cache(16)(functools.partial(compute_signatures, footage.spectra))

    def scale_time(self, time_scale: float, anchor: float) -> SequenceQuery:
        """Return this query, which must be at its source speed, scaled in time about `anchor`."""
        retimed = copy.copy(self)
        retimed.time_scale, retimed._time_shift = time_scale, anchor * (1 - time_scale)
        retimed.footage = self.footage.transform_times(time_scale, retimed._time_shift)
        return retimed

    def from_source_time(self, times: Times) -> Times:
        return self.time_scale * times + self._time_shift

    def to_source_time(self, time: float) -> float:
        return (time - self._time_shift) / self.time_scale

    def interpolate_vectors(
        self, viewport: Viewport, component_mask: NDArray[np.bool_], blank_energy: float, start: float, end: float
    ) -> tuple[Floats, Floats]:
        """Return the unit vector at every `STEP_SECONDS` in [start, end), and its squared interpolation error."""
        times = self.footage.times
        positions = np.interp(np.arange(start, end, STEP_SECONDS), times, np.arange(len(times)))
        return _interpolate_vectors(
            np.ascontiguousarray(self._signatures(viewport)[:, component_mask]), positions, blank_energy
        )


@kernel
def _interpolate_vectors(values: Floats, positions: Times, blank_energy: float) -> tuple[Floats, Floats]:
    components = values.shape[1]
    vectors, interpolation_errors = (
        np.empty((len(positions), components + 1), np.float32),
        np.empty(len(positions), np.float32),
    )
    last = len(values) - 1
    for step in range(len(positions)):
        index, fraction = int(positions[step]), np.float32(positions[step] % 1)
        a, b, c, d = (
            values[max(index - 1, 0)],
            values[index],
            values[min(index + 1, last)],
            values[min(index + 2, last)],
        )
        vector, energy, curvature_before, curvature_after = (
            vectors[step],
            np.float32(blank_energy),
            np.float32(0),
            np.float32(0),
        )
        for k in range(components):
            vector[k] = b[k] + fraction * (c[k] - b[k])
            energy += vector[k] * vector[k]
            curvature_before += (a[k] - b[k] - b[k] + c[k]) ** 2
            curvature_after += (b[k] - c[k] - c[k] + d[k]) ** 2
        vector[components] = np.sqrt(blank_energy)
        vector *= np.float32(1) / np.sqrt(energy)
        interpolation_errors[step] = min(
            _INTERPOLATION_ERROR_FRACTION * float(min(curvature_before, curvature_after) / energy),
            _MAX_INTERPOLATION_ERROR,
        )
    return vectors, interpolation_errors


def normalise_signatures(values: Floats, blank_energy: float = MIN_CONTRAST**2) -> Floats:
    """Normalise `values` after appending a component of energy `blank_energy`, so that blank samples correlate."""
    padded = np.full((len(values), values.shape[1] + 1), blank_energy**0.5, np.float32)
    padded[:, :-1] = values
    return padded / np.sqrt(np.einsum("ij,ij->i", padded, padded))[:, None]


@inline
def _compute_motion_agreement(
    stored: Floats, query: Floats, i: int, j: int, other: int, shift: int, noise: float
) -> float | np.float32:
    """Return the similarity of the differences stored[i] - stored[other] and query[j] - query[j + shift]."""
    if shift == 0 or not 0 <= j + shift < len(query):
        return -1.0
    a, b, c, d = stored[i], stored[other], query[j], query[j + shift]
    product = energy = np.float32(0)
    for k in range(len(a)):
        stored_change, query_change = a[k] - b[k], c[k] - d[k]
        product += stored_change * query_change
        energy += stored_change * stored_change + query_change * query_change
    return (2 * product + noise) / (energy + noise)


@kernel
def _find_best_path(
    stored: Floats,
    query: Floats,
    interpolation_errors: Floats,
    steps: Integers,
    durations: Times,
    noise: Times,
    min_diagonal: int,
    max_diagonal: int,
) -> NDArray[np.float64]:
    """Return the highest-scoring segmentation of the stored samples into matches (the Viterbi algorithm).

    On diagonal k, stored sample i is paired with query sample steps[i] - k. Row i + 1 of the result holds the best
    total up to sample i, and the first sample and the diagonal of the match that ends there. The first sample is -1 if
    none does.
    """
    count = len(stored)
    best = np.zeros((count + 1, 3))
    totals, first_indices = (
        np.full(max_diagonal - min_diagonal + 1, -np.inf),
        np.zeros(max_diagonal - min_diagonal + 1, np.int64),
    )
    before = after = 0
    for i in range(count):
        while before + 1 < i and steps[i] - steps[before + 1] >= MOTION_LAG_STEPS:
            before += 1
        while after < count - 1 and steps[after] - steps[i] < MOTION_LAG_STEPS:
            after += 1
        best[i + 1, 0], best[i + 1, 1] = best[i, 0], -1
        for k in range(max(min_diagonal, steps[i] - len(query) + 1), min(max_diagonal, steps[i]) + 1):
            j, slot, correlation = steps[i] - k, k - min_diagonal, np.float32(0)
            for component in range(stored.shape[1]):
                correlation += stored[i, component] * query[j, component]
            score: float | np.float32 = (correlation - _MIN_CORRELATION) / (1 - _MIN_CORRELATION)
            if score > 0:
                tolerance = noise[i] + min(2 * interpolation_errors[j], _MAX_MOTION_ERROR)
                motion = max(
                    _compute_motion_agreement(stored, query, i, j, before, steps[before] - steps[i], tolerance),
                    _compute_motion_agreement(stored, query, i, j, after, steps[after] - steps[i], tolerance),
                )
                score = min(score, (motion - _MIN_MOTION_AGREEMENT) / (1 - _MIN_MOTION_AGREEMENT))
            if totals[slot] < best[i, 0] - _SWITCH_COST:
                totals[slot], first_indices[slot] = best[i, 0] - _SWITCH_COST, i
            if score < 0:
                score = max(score, -1.0) / (1 + interpolation_errors[j] / _HALF_PENALTY_ERROR)
            totals[slot] += durations[i] * score
            if totals[slot] > best[i + 1, 0]:
                best[i + 1, 0], best[i + 1, 1], best[i + 1, 2] = totals[slot], first_indices[slot], k
    return best


class SequenceComparison:
    """A query and a stored frame sequence, each cropped to one viewport, compared over a range of `offsets`."""

    def __init__(
        self,
        query: SequenceQuery,
        stored: FrameSequence,
        query_viewport: Viewport,
        viewport: Viewport,
        offsets: Offsets,
    ) -> None:
        self._offsets = offsets
        self.stored, self.query_viewport, self.viewport = stored, query_viewport, viewport
        self._component_mask = get_component_mask(viewport) & get_component_mask(query_viewport)
        variance = compute_quantisation_noise(viewport)[self._component_mask].sum() * np.square(stored.coarseness)
        variance += compute_quantisation_noise(query_viewport)[self._component_mask].sum() * np.mean(
            np.square(query.footage.coarseness)
        )
        self._blank_energy = MIN_CONTRAST**2 + 2 * float(np.max(variance, initial=0))
        self._stored_vectors = self._normalise_signatures(compute_signatures(stored.spectra, viewport))
        self._noise = (
            _NOISE_FACTOR * variance / self._blank_energy * self._stored_vectors[:, -1] ** 2.0 + _RELATIVE_NOISE
        )
        self._steps = np.rint((stored.times - stored.start) / STEP_SECONDS).astype(np.int64)
        self._durations = np.diff(stored.times, append=stored.end)
        self._set_query(query)

    def _set_query(self, query: SequenceQuery) -> None:
        start = max(query.footage.start, self.stored.start - self._offsets[1])
        end = min(query.footage.end, self.stored.end - self._offsets[0])
        self.query, self._first_offset = query, self.stored.start - start
        self._query_vectors, self._interpolation_errors = query.interpolate_vectors(
            self.query_viewport, self._component_mask, self._blank_energy, start, end
        )

    def _normalise_signatures(self, values: Floats) -> Floats:
        return normalise_signatures(values[:, self._component_mask], self._blank_energy)

    def _find_path(self, offsets: Offsets) -> NDArray[np.float64]:
        diagonals = (np.array(offsets) - self._first_offset) / STEP_SECONDS
        min_diagonal, max_diagonal = (
            diagonals.clip(-len(self._query_vectors), self._steps.max(initial=0)).astype(int).tolist()
        )
        noise = self._noise.astype(np.float64)
        return _find_best_path(
            self._stored_vectors,
            self._query_vectors,
            self._interpolation_errors,
            self._steps,
            self._durations,
            noise,
            min_diagonal,
            max_diagonal,
        )

    def select_speed(self, match: SequenceMatch) -> SequenceComparison:
        """Return this comparison, or one with the query at PAL or film speed if that explains `match` better."""
        offsets = match.offset - _RETIMING_OFFSET_RADIUS, match.offset + _RETIMING_OFFSET_RADIUS
        best, best_score = self, _MIN_RETIMING_RATIO * self._find_path(offsets)[-1, 0] + _MIN_RETIMING_GAIN
        for time_scale in (_PAL_SPEED_UP, 1 / _PAL_SPEED_UP):
            retimed = copy.copy(self)
            retimed._set_query(self.query.scale_time(time_scale, sum(self.get_span(match)) / 2 - match.offset))
            if (score := retimed._find_path(offsets)[-1, 0]) > best_score:
                best, best_score = retimed, score
        return best

    def to_query_time(self, match: SequenceMatch, time: float) -> float:
        """Return the time in the query, at its source speed, that `match` pairs with stored `time`."""
        return self.query.to_source_time(time - match.offset)

    def correlate_times(self, match: SequenceMatch, start: float, end: float) -> float:
        """Return the correlation between stored times `start` and `end`, on the side of `match` where it is lower."""
        if not self.stored.start <= end < self.stored.end:
            return 0.0
        samples = (np.searchsorted(self.stored.times, [start, end], "right") - 1).clip(0)
        steps = np.rint((np.array([start, end]) - self.stored.start - match.offset + self._first_offset) / STEP_SECONDS)
        pairs = self._stored_vectors[samples], self._query_vectors.take(steps.astype(np.int64), axis=0, mode="clip")
        return min(float(first @ second) for first, second in pairs)

    def find_matches(self) -> list[SequenceMatch]:
        """Return the matches in time order."""
        best = self._find_path(self._offsets)
        runs: list[_Run] = []
        end = len(best) - 1
        while end:
            total, first, diagonal = best[end, 0], int(best[end, 1]), int(best[end, 2])
            if first >= 0 and (score := float(total - best[first, 0])) >= _MIN_SCORE:
                if runs and self._is_resumed((first, end, diagonal, score), runs[-1]):
                    _, end, other, other_score = runs.pop()
                    diagonal, score = diagonal if score > other_score else other, score + other_score
                runs.append((first, end, diagonal, score))
            end = first if first >= 0 else end - 1
        return [self._measure_match(*run) for run in reversed(runs)]

    def _is_resumed(self, before: _Run, after: _Run) -> bool:
        """Return whether `after` resumes `before` following a dropout, such as a flash, a whip pan or a caption."""
        dropout = self.stored.times[after[0]] - self.stored.times[before[1] - 1]
        return bool(
            abs(after[2] - before[2]) <= MOTION_LAG_STEPS // 2
            and dropout < min(_MAX_DROPOUT_SECONDS, 2 * before[3], 2 * after[3])
        )

    def _measure_match(self, first: int, end: int, diagonal: int, score: float) -> SequenceMatch:
        steps, noise = self._steps[first:end], self._noise[first:end]
        positions = (steps - diagonal).clip(0, len(self._interpolation_errors) - 1)
        stored, query, interpolation_errors = (
            self._stored_vectors[first:end],
            self._query_vectors[positions],
            self._interpolation_errors[positions],
        )
        agreement = measure_match(stored, query, interpolation_errors, steps, self._durations[first:end], noise)
        offset = float(self._first_offset + diagonal * STEP_SECONDS)
        expected = float(
            np.average(noise + interpolation_errors, weights=1.001 - stored[:, -1] ** 2)
        )  # A blank sample is only noise, so it has almost no weight.
        return SequenceMatch(first, end, offset, score, *agreement, expected, stored.shape[1])

    def compute_correlation(self, start: float, end: float, offset: float) -> float | None:
        """Return the median correlation over stored times (start, end) at `offset`, or None without two pairs."""
        positions = self._steps - round((offset - self._first_offset) / STEP_SECONDS)
        mask = (
            (start < self.stored.times)
            & (self.stored.times < end)
            & (positions >= 0)
            & (positions < len(self._query_vectors))
        )
        products = self._stored_vectors[mask] * self._query_vectors[positions[mask]]
        return float(np.median(products.sum(axis=1))) if len(products) > 1 else None

    def refine_viewport(self, match: SequenceMatch) -> SequenceComparison:
        """Return a comparison whose stored viewport maximises the correlation over `match`, by coordinate descent."""
        samples = np.unique(np.linspace(match.first, match.end - 1, _REFINEMENT_SAMPLE_COUNT).astype(np.int64))
        spectra = self.stored.spectra[samples]
        positions = self._steps[samples] - round((match.offset - self._first_offset) / STEP_SECONDS)
        query = self._query_vectors.take(positions, axis=0, mode="clip")

        def score_viewport(edges: Viewport) -> float:
            return float(np.vdot(self._normalise_signatures(compute_signatures(spectra, edges)), query))

        best, size = (score_viewport(self.viewport), self.viewport), self.viewport[2] - self.viewport[0]
        for step_size in (0.04, 0.02, 0.01):
            for move in size * step_size * np.array([[1, 1, -1, -1], *np.eye(4)]):
                candidates = [tuple((best[1] + sign * move).tolist()) for sign in (1, -1)]
                best = max(best, *((score_viewport(edges), edges) for edges in candidates))
        return SequenceComparison(self.query, self.stored, self.query_viewport, best[1], self._offsets)

    def get_span(self, match: SequenceMatch) -> tuple[float, float]:
        """Return the start and end of `match` in stored time.

        Each is midway to the next sample outside the match, unless the query itself starts or ends within that
        interval.
        """
        times, query = self.stored.times, self.query.footage
        before = times[match.first - 1] if match.first else 2 * self.stored.start - times[0]
        after = times[match.end] if match.end < len(times) else 2 * self.stored.end - times[-1]
        start, end = max(query.start + match.offset, self.stored.start), min(query.end + match.offset, self.stored.end)
        return (
            float(start if start > before - 2 * STEP_SECONDS else (before + times[match.first]) / 2),
            float(end if end < after + 2 * STEP_SECONDS else (times[match.end - 1] + after) / 2),
        )


def align_seed(
    snapshot: Snapshot, query: SequenceQuery, seed: Seed, start: float, end: float, offsets: Offsets = (-np.inf, np.inf)
) -> tuple[SequenceComparison, list[SequenceMatch]]:
    """Return the matches in stored times [start, end) around `seed`, expanding it while a match touches an end."""
    stored, viewports = read_sequence(snapshot, seed.picture, start, end), (seed.query_viewport, seed.viewport)
    if len(stored.times) and not (
        stored.has_border(seed.time, seed.viewport)
        or query.footage.has_border(seed.time - seed.offset, seed.query_viewport)
    ):
        viewports = expand_centre_crops(*viewports)
    (query_viewport, viewport), is_refined, expansion_count = viewports, False, 0
    while True:
        comparison = SequenceComparison(query, stored, query_viewport, viewport, offsets)
        matches = comparison.find_matches()
        best = max(matches, key=lambda match: match.score, default=None)
        if (
            best
            and not is_refined
            and best.correlation < _MAX_CORRELATION_TO_REFINE
            and best.shared_motion > _MIN_MOTION_TO_REFINE
        ):
            comparison = comparison.refine_viewport(best)
            viewport, is_refined, matches = comparison.viewport, True, comparison.find_matches()
        if (
            best
            and query.time_scale == 1
            and best.score > _MIN_SCORE_TO_RETIME
            and best.confidence > MIN_PART_CONFIDENCE
        ):
            comparison = comparison.select_speed(best)
            if comparison.query is not query:
                query, matches = comparison.query, comparison.find_matches()
        accepted = [match for match in matches if match.confidence >= 0.5 or match.is_still]
        touches_start = bool(accepted) and stored.start == start and accepted[0].first <= 2
        touches_end = bool(accepted) and stored.end == end and accepted[-1].end >= len(stored.times) - 2
        if not (touches_start or touches_end) or expansion_count == _MAX_EXPANSIONS:
            return comparison, matches
        start, end, expansion_count = (
            start - touches_start * (end - start),
            end + touches_end * (end - start),
            expansion_count + 1,
        )
        stored = read_sequence(snapshot, seed.picture, start, end)
