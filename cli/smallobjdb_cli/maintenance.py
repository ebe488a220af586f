"""`info`, `list`, `holdings`, `remove`, `relocate`, `check`, `migrate`, `compact` and `backup`."""

from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

import smallobjdb
from smallobjdb.arguments import PageRange
from smallobjdb_cli import options
from smallobjdb_cli.display import display
from smallobjdb_cli.options import FormatOption, OutputFormat, StoreArgument
from smallobjdb_cli.output import EXIT_INCOMPLETE, show_records, show_rows
from smallobjdb_cli.session import get_connection_options, open_store, register_store_command

if TYPE_CHECKING:
    from smallobjdb.analytics.holdings import Holding

app = typer.Typer()

_MAX_LISTED_DAYS = 5


@register_store_command(app)
def info(store: StoreArgument, format: FormatOption = OutputFormat.TABLE) -> None:
    """Show the store's size and settings.

    Example: smallobjdb info tv.store
    """
    with open_store(store) as archive:
        store_info = archive.info()
    show_records([store_info], type(store_info), format)


@register_store_command(app, "list")
def list_sources(
    store: StoreArgument,
    failed: Annotated[bool, typer.Option("--failed", help="The files that could not be read, with the cause.")] = False,
    passed_over: Annotated[
        bool, typer.Option("--passed-over", help="The files that were skipped, such as sidecars.")
    ] = False,
    channel: options.Channel = None,
    since: options.Since = None,
    until: options.Until = None,
    where: options.Where = None,
    limit: options.PageLimit = None,
    offset: options.Offset = 0,
    format: FormatOption = OutputFormat.TABLE,
) -> None:
    """List the ingested files.

    Example: smallobjdb list tv.store --channel north --since 2026-03-02
    """
    from smallobjdb.records import FailedSource, ListedSource

    filters = options.build_filters(channel, since, until, where)
    with open_store(store) as archive:
        if failed or passed_over:
            failures = archive.list(failed=failed, passed_over=passed_over, limit=limit, offset=offset, **filters)
            show_records(
                failures, FailedSource, format, empty="No file has failed." if failed else "No file was passed over."
            )
        else:
            show_records(
                archive.sources(limit=limit, offset=offset, **filters),
                ListedSource,
                format,
                empty="There are no such files in the store.",
            )


@register_store_command(app)
def holdings(
    store: StoreArgument,
    expect: Annotated[
        list[str] | None, typer.Option(metavar="CHANNEL", help="It must have something each day; repeat for more.")
    ] = None,
    min_hours: Annotated[
        float | None, typer.Option(metavar="H", help="How many hours a day an expected channel must have.")
    ] = None,
    channel: options.Channel = None,
    since: options.Since = None,
    until: options.Until = None,
    where: options.Where = None,
    limit: options.PageLimit = None,
    offset: options.Offset = 0,
    format: FormatOption = OutputFormat.TABLE,
) -> None:
    """Show what each channel has for each day. Exits with 1 if an expected channel falls short.

    Example: smallobjdb holdings tv.store --expect north --min-hours 23 --since 2d
    """
    from smallobjdb.analytics.holdings import Holding

    page = PageRange(limit, offset)  # Pagination limits the output, not the exit status.
    with open_store(store) as archive:
        all_holdings = archive.holdings(
            expect=expect, min_hours=min_hours, **options.build_filters(channel, since, until, where)
        )
    if format is OutputFormat.TABLE:
        rows = [_format_holding_row(holding) for holding in page.paginate(all_holdings)]
        show_rows(rows, [*rows[0]] if rows else [], format, empty="The store holds nothing for these days.")
    else:
        show_records(page.paginate(all_holdings), Holding, format)
    short_holdings = [holding for holding in all_holdings if holding.short]
    for name in dict.fromkeys(holding.channel for holding in short_holdings):
        days = [holding.day or "any day" for holding in short_holdings if holding.channel == name]
        more = f" and {len(days) - _MAX_LISTED_DAYS:,} more" if len(days) > _MAX_LISTED_DAYS else ""
        display.print_message(
            f"{name or 'What has no channel'} falls short on {', '.join(days[:_MAX_LISTED_DAYS])}{more}."
        )
    if short_holdings:
        raise typer.Exit(1)


def _format_holding_row(holding: Holding) -> dict[str, Any]:
    """Return a table row. Times omit the date, which the row already has."""

    def format_time_of_day(time: datetime | None) -> str:
        return "" if time is None else f"{time:%H:%M:%S}" if time.date().isoformat() == holding.day else "24:00:00"

    return {
        "day": holding.day or "undated",
        "channel": holding.channel,
        "pictures": holding.pictures,
        "hours": holding.seconds / 3600,
        "short": "short" if holding.short else None,
        "outages": "; ".join(
            f"{format_time_of_day(outage.start)}-{format_time_of_day(outage.end)} {outage.cause}"
            for outage in holding.outages
        ),
        "failures": "; ".join(
            f"{format_time_of_day(failure.time)} {failure.path}".strip() for failure in holding.failures
        ),
    }


