"""Each of mining's decisions, on generated sport and news whose seeds the scorers were not fitted on."""

import json
from collections import Counter

import numpy as np
import pytest

import smallobjdb
from datasets import screens
from smallobjdb import boxes
from smallobjdb.catalog import instances
from smallobjdb.demos.synthetic import paste, render_emblem, render_landscape
from smallobjdb.mining import kinds, membership, merging
from smallobjdb.mining.hypotheses import ObjectHypothesis, change_reference_frame, make_box_mapping
from smallobjdb.mining.proposals import refine_box
from smallobjdb.mining.scorers import load_scorer
from tests.support.cli import read_cli_rows
from tests.support.logo_stores import get_objects_by_logo, make_logo_photos


def ingest_frames(archive, frames, channel):
    """Returns each picture's truth, by its name."""
    named = {f"{channel} {number}": frame for number, frame in enumerate(frames)}
    archive.ingest([(name, frame.pixels) for name, frame in named.items()], channel=channel)
    return {name: frame.truth for name, frame in named.items()}


def count_instance_labels(mined_object, truth):
    """Count an object's instances by ground-truth label, with None for false positives."""
    return Counter(
        next(
            (
                row["label"]
                for row in truth[entry.path]
                if row["label"] and boxes.compute_iou(row["box"], entry.box) > 0.45
            ),
            None,
        )
        for entry in mined_object.instances
    )


def is_inside_kind(mined_object, truth, kind):
    inside = [
        any(
            row["kind"] == kind and boxes.compute_fraction_inside(entry.box, row["box"]) > 0.6
            for row in truth[entry.path]
        )
        for entry in mined_object.instances
    ]
    return np.mean(inside) > 0.5


@pytest.fixture(scope="module")
def sports_store(tmp_path_factory):
    with smallobjdb.open(tmp_path_factory.mktemp("match") / "s", writable=True) as archive:
        truth = ingest_frames(archive, screens.generate_sport_frames(204, 24, brands=4), "sport")
        archive.mine()
        yield archive, truth


def test_adjacent_boards_are_separate_objects(sports_store):
    archive, truth = sports_store
    planted = Counter(row["label"] for rows in truth.values() for row in rows if row["label"])
    best = Counter()
    for mined_object in archive.objects():
        label_counts = count_instance_labels(mined_object, truth)
        assert len(label_counts.keys() - {None}) <= 1
        best |= label_counts
    assert len(planted) == 5 and sum(best[label] >= 0.6 * count for label, count in planted.items()) >= 4


def test_players_and_the_scoreboard_are_not_listed_and_the_logo_is_an_overlay(sports_store):
    archive, truth = sports_store
    assert not any(
        is_inside_kind(mined_object, truth, kind) for mined_object in archive.objects() for kind in ("figure", "text")
    )
    assert [count_instance_labels(mined_object, truth) for mined_object in archive.objects(kind="overlay")] == [
        {"logo 204": 24}
    ]


@pytest.mark.parametrize("script", ["chinese", "arabic", "cyrillic"])
def test_words_of_captions_and_tickers_are_text_in_any_script(archive, script):
    truth = ingest_frames(archive, screens.generate_news_frames(202, 10, script), "news")
    archive.mine()
    hidden, listed = (
        sum(is_inside_kind(mined_object, truth, "text") for mined_object in archive.objects(kind=kind))
        for kind in ("text", "object")
    )
    assert hidden > listed <= 1
    assert {"tv 202 1": 10} in [count_instance_labels(mined_object, truth) for mined_object in archive.objects()]


def test_logos_that_differ_in_a_digit_and_badges_that_differ_in_colour_are_separate(archive):
    truth = ingest_frames(archive, screens.generate_news_frames(203, 9, "latin", 1), "one") | ingest_frames(
        archive, screens.generate_news_frames(203, 9, "latin", 2), "two"
    )
    archive.mine()
    label_counts = [count_instance_labels(mined_object, truth) for mined_object in archive.objects()]
    assert all(len(entry) == 1 for entry in label_counts if entry.keys() - {None})
    assert {"tv 203 1": 9} in label_counts and {"tv 203 2": 9} in label_counts
    assert {"badge 203 1": 6} in label_counts or {"badge 203 2": 6} in label_counts


def test_ticker_yields_no_seeds(archive):
    tape = screens.render_text_mask(
        " ".join(screens.generate_word(np.random.default_rng(n), "latin") for n in range(30)), "latin", 22
    )
    pictures = [render_landscape(seed, 320, 180).copy() for seed in range(6)]
    for number, picture in enumerate(pictures):
        picture[140:] = 0
        picture[148 : 148 + len(tape)] = tape[:, 31 * number :][:, :320, None]
        paste(picture, render_emblem(1, 160), (70 + 30 * number, 50 + 6 * number), 70)
    archive.ingest([(str(number), picture) for number, picture in enumerate(pictures)], channel="news")
    on_ticker = Counter(probe.box[1] > 125 for probe in archive.sampler())
    assert on_ticker[False] >= 6 and on_ticker[True] <= on_ticker[False] / 4


def test_logo_on_plain_background_is_one_object(archive):
    truth = ingest_frames(archive, screens.generate_plain_frames(202, 6), None)
    archive.mine()
    (mined_object,) = archive.objects()
    assert count_instance_labels(mined_object, truth)["plain 202"] >= 5


