"""Search for the same scene as a query picture.

The MiniBOF lists give a shortlist, geometric verification of the bags of words filters it, and pixels verify the rest.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from smallobjdb.features.extraction import extract_features
from smallobjdb.index.ivf.quantiser import CoarseQuantiser
from smallobjdb.index.minibof import bags, words
from smallobjdb.index.minibof.candidates import CANDIDATE, SceneCandidates, find_candidates
from smallobjdb.index.minibof.reader import ProbeOptions
from smallobjdb.index.minibof.words import Queries
from smallobjdb.index.scenes.confidence import compute_bag_log_odds
from smallobjdb.media.keyframes import Thumbnail, make_thumbnail
from smallobjdb.probability import to_probability
from smallobjdb.search.scenes.moments import find_moments
from smallobjdb.search.scenes.verification import MIN_RELIABLE_MATCHES, Grey, QueryImage, verify_candidates
from smallobjdb.shards.view import View
from smallobjdb.storage.filters import PictureFilter
from smallobjdb.storage.ids import get_shard_number, to_local_id
from smallobjdb.storage.snapshot import Snapshot

SHORTLIST_SIZE = 400  # candidates from each shard for each of the query's bags
SHORTLIST_GROWTH = 4  # A shortlist that is saturated with copies is retrieved again, longer by this factor.
PROBE_OPTIONS = ProbeOptions(fraction=1 / 4)  # Heavily edited copies need this fraction of the cells.
_MIN_FULL_SHORTLIST = 6400  # A shortlist may always grow to this size, so that no appearance is fragmented.
_MIN_LOG_ODDS_TO_VERIFY = -4.0  # from the bags alone
_FALLBACK_COUNT = 2  # Below that threshold, still verify this many by each of log-odds, match count and score.
_MIN_FALLBACK_LOG_ODDS = -11.0  # 90% of the correct fallback candidates are above this.
_MIN_COPY_LOG_ODDS = 3.0  # Above this, verify only a sample. If the whole sample passes, accept the rest.
_MIN_COPY_COVER = 0.5  # Bags with a lower cover share only a region.
_SAMPLED_COPIES = 64
_REFIT_COUNT = 8  # Besides the fallback candidates, fit a homography for this many of the best non-copies.
_MAX_OVERLAY_ZOOM = 0.03  # A low-scoring candidate whose pose is this close to the identity shares only an overlay.


@dataclass(frozen=True)
class SceneQuery:
    """The bags of words, features and pixels of one or more query images."""

    queries: Queries
    """Two bags for each image: see `words.make_queries`."""
    images: list[QueryImage]
    """Empty in a scenes-only store, which has no pixels to compare."""
    picture: int | None = None
    cells: Thumbnail | None = None
    """The first image's thumbnail, for the search among frames that are not keyframes."""


@dataclass(frozen=True)
class SceneMatches:
    """Distinct pictures, by descending confidence."""

    pictures: NDArray[np.int64]
    confidences: NDArray[np.float64]
    mirrored: NDArray[np.bool_]
    has_more: bool
    """Whether a longer shortlist would contain more copies."""


def get_vocabulary(view: View) -> CoarseQuantiser:
    populated_shard = next((shard for shard in view.shards if view.headers[shard].next_picture), None)
    return words.make_flat_quantiser(
        words.load_default_vocabulary(view.model)
        if populated_shard is None
        else view.call_shard(populated_shard, bags.read_vocabulary)
    )


def make_pixel_query(view: View, greys: list[Grey]) -> SceneQuery:
    vocabulary, queries, images = get_vocabulary(view), [], []
    for grey in greys:
        features, size = (
            extract_features(grey, view.model, max_count=view.settings.features),
            (grey.shape[1], grey.shape[0]),
        )
        queries.append(words.make_queries(features, size, vocabulary))
        images += [] if view.settings.scenes_only else [QueryImage.from_features(features, size, grey)]
    return SceneQuery(np.concatenate([np.empty((0, words.QUERY_WORDS, bags.BAG_LENGTH), np.uint32), *queries]), images)


def make_image_query(view: View, grey: Grey) -> SceneQuery:
    """Return a query for `grey` and its mirror image."""
    return replace(make_pixel_query(view, [grey, np.ascontiguousarray(grey[:, ::-1])]), cells=make_thumbnail(grey))


def make_picture_query(view: View, picture: int) -> SceneQuery:
    if view.settings.scenes_only:
        return SceneQuery(
            view.call_shard(get_shard_number(picture), bags.read_bags, np.array([to_local_id(picture)]))[:, None],
            [],
            picture,
        )
    return replace(make_image_query(view, view.read_grey(picture)), picture=picture)


def _select_best_per_label(labels: NDArray[np.int64], log_odds: NDArray[np.float64]) -> NDArray[np.int64]:
    """Return the index with the highest `log_odds` for each label, by descending log-odds."""
    order = np.argsort(-log_odds, kind="stable")
    return order[np.sort(np.unique(labels[order], return_index=True)[1])]


def _is_unmoved(results: SceneCandidates) -> NDArray[np.bool_]:
    return np.abs(results["pose"][:, :, :2] - np.eye(2)).max(axis=(1, 2)) < _MAX_OVERLAY_ZOOM


