"""Planning each input: looks up stored sources, applies the rules of `identity`, and allocates ids and shards."""

import contextlib
import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from smallobjdb.errors import UnreadableError
from smallobjdb.ingest import content, identity, stream_content
from smallobjdb.ingest.content import ContentIdentity
from smallobjdb.ingest.identity import EMBEDDED_TIME_SOURCES, AiringKey, SourcesByContent, StoredSource, get_airing_key
from smallobjdb.ingest.inputs import Input
from smallobjdb.ingest.plans import IngestPlan
from smallobjdb.ingest.refresh import find_track_programme
from smallobjdb.ingest.timing import FrameFileTimer, Origins, find_previous_part
from smallobjdb.media.capture_times import find_sidecars, read_capture_time
from smallobjdb.media.pictures import read_pictures
from smallobjdb.records import IngestStatus
from smallobjdb.shards.shard_set import ShardSet
from smallobjdb.shards.view import View
from smallobjdb.storage import sources
from smallobjdb.storage.ids import get_base_id
from smallobjdb.storage.snapshot import Snapshot
from smallobjdb.storage.sources import FailureRecord, FrameSeries, Source

logger = logging.getLogger(__name__)

# Lookups are batched to reduce calls to remote shards. Groups are small so that decoding starts early.
_MAX_GROUP_INPUTS = 32
_MAX_GROUP_BYTES = 1 << 25
_VIDEO_BYTES_PER_PICTURE = 200_000  # An estimate, used only to balance shards.
_MAX_PREVIEW_DIFFERENCE = 6  # The maximum grey-level error of a format-1 JPEG preview at thumbnail size.


