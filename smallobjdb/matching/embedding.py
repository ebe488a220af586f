"""A learned description of an aligned patch, which tells one word or pictogram from another that has similar edges.

A convolutional network of four layers turns the patch's gradients and brightness into 32 numbers for every 4 by 4
cells. The cosine of two such embeddings is their *resemblance*: about 0.5 by chance, and 0.8 or more for one mark.
`training/train_embedding.py` trains it on generated marks, with no labelled photo, and writes `embedding.npz`.
"""

import functools
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from smallobjdb import simd
from smallobjdb.jit import inline, kernel
from smallobjdb.matching.edge_fields import DIRECTIONS, ZERO, Doubles, Floats, compute_edges, dot

WEIGHTS = Path(__file__).with_name("embedding.npz")
INPUTS = 3  # the gradients along x and y, and the brightness
STRIDES = 2, 2, 1, 1
STEP = 4  # cells to a place of the embedding
_LANES = simd.BITS // 32
_AT_ONCE = 6  # places that share each load of the weights. Their sums fill the registers of AVX2.

RESEMBLANCES = (
    "query_resemblance",  # to the region itself
    "resemblance",  # to the consensus: the mean of the region and its exemplars
    "inner_resemblance",  # the same without the rim, which things with one outline share
    "worst_part_resemblance",  # the same in the least alike part, which is about as large as a letter
    "usual_resemblance",  # the mean of those to each
    "nearest_resemblance",
    # A resemblance to exemplars says nothing if they are another thing. These also weigh the exemplars themselves.
    "trusted_resemblance",  # to the best exemplar, but no more than its own log-odds stand for
    "chained_resemblance",  # of the weaker step from the patch to an exemplar and on to the region, by the best route
    "pooled_resemblance",  # of the region to the mean of the patch and the exemplars that are much like it
)
_COUNT = len(RESEMBLANCES)
CHANCE, EVEN_ODDS, SLOPE = 0.45, 0.73, 40.0  # two resemblances, and the log-odds for each unit of resemblance
BLANK_ENERGY = 0.6  # is added to a part's, against 2 for a usual one, so that blank parts never differ much
COPY, POOLING_SCALE = 0.85, 0.06  # An exemplar is pooled in full from the first, and by 1/e for each second below that.


class References(NamedTuple):
    """What patches are compared with."""

    rows: Floats
    """The embeddings of the region and then of its exemplars."""
    table: Floats
    """Their resemblances to each other."""
    trusts: Floats
    """The resemblance that the log-odds of each stand for."""
    consensus: Floats
    inner: Floats
    """(rows, columns) a weight for each place, which falls to 0 towards the rim."""

    @staticmethod
    def of(rows: Floats, log_odds: Doubles, shares: Floats, window: Floats) -> References:
        """`shares` are the rows' weights in the consensus."""
        trusts, mean = (EVEN_ODDS + log_odds / SLOPE).astype(np.float32), shares @ rows
        return References(rows, rows @ rows.T, trusts, mean / (np.linalg.norm(mean) + np.float32(1e-9)), window**12)


def log_odds_of(resemblances: Floats) -> Floats:
    """Roughly, that two patches with this resemblance and no other evidence show one thing."""
    return (resemblances - np.float32(EVEN_ODDS)) * np.float32(SLOPE)


@functools.cache
def layers() -> tuple[tuple[Floats, ...], tuple[Floats, ...]]:
    """Each layer's (rows, columns, inputs, outputs) weights, and each layer's biases."""
    with np.load(WEIGHTS) as arrays:
        weights, biases = (
            tuple(np.ascontiguousarray(arrays[f"{name}.{n}"], np.float32) for n in range(len(STRIDES)))
            for name in ("weights", "biases")
        )
    return weights, biases


