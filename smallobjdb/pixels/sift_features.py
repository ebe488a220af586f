"""The SIFT features of stored pictures, extracted again from their pixels."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from smallobjdb.cache import LruCache
from smallobjdb.features.keypoint_format import Features, replace_spans
from smallobjdb.features.model import Model
from smallobjdb.pixels import runs
from smallobjdb.pixels.decoding import read_grey
from smallobjdb.pixels.runs import find_live_pictures
from smallobjdb.storage.ids import to_local_id
from smallobjdb.storage.snapshot import Snapshot

if TYPE_CHECKING:
    from smallobjdb.features.extraction import PictureFeatures

_MAX_CACHED_PICTURES = 64


def read_stored_model(snapshot: Snapshot) -> Model:
    return snapshot.cache.get_or_compute("model", lambda: Model.from_bytes(bytes(snapshot.require_value("model"))))


def load_picture_features(snapshot: Snapshot, picture: int) -> Features:
    """Return all features of one picture, indexed or not. Extraction takes a few milliseconds."""
    picture = int(picture)
    offset = int(snapshot.require_live_row(picture)["offset"])
    if snapshot.settings.scenes_only:
        return Features.concatenate([])
    stored = runs.read_features(snapshot, to_local_id(picture) - offset)
    if stored is None:
        cache = snapshot.cache.get_or_compute("extracted features", lambda: LruCache(_MAX_CACHED_PICTURES))
        return cache.get_or_compute(picture, lambda: _extract_features(snapshot, picture).features)
    visible = stored[runs.compute_visibility_mask(stored.keypoints, 1 << offset)]
    return Features(replace_spans(visible.keypoints, np.zeros(1, np.int64), np.zeros(1, np.int64)), visible.signatures)


def load_run_features(snapshot: Snapshot, run: int) -> tuple[Features, NDArray[np.int64]]:
    """Return each feature of a run once, with its span, and the indices of those to index. `run` is a local id."""
    from smallobjdb.features.extraction import PictureFeatures, merge_run_features

    if (stored := runs.read_features(snapshot, run)) is not None:
        return stored, np.arange(len(stored))
    live_ids = find_live_pictures(snapshot, run).tolist()
    is_recording = bool(snapshot.rows.get_rows(live_ids[0])["recording"])
    pictures = [PictureFeatures(Features.concatenate([]), np.empty(0, np.float32), 0)] * (live_ids[-1] - run + 1)
    for local_id in live_ids:
        pictures[local_id - run] = _extract_features(snapshot, snapshot.base + local_id, is_frame=is_recording)
    return merge_run_features(pictures, snapshot.settings, frames=is_recording)


def _extract_features(snapshot: Snapshot, picture: int, *, is_frame: bool = False) -> PictureFeatures:
    from smallobjdb.features.extraction import extract_picture_features
    from smallobjdb.media.stills import resize_antialiased

    row, grey = snapshot.require_live_row(picture), read_grey(snapshot, picture)
    if (width := round(float(row["width"] * row["zoom"]))) != grey.shape[1]:  # Refreshed at a larger working size.
        grey = resize_antialiased(grey, (width, max(1, round(grey.shape[0] * width / grey.shape[1]))))
    return extract_picture_features(grey, read_stored_model(snapshot), snapshot.settings, frames=is_frame)
