"""`airings` and `repeats`."""

from typing import Annotated

import typer

from smallobjdb_cli import options
from smallobjdb_cli.options import OutputFormat
from smallobjdb_cli.output import show_records
from smallobjdb_cli.session import open_store, register_store_command

app = typer.Typer()


@register_store_command(app)
def airings(
    store: options.StoreArgument,
    clip: Annotated[str, typer.Argument(metavar="CLIP", help="A video file, from one second to ten minutes long.")],
    start: Annotated[float | None, typer.Option("--from", metavar="S", help="The clip starts at this second.")] = None,
    end: Annotated[float | None, typer.Option("--to", metavar="S", help="The clip ends at this second.")] = None,
    min_confidence: options.MinConfidence = 0.5,
    channel: options.Channel = None,
    since: options.Since = None,
    until: options.Until = None,
    where: options.Where = None,
    limit: options.PageLimit = None,
    offset: options.Offset = 0,
    format: options.FormatOption = OutputFormat.TABLE,
) -> None:
    """Find every airing of a clip, whole or cut down, with its start and end.

    Example: smallobjdb airings tv.store advert.mp4 --since 2026-03-02
    """
    from smallobjdb.api.clips import Airing

    assert min_confidence is not None
    with open_store(store) as archive:
        filters = options.build_filters(channel, since, until, where)
        rows = archive.airings(
            clip, start=start, end=end, min_confidence=min_confidence, limit=limit, offset=offset, **filters
        )
        show_records(rows, Airing, format, empty="No airing was found.")


@register_store_command(app)
def repeats(
    store: options.StoreArgument,
    min_seconds: Annotated[float, typer.Option("--min-seconds", metavar="S", help="Leave out shorter repeats.")] = 3.0,
    repeat: Annotated[int | None, typer.Option("--repeat", metavar="ID", help="Only this repeat.")] = None,
    channel: options.Channel = None,
    since: options.Since = None,
    until: options.Until = None,
    where: options.Where = None,
    limit: options.PageLimit = None,
    offset: options.Offset = 0,
    format: options.FormatOption = OutputFormat.TABLE,
) -> None:
    """List the footage that is shown more than once, such as adverts and trailers, with each airing.

    Example: smallobjdb repeats tv.store --min-seconds 10
    """
    from smallobjdb.api.clips import Repeat

    with open_store(store) as archive:
        filters = options.build_filters(channel, since, until, where)
        rows = archive.repeats(min_seconds=min_seconds, repeat=repeat, limit=limit, offset=offset, **filters)
        show_records(rows, Repeat, format, empty="No footage is shown more than once.")
