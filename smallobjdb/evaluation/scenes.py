"""The MiniBOF slides' metrics for exact BOF, binary BOF, MiniBOF and `similar`."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mean, median

import numpy as np
from numpy.typing import NDArray

from smallobjdb.api import Archive
from smallobjdb.evaluation.bof import BinaryBof, ExactBof, select_top_indices
from smallobjdb.evaluation.scene_sets import LabelledQuery, read_labelled_queries
from smallobjdb.evaluation.temporary_store import create_temporary_store, measure_posting_bytes
from smallobjdb.features.extraction import extract_features
from smallobjdb.index.minibof import bags, encoding, layout, words
from smallobjdb.index.minibof.reader import ProbeOptions, search_lists
from smallobjdb.index.minibof.words import Queries
from smallobjdb.media.manifests import BatchLine
from smallobjdb.records import Record
from smallobjdb.search.scenes.similar import get_vocabulary
from smallobjdb.shards.view import View
from smallobjdb.storage.ids import to_local_id
from smallobjdb.storage.snapshot import Snapshot
from smallobjdb.threads import parallel_map

MINIBOF_COUNTS = (1, 8, 32, 64)
RANKING_DEPTH = 1000  # Pictures ranked per query. A relevant picture beyond this rank is a miss.
KENTUCKY_GROUP_SIZE = 4

SearchFunction = Callable[[int], tuple[NDArray[np.int64], int | None]]
"""Maps a query index to ranked picture ids and the number of postings read."""


@dataclass(frozen=True)
class SceneMeasures(Record):
    method: str
    kentucky: float | None
    """Relevant pictures in the top four, including the query itself. None unless every scene has four."""
    map: float
    """Mean average precision, with the query's own picture left out."""
    first: float
    """Precision at rank 1, excluding the query itself."""
    bytes_per_picture: float
    visited: float | None
    """The mean number of postings read per query."""
    query_ms: float
    """The median. It includes decoding and feature extraction only for `similar`."""


def compute_average_precision(ranked: list[int], query: LabelledQuery) -> float:
    others = [picture for picture in ranked if picture not in query.query_ids]
    ranks = [rank for rank, picture in enumerate(others, 1) if picture in query.relevant_ids]
    return sum(hit_count / rank for hit_count, rank in enumerate(ranks, 1)) / len(query.relevant_ids)


def _measure_method(
    method: str, search: SearchFunction, bytes_per_picture: float, queries: list[LabelledQuery]
) -> SceneMeasures:
    search(0)  # Warm-up: compiles the kernels and loads the posting lists.
    top_four_counts, precisions, top_one_hits, posting_counts, seconds = [], [], [], [], []
    for query_index, query in enumerate(queries):
        start_time = time.perf_counter()
        pictures, visited = search(query_index)
        seconds.append(time.perf_counter() - start_time)
        ranked = pictures.tolist()
        top_four_counts.append(len(set(ranked[:KENTUCKY_GROUP_SIZE]) & (query.query_ids | query.relevant_ids)))
        precisions.append(compute_average_precision(ranked, query))
        top_one_hits.append(
            next((picture for picture in ranked if picture not in query.query_ids), None) in query.relevant_ids
        )
        posting_counts += [] if visited is None else [visited]
    is_kentucky_set = all(len(query.query_ids | query.relevant_ids) == KENTUCKY_GROUP_SIZE for query in queries)
    return SceneMeasures(
        method,
        round(float(mean(top_four_counts)), 3) if is_kentucky_set else None,
        round(mean(precisions), 4),
        round(sum(top_one_hits) / len(top_one_hits), 4),
        round(bytes_per_picture, 1),
        round(float(mean(posting_counts)), 1) if posting_counts else None,
        round(1e3 * median(seconds), 3),
    )


