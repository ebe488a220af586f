"""Scanning stored frames for a template at a few shapes. A shape is a pose less its position, in coarse steps."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from smallobjdb import boxes
from smallobjdb.boxes import Box
from smallobjdb.matching import scanning
from smallobjdb.matching.edge_fields import Doubles
from smallobjdb.matching.evidence import Candidates
from smallobjdb.matching.grid import approximate_affine
from smallobjdb.matching.scanning import Filter
from smallobjdb.matching.template import Template
from smallobjdb.pixels.decoding import compute_cached, read_grey
from smallobjdb.storage.snapshot import Snapshot

SIZE_STEP, SLOPE_STEP, SHEAR_STEP = 0.14, 0.07, 0.2  # in the log of a length, and in radians
MIN_MERIT = 0.22  # of a peak: see `scanning.peaks`
MAX_PEAKS = 4  # from one scan of one frame
MAX_TRIED_IOU = 0.75  # with a place in the frame that has been tried in vain


class Shape(NamedTuple):
    width: int
    height: int
    slope: int
    shear: int
    inverted: bool

    def scaled(self, steps: int) -> Shape:
        return Shape(self.width + steps, self.height + steps, self.slope, self.shear, self.inverted)

    def matrix(self) -> Doubles:
        """(2, 2) from cells to pixels."""
        along, across = math.exp(self.width * SIZE_STEP), math.exp(self.height * SIZE_STEP)
        slope, lean = self.slope * SLOPE_STEP, self.slope * SLOPE_STEP + self.shear * SHEAR_STEP
        return np.array([[math.cos(slope), -math.sin(lean)], [math.sin(slope), math.cos(lean)]]) * [along, across]


def shapes_of(hits: Candidates) -> list[Shape]:
    (a, b), (c, d) = approximate_affine(hits["warp"])[:, :, :2].transpose(1, 2, 0)
    slope = np.arctan2(c, a)
    shear = ((np.arctan2(-b, d) - slope + np.pi) % (2 * np.pi) - np.pi).clip(-1, 1)
    sizes = np.log([np.hypot(a, c), np.hypot(b, d)]) / SIZE_STEP
    steps = np.rint([*sizes, slope / SLOPE_STEP, shear / SHEAR_STEP]).astype(int).tolist()
    return [Shape(*own) for own in zip(*steps, hits["inverted"].tolist(), strict=True)]


class Peak(NamedTuple):
    merit: float
    picture: int
    warp: Doubles
    box: Box


class FrameScanner:
    """It scans no frame twice for one shape. Threads may scan different frames at once."""

    def __init__(self, snapshot: Snapshot, template: Template) -> None:
        self._snapshot, self._grid = snapshot, template.grid
        self._scanned: dict[int, set[Shape]] = defaultdict(set)
        self._filter = functools.cache(lambda shape, scale: Filter.of(template, shape.matrix() * scale, shape.inverted))
        self.tried: dict[int, list[Box]] = defaultdict(list)
        """The places in each frame that are not to be returned again."""

    def scan(self, picture: int, shapes: Iterable[Shape], window: Box, hits: Sequence[Box]) -> list[Peak]:
        """The best places in a frame whose centres are in the window, and not on one of its hits."""
        if not (new := [shape for shape in shapes if shape not in self._scanned[picture]]):
            return []
        self._scanned[picture].update(new)
        grey, grid = read_grey(self._snapshot, picture), self._grid
        scale = grey.shape[1] / int(self._snapshot.pictures[picture]["width"])
        filters, found = [self._filter(shape, scale) for shape in new], []
        for octave in range(max(each.octave for each in filters) + 1):
            grey = compute_cached(scanning.halved, grey) if octave else grey
            if chosen := [each for each in filters if each.octave == octave]:
                maps = compute_cached(scanning.direction_maps, grey)
                peaks = scanning.peaks(grey, maps, chosen, np.multiply(window, scale), MIN_MERIT).tolist()
                found += [(merit, x / scale, y / scale, chosen[int(number)]) for x, y, merit, number in peaks]
        best, taken = list[Peak](), list(hits)
        for merit, x, y, filter in sorted(found, key=lambda peak: -peak[0]):
            if len(best) < MAX_PEAKS and not any(0 < x - box[0] < box[2] and 0 < y - box[1] < box[3] for box in taken):
                (a, b), (c, d) = (filter.shape / scale).tolist()
                width, height = math.hypot(a * grid.columns, b * grid.rows), math.hypot(c * grid.columns, d * grid.rows)
                taken.append(box := (x - width / 2, y - height / 2, width, height))
                if all(boxes.compute_iou(box, other) < MAX_TRIED_IOU for other in self.tried[picture]):
                    best.append(Peak(merit, picture, np.array([[a, b, x], [c, d, y], [0, 0, 1]]), box))
        return best
