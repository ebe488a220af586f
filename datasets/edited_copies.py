"""Edited copies of photos, as queries with known answers: python -m datasets.edited_copies PHOTOS OUTPUT

OUTPUT gets the copies and their answers. Ingest PHOTOS, then run `smallobjdb evaluate STORE OUTPUT`.
"""

import argparse
import io
import string
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from datasets.scene_sets import write_scene_set

Random = np.random.Generator


def crop_randomly(picture: Image.Image, rng: Random) -> Image.Image:
    """Remove the same 15 to 25% of the width and of the height."""
    size = np.array(picture.size)
    crop_size = size * (1 - rng.uniform(0.15, 0.25))
    corner = rng.uniform(0, size - crop_size)
    left, top, right, bottom = (int(edge) for edge in (*corner, *(corner + crop_size)))
    return picture.crop((left, top, right, bottom))


def _scale_picture(picture: Image.Image, scale: float) -> Image.Image:
    width, height = (max(1, round(side * scale)) for side in picture.size)
    return picture.resize((width, height), Image.Resampling.LANCZOS)


def add_caption(picture: Image.Image, rng: Random) -> Image.Image:
    """Draw a caption band over the bottom sixth."""
    picture = picture.copy()
    width, height = picture.size
    words = ("".join(rng.choice(list(string.ascii_uppercase), rng.integers(3, 9))) for _ in range(8))
    draw = ImageDraw.Draw(picture)
    draw.rectangle((0, height * 5 / 6, width, height), (20, 30, 110))
    draw.text((width / 40, height * 11 / 12), " ".join(words), "white", ImageFont.load_default(height / 11), "lm")
    return picture


def add_letterbox(picture: Image.Image, rng: Random) -> Image.Image:
    """Pad with black bars: top and bottom for a wide picture, otherwise left and right."""
    return ImageOps.pad(picture, (640, 480) if picture.width > 1.5 * picture.height else (854, 480))


def compress_jpeg(picture: Image.Image, quality: int) -> Image.Image:
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=quality)
    return Image.open(file)


def apply_combined_edits(picture: Image.Image, rng: Random) -> Image.Image:
    """Crop, scale to two thirds, caption and compress at JPEG quality 20."""
    return compress_jpeg(add_caption(_scale_picture(crop_randomly(picture, rng), 2 / 3), rng), 20)


EDITS: dict[str, Callable[[Image.Image, Random], Image.Image]] = {
    "combined": apply_combined_edits,
    "cropped": crop_randomly,
    "captioned": add_caption,
    "letterboxed": add_letterbox,
    "shrunken": lambda picture, _: _scale_picture(picture, 1 / 3),
    "mirrored": lambda picture, _: ImageOps.mirror(picture),
    "compressed": lambda picture, _: compress_jpeg(picture, 5),
}


def write_copies(photos: Sequence[Path], output: Path, *, edit: str, count: int, seed: int) -> None:
    rng, answers = np.random.default_rng(seed), {}
    (output / "pictures").mkdir(parents=True, exist_ok=True)
    for number, index in enumerate(rng.permutation(len(photos))[:count]):
        path = output / "pictures" / f"{edit}-{number:04}.png"
        with Image.open(photos[index]) as original:
            EDITS[edit](ImageOps.exif_transpose(original).convert("RGB"), rng).save(path, compress_level=1)
        answers[path] = [photos[index]]
    write_scene_set(answers, output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a directory of JPEG photos")
    parser.add_argument("output", type=Path)
    parser.add_argument("--edit", choices=EDITS, default="combined")
    parser.add_argument("--count", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    photos = sorted(path for path in args.photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not photos:
        parser.error(f"{args.photos} holds no JPEG photos")
    write_copies(photos, args.output, edit=args.edit, count=args.count, seed=args.seed)


if __name__ == "__main__":
    main()
