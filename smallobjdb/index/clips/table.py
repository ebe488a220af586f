"""The hash table: an entry for each sample and viewport, in segments sorted by hash.

A hash starts with its lowest frequencies, which edits change least. A probe reads the pages that share its prefix, and
repeats that for each combination of its least reliable bits flipped (multi-probe hashing).
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from smallobjdb.index.clips.signatures import (
    HASH_BITS,
    compute_signatures,
    compute_thumbnail_signatures,
    pack_hashes,
    select_hashed_samples,
)
from smallobjdb.index.clips.spectra import Floats, Spectra
from smallobjdb.index.clips.viewports import FULL_FRAME, STEPS, make_portrait_crop, unpack_viewport
from smallobjdb.index.segments import Segment, SegmentSpaces
from smallobjdb.jit import kernel
from smallobjdb.simd import count_bits
from smallobjdb.storage.keyspace import Keyspace, WritableKeyspace, pack_key
from smallobjdb.storage.snapshot import Snapshot

Integers = NDArray[np.int64]
Entries = NDArray[np.void]

DIRECTORY_SPACE, PAGE_SPACE = "clips.directory", "clips.hashes"
SPACES = SegmentSpaces("clips.table", (DIRECTORY_SPACE, PAGE_SPACE))

ENTRY = np.dtype([("hash", "<u8"), ("picture", "<u4"), ("tick", "<u2"), ("viewport", "u1", 4)])
TICKS = 100  # Offsets are stored in hundredths of a second.
PAGE_ENTRIES = 226  # With LMDB's header and the checksum, these fit 4 kB.
_FULL_FRAME = np.array([0, 0, STEPS, STEPS], np.uint8)
_MIN_CHANGE = 4  # The minimum Hamming distance between consecutive entries.


@dataclass(frozen=True)
class HashProbeOptions:
    """The search effort of a lookup."""

    flips: int
    """The number of least reliable bits that are probed with both values."""
    max_distance: int
    """In [0, 128]; a reliable bit counts three times. Unrelated hashes are about 64 apart."""
    max_pages: int = 1 << 20
    """The number of pages read on each side of a probe's position."""


@dataclass(frozen=True)
class Hits:
    probes: Integers
    entries: Entries
    distances: Integers

    def __getitem__(self, indices: NDArray) -> Hits:
        return Hits(self.probes[indices], self.entries[indices], self.distances[indices])


def make_entries(
    offsets: Floats, spectra: Spectra, cells: Floats, viewports: NDArray[np.uint8], aspect_ratio: float
) -> Entries:
    """Return the hash entries of one picture's samples, with a picture id of zero."""
    entries, ticks = [], [min(round(offset * TICKS), 0xFFFF) for offset in offsets.tolist()]
    for viewport in (_FULL_FRAME, *viewports[viewports[:, 2] > 0]):
        values = (
            compute_signatures(spectra, FULL_FRAME)
            if viewport is _FULL_FRAME
            else compute_thumbnail_signatures(cells, unpack_viewport(viewport))
        )
        hashes = pack_hashes(values > 0).tolist()
        entries += [
            (hashes[sample], 0, ticks[sample], viewport)
            for sample in select_hashed_samples(values, _MIN_CHANGE).tolist()
        ]
    for crop in make_portrait_crop(aspect_ratio):  # One entry per picture is enough to seed an alignment.
        values = compute_thumbnail_signatures(cells[:1], unpack_viewport(crop))
        entries += [(pack_hashes(values > 0)[0], 0, ticks[0], crop)] * len(select_hashed_samples(values, _MIN_CHANGE))
    return np.array(entries, ENTRY)


def write_segment(keys: WritableKeyspace, segment_id: int, entries: Entries) -> None:
    entries = entries.take(np.argsort(entries["hash"], kind="stable"))
    keys.put(DIRECTORY_SPACE, pack_key(segment_id), entries["hash"][::PAGE_ENTRIES])
    for page, first in enumerate(range(0, len(entries), PAGE_ENTRIES)):
        keys.put(PAGE_SPACE, pack_key(segment_id, page), entries[first : first + PAGE_ENTRIES].tobytes())


def append_segment(keys: WritableKeyspace, entries: Entries, end: int) -> None:
    """Add a segment for the pictures from the end of the manifest up to `end`."""
    manifest = SPACES.read_manifest(keys)
    manifest.segments.append(Segment(manifest.allocate_id(), manifest.quantiser, manifest.end, end, len(entries)))
    write_segment(keys, manifest.segments[-1].id, entries)
    SPACES.publish_manifest(keys, manifest)


