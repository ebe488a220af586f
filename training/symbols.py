"""Generated symbols and plates: the parts of a logo that are not text."""

import math
import random

import cv2
import numpy as np
from numpy.typing import NDArray

from training.glyphs import Font, Mask, crop_to_content

SYMBOL_SIZE = 64
_SUBPIXEL_BITS = 4

Points = NDArray[np.float64]


def fill_polygon(mask: Mask, points: Points, value: int = 255) -> None:
    vertices = np.round(points * (1 << _SUBPIXEL_BITS)).astype(np.int32)
    cv2.fillPoly(mask, [vertices], (value,), cv2.LINE_AA, _SUBPIXEL_BITS)


def resize_mask(mask: Mask, width: float, height: float) -> Mask:
    size = max(2, round(width)), max(2, round(height))
    interpolation = cv2.INTER_AREA if size[1] < 0.7 * mask.shape[0] else cv2.INTER_LINEAR
    return np.asarray(cv2.resize(mask, size, interpolation=interpolation), np.uint8)


def _round_corners(points: Points, iterations: int) -> Points:
    """Chaikin's corner cutting."""
    for _ in range(iterations):
        step = np.roll(points, -1, 0) - points
        points = np.stack([points + step / 4, points + 3 * step / 4], 1).reshape(-1, 2)
    return points


def _sample_outline(rng: random.Random) -> Points:
    """A polygon, a blob or a crescent, in [-1, 1]."""
    points = np.array([[rng.uniform(-1, 1), rng.uniform(-1, 1)] for _ in range(rng.randint(3, 7))])
    if rng.random() < 0.65:
        return _round_corners(points, rng.choice((0, 0, 3)))
    t = np.linspace(0, 1, 14)[:, None]
    outer_control = 2 * points[2]
    inner_control = outer_control + np.array([rng.uniform(-1, 1), rng.uniform(-1, 1)])
    start, end = points[0], -points[0] + points[1] / 2
    outer, inner = ((1 - t) ** 2 * start + 2 * t * (1 - t) * c + t**2 * end for c in (outer_control, inner_control))
    return np.vstack([outer, inner[::-1]])


def _render_shape(rng: random.Random) -> Mask:
    """One or two outlines, repeated by a mirror, rotational or translational symmetry."""
    outlines = [_sample_outline(rng) for _ in range(rng.choice((1, 1, 2)))]
    symmetry, count = rng.choice(("none", "none", "mirror", "mirror", "rotation", "translation")), rng.randint(2, 6)
    if symmetry == "mirror":
        outlines += [outline * (-1, 1) for outline in outlines]
    elif symmetry == "rotation":
        radius = rng.uniform(0.3, 1.2)
        rotations = [cv2.getRotationMatrix2D((0, 0), 360 * index / count, 1)[:, :2] for index in range(count)]
        outlines = [(outlines[0] - (0, radius)) @ rotation for rotation in rotations]
    elif symmetry == "translation":
        step = np.array(rng.choice(((0.0, 1.0), (1.0, 0.0), (0.8, 0.3)))) * rng.uniform(0.5, 1.1)
        unit = [outlines[0], outlines[0] * (-1, 1)] if rng.random() < 0.5 else outlines[:1]
        outlines = [outline + index * step for index in range(min(count, 3)) for outline in unit]
    vertices, mask = np.vstack(outlines), np.zeros((SYMBOL_SIZE, SYMBOL_SIZE), np.uint8)
    for outline in outlines:
        fill_polygon(mask, (outline - vertices.min(0)) / (np.ptp(vertices, axis=0) + 1e-3) * (SYMBOL_SIZE - 1))
    return mask if mask.mean() > 30 else _render_shape(rng)


def render_symbol(fonts: dict[str, list[Font]], seed: int) -> tuple[Mask, int]:
    """Return (height, width, 2) accent and ink masks, and an identity that equal symbols share."""
    rng, identity = random.Random(seed), seed
    source = rng.choices(("icon", "shape", "monogram", "overlay"), (42, 32, 8, 18))[0]
    if source == "shape":
        ink = resize_mask(_render_shape(rng), SYMBOL_SIZE * rng.choice((0.8, 1, 1, 1, 1.4, 2, 2.8)), SYMBOL_SIZE)
    else:
        population = fonts["latin" if source == "monogram" else "icons"]
        font = rng.choices(population, [len(font.glyphs) for font in population])[0]
        char = rng.choice(font.characters[:26] if source == "monogram" else font.characters)
        ink = crop_to_content(font.glyphs[char][0])
        ink = resize_mask(ink, min(SYMBOL_SIZE * ink.shape[1] / ink.shape[0], 3 * SYMBOL_SIZE), SYMBOL_SIZE)
        identity = seed if source == "overlay" else ord(char)
    accent = np.zeros_like(ink)
    if source == "overlay":
        accent = resize_mask(_render_shape(rng), *ink.shape[::-1])
    elif rng.random() < 0.3:  # two tones
        accent, ink = ink, np.minimum(ink, resize_mask(_render_shape(rng), *ink.shape[::-1]))
    elif source != "icon" and rng.random() < 0.25:  # stripes
        period, slope = rng.uniform(9, 22), rng.choice((0, 0, 0.6, -0.6))
        ink = ink * ((np.arange(SYMBOL_SIZE)[:, None] + slope * np.arange(ink.shape[1])) % period > 3)
    return np.dstack([accent, ink]), identity


def sample_plate_outline(rng: random.Random) -> Points:
    """The outline of an ellipse, a shield, a polygon or a star, spanning [-1, 1] on both axes."""
    shape = rng.choices(("ellipse", "squircle", "shield", "polygon", "star"), (40, 20, 15, 17, 8))[0]
    angles = np.linspace(0, 2 * math.pi, 48, endpoint=False)
    if shape == "shield":
        right = np.array([[0, rng.uniform(-1.3, -0.9)], [1, -1], [1, rng.uniform(-0.2, 0.5)], [0.55, 0.85], [0, 1.2]])
        points = _round_corners(np.vstack([right, right[-2:0:-1] * (-1, 1)]), rng.choice((0, 0, 2)))
    elif shape in ("polygon", "star"):
        count = rng.randint(3, 8) if shape == "polygon" else 2 * rng.randint(5, 12)
        angles = (np.arange(count) + rng.choice((0, 0.5))) * 2 * math.pi / count
        radii = np.where(np.arange(count) % 2 & (shape == "star"), rng.uniform(0.6, 0.9), 1)
        points = np.column_stack([np.sin(angles), -np.cos(angles)]) * radii[:, None]
    else:
        points = np.column_stack([np.cos(angles), np.sin(angles)])
        points = np.sign(points) * abs(points) ** (1 if shape == "ellipse" else rng.uniform(0.1, 0.5))
    return (points - points.min(0)) / np.ptp(points, axis=0) * 2 - 1


def bend_along_arc(text: Mask, size: int, inner_radius: float, span: float) -> Mask:
    """Map a line of text onto the top of a ring, over `span` radians, in a square of `size` pixels."""
    axis = np.linspace(-1, 1, size, dtype=np.float32)
    radius, angle = np.hypot(axis, axis[:, None]), np.arctan2(axis, -axis[:, None])
    columns, rows = (angle / span + 0.5) * text.shape[1], (0.9 - radius) / (0.9 - inner_radius) * text.shape[0]
    return np.asarray(cv2.remap(text, columns, rows, cv2.INTER_LINEAR), np.uint8)
