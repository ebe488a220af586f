"""MiniBOF (Jégou, Douze and Schmid): bag -> weighted histogram -> m short dense vectors -> a cell and bits for each."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from smallobjdb.index.minibof.bags import BAG_LENGTH, EMPTY, POSITION_STEPS, WORDS, X_SHIFT, Y_SHIFT, Bags
from smallobjdb.index.minibof.layout import BITS, FAMILY, Codebook, Codes
from smallobjdb.index.minibof.words import Queries
from smallobjdb.jit import kernel
from smallobjdb.threads import parallel_map

Floats = NDArray[np.float32]

HALF_WEIGHT_RANK = 200  # a downscaled copy retains only the coarsest features, so weight falls with rank
EDGE_WEIGHT = 0.02  # against 1 in the centre: crops, captions and channel logos all affect the borders
_SINE_WINDOW = np.sin(np.pi * (np.arange(256) + 0.5) / POSITION_STEPS).clip(0)
MAX_CELLS = 512  # A full segment then has hundreds of entries to a cell, which is enough to stream from memory.
MIN_CELL_PICTURES = 64  # A smaller cell costs more to look up than to scan.
TRAINING_PICTURES = 32 * MAX_CELLS  # pictures to train on
_ROUNDS = 4  # Later rounds of k-means hardly move a centre.
_PRIOR_PICTURES = 16  # The idf is smoothed with this many average pictures, so that a store of one can be trained on.
_IDF_SAMPLE = 2048  # bags
_MAX_DISTINCT_CORRELATION = 0.5  # Only pictures of one scene have histograms that correlate more than this.
_UNWEIGHTED = np.ones(WORDS, np.float32)
_BATCH = 128  # bags whose vectors fit the cache together


@kernel
def _count_words(queries: Queries, idf: Floats, histograms: Floats) -> None:
    """Fill zeroed histograms (n, 2048). The square root reduces the burstiness of textures."""
    for i in range(len(queries)):
        histogram = histograms[i]
        for choice in range(queries.shape[1]):
            for rank in range(BAG_LENGTH):
                entry = queries[i, choice, rank]
                if entry != EMPTY:
                    weight = _SINE_WINDOW[entry >> X_SHIFT & 255] * _SINE_WINDOW[entry >> Y_SHIFT] ** 2 + EDGE_WEIGHT
                    histogram[entry & WORDS - 1] += weight / ((1 + rank / HALF_WEIGHT_RANK) * (1 << 2 * choice))
        squares = np.float32(1e-12)
        for word in range(WORDS):
            histogram[word] = np.sqrt(histogram[word]) * idf[word]
            squares += histogram[word] * histogram[word]
        scale = np.float32(1) / np.sqrt(squares)
        for word in range(WORDS):
            histogram[word] *= scale


def compute_histograms(queries: Queries, idf: Floats) -> Floats:
    """(n, 2048): the bag of features, weighted by tf-idf and L2-normalised."""
    result = np.zeros((len(queries), WORDS), np.float32)
    _count_words(np.ascontiguousarray(queries), idf, result)
    return result


def compute_minibofs(queries: Queries, codebook: Codebook) -> Floats:
    """(n, m, 128): every aggregator's vector, already rotated for the Hamming embedding."""
    vectors = compute_histograms(queries, codebook.idf)
    vectors -= (vectors @ codebook.common)[:, None] * codebook.common
    families = [
        codebook.signs[FAMILY * f : FAMILY * (f + 1)] @ vectors.take(order, axis=1).reshape(-1, FAMILY, BITS)
        for f, order in enumerate(codebook.orders)
    ]
    aggregated = np.concatenate(families, axis=1)
    return (aggregated.reshape(-1, BITS) @ codebook.rotation).reshape(aggregated.shape)


class MiniBofQuantiser:
    """The nearest of some centres (m, cells, 128), for vectors (n, m, 128)."""

    def __init__(self, centres: Floats) -> None:
        self._transposed = np.ascontiguousarray(centres.transpose(0, 2, 1))
        self._half_norms = np.square(centres).sum(axis=2)[:, None] / 2

    def _score_centres(self, vectors: Floats) -> Floats:
        products = vectors.transpose(1, 0, 2) @ self._transposed
        products -= self._half_norms
        return products.transpose(1, 0, 2)

    def assign_cells(self, vectors: Floats) -> NDArray[np.int64]:
        """(n, m)"""
        return self._score_centres(vectors).transpose(1, 0, 2).argmax(axis=2).T

    def find_nearest_cells(self, vectors: Floats, probes: int) -> NDArray[np.int64]:
        """(n, m, probes): multiple assignment. Cells come in the order in which they are stored."""
        return np.sort(np.argpartition(self._score_centres(vectors), -probes)[..., -probes:])


