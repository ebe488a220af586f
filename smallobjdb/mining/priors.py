"""Priors: the scores z0 that say how likely each feature is to lie on something that recurs."""

import functools
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from smallobjdb import boxes
from smallobjdb.boxes import Box, Pose
from smallobjdb.errors import UsageError
from smallobjdb.features import keypoint_format
from smallobjdb.features.keypoint_format import Features
from smallobjdb.index.graph import link_store
from smallobjdb.shards.shard_set import ShardSet
from smallobjdb.shards.view import View
from smallobjdb.storage.ids import get_shard_number

DEFAULT_PRIOR = "links"
PRIORS = {
    "links": "smallobjdb.mining.priors:LinkPrior",
    "paper": "smallobjdb.mining.paper.priors:Paper",
    "collisions": "smallobjdb.mining.paper.priors:Collisions",
    "dispersion": "smallobjdb.mining.paper.priors:Dispersion",
    "uniform": "smallobjdb.mining.priors:UniformPrior",
}
"""The import path of each prior's class, by name. Classes are imported on demand."""

CROSS_SOURCE_WEIGHT = 2.0  # Applied once for another recording and once for another channel.
STORY_SECONDS = 600.0  # A static screen region that persists longer than this is not a headline.
WINDOW_FEATURES = 32  # Enough features for a query, and about the number on a small logo.
MIN_WINDOW_SIDE = 16.0  # In working pixels. A narrower window has too few pixels to verify.


@dataclass(frozen=True, eq=False)
class PriorInput:
    """One picture's features, as passed to a prior."""

    view: View
    picture: int

    @functools.cached_property
    def features(self) -> Features:
        return self.view.load_features(self.picture)

    @functools.cached_property
    def _row(self) -> np.void:
        return self.view.pictures[self.picture]

    @functools.cached_property
    def _keypoints(self) -> NDArray[np.float32]:
        return keypoint_format.unpack_keypoints(self.features.keypoints)

    def __len__(self) -> int:
        return len(self.features)

    @property
    def size(self) -> tuple[int, int]:
        """Width and height, as displayed."""
        return int(self._row["width"]), int(self._row["height"])

    @property
    def zoom(self) -> float:
        """Working pixels to a displayed pixel."""
        return float(self._row["zoom"])

    @functools.cached_property
    def places(self) -> NDArray[np.float32]:
        """(n, 2) x and y in the picture as displayed."""
        return self._keypoints[:, :2] / self.zoom

    @property
    def scales(self) -> NDArray[np.float32]:
        """(n,) in displayed pixels."""
        return self._keypoints[:, keypoint_format.SCALE] / self.zoom

    def preview(self) -> NDArray[np.uint8]:
        """(height, width, 3) RGB pixels, usually fewer than `size`."""
        return self.view.read_rgb(self.picture)


class Prior:
    """Base class of priors. Its methods are called concurrently, each with the calling thread's view."""

    name = "custom"
    gain = 1.0
    """The approximate mass on an object relative to a uniform prior. It scales equation 4."""

    def prepare_index(self, shards: ShardSet) -> None:
        """Store any index that the scores need. Only `mine` calls this, so scoring must also work without it."""

    def prepare(self, view: View, pictures: NDArray[np.int64]) -> NDArray[np.int64]:
        """Get ready to score these pictures, and return those of them that may have any mass."""
        return pictures

    def compute_scores(self, prior_input: PriorInput) -> NDArray[np.floating]:
        """(n,) a score of 0 or more for each feature. It must be the same each time."""
        raise NotImplementedError

    def compute_window(self, prior_input: PriorInput, seed: int) -> Box:
        """Return the query window for the feature `seed`: by default, the square around its nearest neighbours."""
        distances = np.abs(prior_input.places - prior_input.places[seed]).max(axis=1)
        radius = float(np.sort(distances)[:WINDOW_FEATURES][-1])
        x, y = prior_input.places[seed].tolist()
        return boxes.pad_box((x, y, 0, 0), max(radius, MIN_WINDOW_SIDE / prior_input.zoom))


class UniformPrior(Prior):
    name = "uniform"

    def compute_scores(self, prior_input: PriorInput) -> NDArray[np.floating]:
        return np.ones(len(prior_input))


