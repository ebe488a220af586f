"""An LMDB transaction that never follows a corrupt page, and never reports a corrupt key as absent.

`btree` detects corrupt page structure and keys that are out of order. A corrupt key that is still in order is detected
by its value's checksum, which is seeded with the original key.
"""

import threading
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lmdb
import xxhash

from smallobjdb.cancellation import check_cancellation
from smallobjdb.errors import DamagedError
from smallobjdb.storage.btree import BTree, PageError, TreePage

CHECKSUM_BYTES = 8
_MAX_SCAN_KEYS = 256  # A scan reads ahead by up to this many keys, and then lets other threads use the transaction.


def compute_checksum(key: bytes, payload: Any) -> bytes:
    """Seed the hash with `key`, so that a value under the wrong key is detected too."""
    return xxhash.xxh3_64_digest(payload, seed=xxhash.xxh3_64_intdigest(key))


def has_valid_checksum(key: bytes, value: bytes | memoryview) -> bool:
    return compute_checksum(key, value[:-CHECKSUM_BYTES]) == value[-CHECKSUM_BYTES:]


def make_damaged_error(path: Path, problem: str) -> DamagedError:
    return DamagedError(f"The store {path} is damaged: {problem}. Run `check` on it.", problem)


def format_key(key: bytes) -> str:
    """Format a key for messages, such as `source/12`."""
    space, _, name = key.partition(b"/")
    words = [str(int.from_bytes(name[start : start + 8])) for start in range(0, len(name), 8)]
    return "/".join([space.decode("ascii", "replace"), *(words if len(name) % 8 == 0 else [name.hex()])])


def make_structure_error(path: Path, error: Exception) -> DamagedError:
    """Return the error for a corrupt file structure, which `check --repair` cannot fix."""
    return DamagedError(f"The store {path} is damaged: {error}. Restore it from a backup.", str(error))


