"""The process's address-space limit (`ulimit -v`), which a store's memory map counts against."""

import sys


def get_address_space_limit() -> int | None:
    """Return RLIMIT_AS in bytes, or None if it is unlimited."""
    if sys.platform == "win32":
        return None
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def format_address_space_hint() -> str:
    """Return a hint to append to an error that the limit may have caused, or "" if there is no limit."""
    limit = get_address_space_limit()
    return f"Its address space is limited to {limit / 1e6:,.0f} MB by `ulimit -v`; raise that limit." if limit else ""
