"""Retrieval: looking query features up in the inverted file, and voting on poses, on the shard that has the matches."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from smallobjdb.features import keypoint_format
from smallobjdb.index.ivf.reader import SignatureQuery, find_picture_neighbours
from smallobjdb.matching import voting
from smallobjdb.matching.evidence import Candidates, candidates_at
from smallobjdb.matching.grid import SamplingGrid
from smallobjdb.matching.scope import Scope
from smallobjdb.search.regions.query_features import QueryFeatures
from smallobjdb.shards.view import View
from smallobjdb.storage.snapshot import Snapshot

MAX_DISTANCE = 96  # bits: nearly every true match is nearer
MIN_VOTES = 3.0  # about one good match
MAX_MATCHES = 32_000  # in one look-up, shared among its features
NEIGHBOURS = (16, 100)  # the least and the most for one feature
FEATURES_PER_NEIGHBOUR = 1000  # of the store: in a small one, further neighbours are noise
PROPOSALS_PER_NEIGHBOUR = 4  # the best poses that a shard returns, for each neighbour that it was asked for
# A page of text matches a caption all over, so some pose always fits. Other pictures have about this many matches off
# the instance: a few, and a share of those in the mean picture, which are many in a small store.
FEW_OUTLIERS, OUTLIER_SHARE = 9, 0.45


@dataclass(frozen=True, eq=False)
class Retrieval:
    features: QueryFeatures
    grid: SamplingGrid
    k: int
    """Neighbours for each feature, in all the shards together."""
    probes: int
    scope: Scope


def neighbours_for(view: View, features: QueryFeatures) -> int:
    return int(np.clip(min(view.feature_count / FEATURES_PER_NEIGHBOUR, MAX_MATCHES / len(features)), *NEIGHBOURS))


def propose(view: View, retrieval: Retrieval) -> Candidates:
    """The poses that the features' nearest stored features agree on, best first."""
    pictures, votes = map(np.concatenate, zip(*view.map_shards(_vote_here, retrieval, view.feature_count), strict=True))
    order = np.argsort(-votes[:, voting.EVIDENCE], kind="stable")
    pictures, votes = pictures[order], votes[order]
    warps, poses = np.zeros((len(votes), 3, 3)), votes[:, voting.POSE : voting.POSE + 6].reshape(-1, 2, 3)
    warps[:, :2] = poses * [*np.diagonal(retrieval.grid.to_picture), 1] / view.pictures[pictures]["zoom"][:, None, None]
    warps[:, 2, 2] = 1
    found = candidates_at(pictures, warps)
    found["votes"], found["inliers"] = votes[:, voting.EVIDENCE], votes[:, voting.INLIERS]
    found["central"], found["crowding"] = votes[:, voting.CENTRAL], np.log(np.maximum(votes[:, voting.OUTLIERS], 1))
    return found


def _vote_here(snapshot: Snapshot, retrieval: Retrieval, total: int) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """One shard's proposals and their pictures. A rank here stands for a proportionally later one in all the shards."""
    features, scope, share = retrieval.features, retrieval.scope, max(snapshot.header.features, 1) / max(total, 1)
    k = min(max(math.ceil(retrieval.k * share), NEIGHBOURS[0]), retrieval.k)
    exclude = scope.exclude if scope.only is None else np.flatnonzero(~scope.mask(snapshot)) + snapshot.base
    lookup = SignatureQuery(features.signatures, k, retrieval.probes, MAX_DISTANCE, scope.selection, exclude)
    near = find_picture_neighbours(snapshot, lookup)
    starts = np.flatnonzero(np.diff(near.picture, prepend=-1, append=-1))
    # A match counts for the log of its rarity. Where copies crowd the list and ranks say nothing, nearness counts.
    by_rank = np.log(600 / (np.arange(k) / share + 10)).clip(0.5).astype(np.float32)
    weights = np.maximum(by_rank[near.rank], (64 - near.distance).astype(np.float32) / 8)
    half = np.divide(retrieval.grid.box[2:], 2).astype(np.float32)
    votes = voting.propose_poses(
        features.shapes,
        half,
        starts,
        keypoint_format.unpack_keypoints(near.keypoint),
        near.query_index,
        weights,
        MIN_VOTES,
    )
    votes[:, voting.OUTLIERS] /= FEW_OUTLIERS + OUTLIER_SHARE * len(near.picture) / max(len(starts), 1)
    order = np.argsort(-votes[:, voting.EVIDENCE], kind="stable")
    strong = np.count_nonzero(votes[:, voting.EVIDENCE] >= voting.MIN_STRONG_EVIDENCE)
    votes = votes[order[: strong + PROPOSALS_PER_NEIGHBOUR * k]]
    return near.picture[starts[votes[:, voting.GROUP].astype(np.int64)]], votes
