"""Proposals from the region index: stored regions whose embeddings resemble the query's. It reads no pixels."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from smallobjdb import boxes
from smallobjdb.boxes import Pose
from smallobjdb.features.regions.records import REGION, decode_embeddings, expand_frame_masks, invert_quads
from smallobjdb.index.regions.layout import concatenate_records
from smallobjdb.index.regions.reader import find_similar_runs, read_regions
from smallobjdb.matching.scope import Scope
from smallobjdb.pixels.runs import compute_picture_masks
from smallobjdb.search.regions.framings import Framings
from smallobjdb.shards.view import View
from smallobjdb.storage.snapshot import Snapshot

MIN_PROPOSAL_SIMILARITY = 0.45
MIN_RELIABLE_SIMILARITY = 0.6  # On television, a stored region this similar is hardly ever another object.
MAX_RUNS = 512  # that one lookup reads from a shard
EXPANSION_ROUNDS, EXPANSION_REGION_COUNT = 2, 30


@dataclass(frozen=True, eq=False)
class Proposals:
    """One row for each picture that shows a region, by descending similarity."""

    pictures: NDArray[np.int64]
    poses: Pose
    """From the query's picture."""
    similarities: NDArray[np.float32]
    framing_indices: NDArray[np.intp]
    """The framing that each is most similar to."""
    is_truncated: bool
    """Whether a shard has more runs with a reliable region than were read."""


def look_up_regions(view: View, framings: Framings, scope: Scope, *, expand: bool) -> Proposals:
    """With `expand`, a similarity is averaged with that to the mean of the best regions (average query expansion)."""
    embeddings, mean = framings.embeddings, None
    for _ in range(1 + EXPANSION_ROUNDS * expand):
        results = view.map_shards(
            _look_up_on_shard, embeddings if mean is None else np.vstack([embeddings, mean]), scope
        )
        runs = np.concatenate([shard_runs for shard_runs, _, _ in results])
        regions = concatenate_records([shard_regions for _, shard_regions, _ in results], REGION)
        stored = decode_embeddings(regions["embedding"])
        framing_similarities = stored @ embeddings.T
        similarities = framing_similarities.max(axis=1)
        similarities = similarities if mean is None else (similarities + stored @ mean) / 2
        order = np.argsort(-similarities, kind="stable")
        best = order[similarities[order] >= MIN_RELIABLE_SIMILARITY][:EXPANSION_REGION_COUNT]
        if not len(best):
            break
        mean = stored[best].sum(axis=0) + embeddings.mean(axis=0)
        mean /= np.linalg.norm(mean)
    order = order[similarities[order] >= MIN_PROPOSAL_SIMILARITY]
    indices, offsets = expand_frame_masks(regions["frame_mask"][order])
    order = order[indices]
    nearest = framing_similarities[order].argmax(axis=1)
    poses = boxes.compose_poses(regions["quad"][order], invert_quads(framings.quads)[nearest])
    return Proposals(runs[order] + offsets, poses, similarities[order], nearest, any(result[2] for result in results))


def _look_up_on_shard(
    snapshot: Snapshot, embeddings: NDArray[np.float32], scope: Scope
) -> tuple[NDArray[np.int64], NDArray[np.void], bool]:
    """Return each similar region's run, the regions with only the frames in scope, and whether runs were left out."""
    is_scoped = scope.selection or scope.only is not None or scope.exclude is not None
    run_masks = compute_picture_masks(snapshot.rows.load_all(), scope.mask(snapshot)) if is_scoped else None
    # A signature's estimate is noisy, so the lookup asks for less than it needs.
    runs, estimates = find_similar_runs(snapshot, embeddings, MIN_PROPOSAL_SIMILARITY - 0.05, run_masks)
    runs, regions = read_regions(snapshot, np.sort(runs[:MAX_RUNS]).tolist())
    if run_masks is not None:
        regions["frame_mask"] &= run_masks[runs]
    is_similar = (decode_embeddings(regions["embedding"]) @ embeddings.T).max(axis=1) >= MIN_PROPOSAL_SIMILARITY
    is_similar &= regions["frame_mask"] != 0
    return (
        runs[is_similar] + snapshot.base,
        regions[is_similar],
        bool((estimates[MAX_RUNS:] >= MIN_RELIABLE_SIMILARITY).any()),
    )
