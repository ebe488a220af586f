"""Synthetic photos of press-conference backdrops, tiled with a few logos."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from datasets import signs
from smallobjdb import boxes
from smallobjdb.demos.synthetic import paste, render_emblem, render_landscape, write_jsonl
from smallobjdb.threads import parallel_map

SIZE = 480, 360


def _write_wall_views(directory: Path, wall_index: int, views: int) -> list[dict[str, object]]:
    rng, labels = (
        np.random.default_rng([wall_index, 41]),
        range(700 + 3 * wall_index, 700 + 3 * wall_index + wall_index % 3 + 1),
    )
    logos = [render_emblem(label, 160) if wall_index % 2 else signs.render_sign(label, rng) for label in labels]
    side, gaps, staggered = rng.uniform(42, 75), rng.uniform(1.08, 1.9, 2), rng.random() < 0.5
    widths = [side * (artwork.shape[1] / artwork.shape[0]) ** 0.5 for artwork in logos]
    pitch = gaps * (max(widths), side**2 / min(widths))
    background, rows = rng.uniform(0, 255, 3) if rng.random() < 0.6 else None, list[dict[str, object]]()
    for view in range(views):
        picture, path = render_landscape(100 * wall_index + view, *SIZE).copy(), f"pictures/{wall_index:02}-{view}.jpg"
        if background is not None:
            picture[:] = background + 0.08 * (picture - background)
        zoom, angle = np.exp(rng.normal(0, 0.12 * (wall_index % 4 > 0))), rng.normal(0, 2 * (wall_index % 4 > 1))
        transform = cv2.getRotationMatrix2D((SIZE[0] / 2, SIZE[1] / 2), -angle, zoom)
        origin = rng.uniform(0, 0.5, 2) * pitch
        for row, column in np.ndindex(9, 11):
            logo_index = (row + column) % len(logos)
            x, y = transform @ [*(origin + pitch * (column + staggered * (row % 2) / 2, row)), 1]
            if 0 < x < SIZE[0] and 0 < y < SIZE[1]:
                box = paste(picture, logos[logo_index], (x, y), widths[logo_index] * zoom, angle=angle)
                rows.append({"path": path, "label": str(labels[logo_index]), "box": boxes.clip_box(box, *SIZE)})
        Image.fromarray(picture).save(directory / path, quality=int(rng.integers(70, 95)))
    return rows


def write_walls(directory: Path, *, walls: int = 28, views: int = 5) -> None:
    """Write `pictures/` and `truth.jsonl`."""
    (directory / "pictures").mkdir(parents=True)
    rows_by_wall = parallel_map(lambda wall_index: _write_wall_views(directory, wall_index, views), range(walls))
    write_jsonl(directory / "truth.jsonl", [row for rows in rows_by_wall for row in rows])
