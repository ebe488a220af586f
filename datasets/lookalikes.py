"""Similar objects that differ, and varying objects that are the same: python -m datasets.lookalikes DIRECTORY

Real labelled sets have few of either. In a family of flags, channel logos, post headers or words, each member is a
distinct object. A sign has one label in all colours. It writes `pictures/`, the query pictures in `asked/`,
`truth.jsonl` and `queries.jsonl`. Some members are queried but never stored.
"""

import argparse
import colorsys
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont

from datasets import signs
from datasets.signs import Pixels
from smallobjdb.boxes import Box, clip_box
from smallobjdb.demos.synthetic import paste, render_emblem, render_landscape, write_jsonl
from smallobjdb.threads import parallel_map

SIZE = 640, 400
SLOTS: list[tuple[float, float]] = [(x, y) for y in (70, 200, 330) for x in (110, 320, 530)]
FAMILIES, MEMBERS = 12, 3
INSTANCE_COUNTS = (0, 1, 2, 5, 10, 10)  # Each member's instance count is sampled from these.
LANDSCAPES = 40
NOTICES = 40  # of which half are stored


def _make_rgb(hue: float, saturation: float = 0.85, value: float = 0.8) -> tuple[int, ...]:
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue % 1, saturation, value))


def render_flag(family: int, member: int) -> Pixels:
    """Render an RGBA flag. The family determines the design, and the member the colours."""
    family_rng = np.random.default_rng([family, 21])
    base_hue = family_rng.random() + member / MEMBERS
    palette = [
        _make_rgb(base_hue),
        (240, 240, 240),
        _make_rgb(base_hue + family_rng.uniform(0.25, 0.6), value=0.6),
        _make_rgb(base_hue + 0.15),
    ]
    image = Image.new("RGBA", (240, 160), palette[0])
    draw = ImageDraw.Draw(image)
    bands = [[(80, 0, 160, 160), (160, 0, 240, 160)], [(0, 53, 240, 107), (0, 107, 240, 160)]]
    bands += [[(0, 0, 240, 24), (0, 0, 100, 84)], [(0, 62, 240, 98), (70, 0, 106, 160)]]
    for band, foreground in zip(bands[family % 4], palette[1:], strict=False):
        draw.rectangle(band, foreground)
    for _ in range(family_rng.integers(1, 5)):
        x, y, radius, points = (
            *family_rng.uniform((45, 40), (195, 120)),
            family_rng.uniform(14, 36),
            family_rng.integers(3, 9),
        )
        angles = np.arange(2 * points) * np.pi / points
        radii = radius * np.tile([1, family_rng.uniform(0.4, 1)], points)
        draw.polygon(
            list(zip(x + radii * np.sin(angles), y - radii * np.cos(angles), strict=True)), palette[3], "black"
        )
    return np.array(image)


def render_channel_logo(family: int, member: int) -> Pixels:
    """Render a translucent white RGBA logo. The family determines the letters, and the member the digit and caption."""
    family_rng, member_rng = np.random.default_rng([family, 22]), np.random.default_rng([family, member, 22])
    image = Image.new("RGBA", (330, 150), (0, 0, 0, 0))
    draw, white = ImageDraw.Draw(image), (250, 250, 250, 235)
    style: dict[str, Any] = {"fill": white, "anchor": "mm", "stroke_width": 2, "stroke_fill": (110, 110, 110, 200)}
    draw.text((115, 48), signs.generate_letters(family_rng, 4).upper(), font=ImageFont.load_default(78), **style)
    draw.rounded_rectangle((238, 6, 324, 92), int(family_rng.integers(4, 43)), outline=white, width=4)
    draw.text((281, 48), str((family + 3 * member) % 9 + 1), font=ImageFont.load_default(74), **style)
    caption = signs.generate_letters(member_rng if family % 3 else family_rng, 5).upper()
    draw.text((165, 122), caption, font=ImageFont.load_default(44), **style)
    return np.array(image)


def render_post_header(family: int, member: int) -> Pixels:
    """RGBA. The head of a post: a round portrait, a name and a handle, in a layout that a family shares."""
    member_rng = np.random.default_rng([family, member, 23])
    image, disc = Image.new("RGBA", (380, 120), "white"), Image.new("L", (100, 100))
    ImageDraw.Draw(disc).ellipse((0, 0, 99, 99), 255)
    portrait = render_landscape(900 + family * MEMBERS + member * (family % 3 > 0), 100, 100)
    image.paste(Image.fromarray(portrait), (10, 10), disc)
    draw, name = (
        ImageDraw.Draw(image),
        f"{signs.generate_letters(member_rng, 4).title()} {signs.generate_letters(member_rng, 6).title()}",
    )
    draw.text((122, 18), name, "black", ImageFont.load_default(38), stroke_width=family % 2)
    draw.text((122, 66), "@" + name.replace(" ", ""), "grey", ImageFont.load_default(32))
    return np.array(image)


def render_word(family: int, member: int) -> Pixels:
    """Render an RGBA word. A family's words have one typeface and half of their letters in common."""
    family_rng, member_rng = np.random.default_rng([family, 24]), np.random.default_rng([family, member, 24])
    halves = signs.generate_letters(family_rng, 2 + family % 3), signs.generate_letters(member_rng, 3)
    text = "".join(halves[:: 1 if family % 2 else -1])
    mask, font = Image.new("L", (500, 110)), ImageFont.load_default(72)
    ImageDraw.Draw(mask).text((10, 5), text.upper() if family % 4 < 2 else text, 255, font, stroke_width=family % 3)
    foreground = np.pad(np.array(mask.crop(mask.getbbox())), 12)[..., None] / 255
    background = np.array(_make_rgb(family_rng.random(), 0.8 * family_rng.random(), 0.6))
    return np.dstack([background + (245 - background) * foreground, np.full_like(foreground, 255)]).astype(np.uint8)


