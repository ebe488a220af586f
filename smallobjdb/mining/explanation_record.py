"""The rows of `mine --explain`."""

from dataclasses import dataclass

from smallobjdb.boxes import Box
from smallobjdb.records import Record


@dataclass(frozen=True)
class Reason(Record):
    """One decision about an object."""

    object: int
    decision: str
    """`kind`, `rank` or `instance`."""
    picture: int | None
    box: Box | None
    why: str
