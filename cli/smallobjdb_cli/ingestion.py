"""`init`, `train` and `ingest`."""

from collections import Counter
from typing import Annotated

import typer

from smallobjdb import Settings, UsageError
from smallobjdb_cli.display import display
from smallobjdb_cli.options import FormatOption, OutputFormat, StoreArgument, parse_fields
from smallobjdb_cli.output import EXIT_INCOMPLETE, show_records
from smallobjdb_cli.session import open_store, register_store_command

app = typer.Typer()


@register_store_command(app)
def ingest(
    store: StoreArgument,
    paths: Annotated[
        list[str] | None, typer.Argument(metavar="[PATH]...", help="Pictures, videos, playlists and directories.")
    ] = None,
    manifest: Annotated[
        str | None, typer.Option(metavar="CSV", help="A table of path and, optionally, channel, time and recording.")
    ] = None,
    pattern: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Fields in each path, as in {channel}/%Y-%m-%d_%H-%M.")
    ] = None,
    channel: Annotated[str | None, typer.Option(metavar="NAME", help="The channel that these come from.")] = None,
    time: Annotated[str | None, typer.Option(metavar="ISO", help="When it was taken, or the recording starts.")] = None,
    recording: Annotated[
        str | None, typer.Option(metavar="NAME", help="Take the files as its frames or parts.")
    ] = None,
    fps: Annotated[float | None, typer.Option(metavar="N", help="Frame files a second; 1 by default.")] = None,
    meta: Annotated[list[str] | None, typer.Option(metavar="K=V", help="A field of your own; repeat for more.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Ingest inputs that were removed earlier.")] = False,
    correct: Annotated[
        bool, typer.Option("--correct", help="Give the new time or channel to what is stored; add no airing.")
    ] = False,
    format: FormatOption = OutputFormat.TABLE,
) -> None:
    """Add pictures, videos and directories. Makes the store if there is none.

    Running it again adds nothing twice. With --format jsonl or csv it prints a status row for each input.

    Example: smallobjdb ingest tv.store news.ts --channel north --time 2026-03-02T20:00
    """
    from smallobjdb.records import IngestResult

    if not paths and manifest is None:
        raise UsageError("ingest requires PATH (pictures, videos or directories) or --manifest.")

    skipped_count = 0

    def report_outcome(outcome: IngestResult) -> None:
        nonlocal skipped_count
        if outcome.status == "passed-over":
            skipped_count += 1
            return
        if outcome.cause and outcome.status.startswith("failed"):
            suffix = ", as before" if outcome.status == "failed-before" else ""
            display.print_message(f"Cannot read {outcome.path}{suffix}: {outcome.cause}.")
        elif outcome.cause:
            display.print_message(f"Cannot read all of {outcome.path}: {outcome.cause}.")
        if format is OutputFormat.JSONL:
            show_records([outcome], IngestResult, format)

    meta_fields = parse_fields(meta)
    with open_store(store, writable=True, create=True) as archive:
        outcomes = archive.ingest(
            paths or [],
            manifest=manifest,
            pattern=pattern,
            channel=channel,
            time=time,
            recording=recording,
            fps=fps,
            meta=meta_fields,
            force=force,
            correct=correct,
            report=report_outcome,
        )
        info = archive.info()
    if format is OutputFormat.CSV:
        show_records(outcomes, IngestResult, format)
    counts = Counter(outcome.status for outcome in outcomes)
    status_labels = {"removed": "removed earlier (--force lets them in)", "failed-before": "failed as before"}
    parts = [f"{count:,} {status_labels.get(status, status)}" for status, count in counts.items()] or ["none found"]
    parts += [f"{skipped_count:,} passed over (`list --passed-over` shows them)"] if skipped_count else []
    totals = f"{info.pictures:,} pictures and {info.features:,} features"
    display.print_message(f"Inputs: {', '.join(parts)}. The store holds {totals}.")
    if any(outcome.cause and outcome.status != "failed-before" for outcome in outcomes):
        raise typer.Exit(EXIT_INCOMPLETE)


@register_store_command(app)
def init(
    store: StoreArgument,
    timezone: Annotated[
        str, typer.Option(metavar="ZONE", help="Defines days and reads bare times.")
    ] = Settings.timezone,
    photo_pixels: Annotated[int, typer.Option(metavar="N", help="Working size of a photo.")] = Settings.photo_pixels,
    frame_pixels: Annotated[int, typer.Option(metavar="N", help="Working size of a frame.")] = Settings.frame_pixels,
    features: Annotated[int, typer.Option(metavar="N", help="Maximum features per picture.")] = Settings.features,
    frame_density: Annotated[
        int, typer.Option(metavar="N", help="New features indexed for a megapixel of a frame.")
    ] = Settings.frame_density,
    minibofs: Annotated[int, typer.Option(metavar="M", help="MiniBOFs for a picture, 1 to 64.")] = Settings.minibofs,
    scenes_only: Annotated[bool, typer.Option("--scenes-only", help="Keep only what `similar` needs.")] = False,
    model: Annotated[str | None, typer.Option(metavar="PATH", help="A file from `train`, or another store.")] = None,
) -> None:
    """Make a store with chosen settings. They are fixed once it holds a picture.

    Example: smallobjdb init tv.store --timezone Europe/Paris
    """
    from smallobjdb.api.ingest import load_model

    settings = Settings(
        timezone=timezone,
        photo_pixels=photo_pixels,
        frame_pixels=frame_pixels,
        features=features,
        frame_density=frame_density,
        minibofs=minibofs,
        scenes_only=scenes_only,
    )
    loaded_model = None if model is None else load_model(model)
    with open_store(store, writable=True, create=True) as archive:
        archive.init(model=loaded_model, **vars(settings))
    display.print_message(f"{archive.path} is ready for `ingest`.")


@register_store_command(app)
def train(
    store: StoreArgument,
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="Pictures, videos and directories to learn from.")
    ],
    seed: Annotated[int, typer.Option(metavar="N", min=0, help="The same seed gives the same model.")] = 0,
    output: Annotated[str | None, typer.Option(metavar="FILE", help="Also save it, for `init --model`.")] = None,
) -> None:
    """Learn a new or empty store's model from your own pictures. It ingests nothing.

    Example: smallobjdb train posters.store scans/
    """
    with open_store(store, writable=True, create=True) as archive:
        model = archive.train(paths, seed=seed, output=output)
    display.print_message(f"{archive.path} has model {model.digest}, and is ready for `ingest`.")
