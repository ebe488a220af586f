"""Airings and repeats are complete and correct: across files, speeds, crops and loops, and not on look-alikes."""

import cv2
import numpy as np
import pytest

from datasets.broadcast import Encoding, write_video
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
from tests.support.transport_streams import VIDEO_PID, replace_tables
from tests.support.videos import make_scenery

START_TIME = "2026-03-02T20:00"


def get_wall_clock_spans(rows):
    return [
        pytest.approx((start := row.time.second + row.time.microsecond / 1e6, start + row.end - row.start), abs=0.4)
        for row in rows
    ]


def write_segments(directory, *parts):
    """Write (draw, seconds) `parts` as consecutive files of two seconds."""
    starts = np.cumsum([0, *(seconds for _, seconds in parts)])

    def draw(time):
        index = np.searchsorted(starts, time + 1e-6) - 1
        return parts[index][0](max(time - starts[index], 0))

    return [
        write_programme(directory / f"{start:02}.mp4", (skip_seconds(draw, start), 2))
        for start in range(0, starts[-1], 2)
    ]


@pytest.fixture(scope="module")
def advert(tmp_path_factory):
    return write_programme(tmp_path_factory.mktemp("advert") / "advert.mp4", (ADVERT, 6))


@pytest.fixture(scope="module")
def segments(tmp_path_factory):
    return write_segments(
        tmp_path_factory.mktemp("segments"),
        (make_panning_shot(3), 3),
        (ADVERT, 6),
        (make_panning_shot(4), 1),
        (ADVERT, 6),
        (make_panning_shot(5), 2),
    )


@pytest.mark.parametrize("time", [START_TIME, None])
def test_airings_and_repeats_cross_file_boundaries(archive, advert, segments, time):
    archive.ingest(segments, recording="evening", channel="north", time=time)
    for rows in archive.airings(advert), archive.repeats():
        assert [row.path[-6:] for row in rows] == ["02.mp4", "10.mp4"]
        assert get_spans(rows) == [("evening", 1, 7), ("evening", 0, 6)]
    assert [row.share for row in archive.airings(advert)] == pytest.approx([1, 1], abs=0.03)
    assert get_spans(archive.airings(advert, channel="north", limit=1)) == [("evening", 1, 7)]


def test_segments_ingested_one_at_a_time_between_other_inputs_form_one_timeline(archive, advert, segments):
    watched = archive.watch(advert, name="Advert")
    for index, segment in enumerate(segments):
        archive.ingest([segment], recording="evening", channel="north", time=START_TIME)
        archive.ingest([(f"photo{index}", make_scenery(90 + index, *SIZE))], time="2026-03-03")
    for rows in archive.airings(advert), archive.repeats(), archive.instances(watched.id):
        assert get_wall_clock_spans(sorted(rows, key=lambda row: row.time)) == [(3, 9), (10, 16)]
    assert get_wall_clock_spans(archive.airings(advert, since=f"{START_TIME}:06")) == [(6, 9), (10, 16)]
    archive.remove(until=f"{START_TIME}:06")
    assert get_wall_clock_spans(archive.repeats()) == [(6, 9), (10, 16)]


@pytest.mark.parametrize("cut_down", [ADVERT, skip_seconds(ADVERT, 6)], ids=["head", "tail"])
def test_cut_down_that_ends_at_a_cut_is_a_shorter_airing(archive, tmp_path, cut_down):
    for index, part in enumerate([(ADVERT, 12), (cut_down, 6), (ADVERT, 12)]):
        archive.ingest(
            [
                write_programme(
                    tmp_path / f"{index}.mp4",
                    (make_panning_shot(20 + index), 3),
                    part,
                    (make_panning_shot(30 + index), 3),
                    rate=12,
                )
            ]
        )
    assert group_by_repeat(archive.repeats(min_seconds=12)) == [[("0.mp4", 3, 15), ("1.mp4", 3, 9), ("2.mp4", 3, 15)]]


