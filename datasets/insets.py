"""Synthetic frames in which several channels show the same emblem, sign or inset at random positions."""

from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np

from datasets.screens import LabelledFrame, Pixels, write_channels
from datasets.signs import render_sign
from smallobjdb.demos.synthetic import paste, render_emblem, render_landscape

SIZE = 480, 320
_FIRST_DESIGN_SEED = 3000  # Other data sets and the tests use lower seeds.


def _render_artwork(design_seed: int, rng: np.random.Generator) -> Pixels:
    if design_seed % 4 == 0:
        return np.asarray(cv2.cvtColor(render_landscape(design_seed, 320, 240), cv2.COLOR_RGB2RGBA), np.uint8)
    return render_sign(design_seed, rng) if design_seed % 4 == 1 else render_emblem(design_seed, 240)


def write_insets(directory: Path, object_count: int = 80) -> None:
    """Each object occurs three to eight times, on one to three channels."""
    rng, channels = np.random.default_rng(0), defaultdict[str, list[LabelledFrame]](list)
    for design_seed in range(_FIRST_DESIGN_SEED, _FIRST_DESIGN_SEED + object_count):
        artwork, channel_count = _render_artwork(design_seed, rng), int(rng.integers(1, 4))
        for occurrence in range(rng.integers(3, 9)):
            frame, width = (
                LabelledFrame(render_landscape(100 * design_seed + occurrence, *SIZE).copy()),
                rng.uniform(55, 140),
            )
            centre, angle = rng.uniform(90, np.subtract(SIZE, 90)), rng.normal(0, 3 * (design_seed % 3))
            frame.add_truth(
                "thing", paste(frame.pixels, artwork, tuple(centre), width, angle=angle), f"inset {design_seed}"
            )
            channels[f"channel {(design_seed + occurrence % channel_count) % 6}"].append(frame)
    write_channels(directory, channels)
