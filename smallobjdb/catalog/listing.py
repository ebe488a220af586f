"""Catalogue reads: each family of records as one object, its totals within a selection, and sort orders."""

import math
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from smallobjdb.catalog import instances, object_records
from smallobjdb.catalog.instances import BLOCK_SHIFT, Instances
from smallobjdb.catalog.object_records import SUBTOTALS, ObjectRecord, Objects
from smallobjdb.catalog.summary import SUBTOTAL, ObjectSummary, compute_subtotal, sum_subtotals
from smallobjdb.catalog.transaction import CatalogTransaction
from smallobjdb.errors import UsageError
from smallobjdb.shards.view import View
from smallobjdb.storage.filters import PictureFilter
from smallobjdb.storage.keyspace import Keyspace, pack_key, unpack_key
from smallobjdb.storage.pictures import hash_name

OBJECT, OVERLAY, TEXT, SCENERY, SCENE = KINDS = ("object", "overlay", "text", "scenery", "scene")
LISTED_KINDS = (OBJECT, OVERLAY)
EVENT_KINDS = (OBJECT, SCENE)
SIZES = {"small": 0.02, "medium": 0.2, "large": math.inf}  # Upper limits, as fractions of the picture area.
_UNDECOMPOSED_CHARACTERS = str.maketrans("øłđ\u0131\u2019", "oldi'")  # NFKD does not reduce these to ASCII.


@dataclass(frozen=True)
class ObjectView:
    """A user-visible object: a root record and all records merged into it."""

    records: list[ObjectRecord]
    """The root is first."""
    summary: ObjectSummary
    """Over the whole archive, or within a filter."""

    @property
    def record(self) -> ObjectRecord:
        return self.records[0]

    @property
    def id(self) -> int:
        return self.record.id

    @cached_property
    def member_ids(self) -> list[int]:
        return object_records.list_member_ids(self.records)

    @cached_property
    def name(self) -> str | None:
        names = (member.name for member in self.records if member.name is not None)
        return None if self.record.name_cleared else next(names, None)

    @property
    def suggested_name(self) -> str | None:
        return next((member.suggested_name for member in self.records if member.suggested_name), None)

    @cached_property
    def kind(self) -> str:
        """The first listed kind among the members, so a merge with text or scenery stays listed."""
        return next(
            (member.kind for member in self.records if member.box and member.kind in LISTED_KINDS), self.record.kind
        )

    @cached_property
    def hidden(self) -> bool:
        """A merged object is hidden only if all of its parts are."""
        return self.record.hidden and all(member.hidden for member in self.records if member.pinned)

    @property
    def watched(self) -> bool:
        return any(member.watched for member in self.records)

    @property
    def curated(self) -> bool:
        return any(member.curated for member in self.records)

    @property
    def size(self) -> str:
        return next(size for size, limit in SIZES.items() if self.summary.area < limit)

    @property
    def cover(self) -> float:
        return next((member.cover for member in self.records if member.cover), 0.0)

    @cached_property
    def score(self) -> float:
        """The ranking score, which increases with occurrences, channels, confidence and detail."""
        summary = self.record.summary
        recurrence = math.log2(1 + summary.occurrences) * math.log2(1 + max(len(summary.channels), 1))
        return recurrence * summary.confidence * max(member.detail for member in self.records)

    def matches_kinds(self, kinds: Collection[str] | None) -> bool:
        """Return whether it is listed under `kinds`. With None, named objects of any kind are included."""
        if self.record.summary.instances < (0 if self.watched else 1 if self.curated else 2):
            return False
        return self.kind in LISTED_KINDS or self.name is not None if kinds is None else self.kind in kinds

    def matches_name(self, text: str) -> bool:
        """Whether its name or suggested name contains every word of `text`, in any order, ignoring case and accents."""
        words = re.findall(r"[^\s,_-]+", _fold_text(text)) or [text.strip()]
        names = [_fold_text(name) for name in (self.name, self.suggested_name) if name]
        return any(all(word in name or word in re.sub(r"[\W_]", "", name) for word in words) for name in names)

    def has_id_label(self, text: str) -> bool:
        """Whether `text` is "Object N", "#N" or "N" for its id, or for the id of an object that is merged into it."""
        match = re.fullmatch(r"(?:object)?\s*#?([0-9]{1,18})", text.strip(), re.IGNORECASE)
        return match is not None and any(record.id == int(match[1]) for record in self.records)

    def read_instances(self, view: View, selection: PictureFilter | None = None) -> Instances:
        """Its selected instances of every origin, by picture. Blocks that lie outside the dates are not read."""
        instance_rows = view.call_primary_shard(_read_selected_blocks, self.id, self.member_ids, selection)
        return instance_rows[view.match_pictures(instance_rows["picture"], selection)]

    def apply_selection(self, view: View, selection: PictureFilter | None) -> ObjectView:
        """The same object, counted over the selected pictures alone."""
        if not selection:
            return self
        summary = self.summary
        times = [time for time in (summary.first, summary.last) if time is not None]
        if not _can_match(selection, summary.channels, times):
            return replace(self, summary=ObjectSummary())
        return self.summarise_instances(
            view, instances.filter_accepted(self.read_instances(view, selection)), selection
        )

    def summarise_instances(
        self, view: View, instance_rows: Instances, selection: PictureFilter | None = None
    ) -> ObjectView:
        """Return a copy whose summary covers `instance_rows`. The best crop is retained if they include it."""
        is_best_crop = (instance_rows["picture"] == self.summary.picture) & (
            instance_rows["box"] == (self.summary.box or np.nan)
        ).all(axis=1)
        best = instance_rows[is_best_crop] if is_best_crop.any() else instances.sort_by_quality(instance_rows)
        return replace(
            self,
            summary=sum_subtotals(
                [compute_subtotal(view, instance_rows, selection)] if len(instance_rows) else [], best
            ),
        )