class IngestPlanner:
    """Ignores sources added after construction, so that plans do not depend on commit timing."""

    def __init__(self, shards: ShardSet, origins: Origins, *, force: bool) -> None:
        self._shards, self._force = shards, force
        with shards.read() as view:
            self._first_new_ids = [view.headers[shard].next_source for shard in view.shards]
            self._shard_loads = [float(view.headers[shard].pictures) for shard in view.shards]
        self._next_source = list(self._first_new_ids)
        self._frame_timer = FrameFileTimer(origins)
        self._visited_hashes: set[int] = set()
        """Hashes of the (address, digest) and (digest, airing) pairs visited in this call."""
        self._matched_keys: set[tuple[int, int]] = set()
        """The stored sources that an input has been matched with."""
        self._items: dict[str, tuple[bytes, list[tuple[int, int]]]] = {}
        """For each item id in this call: its latest digest and the keys of all its sources."""
        self._pending_row_matches: dict[Input, tuple[ContentIdentity, StoredSource | None]] = {}
        self._sources_by_digest: dict[bytes, SourcesByContent] = {}
        self._airings: dict[bytes, list[StoredSource]] = {}
        self._series: dict[tuple[str, str | None], tuple[int, FrameSeries | None]] = {}
        self._first_parts: dict[tuple[bytes, AiringKey], str] = {}
        """The first path seen for each (digest, airing) among the parts of recordings."""
        self._part_shards: dict[tuple[str, str | None], int] = {}
        """The shard of each (recording, channel). Airings are matched across parts only within one shard."""

    def plan_inputs(self, inputs: Iterable[Input]) -> Iterator[IngestPlan]:
        group: list[Input] = []
        size = 0
        for request in inputs:
            group.append(request)
            size += _estimate_size(request)
            if len(group) >= _MAX_GROUP_INPUTS or size >= _MAX_GROUP_BYTES:
                yield from self._plan_group(group)
                group, size = [], 0
        yield from self._plan_group(group)

    def _plan_group(self, group: list[Input]) -> list[IngestPlan]:
        with self._shards.read() as view:
            stored_by_path = self._find_stored(view, "by-path", [request.path_key for request in group])
            failures = view.call_primary_shard(_read_failures, [request.path for request in group])
            contents = [
                self._compute_content_identity(request, stored_sources)
                for request, stored_sources in zip(group, stored_by_path, strict=True)
            ]
            self._load_sources_by_content(view, group, contents, stored_by_path)
            plans = []
            for request, current, stored_sources, failure in zip(
                group, contents, stored_by_path, failures, strict=True
            ):
                try:
                    plan = self._plan_input(view, request, current, stored_sources)
                except UnreadableError as error:
                    plan = IngestPlan(request, "failed", cause=str(error))
                if request.labels.recording is not None and not request.skip_reason:
                    self._frame_timer.assign_span(plan, self._locate_series(view, request)[1])
                elif (source := plan.source or plan.stored) and source.kind == "frame":
                    self._frame_timer.assign_span(plan, None)
                plan = self._deduplicate_plan(plan)
                plan.failure, plan.digest = failure, current.digest if isinstance(current, ContentIdentity) else b""
                logger.debug("%s: %s.", request.path, plan.status)
                plans.append(plan)
            return plans

    def _find_stored(self, view: View, index: str, keys: list[bytes]) -> list[list[StoredSource]]:
        """For each key, the matching sources of all shards, oldest first."""
        merged = (
            [
                StoredSource(shard, source)
                for shard, shard_sources in enumerate(results)
                for source in shard_sources
                if source.id < self._first_new_ids[shard]
            ]
            for results in zip(*view.map_shards(_find_sources_by_keys, index, keys), strict=True)
        )
        return [sorted(stored_sources, key=lambda stored: stored.source.ingested) for stored_sources in merged]

    def _compute_content_identity(self, request: Input, stored_sources: list[StoredSource]) -> ContentIdentity | str:
        """The input's content identity, or the cause of failure."""
        has_user_time = any(
            stored.source.time_source not in (None, *EMBEDDED_TIME_SOURCES) for stored in stored_sources
        )
        if cause := request.skip_reason or request.error or (None if has_user_time else request.pattern_error):
            return cause
        if request in self._pending_row_matches:
            return self._pending_row_matches[request][0]
        readable = request.readable
        if not isinstance(readable, Path):
            return content.compute_pixel_identity(readable)
        stamp = content.read_file_stamp(readable) if stored_sources else None
        for stored in reversed(stored_sources):
            if content.is_same_stamp(stored.source.stamp, stamp):
                return content.get_source_identity(stored.source)
        try:
            current = content.compute_file_identity(readable)
        except UnreadableError as error:
            return str(error)
        return current if request.content is None else replace(current, stamp=[])

    def _load_sources_by_content(
        self,
        view: View,
        group: list[Input],
        contents: list[ContentIdentity | str],
        stored_by_path: list[list[StoredSource]],
    ) -> None:
        new_digests = {
            current.digest
            for request, current, stored_sources in zip(group, contents, stored_by_path, strict=True)
            if isinstance(current, ContentIdentity)
            and not (stored_sources and _is_unchanged(request, current, stored_sources[-1].source))
        }
        digests = list(new_digests - self._sources_by_digest.keys())
        for digest, stored_sources in zip(digests, self._find_stored(view, "by-digest", digests), strict=True):
            if stored_sources:
                self._sources_by_digest[digest] = SourcesByContent(stored_sources)

    def _plan_input(
        self, view: View, request: Input, current: ContentIdentity | str, stored_sources: list[StoredSource]
    ) -> IngestPlan:
        if request.skip_reason:
            return IngestPlan(request, "passed-over", cause=request.skip_reason)
        if isinstance(current, str):
            if not stored_sources or request.content is not None or Path(request.path).exists():
                return IngestPlan(request, "failed", cause=current)
            return self._plan_missing(request, stored_sources)
        if request.pattern_error:
            latest = stored_sources[-1]
            if latest.source.digest != current.digest and not _is_later_version(view, request, current, latest):
                return IngestPlan(request, "failed", cause=request.pattern_error)
            request.labels = replace(request.labels, time=None)
        if request.id is not None:
            return self._plan_item(view, request, request.id, current, stored_sources)
        stored = self._match_at_path(view, request, current, stored_sources)
        content_key = hash((request.path_key, current.digest))
        airing_key = hash((content_key, request.labels.channel, request.labels.time))
        is_repeat = (content_key if request.manifest_rows is None else airing_key) in self._visited_hashes
        self._visited_hashes |= {content_key} if request.manifest_rows is None else {content_key, airing_key}
        if is_repeat:
            return IngestPlan(request, "unchanged")
        if stored:
            return self._plan_existing(view, request, current, stored, "unchanged")
        if copies := self._sources_by_digest.get(current.digest):
            if (by_id := copies.present_by_path.get(request.path)) and by_id.source.has_id:
                return IngestPlan(request, "duplicate")
            if moved := copies.find_moved(request, current, self._matched_keys):
                return self._plan_existing(view, request, current, moved, "moved")
            if (
                not self._force
                and all(candidate.source.digest != current.digest for candidate in stored_sources)
                and (removed := copies.find_removed(request, current))
            ):
                return IngestPlan(request, "removed", removed.shard, stored=removed.source)
        return self._plan_new(view, request, current)

    def _plan_missing(self, request: Input, stored_sources: list[StoredSource]) -> IngestPlan:
        """Plan a deleted file. Its stored source can still be relabelled."""
        alive = [stored for stored in stored_sources if not stored.source.removed]
        if not alive:
            return IngestPlan(request, "removed", stored_sources[-1].shard, stored=stored_sources[-1].source)
        stored = next(
            (candidate for candidate in reversed(alive) if identity.has_compatible_labels(request, candidate.source)),
            None,
        )
        if stored is None and len(request.manifest_rows or ()) > 1:
            return IngestPlan(request, "missing")
        if stored is None and request.labels.correct:
            stored = identity.match_corrections([request], alive)[request]
        elif stored is None and identity.would_move_airing(request, alive[-1].source):
            return IngestPlan(request, "missing")
        stored = stored or alive[-1]
        return IngestPlan(request, "missing", stored.shard, _apply_labels(stored.source, request), stored.source)

    def _match_at_path(
        self, view: View, request: Input, current: ContentIdentity, stored_sources: list[StoredSource]
    ) -> StoredSource | None:
        """The stored source that matches the input's path. A manifest's rows for one path are matched together."""
        if request in self._pending_row_matches:
            return self._pending_row_matches.pop(request)[1]
        stored_sources = [stored for stored in stored_sources if stored.key not in self._matched_keys]
        digests = {current.digest}
        if (
            stored_sources
            and stored_sources[-1].source.digest != current.digest
            and _is_later_version(view, request, current, stored_sources[-1])
        ):
            digests.add(stored_sources[-1].source.digest)
        versions, rows = (
            [stored for stored in stored_sources if stored.source.digest in digests],
            request.manifest_rows or [request],
        )
        matched = (
            identity.match_inputs(rows, current, versions, is_current=versions[-1:] == stored_sources[-1:])
            if versions
            else {}
        )
        self._pending_row_matches |= {row: (current, matched.get(row)) for row in rows if row is not request}
        return matched.get(request)

    def _plan_item(
        self, view: View, request: Input, item_id: str, current: ContentIdentity, stored_sources: list[StoredSource]
    ) -> IngestPlan:
        if item_id in self._items:
            digest, previous_keys = self._items[item_id]
            if digest == current.digest:
                return IngestPlan(request, "unchanged")
            stored = None
        else:
            copies = self._sources_by_digest.get(current.digest)
            by_path = copies.present_by_path.get(request.path) if copies and not stored_sources else None
            if by_path and not by_path.source.has_id and by_path.key not in self._matched_keys:
                stored_sources = [by_path]  # A source that was ingested by path adopts the id.
            previous_keys = [stored.key for stored in stored_sources if not stored.source.removed]
            stored = stored_sources[-1] if stored_sources else None
            if (
                stored
                and stored.source.digest != current.digest
                and not _is_later_version(view, request, current, stored)
            ):
                stored = None
        plan = (
            self._plan_existing(view, request, current, stored, "unchanged")
            if stored
            else self._plan_new(view, request, current)
        )
        if plan.source:
            source_key = plan.shard, plan.source.id
            plan.replaces = list({*plan.replaces, *previous_keys} - {source_key})
            if plan.replaces and plan.status == "added" and not stored:
                plan.status = "replaced"
            previous_keys = [*plan.replaces, source_key]
        self._items[item_id] = current.digest, previous_keys
        return plan

    def _plan_existing(
        self, view: View, request: Input, current: ContentIdentity, stored: StoredSource, status: IngestStatus
    ) -> IngestPlan:
        """Plan an input that matches a stored source, which may have been removed."""
        old = stored.source
        self._matched_keys.add(stored.key)
        if old.kind == "video" and old.recording is not None:
            self._part_shards.setdefault((old.recording, old.channel), stored.shard)
        has_more = content.has_new_footage(old, current)
        has_more = has_more and not (isinstance(path := request.readable, Path) and content.has_new_tags(path, old))
        if self._force and (old.removed or old.trimmed):
            return self._plan_new(view, request, current, stored)
        if old.removed and not (old.expired and (has_more or not old.complete)):
            return IngestPlan(request, "removed", stored.shard, stored=old)
        if has_more and not old.removed and not content.has_only_grown(old, current):
            return self._plan_new(view, request, current, stored)
        source = replace(
            _apply_labels(old, request),
            path=request.path,
            path_hash=request.path_key,
            size=current.size,
            digest=current.digest,
            body_digest=current.body_digest,
            holes=current.holes,
            stamp=current.stamp,
            complete=old.complete and not has_more,
            removed=False,
            expired=False,
        )
        if current.playlist:
            source.anchor = stream_content.update_anchor(current.playlist, old.anchor)
        if current.digest != old.digest or old.migrated or _has_newer_sidecar(old, request):
            _apply_embedded_time(view, source, request)
        if old.migrated and current.is_video:
            _remap_track_streams(source, request)
        return IngestPlan(request, status if source.complete else "resumed", stored.shard, source, old)

    def _plan_new(
        self, view: View, request: Input, current: ContentIdentity, predecessor: StoredSource | None = None
    ) -> IngestPlan:
        """Plan a new source. It inherits the labels of `predecessor`, which it replaces."""
        source = Source(
            id=0,
            path=request.path,
            path_hash=request.path_key,
            kind="video" if current.is_video else "photo",
            size=current.size,
            digest=current.digest,
            body_digest=current.body_digest,
            holes=current.holes,
            stamp=current.stamp,
            ingested=time.time(),
            complete=not current.is_video,
            anchor=stream_content.update_anchor(current.playlist, None) if current.playlist else None,
        )
        replaced = predecessor if predecessor and not predecessor.source.removed else None
        if predecessor and (replaced or current.is_video):
            for name in ("channel", "time", "time_source", "manifest", "origin", "recording", "meta"):
                setattr(source, name, getattr(predecessor.source, name))
        source = _apply_labels(source, request)
        if current.is_video:
            _apply_embedded_time(view, source, request)
        previous, previous_shard = None, None
        if current.is_video and source.recording_start is not None and not predecessor:
            stored_sources = self._find_by_airing(view, sources.hash_airing(source.channel, source.recording_start))
            if earlier := self._find_partial_copy(request, current, stored_sources):
                return self._plan_existing(view, request, current, earlier, "moved")
            previous = find_previous_part(source, [stored.source for stored in stored_sources])
            previous_shard = next((stored.shard for stored in stored_sources if stored.source is previous), None)
        if replaced:
            shard = replaced.shard
        elif source.kind == "frame":
            shard = self._locate_series(view, request)[0]
        elif source.kind == "video" and source.recording is not None:
            shard = self._select_least_loaded_shard() if previous_shard is None else previous_shard
            shard = self._part_shards.setdefault((source.recording, source.channel), shard)
        else:
            shard = self._select_least_loaded_shard()
        self._shard_loads[shard] += max(1, current.size / _VIDEO_BYTES_PER_PICTURE) if current.is_video else 1
        source.id = self._next_source[shard]
        self._next_source[shard] += 1
        return IngestPlan(
            request, "added", shard, source, replaces=[predecessor.key] if predecessor else [], previous_part=previous
        )

    def _find_by_airing(self, view: View, airing: bytes) -> list[StoredSource]:
        if airing not in self._airings:
            [self._airings[airing]] = self._find_stored(view, "by-airing", [airing])
        return self._airings[airing]

    def _find_partial_copy(
        self, request: Input, current: ContentIdentity, stored_sources: list[StoredSource]
    ) -> StoredSource | None:
        """The stored video at this airing that the input extends, as when a finished recording is renamed."""
        if len(stored_sources) != 1 or request.id is not None or stored_sources[0].key in self._matched_keys:
            return None
        old, readable = stored_sources[0].source, request.readable
        assert isinstance(readable, Path)
        return (
            stored_sources[0]
            if not old.has_id and old.digest != current.digest and content.contains_source(readable, old)
            else None
        )

    def _deduplicate_plan(self, plan: IngestPlan) -> IngestPlan:
        """Turn a link or copy into a duplicate. Runs last, because it needs a frame file's assigned time."""
        source, request = plan.source, plan.input
        if source is None or request.id is not None:
            return plan
        airing, copies = get_airing_key(source), self._sources_by_digest.get(source.digest)
        stored_copy = copies and copies.find_by_airing(airing)
        identity_hashes = {hash((source.digest, airing))} if airing else set()
        if source.kind == "video" and request.manifest_rows is None and source.time is None:
            identity_hashes.add(hash((source.digest, source.channel, _get_file_id(request.path))))
            links = (
                (
                    candidate
                    for candidate in copies.present_by_path.values()
                    if _get_file_id(candidate.source.path) == _get_file_id(request.path)
                )
                if copies
                else ()
            )
            stored_copy = next(
                (stored for stored in links if identity.has_compatible_labels(request, stored.source)), None
            )
        if airing and source.kind == "video" and source.recording is not None:
            first_path = self._first_parts.setdefault(
                (source.digest, airing), stored_copy.source.path if stored_copy else request.path
            )
            if _is_sibling_file(first_path, request.path):  # Two parts of one recording may have the same bytes.
                stored_copy, identity_hashes = None, set()
        is_finished = plan.status == "resumed" and plan.stored and plan.stored.digest != source.digest
        if is_finished and copies and (complete_copy := _find_complete_copy(source, copies)):
            status: IngestStatus = "unchanged" if complete_copy.source.path == request.path else "duplicate"
            return IngestPlan(request, status, replaces=[(plan.shard, source.id)])
        is_visited = not self._visited_hashes.isdisjoint(identity_hashes)
        if plan.status == "added" and not plan.replaces:
            if is_visited or (stored_copy and not stored_copy.source.removed):
                return IngestPlan(request, "duplicate")
            if stored_copy and stored_copy.source.expired and not self._force:
                return IngestPlan(request, "removed")
        self._visited_hashes |= identity_hashes
        return plan

    def _select_least_loaded_shard(self) -> int:
        return self._shard_loads.index(min(self._shard_loads))

    def _locate_series(self, view: View, request: Input) -> tuple[int, FrameSeries | None]:
        """The single shard that stores a recording of frame files, and its series record."""
        name = request.labels.recording or "", request.labels.channel
        if name not in self._series:
            matches = [
                (shard, series) for shard, series in enumerate(view.map_shards(sources.read_series, *name)) if series
            ]
            self._series[name] = matches[0] if matches else (self._select_least_loaded_shard(), None)
        return self._series[name]


