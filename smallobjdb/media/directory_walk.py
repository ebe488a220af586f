"""Walking the user's paths to list the files to ingest."""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from smallobjdb.media import ignore_rules
from smallobjdb.media.file_access import describe_file_error
from smallobjdb.media.file_types import PLAYLIST_SUFFIXES, try_detect_file_type
from smallobjdb.media.streams.playlists import PlaylistIndex

STORE_MARKER_NAME = "smallobjdb.current"

_NUMBER = re.compile(r"[0-9]+")


@dataclass(frozen=True, slots=True)
class WalkEntry:
    path: Path
    """Absolute."""
    is_explicit: bool
    """True if passed by the user, false if found in a directory."""
    error: str | None = None
    """Why it is unreadable, as far as `stat` and `access` show."""
    skip_reason: str | None = None
    """Why it is skipped. A skipped directory yields one entry, without its contents."""


def make_absolute(path: Path) -> Path:
    """Make `path` absolute. Symbolic links are resolved only if it contains `..`."""
    return Path(os.path.realpath(path)) if ".." in path.parts else path.absolute()


def walk_paths(paths: Iterable[Path], *, include_skipped: bool = False) -> Iterator[WalkEntry]:
    """Yield each file in `paths` and the files under each directory, in natural order, visiting a directory once.

    With `include_skipped`, skipped entries are included, with the reason.
    """
    return (entry for entry in _walk_entries(paths) if include_skipped or not entry.skip_reason)


def _walk_entries(paths: Iterable[Path]) -> Iterator[WalkEntry]:
    visited_directories: set[tuple[int, int]] = set()
    for root in paths:
        playlists = PlaylistIndex()
        pending = [
            iter([WalkEntry(make_absolute(Path(root)), is_explicit=True)])
        ]  # An explicit stack, as depth is unbounded.
        while pending:
            entry = next(pending[-1], None)
            if entry is None:
                pending.pop()
            elif entry.skip_reason:
                yield entry
            else:
                try:
                    status = entry.path.stat()
                    if not stat.S_ISDIR(status.st_mode):
                        reason = None if entry.is_explicit else ignore_rules.match_content_rules(entry.path, status)
                        yield WalkEntry(
                            entry.path,
                            entry.is_explicit,
                            None if reason else _get_access_error(entry.path, status),
                            reason,
                        )
                    elif (status.st_dev, status.st_ino) not in visited_directories:
                        visited_directories.add((status.st_dev, status.st_ino))
                        pending.append(_list_directory(entry, playlists))
                except (OSError, ValueError) as error:
                    yield WalkEntry(entry.path, entry.is_explicit, describe_file_error(error))


def _list_directory(directory: WalkEntry, playlists: PlaylistIndex) -> Iterator[WalkEntry]:
    names = os.listdir(directory.path)  # noqa: PTH208 (a million names are light, a million paths are not)
    reason = (
        "a store"
        if STORE_MARKER_NAME in names
        else None
        if directory.is_explicit
        else ignore_rules.match_directory_rules(directory.path, names)
    )
    if reason:
        return iter([WalkEntry(directory.path, directory.is_explicit, skip_reason=reason)])
    names.sort(key=get_natural_sort_key)
    siblings = frozenset(names)
    playlist_names = (name for name in names if name.lower().endswith(PLAYLIST_SUFFIXES))
    playlists.add_playlists(
        directory.path / name for name in playlist_names if not ignore_rules.match_name_rules(name, siblings)
    )
    return _list_entries(directory.path, names, siblings, playlists)


def _list_entries(
    directory: Path, names: list[str], siblings: frozenset[str], playlists: PlaylistIndex
) -> Iterator[WalkEntry]:
    """Omit files that a playlist owns. Of fragments with no playlist, only the first is yielded to fail."""
    has_orphan = False
    for name in names:
        path = directory / name
        if path in playlists.owned_paths:
            continue
        reason = ignore_rules.match_name_rules(name, siblings)
        if not reason and playlists.is_unlisted_segment(path):
            reason = "a segment that its playlist does not list"
        elif not reason and name.lower().endswith(".m4s") and try_detect_file_type(path) is None:
            reason, has_orphan = "a segment with no playlist" if has_orphan else None, True
        yield WalkEntry(path, False, skip_reason=reason)


def get_natural_sort_key(name: str) -> str:
    """A sort key that puts frame2 before frame10. Ties are broken by `name`."""

    def add_length_prefix(number: re.Match[str]) -> str:
        digits = number[0].lstrip("0")
        return f"0{chr(len(digits) + 1)}{digits}"

    return f"{_NUMBER.sub(add_length_prefix, name.casefold())}\0{name}"


def _get_access_error(path: Path, status: os.stat_result) -> str | None:
    if not stat.S_ISREG(status.st_mode):
        return "it is not a regular file"
    return None if os.access(path, os.R_OK) else "permission denied"
