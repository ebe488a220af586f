"""`Archive`, which exposes each operation as a method."""

import builtins
import functools
import inspect
from annotationlib import Format
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Literal, Self, Unpack, overload

from smallobjdb.analytics.records import Object
from smallobjdb.api import clips as clips_operations
from smallobjdb.api import curation as curation_operations
from smallobjdb.api import ingest as ingest_operations
from smallobjdb.api import maintenance as maintenance_operations
from smallobjdb.api import mining as mining_operations
from smallobjdb.api import objects as objects_operations
from smallobjdb.api import pictures as picture_operations
from smallobjdb.api import scenes as scenes_operations
from smallobjdb.api import search as search_operations
from smallobjdb.api import watches as watch_operations
from smallobjdb.api.context import ArchiveContext, Filters, Image
from smallobjdb.api.results import Results
from smallobjdb.api.search import Boxed
from smallobjdb.boxes import Box
from smallobjdb.cancellation import CallOptions
from smallobjdb.progress import Progress, ignore_progress
from smallobjdb.records import FailedSource, ListedSource
from smallobjdb.settings import Settings
from smallobjdb.shards.shard_set import ShardSet


def _delegate[**P, T](operation: Callable[Concatenate[ArchiveContext, P], T]) -> Callable[Concatenate[Archive, P], T]:
    """Return a method that passes the archive's context to `operation`, and has its signature and docstring."""

    @functools.wraps(operation)
    def call_operation(self: Archive, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return operation(self.context, *arguments, **keywords)

    signature = inspect.signature(operation, annotation_format=Format.FORWARDREF)
    context, *parameters = signature.parameters.values()
    receiver = context.replace(name="self", annotation=context.empty)
    vars(call_operation)["__signature__"] = signature.replace(parameters=[receiver, *parameters])
    return call_operation


class Archive:
    """A store, or the shards of a shard file. It is thread-safe, and sees the commits of other processes."""

    def __init__(
        self,
        shards: ShardSet,
        *,
        writable: bool,
        progress: Progress = ignore_progress,
        created_stores: Sequence[str] = (),
    ) -> None:
        self.context = ArchiveContext(shards, writable=writable, progress=progress)
        """Internal state, for the other packages of smallobjdb. It is not part of the public API."""
        self.path, self.writable = shards.path, writable
        self.created_stores = created_stores
        """The addresses of the stores that `open` created."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: builtins.object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Archive {self.path}>"

    def close(self) -> None:
        self.context.close()

    @property
    def settings(self) -> Settings:
        return self.context.settings

    @property
    def _shards(self) -> ShardSet:
        return self.context.shards

    init = _delegate(ingest_operations.configure_store)
    train = _delegate(ingest_operations.train_model)
    ingest = _delegate(ingest_operations.ingest_inputs)

    query = _delegate(search_operations.query_region)
    query_batch = _delegate(search_operations.query_regions)

    similar = _delegate(scenes_operations.query_scene)
    similar_batch = _delegate(scenes_operations.query_scenes)
    scenes = _delegate(scenes_operations.list_scenes)

    airings = _delegate(clips_operations.list_airings)
    repeats = _delegate(clips_operations.list_repeats)

    mine = _delegate(mining_operations.mine_objects)
    explain = _delegate(mining_operations.explain_object)
    sampler = _delegate(mining_operations.create_sampler)
    prior = _delegate(mining_operations.compute_prior)

    objects = _delegate(objects_operations.list_objects)
    events = _delegate(objects_operations.list_events)
    object = _delegate(objects_operations.get_object)
    parts = _delegate(objects_operations.list_parts)
    instances = _delegate(objects_operations.list_instances)
    review = _delegate(objects_operations.list_unreviewed)
    objects_in = _delegate(objects_operations.list_picture_instances)
    timeline = _delegate(objects_operations.compute_timeline)

    name = _delegate(curation_operations.name_object)
    hide = _delegate(curation_operations.hide_objects)
    merge = _delegate(curation_operations.merge_objects)
    preview_merge = _delegate(curation_operations.preview_merge)
    reject = _delegate(curation_operations.reject_instance)
    confirm = _delegate(curation_operations.confirm_instance)
    split = _delegate(curation_operations.split_object)
    read_review = _delegate(curation_operations.import_review)
    crops = _delegate(curation_operations.list_or_drop_crops)

    if TYPE_CHECKING:  # A ParamSpec cannot carry overloads.

        @overload
        def watch(
            self,
            image: Image | Boxed | None = None,
            *,
            name: str,
            box: Box | None = None,
            at: float | None = None,
            picture: int | None = None,
            id: str | int | None = None,
            replace: bool = False,
            **options: Unpack[CallOptions],
        ) -> Object: ...

        @overload
        def watch(
            self,
            image: Image | None,
            *,
            name: str | None = None,
            box: Box | None = None,
            at: float | None = None,
            picture: int | None = None,
            id: str | int | None = None,
            replace: bool = False,
            **options: Unpack[CallOptions],
        ) -> Object | builtins.list[Object]: ...

        def watch(self, *arguments: Any, **keywords: Any) -> Any: ...
    else:
        watch = _delegate(watch_operations.add_watch)
    unwatch = _delegate(watch_operations.remove_watch)

    picture = _delegate(picture_operations.get_picture)
    pictures = _delegate(picture_operations.list_pictures)
    around = _delegate(picture_operations.list_adjacent_pictures)
    frames = _delegate(picture_operations.list_frames)
    original = _delegate(picture_operations.find_original)
    preview = _delegate(picture_operations.read_preview)
    crop = _delegate(picture_operations.crop_picture)
    outline = _delegate(picture_operations.draw_outline)
    heat_map = _delegate(picture_operations.draw_heat_map)
    channels = _delegate(picture_operations.list_channels)
    partial_failures = _delegate(picture_operations.list_partial_failures)
    holdings = _delegate(picture_operations.list_holdings)

    info = _delegate(maintenance_operations.get_info)
    if TYPE_CHECKING:

        @overload
        def list(
            self,
            *,
            failed: Literal[False] = False,
            passed_over: Literal[False] = False,
            limit: int | None = None,
            offset: int = 0,
            **filters: Unpack[Filters],
        ) -> Results[ListedSource]: ...

        @overload
        def list(
            self, *, failed: Literal[True], limit: int | None = None, offset: int = 0, **filters: Unpack[Filters]
        ) -> Results[FailedSource]: ...

        @overload
        def list(
            self,
            *,
            failed: bool = False,
            passed_over: bool = False,
            limit: int | None = None,
            offset: int = 0,
            **filters: Unpack[Filters],
        ) -> Results[ListedSource] | Results[FailedSource]: ...

        def list(self, **keywords: Any) -> Any: ...
    else:
        list = _delegate(maintenance_operations.list_inputs)
    sources = _delegate(maintenance_operations.iterate_sources)
    failures = _delegate(maintenance_operations.list_failures)
    remove = _delegate(maintenance_operations.remove_sources)
    relocate = _delegate(maintenance_operations.relocate_sources)
    check = _delegate(maintenance_operations.check_store)
    migrate = _delegate(maintenance_operations.migrate_store)
    compact = _delegate(maintenance_operations.compact_store)
    backup = _delegate(maintenance_operations.back_up_store)
