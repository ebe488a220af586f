"""The context that all operations share: shards, write preconditions and argument parsing."""

import os
import re
import time as clock
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from smallobjdb.api.operations import operation as operation
from smallobjdb.arguments import PageRange, check_type
from smallobjdb.cancellation import CallOptions, check_cancellation, stop_heartbeat
from smallobjdb.errors import Error, MissingFileError, NotFoundError, Notice, UnreadableError, UsageError
from smallobjdb.fields import list_match_texts, normalise_fields
from smallobjdb.items import Content
from smallobjdb.media.directory_walk import make_absolute
from smallobjdb.media.file_types import is_picture, is_video
from smallobjdb.media.manifests import BatchLine, parse_batch, read_batch
from smallobjdb.media.time_parsing import parse_time
from smallobjdb.migration.runner import is_migration_pending, update_indexes
from smallobjdb.progress import Progress
from smallobjdb.settings import Settings
from smallobjdb.shards.shard_set import ShardSet
from smallobjdb.shards.view import View
from smallobjdb.storage import sources
from smallobjdb.storage.filters import PictureFilter
from smallobjdb.storage.snapshot import Snapshot
from smallobjdb.threads import parallel_map

if TYPE_CHECKING:
    from smallobjdb.media.stills import Still


PathLike = str | os.PathLike[str]
Image = Content
"""Anything that an `Item` accepts as its content."""
Time = str | datetime | date
Batch = PathLike | Iterable[Mapping[str, Any] | BatchLine]
"""A JSON Lines file, or dicts with the same keys: `image`, and optionally `id`, `box` and `at`."""
ObjectKey = int | str
"""An object's id or name. `operation` replaces a name by the id before the implementation runs."""

_AGE = re.compile(r"(\d{1,7}(?:\.\d+)?) ?([a-z]{1,6})", re.IGNORECASE)
# "m" is ambiguous: read as minutes where months were meant, it would make `remove` delete almost everything.
_AGE_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}


class Filters(CallOptions, total=False):
    """The keywords of every method that selects pictures."""

    channel: str | Iterable[str] | None
    since: Time | timedelta | None
    """A time, or an age such as "90d"."""
    until: Time | timedelta | None
    where: Mapping[str, object] | None
    """For each field, a value or a list of values. A list field matches if any of its elements does."""


@dataclass(frozen=True)
class Answer[R]:
    """The result of one query of a batch: its rows, or the error message in `cause`."""

    query: str | int | float
    rows: list[R]
    cause: str | None = None


def resolve_path(path: PathLike) -> str:
    if not os.fspath(path):
        raise UsageError("A path must not be empty, got ''.")
    return str(make_absolute(Path(path)))


def require_file(path: PathLike) -> None:
    """Raise `MissingFileError` if nothing is at `path`. Any other failure is left for the reader to report."""
    try:
        Path(path).stat()
    except FileNotFoundError:
        raise MissingFileError(f"{path} cannot be read: there is no such file.") from None
    except OSError, ValueError:
        pass


def validate_limits(limit: int | None, min_confidence: float = 0.0) -> None:
    PageRange(limit)
    if not 0 <= min_confidence <= 1:
        raise UsageError(f"min_confidence must be from 0 to 1, got {min_confidence}.")