def retrieve_shortlist(
    snapshot: Snapshot, query: SceneQuery, shortlist_size: int, selection: PictureFilter | None
) -> tuple[SceneCandidates, NDArray[np.float64], bool]:
    """Return the best candidate per picture and query image, its log-odds, and whether the list is saturated."""
    results = find_candidates(snapshot, query.queries, shortlist_size, PROBE_OPTIONS, selection)
    log_odds = compute_bag_log_odds(results, snapshot.settings.minibofs)
    is_saturated = bool(
        2 * np.bincount(results["query"][results["cover"] > _MIN_COPY_COVER], minlength=1).max() > shortlist_size
    )
    overlaid = results["picture"][_is_unmoved(results) & (results["matches"] >= MIN_RELIABLE_MATCHES)]
    results["query"] //= 2
    selected = _select_best_per_label(2 * results["picture"] + results["query"], log_odds)
    if not query.images:
        selected = selected[
            (results["cover"][selected] > _MIN_COPY_COVER) | ~np.isin(results["picture"][selected], overlaid)
        ]
    return results[selected], log_odds[selected], is_saturated


def verify_shortlist(
    snapshot: Snapshot, images: list[QueryImage], results: SceneCandidates, log_odds: NDArray[np.float64]
) -> tuple[SceneCandidates, NDArray[np.float64]]:
    """Return the plausible candidates of a shortlist, with their log-odds after pixel verification."""
    copies, is_plausible = np.flatnonzero(log_odds > _MIN_COPY_LOG_ODDS), log_odds > _MIN_LOG_ODDS_TO_VERIFY
    # A picture embedded in a page has few of its features, but a reliable pose that is not the identity.
    is_plausible |= (results["matches"] >= MIN_RELIABLE_MATCHES) & ~_is_unmoved(results)
    should_refit, unlikely = (
        np.zeros(len(results), bool),
        np.flatnonzero(~np.isin(results["picture"], results["picture"][is_plausible])),
    )
    should_refit[np.flatnonzero(is_plausible)[len(copies) :][:_REFIT_COUNT]] = True
    # A heavily edited copy is rarely also mirrored, so only the best fallback candidate may be.
    upright = unlikely[(results["query"][unlikely] == 0) & (log_odds[unlikely] > _MIN_FALLBACK_LOG_ODDS)]
    for scores in (log_odds, results["matches"], results["score"]):
        should_refit[upright[np.argsort(-scores[upright])[:_FALLBACK_COUNT]]] = True
    should_refit[unlikely[:1]] = True
    sample = copies[
        np.unique(np.linspace(0, len(copies), _SAMPLED_COPIES, endpoint=False).astype(np.int64))[: len(copies)]
    ]
    should_refit[sample[:_REFIT_COUNT]] = True
    should_verify, unchecked = is_plausible | should_refit, np.setdiff1d(copies, sample)
    should_verify[unchecked] = False
    results, log_odds = results.copy(), log_odds.copy()
    results[should_verify], log_odds[should_verify] = verify_candidates(
        snapshot, images, results[should_verify], should_refit[should_verify]
    )
    if len(unchecked) and log_odds[sample].min() > 0:
        log_odds[unchecked] = log_odds[sample].min()
    else:
        results[unchecked], log_odds[unchecked] = verify_candidates(
            snapshot, images, results[unchecked], should_refit[unchecked]
        )
    return results[is_plausible | should_refit], log_odds[is_plausible | should_refit]


def _search_shard(
    snapshot: Snapshot, query: SceneQuery, max_shortlist_size: int, selection: PictureFilter | None
) -> tuple[SceneCandidates, NDArray[np.float64], bool]:
    """Return the verified candidates, their log-odds, and whether `max_shortlist_size` was still saturated."""
    shortlist_size = SHORTLIST_SIZE
    while (shortlist := retrieve_shortlist(snapshot, query, shortlist_size, selection))[
        2
    ] and shortlist_size < max_shortlist_size:
        shortlist_size *= SHORTLIST_GROWTH
    results, log_odds = verify_shortlist(snapshot, query.images, *shortlist[:2]) if query.images else shortlist[:2]
    if query.cells is not None:
        moments, moment_log_odds = find_moments(snapshot, query.cells, query.images[:1], selection)
        results, log_odds = np.concatenate([results, moments]), np.concatenate([log_odds, moment_log_odds])
    return results, log_odds, shortlist[2]


def find_similar(
    view: View, query: SceneQuery, selection: PictureFilter | None, *, growth_steps: int = 0
) -> SceneMatches:
    """Return the matches of `query`. Each increment of `growth_steps` multiplies the shortlist limit by
    `SHORTLIST_GROWTH`.
    """
    shard_results = view.map_shards(
        _search_shard, query, _MIN_FULL_SHORTLIST * SHORTLIST_GROWTH**growth_steps, selection
    )
    query_candidate = np.zeros(
        int(query.picture is not None and view.match_pictures([query.picture], selection)[0]), CANDIDATE
    )
    query_candidate["picture"] = query.picture or 0
    results = np.concatenate([query_candidate, *(results for results, _, _ in shard_results)])
    log_odds = np.concatenate([np.full(len(query_candidate), np.inf), *(log_odds for _, log_odds, _ in shard_results)])
    order, has_more = (
        _select_best_per_label(results["picture"], log_odds),
        any(is_saturated for _, _, is_saturated in shard_results),
    )
    return SceneMatches(
        results["picture"][order], to_probability(log_odds[order]), results["query"][order] == 1, has_more
    )
