"""Conversion of log-odds to probabilities."""

import numpy as np
from numpy.typing import NDArray


def to_probability[F: np.floating](log_odds: NDArray[F]) -> NDArray[F]:
    """The logistic sigmoid, in a form that cannot overflow."""
    return np.exp(-np.logaddexp(0, -log_odds))
