"""LMDB's B-tree pages, read and verified here before LMDB is allowed to follow them.

LMDB trusts its file. One flipped bit in a page can make it crash, loop, or pass over a key in silence. This module
parses the same bytes with ordinary reads, and only the pages that an operation is about to use, so that a command on a
huge store starts at once. The layout is that of LMDB 0.9 on a 64-bit little-endian machine (`mdb.c`).
"""

import math
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

_PAGE_HEADER = struct.Struct("<Q2xHHH")  # page number, kind, and the lower and upper bound of the free space
_OVERFLOW_HEADER = struct.Struct("<Q2xHI")  # page number, kind, page count
_NODE_HEADER = struct.Struct("<IHH")  # The value's size and flags, or together a child's page; the key's size.
_META_RECORD = struct.Struct("<10xH4xII16x48s48sQQ")  # Kind, magic, version, two roots, the last page, and the commit.
_ROOT_RECORD = struct.Struct("<IHHQQQQQ")
_BRANCH, _LEAF, _OVERFLOW, _META_KIND = 1, 2, 4, 8
_MAGIC, _VERSION = 0xBEEFC0DE, 1
_KEY_FLAGS, _INTEGER_KEYS = 0x7E, 0x08
_PAGE_SIZES = (4096, 8192, 16384, 32768)
_MAX_UNWRITTEN_BYTES = 1 << 36  # Free pages at the end of a file may never have been written, but not this many.
_MAX_CACHED_LEAVES = 2048

_MAX_KEY = b"\xff" * 512  # Greater than any key.


class PageError(Exception):
    """The file's structure is not what LMDB would have written."""


class TreeRoot(NamedTuple):
    """Where one of the file's two trees starts, and its counts."""

    page_size: int
    flags: int
    depth: int
    branch_pages: int
    leaf_pages: int
    overflow_pages: int
    entries: int
    page: int

    @property
    def pages(self) -> int:
        return self.branch_pages + self.leaf_pages + self.overflow_pages


class MetaPage(NamedTuple):
    """One commit. The file's first two pages hold the last two."""

    free: TreeRoot
    main: TreeRoot
    last_page: int
    commit: int


@dataclass(frozen=True, slots=True)
class TreePage:
    """A verified page, with keys in [`low`, `high`)."""

    number: int
    low: bytes
    high: bytes
    keys: list[bytes]
    children: list[int]
    """Of a branch."""
    values: list[bytes | tuple[int, int]]
    """Of a leaf: each value itself, or the first page and the size of one that is kept in overflow pages."""


def read_metas(file: BinaryIO) -> list[MetaPage]:
    metas: list[MetaPage] = []
    size = file.seek(0, 2)
    for number in range(2):
        file.seek(metas[0].free.page_size if number else 0)
        kind, magic, version, free, main, last_page, commit = _META_RECORD.unpack(
            file.read(_META_RECORD.size).ljust(_META_RECORD.size)
        )
        meta = MetaPage(TreeRoot(*_ROOT_RECORD.unpack(free)), TreeRoot(*_ROOT_RECORD.unpack(main)), last_page, commit)
        metas.append(meta)
        if (
            (kind, magic, version) != (_META_KIND, _MAGIC, _VERSION)
            or (meta.free.flags & _KEY_FLAGS, meta.main.flags) != (_INTEGER_KEYS, 0)
            or meta.free.page_size not in _PAGE_SIZES
            or meta.free.page_size != metas[0].free.page_size
            or last_page * meta.free.page_size > size + _MAX_UNWRITTEN_BYTES
        ):
            raise PageError(f"its header page {number} is not valid" if size else "its data file is empty")
    return metas