class ArchiveContext:
    """The state of an open archive, which every operation takes as its first argument."""

    def __init__(self, shards: ShardSet, *, writable: bool, progress: Progress) -> None:
        self._open_shards: ShardSet | None = shards
        self.path, self.writable, self.progress_callback = shards.path, writable, progress

    def progress(self, phase: str, done: float, total: float | None) -> None:
        """The `Progress` callback of every operation, which is also a cancellation point."""
        stop_heartbeat()
        self.progress_callback(phase, done, total)
        check_cancellation()

    @property
    def is_closed(self) -> bool:
        return self._open_shards is None

    def close(self) -> None:
        if self._open_shards is not None:
            self._open_shards.close()
        self._open_shards = None

    @property
    def settings(self) -> Settings:
        with self.shards.read() as view:
            return view.settings

    @property
    def shards(self) -> ShardSet:
        if self._open_shards is None:
            raise UsageError(f"The archive {self.path} has been closed.")
        return self._open_shards

    def require_writable(self) -> None:
        if not self.writable:
            raise UsageError(f"The archive {self.path} was opened for reading; open it with writable=True.")

    def prepare_write(self) -> None:
        self.require_writable()
        self.merge_shard_changes()
        self.finish_migration()

    def finish_migration(self) -> None:
        if is_migration_pending(self.shards):
            update_indexes(self.shards, self.progress)

    def merge_shard_changes(self) -> None:
        """Remove the duplicates and import the curated objects that a shard gained when opened on its own."""
        if len(self.shards) > 1:
            from smallobjdb.ingest.duplicates import remove_duplicates
            from smallobjdb.maintenance.catalogue_import import import_catalogues

            import_catalogues(self.shards)
            remove_duplicates(self.shards)

    def parse_filters(self, filters: Filters, *, quiet: bool = False) -> PictureFilter:
        """Build a selection. Unless `quiet`, warn of undated pictures that `since` or `until` excludes."""
        channel, where = filters.get("channel"), filters.get("where") or {}
        since, until = (self._parse_time_or_age(time) for time in (filters.get("since"), filters.get("until")))
        if since is not None and until is not None and since > until:
            raise UsageError(f"`since` ({filters['since']}) is later than `until` ({filters['until']}).")
        channels = () if channel is None else (channel,) if isinstance(channel, str) else tuple(channel)
        check_type("filters", "channel", channels, Sequence[str])
        texts = {name: tuple(sorted(list_match_texts(value))) for name, value in normalise_fields(where).items()}
        selection = PictureFilter(channels, since, until, tuple(sorted(texts.items())))
        if selection.has_time_range and not quiet:
            with self.shards.read() as view:
                undated_selection = selection.make_undated_filter()
                warn_of_undated(
                    view.cache.get_or_compute(undated_selection, lambda: len(view.select_pictures(undated_selection)))
                )
        return selection

    def parse_time(self, time: Time | None) -> float | None:
        return None if time is None else parse_time(time, self.settings.zone)

    def _parse_time_or_age(self, time: Time | timedelta | None) -> float | None:
        if isinstance(time, timedelta):
            seconds = time.total_seconds()
        elif isinstance(time, str) and (age := _AGE.fullmatch(time.strip())):
            if age[2].lower() not in _AGE_SECONDS:
                raise UsageError(f"The age {time!r} must end in s, min, h, d or w, as in 90d.")
            seconds = float(age[1]) * _AGE_SECONDS[age[2].lower()]
        else:
            return self.parse_time(time)
        if not 0 <= seconds <= 1000 * 365 * 86_400:
            raise UsageError(f"An age in since or until must be from 0 to 1,000 years, got {time}.")
        return round(clock.time() - seconds, 3)

    def resolve_item(self, item_id: str | int | None, at: float | None, picture: int | None) -> int | None:
        """Return the item's picture id, at `at` seconds of a video. Without `item_id`, return `picture`."""
        if item_id is None:
            return picture
        if picture is not None:
            raise UsageError(f"id={item_id!r} and picture={picture} are mutually exclusive.")
        with self.shards.read() as view:
            matches = [match for match in view.map_shards(_find_item_picture, str(item_id), at) if match]
        if not matches:
            raise NotFoundError(f"There is no item with id={item_id!r} in {self.path}.")
        return max(matches)[1]

    def resolve_picture(self, view: View, image: Image | None, at: float | None, picture: int | None) -> Still | int:
        """Return the decoded image, or the stored picture's id if `picture` is given or the file is missing."""
        if (image is None) == (picture is None):
            raise UsageError("Exactly one of image, picture and id is required.")
        if at is not None and not at >= 0:
            raise UsageError(f"at must be at least 0 seconds, got {at}.")
        if image is None:
            assert picture is not None
            if not (0 <= picture < 1 << 62 and view.pictures.get_live_mask([picture])[0]):
                raise NotFoundError(f"There is no picture {picture} in {self.path}.")
            return int(picture)
        if not isinstance(image, (str, os.PathLike)):
            return _decode_image("The picture", image, at, view.settings)
        path = resolve_path(image)
        if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises where a directory is not searchable)
            matches = [match for match in view.map_shards(_find_stored_picture, path, at) if match]
            if matches:
                return max(matches)[1]
            require_file(path)
        return _decode_image(path, Path(path), at, view.settings)

    def run_batch[R](self, batch: Batch, answer: Callable[[BatchLine], list[R]]) -> Iterator[Answer[R]]:
        """Run a batch's queries in parallel, in order. An invalid line yields its error and does not stop the rest."""
        lines = list(read_batch(Path(batch)) if isinstance(batch, (str, os.PathLike)) else parse_batch(batch))

        def run_line(line: BatchLine) -> Answer[R]:
            try:
                return Answer(line.id, answer(line))
            except Error as error:
                if not (type(error) is Error or isinstance(error, (NotFoundError, UnreadableError, UsageError))):
                    raise
                return Answer(line.id, [], str(error))

        for completed_count, result in enumerate(parallel_map(run_line, lines), 1):
            self.progress("queries", completed_count, len(lines))
            yield result


