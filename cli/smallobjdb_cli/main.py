"""The entry point: registers the commands, and maps each exception to a one-line message and an exit status."""

import atexit
import functools
import gc
import os
import sys
import warnings
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import smallobjdb
from smallobjdb import progress
from smallobjdb.address_space import format_address_space_hint
from smallobjdb.escaping import escape_terminal_controls
from smallobjdb_cli import (
    clips,
    curation,
    demo,
    evaluate,
    ingestion,
    maintenance,
    mining,
    objects,
    publishing,
    region_search,
    scenes,
)
from smallobjdb_cli.display import display
from smallobjdb_cli.output import open_checked_stdout


class _EscapingGroup(TyperGroup):
    def invoke(self, context: Any) -> Any:
        """Escape terminal controls in Typer's usage errors, which may quote a file name."""
        try:
            return super().invoke(context)
        except typer.TyperException as error:
            if hasattr(error, "message"):
                error.message = escape_terminal_controls(error.message)
            raise


app = typer.Typer(
    cls=_EscapingGroup,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command_module in (
    demo,
    ingestion,
    mining,
    objects,
    curation,
    scenes,
    clips,
    region_search,
    publishing,
    maintenance,
    evaluate,
):
    app.add_typer(command_module.app)

_EXIT_STATUS_BY_ERROR = {smallobjdb.UsageError: 2, smallobjdb.BusyError: 4}
_EXIT_INTERRUPTED = 130


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(smallobjdb.__version__)
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Discover the small things that recur in photos and television, and find any picture or region again.

    Start with `smallobjdb demo`. Exit status: 0 done, 1 failed, 2 wrong usage, 3 done but some inputs could not be
    read or expired, 4 another writer held the store.
    """


@functools.cache
def _print_compilation_notice() -> None:
    display.print_message("Compiling for this processor. It is done once, and takes up to a minute.")


def run() -> None:
    # Our thread pool uses every core, and idle BLAS and OpenCV threads would busy-wait against it.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
    # Imports allocate many long-lived objects, so collect rarely during a command and never at exit.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    warnings.showwarning = lambda message, *rest: display.print_message(f"Warning: {message}")
    progress.compilation_listeners.append(_print_compilation_notice)
    try:
        with open_checked_stdout():
            app(prog_name="smallobjdb")
    except smallobjdb.Error as error:
        display.print_message(str(error))
        sys.exit(
            next((status for error_type, status in _EXIT_STATUS_BY_ERROR.items() if isinstance(error, error_type)), 1)
        )
    except KeyboardInterrupt:
        sys.exit(_EXIT_INTERRUPTED)
    except Exception as error:
        if os.environ.get("SMALLOBJDB_TRACEBACK"):
            raise
        is_expected = isinstance(error, (OSError, MemoryError))
        hint = "" if is_expected else " This is a bug; SMALLOBJDB_TRACEBACK=1 shows where."
        if limit_hint := format_address_space_hint():
            hint = f" {limit_hint}"
        display.print_message(
            f"Failed: {'out of memory' if isinstance(error, MemoryError) else error or repr(error)}.{hint}"
        )
        sys.exit(1)
