import itertools
from collections import Counter

import numpy as np
import pytest

import smallobjdb
from smallobjdb import boxes
from smallobjdb.features import keypoint_format
from smallobjdb.index.rmmh import tables as rmmh_tables
from smallobjdb.mining.paper import collisions
from smallobjdb.mining.paper.collisions import COLLISIONS, DISTANCE, FRAME, PICTURE, QUERY, Hashing, find_visual_matches
from smallobjdb.mining.paper.geometry import Geometry, accumulate_votes, compute_match_attributes
from smallobjdb.mining.paper.priors import Paper, compute_dispersions
from smallobjdb.mining.priors import PriorInput
from smallobjdb.pixels.sift_features import load_run_features
from smallobjdb.storage.keyspace import pack_key
from tests.support.pictures import render_photo, save_picture

LOGO = (100, 60, 120, 120)


def ingest_photos(archive, directory, seeds):
    """Ingest one photo per seed. Even seeds contain an emblem."""
    archive.ingest(
        [save_picture(render_photo(seed, None if seed % 2 else 1), directory / f"{seed}.jpg") for seed in seeds]
    )


def build_tables(archive, tables=16):
    Paper(Hashing(tables=tables)).prepare_index(archive._shards)


def compute_reference_buckets(signatures, tables, bits):
    planes = np.unpackbits(signatures.view(np.uint8), axis=1, bitorder="little").astype(np.int64)
    runs = [(int(first) + np.arange(32 - bits, 32)) % 256 for first in rmmh_tables.FIRST_BITS[:tables]]
    return np.stack([planes[:, run] @ (1 << np.arange(bits)) for run in runs], axis=1)


def compute_reference_matches(view, picture, hashing):
    """Equations 8 to 10, one pair of features at a time."""
    bits, signatures = collisions.choose_key_bits(view.feature_count), view.load_features(picture).signatures
    query_buckets = compute_reference_buckets(signatures, hashing.tables, bits)
    rare = (query_buckets[:, None] == query_buckets).sum(axis=1).mean(axis=1) < hashing.zeta
    rows = []
    for other in set(view.pictures.ids.tolist()) - {picture}:
        features = view.load_features(other)
        counts = (query_buckets[:, None] == compute_reference_buckets(features.signatures, hashing.tables, bits)).sum(
            axis=2
        )
        for q, m in np.argwhere((counts > hashing.compute_tau(bits)) & rare[:, None]):
            distance = np.bitwise_count(signatures[q] ^ features.signatures[m]).sum()
            rows.append(tuple(map(int, (q, counts[q, m], distance, other, features.keypoints[m]))))
    return sorted(rows)


def assert_matches_reference(archive, hashing=None):
    hashing = hashing or Hashing()
    with archive._shards.read() as view:
        picture = int(view.pictures.ids[0])
        expected = compute_reference_matches(view, picture, hashing)
        assert len(expected) > 10
        assert sorted(map(tuple, find_visual_matches(PriorInput(view, picture), hashing).tolist())) == expected


def count_extracted_features(archive):
    """Count all extracted features: the RMMH tables also contain those that the inverted file omits."""
    with archive._shards.read() as view:
        runs = set((view.pictures.ids - view.pictures[view.pictures.ids]["offset"]).tolist())
        return sum(len(view.call_primary_shard(load_run_features, run)[0]) for run in runs)


def read_table_state(archive):
    """Return the commit number, the stored table count, and each segment's total and live entry counts."""
    with archive._shards.read() as view:
        return view.call_primary_shard(
            lambda snapshot: (
                snapshot.commit,
                rmmh_tables.SPACES.read_manifest(snapshot).quantiser,
                [
                    (int(segment.starts[-1]), segment.live)
                    for segment in rmmh_tables.get_segments(snapshot)
                    if segment.id
                ],
            )
        )


@pytest.fixture(scope="module")
def populated_archive(tmp_path_factory):
    directory = tmp_path_factory.mktemp("paper")
    with smallobjdb.open(directory / "a.store", writable=True) as archive:
        ingest_photos(archive, directory, range(10))
        yield archive


@pytest.mark.parametrize("hashing", [Hashing(), Hashing(tables=1), Hashing(tables=64), Hashing(tables=4, zeta=1.2)])
def test_matches_equal_brute_force(populated_archive, hashing):
    assert_matches_reference(populated_archive, hashing)


