"""The public API: `open`, `backup` and `Archive`."""

import warnings
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Unpack

from smallobjdb.api.archive import Archive as Archive
from smallobjdb.api.context import PathLike, resolve_path
from smallobjdb.arguments import check_arguments
from smallobjdb.cancellation import CallOptions, cancellable
from smallobjdb.errors import Error, Notice, UsageError
from smallobjdb.maintenance.catalogue_import import find_pending_imports
from smallobjdb.migration.runner import convert_shards, update_indexes
from smallobjdb.progress import Progress, ignore_progress
from smallobjdb.shards.protocol import ShardBackend
from smallobjdb.shards.shard_set import DEFAULT_WAIT, ShardSet
from smallobjdb.shards.view import View


@check_arguments
def open(
    path: PathLike,
    *,
    writable: bool = False,
    create: bool = True,
    wait: float = DEFAULT_WAIT,
    scheduler: str | None = None,
    partial: bool = False,
    progress: Progress = ignore_progress,
) -> Archive:
    """Open a store or a shard file.

    A writable archive creates a missing store, unless `create` is false, and lists it in `created_stores`. The parent
    directory must exist. It holds the write lock only while it writes, and waits up to `wait` seconds for it. Long
    calls report to `progress(phase, done, total)`.

    Reading never changes a store. The first write migrates one of format 2. Format 1 cannot be read as it is, so
    opening it with `writable` migrates it, and opening it without is an error.

    With the address of a Dask `scheduler`, its workers do the extraction and own a shard file's shards. With
    `partial`, reads skip unreachable shards, warn, and set `partial` on every row.
    """
    shards = _open_shards(path, wait, scheduler, partial)
    try:
        is_converted = writable and convert_shards(shards, progress)
        created_stores = shards.create() if writable and create else []
        if is_converted:
            update_indexes(shards, progress)
        with shards.read_unchecked() as view:
            shards.require_readable_formats(view)
            if not writable:
                _warn_of_pending_imports(view)
        return Archive(shards, writable=writable, progress=progress, created_stores=created_stores)
    except BaseException:
        shards.close()
        raise


@cancellable
@check_arguments
def backup(
    path: PathLike,
    target: PathLike,
    *,
    update: bool = False,
    wait: float = DEFAULT_WAIT,
    scheduler: str | None = None,
    **options: Unpack[CallOptions],
) -> None:
    """`Archive.backup` for a store of any format, including one that `open` cannot read."""
    with closing(_open_shards(path, wait, scheduler, partial=False)) as shards:
        shards.write_backup(Path(resolve_path(target)), update=update)


def _warn_of_pending_imports(view: View) -> None:
    if len(view.shards) > 1 and (pending_ids := find_pending_imports(view)):
        message = (
            f"The names, watches and corrections of shard {', '.join(map(str, pending_ids))} apply only after they "
            f"are imported; run `smallobjdb migrate {view.origin.path}`, or any write."
        )
        warnings.warn(message, Notice, stacklevel=1)


def _open_shards(path: PathLike, wait: float, scheduler: str | None, partial: bool) -> ShardSet:
    store = Path(resolve_path(path))
    return ShardSet(
        store, wait=wait, partial=partial, backend=None if scheduler is None else _connect_cluster(scheduler)
    )


def _connect_cluster(scheduler: str) -> ShardBackend:
    if not scheduler:  # Dask would start a local cluster.
        raise UsageError("scheduler must be an address, got ''.")
    if not find_spec("distributed"):
        raise Error("scheduler requires Dask: pip install 'smallobjdb[cluster]'.")
    from smallobjdb.shards.cluster.backend import ClusterBackend

    return ClusterBackend(scheduler)
