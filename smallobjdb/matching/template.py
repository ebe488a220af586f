"""What a search compares places with: the region's own pixels, its exemplars, and its negative exemplars."""

import functools
from dataclasses import dataclass, field, fields, replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from smallobjdb.matching import colour, edge_fields, embedding, solver
from smallobjdb.matching.colour import Swatches
from smallobjdb.matching.edge_fields import BORDER, OUTSIDE, Doubles, EdgeFields, Floats
from smallobjdb.matching.grid import SamplingGrid
from smallobjdb.probability import to_probability

GIVEN_LOG_ODDS = 40.0  # of the region itself, and of an exemplar that the caller vouches for
SLIDE = 5  # cells by which `plainness` slides the region: further than a stroke is wide
MIN_RIVAL_DIFFERENCE = 0.15  # of the local energy, for a negative to differ from the thing at some place
MASK_MARGIN = 1  # cells around what is opaque that still count, so that its outline does


def _unit(rows: Floats) -> Floats:
    return np.asarray(rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-9), np.float32)


@dataclass(frozen=True, eq=False)
class Exemplars:
    """Instances that have been resampled onto a region's grid. Each takes about 2.5 kB."""

    greys: NDArray[np.uint8]
    """(n, cells) brightness, with 0 for a cell outside the picture."""
    swatches: Swatches
    log_odds: Doubles
    """How sure it is that each is what it is taken for."""

    @staticmethod
    def of(patches: Floats, swatches: Swatches, log_odds: Doubles | float = GIVEN_LOG_ODDS) -> Exemplars:
        greys = np.where(patches < 0, 0, np.rint(patches).clip(1, 255)).astype(np.uint8)
        return Exemplars(greys, swatches, np.full(len(greys), log_odds, np.float64))

    def __len__(self) -> int:
        return len(self.greys)

    def __getitem__(self, which: Any) -> Exemplars:
        return Exemplars(self.greys[which], self.swatches[which], self.log_odds[which])

    def __add__(self, other: Exemplars) -> Exemplars:
        return Exemplars(*(np.concatenate([getattr(self, f.name), getattr(other, f.name)]) for f in fields(self)))

    @property
    def patches(self) -> Floats:
        return np.where(self.greys, self.greys, np.float32(OUTSIDE))


