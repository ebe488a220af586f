"""Checksummed values under named spaces of keys, read and written through one LMDB transaction."""

import struct
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
import xxhash
from numpy.typing import DTypeLike, NDArray

from smallobjdb.errors import DamagedError
from smallobjdb.storage.transactions import (
    CHECKSUM_BYTES,
    CheckedTransaction,
    compute_checksum,
    format_key,
    make_damaged_error,
)


def pack_key(*numbers: int) -> bytes:
    """Pack `numbers` into a key that sorts in their order."""
    return struct.pack(f">{len(numbers)}Q", *numbers)


def unpack_key(packed: bytes) -> tuple[int, ...]:
    """Invert `pack_key`."""
    return struct.unpack(f">{len(packed) // 8}Q", packed)


def hash_to_key(data: bytes) -> bytes:
    """Hash data of any length to a 16-byte key."""
    return xxhash.xxh3_128_digest(data)


def _make_full_key(space: str, name: bytes) -> bytes:
    return space.encode() + b"/" + name


class Keyspace:
    """Thread-safe. The results of `get_value` and `read_array` are valid only during the transaction."""

    def __init__(self, transaction: CheckedTransaction, path: Path) -> None:
        self.path = path
        self.identity = uuid.uuid4().hex
        """Identifies this transaction across machines."""
        self._transaction = transaction

    def count_entries(self) -> int:
        """Return the number of values in all spaces."""
        return self._transaction.count_entries()

    def get_used_bytes(self) -> int:
        """The size that the data file would have without its free pages."""
        return self._transaction.get_used_bytes()

    def verify_structure(self) -> None:
        """Verify every page of the B-tree. It reads no large value."""
        self._transaction.verify_all()

    def make_damaged_error(self, problem: str) -> DamagedError:
        return make_damaged_error(self.path, problem)

    def get_value(self, space: str, name: bytes = b"") -> memoryview | None:
        value = self.read_verified(_make_full_key(space, name))
        return None if value is None else value[:-CHECKSUM_BYTES]

    def read_verified(self, full_key: bytes) -> memoryview | None:
        """A value with its checksum."""
        if (value := self._transaction.get(full_key)) is not None:
            self._transaction.verify_value(full_key, value)
        return value

    def require_value(self, space: str, name: bytes = b"") -> memoryview:
        value = self.get_value(space, name)
        if value is None:
            raise self.make_damaged_error(f"the value {format_key(_make_full_key(space, name))} is missing")
        return value

    def read_array(self, space: str, name: bytes, dtype: DTypeLike) -> NDArray[Any]:
        """Return a required value as a read-only array: zero-copy if it is aligned, otherwise a copy."""
        array = np.frombuffer(self.require_value(space, name), dtype)
        return array if array.flags.aligned else array.copy()

    def read_record(self, space: str, name: bytes = b"") -> Any:
        """A msgpack value, or None."""
        value = self.get_value(space, name)
        return None if value is None else msgpack.unpackb(value, unicode_errors="surrogateescape")

    def iter_keys(self, space: str, prefix: bytes = b"", start: bytes = b"") -> Iterator[bytes]:
        """The keys of a space that begin with `prefix`, in order from `start`. The caller may write while iterating."""
        full_prefix, prefix_length = _make_full_key(space, prefix), len(space) + 1
        keys = self._transaction.iter_keys(max(full_prefix, _make_full_key(space, start)), full_prefix)
        return (full_key[prefix_length:] for full_key in keys)

    def iter_entries(self, skipped: tuple[bytes, ...]) -> Iterator[tuple[bytes, memoryview | None]]:
        """Yield every full key with its checksummed value, or with None if the key has a prefix in `skipped`."""
        for full_key in self._transaction.iter_keys(b"", b""):
            yield full_key, None if full_key.startswith(skipped) else self.read_verified(full_key)

    def iter_records(self, space: str, prefix: bytes = b"") -> Iterator[tuple[bytes, Any]]:
        return ((name, self.read_record(space, name)) for name in self.iter_keys(space, prefix))


class WritableKeyspace(Keyspace):
    """Usable only by the thread that began it. Any write invalidates earlier memory views."""

    def put(self, space: str, name: bytes, *parts: bytes | memoryview | NDArray[Any]) -> None:
        """Store the concatenation of `parts`."""
        full_key = _make_full_key(space, name)
        value = bytearray().join(np.ascontiguousarray(p).data if isinstance(p, np.ndarray) else p for p in parts)
        value += compute_checksum(full_key, value)
        self._transaction.put(full_key, value)

    def put_record(self, space: str, name: bytes, record: Any) -> None:
        self.put(space, name, msgpack.packb(record, unicode_errors="surrogateescape"))

    def delete(self, space: str, name: bytes = b"") -> None:
        self._transaction.delete(_make_full_key(space, name))

    def clear(self, space: str, prefix: bytes = b"") -> None:
        for name in self.iter_keys(space, prefix):
            self.delete(space, name)
