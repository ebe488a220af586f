"""Writing, erasing, refreshing and checking the stored pixels, from which every index can be made again."""

from collections.abc import Iterator
from dataclasses import replace

import msgpack
import numpy as np
from numpy.typing import NDArray

from smallobjdb.errors import DamagedError
from smallobjdb.pixels import runs
from smallobjdb.pixels.decoding import read_preview
from smallobjdb.pixels.runs import FEATURES_SPACE, GROUP_LENGTH, GROUP_SPACE, PREVIEW_SPACE, Run, find_live_pictures
from smallobjdb.storage.keyspace import pack_key, unpack_key
from smallobjdb.storage.snapshot import Snapshot, Transaction


def write_pixels(transaction: Transaction, run: Run) -> None:
    for offset, preview in enumerate(run.previews):
        transaction.put(PREVIEW_SPACE, pack_key(run.id + offset), preview)
    for number, group in enumerate(run.groups):
        transaction.put(GROUP_SPACE, pack_key(run.id + number * GROUP_LENGTH), group)


def remove_pictures(transaction: Transaction, pictures: NDArray[np.int64]) -> NDArray[np.int64]:
    """Mark pictures as removed, by local id, and delete their pixels. Return the ids of their runs."""
    rows = transaction.rows.get_rows(pictures)
    blank_rows = np.zeros_like(rows)
    blank_rows["offset"], blank_rows["stored"] = rows["offset"], rows["stored"]
    transaction.write_rows(pictures, blank_rows)
    for picture in pictures.tolist():
        transaction.delete(PREVIEW_SPACE, pack_key(picture))
    indices_in_group = rows["offset"] % GROUP_LENGTH
    for picture, index_in_group in zip(pictures.tolist(), indices_in_group.tolist(), strict=True):
        _truncate_group(transaction, picture - index_in_group, index_in_group)
    run_ids = np.unique(pictures - rows["offset"])
    for run in run_ids.tolist():
        live_offsets = find_live_pictures(transaction, run) - run
        if not len(live_offsets):
            transaction.delete(FEATURES_SPACE, pack_key(run))
        elif (features := runs.read_features(transaction, run)) is not None:
            runs.write_features(
                transaction,
                run,
                features[runs.compute_visibility_mask(features.keypoints, int((1 << live_offsets).sum()))],
            )
    return run_ids


def _truncate_group(transaction: Transaction, group_id: int, index_in_group: int) -> None:
    """Truncate a group before a removed frame.

    Earlier frames keep their bytes. Later frames were predicted from it, so each becomes a JPEG. No frame is therefore
    re-encoded more than once, however many removals follow.
    """
    if not transaction.has_key(GROUP_SPACE, pack_key(group_id)):
        return
    live_ids = find_live_pictures(transaction, group_id - int(transaction.rows.get_rows(group_id)["offset"]))
    for picture in live_ids[(group_id + index_in_group < live_ids) & (live_ids < group_id + GROUP_LENGTH)].tolist():
        transaction.put(PREVIEW_SPACE, pack_key(picture), read_preview(transaction, transaction.base + picture))
    if ((group_id <= live_ids) & (live_ids < group_id + index_in_group)).any():
        from smallobjdb.media.frame_groups import truncate_group_frames

        transaction.put(
            GROUP_SPACE,
            pack_key(group_id),
            truncate_group_frames(transaction.require_value(GROUP_SPACE, pack_key(group_id)), index_in_group),
        )
    else:
        transaction.delete(GROUP_SPACE, pack_key(group_id))


def has_reduced_pixels(snapshot: Snapshot, run: int) -> bool:
    """Whether a run has only the reduced pixels that format 1 kept."""
    return snapshot.has_key(FEATURES_SPACE, pack_key(run))


def replace_pixels(transaction: Transaction, run: int, new_run: Run) -> None:
    """Replace the pixels of a run's live pictures with those of `new_run`, which has as many, in the same order.

    The indexes do not change, since they were built from the same originals at working size.
    """
    live_ids = find_live_pictures(transaction, run)
    assert len(live_ids) == len(new_run.rows), "there is one new picture for each old one"
    transaction.delete(FEATURES_SPACE, pack_key(run))
    for picture in live_ids.tolist():
        transaction.delete(PREVIEW_SPACE, pack_key(picture))
    if live_ids[-1] == run + len(live_ids) - 1:
        return write_pixels(transaction, replace(new_run, id=run))
    # Groups start at fixed offsets in a run, so a run with removed frames is stored as JPEGs.
    from smallobjdb.media.frame_groups import decode_group
    from smallobjdb.media.jpeg_codec import RECODED_QUALITY, encode_preview

    recoded = [
        encode_preview(frame.to_rgb(), RECODED_QUALITY) for group in new_run.groups for frame in decode_group(group)
    ]
    for picture, preview in zip(live_ids.tolist(), new_run.previews or recoded, strict=True):
        transaction.put(PREVIEW_SPACE, pack_key(picture), preview)


def check_pixels(snapshot: Snapshot) -> Iterator[tuple[int | None, str]]:
    """Yield each fault, with the live picture that it affects, if any."""
    rows = snapshot.rows.load_all()
    run_masks, expected_counts = (
        runs.compute_picture_masks(rows, rows["alive"]),
        dict.fromkeys((PREVIEW_SPACE, GROUP_SPACE), 0),
    )
    last_counted_group = -1
    for picture in np.flatnonzero(rows["alive"]).tolist():
        group_id = picture - int(rows["offset"][picture]) % GROUP_LENGTH
        try:
            if snapshot.has_key(PREVIEW_SPACE, pack_key(picture)):
                expected_counts[PREVIEW_SPACE] += 1
                snapshot.require_value(PREVIEW_SPACE, pack_key(picture))
            elif snapshot.has_key(GROUP_SPACE, pack_key(group_id)):
                expected_counts[GROUP_SPACE], last_counted_group = (
                    expected_counts[GROUP_SPACE] + (group_id != last_counted_group),
                    group_id,
                )
                length = len(msgpack.unpackb(snapshot.require_value(GROUP_SPACE, pack_key(group_id)))[2])
                if picture - group_id >= length:
                    yield picture, f"the pixels of picture {picture} are missing"
                elif picture == group_id and not rows["alive"][group_id : group_id + length].all():
                    yield None, f"the group of frames at picture {group_id} holds one that was removed"
            else:
                yield picture, f"the pixels of picture {picture} are missing"
        except DamagedError as error:
            yield picture, error.problem
    for space, expected in expected_counts.items():
        if (count := sum(1 for _ in snapshot.iter_keys(space))) > expected:
            yield None, f"{count - expected} values in {space} belong to no picture"
    for (run,) in map(unpack_key, snapshot.iter_keys(FEATURES_SPACE)):
        if run >= len(rows) or not run_masks[run]:
            yield None, f"the features of run {run} belong to no picture"
            continue
        try:
            features = runs.read_features(snapshot, run)
            if features and not runs.compute_visibility_mask(features.keypoints, int(run_masks[run])).all():
                yield None, f"the features of run {run} do not fit its pictures"
        except DamagedError as error:
            yield int(find_live_pictures(snapshot, run)[0]), error.problem
