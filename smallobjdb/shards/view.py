"""A consistent read of one store, or of several shards as if they were one."""

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from smallobjdb.cache import LruCache
from smallobjdb.cancellation import check_cancellation
from smallobjdb.errors import Error, NotFoundError, UnreachableError
from smallobjdb.features.keypoint_format import Features
from smallobjdb.features.model import Model
from smallobjdb.pixels.decoding import read_grey, read_preview, read_rgb
from smallobjdb.pixels.sift_features import load_picture_features
from smallobjdb.records import Record
from smallobjdb.shards.protocol import LocalReader, ShardReader
from smallobjdb.storage.filters import PictureFilter
from smallobjdb.storage.header import Header
from smallobjdb.storage.ids import get_shard_number
from smallobjdb.storage.pictures import PictureTable
from smallobjdb.storage.snapshot import Snapshot
from smallobjdb.threads import get_thread_count, map_tasks

PRIMARY_SHARD = 0
"""The shard that stores archive-wide data, such as objects."""


@dataclass(frozen=True)
class OpenArguments:
    """The arguments with which an archive was opened, so that its results can reopen it."""

    path: Path
    scheduler: str | None
    partial: bool


class View:
    """One snapshot of each shard. Thread-safe. Functions run on the shard's machine: see `shards.protocol`."""

    def __init__(
        self, readers: Mapping[int, ShardReader], missing: tuple[str, ...], origin: OpenArguments, cache: LruCache
    ) -> None:
        self._readers, self.origin = readers, origin
        self.cache = cache
        """Shared with later views until a shard commits, so a value must not refer to a `View`."""
        self.shards = sorted(readers)
        self.missing = missing
        """The shards that could not be reached, where the user accepts partial results."""
        self.headers: dict[int, Header] = {shard: readers[shard].get_header() for shard in self.shards}
        self.settings = self.headers[self.shards[0]].settings
        self.feature_count = sum(header.features for header in self.headers.values())
        self.pictures = PictureTable({shard: readers[shard].get_rows() for shard in self.shards})

    def mark_partial[Row: Record](self, record: Row) -> Row:
        """Set `partial` in `record` if this view lacks a shard. Apply it to every record returned to users."""
        return replace(record, partial=True) if self.missing else record

    def call_shard[R](self, shard: int, function: Callable[..., R], *arguments: Any) -> R:
        """function(snapshot, *arguments) on one shard."""
        check_cancellation()
        if shard not in self._readers:
            raise UnreachableError(f"This needs a shard that cannot be reached: {', '.join(self.missing)}.")
        return self._readers[shard].start_call(function, *arguments)()

    def call_primary_shard[R](self, function: Callable[..., R], *arguments: Any) -> R:
        return self.call_shard(PRIMARY_SHARD, function, *arguments)

    def map_shards[R](self, function: Callable[..., R], *arguments: Any) -> list[R]:
        """function(snapshot, *arguments) on every shard at once, in the order of `shards`."""
        check_cancellation()
        pending_calls = [self._readers[shard].start_call(function, *arguments) for shard in self.shards]
        return self._collect_results(pending_calls)

    def scatter_by_shard[R](
        self,
        function: Callable[..., R],
        pictures: ArrayLike,
        make_arguments: Callable[[NDArray[np.int64]], tuple[Any, ...]],
    ) -> list[tuple[NDArray[np.int64], R]]:
        """Call function(snapshot, *make_arguments(indices)) on each shard that stores some of `pictures`.

        `indices` are those of the shard's elements of `pictures`, and are returned with each result.
        """
        check_cancellation()
        shard_numbers = get_shard_number(np.asarray(pictures, np.int64))
        indices_by_shard = {
            shard: indices for shard in self.shards if len(indices := np.flatnonzero(shard_numbers == shard))
        }
        pending_calls = [
            self._readers[shard].start_call(function, *make_arguments(indices))
            for shard, indices in indices_by_shard.items()
        ]
        return list(zip(indices_by_shard.values(), self._collect_results(pending_calls), strict=True))

    def _collect_results[R](self, pending_calls: list[Callable[[], R]]) -> list[R]:
        """Run local shards in parallel if there is one for every core. Otherwise each uses all cores in turn."""
        if self.origin.scheduler is None and len(pending_calls) >= get_thread_count():
            return map_tasks(operator.call, pending_calls)
        return [result() for result in pending_calls]

    def run_colocated[R](self, function: Callable[..., R], *arguments: Any) -> R:
        """function(view, *arguments). If the archive is one shard on a worker, all of it runs there."""
        if (
            self.shards == [PRIMARY_SHARD]
            and not self.missing
            and not isinstance(self._readers[PRIMARY_SHARD], LocalReader)
        ):
            return self.call_primary_shard(_call_with_local_view, function, arguments)
        return function(self, *arguments)

    def call_owner_shard[R](self, picture: int, function: Callable[..., R], *arguments: Any) -> R:
        """function(snapshot, picture, *arguments) on the shard that holds a picture."""
        if get_shard_number(int(picture)) not in self._readers and not self.missing:
            raise NotFoundError(f"There is no picture {picture}.")
        return self.call_shard(get_shard_number(int(picture)), function, int(picture), *arguments)

    def map_pictures[R](self, function: Callable[..., R], pictures: ArrayLike, *arguments: Any) -> list[R]:
        """function(snapshot, picture, *arguments) for each picture in order, with one call to each shard."""
        ids = np.asarray(pictures, np.int64)
        results: list[Any] = [None] * len(ids)
        for indices, shard_results in self.scatter_by_shard(
            _map_pictures, ids, lambda indices: (function, ids[indices].tolist(), arguments)
        ):
            for index, result in zip(indices.tolist(), shard_results, strict=True):
                results[index] = result
        return results

    @functools.cached_property
    def model(self) -> Model:
        return self._readers[self.shards[0]].get_model()

    def load_features(self, picture: int) -> Features:
        return self.call_owner_shard(picture, load_picture_features)

    def read_preview(self, picture: int) -> bytes:
        return self.call_owner_shard(picture, read_preview)

    def read_grey(self, picture: int) -> NDArray[np.uint8]:
        return self.call_owner_shard(picture, read_grey)

    def read_rgb(self, picture: int) -> NDArray[np.uint8]:
        return self.call_owner_shard(picture, read_rgb)

    def select_pictures(self, selection: PictureFilter | None) -> NDArray[np.int64]:
        """Return the ids of the pictures that pass `selection`, in ascending order."""
        return np.concatenate(self.map_shards(_select_full_ids, selection)) if selection else self.pictures.ids

    def match_pictures(self, pictures: ArrayLike, selection: PictureFilter | None) -> NDArray[np.bool_]:
        """Return a mask of the `pictures` that are live and pass `selection`."""
        ids = np.asarray(pictures, np.int64)
        mask = self.pictures.get_live_mask(ids)
        if selection:
            mask[mask] = selection.match_rows(self.pictures[ids[mask]])
        if selection and selection.where:
            mask &= np.isin(ids, self.select_pictures(selection))
        return mask

    def require_features(self, command: str) -> None:
        if self.settings.scenes_only:
            raise Error(f"`{command}` needs local features, and this store was made with --scenes-only.")


def _call_with_local_view[R](snapshot: Snapshot, function: Callable[..., R], arguments: tuple[Any, ...]) -> R:
    origin, cache = OpenArguments(snapshot.path, None, False), snapshot.cache.get_or_compute("view", LruCache)
    return function(View({PRIMARY_SHARD: LocalReader(snapshot)}, (), origin, cache), *arguments)


def _select_full_ids(snapshot: Snapshot, selection: PictureFilter) -> NDArray[np.int64]:
    return np.flatnonzero(snapshot.get_filter_mask(selection)) + snapshot.base


def _map_pictures[R](
    snapshot: Snapshot, function: Callable[..., R], pictures: list[int], arguments: tuple[Any, ...]
) -> list[R]:
    return [function(snapshot, picture, *arguments) for picture in pictures]
