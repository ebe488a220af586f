"""Clusters of stored links, which supply seeds and candidate instances.

This module reads no pixels and searches no index. A link maps a box from one picture into another, so a path of links
gives an approximate pose of one object in many pictures.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from smallobjdb import boxes
from smallobjdb.boxes import Box
from smallobjdb.catalog.instances import Instances
from smallobjdb.index.graph import link_store
from smallobjdb.jit import inline, kernel
from smallobjdb.mining.hypotheses import make_instances
from smallobjdb.mining.priors import LinkTable, compute_link_window
from smallobjdb.mining.sampler import Probe
from smallobjdb.shards.view import View
from smallobjdb.storage.filters import PictureFilter

Doubles = NDArray[np.float64]
Integers = NDArray[np.int64]
Masks = NDArray[np.uint16]

MIN_LINK_OVERLAP = 0.4  # to follow a link, as a fraction of the smaller box
MAX_NESTED_AREA_FRACTION = 1 / 12  # of a visited background region; a smaller link in it can still be a seed
MAX_RESERVED = 96  # regions linked to a seed, which other seeds of the same round must avoid


class _Graph(NamedTuple):
    """Links in compressed rows: those of node n, best first, run from starts[n] to starts[n + 1]."""

    starts: Integers
    partners: Integers
    boxes: Doubles
    poses: Doubles


@inline
def _compute_intersection_area(a: Doubles, x: float, y: float, width: float, height: float) -> float:
    overlap_width, overlap_height = (
        min(a[0] + a[2], x + width) - max(a[0], x),
        min(a[1] + a[3], y + height) - max(a[1], y),
    )
    return max(overlap_width, 0.0) * max(overlap_height, 0.0)


@kernel
def _compute_support(graph: _Graph, weights: Doubles) -> Doubles:
    """For each link, the weights of all links in its picture, each in proportion to its IoU with it."""
    totals = np.zeros(len(weights))
    for node in range(len(graph.starts) - 1):
        for i in range(graph.starts[node], graph.starts[node + 1]):
            for j in range(graph.starts[node], graph.starts[node + 1]):
                a, b = graph.boxes[i], graph.boxes[j]
                intersection = _compute_intersection_area(a, b[0], b[1], b[2], b[3])
                totals[i] += weights[j] * intersection / (a[2] * a[3] + b[2] * b[3] - intersection + 1e-9)
    return totals


@kernel
def _traverse_links(graph: _Graph, box: Doubles, nodes: Integers, poses: Doubles, count: int, limit: int) -> int:
    """Breadth-first search from the first `count` nodes and poses, until the arrays are full. Returns their count.

    Only the links of the first `limit` are followed.
    """
    u, v, head = box[0] + box[2] / 2, box[1] + box[3] / 2, 0
    while head < min(count, limit):
        p = poses[head]
        width, height = np.hypot(p[0, 0] * box[2], p[0, 1] * box[3]), np.hypot(p[1, 0] * box[2], p[1, 1] * box[3])
        x, y = p[0, 0] * u + p[0, 1] * v + p[0, 2] - width / 2, p[1, 0] * u + p[1, 1] * v + p[1, 2] - height / 2
        for link in range(graph.starts[nodes[head]], graph.starts[nodes[head] + 1]):
            link_box, step = graph.boxes[link], graph.poses[link]
            if count == len(nodes):
                return count
            if _compute_intersection_area(link_box, x, y, width, height) < MIN_LINK_OVERLAP * min(
                width * height, link_box[2] * link_box[3]
            ):
                continue
            q, nodes[count], is_new = poses[count], graph.partners[link], True
            for row in range(2):
                for column in range(3):
                    q[row, column] = step[row, 0] * p[0, column] + step[row, 1] * p[1, column]
                q[row, 2] += step[row, 2]
            area = abs(q[0, 0] * q[1, 1] - q[0, 1] * q[1, 0]) * box[2] * box[3]
            for other in range(count):
                if nodes[other] == nodes[count]:
                    r = poses[other]
                    dx = (r[0, 0] - q[0, 0]) * u + (r[0, 1] - q[0, 1]) * v + r[0, 2] - q[0, 2]
                    dy = (r[1, 0] - q[1, 0]) * u + (r[1, 1] - q[1, 1]) * v + r[1, 2] - q[1, 2]
                    is_new &= dx * dx + dy * dy > area / 2
            count += is_new
        head += 1
    return count


@kernel
def _mark_coverage(graph: _Graph, nodes: Integers, regions: Doubles, min_area_fraction: float, masks: Masks) -> None:
    """Set the bits of the points that lie in `regions`. A link's mask has a bit for each of 4x4 points in its box.

    Links with less than `min_area_fraction` of a region's area are skipped.
    """
    for i in range(len(nodes)):
        x, y, width, height = regions[i, 0], regions[i, 1], regions[i, 2], regions[i, 3]
        for link in range(graph.starts[nodes[i]], graph.starts[nodes[i] + 1]):
            link_box = graph.boxes[link]
            for point in range(16 if link_box[2] * link_box[3] >= min_area_fraction * width * height else 0):
                u, v = (
                    link_box[0] + link_box[2] * (point % 4 + 0.5) / 4,
                    link_box[1] + link_box[3] * (point // 4 + 0.5) / 4,
                )
                if x <= u <= x + width and y <= v <= y + height:
                    masks[link] |= np.uint16(1 << point)


class LinkClusters:
    """The links of `pictures` in both directions, with a coverage mask for each."""

    def __init__(self, view: View, pictures: Integers, selection: PictureFilter | None, seed: int) -> None:
        parts = view.scatter_by_shard(link_store.read_links, pictures, lambda indices: (pictures[indices],))
        links = np.concatenate([np.empty(0, link_store.LINK), *(part for _, part in parts)])
        links = links[view.match_pictures(links["partner"], selection)]
        links = np.concatenate([links, link_store.reverse_links(links[~np.isin(links["partner"], pictures)])])
        links = links[np.lexsort((-links["score"], links["picture"]))]
        self._view, self._links = view, (table := LinkTable.from_links(view, links))
        self.pictures = np.union1d(table.pictures, table.partners)
        starts = np.r_[np.searchsorted(table.pictures, self.pictures), len(table.pictures)]
        self._graph = _Graph(starts, np.searchsorted(self.pictures, table.partners), table.boxes, table.poses)
        self._masks = np.zeros(len(table.pictures), np.uint16)
        # `seed` only breaks ties. Sliding links rank last, and the first that is classified as text covers its row.
        # Lasting links rank first, or the many links of headlines near a channel's logo would exhaust the budget.
        support = _compute_support(self._graph, np.log2(table.scores) * np.where(table.sliding, 0.1, 1))
        self._support = (
            support * np.select([table.sliding, table.lasting], [0.1, 8], 1) * np.isin(table.pictures, pictures)
        )
        self._order = np.lexsort((np.random.default_rng(seed).random(len(support)), -self._support))
        self._order = self._order[self._support[self._order] > 0]

    @property
    def spent(self) -> float:
        """The fraction of the links that are covered."""
        return float(np.mean(np.bitwise_count(self._masks) >= 8)) if len(self._masks) else 1.0

    def find_linked(self, box: Box, rows: Instances, count: int, *, one_step: bool = False) -> Instances:
        """Return up to `count` unverified regions that are linked to `rows`, in breadth-first order."""
        rows = self._filter_linked(rows)
        nodes, poses = np.empty(len(rows) + count, np.int64), np.empty((len(rows) + count, 2, 3))
        nodes[: len(rows)], poses[: len(rows)] = np.searchsorted(self.pictures, rows["picture"]), rows["pose"]
        limit = len(rows) if one_step else len(nodes)
        new = slice(len(rows), _traverse_links(self._graph, np.array(box, np.float64), nodes, poses, len(rows), limit))
        return make_instances(self._view, box, self.pictures[nodes[new]], poses[new])

    def visit(self, rows: Instances, *, is_object: bool) -> None:
        """Mark the links in `rows` as covered. A background region may contain a much smaller object."""
        self._mark_links(rows, self._masks, 0 if is_object else MAX_NESTED_AREA_FRACTION)

    def visit_zone(self, row: np.void, *, is_text: bool) -> None:
        """Mark as covered every link that stays in one zone of a channel's screen, such as a clock or a desk.

        A text zone includes all sliding links of its row. Any other zone excludes links under a third of its area.
        """
        links, picture_row, (x, y, width, height) = self._links, self._view.pictures[int(row["picture"])], row["box"]
        centres = links.boxes[:, :2] + links.boxes[:, 2:] / 2
        is_same_row = (
            links.level & (abs(centres[:, 1] - y - height / 2) < height / 2) & (links.boxes[:, 3] < 2 * height)
        )
        is_inside = (links.sliding & is_text) | (abs(centres[:, 0] - x - width / 2) < width / 2)
        is_inside &= is_text | (links.boxes[:, 2:].prod(axis=1) > width * height / 3)
        self._masks[is_same_row & is_inside & (links.channels == picture_row["channel"])] = 0xFFFF

    def iter_seeds(self, count: int) -> Iterator[Probe]:
        """Yield up to `count` uncovered links by descending support, at most one per cluster."""
        self._order = self._order[np.bitwise_count(self._masks[self._order]) < 8]
        reserved = np.zeros_like(self._masks)
        for link in self._order.tolist():
            if not count:
                return
            if int(reserved[link] | self._masks[link]).bit_count() < 8:
                picture, count = int(self._links.pictures[link]), count - 1
                window = compute_link_window(self._view.pictures[picture], self._links.boxes[link])
                seed_rows = make_instances(self._view, window, [picture], boxes.make_scaling(1, 1))
                self._mark_links(
                    np.concatenate([seed_rows, self.find_linked(window, seed_rows, MAX_RESERVED)]), reserved
                )
                self._masks[link] = 0xFFFF
                yield Probe(picture, window, float(self._support[link]))

    def _filter_linked(self, rows: Instances) -> Instances:
        before, after = (np.searchsorted(self.pictures, rows["picture"], side) for side in ("left", "right"))
        return rows[before < after]

    def _mark_links(self, rows: Instances, masks: Masks, min_area_fraction: float = 0) -> None:
        rows = self._filter_linked(rows)
        nodes = np.searchsorted(self.pictures, rows["picture"])
        _mark_coverage(self._graph, nodes, rows["box"].astype(np.float64), float(min_area_fraction), masks)
