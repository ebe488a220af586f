"""Synthetic logos and posters, each with a distinct name, outline, colours and artwork."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from smallobjdb.demos.landscapes import convert_hsv_to_rgb, generate_blob

Rgb = tuple[int, ...]
Point = tuple[float, float]

_MIN_CANVAS_SIDE = 384  # Pillow does not antialias shapes, so emblems are supersampled.
_HUE_STEP = 0.381966  # The golden angle as a fraction of 360 degrees, which maximises the hue distance of nearby seeds.

# Word position, motif position and word angle in degrees. The counts of layouts, outlines and motifs are coprime, so a
# combination repeats every 210 seeds.
_LAYOUTS = [
    ((0.5, 0.66), (0.5, 0.3), 0),
    ((0.5, 0.3), (0.5, 0.68), 0),
    ((0.44, 0.4), (0.63, 0.67), 28),
    ((0.45, 0.62), (0.62, 0.32), -24),
    ((0.5, 0.38), (0.4, 0.7), -12),
    ((0.55, 0.6), (0.36, 0.33), 35),
    ((0.5, 0.55), (0.45, 0.26), 12),
]

_ONSETS = ("B", "D", "F", "G", "J", "K", "L", "M", "N", "P", "QU", "R", "S", "T", "V", "W", "Z")
_CODAS = ("B", "FF", "G", "K", "LD", "M", "NT", "P", "RK", "SH", "X", "Z")


def generate_emblem_name(seed: int) -> str:
    """Return the pseudo-word on an emblem. Consecutive seeds have different initials."""
    rng = np.random.default_rng([seed, 2])
    first, second = rng.choice(list("AEIOUY"), 2, replace=False)
    return f"{_ONSETS[seed * 7 % len(_ONSETS)]}{first}{rng.choice(list('BDGKMRVZ'))}{second}{rng.choice(_CODAS)}"


def render_emblem(seed: int, size: int) -> NDArray[np.uint8]:
    """Render a (size, size, 4) RGBA badge, shield, seal or poster, transparent outside its outline."""
    rng = np.random.default_rng([seed, 3])
    side = max(_MIN_CANVAS_SIDE, 2 * size)
    hue = seed * _HUE_STEP
    dark, pale = _make_rgb(hue + 0.05, 0.8, 0.22), _make_rgb(hue + 0.1, 0.12, 1)
    strong, accent = _make_rgb(hue, 0.88, 0.72), _make_rgb(hue + 0.42, 0.7, 0.95)
    schemes = [(strong, pale, dark, accent), (pale, dark, strong, accent), (dark, pale, strong, accent)]
    background, *palette = schemes[seed % 3]
    word_centre, motif_centre, slope = _LAYOUTS[seed % len(_LAYOUTS)]

    canvas = Image.new("RGB", (side, side), background)
    _draw_artwork(canvas, _MOTIF_GENERATORS[seed % len(_MOTIF_GENERATORS)](rng), motif_centre, rng, palette)
    _draw_lettering(
        canvas, generate_emblem_name(seed), word_centre, slope + rng.uniform(-5, 5), rng, palette[0], background
    )

    outline = _to_points((_generate_outline(seed, rng) * 0.485 + 0.5) * side)
    mask = Image.new("L", canvas.size)
    ImageDraw.Draw(mask).polygon(outline, fill=255)
    for image, fill in (canvas, strong), (mask, 255):
        ImageDraw.Draw(image).line(outline + outline[:2], fill, round(side * 0.025), "curve")
    canvas.putalpha(mask)
    return np.array(canvas.resize((size, size), Image.Resampling.LANCZOS))


def _make_rgb(hue: float, saturation: float, value: float) -> Rgb:
    return tuple(round(level) for level in convert_hsv_to_rgb(hue, saturation, value))


def _to_points(outline: NDArray) -> list[tuple[float, float]]:
    return [(x, y) for x, y in outline.tolist()]


def _make_rotation(radians: float) -> NDArray[np.float64]:
    return np.array([[np.cos(radians), np.sin(radians)], [-np.sin(radians), np.cos(radians)]])


def _generate_outline(seed: int, rng: np.random.Generator) -> NDArray[np.float64]:
    """Return (n, 2) vertices that span [-1, 1] on both axes."""
    angles = np.linspace(0, 2 * np.pi, 120, endpoint=False)
    circle = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    outlines = [
        circle,
        np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]),  # a poster
        np.array([[0, -1], [1, -0.8], [1, 0.35], [0.6, 0.78], [0, 1], [-0.6, 0.78], [-1, 0.35], [-1, -0.8]]),
        np.sign(circle) * np.abs(circle) ** 0.45,  # a tile with round corners
        circle * (0.95 + 0.05 * np.cos(rng.integers(9, 15) * angles))[:, None],  # a seal
        circle[10::20] / [np.cos(np.pi / 6), 1],  # a hexagon
    ]
    return outlines[seed % len(outlines)].astype(np.float64)


def _generate_eye(rng: np.random.Generator) -> list[NDArray]:
    return [
        rng.normal(0, 0.07, 2) + radius * generate_blob(rng, int(rng.integers(5, 11)), 0.45)
        for radius in (0.9, 0.55, 0.25)
    ]


def _generate_pinwheel(rng: np.random.Generator) -> list[NDArray]:
    angles = np.cumsum(rng.uniform(0.7, 1.1, 7))
    blade = np.array([[0, 0], [0.65, -0.35], [1.1, 0], [0.6, 0.3]])
    return [(blade + rng.normal(0, 0.08, (4, 2))) @ _make_rotation(angle) for angle in angles]


def _generate_peaks(rng: np.random.Generator) -> list[NDArray]:
    peak = np.array([[-0.6, 0], [-0.2, -0.6], [0, -1], [0.3, -0.45], [0.6, 0]])
    x_positions = rng.permutation(np.linspace(-0.7, 0.7, 5))
    return [(peak + rng.normal(0, 0.06, (5, 2))) * [1, 1.7 - 0.25 * i] + [x, 0.75] for i, x in enumerate(x_positions)]


def _generate_bubbles(rng: np.random.Generator) -> list[NDArray]:
    return [
        0.55 * position + rng.uniform(0.25, 0.5) * generate_blob(rng, 30, 0.01)
        for position in generate_blob(rng, 7, 0.5)
    ]


def _generate_bars(rng: np.random.Generator) -> list[NDArray]:
    bar, slant = np.array([[-0.15, -1], [0.15, -0.8], [0.15, 1], [-0.15, 0.8]]), rng.uniform(-0.5, 0.5)
    lefts = np.linspace(-0.85, 0.85, 6)
    return [bar * [1, rng.uniform(0.35, 0.9)] @ [[1, 0], [slant, 1]] + [x, rng.normal(0, 0.15)] for x in lefts]


_MOTIF_GENERATORS = (
    _generate_pinwheel,
    _generate_peaks,
    _generate_bubbles,
    _generate_eye,
    _generate_bars,
)  # Each returns polygons of about unit size, back to front.


def _draw_artwork(
    canvas: Image.Image, motif: list[NDArray], centre: Point, rng: np.random.Generator, palette: list[Rgb]
) -> None:
    """Draw ribbons, scattered shapes and the motif. All are asymmetric, so none matches a rotation of itself."""
    drawer, side = ImageDraw.Draw(canvas), canvas.width
    offsets = np.linspace(-0.8, 0.8, 80)
    for fill in palette[1:]:
        wave = rng.uniform(-0.35, 0.35) + 0.1 * np.sin(offsets * rng.uniform(5, 11) + rng.uniform(0, 7))
        ribbon = np.stack([offsets, wave], axis=1) @ _make_rotation(rng.uniform(0, 7)) + 0.5
        drawer.line(_to_points(ribbon * side), fill, round(side * rng.uniform(0.03, 0.09)), "curve")
    for index, position in enumerate(0.5 + 0.38 * generate_blob(rng, 14, 0.2)):
        if np.linalg.norm(position - centre) > 0.27:
            shape = position + rng.uniform(0.03, 0.065) * generate_blob(rng, int(rng.integers(3, 9)), 0.4)
            drawer.polygon(_to_points(shape * side), palette[index % len(palette)])
    rotation = _make_rotation(rng.uniform(-0.6, 0.6))
    for index, shape in enumerate(motif):
        drawer.polygon(_to_points((centre + 0.24 * shape @ rotation) * side), palette[index % len(palette)])


def _draw_lettering(
    canvas: Image.Image, name: str, centre: Point, slope: float, rng: np.random.Generator, fill: Rgb, halo: Rgb
) -> None:
    """Draw `name` along an arc. Pillow has one built-in font, so size, weight and slant vary per letter."""
    side, bend = canvas.width, rng.uniform(-0.9, 0.9)
    widths = np.array([ImageFont.load_default(100).getlength(letter) + 4 for letter in name])
    widths *= rng.uniform(0.8, 1.25, len(name))
    widths *= 0.74 / widths.sum()
    letters = Image.new("L", canvas.size)
    for letter, width, offset in zip(name, widths, widths.cumsum() - widths / 2 - 0.37, strict=True):
        glyph = Image.new("L", (160, 160))
        ImageDraw.Draw(glyph).text((30, 20), letter, 255, ImageFont.load_default(100), stroke_width=rng.uniform(2, 6))
        glyph = glyph.crop(glyph.getbbox()).resize((round(0.88 * width * side), round(rng.uniform(0.15, 0.24) * side)))
        slant = slope - np.degrees(2 * bend * offset) + rng.uniform(-9, 9)
        glyph = glyph.rotate(slant, Image.Resampling.BILINEAR, expand=True)
        x, y = (centre + np.array([offset, bend * (offset**2 - 0.05)]) @ _make_rotation(-np.radians(slope))) * side
        letters.paste(255, (round(x - glyph.width / 2), round(y - glyph.height / 2)), glyph)
    canvas.paste(halo, mask=letters.filter(ImageFilter.BoxBlur(side * 0.02)).point(lambda level: 255 * (level > 8)))
    canvas.paste(fill, mask=letters)
