"""The fitted scorers that make mining's decisions. `training/fit_mining.py` fits them and writes `scorers.npz`."""

import functools
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from smallobjdb.probability import to_probability

Floats = NDArray[np.float32]

WEIGHTS = Path(__file__).with_name("scorers.npz")
MAX_DEVIATIONS = 5


def standardise_evidence(evidence: ArrayLike, mean: Floats, deviation: Floats) -> Floats:
    standard = np.nan_to_num((np.atleast_2d(np.asarray(evidence, np.float32)) - mean) / deviation)
    return np.asarray(standard.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS), np.float32)


@dataclass(frozen=True)
class Scorer:
    """A perceptron with one hidden layer of rectified units, over standardised measurements."""

    mean: Floats
    """Of each measurement in the examples that it was fitted on. It replaces NaN."""
    deviation: Floats
    hidden: Floats
    hidden_bias: Floats
    output: Floats
    output_bias: Floats

    def __call__(self, evidence: ArrayLike) -> Floats:
        """(n, measurements) -> (n, outputs)."""
        standard = standardise_evidence(evidence, self.mean, self.deviation)
        return np.maximum(standard @ self.hidden + self.hidden_bias, 0) @ self.output + self.output_bias

    def compute_probabilities(self, evidence: ArrayLike) -> Floats:
        """Convert each output from log-odds to a probability."""
        return to_probability(self(evidence))

    def compute_contributions(self, evidence: ArrayLike, output: int = 0) -> Floats:
        """For one row of evidence: how much lower an output would be if each measurement in turn had its mean."""
        row = np.asarray(evidence, np.float32)
        return self(row)[0, output] - self(np.where(np.eye(len(row), dtype=bool), self.mean, row))[:, output]


@functools.cache
def load_scorer(name: str) -> Scorer:
    """One of `extent`, `kind`, `membership` and `merging`."""
    with np.load(WEIGHTS) as arrays:
        return Scorer(*(arrays[f"{name}.{field.name}"].astype(np.float32) for field in fields(Scorer)))
