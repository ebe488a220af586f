"""Pack fonts, photos and video frames into the three files that the network trainers read.

The packs total about 50 MB, so they can be copied to a machine that has a GPU but not the source material.
"""

import io
import os
import pickle
import random
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from fontTools.ttLib import TTFont
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from training.glyphs import BASELINE, CELL_HEIGHT, CELL_WIDTH, FONT_SIZE, LEFT_MARGIN

LATIN = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789.,:&-'!/"
CYRILLIC = "".join(map(chr, range(0x410, 0x450)))
# Level 1 of GB 2312: the 3,755 commonest Chinese characters.
HANZI = [bytes((row, cell)).decode("gb2312", "ignore") for row in range(0xB0, 0xD8) for cell in range(0xA1, 0xFF)]
KANA = [chr(code) for code in (*range(0x3041, 0x3094), *range(0x30A1, 0x30F4))]
OTHER_SCRIPTS = {
    "NotoSans-": range(0x391, 0x3CA),
    "NotoSansArabic-": range(0xFE8D, 0xFEFD),
    "NotoSansDevanagari-": range(0x905, 0x93A),
    "NotoSansHebrew-": range(0x5D0, 0x5EB),
    "NotoSansThai-": range(0xE01, 0xE2F),
    "NotoSansCJK-": range(0xAC00, 0xD7A4, 56),
}
ICON_FONTS = re.compile(r"materialdesignicons|fa-solid|tabler-icons-filled|Symbola")
# Icons of brands are trademarks, and would leak the evaluation brands into training. Letters would duplicate words.
EXCLUDED_ICONS = re.compile(
    r"brand|google|apple|microsoft|facebook|twitter|youtube|instagram|sony|nintendo|alpha|numeric|letter|number"
)
EXCLUDED_FONTS = re.compile(
    r"math|awesome|icon|sym|orn|ding|emoji|logix|init|keyboard|semaphor|countries|hamnosys|d050"
)
FONTS_PER_FAMILY, MAX_GLYPHS_PER_ATLAS = 6, 250
PHOTO_COUNT, PHOTO_PIXELS, FRAME_PIXELS = 2000, 448 * 336, 640 * 360
FRAME_PAIR_INTERVAL_SECONDS, FRAME_PAIR_GAP_SECONDS = 3.0, 0.3


def encode_webp(pixels: NDArray[np.uint8], quality: int) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "WEBP", quality=quality, method=2)
    return buffer.getvalue()


def render_atlases(path: Path, characters: Iterable[str]) -> list[tuple[str, list[float], bytes]]:
    """Return (characters, advances, WebP strip of fixed cells) for the characters that the font has."""
    font = ImageFont.truetype(path, FONT_SIZE, layout_engine=ImageFont.Layout.BASIC)
    missing_glyph = bytes(font.getmask("\U0010fffd"))
    available = [char for char in characters if char and (mask := bytes(font.getmask(char))) and mask != missing_glyph]
    atlases = []
    for start in range(0, len(available), MAX_GLYPHS_PER_ATLAS):
        batch = available[start : start + MAX_GLYPHS_PER_ATLAS]
        strip = Image.new("L", (CELL_WIDTH * len(batch), CELL_HEIGHT))
        draw = ImageDraw.Draw(strip)
        for index, char in enumerate(batch):
            draw.text((index * CELL_WIDTH + LEFT_MARGIN, BASELINE), char, 255, font, anchor="ls")
        atlases.append(("".join(batch), [font.getlength(char) for char in batch], encode_webp(np.asarray(strip), 35)))
    return atlases


