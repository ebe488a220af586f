"""Commands that watch objects and record a user's decisions about them."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from smallobjdb.errors import UsageError
from smallobjdb_cli import options
from smallobjdb_cli.objects import ObjectArgument, OptionalObjectArgument, show_objects
from smallobjdb_cli.options import OutputFormat
from smallobjdb_cli.output import show_records
from smallobjdb_cli.session import open_store, register_store_command

if TYPE_CHECKING:
    from smallobjdb.api.objects import Kinds

app = typer.Typer()

ObjectsArgument = Annotated[list[int], typer.Argument(metavar="OBJECT...", help="Ids from `objects`.")]
Undo = Annotated[bool, typer.Option("--undo", help="Revert this change.")]
InstancePicture = Annotated[
    int, typer.Option("--picture", metavar="ID", help="The instance's picture, from `instances`.")
]
SingleFrame = Annotated[bool, typer.Option("--each-picture", help="Only this frame, and not its whole appearance.")]


@register_store_command(app)
def name(
    store: options.StoreArgument,
    object: ObjectArgument,
    text: Annotated[str | None, typer.Argument(metavar="[TEXT]", help="The name.")] = None,
    undo: Undo = False,
    format: options.FormatOption = OutputFormat.TABLE,
) -> None:
    """Name an object.

    Example: smallobjdb name tv.store 7 "North's logo"
    """
    with open_store(store, writable=True) as archive:
        show_objects([archive.name(object, text, undo=undo)], format)


@register_store_command(app)
def hide(
    store: options.StoreArgument,
    objects: ObjectsArgument,
    undo: Undo = False,
    format: options.FormatOption = OutputFormat.TABLE,
) -> None:
    """Leave objects out of lists and reports.

    Example: smallobjdb hide tv.store 12 15
    """
    with open_store(store, writable=True) as archive:
        show_objects(archive.hide(objects, undo=undo), format)


@register_store_command(app)
def merge(
    store: options.StoreArgument,
    objects: ObjectsArgument,
    undo: Undo = False,
    alone: Annotated[
        bool,
        typer.Option("--alone", help="With --undo: leave the objects that had been merged into them with the parent."),
    ] = False,
    dry_run: options.DryRun = False,
    format: options.FormatOption = OutputFormat.TABLE,
) -> None:
    """Merge objects under the first one's id. The other ids become aliases of it.

    Example: smallobjdb merge tv.store 7 12
    """
    if undo and dry_run:
        raise UsageError("--dry-run previews a merge, and cannot be combined with --undo.")
    with open_store(store, writable=not dry_run) as archive:
        rows = [archive.preview_merge(objects).merged] if dry_run else archive.merge(objects, undo=undo, alone=alone)
        show_objects(rows, format)


@register_store_command(app)
def reject(
    store: options.StoreArgument,
    object: ObjectArgument,
    picture: InstancePicture,
    box: options.BoxOption = None,
    each_picture: SingleFrame = False,
    undo: Undo = False,
    format: options.FormatOption = OutputFormat.TABLE,
) -> None:
    """Mark an instance as false. This removes its appearance, and the other instances of the same look-alike.

    Example: smallobjdb reject tv.store 7 --picture 1520
    """
    region = options.parse_box(box)
    with open_store(store, writable=True) as archive:
        show_objects(
            [archive.reject(object, picture=picture, box=region, each_picture=each_picture, undo=undo)], format
        )


@register_store_command(app)
def confirm(
    store: options.StoreArgument,
    object: ObjectArgument,
    picture: InstancePicture,
    box: options.BoxOption = None,
    from_box: Annotated[
        str | None, typer.Option(metavar="X,Y,W,H", help="Move the instance at this box to --box, by any distance.")
    ] = None,
    all_instances: Annotated[
        bool, typer.Option("--all-instances", help="Redraw the box of every instance in the same way, now and later.")
    ] = False,
    each_picture: SingleFrame = False,
    undo: Undo = False,
    format: options.FormatOption = OutputFormat.TABLE,
) -> None:
    """Mark an instance as true. A box adds an instance, or moves the one that it overlaps.

    Example: smallobjdb confirm tv.store 7 --picture 1520 --box 40,30,90,28
    """
    region = options.parse_box(box)
    with open_store(store, writable=True) as archive:
        confirmed = archive.confirm(
            object,
            picture=picture,
            box=region,
            from_box=options.parse_box(from_box),
            all_instances=all_instances,
            each_picture=each_picture,
            undo=undo,
        )
        show_objects([confirmed], format)


@register_store_command(app)
def split(
    store: options.StoreArgument,
    object: ObjectArgument,
    more: Annotated[list[int] | None, typer.Argument(metavar="[ID]...", help="More pictures, after --picture.")] = None,
    picture: Annotated[
        list[int] | None, typer.Option("--picture", metavar="ID", help="A picture that shows the other thing.")
    ] = None,
    box: options.BoxOption = None,
    undo: Undo = False,
    format: options.FormatOption = OutputFormat.TABLE,
) -> None:
    """Make a new object of the instances in some pictures, and of those more like them. It is printed first.

    Example: smallobjdb split tv.store 7 --picture 1520 1844
    """
    pictures, region = [*(picture or ()), *(more or ())], options.parse_box(box)
    with open_store(store, writable=True) as archive:
        show_objects(archive.split(object, picture=pictures, box=region, undo=undo), format)


@register_store_command(app)
def review(
    store: options.StoreArgument,
    object: OptionalObjectArgument = None,
    coco: Annotated[
        Path | None, typer.Option("--coco", metavar="FILE", help="Import a reviewed COCO export.", readable=False)
    ] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Revert the decisions about that file's images.")] = False,
    kind: options.Kind = None,
    limit: options.PageLimit = None,
    offset: options.Offset = 0,
    channel: options.Channel = None,
    since: options.Since = None,
    until: options.Until = None,
    where: options.Where = None,
    format: options.FormatOption = OutputFormat.TABLE,
) -> None:
    """List near misses and then unreviewed appearances, lowest confidence first, or import a reviewed file.

    Example: smallobjdb review tv.store 7 --limit 20
    """
    from smallobjdb.analytics.records import Instance, Reviewed

    filters = options.build_filters(channel, since, until, where)
    if coco is None and undo:
        raise UsageError("--undo requires --coco FILE, the review to revert.")
    if coco is not None and (object is not None or kind or any(filters.values())):
        raise UsageError("--coco cannot be combined with OBJECT, --kind or a filter.")
    with open_store(store, writable=coco is not None) as archive:
        if coco is None:
            rows = archive.review(object, kind=cast("Kinds", kind or None), limit=limit, offset=offset, **filters)
            show_records(rows, Instance, format, empty="Nothing is waiting for a review.")
        else:
            show_records(archive.read_review(coco, undo=undo), Reviewed, format, empty="The file names no object.")


@register_store_command(app)
def watch(
    store: options.StoreArgument,
    image: Annotated[
        str | None,
        typer.Argument(metavar="[IMAGE]", help="A picture, a video with --at, a clip, or a directory of pictures."),
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="TEXT", help="What to call it. A directory's files have their own.")
    ] = None,
    box: options.BoxOption = None,
    at: options.At = None,
    picture: options.Picture = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Drop this name's earlier designs and their hits.")
    ] = False,
    undo: Annotated[bool, typer.Option("--undo", help="Stop watching this name, or the names in a directory.")] = False,
    format: options.FormatOption = OutputFormat.TABLE,
) -> None:
    """Find a known thing in the past and in every later ingest, and total its time on screen by channel and day.

    Example: smallobjdb watch tv.store logo.png --name Acme
    """
    from smallobjdb.analytics.records import ScreenTime
    from smallobjdb.api.watches import list_design_files

    region = options.parse_box(box)
    with open_store(store, writable=True) as archive:
        if undo and name is None:
            watch_names = {watch_name for _, watch_name in list_design_files(Path(image))} if image else set()
            stopped = [
                archive.unwatch(object.id)
                for object in archive.objects(hidden=True)
                if object.watched and object.name in watch_names
            ]
            if not stopped:
                raise UsageError("--undo requires --name, or IMAGE as a watched directory.")
            show_objects(stopped, format)
        elif undo and name is not None:
            show_objects([archive.unwatch(name)], format)
        else:
            watched = archive.watch(image, name=name, box=region, at=at, picture=picture, replace=replace)
            object_ids = [object.id for object in (watched if isinstance(watched, list) else [watched])]
            show_records(archive.timeline(object_ids, by="object,day,channel"), ScreenTime, format)


@register_store_command(app)
def crops(
    store: options.StoreArgument,
    object: OptionalObjectArgument = None,
    drop: Annotated[
        bool, typer.Option("--drop", help="Delete those of removed pictures, or all of the object that is given.")
    ] = False,
    limit: options.PageLimit = None,
    offset: options.Offset = 0,
    format: options.FormatOption = OutputFormat.TABLE,
) -> None:
    """List the small crops by which watched and curated objects are recognised after their pictures are removed.

    Example: smallobjdb crops tv.store --drop
    """
    from smallobjdb.analytics.records import KeptCrop

    with open_store(store, writable=drop) as archive:
        rows = archive.crops(object, drop=drop, limit=limit, offset=offset)
        show_records(rows, KeptCrop, format, empty="There are no such crops.")
