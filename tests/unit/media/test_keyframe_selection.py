import cv2
import numpy as np
import pytest

from smallobjdb.media.keyframes import ChangeDetector, SampledFrame, make_thumbnail, select_keyframes
from tests.support.videos import add_inset, make_pan_frame, make_scenery

STUDIO = 1, 1024, 576


def find_keyframe_indices(frames):
    detector = ChangeDetector()
    return [
        index for index, frame in enumerate(frames) if detector.detect_change(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY))
    ]


def draw_text(picture, text, left, top, height):
    picture = picture.copy()
    picture[top : top + height] = 20, 20, 90
    cv2.putText(picture, text, (left, top + height * 5 // 6), cv2.FONT_HERSHEY_SIMPLEX, height / 32, (255,) * 3, 3)
    return picture


def draw_ticker(picture, second, height=44):
    return draw_text(picture, "MARKETS FALL   RAIN DUE IN THE WEST   " * 9, round(-110 * second), 560 - height, height)


def draw_clock(picture, second, height=36):
    return draw_text(picture, f"20:{9 + (50 + second) // 60:02}:{(50 + second) % 60:02}", 40, 20, height)


def test_cuts_are_keyframes_and_repeated_frames_are_not():
    assert find_keyframe_indices(make_scenery(seed) for seed in [1, 1, 2, 2, 2, 1]) == [0, 2, 5]


def test_slow_motion_produces_keyframes():
    assert find_keyframe_indices(make_pan_frame(1, second) for second in range(5)) == [0, 1, 2, 3, 4]
    drifting_frames = (
        cv2.warpAffine(make_scenery(*STUDIO), np.array([[1, 0, index / 4], [0, 1, 0]]), (1024, 576))
        for index in range(24)
    )
    assert 2 <= len(find_keyframe_indices(drifting_frames)) <= 8


@pytest.mark.parametrize("height", [24, 44, 64])
def test_ticker_and_clock_produce_no_keyframe(height):
    assert find_keyframe_indices(
        draw_clock(draw_ticker(make_scenery(*STUDIO), second, height), second) for second in range(20)
    ) == [0]


def test_large_clock_is_suppressed_within_four_keyframes():
    assert len(find_keyframe_indices(draw_clock(make_scenery(*STUDIO), second, 64) for second in range(20))) <= 4


@pytest.mark.parametrize("side", [40, 64, 120])
def test_small_inset_beside_a_ticker_produces_keyframes(side):
    pictures = [make_scenery(*STUDIO)] * 4 + [add_inset(make_scenery(*STUDIO), side)] * 3 + [make_scenery(*STUDIO)] * 2
    assert find_keyframe_indices(draw_ticker(picture, second) for second, picture in enumerate(pictures)) == [0, 4, 7]


def test_recurring_inset_is_not_suppressed_as_a_clock():
    pictures = ([make_scenery(*STUDIO)] * 3 + [add_inset(make_scenery(*STUDIO), 56)] * 3) * 4
    assert find_keyframe_indices(pictures) == list(range(0, 24, 3))


def test_noise_and_compression_produce_no_keyframe():
    def degrade_frame(quality):
        noisy = (make_scenery(*STUDIO) + rng.normal(0, 6, (576, 1024, 1))).clip(0, 255).astype(np.uint8)
        return cv2.imdecode(cv2.imencode(".jpg", noisy, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], cv2.IMREAD_COLOR)

    rng = np.random.default_rng(0)
    assert find_keyframe_indices(map(degrade_frame, [90, 20, 50, 15])) == [0]


def test_new_text_page_is_a_keyframe():
    def draw_page(words):
        picture = make_scenery(*STUDIO)
        for line in range(6):
            picture = draw_text(picture, words * 4, 30, 40 + 80 * line, 40)
        return picture

    assert find_keyframe_indices([draw_page("first page "), draw_page("first page "), draw_page("AND THE NEXT ")]) == [
        0,
        2,
    ]


def test_size_change_is_a_keyframe():
    assert find_keyframe_indices([make_scenery(1), cv2.resize(make_scenery(1), None, fx=2, fy=2)]) == [0, 1]


HEADLINES = "STORM CLOSES PORTS", "Bank raises rates", "SPORT"


def draw_bulletin(second, height, has_ticker):
    picture = draw_text(make_scenery(*STUDIO), HEADLINES[int(second // 4)], 60, 420, height)
    return draw_clock(draw_ticker(picture, second), int(second)) if has_ticker else picture


@pytest.mark.parametrize("has_ticker", [False, True])
@pytest.mark.parametrize("height", [18, 30, 48])
def test_new_caption_is_a_keyframe(height, has_ticker):
    assert find_keyframe_indices(draw_bulletin(second, height, has_ticker) for second in range(12)) == [0, 4, 8]
    times = [index / 4 for index in range(48)]
    greys = (cv2.cvtColor(draw_bulletin(time, height, has_ticker), cv2.COLOR_RGB2GRAY) for time in times)
    samples = (
        SampledFrame(time, make_thumbnail(grey), STUDIO[1:], None) for time, grey in zip(times, greys, strict=True)
    )
    assert [sample.time for sample in select_keyframes(samples)] == [0, 4, 8]


def test_title_card_after_black_is_a_keyframe():
    black = np.zeros_like(make_scenery(*STUDIO))
    card = cv2.putText(black.copy(), "THE END", (380, 290), cv2.FONT_HERSHEY_SIMPLEX, 2, (255,) * 3, 4)
    assert find_keyframe_indices([black, card, card]) == [0, 1]