def render_recoloured(family: int, member: int, rng: Generator) -> Pixels:
    """RGBA. One design in other colours each time."""
    if family % 3:
        return signs.render_sign(4 * (family * MEMBERS + member) + 1 + 2 * (family % 2), rng)
    artwork = render_emblem(50 + family * MEMBERS + member, 200)
    return np.dstack([artwork[..., rng.permutation(3)], artwork[..., 3]])


KINDS = {
    "flag": render_flag,
    "logo": render_channel_logo,
    "header": render_post_header,
    "word": render_word,
    "sign": None,
}


def _paste_member(picture: Pixels, label: tuple[str, int, int], slot: int, rng: Generator, *, clean: bool) -> Box:
    kind, family, member = label
    draw = KINDS[kind]
    artwork = draw(family, member) if draw else render_recoloured(family, member, rng)
    side = rng.uniform(62, 95) if clean else rng.uniform(28, 100)
    paste_width, (x, y) = min(side * np.sqrt(artwork.shape[1] / artwork.shape[0]), 195), SLOTS[slot]
    if clean or rng.random() < 0.5:  # An on-screen graphic, with no degradation.
        return paste(picture, artwork, (x, y), paste_width)
    artwork = signs.degrade_artwork(artwork, rng)
    if rng.random() < 0.25:  # Partial occlusion.
        left, width = int(rng.uniform(0, 0.8) * artwork.shape[1]), int(rng.uniform(0.1, 0.3) * artwork.shape[1])
        hidden = artwork[:, left : left + width, :3]
        hidden[:] = cv2.resize(render_landscape(int(rng.integers(9)), 60, 120), hidden.shape[1::-1])
    if slot % 3 != 1 and rng.random() < 0.25:  # Truncation by the frame edge.
        x = abs(SIZE[0] * (slot % 3 // 2) - paste_width * rng.uniform(0.1, 0.4))
    tilt = rng.normal(0, 0.05, 2)
    return clip_box(
        paste(picture, artwork, (x, y), paste_width, angle=rng.laplace(0, 5), tilt=(tilt[0], tilt[1])), *SIZE
    )


def write_lookalikes(directory: Path) -> None:
    labels = [(kind, family, member) for kind in KINDS for family in range(FAMILIES) for member in range(MEMBERS)]
    rng = np.random.default_rng(25)
    stored = [label for label in labels for _ in range(rng.choice(INSTANCE_COUNTS))]
    stored = [stored[n] for n in rng.permutation(len(stored))]
    jobs: list[tuple[str, Any]] = [("pictures", stored[n : n + len(SLOTS)]) for n in range(0, len(stored), len(SLOTS))]
    jobs += [("asked", labels[n : n + len(SLOTS)]) for n in range(0, len(labels), len(SLOTS))]
    jobs += [("pictures", n) for n in range(0, NOTICES, 2)] + [("asked", n) for n in range(NOTICES)]

    def write_picture(seed: int) -> list[dict[str, object]]:
        (subdirectory, content), rng = jobs[seed], np.random.default_rng([seed, 26])
        if isinstance(content, int):
            picture = render_landscape(seed, *signs.SIZE).copy()
            instances = [(f"notice {content}", signs.paste_notice(picture, 500 + content, rng))]
        else:
            picture, clean = render_landscape(seed, *SIZE).copy(), subdirectory == "asked"
            instances = [
                (str(label), _paste_member(picture, label, n, rng, clean=clean)) for n, label in enumerate(content)
            ]
        path = f"{subdirectory}/{seed:04}.jpg"
        Image.fromarray(cv2.GaussianBlur(picture, (0, 0), rng.uniform(0.3, 0.8))).save(directory / path, quality=80)
        return [{"path": path, "label": label, "box": box} for label, box in instances]

    for name in "pictures", "asked":
        (directory / name).mkdir(parents=True, exist_ok=True)
    rows = [row for picture_rows in parallel_map(write_picture, range(len(jobs))) for row in picture_rows]
    write_jsonl(directory / "truth.jsonl", [row for row in rows if str(row["path"]).startswith("pictures")])
    query_rows = [row for row in rows if str(row["path"]).startswith("asked")]
    queries = [{"id": row["label"], "image": row.pop("path"), **row} for row in query_rows]
    for number in range(LANDSCAPES):  # Negative queries: similar to each other, and absent from the store.
        image, box = f"asked/landscape {number}.jpg", [*rng.integers(0, 200, 2).tolist(), 160, 120]
        Image.fromarray(render_landscape(2000 + number, *SIZE)).save(directory / image)
        queries.append({"id": image, "image": image, "label": None} | ({"box": box} if number % 2 else {}))
    write_jsonl(directory / "queries.jsonl", queries)


def write_notices(directory: Path) -> None:
    """Write text-only pages. Most of the queried captions occur on none of them."""

    def write_picture(subdirectory: str, number: int) -> dict[str, object]:
        seed = 3000 + 2 * number + (subdirectory == "asked")
        picture, path = render_landscape(seed, *signs.SIZE).copy(), f"{subdirectory}/{number:03}.png"
        box = signs.paste_notice(picture, 600 + number, np.random.default_rng(seed))
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(directory / path, compress_level=1)
        return {"label": number, "box": box} | (
            {"id": path, "image": path} if subdirectory == "asked" else {"path": path}
        )

    write_jsonl(directory / "truth.jsonl", [write_picture("pictures", number) for number in range(NOTICES)])
    write_jsonl(
        directory / "queries.jsonl", [write_picture("asked", number) for number in range(NOTICES // 2, 3 * NOTICES)]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    write_lookalikes(parser.parse_args().directory)