@dataclass(frozen=True)
class LinkTable:
    """Links as columns, in displayed pixels, less those that join two pictures of one scene."""

    pictures: NDArray[np.int64]
    partners: NDArray[np.int64]
    channels: NDArray[np.uint64]
    boxes: NDArray[np.float64]
    poses: Pose
    """From each picture to its partner."""
    scores: NDArray[np.float64]
    level: NDArray[np.bool_]
    """Whether it leads to the same row of the same channel's screen, at the same size."""
    sliding: NDArray[np.bool_]
    """Whether it also moves along that row, as the words of a ticker and the digits of a clock do."""
    lasting: NDArray[np.bool_]
    """Whether it links one screen position across more than STORY_SECONDS, as a channel logo does."""

    @staticmethod
    def from_links(view: View, links: link_store.Links) -> LinkTable:
        from smallobjdb.mining.copies import compute_copy_labels

        links = links[view.pictures.get_live_mask(links["partner"])]
        links = links[compute_copy_labels(view, links["partner"]) != compute_copy_labels(view, links["picture"])]
        source_rows, other = view.pictures[links["picture"]], view.pictures[links["partner"]]
        box, target, rotation = (links[name].astype(np.float64) for name in ("box", "target", "rotation"))
        (cos, sin), centre = rotation.T, box[:, :2] + box[:, 2:] / 2
        linear = np.array([[cos, -sin], [sin, cos]]).transpose(2, 0, 1)
        poses = np.dstack(
            [linear * source_rows["zoom"][:, None, None], target - np.einsum("nij,nj->ni", linear, centre)]
        )
        differs = [source_rows[column] != other[column] for column in ("channel", "recording")]
        shift = abs(target - centre)
        level = (shift[:, 1] < link_store.MAX_ROW_SHIFT) & (abs(cos - 1) + abs(sin) < link_store.MAX_ROW_DISTORTION)
        broadcast = ~differs[0] & ((source_rows["channel"] | source_rows["recording"]) != 0)
        level &= broadcast
        # A link between single glyphs has a rough pose, so it also slides if it stays in a row where another does.
        is_moving, bands = (
            shift[:, 0] > 2 * link_store.MAX_ROW_SHIFT,
            links["picture"] * 1024 + (centre[:, 1] // 8).astype(int),
        )
        in_row = np.isin(bands, (bands[level & is_moving, None] + (-1, 0, 1)).ravel()) & (shift[:, 1] < box[:, 3] / 4)
        level |= broadcast & in_row & is_moving
        return LinkTable(
            links["picture"],
            links["partner"],
            source_rows["channel"],
            box / source_rows["zoom"][:, None],
            poses / other["zoom"][:, None, None],
            links["score"] * CROSS_SOURCE_WEIGHT ** np.sum(differs, axis=0),
            level,
            level & is_moving,
            level & ~is_moving & (abs(source_rows["time"] - other["time"]) > STORY_SECONDS),
        )


def compute_link_window(row: np.void, box: NDArray[np.float64]) -> Box:
    """A link's box, widened to MIN_WINDOW_SIDE, within the picture that has this row."""
    size = np.maximum(box[2:], MIN_WINDOW_SIDE / row["zoom"])
    x, y, width, height = np.r_[box[:2] - (size - box[2:]) / 2, size].tolist()
    return boxes.clip_box((x, y, width, height), int(row["width"]), int(row["height"]))


class LinkPrior(Prior):
    """A feature scores as the best link whose box it lies in. A link that slides along a row scores nothing."""

    name = DEFAULT_PRIOR
    gain = 40.0

    def compute_scores(self, prior_input: PriorInput) -> NDArray[np.floating]:
        table = self._read_links(prior_input)
        return (
            self._compute_link_scores(table, prior_input.places).max(axis=1, initial=0)
            if len(table.scores)
            else np.zeros(len(prior_input))
        )

    def compute_window(self, prior_input: PriorInput, seed: int) -> Box:
        table = self._read_links(prior_input)
        best = self._compute_link_scores(table, prior_input.places[[seed]]).argmax()
        return compute_link_window(prior_input.view.pictures[prior_input.picture], table.boxes[best])

    def prepare(self, view: View, pictures: NDArray[np.int64]) -> NDArray[np.int64]:
        parts = view.scatter_by_shard(link_store.read_links, pictures, lambda indices: (pictures[indices],))
        return np.unique(np.concatenate([pictures[:0], *(links["picture"] for _, links in parts)]))

    @staticmethod
    def _read_links(prior_input: PriorInput) -> LinkTable:
        return LinkTable.from_links(
            prior_input.view,
            prior_input.view.call_shard(
                get_shard_number(prior_input.picture), link_store.read_links, np.array([prior_input.picture])
            ),
        )

    @staticmethod
    def _compute_link_scores(table: LinkTable, positions: NDArray[np.float32]) -> NDArray[np.float64]:
        """Return (positions, links): the link's score where its box contains the position, otherwise 0."""
        x, y = positions[:, :1] - table.boxes[:, 0], positions[:, 1:] - table.boxes[:, 1]
        inside = (x >= 0) & (x < table.boxes[:, 2]) & (y >= 0) & (y < table.boxes[:, 3])
        return np.asarray(inside * table.scores * ~table.sliding)


class _FunctionPrior(Prior):
    def __init__(self, function: Callable[[PriorInput], ArrayLike]) -> None:
        self._function = function

    def compute_scores(self, prior_input: PriorInput) -> NDArray[np.floating]:
        scores = np.asarray(self._function(prior_input), np.float64)
        if scores.shape != (len(prior_input),) or not (np.isfinite(scores) & (scores >= 0)).all():
            raise UsageError(
                f"A prior must give a finite score of 0 or more for each of the {len(prior_input)} features of picture "
                f"{prior_input.picture}."
            )
        return scores


PriorLike = str | Prior | Callable[[PriorInput], ArrayLike]


def resolve_prior(prior: PriorLike) -> Prior:
    if isinstance(prior, Prior):
        return prior
    if callable(prior):
        return _FunctionPrior(prior)
    if prior not in PRIORS:
        raise UsageError(f"There is no prior {prior!r}; choose from {', '.join(PRIORS)}.")
    return pkgutil.resolve_name(PRIORS[prior])()
