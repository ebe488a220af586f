"""The `evaluate` command."""

from pathlib import Path
from typing import Annotated

import typer

import smallobjdb
from smallobjdb_cli import options
from smallobjdb_cli.display import display
from smallobjdb_cli.options import OutputFormat
from smallobjdb_cli.output import show_records
from smallobjdb_cli.session import open_store, register_store_command

app = typer.Typer()


@register_store_command(app)
def evaluate(
    store: options.StoreArgument,
    dataset_directory: Annotated[
        Path,
        typer.Argument(
            metavar="SET", help="A directory with truth.jsonl for mining, or else queries.jsonl for scene search."
        ),
    ],
    visit: Annotated[
        float | None, typer.Option(metavar="SHARE", help="How much of each MiniBOF list to read, from 0 to 1.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="HTML", help="For mining's figures; named after the store by default."),
    ] = None,
    prior: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A prior to mine with; all by default.")
    ] = None,
    probes: Annotated[int, typer.Option(metavar="N", help="Maximum seeds per prior.")] = 1000,
    sample: Annotated[int, typer.Option(metavar="N", help="Maximum pictures for measuring prior precision.")] = 500,
    seed: Annotated[int, typer.Option(metavar="N", help="As for `mine`.")] = 0,
    format: options.FormatOption = OutputFormat.TABLE,
) -> None:
    """Compute the papers' metrics on a set whose pictures are in the store.

    Example: smallobjdb evaluate logos.store logos-set --output figures.html
    """
    from smallobjdb.evaluation import is_mining_dataset

    with open_store(store) as archive:
        if output is None and is_mining_dataset(dataset_directory):
            output = Path(f"{archive.path.stem}-evaluation.html")
        rows = smallobjdb.evaluate(
            archive,
            dataset_directory,
            visit=visit,
            output=output,
            priors=prior,
            probes=probes,
            sample=sample,
            seed=seed,
        )
        show_records(rows, type(rows[0]), format)
        if output:
            display.print_message(f"The figures are in {output.absolute()}.")
