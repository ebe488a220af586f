"""Things that a user names and has looked for in every ingest: `watch` and `unwatch`."""

import os
import warnings
from functools import partial
from pathlib import Path
from typing import Unpack

from smallobjdb import boxes
from smallobjdb.analytics.records import Object
from smallobjdb.api.context import ArchiveContext, Image, operation, resolve_path
from smallobjdb.api.curation import commit_curation, validate_name
from smallobjdb.api.search import Boxed
from smallobjdb.boxes import Box
from smallobjdb.cancellation import CallOptions
from smallobjdb.catalog import crops, watches
from smallobjdb.catalog.crops import StoredCrop
from smallobjdb.catalog.watches import WatchDesign
from smallobjdb.errors import Error, Notice, UnreadableError, UsageError
from smallobjdb.media.directory_walk import walk_paths
from smallobjdb.media.file_types import is_video
from smallobjdb.shards.view import View

_UNIT_BOX = (0.0, 0.0, 1.0, 1.0)


@operation("watch")
def add_watch(
    context: ArchiveContext,
    image: Image | Boxed | None = None,
    *,
    name: str | None = None,
    box: Box | None = None,
    at: float | None = None,
    picture: int | None = None,
    id: str | int | None = None,
    replace: bool = False,
    **options: Unpack[CallOptions],
) -> Object | list[Object]:
    """Make a known thing an object: find it now, and again in every later ingest. `timeline` totals its time.

    Give `image` (a file, a video with `at`, RGB pixels, or a hit) `picture` or `id`, as for `query`. A video
    with no `at` is watched as a clip. Under a name that is watched already it adds a design, unless `replace` is set.

    A folder with no `name` gives a list of objects: each picture is watched under its file's name, and each
    subfolder as one thing with several designs.
    """
    context.prepare_write()
    picture = context.resolve_item(id, at, picture)
    directory = _resolve_directory(image)
    if directory and not (box is None and at is None and picture is None):
        raise UsageError("A folder's pictures are watched whole, so a box, a moment or a picture does not apply.")
    if isinstance(image, Boxed):
        picture, box, image = image.picture, image.box if box is None else box, None
    if name is None and not directory:
        raise UsageError("Give a name for the thing to watch.")
    with context.shards.read() as view:
        if directory:
            designs = _load_designs(context, view, directory, name)
        else:
            designs = [_load_design(context, view, validate_name(name), image, box, at, picture)]
    watched_objects = commit_curation(
        context, partial(watches.start_watches, designs=designs, replacing=replace, progress=context.progress)
    )
    return watched_objects if name is None else watched_objects[0]


@operation("unwatch")
def remove_watch(context: ArchiveContext, name: str | int) -> Object:
    """Stop looking for the object of this name or id in each ingest. It keeps its name and instances."""
    return commit_curation(
        context, partial(watches.stop_watch, name_or_id=name if isinstance(name, str) else int(name))
    )[0]


def _load_designs(context: ArchiveContext, view: View, directory: Path, name: str | None) -> list[WatchDesign]:
    """A file that cannot be watched is named in a notice, and does not stop the others."""
    designs = []
    for path, default_name in list_design_files(directory):
        try:
            designs.append(
                _load_design(
                    context, view, validate_name(default_name if name is None else name), path, None, None, None
                )
            )
        except Error as error:
            if not (type(error) is Error or isinstance(error, UnreadableError)):
                raise
            cause = str(error) if str(path) in str(error) else f"{path}: {error}"
            warnings.warn(f"{cause} It is not watched.", Notice, stacklevel=3)
    if not designs:
        raise Error(f"{directory} holds no picture that can be watched.")
    return designs


def _load_design(
    context: ArchiveContext,
    view: View,
    name: str,
    image: Image | None,
    box: Box | None,
    at: float | None,
    picture: int | None,
) -> WatchDesign:
    from smallobjdb.catalog.query_regions import is_blank_region
    from smallobjdb.search.regions.region import region_of_picture, region_of_still

    path = Path(resolve_path(image)) if isinstance(image, (str, os.PathLike)) else None
    if path and at is None and picture is None and is_video(path):
        return _load_clip_design(name, path, box)
    view.require_features("watch")
    source = context.resolve_picture(view, image, at, picture)
    if isinstance(source, int):
        region = region_of_picture(view, source, box)
        window, content = view.call_owner_shard(source, crops.encode_stored_crop, region.box)
        crop = StoredCrop(role=crops.DESIGN, picture=source)
    else:
        region = region_of_still(source, box, view.model)
        window, content = crops.encode_still_crop(source, region.box)
        is_artwork = region.artwork is not None and box is None
        crop = StoredCrop(role=crops.DESIGN, file_size=(source.width, source.height), is_artwork=is_artwork)
    if is_blank_region(region):
        raise Error("The region has no detail to match on, so it cannot be watched; try a larger box.")
    return WatchDesign(name, crop.with_geometry(region.box, boxes.make_scaling(1, 1), window), content, region)


def _load_clip_design(name: str, path: Path, box: Box | None) -> WatchDesign:
    from smallobjdb.search.clips.clip import read_clip

    if box is not None:
        raise UsageError(f"{path} is a video; to watch a box in it, say which moment with --at SECONDS.")
    crop = StoredCrop(role=crops.CLIP).with_geometry(_UNIT_BOX, boxes.make_scaling(1, 1), _UNIT_BOX)
    return WatchDesign(name, crop, read_clip(path).to_bytes())


def _resolve_directory(image: object) -> Path | None:
    path = Path(resolve_path(image)) if isinstance(image, (str, os.PathLike)) else None
    return path if path and os.path.isdir(path) else None  # noqa: PTH112 (Path.is_dir raises where it may not look)


def list_design_files(directory: Path) -> list[tuple[Path, str]]:
    """Each file under a folder, with its own name less the ending, or else the name of the subfolder that it is in."""
    directory = Path(resolve_path(directory))
    paths = (entry.path for entry in walk_paths([directory]) if entry.path != directory)
    return [(path, path.stem if path.parent == directory else path.relative_to(directory).parts[0]) for path in paths]
