"""A set made as FlickrBelgaLogos was, from any crops and photos: python -m datasets.pasted CROPS PHOTOS OUTPUT

CROPS has one directory per object, named by its label, with one picture file per instance. Each crop is pasted once,
unchanged, at a random position in a separate photo. The other photos are distractors, and should share no object.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from datasets.mining_sets import TruthLine, format_summary, write_mining_set
from smallobjdb.errors import Error, UnreadableError
from smallobjdb.media.directory_walk import walk_paths
from smallobjdb.media.pictures import read_picture

PHOTO_PIXELS = 800 * 600  # larger photos are shrunk to about the size of the original set's
JPEG_QUALITY = 92


def _list_pictures(directory: Path) -> list[Path]:
    if not directory.is_dir():
        raise Error(f"{directory} is not a directory.")
    pictures = Image.registered_extensions()
    return [entry.path for entry in walk_paths([directory]) if entry.path.suffix.lower() in pictures]


def _read_crop(path: Path) -> Image.Image:
    with Image.open(path) as crop:
        return ImageOps.exif_transpose(crop).convert("RGBA")


def _read_photo(path: Path) -> Image.Image:
    try:
        return Image.fromarray(read_picture(path, PHOTO_PIXELS).rgb)
    except UnreadableError as error:
        raise Error(f"{path} cannot be read: {error}.") from None


def write_pasted_dataset(crops: Path, photos: Path, output: Path, *, seed: int = 0) -> list[TruthLine]:
    rng = np.random.default_rng(seed)
    pending_crops, backgrounds = {path: _read_crop(path) for path in _list_pictures(crops)}, _list_pictures(photos)
    if not pending_crops or any(path.parent.samefile(crops) for path in pending_crops):
        raise Error(f"{crops} must hold a directory for each object, with its crops inside.")
    if len(backgrounds) < len(pending_crops):
        raise Error(
            f"Each of the {len(pending_crops)} crops needs a photo of its own, and {photos} has {len(backgrounds)}."
        )
    if (output / "pictures").exists():
        raise Error(f"{output} already holds a set; choose a new directory.")
    (output / "pictures").mkdir(parents=True)
    truth = []
    for index in rng.permutation(len(backgrounds)).tolist():
        photo, name = _read_photo(backgrounds[index]), f"pictures/{index:05}.jpg"
        fitting = [
            path for path, crop in pending_crops.items() if crop.width <= photo.width and crop.height <= photo.height
        ]
        if fitting:
            # Largest first, since it fits the fewest photos.
            path = max(fitting, key=lambda path: max(pending_crops[path].size))
            crop = pending_crops.pop(path)
            x, y = rng.integers(np.subtract(photo.size, crop.size), endpoint=True).tolist()
            photo.paste(crop, (x, y), crop)
            truth.append(TruthLine(path=name, label=path.parent.name, box=[x, y, *crop.size]))
        photo.save(output / name, quality=JPEG_QUALITY)
    if pending_crops:
        raise Error(f"No photo was left that {next(iter(pending_crops))} fits in; shrink it or add larger photos.")
    truth.sort(key=lambda line: line["path"])
    write_mining_set(truth, output)
    return truth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("crops", type=Path, help="a directory of directories, one for each object")
    parser.add_argument("photos", type=Path, help="a directory of photos, at least one for each crop")
    parser.add_argument("output", type=Path, help="where to write pictures/, truth.jsonl and queries.jsonl")
    parser.add_argument("--seed", type=int, default=0, help="another seed gives other photos and places")
    args = parser.parse_args()
    try:
        print(format_summary(write_pasted_dataset(**vars(args)), args.output))
    except (Error, OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
