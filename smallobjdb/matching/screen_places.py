"""Places on the screen where a channel keeps showing a thing, as it does its logo."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from smallobjdb import boxes
from smallobjdb.matching.edge_fields import Doubles
from smallobjdb.matching.evidence import Candidates
from smallobjdb.matching.grid import SamplingGrid
from smallobjdb.storage.pictures import Rows

MIN_STATIC_IOU = 0.75  # of two boxes in different frames that are one place on the screen
MIN_FRAMES, MIN_APPEARANCES = 4, 2  # with a hit at one place, for it to be a usual place
CELLS = 4  # to a box's side, and to a factor of e in its size, when boxes are first counted by rounding


class ScreenPlace(NamedTuple):
    screen: NDArray[np.uint64]
    warp: Doubles
    log_odds: float
    """Of the best hit there."""


def screens(rows: Rows) -> NDArray[np.uint64]:
    """(n, 3) what frames must share for a place on the screen to mean the same in them: a channel, and a size."""
    owners = np.where(rows["channel"] != 0, rows["channel"], rows["recording"])
    return np.column_stack([owners, rows["width"], rows["height"]]).astype(np.uint64)


def usual_places(grid: SamplingGrid, hits: Candidates, rows: Rows) -> list[ScreenPlace]:
    """The places that hold several hits, at different times, of which some have not been tracked."""
    order = np.argsort(-hits["log_odds"], kind="stable")
    hits, rows = hits[order], rows[order]
    own, found = screens(rows), grid.compute_boxes(hits["warp"])
    centres = (found[:, :2] + found[:, 2:] / 2) / np.median(found[:, 2:], axis=0)
    cells = np.rint(CELLS * np.column_stack([centres, np.log(found[:, 2:] + 1)])).astype(np.int64)
    keys = np.column_stack([own.view(np.int64), cells])
    _, firsts, counts = np.unique(keys, axis=0, return_index=True, return_counts=True)
    places, free = [], np.ones(len(hits), bool)
    for first in firsts[np.argsort(-counts, kind="stable")][: np.count_nonzero(counts > 1)].tolist():
        crowd = free & (own == own[first]).all(axis=1) & (boxes.compute_ious(found[first], found) > MIN_STATIC_IOU)
        pictures, free = np.unique(hits["picture"][crowd]), free & ~crowd
        appearances = 1 + np.count_nonzero(np.diff(pictures) > 1) if rows["recording"][first] else len(pictures)
        if len(pictures) >= MIN_FRAMES and appearances >= MIN_APPEARANCES and not hits["is_tracked"][crowd].all():
            places.append(ScreenPlace(own[first], hits["warp"][first], float(hits["log_odds"][first])))
    return places