def _estimate_size(request: Input) -> int:
    if isinstance(readable := request.readable, Path):
        with contextlib.suppress(OSError, ValueError):
            return readable.stat().st_size
        return 0
    return getattr(readable, "nbytes", None) or _MAX_GROUP_BYTES // 4


def _find_complete_copy(copy: Source, copies: SourcesByContent) -> StoredSource | None:
    """The stored complete source that a partial `copy` duplicates now that it has finished."""
    for stored in filter(None, (copies.find_by_airing(get_airing_key(copy)), copies.present_by_path.get(copy.path))):
        other = stored.source
        is_same_airing = copy.channel in (None, other.channel) and copy.recording_start in (None, other.recording_start)
        if is_same_airing and other.complete and not other.removed:
            return stored
    return None


def _is_unchanged(request: Input, current: ContentIdentity, latest: Source) -> bool:
    """The common case in a repeated ingest, which needs no lookup by digest."""
    return content.is_same_stamp(current.stamp, latest.stamp) and (
        not request.is_explicit or identity.has_compatible_labels(request, latest)
    )


def _get_file_id(path: str) -> object:
    """(device, inode), which all links to a file share. Falls back to `path`."""
    try:
        status = Path(path).stat()
    except OSError, ValueError:
        return path
    return status.st_dev, status.st_ino


