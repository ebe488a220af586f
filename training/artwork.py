"""Generated logos and words. A `Design` is an identity, and each rendering of it has another style."""

import random
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from training.glyphs import Font, Mask, crop_to_content, get_content_box
from training.symbols import bend_along_arc, fill_polygon, render_symbol, resize_mask, sample_plate_outline

PLATE, ACCENT, INK = range(3)
KINDS = WORD, NUMBER, LOGO, PHOTO = range(4)
"""The classes of the embedder's second output."""
LAYOUT_WEIGHTS = {"word": 46, "phrase": 6, "symbol": 15, "beside": 8, "above": 6, "stacked": 4, "plate": 11, "seal": 4}
SCRIPT_WEIGHTS = {"latin": 74, "cyrillic": 9, "cjk": 9, "digits": 5, "other": 3}
# Letters are repeated roughly in proportion to their frequency in words.
_ALPHABETS = {
    "latin": "eeeeeaaaaiiiioooouunnnrrrssstttllccddmmpphhggbbffkvwyzxjq",
    "cyrillic": "ооооееееааааиииннтттссррввллккммддппуяыьгзбчйхжшюцщэф",
    "digits": "00112233445566778899:-.",
}
_WORD_LENGTHS = 2, 3, 3, 3, 3, 4, 4, 4, 5, 5, 5, 6, 6, 6, 7, 7, 8, 8, 9, 10, 11, 13

Part = tuple[float, float, float, float, bool]
"""x, y, width and height of a word or symbol, and whether it is text."""


@dataclass(frozen=True)
class LayeredArtwork:
    layers: Mask
    """(height, width, 3) opacities of the plate, the accent and the ink, which are painted in that order."""
    parts: Sequence[Part]


@dataclass(frozen=True)
class Design:
    layout: str
    script: str
    words: tuple[str, ...]
    font_index: int
    symbol_seed: int
    layout_seed: int

    @property
    def kind(self) -> int:
        if self.layout not in ("word", "phrase", "stacked"):
            return LOGO
        return NUMBER if self.script == "digits" else WORD


def join_artworks(
    artworks: Sequence[LayeredArtwork], gap: int, *, vertical: bool, alignment: float = 0.5
) -> LayeredArtwork:
    along, across = (0, 1) if vertical else (1, 0)
    shape = [0, 0, 3]
    shape[along] = sum(artwork.layers.shape[along] + gap for artwork in artworks) - gap
    shape[across] = max(artwork.layers.shape[across] for artwork in artworks)
    layers, parts, offset = np.zeros(shape, np.uint8), list[Part](), 0
    for artwork in artworks:
        inset = int((shape[across] - artwork.layers.shape[across]) * alignment)
        y, x = (offset, inset) if vertical else (inset, offset)
        layers[y : y + artwork.layers.shape[0], x : x + artwork.layers.shape[1]] = artwork.layers
        parts += [(left + x, top + y, *rest) for left, top, *rest in artwork.parts]  # type: ignore[misc]
        offset += artwork.layers.shape[along] + gap
    return LayeredArtwork(layers, parts)


def crop_artwork(artwork: LayeredArtwork) -> LayeredArtwork:
    x, y, width, height = get_content_box(np.maximum.reduce(cv2.split(artwork.layers)))
    parts = [
        (left - x, top - y, part_width, part_height, is_text)
        for left, top, part_width, part_height, is_text in artwork.parts
    ]
    return LayeredArtwork(artwork.layers[y : y + height, x : x + width], parts)


def scale_artwork(artwork: LayeredArtwork, scale: float) -> LayeredArtwork:
    layers = resize_mask(artwork.layers, artwork.layers.shape[1] * scale, artwork.layers.shape[0] * scale)
    return LayeredArtwork(
        layers, [(x * scale, y * scale, w * scale, h * scale, is_text) for x, y, w, h, is_text in artwork.parts]
    )


