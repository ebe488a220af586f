"""Rewrites library error messages for the explorer, which has no command-line options and hides the store path."""

import re
from pathlib import Path

from smallobjdb.errors import BusyError

_REPLACEMENTS = {
    r"^`since` .*later than `until`.*": "The first date is later than the last.",
    r"; `\w+` lists [^.]*": "",
    r"; choose a part with --from and --to": "; cut out the part that you want",
    r"^`\w+` \w+ local features.*--scenes-only": "This store can find only whole scenes",
    r"was \w+ with --scenes-only, so it": "holds only scenes, so it",
    r"Run `check` on it": "Ask whoever runs this server to check it",
}


def rewrite_error_message(error: Exception, store_path: Path) -> str:
    if isinstance(error, BusyError):
        lock_holder = re.search(r"held by (\w+) \(", str(error))
        operation = f" ({lock_holder[1]})" if lock_holder else ""
        return f"Other work{operation} is writing to the store, so nothing was changed. Try again when it has finished."
    message = str(error).replace(f"The store {store_path}", "The store").replace(f" {store_path}", " this store")
    for pattern, replacement in _REPLACEMENTS.items():
        message = re.sub(pattern, replacement, message)
    return message
