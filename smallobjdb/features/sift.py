"""SIFT features of a grey picture: keypoints and RootSIFT descriptors."""

import threading
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from smallobjdb.errors import UsageError
from smallobjdb.features.descriptor import SCRATCH, describe_keypoints
from smallobjdb.features.detector import OCTAVE, RESPONSE, SIGMA, rank_keypoints
from smallobjdb.features.keypoint_format import MAX_PICTURE_SIDE
from smallobjdb.features.pyramid import GREY_STEPS, compute_layout, find_keypoints
from smallobjdb.features.selection import downweight_text, select_shortlist
from smallobjdb.jit import kernel

CONTRAST = 0.045
"""The response threshold, in the unit of OpenCV's `contrastThreshold`. It is raised for fine octaves."""
# A low-contrast picture gets a threshold proportional to its grey range, down to a minimum that excludes noise.
FULL_GREY_RANGE, MIN_GREY_RANGE = 160, 50

_local = threading.local()


@dataclass(frozen=True)
class SiftFeatures:
    keypoints: NDArray[np.float32]
    """(n, 5) rows of x, y, sigma, angle and light, as `geometry.pack` takes them."""
    descriptors: NDArray[np.float32]
    """(n, 128) RootSIFT, of unit length."""
    responses: NDArray[np.float32]
    """(n,) each blob's DoG response in 64ths of a grey level, normalised for the picture's grey range."""

    def __len__(self) -> int:
        return len(self.keypoints)


def compute_sift(
    grey: NDArray[np.uint8], *, max_count: int, contrast: float = CONTRAST, shortlist: int | None = None
) -> SiftFeatures:
    """Return at most `max_count` spatially distributed features. Thread-safe.

    With `shortlist`, only about that many keypoints are described: see `selection.select_shortlist`.
    """
    if grey.ndim != 2 or grey.dtype != np.uint8 or not 1 <= min(grey.shape) <= max(grey.shape) <= MAX_PICTURE_SIDE:
        raise UsageError(
            f"grey must be 2-D uint8 with sides in [1, {MAX_PICTURE_SIDE}], got {grey.dtype} of shape {grey.shape}."
        )
    if max_count < 1 or not contrast >= 0:
        raise UsageError(f"max_count must be >= 1 and contrast >= 0, got {max_count} and {contrast}.")
    pixels = np.ascontiguousarray(grey).view()
    pixels.flags.writeable = False  # so that one kernel signature serves writable and read-only input
    layout = compute_layout(*grey.shape)
    workspace = _get_workspace(4 * SCRATCH + 2 * layout.size)
    scratch, space = workspace[: 4 * SCRATCH].view(np.float32), workspace[4 * SCRATCH :].view(np.int16)
    range_ratio = min(max(_measure_grey_range(pixels), MIN_GREY_RANGE), FULL_GREY_RANGE) / FULL_GREY_RANGE
    keypoints = find_keypoints(pixels, space, layout, range_ratio * contrast / 3 * 255 * GREY_STEPS)
    max_count = min(int(max_count), grey.size)
    order = _order_keypoints(keypoints, grey.shape, max_count, shortlist, range_ratio)
    oriented, descriptors, responses = describe_keypoints(space, layout, keypoints, order, max_count, scratch)
    return SiftFeatures(oriented, descriptors, responses / np.float32(range_ratio))


def _order_keypoints(
    keypoints: NDArray[np.float32], shape: tuple[int, ...], max_count: int, shortlist: int | None, range_ratio: float
) -> NDArray[np.int64]:
    """The keypoints to describe, best first."""
    count = max_count if shortlist is None else min(max_count, shortlist)
    if len(keypoints) <= count:
        return rank_keypoints(keypoints, shape[0], shape[1], max_count)
    scaled, weighted = keypoints[:, : SIGMA + 1] * np.exp2(keypoints[:, OCTAVE, None] - 1), keypoints.copy()
    weighted[:, RESPONSE] = downweight_text(scaled, keypoints[:, RESPONSE], shape[0] * shape[1] / 1e6)
    order = rank_keypoints(weighted, shape[0], shape[1], max_count)
    if shortlist is None:
        return order
    responses = abs(weighted[order, RESPONSE]) / np.float32(range_ratio)
    return order[select_shortlist(scaled[order], responses, count, max_count)]


@kernel
def _measure_grey_range(grey: NDArray[np.uint8]) -> int:
    """Return the grey range between the 1st and 99th percentiles of a subsample."""
    counts, sampled = np.zeros(256, np.int64), 0
    for y in range(0, grey.shape[0], 5):
        for x in range(0, grey.shape[1], 5):
            counts[grey[y, x]] += 1
            sampled += 1
    darker = spanned = 0
    for level in range(256):
        darker += counts[level]
        spanned += sampled < 100 * darker < 99 * sampled
    return spanned


def _get_workspace(size: int) -> NDArray[np.uint8]:
    """Return this thread's cache-line-aligned buffer. It is reused, since page faults cost more than the filters."""
    if len(getattr(_local, "workspace", ())) < size:
        block = np.zeros(size + 64, np.uint8)
        _local.workspace = block[-block.ctypes.data % 64 :]
    return _local.workspace
