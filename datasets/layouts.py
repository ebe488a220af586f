"""Television layouts around a picture or a post, so that two frames can differ only in their subject."""

import string

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from smallobjdb.demos.synthetic import render_landscape

SIZE = (640, 360)
WINDOWS = {
    "side panels": (0.34, 0.0, 0.66, 1.0),
    "studio screen": (0.42, 0.12, 0.92, 0.66),
    "centre window": (0.27, 0.18, 0.73, 0.68),
}
"""Left, top, right and bottom, as fractions of the frame."""


def compose_layout(subject: Image.Image, layout: str, background: Image.Image) -> Image.Image:
    frame = background.resize(SIZE)
    left, top, right, bottom = np.rint(np.array(WINDOWS[layout]) * (SIZE * 2)).astype(int).tolist()
    frame.paste(subject.resize((right - left, bottom - top), Image.Resampling.LANCZOS), (left, top))
    return frame


def render_post(seed: int) -> Image.Image:
    """Render a post on a white card, with a fixed sender and two to four random lines."""
    rng, card = np.random.default_rng(seed), Image.new("RGB", (480, 280), "white")
    draw, font = ImageDraw.Draw(card), ImageFont.load_default(30)
    card.paste(Image.fromarray(render_landscape(0, 64, 64)), (16, 12))
    draw.text((96, 24), "The Newsroom  @newsroom", "navy", font)
    for line in range(rng.integers(2, 5)):
        words = ("".join(rng.choice(list(string.ascii_lowercase), rng.integers(2, 8))) for _ in range(8))
        draw.text((16, 96 + 42 * line), " ".join(words), "black", font)
    return card


def render_screenshot(picture: Image.Image, seed: int) -> Image.Image:
    """The picture on a web page, at about half of its width."""
    page = Image.new("RGB", (960, 640), "white")
    for corner in ((0, 0), (480, 0), (0, 400)):
        page.paste(render_post(seed + sum(corner)), corner)
    page.paste(picture.resize((520, min(400, 520 * picture.height // picture.width))), (220, 130))
    return page
