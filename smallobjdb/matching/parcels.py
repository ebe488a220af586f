"""Sending a template to a shard on another machine, without sending any exemplar's pixels twice."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from smallobjdb.matching.template import Template
from smallobjdb.shards.view import View
from smallobjdb.storage.ids import get_shard_number
from smallobjdb.storage.snapshot import Snapshot

R = TypeVar("R")

MAX_KEPT = 2048  # exemplars that a shard remembers, for all the searches that are reading it


def by_owner[R](
    view: View,
    function: Callable[..., R],
    template: Template,
    pictures: NDArray[np.int64],
    make_arguments: Callable[[NDArray[np.int64]], tuple[Any, ...]],
) -> list[tuple[NDArray[np.int64], R]]:
    """`View.scatter_by_shard` for function(snapshot, template, *arguments), which must not return None."""

    def arguments(which: NDArray[np.int64]) -> tuple[Any, ...]:
        return function, _Parcel(template, get_shard_number(int(pictures[which[0]]))), make_arguments(which)

    results = []
    for which, result in view.scatter_by_shard(_delivered, pictures, arguments):
        if result is None:  # the shard has forgotten some exemplar
            template.sent.clear()
            result = view.call_shard(
                get_shard_number(int(pictures[which[0]])), function, template, *make_arguments(which)
            )
        results.append((which, result))
    return results


class _Parcel:
    """A template on its way to one shard. Only pickling takes anything out of it, so a local shard gets it as it is."""

    def __init__(self, template: Template, shard: int) -> None:
        self.template, self.shard = template, shard
        self.hashes: list[int] | None = None
        """Set by pickling: a hash for each exemplar. Pixels travel only for the exemplars that the shard lacks."""

    def __getstate__(self) -> dict[str, Any]:
        positives, sent = self.template.positives, self.template.sent
        hashes = [xxhash.xxh3_64_intdigest(grey) for grey in positives.greys]
        new = [(self.shard, each) not in sent for each in hashes]
        sent.update((self.shard, each) for each in hashes)
        lighter = replace(self.template, positives=replace(positives, greys=positives.greys[new]))
        return {"template": lighter, "shard": self.shard, "hashes": hashes}


def _delivered[R](
    snapshot: Snapshot, function: Callable[..., R], parcel: _Parcel, arguments: tuple[Any, ...]
) -> R | None:
    template = parcel.template
    if parcel.hashes is not None:
        kept, guard = snapshot.cache.get_or_compute("exemplars", lambda: (OrderedDict[int, Any](), threading.Lock()))
        with guard:
            kept.update((xxhash.xxh3_64_intdigest(grey), grey) for grey in template.positives.greys)
            greys = [kept.get(each) for each in parcel.hashes]
            while len(kept) > MAX_KEPT:
                kept.popitem(last=False)
        if any(grey is None for grey in greys):
            return None
        template = replace(template, positives=replace(template.positives, greys=np.array(greys)))
    return function(snapshot, template, *arguments)
