import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smallobjdb import boxes

integer_boxes = st.tuples(st.integers(0, 20), st.integers(0, 20), st.integers(0, 20), st.integers(0, 20))


def list_pixels(box):
    return {(x, y) for x in range(box[0], box[0] + box[2]) for y in range(box[1], box[1] + box[3])}


@given(integer_boxes, integer_boxes)
def test_iou_and_fraction_inside_equal_pixel_counts(a, b):
    overlap = len(list_pixels(a) & list_pixels(b))
    assert boxes.compute_iou(a, b) == pytest.approx(overlap / max(len(list_pixels(a) | list_pixels(b)), 1))
    assert boxes.compute_fraction_inside(a, b) == pytest.approx(overlap / max(len(list_pixels(a)), 1))


def test_box_is_clipped_to_picture():
    assert boxes.clip_box((-5, 10, 20, 100), 50, 40) == (0, 10, 15, 30)
    assert boxes.compute_area(boxes.clip_box((60, 10, 20, 20), 50, 40)) == 0


def test_poses_compose_in_order_and_invert():
    first, second = np.random.default_rng(0).normal(size=(2, 2, 3))
    points = np.array([[1.0, 2.0], [-3.0, 5.0]])
    mapped = boxes.map_points(boxes.compose_poses(second, first), points)
    assert mapped == pytest.approx(boxes.map_points(second, boxes.map_points(first, points)))
    assert boxes.map_points(boxes.invert_pose(first), boxes.map_points(first, points)) == pytest.approx(points)


def test_mapped_box_does_not_grow_under_rotation():
    assert boxes.map_box(np.array([[0, -2, 100], [2, 0, 0]]), (10, 20, 30, 10)) == pytest.approx((40, 20, 20, 60))
    rotation_45 = np.array([[1, -1, 0], [1, 1, 0]]) / np.sqrt(2)
    assert boxes.map_box(rotation_45, (-5, -5, 10, 10)) == pytest.approx((-5, -5, 10, 10))
