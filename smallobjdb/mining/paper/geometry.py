"""Weak-geometry hashing, equations 12 to 19: matches with a similar pose in one picture vote together."""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from smallobjdb.errors import UsageError
from smallobjdb.features import keypoint_format
from smallobjdb.jit import kernel
from smallobjdb.mining.paper.collisions import COLLISIONS, FRAME, PICTURE, QUERY
from smallobjdb.mining.priors import PriorInput

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

ATTRIBUTES = ("angle", "scale", "x", "y")
MAX_OCTAVES = 4.0  # the change of scale that is standardised to 1: about the range over which features are found


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """The geometric settings, with the paper's values."""

    attributes: tuple[str, ...] = ATTRIBUTES
    """With none, all the matches to one picture vote together."""
    projections: int = 6
    """k'."""
    gamma: int = 4
    """Each projection runs from minus to plus 2 to this power."""
    histograms: int = 1
    """L'."""
    grid: bool = False
    """Quantise each attribute's axis instead of random projections, with the same total number of bits."""

    def __post_init__(self) -> None:
        if unknown := set(self.attributes) - set(ATTRIBUTES):
            raise UsageError(f"There is no attribute {unknown.pop()!r}; choose from {', '.join(ATTRIBUTES)}.")
        if min(self.projections, self.histograms) < 1 or not 0 <= self.gamma <= 16:
            raise UsageError(
                f"`projections` and `histograms` must be at least 1 and `gamma` from 0 to 16, got {self.projections}, "
                f"{self.histograms} and {self.gamma}."
            )

    @functools.cached_property
    def functions(self) -> Floats:
        """(L', k', 5) a and then b, both over w. Equation 15 makes w the 1-norm of a over 2 to the power gamma."""
        attribute_mask = np.isin(ATTRIBUTES, self.attributes)
        if self.grid:
            return np.eye(4, 5)[None, attribute_mask] * 2 ** (
                self.projections * self.gamma / max(int(attribute_mask.sum()), 1)
            )
        # One generator per histogram, so that a larger setting extends the functions of a smaller one.
        generators = [np.random.default_rng(histogram) for histogram in range(self.histograms)]
        functions = np.array(
            [
                [[*(rng.normal(size=4) * attribute_mask), rng.random()] for _ in range(self.projections)]
                for rng in generators
            ]
        )
        if attribute_mask.any():
            functions[..., :4] *= 2**self.gamma / np.abs(functions[..., :4]).sum(axis=2, keepdims=True)
        return functions


def compute_match_attributes(context: PriorInput, matches: Integers) -> Floats:
    """Equations 12 and 13: (m, 4), each from -1 to 1."""
    query_frames = keypoint_format.unpack_keypoints(context.features.keypoints)[matches[:, QUERY]]
    matched_frames = keypoint_format.unpack_keypoints(matches[:, FRAME].astype(np.uint64))
    deltas = np.empty((len(matches), 4))
    deltas[:, 0] = (
        (matched_frames[:, keypoint_format.ANGLE] - query_frames[:, keypoint_format.ANGLE]) / np.pi + 1
    ) % 2 - 1
    deltas[:, 1] = (
        np.log2(matched_frames[:, keypoint_format.SCALE] / query_frames[:, keypoint_format.SCALE]) / MAX_OCTAVES
    ).clip(-1, 1)
    deltas[:, 2:] = 2 * context.places[matches[:, QUERY]] / context.size - 1
    return deltas


@kernel
def accumulate_votes(matches: Integers, deltas: Floats, functions: Floats, feature_count: int) -> Floats:
    """Return z0 for each of a picture's `feature_count` features: equations 14 and 16 to 19."""
    table_size = 16
    while table_size < 2 * len(matches):
        table_size *= 2
    keys, totals = np.empty(table_size, np.int64), np.empty(table_size, np.int64)
    match_slots, scores = np.empty(len(matches), np.int64), np.zeros(feature_count)
    for histogram in range(len(functions)):
        totals[:] = 0
        for m in range(len(matches)):
            key = matches[m, PICTURE]  # 17, as a 64-bit digest of the picture and the code
            for function in range(functions.shape[1]):
                projection = functions[histogram, function, 4]
                for axis in range(4):
                    projection += functions[histogram, function, axis] * deltas[m, axis]
                key = key * 0x5851F42D4C957F2D + np.int64(np.floor(projection))  # 16
            slot = (key * 0x5851F42D4C957F2D >> 32) & table_size - 1
            while totals[slot] and keys[slot] != key:
                slot = (slot + 1) & table_size - 1
            keys[slot], match_slots[m] = key, slot
            totals[slot] += matches[m, COLLISIONS]  # 18
        for m in range(len(matches)):
            scores[matches[m, QUERY]] += totals[match_slots[m]]  # 19
    return scores
