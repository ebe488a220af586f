"""Copy detection, so that an object in two copies of a picture counts as one occurrence."""

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from smallobjdb.index.scenes.groups import get_scene_labels
from smallobjdb.pixels.decoding import read_grey
from smallobjdb.shards.view import View
from smallobjdb.storage.snapshot import Snapshot

MIN_COPY_CORRELATION = 0.7  # between a photo's thumbnail and that of the first picture of its scene


def compute_copy_labels(view: View, pictures: ArrayLike) -> NDArray[np.int64]:
    """Equal for copies. These are the scenes' labels, but a photo that is laid out differently has one of its own.

    Photos of one logo on a plain background share all their features, and so their scene, without being copies.
    """
    ids = np.asarray(pictures, np.int64)
    labels = get_scene_labels(view, ids)
    needs_check = (labels != ids) & (view.pictures[ids]["recording"] == 0) & view.pictures.get_live_mask(labels)
    is_copy: dict[int, bool] = view.cache.get_or_compute("copies among photos", dict)
    for picture, first in set(zip(ids[needs_check].tolist(), labels[needs_check].tolist(), strict=True)):
        if picture not in is_copy:
            thumbnail, first_thumbnail = view.map_pictures(_compute_thumbnail, [picture, first])
            is_copy[picture] = bool(thumbnail @ first_thumbnail >= MIN_COPY_CORRELATION)
    labels[needs_check] = [
        label if is_copy[picture] else picture
        for picture, label in zip(ids[needs_check], labels[needs_check], strict=True)
    ]
    return labels


def _compute_thumbnail(snapshot: Snapshot, picture: int) -> NDArray[np.float64]:
    """Return a flattened 12x12 thumbnail with zero mean and unit norm."""
    small = cv2.resize(read_grey(snapshot, picture), (12, 12), interpolation=cv2.INTER_AREA).ravel()
    return np.asarray((small - small.mean()) / (np.linalg.norm(small - small.mean()) + 1e-6))
