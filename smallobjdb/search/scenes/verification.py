"""Verification of a candidate: it is aligned with the query, and their gradients are correlated in each grid cell."""

import functools
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from smallobjdb.features import keypoint_format
from smallobjdb.features.extraction import extract_features
from smallobjdb.features.keypoint_format import Features
from smallobjdb.index.minibof.bag_geometry import MAX_ZOOM, compute_grid_cover, compute_grid_mismatch
from smallobjdb.index.minibof.bags import POSITION_STEPS
from smallobjdb.index.minibof.candidates import CANDIDATE, SceneCandidates
from smallobjdb.index.minibof.words import make_flat_quantiser, order_by_scale
from smallobjdb.index.scenes.confidence import compute_pixel_log_odds
from smallobjdb.jit import kernel
from smallobjdb.media.stills import resize_antialiased
from smallobjdb.pixels.decoding import read_grey
from smallobjdb.pixels.sift_features import read_stored_model
from smallobjdb.search.scenes.epipolar import Points, find_epipolar_inliers
from smallobjdb.storage.snapshot import Snapshot

Grey = NDArray[np.uint8]
Floats = NDArray[np.float32]
Pose = NDArray[np.float64]
"""The (3, 3) transform from the query to a stored picture, both in unit coordinates."""

MATCHED_FEATURES = 1024  # Only this many of each picture's features are matched.
MIN_RELIABLE_MATCHES = 12  # A pose with this many inlier words is rarely a false positive.
_REFIT_PIXELS = 256 * 256  # A homography is found as often at this size as at twice the width, in a third of the time.
_SIDE = 200  # Pictures are compared at this size, at which lettering still differs and compression has averaged out.
_GRID = 10  # cells to a side
_BLUR_SIGMA = 1.0
_GRADIENT_NOISE = 0.4  # Heavy compression changes a gradient by about this many grey levels a pixel.
_MIN_FULL_GRADIENT = 1.5  # A cell with a lower RMS gradient in both pictures has a proportionally lower weight.
_MAX_GRADIENT = 6  # Gradients are clipped, so that one strong edge does not dominate its cell.
_MAX_BAR_GREY = 24  # A black bar is no lighter than this after compression.
_MIN_CORRELATION, _FULL_CORRELATION = 0.35, 0.7  # A cell's agreement rises from 0 to 1 over this range.
_MAX_COVER_TO_REFIT = 0.8  # A pose from the bags with a higher cover is not refitted.
_MAX_HAMMING = 72  # between the signatures of two matching features
_MAX_REPROJECTION = 0.012  # as a fraction of the picture's side
_MIN_INLIERS = 7  # Any four matches fit a homography, and random matches add one or two.
_EPIPOLAR_PIXELS = 400 * 400  # Another viewpoint has twice as many matches at this size as at _REFIT_PIXELS.
_MAX_EPIPOLAR_ERROR = 0.006  # as a fraction of the picture's side
_MIN_EPIPOLAR_INLIERS = 20  # Unrelated pictures reach about this many.
# A scene with depth has a confidence of 0.5 when the weakest of these measures equals its value here.
_EVEN_EPIPOLAR_INLIERS, _EVEN_PARALLAX_FRACTION, _EVEN_HULL_AREA, _EVEN_CAMERA_MOTION = 40, 0.2, 0.17, 0.012
_DEPTH_LOG_ODDS_SLOPE = 4.0
_TICKER_TOP = 0.82  # A scrolling ticker under a static picture also fits an epipolar geometry.


@dataclass(frozen=True)
class QueryImage:
    """The features and pixels of a query, ready for verification."""

    features: Features
    """Coarsest first."""
    size: tuple[float, float]
    downscaled: Grey

    @staticmethod
    def from_features(features: Features, size: tuple[float, float], grey: Grey) -> QueryImage:
        return QueryImage(
            features[order_by_scale(features)[:MATCHED_FEATURES]], size, resize_antialiased(grey, (_SIDE, _SIDE))
        )

    @functools.cached_property
    def gradients(self) -> Floats:
        return _compute_gradients(self.downscaled)

    @functools.cached_property
    def content_mask(self) -> Grey:
        """A mask that is 0 on the bars of a letterbox, because their edges would match any letterboxed picture."""
        inside = np.zeros_like(self.downscaled)
        rows, columns = (np.flatnonzero(self.downscaled.max(axis=axis) > _MAX_BAR_GREY) for axis in (1, 0))
        if len(rows):
            inside[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1] = 1
        return inside


def _compute_gradients(grey: Grey) -> Floats:
    """Return (side, side, 2): the horizontal and vertical gradients, in grey levels per pixel."""
    smooth = cv2.GaussianBlur(grey.astype(np.float32), (5, 5), _BLUR_SIGMA)
    gradients = cv2.merge([cv2.Sobel(smooth, cv2.CV_32F, dx, 1 - dx, scale=1 / 8) for dx in (1, 0)])
    return np.asarray(gradients.clip(-_MAX_GRADIENT, _MAX_GRADIENT), np.float32)


