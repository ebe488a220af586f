"""Tracking of static features across the frames of a run, so that each is indexed once."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from smallobjdb.features.keypoint_format import (
    ANGLE,
    LIGHT,
    POSITION_STEPS,
    SCALE,
    SIGNATURE_WORDS,
    Features,
    X,
    Y,
    replace_spans,
    unpack_keypoints,
)
from smallobjdb.jit import kernel
from smallobjdb.simd import count_bits

# Tolerances of a static feature against its first observation: about the effect of compression noise.
_MAX_SHIFT = 0.75  # working pixels, plus _MAX_SHIFT_BY_SCALE of its scale
_MAX_SHIFT_BY_SCALE = 0.15
_MAX_SCALE_RATIO = 1.15
_MAX_ROTATION = 0.2  # radians
_MAX_DISTANCE = 40


@kernel
def _match_static(
    old: NDArray[np.float32], old_bits: NDArray[np.uint64], new: NDArray[np.float32], new_bits: NDArray[np.uint64]
) -> NDArray[np.int64]:
    """Return the index of each new feature's match in `old`, or -1. `old` (m, 5) is sorted by y."""
    matches, is_matched = np.empty(len(new), np.int64), np.zeros(len(old), np.bool_)
    for i in range(len(new)):
        radius = _MAX_SHIFT + _MAX_SHIFT_BY_SCALE * new[i, SCALE]
        j, end = 0, len(old)
        while j < end:
            middle = (j + end) // 2
            j, end = (middle + 1, end) if old[middle, Y] < new[i, Y] - radius else (j, middle)
        best, min_distance = -1, _MAX_DISTANCE + 1
        while j < len(old) and old[j, Y] <= new[i, Y] + radius:
            rotation = abs(old[j, ANGLE] - new[i, ANGLE])
            if (
                abs(old[j, X] - new[i, X]) <= radius
                and not is_matched[j]
                and old[j, LIGHT] == new[i, LIGHT]
                and 1 / _MAX_SCALE_RATIO < old[j, SCALE] / new[i, SCALE] < _MAX_SCALE_RATIO
                and min(rotation, 2 * np.pi - rotation) < _MAX_ROTATION
            ):
                distance = 0
                for word in range(SIGNATURE_WORDS):
                    distance += count_bits(old_bits[j, word] ^ new_bits[i, word])
                if distance < min_distance:
                    best, min_distance = j, distance
            j += 1
        matches[i] = best
        if best >= 0:
            is_matched[best] = True
    return matches


def track_static_features(pictures: Sequence[Features]) -> tuple[Features, list[NDArray[np.int64]]]:
    """Return a run's distinct features (first observation and span), and each picture's indices into them."""
    additions, tracks, count = [pictures[0]], [np.arange(len(pictures[0]))], len(pictures[0])
    if len(pictures) == 1:
        return pictures[0], tracks
    previous = pictures[0]
    for features in pictures[1:]:
        keypoints = unpack_keypoints(previous.keypoints)
        by_y = np.argsort((keypoints[:, Y] * POSITION_STEPS).astype(np.uint16), kind="stable")  # a radix sort
        matches = _match_static(
            keypoints[by_y], previous[by_y].signatures, unpack_keypoints(features.keypoints), features.signatures
        )
        is_new, sources = matches < 0, by_y[matches[matches >= 0]]
        additions.append(features[is_new])
        indices = count - 1 + np.cumsum(is_new)
        indices[~is_new], count = tracks[-1][sources], count + len(additions[-1])
        tracks.append(indices)
        # Compare the next picture with each feature's first observation, so that slow drift ends a track.
        references = np.arange(len(features)) + len(previous)
        references[~is_new] = sources
        previous = Features.concatenate([previous, features])[references]
    merged, last = Features.concatenate(additions), np.empty(count, np.int64)
    for offset, indices in enumerate(tracks):
        last[indices] = offset
    first = np.repeat(np.arange(len(additions)), [len(part) for part in additions])
    return Features(replace_spans(merged.keypoints, first, last), merged.signatures), tracks
