"""Commands that list objects and total their time on screen."""

from typing import TYPE_CHECKING, Annotated, cast

import typer

from smallobjdb_cli import options
from smallobjdb_cli.options import OutputFormat
from smallobjdb_cli.output import show_records, show_rows
from smallobjdb_cli.session import open_store, register_store_command

if TYPE_CHECKING:
    from smallobjdb.analytics.records import Object
    from smallobjdb.api.objects import Kinds
    from smallobjdb.records import ObjectSize

app = typer.Typer()

_TABLE_COLUMNS = (
    *("object", "name", "suggested_name", "kind", "size", "instances", "appearances", "channels", "days"),
    *("first", "last", "event_score", "picture", "box"),
)

ObjectArgument = Annotated[int, typer.Argument(metavar="OBJECT", help="An id from `objects`.")]
OptionalObjectArgument = Annotated[int | None, typer.Argument(metavar="[OBJECT]", help="An id from `objects`.")]
Hidden = Annotated[bool, typer.Option("--hidden", help="List hidden objects too.")]
Name = Annotated[
    str | None, typer.Option("--name", metavar="TEXT", help="Only those whose name, or suggested name, contains this.")
]
MinSeconds = Annotated[float, typer.Option("--min-seconds", metavar="S", help="Leave out shorter appearances.")]
MinShare = Annotated[
    float,
    typer.Option("--min-share", metavar="SHARE", help="Leave out instances that take less of the screen, from 0 to 1."),
]


@register_store_command(app)
def objects(
    store: options.StoreArgument,
    kind: options.Kind = None,
    name: Name = None,
    sort: Annotated[
        str,
        typer.Option(metavar="KEY", help="score, name, instances, appearances, seconds, first, last or event_score."),
    ] = "score",
    hidden: Hidden = False,
    only_hidden: Annotated[bool, typer.Option("--only-hidden", help="List the hidden objects alone.")] = False,
    limit: options.PageLimit = None,
    offset: options.Offset = 0,
    channel: options.Channel = None,
    since: options.Since = None,
    until: options.Until = None,
    where: options.Where = None,
    format: options.FormatOption = OutputFormat.TABLE,
) -> None:
    """List the objects that have been mined or watched, best first.

    Example: smallobjdb objects tv.store --channel north --limit 20
    """
    filters = options.build_filters(channel, since, until, where)
    with open_store(store) as archive:
        rows = archive.objects(
            kind=cast("Kinds", kind or None),
            hidden="only" if only_hidden else hidden,
            name=name,
            sort=sort,
            limit=limit,
            offset=offset,
            **filters,
        )
        show_objects(rows, format, "There are no such objects; `mine` discovers them.")


@register_store_command(app)
def events(
    store: options.StoreArgument,
    size: Annotated[str | None, typer.Option("--size", metavar="SIZE", help="Only small, medium or large.")] = None,
    min_channels: Annotated[int, typer.Option(metavar="N", help="Only what this many channels have shown.")] = 1,
    name: Name = None,
    hidden: Hidden = False,
    limit: options.PageLimit = None,
    offset: options.Offset = 0,
    channel: options.Channel = None,
    since: options.Since = None,
    until: options.Until = None,
    where: options.Where = None,
    format: options.FormatOption = OutputFormat.TABLE,
) -> None:
    """List what spread over many channels in few days.

    Example: smallobjdb events tv.store --size small --since 2026-03-01
    """
    filters = options.build_filters(channel, since, until, where)
    with open_store(store) as archive:
        rows = archive.events(
            size=cast("ObjectSize | None", size),
            min_channels=min_channels,
            name=name,
            hidden=hidden,
            limit=limit,
            offset=offset,
            **filters,
        )
        show_objects(rows, format, "There are no events; they are mined objects in pictures that have a time.")


@register_store_command(app)
def instances(
    store: options.StoreArgument,
    object: OptionalObjectArgument = None,
    each_picture: options.EachPicture = False,
    kind: options.Kind = None,
    rejected: Annotated[bool, typer.Option("--rejected", help="List those that were rejected or ruled out.")] = False,
    sort: Annotated[str, typer.Option(metavar="KEY", help="confidence or time.")] = "confidence",
    min_seconds: MinSeconds = 0,
    min_share: MinShare = 0,
    min_confidence: options.MinConfidence = None,
    limit: Annotated[int | None, typer.Option(metavar="N", help="Maximum rows per object.")] = None,
    offset: options.Offset = 0,
    channel: options.Channel = None,
    since: options.Since = None,
    until: options.Until = None,
    where: options.Where = None,
    format: options.FormatOption = OutputFormat.TABLE,
) -> None:
    """List where an object is seen, or each object in turn.

    Example: smallobjdb instances tv.store 7 --format csv
    """
    from smallobjdb.analytics.records import Instance

    filters = options.build_filters(channel, since, until, where)
    with open_store(store) as archive:
        rows = archive.instances(
            object,
            kind=cast("Kinds", kind or None),
            each_picture=each_picture,
            rejected=rejected,
            sort=sort,
            min_seconds=min_seconds,
            min_share=min_share,
            min_confidence=min_confidence or 0,
            limit=limit,
            offset=offset,
            **filters,
        )
        show_records(rows, Instance, format, empty="There are no such instances; `mine` discovers them.")


@register_store_command(app)
def timeline(
    store: options.StoreArgument,
    objects: Annotated[list[int] | None, typer.Argument(metavar="[OBJECT]...", help="Ids from `objects`.")] = None,
    by: Annotated[
        str,
        typer.Option(
            metavar="KEYS",
            help="Any of day, channel, recording, hour, week, month and fields, or object for one total.",
        ),
    ] = "day,channel",
    min_seconds: MinSeconds = 0,
    min_share: MinShare = 0,
    min_confidence: options.MinConfidence = None,
    limit: options.PageLimit = None,
    offset: options.Offset = 0,
    channel: options.Channel = None,
    since: options.Since = None,
    until: options.Until = None,
    where: options.Where = None,
    format: options.FormatOption = OutputFormat.TABLE,
) -> None:
    """Total the seconds, share of screen and share of voice of some objects, or of all watched and named ones.

    Example: smallobjdb timeline tv.store 7 --by recording --since 2026-03-01
    """
    from smallobjdb.analytics.records import ScreenTime

    with open_store(store) as archive:
        rows = archive.timeline(
            objects or None,
            by=by,
            min_seconds=min_seconds,
            min_share=min_share,
            min_confidence=min_confidence or 0,
            limit=limit,
            offset=offset,
            **options.build_filters(channel, since, until, where),
        )
        columns = ScreenTime.columns_with(rows[0].meta if rows else ())
        show_rows(
            (row.as_row() for row in rows),
            columns,
            format,
            empty="No watched, named or requested object has been on screen.",
        )


def show_objects(rows: list[Object], format: OutputFormat, empty: str = "") -> None:
    """Print objects. The table format has only the main columns."""
    from smallobjdb.analytics.records import Object

    columns = _TABLE_COLUMNS if format is OutputFormat.TABLE else Object.columns()
    show_rows((object.as_row() for object in rows), columns, format, empty=empty)
