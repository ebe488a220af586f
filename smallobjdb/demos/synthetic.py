"""Synthetic pictures with pasted objects, and their ground truth. The output is deterministic for a seed."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from smallobjdb.demos.emblems import generate_emblem_name, render_emblem
from smallobjdb.demos.landscapes import render_landscape
from smallobjdb.errors import UsageError
from smallobjdb.media.stills import resize_antialiased
from smallobjdb.threads import parallel_map

__all__ = ["generate_emblem_name", "paste", "render_emblem", "render_landscape", "write_jsonl", "write_planted_dataset"]

Box = tuple[int, int, int, int]

PICTURE_SIZES = ((640, 480), (640, 426), (640, 480), (480, 640))
OBJECT_WIDTHS = (72, 124)  # pixels: 2 to 5% of a picture
PLANTED_FRACTION = 0.8  # The fraction of pictures that contain an object.
_SEEDS_PER_DATASET = 1_000_003


def paste(
    picture: NDArray[np.uint8],
    artwork: NDArray[np.uint8],
    centre: tuple[float, float],
    width: float,
    *,
    angle: float = 0.0,
    tilt: tuple[float, float] = (0.0, 0.0),
) -> Box:
    """Draw RGBA `artwork` into the RGB `picture`, `width` pixels wide, and return the box (x, y, w, h) that it covers.

    `angle` is in degrees, clockwise. `tilt` is perspective: the fractions by which the right and bottom edges recede.
    """
    height = width * artwork.shape[0] / artwork.shape[1]
    premultiplied = np.asarray(cv2.cvtColor(artwork, cv2.COLOR_RGBA2mRGBA), np.uint8)
    scaled = resize_antialiased(premultiplied, (max(1, round(width)), max(1, round(height))))
    square = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]], np.float64)
    cos, sin = np.cos(np.radians(angle)), np.sin(np.radians(angle))
    corners = (square / (1 + square @ tilt)[:, None] * [width / 2, height / 2]) @ [[cos, sin], [-sin, cos]] + centre

    left, top = np.floor(corners.min(axis=0)).clip(0).astype(int)
    right, bottom = np.ceil(corners.max(axis=0)).clip(0).astype(int)
    region = picture[top:bottom, left:right]
    if region.size == 0:
        raise UsageError(f"The artwork at centre={centre} lies outside the picture.")
    source, target = (square + 1) / 2 * scaled.shape[1::-1] - 0.5, corners - [left, top] - 0.5
    warp = cv2.getPerspectiveTransform(source.astype(np.float32), target.astype(np.float32))
    layer = cv2.warpPerspective(scaled, warp, region.shape[1::-1])
    region[:] = (region * (1 - layer[..., 3:] / np.float32(255)) + layer[..., :3]).round().clip(0, 255)
    x, y, box_width, box_height = cv2.boundingRect((layer[..., 3] > 127).astype(np.uint8))
    return int(left + x), int(top + y), box_width, box_height


def write_planted_dataset(directory: Path, *, pictures: int = 60, objects: int = 6, seed: int = 0) -> None:
    """Write `pictures/`, `truth.jsonl` (path, label and box of each instance) and `queries.jsonl` (a batch)."""
    if pictures < 1 or objects < 1 or seed < 0:
        raise UsageError(
            f"`pictures` and `objects` must be at least 1 and `seed` at least 0, got {pictures}, {objects} and {seed}."
        )
    first_seed = seed * _SEEDS_PER_DATASET
    artworks = [render_emblem(first_seed + index, 2 * OBJECT_WIDTHS[1]) for index in range(objects)]
    shuffled_indices = np.random.default_rng(seed).permutation(pictures)
    (directory / "pictures").mkdir(parents=True, exist_ok=True)

    def write_picture(index: int) -> dict[str, object] | None:
        rng = np.random.default_rng([seed, index])
        path = f"pictures/{index:04}.jpg"
        picture = render_landscape(first_seed + index, *PICTURE_SIZES[rng.integers(len(PICTURE_SIZES))])
        instance: dict[str, object] | None = None
        if shuffled_indices[index] < PLANTED_FRACTION * pictures:
            object_index = int(shuffled_indices[index]) % objects
            box = _paste_randomly(picture, artworks[object_index], rng)
            instance = {"path": path, "label": generate_emblem_name(first_seed + object_index), "box": box}
        Image.fromarray(picture).save(directory / path, quality=int(rng.integers(82, 94)))
        return instance

    truth = [instance for instance in parallel_map(write_picture, range(pictures)) if instance]
    write_jsonl(directory / "truth.jsonl", truth)
    write_jsonl(
        directory / "queries.jsonl",
        ({"id": instance["path"], "image": instance["path"], "box": instance["box"]} for instance in truth),
    )


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def write_jsonl(path: Path, rows: Iterable[object]) -> None:
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")


def _paste_randomly(picture: NDArray[np.uint8], artwork: NDArray[np.uint8], rng: np.random.Generator) -> Box:
    """Paste at a random position, size, rotation, tilt and illumination."""
    width = rng.uniform(*OBJECT_WIDTHS)
    x, y = (rng.uniform(0.75 * width, side - 0.75 * width) for side in picture.shape[1::-1])
    channel_gains = np.append(rng.uniform(0.85, 1) * rng.uniform(0.95, 1, 3), 1)
    tilt = rng.uniform(-0.07, 0.07), rng.uniform(-0.07, 0.07)
    return paste(
        picture, (artwork * channel_gains).astype(np.uint8), (x, y), width, angle=rng.uniform(-22, 22), tilt=tilt
    )
