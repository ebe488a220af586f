"""Block matching between a picture and the adjacent samples, as in a video encoder's motion estimation.

In a tracking shot the subject and the background move differently, so no global translation fits both.
"""

import numpy as np
from numpy.typing import NDArray

from smallobjdb.index.clips.spectra import COLUMNS, FREQUENCY, ROWS, Floats, Spectra, evaluate_dct_basis
from smallobjdb.index.clips.viewports import Viewport, get_shorter_side
from smallobjdb.jit import kernel

_TOP, _BOTTOM = 1, 15  # This range of cell rows excludes a ticker.
_BLOCK_COLUMNS, _BLOCK_ROWS = 4, 7
_SEARCH_RADIUS_X, _SEARCH_RADIUS_Y = 20, 5  # in half cells
_MAX_FREQUENCY = 0.7  # Higher frequencies are mostly quantisation noise.
_CHANCE_QUANTILE = 0.9  # Stripes, such as a touchline, match well at most shifts.


def render_band_pass(spectra: Spectra, viewport: Viewport, sharpness: float, samples_per_cell: int) -> Floats:
    """Return (n, rows, columns): `viewport` band-pass filtered, at unit contrast and `samples_per_cell` resolution.

    `sharpness` is the shorter side, as a fraction of the frame, of the smaller of the two viewports to be compared.
    """
    left, top, right, bottom = viewport
    frequency = FREQUENCY * get_shorter_side(viewport)
    filtered = spectra * (frequency * np.exp(-((frequency / (_MAX_FREQUENCY * sharpness)) ** 2))).astype(np.float32)
    positions_x = left + (right - left) * (np.arange(samples_per_cell * COLUMNS) / samples_per_cell + 0.5) / COLUMNS
    positions_y = (
        top
        + (bottom - top)
        * (np.arange(samples_per_cell * _TOP, samples_per_cell * _BOTTOM) / samples_per_cell + 0.5)
        / ROWS
    )
    pictures = evaluate_dct_basis(positions_y, ROWS) @ filtered @ evaluate_dct_basis(positions_x, COLUMNS).T
    return pictures / np.sqrt((pictures**2).mean(axis=(1, 2), keepdims=True) + np.float32(1e-4))


@kernel
def _compute_similarities(query: Floats, samples: Floats) -> NDArray[np.float32]:
    """Return (blocks, samples, shifts) in [-1, 1]. `query` has twice the resolution of `samples`."""
    count, rows, columns = samples.shape
    padded = np.zeros((2, 2 * rows + 2 * _SEARCH_RADIUS_Y, columns + _SEARCH_RADIUS_X), np.float32)
    for y in range(2 * rows):
        for x in range(2 * columns):
            padded[x % 2, y + _SEARCH_RADIUS_Y, (x + _SEARCH_RADIUS_X) // 2] = query[y, x]
    bands, blocks, shifts = (
        rows // _BLOCK_ROWS,
        columns // _BLOCK_COLUMNS,
        (2 * _SEARCH_RADIUS_Y + 1) * (2 * _SEARCH_RADIUS_X + 1),
    )
    similarities = np.empty((bands * blocks, count, shifts), np.float32)
    products, energies = np.empty(columns, np.float32), np.empty(columns, np.float32)
    for sample in range(count):
        for shift in range(shifts):
            dy, dx = divmod(shift, 2 * _SEARCH_RADIUS_X + 1)
            for band in range(bands):
                products[:] = energies[:] = 0
                for y in range(band * _BLOCK_ROWS, (band + 1) * _BLOCK_ROWS):
                    a, b = samples[sample, y], padded[dx % 2, 2 * y + dy, dx // 2 :]
                    for x in range(columns):
                        products[x] += a[x] * b[x]
                        energies[x] += a[x] * a[x] + b[x] * b[x]
                for block in range(blocks):
                    product = energy = np.float32(1e-3)
                    for x in range(block * _BLOCK_COLUMNS, (block + 1) * _BLOCK_COLUMNS):
                        product, energy = product + products[x] + products[x], energy + energies[x]
                    similarities[band * blocks + block, sample, shift] = product / energy
    return similarities


def compute_block_distances(query: Floats, samples: Floats) -> tuple[float, float]:
    """Return the mean distance of a block from its best match and from its `_CHANCE_QUANTILE` match, in [0, 4]."""
    similarities = _compute_similarities(query, samples)
    similarities = similarities.reshape(len(similarities), -1)
    rank = int(_CHANCE_QUANTILE * similarities.shape[1])
    return 2 - 2 * float(similarities.max(axis=1).mean()), 2 - 2 * float(
        np.partition(similarities, rank)[:, rank].mean()
    )
