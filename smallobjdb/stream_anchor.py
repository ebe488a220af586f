"""The record by which a stored source resumes its playlist, shared by media and storage."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StreamAnchor:
    """The last ingested segment, which ties later versions of a playlist to the stored timeline."""

    name: str
    sequence: int
    fingerprint: bytes
    start: float
    """Seconds on the recording's timeline."""
    duration: float
    date: float | None
    """Unix time of the recording's second 0."""
    is_live: bool
    first_sequence: int
    """The sequence number of the segment at which the recording starts."""
