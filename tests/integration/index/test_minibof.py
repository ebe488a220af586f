"""Each step of MiniBOF against a reference implementation."""

import numpy as np
import pytest

from smallobjdb.evaluation.temporary_store import create_temporary_store, measure_posting_bytes
from smallobjdb.index.minibof import encoding, layout
from smallobjdb.index.minibof import writer as minibof_writer
from smallobjdb.index.minibof.bag_geometry import compare_bags
from smallobjdb.index.minibof.bags import EMPTY, WORDS, make_empty_bags
from smallobjdb.index.minibof.reader import ProbeOptions, search_lists
from tests.support.bags import make_random_bags, pack_entries, perturb_bags


def test_histogram_is_idf_weighted_and_normalised():
    bag, idf = make_empty_bags(2), np.ones(WORDS, np.float32)
    bag[0, :3], idf[9] = pack_entries(np.array([5, 9, 7]), 0, 127, np.array([127, 127, 250])), 3
    vector, blank = encoding.compute_histograms(bag[:, None], idf)
    assert np.flatnonzero(vector).tolist() == [5, 7, 9]
    assert np.linalg.norm(vector) == pytest.approx(1)
    assert vector[9] / vector[5] == pytest.approx(3, rel=0.01)
    assert vector[7] < vector[5] / 4  # at the picture's edge
    assert not blank.any()


def test_sixteen_aggregators_preserve_distances():
    bags = make_random_bags(50)
    codebook = encoding.train_codebook(bags, len(bags), 16)
    histograms = encoding.compute_histograms(bags[:, None], codebook.idf)
    histograms -= np.outer(histograms @ codebook.common, codebook.common)
    short = encoding.compute_minibofs(bags[:, None], codebook).reshape(len(bags), -1)
    np.testing.assert_allclose(short @ short.T / 16, histograms @ histograms.T, atol=1e-4)


@pytest.mark.parametrize(("count", "fraction"), [(1, 1.0), (3, 0.3), (20, 0.3)])
def test_fusion_equals_reference_sum_over_visited_cells(monkeypatch, count, fraction):
    monkeypatch.setattr(minibof_writer, "MAX_SEGMENT_PICTURES", 700)
    bags = make_random_bags(1201)
    queries, options = perturb_bags(bags[::300], 0.6)[:, None], ProbeOptions(fraction, min_entries=0)
    with create_temporary_store(bags, count) as store, store.read() as snapshot:
        result, manifest = search_lists(snapshot, queries, 50, options), layout.SPACES.read_manifest(snapshot)
        codebook = layout.read_codebook(snapshot, manifest.quantiser, count)
        assert len(manifest.segments) == 2
        assert measure_posting_bytes(snapshot) / len(bags) / count == pytest.approx(20, abs=0.2)
    codes, lists = encoding.encode_bags(np.arange(len(bags)), bags, codebook), np.arange(count)
    stored = np.unpackbits(codes.signatures.view(np.uint8), axis=2, bitorder="little").astype(bool)
    visited = 0
    for vectors, pictures, scores in zip(
        encoding.compute_minibofs(queries, codebook), result.pictures, result.scores, strict=True
    ):
        ranks = np.square(vectors[:, None] - codebook.centres).sum(axis=2).argsort().argsort()
        is_visited = ranks[lists, codes.cells] < options.count_probes(codebook.cells, len(bags))
        weights = np.where(np.square(vectors) > np.square(vectors).mean(axis=1, keepdims=True), 3, 1)
        gains = weights.sum(axis=1) / 2 - (weights * ((vectors > 0) != stored)).sum(axis=2)
        expected, visited = (gains * is_visited).sum(axis=1), visited + is_visited.sum()
        assert scores.tolist() == expected[pictures].tolist() == sorted(expected, reverse=True)[:50]
    assert result.visited == visited


def test_probing_ten_percent_finds_copies():
    bags = make_random_bags(4000)
    with create_temporary_store(bags, 16) as store, store.read() as snapshot:
        result = search_lists(snapshot, perturb_bags(bags[:100], 0.6)[:, None], 5, ProbeOptions(0.1, min_entries=0))
    assert (result.pictures[:, 0] == np.arange(100)).mean() > 0.9
    assert result.visited < 0.2 * 100 * 16 * len(bags)


def test_dominant_scene_is_found_from_degraded_copy():
    bags = np.concatenate([make_random_bags(100), perturb_bags(make_random_bags(1, 5).repeat(900, axis=0), 0.9)])
    with create_temporary_store(bags, 16) as store, store.read() as snapshot:
        result = search_lists(snapshot, perturb_bags(bags[-1:], 0.3, seed=2)[:, None], 900, ProbeOptions())
    assert (result.pictures >= 100).mean() > 0.99


def test_ties_prefer_lowest_ids_and_blank_query_matches_nothing():
    bags = np.concatenate([make_random_bags(100), make_random_bags(1, 5).repeat(500, axis=0)])
    queries = np.stack([bags[-1], bags[-1], make_empty_bags(1)[0]])[:, None]
    with create_temporary_store(bags, 8) as store, store.read() as snapshot:
        result = search_lists(snapshot, queries, 3, ProbeOptions(), before=np.array([600, 102, 600]))
    assert result.pictures[0].tolist() == [100, 101, 102]
    assert result.pictures[1, :2].tolist() == [100, 101]
    assert result.pictures[1, 2] < 100
    assert (result.pictures[2] == -1).all()


def test_bag_geometry_recovers_crop_pose_and_rejects_shared_overlay():
    bag, other = make_random_bags(2).astype(np.int64)
    x, y = bag >> 16 & 255, bag >> 24
    crop_x, crop_y = (x - 30) / 0.75, (y - 10) / 0.8
    inside = (np.minimum(crop_x, crop_y) >= 0) & (np.maximum(crop_x, crop_y) < 255)
    crop = np.where(inside, pack_entries(bag & 2047, bag >> 11 & 31, crop_x.clip(0, 254), crop_y.clip(0, 254)), EMPTY)
    overlay = np.where(y > 190, bag, other & 0xFFFFFF | (other >> 24) * 190 // 255 << 24)
    queries = np.stack([crop, overlay, other]).astype(np.uint32)[:, None]
    result = compare_bags(queries, bag[None].astype(np.uint32), np.array([[0, 0], [1, 0], [2, 0]]))
    np.testing.assert_allclose(result.poses[0, :, :2], [[0.75, 0], [0, 0.8]], atol=0.01)
    np.testing.assert_allclose(result.poses[0, :, 2], [30, 10], atol=1)
    assert result.matches[0] == inside.sum()
    assert result.cover[0] > 0.9
    assert result.matches[1] > 40
    assert result.cover[1] < 0.3
    assert result.matches[2] < 6
