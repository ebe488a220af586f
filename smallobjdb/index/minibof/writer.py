"""Maintenance of the bags and the MiniBOF lists.

Encoding a bag is cheap, so adding, merging, requantising and purging are all one operation: rewrite a segment from the
bags of its range, in one commit of bounded size.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from smallobjdb.errors import DamagedError
from smallobjdb.index.minibof import bags, encoding, layout, words
from smallobjdb.index.minibof.bags import EMPTY, Bags
from smallobjdb.index.minibof.layout import SPACES, Codes
from smallobjdb.index.protocol import Index, RemovedPictures
from smallobjdb.index.segments import MergePolicy, Segment, SegmentManifest
from smallobjdb.pixels.runs import Run
from smallobjdb.pixels.sift_features import load_picture_features, read_stored_model
from smallobjdb.storage.ids import get_shard_number, to_local_id
from smallobjdb.storage.keyspace import pack_key
from smallobjdb.storage.snapshot import Snapshot, Transaction
from smallobjdb.storage.store import Store
from smallobjdb.threads import map_slices

MAX_SEGMENT_ENTRIES = 1 << 22  # bounds a commit at 84 MB
MAX_SEGMENT_PICTURES = 1 << 19  # so that a query's scores for a segment stay in the cache
RETRAIN_GROWTH = 4  # the codebook is trained again when the store is this many times as large
REWRITTEN_PER_ADDED = 16  # pictures; enough to finish with one codebook long before the next is due
_BATCH = 1024 * bags.PAGE_BAGS  # bags in memory at once
_REBUILD_BATCH = 128 * bags.PAGE_BAGS  # whole pages, in one commit


class MiniBofLists(Index):
    name = "scenes"
    needs_features = False

    def add(self, transaction: Transaction, runs: list[Run]) -> None:
        if transaction.get_value(bags.VOCABULARY_SPACE) is None:
            transaction.put(bags.VOCABULARY_SPACE, b"", words.load_default_vocabulary(read_stored_model(transaction)))
        vocabulary = words.make_flat_quantiser(bags.read_vocabulary(transaction))
        batch_bags = map_slices(
            lambda part: np.concatenate(
                [words.make_run_bags(run.features, run.rows, vocabulary) for run in runs[part]]
            ),
            len(runs),
            min_length=16,
        )
        ids = np.concatenate([run.id + np.arange(len(run.rows)) for run in runs])
        bags.write_bags(transaction, ids, np.concatenate(batch_bags))
        while _add_segment(transaction):
            pass

    def remove(self, transaction: Transaction, removal: RemovedPictures) -> None:
        """The bags are erased at once. Searches skip the list entries until a merge drops them."""
        ids = np.sort(to_local_id(removal.pictures[get_shard_number(removal.pictures) == transaction.shard]))
        for at in range(0, len(ids), _BATCH):
            bags.write_bags(transaction, ids[at : at + _BATCH], bags.make_empty_bags(len(ids[at : at + _BATCH])))
        manifest = SPACES.read_manifest(transaction)
        manifest.record_removals(ids, np.ones_like(ids))
        SPACES.publish_manifest(transaction, manifest)

    def merge(self, store: Store, added: list[Run], *, thorough: bool = False) -> None:
        with store.read() as snapshot:
            manifest, pictures = SPACES.read_manifest(snapshot), snapshot.header.pictures
            policy = MergePolicy(max_span=compute_max_span(snapshot.settings.minibofs))
        grown = pictures >= RETRAIN_GROWTH * max(manifest.trained_on, 1)
        renewed = manifest.removed > (0 if thorough else max(pictures, manifest.trained_on))  # as under retention
        if manifest.segments and (grown or renewed):
            with store.write() as transaction:
                _train_codebook(transaction, manifest)
                SPACES.publish_manifest(transaction, manifest)
        budget = REWRITTEN_PER_ADDED * sum(len(run.rows) for run in added)
        while (thorough or budget >= 0) and (
            due := policy.select_outdated(manifest) or policy.select_merge(manifest, thorough)
        ):
            with store.write() as transaction:
                manifest.replace_segments(due, _write_segment(transaction, manifest, due[0].first, due[-1].end))
                SPACES.publish_manifest(transaction, manifest)
            budget -= due[-1].end - due[0].first

    def check(self, snapshot: Snapshot) -> Iterator[str]:
        if not snapshot.header.next_picture:
            return
        bags.read_vocabulary(snapshot)
        segments = SPACES.read_manifest(snapshot).segments
        if [0, *(s.end for s in segments)] != [*(s.first for s in segments), snapshot.header.next_picture]:
            yield "the MiniBOF lists do not cover every picture"
        else:
            yield from filter(None, (_check_segment(snapshot, segment) for segment in segments))

    def rebuild(self, store: Store) -> None:
        """Rebuild the lists. A scenes-only store cannot recompute its bags, so they are retained."""
        with store.write() as transaction:
            SPACES.publish_manifest(transaction, SegmentManifest())
            try:
                bags.read_vocabulary(transaction)
            except DamagedError:
                transaction.put(
                    bags.VOCABULARY_SPACE, b"", words.load_default_vocabulary(read_stored_model(transaction))
                )
            with_features = 0 if transaction.settings.scenes_only else transaction.header.next_picture
        for first in range(0, with_features, _REBUILD_BATCH):
            with store.write() as transaction:
                _rebuild_bags(transaction, first, min(first + _REBUILD_BATCH, with_features))
        add_missing_segments(store)


def compute_max_span(minibofs: int) -> int:
    """The most pictures that a segment may cover."""
    return min(MAX_SEGMENT_PICTURES, MAX_SEGMENT_ENTRIES // minibofs)


def _add_segment(transaction: Transaction) -> bool:
    """Add a segment for the next uncovered pictures. Return whether there were any."""
    manifest = SPACES.read_manifest(transaction)
    end = min(transaction.header.next_picture, manifest.end + compute_max_span(transaction.settings.minibofs))
    if end == manifest.end:
        return False
    if not manifest.quantiser:
        _train_codebook(transaction, manifest)
    manifest.segments.append(_write_segment(transaction, manifest, manifest.end, end))
    SPACES.publish_manifest(transaction, manifest)
    return True


def _train_codebook(transaction: Transaction, manifest: SegmentManifest) -> None:
    random, header = np.random.default_rng(0), transaction.header
    draws = min(header.next_picture, encoding.TRAINING_PICTURES * header.next_picture // max(header.pictures, 1))
    drawn = random.choice(header.next_picture, draws, replace=False)
    sample = [
        bags.make_empty_bags(0),
        *(_read_filled_bags(transaction, drawn[i : i + _BATCH])[1] for i in range(0, draws, _BATCH)),
    ]
    codebook = encoding.train_codebook(np.concatenate(sample), header.pictures, transaction.settings.minibofs)
    layout.write_codebook(transaction, manifest.allocate_quantiser(header.pictures), codebook)


def _read_filled_bags(snapshot: Snapshot, ids: NDArray[np.int64]) -> tuple[NDArray[np.int64], Bags]:
    """Return the ids of the live pictures that have features, and their bags."""
    batch_bags = bags.read_bags(snapshot, ids)
    filled = batch_bags[:, 0] != EMPTY
    return ids[filled], batch_bags[filled]


def _write_segment(transaction: Transaction, manifest: SegmentManifest, first: int, end: int) -> Segment:
    codebook = layout.read_codebook(transaction, manifest.quantiser, transaction.settings.minibofs)
    steps = (np.arange(at, min(at + _BATCH, end)) for at in range(first, end, _BATCH))
    parts = [encoding.encode_bags(*_read_filled_bags(transaction, ids), codebook) for ids in steps]
    codes = Codes(*(np.concatenate([getattr(p, name) for p in parts]) for name in ("pictures", "cells", "signatures")))
    segment = Segment(manifest.allocate_id(), manifest.quantiser, first, end, len(codes.pictures))
    layout.write_segment(transaction, segment.id, codes, codebook.cells)
    return segment


def _check_segment(snapshot: Snapshot, segment: Segment) -> str | None:
    ids, count = np.arange(segment.first, segment.end), snapshot.settings.minibofs
    rows, where = snapshot.rows.get_rows(ids), f"pictures {segment.first} to {segment.end - 1}"
    expected = ids[rows["alive"] & (rows["features"] > 0)]
    filled = [_read_filled_bags(snapshot, ids[at : at + _BATCH])[0] for at in range(0, len(ids), _BATCH)]
    if not np.array_equal(np.concatenate(filled), expected):
        return f"the bags of {where} do not match their rows"
    entries = int(
        layout.read_directory(snapshot, segment, layout.read_codebook(snapshot, segment.quantiser, count))[-1]
    )
    chunks = (layout.read_chunk(snapshot, segment.id, n, entries) for n in range(-(-entries // layout.CHUNK_ENTRIES)))
    listed = np.concatenate([ids[:0], *(chunk[len(chunk) * 4 // 5 :].view(np.uint32) for chunk in chunks)])[:entries]
    inside = (segment.first <= listed) & (listed < segment.end)
    occurrences = np.bincount(listed[inside] - segment.first, minlength=len(ids))
    if not inside.all() or (occurrences[expected - segment.first] != count).any():
        return f"the MiniBOF lists of {where} do not hold each of them once"
    return None


def add_missing_segments(store: Store) -> None:
    """Bring the lists up to the last picture, from the bags."""
    missing = True
    while missing:
        with store.write() as transaction:
            missing = _add_segment(transaction)


def _rebuild_bags(transaction: Transaction, first: int, end: int) -> None:
    """Recompute only missing bags: the others came from the original pixels, which the store does not retain."""
    for page in range(first // bags.PAGE_BAGS, -(-end // bags.PAGE_BAGS)):
        try:
            bags.read_bags(transaction, np.array([page * bags.PAGE_BAGS]))
        except DamagedError:
            transaction.delete(bags.BAGS_SPACE, pack_key(page))
    vocabulary, ids = words.make_flat_quantiser(bags.read_vocabulary(transaction)), np.arange(first, end)
    rows, batch_bags = transaction.rows.get_rows(ids), bags.read_bags(transaction, ids)
    expected = rows["alive"] & (rows["features"] > 0)
    batch_bags[~expected] = EMPTY
    for index in np.flatnonzero(expected & (batch_bags[:, 0] == EMPTY)).tolist():
        features = load_picture_features(transaction, transaction.base + first + index)
        batch_bags[index] = words.make_run_bags(features, rows[index : index + 1], vocabulary)[0]
    bags.write_bags(transaction, ids, batch_bags)
