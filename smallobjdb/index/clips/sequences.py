"""Frame sequences: the samples of a clip, or of a gapless part of a recording, in time order."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from smallobjdb.index.clips.pages import PAGE_PICTURES, read_page
from smallobjdb.index.clips.samples import FrameSamples
from smallobjdb.index.clips.signatures import compute_signatures, select_hashed_samples
from smallobjdb.index.clips.spectra import COLUMNS, QUANTISER, ROWS, Floats, Spectra
from smallobjdb.index.clips.timelines import find_adjacent_pictures, read_timeline_rows
from smallobjdb.index.clips.viewports import FULL_FRAME, MAX_VIEWPORTS, Viewport, compute_iou, unpack_viewport
from smallobjdb.storage.filters import PictureFilter
from smallobjdb.storage.snapshot import Snapshot

Times = NDArray[np.float64]
Integers = NDArray[np.int64]

_MAX_SAMPLE_GAP_SECONDS = 1.2  # A sample that is followed by a longer gap is of a static shot.
_STATIC_STEP_SECONDS = 0.5  # Such a sample is duplicated at this interval, so its weight matches its duration.
_CACHED_PAGES = 64
_MIN_BORDER_IOU = 0.85


@dataclass(frozen=True)
class Probes:
    """The hash table queries of one frame sequence."""

    sample_indices: Integers
    """(n,) sample indices."""
    viewports: list[Viewport]
    values: Floats
    """(n, 80) signatures."""


@dataclass(frozen=True)
class FrameSequence:
    times: Times
    spectra: Spectra
    viewports: NDArray[np.uint8]
    """(n, MAX_VIEWPORTS, 4) in stored form."""
    pictures: Integers
    """(n,) the full id of the picture whose span contains each sample, or -1 in a clip."""
    start: float
    end: float
    recording: int = 0
    coarseness: Floats | float = 0
    """(n,) the quantisation scale of each sample, or 0 in a clip."""
    picture_starts: Times = field(default_factory=lambda: np.empty(0))
    """(n,) the start time of each sample's picture. Empty for a clip."""

    def has_border(self, time: float, viewport: Viewport) -> bool:
        """Return whether `viewport` was detected from the edges in the frame at `time`."""
        detected = self.viewports[min(int(np.searchsorted(self.times, time)), len(self.times) - 1)]
        return any(compute_iou(unpack_viewport(other), viewport) > _MIN_BORDER_IOU for other in detected)

    def transform_times(self, scale: float, shift: float) -> FrameSequence:
        """Return a copy with every time t mapped to scale * t + shift."""
        times, picture_starts = scale * self.times + shift, scale * self.picture_starts + shift
        start, end = scale * self.start + shift, scale * self.end + shift
        return replace(self, times=times, picture_starts=picture_starts, start=start, end=end)

    def make_probes(self, min_change: int, crops: Iterable[Viewport] = ()) -> Probes:
        """Return a probe for each sample and viewport whose hash is `min_change` bits from the previous one."""
        groups = {viewport: list(range(len(self.times))) for viewport in (FULL_FRAME, *crops)}
        for sample, slot in np.argwhere(self.viewports[..., 2]).tolist():
            groups.setdefault(unpack_viewport(self.viewports[sample, slot]), []).append(sample)
        parts, viewports = [], []
        for viewport, members in groups.items():
            values = compute_signatures(self.spectra[members], viewport)
            selected = select_hashed_samples(values, min_change)
            parts.append((np.array(members, np.int64)[selected], values[selected]))
            viewports += [viewport] * len(selected)
        return Probes(
            np.concatenate([indices for indices, _ in parts]),
            viewports,
            np.concatenate([part_values for _, part_values in parts]),
        )


def get_selection_mask(snapshot: Snapshot, pictures: Integers, selection: PictureFilter | None) -> NDArray[np.bool_]:
    """Return which of the local ids `pictures` are alive and in `selection`."""
    return snapshot.get_filter_mask(selection)[pictures] if selection else snapshot.rows.get_rows(pictures)["alive"]


def _get_page_reader(snapshot: Snapshot) -> Callable[[int], dict[int, FrameSamples]]:
    return snapshot.cache.get_or_compute(
        "clips.pages", lambda: functools.lru_cache(_CACHED_PAGES)(lambda page: read_page(snapshot, page))
    )


def read_sequence(snapshot: Snapshot, picture: int, start: float, end: float) -> FrameSequence:
    """Return the samples in timeline times [start, end) that have no discontinuity before local id `picture`."""
    ids, pages = find_adjacent_pictures(snapshot, picture, start, end), _get_page_reader(snapshot)
    entries = [
        (picture_id, samples)
        for picture_id in ids.tolist()
        if (samples := pages(picture_id // PAGE_PICTURES).get(picture_id))
    ]
    if not entries:
        empty_arrays = np.empty((0, ROWS, COLUMNS), np.float32), np.empty((0, MAX_VIEWPORTS, 4), np.uint8)
        return FrameSequence(np.empty(0), *empty_arrays, ids[:0], start, start)
    ids = np.array([picture_id for picture_id, _ in entries])
    rows = read_timeline_rows(snapshot, ids)
    picture_indices = np.repeat(np.arange(len(ids)), [len(samples.offsets) for _, samples in entries])
    times = rows["start"][picture_indices] + np.concatenate([samples.offsets for _, samples in entries])
    gaps = np.diff(times, append=rows["end"][-1])
    counts = np.where(gaps > _MAX_SAMPLE_GAP_SECONDS, gaps // _STATIC_STEP_SECONDS, 1).astype(np.int64)
    sample_indices = np.repeat(np.arange(len(times)), counts)
    times = times[sample_indices] + _STATIC_STEP_SECONDS * (
        np.arange(len(sample_indices)) - (counts.cumsum() - counts)[sample_indices]
    )
    is_in_range = (start <= times) & (times < end)
    is_in_range[1:] &= times[1:] > np.maximum.accumulate(times)[:-1]  # Two files of a recording may overlap.
    sample_indices = sample_indices[is_in_range]
    coarseness = np.array([samples.coarseness for _, samples in entries], np.float32)[picture_indices[sample_indices]]
    return FrameSequence(
        times[is_in_range],
        np.concatenate([samples.levels for _, samples in entries])[sample_indices]
        * (QUANTISER * coarseness[:, None, None]),
        np.array([samples.viewports for _, samples in entries])[picture_indices[sample_indices]],
        ids[picture_indices[sample_indices]] + snapshot.base,
        max(start, float(rows["start"][0])),
        min(end, float(rows["end"][-1])),
        int(rows["recording"][0]),
        coarseness,
        rows["start"][picture_indices[sample_indices]],
    )
