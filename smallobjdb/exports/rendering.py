"""Template rendering for the reports, and their filters for numbers and times."""

import functools
from datetime import datetime
from typing import Any

import jinja2

import smallobjdb
from smallobjdb.api import Archive


def render_template(template: str, archive: Archive, **values: Any) -> str:
    created_at = datetime.now(archive.settings.zone).replace(microsecond=0)
    values |= {"store": archive.path.name, "partial": archive.info().partial}
    return (
        _get_environment().get_template(template).render(values, created_at=created_at, version=smallobjdb.__version__)
    )


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_timestamp(time: datetime | None) -> str:
    """Format to 0.1 s with the UTC offset, since a local time is ambiguous when DST ends."""
    if time is None:
        return "Unknown"
    text, tenths = time.isoformat(" ", "seconds"), time.microsecond // 100_000
    return f"{text[:19]}{f'.{tenths}' if tenths else ''} {text[19:]}"


def format_duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{round(seconds, 1):g} s"
    minutes, remaining_seconds = divmod(round(seconds), 60)
    return (
        f"{minutes // 60:,} h {minutes % 60} min {remaining_seconds} s"
        if minutes >= 60
        else f"{minutes} min {remaining_seconds} s"
    )


def format_offset(seconds: float) -> str:
    """Format an offset into a recording as H:MM:SS.s."""
    minutes, tenths = divmod(round(10 * seconds), 600)
    return f"{minutes // 60}:{minutes % 60:02}:{tenths / 10:04.1f}"


@functools.cache
def _get_environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader("smallobjdb.exports")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {
        "count_of": format_count,
        "timestamp": format_timestamp,
        "duration": format_duration,
        "offset": format_offset,
    }
    environment.filters["percent"] = "{:.2%}".format
    return environment
