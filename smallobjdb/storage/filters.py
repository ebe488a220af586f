"""Picture filters: by channel, time range and metadata fields."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from smallobjdb.fields import Fields, list_match_texts
from smallobjdb.storage.pictures import Rows, compute_durations, hash_name

# A span that ends exactly at a bound may exceed it by a rounding error.
_TIME_TOLERANCE_SECONDS = 1e-4


@dataclass(frozen=True)
class PictureFilter:
    channels: tuple[str, ...] = ()
    """A picture must be in one of these channels."""
    since: float | None = None
    """Inclusive."""
    until: float | None = None
    """Exclusive."""
    where: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """Every field must have one of these texts among its `list_match_texts`."""
    undated: bool = False
    """Select only pictures without a time."""

    def __bool__(self) -> bool:
        return bool(self.channels or self.where) or self.has_time_range or self.undated

    @property
    def has_time_range(self) -> bool:
        return self.since is not None or self.until is not None

    def make_undated_filter(self) -> PictureFilter:
        """Return the selection of the pictures that the time range excludes only because they have no time."""
        return PictureFilter(self.channels, where=self.where, undated=True)

    def match_rows(self, rows: Rows) -> NDArray[np.bool_]:
        """Apply every filter but `where`. A picture is in the time range if any part of its span is."""
        mask = rows["alive"].copy()
        if self.channels:
            mask &= np.isin(rows["channel"], np.array([hash_name(name) for name in self.channels], np.uint64))
        if self.undated:
            mask &= np.isnan(rows["time"])
        if self.since is not None:
            mask &= (rows["time"] >= self.since) | (
                rows["time"] + compute_durations(rows) > self.since + _TIME_TOLERANCE_SECONDS
            )
        if self.until is not None:
            mask &= rows["time"] < self.until - _TIME_TOLERANCE_SECONDS
        return mask

    def match_instant(self, channel: str | None, time: float | None, meta: Fields) -> bool:
        """Apply every filter to one source or failure at a single instant."""
        if self.has_time_range if time is None else self.undated:
            return False
        return (
            (not self.channels or channel in self.channels)
            and (self.since is None or time is None or time >= self.since - _TIME_TOLERANCE_SECONDS)
            and (self.until is None or time is None or time < self.until - _TIME_TOLERANCE_SECONDS)
            and all(name in meta and not list_match_texts(meta[name]).isdisjoint(texts) for name, texts in self.where)
        )

    def clip_span(self, time: float, seconds: float) -> tuple[float, float]:
        """Return the part of a span that is in the time range, as offsets in seconds from `time`."""
        start_offset = 0.0 if self.since is None else max(0.0, self.since - time)
        return start_offset, seconds if self.until is None else min(seconds, self.until - time)


EMPTY_FILTER = PictureFilter()
