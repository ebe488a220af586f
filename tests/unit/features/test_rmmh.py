import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from smallobjdb import Error
from smallobjdb.features import rmmh
from smallobjdb.features.extraction import extract_features
from smallobjdb.features.keypoint_format import pack_keypoints
from smallobjdb.features.model import Model
from smallobjdb.features.sift import compute_sift
from tests.support.photographs import load_photograph


def unpack_bits(signatures):
    return (signatures[:, :, None] >> np.arange(64, dtype=np.uint64) & 1).reshape(len(signatures), 256)


@pytest.fixture(scope="module")
def descriptors():
    pictures = (load_photograph("camera"), load_photograph("gravel"), load_photograph("coins"))
    return np.concatenate([compute_sift(grey, max_count=2000).descriptors for grey in pictures])


@settings(max_examples=30)
@given(st.integers(0, 100), st.integers(0, 1000))
def test_bits_equal_signs_of_matrix_product(count, seed):
    model, unit = Model.load_default(), np.sqrt(np.random.default_rng(seed).dirichlet(np.full(128, 0.3), count))
    margins = (unit @ model.normals.T + model.offsets / 16384) / 32767
    is_decisive = abs(margins) > 3e-4  # the fixed-point rounding error
    assert np.array_equal(unpack_bits(rmmh.hash_descriptors(model, unit))[is_decisive], margins[is_decisive] > 0)


def test_extraction_packs_keypoints_and_hashes_descriptors():
    grey, model = load_photograph("coins"), Model.load_default()
    sift, features = compute_sift(grey, max_count=300), extract_features(grey, model, max_count=300)
    assert len(features) == 300
    assert np.array_equal(features.keypoints, pack_keypoints(sift.keypoints))
    assert np.array_equal(features.signatures, rmmh.hash_descriptors(model, sift.descriptors))
    assert extract_features(grey[:1], model, max_count=300).signatures.shape == (0, 4)


def test_signatures_still_match_those_in_existing_stores():
    """A descriptor that fails this is another kind of feature, and needs another name in model.KIND."""
    stored = [
        "a34d3550bb775b2551b78ce94f5f8de8d139c204fe10af2a89d20a6b5750eac8",
        "be7c189347cdfcc6a969e9290e6d9881cabbf7685b5577e0f08cb3867cc05161",
        "d0930078b0a86e249a04763009caa424f71d5677b4ae08692639864c802cf52a",
    ]
    signatures = extract_features(load_photograph("camera"), Model.load_default(), max_count=60_000).signatures
    for digits in stored:
        assert np.bitwise_count(signatures ^ np.frombuffer(bytes.fromhex(digits), "<u8")).sum(axis=1).min() <= 4


def test_trained_bits_are_balanced_decorrelated_and_preserve_neighbours(descriptors, monkeypatch):
    monkeypatch.setattr(rmmh, "CANDIDATE_COUNT", 384)
    model = rmmh.train_model(descriptors, seed=1)
    assert (
        model
        == Model.from_bytes(rmmh.train_model(descriptors, seed=1).to_bytes())
        != rmmh.train_model(descriptors, seed=2)
    )
    signatures = rmmh.hash_descriptors(model, descriptors)
    bits = unpack_bits(signatures)
    assert abs(bits.mean(axis=0) - 0.5).max() < 0.02
    assert abs(np.corrcoef(bits.T) - np.eye(256)).max() < 0.6
    nearest = np.argsort(descriptors[:200] @ descriptors.T, axis=1)[:, -2:-1]
    distances = np.bitwise_count(signatures[:200, None] ^ signatures).sum(axis=2)
    assert np.median((distances < np.take_along_axis(distances, nearest, axis=1)).sum(axis=1)) <= 3


@pytest.mark.parametrize(("count", "copies"), [(0, 1), (1999, 1), (50, 100)])
def test_training_rejects_too_few_distinct_descriptors(descriptors, count, copies):
    with pytest.raises(Error, match="at least 2,000 different features"):
        rmmh.train_model(np.tile(np.unique(descriptors, axis=0)[:count], (copies, 1)), seed=0)


def test_hashing_rejects_wrong_descriptor_length():
    with pytest.raises(Error, match=r"shape \(n, 128\)"):
        rmmh.hash_descriptors(Model.load_default(), np.zeros((3, 64)))


def test_model_file_round_trip(tmp_path):
    Model.load_default().save(tmp_path / "a.model")
    model = Model.load(tmp_path / "a.model")
    assert np.array_equal(model.normals, Model.load_default().normals)
    assert np.array_equal(model.offsets, Model.load_default().offsets)
    assert model.digest == Model.load_default().digest
    with pytest.raises(Error, match=r"b\.model cannot be read: No such file"):
        Model.load(tmp_path / "b.model")
    with pytest.raises(Error, match="cannot be written"):
        model.save(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "other"}, "not a smallobjdb model"),
        ({"version": 2}, "version 2"),
        ({"kind": "patches-1"}, "patches-1"),
        ({"offsets": b"1234"}, "damaged"),
        ({"normals": 7}, "damaged"),
        ({"normals": bytes(65536)}, "damaged"),
    ],
)
def test_incompatible_and_damaged_models_are_rejected(change, message):
    with pytest.raises(Error, match=message):
        Model.from_bytes(msgpack.packb(msgpack.unpackb(Model.load_default().to_bytes()) | change))


@given(st.binary() | st.integers(0, 60_000).map(lambda length: Model.load_default().to_bytes()[:length]))
def test_arbitrary_and_truncated_bytes_are_rejected(data):
    with pytest.raises(Error, match="not a smallobjdb model"):
        Model.from_bytes(data)