def _is_sibling_file(path: str, other_path: str) -> bool:
    """Whether two paths are in one directory and are not links to one file."""
    return Path(path).parent == Path(other_path).parent and _get_file_id(path) != _get_file_id(other_path)


def _is_later_version(view: View, request: Input, current: ContentIdentity, stored: StoredSource) -> bool:
    """Whether different bytes are the same content: an extended recording, or a file with edited tags."""
    old, readable = stored.source, request.readable
    if not isinstance(readable, Path) or current.is_video != (old.kind == "video"):
        return False
    if current.is_video:
        return content.contains_source(readable, old) or content.has_new_tags(readable, old)
    pages = read_pictures(readable, view.settings.frame_pixels if old.kind == "frame" else view.settings.photo_pixels)
    if old.pixel_digest:
        return content.compute_pixel_digest(map(content.compute_page_digest, pages)) == old.pixel_digest
    # Format 1 has no pixel digest, so compare previews. Only for photos: adjacent frames are too similar.
    if old.kind != "photo" or len(old.list_picture_ids()) != 1 or view.settings.scenes_only:
        return False
    still, picture = next(pages), int(old.list_picture_ids()[0]) + get_base_id(stored.shard)
    row = view.pictures[picture]
    same_size = (still.width, still.height) == (row["width"], row["height"])
    return same_size and bool(
        content.compute_thumbnail_difference(still.grey, view.read_grey(picture)).max() < _MAX_PREVIEW_DIFFERENCE
    )


