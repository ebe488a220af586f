"""Tells slides from freezes across files and batches of frames, each of which ingest judges on its own."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_SIGNATURE_NOISE_LEVELS = 4  # A signature's cell averages thousands of pixels, so coding noise moves it less.


class ChannelGap(NamedTuple):
    start: float
    """Seconds since the epoch."""
    end: float
    kind: str
    recording: int
    signature: bytes


def drop_slides(gaps: list[ChannelGap], picture_spans: NDArray[np.float64]) -> list[ChannelGap]:
    """Return one channel's gaps, without the frozen ones that `media.gaps.DeadAir` would take for slides in one pass.

    `picture_spans` is (n, 2): the start and end of each picture. A long picture that is in no gap is a known slide.
    """
    frozen_gaps = sorted(gap for gap in gaps if gap.signature)
    if not frozen_gaps:
        return gaps
    from smallobjdb.media.gaps import MAX_SLIDE_SECONDS, MAX_TRANSITION_SECONDS, MIN_DEAD_AIR_SECONDS

    stills: list[list[ChannelGap]] = []
    for gap in frozen_gaps:
        if stills and gap.start - stills[-1][-1].end <= MAX_TRANSITION_SECONDS and _is_same_still(stills[-1][-1], gap):
            stills[-1].append(gap)
        else:
            stills.append([gap])
    still_spans = np.array([(still[0].start, max(gap.end for gap in still)) for still in stills])
    gap_spans = np.array(sorted((gap.start, gap.end) for gap in gaps))
    long_spans = picture_spans[np.diff(picture_spans)[:, 0] >= MIN_DEAD_AIR_SECONDS]
    gap_ends = np.r_[-np.inf, np.maximum.accumulate(gap_spans[:, 1])]
    is_in_gap = gap_ends[np.searchsorted(gap_spans[:, 0], long_spans[:, 1] - 1)] > long_spans[:, 0] + 1
    starts, ends = np.sort(np.r_[still_spans, long_spans[~is_in_gap]], axis=0).T

    def has_nearby(times: NDArray[np.float64], time: float) -> bool:
        return bool(np.ptp(np.searchsorted(times, [time - MAX_TRANSITION_SECONDS, time + MAX_TRANSITION_SECONDS])))

    slide_gaps = {
        gap
        for still, (start, end) in zip(stills, still_spans.tolist(), strict=True)
        if end - start <= MAX_SLIDE_SECONDS and (has_nearby(ends, start) or has_nearby(starts, end))
        for gap in still
    }
    return [gap for gap in gaps if gap not in slide_gaps]


def _is_same_still(first: ChannelGap, second: ChannelGap) -> bool:
    before, after = (np.frombuffer(gap.signature, np.uint8).astype(np.int16) for gap in (first, second))
    return bool(np.abs(before - after).max() <= MAX_SIGNATURE_NOISE_LEVELS)
