"""The typed records that calls return. The command line prints the same fields under the same names."""

from dataclasses import dataclass, field, fields
from datetime import UTC, datetime, timedelta
from typing import Any, Literal
from zoneinfo import ZoneInfo

from smallobjdb.boxes import Box
from smallobjdb.fields import Fields

ObjectKind = Literal["object", "overlay", "text", "scenery", "scene"]
ObjectSize = Literal["small", "medium", "large"]
SourceKind = Literal["photo", "frame", "video"]
GapKind = Literal["unread", "lost", "black", "frozen"]
IngestStatus = Literal[
    "added",
    "replaced",
    "resumed",
    "unchanged",
    "updated",
    "moved",
    "refreshed",
    "duplicate",
    "removed",
    "missing",
    "failed",
    "failed-before",
    "passed-over",
]


def to_datetime(seconds: float | None, zone: ZoneInfo) -> datetime | None:
    """Convert Unix seconds to an aware datetime, rounded to 1 ms. None and NaN give None."""
    if seconds is None or seconds != seconds:
        return None
    return (datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=round(seconds * 1000))).astimezone(zone)


@dataclass(frozen=True)
class Record:
    partial: bool = field(default=False, kw_only=True, repr=False)
    """True if a shard was unreachable, so rows may be missing. `as_row` includes it only when True."""

    @classmethod
    def columns(cls) -> list[str]:
        """Return the keys of `as_row`: the fields with `repr=True`."""
        return [column.name for column in fields(cls) if column.repr]

    def as_row(self) -> dict[str, Any]:
        """Return the fields as JSON-serialisable values."""
        return {name: to_json_value(getattr(self, name)) for name in self.columns() + ["partial"] * self.partial}


def to_json_value(value: Any) -> Any:
    if isinstance(value, datetime):
        return value.isoformat(timespec="milliseconds" if value.microsecond else "seconds")
    if isinstance(value, Record):
        return value.as_row()
    return [to_json_value(element) for element in value] if isinstance(value, (tuple, list)) else value


@dataclass(frozen=True)
class SourceRecord(Record):
    """A record with a source's `meta`."""

    id: str | int | None = field(default=None, kw_only=True)
    """The caller's id: that of the `Item`, or a field named id."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "id", vars(self)["meta"].get("id"))

    @classmethod
    def columns(cls) -> list[str]:
        return sorted(super().columns(), key=lambda name: name == "id")


@dataclass(frozen=True)
class PictureLocation(SourceRecord):
    """The location of a picture, or of a time range of a recording identified by its first picture."""

    path: str
    picture: int
    channel: str | None
    time: datetime | None
    start: float | None
    """Seconds from the start of the recording; None for a photo."""
    end: float | None
    recording: str | None
    meta: Fields


@dataclass(frozen=True)
class Hit(PictureLocation):
    box: Box
    """x, y, width and height in the picture as displayed: full size, upright, square pixels."""
    confidence: float
    """The probability that this row is a true match."""
    duration: float | None = field(default=None, kw_only=True)
    """Seconds from `start` to `end`; None for a photo."""
    width: int = field(default=0, kw_only=True)
    """The picture's displayed width."""
    height: int = field(default=0, kw_only=True)


@dataclass(frozen=True)
class QueryHit(Hit):
    """A row of `query`."""

    is_part: bool = field(default=False, kw_only=True)
    """True if only the main part of a logo's artwork matches, such as its wordmark without its symbol."""


@dataclass(frozen=True)
class RecordingGap(Record):
    """A time range of a recording with no usable pictures."""

    start: float
    end: float
    kind: GapKind
    """unread (in the file, but not decoded), lost (never recorded), black or frozen."""
    cause: str
    recording: str | None


@dataclass(frozen=True)
class IngestResult(Record):
    """The outcome of ingesting one input."""

    path: str
    status: IngestStatus
    """Only the `report` callback receives passed-over."""
    pictures: int
    damaged: int
    """The number of time ranges skipped in a video."""
    cause: str | None
    """Why the input, or part of it, could not be read."""
    gaps: list[RecordingGap] = field(default_factory=list)
    id: str | int | None = None
    """The caller's id: that of the `Item`, or a field named id."""


@dataclass(frozen=True)
class ListedSource(PictureLocation):
    """An ingested file or array, with its first picture."""

    kind: SourceKind
    pictures: int
    width: int
    height: int
    size: int
    damaged: int
    complete: bool
    """False if the video's ingest was interrupted. The next run resumes it."""
    ingested: datetime | None
    time_source: str | None
    """Where the time came from: given, manifest, pattern, exif, container, broadcast or previous-part."""
    gaps: list[RecordingGap]


@dataclass(frozen=True)
class FailedSource(SourceRecord):
    """A file that could not be read, or that was skipped."""

    path: str
    cause: str
    channel: str | None
    time: datetime | None
    recording: str | None
    meta: Fields
    tried: datetime | None


@dataclass(frozen=True)
class StoreInfo(Record):
    pictures: int
    features: int
    bytes: int
    parts: dict[str, int]
    """Bytes by part: pixels, features, scenes, clips, links, other, and free (what `compact` would reclaim)."""
    channel_hour_bytes: int | None
    """Bytes per recorded hour, after `compact`. None without recordings."""
    index_memory_bytes: int
    """The page cache that keeps every index in memory, over all shards."""
    disk_free_bytes: int
    """Free space on the store's disk. With shards, the minimum over their disks."""
    sources: int
    shards: int
    format: int
    model: str
    settings: dict[str, Any]


@dataclass(frozen=True)
class RemovalResult(Record):
    path: str
    pictures: int
    """The number of pictures that were removed entirely."""
    whole: bool
    """False if part of the recording remains."""


@dataclass(frozen=True)
class RelocationResult(Record):
    path: str
    was: str


@dataclass(frozen=True)
class Fault(Record):
    store: str
    part: str
    problem: str
    derived: bool
    """Whether it can be rebuilt from the rest of the store."""
    repaired: bool = False


@dataclass(frozen=True)
class CompactionResult(Record):
    store: str
    bytes_before: int
    bytes: int
