from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from smallobjdb import Error
from smallobjdb.features import descriptor, detector, pyramid
from smallobjdb.features.sift import SiftFeatures, compute_sift
from tests.support.photographs import load_photograph

CAMERA = load_photograph("camera")
ALL = 60_000


def make_binary_noise(seed, height, width):
    return np.random.default_rng(seed).integers(0, 256, (height, width), np.uint8) // 128 * 255


def compute_opencv_sift(grey):
    keypoints, descriptors = cv2.SIFT_create(enable_precise_upscale=True).detectAndCompute(grey, None)
    oriented = np.array([(k.pt[0] + 0.5, k.pt[1] + 0.5, k.size / 2, np.radians(k.angle), 0) for k in keypoints])
    return SiftFeatures(
        oriented,
        np.sqrt(descriptors / descriptors.sum(axis=1, keepdims=True)),
        np.array([k.response for k in keypoints]),
    )


def find_correct_matches(first, second, warp):
    """Return the keypoints of the ratio-test matches that agree with `warp`, and the precision."""
    distances = 2 - 2 * first.descriptors @ second.descriptors.T
    best, runner_up = np.sort(distances, axis=1)[:, :2].T
    is_distinct = best < 0.64 * runner_up
    a, b = first.keypoints[is_distinct], second.keypoints[distances.argmin(axis=1)[is_distinct]]
    is_correct = np.linalg.norm((a[:, :2] - 0.5) @ warp[:, :2].T + warp[:, 2] + 0.5 - b[:, :2], axis=1) < 3
    return a[is_correct], b[is_correct], is_correct.mean()


def wrap_degrees(radians):
    return np.degrees(np.angle(np.exp(1j * radians)))


def is_identical(a, b):
    return np.array_equal(a.keypoints, b.keypoints) and np.array_equal(a.descriptors, b.descriptors)


def build_scale_space(grey):
    """Return the workspace, its layout and the keypoints. The workspace starts dirty, and has a guard zone."""
    layout = pyramid.compute_layout(*grey.shape)
    space = np.full(layout.size + 4096, 12345, np.int16)
    pixels = grey.copy()
    pixels.flags.writeable = False
    keypoints = pyramid.find_keypoints(pixels, space, layout, 200.0)
    assert (space[layout.size :] == 12345).all()
    return space, layout, keypoints


def read_plane(space, layout, octave, level):
    (height, width), pitch = layout.shapes[octave], layout.pitches[octave, level]
    return space[layout.starts[octave, level] :][: height * pitch].reshape(height, pitch)[:, :width].astype(float)


def test_keypoints_agree_with_opencv():
    actual, expected = (
        compute_sift(CAMERA, max_count=ALL, contrast=0.02).keypoints,
        compute_opencv_sift(CAMERA).keypoints,
    )
    offsets = actual[:, :2] - expected[:, None, :2]
    near = np.linalg.norm(offsets, axis=2) < expected[:, 2:3] / 2
    near &= abs(np.log2(actual[:, 2] / expected[:, 2:3])) < 0.34
    assert near.any(axis=1).mean() > 0.8
    assert abs(np.median(offsets[near], axis=0)).max() < 0.03
    angle_errors = abs(wrap_degrees(actual[:, 3] + np.pi * actual[:, 4] - expected[:, 3:4]))
    assert np.median(np.where(near, angle_errors, 180).min(axis=1)[near.any(axis=1)]) < 5


@pytest.mark.parametrize(("degrees", "zoom"), [(90, 1), (33, 1), (0, 0.55), (-120, 0.8), (10, 1.6)])
def test_matching_under_rotation_and_scale_equals_opencv(degrees, zoom):
    warp = cv2.getRotationMatrix2D((256, 256), degrees, zoom)
    warped = cv2.warpAffine(cv2.GaussianBlur(CAMERA, (0, 0), 0.4 / zoom), warp, (512, 512), flags=cv2.INTER_CUBIC)
    a, b, precision = find_correct_matches(
        compute_sift(CAMERA, max_count=ALL), compute_sift(warped, max_count=ALL), warp
    )
    oracle, _, oracle_precision = find_correct_matches(compute_opencv_sift(CAMERA), compute_opencv_sift(warped), warp)
    assert len(a) >= len(oracle)
    assert precision > oracle_precision - 0.05
    assert np.median(abs(wrap_degrees(b[:, 3] - a[:, 3] + np.radians(degrees)))) < 3
    assert np.median(b[:, 2] / a[:, 2]) == pytest.approx(zoom, rel=0.06)


