"""The `query` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from smallobjdb import UsageError
from smallobjdb_cli import options
from smallobjdb_cli.display import display
from smallobjdb_cli.options import OutputFormat
from smallobjdb_cli.output import show_answers, show_records
from smallobjdb_cli.session import open_store, register_store_command

if TYPE_CHECKING:
    from smallobjdb import Archive

app = typer.Typer()

_LIMIT_OPTIONS, _FILTER_OPTIONS = ("limit", "offset", "min_confidence"), ("channel", "since", "until", "where")


@register_store_command(app)
def query(
    store: options.StoreArgument,
    image: options.ImageArgument = None,
    box: options.BoxOption = None,
    at: options.At = None,
    picture: options.Picture = None,
    object: Annotated[int | None, typer.Option(metavar="ID", help="A mined object, instead of IMAGE.")] = None,
    batch: options.Batch = None,
    limit: options.Limit = 100,
    offset: options.Offset = 0,
    min_confidence: options.MinConfidence = None,
    no_expand: Annotated[bool, typer.Option("--no-expand", help="One plain search: quicker, and finds less.")] = False,
    each_picture: options.EachPicture = False,
    explain: Annotated[bool, typer.Option("--explain", help="Add the evidence behind each row.")] = False,
    channel: options.Channel = None,
    since: options.Since = None,
    until: options.Until = None,
    where: options.Where = None,
    format: options.FormatOption = OutputFormat.TABLE,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Also show the hits in an HTML file.")] = None,
) -> None:
    """Find a picture, or a region of it, in the store.

    Example: smallobjdb query tv.store frame.jpg --box 40,30,120,80
    """
    from smallobjdb.api.search import ExplainedHit
    from smallobjdb.media.manifests import read_batch
    from smallobjdb.records import QueryHit

    region, record_type = options.parse_box(box), ExplainedHit if explain else QueryHit
    query_options: dict[str, Any] = {"limit": limit, "min_confidence": min_confidence, "expand": not no_expand}
    query_options |= {"offset": offset, "each_picture": each_picture, "explain": explain}
    query_options |= options.build_filters(channel, since, until, where)
    if batch is not None and any(argument is not None for argument in (image, box, at, picture, object)):
        raise UsageError("--batch cannot be combined with IMAGE, --box, --at, --picture or --object.")
    with open_store(store) as archive:
        if batch is not None:
            lines = list(read_batch(Path(batch)))
            answers = archive.query_batch(lines, **query_options)
            if report:
                answers = iter(answer_list := list(answers))
                pairs = [
                    (line, answer.rows) for line, answer in zip(lines, answer_list, strict=True) if not answer.cause
                ]
                _write_report(
                    archive, report, [(hits, line.image, line.box, line.at) for line, hits in pairs], query_options
                )
            show_answers(answers, record_type, format)
        else:
            hits = archive.query(image, box=region, at=at, picture=picture, object=object, **query_options)
            show_records(hits, record_type, format, empty="Nothing was found.")
            if report:
                _write_report(archive, report, [(hits, image, region, at, picture, object)], query_options)


def _write_report(
    archive: Archive, output: Path, searches: list[tuple[Any, ...]], query_options: dict[str, Any]
) -> None:
    from smallobjdb.exports.reports import CompletedSearch, write_query_report

    limits, filters = (
        {name: query_options[name] for name in names if name in query_options}
        for names in (_LIMIT_OPTIONS, _FILTER_OPTIONS)
    )
    report_path = write_query_report(
        archive, [CompletedSearch(*arguments, **limits) for arguments in searches], output, **filters
    )
    display.print_message(f"The report is {report_path}")
