"""Reading what has been mined and watched: `objects`, `events`, `instances`, `timeline` and `review`."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal, Unpack, cast

import numpy as np

from smallobjdb.analytics.locations import round_box
from smallobjdb.analytics.records import Instance, Object, ScreenTime
from smallobjdb.analytics.timeline_totals import (
    BUILT_IN_GROUPS,
    Appearances,
    Thresholds,
    compute_screen_times,
    validate_groups,
)
from smallobjdb.api.context import ArchiveContext, Filters, ObjectKey, operation
from smallobjdb.api.results import Results, reopen
from smallobjdb.arguments import PageRange
from smallobjdb.catalog import instances, near_misses, object_records
from smallobjdb.catalog.instances import CONFIRMED, DETECTED, Instances
from smallobjdb.catalog.listing import EVENT_KINDS, KINDS, SIZES, ObjectView, get_sort_key, list_object_views
from smallobjdb.catalog.summary import get_possible_occurrence_count
from smallobjdb.catalog.transaction import CatalogTransaction
from smallobjdb.errors import Notice, UsageError
from smallobjdb.records import ObjectKind, ObjectSize, PictureLocation, to_datetime
from smallobjdb.shards.view import OpenArguments, View
from smallobjdb.storage.filters import EMPTY_FILTER, PictureFilter
from smallobjdb.tracking.independence import count_possible_occurrences

Kinds = ObjectKind | Literal["all"] | Iterable[ObjectKind | Literal["all"]] | None
"""One kind or several, "all", or None for the usual ones."""
Hidden = bool | Literal["only"]
"""Whether hidden objects are listed too, or "only" for them alone."""

_INSTANCE_ORDERS = ("confidence", "time")


@operation("objects")
def list_objects(
    context: ArchiveContext,
    *,
    kind: Kinds = None,
    hidden: Hidden = False,
    name: str | None = None,
    sort: str = "score",
    limit: int | None = None,
    offset: int = 0,
    **filters: Unpack[Filters],
) -> Results[Object]:
    """The objects that are seen in the selected pictures, counted over those: watched ones first, then the best.

    Text, scenery and repeated scenes come only when `kind` asks for them, or among the `hidden` ones. `name` keeps
    those whose name or suggested name contains all of its words, ignoring case and accents; "Object 50" matches
    that id. `sort` is score, name, instances, appearances, seconds, first, last or event_score.
    """
    selection, page, order = context.parse_filters(filters), PageRange(limit, offset), get_sort_key(sort)
    with context.shards.read() as view:
        matches: Iterable[ObjectView] = _restrict_to_selection(
            view, _filter_objects(view, kind, hidden, name), selection
        )
        if sort != "score":  # In the usual order, only the objects up to the page's end need counting.
            matches = sorted(matches, key=order)
        return Results(build_object_records(context, view, page.paginate(matches), selection), Object, view)


@operation("events")
def list_events(
    context: ArchiveContext,
    *,
    size: ObjectSize | None = None,
    min_channels: int = 1,
    all_channels: bool = False,
    hidden: Hidden = False,
    name: str | None = None,
    limit: int | None = None,
    offset: int = 0,
    **filters: Unpack[Filters],
) -> Results[Object]:
    """Objects and repeated scenes by their event score in the selected pictures: many channels, few days.

    With `all_channels`, an event must appear on a selected channel, but is counted over every channel. That is
    implied if `min_channels` exceeds the number of selected channels.
    """
    if size is not None and size not in SIZES:
        raise UsageError(f"There is no size {size!r}; choose from {', '.join(SIZES)}.")
    selection, page = context.parse_filters(filters), PageRange(limit, offset)

    def is_event(object_view: ObjectView) -> bool:
        summary = object_view.summary
        return summary.days > 0 and summary.appearances > 1 and max(len(summary.channels), 1) >= min_channels

    with context.shards.read() as view:
        candidates: Iterable[ObjectView] = filter(
            is_event, _filter_objects(view, cast("Kinds", EVENT_KINDS), hidden, name)
        )
        if selection.channels and (all_channels or min_channels > len(set(selection.channels))):
            candidates = [event for event in candidates if event.apply_selection(view, selection).summary.instances]
            selection = replace(selection, channels=())
        matches = [
            object_view
            for object_view in _restrict_to_selection(view, candidates, selection)
            if is_event(object_view) and size in (None, object_view.size)
        ]
        matches.sort(key=get_sort_key("event_score"))
        return Results(build_object_records(context, view, page.paginate(matches), selection), Object, view)


@operation("object")
def get_object(context: ArchiveContext, id: ObjectKey, **filters: Unpack[Filters]) -> Object:
    """One object of any kind, counted over the selected pictures. A merged id gives the object that took it in."""
    selection = context.parse_filters(filters)
    with context.shards.read() as view:
        return build_object_records(
            context,
            view,
            [object_view.apply_selection(view, selection) for object_view in list_object_views(view, [int(id)])],
            selection,
        )[0]


@operation("parts")
def list_parts(
    context: ArchiveContext, object: ObjectKey, *, limit: int | None = None, offset: int = 0
) -> Results[Object]:
    """The objects that have been merged into one, each with the name, counts and crop that it would have alone."""
    page = PageRange(limit, offset)
    with context.shards.read() as view:
        (merged_object,) = list_object_views(view, [int(object)])
        by_id, groups = {object_view.id: object_view for object_view in merged_object.records}, defaultdict(list)
        for record in merged_object.records:
            head = record
            while head.merged_into is not None and not head.pinned:
                head = by_id[head.merged_into]
            groups[head.id].append(record)
        matches = []
        for records in page.paginate(groups.values()):
            part = ObjectView(
                sorted(records, key=lambda object_view: object_view.id not in groups), merged_object.summary
            )
            matches.append(part.summarise_instances(view, instances.filter_accepted(part.read_instances(view))))
        return Results(build_object_records(context, view, matches), Object, view)


@operation("instances")
def list_instances(
    context: ArchiveContext,
    object: ObjectKey | None = None,
    *,
    kind: Kinds = None,
    each_picture: bool = False,
    rejected: bool = False,
    sort: str = "confidence",
    min_seconds: float = 0.0,
    min_share: float = 0.0,
    min_confidence: float = 0.0,
    limit: int | None = None,
    offset: int = 0,
    **filters: Unpack[Filters],
) -> Results[Instance]:
    """Where one object is seen, or else each of `objects` in turn. `limit` and `offset` are for each object.

    `sort` is confidence or time. `rejected` gives instead those that a user has rejected, and their look-alikes.
    """
    if sort not in _INSTANCE_ORDERS:
        raise UsageError(f"Instances cannot be sorted by {sort!r}; choose from {', '.join(_INSTANCE_ORDERS)}.")
    selection, page = context.parse_filters(filters), PageRange(limit, offset)
    thresholds, rows = Thresholds(min_seconds, min_share, min_confidence), list[Instance]()
    with context.shards.read() as view:
        for object_view in _filter_objects(view, kind) if object is None else list_object_views(view, [int(object)]):
            matches = object_view.read_instances(view, selection)
            appearances = Appearances.of(
                view, matches[(matches["origin"] > CONFIRMED) == rejected], selection, thresholds
            )
            spans = appearances.each_picture() if each_picture else appearances.spans
            if sort == "time":
                spans = sorted(spans, key=lambda span: _get_time_key(span.place))
            rows += [appearances.instance(span, object_view.id) for span in page.paginate(spans)]
        return Results(rows, Instance, view)


@operation("review")
def list_unreviewed(
    context: ArchiveContext,
    object: ObjectKey | None = None,
    *,
    kind: Kinds = None,
    limit: int | None = None,
    offset: int = 0,
    **filters: Unpack[Filters],
) -> Results[Instance]:
    """The appearances that nobody has confirmed or rejected, least confident first, of one object or of all.

    They follow the near misses, whose `origin` is candidate: one row per group of similar ones, most confident first.
    """
    selection, page = context.parse_filters(filters), PageRange(limit, offset)
    with context.shards.read() as view:
        unreviewed, transaction = [], CatalogTransaction(view)
        for object_view in _filter_objects(view, kind) if object is None else list_object_views(view, [int(object)]):
            appearances = Appearances.of(
                view, instances.filter_accepted(object_view.read_instances(view, selection)), selection, Thresholds()
            )
            for span in appearances.spans:
                if ((rows := appearances.found[span.members])["origin"] == DETECTED).all():
                    # Confidences crowd near 1, and among equal ones the small instances are the doubtful ones.
                    unreviewed.append(
                        ((1, rows["confidence"].max(), rows["box"][0, 2:].prod()), appearances, span, object_view.id)
                    )
            groups = near_misses.list_unreviewed_groups(transaction, object_view.id) if object_view.watched else ()
            selected_groups = (group[view.match_pictures(group["picture"], selection)] for group in groups)
            for rank, group in enumerate(filter(len, selected_groups)):
                candidates = Appearances.of(view, group[:1], selection, Thresholds())
                # Sorting by rank first gives every object a turn before any has its second.
                sort_key = 0, rank, -group["confidence"][0]
                unreviewed += [(sort_key, candidates, span, object_view.id) for span in candidates.spans]
        unreviewed.sort(key=lambda item: item[0])
        return Results(
            [appearances.instance(span, owner) for _, appearances, span, owner in page.paginate(unreviewed)],
            Instance,
            view,
        )


@operation("objects_in")
def list_picture_instances(
    context: ArchiveContext, picture: int, *, kind: Kinds = None, limit: int | None = None, offset: int = 0
) -> list[Instance]:
    """The instances in one picture, in the order of `objects`."""
    page = PageRange(limit, offset)
    with context.shards.read() as view:
        context.resolve_picture(view, None, None, picture)
        object_ids = {
            object_view.id
            for object_view in list_object_views(
                view, view.call_primary_shard(instances.read_instances_in_pictures, [picture])[0].tolist()
            )
        }
        rows = []
        for object_view in (object_view for object_view in _filter_objects(view, kind) if object_view.id in object_ids):
            matches: Instances = view.call_primary_shard(
                instances.read_merged, object_view.member_ids, instances.get_picture_pages([picture])
            )
            appearances = Appearances.of(
                view, instances.filter_accepted(matches[matches["picture"] == picture]), EMPTY_FILTER, Thresholds()
            )
            rows += [view.mark_partial(appearances.instance(span, object_view.id)) for span in appearances.spans]
        return rows[page.slice]


@operation("timeline")
def compute_timeline(
    context: ArchiveContext,
    object: ObjectKey | Iterable[ObjectKey] | None = None,
    *objects: ObjectKey,
    by: str | Sequence[str] = ("day", "channel"),
    min_seconds: float = 0.0,
    min_share: float = 0.0,
    min_confidence: float = 0.0,
    limit: int | None = None,
    offset: int = 0,
    **filters: Unpack[Filters],
) -> Results[ScreenTime]:
    """Seconds, share of screen and share of voice of the given objects, or else of all watched and named ones.

    `by` holds any of day, channel, recording, hour, week, month and the names of fields. With `object` or none of
    them, an unseen object has a row of zeros. Instances below `min_share` of the screen or `min_confidence` are left
    out, and then appearances that are shorter than `min_seconds`.
    """
    selection, page, keys = context.parse_filters(filters), PageRange(limit, offset), validate_groups(by)
    thresholds, groups = Thresholds(min_seconds, min_share, min_confidence), [key for key in keys if key != "object"]
    first_keys = (
        () if object is None else [object] if isinstance(object, str) or not isinstance(object, Iterable) else object
    )
    object_ids = [int(key) for key in (*first_keys, *objects)]
    with context.shards.read() as view:
        if object is None and not object_ids:
            object_ids = sorted(
                entry.id for entry in list_object_views(view) if entry.watched or (entry.name and not entry.hidden)
            )
        object_appearances = (
            (
                entry,
                Appearances.of(
                    view, instances.filter_accepted(entry.read_instances(view, selection)), selection, thresholds
                ),
            )
            for entry in list_object_views(view, object_ids)
        )
        rows = compute_screen_times(
            object_appearances, groups, view.settings.zone, with_unseen=not groups or "object" in keys
        )
        for name in groups:
            if (
                name not in BUILT_IN_GROUPS
                and any(row.appearances for row in rows)
                and all(row.meta[name] is None for row in rows)
            ):
                warnings.warn(f"None of these pictures has a field named {name!r}.", Notice, stacklevel=2)
        return Results(page.paginate(rows), ScreenTime, view)


def build_object_records(
    context: ArchiveContext, view: View, selected_objects: Iterable[ObjectView], selection: PictureFilter = EMPTY_FILTER
) -> list[Object]:
    zone, (possible_count, features) = view.settings.zone, _compute_denominators(view, selection)
    return [
        view.mark_partial(
            Object(
                id=object_view.id,
                name=object_view.name,
                suggested_name=object_view.suggested_name,
                kind=cast("ObjectKind", object_view.kind),
                size=cast("ObjectSize", object_view.size),
                score=round(object_view.score, 3),
                instance_count=(summary := object_view.summary).instances,
                appearances=summary.appearances,
                occurrences=summary.occurrences,
                seconds=round(summary.seconds, 3),
                channels=len(summary.channels),
                days=summary.days,
                first=to_datetime(summary.first, zone),
                last=to_datetime(summary.last, zone),
                cover=_round_significant(object_view.cover),
                global_cover=_round_significant(min(object_view.cover * summary.features / max(features, 1), 1)),
                frequency=_round_significant(summary.occurrences / max(possible_count, summary.occurrences, 1)),
                event_score=round(summary.event_score, 3),
                picture=summary.picture,
                box=None if summary.box is None else round_box(summary.box),
                hidden=object_view.hidden,
                watched=object_view.watched,
                designs=sum(record.watched for record in object_view.records),
                merged=tuple(record.id for record in object_view.records[1:] if record.pinned),
                _load=partial(_load_instances, context, view.origin, selection),
            )
        )
        for object_view in selected_objects
    ]


def _load_instances(
    context: ArchiveContext, origin: OpenArguments, selection: PictureFilter, object: int
) -> list[Instance]:
    if context.is_closed:
        with reopen(origin) as archive:
            return _load_instances(archive.context, origin, selection, object)
    with context.shards.read() as view:
        (object_view,) = list_object_views(view, [object])
        appearances = Appearances.of(
            view, instances.filter_accepted(object_view.read_instances(view, selection)), selection, Thresholds()
        )
        return Results([appearances.instance(span, object_view.id) for span in appearances.spans], Instance, view)


def _compute_denominators(view: View, selection: PictureFilter) -> tuple[int, int]:
    """Return the number of possible occurrences and of features in the selected pictures."""
    if not selection:
        stale = view.call_primary_shard(instances.read_stale)
        return sum(view.map_shards(get_possible_occurrence_count)) if stale else view.call_primary_shard(
            object_records.read_catalog_state
        ).chances, view.feature_count

    def compute() -> tuple[int, int]:
        rows = view.pictures[view.select_pictures(selection)]
        return count_possible_occurrences(rows), int(rows["stored"].sum(dtype=np.int64))

    return view.cache.get_or_compute(("object denominators", selection), compute)


def _round_significant(fraction: float) -> float:
    return float(f"{fraction:.4g}")


def _get_time_key(place: PictureLocation) -> tuple[bool, float, str, float]:
    return place.time is None, place.time.timestamp() if place.time else 0, place.recording or "", place.start or 0


def _filter_objects(view: View, kind: Kinds, hidden: Hidden = False, name: str | None = None) -> list[ObjectView]:
    kinds = None if kind is None else {kind} if isinstance(kind, str) else set(kind)
    if kinds and (unknown := kinds - {*KINDS, "all"}):
        raise UsageError(f"There is no kind {unknown.pop()!r}; choose from {', '.join(KINDS)} or all.")
    requested_kinds = KINDS if kinds and "all" in kinds else kinds

    def is_listed(candidate: ObjectView) -> bool:
        has_id_label = name is not None and candidate.has_id_label(name)
        # The default kinds do not restrict a request for hidden objects or for an id.
        is_any_kind = kinds is None and (candidate.hidden or has_id_label)
        return (
            candidate.matches_kinds(KINDS if is_any_kind else requested_kinds)
            and (candidate.hidden if hidden == "only" else bool(hidden) or not candidate.hidden)
            and (name is None or has_id_label or candidate.matches_name(name))
        )

    return list(filter(is_listed, list_object_views(view)))


def _restrict_to_selection(view: View, matches: Iterable[ObjectView], selection: PictureFilter) -> Iterator[ObjectView]:
    counted = (object_view.apply_selection(view, selection) for object_view in matches)
    return (object_view for object_view in counted if object_view.summary.instances or not selection)
