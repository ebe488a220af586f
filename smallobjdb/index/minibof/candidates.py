"""Scene candidates from one store: the MiniBOF shortlist, with the geometric agreement of each bag."""

import numpy as np
from numpy.typing import NDArray

from smallobjdb.index.minibof.bag_geometry import compare_bags
from smallobjdb.index.minibof.bags import EMPTY, read_bags
from smallobjdb.index.minibof.reader import ProbeOptions, Shortlist, search_lists
from smallobjdb.index.minibof.words import Queries
from smallobjdb.storage.filters import PictureFilter
from smallobjdb.storage.snapshot import Snapshot

CANDIDATE = np.dtype(
    [
        ("query", np.int64),  # its index
        ("picture", np.int64),  # a full id
        ("score", np.int64),  # from the lists
        ("matches", np.int64),  # the rest as in `BagAgreement`
        ("cover", np.float64),
        ("mismatch", np.float64),
        ("pose", np.float64, (2, 3)),
    ]
)
SceneCandidates = NDArray[np.void]


def _pad_shortlist(listed: Shortlist, queries: Queries, pictures: NDArray[np.int64]) -> Shortlist:
    """Append the unlisted `pictures` to each non-empty query's row. They must all fit."""
    for row in (listed.pictures[index] for index in np.flatnonzero(queries[:, 0, 0] != EMPTY)):
        row[np.count_nonzero(row >= 0) : len(pictures)] = np.setdiff1d(pictures, row)
    return listed


def find_candidates(
    snapshot: Snapshot,
    queries: Queries,
    max_count: int,
    options: ProbeOptions,
    selection: PictureFilter | None = None,
    before: NDArray[np.int64] | None = None,
) -> SceneCandidates:
    """Return up to `max_count` candidates per query, ordered by query and then by list score."""
    listed = search_lists(snapshot, queries, max_count, options, selection, before)
    if before is None and snapshot.rows.length <= max_count:
        listed = _pad_shortlist(listed, queries, np.flatnonzero(snapshot.get_filter_mask(selection)))
    query_indices, rank = np.nonzero(listed.pictures >= 0)
    pictures, slots = np.unique(listed.pictures[query_indices, rank], return_inverse=True)
    agreement = compare_bags(queries, read_bags(snapshot, pictures), np.column_stack([query_indices, slots]))
    result = np.empty(len(query_indices), CANDIDATE)
    result["query"], result["picture"], result["score"] = (
        query_indices,
        pictures[slots] + snapshot.base,
        listed.scores[query_indices, rank],
    )
    result["matches"], result["cover"], result["pose"] = agreement.matches, agreement.cover, agreement.poses
    result["mismatch"] = agreement.mismatch
    return result
