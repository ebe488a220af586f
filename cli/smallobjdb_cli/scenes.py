"""`similar` and `scenes`."""

from typing import Annotated, Any

import typer

from smallobjdb import UsageError
from smallobjdb_cli import options
from smallobjdb_cli.options import OutputFormat
from smallobjdb_cli.output import show_answers, show_records
from smallobjdb_cli.session import open_store, register_store_command

app = typer.Typer()


@register_store_command(app)
def similar(
    store: options.StoreArgument,
    image: options.ImageArgument = None,
    at: options.At = None,
    picture: options.Picture = None,
    batch: options.Batch = None,
    limit: options.Limit = 100,
    offset: options.Offset = 0,
    min_confidence: options.MinConfidence = None,
    each_picture: options.EachPicture = False,
    channel: options.Channel = None,
    since: options.Since = None,
    until: options.Until = None,
    where: options.Where = None,
    format: options.FormatOption = OutputFormat.TABLE,
) -> None:
    """Find the same scene: a picture's other airings and edited copies.

    Example: smallobjdb similar tv.store frame.jpg
    """
    from smallobjdb.api.scenes import Similar

    query_options: dict[str, Any] = {"limit": limit, "min_confidence": min_confidence, "each_picture": each_picture}
    query_options |= options.build_filters(channel, since, until, where)
    if batch is not None and any(argument is not None for argument in (image, at, picture, offset or None)):
        raise UsageError("--batch cannot be combined with IMAGE, --at, --picture or --offset.")
    with open_store(store) as archive:
        if batch is not None:
            show_answers(archive.similar_batch(batch, **query_options), Similar, format)
        else:
            show_records(
                archive.similar(image, at=at, picture=picture, offset=offset, **query_options),
                Similar,
                format,
                empty="Nothing was found.",
            )


@register_store_command(app)
def scenes(
    store: options.StoreArgument,
    repeated: Annotated[bool, typer.Option("--repeated", help="Leave out shots that were shown only once.")] = False,
    limit: options.PageLimit = None,
    offset: options.Offset = 0,
    each_picture: options.EachPicture = False,
    channel: options.Channel = None,
    since: options.Since = None,
    until: options.Until = None,
    where: options.Where = None,
    format: options.FormatOption = OutputFormat.TABLE,
) -> None:
    """List the groups of near-identical pictures. For repeated footage, see `repeats`.

    Example: smallobjdb scenes tv.store --repeated --since 2026-03-02
    """
    from smallobjdb.api.scenes import SceneMember

    with open_store(store) as archive:
        filters = options.build_filters(channel, since, until, where)
        rows = archive.scenes(repeated=repeated, each_picture=each_picture, limit=limit, offset=offset, **filters)
        show_records(rows, SceneMember, format, empty="No two pictures are near-identical.")
