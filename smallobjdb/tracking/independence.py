"""Temporal independence: an object that stays on screen counts as one occurrence."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smallobjdb.storage.pictures import Rows

EXCLUSION_SECONDS = 20.0  # Pictures of one recording closer than this are not independent.


def compute_exclusion_mask(rows: Rows, first: Any, last: Any = None) -> NDArray[np.bool_]:
    """Which rows lie in the exclusion window around the row `first`, or around those from `first` to `last`."""
    end = (first if last is None else last)["end"]
    is_near = (rows["end"] > first["start"] - EXCLUSION_SECONDS) & (rows["start"] < end + EXCLUSION_SECONDS)
    return np.asarray(is_near & (rows["recording"] == first["recording"]))


def select_independent(rows: Rows, scenes: NDArray[np.integer], pictures: NDArray[np.int64]) -> NDArray[np.int64]:
    """The indices of a set of instances of which no two share a scene or an exclusion window."""
    order = np.lexsort((pictures, rows["start"], rows["recording"]))
    columns = zip(*(column[order].tolist() for column in (rows["recording"], rows["start"], scenes)), strict=True)
    selected, visited_scenes, latest = [], set(), (0, -math.inf)
    for index, (recording, start, scene) in zip(order.tolist(), columns, strict=True):
        if scene not in visited_scenes and not (
            recording and recording == latest[0] and start < latest[1] + EXCLUSION_SECONDS
        ):
            selected.append(index)
            latest = recording, start
        visited_scenes.add(scene)
    return np.array(selected, np.int64)


def label_windows(rows: Rows) -> NDArray[np.int64]:
    """Label each frame by its recording and its fixed interval of EXCLUSION_SECONDS. Undefined for photos."""
    return rows["recording"].view(np.int64) + (np.nan_to_num(rows["start"]) // EXCLUSION_SECONDS).astype(np.int64)


def count_possible_occurrences(rows: Rows) -> int:
    """Return the maximum number of independent occurrences: one per photo and one per exclusion window."""
    is_frame = rows["alive"] & (rows["recording"] != 0)
    return int(rows["alive"].sum() - is_frame.sum()) + len(np.unique(label_windows(rows)[is_frame]))
