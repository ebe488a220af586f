"""Matches between a query and a stored frame sequence: their features and their confidence."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from smallobjdb.index.clips.sequences import Integers, Times
from smallobjdb.index.clips.spectra import Floats
from smallobjdb.jit import kernel
from smallobjdb.probability import to_probability

STEP_SECONDS = 0.04  # The resolution of time offsets, in seconds.
MOTION_LAG_STEPS = 10  # Motion is the difference between samples that are at least this many steps apart.
_TYPICAL_ERROR_FRACTION = 0.3  # Smooth motion has only this fraction of the estimated interpolation error.
# A sample's gain is log(motion energy / unshared motion energy). _CHANCE_GAIN is its value for unrelated footage, and
# _MAX_GAIN limits the influence of a few samples.
_CHANCE_GAIN, _MAX_GAIN = 0.15, 1.5
_MAX_SAMPLE_SECONDS = 0.6  # Caps the weight of a sparse sample, as in a migrated recording.
_MIN_STILL_CORRELATION, _MAX_STILL_RESIDUAL = 0.9, 1.25
_MIN_TYPICAL_SECONDS = 3.0  # Shorter airings are rare.
_MIN_CUT_ENERGY = 20  # The energy of a cut, as a multiple of the median change plus noise.

MIN_PART_CONFIDENCE = 0.05  # The threshold for a match that continues a high-confidence match.
WEIGHTS = np.array([-2.96, 4.64, 1.28, -2.42, 1.21, 0.67])
"""The weights of the logistic model over `SequenceMatch.evidence`, from `python -m training.fit_clips`."""


@dataclass(frozen=True)
class SequenceMatch:
    """Consecutive stored samples that match the query at one offset."""

    first: int
    end: int
    offset: float
    """Stored time minus query time."""
    score: float
    correlation: float
    """The median over its samples."""
    shared_motion: float
    """Approximately the seconds of correlated motion, less a penalty for uncorrelated motion."""
    steady_motion: float
    """`shared_motion` without its strongest cut."""
    excess: float
    """The median ratio of unshared motion energy to noise."""
    residual: float
    """The temporal variance of the difference between the two sides, over the noise. About 1 at most for a copy."""
    noise: float
    """The expected squared distance between two copies, from quantisation and interpolation."""
    components: int
    """The signature length. A small viewport has few components, and so more false matches."""

    @property
    def is_still(self) -> bool:
        """Whether the correlation is high and the difference in motion is within the noise."""
        return self.correlation > _MIN_STILL_CORRELATION and self.residual < _MAX_STILL_RESIDUAL

    @property
    def evidence(self) -> list[float]:
        measures = [
            0.1 + self.shared_motion,
            1 / (1.01 - self.correlation),
            0.3 + self.excess,
            self.noise,
            self.components,
        ]
        return [1.0, *map(math.log, measures)]

    @functools.cached_property
    def confidence(self) -> float:
        return float(to_probability(WEIGHTS @ self.evidence))


def apply_duration_prior(confidence: float, seconds: float, total_seconds: float = math.inf) -> float:
    """Return `confidence` with its odds scaled by the prior of a part of `seconds`, which is quadratic in a short
    length.
    """
    prior = min(seconds / min(total_seconds, _MIN_TYPICAL_SECONDS), 1) ** 2
    return prior * confidence / (prior * confidence + 1 - confidence)


@kernel
def measure_match(
    stored: Floats, query: Floats, interpolation_errors: Floats, steps: Integers, seconds: Times, noise: Times
) -> tuple[float, float, float, float, float]:
    """Return the `SequenceMatch` fields from `correlation` to `residual`, for paired (n, k) vectors."""
    count, length = stored.shape
    correlations, excesses, differences = np.zeros(count), np.zeros(count), np.zeros(length)
    motions, energies, variance, later = np.zeros(count), np.zeros(count), 0.0, 0
    for i in range(count):
        while later < count - 1 and steps[later] - steps[i] < MOTION_LAG_STEPS:
            later += 1
        energy = unshared = 0.0
        for k in range(length):
            stored_change, query_change = stored[later, k] - stored[i, k], query[later, k] - query[i, k]
            energy += stored_change * stored_change + query_change * query_change
            unshared += (stored_change - query_change) ** 2
            correlations[i] += stored[i, k] * query[i, k]
            differences[k] += stored[i, k] - query[i, k]
        variance += 2 - 2 * correlations[i]
        excesses[i] = unshared / (
            noise[i] + _TYPICAL_ERROR_FRACTION * (interpolation_errors[i] + interpolation_errors[later])
        )
        gain = min(np.log((energy + noise[i] / 4) / (unshared + noise[i] / 4)), _MAX_GAIN)
        visibility = 1 - max(stored[i, -1], stored[later, -1]) ** 2  # A fade to or from black is not motion.
        energies[i] = visibility * energy
        motions[i] = (
            min(seconds[i], _MAX_SAMPLE_SECONDS) * visibility * (gain - _CHANCE_GAIN * energy / (energy + noise[i]))
        )
    for k in range(length):
        variance -= differences[k] ** 2 / count
    sharpest, median_energy, cut = steps[energies.argmax()], np.median(energies), 0.0
    for i in range(count):
        cut += motions[i] * (
            abs(steps[i] - sharpest) < 3 * MOTION_LAG_STEPS
            and energies[i] > _MIN_CUT_ENERGY * (median_energy + noise[i])
        )
    return (
        np.median(correlations),
        max(motions.sum(), 0.0),
        motions.sum() - cut,
        np.median(excesses),
        2 * variance / noise.sum(),
    )
