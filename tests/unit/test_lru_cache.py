import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from smallobjdb.cache import LruCache


def test_cache_evicts_least_recently_used_by_total_size():
    cache, computed_keys = LruCache(6, len), []
    for key in "abacab":
        cache.get_or_compute(key, lambda key=key: computed_keys.append(key) or key * 3)
    assert computed_keys == list("abcb")


def test_failed_computation_is_not_cached():
    cache = LruCache()
    with pytest.raises(ZeroDivisionError):
        cache.get_or_compute("key", lambda: 1 / 0)
    assert cache.get_or_compute("key", lambda: 2) == 2


def test_pending_key_is_computed_once_and_blocks_no_other_key():
    cache, started, released = LruCache(), threading.Event(), threading.Event()

    def compute_slowly():
        started.set()
        return released.wait(30)

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(cache.get_or_compute, "slow", compute_slowly)
        started.wait(30)
        second = pool.submit(cache.get_or_compute, "slow", lambda: "computed again")
        assert cache.get_or_compute("other", lambda: 1) == 1
        released.set()
    assert first.result() is second.result() is True
