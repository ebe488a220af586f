"""Format 1 stored pixels at half size, from which features cannot be extracted again, so its runs keep theirs.

Positions are requantised from 1/8 to 1/2 pixel. The inverted file is rebuilt, since format 2 has shorter entries.
"""

import numpy as np

from smallobjdb.features.keypoint_format import POSITION_STEPS, Features
from smallobjdb.index.ivf.writer import InvertedFile
from smallobjdb.pixels import runs
from smallobjdb.progress import Progress
from smallobjdb.storage.keyspace import Keyspace, pack_key
from smallobjdb.storage.store import Store

REPLACES = ("features.sift", "table.sift", "centres.sift", "directory.sift", "chunk.sift")

_OLD_STEPS_PER_PIXEL = 8
_COMMIT_FEATURES = 1 << 19


def migrate(old: Keyspace, new: Store, progress: Progress) -> None:
    with new.read() as snapshot:
        if snapshot.settings.scenes_only:
            return
        rows = snapshot.rows.load_all()
        ids = np.flatnonzero(runs.compute_picture_masks(rows, rows["alive"]))
        sizes = rows["stored"][ids]
    for batch_indices in np.split(np.arange(len(ids)), np.flatnonzero(np.diff(sizes.cumsum() // _COMMIT_FEATURES)) + 1):
        progress("features", int(batch_indices[0]) if len(batch_indices) else 0, len(ids))
        with new.write() as transaction:
            for run, size in zip(ids[batch_indices].tolist(), sizes[batch_indices].tolist(), strict=True):
                words = old.read_array("features.sift", pack_key(run), np.uint64) if size else np.empty(0, np.uint64)
                runs.write_features(transaction, run, _requantise_positions(runs.unpack_features(words)))
    progress("indexing", 0, 1)
    InvertedFile().rebuild(new)


def _requantise_positions(features: Features) -> Features:
    keypoints = features.keypoints.copy()
    positions = keypoints.view("<u2").reshape(-1, 4)[:, :2]
    positions[:] = np.rint(positions * (POSITION_STEPS / _OLD_STEPS_PER_PIXEL))
    return Features(keypoints, features.signatures)