def _apply_labels(source: Source, request: Input) -> Source:
    """A copy of `source` with the input's specified labels. `timing` sets the times of frame files."""
    labels = request.labels
    source = replace(
        source,
        channel=labels.channel or source.channel,
        recording=labels.recording or source.recording,
        meta=source.meta | labels.meta,
        pictures=[list(pair) for pair in source.pictures],
        tracks=[replace(track) for track in source.tracks],
    )
    if source.kind == "photo" and source.recording is not None and len(source.list_picture_ids()) <= 1:
        source.kind = "frame"
    has_new_time = source.time is None or (request.is_explicit and labels.time != source.recording_start)
    if source.kind != "frame" and labels.time is not None and has_new_time:
        source.time, source.origin = labels.time, None
        source.time_source, source.manifest = labels.time_source, labels.manifest
    return source


def _has_newer_sidecar(source: Source, request: Input) -> bool:
    """Whether an XMP sidecar was written after a file with no user-given time was ingested."""
    if (
        request.content is not None
        or source.kind == "frame"
        or source.time_source not in (None, *EMBEDDED_TIME_SOURCES)
    ):
        return False
    try:
        return any(sidecar.stat().st_ctime > source.ingested for sidecar in find_sidecars(Path(request.path)))
    except OSError:
        return False


def _apply_embedded_time(view: View, source: Source, request: Input) -> None:
    """Set the time from the file's metadata, unless the user supplied one."""
    is_overridable = source.kind != "frame" and (source.time is None or source.time_source in EMBEDDED_TIME_SOURCES)
    if source.anchor:
        if is_overridable and source.anchor.date is not None:
            source.time, source.time_source = source.anchor.date, "playlist"
    elif (
        is_overridable
        and isinstance(readable := request.readable, Path)
        and (embedded_time := read_capture_time(readable, view.settings.zone))
    ):
        source.time, source.time_source = embedded_time


def _remap_track_streams(source: Source, request: Input) -> None:
    from smallobjdb.media import video

    readable = request.readable
    assert isinstance(readable, Path)
    programmes = video.list_programmes(readable)
    for track in source.tracks:
        track.stream = (find_track_programme(track, source, programmes) or track).stream


def _find_sources_by_keys(snapshot: Snapshot, index: str, names: list[bytes]) -> list[list[Source]]:
    return [sources.lookup_sources(snapshot, index, name) for name in names]


def _read_failures(snapshot: Snapshot, paths: list[str]) -> list[FailureRecord | None]:
    return [sources.read_failure(snapshot, path) for path in paths]
