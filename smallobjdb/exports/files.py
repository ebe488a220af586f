"""Atomic file output, safe file names, and opening an archive from its path."""

import contextlib
import io
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import smallobjdb
from smallobjdb.api import Archive
from smallobjdb.api.context import PathLike
from smallobjdb.errors import Error

ArchiveOrPath = Archive | PathLike

MAX_NAME_BYTES = 255  # The limit of most file systems.


class TextStream(Protocol):
    def write(self, text: str, /) -> object: ...


def open_archive(store: ArchiveOrPath) -> contextlib.AbstractContextManager[Archive]:
    """Open `store` if it is a path. An `Archive` is passed through and not closed on exit."""
    return contextlib.nullcontext(store) if isinstance(store, Archive) else smallobjdb.open(store)


def write_file(path: PathLike, content: str | bytes) -> Path:
    """Write `content` atomically, and return the absolute path."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(
            content if isinstance(content, bytes) else content.encode("utf-8", "backslashreplace")
        )
    return Path(path).absolute()


def write_stream(stream: TextStream, text: str) -> None:
    """Write and flush all of `text`. An unbuffered text stream would ignore a short write, so it gets a buffer."""
    try:
        if not isinstance(stream, io.TextIOWrapper):
            stream.write(text)
        elif isinstance(stream.buffer, io.FileIO):
            stream.flush()
            with open(stream.fileno(), "wb", closefd=False) as buffer:
                buffer.write(text.encode(stream.encoding, stream.errors or "strict"))
        else:
            stream.write(text)
            stream.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Error(f"The output stream cannot be written: {(error.strerror or str(error)).lower()}.") from None


@contextlib.contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on success. On failure an existing file is unchanged."""
    target = Path(path).absolute()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _replace_atomically(target) as temporary_path:
            yield temporary_path
    except OSError as error:
        raise Error(f"{target} cannot be written: {os.strerror(error.errno or 0).lower()}.") from None


@contextlib.contextmanager
def _replace_atomically(target: Path) -> Iterator[Path]:
    if target.exists() and not target.is_file():  # A pipe or a device is written to, never replaced.
        yield target
        return
    target = target.resolve()
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        yield temporary_path
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def truncate_file_name(stem: str, suffix: str) -> str:
    """Join `stem` and `suffix`, truncating `stem` at a character boundary to fit `MAX_NAME_BYTES`."""
    while len(os.fsencode(stem + suffix)) > MAX_NAME_BYTES:
        stem = stem[:-1]
    return stem + suffix


def sanitize_file_name(text: str) -> str:
    """Reduce untrusted `text` to a file name component that is valid on any file system."""
    return re.sub(r"\W+", "-", text)[:50].strip("-")
