"""Baselines for MiniBOF: exhaustive search of the same histograms, using in-memory inverted files."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from smallobjdb.index.minibof.bags import WORDS, Bags
from smallobjdb.index.minibof.encoding import compute_histograms
from smallobjdb.index.minibof.words import Queries
from smallobjdb.jit import kernel

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]
Ids = NDArray[np.uint32]

_BATCH_SIZE = 256


@kernel
def _append_postings(vectors: Floats, first_picture: int, write_offsets: Integers, ids: Ids, weights: Floats) -> None:
    for word in range(WORDS):
        for i in range(len(vectors)):
            if vectors[i, word] > 0:
                ids[write_offsets[word]], weights[write_offsets[word]] = first_picture + i, vectors[i, word]
                write_offsets[word] += 1


@kernel
def _accumulate_weighted(ids: Ids, weights: Floats, weight: float, scores: Floats) -> None:
    for i in range(len(ids)):
        scores[ids[i]] += np.float32(weight) * weights[i]


@kernel
def _accumulate_binary(ids: Ids, weight: float, scores: Floats) -> None:
    for i in range(len(ids)):
        scores[ids[i]] += np.float32(weight)


@kernel
def _pack_gaps(ids: Ids, packed: NDArray[np.uint8]) -> int:
    """Encode the gaps between ascending `ids` as varints, and return the byte count."""
    byte_count = previous_id = 0
    for i in range(len(ids)):
        gap, previous_id = ids[i] - previous_id, ids[i]
        while gap >= 128:
            packed[byte_count] = gap & 127 | 128
            byte_count, gap = byte_count + 1, gap >> 7
        packed[byte_count] = gap
        byte_count += 1
    return byte_count


@kernel
def _accumulate_packed(packed: NDArray[np.uint8], weight: float, scores: Floats) -> None:
    picture = shift = 0
    for byte in packed:
        picture += (byte & 127) << shift
        shift = shift + 7 if byte >= 128 else 0
        if byte < 128:
            scores[picture] += np.float32(weight)


class ExactBof:
    """Cosine similarity of tf-idf histograms, which ranks like their L2 distance. Picture ids start at 0."""

    def __init__(self, bags: Bags, idf: Floats) -> None:
        def iter_batches() -> Iterator[tuple[int, Floats]]:
            return (
                (start, compute_histograms(bags[start : start + _BATCH_SIZE, None], idf))
                for start in range(0, len(bags), _BATCH_SIZE)
            )

        self.idf, self.picture_count = idf, len(bags)
        self.lengths = np.zeros(WORDS, np.int64)
        for _, vectors in iter_batches():
            self.lengths += (vectors > 0).sum(axis=0, dtype=np.uint16)
        ends = self.lengths.cumsum()
        ids, weights, write_offsets = np.empty(ends[-1], np.uint32), np.empty(ends[-1], np.float32), ends - self.lengths
        for first_picture, vectors in iter_batches():
            _append_postings(vectors, first_picture, write_offsets, ids, weights)
        self.ids, self.weights = np.split(ids, ends[:-1]), np.split(weights, ends[:-1])
        self.byte_count = ids.nbytes + weights.nbytes

    def score_pictures(self, query: Queries) -> tuple[Floats, int]:
        """Return every picture's score for one query, and the number of postings read."""
        scores, vector = np.zeros(self.picture_count, np.float32), compute_histograms(query, self.idf)[0]
        for word in np.flatnonzero(vector).tolist():
            _accumulate_weighted(self.ids[word], self.weights[word], float(vector[word]), scores)
        return scores, int(self.lengths[vector > 0].sum())


class BinaryBof:
    """Binary histograms: a posting is a picture id, or if `compressed` a varint gap."""

    def __init__(self, exact: ExactBof, *, compressed: bool) -> None:
        self._idf, self._lengths, self._accumulate = (
            exact.idf,
            exact.lengths,
            _accumulate_packed if compressed else _accumulate_binary,
        )
        self._posting_lists: list[NDArray] = exact.ids
        squared_norms = np.full(exact.picture_count, 1e-12, np.float32)
        for ids, idf in zip(exact.ids, exact.idf.tolist(), strict=True):
            _accumulate_binary(ids, idf * idf, squared_norms)
        self._norms = np.sqrt(squared_norms)
        if compressed:
            buffer = np.empty(5 * exact.picture_count, np.uint8)
            self._posting_lists = [buffer[: _pack_gaps(ids, buffer)].copy() for ids in exact.ids]
        self.byte_count = sum(postings.nbytes for postings in self._posting_lists) + self._norms.nbytes

    def score_pictures(self, query: Queries) -> tuple[Floats, int]:
        scores, words = np.zeros_like(self._norms), np.flatnonzero(compute_histograms(query, self._idf)[0])
        for word in words.tolist():
            self._accumulate(self._posting_lists[word], float(self._idf[word]) ** 2, scores)
        scores /= self._norms
        return scores, int(self._lengths[words].sum())


def select_top_indices(scores: Floats, limit: int) -> Integers:
    """Return the indices of the `limit` highest positive scores, in descending order."""
    top_indices = np.argpartition(scores, -limit)[-limit:] if limit < len(scores) else np.arange(len(scores))
    top_indices = top_indices[np.argsort(-scores[top_indices], kind="stable")]
    return top_indices[scores[top_indices] > 0]
