"""Invented marks, each drawn several times as different printers and cameras would show it, and roughly aligned.

The network of `matching.embedding` is trained to tell which drawings show one mark. Marks come in families that share a
layout, a face and some letters, since those are what search confuses. Some families are parts of photos instead.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from datasets.signs import Pixels, generate_letters
from smallobjdb.matching.edge_fields import BORDER
from smallobjdb.matching.grid import SamplingGrid

MEMBERS = 4  # of a family
SCALE = 2  # pixels of a drawing to a cell
MARGIN = 8  # pixels around the grid, which a misaligned drawing shows
PHOTO_SHARE = 0.25
OTHER_SCRIPTS = range(0x430, 0x450), range(0x4E00, 0x9FA5), range(0x30, 0x3A)  # Cyrillic, Chinese and digits

Floats = NDArray[np.floating[Any]]
Size = tuple[int, int]


@dataclass(frozen=True)
class Material:
    faces: Sequence[Sequence[Path]]
    """The fonts of each typeface that has Latin letters."""
    wide_face: Path
    """A font that has the other scripts too."""
    symbols: Sequence[tuple[Path, str]]
    """Pictograms, each as a font and a character."""
    photos: Sequence[Pixels]
    """Grey."""


def render_family(material: Material, grid: SamplingGrid, seed: int, count: int) -> tuple[Pixels, Pixels]:
    """A sharp picture of the first member, and (MEMBERS, count, cells) drawings as `Exemplars.greys` holds them."""
    random, size = np.random.default_rng([seed, 31]), (SCALE * grid.columns, SCALE * grid.rows)
    whole = size[0] + 2 * MARGIN, size[1] + 2 * MARGIN
    slant = (
        _sample_linear_map(random, (0.5, 0.2) if grid.columns == grid.rows else (0.1, 0.1))
        if seed % 3 == 0
        else np.eye(2)
    )
    prints = []
    for member in range(MEMBERS):
        if seed // 3 % round(1 / PHOTO_SHARE) == 0:
            photo = _sample_textured_crop(material, random, whole)
            images = [_relight_photo(photo, material, random) for _ in range(count)]
        else:
            design = np.random.default_rng([seed, 32])
            layers = _render_layers(material, size, slant, design, np.random.default_rng([seed, member, 33]))
            tones = design.uniform(0, 255, 3)
            images = [_simulate_print(layers, tones, material, random) for _ in range(count)]
        prints.append(images)
    drawings = [[_simulate_camera(image, grid, material, random) for image in images] for images in prints]
    return prints[0][0].astype(np.uint8), np.array(drawings)


@functools.cache
def _load_font(path: Path) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, 56, layout_engine=ImageFont.Layout.BASIC)


def _pick_item(random: Generator, items: Sequence[Any]) -> Any:
    return items[int(random.integers(len(items)))]


def _sample_linear_map(random: Generator, spreads: tuple[float, float]) -> Floats:
    angle, shear = random.normal(0, spreads)
    return np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]]) @ [[1, shear], [0, 1]]


def _render_text_mask(font: Path, text: str) -> Pixels:
    mask = Image.new("L", (70 * len(text) + 40, 110))
    ImageDraw.Draw(mask).text((20, 15), text, 255, _load_font(font))
    return np.array(mask.crop(mask.getbbox()))


def _render_word(material: Material, length: int, design: Generator, member_random: Generator) -> Pixels:
    """The members of a family have a face, and up to half of their letters, in common."""
    script, is_common = (
        design.integers(-18, len(OTHER_SCRIPTS)),
        design.permutation(length) < design.uniform(-1, length / 2),
    )
    font = _pick_item(random := design if design.random() < 0.6 else member_random, _pick_item(random, material.faces))
    font = material.wide_face if script >= 0 else font

    def sample_letters(random: Generator) -> str:
        if script >= 0:
            return "".join(map(chr, random.choice(OTHER_SCRIPTS[script], length)))
        return generate_letters(random, length + 1)[random.integers(2) :][:length]

    text = "".join(
        family_letter if keep else member_letter
        for family_letter, member_letter, keep in zip(
            sample_letters(design), sample_letters(member_random), is_common, strict=True
        )
    )
    return _render_text_mask(font, _pick_item(design, (str.upper, str.upper, str.title, str.title, str.lower))(text))


def _render_layers(
    material: Material, size: Size, slant: Floats, design: Generator, member_random: Generator
) -> Floats:
    """(3, rows, columns) masks of a panel, a pictogram and lettering."""
    (width, height), aspect = size, size[0] / size[1]
    layers = np.zeros((3, height + 2 * MARGIN, width + 2 * MARGIN), np.uint8)
    panel, layout, (x, y) = design.integers(6), design.random(), (width // 2 + MARGIN, height // 2 + MARGIN)
    axes = round(width * design.uniform(0.44, 0.52)), round(height * design.uniform(0.36, 0.52))
    if panel < 2:
        cv2.ellipse(
            layers[0], (x, y), axes, 0, 0, 360, (255,), -1 if panel else int(design.integers(2, 7)), cv2.LINE_AA
        )
    elif panel == 2:
        cv2.rectangle(layers[0], (x - axes[0], y - axes[1]), (x + axes[0], y + axes[1]), (255,), -1)
    content_size = (
        np.multiply(axes, 2) * design.uniform(0.6, 0.85, 2) if panel < 3 else size * design.uniform(0.78, 1.03, 2)
    )

    def put(layer: int, mask: Pixels, left: float, top: float, across: float, down: float) -> None:
        mask = np.asarray(
            cv2.resize(mask, (int(across * content_size[0]), int(down * content_size[1])), interpolation=cv2.INTER_AREA)
        )
        column, row = int(x + (left - 0.5) * content_size[0]), int(y + (top - 0.5) * content_size[1])
        layers[layer, row : row + mask.shape[0], column : column + mask.shape[1]] = mask

    def render_word(across: float, down: float) -> Pixels:
        return _render_word(
            material, int(np.clip(aspect * across / down * design.uniform(1, 2.2), 2, 11)), design, member_random
        )

    symbol, share = _render_text_mask(*_pick_item(member_random, material.symbols)), design.uniform(0.3, 0.5)
    if layout < (0.4 if aspect < 1.5 else 0.08):
        put(1, symbol, 0, 0, 1, 1)
    elif layout < 0.55 and aspect < 1.5:
        put(1, symbol, 0.1, 0, 0.8, 0.95 - share * 0.7)
        put(2, render_word(1, share * 0.7), 0, 1 - share * 0.7, 1, share * 0.7)
    elif layout < 0.25:
        put(1, symbol, 0, 0, 0.85 / aspect, 1)
        put(2, render_word(1 - 1 / aspect, 0.7), 1 / aspect, 0.15, 1 - 1 / aspect, 0.7)
    elif layout > 0.88:
        put(1, render_word(1, 0.92 - share), 0, 0, 1, 0.92 - share)
        put(2, render_word(1, share), 0, 1 - share, 1, share)
    else:
        down = 1 if aspect > 1.5 else design.uniform(0.45, 0.9)
        put(2, render_word(1, down), 0, (1 - down) / 2, 1, down)
    warp = np.column_stack([slant, (x, y) - slant @ (x, y)])
    return np.array([cv2.warpAffine(layer, warp, layer.shape[::-1]) for layer in layers], np.float32) / 255


def _sample_crop(material: Material, random: Generator, size: Size) -> Floats:
    photo = _pick_item(random, material.photos)
    shape = np.minimum(np.multiply(size[::-1], math.exp(random.uniform(-0.7, 0.7))), photo.shape).astype(int)
    top, left = random.integers(photo.shape - shape + 1)
    return np.asarray(cv2.resize(photo[top : top + shape[0], left : left + shape[1]], size), np.float32)


def _sample_textured_crop(material: Material, random: Generator, size: Size) -> Floats:
    return max((_sample_crop(material, random, size) for _ in range(3)), key=lambda part: np.diff(part[::4, ::4]).std())


def _sample_smooth_noise(random: Generator, cells: Size, size: Size) -> Floats:
    return np.asarray(cv2.resize(random.standard_normal(cells, np.float32), size, interpolation=cv2.INTER_CUBIC))


def _relight_photo(photo: Floats, material: Material, random: Generator) -> Floats:
    """Part of a photo under other light, and sometimes cut out and set on another."""
    image, size = 255 * (photo / 255) ** math.exp(random.normal(0, 0.3)), (photo.shape[1], photo.shape[0])
    if random.random() < 0.3:
        u, v = np.meshgrid(*(np.linspace(-1, 1, length, dtype=np.float32) for length in size))
        image += (8 * (u * u + v * v - random.uniform(0.5, 0.9))).clip(0, 1) * (
            _sample_crop(material, random, size) - image
        )
    return image


def _simulate_print(layers: Floats, tones: Floats, material: Material, random: Generator) -> Floats:
    """A mark with its strokes made bolder or finer, in its own tones or others, and perhaps outlined or embossed."""
    size = layers.shape[2], layers.shape[1]
    tones = tones + random.normal(0, 25, 3) if random.random() < 0.75 else random.uniform(0, 255, 3)
    ground = (tones[0] + 128 + random.normal(0, 30)) % 256 if random.random() < 0.7 else random.uniform(0, 255)
    clutter = _sample_crop(material, random, size)
    image = ground + (clutter - clutter.mean()) * _pick_item(random, (0, 0, 0.15, 0.3, 0.6, 1))
    style, weight, offset = random.random(), random.normal(0, 0.13), random.integers(-2, 3, 2)
    for number, (layer, tone) in enumerate(zip(layers, tones, strict=True)):
        if not layer.any():
            continue
        soft, below = cv2.GaussianBlur(layer, (0, 0), 1.0), float((image * layer).sum() / layer.sum())
        mask = np.maximum((soft - 0.5 + weight) * 2.5 + 0.5, 0.6 * layer).clip(0, 1)
        if number and abs(tone - below) < 60:
            tone = below + math.copysign(random.uniform(60, 128), 128 - below)
        if style < 0.08:  # an outline
            image = image + (6 * soft).clip(0, 1) * ((tone + 128) % 256 - image)
        elif style < 0.16:  # a shadow
            image = image * (1 - 0.7 * np.roll(soft, offset, (0, 1)))
        embossed = 0.16 <= style < 0.3
        image = image + mask * (tone - image) * (random.random() if embossed else 1)
        if embossed:
            image = image + 110 * (np.roll(soft, offset | 1, (0, 1)) - soft)
        if number and style > 0.88:  # metal, or a pattern in the ink
            image = image + mask * _sample_smooth_noise(random, _pick_item(random, ((5, 5), (16, 16))), size) * 0.3 * (
                tone - below
            )
    return np.asarray(image.clip(0, 255), np.float32)


def _simulate_camera(image: Floats, grid: SamplingGrid, material: Material, random: Generator) -> Pixels:
    """Unevenly lit, partly hidden, bent, small, blurred and compressed, each to a degree that is mostly slight."""
    size, cells = (image.shape[1], image.shape[0]), (grid.stride, grid.rows + 2 * BORDER)
    image = (image - 128) * random.uniform(0.45, 1.2) + 128 + random.normal(0, 20)
    image *= 1 + _sample_smooth_noise(random, (3, 4), size) * random.exponential(0.1)
    if random.random() < 0.2:
        hidden, axes = np.zeros_like(image), random.integers(3, (14, 45)).tolist()
        cv2.ellipse(hidden, random.integers(size).tolist(), axes, random.laplace(0, 40), 0, 360, (1,), -1)
        image += cv2.blur(hidden, (3, 3)) * (_sample_crop(material, random, size) - image)
    zoom, blur = min(math.exp(random.uniform(-1.65, 0.6)), 1), 0.3 + random.exponential(0.5, 2)
    small = cv2.GaussianBlur(image, (0, 0), blur[0], sigmaY=blur[1])
    small = cv2.resize(small, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA)
    small = small + random.standard_normal(small.shape, np.float32) * random.exponential(2)
    quality = cv2.IMWRITE_JPEG_QUALITY, int(random.integers(35, 95))
    decoded = cv2.imdecode(cv2.imencode(".jpg", small.clip(0, 255).astype(np.uint8), quality)[1], cv2.IMREAD_GRAYSCALE)
    assert decoded is not None
    # What alignment leaves: a little of everything, and the bends that no homography can follow.
    u, v = (coordinates.reshape(cells[::-1]) for coordinates in grid.cells)
    bends = random.exponential(0.35)
    x, y = (
        (
            SCALE
            * (
                coordinate
                + _sample_smooth_noise(random, (3, 4), cells) * bends
                + _sample_smooth_noise(random, (2, 2), cells) * 0.35
            )
            + length / 2
        )
        * (shrunk / length)
        - 0.5
        for coordinate, length, shrunk in zip((u, v), size, small.shape[::-1], strict=True)
    )
    patch = cv2.remap(decoded, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE).clip(1)
    patch[(abs(u) > grid.columns / 2) | (abs(v) > grid.rows / 2)] = 0
    return np.asarray(patch.ravel(), np.uint8)
