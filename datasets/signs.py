"""Synthetic degraded signs among similar clutter: python -m datasets.signs DIRECTORY

The set is deliberately hard, so that search produces true and false candidates at every confidence. It writes
`pictures/`, `absent/`, `truth.jsonl` and `queries.jsonl`, in which a negative query has a null `label`.
"""

import argparse
import string
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from smallobjdb.boxes import Box
from smallobjdb.demos.synthetic import paste, render_emblem, render_landscape, write_jsonl
from smallobjdb.threads import parallel_map

Pixels = NDArray[np.uint8]

SIZE = 480, 360
CANVAS = 256
INSTANCES = (28,) * 12 + (8,) * 4 + (2,) * 8  # Per sign: frequent and rare objects.
POSTERS, POSTER_VIEWS = 12, 3  # Large objects, queried with the whole picture.
NOTICES, NOTICE_VIEWS = 60, 2  # Phrases in one typeface, which are all similar, like captions.
DISTRACTOR_SEEDS = range(200, 1000)  # Signs that occur once and are never queried.
CLUTTER_PICTURE_COUNT = 700
ABSENT = 80  # pictures that stay out of the store
ABSENT_REGIONS = 240  # more boxes in those, placed at random
MAX_QUERIES_PER_SIGN = 12

_FIRST_NOTICE = 1000  # its label


def generate_letters(rng: Generator, count: int) -> str:
    return "".join(str(rng.choice(list("aeiou" if n % 2 else string.ascii_lowercase))) for n in range(count))


def _render_word_mask(rng: Generator, length: int) -> Pixels:
    """A mask, as wide as the canvas, in one of two faces."""
    text = generate_letters(rng, length)
    text = text.upper() if rng.random() < 0.4 else text.title()
    mask = Image.new("L", (90 * length, 140))
    if rng.random() < 0.5:
        ImageDraw.Draw(mask).text((30, 20), text, 255, ImageFont.load_default(72), stroke_width=rng.uniform(0, 3))
    else:
        mask = Image.fromarray(cv2.putText(np.array(mask), text, (30, 90), 0, 2.4, (255,), int(rng.integers(1, 7))))
    mask = mask.transform(mask.size, Image.Transform.AFFINE, (1, rng.choice([0, 0, 0.25]), 0, 0, 1, 0))
    mask = mask.crop(mask.getbbox())
    return np.array(mask.resize((CANVAS, int(CANVAS * mask.height / mask.width * rng.uniform(0.9, 1.4)))))


def _render_pictogram(rng: Generator) -> Pixels:
    """A mask of a few smooth shapes, often symmetric and often in a ring."""
    field = cv2.resize(rng.normal(size=(int(rng.integers(4, 10)),) * 2), (CANVAS, CANVAS), interpolation=2)
    if rng.random() < 0.5:
        field = field + field[:, ::-1]
    radius = np.hypot(*(np.indices(field.shape) / (CANVAS / 2) - 1))
    mask = (field > np.median(field)) & (radius < 0.8)
    if rng.random() < 0.5:
        mask |= abs(radius - 0.92) < 0.05
    return mask.astype(np.uint8) * 255


def _render_text_block(rng: Generator, lines: int, words: int) -> Pixels:
    """RGBA lines of words, dark on light."""
    text = "\n".join(" ".join(generate_letters(rng, n) for n in rng.integers(2, 8, words)) for _ in range(lines))
    mask = Image.new("L", (200 * words, 50 * lines + 10))
    ImageDraw.Draw(mask).text((5, 5), text.upper() if rng.random() < 0.3 else text, 255, ImageFont.load_default(36))
    grey = 240 - np.pad(np.array(mask.crop(mask.getbbox())), 8) * 0.85
    return np.dstack([grey, grey, grey, np.full_like(grey, 255)]).astype(np.uint8)


def paste_notice(picture: Pixels, number: int, rng: Generator) -> Box:
    """Paste a page of other words, and below it the phrase that has this number."""
    design_rng = np.random.default_rng([number, 15])
    phrase = _render_text_block(design_rng, int(design_rng.integers(1, 4)), int(design_rng.integers(2, 4)))
    for page, y in (_render_text_block(rng, 5, 5), 0.25), (phrase, 0.75):
        paste_width = page.shape[1] * rng.uniform(0.4, 0.6)
        box = paste(picture, page, (SIZE[0] / 2, y * SIZE[1]), paste_width, angle=rng.laplace(0, 1))
    return box


