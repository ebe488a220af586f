"""The kernels behind region search, each on input whose answer is known."""

import cv2
import numpy as np
import pytest

from smallobjdb import boxes
from smallobjdb.demos.synthetic import render_landscape
from smallobjdb.features.keypoint_format import Features, pack_keypoints, unpack_keypoints
from smallobjdb.matching import comparison, confidence, scanning, voting
from smallobjdb.matching.evidence import candidates_at
from smallobjdb.media.stills import convert_array_to_still
from smallobjdb.search.regions import pooling
from smallobjdb.search.regions.query_features import project_features
from smallobjdb.search.regions.region import region_of_still

IDENTITY = boxes.make_scaling(1, 1)
SCENERY = cv2.cvtColor(render_landscape(3, 400, 300), cv2.COLOR_RGB2GRAY)


def make_template(grey, box):
    return region_of_still(convert_array_to_still(grey, grey.size), box, None).template


def measure_patches(template, patches):
    references = template.consensus, template.described, template.rivals
    measures, products = comparison.compare(
        patches, template.grid.stride, template.window, template.grid.core, *references
    )
    return dict(zip(comparison.MEASURES, measures[0], strict=True), inverted=products[0, 0] < 0)


def make_random_features(random, count):
    columns = random.uniform((0, 0, 1.5, 0, 0), (100, 100, 3, 2 * np.pi, 2), (count, 5))
    columns[:, 4] //= 1
    return Features(pack_keypoints(columns), random.integers(0, 2**64, (count, 4), np.uint64))


def test_voting_recovers_pose_with_ten_outliers_per_inlier():
    random = np.random.default_rng(0)
    features, pose = make_random_features(random, 12), np.array([[1.2, -1.6, 300], [1.6, 1.2, 40]])
    query_features, keypoints = (
        project_features(features, IDENTITY, (0, 0, 100, 100)),
        unpack_keypoints(features.keypoints),
    )
    keypoints[:, :2] = boxes.map_points(pose, keypoints[:, :2])
    keypoints[:, 2:] = np.column_stack(
        [2 * keypoints[:, 2], keypoints[:, 3] + np.arctan2(1.6, 1.2), 1 - keypoints[:, 4]]
    )
    stored = np.concatenate(
        [unpack_keypoints(make_random_features(random, 120).keypoints) * np.float32([5, 5, 2, 1, 1]), keypoints]
    )
    half, starts = np.float32([50, 50]), np.array([0, 132])
    (best,) = voting.propose_poses(
        query_features.shapes, half, starts, stored, np.arange(132) % 12, np.full(132, 4, np.float32), 10.0
    )
    assert (best[voting.INLIERS], best[voting.INVERTED]) == (12, 1)
    from_centre = boxes.compose_poses(pose, np.array([[1, 0, 50], [0, 1, 50]]))
    assert best[voting.POSE : voting.POSE + 6] == pytest.approx(from_centre.ravel(), abs=0.02)


def test_alignment_undoes_perspective_in_any_colours():
    template = make_template(SCENERY, (150, 170, 100, 80))
    homography = np.array([[1.2, 0.08, -10], [0.04, 1.12, -8], [4e-4, 2e-4, 1]])
    other, warps = (
        200 - cv2.warpPerspective(SCENERY, homography, (400, 300)) // 2,
        template.grid.convert_poses(IDENTITY[None]),
    )
    true = homography @ warps[0]
    warps[0, :2, 2] = true[:2, 2] / true[2, 2] + (4, -3)
    before, after = (
        measure_patches(template, template.grid.sample_patches([other], warps)),
        measure_patches(template, template.align([other], warps)),
    )
    corners = np.array([[[-20.0, -16], [20, -16], [20, 16], [-20, 16]]])
    assert cv2.perspectiveTransform(corners, warps[0]) == pytest.approx(cv2.perspectiveTransform(corners, true), abs=1)
    assert before["similarity"] < 0.5 < 0.85 < after["similarity"]
    assert after["inverted"]


