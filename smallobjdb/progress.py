"""Progress callbacks for long operations. The library itself prints nothing."""

from collections.abc import Callable

Progress = Callable[[str, float, float | None], None]
"""Called with (phase, done, total). `total` is None if unknown."""

HEARTBEAT_PHASE = "seconds"
"""The phase of a call that has no countable work, such as a query. `done` is the elapsed time."""


def ignore_progress(phase: str, done: float, total: float | None) -> None:
    """The default `Progress` callback, a no-op."""


compilation_listeners: list[Callable[[], None]] = []
"""Called on each kernel cache miss, before the kernel is compiled."""