class BTree:
    """The keys of one commit. A transaction on that commit must be open, so that no writer reuses its pages."""

    def __init__(self, file: BinaryIO, commit: int) -> None:
        self._file = file
        metas = read_metas(file)
        self.meta, other = metas[commit & 1], metas[~commit & 1]
        self._page_size = self.meta.free.page_size
        self._written_pages = file.seek(0, 2) // self._page_size
        self._branches: dict[tuple[int, bytes], TreePage] = {}
        self._leaves: dict[tuple[int, bytes], TreePage] = {}
        self._verified_leaves: set[tuple[int, bytes]] = set()
        self._free_pages = np.empty(0, np.int64)
        if self.meta.commit != commit:
            raise PageError("its header pages are not those of its last commits")
        # Every commit after the first records its freed pages under its own number. If a commit number is corrupt, LMDB
        # may have selected the older meta page, which this detects.
        newest = self._find_last_freeing_commit(other)
        if self._find_last_freeing_commit(self.meta) not in (commit, None if commit > 1 else 0) or (
            newest is not None and commit < newest != other.commit
        ):
            raise PageError("the number of its last commit is wrong")
        self._free_pages = self._read_free_pages()
        self._written_pages = min(self._written_pages, self.meta.last_page + 1)

    def compute_digest(self) -> str:
        """Hash the meta page and the free list, which a writer relies on and cannot verify cheaply."""
        return xxhash.xxh3_64_hexdigest(repr(self.meta).encode() + self._free_pages.tobytes())

    def verify_path(self, key: bytes) -> None:
        """Verify the pages that a search for this key goes through."""
        if self.meta.main.depth and (leaf_location := self._locate_leaf(key))[:2] not in self._verified_leaves:
            self._load_leaf(*leaf_location)

    def find_leaf(self, key: bytes) -> TreePage:
        """Return the leaf that contains or would contain `key`."""
        return (
            self._load_leaf(*self._locate_leaf(key)) if self.meta.main.depth else TreePage(0, b"", _MAX_KEY, [], [], [])
        )

    def find_previous_leaf(self, leaf: TreePage) -> TreePage | None:
        return self._load_leaf(*self._locate_leaf(leaf.low, just_before=True)) if leaf.low else None

    def find_next_leaf(self, leaf: TreePage) -> TreePage | None:
        return self.find_leaf(leaf.high) if leaf.high != _MAX_KEY else None

    def read_value(self, stored: bytes | tuple[int, int]) -> bytes:
        if isinstance(stored, bytes):
            return stored
        self.verify_overflow_pages(*stored)
        return self._read_bytes(stored[0], _OVERFLOW_HEADER.size + stored[1])[_OVERFLOW_HEADER.size :]

    def verify_overflow_pages(self, first: int, size: int) -> range:
        """Verify and return the overflow pages of a value, which LMDB frees when it deletes the value."""
        number, kind, count = _OVERFLOW_HEADER.unpack(self._read_bytes(first, _OVERFLOW_HEADER.size))
        required_count = self._count_overflow_pages(size)
        # A value that shrank within one commit keeps its pages, and the surplus pages must be otherwise unused.
        if (
            (number, kind) != (first, _OVERFLOW)
            or count < required_count
            or (count > required_count and self._has_page_header(first + required_count))
        ):
            raise PageError(f"page {first} is not the start of its value")
        return range(first, first + count)

    def verify_all(self) -> None:
        """Verify every page of the tree, and that each page of the file has exactly one use. Values are not read."""
        reference_counts = np.zeros(self.meta.last_page + 1, np.uint8)
        reference_counts[:2] = reference_counts[self._free_pages] = 1
        for root in self.meta.free, self.meta.main:
            entries = 0
            for page in self.walk_pages(root):
                reference_counts[page.number] += 1
                entries += len(page.values)
                for value in page.values:
                    if isinstance(value, tuple):
                        pages = self.verify_overflow_pages(*value)
                        reference_counts[pages.start : pages.stop] += 1
            if entries != root.entries:
                raise PageError(f"expected {root.entries:,} values, found {entries:,}")
        if len(invalid_pages := np.flatnonzero(reference_counts != 1)):
            raise PageError(f"page {invalid_pages[0]} has {reference_counts[invalid_pages[0]]} references")

    def walk_pages(self, root: TreeRoot) -> Iterator[TreePage]:
        """Every page of a tree, the last leaf before the others."""
        stack = [(root.page, root.depth, b"", _MAX_KEY)] if root.depth else []
        while stack:
            number, depth, low, high = stack.pop()
            page = self._parse_page(number, _BRANCH if depth > 1 else _LEAF, low, high, integer_keys=root.flags != 0)
            highs = [*page.keys[1:], high]
            stack += [(child, depth - 1, page.keys[index], highs[index]) for index, child in enumerate(page.children)]
            yield page

    def _locate_leaf(self, key: bytes, *, just_before: bool = False) -> tuple[int, bytes, bytes]:
        """Return the page number and the key bounds of the leaf for `key`."""
        number, low, high = self.meta.main.page, b"", _MAX_KEY
        for _ in range(self.meta.main.depth - 1):
            if not (page := self._branches.get((number, low))):
                page = self._branches[number, low] = self._parse_page(number, _BRANCH, low, high)
            index = (bisect_left if just_before else bisect_right)(page.keys, key) - 1
            number, low = page.children[index], page.keys[index]
            high = page.keys[index + 1] if index + 1 < len(page.keys) else high
        return number, low, high

    def _load_leaf(self, number: int, low: bytes, high: bytes) -> TreePage:
        if not (page := self._leaves.get((number, low))):
            if len(self._leaves) == _MAX_CACHED_LEAVES:
                self._leaves.clear()
            page = self._leaves[number, low] = self._parse_page(number, _LEAF, low, high)
            self._verified_leaves.add((number, low))
        return page

    def _parse_page(self, number: int, kind: int, low: bytes, high: bytes, *, integer_keys: bool = False) -> TreePage:
        """Parse a page, verifying that its nodes exactly fill its end and that its keys ascend in [`low`, `high`)."""
        data = self._read_bytes(number, self._page_size)
        stored_number, stored_kind, lower, upper = _PAGE_HEADER.unpack_from(data)
        if (stored_number, stored_kind, lower % 2) != (number, kind, 0) or not _PAGE_HEADER.size < lower <= upper < len(
            data
        ):
            raise PageError(f"page {number} has a wrong header")
        starts = struct.unpack_from(f"<{(lower - _PAGE_HEADER.size) // 2}H", data, _PAGE_HEADER.size)
        if max(starts) > len(data) - _NODE_HEADER.size:
            raise PageError(f"page {number} points outside itself")
        page, ends, used = TreePage(number, low, high, [], [], []), [], [(number, number + 1)]
        for start in starts:
            size, flags, key_size = _NODE_HEADER.unpack_from(data, start)
            end = start + _NODE_HEADER.size + key_size
            page.keys.append(data[start + _NODE_HEADER.size : end])
            if kind == _BRANCH:
                page.children.append(size | flags << 32)
            elif flags == 1:
                first, end = int.from_bytes(data[end : end + 8], "little"), end + 8
                page.values.append((first, size))
                used.append((first, first + self._count_overflow_pages(size)))
            elif flags:
                raise PageError(f"page {number} has a node of an unknown kind")
            else:
                page.values.append(data[end : (end := end + size)])
            ends.append(end + end % 2)
        if [*sorted(starts), len(data)] != [upper, *sorted(ends)]:
            raise PageError(f"the nodes of page {number} have inconsistent offsets")
        if integer_keys:
            page.keys[:] = [key[::-1] for key in page.keys]
        if kind == _BRANCH:
            page.keys[0] = low  # LMDB ignores a branch's first key.
        if page.keys[0] < low or not all(map(bytes.__lt__, page.keys, [*page.keys[1:], high], strict=False)):
            raise PageError(f"the keys of page {number} are out of order")
        if max(end for _, end in used) > self._written_pages:
            raise PageError(f"page {number} points beyond the end of the file")
        # A free page may be a stale copy of the correct one, which would pass every other check.
        free_before = np.searchsorted(self._free_pages, used)
        if (free_before[:, 0] != free_before[:, 1]).any():
            raise PageError(f"page {number} is free, or points to a free page")
        return page

    def _find_last_freeing_commit(self, meta: MetaPage) -> int | None:
        """The last commit that freed pages: 0 if there is none, and None if their tree cannot be read."""
        try:
            return next((int.from_bytes(page.keys[-1]) for page in self.walk_pages(meta.free) if page.values), 0)
        except PageError:
            return None

    def find_free_ranges(self, before_commit: int) -> list[tuple[int, int]]:
        """The (start, end) byte ranges of the pages that commits earlier than `before_commit` freed."""
        pages = self._list_free_pages(before_commit)
        runs = np.split(pages := pages[pages < self._written_pages], np.flatnonzero(np.diff(pages) != 1) + 1)
        return [(int(run[0]) * self._page_size, int(run[-1] + 1) * self._page_size) for run in runs if len(run)]

    def _list_free_pages(self, before_commit: float = math.inf) -> NDArray[np.int64]:
        """In ascending order. Each record is keyed by a commit, and has a count followed by that many page numbers."""
        lists = [np.empty(0, np.int64)]
        for page in self.walk_pages(self.meta.free):
            for commit, value in zip(page.keys, map(self.read_value, page.values), strict=False):
                if int.from_bytes(commit) < before_commit:
                    words = np.frombuffer(value, np.int64, len(value) // 8)
                    lists.append(words[1 : 1 + int.from_bytes(value[:8], "little")])
        return np.sort(np.concatenate(lists))

    def _read_free_pages(self) -> NDArray[np.int64]:
        free, pages = self._list_free_pages(), self.meta.last_page + 1
        if (
            2 + self.meta.free.pages + self.meta.main.pages + len(free) != pages
            or (np.diff(free, prepend=1, append=pages) <= 0).any()
        ):
            raise PageError("its free and used page counts are inconsistent")
        if np.count_nonzero(free >= self._written_pages) < pages - self._written_pages:
            raise PageError("its data file is truncated")
        return free

    def _has_page_header(self, number: int) -> bool:
        """Return whether a page starts with its page number, as all do but the continuation pages of a value."""
        return number >= self._written_pages or int.from_bytes(self._read_bytes(number, 8), "little") == number

    def _count_overflow_pages(self, size: int) -> int:
        return -(-(_OVERFLOW_HEADER.size + size) // self._page_size)

    def _read_bytes(self, page: int, size: int) -> bytes:
        if not 2 <= page < self._written_pages:
            raise PageError(f"page {page} is beyond the end of its data file")
        self._file.seek(page * self._page_size)
        return self._file.read(size)
