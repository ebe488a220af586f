"""Opening input files, and describing why that failed."""

import stat
from pathlib import Path
from typing import BinaryIO

from smallobjdb.errors import UnreadableError


def open_file(path: Path) -> BinaryIO:
    """Open a regular file. Anything else is refused, because reading a pipe or a device may never end."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise UnreadableError("it is a directory" if stat.S_ISDIR(status.st_mode) else "it is not a regular file")
        return path.open("rb")
    except (OSError, ValueError) as error:
        raise UnreadableError(describe_file_error(error)) from None


def describe_file_error(error: Exception) -> str:
    """Return the error's cause as a lower-case clause, without the file name."""
    if isinstance(error, FileNotFoundError):
        return "there is no such file"
    cause = (getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")
    return cause[0].lower() + cause[1:] if cause[1:2].islower() else cause
