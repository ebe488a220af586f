"""Expanding the arguments of `ingest` into one stream of inputs, with each recording's frames contiguous."""

import contextlib
import functools
import itertools
import os
import re
import statistics
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from smallobjdb.errors import UnreadableError, UsageError
from smallobjdb.fields import Fields, normalise_fields
from smallobjdb.ingest.patterns import PathPattern
from smallobjdb.items import IngestInput, Item, spool_content
from smallobjdb.media.directory_walk import make_absolute, walk_paths
from smallobjdb.media.file_access import describe_file_error
from smallobjdb.media.file_types import PLAYLIST_SUFFIXES, is_playlist
from smallobjdb.media.manifests import read_manifest
from smallobjdb.media.pictures import load_image_copy
from smallobjdb.media.streams.playlists import PlaylistIndex
from smallobjdb.media.time_parsing import parse_time
from smallobjdb.storage.sources import hash_id, hash_path

Pixels = NDArray[np.uint8] | Image

DEFAULT_FPS = 1.0
MAX_FRAME_SECONDS = 60.0  # Frames further apart than this are not treated as continuous footage.
_MAX_STEP_RATIO = 1.9  # A step of this many times the typical step means that a frame is missing.
_MIN_FRAME_SECONDS = 1e-3  # This is the span of a frame whose successor has the same time.
_URL = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class InputLabels:
    """User-supplied labels of an input. None means unspecified."""

    channel: str | None = None
    time: float | None = None
    recording: str | None = None
    meta: Fields = field(default_factory=dict)
    fps: float | None = None
    time_source: str = "given"
    manifest: bytes = b""
    """The hash of the path of the manifest that gave the time."""
    correct: bool = False
    """Relabel a stored source whose channel or time differs, instead of adding an airing."""

    def apply_overrides(
        self, channel: str | None, time: float | None, recording: str | None, meta: Fields, time_source: str
    ) -> InputLabels:
        """A copy in which the per-file values override these labels."""
        merged = replace(
            self, channel=channel or self.channel, recording=recording or self.recording, meta=self.meta | meta
        )
        return merged if time is None else replace(merged, time=time, time_source=time_source)


@dataclass(slots=True, eq=False)
class Input:
    path: str
    """The path in result rows: absolute for a file, or the name or id of in-memory content."""
    labels: InputLabels
    content: Any = None
    """In-memory content. After `Inputs` yields it, it is `Pixels` or the path of a temporary copy."""
    id: str | None = None
    is_explicit: bool = True
    """False for a file found by a directory walk, whose time applies to the whole directory."""
    error: str | None = None
    skip_reason: str | None = None
    pattern_error: str | None = None
    """Why the pattern gives no labels. It fails the input, unless the store has the file with a user-given time."""
    frame_duration: float | None = None
    """The duration in seconds of a frame with a per-file time. If None, `labels.time` is the recording's start."""
    manifest_rows: list[Input] | None = None
    """All of a manifest's rows for this path, this one among them."""

    @property
    def path_key(self) -> bytes:
        """The input's key in the `by-path` index."""
        return hash_path(self.path) if self.id is None else hash_id(self.id)

    @property
    def readable(self) -> Path | Pixels:
        return Path(self.path) if self.content is None else self.content

    def release(self) -> None:
        """Free in-memory content or delete its temporary copy."""
        if isinstance(self.content, Path):
            self.content.unlink(missing_ok=True)
        self.content = None