def read_directory(keys: Keyspace, segment: Segment) -> NDArray[np.uint64]:
    """Return the first hash of each page of `segment`."""
    first_hashes = keys.read_array(DIRECTORY_SPACE, pack_key(segment.id), np.uint64).copy()
    if len(first_hashes) != -(-segment.entries // PAGE_ENTRIES):
        raise keys.make_damaged_error(f"the directory of segment {segment.id} of the clip hashes has the wrong size")
    return first_hashes


def read_entries(keys: Keyspace, segment: Segment, pages: list[int] | None = None) -> Entries:
    """Return the entries of the ascending `pages` of `segment`, or of all its pages."""
    page_numbers = range(-(-segment.entries // PAGE_ENTRIES)) if pages is None else pages
    return np.frombuffer(
        b"".join(keys.require_value(PAGE_SPACE, pack_key(segment.id, page)) for page in page_numbers), ENTRY
    )


def read_picture_entries(snapshot: Snapshot, first: int, end: int) -> Entries:
    """Return the entries of local picture ids [first, end), sorted by picture and time."""
    batches = [np.empty(0, ENTRY)]
    for segment in SPACES.read_manifest(snapshot).segments:
        if segment.first < end and first < segment.end:
            entries = read_entries(snapshot, segment)
            batches.append(entries[(first <= entries["picture"]) & (entries["picture"] < end)])
    entries = np.concatenate(batches)
    return entries.take(np.lexsort((entries["tick"], entries["picture"])))


def _select_pages(
    values: Floats, directory: NDArray[np.uint64], options: HashProbeOptions
) -> tuple[Integers, Integers]:
    """Return the distinct (probe, page) pairs to scan, as two arrays sorted by page."""
    depth = len(directory).bit_length()  # the prefix length that selects about one page
    uncertain_bits = np.argsort(np.abs(values[:, :depth]), axis=1)[:, : options.flips]
    probe_hashes = pack_hashes(values > 0)[:, None]
    for bit in uncertain_bits.T.astype(np.uint64):
        probe_hashes = np.hstack([probe_hashes, probe_hashes ^ (np.uint64(1 << 63) >> bit)[:, None]])
    suffix_mask = np.uint64((1 << HASH_BITS - depth) - 1)
    middle = np.searchsorted(directory, probe_hashes, "right") - 1
    first = (
        np.maximum(np.searchsorted(directory, probe_hashes & ~suffix_mask) - 1, middle - options.max_pages)
        .clip(0)
        .ravel()
    )
    counts = (
        np.minimum(
            np.searchsorted(directory, probe_hashes | suffix_mask, "right"), middle + options.max_pages + 1
        ).ravel()
        - first
    )
    pages = np.arange(counts.sum()) + np.repeat(first + counts - counts.cumsum(), counts)
    pairs = np.unique(pages * len(values) + np.repeat(np.arange(len(counts)) // probe_hashes.shape[1], counts))
    return pairs % len(values), pairs // len(values)


@kernel
def _scan_pages(
    stored: Integers, hashes: Integers, reliable_bits: Integers, pairs: Integers, max_distance: int
) -> Integers:
    """Return (n, 3): the probe, entry and distance of each hit. `pairs` (m, 2) holds a probe and a page of `stored`."""
    hits, count = np.empty((4 * PAGE_ENTRIES, 3), np.int64), 0
    for pair in range(len(pairs)):
        probe, first = pairs[pair, 0], pairs[pair, 1] * PAGE_ENTRIES
        if count + PAGE_ENTRIES > len(hits):
            hits = np.concatenate((hits, hits))
        for entry in range(first, min(first + PAGE_ENTRIES, len(stored))):
            differing_bits = stored[entry] ^ hashes[probe]
            distance = count_bits(differing_bits) + 2 * count_bits(differing_bits & reliable_bits[probe])
            if distance <= max_distance:
                hits[count, 0], hits[count, 1], hits[count, 2] = probe, entry, distance
                count += 1
    return hits[:count]


def lookup_hashes(snapshot: Snapshot, values: Floats, options: HashProbeOptions) -> Hits:
    """Return the entries within `options.max_distance` of each signature in `values`, including removed pictures."""
    batches = [(np.empty(0, np.int64), np.empty(0, ENTRY), np.empty(0, np.int64))]
    magnitudes = np.abs(values[:, :HASH_BITS])
    hashes = pack_hashes(values > 0).view(np.int64)
    reliable_bits = pack_hashes(magnitudes > np.sort(magnitudes, axis=1)[:, HASH_BITS // 2 - 1, None]).view(np.int64)
    for segment, directory in open_segments(snapshot) if len(values) else ():
        probes, pages = _select_pages(values, directory, options)
        page_numbers, slots = np.unique(pages, return_inverse=True)
        entries = read_entries(snapshot, segment, page_numbers.tolist())
        pairs = np.column_stack([probes, slots])
        matches = _scan_pages(entries["hash"].astype(np.int64), hashes, reliable_bits, pairs, options.max_distance)
        batches.append((matches[:, 0], entries.take(matches[:, 1]), matches[:, 2]))
    return Hits(*map(np.concatenate, zip(*batches, strict=True)))


def open_segments(snapshot: Snapshot) -> list[tuple[Segment, NDArray[np.uint64]]]:
    """Return each non-empty segment with its directory."""
    segments = (segment for segment in SPACES.read_manifest(snapshot).segments if segment.entries)
    return snapshot.cache.get_or_compute(
        PAGE_SPACE, lambda: [(segment, read_directory(snapshot, segment)) for segment in segments]
    )


def compute_entry_areas(entries: Entries) -> NDArray[np.float64]:
    """Return the fraction of the frame that each entry's viewport covers."""
    left, top, right, bottom = entries["viewport"].T / STEPS
    return (right - left) * (bottom - top)


def is_full_frame(entries: Entries) -> NDArray[np.bool_]:
    """Return which `entries` are of the full frame."""
    return (entries["viewport"] == _FULL_FRAME).all(axis=1)
