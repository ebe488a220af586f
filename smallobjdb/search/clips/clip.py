"""Clips: the samples and keyframes of a query video."""

import functools
import io
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from smallobjdb.errors import UnreadableError, UsageError
from smallobjdb.index.clips.samples import detect_viewports
from smallobjdb.index.clips.sequences import FrameSequence, Times, read_sequence
from smallobjdb.index.clips.signatures import MIN_CONTRAST, compute_signatures
from smallobjdb.index.clips.spectra import compute_spectra
from smallobjdb.index.clips.timelines import get_file_offset
from smallobjdb.index.clips.viewports import FULL_FRAME, select_bar_viewports
from smallobjdb.media.file_access import open_file
from smallobjdb.media.file_types import VIDEO_FILE_TYPES, detect_file_type
from smallobjdb.media.keyframes import Thumbnail
from smallobjdb.media.stills import Still, resize_antialiased
from smallobjdb.pixels.decoding import read_grey
from smallobjdb.storage.snapshot import Snapshot
from smallobjdb.storage.sources import find_sources_at_path

MIN_SECONDS, MAX_SECONDS = 1, 600
_SAMPLE_INTERVAL_SECONDS = (
    0.08  # Three times a recording's sample rate, so that each stored sample has a close query sample.
)
_MAX_KEYFRAMES = 8
_KEYFRAME_PIXELS = 384 * 216


@dataclass(frozen=True)
class Clip:
    footage: FrameSequence
    """In the times of its source file."""
    keyframe_times: Times
    keyframes: NDArray[np.uint8]
    """(n, height, width): grey frames for MiniBOF and for pixel verification."""

    @property
    def seconds(self) -> float:
        return self.footage.end - self.footage.start

    def to_bytes(self) -> bytes:
        footage, file = self.footage, io.BytesIO()
        arrays = footage.times, footage.spectra.astype(np.float16), footage.viewports, [footage.start, footage.end]
        np.savez_compressed(file, *arrays, self.keyframe_times, self.keyframes)
        return file.getvalue()

    @staticmethod
    def from_bytes(data: bytes) -> Clip:
        times, spectra, viewports, span, keyframe_times, keyframes = np.load(io.BytesIO(data)).values()
        footage = FrameSequence(times, spectra.astype(np.float32), viewports, np.full(len(times), -1), *span.tolist())
        return Clip(footage, keyframe_times, keyframes)


def read_clip(path: Path, start: float | None = None, end: float | None = None) -> Clip:
    """Decode the video at `path`, or its part from `start` to `end` seconds."""
    first, last = _validate_range(start, end)
    try:
        with open_file(path) as file:
            kind = detect_file_type(file)
        if kind not in VIDEO_FILE_TYPES:
            raise UsageError(f"{path} is not a video; to search for a picture, use `similar` or `query`.")
        times, cells, keyframes = _decode_samples(path, first, last)
    except UnreadableError as error:
        raise UnreadableError(f"{path} cannot be read: {error}.") from None
    if not times:
        raise UsageError(f"{path} has no frame at or after start={first:g} seconds.")
    last = min(last, times[-1] + (float(np.median(np.diff(times))) if len(times) > 1 else 0))
    first = first if times[0] - first < 2 * _SAMPLE_INTERVAL_SECONDS else times[0]
    footage = FrameSequence(
        np.array(times), compute_spectra(cells), _find_bar_viewports(cells), np.full(len(times), -1), first, last
    )
    return _make_clip(path, footage, {time: still(_KEYFRAME_PIXELS).grey for time, still in keyframes})


