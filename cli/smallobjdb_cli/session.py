"""The options common to all commands on a store, and opening the store with them."""

import functools
import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import smallobjdb
from smallobjdb.progress import HEARTBEAT_PHASE
from smallobjdb_cli.display import display

if TYPE_CHECKING:
    from smallobjdb import Archive

SHARED_OPTIONS: dict[str, Any] = {
    "wait": Annotated[
        float | None,
        typer.Option(metavar="SECONDS", min=0, help="How long to wait for another writer; an hour by default."),
    ],
    "threads": Annotated[int | None, typer.Option(metavar="N", help="How many cores to use; all by default.")],
    "scheduler": Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler, whose workers extract and own the shards.")
    ],
    "partial": Annotated[
        bool | None, typer.Option("--partial", help="Skip unreachable shards, and mark the rows as partial.")
    ],
    "verbose": Annotated[
        int | None,
        typer.Option("--verbose", "-v", count=True, show_default=False, help="Log what is done; twice for more."),
    ],
}
_shared_values: dict[str, Any] = {}


def register_store_command(
    app: typer.Typer, name: str | None = None
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Like `app.command`, but add the shared options, which `open_store` applies."""

    def register_command(function: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(function)
        def run_with_shared_options(**arguments: Any) -> None:
            _shared_values.clear()
            _shared_values.update({key: value for key in SHARED_OPTIONS if (value := arguments.pop(key)) is not None})
            smallobjdb.set_threads(_shared_values.pop("threads", None))
            _configure_logging(_shared_values.pop("verbose", 0))
            function(**arguments)

        signature, keyword = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
        shared_parameters = [
            inspect.Parameter(key, keyword, default=None, annotation=annotation)
            for key, annotation in SHARED_OPTIONS.items()
        ]
        signature = signature.replace(parameters=[*signature.parameters.values(), *shared_parameters])
        run_with_shared_options.__signature__ = signature  # type: ignore[attr-defined]
        run_with_shared_options.__annotations__ = {**function.__annotations__, **SHARED_OPTIONS}
        return app.command(name)(run_with_shared_options)

    return register_command


class _DisplayLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        display.print_message(f"{record.relativeCreated / 1000:7.2f} s {record.name}: {record.getMessage()}")


def _configure_logging(verbosity: int) -> None:
    logging.getLogger("smallobjdb").setLevel(logging.DEBUG if verbosity > 1 else logging.INFO)
    # A root handler also stops Dask from adding its own, which logs a traceback for each failure that we report.
    logging.basicConfig(handlers=[_DisplayLogHandler() if verbosity else logging.NullHandler()], force=True)


def is_partial_allowed() -> bool:
    return bool(_shared_values.get("partial"))


def get_connection_options() -> dict[str, Any]:
    return {name: _shared_values[name] for name in ("wait", "scheduler") if name in _shared_values}


def _show_progress(phase: str, done: float, total: float | None) -> None:
    if phase != HEARTBEAT_PHASE:  # The display shows counts and rates, which a heartbeat lacks.
        display.update_progress(phase, done, total)


@contextmanager
def open_store(store: Path, *, writable: bool = False, create: bool = False, **defaults: Any) -> Iterator[Archive]:
    """Open the store with the shared options. `defaults` are the command's defaults for them."""
    options = defaults | _shared_values
    try:
        with smallobjdb.open(store, writable=writable, create=create, progress=_show_progress, **options) as archive:
            for address in archive.created_stores:
                display.print_message(f"Created a new store at {address}.")
            yield archive
    finally:
        display.stop()