@dataclass(frozen=True, eq=False)
class Template:
    """Only its fields are pickled. All that follows from them is worked out again where it is used."""

    grid: SamplingGrid
    positives: Exemplars
    """The region itself comes first."""
    side: float
    """The root of the region's area, in the pixels that it was cut from."""
    opacity: NDArray[np.uint8] | None = None
    """(cells,) for a region that is partly transparent."""
    subject: Template | None = None
    """The middle of a region that is most of a picture. It is judged apart from its surroundings."""
    negatives: tuple[Exemplars, ...] = ()
    """The views of each look-alike. A place that is more like one of these is not the thing."""
    sent: set[tuple[int, int]] = field(default_factory=set)
    """The shards and hashes of the exemplars that `parcels` has sent. The templates of one search share it."""

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)} | {"sent": set()}

    def with_exemplars(self, exemplars: Exemplars) -> Template:
        return replace(self, positives=self.positives + exemplars)

    def with_lookalike(self, views: Exemplars) -> Template:
        return replace(self, negatives=(*self.negatives, views))

    @functools.cached_property
    def window(self) -> Floats:
        """How much each cell counts. What is transparent does not count at all."""
        if self.opacity is None:
            return self.grid.window
        opaque = (self.opacity.reshape(-1, self.grid.stride) > 64).astype(np.float32)
        grown = cv2.dilate(opaque, np.ones((2 * MASK_MARGIN + 1,) * 2, np.uint8))
        return np.asarray(self.grid.window * cv2.blur(grown, (3, 3)).ravel(), np.float32)

    def describe(self, exemplars: Exemplars) -> EdgeFields:
        return self._upright(exemplars)[0]

    def _upright(self, exemplars: Exemplars) -> tuple[EdgeFields, NDArray[np.bool_]]:
        """Their fields, and which are negatives. The gradients of those are turned over to match the region's."""
        described = edge_fields.describe_patches(exemplars.patches, self.grid.stride, self.window)
        inverted = np.einsum("ij,j", described.signed, self._own.signed[0]) < 0
        described.signed[inverted] *= -1
        described.middle_signed[inverted] *= -1
        return described, inverted

    @functools.cached_property
    def _own(self) -> EdgeFields:
        return edge_fields.describe_patches(self.positives[:1].patches, self.grid.stride, self.window)

    @functools.cached_property
    def _described(self) -> tuple[EdgeFields, NDArray[np.bool_]]:
        return self._upright(self.positives) if len(self.positives) > 1 else (self._own, np.zeros(1, bool))

    @property
    def described(self) -> EdgeFields:
        """The fields of the positives."""
        return self._described[0]

    @functools.cached_property
    def consensus(self) -> EdgeFields:
        """One row: the mean fields of the positives. Their backgrounds cancel, and what they share stays."""
        if len(self.positives) == 1:
            return self.described
        return EdgeFields(*(_unit(self._shares[None] @ rows) for rows in self.described))

    @functools.cached_property
    def _shares(self) -> Floats:
        """How much each positive counts in the consensus: little, if it is doubtful."""
        return to_probability(self.positives.log_odds - 1).astype(np.float32)

    def embed(self, patches: Floats, inverted: NDArray[np.bool_]) -> Floats:
        return embedding.embed(patches, inverted, self.grid.stride, self._pooled_window)

    @functools.cached_property
    def _pooled_window(self) -> Floats:
        return embedding.pooled_window(self.window, self.grid.stride)

    @functools.cached_property
    def embedded(self) -> embedding.References:
        rows = self.embed(self.positives.patches, self._described[1])
        return embedding.References.of(rows, self.positives.log_odds, self._shares, self._pooled_window)

    @functools.cached_property
    def rivals(self) -> Floats:
        """(k, 2 * cells) signed gradients of the look-alikes, each the mean of its views.

        Wherever that mean is much like the consensus, it is replaced by it, so that only real differences count.
        """
        if not len(self.negatives):
            return self.consensus.signed[:0]
        own = self.consensus.signed[0]
        means = _unit(np.array([self.describe(views).signed.sum(axis=0) for views in self.negatives]))
        apart, energy = (
            cv2.blur(np.square(each).reshape(len(means), 2, -1).sum(axis=1).reshape(-1, self.grid.stride), (5, 5))
            for each in (means - own, np.hypot(means, own))
        )
        differing = (apart > MIN_RIVAL_DIFFERENCE * (energy + energy.mean())).reshape(len(means), -1)
        return _unit(np.where(np.tile(differing, 2), means, own))

    @functools.cached_property
    def aligner(self) -> tuple[Floats, Floats]:
        """The coarse and middle fields, and for each the linear map from a patch's to the homography that moves it."""
        grid, levels = self.grid, np.concatenate([self.consensus.coarse, self.consensus.middle])
        pooled = np.empty((3, len(self.window) // 4), np.float32)
        edge_fields.pool_cells(np.concatenate([self.window, *grid.cells]), grid.stride, pooled.ravel())
        solvers = np.zeros((len(levels), solver.TERMS, levels.shape[1]), np.float32)
        for level, own in zip(levels, solvers, strict=True):
            slopes, normal = solver.compute_jacobian(level, grid.stride // 2, *pooled)
            solver.accumulate_solver(np.asarray(np.linalg.inv(normal), np.float64), slopes, own)
        return levels, solvers

    def align(self, greys: list[NDArray[np.uint8]], warps: Doubles) -> Floats:
        """Move each warp, in place, to where it fits best in its picture, and return the (n, cells) patches."""
        return self.grid.sample_patches(greys, warps, self.window, *self.aligner)

    @functools.cached_property
    def plainness(self) -> float:
        """How like the region stays to itself when slid the best way: near 1 for stripes, and low for a logo."""
        fine, angles = self._own.fine[0], np.arange(12) * np.pi / 12
        shifts = abs(np.rint(SLIDE * np.sin(angles)) * self.grid.stride + np.rint(SLIDE * np.cos(angles))).astype(int)
        return float(max(edge_fields.dot(fine[shift:], fine[:-shift]) for shift in shifts.tolist()))

    @functools.cached_property
    def colour_weights(self) -> Floats:
        """How much each sample of a swatch counts."""
        inner = self.window.reshape(-1, self.grid.stride)[BORDER:-BORDER, BORDER:-BORDER]
        weights = cv2.resize(inner, colour.shape(self.grid), interpolation=cv2.INTER_AREA).ravel() ** 4
        return np.asarray(weights / (weights.sum() + 1e-9), np.float32)

    @functools.cached_property
    def hue_spread(self) -> float:
        return colour.hue_spread(self.positives.swatches[0], self.colour_weights)

    @functools.cached_property
    def colourfulness(self) -> float:
        """How well the positives' colours correlate with each other's: 0 for a thing that comes in any, or in grey."""
        alike = colour.correlations(self.positives.swatches, self.positives.swatches, self.colour_weights)
        return float((alike.sum() - alike.trace() + alike[0, 0] / 2) / (alike.size - len(alike) + 1))

    @functools.cached_property
    def mean_patch(self) -> Floats:
        """(rows, columns) the mean brightness of the positives, each brought to the same contrast and polarity."""
        weights = self.window * (self.positives.greys > 0)
        mass = weights.sum(axis=1, keepdims=True) + 1e-9
        centred = (self.positives.greys - (self.positives.greys * weights).sum(axis=1, keepdims=True) / mass) * (
            self.positives.greys > 0
        )
        centred /= np.sqrt((centred**2 * weights).sum(axis=1, keepdims=True) / mass) + 1
        mean = np.where(centred @ (centred[0] * self.window) < 0, -1, 1) @ centred / len(centred)
        return np.asarray(mean.reshape(-1, self.grid.stride)[BORDER:-BORDER, BORDER:-BORDER], np.float32)
