"""A thread-safe LRU cache."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

DEFAULT_MAX_SIZE = 32  # Entries: enough for the index readers and the selections that a server has in use.


class LruCache:
    """Evicts the least recently used values while the sum of their sizes exceeds `max_size`."""

    def __init__(self, max_size: int = DEFAULT_MAX_SIZE, get_size: Callable[[Any], int] = lambda _: 1) -> None:
        self._max_size, self._get_size = max_size, get_size
        self.reset()

    def reset(self) -> None:
        """Drop all values and locks. No other thread may be using the cache, as in a forked child."""
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._key_locks: dict[Hashable, threading.RLock] = {}
        self._total_size = 0
        self._lock = threading.Lock()

    def get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the value of `key`, calling `compute` on a miss. Threads block only on a miss of the same key."""
        with self._lock:
            if entry := self._entries.get(key):
                self._entries.move_to_end(key)
                return entry[0]
            key_lock = self._key_locks.setdefault(key, threading.RLock())
        with key_lock:
            try:
                entry = self._entries.get(key)
                return entry[0] if entry else self._insert(key, compute())
            finally:
                self._key_locks.pop(key, None)

    def _insert[T](self, key: Hashable, value: T) -> T:
        entry = value, self._get_size(value)
        with self._lock:
            if self._entries.setdefault(key, entry) is entry:
                self._total_size += entry[1]
            while self._total_size > self._max_size:
                self._total_size -= self._entries.popitem(last=False)[1][1]
        return value
