"""Finding look-alikes among a search's own hits, such as a sister channel's logo that differs by one digit.

A hit may differ from the region in one part because something hides it there, or because it is another thing. Whatever
hides a thing is different each time, so it cancels in the mean of several independent hits. If the hits fall into two
groups whose means are copies of each other in most parts, and show different edges in another, they are two things.
"""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from smallobjdb.matching.edge_fields import EdgeFields, Floats
from smallobjdb.matching.evidence import Candidates
from smallobjdb.matching.template import Exemplars, Template
from smallobjdb.search.regions.state import MIN_REVISED_LOG_ODDS

Mask = NDArray[np.bool_]

MIN_SUSPECT_PARTS = 0.8  # in the median part, against the template, for a candidate to be looked at
MIN_SUSPECT_CONFLICT = 0.25  # low, since a consensus that has taken in both looks lies between them
MAX_SUSPECT_SQUEEZE = 0.1  # a graphic keeps its proportions, and two prints of one board seldom do
MIN_WITNESSES = 3  # occurrences on each side
MAX_VIEWS = 20  # of the suspects, and as many of the other copies
STARTS = 4  # principal components of the views, each of which suggests a way to part them
PART = 7  # cells along the window in which two means are compared
RIM = 9  # cells. A part that is centred nearer the edge holds whatever stands beside the thing.
MIN_COPY_CORRELATION = 0.95  # of the two means, in the better half of their ink
MIN_CONFLICT = 0.4  # the edges that both groups have in some part and do not share, against those of a typical part
MIN_REGION_LEAD = 0.15  # by which the region's correlation with one side must be higher, where the two differ


def copies_and_suspects(found: Candidates) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The candidates that are near copies, best first, and those that are but for some part.

    Instances of one look-alike measure nearly the same, so suspects with close fellows among the others come first.
    """
    near = (found["median_part"] > MIN_SUSPECT_PARTS) & (found["negative_margin"] < 0) & (found["visible"] > 0.95)
    near &= (found["squeeze"] < MAX_SUSPECT_SQUEEZE) & (found["log_odds"] > MIN_REVISED_LOG_ODDS)
    copies = np.flatnonzero(near)[np.argsort(-found["worst_part_similarity"][near], kind="stable")]
    chosen = np.flatnonzero(near & (found["edge_conflict"] > MIN_SUSPECT_CONFLICT))
    chosen = chosen[np.argsort(-found["strong_parts"][chosen], kind="stable")[: 10 * MAX_VIEWS]]
    points = np.column_stack([found[name][chosen] for name in ("similarity", "correlation", "worst_part", "conflict")])
    distances = np.sort(abs(points[:, None] - points).sum(axis=2))[:, : 2 * MIN_WITNESSES].sum(axis=1)
    return copies, chosen[np.argsort(distances, kind="stable")]


class _Split(NamedTuple):
    conflict: float
    means: Floats
    """(2, 2 * cells) each group's gradients where the two conflict, with length 1."""


def find(template: Template, views: Exemplars) -> tuple[Mask, Mask] | None:
    """If independent views show two things: which of them show the region's, and which the other."""
    described = template.describe(views)
    signed, shape = described.signed, (len(template.window) // template.grid.stride, template.grid.stride)
    # A view's product with itself is mostly its own background, which would make it a group by itself.
    residuals = signed - signed.mean(axis=0)
    table = residuals @ residuals.T * ~np.eye(len(views), dtype=bool)
    starts = (vector > (vector.min() + vector.max()) / 2 for vector in np.linalg.eigh(table)[1].T[-STARTS:])
    splits = [split for start in starts if (split := _settled(described, shape, start))]
    if not splits or (best := max(splits, key=lambda split: split.conflict)).conflict < MIN_CONFLICT:
        return None
    own = template.described.signed[0] * best.means.any(axis=0)
    lead = float(own @ (best.means[0] - best.means[1]) / (np.linalg.norm(own) + 1e-9))
    if abs(lead) < MIN_REGION_LEAD:
        return None
    margins = signed @ (best.means[0] - best.means[1]) * np.sign(lead)
    return margins > margins.max() / 4, margins < margins.min() / 4


def _settled(views: EdgeFields, shape: tuple[int, int], first: Mask) -> _Split | None:
    """Two-means from a first guess at the groups, on the parts in which their means differ most."""
    for _ in range(4):
        if (fewest := min(first.sum(), (~first).sum())) < MIN_WITNESSES:
            return None
        (means, ink, alike), (_, _, unsigned) = (_compared(each, shape, first) for each in (views.signed, views.fine))
        # An outline that is light in one group and dark in the other has the same edges, so it is no conflict.
        conflict = np.pad((ink * (1 - np.maximum(abs(alike), unsigned)))[RIM:-RIM, RIM:-RIM], RIM)
        differing = cv2.dilate((conflict >= conflict.max() / 2).astype(np.uint8), np.ones((PART - 2,) * 2, np.uint8))
        means *= np.tile(differing.ravel(), 2)
        means /= np.linalg.norm(means, axis=1, keepdims=True) + 1e-9
        before, first = first, views.signed @ (means[0] - means[1]) > 0
        if (first == before).all():
            break
    if np.quantile(alike, 0.6, weights=ink + 1e-12, method="inverted_cdf") < MIN_COPY_CORRELATION:
        return None
    typical = np.square(ink).sum() / (ink.sum() + 1e-12) + 1e-12
    return _Split(float(conflict.max() / typical * (1 - 1 / fewest)), means)  # a few may share a background by chance


def _compared(fields: Floats, shape: tuple[int, int], first: Mask) -> tuple[Floats, Floats, Floats]:
    """Two groups' means, and for the part around each cell, the lesser of their energies and their correlation.

    A group's energy is the mean product of two different views, to which backgrounds and noise add nothing.
    """

    def by_part(products: Floats) -> Floats:
        return np.asarray(cv2.blur(products.reshape(-1, *shape).sum(axis=0), (PART, PART)), np.float32)

    groups = fields[first], fields[~first]
    means = np.array([group.mean(axis=0) for group in groups])
    aa, bb = (
        by_part((len(group) * mean**2 - np.square(group).mean(axis=0)) / (len(group) - 1)).clip(1e-12)
        for group, mean in zip(groups, means, strict=True)
    )
    return means, np.minimum(aa, bb), by_part(means[0] * means[1]) / np.sqrt(aa * bb)