@register_store_command(app)
def remove(
    store: StoreArgument,
    paths: Annotated[
        list[str] | None, typer.Argument(metavar="[PATH]...", help="Files or directories, as ingested.")
    ] = None,
    ids: Annotated[list[str] | None, typer.Option("--id", metavar="ID", help="An item's id; repeat for more.")] = None,
    channel: options.Channel = None,
    since: options.Since = None,
    until: options.Until = None,
    where: options.Where = None,
    dry_run: options.DryRun = False,
    format: FormatOption = OutputFormat.TABLE,
) -> None:
    """Remove what passes all the filters from the store. Your files are not touched.

    It stays out of later ingests until --force, and leaves the disk with `compact`. Exits with 3 if --until passes
    over undated pictures.

    Example: smallobjdb remove tv.store --until 90d
    """
    from smallobjdb.records import RemovalResult

    with open_store(store, writable=not dry_run) as archive:
        filters = options.build_filters(channel, since, until, where)
        removed = archive.remove(paths or [], ids=ids or None, dry_run=dry_run, **filters)
    show_records(removed, RemovalResult, format)
    picture_count = sum(row.pictures for row in removed)
    display.print_message(
        f"{'Would remove' if dry_run else 'Removed'} {picture_count:,} pictures of {len(removed):,} files."
    )
    if until is not None and removed.undated_count:
        display.print_message(
            "Undated pictures never expire; ingest them with a time, or remove them by path or --channel."
        )
        raise typer.Exit(EXIT_INCOMPLETE)


@register_store_command(app)
def relocate(
    store: StoreArgument,
    old: Annotated[str, typer.Argument(metavar="OLD", help="Where the file or directory was.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="Where it is now.")],
    dry_run: options.DryRun = False,
    format: FormatOption = OutputFormat.TABLE,
) -> None:
    """Update the stored paths of files that have been moved.

    Example: smallobjdb relocate tv.store /recordings /archive/recordings
    """
    from smallobjdb.records import RelocationResult

    with open_store(store, writable=not dry_run) as archive:
        moved = archive.relocate(old, new, dry_run=dry_run)
    show_records(moved, RelocationResult, format, empty=f"Nothing in the store came from {old}.")


@register_store_command(app)
def check(
    store: StoreArgument,
    repair: Annotated[bool, typer.Option("--repair", help="Rebuild what is damaged and can be derived.")] = False,
    format: FormatOption = OutputFormat.TABLE,
) -> None:
    """Verify checksums and structure. Exits with 1 if damage remains.

    Example: smallobjdb check tv.store --repair
    """
    from smallobjdb.records import Fault

    with open_store(store, writable=repair) as archive:
        faults = archive.check(repair=repair)
    show_records(faults, Fault, format)
    unrepaired = [fault for fault in faults if not fault.repaired]
    if not unrepaired:
        display.print_message("The store is sound.")
        return
    is_repairable = not repair and all(fault.derived for fault in unrepaired)
    display.print_message(f"The store is damaged{'; `check --repair` can rebuild all of it' if is_repairable else ''}.")
    raise typer.Exit(1)


@register_store_command(app)
def migrate(store: StoreArgument) -> None:
    """Bring the store to the current format, and build the indexes that it lacks. It resumes if interrupted.

    Earlier releases cannot open the store afterwards.

    Example: smallobjdb migrate tv.store
    """
    with open_store(store, writable=True) as archive:
        archive.migrate()
        display.print_message(
            f"{archive.path} has format version {archive.info().format}, and its indexes are up to date."
        )


@register_store_command(app)
def compact(store: StoreArgument, format: FormatOption = OutputFormat.TABLE) -> None:
    """Give unused space back to the disk, and erase what was removed. Queries carry on meanwhile.

    Example: smallobjdb compact tv.store
    """
    from smallobjdb.records import CompactionResult

    with open_store(store, writable=True) as archive:
        show_records(archive.compact(), CompactionResult, format)


@register_store_command(app)
def backup(
    store: StoreArgument,
    target: Annotated[str, typer.Argument(metavar="TARGET", help="A new directory, which becomes a store itself.")],
    update: Annotated[
        bool, typer.Option("--update", help="TARGET may be an earlier backup; write only what has changed.")
    ] = False,
) -> None:
    """Copy the store, even during an ingest.

    Example: smallobjdb backup tv.store /backups/tv.store --update
    """
    smallobjdb.backup(store, target, update=update, **get_connection_options())
    display.print_message(f"Copied to {target}.")
