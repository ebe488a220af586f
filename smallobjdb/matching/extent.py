"""The extent of a thing, from the edges that several aligned views of it share.

Backgrounds differ from view to view, so their gradients cancel. The thing's own edges have the same place, direction
and sign in every view, so they add up.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from smallobjdb.matching.edge_fields import Doubles, Floats

MIN_STRENGTH = 0.45  # of the strong shared edges: anything weaker may be shared by chance
MAX_SHARE_OUTSIDE = 0.005  # of the shared edges that an outline may leave out, in each direction


def shared_edges(gradients: NDArray[np.complex64]) -> Floats:
    """(n, rows, columns) gradients, as x + iy -> (rows, columns) strengths of the edges that the views share.

    A view may be the negative of the first.
    """
    signed = gradients * np.sign((gradients * gradients[0].conj()).real.sum(axis=(1, 2), keepdims=True))
    return np.sqrt(_agreement(signed) * _agreement(signed * signed / (abs(signed) + np.float32(1e-6))))


def outline(edges: Floats) -> Doubles | None:
    """The convex hull of the strong shared edges, as (x, y) from the centre of the grid. None if there are none."""
    weights = edges - MIN_STRENGTH * np.quantile(edges[edges > 0], 0.95) if edges.any() else edges
    y, x = np.nonzero(weights > 0)
    if len(x) < 3:
        return None
    weights, kept, tails = weights[y, x], np.ones(len(x), bool), (MAX_SHARE_OUTSIDE, 1 - MAX_SHARE_OUTSIDE)
    for along in x, y, x + y, x - y:
        low, high = np.quantile(along, tails, weights=weights, method="inverted_cdf")
        kept &= (low <= along) & (along <= high)
    hull = cv2.convexHull(np.column_stack([x[kept], y[kept]]).astype(np.int32))[:, 0]
    return np.asarray(hull - (np.array(edges.shape[::-1]) - 1) / 2, np.float64)


def _agreement(vectors: NDArray[np.complexfloating]) -> Floats:
    """For each cell, the root of the summed products of different views' vectors; for a lone view, its length."""
    pairs = abs(vectors.sum(axis=0)) ** 2 - (len(vectors) > 1) * (abs(vectors) ** 2).sum(axis=0)
    return np.sqrt(pairs.clip(0))