def encode_bags(pictures: NDArray[np.int64], bags: Bags, codebook: Codebook) -> Codes:
    """Quantise bags. Signature bits are the signs of the components, whose medians are zero after centring.

    Per-cell medians would cancel a scene that is frequent enough to fill a cell.
    """
    count, quantiser = len(codebook.signs), MiniBofQuantiser(codebook.centres)
    codes = Codes(pictures, np.empty((len(bags), count), np.int16), np.empty((len(bags), count, 2), np.uint64))

    def encode_batch(first: int) -> None:
        part = slice(first, first + _BATCH)
        vectors = compute_minibofs(bags[part, None], codebook)
        codes.cells[part] = quantiser.assign_cells(vectors)
        codes.signatures[part] = np.packbits(vectors > 0, axis=2, bitorder="little").view(np.uint64)

    list(parallel_map(encode_batch, range(0, len(bags), _BATCH)))
    return codes


def _run_k_means(vectors: Floats, cells: int) -> Floats:
    """From (n, 128) vectors in random order."""
    centres = np.zeros((cells, BITS), np.float32)
    assigned = np.arange(len(vectors)) % cells
    for iteration in range(_ROUNDS + 1):
        if iteration:
            assigned = MiniBofQuantiser(centres[None]).assign_cells(vectors[:, None])[:, 0]
        sizes = np.bincount(assigned, minlength=cells)
        filled = sizes > 0
        sums = np.add.reduceat(vectors[np.argsort(assigned)], (sizes.cumsum() - sizes)[filled])
        centres[filled] = sums / sizes[filled, None]
    return centres


def _deduplicate_bags(sample: Bags) -> Queries:
    """Return a subset without near duplicates, so that a frequent scene does not lower the idf of its words."""
    bags = sample[:_IDF_SAMPLE, None]
    folded = compute_histograms(bags, _UNWEIGHTED).reshape(-1, 8, WORDS // 8).sum(axis=1)
    folded -= folded.mean(axis=1, keepdims=True)
    folded /= np.linalg.norm(folded, axis=1, keepdims=True) + 1e-9
    return bags[~np.tril(folded @ folded.T > _MAX_DISTINCT_CORRELATION, -1).any(axis=1)]


def compute_word_weights(sample: Bags) -> tuple[Floats, Floats]:
    """A codebook's `idf` and `common`, from bags in random order."""
    distinct = _deduplicate_bags(sample)
    frequencies = np.count_nonzero(compute_histograms(distinct, _UNWEIGHTED), axis=0)
    idf = np.log((len(distinct) + _PRIOR_PICTURES) / (frequencies + _PRIOR_PICTURES * BAG_LENGTH / WORDS)).astype(
        np.float32
    )
    common = compute_histograms(distinct, idf).sum(axis=0) + np.float32(_PRIOR_PICTURES / WORDS**0.5)
    return idf, common / np.linalg.norm(common)


def train_codebook(sample: Bags, pictures: int, count: int) -> Codebook:
    """Train a codebook of `count` MiniBOFs for a store of `pictures` pictures, on shuffled bags."""
    idf, common = compute_word_weights(sample)
    batches = [sample[first : first + _BATCH, None] for first in range(0, len(sample), _BATCH)]
    random = np.random.default_rng(0)
    rotation = np.linalg.qr(random.standard_normal((BITS, BITS)))[0].astype(np.float32)
    hadamard = np.where(np.bitwise_count(np.arange(FAMILY)[:, None] & np.arange(FAMILY)) % 2, -1, 1).astype(np.float32)
    cells = max(
        1, min(MAX_CELLS, round(pictures**0.5), len(sample) // (MIN_CELL_PICTURES // 2), pictures // MIN_CELL_PICTURES)
    )
    families = []
    for first in range(0, count, FAMILY):
        order, signs = random.permutation(WORDS).astype(np.int32), random.permutation(hadamard)[: count - first]
        family = Codebook(idf, common, order[None], signs, rotation, np.zeros((len(signs), cells, BITS), np.float32))
        if batches:
            vectors = np.concatenate([compute_minibofs(batch, family) for batch in batches]).transpose(1, 0, 2)
            family.centres[:] = list(parallel_map(lambda column: _run_k_means(column.copy(), cells), vectors))
        families.append(family)
    parts = {name: np.concatenate([getattr(f, name) for f in families]) for name in ("orders", "signs", "centres")}
    return replace(families[0], **parts)
