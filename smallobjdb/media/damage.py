"""Tracking of corrupt video data: which decoded frames are usable, and which time ranges are lost."""

import heapq

from smallobjdb.media.gaps import DAMAGED, Gap, GapCollector

CLEAN_KEY_FRAME_TIMEOUT_SECONDS = 2.0  # After this long, accept a corrupt key frame.
KEY_FRAME_TIMEOUT_SECONDS = 10.0  # After this long, accept any frame: the signal is weak or has no key frames.
MAX_TRUNCATION_SECONDS = 0.5  # A capture that is truncated mid-frame does not count as damaged.


class DamageTracker:
    """Tracks damaged time ranges, each from a corrupt packet or frame to the next clean key frame."""

    def __init__(self, gaps: GapCollector) -> None:
        self._gaps = gaps
        self._pending_errors: list[float] = []  # A heap of times, since packets are read ahead of their frames.
        self._damage_start: float | None = None
        self._last_accepted = -1.0

    def record_error(self, time: float) -> None:
        """Record that the packet or frame at `time` is corrupt."""
        heapq.heappush(self._pending_errors, time)

    def accept_frame(self, time: float, is_key: bool) -> bool:
        """Return whether the next frame is usable."""
        is_clean_key = self._consume_errors(time) != time and is_key
        if self._damage_start is None:
            return True
        if not is_clean_key and time - self._damage_start <= (
            CLEAN_KEY_FRAME_TIMEOUT_SECONDS if is_key else KEY_FRAME_TIMEOUT_SECONDS
        ):
            return False
        if self._last_accepted < self._damage_start < time or time - self._last_accepted > 2 * MAX_TRUNCATION_SECONDS:
            self._record_gap(time)
        self._last_accepted, self._damage_start = time, None if is_clean_key else self._damage_start
        return True

    def end(self, time: float) -> None:
        self._consume_errors(time)
        if (
            self._damage_start is not None
            and time - max(self._damage_start, self._last_accepted) > MAX_TRUNCATION_SECONDS
        ):
            self._record_gap(time)

    def _consume_errors(self, time: float) -> float | None:
        """Pop the errors up to `time`, and return the time of the last one."""
        error_time = None
        while self._pending_errors and self._pending_errors[0] <= time:
            error_time = heapq.heappop(self._pending_errors)
            self._damage_start = error_time if self._damage_start is None else self._damage_start
        return error_time

    def _record_gap(self, end: float) -> None:
        self._gaps.add(Gap(max(self._damage_start or 0.0, self._last_accepted), end, "unread", DAMAGED))
