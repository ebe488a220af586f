"""`report`, `export` and `serve`."""

import logging
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

import smallobjdb
from smallobjdb.escaping import escape_terminal_controls, escape_terminal_line
from smallobjdb_cli import options
from smallobjdb_cli.display import display
from smallobjdb_cli.session import open_store, register_store_command

if TYPE_CHECKING:
    from smallobjdb.api.objects import Kinds

app = typer.Typer()

ObjectIds = Annotated[list[int] | None, typer.Option(metavar="ID", help="Only this object; repeat for several.")]
Clip = Annotated[Path | None, typer.Option(metavar="FILE", help="The airings of this video, instead of objects.")]
AllRepeats = Annotated[bool, typer.Option("--repeats", help="All repeated footage, instead of objects.")]
RepeatIds = Annotated[list[int] | None, typer.Option(metavar="ID", help="Only this repeat; give it again for several.")]


class ExportFormat(StrEnum):
    CSV = "csv"
    COCO = "coco"
    WEBVTT = "webvtt"
    ANNOTATIONS = "annotations"
    CROPS = "crops"
    CLIPS = "clips"
    EDL = "edl"
    XMP = "xmp"


_EMPTY_EXPORT_MESSAGES = {
    ExportFormat.WEBVTT: "Nothing appears in a recording, so there is no track to write.",
    ExportFormat.CLIPS: "Nothing appears in a recording, so there is no excerpt to write.",
    ExportFormat.XMP: "There is no photo to write a sidecar for.",
}


@register_store_command(app)
def report(
    store: options.StoreArgument,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="STORE-report.html, here, by default.")
    ] = None,
    object: ObjectIds = None,
    clip: Clip = None,
    repeats: AllRepeats = False,
    repeat: RepeatIds = None,
    brands: Annotated[
        bool, typer.Option("--brands", help="A client report: only watched and named objects, or those of --object.")
    ] = False,
    limit: Annotated[int, typer.Option(metavar="N", help="Maximum objects or repeats to show.")] = 100,
    kind: options.Kind = None,
    channel: options.Channel = None,
    since: options.Since = None,
    until: options.Until = None,
    where: options.Where = None,
) -> None:
    """Write one self-contained HTML file with crops and a timeline for each object, and print its path.

    With --object, --clip or --repeats, it gives the totals and every appearance in the order of time, for citing.

    Example: smallobjdb report tv.store --output march.html --since 2026-03-01
    """
    filters = options.build_filters(channel, since, until, where)
    with open_store(store) as archive:
        subject: dict[str, Any] = {"objects": object or (), "clip": clip, "repeats": repeat or repeats}
        _print_path(
            smallobjdb.report(
                archive, output, brands=brands, limit=limit, kind=cast("Kinds", kind or None), **subject, **filters
            )
        )


@register_store_command(app)
def export(
    store: options.StoreArgument,
    format: Annotated[ExportFormat, typer.Option(help="What to write.")] = ExportFormat.CSV,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            help="A file, or standard output by default. For webvtt, crops, clips and xmp a directory.",
        ),
    ] = None,
    object: ObjectIds = None,
    kind: options.Kind = None,
    clip: Clip = None,
    repeats: AllRepeats = False,
    repeat: RepeatIds = None,
    min_confidence: options.MinConfidence = None,
    min_seconds: Annotated[float, typer.Option(metavar="S", min=0, help="Leave out shorter appearances.")] = 0.0,
    each_picture: options.EachPicture = False,
    channel: options.Channel = None,
    since: options.Since = None,
    until: options.Until = None,
    where: options.Where = None,
) -> None:
    """Write instances or airings as CSV, COCO, WebVTT, Web Annotations, crops, video excerpts, an edit list or XMP.

    Example: smallobjdb export tv.store --format webvtt --output tracks/
    """
    is_streamed = output is None and format not in (ExportFormat.CROPS, *_EMPTY_EXPORT_MESSAGES)
    with open_store(store) as archive:
        paths = smallobjdb.export(
            archive,
            sys.stdout if is_streamed else output,
            format=format.value,
            objects=object or (),
            kind=cast("Kinds", kind or None),
            clip=clip,
            repeats=repeat or repeats,
            min_confidence=min_confidence or 0.0,
            min_seconds=min_seconds,
            each_picture=each_picture,
            **options.build_filters(channel, since, until, where),
        )
    for path in paths:
        _print_path(path)
    if not (paths or is_streamed):
        display.print_message(_EMPTY_EXPORT_MESSAGES[format])


def _print_path(path: Path) -> None:
    """Escape as little as possible unless stdout is a terminal, since a program may read the path."""
    print(escape_terminal_line(str(path)) if sys.stdout.isatty() else escape_terminal_controls(str(path)))


@register_store_command(app)
def serve(
    store: options.StoreArgument,
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 picks a free port.")] = 8000,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    token: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT",
            envvar="SMALLOBJDB_TOKEN",
            help="Generated by default. Prefer SMALLOBJDB_TOKEN: `ps` shows options to other accounts.",
        ),
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="An additional host name to accept.")
    ] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Refuse every change to the store.")] = False,
) -> None:
    """Run the explorer and its HTTP API until interrupted. It needs the web extra.

    Every request requires the token, which is part of the printed address.

    Example: smallobjdb serve tv.store --port 8000
    """
    from smallobjdb.web.server import WRITE_WAIT_SECONDS

    error_handler = logging.StreamHandler()  # Log the traceback of each HTTP 500.
    error_handler.addFilter(lambda record: bool(record.exc_info))
    logging.getLogger("uvicorn.error").addHandler(error_handler)
    with open_store(store):  # Reject an old format here: a writable open would migrate it implicitly.
        pass
    with open_store(store, writable=not read_only, wait=WRITE_WAIT_SECONDS) as archive:
        smallobjdb.serve(
            archive,
            host=host,
            port=port,
            token=token,
            allow_hosts=allow_host or (),
            ready=lambda url: display.print_message(f"The explorer is at {url} (Ctrl-C stops it)"),
        )
