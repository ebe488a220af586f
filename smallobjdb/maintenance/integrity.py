"""Integrity checks of a store's B-tree, checksums and cross-references, and rebuilding of derived data."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from smallobjdb.catalog import maintenance as objects
from smallobjdb.errors import DamagedError
from smallobjdb.index.registry import list_indexes
from smallobjdb.pixels import pixel_store
from smallobjdb.pixels.sift_features import read_stored_model
from smallobjdb.records import Fault
from smallobjdb.settings import Settings
from smallobjdb.storage import sources
from smallobjdb.storage.snapshot import Snapshot
from smallobjdb.storage.store import Store

_MAX_FAULTS = 100  # The limit of reported faults for each part.


@dataclass(frozen=True)
class _CheckedPart:
    name: str
    faults: Callable[[Snapshot], Iterable[str]]
    rebuild: Callable[[Store], None] | None = None


def check_store(store: Store, repair: bool) -> list[Fault]:
    """`repair` requires the write lock. Without it the check runs on a snapshot, concurrently with writers."""
    store.close()  # A cached snapshot would skip the pages that it has already verified.
    with store.read() as snapshot:
        settings = snapshot.settings
        try:
            snapshot.verify_structure()
        except DamagedError as error:
            return [Fault(str(store.path), "file", error.problem, derived=False)]
    faults = []
    for part in _list_parts(settings):
        part_faults = _find_part_faults(store, part)
        if part_faults and repair and part.rebuild:
            try:
                part.rebuild(store)
            except DamagedError:  # Its source data is damaged too, and is reported under another part.
                faults += part_faults
                continue
            remaining_faults = _find_part_faults(store, part)
            part_faults = remaining_faults or [replace(fault, repaired=True) for fault in part_faults]
        faults += part_faults
    return faults


def _find_part_faults(store: Store, part: _CheckedPart) -> list[Fault]:
    problems: list[str] = []
    with store.read() as snapshot:
        try:
            for problem in part.faults(snapshot):
                problems.append(problem)
                if len(problems) == _MAX_FAULTS:
                    break
        except DamagedError as error:
            problems.append(error.problem)
    return [Fault(str(store.path), part.name, problem, derived=bool(part.rebuild)) for problem in problems]


def _check_pictures(snapshot: Snapshot) -> Iterator[str]:
    rows, header = snapshot.rows.load_all(), snapshot.header
    if (rows["alive"].sum(), rows["stored"].sum()) != (header.pictures, header.features):
        yield "the header's counts differ from the pictures' rows"
    if read_stored_model(snapshot).digest != header.model:
        yield "the model is not the one that the header names"
    if snapshot.settings.scenes_only:
        return
    for picture, problem in pixel_store.check_pixels(snapshot):
        if picture is not None:
            source_path = sources.read_source(snapshot, int(rows["source"][picture])).path
            problem += f"; remove {source_path} and ingest it again with --force"
        yield problem


def _check_sources(snapshot: Snapshot) -> Iterator[str]:
    rows = snapshot.rows.load_all()
    owner_counts, count = np.zeros(len(rows), np.int64), 0
    for source in sources.iter_sources(snapshot):
        pictures, count = source.list_picture_ids(), count + (not source.removed)
        if (pictures >= len(rows)).any() or not rows["alive"][pictures].all():
            yield f"source {source.id} ({source.path}) names pictures that are not there"
        else:
            owner_counts[pictures] += rows["source"][pictures] == source.id
    if (owner_counts != rows["alive"]).any():
        yield f"picture {np.flatnonzero(owner_counts != rows['alive'])[0]} does not belong to exactly one source"
    if count != snapshot.header.sources:
        yield "the header's count differs from the sources"
    for space in ("failure", "series"):
        for name in snapshot.iter_keys(space):
            snapshot.require_value(space, name)


def _check_source_indexes(snapshot: Snapshot) -> Iterator[str]:
    expected_count = 0
    for source in sources.iter_sources(snapshot):
        for space, name in sources.list_index_entries(source):
            expected_count += 1
            if snapshot.get_value(space, name) is None:
                yield f"source {source.id} is missing from {space}"
    if sum(1 for space in sources.INDEXES for _ in snapshot.iter_keys(space)) > expected_count:
        yield "a source index has surplus entries"


def _rebuild_source_indexes(store: Store) -> None:
    with store.write() as transaction:
        for space in sources.INDEXES:
            transaction.clear(space)
        for source in sources.iter_sources(transaction):
            for space, name in sources.list_index_entries(source):
                transaction.put(space, name)


def _list_parts(settings: Settings) -> list[_CheckedPart]:
    return [
        _CheckedPart("pictures", _check_pictures),
        _CheckedPart("sources", _check_sources),
        _CheckedPart("indexes", _check_source_indexes, _rebuild_source_indexes),
        *(_CheckedPart(index.name, index.check, index.rebuild) for index in list_indexes(settings)),
        _CheckedPart("objects", objects.check_catalog),
    ]
