import itertools
from collections import Counter

import numpy as np
import pytest

import smallobjdb
from smallobjdb import boxes
from smallobjdb.features import keypoint_format
from smallobjdb.index.graph import link_store, pose_votes, writer
from smallobjdb.index.ivf import writer as ivf_writer
from smallobjdb.mining.sampler import compute_masses, quantise_scores
from tests.support.pictures import render_photo

LOGO = (110, 70, 100, 100)


def make_photos(seeds, logo=None):
    return [(f"{seed}.png", render_photo(seed, logo)) for seed in seeds]


def read_all_links(archive):
    with archive._shards.read() as view:
        return view.call_primary_shard(link_store.read_links, view.pictures.ids)


def get_max_logo_score(archive, picture):
    weights = [
        entry for entry in archive.prior(picture) if boxes.contains_points(LOGO, np.array([[entry.x, entry.y]]))[0]
    ]
    return max((entry.score for entry in weights), default=0)


@pytest.fixture(scope="module")
def logo_archive(tmp_path_factory):
    """Pictures 0 to 3 show one logo, and 4 to 11 show none."""
    with smallobjdb.open(tmp_path_factory.mktemp("prior") / "s", writable=True) as archive:
        archive.ingest(make_photos(range(4), 1) + make_photos(range(4, 12)))
        yield archive


def compute_links(source, target):
    packed = [keypoint_format.pack_keypoints(np.array(entry, np.float32)).view(np.int64) for entry in (source, target)]
    nearest = np.zeros((len(source), 1), np.int16), np.full((len(source), 1), 7), packed[1][:, None].copy()
    return pose_votes.find_links(packed[0], np.ones(len(source), np.float32), *nearest)


def test_link_requires_consistent_pose():
    source = [(100 + x, 100 + y, 2, 0.1, 0) for x, y in itertools.product((0, 20, 40), repeat=2)]
    rotated = [(500 - 2 * y, 2 * x, 2 * scale, angle + np.pi / 2, 1) for x, y, scale, angle, _ in source]
    (link,), (partner,) = compute_links(source, rotated)
    assert partner == 7 and link[pose_votes.SCORE] > 8
    assert link[pose_votes.BOX : pose_votes.TARGET].tolist() == [96, 96, 144, 144]
    assert link[pose_votes.TARGET : pose_votes.SCORE] == pytest.approx([260, 240, 0, 2], abs=0.02)
    assert not len(compute_links(source, rotated[::-1])[0])


def test_link_reversal_is_involution():
    link = np.array([(3, 7, (96, 110, 48, 20), (260, 240), (0, 2), 9)], link_store.LINK)
    (other,) = link_store.reverse_links(link)
    assert (other["picture"], other["box"].tolist(), other["target"].tolist()) == (7, [240, 192, 40, 96], [120, 120])
    assert np.array_equal(link_store.reverse_links(link_store.reverse_links(link)), link)


def test_prior_mass_follows_recurrence_and_removal(archive):
    archive.ingest(make_photos([0], 1) + make_photos([1, 2]), channel="march")
    before = get_max_logo_score(archive, 0)
    archive.ingest(make_photos([3], 1), channel="may")
    assert min(get_max_logo_score(archive, 0), get_max_logo_score(archive, 3)) > max(2 * before, 8)
    archive.remove(channel="may")
    assert get_max_logo_score(archive, 0) == before
    assert 3 not in read_all_links(archive)["partner"] and not archive.check()


def test_join_is_idempotent_and_independent_of_batch_size(logo_archive, monkeypatch):
    before, shards = read_all_links(logo_archive), logo_archive._shards
    monkeypatch.setattr(writer, "BATCH_FEATURES", 500)
    with shards.write_lock("test"):
        shards.commit(0, link_store.add_links, before)
        assert np.array_equal(read_all_links(logo_archive), before)
        shards.commit(0, link_store.clear_links)
        assert not len(read_all_links(logo_archive))
        writer.update_match_graph(shards)
    assert len(before) and np.array_equal(read_all_links(logo_archive), before)


def test_ingest_joins_only_new_pictures(archive, monkeypatch):
    archive.ingest(make_photos(range(3)))
    joined, join = [], writer._join_batch
    monkeypatch.setattr(writer, "_join_batch", lambda view, *batch: joined.append(batch) or join(view, *batch))
    archive.ingest(make_photos([3, 4]))
    assert joined == [(0, 3, 5)]


def test_only_large_join_completes_requantisation(archive, monkeypatch):
    monkeypatch.setattr(ivf_writer, "REQUANTISED_PER_ADDED", 0)
    monkeypatch.setattr(ivf_writer, "REQUANTISED_IMMEDIATELY", 0)

    def count_outdated_after_ingest(seeds):
        archive.ingest(make_photos(seeds))
        with archive._shards.read() as view:
            return view.call_primary_shard(ivf_writer.count_outdated_entries)

    count_outdated_after_ingest(range(2))
    assert not count_outdated_after_ingest(range(2, 8))
    assert any(count_outdated_after_ingest([seed]) for seed in range(8, 20))


def test_level_mass_is_independent_of_feature_count():
    levels, counts = quantise_scores(np.array([2.0, 2.0, 8.0])), np.array([900, 100, 5])
    low, also_low, high = compute_masses(levels, counts) * counts
    assert high / (low + also_low) == pytest.approx(16) and low == pytest.approx(9 * also_low)


def test_sampler_draws_logo_first_and_skips_visited_regions(logo_archive):
    def is_on_logo(probe):
        return probe.picture < 4 and boxes.compute_fraction_inside(probe.box, LOGO) > 0.5

    sampler = logo_archive.sampler(seed=0)
    first = next(sampler)
    assert is_on_logo(first) and first == next(logo_archive.sampler(seed=0))
    hits = logo_archive.query(first)
    assert {hit.picture for hit in hits} == {0, 1, 2, 3}
    sampler.update(first, logo_archive.query(picture=0, box=LOGO))
    assert not any(map(is_on_logo, sampler)) and sampler.spent == 1
    assert logo_archive.objects() == []


def test_sampler_follows_custom_prior(logo_archive):
    def score_left_edge(prior_input):
        return (prior_input.picture == 5) & (prior_input.places[:, 0] < 100)

    probes = list(logo_archive.sampler(prior=score_left_edge))
    assert probes and all(probe.picture == 5 and probe.box[0] < 100 for probe in probes)
    assert len(Counter(probe.picture for probe in itertools.islice(logo_archive.sampler(prior="uniform"), 60))) > 8


@pytest.mark.parametrize("bad", ["nonesuch", lambda prior_input: [1.0], lambda prior_input: -np.ones(len(prior_input))])
def test_sampler_rejects_invalid_prior(logo_archive, bad):
    with pytest.raises(smallobjdb.UsageError, match="prior"):
        logo_archive.sampler(prior=bad)