def test_long_part_shared_by_two_repeats_is_its_own_repeat(archive, tmp_path):
    for index, second in enumerate([OTHER, OTHER, make_panning_shot(6), make_panning_shot(6)]):
        archive.ingest(
            [
                write_programme(
                    tmp_path / f"{index}.mp4", (make_panning_shot(20 + index), 1), (ADVERT, 6), (second, 6), rate=12
                )
            ]
        )
    assert sorted(map(len, group_by_repeat(archive.repeats()))) == [2, 2, 4]


def test_pal_copy_is_one_complete_airing(archive, tmp_path):
    film = write_programme(tmp_path / "film.mp4", (ADVERT, 25), rate=24)
    pal = write_programme(tmp_path / "pal.mp4", (lambda time: ADVERT(time * 25 / 24), 24))
    archive.ingest([film, pal])
    expected = [("film.mp4", 0, 25), ("pal.mp4", 0, 24)]
    assert group_by_repeat(archive.repeats()) == [expected]
    for clip in film, pal:
        assert get_spans(rows := archive.airings(clip)) == expected
        assert [row.share for row in rows] == [1, 1]


@pytest.mark.parametrize("order", [1, -1])
def test_portrait_centre_crop_is_found_in_either_ingest_order(archive, tmp_path, order):
    draw = make_panning_shot(1, speed=0.4)
    wide = write_programme(tmp_path / "wide.mp4", (draw, 6))
    portrait = write_programme(
        tmp_path / "portrait.mp4", (lambda time: cv2.resize(draw(time)[:, 87:169], (144, 256)), 6)
    )
    for path in [wide, portrait][::order]:
        archive.ingest([path])
    expected = [("portrait.mp4", 0, 6), ("wide.mp4", 0, 6)]
    assert group_by_repeat(archive.repeats()) == [expected]
    assert get_spans(archive.airings(wide)) == get_spans(archive.airings(portrait)) == expected


@pytest.mark.parametrize("size", [(90, 196), (640, 32)])
def test_frames_without_a_portrait_crop_are_ingested_and_searched(archive, tmp_path, size):
    path = write_programme(tmp_path / "clip.mp4", (lambda time: cv2.resize(ADVERT(time), size), 3), rate=12)
    archive.ingest([path])
    assert get_spans(archive.airings(path)) == [("clip.mp4", 0, 3)]


@pytest.mark.parametrize(("period", "count"), [(4, 100), (1.5, 30), (7.3, 3)])
def test_loop_has_one_airing_per_play(archive, tmp_path, period, count):
    frames = [cv2.resize(ADVERT(index / 10), (128, 72)) for index in range(round(10 * period))]

    def draw(time):
        return frames[round(10 * time) % len(frames)]

    archive.ingest([write_programme(tmp_path / "loop.mp4", (draw, period * count), rate=10)])
    expected = [("loop.mp4", index * period, (index + 1) * period) for index in range(count)]
    assert group_by_repeat(archive.repeats(min_seconds=1)) == [expected]
    assert get_spans(archive.airings(write_programme(tmp_path / "once.mp4", (draw, period), rate=10))) == expected


def test_presenter_in_one_studio_is_no_repeat(archive, tmp_path):
    studio = make_scenery(40, 480, 270)
    for take in range(2):
        (directory := tmp_path / f"take{take}").mkdir()
        for second in range(8):
            # Both takes have the same outline at each second, which is all that thumbnails resolve.
            frame, left = studio.copy(), 150 + 9 * (second * second % 7)
            detail = np.random.default_rng([take, second]).integers(-60, 60, (30, 22, 1)).repeat(3, 0).repeat(3, 1)
            frame[60:150, left : left + 66] = 170 + detail
            cv2.imwrite(str(directory / f"{second}.png"), frame)
        archive.ingest([directory], recording=directory.name, fps=1)
    assert archive.repeats(min_seconds=0) == []