def make_hypothesis(view, mined_object, box=None):
    """Return a hypothesis with the instances of `mined_object`, and `box` in its plane."""
    (rows,) = view.call_primary_shard(instances.read_exemplars, [mined_object.id]).values()
    record = smallobjdb.catalog.object_records.resolve_root(
        view.call_primary_shard(smallobjdb.catalog.object_records.read_objects), mined_object.id
    )
    return ObjectHypothesis(box or record.extent, rows, rows, evidence=dict(record.evidence))


def test_tiled_logo_is_one_object(archive):
    logo, pictures = render_emblem(5, 160), [render_landscape(seed, 320, 240).copy() for seed in range(6)]
    for shift, picture in enumerate(pictures):
        for row, column in np.ndindex(3, 4):
            paste(picture, logo, (40 + 76 * column + 2 * shift, 40 + 76 * row + shift), 58)
    archive.ingest([(str(number), picture) for number, picture in enumerate(pictures)])
    archive.mine()
    (mined_object,) = archive.objects()
    assert len(mined_object.instances) >= 0.9 * 72 and max(mined_object.instances[0].box[2:]) < 76


def test_partial_box_grows_to_full_extent(mined_archive):
    overlaps = []
    with mined_archive._shards.read() as view:
        for logo in (1, 2):
            x, y, width, height = whole = make_hypothesis(view, get_objects_by_logo(mined_archive)[logo]).box
            part = make_hypothesis(
                view, get_objects_by_logo(mined_archive)[logo], (x, y + height / 5, width * 0.65, height * 0.6)
            )
            grown = refine_box(view, part, part.instances[:0])
            assert grown.kind == "object"
            overlaps.append(boxes.compute_iou(grown.box, whole))
    # A tilted logo may be framed with or without its border, so one box alone can fall a little short.
    assert np.mean(overlaps) > 0.7


def test_membership_accepts_instance_and_rejects_other_logo(mined_archive):
    from smallobjdb.mining.comparison import ExemplarComparison

    with mined_archive._shards.read() as view:
        one, two = (make_hypothesis(view, get_objects_by_logo(mined_archive)[logo]) for logo in (1, 2))
        others = change_reference_frame(two.exemplars, make_box_mapping(one.box, two.box))
        comparison = ExemplarComparison(view, one.box, one.exemplars[:2])
        right, wrong = (
            membership.score_matches(one, comparison, comparison.verify(rows)) for rows in (one.exemplars[2:], others)
        )
    assert right["confidence"].min() > 0.9 and wrong["confidence"].max() < 0.1


def test_two_halves_of_one_object_merge(mined_archive):
    with mined_archive._shards.read() as view:
        whole = make_hypothesis(view, get_objects_by_logo(mined_archive)[1])
        first, second = (
            ObjectHypothesis(whole.box, rows, rows, evidence=whole.evidence)
            for rows in (whole.exemplars[:-1], whole.exemplars[1:])
        )
        between = merging.match_objects(view, first, second)
        assert merging.select_new_members(view, first, second, between)["picture"].tolist() == [
            whole.exemplars["picture"][-1]
        ]
        assert not len(merging.split_appearance_clusters(view, whole.exemplars, whole.box))


def test_each_scorer_was_fitted_on_the_evidence_that_is_measured():
    for name, evidence in ("kind", kinds.EVIDENCE), ("membership", membership.EVIDENCE), ("merging", merging.EVIDENCE):
        assert len(load_scorer(name).mean) == len(evidence)
    assert len(membership.EVIDENCE) == instances.INSTANCE["evidence"].shape[0]


def test_stored_confidence_matches_stored_evidence(mined_archive):
    with mined_archive._shards.read() as view:
        rows = view.call_primary_shard(
            instances.read_instances, [mined_object.id for mined_object in mined_archive.objects()]
        )
    assert rows["confidence"] == pytest.approx(
        load_scorer("membership").compute_probabilities(rows["evidence"])[:, 0], abs=1e-4
    )
    assert (rows["evidence"][:, list(membership.EVIDENCE).index("correlation")] < 0.999).all()


def test_later_run_does_not_reread_stable_object(mined_archive, monkeypatch):
    monkeypatch.setattr("smallobjdb.mining.miner.MIN_SETTLED_OCCURRENCES", 3)
    monkeypatch.setattr("smallobjdb.mining.object_cache.read_instances", None)
    mined_archive.ingest(list(make_logo_photos([30, 31, 32], 1)))
    mined_archive.mine()
    assert len(get_objects_by_logo(mined_archive)[1].instances) == 8


def test_explain_reports_kind_rank_and_weakest_instances(mined_archive):
    mined_object = mined_archive.objects()[0]
    kind, rank, *weakest = read_cli_rows("mine", mined_archive.path, "--explain", mined_object.id)
    assert "Its kind is object" in kind["why"] and any(words in kind["why"] for words in kinds.EVIDENCE.values())
    assert "number 1 of 2" in rank["why"] and f"{mined_object.occurrences} occurrences" in rank["why"]
    least = min(entry.confidence for entry in mined_object.instances)
    assert len(weakest) == 3 and f"probability {least:.2f}" in json.dumps(weakest[0])
    with pytest.raises(smallobjdb.Error, match="no object 99"):
        mined_archive.explain(99)
