"""From features to bags of words."""

from importlib import resources

import numpy as np
from numpy.typing import NDArray

from smallobjdb.features import keypoint_format
from smallobjdb.features.keypoint_format import SIGNATURE_WORDS, Features
from smallobjdb.features.model import Model
from smallobjdb.features.rmmh import hash_descriptors
from smallobjdb.index.ivf.layout import LANES
from smallobjdb.index.ivf.quantiser import CoarseQuantiser
from smallobjdb.index.minibof import bags
from smallobjdb.index.minibof.bags import BAG_LENGTH, Bags
from smallobjdb.storage.pictures import Rows

QUERY_WORDS = 3  # an edit often moves a feature to its second or third nearest centre, so a query tries those too
_MIDDLE = 0.1, 0.78  # of the height: below a headline, and above a lower third or subtitles
_MIDDLE_LENGTH = 160  # about the number that the original's bag has in that part

Queries = NDArray[np.uint32]
"""(n, choices, 256): bags with each feature's nearest word, then bags with its second nearest, and so on."""


def load_default_vocabulary(model: Model) -> NDArray[np.uint64]:
    """Hash the shipped centres with `model`. They are stored as descriptors, so that they suit any model."""
    with resources.files("smallobjdb.index.minibof").joinpath("words.npy").open("rb") as file:
        descriptors = np.load(file).astype(np.float32)
    return hash_descriptors(model, descriptors / np.linalg.norm(descriptors, axis=1, keepdims=True))


def make_flat_quantiser(signatures: NDArray[np.uint64]) -> CoarseQuantiser:
    """Make an exhaustive quantiser. Centres are repeated to fill a vector, so take cells modulo their count."""
    leaves = np.resize(signatures, (-(-len(signatures) // LANES) * LANES, SIGNATURE_WORDS))
    return CoarseQuantiser(leaves[:1].repeat(LANES, axis=0), np.array([0] + [len(leaves)] * LANES), leaves)


def order_by_scale(features: Features) -> NDArray[np.int64]:
    """Argsort by descending scale. Position and angle break ties, so the input order does not matter."""
    scale_and_xy, angle = (
        features.keypoints << 64 - keypoint_format.ANGLE_SHIFT,
        features.keypoints >> keypoint_format.ANGLE_SHIFT,
    )
    return np.argsort(~(scale_and_xy | angle & keypoint_format.ANGLE_STEPS - 1))


def _pack_entries(
    features: Features, size: tuple[float, float], vocabulary: CoarseQuantiser, choices: int
) -> NDArray[np.uint32]:
    """(choices, n), for a picture of this working size."""
    unpacked = keypoint_format.unpack_keypoints(features.keypoints)
    x, y = (unpacked[:, :2] * bags.POSITION_STEPS / size).clip(0, bags.POSITION_STEPS - 1).astype(np.int64).T
    angle = (
        np.rint(unpacked[:, keypoint_format.ANGLE] * (bags.ANGLE_STEPS / (2 * np.pi))).astype(np.int64)
        % bags.ANGLE_STEPS
    )
    words = 2 * vocabulary.find_nearest_cells(features.signatures, choices).T + unpacked[
        :, keypoint_format.LIGHT
    ].astype(np.int64)
    return (words | angle << bags.ANGLE_SHIFT | x << bags.X_SHIFT | y << bags.Y_SHIFT).astype(np.uint32)


def make_queries(features: Features, size: tuple[float, float], vocabulary: CoarseQuantiser) -> Queries:
    """Make two queries: the whole picture, and its middle band, since a caption can fill a bag."""
    ordered = features[order_by_scale(features)]
    heights = keypoint_format.unpack_keypoints(ordered.keypoints)[:, keypoint_format.Y] / size[1]
    middle = ordered[(_MIDDLE[0] < heights) & (heights < _MIDDLE[1])]
    queries = bags.make_empty_bags(2 * QUERY_WORDS).reshape(2, QUERY_WORDS, BAG_LENGTH)
    for query, subset in zip(queries, (ordered[:BAG_LENGTH], middle[:_MIDDLE_LENGTH]), strict=True):
        query[:, : len(subset)] = _pack_entries(subset, size, vocabulary, QUERY_WORDS)
    return queries


def get_working_size(row: np.void) -> tuple[float, float]:
    return float(row["width"] * row["zoom"]), float(row["height"] * row["zoom"])


def make_run_bags(features: Features, rows: Rows, vocabulary: CoarseQuantiser) -> Bags:
    """Make a bag for each picture of a run. A static feature is quantised once."""
    order = order_by_scale(features)
    first, last = keypoint_format.unpack_spans(features.keypoints[order])
    selections = [np.flatnonzero((first <= offset) & (offset <= last))[:BAG_LENGTH] for offset in range(len(rows))]
    used = np.flatnonzero(np.bincount(np.concatenate(selections)))
    entries = np.empty(len(order), np.uint32)
    entries[used] = _pack_entries(features[order[used]], get_working_size(rows[0]), vocabulary, 1)[0]
    run_bags = bags.make_empty_bags(len(rows))
    for bag, indices in zip(run_bags, selections, strict=True):
        bag[: len(indices)] = entries[indices]
    return run_bags
