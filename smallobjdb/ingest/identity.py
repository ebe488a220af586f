"""When an input is a source that the store has already.

A source is one airing of one content. The airing is its channel and time, and its path is only its location.

- The same content at the same airing is the same source, whatever its path. A label that is unknown on either side
  does not tell them apart.
- The same content at another airing is another source, unless `correct` is set. A source with no channel is also
  corrected when its file is named and has not been written since it was ingested.
- Content stays the same while a recording is being finished, and when only a file's tags are edited.
- The caller's own id, where there is one, replaces the airing as the identity.
"""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import PurePath

from smallobjdb.ingest import content
from smallobjdb.ingest.content import ContentIdentity
from smallobjdb.ingest.inputs import Input
from smallobjdb.storage.sources import Source

_TIME_TOLERANCE_SECONDS = 1e-3  # Times closer than this are equal.

EMBEDDED_TIME_SOURCES = ("sidecar", "exif", "container", "broadcast", "playlist")

AiringKey = tuple[str | None, float]


@dataclass(frozen=True, eq=False)
class StoredSource:
    shard: int
    source: Source

    @property
    def key(self) -> tuple[int, int]:
        return self.shard, self.source.id


def get_airing_key(source: Source) -> AiringKey | None:
    """The (channel, time) under which one content is stored only once, or None if unknown.

    A directory of photos with one time may contain copies, so a photo needs a channel and a per-file time.
    """
    time = source.recording_start if source.kind == "video" else source.time
    has_individual_labels = source.channel and source.time_source in ("manifest", "pattern")
    if time is None or (source.kind == "photo" and not has_individual_labels):
        return None
    return source.channel or source.recording, round(time, 3)  # Two cameras with no channel may both show black.


def _get_user_time(source: Source, *, is_rate_timed: bool) -> float | None:
    """The user-supplied time of `source`. If `is_rate_timed`, it is the start of its recording."""
    if source.time_source in EMBEDDED_TIME_SOURCES:
        return None
    return source.recording_start if is_rate_timed or source.kind == "video" else source.time


def has_compatible_labels(request: Input, source: Source) -> bool:
    """Whether no label of `request` contradicts the airing of `source`."""
    labels, time = request.labels, _get_user_time(source, is_rate_timed=request.frame_duration is None)
    label_pairs = [
        (labels.channel, source.channel),
        (labels.recording, source.recording if source.kind == "frame" else None),
    ]
    if any(requested is not None and stored is not None and requested != stored for requested, stored in label_pairs):
        return False
    return labels.time is None or time is None or abs(labels.time - time) < _TIME_TOLERANCE_SECONDS


def would_move_airing(request: Input, source: Source) -> bool:
    """Whether applying the input's labels would change the channel or the stated time of a source on a channel."""
    labels, stored_time = request.labels, _get_user_time(source, is_rate_timed=request.frame_duration is None)
    is_on_channel = source.channel or any(track.name for track in source.tracks)
    if not is_on_channel or (source.kind == "photo" and source.time is None):  # An undated photo is not an airing.
        return False
    if source.channel and labels.channel not in (None, source.channel):
        return True
    if not request.is_explicit or labels.time is None or stored_time is None:
        return False
    return abs(labels.time - stored_time) >= _TIME_TOLERANCE_SECONDS


def _is_rewritten(request: Input, current: ContentIdentity, source: Source) -> bool:
    """Whether the file was overwritten with the same content, such as a recorded test card."""
    old, new = source.stamp, current.stamp
    if not (old and new and old[2]):  # `relocate` clears ctime, which is meaningless for a copy.
        return False
    if current.digest != source.digest:  # It has been finished, or its tags have been edited.
        has_grown = content.has_new_footage(source, current)
        return source.kind == "frame" or (request.is_explicit and not has_grown)
    # `cp -p` restores mtime, so only ctime shows the write. Ignore a ctime change that `chmod` explains.
    return new[1] != old[1] or (request.is_explicit and new[2] != old[2] and new[3:] == old[3:])


def match_inputs(
    rows: list[Input], current: ContentIdentity, versions: list[StoredSource], *, is_current: bool
) -> dict[Input, StoredSource]:
    """Match the inputs for one path to its stored sources. An unmatched input is a new source.

    `rows` has one input, unless a manifest lists several airings. `versions` are the sources with the `current`
    content, oldest first. `is_current` is false if other content has been ingested at the path since.
    """
    matched: dict[Input, StoredSource] = {}
    unmatched_sources = sorted(
        versions,
        key=lambda candidate: (candidate.source.removed, candidate.source.time is None, -candidate.source.ingested),
    )
    for request in rows:
        if stored := next(
            (stored for stored in unmatched_sources if has_compatible_labels(request, stored.source)), None
        ):
            matched[request] = stored
            unmatched_sources.remove(stored)
    unmatched_rows = [request for request in rows if request not in matched]
    alive = [stored for stored in unmatched_sources if not stored.source.removed]
    if unmatched_rows and alive and unmatched_rows[0].labels.correct:
        return matched | match_corrections(unmatched_rows, alive)
    if not (unmatched_rows and unmatched_sources and is_current) or _is_rewritten(
        unmatched_rows[0], current, versions[-1].source
    ):
        return matched
    if not alive:  # A removed source cannot be corrected. It stays excluded, but expiry does not block later airings.
        is_blocked = all(stored.source.removed for stored in versions) and not versions[-1].source.expired
        return matched | {
            request: unmatched_sources[0] for request in unmatched_rows if is_blocked or not request.is_explicit
        }
    if unmatched_rows[0].manifest_rows is None or not unmatched_rows[0].is_explicit:
        pairs = {
            unmatched_rows[0]: next(
                (stored for stored in alive if not would_move_airing(unmatched_rows[0], stored.source)), alive[0]
            )
        }
    else:
        pairs = _match_manifest_corrections(unmatched_rows, alive, has_matches=bool(matched))
    return matched | {row: stored for row, stored in pairs.items() if not would_move_airing(row, stored.source)}


