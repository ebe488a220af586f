"""Maintenance of the frame samples and their hash table as pictures are added and removed."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from smallobjdb.errors import DamagedError
from smallobjdb.index.clips import pages, table
from smallobjdb.index.clips.pages import PAGE_PICTURES, SAMPLES_SPACE
from smallobjdb.index.clips.samples import FrameSamples, SpanDescription, describe_samples
from smallobjdb.index.clips.spectra import render_thumbnails
from smallobjdb.index.clips.table import SPACES, Entries
from smallobjdb.index.protocol import Index, RemovedPictures
from smallobjdb.index.segments import MergePolicy, Segment, SegmentManifest
from smallobjdb.media.keyframes import make_thumbnail
from smallobjdb.pixels.decoding import read_grey
from smallobjdb.pixels.runs import Run
from smallobjdb.storage.ids import get_shard_number, to_local_id
from smallobjdb.storage.keyspace import pack_key, unpack_key
from smallobjdb.storage.snapshot import Snapshot, Transaction
from smallobjdb.storage.store import Store

POLICY = MergePolicy(max_entries=1 << 22)  # This bounds a commit at 76 MB.
_REBUILD_BATCH_PICTURES = 64 * PAGE_PICTURES


class ClipHashes(Index):
    name = "clips"
    needs_features = False

    def add(self, transaction: Transaction, runs: list[Run]) -> None:
        descriptions = {
            run.id + offset: description
            for run in runs
            for offset, description in enumerate(run.samples)
            if description
        }
        table.append_segment(transaction, _store_samples(transaction, descriptions), transaction.header.next_picture)

    def remove(self, transaction: Transaction, removal: RemovedPictures) -> None:
        """Delete the samples immediately. Searches skip their hash entries until a merge drops them."""
        ids = to_local_id(removal.pictures[get_shard_number(removal.pictures) == transaction.shard])
        manifest = SPACES.read_manifest(transaction)
        for page in np.unique(ids // PAGE_PICTURES).tolist():
            erased = pages.write_samples(transaction, dict.fromkeys(ids[ids // PAGE_PICTURES == page].tolist()))
            counts = [len(samples.offsets) for samples in erased.values()]
            manifest.record_removals(np.array(list(erased), np.int64), np.array(counts, np.int64))
        SPACES.publish_manifest(transaction, manifest)

    def merge(self, store: Store, added: list[Run], *, thorough: bool = False) -> None:
        with store.read() as snapshot:
            manifest = SPACES.read_manifest(snapshot)
        while merge_inputs := POLICY.select_merge(manifest, thorough):
            with store.write() as transaction:
                entries = np.concatenate([table.read_entries(transaction, segment) for segment in merge_inputs])
                if any(segment.removed for segment in merge_inputs):
                    entries = entries[transaction.rows.get_rows(entries["picture"].astype(np.int64))["alive"]]
                merged = Segment(
                    manifest.allocate_id(),
                    manifest.quantiser,
                    merge_inputs[0].first,
                    merge_inputs[-1].end,
                    len(entries),
                )
                table.write_segment(transaction, merged.id, entries)
                manifest.replace_segments(merge_inputs, merged)
                SPACES.publish_manifest(transaction, manifest)

    def check(self, snapshot: Snapshot) -> Iterator[str]:
        segments = SPACES.read_manifest(snapshot).segments
        if [0, *(covered.end for covered in segments)] != [
            *(covered.first for covered in segments),
            snapshot.header.next_picture,
        ]:
            yield "the clip hashes do not cover every picture"
        for segment in segments:
            entries = table.read_entries(snapshot, segment)
            hashes, pictures = entries["hash"], entries["picture"]
            if (
                len(entries) != segment.entries
                or (hashes[1:] < hashes[:-1]).any()
                or ((pictures < segment.first) | (pictures >= segment.end)).any()
                or not np.array_equal(hashes[:: table.PAGE_ENTRIES], table.read_directory(snapshot, segment))
            ):
                yield f"the clip hashes of pictures {segment.first} to {segment.end - 1} are out of order"
        for name in snapshot.iter_keys(SAMPLES_SPACE):
            picture_ids = np.array(list(pages.read_page(snapshot, *unpack_key(name))))
            if (
                picture_ids.max() >= snapshot.header.next_picture
                or not snapshot.rows.get_rows(picture_ids)["alive"].all()
            ):
                yield f"removed pictures have frame samples among ids {picture_ids.min()} to {picture_ids.max()}"

    def rebuild(self, store: Store) -> None:
        """Rebuild the hash table. A keyframe without stored samples becomes its own single sample."""
        with store.write() as transaction:
            SPACES.publish_manifest(transaction, SegmentManifest())
            pictures = transaction.header.next_picture
        for first in range(0, pictures, _REBUILD_BATCH_PICTURES):
            end = min(first + _REBUILD_BATCH_PICTURES, pictures)
            with store.write() as transaction:
                entries = [
                    _restore_page(transaction, first_picture // PAGE_PICTURES)
                    for first_picture in range(first, end, PAGE_PICTURES)
                ]
                table.append_segment(transaction, np.concatenate(entries), end)
            self.merge(store, [])


def _store_samples(transaction: Transaction, descriptions: Mapping[int, SpanDescription]) -> Entries:
    """Write the samples in `descriptions`, and return their hash entries."""
    pages.write_samples(transaction, {picture: description.samples for picture, description in descriptions.items()})
    entries = np.concatenate(
        [np.empty(0, table.ENTRY), *(description.entries for description in descriptions.values())]
    )
    entries["picture"] = np.repeat(
        list(descriptions), [len(description.entries) for description in descriptions.values()]
    )
    return entries


def _rebuild_entries(samples: FrameSamples, grey: NDArray[np.uint8] | None, aspect_ratio: float) -> SpanDescription:
    """Recompute the entries of `samples`. `grey` replaces the first, since a spectrum cannot resolve a small inset."""
    cells = render_thumbnails(samples.spectra)
    if grey is not None:
        cells[0] = make_thumbnail(grey)
    return SpanDescription(
        samples, table.make_entries(samples.offsets, samples.spectra, cells, samples.viewports, aspect_ratio)
    )


def _restore_page(transaction: Transaction, page: int) -> Entries:
    try:
        samples_by_picture = pages.read_page(transaction, page)
    except DamagedError:
        samples_by_picture = {}
    ids = np.arange(page * PAGE_PICTURES, min((page + 1) * PAGE_PICTURES, transaction.header.next_picture))
    rows, descriptions = transaction.rows.get_rows(ids), {}
    for picture in ids[rows["alive"] & (rows["recording"] != 0)].tolist():
        grey = None if transaction.settings.scenes_only else read_grey(transaction, transaction.base + picture)
        if picture in samples_by_picture:
            row = transaction.rows.get_rows(picture)
            descriptions[picture] = _rebuild_entries(samples_by_picture[picture], grey, row["width"] / row["height"])
        elif grey is not None:
            descriptions[picture] = describe_samples([], grey)
    transaction.delete(SAMPLES_SPACE, pack_key(page))
    return _store_samples(transaction, descriptions)
