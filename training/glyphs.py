"""Glyph atlases, and text rendered from them. An atlas replaces a font file at a tenth of its size."""

import pickle
import random
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

CELL_WIDTH, CELL_HEIGHT, FONT_SIZE, LEFT_MARGIN, BASELINE = 64, 60, 40, 8, 44

Mask = NDArray[np.uint8]


def decode_luma(data: bytes) -> Mask:
    return np.asarray(cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_GRAYSCALE), np.uint8)


def get_content_box(mask: Mask) -> tuple[int, int, int, int]:
    """Return x, y, width and height of the opaque pixels, or of the whole mask if it has none."""
    x, y, width, height = cv2.boundingRect((mask > 70).view(np.uint8))
    return (x, y, width, height) if width and height else (0, 0, mask.shape[1], mask.shape[0])


def crop_to_content(mask: Mask) -> Mask:
    x, y, width, height = get_content_box(mask)
    return mask[y : y + height, x : x + width]


class Font:
    def __init__(self, atlases: Sequence[tuple[str, list[float], bytes]]) -> None:
        self.glyphs: dict[str, tuple[Mask, float]] = {}
        for characters, advances, data in atlases:
            strip = decode_luma(data)
            strip[strip < 14] = 0  # WebP ringing
            for index, (char, advance) in enumerate(zip(characters, advances, strict=True)):
                self.glyphs[char] = strip[:, index * CELL_WIDTH : (index + 1) * CELL_WIDTH], min(advance, 56)
        self.characters = "".join(self.glyphs)

    def render_text(self, text: str, spacing: float, rng: random.Random | None = None) -> Mask:
        """Return a mask of `CELL_HEIGHT` rows, cropped horizontally. With `rng`, glyphs leave the baseline."""
        canvas = np.zeros((CELL_HEIGHT, int(len(text) * (56 + max(spacing, 0))) + 2 * CELL_WIDTH), np.uint8)
        x = 0.0
        for char in text:
            glyph, advance = self.glyphs.get(char, (None, 11.0))
            if glyph is not None:
                target = canvas[:, int(x) : int(x) + CELL_WIDTH]
                np.maximum(target, np.roll(glyph, rng.randint(-3, 3), 0) if rng else glyph, out=target)
            x += max(advance + spacing, 4)
        left, _, width, _ = get_content_box(canvas[:, : int(x) + CELL_WIDTH])
        return canvas[:, left : left + width]


def load_fonts(asset_directory: Path) -> dict[str, list[Font]]:
    pack = pickle.loads((asset_directory / "glyphs.pickle").read_bytes())
    return {script: [Font(atlases) for atlases in fonts] for script, fonts in pack.items()}
