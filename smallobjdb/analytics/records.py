"""The typed records of mined and watched objects."""

import builtins
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, Literal

from smallobjdb.boxes import Box
from smallobjdb.records import Hit, ObjectKind, ObjectSize, Record, to_json_value

Origin = Literal["found", "confirmed", "rejected", "ruled out", "candidate"]
CropRole = Literal["design", "clip", "exemplar", "confirmed", "rejected"]


@dataclass(frozen=True)
class Instance(Hit):
    """One place where an object is seen, or in a recording one appearance."""

    object: int
    origin: Origin = "found"
    """Only found and confirmed count. A ruled-out one resembles a rejected one, and a candidate is a near miss."""

    @classmethod
    def columns(cls) -> list[str]:
        return ["object", *Hit.columns(), "origin"]


_ROW_KEYS = {"id": "object", "instance_count": "instances"}


@dataclass(frozen=True)
class Object(Record):
    """A thing that recurs. Its counts are over the pictures that the call has selected."""

    id: int
    name: str | None
    suggested_name: str | None
    """Its lettering, as read by the `text` extra."""
    kind: ObjectKind
    """object, overlay (a channel's fixed graphic), text (a piece of a longer line) or scene (repeated whole)."""
    size: ObjectSize
    """small, medium or large, by the share of its picture that it takes."""
    score: float
    """What `objects` sorts by. It is always over the whole archive."""
    instance_count: int
    appearances: int
    occurrences: int
    """How many of its instances are independent of each other."""
    seconds: float
    channels: int
    days: int
    first: datetime | None
    last: datetime | None
    cover: float
    """The share of a picture's features that an instance holds, on average."""
    global_cover: float
    """The share of all features that its instances hold."""
    frequency: float
    """Its occurrences, as a share of those that the archive has room for."""
    event_score: float
    """Channels times appearances, over days. It is 0 where times are unknown."""
    picture: int | None
    """With `box`, its best crop. None if it has no instance."""
    box: Box | None
    hidden: bool
    watched: bool
    designs: int
    """How many designs or clips it is watched with."""
    merged: tuple[int, ...]
    """The objects that a user has merged into it."""
    _load: Callable[[int], list[Instance]] = field(repr=False, compare=False)

    @cached_property
    def instances(self) -> list[Instance]:
        """Its rows of `Archive.instances`, read when first wanted."""
        return self._load(self.id)

    @classmethod
    def columns(cls) -> list[str]:
        return [_ROW_KEYS.get(name, name) for name in super().columns()]

    def as_row(self) -> dict[str, Any]:
        names = super().columns() + ["partial"] * self.partial
        return {_ROW_KEYS.get(name, name): to_json_value(getattr(self, name)) for name in names}


@dataclass(frozen=True)
class ScreenTime(Record):
    """How much of one object was shown within one group of `timeline`. What it is not grouped by is None."""

    object: int
    name: str | None
    channel: str | None
    day: str | None
    """An ISO date in the store's time zone, or None where the time is unknown."""
    appearances: int
    seconds: float
    """Time in which it is on screen at all: two instances at once count once."""
    mean_share: float = 0.0
    """The share of the screen that its boxes take together, on average while it is shown."""
    max_share: float = 0.0
    first: datetime | None = None
    last: datetime | None = None
    recording: str | None = None
    period: str | None = None
    """The hour, week or month, in ISO form."""
    meta: dict[str, str | None] = field(default_factory=dict)
    """The fields that it is grouped by. In a row, each is a column of its own too."""
    share_of_voice: float = 0.0
    """`seconds` as a fraction of the sum over all listed objects in the same group."""
    seconds_alone: float = 0.0
    """The part of `seconds` in which no other listed object is on screen."""
    exposures: int = 0
    """Uninterrupted periods on screen, or photos. Simultaneous or consecutive appearances count once."""

    @classmethod
    def columns_with(cls, fields: Iterable[str]) -> list[str]:
        """The columns of rows that are grouped by these fields. `meta` is among them only if a name is taken."""
        own, usual = list(fields), cls.columns()
        plain = [name for name in own if name not in usual]
        return [*usual[:4], *plain, *(name for name in usual[4:] if name != "meta" or plain != own)]

    def as_row(self) -> dict[str, Any]:
        row = super().as_row()
        return row | {name: value for name, value in self.meta.items() if name not in row}


@dataclass(frozen=True)
class MergePreview(Record):
    """What a merge would make."""

    merged: Object
    """It has the first part's id, and the first name among the parts."""
    parts: tuple[Object, ...]
    shared_instances: int
    """How many instances lie in the same place as another part's, and so would count only once."""


@dataclass(frozen=True)
class Reviewed(Record):
    """How many of one object's instances a reviewed file has changed, or with `undo` how many were taken back."""

    object: int
    name: str | None
    confirmed: int = 0
    moved: int = 0
    added: int = 0
    rejected: int = 0


@dataclass(frozen=True)
class KeptCrop(Record):
    """A small crop, or a clip's signatures, that the store keeps apart from its pictures."""

    object: int
    name: str | None
    role: CropRole
    """design or clip for a watch, exemplar for a curated object, and confirmed or rejected for a correction."""
    picture: int | None
    """The picture that it shows a part of. None for a design that was given as a file."""
    box: Box | None
    removed: bool
    """Whether that picture has been removed."""
    bytes: int
    png: builtins.bytes | None = field(repr=False)


@dataclass(frozen=True)
class Weight(Record):
    """One feature, and its score under a prior."""

    x: float
    y: float
    scale: float
    score: float


@dataclass(frozen=True)
class Mined(Record):
    """What one run of `mine` did."""

    probes: int
    """How many seeds it sampled."""
    searches: int
    """How many searches they led to."""
    new: int
    """Objects, of every kind."""
    extended: int
    complete: bool
    """False if a limit stopped it while parts of the pictures were still to be probed."""