def test_local_change_lowers_worst_part_more_than_mean():
    template, other = make_template(SCENERY, (150, 170, 100, 80)), SCENERY.copy()
    other[195:225, 185:215] = SCENERY[250:280, 40:70]
    results = measure_patches(
        template, template.grid.sample_patches([other], template.grid.convert_poses(IDENTITY[None]))
    )
    assert results["worst_part"] < 0.5 < 0.75 < results["correlation"] < results["median_part"]


def test_only_visible_part_is_scored():
    template = make_template(SCENERY, (150, 170, 100, 80))
    results = measure_patches(
        template, template.grid.sample_patches([SCENERY[:, :210]], template.grid.convert_poses(IDENTITY[None]))
    )
    assert 0.3 < results["visible"] < 0.8
    assert min(results["similarity"], results["correlation"], results["weak_parts"]) > 0.85


def test_dense_scan_equals_reference_and_peaks_on_object():
    template = make_template(SCENERY, (150, 170, 100, 80))
    shape = template.grid.to_picture[:, :2] * 0.4
    small = cv2.resize(SCENERY, None, fx=0.4, fy=0.4, interpolation=cv2.INTER_AREA)
    maps = scanning.direction_maps(small)
    filter = scanning.Filter.of(template, shape, False)
    peaks = scanning._peaks(maps, filter.taps[None], np.array([filter.full_score]), (0, 0, 80, 60), 0.2)
    samples = np.pad(scanning.unpacked(maps), ((64, 64), (0, 0), (64, 64))).astype(int)
    for x, y, score, _ in peaks:
        rows, directions, columns = (filter.taps + np.array([y + 64, 0, x + 64], int)).T
        added, taken = samples[rows, directions, columns].reshape(-1, 2).T
        assert score * filter.full_score == pytest.approx(added.sum() - taken.sum())
    assert len(peaks) > 1
    ((x, y, _, _),) = scanning.peaks(small, maps, [filter], np.array([0, 0, 160, 120]), 0.65)
    assert (x, y) == pytest.approx((80, 84), abs=1)


def test_more_similarity_never_lowers_a_confidence():
    random, results = np.random.default_rng(0), candidates_at(np.zeros(500), np.eye(3))
    for name in comparison.MEASURES:
        results[name] = random.uniform(0.2, 0.8, len(results))
    results["negative_margin"], results["exemplar_log_odds"] = -1, 40
    for name in "query_similarity", "similarity", "correlation", "worst_part", "visible":
        better = results.copy()
        better[name] += 0.1
        assert (confidence.log_odds(better) >= confidence.log_odds(results) - 1e-6).all(), name


def test_stripes_have_higher_plainness_than_scenery():
    stripes = (np.indices((100, 100)).sum(axis=0) // 17 % 2 * 200).astype(np.uint8)
    grey = cv2.cvtColor(render_landscape(3, 400, 300), cv2.COLOR_RGB2GRAY)
    assert (
        make_template(stripes, (5, 5, 90, 90)).plainness > 0.7 > 0.3 > make_template(grey, (150, 170, 90, 90)).plainness
    )


def test_pooling_gives_each_feature_the_majority_of_its_views():
    random = np.random.default_rng(1)
    query_features = project_features(make_random_features(random, 30), IDENTITY, (0, 0, 100, 100))
    noise = np.packbits(random.random((5, 30, 256)) < 0.08, axis=2).view(np.uint64)
    views = query_features.signatures ^ noise
    shapes, signatures, groups = pooling.pool(np.tile(query_features.shapes, (5, 1)), views.reshape(-1, 4))
    assert groups.tolist() == list(range(30)) * 5
    assert pytest.approx(query_features.shapes) == shapes.T
    majority = np.packbits(np.unpackbits(views.view(np.uint8), axis=2).sum(axis=0) > 2, axis=1).view(np.uint64)
    assert (majority == signatures.T).all()
    novelty = pooling.novelty(query_features.shapes, query_features.signatures, shapes.copy(), signatures.copy())
    assert (novelty == np.bitwise_count(majority ^ query_features.signatures).sum(axis=1)).all()
