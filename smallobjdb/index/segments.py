"""The segment life cycle and merge policy that all segmented indexes use.

A segment is immutable, and indexes one range of picture ids. A writer stores a segment's parts under a new id, in any
number of commits, and then publishes a manifest that lists it. Publishing deletes all unlisted parts: those of merged
segments, and those of interrupted merges.
"""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from smallobjdb.storage.keyspace import Keyspace, WritableKeyspace, pack_key, unpack_key
from smallobjdb.storage.schema import Schema

MAX_SIZE_RATIO = 2  # a segment merges with its newer neighbours once it is at most this multiple of their size
MAX_REMOVED_FRACTION = 0.3  # a segment with a larger fraction of removed entries is rewritten


@dataclass
class Segment:
    id: int
    quantiser: int
    """The id of the quantiser that sorted its entries into cells."""
    first: int
    """[first, end) is the range of local ids that the segment covers."""
    end: int
    entries: int
    removed: int = 0
    """How many of its entries belong to removed pictures."""
    moved: int = 0
    """The count of entries before `first`, which a newer segment supersedes."""

    @property
    def live(self) -> int:
        return max(0, self.entries - self.removed - self.moved)


@dataclass
class SegmentManifest:
    segments: list[Segment] = field(default_factory=list)
    """In the order of their ranges, which do not overlap."""
    quantiser: int = 0
    """The id of the quantiser for new segments; 0 before one is trained."""
    trained_on: int = 0
    """The entry count when that quantiser was trained."""
    removed: int = 0
    """How many entries have been removed since."""
    next_id: int = 1

    @property
    def end(self) -> int:
        return self.segments[-1].end if self.segments else 0

    def allocate_id(self) -> int:
        self.next_id += 1
        return self.next_id - 1

    def allocate_quantiser(self, trained_on: int) -> int:
        self.quantiser, self.trained_on, self.removed = self.allocate_id(), trained_on, 0
        return self.quantiser

    def replace_segments(self, neighbours: list[Segment], merged: Segment) -> None:
        position = self.segments.index(neighbours[0])
        self.segments[position : position + len(neighbours)] = [merged]

    def record_removals(self, ids: NDArray[np.int64], entries: NDArray[np.int64]) -> None:
        """Record that entries[i] entries of ids[i] were removed."""
        self.removed += int(entries.sum())
        for segment in self.segments:
            segment.removed += int(entries[(segment.first <= ids) & (ids < segment.end)].sum())


_SEGMENT = Schema(Segment, "id quantiser first end entries removed moved")
_MANIFEST = Schema(SegmentManifest, "segments quantiser trained_on removed next_id", nested={"segments": _SEGMENT})


@dataclass(frozen=True)
class SegmentSpaces:
    """The key spaces of one index."""

    manifest: str
    parts: tuple[str, ...]
    """Spaces whose keys begin with the id of a segment."""
    quantisers: tuple[str, ...] = ()
    """Spaces whose keys begin with the id of a quantiser."""

    def read_manifest(self, keys: Keyspace) -> SegmentManifest:
        return _MANIFEST.read(keys, self.manifest) or SegmentManifest()

    def publish_manifest(self, keys: WritableKeyspace, manifest: SegmentManifest) -> None:
        _MANIFEST.write(keys, self.manifest, b"", manifest)
        for space, part_id in self.find_orphans(keys, manifest):
            keys.clear(space, pack_key(part_id))

    def find_orphans(self, keys: Keyspace, manifest: SegmentManifest) -> list[tuple[str, int]]:
        """Return the (space, id) of each stored part that the manifest does not list."""
        segments = {segment.id for segment in manifest.segments}
        quantisers = {manifest.quantiser, *(segment.quantiser for segment in manifest.segments)}
        orphans = []
        for space in (*self.parts, *self.quantisers):
            listed = segments if space in self.parts else quantisers
            part_id = -1
            while name := next(keys.iter_keys(space, start=pack_key(part_id + 1)), None):
                if (part_id := unpack_key(name)[0]) not in listed:
                    orphans.append((space, part_id))
        return orphans


@dataclass(frozen=True)
class MergePolicy:
    """Merges adjacent segments of similar size, so an entry is rewritten about log2(n) times."""

    max_entries: float = math.inf
    max_span: float = math.inf
    """The widest range of ids that a merged segment may have."""

    def select_outdated(self, manifest: SegmentManifest) -> list[Segment]:
        """Return the oldest adjacent segments with an outdated quantiser, up to the size limits of one segment."""
        selected: list[Segment] = []
        for segment in manifest.segments:
            if segment.quantiser != manifest.quantiser and (not selected or self._can_merge([*selected, segment])):
                selected.append(segment)
            elif selected:
                break
        return selected

    def select_merge(self, manifest: SegmentManifest, thorough: bool) -> list[Segment]:
        """Return adjacent current segments to merge, or a single segment with too many removed entries."""
        max_removed_fraction = 0 if thorough else MAX_REMOVED_FRACTION
        for end in range(len(manifest.segments), 0, -1):
            selected: list[Segment] = []
            for segment in reversed(manifest.segments[:end]):
                too_large = not thorough and segment.live > MAX_SIZE_RATIO * sum(newer.live for newer in selected)
                if segment.quantiser != manifest.quantiser or (
                    selected and (too_large or not self._can_merge([segment, *selected]))
                ):
                    break
                selected.insert(0, segment)
            if len(selected) > 1 or (selected and selected[0].removed > max_removed_fraction * selected[0].entries):
                return selected
        return []

    def _can_merge(self, neighbours: list[Segment]) -> bool:
        span = neighbours[-1].end - neighbours[0].first
        return span <= self.max_span and sum(segment.live for segment in neighbours) <= self.max_entries
