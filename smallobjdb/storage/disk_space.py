"""A reserve file and hole punching, which let `remove` run on a full disk."""

import mmap
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from smallobjdb.storage.directory import DATA_FILE, RESERVE_FILE, StoreDirectory

LOW_DISK_BYTES = 256 << 20  # With less free disk than this, removal economises on space.
# LMDB copies each page that it changes, so even a deletion needs new pages. The reserve covers the first few commits.
_MIN_RESERVE_BYTES, _MAX_RESERVE_BYTES, _RESERVE_FRACTION = 512 << 10, 64 << 20, 0.01


def allocate_file(path: Path, size: int) -> None:
    """Create or extend a file, and have the file system allocate its blocks. Its contents are preserved."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        if sys.platform == "linux":
            os.posix_fallocate(descriptor, 0, size)
        elif (missing_bytes := size - os.lseek(descriptor, 0, os.SEEK_END)) > 0:
            os.write(descriptor, bytes(missing_bytes))
    finally:
        os.close(descriptor)


def allocate_reserve(directory: StoreDirectory) -> None:
    """Size the reserve file for the store, or as large as the free disk allows, so that a later `remove` has it."""
    with suppress(OSError):
        data_bytes = (directory.get_current_generation() / DATA_FILE).stat().st_size
        size = min(_MIN_RESERVE_BYTES + int(_RESERVE_FRACTION * data_bytes), _MAX_RESERVE_BYTES)
        allocate_file(directory.path / RESERVE_FILE, min(size, shutil.disk_usage(directory.path).free))


def release_reserve(directory: StoreDirectory) -> bool:
    """Delete the reserve file if free disk is under `LOW_DISK_BYTES`, and return whether it is."""
    if is_disk_low := shutil.disk_usage(directory.path).free < LOW_DISK_BYTES:
        (directory.path / RESERVE_FILE).unlink(missing_ok=True)
    return is_disk_low


def punch_holes(data_file: Path, byte_ranges: list[tuple[int, int]]) -> None:
    """Deallocate these (start, end) ranges of a file. A file system without sparse files keeps them."""
    if sys.platform == "linux":
        with suppress(OSError), data_file.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
            for start, end in byte_ranges:
                mapping.madvise(mmap.MADV_REMOVE, start, end - start)
