"""Adaptive weighted sampling: draw features in proportion to the prior's mass, and zero the mass of visited regions.

Only a histogram of score levels is stored per picture. A draw selects a picture and a level, rescores the picture, and
is accepted with the fraction of those features that is unvisited. This rejection sampling is exact and needs no
per-feature memory.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from smallobjdb import boxes
from smallobjdb.boxes import Box
from smallobjdb.mining.priors import Prior, PriorInput
from smallobjdb.progress import Progress, ignore_progress
from smallobjdb.shards.view import View
from smallobjdb.threads import parallel_map

LEVELS_PER_OCTAVE = 4  # scores within about 20% of each other count as one value in equation 21
_NO_MASS = np.iinfo(np.int16).min
MAX_VISITED_FRACTION = 0.5  # A window that overlaps a visited box this much would repeat its result.
_CACHED_PICTURES = 1024  # Pictures whose unvisited features are cached.
_CANDIDATE = np.dtype(
    [("index", np.int32), ("x", np.float32), ("y", np.float32), ("score", float), ("level", np.int16)]
)
_MAX_REJECTIONS = 32  # Rejected draws before the cumulative masses are recomputed.


@dataclass(frozen=True)
class Probe:
    """A window around a sampled feature. `Archive.query` takes it as it is."""

    picture: int
    box: Box
    score: float
    """The feature's score under the prior."""


def quantise_scores(scores: NDArray[np.floating]) -> NDArray[np.int16]:
    levels = np.full(len(scores), _NO_MASS, np.int16)
    levels[scores > 0] = np.floor(LEVELS_PER_OCTAVE * np.log2(scores[scores > 0]))
    return levels


def compute_masses(levels: NDArray[np.int16], counts: NDArray[np.int64]) -> NDArray[np.float64]:
    """Equations 20 and 21: the mass of one feature in each group of `counts` features at one of `levels`.

    A level stands for a range of scores as wide as it is high, so its share goes with the square of its score.
    """
    distinct, level_indices = np.unique(levels, return_inverse=True)
    relative = np.exp2((distinct.astype(np.float64) - distinct.max(initial=_NO_MASS)) / LEVELS_PER_OCTAVE)
    return np.maximum(relative**2 / np.bincount(level_indices, counts, len(distinct)), np.finfo(float).tiny)[
        level_indices
    ]


class SeedSampler:
    """The sampler's state. `known` gives the boxes in a picture that its caller counts as visited."""

    def __init__(
        self,
        view: View,
        prior: Prior,
        pictures: NDArray[np.int64],
        seed: int,
        get_visited_boxes: Callable[[int], list[Box]] = lambda picture: [],
        progress: Progress = ignore_progress,
    ) -> None:
        self._prior, self._known, self._random = prior, get_visited_boxes, np.random.default_rng(seed)
        self._visited: dict[int, list[Box]] = defaultdict(list)
        self._feature_cache: dict[int, NDArray[np.void]] = {}
        pictures = prior.prepare(view, pictures[view.pictures[pictures]["features"] > 0])

        def compute_histogram(picture: int) -> NDArray[np.int64]:
            levels = quantise_scores(prior.compute_scores(PriorInput(view, picture)))
            distinct, counts = np.unique(levels[levels != _NO_MASS], return_counts=True)
            return np.array([np.full(len(counts), picture), distinct, counts], np.int64)

        histograms = [np.empty((3, 0), np.int64)]
        for histogram in parallel_map(compute_histogram, pictures.tolist()):
            progress("weighing the prior", len(histograms), len(pictures))
            histograms.append(histogram)
        self._pictures, levels, self._counts = np.concatenate(histograms, axis=1)
        self._levels = levels.astype(np.int16)
        self._masses = compute_masses(self._levels, self._counts)
        self._update_cumulative_masses()
        self._initial_mass = self._cumulative_masses[-1] if len(self._cumulative_masses) else 0.0

    @property
    def spent(self) -> float:
        """The fraction of the prior's mass that is known to be visited."""
        return 1 - float(self._counts @ self._masses / self._initial_mass) if self._initial_mass else 1.0

    def mark_visited(self, picture: int, box: Box) -> None:
        self._visited[picture].append(box)

    def draw_probe(self, view: View) -> Probe | None:
        """The next probe, whose window then counts as visited. None when no mass is left."""
        while self._counts.any():
            for _ in range(_MAX_REJECTIONS):
                group_index = int(
                    np.searchsorted(
                        self._cumulative_masses, self._random.random() * self._cumulative_masses[-1], side="right"
                    )
                )
                if (
                    group_index < len(self._counts)
                    and self._counts[group_index]
                    and (probe := self._try_draw(view, group_index))
                ):
                    self.mark_visited(probe.picture, probe.box)
                    return probe
            self._update_cumulative_masses()
        return None

    def _update_cumulative_masses(self) -> None:
        self._cumulative_masses, self._sampled_counts = np.cumsum(self._counts * self._masses), self._counts.copy()

    def _try_draw(self, view: View, group_index: int) -> Probe | None:
        picture = int(self._pictures[group_index])
        picture_groups = slice(*np.searchsorted(self._pictures, (picture, picture + 1)))
        if not view.pictures.get_live_mask([picture])[0]:
            self._counts[picture_groups] = 0
            return None
        prior_input = PriorInput(view, picture)
        visited = self._known(picture) + self._visited.get(picture, [])
        unvisited = self._get_unvisited_features(prior_input, visited)
        self._counts[picture_groups] = np.minimum(
            (unvisited["level"] == self._levels[picture_groups, None]).sum(axis=1), self._counts[picture_groups]
        )
        index = int(self._random.integers(self._sampled_counts[group_index]))
        if index >= self._counts[group_index]:
            return None
        seed, x, y, score, _ = unvisited[unvisited["level"] == self._levels[group_index]][index].tolist()
        self.mark_visited(picture, boxes.pad_box((x, y, 0, 0), 0.5))  # a prior's window need not contain its seed
        window = boxes.clip_box(self._prior.compute_window(prior_input, seed), *prior_input.size)
        if any(boxes.compute_fraction_inside(window, box) >= MAX_VISITED_FRACTION for box in visited):
            self.mark_visited(picture, window)
            return None
        return Probe(picture, window, score)

    def _get_unvisited_features(self, prior_input: PriorInput, visited: list[Box]) -> NDArray[np.void]:
        """Return a picture's features that still have mass, through an LRU cache."""
        unvisited = self._feature_cache.pop(prior_input.picture, None)
        if unvisited is None:
            scores = self._prior.compute_scores(prior_input)
            unvisited = np.rec.fromarrays(
                [np.arange(len(scores)), *prior_input.places.T, scores, quantise_scores(scores)], _CANDIDATE
            )
            unvisited = np.asarray(unvisited[unvisited["level"] != _NO_MASS])
        x, y, width, height = np.array(visited, np.float32).reshape(-1, 4, 1).swapaxes(0, 1)
        is_inside = (
            (unvisited["x"] >= x) & (unvisited["x"] < x + width) & (unvisited["y"] >= y) & (unvisited["y"] < y + height)
        )
        self._feature_cache[prior_input.picture] = unvisited = unvisited[~is_inside.any(axis=0)]
        if len(self._feature_cache) > _CACHED_PICTURES:
            del self._feature_cache[next(iter(self._feature_cache))]
        return unvisited