class ArtworkGenerator:
    def __init__(self, fonts: dict[str, list[Font]], rng: random.Random) -> None:
        self._fonts, self._rng = fonts | {"digits": fonts["latin"]}, rng

    def _get_alphabet(self, script: str, font_index: int) -> str:
        return _ALPHABETS.get(script) or self._fonts[script][font_index].characters

    def sample_word(self, script: str, font_index: int) -> str:
        rng = self._rng
        length = rng.choice({"cjk": (1, 1, 1, 2, 2, 3, 4), "digits": (1, 2, 2, 3, 4, 5, 5)}.get(script, _WORD_LENGTHS))
        characters = rng.choices(self._get_alphabet(script, font_index), k=length)
        if script == "latin" and length > 2 and rng.random() < 0.1:
            characters[rng.randrange(1, length)] = rng.choice("..--&'!123456789")
        return "".join(characters).strip(":-.") or "0"

    def sample_case(self) -> str:
        return self._rng.choices(("upper", "title", "lower", "camel"), (46, 27, 23, 4))[0]

    def apply_case(self, word: str, case: str) -> str:
        if case == "camel":
            return word[: len(word) // 2].title() + word[len(word) // 2 :].title()
        return str(getattr(word, case)())

    def sample_design(self, layout: str | None = None) -> Design:
        rng = self._rng
        layout = layout or rng.choices(list(LAYOUT_WEIGHTS), list(LAYOUT_WEIGHTS.values()))[0]
        script = rng.choices(list(SCRIPT_WEIGHTS), list(SCRIPT_WEIGHTS.values()))[0]
        font_index, case = rng.randrange(len(self._fonts[script])), self.sample_case()
        word_count = {"word": 1, "phrase": rng.choice((2, 2, 2, 3))}.get(layout, 2)
        words = [self.sample_word(script, font_index)[: 13 if layout == "word" else 8] for _ in range(word_count)]
        words = [self.apply_case(word, case) for word in words]
        return Design(layout, script, tuple(words), font_index, rng.getrandbits(31), rng.getrandbits(31))

    def mutate_design(self, design: Design) -> Design:
        """Return a hard negative: the same layout with an edited word, another symbol, or both."""
        rng, alphabet = self._rng, self._get_alphabet(design.script, design.font_index)
        if design.layout == "symbol" or (design.kind == LOGO and rng.random() < 0.3):
            design = replace(design, symbol_seed=rng.getrandbits(31))
        index = rng.randrange(len(design.words)) if design.layout in ("phrase", "stacked") else 0
        word, edit = (
            design.words[index],
            rng.choices(("substitute", "replace", "extend", "shorten"), (50, 20, 18, 12))[0],
        )

        def sample_like(char: str) -> str:
            if char.isdigit():
                return rng.choice("0123456789")
            return rng.choice(alphabet).upper() if char.isupper() else rng.choice(alphabet)

        if edit == "shorten" and len(word) > 3:
            count = rng.randint(1, len(word) // 2)
            word = rng.choice((word[count:], word[:-count]))
        elif edit == "extend":
            position = rng.choice((0, len(word), len(word), rng.randint(0, len(word))))
            word = word[:position] + "".join(sample_like(word[-1]) for _ in range(rng.randint(1, 3))) + word[position:]
        else:
            positions = rng.sample(
                range(len(word)), len(word) if edit == "replace" else rng.randint(1, len(word) // 3 + 1)
            )
            word = "".join(sample_like(char) if position in positions else char for position, char in enumerate(word))
        return replace(design, words=(*design.words[:index], word, *design.words[index + 1 :]))

    def render_line(self, words: Sequence[str], script: str, font_index: int) -> LayeredArtwork:
        """Render words on one baseline, in one random style. Each Chinese or Japanese character is a part."""
        rng, font = self._rng, self._fonts[script][font_index]
        spacing = rng.choice((rng.uniform(-2.5, 1), rng.uniform(-1, 2), rng.uniform(0, 3), rng.uniform(0, 9)))
        gap = int(rng.uniform(9, 20) + max(spacing, 0) * 1.5)
        if script == "cjk":
            words, gap = "".join(words), rng.randint(2, 9)
        jitter, thickness = rng if rng.random() < 0.04 else None, rng.choice((1, 1, 1, 1, 2, 2, 3))
        has_outline, is_two_tone, rendered = rng.random() < 0.14, rng.random() < 0.1, []
        slant = rng.uniform(0.12, 0.35) if rng.random() < 0.08 else 0
        for word in words:
            ink = font.render_text(word, spacing + thickness - 1, jitter)
            if slant or thickness > 1 or has_outline:
                shear = np.array([[1, -slant, 60 * slant + 3], [0, 1, 0]], np.float64)
                ink = np.asarray(cv2.warpAffine(ink, shear, (ink.shape[1] + 28, ink.shape[0])), np.uint8)
                ink = np.asarray(cv2.dilate(ink, np.ones((thickness, thickness), np.uint8)), np.uint8)
            x, y, width, height = get_content_box(ink)
            layers = np.zeros((*ink.shape, 3), np.uint8)
            layers[..., INK] = ink
            if has_outline:
                layers[..., ACCENT] = cv2.dilate(ink, np.ones((5, 5), np.uint8))
            elif is_two_tone:
                layers[..., ACCENT], layers[:, x + int(width * rng.uniform(0.2, 0.7)) :, INK] = ink, 0
            margin = 2 * has_outline
            rendered.append(
                LayeredArtwork(layers[:, max(x - margin, 0) : x + width + margin], [(margin, y, width, height, True)])
            )
        return crop_artwork(join_artworks(rendered, gap, vertical=False))

    def render_design(self, design: Design, *, change_font: bool = False) -> tuple[LayeredArtwork, int]:
        """Return one rendering, and an identity that is equal for designs that look the same."""
        layout, fixed, font_index = design.layout, random.Random(design.layout_seed), design.font_index
        if change_font and design.script != "other":
            font_index = self._rng.randrange(len(self._fonts[design.script]))

        def render_words(*words: str) -> LayeredArtwork:
            return self.render_line(words, design.script, font_index)

        text_identity = zlib.crc32(" ".join(design.words if design.kind != LOGO else design.words[:1]).encode())
        if layout in ("word", "phrase"):
            return render_words(*design.words), text_identity
        if layout == "stacked":
            first, second = map(render_words, design.words)
            second = scale_artwork(second, fixed.choice((1, 1, 0.7, 0.5, 1.4)))
            alignment = fixed.choice((0, 0.5, 0.5))
            return join_artworks(
                [first, second], fixed.randint(3, 10), vertical=True, alignment=alignment
            ), text_identity + 1
        masks, symbol_identity = render_symbol(self._fonts, design.symbol_seed)
        symbol = LayeredArtwork(
            np.dstack([np.zeros_like(masks[..., 0]), masks]), [(0, 0, masks.shape[1], masks.shape[0], False)]
        )
        if layout == "symbol":
            return symbol, symbol_identity
        content = layout if layout in ("beside", "above") else fixed.choice(("word", "word", "symbol", "above"))
        if layout == "seal" or content == "symbol":
            artwork, identity = symbol, symbol_identity + design.layout_seed + text_identity * (layout == "seal")
        elif content == "word":
            artwork, identity = render_words(design.words[0]), text_identity + design.layout_seed
        else:
            word, is_vertical = render_words(design.words[0]), content == "above"
            symbol_height = 28 * (fixed.uniform(1.3, 4) if is_vertical else fixed.uniform(0.9, 2))
            pair = [scale_artwork(symbol, symbol_height * self._rng.uniform(0.92, 1.08) / masks.shape[0]), word]
            artwork = join_artworks(pair[:: fixed.choice((1, 1, 1, -1))], fixed.randint(3, 14), vertical=is_vertical)
            identity = text_identity + symbol_identity + is_vertical
        if layout in ("plate", "seal"):
            ring_text = render_words(*design.words).layers[..., INK] if layout == "seal" else None
            artwork = _add_plate(artwork, fixed, ring_text)
        return artwork, identity


def _add_plate(content: LayeredArtwork, rng: random.Random, ring_text: Mask | None) -> LayeredArtwork:
    """Centre `content` on a filled or outlined plate. With `ring_text`, the plate is a disc that carries it."""
    content = scale_artwork(content, min(1, 110 / max(content.layers.shape)))
    content_height, content_width = content.layers.shape[:2]
    outline = sample_plate_outline(rng)
    width = int(content_width * rng.uniform(1.2, 1.6)) + 6
    height = int(max(content_height * rng.uniform(1.25, 1.7), width * rng.choice((0.3, 0.45, 0.7, 1, 1, 1.25)))) + 6
    if ring_text is not None:
        width = height = int(max(content_width, content_height) * rng.uniform(1.9, 2.4))
        outline = np.exp(np.linspace(0, 2j * np.pi, 48)).view(np.float64).reshape(-1, 2)
    plate, accent, ink = np.zeros((3, height, width), np.uint8)
    half_size, style = np.array([width - 1, height - 1]) / 2, rng.choice(("filled", "filled", "border", "ring"))
    if style != "ring":
        fill_polygon(plate, (outline + 1) * half_size)
    if style != "filled":
        fill_polygon(accent, (outline + 1) * half_size)
        fill_polygon(accent, outline * (half_size - rng.uniform(2, 6)) + half_size, 0)
    if ring_text is not None:
        ink = bend_along_arc(crop_to_content(ring_text), width, rng.uniform(0.62, 0.7), rng.uniform(2, 5.5))
    layers = np.dstack([plate, accent, ink])
    x, y = (width - content_width) // 2, (height - content_height) // 2
    target = layers[y : y + content_height, x : x + content_width]
    np.maximum(target, content.layers, out=target)
    return LayeredArtwork(layers, [(left + x, top + y, w, h, is_text) for left, top, w, h, is_text in content.parts])