def encode_batch_queries(archive: Archive, view: View, lines: list[BatchLine]) -> Queries:
    vocabulary = get_vocabulary(view)

    def encode_query(line: BatchLine) -> Queries:
        decoded = archive.context.resolve_picture(view, line.image, line.at, None)
        if isinstance(decoded, int):  # The file is missing, so only each feature's nearest word is available.
            query = bags.make_empty_bags(words.QUERY_WORDS)
            query[:1] = view.call_owner_shard(decoded, _read_bag)
            return query[None]
        features = extract_features(decoded.grey, view.model, max_count=view.settings.features)
        return words.make_queries(features, decoded.grey.shape[1::-1], vocabulary)[:1]

    return np.concatenate(list(parallel_map(encode_query, lines)))


def _read_bag(snapshot: Snapshot, picture: int) -> bags.Bags:
    return bags.read_bags(snapshot, np.array([to_local_id(picture)]))


def _iter_methods(
    archive: Archive, view: View, lines: list[BatchLine], probe_options: ProbeOptions
) -> Iterator[tuple[str, SearchFunction, float]]:
    """Yield each method's name, search function and bytes per picture. A function is valid until the next yield."""
    ids, queries = view.pictures.ids, encode_batch_queries(archive, view, lines)
    stored_bags = np.concatenate(
        [
            shard_bags
            for _, shard_bags in view.scatter_by_shard(
                bags.read_bags, ids, lambda indices: (to_local_id(ids[indices]),)
            )
        ]
    )

    def search_exhaustive(
        inverted_file: ExactBof | BinaryBof, words_per_feature: int, query_index: int
    ) -> tuple[NDArray[np.int64], int]:
        scores, visited = inverted_file.score_pictures(queries[query_index : query_index + 1, :words_per_feature])
        return ids[select_top_indices(scores, RANKING_DEPTH)], visited

    def search_minibof(snapshot: Snapshot, query_index: int) -> tuple[NDArray[np.int64], int]:
        candidates = search_lists(snapshot, queries[query_index : query_index + 1], RANKING_DEPTH, probe_options)
        return ids[candidates.pictures[candidates.pictures >= 0]], candidates.visited

    def search_similar(query_index: int) -> tuple[NDArray[np.int64], None]:
        rows = archive.similar(
            lines[query_index].image, at=lines[query_index].at, limit=RANKING_DEPTH, min_confidence=0, each_picture=True
        )
        return np.array(list(dict.fromkeys(row.picture for row in rows)), np.int64), None

    exact = ExactBof(
        stored_bags,
        encoding.compute_word_weights(
            stored_bags[np.random.default_rng(0).permutation(len(stored_bags))[: encoding.TRAINING_PICTURES]]
        )[0],
    )
    yield "BOF", partial(search_exhaustive, exact, 1), exact.byte_count / len(ids)
    yield (
        "BOF, three words a query feature",
        partial(search_exhaustive, exact, words.QUERY_WORDS),
        exact.byte_count / len(ids),
    )
    for name, compressed in (("binary BOF", False), ("compressed binary BOF", True)):
        binary = BinaryBof(exact, compressed=compressed)
        yield name, partial(search_exhaustive, binary, 1), binary.byte_count / len(ids)
    for count in MINIBOF_COUNTS:
        with create_temporary_store(stored_bags, count) as store, store.read() as snapshot:
            yield f"MiniBOF, m = {count}", partial(search_minibof, snapshot), measure_posting_bytes(snapshot) / len(ids)
    yield "similar", search_similar, layout.ENTRY_BYTES * view.settings.minibofs + stored_bags[0].nbytes


def measure_scenes(archive: Archive, directory: Path, visit: float | None) -> list[SceneMeasures]:
    with archive._shards.read() as view:
        queries, measures = read_labelled_queries(view, directory), []
        probe_options = ProbeOptions() if visit is None else ProbeOptions(fraction=visit, min_entries=0)
        for method, search, bytes_per_picture in _iter_methods(
            archive, view, [query.line for query in queries], probe_options
        ):
            measures.append(_measure_method(method, search, bytes_per_picture, queries))
            archive.context.progress("methods", len(measures), None)
        return measures
