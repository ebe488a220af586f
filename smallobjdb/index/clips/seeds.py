"""Seeds: candidate alignments, from hash table hits that vote on the time offset."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from smallobjdb.index.clips.sequences import FrameSequence, Probes, Times
from smallobjdb.index.clips.signatures import HASH_BITS, compute_signatures
from smallobjdb.index.clips.table import TICKS, Entries, Hits, is_full_frame
from smallobjdb.index.clips.timelines import read_timeline_rows
from smallobjdb.index.clips.viewports import FULL_FRAME, Viewport, unpack_viewport
from smallobjdb.storage.ids import to_local_id
from smallobjdb.storage.snapshot import Snapshot

OFFSET_BIN = 0.6  # seconds
_BURST_PICTURES = 8  # A probe has one vote per this many pictures, so that a static shot does not dominate.
_HALF_VOTE_DISTANCE = 16
_MAX_VOTE_GAP = 4.0  # Hits that are more seconds apart vote separately.


@dataclass(frozen=True)
class Seed:
    recording: int
    picture: int
    """The local id of the picture with the best hit."""
    time: float
    """The timeline time of that hit."""
    offset: float
    """Timeline time minus query time."""
    query_viewport: Viewport
    viewport: Viewport
    query_times: Times
    """The query time of every hit."""


def get_hit_times(snapshot: Snapshot, hits: Hits) -> Times:
    return (
        read_timeline_rows(snapshot, hits.entries["picture"].astype(np.int64))["start"] + hits.entries["tick"] / TICKS
    )


def make_stored_probes(footage: FrameSequence, entries: Entries) -> Probes:
    """Return probes for stored footage, with signs from its hash `entries` and magnitudes from its coarser samples."""
    last = len(footage.times) - 1
    order = np.argsort(footage.pictures, kind="stable")
    starts = footage.picture_starts[
        order[np.searchsorted(to_local_id(footage.pictures[order]), entries["picture"]).clip(max=last)]
    ]
    samples = np.searchsorted(footage.times, starts + (entries["tick"] - 0.5) / TICKS).clip(max=last)
    stored, groups = np.unique(entries["viewport"], axis=0, return_inverse=True)
    viewports, values = (
        [unpack_viewport(encoded) for encoded in stored],
        np.empty((len(samples), HASH_BITS), np.float32),
    )
    for group, viewport in enumerate(viewports):
        indices = np.flatnonzero(groups == group)
        values[indices] = compute_signatures(footage.spectra[samples[indices]], viewport)[:, :HASH_BITS]
    bits = np.unpackbits(entries["hash"].astype(">u8")[:, None].view(np.uint8), axis=1)
    signs = 2 * bits.astype(np.float32) - 1
    return Probes(samples, [viewports[group] for group in groups.tolist()], signs * (signs * values).clip(1e-6))


def _find_first_indices(*keys: NDArray) -> NDArray[np.int64]:
    """Return the first index of each group of equal rows in the sorted columns `keys`."""
    return np.flatnonzero(np.append(True, np.any([column[1:] != column[:-1] for column in keys], axis=0)))


def vote_on_offsets(
    snapshot: Snapshot, query: FrameSequence, probes: Probes, hits: Hits, min_votes: float
) -> Iterator[Seed]:
    """Yield the seeds with at least `min_votes`, best first. A hit at Hamming distance 0 is one vote."""
    if not len(hits.probes):
        return
    bursts = hits.entries["picture"].astype(np.int64) // _BURST_PICTURES * len(probes.sample_indices) + hits.probes
    order = np.argsort(bursts * 256 + hits.distances)
    hits = hits[order[_find_first_indices(bursts[order])]]
    recordings = read_timeline_rows(snapshot, hits.entries["picture"].astype(np.int64))["recording"]
    times, query_times = get_hit_times(snapshot, hits), query.times[probes.sample_indices[hits.probes]]
    is_query_full_frame = np.array([viewport == FULL_FRAME for viewport in probes.viewports])[hits.probes]
    bins = (
        4 * np.floor((times - query_times) / OFFSET_BIN).astype(np.int64)
        + 2 * is_full_frame(hits.entries)
        + is_query_full_frame
    )
    order = np.lexsort((query_times, bins, recordings))
    first_indices = _find_first_indices(
        recordings[order], bins[order], np.cumsum(np.diff(query_times[order], prepend=0) > _MAX_VOTE_GAP)
    )
    votes = np.add.reduceat(1 / (1 + (hits.distances[order] / _HALF_VOTE_DISTANCE) ** 3), first_indices)
    ends = np.append(first_indices[1:], len(order))
    for group in np.argsort(-votes, kind="stable")[: np.count_nonzero(votes >= min_votes)].tolist():
        members = order[first_indices[group] : ends[group]]
        best = members[hits.distances[members].argmin()]
        yield Seed(
            int(recordings[best]),
            int(hits.entries["picture"][best]),
            float(times[best]),
            float(times[best] - query_times[best]),
            probes.viewports[hits.probes[best]],
            unpack_viewport(hits.entries["viewport"][best]),
            query_times[members],
        )