@pytest.mark.parametrize("bits", [9, 32])
def test_keys_of_any_length_find_their_buckets(populated_archive, monkeypatch, bits):
    monkeypatch.setattr(collisions, "choose_key_bits", lambda features: bits)
    assert_matches_reference(populated_archive, Hashing(zeta=9))


def test_neighbour_limit_retains_nearest_matches(populated_archive):
    with populated_archive._shards.read() as view:
        all_matches = compute_reference_matches(view, 0, Hashing())
        nearest = find_visual_matches(PriorInput(view, 0), Hashing(neighbours=2))
    assert len(nearest) < len(all_matches) and set(map(tuple, nearest.tolist())) < set(all_matches)
    for query, rows in itertools.groupby(all_matches, lambda row: row[QUERY]):
        assert sorted(nearest[nearest[:, QUERY] == query, DISTANCE]) == sorted(row[DISTANCE] for row in rows)[:2]


@pytest.mark.parametrize(
    "geometry", [Geometry(), Geometry(gamma=2, histograms=3), Geometry(attributes=()), Geometry(grid=True, gamma=2)]
)
def test_votes_equal_dictionary_reference(populated_archive, geometry):
    with populated_archive._shards.read() as view:
        context = PriorInput(view, 0)
        matches = find_visual_matches(context, Hashing())
        deltas, expected = compute_match_attributes(context, matches), np.zeros(len(context))
    for functions in geometry.functions:
        codes = np.floor(deltas @ functions[:, :4].T + functions[:, 4])
        keys, totals = [(*code, row[PICTURE]) for code, row in zip(codes, matches, strict=True)], Counter()
        for name, row in zip(keys, matches, strict=True):
            totals[name] += row[COLLISIONS]
        np.add.at(expected, matches[:, QUERY], [totals[name] for name in keys])
        assert max(Counter(keys).values()) > 1
    assert np.array_equal(accumulate_votes(matches, deltas, geometry.functions, len(expected)), expected)


def test_attributes_and_projections_have_the_papers_ranges(populated_archive):
    with populated_archive._shards.read() as view:
        context = PriorInput(view, 0)
        x, y, scale, angle, _ = keypoint_format.unpack_keypoints(context.features.keypoints)[0]
        match = np.zeros((1, 5), np.int64)
        match[0, FRAME] = keypoint_format.pack_keypoints(np.array([[5, 5, 2 * scale, angle + 1.5 * np.pi, 0]]))[0]
        expected = [-0.5, 0.25, x / context.zoom / 160 - 1, y / context.zoom / 120 - 1]
        assert compute_match_attributes(context, match)[0] == pytest.approx(expected, abs=0.01)
    corners = np.array(list(itertools.product((-1, 1), repeat=4)))
    assert (corners @ Geometry(gamma=3).functions[0, :, :4].T).max(axis=0) == pytest.approx([8] * 6)


def test_dispersion_is_the_variance_among_neighbours():
    rng = np.random.default_rng(0)
    positions, bits = rng.uniform(0, 100, (200, 2)).astype(np.float32), rng.integers(2, size=(200, 256), dtype="u1")
    positions = positions[positions[:, 0].argsort()]
    expected = [bits[np.hypot(*(positions - position).T) <= 15].var(axis=0).mean() for position in positions]
    assert compute_dispersions(positions, bits, 15.0) == pytest.approx(expected)


@pytest.mark.parametrize("prior", ["paper", "collisions"])
def test_sampler_ranks_emblem_first_without_writing(populated_archive, prior):
    before = read_table_state(populated_archive)
    probes = list(itertools.islice(populated_archive.sampler(prior=prior), 3))
    assert all(probe.picture % 2 == 0 and boxes.compute_fraction_inside(probe.box, LOGO) > 0.5 for probe in probes)
    assert read_table_state(populated_archive) == before and before[1:] == (0, [])


def test_dispersion_scores_every_feature(populated_archive):
    with populated_archive._shards.read() as view:
        assert len(populated_archive.prior(1, prior="dispersion")) >= 0.99 * len(view.load_features(1))


