"""Runs: up to 32 consecutive frames of one recording, processed together. A photo is a run of one.

A static feature is indexed once for the run, and its keypoint records the span of pictures in which it is visible.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smallobjdb.features.keypoint_format import MAX_RUN_LENGTH, SIGNATURE_WORDS, Features, unpack_spans
from smallobjdb.features.regions.records import REGION
from smallobjdb.storage.keyspace import Keyspace, WritableKeyspace, pack_key
from smallobjdb.storage.pictures import Rows
from smallobjdb.storage.snapshot import Snapshot

PREVIEW_SPACE = "preview"
"""A JPEG under the id of each picture that is coded alone."""
GROUP_SPACE = "frames"
"""The H.264 of each group of a run's frames, under the id of the group's first picture."""
GROUP_LENGTH = 4  # Reading a frame decodes its whole group. Longer groups save almost nothing at the same quality.
FEATURES_SPACE = "features.sift"
"""The features of each run whose pixels are smaller than its working size, and so cannot give them again."""


@dataclass(frozen=True)
class Run:
    """A run that is ready to be stored."""

    id: int
    """The id of its first picture, within the store."""
    rows: Rows
    features: Features
    """All of them. They are not stored, but indexes may be made from them."""
    indexed: NDArray[np.int64]
    """Which of those go into the inverted file."""
    previews: Sequence[bytes] = ()
    groups: Sequence[bytes] = ()
    """Its pixels are in either `previews` or `groups`. A scenes-only store has neither."""
    regions: NDArray[np.void] = field(default_factory=lambda: np.zeros(0, REGION))
    samples: Sequence[Any] = ()
    """For each frame of a video, what the clip index keeps of the seconds for which it stands."""

    @property
    def nbytes(self) -> int:
        coded = sum(map(len, [*self.previews, *self.groups]))
        return self.features.keypoints.nbytes + self.features.signatures.nbytes + self.regions.nbytes + coded


def unpack_features(words: NDArray[np.uint64]) -> Features:
    """Split a stored record, which holds a run's keypoints followed by its signatures."""
    count = len(words) // (1 + SIGNATURE_WORDS)
    return Features(words[:count], words[count:].reshape(count, SIGNATURE_WORDS))


def read_features(keys: Keyspace, run: int) -> Features | None:
    """A copy of the features that are stored with a run, if any are."""
    record = keys.get_value(FEATURES_SPACE, pack_key(run))
    return None if record is None else unpack_features(np.frombuffer(record, np.uint64).copy())


def write_features(keys: WritableKeyspace, run: int, features: Features) -> None:
    keys.put(FEATURES_SPACE, pack_key(run), features.keypoints, features.signatures)


def compute_picture_masks(rows: Rows, selected: NDArray[np.bool_]) -> NDArray[np.uint32]:
    """Return, by run id, a bit mask of the `selected` pictures. `rows` start at the first picture of a run."""
    pictures = np.flatnonzero(selected)
    offsets = rows["offset"][pictures]
    return np.bincount(pictures - offsets, np.exp2(offsets.astype(np.float64)), len(rows)).astype(np.uint32)


def compute_visibility_mask(keypoints: NDArray[np.uint64], masks: NDArray[np.uint32] | int) -> NDArray[np.bool_]:
    """Return whether each feature is visible in any picture of its run's bit mask."""
    first, last = unpack_spans(keypoints)
    return ((2 << last) - (1 << first)) & masks != 0


def find_live_offsets(rows: Rows) -> NDArray[np.int64]:
    """Return the offsets of a run's live pictures. `rows` start at the run, and may extend past it."""
    return np.flatnonzero(rows["alive"] & (rows["offset"] == np.arange(len(rows))))


def find_live_pictures(snapshot: Snapshot, run: int) -> NDArray[np.int64]:
    """Return the local ids of the live pictures of the run with the local id `run`."""
    return run + find_live_offsets(
        snapshot.rows.get_rows(np.arange(run, min(run + MAX_RUN_LENGTH, snapshot.rows.length)))
    )
