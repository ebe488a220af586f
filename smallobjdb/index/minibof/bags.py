"""Bags of words: the word, position and angle of each of a picture's coarsest features.

A store with local features can recompute them. In a scenes-only store they are a picture's only description.
"""

import numpy as np
from numpy.typing import NDArray

from smallobjdb.features.keypoint_format import SIGNATURE_WORDS
from smallobjdb.storage.keyspace import Keyspace, WritableKeyspace, pack_key

VOCABULARY_SPACE, BAGS_SPACE = "scenes.vocabulary", "scenes.bags"

CENTRES = 1024
WORDS = 2 * CENTRES  # each centre as a dark blob and as a light one
BAG_LENGTH = 256  # coarse features survive shrinking and compression; with finer ones, copies are found less often
PAGE_BAGS = 15  # with LMDB's header and the checksum, these fit 16 kB

# An entry's bits, from the lowest: word 11, angle 5, x 8, y 8. Positions are in 255ths of the width and height.
ANGLE_SHIFT, X_SHIFT, Y_SHIFT = 11, 16, 24
ANGLE_STEPS, POSITION_STEPS = 32, 255
EMPTY = 0xFFFF_FFFF  # fills the rest of a bag that has too few features

Bags = NDArray[np.uint32]
"""(n, 256) entries, coarsest first."""


def make_empty_bags(count: int) -> Bags:
    return np.full((count, BAG_LENGTH), EMPTY, np.uint32)


def read_vocabulary(keys: Keyspace) -> NDArray[np.uint64]:
    """(1024, 4): the signature at the centre of each pair of words."""
    centres = keys.read_array(VOCABULARY_SPACE, b"", np.uint64)
    if len(centres) != CENTRES * SIGNATURE_WORDS:
        raise keys.make_damaged_error("the vocabulary has the wrong size")
    return centres.reshape(CENTRES, SIGNATURE_WORDS).copy()


def _read_page(keys: Keyspace, page: int) -> Bags:
    value = keys.get_value(BAGS_SPACE, pack_key(page))
    if value is None:
        return make_empty_bags(PAGE_BAGS)
    if len(value) != 4 * PAGE_BAGS * BAG_LENGTH:
        raise keys.make_damaged_error(f"page {page} of the bags has the wrong size")
    return np.frombuffer(value, np.uint32).reshape(PAGE_BAGS, BAG_LENGTH)


def _group_by_page(ids: NDArray[np.int64]) -> list[tuple[int, NDArray[np.int64]]]:
    """Return (page, indices into `ids`) for each page that contains any of the ids."""
    order = np.argsort(ids, kind="stable")
    pages, firsts = np.unique(ids[order] // PAGE_BAGS, return_index=True)
    ends = [*firsts[1:].tolist(), len(ids)]
    return [(page, order[first:end]) for page, first, end in zip(pages.tolist(), firsts.tolist(), ends, strict=False)]


def read_bags(keys: Keyspace, ids: NDArray[np.int64]) -> Bags:
    """A copy, by id within the store. A removed picture's bag is empty."""
    bags, slots = np.empty((len(ids), BAG_LENGTH), np.uint32), ids % PAGE_BAGS
    for page, indices in _group_by_page(ids):
        bags[indices] = _read_page(keys, page).take(slots[indices], axis=0)
    return bags


def write_bags(keys: WritableKeyspace, ids: NDArray[np.int64], bags: Bags) -> None:
    for page, indices in _group_by_page(ids):
        page_bags = _read_page(keys, page).copy()
        page_bags[ids[indices] % PAGE_BAGS] = bags[indices]
        if (page_bags[:, 0] == EMPTY).all():
            keys.delete(BAGS_SPACE, pack_key(page))
        else:
            keys.put(BAGS_SPACE, pack_key(page), page_bags)