def test_services_that_share_a_video_stream_are_no_repeat(archive, tmp_path):
    write_video(path := tmp_path / "regions.ts", ((index / 25, ADVERT(index / 25)) for index in range(150)), Encoding())
    path.write_bytes(replace_tables(path.read_bytes(), {1: VIDEO_PID, 2: VIDEO_PID}))
    archive.ingest([path])
    assert len(archive.airings(write_programme(tmp_path / "clip.mp4", (ADVERT, 6)))) == 2
    assert archive.repeats() == []


def test_airing_count_does_not_depend_on_min_seconds(archive, tmp_path):
    for index, seconds in enumerate([6, 6, 1.8]):
        archive.ingest(
            [
                write_programme(
                    tmp_path / f"{index}.mp4",
                    (make_panning_shot(20 + index), 1),
                    (ADVERT, seconds),
                    (make_panning_shot(30 + index), 1),
                )
            ]
        )
    rows = archive.repeats()
    assert len(rows) == rows[0].airings == 2
    assert archive.repeats(repeat=rows[0].repeat, min_seconds=0) == rows


def render_text(seed, line_count, line_height, scale):
    random, image = np.random.default_rng(seed), np.zeros((line_count * line_height + 270, 480, 3), np.uint8)
    for line in range(line_count):
        text = " ".join("".join(random.choice(list("abdeghknopqu"), 6)) for _ in range(2))
        cv2.putText(
            image, text, (120, 120 + line * line_height), cv2.FONT_HERSHEY_SIMPLEX, scale, (255,) * 3, 2, cv2.LINE_AA
        )
    return image


def make_title_cards(seed):
    cards = [render_text(4 * seed + index, 4, 36, 1.0)[40:310] for index in range(4)]
    return lambda time: cv2.convertScaleAbs(cards[int(time // 2)], alpha=min(1, 2 * (time % 2), 2 * (2 - time % 2)))


def make_credit_roll(seed):
    page = render_text(seed, 14, 45, 0.9)
    return lambda time: page[round(40 * time) :][:270]


@pytest.mark.parametrize("make_titles", [make_title_cards, make_credit_roll])
def test_titles_match_only_with_the_same_words(archive, tmp_path, make_titles):
    paths = [write_programme(tmp_path / f"{seed}.mp4", (make_titles(seed), 8), rate=12) for seed in range(3)]
    archive.ingest(paths)
    assert archive.repeats(min_seconds=0) == []
    assert [row.recording for row in archive.airings(paths[0])] == ["0.mp4"]
    titles = make_titles(0)
    archive.ingest(
        [
            write_programme(
                tmp_path / "copy.mp4",
                (draw_black, 0.4),
                (lambda time: cv2.resize(titles(time), SIZE, interpolation=cv2.INTER_AREA), 8),
            )
        ]
    )
    assert [row.recording for row in archive.airings(paths[0])] == ["0.mp4", "copy.mp4"]
    assert [row.recording for row in archive.repeats()] == ["0.mp4", "copy.mp4"]


@pytest.mark.parametrize(
    ("removed", "expected"),
    [
        ({"until": "06.9"}, [(6.9, 12)]),
        ({"until": "09.5"}, [(9.5, 12)]),
        ({"since": "10.5"}, [(6, 10.5)]),
        ({"since": "08", "until": "10.3"}, [(6, 8), (10.3, 12)]),
        ({"until": "05"}, [(6, 12)]),
        ({"until": "13"}, []),
    ],
)
def test_remove_leaves_the_remaining_part_of_a_watched_airing(archive, advert, tmp_path, removed, expected):
    archive.ingest(
        [write_programme(tmp_path / "tv.mp4", (OTHER, 6), (ADVERT, 6), (draw_black, 2), rate=12)], time=START_TIME
    )
    watched = archive.watch(advert, name="Advert")
    archive.remove(**{name: f"{START_TIME}:{second}" for name, second in removed.items()})
    rows = sorted(archive.instances(watched.id), key=lambda row: row.start)
    assert [(row.start, row.end) for row in rows] == [pytest.approx(span, abs=0.15) for span in expected]
    assert archive.object(watched.id).seconds == pytest.approx(sum(end - start for start, end in expected), abs=0.3)
