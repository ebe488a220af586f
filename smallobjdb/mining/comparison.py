"""The adapter to region search: exemplars become a query region, and matches become instances in their plane."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from smallobjdb import boxes
from smallobjdb.boxes import Box, Pose
from smallobjdb.catalog.instances import Instances, get_box
from smallobjdb.mining.hypotheses import make_instances, project_boxes
from smallobjdb.search.regions import engine
from smallobjdb.search.regions.engine import Match
from smallobjdb.search.regions.region import region_of_picture
from smallobjdb.shards.view import View

MIN_SIMILARITY = 0.5  # of edges, for a linked region to be used in box regression; chance is about 0.25
MIN_RESEMBLANCE = 0.7  # also required, since other words in the same layout have similar edges


class ExemplarComparison:
    """A query region made from `box` in the plane of `exemplars`. The first exemplar is the reference."""

    def __init__(self, view: View, box: Box, exemplars: Instances, hard_negatives: Instances | None = None) -> None:
        first = project_boxes(view, exemplars[:1], box)[0]
        self._view, self._box, self._to_first = view, box, first["pose"].astype(np.float64)
        region = region_of_picture(view, int(first["picture"]), boxes.pad_box(get_box(first), 1))
        # Disable subject matching: the centre of an object that fills its photo must not match alone.
        self.region = replace(region, template=replace(region.template, subject=None))
        if len(exemplars) > 1:
            self.region = self.region.with_instances(
                view, exemplars["picture"][1:], self._compute_region_poses(exemplars[1:])
            )
        if hard_negatives is not None and len(hard_negatives):
            self.region = self.region.with_instances(
                view, hard_negatives["picture"], self._compute_region_poses(hard_negatives), negative=True
            )

    def search(self, options: engine.SearchOptions, *, pooled: bool = False) -> list[Match]:
        """Search with the first exemplar's features, and if `pooled` also with those common to the others."""
        return engine.search(self._view, self.region if pooled else replace(self.region, instances=None), options)

    def track(self, rows: Instances, options: engine.SearchOptions) -> list[Match]:
        """Return the new matches that the tracker finds from `rows`."""
        odds = np.nan_to_num(rows["evidence"][:, 0]).tolist()
        seed_matches = [
            Match(int(row["picture"]), get_box(row), float(row["confidence"]), log_odds, pose, False)
            for row, log_odds, pose in zip(rows, odds, self._compute_region_poses(rows), strict=True)
        ]
        return engine.track(self._view, self.region, seed_matches, options)[len(seed_matches) :] if seed_matches else []

    def verify(self, rows: Instances, *, colours: bool = True) -> list[Match]:
        """Return a match for each of `rows`, with its refined pose and pixel evidence."""
        return (
            engine.verify(self._view, self.region, rows["picture"], self._compute_region_poses(rows), colours=colours)
            if len(rows)
            else []
        )

    def filter_by_similarity(self, rows: Instances) -> Instances:
        """Return the rows that resemble the exemplars, sorted by edge similarity, which becomes their confidence."""
        matches = self.verify(rows, colours=False)
        instances = self.to_instances(matches)
        instances["confidence"] = [match.evidence["similarity"] for match in matches]
        is_similar = np.array([match.evidence["inner_resemblance"] >= MIN_RESEMBLANCE for match in matches], bool)
        instances = instances[is_similar & (instances["confidence"] >= MIN_SIMILARITY)]
        return instances[np.argsort(-instances["confidence"], kind="stable")]

    def to_instances(self, matches: Sequence[Match]) -> Instances:
        poses = boxes.compose_poses(np.reshape([match.pose for match in matches], (-1, 2, 3)), self._to_first)
        return make_instances(self._view, self._box, [match.picture for match in matches], poses)

    def _compute_region_poses(self, rows: Instances) -> Pose:
        return boxes.compose_poses(rows["pose"].astype(np.float64), boxes.invert_pose(self._to_first))
