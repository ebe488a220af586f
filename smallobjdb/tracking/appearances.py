"""Appearances: runs of instances in consecutive pictures of a recording."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray

from smallobjdb.boxes import Box, compute_centre
from smallobjdb.storage.pictures import Rows

MAX_GAP_SECONDS = 2e-3  # Spans this close are contiguous, since times have millisecond precision.
MAX_FILE_GAP_SECONDS = 0.25  # At a file boundary, where the audio often ends some frames after the video.


def is_contiguous(earlier: Rows, later: Rows, max_gap: ArrayLike = MAX_GAP_SECONDS) -> NDArray[np.bool_]:
    """Whether each later picture comes straight after the earlier one in a recording."""
    is_same_recording = (earlier["recording"] == later["recording"]) & (earlier["recording"] != 0)
    return np.asarray(is_same_recording & (np.abs(later["start"] - earlier["end"]) < np.asarray(max_gap)))


def label_appearances(rows: Rows) -> NDArray[np.int64]:
    """Label distinct pictures, sorted by id, from 1 up. Contiguous frames share a label."""
    return np.cumsum(np.concatenate([[True], ~is_contiguous(rows[:-1], rows[1:])])[: len(rows)])


def group_appearances(
    pictures: ArrayLike, rows: Rows, boxes: Sequence[Box] | None = None, file_codes: NDArray[np.uint64] | None = None
) -> list[list[int]]:
    """The indices of each appearance's instances in the order of time. Appearances come by their least index.

    Where a picture holds several instances, each continues the nearest one of the picture before. If `rows` are
    timeline rows, `file_codes` is the recording code of each one's file.
    """
    ids = np.asarray(pictures, np.int64)
    order = np.lexsort((ids, rows["start"], rows["recording"]))
    files = (rows["recording"] if file_codes is None else file_codes)[order]
    max_gaps = np.where(files[:-1] == files[1:], MAX_GAP_SECONDS, MAX_FILE_GAP_SECONDS)
    is_continuation = [False, *is_contiguous(rows[order[:-1]], rows[order[1:]], max_gaps).tolist()]
    boundaries = [0, *(np.flatnonzero(np.diff(ids[order])) + 1).tolist(), len(ids)]
    indices = order.tolist()
    appearances: list[list[int]] = []
    active_tracks: list[list[int]] = []
    for first, end in pairwise(boundaries):
        unassigned = indices[first:end]
        previous_tracks, active_tracks = active_tracks if is_continuation[first] else [], []
        pairs = [
            (_compute_centre_distance(boxes, span[-1], index), n, index)
            for n, span in enumerate(previous_tracks)
            for index in unassigned
        ]
        continued = set()
        for _, number, index in sorted(pairs):
            if number not in continued and index in unassigned:
                continued.add(number)
                unassigned.remove(index)
                previous_tracks[number].append(index)
                active_tracks.append(previous_tracks[number])
        new_tracks = [[index] for index in unassigned]
        appearances += new_tracks
        active_tracks += new_tracks
    return sorted(appearances, key=min)


def _compute_centre_distance(boxes: Sequence[Box] | None, a: int, b: int) -> float:
    return 0.0 if boxes is None else math.dist(compute_centre(boxes[a]), compute_centre(boxes[b]))
