"""Synthetic news frames with the channel logo in the lower-third banner, next to a headline and a clock.

A headline is static like the logo, but only for one story.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

from datasets.screens import (
    LETTERS,
    LabelledFrame,
    draw_mask,
    generate_word,
    render_text_mask,
    render_wordmark,
    sample_colours,
    write_channels,
)
from smallobjdb import boxes
from smallobjdb.demos.synthetic import render_landscape

SIZE = 640, 360
STORY_FRAMES = 4


def generate_banner_frames(seed: int, stories: int) -> Iterator[LabelledFrame]:
    """Yield frames 30 seconds apart within a story, and stories at least an hour apart."""
    rng, script = np.random.default_rng([seed, 11]), [*LETTERS, "latin", "latin"][seed % 6]
    logo = render_wordmark(seed + 8000, int(rng.integers(15, 27)))[:, :170]
    (foreground, background), logo_colours, margin = sample_colours(rng), sample_colours(rng), int(rng.integers(4, 12))
    top, is_right_aligned, has_logo_box = int(rng.integers(262, 285)), rng.random() < 0.7, rng.random() < 0.6
    width, size = logo.shape[1] + 2 * margin, int(rng.integers(17, 25))
    x, left = (SIZE[0] - 20 - width, 20) if is_right_aligned else (20, 22 + width)
    right, story_time = left + SIZE[0] - 42 - width, datetime(2026, 3, 2, 6)
    for story in range(stories):
        story_time += timedelta(hours=rng.uniform(1, 12))
        words = [generate_word(rng, script).upper() for _ in range(14)]
        headline, topic = (
            render_text_mask(" ".join(words[2:]), script, size),
            render_text_mask(" ".join(words[:2]), script, 12),
        )
        for frame_index in range(STORY_FRAMES):
            time = story_time + timedelta(seconds=30 * frame_index)
            frame = LabelledFrame(
                render_landscape((seed << 16) + 100 * story + frame_index + 20_000, *SIZE).copy(), time=time
            )
            frame.pixels[top : top + 42, left:right] = background
            frame.pixels[top - 18 : top, left : left + topic.shape[1] + 12] = foreground
            frame.add_truth(
                "text", draw_mask(frame.pixels, headline[:, : right - left - 12], left + 6, top + 10, foreground)
            )
            frame.add_truth("text", draw_mask(frame.pixels, topic, left + 6, top - 15, background))
            if has_logo_box:
                frame.pixels[top : top + 42, x : x + width] = logo_colours[1]
            box = draw_mask(
                frame.pixels,
                logo,
                x + margin,
                top + 21 - len(logo) // 2,
                logo_colours[0] if has_logo_box else (255,) * 3,
            )
            frame.add_truth("thing", boxes.pad_box(box, 3), f"channel {seed}")
            frame.pixels[top + 43 : top + 60, 20:-20] = 15
            ticker = render_text_mask("  ".join(generate_word(rng, script) for _ in range(24)), script, 11)
            frame.add_truth("text", draw_mask(frame.pixels, ticker[:, : right - left], left, top + 46, (235,) * 3))
            frame.add_truth(
                "text",
                draw_mask(frame.pixels, render_text_mask(f"{time:%H:%M}", "latin", 12), x + 8, top + 46, (255,) * 3),
            )
            yield frame


def write_banners(directory: Path, channels: int = 48) -> None:
    write_channels(directory, {f"banner {n}": generate_banner_frames(n, 1 + n % 4) for n in range(channels)})
