"""Standard error: messages, and progress as a bar on a terminal or as periodic lines in a log."""

import sys
import threading
import time
from datetime import timedelta
from typing import TYPE_CHECKING

from smallobjdb.escaping import escape_terminal_line

if TYPE_CHECKING:
    from rich.progress import Progress

_BAR_DELAY_SECONDS = 0.5  # A shorter phase shows no bar.
_BAR_INTERVAL_SECONDS = 0.2
_MIN_LOG_INTERVAL_SECONDS = 5.0  # The interval doubles, so that the log of a long run stays short.
_MAX_LOG_INTERVAL_SECONDS = 300.0


class Display:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._bar: Progress | None = None
        self._phase = ""
        self._start_time = self._next_update_time = self._initial_done = 0.0

    def print_message(self, message: str) -> None:
        with self._lock:
            self.stop()
            print(escape_terminal_line(message), file=sys.stderr, flush=True)

    def update_progress(self, phase: str, done: float, total: float | None) -> None:
        now = time.monotonic()
        if phase == self._phase and now < self._next_update_time:
            return
        with self._lock:
            is_terminal = sys.stderr.isatty()
            if phase != self._phase:
                self.stop()
                self._phase, self._start_time, self._initial_done = phase, now, done
                self._next_update_time = now + (_BAR_DELAY_SECONDS if is_terminal else _MIN_LOG_INTERVAL_SECONDS)
                return
            rate = (done - self._initial_done) / (now - self._start_time)
            status = (
                f"{done:,.0f}"
                + (f" of {total:,.0f}" if total else "")
                + f", {rate:,.{0 if rate > 10 else 2}f} a second"
            )
            if total and rate > 0:
                status += f", {timedelta(seconds=round(max(0, total - done) / rate))} left"
            if is_terminal:
                self._draw_bar(done, total, status)
            else:
                print(f"{escape_terminal_line(phase)}: {status}", file=sys.stderr, flush=True)
            self._next_update_time = now + (
                _BAR_INTERVAL_SECONDS if is_terminal else min(now - self._start_time, _MAX_LOG_INTERVAL_SECONDS)
            )

    def _draw_bar(self, done: float, total: float | None, status: str) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress

        if self._bar is None:
            columns = "{task.description}", BarColumn(30), "{task.fields[words]}"
            console = Console(stderr=True)
            self._bar = Progress(*columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False)
            self._bar.add_task(escape_terminal_line(self._phase), words="")
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=done, total=total, words=status, refresh=True)

    def stop(self) -> None:
        """Remove the bar until the next progress update."""
        with self._lock:
            if self._bar is not None:
                self._bar.stop()
            self._bar = None


display = Display()