def warn_of_undated(picture_count: int) -> None:
    if picture_count:
        has, it = ("picture has", "it") if picture_count == 1 else ("pictures have", "them")
        warnings.warn(f"{picture_count:,} {has} no time, so since and until exclude {it}.", Notice, stacklevel=2)


def _decode_image(name: str, image: Any, at: float | None, settings: Settings) -> Still:
    from smallobjdb.media import pictures, stills

    try:
        if isinstance(image, Path) and is_video(image) and (at is not None or not is_picture(image)):
            from smallobjdb.media.video import read_frame_at

            if at is None:
                raise UsageError(f"{name} is a video, so it requires a time offset: at=SECONDS, or --at SECONDS.")
            return read_frame_at(image, at, settings.frame_pixels)
        if isinstance(image, (Path, bytes)):
            still = pictures.read_picture(image, settings.photo_pixels)
        elif isinstance(image, np.ndarray):
            still = stills.convert_array_to_still(image, settings.photo_pixels)
        else:
            still = pictures.convert_query_image(image, settings.photo_pixels)
    except UnreadableError as error:
        raise UnreadableError(f"{name} cannot be read: {error}.") from None
    if at:
        raise UsageError(f"{name} is not a video, so at={at:g} does not apply.")
    return still


def _find_stored_picture(snapshot: Snapshot, path: str, at: float | None) -> tuple[float, int] | None:
    """Return the ingest time of the newest source at `path`, and the id of its picture at `at` seconds."""
    return _find_source_picture(snapshot, sources.find_sources_at_path(snapshot, path), path, at)


def _find_item_picture(snapshot: Snapshot, item_id: str, at: float | None) -> tuple[float, int] | None:
    """Like `_find_stored_picture`. Without such an item, use the files that have `item_id` in a field named id."""
    source_ids = sorted(sources.find_sources_by_metadata(snapshot, (("id", (item_id,)),)).tolist())
    matches = [snapshot.get_source(source_id) for source_id in source_ids]
    return _find_source_picture(snapshot, [source for source in matches if source.has_id] or matches, item_id, at)


def _find_source_picture(
    snapshot: Snapshot, candidates: Sequence[sources.Source], path: str, at: float | None
) -> tuple[float, int] | None:
    source = next((candidate for candidate in reversed(candidates) if not candidate.removed), None)
    if source is None:
        return None
    pictures = source.list_picture_ids()
    if source.kind == "video":
        if at is None:
            raise UsageError(f"{path} is a video, so it requires a time offset: at=SECONDS, or --at SECONDS.")
        rows = snapshot.rows.get_rows(pictures)
        pictures = pictures[(rows["start"] <= at) & (at < rows["end"])]
        if not len(pictures):
            raise NotFoundError(f"The store has no picture of {path} at {at:g} seconds.")
    return source.ingested, int(pictures[0]) + snapshot.base