class CheckedTransaction:
    """Thread-safe. In a write, `tree` is the base commit, from which every modified page is copied."""

    def __init__(self, raw: lmdb.Transaction, tree: BTree, path: Path) -> None:
        self._raw, self._tree, self._path = raw, tree, path
        self._lock = threading.Lock()
        self._verified_keys: set[bytes] = set()

    def get_commit_number(self) -> int:
        return self._raw.id()

    def count_entries(self) -> int:
        return self._tree.meta.main.entries

    def get_used_bytes(self) -> int:
        return self._tree.meta.free.page_size * (2 + self._tree.meta.main.pages)

    def get(self, key: bytes) -> Any:
        """The value with its checksum, which the caller verifies, or None."""
        with self._lock:
            try:  # `_lock_and_translate_errors`, inlined on the hottest path.
                self._tree.verify_path(key)
                value = self._raw.get(key)
                if value is None:
                    self._verify_gap(key, key)
                return value
            except (PageError, lmdb.Error) as error:
                raise make_structure_error(self._path, error) from None

    def iter_keys(self, position: bytes, prefix: bytes) -> Iterator[bytes]:
        """The keys that begin with `prefix`, in order from `position`. The caller may write as it goes."""
        count = 4  # Many scans read only the first key.
        while True:
            with self._lock_and_translate_errors((PageError, lmdb.Error)):
                batch = self._scan_key_batch(position, prefix, count)
            for key in batch:
                check_cancellation()
                yield key
            if len(batch) < count:
                return
            position, count = batch[-1] + b"\0", min(4 * count, _MAX_SCAN_KEYS)

    def put(self, key: bytes, value: bytes | bytearray) -> None:
        with self._lock_and_translate_errors():
            self._verify_write_target(key)
            self._raw.put(key, value)

    def delete(self, key: bytes) -> None:
        with self._lock_and_translate_errors():
            leaf = self._verify_write_target(key)
            self._tree.find_previous_leaf(leaf)  # A page that becomes too empty is merged with one of its neighbours.
            self._tree.find_next_leaf(leaf)
            self._raw.delete(key)

    def verify_value(self, key: bytes, value: Any) -> None:
        if not has_valid_checksum(key, value):
            raise make_damaged_error(self._path, f"the value {format_key(key)} fails its checksum")

    def verify_all(self) -> None:
        """Verify the structure of the whole file."""
        with self._lock_and_translate_errors():
            self._tree.verify_all()

    @contextmanager
    def _lock_and_translate_errors(self, errors: tuple[type[Exception], ...] = (PageError,)) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except errors as error:
            raise make_structure_error(self._path, error) from None

    def _scan_key_batch(self, position: bytes, prefix: bytes, count: int) -> list[bytes]:
        keys: list[bytes] = []
        self._verify_gap(position, prefix)
        leaf = self._tree.find_leaf(position)
        with self._raw.cursor() as cursor:
            has_next = cursor.set_range(position)
            while has_next and len(keys) < count and (key := bytes(cursor.key())).startswith(prefix):
                leaf = leaf if key < leaf.high else self._tree.find_leaf(key)
                index = bisect_left(leaf.keys, key)
                if index >= len(leaf.keys) - 1:
                    self._tree.find_next_leaf(leaf)
                # Keys of overflow values are verified when the value is read, to keep scans cheap.
                if leaf.keys[index : index + 1] == [key] and isinstance(leaf.values[index], bytes):
                    self._verify_key(key, cursor.value())
                keys.append(key)
                has_next = cursor.next()
        if keys:
            self._verify_gap(keys[-1] + b"\0", prefix, keys[-1])
        return keys

    def _verify_gap(self, position: bytes, prefix: bytes, last_key: bytes | None = None) -> None:
        """Verify the keys next to `position`: a bit flip may have moved one out of `prefix` and left it in order."""
        for key, is_inline in self._find_adjacent_keys(position):
            differing_bits = int.from_bytes(key[: len(prefix)]) ^ int.from_bytes(prefix[: len(key)])
            if key not in (last_key, prefix) and differing_bits.bit_count() <= 1 and (differing_bits or is_inline):
                self._verify_key(key, self._raw.get(key))

    def _verify_key(self, key: bytes, value: Any) -> None:
        """Detect a corrupt key. A corrupt value is reported only to its reader, so its neighbours stay readable."""
        if value is None or has_valid_checksum(key, value):
            return
        value, number = bytes(value), int.from_bytes(key)
        if (
            any(has_valid_checksum((number ^ 1 << bit).to_bytes(len(key)), value) for bit in range(8 * len(key)))
            # A flip in the key's size can also move one byte between the key and its value.
            or has_valid_checksum(key[:-1], key[-1:] + value[:-1])
            or compute_checksum(key + value[:1], value[1 : 1 - CHECKSUM_BYTES])[:-1] == value[1 - CHECKSUM_BYTES :]
        ):
            raise PageError(f"the key {format_key(key)} is not the one that was written")

    def _verify_write_target(self, key: bytes) -> TreePage:
        """Verify the neighbours of a new key: a corrupt key is detectable only next to its original position."""
        leaf = self._tree.find_leaf(key)
        index = bisect_left(leaf.keys, key)
        if leaf.keys[index : index + 1] != [key]:
            for neighbour, _ in self._find_adjacent_keys(key):
                if neighbour not in self._verified_keys:
                    self._verify_key(neighbour, self._raw.get(neighbour))
                    self._verified_keys.add(neighbour)
        elif isinstance(value := leaf.values[index], tuple):
            self._tree.verify_overflow_pages(*value)
        return leaf

    def _find_adjacent_keys(self, position: bytes) -> list[tuple[bytes, bool]]:
        """The last key before a position and the first from it on, and whether each one's value is in its leaf.

        Reading their pages proves that there is no key between them.
        """
        leaf = self._tree.find_leaf(position)
        index = bisect_left(leaf.keys, position)
        left = (leaf, index - 1) if index else (self._tree.find_previous_leaf(leaf), -1)
        right = (leaf, index) if index < len(leaf.keys) else (self._tree.find_next_leaf(leaf), 0)
        return [(page.keys[index], isinstance(page.values[index], bytes)) for page, index in (left, right) if page]