def match_corrections(rows: list[Input], candidates: list[StoredSource]) -> dict[Input, StoredSource]:
    """Pair rows that agree with no source with the sources that `correct` relabels.

    Sources at a row's own time are preferred, then those from the same manifest, then the most recently ingested.
    """
    row_times, manifest = {row.labels.time for row in rows} - {None}, rows[0].labels.manifest
    ranked = sorted(
        candidates,
        key=lambda candidate: (
            candidate.source.recording_start not in row_times,
            candidate.source.manifest != manifest,
            -candidate.source.ingested,
        ),
    )
    selected = sorted(ranked[: len(rows)], key=lambda stored: stored.source.time or 0)
    remaining = sorted(rows, key=lambda row: row.labels.time or 0)
    while len(remaining) > len(selected):  # The rows furthest from any source are new airings.
        remaining.remove(
            max(
                remaining,
                key=lambda row: min(
                    abs((row.labels.time or 0) - (candidate.source.time or 0)) for candidate in selected
                ),
            )
        )
    return dict(zip(remaining, selected, strict=True))


def _match_manifest_corrections(
    rows: list[Input], sources: list[StoredSource], *, has_matches: bool
) -> dict[Input, StoredSource]:
    """Pair unmatched manifest rows with the sources that they correct.

    A video's row in a different manifest is a new airing. So are several rows of which none matches a stored airing, as
    when a daily log overwrites the previous one.
    """
    manifest = rows[0].labels.manifest
    eligible = [
        stored for stored in sources if stored.source.kind != "video" or stored.source.manifest in (b"", manifest)
    ]
    eligible = eligible if manifest else sources
    if len(eligible) != len(rows) or not (has_matches or len(rows) == 1):
        return {}
    in_order = (
        sorted(rows, key=lambda request: request.labels.time or 0),
        sorted(eligible, key=lambda candidate: candidate.source.time or 0),
    )
    return dict(zip(*in_order, strict=True))


class SourcesByContent:
    """The stored sources with one digest, indexed because a test card can have thousands."""

    def __init__(self, stored_sources: list[StoredSource]) -> None:
        self.present_by_path: dict[str, StoredSource] = {}
        """By path: sources whose files still exist or that came from memory."""
        self._by_airing: dict[AiringKey | None, StoredSource] = {}
        self._absent_by_key: dict[tuple[bool, object], dict[StoredSource, None]] = defaultdict(dict)
        for stored in sorted(stored_sources, key=lambda stored: not stored.source.removed):
            source = stored.source
            self._by_airing[get_airing_key(source)] = stored
            if not (source.removed or content.is_file_missing(source)):
                self.present_by_path[source.path] = stored
                continue
            for move_key in {*_get_move_keys(source.path, source.stamp), source.time, source.recording_start, None}:
                self._absent_by_key[source.removed, move_key][stored] = None

    def find_by_airing(self, airing: AiringKey | None) -> StoredSource | None:
        return airing and self._by_airing.get(airing)

    def find_moved(
        self, request: Input, current: ContentIdentity, matched_keys: set[tuple[int, int]]
    ) -> StoredSource | None:
        """The source with a missing file that `request` was moved from, matched by file name, mtime or time."""
        for move_key in (
            [*_get_move_keys(request.path, current.stamp), request.labels.time, None] if current.stamp else []
        ):
            candidates = self._absent_by_key[False, move_key]
            while candidates and (first := next(iter(candidates))).key in matched_keys:
                del candidates[first]
            # Identical frames are common, so a frame also needs a matching name, mtime or per-file time.
            is_weak_key = (
                not isinstance(move_key, tuple) and request.labels.recording is not None and not current.is_video
            )
            if is_weak_key and not (request.frame_duration and move_key is not None):
                continue
            if stored := next(
                (
                    candidate
                    for candidate in candidates
                    if candidate.key not in matched_keys and has_compatible_labels(request, candidate.source)
                ),
                None,
            ):
                return stored
        return None

    def find_removed(self, request: Input, current: ContentIdentity) -> StoredSource | None:
        """A removed source that `request` would restore. A copy that is still present overrides the removal."""
        is_frame = request.labels.recording is not None and not current.is_video
        move_key = _get_move_keys(request.path, current.stamp)[-1] if is_frame else None
        candidates = () if self.present_by_path and not is_frame else self._absent_by_key[True, move_key]
        return next((stored for stored in candidates if has_compatible_labels(request, stored.source)), None)


def _get_move_keys(path: str, stamp: list[int]) -> list[tuple[str, object]]:
    """Attributes that usually survive a move: the file name and mtime."""
    return [("name", PurePath(path).name), ("written", stamp[1] if stamp else None)]