class Inputs(contextlib.ExitStack):
    """Label precedence is manifest cells, then pattern fields, then `labels`.

    A generator is consumed lazily. Closing deletes the remaining temporary copies.
    """

    def __init__(
        self,
        arguments: Iterable[IngestInput],
        labels: InputLabels,
        zone: ZoneInfo,
        manifest: Path | None = None,
        pattern: str | None = None,
    ) -> None:
        super().__init__()
        self._labels, self._zone = labels, zone
        self._pattern = None if pattern is None else PathPattern(pattern, zone)
        self._spool_counter = itertools.count()
        self.directories: list[str] = []
        """The directories that were walked."""
        is_list = isinstance(arguments, (list, tuple))
        self._lazy_arguments: Iterable[IngestInput] = () if is_list else arguments
        listed = [*self._expand_manifest(manifest)] if manifest else []
        listed += [
            request for argument in (arguments if is_list else ()) for request in self._expand_argument(argument)
        ]
        self.eager_inputs = _group_by_recording(_drop_playlist_files(listed))
        """All inputs except those of a generator."""
        self.origins = _assign_frame_durations(self.eager_inputs)
        """The earliest time of each (recording, channel) whose frames have per-file times."""
        self.count = sum(not request.skip_reason for request in self.eager_inputs) if is_list else None

    def __iter__(self) -> Iterator[Input]:
        for request in self.eager_inputs:
            yield request if request.content is None else self._copy_content(request)
        yield from (
            self._copy_content(request)
            for argument in self._lazy_arguments
            for request in self._expand_argument(argument)
        )

    def _expand_argument(self, argument: IngestInput) -> Iterable[Input]:
        if isinstance(argument, (str, os.PathLike)):
            return self._walk_path(argument)
        if isinstance(argument, Item):
            return [self._convert_item(argument)]
        if isinstance(argument, (tuple, list)) and len(argument) == 2 and isinstance(argument[1], np.ndarray):
            return [Input(str(argument[0]), self._labels, argument[1])]
        raise UsageError(
            f"`ingest` takes paths, items and (name, RGB uint8 array) pairs, not {type(argument).__name__}."
        )

    def _walk_path(self, path: str | os.PathLike[str]) -> Iterator[Input]:
        if not os.fspath(path):
            raise UsageError("`ingest` requires a non-empty path, got ''.")
        if _URL.match(os.fspath(path)) and not os.path.lexists(path):
            yield Input(os.fspath(path), self._labels, error="it is a URL, which is never opened; download it first")
            return
        if Path(path).is_dir():
            self.directories.append(str(make_absolute(Path(path))))
        for entry in walk_paths([Path(path)], include_skipped=True):
            named = entry.is_explicit or self._labels.correct
            request = Input(str(entry.path), self._labels, None, None, named, entry.error, entry.skip_reason)
            yield self._apply_pattern(request)

    def _apply_pattern(self, request: Input) -> Input:
        if self._pattern is None or request.error:
            return request
        try:
            is_named_by_directory = not self._pattern.is_match(request.path) and is_playlist(Path(request.path))
            match = self._pattern.fit(f"{Path(request.path).parent}.m3u8" if is_named_by_directory else request.path)
        except UsageError as error:
            request.pattern_error = str(error)
            return request
        channel, recording = (match.fields.pop(name, None) for name in ("channel", "recording"))
        request.labels = request.labels.apply_overrides(channel, match.time, recording, match.fields, "pattern")
        if match.time is not None:
            request.is_explicit, request.frame_duration = (
                True,
                _get_frame_duration(request.labels) if self._pattern.has_per_file_time else None,
            )
        return request

    def _expand_manifest(self, manifest: Path) -> Iterator[Input]:
        rows: dict[str, list[Input]] = {}
        for entry in read_manifest(manifest, self._zone):
            for request in self._walk_path(entry.path):
                request.labels = request.labels.apply_overrides(
                    entry.channel, entry.time, entry.recording, entry.meta, "manifest"
                )
                if entry.time is not None:
                    request.labels = replace(request.labels, manifest=hash_path(str(make_absolute(manifest))))
                    request.frame_duration = (
                        _get_frame_duration(request.labels) if request.path == str(entry.path) else None
                    )
                request.is_explicit, request.manifest_rows = (
                    request.is_explicit or entry.time is not None,
                    rows.setdefault(request.path, []),
                )
                request.manifest_rows.append(request)
                yield request

    def _convert_item(self, item: Item) -> Input:
        time = None if item.time is None else parse_time(item.time, self._zone)
        meta = normalise_fields({**(item.meta or {}), "id": item.id})
        request = Input(str(item.id), self._labels, item.content, str(item.id))
        if isinstance(item.content, (str, os.PathLike)):
            request.path, request.content = str(make_absolute(Path(item.content))), None
            request = self._apply_pattern(request)
        request.labels = request.labels.apply_overrides(item.channel, time, item.recording, meta, "given")
        request.frame_duration = request.frame_duration if time is None else _get_frame_duration(request.labels)
        return request

    def _copy_content(self, request: Input) -> Input:
        """Copy in-memory content, since the caller may reuse the array or close the file."""
        try:
            if isinstance(request.content, np.ndarray):
                return replace(request, content=request.content.copy())
            if isinstance(request.content, Image):
                return replace(request, content=load_image_copy(request.content))
            if request.content is None:
                return request
            stem = self._spool_directory / str(next(self._spool_counter))
            return replace(request, content=spool_content(request.content, stem))
        except (UnreadableError, OSError, ValueError) as error:
            return replace(request, error=describe_file_error(error))

    @functools.cached_property
    def _spool_directory(self) -> Path:
        return Path(self.enter_context(tempfile.TemporaryDirectory(prefix="smallobjdb-")))


