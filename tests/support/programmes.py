"""Generated television programmes, and helpers that compare airings."""

from fractions import Fraction

import cv2
import numpy as np
import pytest

from datasets.broadcast import Encoding, write_video
from tests.support.videos import make_scenery

SIZE = (256, 144)
FAST = {"preset": "ultrafast", "bf": "2"}


def make_panning_shot(seed, speed=1.0):
    """Return a draw function of a panning camera that cuts to a new scene every three seconds."""

    def draw(t):
        x, y = 120 + 110 * np.sin(speed * (0.9 * t + seed)), 60 + 50 * np.sin(speed * (1.3 * t + 2 * seed))
        return cv2.warpAffine(make_scenery(10 * seed + int(t // 3), 512, 288), np.array([[1, 0, -x], [0, 1, -y]]), SIZE)

    return draw


def draw_black(t):
    return np.zeros((SIZE[1], SIZE[0], 3), np.uint8)


def skip_seconds(draw, seconds):
    return lambda t: draw(t + seconds)


def write_programme(path, *parts, rate=25):
    """Write a video from (draw, seconds) `parts`, and return `path`."""
    starts = np.cumsum([0, *(seconds for _, seconds in parts)])

    def draw(t):
        index = np.searchsorted(starts, t + 1e-6) - 1
        return parts[index][0](max(t - starts[index], 0))

    path.parent.mkdir(exist_ok=True)
    frames = ((t, draw(t)) for t in np.arange(round(starts[-1] * rate)) / rate)
    write_video(path, frames, Encoding(rate=Fraction(rate), options=FAST))
    return path


def get_spans(rows):
    return [(row.recording, pytest.approx(row.start, abs=0.4), pytest.approx(row.end, abs=0.4)) for row in rows]


def group_by_repeat(rows):
    return sorted((get_spans([r for r in rows if r.repeat == n]) for n in {r.repeat for r in rows}), key=str)


ADVERT, OTHER = make_panning_shot(1), make_panning_shot(2)