@pytest.mark.parametrize("grey", [CAMERA, CAMERA // 3, make_binary_noise(0, 90, 130)], ids=["photo", "dim", "blotches"])
def test_negation_flips_only_polarity(grey):
    positive, negative = compute_sift(grey, max_count=500), compute_sift(255 - grey, max_count=500)
    assert 0.2 < positive.keypoints[:, 4].mean() < 0.8
    negative.keypoints[:, 4] = 1 - negative.keypoints[:, 4]
    assert is_identical(positive, negative)


@pytest.mark.parametrize("sigma", [1.4, 2, 3, 4.5, 7, 12])
def test_light_blob_is_detected_at_its_position_and_scale(sigma):
    y, x = np.mgrid[:160, :200] + 0.5
    blob = np.rint(20 + 220 * np.exp(-((x - 101.3) ** 2 + (y - 77) ** 2) / (2 * sigma**2))).astype(np.uint8)
    x, y, scale, _, light = compute_sift(blob, max_count=1).keypoints[0]
    assert (x, y) == pytest.approx((101.3, 77), abs=0.05 * sigma)
    assert scale == pytest.approx(sigma / 2 ** (1 / 6), rel=0.05)  # a DoG layer has the smaller of its two sigmas
    assert light


def test_low_contrast_picture_retains_most_features():
    bright = compute_sift(CAMERA, max_count=ALL)
    a, _, _ = find_correct_matches(bright, compute_sift(CAMERA // 4 + 20, max_count=ALL), np.eye(2, 3))
    assert len(a) > 0.5 * len(bright)


def test_feature_limit_retains_low_contrast_area():
    grey = np.hstack([make_binary_noise(1, 200, 200), make_binary_noise(2, 200, 200) // 3 * 2 + 42])
    unlimited, limited = compute_sift(grey, max_count=ALL), compute_sift(grey, max_count=200)
    assert len(limited) == 200 < len(unlimited) / 5
    assert 0.15 < (limited.keypoints[:, 0] > 200).mean() < 0.5
    assert {row.tobytes() for row in limited.descriptors} <= {row.tobytes() for row in unlimited.descriptors}


@settings(max_examples=15)
@given(st.integers(24, 70), st.integers(24, 300))
def test_planes_are_gaussian_blurs(height, width):
    grey = make_binary_noise(0, height, width)
    space, layout, _ = build_scale_space(grey)
    for octave, level in [(0, 1), *((1, level) for level in range(6)), (2, 0)]:
        sigma = detector.LEVEL_SIGMA * 2 ** (octave - 1 + level / 3)
        actual, step = read_plane(space, layout, octave, level) / 64 + 127.5, max(octave, 1)
        expected = ndimage.gaussian_filter(grey.astype(float), sigma, mode="nearest")[::step, ::step]
        errors = abs((actual if octave else actual[::2, ::2]) - expected)
        edge = 10 // step if sigma > 2.1 else 0  # cascaded blurs replicate a border that is already blurred
        assert errors[edge : len(errors) - edge, edge : errors.shape[1] - edge].max() < 1


def test_keypoints_are_dog_extrema():
    space, layout, keypoints = build_scale_space(load_photograph("gravel")[:200, :300])
    layers = np.diff([read_plane(space, layout, 2, level) for level in range(6)], axis=0)
    peaks = (layers == ndimage.maximum_filter(layers, 3)) | (layers == ndimage.minimum_filter(layers, 3))
    expected = np.argwhere((peaks & (abs(layers) > 200))[1:4, 4:-4, 4:-4]) + np.array([1, 4, 4])
    actual = keypoints[keypoints[:, detector.OCTAVE] == 2][:, [detector.LAYER, detector.Y, detector.X]]
    near = (abs(expected[:, None] - actual) < (0.5, 1.5, 1.5)).all(axis=2)
    assert len(expected) > 50
    assert near.any(axis=1).mean() > 0.95
    assert (abs(keypoints[:, detector.RESPONSE]) > 190).all()


def test_descriptors_equal_reference_histograms():
    grey = CAMERA[100:228, 180:308]
    space, layout, keypoints = build_scale_space(grey)
    scratch, grid = np.zeros(descriptor.SCRATCH, np.float32), np.arange(16) - 7.5
    assert len(keypoints) > 50
    for i, (x, y, sigma, response, octave, layer) in enumerate(keypoints):
        oriented, descriptors, _ = descriptor.describe_keypoints(space, layout, keypoints, np.array([i]), 1, scratch)
        pixels = read_plane(space, layout, int(octave), int(max(layer - 2, octave == 0))) * np.sign(response)
        positions = x + 1j * y + 1.1 * sigma * np.exp(1j * oriented[0, 3]) * (grid + 1j * grid[:, None])
        patch = ndimage.map_coordinates(pixels, [positions.imag, positions.real], order=1, mode="nearest")
        grad_x, grad_y = np.diff(patch[1:] + patch[:-1], axis=1), np.diff(patch[:, 1:] + patch[:, :-1], axis=0)
        angle_errors = abs(np.angle((grad_x + 1j * grad_y)[..., None] * np.exp(-0.25j * np.pi * np.arange(8))))
        votes = np.hypot(grad_x, grad_y)[..., None] * np.sin(np.maximum(np.pi / 4 - angle_errors, 0))
        weights = descriptor.CELL_WEIGHTS[:, :15]
        histogram = np.einsum("yxd,cx,ry->crd", votes, weights, weights).ravel()
        histogram = np.minimum(histogram, 0.16 * np.linalg.norm(histogram))
        assert descriptors[0] @ np.sqrt(histogram / histogram.sum()) == pytest.approx(1, abs=1e-3)


@settings(max_examples=40)
@given(st.integers(1, 140), st.integers(1, 140))
def test_result_is_independent_of_workspace_contents(height, width):
    grey = make_binary_noise(height, height, width)
    first = compute_sift(grey, max_count=ALL)
    compute_sift(make_binary_noise(0, 150, 170), max_count=5)
    assert is_identical(first, compute_sift(np.asfortranarray(grey), max_count=ALL))
    assert ((first.keypoints[:, :2] > 0) & (first.keypoints[:, :2] < (width, height))).all()
    assert np.allclose(np.linalg.norm(first.descriptors, axis=1), 1, atol=1e-4)


@pytest.mark.parametrize("axis", [0, 1])
def test_maximum_side_is_supported(axis):
    strip = make_binary_noise(0, 16, 32_000)
    assert compute_sift(strip.T if axis else strip, max_count=4000).keypoints[:, axis].max() > 8100


@pytest.mark.parametrize("value", [0, 128, 255])
def test_blank_picture_has_no_features(value):
    sift = compute_sift(np.full((100, 150), value, np.uint8), max_count=10)
    assert (sift.keypoints.shape, sift.descriptors.shape) == ((0, 5), (0, 128))


def test_concurrent_results_equal_serial_results():
    pictures = [CAMERA[i * 10 :, i * 20 :] for i in range(12)]
    with ThreadPoolExecutor(4) as pool:
        concurrent = list(pool.map(lambda grey: compute_sift(grey, max_count=500), pictures))
    assert all(
        is_identical(actual, compute_sift(grey, max_count=500))
        for actual, grey in zip(concurrent, pictures, strict=True)
    )


@pytest.mark.parametrize(
    ("grey", "limit"),
    [
        (CAMERA / 255, 9),
        (np.dstack([CAMERA] * 3), 9),
        (CAMERA[:0], 9),
        (np.zeros((1, 32_001), np.uint8), 9),
        (CAMERA, 0),
    ],
)
def test_invalid_arguments_are_rejected(grey, limit):
    with pytest.raises(Error, match=r"(grey|max_count) must be"):
        compute_sift(grey, max_count=limit)
