"""The inverted file against brute force, through adding, merging and requantising."""

import numpy as np
import pytest

from smallobjdb import Settings
from smallobjdb.features.keypoint_format import Features, replace_spans
from smallobjdb.features.model import Model
from smallobjdb.index.ivf import writer as ivf_writer
from smallobjdb.index.ivf.layout import SPACES
from smallobjdb.index.ivf.quantiser import CoarseQuantiser, train_quantiser
from smallobjdb.index.ivf.reader import NO_NEIGHBOUR, SignatureQuery, find_picture_neighbours, find_run_neighbours
from smallobjdb.pixels.runs import Run
from smallobjdb.storage.pictures import ROW
from smallobjdb.storage.store import Store

ALL_CELLS = 100_000


def compute_distances(a, b):
    """Hamming distances over the 192 bits of an entry, scaled to 256."""
    return np.rint(np.bitwise_count(a[:, None, :3] ^ b[None, :, :3]).sum(axis=2) * 4 / 3)


def make_signatures(random, count):
    return random.integers(0, 2**64, (count, 4), np.uint64)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(ivf_writer, "BATCH_ENTRIES", 3000)
    monkeypatch.setattr(ivf_writer, "REQUANTISED_PER_ADDED", 2)
    monkeypatch.setattr(ivf_writer, "REQUANTISED_IMMEDIATELY", 0)
    new_store = Store(tmp_path / "table.store")
    new_store.create(Settings(), Model.load_default(), 0)
    with new_store.write_lock("test", 0):
        yield new_store
    new_store.close()


def add_run(store, signatures, pictures=1, first=None, last=None):
    keypoints = np.arange(len(signatures), dtype=np.uint64)
    features = Features(keypoints if first is None else replace_spans(keypoints, first, last), signatures)
    with store.write() as transaction:
        run, rows = transaction.header.next_picture, np.zeros(pictures, ROW)
        rows["alive"], rows["offset"], rows["stored"][0] = True, np.arange(pictures), len(features)
        transaction.write_rows(np.arange(run, run + pictures), rows)
        added = [Run(run, rows, features, np.arange(len(features)))]
        ivf_writer.InvertedFile().add(transaction, added)
    ivf_writer.InvertedFile().merge(store, added)


def test_probing_every_cell_equals_brute_force_at_every_stage_of_growth(store):
    random, runs, versions = np.random.default_rng(0), [], set()
    for _ in range(24):
        runs.append(make_signatures(random, int(random.integers(1, 2500))))
        add_run(store, runs[-1])
        queries = make_signatures(random, 12)
        with store.read() as snapshot:
            result = find_run_neighbours(snapshot, SignatureQuery(queries, 20, ALL_CELLS, 256, with_signatures=True))
            segments = SPACES.read_manifest(snapshot).segments
        versions.add(len({segment.quantiser for segment in segments}))
        expected = np.sort(compute_distances(queries, np.concatenate(runs)), axis=1)[:, :20]
        assert (result.distance[:, : expected.shape[1]] == expected).all()
        assert (runs[result.run[3, 0]][result.keypoint[3, 0], :3] == result.signatures[3, 0]).all()
        assert len(segments) <= 8
    assert versions >= {1, 2}, "the index was never partly requantised"


def test_search_respects_radius_and_skips_with_ties(store):
    signatures = make_signatures(np.random.default_rng(1), 50)
    for _ in range(3):
        add_run(store, np.repeat(signatures, 100, axis=0))
    skips = np.tile([0, 2], (50, 1))
    with store.read() as snapshot:
        tied = find_run_neighbours(snapshot, SignatureQuery(signatures, 7, ALL_CELLS, 0))
        rest = find_run_neighbours(snapshot, SignatureQuery(signatures, 150, ALL_CELLS, 30, skips=skips))
    assert (tied.distance == 0).all()
    assert (rest.distance[:, :100] == 0).all() and (rest.distance[:, 100:] == NO_NEIGHBOUR).all()
    assert (rest.run[:, :100] == 2).all() and (rest.skipped == 200).all()


def test_static_feature_is_listed_per_eligible_picture(store):
    signatures = make_signatures(np.random.default_rng(2), 2)
    add_run(store, signatures, pictures=32, first=np.array([3, 30]), last=np.array([6, 31]))
    with store.read() as snapshot:
        result = find_picture_neighbours(snapshot, SignatureQuery(signatures, 5, 8, 10, exclude=np.array([4, 30])))
    assert list(zip(result.picture, result.query_index, strict=True)) == [(3, 0), (5, 0), (6, 0), (31, 1)]


def test_few_probes_find_near_duplicates(store):
    random = np.random.default_rng(3)
    signatures = make_signatures(random, 40_000)
    add_run(store, signatures)
    noise = np.packbits(random.random((300, 256)) < 0.1, axis=1).view(np.uint64)
    with store.read() as snapshot:
        result = find_run_neighbours(snapshot, SignatureQuery(signatures[:300] ^ noise, 1, 8, 60))
    assert np.mean(result.keypoint[:, 0] == np.arange(300)) > 0.8


def test_centres_converge_to_clusters():
    random = np.random.default_rng(4)
    true_centres = make_signatures(random, 8)
    noise = np.packbits(random.random((4000, 256)) < 0.1, axis=1).view(np.uint64)
    centres = train_quantiser((true_centres[random.integers(8, size=4000)] ^ noise)[:, :3].copy(), 64)
    assert compute_distances(true_centres, centres.leaves).min(axis=1).max() < 12
    nearest = centres.find_nearest_cells(true_centres, len(centres))[:, 0]
    assert (compute_distances(true_centres, centres.leaves).argmin(axis=1) == nearest).all()


@pytest.mark.parametrize("probes", [1, 5, 7, 80, 500, 600])
def test_cells_are_ordered_by_distance_then_index(probes):
    random = np.random.default_rng(5)
    leaves, queries = make_signatures(random, 512)[:, :3].copy(), make_signatures(random, 20)
    queries[0, :3] = leaves[0]
    flat = CoarseQuantiser(leaves[:1].repeat(8, axis=0), np.array([0] + [512] * 8), leaves)
    expected = np.argsort(compute_distances(queries, leaves), axis=1, kind="stable")
    assert (
        flat.find_nearest_cells(queries, probes) == np.pad(expected, ((0, 0), (0, 88)), constant_values=-1)[:, :probes]
    ).all()
