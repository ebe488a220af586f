"""Frame samples: the frames that ingest decodes, about four per second, whether or not they become keyframes.

Each is stored as its quantised DCT spectrum.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from smallobjdb.index.clips.spectra import COLUMNS, QUANTISER, ROWS, Floats, Spectra, compute_spectra, make_dct_matrix
from smallobjdb.index.clips.table import Entries, make_entries
from smallobjdb.index.clips.viewports import find_viewports
from smallobjdb.media.keyframes import Thumbnail, make_thumbnail

# Slow footage compresses well and has only small temporal differences, so it gets a finer quantiser.
_MIN_COARSENESS, _MAX_COARSENESS = 6, 22
_MEAN_LEVEL_CHANGE = 0.7  # The target mean change of a coefficient per sample, which sets the bit rate.
_HYSTERESIS = 0.65  # A level changes only when its error reaches this many steps, so noise costs few bytes.
_ALWAYS_STORED_SECONDS = 1.0  # Later samples of a picture's span are of a static shot.
_MIN_CHANGE = 2  # grey levels of one cell
_ROWS_ABOVE_TICKER = 15
_VIEWPORT_SAMPLE_COUNT = 4  # Averaging this many samples blurs motion and preserves the border of an inset.
_INVERSE_DCT_X, _INVERSE_DCT_Y = make_dct_matrix(COLUMNS, COLUMNS), make_dct_matrix(ROWS, ROWS).T[:_ROWS_ABOVE_TICKER]


@dataclass(frozen=True)
class FrameSamples:
    """The samples within the span of one keyframe."""

    offsets: NDArray[np.float32]
    """(n,) seconds from the start of the picture, ascending."""
    levels: NDArray[np.int16]
    """(n, ROWS, COLUMNS): each coefficient divided by its quantisation step."""
    coarseness: int
    viewports: NDArray[np.uint8]
    """The result of `find_viewports`."""

    @property
    def spectra(self) -> Spectra:
        return self.levels * (QUANTISER * self.coarseness)


@dataclass(frozen=True)
class SpanDescription:
    """The samples and the hash entries of one picture's span."""

    samples: FrameSamples
    entries: Entries


def _select_samples(offsets: NDArray[np.float32], spectra: Spectra) -> NDArray[np.bool_]:
    """Return which samples to store: in a static shot, only those adjacent to a change above the ticker band."""
    mask, reference = offsets < _ALWAYS_STORED_SECONDS, spectra[0]
    for index in np.flatnonzero(~mask).tolist():
        if np.abs(_INVERSE_DCT_Y @ (spectra[index] - reference) @ _INVERSE_DCT_X).max() >= _MIN_CHANGE:
            mask[max(index - 1, 0) : index + 1], reference = True, spectra[index]
    mask[[0, -1]] = True
    return mask


def detect_viewports(cells: Sequence[Thumbnail] | Floats) -> NDArray[np.uint8]:
    """Return the viewports detected in the mean of the first thumbnails of `cells`, which must be consecutive."""
    averaged = np.asarray(cells[:_VIEWPORT_SAMPLE_COUNT], np.float32)
    return find_viewports(np.tensordot(np.full(len(averaged), 1 / len(averaged), np.float32), averaged, 1))


def describe_samples(frames: Sequence[tuple[float, Thumbnail]], grey: NDArray[np.uint8]) -> SpanDescription:
    """Quantise and hash `frames`, which are (seconds, thumbnail) pairs. If empty, `grey` is the only sample."""
    times, thumbnails = zip(*(frames or [(0.0, make_thumbnail(grey))]), strict=True)
    offsets, cells = np.array(times, np.float32), np.array(thumbnails, np.float32)
    spectra, viewports = compute_spectra(cells), detect_viewports(cells)
    mask = _select_samples(offsets, spectra)
    coefficients = spectra[mask] / QUANTISER
    change = np.abs(np.diff(coefficients, axis=0)).mean(axis=(1, 2)).min() if len(coefficients) > 1 else 0
    coarseness = min(max(round(change / _MEAN_LEVEL_CHANGE), _MIN_COARSENESS), _MAX_COARSENESS)
    coefficients /= coarseness
    levels = np.rint(coefficients)
    for index in range(1, len(levels)):
        np.copyto(levels[index], levels[index - 1], where=np.abs(coefficients[index] - levels[index - 1]) < _HYSTERESIS)
    samples = FrameSamples(offsets[mask], levels.astype(np.int16), coarseness, viewports)
    cells, aspect_ratio = cells if mask.all() else cells[mask], grey.shape[1] / grey.shape[0]
    return SpanDescription(samples, make_entries(samples.offsets, spectra[mask], cells, viewports, aspect_ratio))
