"""`airings`, `repeats`, and `similar` between keyframes, through the public API."""

import functools
import shutil

import cv2
import numpy as np
import pytest
from PIL import Image

import smallobjdb
from datasets import spliced
from datasets.layouts import render_post
from smallobjdb.index.clips import pages, samples, table
from smallobjdb.index.clips.repeats import find_repeats
from smallobjdb.index.clips.signatures import pack_hashes
from smallobjdb.index.clips.spectra import compute_spectra
from smallobjdb.index.clips.viewports import FULL_FRAME
from smallobjdb.index.clips.writer import ClipHashes
from smallobjdb.search.clips import clip as clips
from smallobjdb.search.scenes.block_matching import compute_block_distances, render_band_pass
from smallobjdb.storage.keyspace import pack_key
from tests.support.cli import read_cli_rows, run_cli
from tests.support.pictures import save_picture
from tests.support.programmes import (
    ADVERT,
    OTHER,
    SIZE,
    draw_black,
    get_spans,
    group_by_repeat,
    make_panning_shot,
    skip_seconds,
    write_programme,
)
from tests.support.videos import make_scenery


def make_card(seed):
    picture = np.asarray(render_post(seed).resize(SIZE, Image.Resampling.LANCZOS))
    return lambda t: picture


def make_inset(draw, background, left, top, width, height):
    def draw_frame(t):
        frame = background(t).copy()
        frame[top : top + height, left : left + width] = cv2.resize(
            draw(t), (width, height), interpolation=cv2.INTER_AREA
        )
        return frame

    return draw_frame


def add_branding(draw):
    channel = spliced.ChannelFormat(SIZE, 25, logo=True, ticker=True)
    return lambda t: spliced.draw_branding(draw(t).copy(), channel, t)


