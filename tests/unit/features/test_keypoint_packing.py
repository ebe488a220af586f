import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from smallobjdb.features import keypoint_format
from smallobjdb.features.keypoint_format import Features, pack_keypoints, replace_spans, unpack_keypoints, unpack_spans

coordinates = st.floats(0, keypoint_format.MAX_PICTURE_SIDE)
rows = st.lists(st.tuples(coordinates, coordinates, st.floats(0.25, 4000), st.floats(-7, 7), st.booleans()), min_size=1)
words = arrays(np.uint64, 5)


@given(rows)
def test_pack_error_is_at_most_half_a_quantisation_step(rows):
    before = np.array(rows)
    after = unpack_keypoints(pack_keypoints(before))
    assert abs(after[:, :2] - before[:, :2]).max() <= 1 / 4
    assert abs(np.log2(after[:, 2] / before[:, 2])).max() < 1 / 127
    assert abs(np.angle(np.exp(1j * (after[:, 3] - before[:, 3])))).max() < np.pi / 1023
    assert np.array_equal(after[:, 4], before[:, 4])


@given(words)
def test_unpack_then_pack_round_trips(words):
    assert np.array_equal(pack_keypoints(unpack_keypoints(words)), words & 2**53 - 1)


@given(words, arrays(np.int64, (2, 5), elements=st.integers(0, keypoint_format.MAX_RUN_LENGTH - 1)))
def test_setting_spans_preserves_the_keypoint(words, ends):
    changed = replace_spans(words, *ends)
    assert np.array_equal(unpack_spans(changed), ends)
    assert np.array_equal(unpack_keypoints(changed), unpack_keypoints(words))


def test_packed_bit_layout_is_stable():
    word = replace_spans(pack_keypoints(np.array([[1.5, 2.5, 1, np.pi, 1]])), np.array([3]), np.array([30]))
    assert word.tolist() == [3 | 5 << 16 | 128 << 32 | 512 << 42 | 1 << 52 | 3 << 54 | 30 << 59]


def test_features_join_and_index_in_parallel():
    features = Features(np.arange(3, dtype=np.uint64), np.arange(12, dtype=np.uint64).reshape(3, 4))
    concatenated = Features.concatenate([features[2:], features[np.array([0])]])
    assert (concatenated.keypoints.tolist(), concatenated.signatures[:, 0].tolist()) == ([2, 0], [8, 0])
    assert Features.concatenate([]).signatures.shape == (0, 4)
