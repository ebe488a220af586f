"""Scene search: `similar` and `scenes`."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from smallobjdb.analytics.locations import build_spans
from smallobjdb.api.context import Answer, ArchiveContext, Batch, Filters, Image, operation, validate_limits
from smallobjdb.api.results import Results
from smallobjdb.api.search import DEFAULT_LIMIT
from smallobjdb.arguments import PageRange
from smallobjdb.records import PictureLocation
from smallobjdb.shards.view import View
from smallobjdb.storage.filters import PictureFilter

if TYPE_CHECKING:
    from smallobjdb.search.scenes.similar import SceneMatches

MIN_CONFIDENCE = 0.5  # By default, a row must be more likely right than wrong.


@dataclass(frozen=True)
class Similar(PictureLocation):
    """A picture, or an appearance, that shows the same scene as a query."""

    confidence: float
    """The probability that this row is a true match."""
    verified: bool
    """False in a scenes-only store, which has no local features or pixels for verification."""
    mirrored: bool


@dataclass(frozen=True)
class SceneMember(PictureLocation):
    """A photo, or an appearance, in a group of near-identical pictures."""

    scene: int
    """The id of the group."""
    pictures: int
    """The number of pictures in the group."""
    appearances: int
    """The number of photos and separate spans in the group."""


@operation("similar")
def query_scene(
    context: ArchiveContext,
    image: Image | None = None,
    *,
    at: float | None = None,
    picture: int | None = None,
    id: str | int | None = None,
    limit: int | None = DEFAULT_LIMIT,
    offset: int = 0,
    min_confidence: float | None = None,
    each_picture: bool = False,
    **filters: Unpack[Filters],
) -> Results[Similar]:
    """Find the same scene and its edited copies, best first.

    Pass one of `image` (any content of an `Item`), `picture` or an item's `id`. A video requires `at`. The default
    `min_confidence` is 0.5.
    """
    from smallobjdb.search.scenes.similar import find_similar, make_image_query, make_picture_query

    validate_limits(limit, min_confidence or 0)
    page, selection = PageRange(limit, offset), context.parse_filters(filters)
    with context.shards.read() as view:
        source = context.resolve_picture(view, image, at, context.resolve_item(id, at, picture))
        query = make_picture_query(view, source) if isinstance(source, int) else make_image_query(view, source.grey)
        for growth_steps in itertools.count():
            matches = find_similar(view, query, selection, growth_steps=growth_steps)
            rows = _build_similar_rows(view, matches, min_confidence, selection, each_picture)
            if not matches.has_more or (page.stop is not None and len(rows) >= page.stop):
                break
        return Results(rows[page.slice], Similar, view)


@operation("similar_batch")
def query_scenes(
    context: ArchiveContext,
    batch: Batch,
    *,
    limit: int | None = DEFAULT_LIMIT,
    min_confidence: float | None = None,
    each_picture: bool = False,
    **filters: Unpack[Filters],
) -> Iterator[Answer[Similar]]:
    """`similar` on every core for each line of a JSON Lines file, or for each dict with the same keys.

    `box` is ignored.
    """
    validate_limits(limit, min_confidence or 0)
    context.parse_filters(filters)
    return context.run_batch(
        batch,
        lambda line: query_scene(
            context,
            line.image,
            at=line.at,
            limit=limit,
            min_confidence=min_confidence,
            each_picture=each_picture,
            **filters,
        ),
    )


@operation("scenes")
def list_scenes(
    context: ArchiveContext,
    *,
    repeated: bool = False,
    each_picture: bool = False,
    limit: int | None = None,
    offset: int = 0,
    **filters: Unpack[Filters],
) -> Results[SceneMember]:
    """List the groups of near-identical pictures, most frequent first, with a row for each photo or appearance.

    `repeated` omits groups with a single appearance.
    """
    from smallobjdb.index.scenes.groups import get_scene_members

    page, selection = PageRange(limit, offset), context.parse_filters(filters)
    with context.shards.read() as view:
        members, labels = get_scene_members(view)
        indices = np.flatnonzero(view.match_pictures(members, selection))
        indices = indices[np.lexsort((members[indices], view.pictures[members[indices]]["time"], labels[indices]))]
        rows = []
        for group in np.split(indices, np.flatnonzero(np.diff(labels[indices])) + 1):
            spans = build_spans(view, members[group], selection=selection) if len(group) > 1 else []
            if len(spans) > repeated:
                row_spans = (
                    build_spans(view, members[group], selection=selection, each_picture=True) if each_picture else spans
                )
                group_fields: dict[str, Any] = {
                    "scene": int(labels[group[0]]),
                    "pictures": len(group),
                    "appearances": len(spans),
                }
                rows += [SceneMember(**vars(span.place), **group_fields) for span in row_spans]
        rows.sort(key=lambda row: (-row.appearances, -row.pictures))
        return Results(rows[page.slice], SceneMember, view)


def _build_similar_rows(
    view: View, matches: SceneMatches, min_confidence: float | None, selection: PictureFilter, each_picture: bool
) -> list[Similar]:
    verified = not view.settings.scenes_only
    count = int((matches.confidences >= (MIN_CONFIDENCE if min_confidence is None else min_confidence)).sum())
    pictures, confidences = matches.pictures[:count], matches.confidences[:count].round(6).tolist()
    spans = build_spans(view, pictures, None, confidences, selection=selection, each_picture=each_picture)
    return [
        Similar(
            **vars(span.place), confidence=confidences[best], verified=verified, mirrored=bool(matches.mirrored[best])
        )
        for span, best in ((span, min(span.members)) for span in spans)
    ]
