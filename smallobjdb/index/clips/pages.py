"""Storage of frame samples, in pages of consecutive pictures.

Only the samples that are keyframes can be recomputed, so these pages are primary data and not a derived index.
"""

import zlib
from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from smallobjdb.index.clips.samples import FrameSamples
from smallobjdb.index.clips.spectra import COLUMNS, ROWS
from smallobjdb.index.clips.table import TICKS
from smallobjdb.index.clips.viewports import MAX_VIEWPORTS
from smallobjdb.storage.keyspace import Keyspace, WritableKeyspace, pack_key

SAMPLES_SPACE = "clips.looks"
PAGE_PICTURES = 64  # About a minute of moving footage, so that LMDB's rounding to 4 kB wastes little.

_PICTURE = np.dtype([("id", "<u4"), ("looks", "<u4"), ("coarseness", "u1"), ("viewports", "u1", (MAX_VIEWPORTS, 4))])


def read_page(keys: Keyspace, page: int) -> dict[int, FrameSamples]:
    """Return the samples of each picture in `page` that has any, by ascending local id."""
    value = keys.get_value(SAMPLES_SPACE, pack_key(page))
    if value is None:
        return {}
    data = zlib.decompress(value)
    pictures = np.frombuffer(data, _PICTURE, data[0], 1)
    ticks = np.frombuffer(data, "<u2", int(pictures["looks"].sum()), 1 + pictures.nbytes)
    low, high = np.frombuffer(data, np.uint8, offset=1 + pictures.nbytes + ticks.nbytes).reshape(2, ROWS * COLUMNS, -1)
    zigzag = low | high.astype(np.int16) << 8
    changes = np.ascontiguousarray(((zigzag >> 1) ^ -(zigzag & 1)).T).reshape(-1, ROWS, COLUMNS)
    offsets, samples_by_picture, first, previous = ticks / np.float32(TICKS), {}, 0, None
    for (picture, count, coarseness, _), viewports in zip(pictures.tolist(), pictures["viewports"], strict=True):
        levels = changes[first : first + count]
        levels[0] += _predict_levels(previous, coarseness)
        for index in range(1, count):
            levels[index] += levels[index - 1]
        previous = samples_by_picture[picture] = FrameSamples(
            offsets[first : first + count], levels, coarseness, viewports.copy()
        )
        first += count
    return samples_by_picture


def _predict_levels(previous: FrameSamples | None, coarseness: int) -> NDArray[np.int16]:
    """Return the last sample of the `previous` picture, requantised to `coarseness`."""
    if previous is None:
        return np.zeros((ROWS, COLUMNS), np.int16)
    return ((previous.levels[-1].astype(np.int32) * previous.coarseness + coarseness // 2) // coarseness).astype(
        np.int16
    )


def _write_page(keys: WritableKeyspace, page: int, samples_by_picture: Mapping[int, FrameSamples]) -> None:
    """Store each coefficient delta-coded over the samples, with all low bytes before the high bytes."""
    if not samples_by_picture:
        keys.delete(SAMPLES_SPACE, pack_key(page))
        return
    ordered = sorted(samples_by_picture.items())
    pictures = np.array(
        [(picture, len(samples.offsets), samples.coarseness, samples.viewports) for picture, samples in ordered],
        _PICTURE,
    )
    ticks = np.rint(np.concatenate([samples.offsets for _, samples in ordered]) * TICKS).clip(0, 0xFFFF).astype("<u2")
    sample_list = [samples for _, samples in ordered]
    predictions = (
        part
        for last, samples in zip([None, *sample_list], sample_list, strict=False)
        for part in (_predict_levels(last, samples.coarseness)[None], samples.levels[:-1])
    )
    changes = (
        (np.concatenate([samples.levels for samples in sample_list]) - np.concatenate(list(predictions)))
        .reshape(len(ticks), -1)
        .T
    )
    zigzag = (changes << 1) ^ (changes >> 15)
    compressor = zlib.compressobj(strategy=zlib.Z_RLE, memLevel=6)
    parts = pictures, ticks, zigzag.astype(np.uint8), (zigzag >> 8).astype(np.uint8)
    data = b"".join([bytes([len(pictures)]), *(part.tobytes() for part in parts)])
    keys.put(SAMPLES_SPACE, pack_key(page), compressor.compress(data), compressor.flush())


def write_samples(keys: WritableKeyspace, updates: Mapping[int, FrameSamples | None]) -> dict[int, FrameSamples]:
    """Store `updates`, in which None deletes a picture's samples, and return the samples that were replaced."""
    replaced = {}
    for page, pictures in groupby(sorted(updates), lambda picture: picture // PAGE_PICTURES):
        samples_by_picture = read_page(keys, page)
        for picture in pictures:
            if picture in samples_by_picture:
                replaced[picture] = samples_by_picture.pop(picture)
            if new := updates[picture]:
                samples_by_picture[picture] = new
        _write_page(keys, page, samples_by_picture)
    return replaced


def trim_samples(keys: WritableKeyspace, picture: int, head_seconds: float, seconds: float) -> None:
    """Trim the samples of `picture`, whose span has lost `head_seconds` at its start and now lasts `seconds`."""
    if old := read_page(keys, picture // PAGE_PICTURES).get(picture):
        offsets = old.offsets - np.float32(head_seconds)
        is_in_range = (offsets >= 0) & (offsets < seconds)
        write_samples(
            keys,
            {
                picture: replace(old, offsets=offsets[is_in_range], levels=old.levels[is_in_range])
                if is_in_range.any()
                else None
            },
        )
