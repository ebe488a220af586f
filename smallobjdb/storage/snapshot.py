"""Read and write transactions on one store."""

import functools
import math
import mmap
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smallobjdb.cache import LruCache
from smallobjdb.errors import NotFoundError
from smallobjdb.storage import sources
from smallobjdb.storage.filters import PictureFilter
from smallobjdb.storage.header import read_header
from smallobjdb.storage.ids import Ids, get_base_id, to_local_id
from smallobjdb.storage.keyspace import Keyspace, WritableKeyspace
from smallobjdb.storage.pictures import PAGE_ROWS, PagedRows, PictureTable, Rows, read_pages, write_rows
from smallobjdb.storage.transactions import CHECKSUM_BYTES, CheckedTransaction

_NODE_BYTES, _PAGE_HEADER = 10, 16  # what LMDB adds to a small value and to a large one


class Snapshot(Keyspace):
    """One store at one commit. Methods take and return full picture ids; keys and rows use local ids."""

    def __init__(self, transaction: CheckedTransaction, path: Path, shard: int) -> None:
        super().__init__(transaction, path)
        self.header = read_header(self)
        self.uuid, self.settings = self.header.uuid, self.header.settings
        self.commit: int = transaction.get_commit_number()
        self.shard, self.base = shard, get_base_id(shard)
        self.cache = LruCache()
        """For values derived from this snapshot. They may hold memory views into the store."""
        self._reset_row_cache()

    def _reset_row_cache(self) -> None:
        self._read_source_cached = functools.lru_cache(64)(functools.partial(sources.read_source, self))
        self.rows = PagedRows(self.header.next_picture, self.header.pictures, self._read_pages)
        self.pictures = PictureTable({self.shard: self.rows})

    def _read_pages(self, pages: list[int]) -> list[Rows]:
        page_rows = read_pages(self, pages)
        for page, rows in zip(pages, page_rows, strict=True):
            if len(rows) != min(PAGE_ROWS, self.rows.length - page * PAGE_ROWS):
                raise self.make_damaged_error(f"page {page} of the pictures has {len(rows)} rows")
        return page_rows

    def has_key(self, space: str, name: bytes) -> bool:
        """Whether a value exists, without reading it."""
        return next(self.iter_keys(space, name), None) == name

    def convert_portable_ids(self, ids: Ids) -> Ids:
        """Convert full ids to their stored form, or back: this store's pictures get their local ids.

        Stored ids thus stay valid when a standalone store becomes a shard, and when a shard is opened alone.
        """
        return ids ^ self.base

    def get_source(self, local_id: int) -> sources.Source:
        """Read a source through a small cache, since a video's record is large and read often."""
        return self._read_source_cached(local_id)

    def require_live_row(self, picture: int) -> Any:
        if not (
            0 <= picture - self.base < self.rows.length and (row := self.rows.get_rows(to_local_id(picture)))["alive"]
        ):
            raise NotFoundError(f"There is no picture {picture} in {self.path}.")
        return row

    def get_filter_mask(self, selection: PictureFilter | None) -> NDArray[np.bool_]:
        """Return a mask, by local id, of the live pictures that pass `selection`. It is cached: do not modify it."""

        def compute() -> NDArray[np.bool_]:
            effective_selection, rows = selection or PictureFilter(), self.rows.load_all()
            mask = effective_selection.match_rows(rows)
            if effective_selection.where:
                mask &= self._match_metadata(effective_selection.where)
            return mask

        return self.cache.get_or_compute(("selected", selection or None), compute)

    def _match_metadata(self, fields: tuple[tuple[str, tuple[str, ...]], ...]) -> NDArray[np.bool_]:
        source_ids, matching_sources = self.rows.load_all()["source"], sources.find_sources_by_metadata(self, fields)
        mask = np.isin(source_ids, matching_sources)
        for unchanged_frame in np.setdiff1d(matching_sources, source_ids).tolist():
            mask[sources.read_source(self, unchanged_frame).list_picture_ids()] = True
        return mask


def _compute_disk_bytes(key_bytes: int, value_bytes: int) -> int:
    """LMDB stores a small value in a leaf beside its key, and a large one in whole overflow pages."""
    size = _NODE_BYTES + key_bytes + value_bytes
    return (
        size if size < mmap.PAGESIZE // 2 else math.ceil((_PAGE_HEADER + value_bytes) / mmap.PAGESIZE) * mmap.PAGESIZE
    )


class Transaction(Snapshot, WritableKeyspace):
    """A snapshot whose changes, including those to the header, are committed atomically."""

    def put(self, space: str, name: bytes, *parts: bytes | memoryview | NDArray[Any]) -> None:
        self._subtract_size(space, name)
        super().put(space, name, *parts)
        length = sum(part.nbytes if isinstance(part, (np.ndarray, memoryview)) else len(part) for part in parts)
        added_bytes = _compute_disk_bytes(len(space) + 1 + len(name), length + CHECKSUM_BYTES)
        self.header.sizes[space] = self.header.sizes.get(space, 0) + added_bytes

    def delete(self, space: str, name: bytes = b"") -> None:
        self._subtract_size(space, name)
        super().delete(space, name)

    def _subtract_size(self, space: str, name: bytes) -> None:
        full_key = f"{space}/".encode() + name
        if (value := self._transaction.get(full_key)) is not None:
            self.header.sizes[space] = self.header.sizes.get(space, 0) - _compute_disk_bytes(len(full_key), len(value))

    def recount_sizes(self) -> None:
        sizes = Counter[str]()
        for full_key, value in self.iter_entries(()):
            sizes[full_key.partition(b"/")[0].decode()] += _compute_disk_bytes(len(full_key), len(value or b""))
        self.header.sizes = dict(sizes)

    def write_rows(self, ids: NDArray[np.int64], rows: Rows) -> None:
        """Replace or append rows by local id, and update the header's counts."""
        old_rows = self.rows.get_rows(ids[ids < self.header.next_picture])
        self.header.pictures += int(rows["alive"].sum()) - int(old_rows["alive"].sum())
        self.header.features += int(rows["stored"].sum()) - int(old_rows["stored"].sum())
        self.header.next_picture = max(self.header.next_picture, int(ids.max(initial=-1)) + 1)
        write_rows(self, ids, rows)
        self.cache.reset()
        self._reset_row_cache()

    def write_source(self, source: sources.Source) -> None:
        self.header.sources += sources.write_source(self, source)
        self.header.next_source = max(self.header.next_source, source.id + 1)
        self._read_source_cached.cache_clear()
        if source.kind == "frame" and not source.removed:
            sources.extend_series(self, source)
