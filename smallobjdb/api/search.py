"""Region search: `query`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol, Unpack, runtime_checkable

from smallobjdb.analytics.locations import build_hit, build_spans
from smallobjdb.api.context import (
    Answer,
    ArchiveContext,
    Batch,
    Filters,
    Image,
    ObjectKey,
    operation,
    validate_limits,
)
from smallobjdb.api.results import Results
from smallobjdb.arguments import PageRange
from smallobjdb.boxes import Box
from smallobjdb.errors import UsageError
from smallobjdb.records import QueryHit
from smallobjdb.shards.view import View
from smallobjdb.storage.filters import PictureFilter

if TYPE_CHECKING:
    from smallobjdb.search.regions.engine import Match
    from smallobjdb.search.regions.region import Region

Proposer = Literal["features", "regions", "tracking", "place"]

DEFAULT_LIMIT = 100
_EXPLAINED_EVIDENCE = (
    "resemblance",
    "similarity",
    "query_similarity",
    "colour_difference",
    "negative_margin",
    "visible",
    "side",
)


@dataclass(frozen=True, kw_only=True)
class ExplainedHit(QueryHit):
    """A hit with the main evidence behind its confidence. For an appearance, it is that of the best picture."""

    found_by: Proposer
    """What proposed it: features, regions, tracking, or place (a scan, or the context of other hits)."""
    inliers: int
    """The keypoints that match the region's and agree on the pose."""
    exemplars: int
    """The number of other hits that it was compared with."""
    resemblance: float
    """Learned similarity to the region and the exemplars: 0.8 or more for a match, and about 0.5 by chance."""
    similarity: float
    """Edge similarity to the region and the exemplars: 1 for a copy, and about 0.25 by chance."""
    query_similarity: float
    """Edge similarity to the region alone."""
    worst_part: float
    """Edge similarity of the least similar part."""
    colour_difference: float
    """From 0 for the same colours to 1."""
    negative_margin: float
    """From -1 for the query itself to 1 for a negative exemplar."""
    visible: float
    """The fraction of its box that is inside the picture."""
    side: float
    """The square root of its area, in working pixels."""


@runtime_checkable
class Boxed(Protocol):
    """A probe, a hit or an instance."""

    @property
    def picture(self) -> int: ...

    @property
    def box(self) -> Box: ...


@operation("query")
def query_region(
    context: ArchiveContext,
    image: Image | Boxed | None = None,
    *,
    box: Box | None = None,
    at: float | None = None,
    picture: int | None = None,
    id: str | int | None = None,
    object: ObjectKey | None = None,
    limit: int | None = DEFAULT_LIMIT,
    offset: int = 0,
    min_confidence: float | None = None,
    expand: bool = True,
    each_picture: bool = False,
    explain: bool = False,
    **filters: Unpack[Filters],
) -> Results[QueryHit]:
    """Find a picture, or a box in it, best first.

    Pass one of `image` (any content of an `Item`, a probe or a hit), `picture`, an item's `id` or `object`. A video
    requires `at`. `limit` counts appearances; None is unlimited. With `explain`, rows include their evidence.
    """
    from smallobjdb.search.regions.engine import DEFAULT_CONFIDENCE, SearchOptions, distinct, search

    threshold = DEFAULT_CONFIDENCE if min_confidence is None else min_confidence
    validate_limits(limit, threshold)
    page = PageRange(limit, offset)
    if sum(target is not None for target in (image, picture, id, object)) != 1:
        raise UsageError("query() requires exactly one of image, picture, id and object.")
    selection, is_boxed = context.parse_filters(filters), isinstance(image, Boxed)
    options = SearchOptions(
        limit=page.stop, min_confidence=threshold, expand=expand, selection=selection, warn=not is_boxed
    )
    if isinstance(image, Boxed):
        picture, box = image.picture, image.box if box is None else box
        image = None
    with context.shards.read() as view:
        view.require_features("query")
        regions = (
            [_resolve_region(context, view, image, box, at, context.resolve_item(id, at, picture))]
            if object is None
            else _load_object_regions(view, int(object), box)
        )
        results = [search(view, region, options) for region in regions]
        matches = results[0] if len(results) == 1 else distinct(match for result in results for match in result)
        hits = _build_hits(view, matches, selection, each_picture, explain)
        return Results(hits[page.slice], ExplainedHit if explain else QueryHit, view)


@operation("query_batch")
def query_regions(
    context: ArchiveContext,
    batch: Batch,
    *,
    limit: int | None = DEFAULT_LIMIT,
    offset: int = 0,
    min_confidence: float | None = None,
    expand: bool = True,
    each_picture: bool = False,
    explain: bool = False,
    **filters: Unpack[Filters],
) -> Iterator[Answer[QueryHit]]:
    """`query` on every core for each line of a JSON Lines file, or for each dict with the same keys."""
    validate_limits(limit, min_confidence or 0)
    PageRange(limit, offset)
    context.parse_filters(filters)
    with context.shards.read() as view:
        view.require_features("query")
    return context.run_batch(
        batch,
        lambda line: query_region(
            context,
            line.image,
            box=line.box,
            at=line.at,
            limit=limit,
            offset=offset,
            min_confidence=min_confidence,
            expand=expand,
            each_picture=each_picture,
            explain=explain,
            **filters,
        ),
    )


def _resolve_region(
    context: ArchiveContext, view: View, image: Image | None, box: Box | None, at: float | None, picture: int | None
) -> Region:
    from smallobjdb.search.regions.region import region_of_picture, region_of_still

    source = context.resolve_picture(view, image, at, picture)
    if isinstance(source, int):
        return region_of_picture(view, source, box)
    return region_of_still(source, box, view.model)


def _load_object_regions(view: View, object_id: int, box: Box | None) -> list[Region]:
    from smallobjdb.catalog.query_regions import make_object_regions

    if box is not None:
        raise UsageError(f"box={box} does not apply to object={object_id}, which has its own boxes.")
    return make_object_regions(view, object_id)


def _build_hits(
    view: View, matches: list[Match], selection: PictureFilter | None, each_picture: bool, explain: bool
) -> list[QueryHit]:
    """One row for each appearance, with the box of its first picture and the confidence of its best."""
    columns = (
        [match.picture for match in matches],
        [match.box for match in matches],
        [match.confidence for match in matches],
    )
    hits = []
    for span in build_spans(view, *columns, selection=selection, each_picture=each_picture):
        best, first = matches[min(span.members)], matches[span.members[0]]
        hit = QueryHit(**vars(build_hit(view, span.place, first.box, best.confidence)), is_part=first.part is not None)
        hits.append(_explain_hit(hit, best.evidence) if explain else hit)
    return hits


def _explain_hit(hit: QueryHit, evidence: dict[str, float]) -> ExplainedHit:
    proposers: dict[Proposer, float] = {
        "features": evidence["votes"],
        "regions": evidence["region_similarity"],
        "tracking": not math.isnan(evidence["neighbour_log_odds"]),
    }
    columns: dict[str, Any] = vars(hit) | {name: round(evidence[name], 3) for name in _EXPLAINED_EVIDENCE}
    return ExplainedHit(
        **columns,
        found_by=next((name for name, is_proposer in proposers.items() if is_proposer), "place"),
        inliers=round(evidence["inliers"]),
        exemplars=round(evidence["exemplars"]),
        worst_part=round(evidence["worst_part_similarity"], 3),
    )
