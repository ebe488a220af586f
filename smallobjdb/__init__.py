"""Discover the small things that recur in an archive of pictures, and find any region again.

For example:

    with smallobjdb.open("tv.store", writable=True) as archive:
        archive.ingest(["2026-03-02/"], channel="north")
        hits = archive.query("frame.jpg", box=(40, 30, 120, 80))
"""

import importlib
import logging
from typing import TYPE_CHECKING

from smallobjdb.errors import (
    BusyError,
    CancelledError,
    DamagedError,
    Error,
    NotFoundError,
    Notice,
    TimedOutError,
    UnreachableError,
    UnreadableError,
    UsageError,
)
from smallobjdb.settings import Settings
from smallobjdb.threads import set_threads

if TYPE_CHECKING:
    from smallobjdb.analytics.records import Instance, Object
    from smallobjdb.api import Archive, backup, open
    from smallobjdb.api.clips import Airing, Repeat
    from smallobjdb.api.results import Results
    from smallobjdb.demos.run import demo
    from smallobjdb.evaluation import evaluate
    from smallobjdb.exports.exporter import export
    from smallobjdb.exports.reports import report
    from smallobjdb.items import Item
    from smallobjdb.records import Hit, IngestStatus, ObjectKind
    from smallobjdb.web.server import serve

__version__ = "0.3.0.dev0"

logging.getLogger(__name__).addHandler(logging.NullHandler())

# Loaded on first use, so that `--help` need not wait for numpy.
_LAZY = {
    "Archive": "smallobjdb.api",
    "backup": "smallobjdb.api",
    "open": "smallobjdb.api",
    "evaluate": "smallobjdb.evaluation",
    "Hit": "smallobjdb.records",
    "Instance": "smallobjdb.analytics.records",
    "IngestStatus": "smallobjdb.records",
    "ObjectKind": "smallobjdb.records",
    "Results": "smallobjdb.api.results",
    "Item": "smallobjdb.items",
    "Airing": "smallobjdb.api.clips",
    "Repeat": "smallobjdb.api.clips",
    "Object": "smallobjdb.analytics.records",
    "demo": "smallobjdb.demos.run",
    "export": "smallobjdb.exports.exporter",
    "report": "smallobjdb.exports.reports",
    "serve": "smallobjdb.web.server",
}

__all__ = [
    "Airing",
    "Archive",
    "BusyError",
    "CancelledError",
    "DamagedError",
    "Error",
    "Hit",
    "IngestStatus",
    "Instance",
    "Item",
    "NotFoundError",
    "Notice",
    "Object",
    "ObjectKind",
    "Repeat",
    "Results",
    "Settings",
    "TimedOutError",
    "UnreachableError",
    "UnreadableError",
    "UsageError",
    "backup",
    "demo",
    "evaluate",
    "export",
    "open",
    "report",
    "serve",
    "set_threads",
]


if not TYPE_CHECKING:  # A type checker would accept any attribute of a module that has `__getattr__`.

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)
