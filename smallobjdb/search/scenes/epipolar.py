"""Geometric verification for scenes with depth, whose matches no single homography explains."""

import cv2
import numpy as np
from numpy.typing import NDArray

Points = NDArray[np.floating]

_NEIGHBOUR_COUNT, _MIN_SHARED_NEIGHBOURS = 8, 3  # Random matches seldom share this many.
_MIN_MATCHES = 16  # Any seven matches fit a fundamental matrix.


def _find_neighbours(points: Points) -> NDArray[np.bool_]:
    """Return (n, n): whether point j is one of the `_NEIGHBOUR_COUNT` nearest other points of point i."""
    distances = np.square(points[:, None] - points).sum(axis=2)
    distances[distances == 0] = np.inf  # SIFT repeats a position with several orientations.
    return np.asarray(distances <= np.partition(distances, _NEIGHBOUR_COUNT, axis=1)[:, _NEIGHBOUR_COUNT - 1, None])


def find_epipolar_inliers(query_points: Points, points: Points, max_error: float) -> NDArray[np.bool_]:
    """Return which matches fit one fundamental matrix and also have the same neighbouring matches in both pictures.

    `query_points` and `points` are (n, 2) corresponding positions, the best match first, and n is at most a few
    thousand. `max_error` is the distance from the epipolar line in the same units. A line constrains only one
    coordinate, so the neighbourhood test removes the outliers that lie on it by chance. A plane passes too.
    """
    is_inlier = np.zeros(len(points), bool)
    if len(points) >= _MIN_MATCHES:
        scaled = query_points / max_error, points / max_error  # OpenCV's degeneracy tests assume units of pixels.
        matrix, mask = cv2.findFundamentalMat(*scaled, cv2.USAC_PROSAC, 1.0, 0.99, 1000)
        if matrix is not None and len(indices := np.flatnonzero(mask)) >= _MIN_MATCHES:
            shared = _find_neighbours(query_points[indices]) & _find_neighbours(points[indices])
            is_inlier[indices] = shared.sum(axis=1) >= _MIN_SHARED_NEIGHBOURS
    return is_inlier