def _warp_randomly(pixels: Pixels, rng: Generator, amount: float) -> Pixels:
    height, width = pixels.shape[:2]
    shifts = cv2.resize(rng.normal(0, amount, (3, 4, 2)), (width, height), interpolation=cv2.INTER_CUBIC)
    source_coordinates = np.indices((height, width))[::-1].transpose(1, 2, 0) + shifts
    return np.asarray(cv2.remap(pixels, source_coordinates.astype(np.float32), None, cv2.INTER_LINEAR), np.uint8)


def render_sign(number: int, rng: Generator) -> Pixels:
    """RGBA. Its design follows from the number; its colours, weight and background vary as those of real signs do."""
    if number % 4 == 0:
        return render_emblem(number // 4, CANVAS)
    design_rng = np.random.default_rng([number, 11])
    word = _warp_randomly(np.pad(_render_word_mask(design_rng, int(design_rng.integers(4, 8))), 12), design_rng, 6)
    mark = np.pad(_render_pictogram(design_rng), 12)
    mask = (word, mark, np.vstack([mark, word]))[number % 4 - 1]
    weight = np.ones((int(rng.choice([1, 1, 3, 5])),) * 2, np.uint8)
    mask = np.asarray((cv2.dilate if rng.random() < 0.6 else cv2.erode)(mask, weight), np.uint8)
    foreground, background = rng.uniform(0, 110, 3), rng.uniform(140, 255, 3)
    if (design_rng.random() < 0.5) != (rng.random() < 0.1):
        foreground, background = background, foreground
    rgb = background + (foreground - background) * (mask[..., None] / 255)
    if rng.random() < 0.25:  # embossed
        rgb += (np.roll(mask, rng.integers(-5, 6, 2), (0, 1)) - mask.astype(float))[..., None] * 0.5
    alpha = np.full_like(mask, 255) if rng.random() < 0.7 else cv2.dilate(mask, np.ones((25, 25), np.uint8))
    return np.dstack([rgb.clip(0, 255), alpha]).astype(np.uint8)


def degrade_artwork(artwork: Pixels, rng: Generator) -> Pixels:
    """Apply random warping, uneven lighting, contrast loss, blur and occlusion, usually slight."""
    artwork = _warp_randomly(artwork, rng, rng.exponential(3.5))
    rgb, size = artwork[..., :3].astype(np.float32), artwork.shape[1::-1]
    rgb = rgb.mean() + (rgb - rgb.mean()) * rng.uniform(0.35, 1)
    for cells, amount in (3, 20), (12, 10), (40, 10):
        rgb += cv2.resize(rng.normal(0, rng.exponential(amount), (cells, cells)), size, interpolation=2)[..., None]
    for _ in range(rng.poisson(0.7)):
        centre, axes = rng.integers(0, size).tolist(), rng.integers(6, 60, 2).tolist()
        cv2.ellipse(rgb, centre, axes, rng.uniform(0, 180), 0, 360, rng.uniform(0, 255, 3).tolist(), -1)
    artwork[..., :3] = cv2.GaussianBlur(rgb, (0, 0), 0.3 + rng.exponential(1)).clip(0, 255)
    return artwork


def _paste_in_perspective(picture: Pixels, artwork: Pixels, side: float, rng: Generator) -> Box:
    height, width = artwork.shape[:2]
    aspect_scale = np.exp(rng.laplace(0, 0.17)).clip(0.45, 2)
    artwork = np.asarray(cv2.resize(artwork, (int(width * aspect_scale), height)), np.uint8)
    paste_width = side * np.sqrt(artwork.shape[1] / height)
    x, y = (rng.uniform(0.3, 0.7) * length for length in SIZE)
    angle = rng.uniform(-180, 180) if rng.random() < 0.03 else rng.laplace(0, 7)
    tilt = rng.normal(0, 0.06, 2)
    return paste(picture, artwork, (x, y), paste_width, angle=angle, tilt=(tilt[0], tilt[1]))


def render_clutter(seed: int) -> Pixels:
    """Render scenery with common false positives: plain shapes, words, grids, stripes, rings and checks."""
    rng, picture = np.random.default_rng([seed, 12]), render_landscape(seed, *SIZE).copy()
    for _ in range(rng.poisson(1)):
        centre, axes, angle = rng.integers(0, SIZE).tolist(), rng.integers(10, 130, 2), rng.laplace(0, 25)
        for shrink in (1, *rng.uniform(0.5, 0.95, rng.integers(2))):
            step = 90 if axes[0] % 2 else 5
            corners = cv2.ellipse2Poly(centre, (axes * shrink).astype(int).tolist(), int(angle), 45, 405, step)
            cv2.fillPoly(picture, [np.asarray(corners)], rng.uniform(0, 255, 3).tolist(), cv2.LINE_AA)
    for _ in range(rng.poisson(0.9)):
        u, v = np.indices((128, 128)) / 64 - 1
        period, duty = rng.uniform(0.15, 0.9, 2), rng.uniform(0.2, 0.8)
        bars, posts, rings = u / period[0] % 1 < duty, v / period[1] % 1 < duty, np.hypot(u, v) / period[0] % 1 < duty
        patterns = [bars, bars & posts, bars ^ posts, rings & (np.hypot(u, v) < 1)]
        kind = int(rng.integers(7))
        mask = patterns[kind] * 255.0 if kind < 4 else np.pad(_render_word_mask(rng, int(rng.integers(3, 10))), 10)
        foreground, background = rng.permutation([rng.uniform(0, 110, 3), rng.uniform(140, 255, 3)])
        rgb = cv2.resize(
            background + (foreground - background) * (mask[..., None] / 255),
            (CANVAS, CANVAS * len(mask) // len(mask.T)),
        )
        panel = degrade_artwork(np.dstack([rgb, np.full(rgb.shape[:2], 255)]).astype(np.uint8), rng)
        position = rng.uniform(0.1, 0.9) * SIZE[0], rng.uniform(0.1, 0.9) * SIZE[1]
        paste(picture, panel, position, rng.uniform(50, 170), angle=rng.laplace(0, 15))
    return picture


def write_signs(directory: Path) -> None:
    signs = [number for number, count in enumerate(INSTANCES) for _ in range(count)]
    posters = [-1 - number for number in range(POSTERS) for _ in range(POSTER_VIEWS)]
    notices = [_FIRST_NOTICE + number for number in range(NOTICES) for _ in range(NOTICE_VIEWS)]
    stored: list[int | None] = [*signs, *posters, *notices, *DISTRACTOR_SEEDS, *[None] * CLUTTER_PICTURE_COUNT]
    absent = [len(INSTANCES) + n if n % 4 == 0 or n % 3 == 0 else None for n in range(ABSENT)]
    absent += [_FIRST_NOTICE + NOTICES + n for n in range(ABSENT // 4)]

    def write_picture(job: tuple[int, int | None]) -> dict[str, object]:
        seed, number = job
        rng, picture = np.random.default_rng([seed, 13]), render_clutter(seed)
        side = rng.uniform(22, 45) if seed % 6 == 0 else rng.uniform(45, 130)
        x, y = rng.uniform(0, np.subtract(SIZE, side)).round().tolist()
        box: Box | None = (x, y, round(side), round(side))
        if number is not None and number >= _FIRST_NOTICE:
            box = paste_notice(picture, number, rng)
        elif number is not None and number >= 0:
            box = _paste_in_perspective(picture, degrade_artwork(render_sign(number, rng), rng), side, rng)
        elif number is not None:
            poster = np.dstack([render_clutter(10_000 - number), np.full(SIZE[::-1], 255, np.uint8)])
            box = _paste_in_perspective(picture, degrade_artwork(poster, rng), 100 + side, rng)
        path = f"{'pictures' if seed < len(stored) else 'absent'}/{seed:04}.jpg"
        Image.fromarray(picture).save(directory / path, quality=int(rng.integers(60, 95)))
        return {
            "path": path,
            "label": number if seed < len(stored) and number not in DISTRACTOR_SEEDS else None,
            "box": box,
        }

    for name in "pictures", "absent":
        (directory / name).mkdir(parents=True, exist_ok=True)
    rows = list(parallel_map(write_picture, enumerate([*stored, *absent])))
    truth = [row for row in rows if row["label"] is not None]
    positive_rows = [row for n, row in enumerate(truth) if stored[:n].count(stored[n]) < MAX_QUERIES_PER_SIGN]
    queries = [{"id": row["path"], "image": row["path"], **row} for row in positive_rows + rows[len(stored) :]]
    for n, query in enumerate(queries):
        del query["path"]
        if query["label"] in posters or (query["label"] is None and n % 12 == 0):
            del query["box"]
    rng = np.random.default_rng(14)
    for n in range(ABSENT_REGIONS):
        size, image = rng.integers(50, 150, 2), rows[len(stored) + n % len(absent)]["path"]
        box = [*rng.integers(0, SIZE - size).tolist(), *size.tolist()]
        queries.append({"id": f"{image} {n}", "image": image, "label": None, "box": box})
    write_jsonl(directory / "truth.jsonl", truth)
    write_jsonl(directory / "queries.jsonl", queries)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    write_signs(parser.parse_args().directory)
