"""Disk usage by part, from the size that each commit records for every key space in the header."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from smallobjdb.pixels.runs import GROUP_SPACE, PREVIEW_SPACE
from smallobjdb.storage.pictures import compute_durations
from smallobjdb.storage.snapshot import Snapshot

PARTS = "pixels", "features", "scenes", "clips", "links", "other"


def classify_space(space: str) -> str:
    if space in (PREVIEW_SPACE, GROUP_SPACE):
        return "pixels"
    if space.endswith(".sift") or space.startswith("regions."):
        return "features"
    return {"scenes": "scenes", "clips": "clips", "link": "links"}.get(space.partition(".")[0], "other")


@dataclass(frozen=True)
class DiskUsage:
    """Of one store, or added up over several."""

    used: Counter[str] = field(default_factory=Counter)
    recorded_bytes: float = 0
    recorded_seconds: float = 0

    def __add__(self, other: DiskUsage) -> DiskUsage:
        seconds = self.recorded_seconds + other.recorded_seconds
        return DiskUsage(self.used + other.used, self.recorded_bytes + other.recorded_bytes, seconds)

    def get_part_bytes(self, file_bytes: int) -> dict[str, int]:
        """Return the bytes of each part. `free` is the free pages, which later commits reuse and `compact` releases."""
        return {part: self.used[part] for part in PARTS} | {"free": max(0, file_bytes - self.used.total())}

    @property
    def index_bytes(self) -> int:
        """The working set of searches and joins, which read pixels and records only for their candidates."""
        return self.used.total() - self.used["pixels"] - self.used["other"]

    @property
    def channel_hour_bytes(self) -> int | None:
        return round(3600 * self.recorded_bytes / self.recorded_seconds) if self.recorded_seconds else None


def measure_disk_usage(snapshot: Snapshot) -> DiskUsage:
    """Measure one store. Space that recordings share with photos is apportioned by feature or picture count."""
    sizes, used = snapshot.header.sizes, Counter[str]()
    for space, size in sizes.items():
        used[classify_space(space)] += max(size, 0)
    rows = snapshot.rows.load_all()
    is_frame = rows["recording"] != 0
    if not is_frame.any():
        return DiskUsage(used)
    picture_fraction = np.count_nonzero(is_frame) / snapshot.header.pictures
    feature_fraction = int(rows["stored"][is_frame].sum()) / max(snapshot.header.features, 1)
    exclusive_bytes = (
        used["clips"] + sizes.get(GROUP_SPACE, 0) + (sizes.get(PREVIEW_SPACE, 0) if picture_fraction == 1 else 0)
    )
    shared_bytes = feature_fraction * used["features"] + picture_fraction * (
        used["scenes"] + used["links"] + used["other"]
    )
    return DiskUsage(used, float(exclusive_bytes + shared_bytes), float(compute_durations(rows[is_frame]).sum()))