def select_text_fonts(paths: Sequence[Path], rng: random.Random) -> list[Path]:
    """Sample each family, with heavy weights over-represented as they are on signs."""
    families = defaultdict(list)
    for path in paths:
        if not EXCLUDED_FONTS.search(f"{path.parent.name}/{path.name}".lower()):
            # The QualiType directory holds about 100 unrelated display faces.
            families[path.name[:7] if path.parent.name == "qualitype" else path.parent.name].append(path)
    selected = set()
    for members in families.values():
        heavy = [path for path in members if re.search("bold|black|heavy", path.name.lower())]
        for population in members, heavy:
            selected.update(rng.sample(population, min(len(population), FONTS_PER_FAMILY // 2)))
    return sorted(selected)


def pack_glyphs(font_directory: Path, rng: random.Random) -> dict[str, list[Any]]:
    paths = sorted(path for path in font_directory.rglob("*") if path.suffix in (".otf", ".ttf", ".ttc", ".woff2"))
    pack: dict[str, list[Any]] = {"latin": [], "cyrillic": [], "cjk": [], "other": [], "icons": []}
    for path in select_text_fonts(paths, rng):
        for script, characters in ("latin", LATIN), ("cyrillic", CYRILLIC):
            with suppress(OSError):  # FreeType cannot rasterise some outlines.
                pack[script] += [[atlas] for atlas in render_atlases(path, characters) if atlas[0] == characters]
    pack["cyrillic"] = rng.sample(pack["cyrillic"], min(len(pack["cyrillic"]), 120))
    for path in paths:
        if re.search("NotoSansCJK|NotoSerifCJK-Bold|ukai", path.name):
            pack["cjk"].append(render_atlases(path, [*HANZI, *KANA]))
        for prefix, codes in OTHER_SCRIPTS.items():
            if path.name.startswith(f"{prefix}Bold."):
                pack["other"].append(render_atlases(path, map(chr, codes)))
        if ICON_FONTS.search(path.name):
            names = TTFont(path).getBestCmap()
            icon_codes = [code for code, name in names.items() if code >= 0x2600 and not EXCLUDED_ICONS.search(name)]
            if "Symbola" in path.name:
                icon_codes = [code for code in icon_codes if code < 0x27C0 or 0x1F300 <= code < 0x1F6C0]
            pack["icons"].append(render_atlases(path, map(chr, icon_codes)))
    return {script: [font for font in fonts if font] for script, fonts in pack.items()}


class PhotoEncoder:
    """Encodes a picture's luma with a mask of its real text, which PP-OCR's text detector supplies.

    The detector's loss ignores masked cells. Without the mask, it would learn that real text is background.
    """

    def __init__(self) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime
        import rapidocr

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        model_path = Path(rapidocr.__file__).parent / "models" / "PP-OCRv6_det_small.onnx"
        self._session = onnxruntime.InferenceSession(model_path, options)

    def encode_photo(self, bgr: NDArray[Any], max_pixels: int) -> tuple[bytes, bytes]:
        scale = min(1, (max_pixels / bgr[..., 0].size) ** 0.5)
        width, height = (max(32, round(side * scale / 32) * 32) for side in bgr.shape[1::-1])
        bgr = cv2.resize(bgr, (width, height), interpolation=cv2.INTER_AREA)
        tensor = (bgr.transpose(2, 0, 1)[None] / 127.5 - 1).astype(np.float32)
        probabilities = self._session.run(None, {self._session.get_inputs()[0].name: tensor})[0][0, 0]
        mask = cv2.dilate((probabilities > 0.15).astype(np.uint8) * 255, np.ones((9, 9), np.uint8))
        luma = np.asarray(cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY), np.uint8)
        return encode_webp(luma, 62), cv2.imencode(".png", mask, (cv2.IMWRITE_PNG_BILEVEL, 1))[1].tobytes()


def pack_photos(photo_directory: Path, encoder: PhotoEncoder) -> list[tuple[bytes, bytes]]:
    images = (cv2.imread(str(path)) for path in sorted(photo_directory.iterdir())[:PHOTO_COUNT])
    return [encoder.encode_photo(image, PHOTO_PIXELS) for image in images if image is not None]


def pack_frame_pairs(video_paths: Sequence[Path], encoder: PhotoEncoder) -> list[tuple[bytes, bytes]]:
    """Return frames in pairs: items 2n and 2n + 1 are `FRAME_PAIR_GAP_SECONDS` apart in one video."""
    frames: list[tuple[bytes, bytes]] = []
    for path in video_paths:
        with av.open(path) as container:
            next_time = 0.0
            for frame in container.decode(video=0):
                if frame.time is not None and frame.time >= next_time:
                    frames.append(encoder.encode_photo(frame.to_ndarray(format="bgr24"), FRAME_PIXELS))
                    next_time = frame.time + (
                        FRAME_PAIR_GAP_SECONDS if len(frames) % 2 else FRAME_PAIR_INTERVAL_SECONDS
                    )
        del frames[len(frames) // 2 * 2 :]
    return frames


def pack_assets(
    font_directory: Path, photo_directory: Path, video_paths: Sequence[Path], output_directory: Path, seed: int
) -> None:
    """Write each pack that `output_directory` lacks."""
    output_directory.mkdir(parents=True, exist_ok=True)
    builders = {
        "glyphs": lambda: pack_glyphs(font_directory, random.Random(seed)),
        "photos": lambda: pack_photos(photo_directory, PhotoEncoder()),
        "frames": lambda: pack_frame_pairs(video_paths, PhotoEncoder()),
    }
    for name, build in builders.items():
        if not (path := output_directory / f"{name}.pickle").exists():
            path.write_bytes(pickle.dumps(build()))
