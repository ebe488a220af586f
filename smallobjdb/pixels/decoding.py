"""Decoding of stored pixels, through one process-wide cache.

The cache key is the hash of the encoded bytes, so entries outlive snapshots and are never stale.
"""

import os
import sys
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from smallobjdb.cache import LruCache
from smallobjdb.errors import DamagedError, Error
from smallobjdb.media import jpeg_codec
from smallobjdb.pixels.runs import GROUP_LENGTH, GROUP_SPACE, PREVIEW_SPACE
from smallobjdb.storage.ids import to_local_id
from smallobjdb.storage.keyspace import pack_key
from smallobjdb.storage.snapshot import Snapshot, Transaction

if TYPE_CHECKING:
    from smallobjdb.media.frame_groups import FramePlanes

type Pixels = NDArray[np.uint8]

MAX_CACHE_BYTES = 640 << 20  # about 2,000 frames of 640 by 360
_MAX_CACHED_LOOKUPS = 8192  # per snapshot; a hit saves a checksum and a hash of the encoded bytes


def read_preview(snapshot: Snapshot, picture: int) -> bytes:
    """Return a picture's stored pixels as a JPEG."""
    return _find_pixels(snapshot, picture).to_jpeg()


def read_grey(snapshot: Snapshot, picture: int) -> Pixels:
    """Return a picture's luma, (height, width). The array is cached and read-only."""
    return _find_pixels(snapshot, picture).decode_luma()


def read_rgb(snapshot: Snapshot, picture: int) -> Pixels:
    """Return a picture's colours, (height, width, 3)."""
    return _find_pixels(snapshot, picture).decode_colours()


def read_half_rgb(snapshot: Snapshot, picture: int) -> Pixels:
    """Return a picture's colours at half the width and height. The array is cached and read-only."""
    return _find_pixels(snapshot, picture).decode_half_colours()


def compute_cached(compute: Callable[[Pixels], NDArray[Any]], pixels: Pixels) -> NDArray[Any]:
    """Return `compute(pixels)` through the pixel cache. The result is read-only."""
    pixels = np.ascontiguousarray(pixels)
    return _decode_cached(compute, pixels, (pixels.shape, xxhash.xxh3_128_intdigest(pixels.data)))


def _list_arrays(value: NDArray[Any] | list[FramePlanes]) -> list[NDArray[Any]]:
    return [value] if isinstance(value, np.ndarray) else [a for frame in value for a in (frame.grey, frame.chroma)]


_cache = LruCache(MAX_CACHE_BYTES, lambda value: sum(array.nbytes for array in _list_arrays(value)))
if sys.platform != "win32":  # Another thread may hold a lock of the cache when the process forks.
    os.register_at_fork(after_in_child=_cache.reset)


def _decode_cached[T: NDArray[Any] | list[FramePlanes]](
    decode: Callable[[Any], T], encoded: Any, digest: Hashable
) -> T:
    def decode_read_only() -> T:
        value = decode(encoded)
        for array in _list_arrays(value):
            array.flags.writeable = False
        return value

    return _cache.get_or_compute((decode, digest), decode_read_only)


def _find_pixels(snapshot: Snapshot, picture: int) -> _EncodedPixels:
    if isinstance(snapshot, Transaction):  # Any write invalidates the memory views.
        return _EncodedPixels(snapshot, int(picture))
    lookups = snapshot.cache.get_or_compute("pixel lookups", lambda: LruCache(_MAX_CACHED_LOOKUPS))
    return lookups.get_or_compute(picture, lambda: _EncodedPixels(snapshot, int(picture)))


class _EncodedPixels:
    """One picture's JPEG or its frame of an H.264 group. Valid until the transaction ends or writes."""

    def __init__(self, snapshot: Snapshot, picture: int) -> None:
        self._index_in_group = int(snapshot.require_live_row(picture)["offset"]) % GROUP_LENGTH
        if snapshot.settings.scenes_only:
            raise Error(f"{snapshot.path} was created with --scenes-only, so it stores no previews.")
        self._snapshot, self._local_id = snapshot, to_local_id(picture)
        jpeg = snapshot.get_value(PREVIEW_SPACE, pack_key(self._local_id))
        encoded = (
            snapshot.get_value(GROUP_SPACE, pack_key(self._local_id - self._index_in_group)) if jpeg is None else jpeg
        )
        if encoded is None:
            raise self._make_missing_error()
        self._is_jpeg, self._encoded, self._digest = jpeg is not None, encoded, xxhash.xxh3_128_intdigest(encoded)

    def _make_missing_error(self) -> DamagedError:
        return self._snapshot.make_damaged_error(f"the pixels of picture {self._local_id} are missing")

    def _decode_planes(self) -> FramePlanes:
        frames = _decode_cached(_decode_group, self._encoded, self._digest)
        if self._index_in_group >= len(frames):
            raise self._make_missing_error()
        return frames[self._index_in_group]

    def decode_luma(self) -> Pixels:
        if self._is_jpeg:
            return _decode_cached(jpeg_codec.decode_grey, self._encoded, self._digest)
        return self._decode_planes().grey

    def decode_colours(self) -> Pixels:
        return jpeg_codec.decode_rgb(self._encoded) if self._is_jpeg else self._decode_planes().to_rgb()

    def decode_half_colours(self) -> Pixels:
        if self._is_jpeg:
            return _decode_cached(jpeg_codec.decode_half_rgb, self._encoded, self._digest)
        return _decode_cached(_EncodedPixels._convert_half_frame, self, (self._digest, self._index_in_group))

    def _convert_half_frame(self) -> Pixels:
        return self._decode_planes().to_half_rgb()

    def to_jpeg(self) -> bytes:
        if self._is_jpeg:
            return bytes(self._encoded)
        return jpeg_codec.encode_preview(self.decode_colours(), jpeg_codec.RECODED_QUALITY)


def _decode_group(group: memoryview) -> list[FramePlanes]:
    from smallobjdb.media.frame_groups import decode_group  # PyAV is slow to import, and photos do not need it.

    return decode_group(group)
