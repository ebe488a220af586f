"""One fixed-size row for each picture, stored in pages and loaded lazily."""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from smallobjdb.storage.ids import get_base_id, get_shard_number, to_local_id
from smallobjdb.storage.keyspace import Keyspace, WritableKeyspace, pack_key

ROW = np.dtype(
    [
        ("recording", "<u8"),  # the same for all pictures of one recording; 0 for a photo
        ("channel", "<u8"),  # `hash_name` of the channel; 0 where unknown
        ("time", "<f8"),  # Unix time of its first appearance; NaN if unknown
        ("start", "<f8"),  # its span, in seconds from the start of the recording; NaN for a photo
        ("end", "<f8"),
        ("source", "<u4"),  # local id
        ("width", "<u4"),  # as displayed
        ("height", "<u4"),
        ("zoom", "<f4"),  # working pixels to one displayed pixel
        ("stored", "<u4"),  # in the first row of a run, how many of its features the inverted file holds; else 0
        ("features", "<u2"),  # number of features detected in this picture, indexed or not
        ("offset", "u1"),  # index in its run, so the run's id is the picture's id minus this
        ("alive", "?"),  # false once removed
    ]
)
PAGE_ROWS = 1023  # with its checksum, a page then just fills 64 kB

Rows = NDArray[np.void]


def hash_name(*parts: object) -> int:
    """Hash a name to a nonzero code that is the same in every store."""
    return xxhash.xxh3_64_intdigest("\0".join(map(str, parts)).encode("utf-8", "surrogateescape")) or 1


def compute_durations(rows: Rows) -> NDArray[np.float64]:
    """Return the duration of each picture's span in seconds: 0 for a photo."""
    return np.nan_to_num(rows["end"] - rows["start"])


def read_pages(keys: Keyspace, pages: list[int]) -> list[Rows]:
    return [keys.read_array("pictures", pack_key(page), ROW).copy() for page in pages]


def write_rows(keys: WritableKeyspace, ids: NDArray[np.int64], rows: Rows) -> None:
    """Replace rows, or add them at the end."""
    for page in np.unique(ids // PAGE_ROWS).tolist():
        mask = ids // PAGE_ROWS == page
        old_rows = np.frombuffer(keys.get_value("pictures", pack_key(page)) or b"", ROW)
        new_rows = np.zeros(max(len(old_rows), int((ids[mask] % PAGE_ROWS).max()) + 1), ROW)
        new_rows[: len(old_rows)] = old_rows
        new_rows[ids[mask] % PAGE_ROWS] = rows[mask]
        keys.put("pictures", pack_key(page), new_rows)


class PagedRows:
    """The rows of one store, by local id."""

    def __init__(self, length: int, live_count: int, fetch_pages: Callable[[list[int]], list[Rows]]) -> None:
        self.length, self.live_count = length, live_count
        self._fetch_pages = fetch_pages
        self._rows = np.zeros(length, ROW)  # memory is taken only where a page is read into it
        self._is_page_loaded = np.zeros(-(-length // PAGE_ROWS), bool)
        self._is_complete = False
        self._lock = threading.Lock()

    def get_rows(self, ids: Any) -> Any:
        if not self._is_complete:
            pages = np.atleast_1d(ids) // PAGE_ROWS
            self._load_pages(pages[~self._is_page_loaded[pages]])
        return self._rows[ids] if isinstance(ids, int) else self._rows.take(ids)  # which is many times as fast

    def load_all(self) -> Rows:
        if not self._is_complete:
            self._load_pages(np.flatnonzero(~self._is_page_loaded))
        return self._rows

    def _load_pages(self, pages: NDArray[np.int64]) -> None:
        if not len(pages):
            return
        with self._lock:
            missing_pages = np.unique(pages[~self._is_page_loaded[pages]]).tolist()
            for start in range(0, len(missing_pages), 256):
                page_batch = missing_pages[start : start + 256]
                for page, rows in zip(page_batch, self._fetch_pages(page_batch), strict=True):
                    self._rows[page * PAGE_ROWS : (page + 1) * PAGE_ROWS] = rows
                    self._is_page_loaded[page] = True
            self._is_complete = bool(self._is_page_loaded.all())


class PictureTable:
    """The rows of any number of shards, by full id. `pictures[ids]["time"]` reads a column."""

    def __init__(self, shards: Mapping[int, PagedRows]) -> None:
        self._shards = shards

    def __len__(self) -> int:
        return sum(rows.live_count for rows in self._shards.values())

    @functools.cached_property
    def ids(self) -> NDArray[np.int64]:
        """The ids of all live pictures, in ascending order."""
        shards = sorted(self._shards.items())
        return np.concatenate([np.flatnonzero(rows.load_all()["alive"]) + get_base_id(shard) for shard, rows in shards])

    def __getitem__(self, ids: ArrayLike) -> Any:
        """Return a row, or an array of rows. The ids must have been allocated, but may have been removed."""
        if isinstance(ids, (int, np.integer)):
            return self._shards[get_shard_number(int(ids))].get_rows(to_local_id(int(ids)))
        full_ids = np.asarray(ids, np.int64)
        if len(self._shards) == 1:
            return next(iter(self._shards.values())).get_rows(to_local_id(full_ids))
        result_rows = np.zeros(full_ids.shape, ROW)
        for shard, rows in self._shards.items():
            mask = get_shard_number(full_ids) == shard
            result_rows[mask] = rows.get_rows(to_local_id(full_ids[mask]))
        return result_rows

    def get_live_mask(self, ids: ArrayLike) -> NDArray[np.bool_]:
        """Return a mask of the `ids` that are live pictures. Any integer is accepted."""
        full_ids = np.asarray(ids, np.int64)
        alive = np.zeros(full_ids.shape, bool)
        for shard, rows in self._shards.items():
            mask = (get_shard_number(full_ids) == shard) & (to_local_id(full_ids) < rows.length)
            alive[mask] = rows.get_rows(to_local_id(full_ids[mask]))["alive"]
        return alive
