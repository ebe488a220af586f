"""Colour as evidence: the chroma of an aligned place on a coarse grid, and how far two such swatches differ."""

import cv2
import numpy as np
from numpy.typing import NDArray

from smallobjdb.matching.edge_fields import Doubles, Floats
from smallobjdb.matching.grid import SamplingGrid

Swatches = NDArray[np.uint8]
"""(n, samples, 3) RGB."""

STEP = 6  # cells to a sample
DARKNESS = 40.0  # added to the brightness by which chroma is divided, since the hue of a dark pixel is mostly noise
MIN_CHROMA = 0.12  # a colour that is weaker than about this is a grey under tinted light
CHROMA_NOISE = 0.03  # the variation that compression leaves in a grey thing's chroma

_OPPONENTS = np.array([[1, 0], [-0.5, 0.866], [-0.5, -0.866]], np.float32)


def swatch(grid: SamplingGrid, pixels: NDArray[np.uint8], warp: Doubles) -> NDArray[np.uint8]:
    """The (samples, channels) means of `pixels` over the grid, which `warp` leads into them."""
    across, down = shape(grid)
    x, y = grid.columns / across / 2, grid.rows / down / 2
    from_samples = np.array([[x, 0, (x - grid.columns) / 2], [0, y, (y - grid.rows) / 2], [0, 0, 1]])
    mapping = warp @ from_samples
    mapping[:2] -= mapping[2] / 2  # OpenCV puts pixel centres on whole numbers
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    fine = cv2.warpPerspective(pixels, mapping, (2 * across, 2 * down), flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return np.asarray(cv2.resize(fine, (across, down), interpolation=cv2.INTER_AREA), np.uint8).reshape(
        across * down, -1
    )


def resampled(own: NDArray[np.uint8], grid: SamplingGrid, onto: SamplingGrid) -> NDArray[np.uint8]:
    """A swatch as it would be on another grid."""
    return np.asarray(cv2.resize(own.reshape(*shape(grid)[::-1], 3), shape(onto)), np.uint8).reshape(-1, 3)


def shape(grid: SamplingGrid) -> tuple[int, int]:
    return round(grid.columns / STEP), round(grid.rows / STEP)


def differences(ours: Swatches, theirs: Swatches, weights: Floats) -> tuple[Floats, Floats]:
    """Two (n, m) measures from 0 to 1, for each pair of swatches. `weights` add up to 1.

    The *difference* is 0 only for the same colours. The *conflict* counts only the samples that are coloured in both,
    with different hues, so a monochrome version of a logo has a difference and no conflict.
    """
    a, b = _chroma(ours)[:, None], _chroma(theirs)[None]
    strength_a, strength_b = abs(a), abs(b)
    difference = abs(a - b) @ weights / ((strength_a + strength_b) @ weights + 2 * MIN_CHROMA)
    both = np.clip(np.minimum(strength_a, strength_b) / MIN_CHROMA - 1, 0, 1)
    cosine = (a * b.conj()).real / (strength_a * strength_b + np.float32(1e-6))
    return np.asarray(difference, np.float32), (both * np.minimum(1 - cosine, 1)) @ weights


def correlations(ours: Swatches, theirs: Swatches, weights: Floats) -> Floats:
    """(n, m) correlations of the chroma, less its mean so that the light's tint does not count."""
    a, b = ((each - (each @ weights)[:, None]) * np.sqrt(weights) for each in map(_chroma, (ours, theirs)))
    a, b = (each / (np.linalg.norm(each, axis=1, keepdims=True) + np.float32(CHROMA_NOISE)) for each in (a, b))
    return np.asarray((a @ b.conj().T).real, np.float32)


def hue_spread(own: NDArray[np.uint8], weights: Floats) -> float:
    """0 for a swatch of greys and one hue, as most logos are, and more for one of several hues, such as a flag."""
    chroma = _chroma(own[None])[0]
    strength = np.clip(abs(chroma) / MIN_CHROMA - 1, 0, 1) * weights
    return float(strength.sum() - abs(strength @ (chroma / (abs(chroma) + 1e-6))))


def _chroma(swatches: Swatches) -> NDArray[np.complex64]:
    """(n, samples) numbers whose angle is the hue, and whose size is the saturation."""
    rgb = swatches.astype(np.float32)
    opponents = rgb @ _OPPONENTS / (rgb.max(axis=2, keepdims=True) + np.float32(DARKNESS))
    return np.asarray(np.ascontiguousarray(opponents, np.float32).view(np.complex64)[..., 0])
