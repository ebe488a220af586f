"""The input types of `ingest`, including content with a caller-assigned id."""

import contextlib
import io
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date, datetime
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from smallobjdb.arguments import check_arguments
from smallobjdb.errors import UnreadableError, UsageError


class BinaryFile(Protocol):
    def read(self, size: int = ..., /) -> bytes: ...


class PillowImage(Protocol):
    """A `PIL.Image.Image`, declared by its structure so that annotations do not import Pillow."""

    def getexif(self) -> Any: ...


EncodedContent = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryFile
"""A picture or video file: its path, its bytes, or the file opened for reading in binary."""
Content = EncodedContent | PillowImage | NDArray[np.uint8]


@dataclass(frozen=True)
class Item:
    """Content under the caller's own id. New content under an id replaces the old.

    `content` is a path, the bytes of a picture or video file, such a file opened for reading in binary, a Pillow image
    or an RGB array. What is not given here is taken from the call to `ingest`. Rows have the id as `id`.
    """

    id: str | int
    content: Content = field(repr=False)
    channel: str | None = None
    time: str | datetime | date | None = None
    recording: str | None = None
    meta: Mapping[str, object] | None = None

    def __post_init__(self) -> None:
        if self.id == "":
            raise UsageError("Item.id must not be an empty string.")
        if isinstance(self.content, io.TextIOBase):
            raise UsageError(f"Item.content of {self.id!r} is a file opened in text mode; open it with mode 'rb'.")


def spool_content(content: Any, stem: Path) -> Path:
    """Copy bytes or an open file to `stem` plus the file's suffix. FFmpeg seeks, and reads from several threads."""
    suffix = Path(str(getattr(content, "name", ""))).suffix[:16]  # Some formats are identified only by the suffix.
    path = stem.with_name(stem.name + suffix)
    with path.open("wb") as copy:
        if hasattr(content, "read"):
            with contextlib.suppress(AttributeError, OSError):  # An unseekable stream is read from its position.
                content.seek(0)
            try:
                shutil.copyfileobj(content, copy)
            except TypeError:
                raise UnreadableError("its file gives text rather than bytes") from None
        else:
            copy.write(content)
    return path


Item.__init__ = check_arguments(Item.__init__)  # type: ignore[method-assign]

IngestInput = str | os.PathLike[str] | Item | tuple[object, NDArray[np.uint8]]
"""One input of `ingest`: a file or directory path, an `Item`, or a (name, RGB array) pair."""
