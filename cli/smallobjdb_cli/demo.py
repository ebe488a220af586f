"""The `demo` command."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

import smallobjdb
from smallobjdb_cli.display import display

app = typer.Typer()


@app.command()
def demo(
    folder: Annotated[Path, typer.Option(metavar="DIR", help="The output directory.")] = Path("smallobjdb-demo"),
) -> None:
    """See it work, with no data: plant objects in generated pictures, discover them, and search for one.

    Example: smallobjdb demo
    """
    display.print_message("Planting objects in generated pictures, to ingest, mine and query them.")
    try:
        result = smallobjdb.demo(folder, progress=display.update_progress)
    finally:
        display.stop()
    print(f"Ingested {result.pictures} pictures, with {result.planted} objects planted in them and no labels.")
    print(f"Mining discovered {result.objects} objects. A query for one of them gave {result.hits} hits.\n")
    print(f"Report:   {result.report}")
    print(f"Query:    {result.query_report}")
    print(f"Explore:  smallobjdb serve {shlex.quote(str(folder / result.store.name))}")
