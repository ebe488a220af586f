"""The `mine` command."""

from typing import Annotated

import typer

from smallobjdb_cli import options
from smallobjdb_cli.options import OutputFormat
from smallobjdb_cli.output import show_records
from smallobjdb_cli.session import open_store, register_store_command

app = typer.Typer()


@register_store_command(app)
def mine(
    store: options.StoreArgument,
    probes: Annotated[int | None, typer.Option(metavar="N", help="Sample this many seeds, then stop.")] = None,
    prior: Annotated[str, typer.Option(metavar="NAME", help="What steers the sampling.")] = "links",
    min_cover: Annotated[
        float, typer.Option(metavar="C", help="Only objects that hold this fraction of a picture's features.")
    ] = 0.0,
    min_frequency: Annotated[
        float, typer.Option(metavar="F", help="Only objects seen in this fraction of the independent pictures.")
    ] = 0.0,
    discover: Annotated[bool, typer.Option("--discover", help="Find each object, but not all its instances.")] = False,
    seed: Annotated[
        int, typer.Option(metavar="N", help="Seeds the sampler. The same seed gives the same objects.")
    ] = 0,
    explain: Annotated[
        int | None, typer.Option(metavar="OBJECT", help="Mine nothing, and say why this object is as it is.")
    ] = None,
    channel: options.Channel = None,
    since: options.Since = None,
    until: options.Until = None,
    where: options.Where = None,
    format: options.FormatOption = OutputFormat.TABLE,
) -> None:
    """Discover the objects that recur, and keep them in the store. Run it again after each ingest.

    Example: smallobjdb mine tv.store
    """
    from smallobjdb.analytics.records import Mined

    if explain is not None:
        from smallobjdb.mining.explanation_record import Reason

        with open_store(store) as archive:
            return show_records(archive.explain(explain), Reason, format)
    with open_store(store, writable=True) as archive:
        mined = archive.mine(
            probes=probes,
            prior=prior,
            min_cover=min_cover,
            min_frequency=min_frequency,
            discover=discover,
            seed=seed,
            **options.build_filters(channel, since, until, where),
        )
        show_records([mined], Mined, format)
