"""Renders a schedule of shots and overlays as television frames, and encodes frames to video files."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
from av.video.stream import VideoStream
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from smallobjdb.demos.synthetic import generate_emblem_name, render_landscape
from smallobjdb.media.stills import resize_antialiased

Rgb = NDArray[np.uint8]

RATE = 25
PAN_SPEED = 0.09  # picture widths a second
TICKER_SPEED = 0.12
TICKER_ROWS = (0.9, 0.955)  # of the height
CLOCK_WIDTH = 0.11


@dataclass(frozen=True, kw_only=True)
class Encoding:
    codec: str = "libx264"
    pixel_format: str = "yuv420p"
    rate: Fraction = Fraction(RATE)
    aspect: Fraction = Fraction(1)
    """The sample aspect ratio."""
    rotation: int = 0
    """Degrees counter-clockwise by which a player must turn the frames."""
    options: dict[str, str] = field(default_factory=dict)
    container_options: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class BroadcastStandard:
    """A 16:9 interlaced broadcast format."""

    stored_width: int
    lines: int
    encoding: Encoding

    @property
    def displayed_width(self) -> int:
        return round(self.stored_width * self.encoding.aspect)


STANDARDS = {
    576: BroadcastStandard(
        720,
        576,
        Encoding(
            codec="mpeg2video",
            aspect=Fraction(64, 45),
            options={"b": "4M", "g": "12", "bf": "2", "flags": "+ildct+ilme"},
        ),
    ),
    1080: BroadcastStandard(
        1920, 1080, Encoding(options={"b": "8M", "g": "32", "preset": "superfast", "flags": "+ildct+ilme"})
    ),
}


@dataclass(frozen=True)
class BroadcastShot:
    seed: int
    start: float
    end: float
    pan: int = 0
    """1 to the right, -1 to the left, 0 for a still."""


@dataclass(frozen=True)
class BroadcastOverlay:
    artwork: NDArray[np.uint8]
    """RGBA."""
    box: tuple[int, int, int, int]
    """As displayed."""
    start: float
    end: float


def write_video(path: Path, frames: Iterable[tuple[float, Rgb]], encoding: Encoding) -> None:
    """Encode (seconds, picture) pairs. The extension of `path` selects the container."""
    frames = iter(frames)
    first = next(frames)
    with av.open(f"file:{path}", "w", container_options=dict(encoding.container_options)) as container:
        stream = container.add_stream(encoding.codec, encoding.rate, dict(encoding.options))
        assert isinstance(stream, VideoStream)
        codec = stream.codec_context
        codec.height, codec.width = first[1].shape[:2]
        codec.pix_fmt, codec.sample_aspect_ratio = encoding.pixel_format, encoding.aspect
        if encoding.rotation:
            stream.set_display_rotation(encoding.rotation)
        for seconds, rgb in itertools.chain([first], frames):
            planes = np.asarray(cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420), np.uint8)
            frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
            frame.pts, frame.time_base = round(seconds * encoding.rate), 1 / encoding.rate
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def render_broadcast(
    standard: BroadcastStandard, shots: Sequence[BroadcastShot], overlays: Sequence[BroadcastOverlay], clock: datetime
) -> Iterator[tuple[float, Rgb]]:
    """Yield frames at the stored size, with a ticker and a clock. The two fields are half a frame apart."""
    width, height = standard.stored_width, standard.lines
    x_scale = width / standard.displayed_width
    layers = [_Layer(overlay, x_scale) for overlay in overlays]
    ticker = _Ticker(standard, clock)
    for shot in shots:
        pan_distance = round(abs(shot.pan) * PAN_SPEED * width * (shot.end - shot.start + 1 / RATE))
        panorama = resize_antialiased(
            render_landscape(shot.seed, round((width + pan_distance) / x_scale), height), (width + pan_distance, height)
        )
        for frame_index in range(round(shot.start * RATE), round(shot.end * RATE)):
            seconds, frame = frame_index / RATE, np.empty((height, width, 3), np.uint8)
            for first_line, field_seconds in (1, seconds), (0, seconds + 0.5 / RATE):
                pan_offset = min(pan_distance, max(0, round(PAN_SPEED * width * (field_seconds - shot.start))))
                left = pan_offset if shot.pan > 0 else pan_distance - pan_offset
                frame[first_line::2] = panorama[first_line::2, left : left + width]
            for layer in layers:
                layer.draw(frame, seconds)
            ticker.draw(frame, seconds)
            yield seconds, frame


class _Layer:
    def __init__(self, overlay: BroadcastOverlay, x_scale: float) -> None:
        x, y, width, height = overlay.box
        left, stored_width = round(x * x_scale), round(width * x_scale)
        artwork = resize_antialiased(overlay.artwork, (stored_width, height))
        self._overlay, self._region = overlay, np.s_[y : y + height, left : left + stored_width]
        self._rgb, self._opacity = artwork[..., :3].copy(), artwork[..., 3] / np.float32(255)

    def draw(self, frame: Rgb, seconds: float) -> None:
        if self._overlay.start <= seconds < self._overlay.end:
            frame[self._region] = cv2.blendLinear(self._rgb, frame[self._region], self._opacity, 1 - self._opacity)


class _Ticker:
    def __init__(self, standard: BroadcastStandard, clock: datetime) -> None:
        self._standard, self._clock = standard, clock
        self._top, self._bottom = (round(fraction * standard.lines) for fraction in TICKER_ROWS)
        self._font = ImageFont.load_default(0.68 * (self._bottom - self._top))
        rng = np.random.default_rng(round(clock.timestamp()))
        words = (generate_emblem_name(int(seed)).lower()[: 3 + seed % 5] for seed in rng.integers(1 << 30, size=150))
        self._ticker_strip = self._render_strip(" ".join(words), 4.0, "navy")
        self._clock_cache = "", self._ticker_strip

    def _render_strip(self, text: str, widths: float, background: str) -> Rgb:
        height = self._bottom - self._top
        strip = Image.new("RGB", (round(widths * self._standard.displayed_width), height), background)
        ImageDraw.Draw(strip).text((height / 3, height / 2), text, "white", self._font, "lm")
        return resize_antialiased(np.asarray(strip), (round(widths * self._standard.stored_width), height))

    def draw(self, frame: Rgb, seconds: float) -> None:
        band, width = frame[self._top : self._bottom], frame.shape[1]
        left = round(seconds * TICKER_SPEED * width) % (self._ticker_strip.shape[1] - width)
        band[:] = self._ticker_strip[:, left : left + width]
        time = f"{self._clock + timedelta(seconds=seconds):%H:%M:%S}"
        if time != self._clock_cache[0]:
            self._clock_cache = time, self._render_strip(time, CLOCK_WIDTH, "darkred")
        band[:, : self._clock_cache[1].shape[1]] = self._clock_cache[1]
