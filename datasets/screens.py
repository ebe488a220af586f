"""Generated frames of sport and news, with the truth about which things, lines of text and figures they show.

    python -m datasets.screens DIRECTORY [--seed N]

It writes `pictures/`, `manifest.csv` and `truth.jsonl`. A row of truth has a path, a box and a `kind`: `thing`, with a
`label`, or `text` or `figure`. Chinese needs the package `noto-cjk-sans-jp-bold`; OpenCV's own font has the rest.
"""

import argparse
import csv
import functools
import importlib.resources
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image

from smallobjdb import boxes
from smallobjdb.demos.synthetic import paste, render_emblem, render_landscape, write_jsonl

Pixels = NDArray[np.uint8]

SIZE = 480, 270
LETTERS = {
    "latin": "abcdeefghiiklmnoopqrstuuvwxyz",
    "cyrillic": "абвгдеежзиийклмноопрстуфхцчшыюя",
    "arabic": "ابتثجحخدرزسشصطعغفقكلمنهوي",
    "chinese": "国家经济发展新闻报道城市建设教育医疗科技文化体育天气交通安全生产农业企业市场消费增长改革会议",
}


@dataclass
class LabelledFrame:
    pixels: Pixels
    truth: list[dict[str, Any]] = field(default_factory=list)
    time: datetime | None = None

    def add_truth(self, kind: str, box: Any, label: str | None = None) -> None:
        """Add a ground-truth box, unless it is outside the frame or, for an object, over 15% outside."""
        clipped = boxes.clip_box(box, *self.pixels.shape[1::-1])
        if boxes.compute_area(clipped) > (0.85 if kind == "thing" else 0) * box[2] * box[3]:
            self.truth.append({"kind": kind, "label": label, "box": [round(float(value), 1) for value in clipped]})


@functools.cache
def _load_font(name: str) -> Any:
    if name == "chinese":
        return cv2.FontFace(str(importlib.resources.files("noto_cjk_sans_jp_bold") / "NotoSansCJKjp-Bold.otf"))
    return cv2.FontFace(name)


def generate_word(rng: Generator, script: str) -> str:
    return "".join(rng.choice(list(LETTERS[script]), rng.integers(*(1, 4) if script == "chinese" else (3, 8))))


