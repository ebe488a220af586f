"""Signatures: the low spatial frequencies in the centre of a viewport. The signs of the lowest 64 are its hash.

The window function suppresses the edges of the viewport, where channels put logos, captions and tickers.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from smallobjdb.index.clips.spectra import COLUMNS, QUANTISER, ROWS, Floats, Spectra, evaluate_dct_basis
from smallobjdb.index.clips.viewports import Viewport
from smallobjdb.jit import kernel

HASH_BITS = 64
MIN_CONTRAST = 1.0  # A signature with a lower norm, in grey levels, is of a blank picture.

_MAX_SKIPPED = 5
_FREQUENCY_COUNT_X, _FREQUENCY_COUNT_Y = 12, 7  # frequencies
CENTRE_X, CENTRE_Y = (0.04, 0.96), (0.06, 0.82)
_TAPER = 0.25  # The window function rises from zero over this fraction of the centre, at each end.
_WHITENING = 0.6  # Amplitude falls with frequency, so each is multiplied by its frequency to this power.
_MAX_FREQUENCY = 0.7  # At higher frequencies, content outside a viewport leaks into its signature.
_SAMPLES = (np.arange(48) + 0.5) / 48


def _make_basis(count: int) -> NDArray[np.float64]:
    """Return (count, samples): cosines orthonormalised under the window function, and multiplied by it."""
    weight = np.sin(np.pi / 2 * np.minimum(np.minimum(_SAMPLES, 1 - _SAMPLES) / _TAPER, 1)) ** 2
    root = np.sqrt(weight / weight.sum())[:, None]
    q, r = np.linalg.qr(root * np.cos(np.pi * np.outer(_SAMPLES, np.arange(count))))
    return (root * q * np.sign(np.diag(r))).T


_BASIS_X, _BASIS_Y = _make_basis(_FREQUENCY_COUNT_X), _make_basis(_FREQUENCY_COUNT_Y)
_KY, _KX = np.mgrid[:_FREQUENCY_COUNT_Y, :_FREQUENCY_COUNT_X].reshape(2, -1)
_FREQUENCY_X, _FREQUENCY_Y = _KX / (COLUMNS * np.ptp(CENTRE_X)), _KY / (ROWS * np.ptp(CENTRE_Y))
_FREQUENCY = np.hypot(_FREQUENCY_X, _FREQUENCY_Y)  # 1 is the highest stored frequency.
_ORDER = np.argsort(_FREQUENCY, kind="stable")[1:81]  # Excludes the DC component.
_WEIGHTS = ((_FREQUENCY[_ORDER] / _FREQUENCY[_ORDER].mean()) ** _WHITENING).astype(np.float32)


@functools.lru_cache(1024)
def _get_spectrum_projection(is_horizontal: bool, first: float, last: float) -> Floats:
    """Return the matrix from the DCT of a full row or column to the signature frequencies over [first, last]."""
    basis, (low, high), cells = (_BASIS_X, CENTRE_X, COLUMNS) if is_horizontal else (_BASIS_Y, CENTRE_Y, ROWS)
    positions = first + (last - first) * (low + (high - low) * _SAMPLES)
    return basis.astype(np.float32) @ evaluate_dct_basis(positions, cells)


@functools.cache
def _get_pixel_projection(is_horizontal: bool, length: int) -> Floats:
    """Return the matrix from a viewport's row or column of `length` pixels to the signature frequencies."""
    basis, (low, high) = (_BASIS_X, CENTRE_X) if is_horizontal else (_BASIS_Y, CENTRE_Y)
    positions = ((np.arange(length) + 0.5) / length - low) / (high - low)
    weights = np.array([np.interp(positions, _SAMPLES, wave, left=0, right=0) for wave in basis])
    weights[1:] -= np.outer(weights[1:].sum(axis=1), weights[0] / weights[0].sum())  # A flat picture must give zeros.
    return (weights * len(_SAMPLES) / (length * (high - low))).astype(np.float32)


def _project_images(pictures: Floats, projection_y: Floats, projection_x: Floats) -> Floats:
    return (projection_y @ pictures @ projection_x.T).reshape(-1, _FREQUENCY_COUNT_Y * _FREQUENCY_COUNT_X).take(
        _ORDER, axis=1
    ) * _WEIGHTS


def compute_signatures(spectra: Spectra, viewport: Viewport) -> Floats:
    """Return the (n, 80) signatures of `viewport` in `spectra`, lowest frequency first."""
    left, top, right, bottom = viewport
    return _project_images(
        spectra, _get_spectrum_projection(False, top, bottom), _get_spectrum_projection(True, left, right)
    )


def compute_thumbnail_signatures(cells: Floats, viewport: Viewport) -> Floats:
    """Return the (n, 80) signatures from thumbnails (n, height, width), which resolve even a small viewport."""
    _, height, width = cells.shape
    left, top, right, bottom = (round(edge * size) for edge, size in zip(viewport, (width, height) * 2, strict=True))
    projection_y, projection_x = _get_pixel_projection(False, bottom - top), _get_pixel_projection(True, right - left)
    return _project_images(cells[:, top:bottom, left:right], projection_y, projection_x)


def get_component_mask(viewport: Viewport) -> NDArray[np.bool_]:
    """Return which signature components a stored spectrum resolves within `viewport`."""
    left, top, right, bottom = viewport
    return np.hypot(_FREQUENCY_X / (right - left), _FREQUENCY_Y / (bottom - top))[_ORDER] < _MAX_FREQUENCY


def compute_quantisation_noise(viewport: Viewport) -> Floats:
    """Return the variance that quantisation at a coarseness of 1 adds to each signature component."""
    left, top, right, bottom = viewport
    variance = (
        _get_spectrum_projection(False, top, bottom) ** 2
        @ (QUANTISER**2 / 12)
        @ _get_spectrum_projection(True, left, right).T ** 2
    )
    return variance.ravel()[_ORDER] * _WEIGHTS**2


def pack_hashes(bits: NDArray[np.bool_]) -> NDArray[np.uint64]:
    """Pack the first 64 `bits` of each row into one integer, most significant bit first."""
    return np.ascontiguousarray(np.packbits(bits[:, :HASH_BITS], axis=1)).view(">u8")[:, 0].astype(np.uint64)


@kernel
def select_hashed_samples(values: Floats, min_change: int) -> NDArray[np.int64]:
    """Return the indices of the non-blank signatures that differ by `min_change` bits from the last one selected.

    At least one in `_MAX_SKIPPED` is selected, so that slow footage gets votes too.
    """
    selected, count = np.empty(len(values), np.int64), 0
    for index in range(len(values)):
        last, energy, changed = selected[count - 1] if count else index, 0.0, 0
        for k in range(values.shape[1]):
            energy += values[index, k] ** 2
            changed += k < HASH_BITS and (values[index, k] > 0) != (values[last, k] > 0)
        if energy >= MIN_CONTRAST**2 and (not count or index - last >= _MAX_SKIPPED or changed >= min_change):
            selected[count], count = index, count + 1
    return selected[:count]
