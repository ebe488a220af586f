"""The arguments and options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from smallobjdb.errors import UsageError

if TYPE_CHECKING:
    from smallobjdb.api.context import Filters
    from smallobjdb.boxes import Box


class OutputFormat(StrEnum):
    TABLE = "table"
    JSONL = "jsonl"
    CSV = "csv"


StoreArgument = Annotated[
    Path, typer.Argument(metavar="STORE", help="A store's directory, or a shard file.", readable=False)
]
ImageArgument = Annotated[str | None, typer.Argument(metavar="[IMAGE]", help="A picture file, or a video with --at.")]
Kind = Annotated[
    list[str] | None,
    typer.Option(
        "--kind", metavar="KIND", help="object, overlay, text, scenery, scene or all; the first two by default."
    ),
]
FormatOption = Annotated[OutputFormat, typer.Option("--format", help="How to print the rows.")]
Channel = Annotated[
    list[str] | None, typer.Option("--channel", metavar="NAME", help="Only this channel; repeat for several.")
]
Since = Annotated[
    str | None, typer.Option("--since", metavar="TIME", help="Only from this time on, or an age such as 12h.")
]
Until = Annotated[
    str | None, typer.Option("--until", metavar="TIME", help="Only before this time, or an age such as 90d.")
]
Where = Annotated[
    list[str] | None,
    typer.Option("--where", metavar="K=V", help="Only with this field; repeat for more fields or values."),
]
BoxOption = Annotated[
    str | None, typer.Option("--box", metavar="X,Y,W,H", help="The region, in the picture as displayed.")
]
At = Annotated[float | None, typer.Option("--at", metavar="SECONDS", help="The moment, if IMAGE is a video.")]
Picture = Annotated[int | None, typer.Option("--picture", metavar="ID", help="A stored picture, instead of IMAGE.")]
Batch = Annotated[
    str | None, typer.Option("--batch", metavar="JSONL", help="Many queries: lines of id, image and box.")
]
Limit = Annotated[int, typer.Option("--limit", metavar="N", help="Maximum rows per query.")]
PageLimit = Annotated[int | None, typer.Option("--limit", metavar="N", help="Maximum rows; all by default.")]
Offset = Annotated[int, typer.Option("--offset", metavar="N", help="Skip this many rows first.")]
MinConfidence = Annotated[
    float | None,
    typer.Option("--min-confidence", metavar="P", help="Leave out rows less likely than this, from 0 to 1."),
]
EachPicture = Annotated[bool, typer.Option("--each-picture", help="A row for every frame, not for every appearance.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would change, and change nothing.")]


def _parse_pairs(pairs: list[str] | None) -> dict[str, list[str]]:
    values_by_name: dict[str, list[str]] = {}
    for pair in pairs or ():
        name, equals, value = pair.partition("=")
        if not (name and equals):
            raise UsageError(f"{pair!r} is not of the form NAME=VALUE.")
        values_by_name.setdefault(name, []).append(value)
    return values_by_name


def parse_fields(pairs: list[str] | None) -> dict[str, str]:
    values_by_name = _parse_pairs(pairs)
    for name, values in values_by_name.items():
        if len(set(values)) > 1:
            raise UsageError(f"--meta field {name!r} must have one value, got {values}.")
    return {name: values[0] for name, values in values_by_name.items()}


def build_filters(channel: list[str] | None, since: str | None, until: str | None, where: list[str] | None) -> Filters:
    return {"channel": channel or None, "since": since, "until": until, "where": _parse_pairs(where)}


def parse_box(text: str | None) -> Box | None:
    if text is None:
        return None
    try:
        x, y, width, height = map(float, text.split(","))
    except ValueError:
        raise UsageError(f"A box must be four numbers, X,Y,WIDTH,HEIGHT, got {text!r}.") from None
    return x, y, width, height
