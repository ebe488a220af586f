"""Keypoints (position, scale, angle and polarity) packed into 64 bits, and the `Features` record.

Positions are in working pixels, with the centre of the top left pixel at (0.5, 0.5), so that they scale exactly with
the picture. Angles are radians from the x axis towards the y axis, which points down.

A light blob is described in the negated picture and has its `LIGHT` bit set. One search therefore finds a logo in both
polarities: a match whose `LIGHT` bits differ is an inverted copy.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

SIGNATURE_WORDS = 4
SIGNATURE_BITS = 64 * SIGNATURE_WORDS

# Bits, from the lowest: x 16, y 16, scale 10, angle 10, light 1, unused 1, first 5, last 5.
Y_SHIFT, SCALE_SHIFT, ANGLE_SHIFT, LIGHT_SHIFT, FIRST_SHIFT, LAST_SHIFT = 16, 32, 42, 52, 54, 59
POSITION_STEPS = 2  # per pixel
SCALE_STEPS = 64  # per octave
ANGLE_STEPS = 1024  # per revolution
MIN_SCALE = 0.25
MAX_PICTURE_SIDE = 32_000  # of a working picture: within 16 bits of half pixels, and within OpenCV's warp limit
MAX_RUN_LENGTH = 32  # maximum pictures per run; `first` and `last` are offsets within the run

X, Y, SCALE, ANGLE, LIGHT = range(5)
"""The columns of unpacked keypoints."""


def pack_keypoints(keypoints: NDArray[np.floating]) -> NDArray[np.uint64]:
    """(n, 5) rows of x, y, sigma, angle and light (0 or 1) -> (n,) words."""
    xy = np.rint(keypoints[:, :2] * POSITION_STEPS).clip(0, 0xFFFF).astype(np.uint64)
    scale = np.rint(np.log2(keypoints[:, SCALE] / MIN_SCALE) * SCALE_STEPS).clip(0, 1023).astype(np.uint64)
    angle = (np.rint(keypoints[:, ANGLE] * (ANGLE_STEPS / (2 * np.pi))).astype(np.int64) % ANGLE_STEPS).astype(
        np.uint64
    )
    light = keypoints[:, LIGHT].astype(np.uint64)
    words = xy[:, X] | xy[:, Y] << Y_SHIFT | scale << SCALE_SHIFT | angle << ANGLE_SHIFT | light << LIGHT_SHIFT
    return words.astype(np.uint64, copy=False)


def unpack_keypoints(words: NDArray[np.uint64]) -> NDArray[np.float32]:
    """(n,) words -> (n, 5) rows of x, y, sigma, angle and light."""
    keypoints = np.empty((len(words), 5), np.float32)
    low, high = words.astype(np.uint32), (words >> SCALE_SHIFT).astype(np.uint32)  # 64-bit numbers convert slowly.
    keypoints[:, X] = (low & 0xFFFF).astype(np.float32) / POSITION_STEPS
    keypoints[:, Y] = (low >> Y_SHIFT).astype(np.float32) / POSITION_STEPS
    keypoints[:, SCALE] = MIN_SCALE * np.exp2((high & 1023).astype(np.float32) / SCALE_STEPS)
    keypoints[:, ANGLE] = (high >> ANGLE_SHIFT - SCALE_SHIFT & 1023).astype(np.float32) * (2 * np.pi / ANGLE_STEPS)
    keypoints[:, LIGHT] = high >> LIGHT_SHIFT - SCALE_SHIFT & 1
    return keypoints


def unpack_spans(words: NDArray[np.uint64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the first and last picture that contains each feature, as offsets within its run."""
    return (words >> FIRST_SHIFT & MAX_RUN_LENGTH - 1).astype(np.int64), (words >> LAST_SHIFT).astype(np.int64)


def replace_spans(words: NDArray[np.uint64], first: NDArray[np.int64], last: NDArray[np.int64]) -> NDArray[np.uint64]:
    """Return the packed keypoints with their spans replaced."""
    span = first.astype(np.uint64) << FIRST_SHIFT | last.astype(np.uint64) << LAST_SHIFT
    return (words & (1 << FIRST_SHIFT) - 1 | span).astype(np.uint64, copy=False)


@dataclass(frozen=True)
class Features:
    keypoints: NDArray[np.uint64]
    """(n,) packed keypoints."""
    signatures: NDArray[np.uint64]
    """(n, 4) RMMH bits."""

    def __len__(self) -> int:
        return len(self.keypoints)

    def __getitem__(self, index: slice | NDArray[np.integer] | NDArray[np.bool_]) -> Features:
        if isinstance(index, slice):
            return Features(self.keypoints[index], self.signatures[index])
        indices = np.arange(len(self))[index]
        return Features(self.keypoints[indices], self.signatures.take(indices, axis=0))

    @staticmethod
    def concatenate(parts: Sequence[Features]) -> Features:
        return Features(
            np.concatenate([np.empty(0, np.uint64), *(part.keypoints for part in parts)]),
            np.concatenate([np.empty((0, SIGNATURE_WORDS), np.uint64), *(part.signatures for part in parts)]),
        )