def test_tables_stay_consistent_through_ingest_remove_and_compact(archive, tmp_path, monkeypatch):
    ingest_photos(archive, tmp_path, range(10))
    archive.mine(prior="paper", probes=4)
    assert len(archive.objects()[0].instances) == 5
    first = count_extracted_features(archive)
    assert read_table_state(archive)[1:] == (16, [(first, first)])

    ingest_photos(archive, tmp_path, [10])
    assert [live for _, live in read_table_state(archive)[2]] == [first, count_extracted_features(archive) - first]
    archive.remove([tmp_path / "2.jpg"])
    assert read_table_state(archive)[2][0][1] < first == read_table_state(archive)[2][0][0]
    assert_matches_reference(archive)
    assert_matches_reference(archive, Hashing(tables=20))  # four of them temporary
    assert archive.check() == []

    monkeypatch.setattr(rmmh_tables, "MAX_FEATURES", first // 3)
    archive.compact()
    sizes = read_table_state(archive)[2]
    assert len(sizes) > 2 and sum(indexed for indexed, _ in sizes) == count_extracted_features(archive)
    with archive._shards.read() as view:
        assert view.call_primary_shard(
            lambda snapshot: len(list(snapshot.iter_keys(rmmh_tables.TABLE_SPACE)))
        ) == 16 * len(sizes)
    assert_matches_reference(archive)


def test_small_segments_merge(archive, tmp_path):
    for seed in range(12):
        ingest_photos(archive, tmp_path, [seed])
        build_tables(archive, 2)
    assert len(read_table_state(archive)[2]) <= 3
    assert_matches_reference(archive, Hashing(tables=2))


def test_partially_removed_run_is_reindexed(archive, tmp_path):
    for second in range(6):  # the emblem moves, so each frame adds features to one run
        save_picture(render_photo(0, 1, (80 + 30 * second, 120)), tmp_path / "frames" / f"{second}.png")
    archive.ingest([tmp_path / "frames"], recording="news", time="2026-03-02T12:00:00", fps=1)
    build_tables(archive)
    with archive._shards.read() as view:
        assert not len(find_visual_matches(PriorInput(view, 0), Hashing()))  # All frames are in one exclusion window.
    before = count_extracted_features(archive)
    archive.remove(since="2026-03-02T12:00:05")
    remaining = count_extracted_features(archive)
    assert remaining < before and read_table_state(archive)[2] == [(remaining, remaining)] and archive.check() == []


@pytest.mark.parametrize("corruption", ["entry", "directory", "missing"])
def test_check_detects_and_repairs_corrupt_table(archive, tmp_path, corruption):
    def corrupt_table(transaction):
        words = transaction.read_array(rmmh_tables.TABLE_SPACE, pack_key(1, 3), np.uint64).copy()
        words[-1 if corruption == "entry" else 1] ^= 1
        transaction.put(rmmh_tables.TABLE_SPACE, pack_key(1, 3), words)
        if corruption == "missing":
            transaction.delete(rmmh_tables.TABLE_SPACE, pack_key(1, 3))

    ingest_photos(archive, tmp_path, range(4))
    build_tables(archive)
    with archive._shards.write_lock("test"):
        archive._shards.commit(0, corrupt_table)
    assert [fault.part for fault in archive.check()] == ["RMMH tables"]
    assert [fault.repaired for fault in archive.check(repair=True)] == [True]
    assert archive.check() == [] and read_table_state(archive)[1] == 16
    assert_matches_reference(archive)


def test_shards_match_as_one_store(tmp_path):
    for name, seeds in (("a", range(3)), ("b", range(3, 7))):
        with smallobjdb.open(tmp_path / f"{name}.store", writable=True) as archive:
            ingest_photos(archive, tmp_path, seeds)
    (tmp_path / "all.toml").write_text('shards = ["a.store", "b.store"]')
    with smallobjdb.open(tmp_path / "all.toml", writable=True) as archive:
        assert_matches_reference(archive)
        build_tables(archive)
        assert_matches_reference(archive)
        with archive._shards.read() as view:
            assert view.map_shards(rmmh_tables.has_current_tables, 16) == [True, True]
            last = int(view.pictures.ids[-1])
            assert len(find_visual_matches(PriorInput(view, last), Hashing())) == len(
                compute_reference_matches(view, last, Hashing())
            )


def test_invalid_settings_raise_specific_errors():
    with pytest.raises(smallobjdb.Error, match="`tables` must be from 1 to 64"):
        Hashing(tables=65)
    with pytest.raises(smallobjdb.Error, match="no attribute 'colour'"):
        Geometry(attributes=("colour",))