def _drop_playlist_files(inputs: list[Input]) -> list[Input]:
    """A shell pattern such as `stream/*` names a playlist together with its segments."""
    paths = [
        request.path for request in inputs if request.is_explicit and request.content is None and request.id is None
    ]
    index = PlaylistIndex()
    if len(paths) > 1:
        index.add_playlists(Path(path) for path in paths if path.lower().endswith(PLAYLIST_SUFFIXES))
    owned_paths = set(map(str, index.owned_paths))
    return [request for request in inputs if request.id is not None or request.path not in owned_paths]


def _get_frame_duration(labels: InputLabels) -> float:
    return 1 / (labels.fps or DEFAULT_FPS)


def _group_by_recording(inputs: list[Input]) -> list[Input]:
    """Inputs with no recording first, then each recording's files, sorted by per-file time."""
    groups: dict[tuple[str, str | None] | None, list[Input]] = {None: []}
    for request in inputs:
        groups.setdefault(_get_recording_key(request), []).append(request)
    for name, files in groups.items():
        if name is not None:
            files.sort(
                key=lambda request: (
                    request.frame_duration is None,
                    request.labels.time if request.frame_duration else 0,
                )
            )
    return [request for files in groups.values() for request in files]


def _get_recording_key(request: Input) -> tuple[str, str | None] | None:
    labels = request.labels
    return None if labels.recording is None or request.skip_reason else (labels.recording, labels.channel)


def _assign_frame_durations(inputs: list[Input]) -> dict[tuple[str, str | None], float]:
    """Set the duration of each frame with a per-file time, and return each recording's earliest time."""
    origins = {}
    for name, files in itertools.groupby(inputs, _get_recording_key):
        frames = [request for request in files if request.frame_duration]
        if name is None or not frames:
            continue
        times = [frame.labels.time or 0.0 for frame in frames]
        steps = [next_time - time for time, next_time in itertools.pairwise(times)]
        short_steps = [step for step in steps if 0 < step <= MAX_FRAME_SECONDS]
        typical_step = (
            statistics.median_low(short_steps)
            if short_steps and not frames[0].labels.fps
            else frames[0].frame_duration or 0.0
        )
        for frame, step in zip(frames, [*steps, np.inf], strict=True):
            frame.frame_duration = (
                max(step, _MIN_FRAME_SECONDS) if step < _MAX_STEP_RATIO * typical_step else typical_step
            )
        origins[name] = times[0]
    return origins
