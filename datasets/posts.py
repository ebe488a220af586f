"""Synthetic news frames that quote social media posts. Each channel uses its own card layout and line breaks.

Two channels' cards have only the author's portrait and name in common, so that header is the labelled object.
"""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from datasets.screens import LabelledFrame, Pixels, draw_mask, generate_word, render_text_mask, write_channels
from smallobjdb import boxes
from smallobjdb.demos.synthetic import paste, render_landscape

SIZE = 640, 360
AUTHORS = 3  # Per pair of channels.


def _render_header(author: int, gap: int) -> Pixels:
    """RGBA, 120 pixels high: a round picture, and beside it a name over a paler handle."""
    rng = np.random.default_rng([author, 8])
    first, last = generate_word(rng, "latin").title(), generate_word(rng, "latin").title()
    name, handle = (
        render_text_mask(f"{first} {last}", "latin", 40, weight=700),
        render_text_mask(f"@{last}{first}", "latin", 34),
    )
    pixels = np.full((120, 120 + gap + max(name.shape[1], handle.shape[1]), 3), 255, np.uint8)
    inside = np.hypot(*np.indices((120, 120)) - 59.5) < 60
    pixels[:, :120][inside] = cv2.resize(render_landscape(author + 7000, 240, 240), (120, 120))[inside]
    draw_mask(pixels, name, 120 + gap, 18, (20, 20, 20))
    draw_mask(pixels, handle, 120 + gap, 68, (130, 135, 145))
    return np.dstack([pixels, np.full(pixels.shape[:2], 255, np.uint8)])


def generate_post_frames(seed: int, channel: int, count: int) -> Iterator[LabelledFrame]:
    """Channels that have the same seed quote the same authors."""
    rng = np.random.default_rng([seed, channel, 9])
    gap, weight = int(rng.integers(14, 24)), int(rng.integers(400, 600))
    for frame_index in range(count):
        author = seed * AUTHORS + frame_index % AUTHORS
        text_rng = np.random.default_rng([author, frame_index // AUTHORS, 10])
        frame = LabelledFrame(render_landscape(((seed * 10 + channel) << 16) + frame_index + 9000, *SIZE).copy())
        (left, top), size = rng.integers((30, 15), (150, 70)).tolist(), int(rng.integers(15, 23))
        width, header = int(rng.integers(15 * size, 22 * size + 20)), _render_header(author, gap)
        frame.pixels[top : top + 11 * size, left : left + width] = 255
        header_width = 2.6 * size * header.shape[1] / len(header)
        box = paste(frame.pixels, header, (left + size + header_width / 2, top + 2 * size), header_width)
        frame.add_truth("thing", boxes.pad_box(box, 2), f"author {author}")
        words = [generate_word(text_rng, "latin") for _ in range(40)]
        for row in range(5):
            line = [words.pop()]
            while render_text_mask(" ".join([*line, words[-1]]), "latin", size).shape[1] < width - 2 * size:
                line.append(words.pop())
            mask = render_text_mask(" ".join(line), "latin", size, weight=weight)
            frame.add_truth(
                "text", draw_mask(frame.pixels, mask, left + size, top + round((3.8 + 1.35 * row) * size), (20,) * 3)
            )
        yield frame


def write_posts(directory: Path, pairs: int = 12) -> None:
    write_channels(
        directory, {f"news {n} {side}": generate_post_frames(n, side, 6) for n in range(pairs) for side in (1, 2)}
    )