def render_text_mask(text: str, script: str, size: int, *, weight: int = 600, italic: bool = False) -> Pixels:
    """Render one line of text as a tightly cropped mask."""
    mask, font = np.zeros((3 * size, (len(text) + 2) * 3 * size // 2), np.uint8), "italic" if italic else "sans"
    cv2.putText(mask, text, (size, 2 * size), (255,), _load_font(script if script == "chinese" else font), size, weight)
    x, y, width, height = cv2.boundingRect(mask)
    return mask[y : y + height, x : x + width]


def draw_mask(
    picture: Pixels, mask: Pixels, x: int, y: int, colour: Any, opacity: float = 1.0
) -> tuple[int, int, int, int]:
    region = picture[y : y + len(mask), max(x, 0) : max(x + mask.shape[1], 0)]
    alpha = mask[: len(region), max(-x, 0) :][:, : region.shape[1], None] * np.float32(opacity / 255)
    region[:] = region * (1 - alpha) + np.asarray(colour) * alpha
    return x, y, mask.shape[1], len(mask)


def _dilate_mask(mask: Pixels, radius: int) -> Pixels:
    return np.asarray(cv2.dilate(np.pad(mask, radius), np.ones((2 * radius + 1,) * 2)), np.uint8)


def sample_colours(rng: Generator) -> tuple[Any, Any]:
    """Sample contrasting foreground and background colours."""
    dark, light = rng.uniform(0, 120, 3), rng.uniform(190, 255, 3)
    return (dark, light) if rng.random() < 0.5 else (light, dark)


def render_wordmark(number: int, height: int) -> Pixels:
    """A mask of a wordmark, which often has a symbol before it."""
    rng = np.random.default_rng([number, 1])
    script = str(rng.choice(list(LETTERS), p=(0.55, 0.25, 0.1, 0.1)))
    text = generate_word(rng, script) + generate_word(rng, script)[:1]
    text = text.upper() if rng.random() < 0.6 else text.title()
    mask = render_text_mask(text, script, 48, weight=int(rng.integers(450, 900)), italic=rng.random() < 0.3)
    if rng.random() < 0.4:
        blobs = cv2.resize(rng.normal(size=(4, 4)), (len(mask),) * 2, interpolation=cv2.INTER_CUBIC)
        symbol = (blobs > np.median(blobs) - 0.3) & (np.hypot(*np.indices(blobs.shape) / len(mask) - 0.5) < 0.5)
        mask = np.hstack([np.pad(symbol * np.uint8(255), ((0, 0), (0, 7))), mask])
    width = round(height * mask.shape[1] / len(mask) * rng.uniform(0.75, 1.1))
    return np.asarray(cv2.resize(mask, (width, height), interpolation=cv2.INTER_AREA), np.uint8)


def _draw_player(frame: LabelledFrame, rng: Generator, kit: Any) -> None:
    """Draw a numbered player in a random pose."""
    height, (x, y) = rng.uniform(45, 95), rng.uniform((20, 150), (SIZE[0] - 20, 215))
    hip, lean = np.array([x, y]), rng.normal(0, 0.2)
    neck = hip + 0.35 * height * np.array([np.sin(lean), -np.cos(lean)])
    for joint, length, colour in [(hip, 0.24, kit[1])] * 2 + [(neck, 0.17, kit[0])] * 2:
        angles = rng.normal(0, 0.5) + np.array([0, rng.normal(0, 0.6)])
        limb = joint + np.cumsum(length * height * np.column_stack([np.sin(angles), np.cos(angles)]), axis=0)
        cv2.polylines(frame.pixels, [np.vstack([joint, limb]).astype(np.int32)], False, colour, int(height / 11), 16)
    cv2.line(frame.pixels, hip.astype(int).tolist(), neck.astype(int).tolist(), kit[0], int(height / 4.5), 16)
    cv2.circle(frame.pixels, (neck - (0, height / 7)).astype(int).tolist(), int(height / 13), (205, 160, 130), -1, 16)
    number = render_text_mask(str(rng.integers(2, 12)), "latin", int(height / 5))
    draw_mask(frame.pixels, number, int((hip + neck)[0] - number.shape[1]) // 2, int(neck[1] + 2), kit[1])
    frame.add_truth("figure", (x - 0.4 * height, y - 0.6 * height, 0.8 * height, 1.1 * height))


def _render_stadium(seed: int, brands: int) -> tuple[Pixels, list[tuple[str, boxes.Box]]]:
    """Render a crowd, a row with two boards per brand, and a pitch. Also return each board's label and box."""
    rng, row, boards, x = np.random.default_rng([seed, 2]), [], [], 0
    is_monochrome, height = rng.random() < 0.4, int(rng.integers(40, 56))
    for number in np.r_[rng.permutation(brands), rng.permutation(brands)] + 100 * seed:
        design_rng = np.random.default_rng([number, 3])
        mask, (foreground, background) = (
            render_wordmark(number, int(height * design_rng.uniform(0.5, 0.72))),
            sample_colours(design_rng),
        )
        foreground, background = (
            (np.minimum(foreground, background), (235, 235, 240)) if is_monochrome else (foreground, background)
        )
        margin = int(len(mask) * rng.uniform(0.3, 0.9))
        board = np.full((height, mask.shape[1] + 2 * margin, 3), background, np.uint8)
        left, top, width, text_height = draw_mask(board, mask, margin, (height - len(mask)) // 2, foreground)
        boards.append((f"brand {number}", boxes.pad_box((x + left, 260 + top, width, text_height), 0.2 * text_height)))
        row.append(board)
        x += board.shape[1]
    crowd = cv2.resize(rng.uniform(0, 150, (26, x // 9, 3)).astype(np.uint8), (x, 260))
    pitch = np.full((520, x, 3), (225, 228, 235) if is_monochrome else (70, 130, 60), np.uint8)
    pitch[:5] = rng.uniform(40, 255, 3)
    for left in range(0, x, 420):
        cv2.line(pitch, (left, 30), (left + int(rng.integers(-300, 300)), 520), (170, 170, 200), 4, 16)
    return np.vstack([crowd, np.hstack(row), pitch]), boards


def generate_sport_frames(seed: int, count: int, brands: int = 6) -> Iterator[LabelledFrame]:
    """Views of one stadium through a camera that pans and zooms, with players, a scoreboard and a channel's logo."""
    (stadium, boards), rng = _render_stadium(seed, brands), np.random.default_rng([seed, 4])
    kits, logo = rng.uniform(0, 255, (2, 2, 3)).tolist(), render_emblem(seed + 500, 96)
    names = [generate_word(rng, "latin").upper() for _ in range(5)]
    for _ in range(count):
        zoom, slope = rng.uniform(0.5, 0.85), rng.normal(0, 0.07)
        centre_x = rng.uniform(SIZE[0] / 2 / zoom, stadium.shape[1] - SIZE[0] / 2 / zoom)
        pose = np.array([[zoom * rng.uniform(0.85, 1), 0, 0], [slope * zoom, zoom, 0]])
        pose[:, 2] = (SIZE[0] / 2, rng.uniform(75, 115)) - pose[:, :2] @ (centre_x, 285)
        pixels = cv2.warpAffine(stadium, pose, SIZE, borderMode=cv2.BORDER_REPLICATE)
        frame = LabelledFrame(np.asarray(cv2.GaussianBlur(pixels, (0, 0), rng.uniform(0.4, 0.9)), np.uint8))
        for label, box in boards:
            frame.add_truth("thing", boxes.map_box(pose, box), label)
        for player in range(4):
            _draw_player(frame, rng, kits[player % 2])
        frame.pixels[242:264, 60:420] = 20, 30, 90
        score = f"{rng.integers(4)} - {rng.integers(4)}", f"{rng.integers(90):02}:{rng.integers(60):02}"
        for x, text in zip(
            (68, 155, 205, 300, 350), (names[0], score[0], rng.choice(names[1:]), score[1], "HALF"), strict=True
        ):
            draw_mask(frame.pixels, render_text_mask(str(text), "latin", 15), x, 247, (255, 255, 255))
        frame.add_truth("text", (60, 242, 360, 22))
        frame.add_truth("thing", paste(frame.pixels, logo, (SIZE[0] - 38, 30), 44), f"logo {seed}")
        yield frame


def generate_news_frames(seed: int, count: int, script: str, digit: int = 1) -> Iterator[LabelledFrame]:
    """Pictures under a caption and a ticker whose words recur, and a see-through logo that ends in a digit.

    Channels that have the same seed differ in the digit, and in the colours of a badge that moves about. Chinese
    captions also run down the right-hand side, on every other frame; on the rest a programme's title stands there.
    """
    design_rng, rng = np.random.default_rng([seed, 5]), np.random.default_rng([seed, digit, 6])
    words, (foreground, background) = [generate_word(design_rng, script) for _ in range(14)], sample_colours(design_rng)
    logo = render_text_mask(f"{generate_word(design_rng, 'latin')[:4].upper()}TV{digit}", "latin", 24, weight=800)
    size, has_band, space = (
        int(design_rng.integers(17, 25)),
        design_rng.random() < 0.6,
        "" if script == "chinese" else " ",
    )
    badge = render_emblem(seed + 900, 160).copy()
    badge[..., :3] = np.roll(badge[..., :3], digit > 1, axis=2)
    glyphs = [
        render_text_mask(glyph, "chinese", 26) for glyph in rng.choice(list(LETTERS["chinese"]), rng.integers(2, 5))
    ]
    title = np.vstack([np.pad(glyph, ((0, 4), (0, 30 - glyph.shape[1]))) for glyph in glyphs])
    for frame_index in range(count):
        frame = LabelledFrame(render_landscape(((seed * 10 + digit) << 16) + frame_index, *SIZE).copy())
        draw_mask(frame.pixels, _dilate_mask(logo, 1), 23, 17, (0, 0, 0), 0.5)
        frame.add_truth(
            "thing", boxes.pad_box(draw_mask(frame.pixels, logo, 24, 18, (255, 255, 255), 0.8), 3), f"tv {seed} {digit}"
        )
        line = render_text_mask(space.join(rng.choice(words, rng.integers(3, 7))), script, size)
        left = 30 if has_band else (SIZE[0] - line.shape[1]) // 2
        if has_band:
            frame.pixels[198:236, 20:-20] = background
        else:
            draw_mask(frame.pixels, _dilate_mask(line, 2), left - 2, 203, background)
        frame.add_truth("text", draw_mask(frame.pixels, line, left, 205, foreground))
        frame.pixels[244:264] = foreground
        ticker = render_text_mask("  ".join(rng.choice(words, 22)), script, 14)
        frame.add_truth("text", draw_mask(frame.pixels, ticker, -int(rng.integers(40)), 247, background))
        if frame_index % 3:
            position = rng.uniform(190, 360), rng.uniform(60, 140)
            frame.add_truth("thing", paste(frame.pixels, badge, position, rng.uniform(55, 80)), f"badge {seed} {digit}")
        if script == "chinese" and frame_index % 2:
            draw_mask(frame.pixels, _dilate_mask(title, 1), SIZE[0] - 51, 59, (0, 0, 0), 0.6)
            frame.add_truth(
                "thing",
                boxes.pad_box(draw_mask(frame.pixels, title, SIZE[0] - 50, 60, (255, 235, 170)), 4),
                f"title {seed} {digit}",
            )
        elif script == "chinese":
            frame.pixels[30:180, -50:-18] = background
            for row, glyph in enumerate("".join(rng.choice(words, 6))[:6]):
                draw_mask(frame.pixels, render_text_mask(glyph, script, 22), SIZE[0] - 45, 34 + 24 * row, foreground)
            frame.add_truth("text", (SIZE[0] - 50, 30, 32, 150))
        yield frame


def generate_plain_frames(seed: int, count: int) -> Iterator[LabelledFrame]:
    """Photos of one wordmark or emblem on a plain background, large or small. Every third seed tiles them."""
    rng, mask = np.random.default_rng([seed, 7]), render_wordmark(seed + 5000, 60)
    foreground, background = sample_colours(rng)
    artwork = (
        render_emblem(seed + 700, 160)
        if seed % 2
        else np.dstack([np.full((*mask.shape, 3), foreground, np.uint8), mask])
    )
    for _ in range(count):
        frame = LabelledFrame(np.full((240, 320, 3), (background + rng.normal(0, 12, 3)).clip(0, 255), np.uint8))
        width = rng.uniform(60, 90) if seed % 3 == 0 else rng.uniform(80, 200)
        height = width * len(artwork) / artwork.shape[1]
        margins = np.array([width, height]) * 0.55
        positions = [rng.uniform(margins, (320, 240) - margins)]
        if seed % 3 == 0:
            grid = np.mgrid[margins[0] : 320 - margins[0] : width + 9, margins[1] : 240 - margins[1] : height + 12]
            positions = list(grid.reshape(2, -1).T + rng.uniform(0, 4, 2))
        angle = rng.normal(0, 3)
        for x, y in positions:
            box = paste(frame.pixels, artwork, (x, y), width, angle=angle)
            frame.add_truth("thing", boxes.pad_box(box, 0.08 * min(box[2:])), f"plain {seed}")
        yield frame


def write_screens(directory: Path, seed: int = 0, frames: int = 24) -> None:
    """Eight matches, pairs of news channels in each script, and photos, which have no channel."""
    channels = {f"match {n}": generate_sport_frames(16 * seed + n, frames * 3 // 2) for n in range(8)}
    for n, script in enumerate([*LETTERS, *LETTERS, "chinese", "chinese"][1:]):
        channels |= {
            f"news {n} {digit}": generate_news_frames(16 * seed + n, frames // 2, script, digit)
            for digit in (1, 2 + n % 8)
        }
    channels |= {f"plain {n}": generate_plain_frames(16 * seed + n, frames // 4) for n in range(15)}
    write_channels(directory, channels)


def write_channels(directory: Path, channels: Mapping[str, Iterable[LabelledFrame]]) -> None:
    (directory / "pictures").mkdir(parents=True, exist_ok=True)
    manifest, truth = [("path", "channel", "time")], []
    for channel, frames in channels.items():
        for frame_index, frame in enumerate(frames):
            path = f"pictures/{channel.replace(' ', '_')}-{frame_index:03}.jpg"
            Image.fromarray(frame.pixels).save(directory / path, quality=80)
            time = frame.time.isoformat(timespec="seconds") if frame.time else ""
            manifest.append((path, "" if channel.startswith("plain") else channel, time))
            truth += [{"path": path, **row} for row in frame.truth]
    with (directory / "manifest.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(manifest)
    write_jsonl(directory / "truth.jsonl", truth)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    write_screens(**vars(parser.parse_args()))
