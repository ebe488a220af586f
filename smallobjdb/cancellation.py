"""Timeouts and cancellation of library calls.

`cancellable` gives a call a scope, which the thread pool passes on to its tasks. `check_cancellation` runs between
tasks, shard calls, video packets, scanned keys and progress reports, and while a lock or a worker is polled.
"""

import functools
import math
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypedDict, cast

from smallobjdb.arguments import check_type
from smallobjdb.errors import CancelledError, TimedOutError, UsageError

HEARTBEAT_SECONDS = 0.5  # Frequent enough for a progress display, and longer than most queries, which report nothing.


class CallOptions(TypedDict, total=False):
    """The keywords of every long call."""

    timeout: float | None
    """Seconds from the start of the call."""
    cancel: threading.Event | None
    """Any thread may set it to stop the call."""


class Interruption(BaseException):
    """Unwinds a call like `KeyboardInterrupt`, so that no handler mistakes it for the failure of one input."""

    def __init__(self, scope: _CancellationScope, error: CancelledError) -> None:
        self.scope, self.error = scope, error


@dataclass(eq=False)
class _CancellationScope:
    name: str
    timeout: float | None
    cancel: threading.Event | None
    parent: _CancellationScope | None
    start_time: float = field(default_factory=time.monotonic)
    heartbeat: Callable[[float], None] | None = None
    """Called with the elapsed seconds, on the calling thread, until the call reports progress of its own."""
    heartbeat_seconds: float = 0.0
    thread_id: int = 0

    def check(self) -> None:
        seconds = time.monotonic() - self.start_time
        if self.cancel is not None and self.cancel.is_set():
            raise Interruption(self, CancelledError(f"{self.name}() was cancelled after {seconds:.1f} seconds."))
        if self.timeout is not None and seconds >= self.timeout:
            raise Interruption(self, TimedOutError(f"{self.name}() did not finish within timeout={self.timeout:g}."))
        if self.parent:
            self.parent.check()
        is_due = seconds >= self.heartbeat_seconds + HEARTBEAT_SECONDS
        if is_due and (heartbeat := self.heartbeat) and threading.get_ident() == self.thread_id:
            self.heartbeat_seconds = math.inf  # The callback may call the library.
            heartbeat(seconds)
            self.heartbeat_seconds = seconds

    @contextmanager
    def activate(self) -> Iterator[None]:
        self.thread_id, token = threading.get_ident(), _current_scope.set(self)
        try:
            self.check()
            yield
        except Interruption as interruption:
            if interruption.scope is not self:
                raise
            raise interruption.error from None
        finally:
            _current_scope.reset(token)

    def iterate[T](self, generator: Generator[T]) -> Generator[T]:
        """Activate the scope while `generator` runs, but not while its consumer does."""
        with closing(generator):
            while True:
                with self.activate():
                    try:
                        element = next(generator)
                    except StopIteration:
                        return
                yield element


_current_scope: ContextVar[_CancellationScope | None] = ContextVar("scope", default=None)


def check_cancellation() -> None:
    """Unwind the current call if it was cancelled or has timed out."""
    if scope := _current_scope.get():
        scope.check()


def start_heartbeat(callback: Callable[[float], None]) -> None:
    """Have an outermost call report its elapsed seconds to `callback`."""
    if (scope := _current_scope.get()) and not scope.parent:
        scope.heartbeat = callback


def stop_heartbeat() -> None:
    scope = _current_scope.get()
    while scope:
        scope.heartbeat, scope = None, scope.parent


def cancellable[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Consume the keywords of `CallOptions`. They also apply to the iteration of a returned generator."""

    @functools.wraps(function)
    def call_in_scope(*arguments: Any, timeout: Any = None, cancel: Any = None, **keywords: Any) -> T:
        name = function.__name__
        if timeout is not None or cancel is not None:
            check_type(name, "timeout", timeout, float | None)
            check_type(name, "cancel", cancel, threading.Event | None)
            if timeout is not None and not timeout >= 0:
                raise UsageError(f"timeout must be at least 0 seconds, got {timeout}.")
        scope = _CancellationScope(name, timeout, cancel, _current_scope.get())
        with scope.activate():
            result = function(*arguments, **keywords)
        return cast(T, scope.iterate(result)) if isinstance(result, Generator) else result

    return cast(Callable[P, T], call_in_scope)