@pytest.fixture(scope="module")
def tv(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clips")
    write_programme(directory / "advert.mp4", (ADVERT, 8))
    write_programme(directory / "card.mp4", (make_card(1), 3))
    write_programme(
        directory / "mon.mp4",
        (make_panning_shot(3), 2),
        (ADVERT, 8),
        (ADVERT, 8),
        (make_card(1), 3),
        (draw_black, 4),
        (make_card(2), 3),
    )
    write_programme(
        directory / "tue.mp4",
        (add_branding(ADVERT), 2.5),
        (add_branding(skip_seconds(ADVERT, 5)), 3),
        (draw_black, 4),
        (make_card(1), 3),
        (make_inset(ADVERT, draw_black, 0, 18, 256, 108), 8),
        (make_panning_shot(4), 1),
        (make_inset(ADVERT, make_panning_shot(5, 0.2), 110, 20, 128, 72), 8),
        rate=30,
    )
    with smallobjdb.open(directory / "tv.store", writable=True) as archive:
        archive.ingest([directory / "mon.mp4"], channel="north", time="2026-03-02T20:00")
        archive.ingest([directory / "tue.mp4"], channel="south", time="2026-03-03T20:00")
        yield archive, directory


@pytest.fixture
def archive_copy(tv, tmp_path):
    with smallobjdb.open(shutil.copytree(tv[0].path, tmp_path / "copy.store"), writable=True) as archive:
        yield archive, tv[1]


AIRINGS = [
    ("mon.mp4", 2, 10),
    ("mon.mp4", 10, 18),
    ("tue.mp4", 0, 5.5),
    ("tue.mp4", 12.5, 20.5),
    ("tue.mp4", 21.5, 29.5),
]


def test_airings_finds_consecutive_cut_down_letterboxed_and_inset_copies(tv):
    archive, directory = tv
    rows = archive.airings(directory / "advert.mp4")
    assert get_spans(rows) == AIRINGS
    assert [row.share for row in rows] == pytest.approx([1, 1, 5.5 / 8, 1, 1], abs=0.07)
    assert [(row.clip_start, row.clip_end) for row in rows] == [pytest.approx((0, 8), abs=0.4)] * 5
    assert rows[-1].box == pytest.approx((110, 20, 128, 72), abs=8)
    assert (rows[1].time.timestamp() - rows[0].time.timestamp()) == pytest.approx(8, abs=0.3)


def test_airings_applies_clip_range_filters_and_pagination(tv):
    archive, directory = tv
    rows = archive.airings(directory / "mon.mp4", start=3, end=6, channel="north")
    assert get_spans(rows) == [("mon.mp4", 3, 6), ("mon.mp4", 11, 14)]
    assert (rows[1].clip_start, rows[1].clip_end) == pytest.approx((3, 6), abs=0.3)
    rows = archive.airings(directory / "advert.mp4", since="2026-03-02T20:00:14", until="2026-03-03")
    assert get_spans(rows) == [("mon.mp4", 14, 18)]
    assert (rows[0].clip_start, rows[0].share) == pytest.approx((4, 0.5), abs=0.15)
    assert get_spans(archive.airings(directory / "advert.mp4", limit=2, offset=1)) == AIRINGS[1:3]


def test_static_clip_does_not_match_other_card_of_same_design(tv):
    archive, directory = tv
    assert get_spans(archive.airings(directory / "card.mp4")) == [("mon.mp4", 18, 21), ("tue.mp4", 9.5, 12.5)]


def test_repeats_lists_complete_airings_and_excludes_static_footage(tv):
    rows = tv[0].repeats()
    assert group_by_repeat(rows) == [AIRINGS]
    assert {row.airings for row in rows} == {5}
    assert get_spans(tv[0].repeats(channel="south", repeat=rows[0].repeat)) == AIRINGS[2:]
    assert tv[0].repeats(min_seconds=9) == tv[0].repeats(repeat=0) == []


def test_remove_preserves_repeat_id_and_deletes_samples(archive_copy):
    archive, directory = archive_copy
    number = archive.repeats()[0].repeat
    archive.remove([directory / "mon.mp4"])
    assert [(row.repeat, row.airings) for row in archive.repeats()] == [(number, 3)] * 3
    archive.remove(until="2026-03-03T20:00:16")
    assert get_spans(archive.airings(directory / "advert.mp4")) == [("tue.mp4", 16, 20.5), AIRINGS[-1]]
    archive.compact()
    assert archive.check() == []
    with archive._shards.read() as view:
        alive = set(view.pictures.ids.tolist())
        assert view.call_primary_shard(lambda keys: {*pages.read_page(keys, 0), *pages.read_page(keys, 1)}) == alive
        entries = view.call_primary_shard(
            lambda keys: [table.read_entries(keys, item) for item in table.SPACES.read_manifest(keys).segments]
        )
        assert set(np.concatenate(entries)["picture"].tolist()) <= alive


def test_adverts_of_one_break_become_two_repeats_once_each_airs_alone_across_shards(tmp_path):
    (tmp_path / "all.toml").write_text('shards = ["a.store", "b.store"]')
    with smallobjdb.open(tmp_path / "all.toml", writable=True) as archive:
        for name, seed in ("a", 3), ("b", 4):
            archive.ingest(
                [write_programme(tmp_path / f"{name}.mp4", (make_panning_shot(seed), 1.5), (ADVERT, 6), (OTHER, 6))]
            )
        combined = archive.repeats()
        assert group_by_repeat(combined) == [[("a.mp4", 1.5, 13.5), ("b.mp4", 1.5, 13.5)]]
        archive.ingest(
            [write_programme(tmp_path / "c.mp4", (make_panning_shot(5), 2), (OTHER, 6), (make_panning_shot(6), 1))]
        )
        assert group_by_repeat(archive.repeats()) == [[("a.mp4", 1.5, 13.5), ("b.mp4", 1.5, 13.5), ("c.mp4", 2, 8)]]
        archive.ingest(
            [write_programme(tmp_path / "d.mp4", (make_panning_shot(7), 1), (ADVERT, 6), (make_panning_shot(8), 3))]
        )
        separate = archive.repeats()
        assert group_by_repeat(separate) == [
            [("a.mp4", 1.5, 7.5), ("b.mp4", 1.5, 7.5), ("d.mp4", 1, 7)],
            [("a.mp4", 7.5, 13.5), ("b.mp4", 7.5, 13.5), ("c.mp4", 2, 8)],
        ]
        assert next(row.repeat for row in separate if row.recording == "d.mp4") == combined[0].repeat
        with archive._shards.read() as view:
            pictures = [item for repeat in find_repeats(view) for one in repeat.airings for item in one.pictures]
        assert len(set(pictures)) == len(pictures)
        rows = archive.airings(tmp_path / "c.mp4", start=2, end=8)
        assert get_spans(rows) == [("a.mp4", 7.5, 13.5), ("b.mp4", 7.5, 13.5), ("c.mp4", 2, 8)]
        assert {row.picture >> 32 for row in rows} == {0, 1}
        for name in "abcd":
            (tmp_path / f"{name}.mp4").unlink()
        assert get_spans(archive.airings(tmp_path / "c.mp4", start=2, end=8)) == [
            (r.recording, r.start, r.end) for r in rows
        ]


def test_shared_end_card_does_not_merge_repeats(archive, tmp_path):
    for name, advert, seed in ("a", ADVERT, 3), ("b", OTHER, 4), ("c", ADVERT, 5), ("d", OTHER, 6):
        archive.ingest(
            [
                write_programme(
                    tmp_path / f"{name}.mp4",
                    (make_panning_shot(seed), 1),
                    (advert, 6),
                    (make_panning_shot(7), 2.5),
                    rate=12,
                )
            ]
        )
    assert group_by_repeat(archive.repeats()) == [
        [("a.mp4", 1, 9.5), ("c.mp4", 1, 9.5)],
        [("b.mp4", 1, 9.5), ("d.mp4", 1, 9.5)],
    ]


def test_two_cut_downs_that_share_one_part_do_not_split_their_advert(archive, tmp_path):
    advert = make_panning_shot(2, speed=0.5)  # slow enough for its cuts to be detected
    airings = (
        [(skip_seconds(advert, 4.5), 10.5)],
        [(advert, 4.5), (skip_seconds(advert, 9), 6)],
        [(advert, 15)],
        [(advert, 15)],
    )
    for number, parts in enumerate(airings):
        before, after = (make_panning_shot(20 + number), 4), (make_panning_shot(30 + number), 4)
        archive.ingest([write_programme(tmp_path / f"{number}.mp4", before, *parts, after)])
    rows = archive.repeats()
    assert len({row.repeat for row in rows}) == 1
    assert sorted(row.end - row.start for row in rows) == pytest.approx([10.5, 10.5, 15, 15], abs=0.6)


def test_repeats_excludes_slow_zoom_and_test_signals(archive, tmp_path):
    def draw_zoom(t):
        return cv2.warpAffine(make_scenery(8, *SIZE), cv2.getRotationMatrix2D((128, 72), 0, 1.02**t), SIZE)

    bars = np.broadcast_to(np.linspace(235, 16, 8).astype(np.uint8).repeat(32)[:, None], (144, 256, 3)).copy()
    line_up = (draw_black, 2), (lambda t: bars, 4), (lambda t: make_scenery(9, *SIZE), 6), (draw_black, 2)
    archive.ingest([write_programme(tmp_path / "a.mp4", *line_up, (draw_zoom, 12), rate=12)])
    for name, lead in ("b", 1), ("c", 1.4):
        archive.ingest([write_programme(tmp_path / f"{name}.mp4", (make_panning_shot(ord(name)), lead), *line_up)])
    assert archive.repeats() == []


def test_quarter_width_inset_is_found_before_and_after_rebuild(tv, archive, tmp_path):
    studio = make_panning_shot(5, 0.2)
    archive.ingest(
        [write_programme(tmp_path / "news.mp4", (studio, 1), (make_inset(ADVERT, studio, 160, 24, 64, 36), 8))]
    )
    for _ in range(2):
        rows = archive.airings(tv[1] / "advert.mp4")
        assert get_spans(rows) == [("news.mp4", 1, 9)]
        assert rows[0].box == pytest.approx((160, 24, 64, 36), abs=6)
        with archive._shards.write_lock("test"):
            archive._shards.run(0, ClipHashes().rebuild)


def test_repair_restores_samples_from_keyframes(archive_copy):
    archive, directory = archive_copy
    with archive._shards.write_lock("test"):
        archive._shards.commit(0, lambda keys: [keys.clear(s) for s in (pages.SAMPLES_SPACE, table.SPACES.manifest)])
    assert {fault.part for fault in archive.check()} == {"clips"}
    archive.check(repair=True)
    assert archive.check() == []
    rows = archive.airings(directory / "advert.mp4", channel="north")
    assert [(row.start, row.end) for row in rows] == [pytest.approx(span, abs=1) for span in ((2, 10), (10, 18))]


def test_airings_searches_directory_of_frames(tv, archive, tmp_path):
    for second in range(12):
        save_picture(
            (skip_seconds(ADVERT, -2) if 2 <= second < 10 else OTHER)(second), tmp_path / "frames" / f"{second:02}.jpg"
        )
    archive.ingest([tmp_path / "frames"], recording="frames", fps=1)
    assert get_spans(archive.airings(tv[1] / "advert.mp4")) == [("frames", 2, 10)]


def test_similar_finds_frames_between_keyframes_in_fast_footage(archive, tmp_path):
    def draw_dissolves(t):
        """Dissolve to a new scene twice per second, so that a keyframe differs from its neighbouring frames."""
        return cv2.addWeighted(
            make_scenery(int(2 * t), *SIZE), 1 - 2 * t % 1, make_scenery(int(2 * t) + 1, *SIZE), 2 * t % 1, 0
        )

    archive.ingest([write_programme(tmp_path / "fast.mp4", (draw_dissolves, 6))])
    for moment in (0.56, 1.4, 2.6, 3.32, 4.44):
        assert [row.start <= moment <= row.end for row in archive.similar(draw_dissolves(moment))] == [True]
    assert archive.similar(make_scenery(99, *SIZE)) == []


def test_moment_of_a_held_frame_lies_within_its_row(archive, tmp_path):
    def draw(time):
        return make_panning_shot(1, speed=0.3)(int(time / 0.52) * 0.52)

    archive.ingest([write_programme(tmp_path / "held.mp4", (draw, 3))])
    for moment in (0.53, 1.05, 1.57, 2.09):
        assert any(row.start <= moment <= row.end for row in archive.similar(draw(moment)))


def test_block_matching_tolerates_opposite_motion():
    def describe_image(rgb, samples):
        return render_band_pass(
            compute_spectra([cv2.resize(rgb[..., 1], (192, 108), interpolation=cv2.INTER_AREA)]), FULL_FRAME, 1, samples
        )

    scenery = make_scenery(1, 384, 144)
    split_image = np.hstack([scenery[:, 84:212], scenery[:, 172:300]])
    (near, _), (far, _) = (
        compute_block_distances(describe_image(rgb, 2)[0], describe_image(scenery[:, 64:320], 1))
        for rgb in (split_image, make_scenery(2, *SIZE))
    )
    assert near < far / 2


def test_invalid_clip_raises_descriptive_error(tv, tmp_path, monkeypatch):
    archive, directory = tv
    (tmp_path / "empty.mp4").touch()
    search = functools.partial(archive.airings, directory / "advert.mp4")
    for call, expected_message in (
        (functools.partial(archive.airings, directory / "mon.mp4", start=21.5, end=24.5), "black or blank"),
        (functools.partial(archive.airings, save_picture(make_scenery(1), tmp_path / "a.jpg")), "not a video"),
        (functools.partial(archive.airings, tmp_path / "empty.mp4"), "empty.mp4"),
        (functools.partial(archive.airings, tmp_path / "gone.mp4"), "cannot be read"),
        (functools.partial(search, start=2, end=2.5), "the minimum is 1"),
        (functools.partial(search, start=60), "no frame at or after start=60"),
        (functools.partial(search, start=3, end=2), "got start=3 and end=2"),
    ):
        with pytest.raises(smallobjdb.Error, match=expected_message):
            call()
    monkeypatch.setattr(clips, "MAX_SECONDS", 5)
    with pytest.raises(smallobjdb.UsageError, match="minutes long"):
        search()


def test_cli_airings_and_repeats(tv):
    archive, directory = tv
    rows = read_cli_rows(
        "airings", archive.path, directory / "advert.mp4", "--from", 4, "--to", 8, "--channel", "north"
    )
    assert [round(row["start"]) for row in rows] == [6, 14]
    assert {"clip_start", "clip_end", "share", "confidence", "path", "time"} <= rows[0].keys()
    assert run_cli("repeats", archive.path, "--min-seconds", 5).stdout.count(".mp4") >= 5


def test_sample_pages_round_trip_and_compress_static_shots(archive):
    def describe_video(draw, seconds):
        cells = [(t, cv2.resize(draw(t)[..., 1], (192, 108))) for t in np.arange(0, seconds, 0.24)]
        return samples.describe_samples(cells, draw(0)[..., 1]).samples

    samples_by_picture = {
        0: describe_video(ADVERT, 1),
        1: describe_video(make_card(1), 30),
        5: describe_video(draw_black, 1),
        6: describe_video(make_panning_shot(1, 0.05), 1),
    }
    with archive._shards.write_lock("test"):
        archive._shards.commit(0, pages.write_samples, samples_by_picture)
    with archive._shards.read() as view:
        read = view.call_primary_shard(pages.read_page, 0)
        assert (
            len(view.call_primary_shard(lambda keys: bytes(keys.require_value(pages.SAMPLES_SPACE, pack_key(0)))))
            < 4000
        )
    assert all(
        np.array_equal(read[picture].spectra, expected.spectra) for picture, expected in samples_by_picture.items()
    )
    assert (
        len(samples_by_picture[1].offsets) < 8 and samples_by_picture[6].coarseness < samples_by_picture[0].coarseness
    )


def test_lookup_matches_full_scan_and_reads_few_pages(archive, monkeypatch):
    random = np.random.default_rng(0)
    values = random.standard_normal((200_000, 64), np.float32)
    entries = np.zeros(len(values), table.ENTRY)
    entries["hash"], entries["picture"], entries["viewport"] = (
        pack_hashes(values > 0),
        range(len(values)),
        (0, 0, 255, 255),
    )
    with archive._shards.write_lock("test"):
        archive._shards.commit(0, table.append_segment, entries, 0)
    read, pages_read = table.read_entries, []
    monkeypatch.setattr(table, "read_entries", lambda *args: pages_read.extend(args[2]) or read(*args))
    noisy = values[:10] + 0.15 * random.standard_normal((10, 64), np.float32)
    with archive._shards.read() as view:
        hits = view.call_primary_shard(table.lookup_hashes, noisy, table.HashProbeOptions(flips=3, max_distance=16))
    assert sorted(zip(hits.probes, hits.entries["picture"], strict=True)) == [(n, n) for n in range(10)]
    assert len(pages_read) < len(values) / table.PAGE_ENTRIES / 4


def test_spliced_set_ground_truth_matches_airings(tv, tmp_path, monkeypatch):
    monkeypatch.setattr(spliced, "CLIP_SECONDS", (4,))
    monkeypatch.setattr(spliced, "CHANNELS", (spliced.ChannelFormat((160, 90), 12),))
    truth = spliced.make(
        tmp_path, [write_programme(tmp_path / "source.mp4", (make_panning_shot(7), 12), rate=12)], airings=2
    )
    with smallobjdb.open(tmp_path / "s.store", writable=True) as archive:
        archive.ingest([tmp_path / "recordings"])
        assert get_spans(archive.airings(tmp_path / truth[0].clip)) == [
            (item.path[11:], item.start, item.end) for item in truth
        ]