@kernel
def _compute_cell_means(a: Floats, b: Floats, mask: Grey) -> Floats:
    """Return (4, grid, grid, 2): the means of a * a, b * b, a * b and 1 in each cell, with zeros outside `mask`."""
    means, cell = np.zeros((4, _GRID, _GRID, 2), np.float32), _SIDE // _GRID
    for y in range(_SIDE):
        for column in range(_GRID):
            for axis in range(2):
                aa = bb = ab = area = np.float32(0)
                for x in range(column * cell, (column + 1) * cell):
                    weight, left_value, right_value = np.float32(mask[y, x]), a[y, x, axis], b[y, x, axis]
                    aa, bb = aa + weight * left_value * left_value, bb + weight * right_value * right_value
                    ab, area = ab + weight * left_value * right_value, area + weight
                for index, total in enumerate((aa, bb, ab, area)):
                    means[index, y // cell, column, axis] += total / np.float32(cell * cell)
    return means


def _make_unit_transform(width: int, height: int) -> Pose:
    """Return the transform to unit coordinates from OpenCV's, whose origin is the centre of the first pixel."""
    return np.array([[1 / width, 0, 0.5 / width], [0, 1 / height, 0.5 / height], [0, 0, 1]])


def _compute_jacobian(pose: Pose) -> NDArray[np.float64]:
    """Return the (2, 2) Jacobian of `pose` at the centre of the query."""
    moved = pose @ [[0.5, 0.51, 0.5], [0.5, 0.5, 0.51], [1, 1, 1]]
    positions = moved[:2] / moved[2]
    return 100 * (positions[:, 1:] - positions[:, :1])


def compare_pixels(query: QueryImage, grey: Grey, pose: Pose) -> tuple[float, float]:
    """Return the cover and the mismatch, as defined by `BagAgreement`, from the gradient correlations under `pose`."""
    zoom = np.linalg.norm(_compute_jacobian(pose), axis=1).clip(1 / MAX_ZOOM, MAX_ZOOM)
    width, height = np.minimum(np.rint(_SIDE / zoom), grey.shape[::-1]).astype(int).tolist()
    warp = np.linalg.inv(_make_unit_transform(width, height)) @ pose @ _make_unit_transform(_SIDE, _SIDE)
    small, size, flags = (
        resize_antialiased(grey, (width, height)),
        (_SIDE, _SIDE),
        cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
    )
    aligned = cv2.warpPerspective(small, warp, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    overlap = cv2.bitwise_and(cv2.warpPerspective(np.ones_like(small), warp, size, flags=flags), query.content_mask)
    mask = np.asarray(cv2.erode(overlap, np.ones((7, 7), np.uint8)), np.uint8)
    aa, bb, ab, area = _compute_cell_means(query.gradients, _compute_gradients(np.asarray(aligned)), mask)
    # Both directions must agree, because any two paragraphs in one font have the same vertical gradients.
    correlation = ((ab + _GRADIENT_NOISE**2) / np.sqrt((aa + _GRADIENT_NOISE**2) * (bb + _GRADIENT_NOISE**2))).min(
        axis=2
    )
    weights = np.minimum(np.maximum(aa, bb).mean(axis=2) / _MIN_FULL_GRADIENT**2, 1) * area[..., 0]
    agreements = ((correlation - _MIN_CORRELATION) / (_FULL_CORRELATION - _MIN_CORRELATION)).clip(0, 1)
    grids = weights.ravel().astype(np.float64), agreements.ravel().astype(np.float64)
    return compute_grid_cover(*grids), compute_grid_mismatch(*grids)


def _match_features(snapshot: Snapshot, query: QueryImage, grey: Grey, max_pixels: float) -> tuple[Points, Points]:
    """Return the positions of matching features in `query` and in `grey`, in unit coordinates, nearest match first."""
    scale = min((max_pixels / grey.size) ** 0.5, 1)
    width, height = (max(round(scale * side), 1) for side in grey.shape[::-1])
    features = extract_features(
        resize_antialiased(grey, (width, height)), read_stored_model(snapshot), max_count=MATCHED_FEATURES
    )
    if min(len(query.features), len(features)) < _MIN_INLIERS:
        return np.empty((0, 2)), np.empty((0, 2))
    nearest = make_flat_quantiser(features.signatures).assign_cells(query.features.signatures) % len(features)
    distances = np.bitwise_count(query.features.signatures ^ features.signatures[nearest]).sum(axis=1)
    order = np.argsort(distances, kind="stable")
    order = order[np.sort(np.unique(nearest[order], return_index=True)[1])]  # PROSAC needs the best match first.
    order = order[distances[order] <= _MAX_HAMMING]
    query_points = keypoint_format.unpack_keypoints(query.features.keypoints[order])[:, :2] / query.size
    return query_points, keypoint_format.unpack_keypoints(features.keypoints[nearest[order]])[:, :2] / (width, height)


def _fit_homography(query_points: Points, points: Points) -> tuple[Pose, NDArray[np.bool_]] | None:
    """Return the dominant homography and its inlier mask, or None if there is no plausible one."""
    if len(points) < _MIN_INLIERS:
        return None
    matrix, mask = cv2.findHomography(query_points, points, cv2.USAC_PROSAC, _MAX_REPROJECTION, maxIters=400)
    if matrix is None or mask.sum() < _MIN_INLIERS:
        return None
    pose = np.asarray(matrix, np.float64)
    return (pose, mask.ravel() > 0) if MAX_ZOOM**-2 < np.linalg.det(_compute_jacobian(pose)) < MAX_ZOOM**2 else None


def _select_epipolar_inliers(query_points: Points, points: Points) -> tuple[Points, Points]:
    indices = np.flatnonzero(np.maximum(query_points[:, 1], points[:, 1]) < _TICKER_TOP)
    indices = indices[find_epipolar_inliers(query_points[indices], points[indices], _MAX_EPIPOLAR_ERROR)]
    return query_points[indices], points[indices]


def _compute_depth_log_odds(query_points: Points, points: Points) -> float:
    """Return the log-odds that these epipolar inliers show one scene with depth from two viewpoints.

    Without parallax, or from a static camera, the pixel comparison applies, and a shared layout must not overrule it.
    """
    if not (plane := _fit_homography(query_points, points)):
        return -np.inf
    is_planar = plane[1]
    hull_area = min(cv2.contourArea(cv2.convexHull(side.astype(np.float32))) for side in (query_points, points))
    ratios = [
        len(points) / _EVEN_EPIPOLAR_INLIERS,
        (1 - is_planar.mean()) / _EVEN_PARALLAX_FRACTION,
        hull_area / _EVEN_HULL_AREA,
        np.quantile(np.linalg.norm(points - query_points, axis=1), 0.25) / _EVEN_CAMERA_MOTION,
    ]
    return _DEPTH_LOG_ODDS_SLOPE * float(np.log(max(min(ratios), 1e-9)))


def verify_candidates(
    snapshot: Snapshot, images: list[QueryImage], candidates: SceneCandidates, should_refit: NDArray[np.bool_]
) -> tuple[SceneCandidates, NDArray[np.float64]]:
    """Return `candidates` with the cover, mismatch and match count of their best pose, and their log-odds.

    A homography or an epipolar geometry needs the picture's features to be extracted again, so they are fitted only
    where `should_refit` is set.
    """
    verified, depth_log_odds = candidates.copy(), np.full(len(candidates), -np.inf)
    for index in np.argsort(candidates["picture"]).tolist():  # Frames are decoded fastest in order.
        candidate = verified[index]
        query, grey, pose = images[candidate["query"]], read_grey(snapshot, int(candidate["picture"])), np.eye(3)
        if candidate["matches"]:
            pose[:2] = candidate["pose"] / (1, 1, POSITION_STEPS)
        candidate["cover"], candidate["mismatch"] = compare_pixels(query, grey, pose)
        if not should_refit[index] or candidate["cover"] >= _MAX_COVER_TO_REFIT:
            continue
        area = min(abs(float(np.linalg.det(pose))), 1) if candidate["matches"] >= MIN_RELIABLE_MATCHES else 1
        matches = _match_features(snapshot, query, grey, _REFIT_PIXELS / area)
        if (plane := _fit_homography(*matches)) and (refit := compare_pixels(query, grey, plane[0]))[0] > candidate[
            "cover"
        ]:
            candidate["cover"], candidate["mismatch"], candidate["matches"] = *refit, plane[1].sum()
        is_rejected = compute_pixel_log_odds(verified[index : index + 1])[0] < 0
        if is_rejected and len(_select_epipolar_inliers(*matches)[0]) >= _MIN_EPIPOLAR_INLIERS:
            matches = _match_features(snapshot, query, grey, _EPIPOLAR_PIXELS)
            depth_log_odds[index] = _compute_depth_log_odds(*_select_epipolar_inliers(*matches))
    return verified, np.maximum(compute_pixel_log_odds(verified), depth_log_odds)


def compute_pose_log_odds(query: QueryImage, grey: Grey, pose: Pose) -> float:
    """Return the log-odds that `grey`, aligned by `pose`, shows the scene of `query`."""
    candidates = np.zeros(1, CANDIDATE)
    candidates["cover"], candidates["mismatch"] = compare_pixels(query, grey, pose)
    return float(compute_pixel_log_odds(candidates)[0])
