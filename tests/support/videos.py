"""Small videos for tests, written with real encoders."""

import functools

import cv2
import numpy as np

from datasets.broadcast import Encoding, write_video
from smallobjdb.demos.synthetic import paste, render_emblem, render_landscape

WIDTH, HEIGHT = 320, 180
H264 = {"preset": "veryfast", "g": "25", "sc_threshold": "0"}
MPEG2 = {"g": "12", "bf": "2", "b": "1500k"}


@functools.cache
def make_scenery(seed, width=WIDTH, height=HEIGHT):
    """Shared between tests, so copy it before drawing on it."""
    return render_landscape(seed, width, height)


def make_pan_frame(seed, seconds):
    left = round(40 * seconds) % (3 * WIDTH)
    return make_scenery(seed, 4 * WIDTH)[:, left : left + WIDTH].copy()


def add_inset(picture, side=36):
    picture = picture.copy()
    paste(picture, _make_inset(), (0.7 * picture.shape[1], 0.4 * picture.shape[0]), side)
    return picture


@functools.cache
def _make_inset():
    return render_emblem(1, 128)


def write_test_video(path, draw, seconds, *, rate=25, first=0.0, codec="libx264", **encoding):
    """Write `draw(t)` for each frame, with time stamps that start at `first`."""
    encoding.setdefault("options", {"libx264": H264, "mpeg2video": MPEG2}.get(codec, {}))
    frames = ((first + number / rate, draw(number / rate)) for number in range(round(seconds * rate)))
    write_video(path, frames, Encoding(codec=codec, **encoding))
    return path


def write_slides(path, seeds, *, slide_seconds=2, size=(WIDTH, HEIGHT), **options):
    """One still shot for each seed."""
    return write_test_video(
        path, lambda t: make_scenery(seeds[int(t // slide_seconds)], *size), slide_seconds * len(seeds), **options
    )


def compute_mean_difference(first, second):
    """Return the mean absolute pixel difference, after resizing `second` to `first`."""
    second = cv2.resize(second, first.shape[1::-1], interpolation=cv2.INTER_AREA)
    return np.abs(first.astype(float) - second).mean()
