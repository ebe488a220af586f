"""The input of reports and exports: object instances, query hits, clip airings or repeats."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from smallobjdb.analytics.records import Instance, Object
from smallobjdb.api import Archive
from smallobjdb.api.clips import MIN_REPEAT_SECONDS, Repeat
from smallobjdb.api.context import Filters
from smallobjdb.api.pictures import Picture
from smallobjdb.boxes import Box
from smallobjdb.errors import NotFoundError
from smallobjdb.records import PictureLocation


@dataclass(frozen=True)
class FindingSubject:
    """What a row is an occurrence of: an object, a repeat or a query."""

    id: int
    name: str | None
    noun: str = "Object"

    @property
    def label(self) -> str:
        """The name, or else the id. Suggested names are unverified, so they are never used."""
        return self.name or f"{self.noun} {self.id}"


@dataclass(frozen=True)
class Finding:
    """A result row, with its subject and its picture."""

    subject: FindingSubject
    row: PictureLocation
    picture: Picture

    @property
    def box(self) -> Box:
        """The row's box, or the whole picture for a repeat or a scene."""
        return getattr(self.row, "box", (0, 0, self.picture.width, self.picture.height))

    @property
    def confidence(self) -> float:
        return getattr(self.row, "confidence", 1.0)

    @property
    def duration(self) -> float | None:
        return None if self.row.start is None or self.row.end is None else round(self.row.end - self.row.start, 3)

    def as_row(self) -> dict[str, Any]:
        extra_columns = {"duration": self.duration, "width": self.picture.width, "height": self.picture.height}
        return self.row.as_row() | extra_columns | {"name": self.subject.name, "page": self.picture.page}


@dataclass(frozen=True)
class Findings:
    kind: type[PictureLocation]
    subjects: list[FindingSubject]
    """Includes subjects that have no rows."""
    rows: list[Finding]
    min_confidence: float = 0.0
    """The threshold with which `rows` was filtered."""

    @property
    def columns(self) -> list[str]:
        record_columns = self.kind.columns()
        with_name = [record_columns[0], "name", *record_columns[1:]] if self.kind is Instance else record_columns
        return list(dict.fromkeys([*with_name, "duration", "width", "height", "page"]))


def collect_object_findings(
    archive: Archive, objects: Iterable[Object], rows: Sequence[Instance], min_confidence: float = 0.0
) -> Findings:
    subjects = {object.id: FindingSubject(object.id, object.name) for object in objects}
    findings = _load_findings(archive, [(subjects[row.object], row) for row in rows])
    return Findings(Instance, list(subjects.values()), findings, min_confidence)


def collect_repeat_findings(archive: Archive, rows: Sequence[Repeat]) -> Findings:
    subjects = {row.repeat: FindingSubject(row.repeat, None, "Repeat") for row in rows}
    return Findings(
        Repeat, list(subjects.values()), _load_findings(archive, [(subjects[row.repeat], row) for row in rows])
    )


def collect_search_findings(
    archive: Archive, name: str, kind: type[PictureLocation], rows: Sequence[PictureLocation]
) -> Findings:
    subject = FindingSubject(1, name)
    return Findings(kind, [subject], _load_findings(archive, [(subject, row) for row in rows]))


def select_repeats(
    archive: Archive, repeat_ids: bool | Iterable[int], min_seconds: float, filters: Filters
) -> list[Repeat]:
    """Return the airings of `repeat_ids`, with no default minimum duration, or of all repeats if it is True."""
    if not isinstance(repeat_ids, Iterable):
        return archive.repeats(min_seconds=min_seconds or MIN_REPEAT_SECONDS, **filters)
    rows: list[Repeat] = []
    for repeat_id in dict.fromkeys(repeat_ids):
        if not archive.repeats(repeat=repeat_id, min_seconds=0, limit=1):
            raise NotFoundError(f"There is no repeat {repeat_id}; `repeats` lists them.")
        rows += archive.repeats(repeat=repeat_id, min_seconds=min_seconds, **filters)
    return rows


def get_time_sort_key(row: PictureLocation) -> tuple[float, str, float]:
    """Return a chronological sort key. Undated rows sort last."""
    return row.time.timestamp() if row.time else float("inf"), row.recording or row.path, row.start or 0


def _load_findings(archive: Archive, pairs: list[tuple[FindingSubject, PictureLocation]]) -> list[Finding]:
    pictures = {picture: archive.picture(picture) for picture in {row.picture for _, row in pairs}}
    return [Finding(subject, row, pictures[row.picture]) for subject, row in pairs]
