"""Spectra: the lowest 32 by 18 DCT coefficients of a thumbnail, equivalent to an image of that size."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from smallobjdb.media.keyframes import THUMBNAIL_SIZE, Thumbnail

Floats = NDArray[np.float32]
Spectra = NDArray[np.float32]
"""(n, ROWS, COLUMNS): the orthonormal DCT of each thumbnail."""

COLUMNS, ROWS = 32, 18
FREQUENCY = np.hypot(*np.mgrid[:ROWS, :COLUMNS] / [[[ROWS]], [[COLUMNS]]])
"""The radial frequency of each coefficient, where 1 is the Nyquist frequency."""
QUANTISER = ((5 + 7 * FREQUENCY) / 16).astype(np.float32)
"""The step for each coefficient, when multiplied by a picture's `coarseness`. As in JPEG, it grows with frequency."""
_COEFFICIENT_MASK = FREQUENCY < 0.95  # No signature uses the higher frequencies.


def evaluate_dct_basis(positions: NDArray[np.float64], count: int) -> Floats:
    """Return (positions, count): the inverse orthonormal DCT of `count` cells, evaluated at `positions` in [0, 1]."""
    basis = np.cos(np.pi * np.outer(positions, np.arange(count))) * np.sqrt(2 / count)
    basis[:, 0] /= np.sqrt(2)
    return basis.astype(np.float32)


def make_dct_matrix(count: int, length: int) -> Floats:
    """Return (count, length): the matrix from `length` pixels to the orthonormal DCT of the image at `count` cells."""
    return np.ascontiguousarray(evaluate_dct_basis((np.arange(length) + 0.5) / length, count).T) * (count / length)


_DCT_X, _DCT_Y = make_dct_matrix(COLUMNS, THUMBNAIL_SIZE[0]), make_dct_matrix(ROWS, THUMBNAIL_SIZE[1])


def compute_spectra(cells: Sequence[Thumbnail] | Floats) -> Spectra:
    """Return the spectra of thumbnails `cells`. Downsampling first would alias, and insets would then not match."""
    return np.array([_DCT_Y @ np.asarray(image, np.float32) @ _DCT_X.T for image in cells]) * _COEFFICIENT_MASK


def render_thumbnails(spectra: Spectra) -> Floats:
    """Return (n, height, width): the low-pass thumbnails that have `spectra`."""
    return np.asarray(
        _DCT_Y.T @ spectra @ _DCT_X * (THUMBNAIL_SIZE[0] * THUMBNAIL_SIZE[1] / (COLUMNS * ROWS)), np.float32
    )
