"""The columns of a picture's row that follow from its source: channel, time and recording."""

from collections.abc import Iterable

import numpy as np

from smallobjdb.storage.pictures import Rows, hash_name
from smallobjdb.storage.snapshot import Transaction
from smallobjdb.storage.sources import Source, compute_recording_code, list_frame_files


def label_rows(rows: Rows, source: Source) -> None:
    """Fill in the columns from `source`. A video's rows must already have `recording` and `start`."""
    rows["source"] = source.id
    rows["time"] = np.nan if source.time is None else source.time
    if source.kind == "video":
        rows["time"] += rows["start"]
    elif source.kind == "frame":
        rows["recording"], rows["start"], rows["end"] = compute_recording_code(source), source.start, source.end
    else:
        rows["start"] = rows["end"] = np.nan
    codes: list[int | None] = [track.code for track in source.tracks]
    for code in codes or [None]:
        channel = source.get_labels(code or 0)[0]
        rows["channel"][slice(None) if code is None else rows["recording"] == code] = (
            hash_name(channel) if channel else 0
        )


def relabel_sources(transaction: Transaction, changed_sources: Iterable[Source]) -> None:
    """Write modified sources, and update the rows of their pictures."""
    changed_sources = list(changed_sources)
    for source in changed_sources:
        transaction.write_source(source)
    ids, row_arrays = [], []
    labelled_pictures: set[int] = set()
    for source in changed_sources:
        pictures = source.list_picture_ids()
        if source.kind == "frame":  # Many frame files may share a picture, which is labelled once for all of them.
            if labelled_pictures.issuperset(pictures.tolist()):
                continue
            labelled_pictures.update(pictures.tolist())
        rows = transaction.rows.get_rows(pictures)
        if source.kind != "frame":
            label_rows(rows, source)
        elif frame_sources := list_frame_files(transaction, int(pictures[0])):
            label_rows(rows, frame_sources[0])
            rows["end"] = frame_sources[-1].end
        ids.append(pictures)
        row_arrays.append(rows)
    if ids:
        pictures, first_indices = np.unique(np.concatenate(ids), return_index=True)
        transaction.write_rows(pictures, np.concatenate(row_arrays)[first_indices])
