"""Incremental search for an object, with the same hits as a query of the whole archive."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from smallobjdb import boxes
from smallobjdb.catalog import instances, near_misses
from smallobjdb.catalog.instances import CONFIRMED, Instances, InstanceSearchResult
from smallobjdb.catalog.query_regions import PosedRegion
from smallobjdb.catalog.transaction import CatalogTransaction
from smallobjdb.index.scenes.groups import get_scene_labels
from smallobjdb.search.regions.engine import DEFAULT_CONFIDENCE, Match, SearchOptions, search
from smallobjdb.shards.view import View

RECENT_INSTANCES = 12  # The pictures of this many are searched again beside the new ones.


def find_instances(
    transaction: CatalogTransaction,
    member_id: int,
    posed: PosedRegion | None,
    pictures: NDArray[np.int64] | None,
    look_alikes: Sequence[int] = (),
) -> InstanceSearchResult:
    """Search these pictures, or with None all.

    A search learns from its own hits what the thing looks like and what only resembles it, and a day's pictures hold
    too few for that. A few pictures of the past are therefore searched with them: those of the object's exemplars and
    latest instances, and the `look_alikes`.
    """
    view, scope = transaction.archive, None
    if posed is None or (pictures is not None and not view.pictures.get_live_mask(pictures).any()):
        return InstanceSearchResult.from_hits(instances.allocate_instances(0))
    (region, from_plane), exemplars = posed, transaction.read_exemplars(member_id)
    confirmed = exemplars[exemplars["origin"] == CONFIRMED]
    poses = boxes.compose_poses(confirmed["pose"].astype(np.float64), boxes.invert_pose(from_plane))
    if pictures is not None:
        latest = instances.sample_uniformly(
            instances.read_rows(transaction, member_id, instances.list_object_pages(transaction, member_id)[-2:]),
            RECENT_INSTANCES,
        )
        scope = np.unique(
            np.concatenate([pictures, exemplars["picture"], latest["picture"], np.array(look_alikes, np.int64)])
        )
        scope = scope[view.pictures.get_live_mask(scope)]
    options = SearchOptions(
        limit=None, with_refused=True, min_near_miss_confidence=near_misses.MIN_CONFIDENCE, pictures=scope, warn=False
    )
    matches = search(view, region.with_instances(view, confirmed["picture"], poses), options)
    new_matches = matches
    if pictures is not None:
        new_matches = list(itertools.compress(matches, np.isin([match.picture for match in matches], pictures)))
    hits = [match for match in new_matches if match.confidence >= DEFAULT_CONFIDENCE]
    candidates = [
        match
        for match in new_matches
        if match.confidence < DEFAULT_CONFIDENCE and not match.evidence["negative_margin"] > 0
    ]
    negatives = [match for match in matches if match.evidence["negative_margin"] > 0]
    negatives.sort(key=lambda match: -match.evidence["correlation"])
    return InstanceSearchResult(*(_to_instances(view, part, posed) for part in (hits, negatives, candidates)))


def _to_instances(view: View, matches: list[Match], posed: PosedRegion) -> Instances:
    rows = instances.allocate_instances(len(matches))
    if matches:
        rows["picture"], rows["box"] = [match.picture for match in matches], [match.box for match in matches]
        rows["pose"] = boxes.compose_poses(np.array([match.pose for match in matches]), posed.from_plane)
        rows["confidence"], rows["scene"] = (
            [match.confidence for match in matches],
            get_scene_labels(view, rows["picture"]),
        )
    return rows