def pooled_window(window: Floats, stride: int) -> Floats:
    """(rows, columns) how much each place of the embedding counts."""
    cells = window.reshape(-1, stride)
    return np.asarray(cv2.resize(cells, (stride // STEP, len(cells) // STEP), interpolation=cv2.INTER_AREA), np.float32)


def embed(patches: Floats, inverted: NDArray[np.bool_], stride: int, window: Floats) -> Floats:
    """(n, cells) patches -> rows of length 1. A negative is turned over first. `window` is from `pooled_window`."""
    return _embed(patches, np.where(inverted, np.float32(-1), np.float32(1)), stride, window, *layers())


@kernel
def _by_place(own: Floats, other: Floats, inner: Floats) -> tuple[float, float]:
    """The resemblance under the `inner` weights, and that of the worst part. Unseen places do not count."""
    rows, columns = inner.shape
    channels = len(own) // inner.size
    gaps, energies = np.zeros((rows + 2, columns + 2)), np.zeros((rows + 2, columns + 2))
    shared = ours = theirs = 1e-9
    for y in range(rows):
        for x in range(columns):
            start = (y * columns + x) * channels
            a, b, weight = own[start : start + channels], other[start : start + channels], inner[y, x]
            aa, ab, bb = dot(a, a), dot(a, b), dot(b, b)
            if aa > 0:
                shared, ours, theirs = shared + weight * ab, ours + weight * aa, theirs + weight * bb
                gaps[y + 1, x + 1], energies[y + 1, x + 1] = aa + bb - 2 * ab, aa + bb
    worst = 0.0
    for y in range(rows):
        for x in range(columns):
            gap, energy = 0.0, 9 * BLANK_ENERGY / inner.size
            for near in range(9):
                gap += gaps[y + near // 3, x + near % 3]
                energy += energies[y + near // 3, x + near % 3]
            worst = max(worst, gap / energy)
    return shared / np.sqrt(ours * theirs), 1 - worst


@kernel
def compare(embedded: Floats, visible: Floats, references: References) -> Floats:
    """(n, RESEMBLANCES) for embeddings of patches that show these shares of the region."""
    rows, table, trusts, consensus, inner = references
    found, (alike, shares) = np.empty((len(embedded), _COUNT), np.float32), np.empty((2, len(rows)), np.float32)
    for n in range(len(embedded)):
        own, out, gain = embedded[n], found[n], 1 / np.sqrt(max(visible[n], 0.3))
        trusted = chained = 0.0
        for m in range(len(rows)):
            alike[m] = min(gain * dot(own, rows[m]), 1)
            shares[m] = np.exp(min(alike[m] - COPY, 0) / POOLING_SCALE) * (m > 0)
            trusted, chained = max(trusted, min(alike[m], trusts[m])), max(chained, min(alike[m], table[0, m]))
        pooled = 1 + 2 * dot(shares, alike)
        for m in range(len(rows)):
            pooled += shares[m] * dot(shares, table[m])
        out[0], out[1] = alike[0], min(gain * dot(own, consensus), 1)
        out[2], out[3] = _by_place(own, consensus, inner)
        out[4], out[5], out[6], out[7] = alike.mean(), alike.max(), trusted, chained
        out[8] = (alike[0] + dot(shares, table[0])) / np.sqrt(pooled)
    return found


@kernel
def fill_inputs(patch: Floats, sign: float, stride: int, work: Floats, inputs: Floats) -> None:
    """Write the network's (rows + 2, columns + 2, INPUTS) inputs, within their padding. Unseen cells get zeros."""
    size = len(patch)
    compute_edges(patch, stride, work)
    across, down, seen = work[1], work[1, size:], work[1, 2 * size : 3 * size]
    count, spread = dot(seen, seen) + np.float32(1e-6), ZERO
    mean = dot(seen, patch) / count
    for i in range(size):
        spread += seen[i] * (patch[i] - mean) ** 2
    gain = sign * 0.625 / (np.sqrt(spread / count) + 4)
    for y in range(size // stride):
        line = inputs[y + 1]
        for x in range(stride):
            i = y * stride + x
            line[x + 1, 0], line[x + 1, 1], line[x + 1, 2] = (
                sign * across[i],
                sign * down[i],
                gain * seen[i] * (patch[i] - mean),
            )


@inline
def _keep(target: Floats, at: int, sums: float, floor: float) -> None:
    simd.store(target, at, simd.vmax(sums, floor))


@kernel
def _convolve(source: Floats, weights: Floats, biases: Floats, step: int, floor: float, target: Floats) -> None:
    """One layer. Both arrays are (rows, columns, channels), with one place of padding all around."""
    taps, _, inputs, outputs = weights.shape
    rows, columns, line = target.shape[0] - 2, target.shape[1] - 2, source.shape[1] * inputs
    flat, corner = source.reshape(-1), (taps == 1) * (line + inputs)
    reads, writes = np.empty((2, rows * columns + _AT_ONCE), np.int64)
    for place in range(len(reads)):
        y, x = divmod(min(place, rows * columns - 1), columns)
        reads[place], writes[place] = (
            corner + step * (y * line + x * inputs),
            ((y + 1) * (columns + 2) + x + 1) * outputs,
        )
    for place in range(0, rows * columns, _AT_ONCE):
        r, w = reads[place:], writes[place:]
        r0, r1, r2, r3, r4, r5 = r[0], r[1], r[2], r[3], r[4], r[5]
        for first in range(0, outputs, _LANES):
            a = b = c = d = e = f = simd.load(biases, first)
            at = first
            for tap in range(taps):
                for i in range(tap * line, tap * line + taps * inputs):
                    factors, at = simd.load(weights, at), at + outputs
                    a += factors * flat[np.uint64(r0 + i)]
                    b += factors * flat[np.uint64(r1 + i)]
                    c += factors * flat[np.uint64(r2 + i)]
                    d += factors * flat[np.uint64(r3 + i)]
                    e += factors * flat[np.uint64(r4 + i)]
                    f += factors * flat[np.uint64(r5 + i)]
            for n, sums in enumerate((a, b, c, d, e, f)):
                _keep(target, w[n] + first, sums, floor)


@kernel
def _embed(
    patches: Floats,
    signs: Floats,
    stride: int,
    window: Floats,
    weights: tuple[Floats, ...],
    biases: tuple[Floats, ...],
) -> Floats:
    rows, columns, last = patches.shape[1] // stride, stride, len(STRIDES) - 1
    work = np.zeros((3, DIRECTIONS * patches.shape[1]), np.float32)
    maps = [np.zeros((rows + 2, columns + 2, INPUTS), np.float32)]
    for layer in range(len(STRIDES)):
        rows, columns = rows // STRIDES[layer], columns // STRIDES[layer]
        maps.append(np.zeros((rows + 2, columns + 2, len(biases[layer])), np.float32))
    channels = len(biases[last])
    found = np.empty((len(patches), rows * columns * channels), np.float32)
    for n in range(len(patches)):
        fill_inputs(patches[n], signs[n], stride, work, maps[0])
        for layer in range(len(STRIDES)):
            floor = -np.inf if layer == last else 0.0
            _convolve(maps[layer], weights[layer], biases[layer], STRIDES[layer], floor, maps[layer + 1])
        for y in range(rows):
            for x in range(columns):
                middle = (STEP * y + 1 + (y == 0)) * stride + STEP * x + 1 + (x == 0)  # a cell within the border
                weight = window[y, x] * (patches[n, middle] >= 0)
                values, out = maps[-1][y + 1, x + 1], found[n, (y * columns + x) * channels :]
                for i in range(channels):
                    out[i] = weight * values[i]
        out = found[n]
        gain = np.float32(1 / np.sqrt(dot(out, out) + 1e-9))
        for i in range(len(out)):
            out[i] *= gain
    return found