def read_stored_clip(snapshot: Snapshot, path: Path, start: float | None, end: float | None) -> Clip | None:
    """Build a clip from the stored samples of the video ingested from `path`, or return None if there is none."""
    videos = [
        source for source in find_sources_at_path(snapshot, str(path)) if source.kind == "video" and not source.removed
    ]
    if not videos:
        return None
    (first, last), pictures = _validate_range(start, end), videos[-1].list_picture_ids()
    pictures = pictures[snapshot.rows.get_rows(pictures)["end"] > first]
    footage = None
    if len(pictures):
        offset = get_file_offset(snapshot, int(pictures[0]))
        last = min(last, first + MAX_SECONDS + 1, float(snapshot.rows.get_rows(pictures)["end"].max()))
        footage = read_sequence(snapshot, int(pictures[0]), first + offset, last + offset).transform_times(1, -offset)
    if not (footage and len(footage.times)):
        raise UsageError(f"The store has no frame of {path} at or after start={first:g} seconds.")
    _check_length(path, footage.end - footage.start)
    keyframe_ids = np.unique(footage.pictures[np.linspace(0, len(footage.times) - 1, _MAX_KEYFRAMES).astype(np.int64)])
    starts = snapshot.rows.get_rows(keyframe_ids - snapshot.base)["start"].tolist()
    greys = (
        {}
        if snapshot.settings.scenes_only
        else dict(zip(starts, map(functools.partial(read_grey, snapshot), keyframe_ids.tolist()), strict=True))
    )
    return _make_clip(path, replace(footage, viewports=select_bar_viewports(footage.viewports)), greys)


def _validate_range(start: float | None, end: float | None) -> tuple[float, float]:
    first, last = start or 0.0, math.inf if end is None else end
    if not 0 <= first < last:
        raise UsageError(f"The clip range must satisfy 0 <= start < end, got start={first:g} and end={last:g}.")
    return first, last


def _check_length(path: Path, seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise UsageError(
            f"The clip {path} is over {MAX_SECONDS // 60} minutes long; choose a part with --from and --to."
        )


def _make_clip(path: Path, footage: FrameSequence, keyframes: dict[float, NDArray[np.uint8]]) -> Clip:
    if (seconds := footage.end - footage.start) < MIN_SECONDS - _SAMPLE_INTERVAL_SECONDS:
        raise UsageError(f"The clip {path} lasts {seconds:.1f} seconds, and the minimum is {MIN_SECONDS}.")
    if (np.linalg.norm(compute_signatures(footage.spectra, FULL_FRAME), axis=1) < MIN_CONTRAST).all():
        raise UsageError(f"The clip {path} is black or blank throughout, so there is nothing to search for.")
    greys = list(keyframes.values())
    return Clip(
        footage, np.array(list(keyframes)), np.array([resize_antialiased(grey, greys[0].shape[::-1]) for grey in greys])
    )


def _decode_samples(
    path: Path, start: float, end: float
) -> tuple[list[float], list[Thumbnail], list[tuple[float, Callable[[int], Still]]]]:
    """Decode samples and keyframes. The duration is unknown, so every other keyframe is dropped at `_MAX_KEYFRAMES`."""
    from smallobjdb.media.video import iter_thumbnails

    times: list[float] = []
    cells, keyframes, stride = [], [], 4
    for time, thumbnail, still in iter_thumbnails(path, start, end, _SAMPLE_INTERVAL_SECONDS):
        _check_length(path, time - times[0] if times else 0)
        if len(times) % stride == 0:
            keyframes.append((time, still))
        if len(keyframes) > _MAX_KEYFRAMES:
            keyframes, stride = keyframes[::2], 2 * stride
        times.append(time)
        cells.append(thumbnail)
    return times, cells, keyframes


def _find_bar_viewports(cells: list[Thumbnail]) -> NDArray[np.uint8]:
    """Return the letterbox or pillarbox viewports of each sample."""
    samples_per_second = round(1 / _SAMPLE_INTERVAL_SECONDS)
    viewports = np.array(
        [
            detect_viewports(cells[index : index + samples_per_second : 3])
            for index in range(0, len(cells), samples_per_second)
        ]
    )
    return select_bar_viewports(viewports).repeat(samples_per_second, axis=0)[: len(cells)]
