"""Resolution of the paths in a manifest or batch file, which may have been written on another operating system."""

import functools
import os
import re
import unicodedata
from pathlib import Path
from urllib.parse import unquote, urlsplit

from smallobjdb.errors import UsageError
from smallobjdb.media.directory_walk import make_absolute

_WINDOWS_ROOT = re.compile(r"[A-Za-z]:[\\/]|\\\\")
_URL = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE)


class ListedPathResolver:
    """Resolves the paths of one list file. Relative paths start from that file's directory."""

    def __init__(self, list_file: Path) -> None:
        self._base_directory = make_absolute(list_file).parent
        self._get_directory_index = functools.lru_cache(maxsize=64)(_index_directory)

    def find(self, listed_path: str) -> Path:
        """Resolve `listed_path`. An exact match takes precedence, and a path with no match is returned as listed."""
        if os.path.lexists(self._base_directory / listed_path):
            return make_absolute(self._base_directory / listed_path)
        if re.search(r"[\ud800-\udfff]", listed_path):
            raise UsageError(f"{listed_path!a} is not UTF-8 text; save the file as UTF-8.")
        if listed_path.lower().startswith(("file:///", "file://localhost/")):
            listed_path = unquote(urlsplit(listed_path).path, errors="surrogateescape")
        elif _URL.match(listed_path):
            raise UsageError(f"{listed_path} is a URL, not a file; download it first.")
        elif _WINDOWS_ROOT.match(listed_path) and os.name != "nt":
            raise UsageError(f"{listed_path} is a Windows path; use a local path, or one relative to the list file.")
        path = make_absolute(self._base_directory / os.path.expanduser(listed_path.replace("\\", "/")))  # noqa: PTH111 (never raises)
        return self._match_normalised(path) or path

    def _match_normalised(self, path: Path) -> Path | None:
        """Match ignoring case and Unicode normalisation, since Windows and macOS ignore case and macOS stores NFD."""
        resolved = Path(path.anchor)
        for part in path.parts[1:]:
            names = (
                [part]
                if os.path.lexists(resolved / part)
                else self._get_directory_index(resolved).get(_normalise_name(part), [])
            )
            if len(names) != 1:
                return None
            resolved /= names[0]
        return resolved


def _normalise_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _index_directory(directory: Path) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    try:
        for entry in directory.iterdir():
            names.setdefault(_normalise_name(entry.name), []).append(entry.name)
    except OSError:
        return {}
    return names