def _fold_text(text: str) -> str:
    decomposed = unicodedata.normalize("NFKD", text).casefold().translate(_UNDECOMPOSED_CHARACTERS)
    return "".join(character for character in decomposed if not unicodedata.combining(character))


def _can_match(selection: PictureFilter, channels: Collection[int], times: list[float]) -> bool:
    """Whether any instance may be selected, given their channels and their first and last times."""
    if selection.channels and not any(hash_name(name) in channels for name in selection.channels):
        return False
    since, until = selection.since, selection.until
    return not selection.has_time_range or (
        bool(times) and (since is None or times[-1] >= since) and (until is None or times[0] < until)
    )


def _read_selected_blocks(
    keys: Keyspace, root_id: int, member_ids: list[int], selection: PictureFilter | None
) -> Instances:
    if not selection:
        return instances.read_merged(keys, member_ids)
    subtotals = (
        (unpack_key(name)[1], SUBTOTAL.decode(fields))
        for name, fields in keys.iter_records(SUBTOTALS, pack_key(root_id))
    )
    excluded_blocks = {block for block, member in subtotals if not _can_match(selection, member.channels, member.times)}
    excluded_blocks -= {
        unpack_key(name)[1] for member in member_ids for name in keys.iter_keys(instances.STALE, pack_key(member))
    }
    pages = {
        page
        for member in member_ids
        for page in instances.list_object_pages(keys, member)
        if page >> BLOCK_SHIFT not in excluded_blocks
    }
    return instances.read_merged(keys, member_ids, sorted(pages))


def make_object_view(family: list[ObjectRecord]) -> ObjectView:
    return ObjectView(family, family[0].summary)


def _load_catalog(view: View) -> tuple[Objects, Mapping[int, ObjectView]]:
    """Every record, and every object in the usual order. Totals that a writer has left stale are counted here."""

    def compute() -> tuple[Objects, Mapping[int, ObjectView]]:
        transaction = CatalogTransaction(view)
        transaction.update_totals()
        views = map(make_object_view, object_records.group_families(transaction.objects).values())
        return transaction.objects, {entry.id: entry for entry in sorted(views, key=SORT_KEYS["score"])}

    return view.cache.get_or_compute("objects", compute)


def list_object_views(view: View, ids: Collection[int] | None = None) -> list[ObjectView]:
    """Return the objects that `ids` resolve to, or all objects, watched ones first and then by score."""
    records, views = _load_catalog(view)
    root_ids = (
        views if ids is None else dict.fromkeys(object_records.resolve_root(records, object_id).id for object_id in ids)
    )
    return [views[root_id] for root_id in root_ids]


def _get_name_sort_key(entry: ObjectView) -> tuple[bool, str]:
    name = entry.name or entry.suggested_name
    return name is None, (name or "").casefold()


SORT_KEYS: dict[str, Callable[[ObjectView], Any]] = {
    "score": lambda member: (not member.watched, -member.score, member.id),
    "event_score": lambda member: (-member.summary.event_score, -len(member.summary.channels)),
    "name": _get_name_sort_key,
    "instances": lambda member: -member.summary.instances,
    "appearances": lambda member: -member.summary.appearances,
    "seconds": lambda member: -member.summary.seconds,
    "first": lambda member: math.inf if member.summary.first is None else member.summary.first,
    "last": lambda member: math.inf if member.summary.last is None else -member.summary.last,
}
"""The orders of a list. The largest count, the earliest `first` and the latest `last` lead."""


def get_sort_key(name: str) -> Callable[[ObjectView], Any]:
    if name not in SORT_KEYS:
        raise UsageError(f"Objects cannot be sorted by {name!r}; choose from {', '.join(SORT_KEYS)}.")
    return SORT_KEYS[name]
