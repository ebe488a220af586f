"""The planned action for one input, and its result row."""

from dataclasses import dataclass, field

from smallobjdb.ingest.inputs import Input
from smallobjdb.records import IngestResult, IngestStatus
from smallobjdb.storage.sources import FailureRecord, Source, StoredGap

_MAX_REPORTED_GAPS = 8


@dataclass(eq=False)
class IngestPlan:
    input: Input
    status: IngestStatus
    shard: int = 0
    source: Source | None = None
    """What to write, with the input's labels applied."""
    stored: Source | None = None
    """The stored version of the source, if any."""
    cause: str | None = None
    digest: bytes = b""
    failure: FailureRecord | None = None
    """The stored failure record for this path."""
    replaces: list[tuple[int, int]] = field(default_factory=list)
    """The (shard, id) of each source to remove when this one is committed."""
    previous_part: Source | None = None
    """The stored video that this one follows in its recording."""

    @property
    def needs_reading(self) -> bool:
        return self.status in ("added", "replaced", "resumed")

    @property
    def is_time_ignored(self) -> bool:
        """Whether the time specified for its directory was ignored in favour of the stored time."""
        requested_time, source = self.input.labels.time, self.source
        return bool(
            source
            and self.stored
            and not self.input.is_explicit
            and requested_time not in (None, source.recording_start)
        )

    @property
    def new_time(self) -> float | None:
        """The source's time, if this plan stores it for the first time or changes it."""
        if self.source is None or self.status.startswith("failed"):
            return None
        return None if self.stored and self.stored.time == self.source.time else self.source.time

    def to_result(self) -> IngestResult:
        source, cause = self.source if self.status not in ("failed", "failed-before") else None, self.cause
        item_id = self.input.labels.meta.get("id")
        if source is None:
            return IngestResult(self.input.path, self.status, 0, 0, cause, id=item_id)
        stored_gaps = set(self.stored.gaps) if self.stored else set()
        unread = [gap for gap in source.gaps if gap.kind == "unread" and gap not in stored_gaps]
        if unread:
            suffix = f"; and {len(unread) - _MAX_REPORTED_GAPS} more" if len(unread) > _MAX_REPORTED_GAPS else ""
            cause = "; ".join(_format_gap(source, gap) for gap in unread[:_MAX_REPORTED_GAPS]) + suffix
        pictures = sum(count for _, count in source.pictures)
        return IngestResult(
            self.input.path, self.status, pictures, source.damaged, cause, source.list_gap_rows(), item_id
        )


def _format_gap(source: Source, gap: StoredGap) -> str:
    programme = f" of {source.get_labels(gap.recording)[1]}" if len(source.tracks) > 1 else ""
    return f"seconds {round(gap.start, 1):g} to {round(gap.end, 1):g}{programme} are unread, as {gap.cause}"
