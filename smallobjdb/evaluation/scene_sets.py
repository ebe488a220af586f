"""Ground truth for scene search: queries and their relevant pictures. docs/scenes.md specifies the layout."""

import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from smallobjdb.errors import Error
from smallobjdb.media.manifests import BatchLine, read_batch, read_manifest
from smallobjdb.shards.view import View
from smallobjdb.storage import sources
from smallobjdb.storage.snapshot import Snapshot

QUERIES_FILE, ANSWERS_FILE = "queries.jsonl", "same.csv"


@dataclass(frozen=True)
class LabelledQuery:
    line: BatchLine
    query_ids: frozenset[int]
    """The query's own picture, if it is in the store."""
    relevant_ids: frozenset[int]
    """The other pictures of the same scene."""


def read_labelled_queries(view: View, directory: Path) -> list[LabelledQuery]:
    lines = list(read_batch(directory / QUERIES_FILE))
    answers: dict[str, list[Path]] = defaultdict(list)
    if (directory / ANSWERS_FILE).exists():
        for entry in read_manifest(directory / ANSWERS_FILE, view.settings.zone):
            answers[entry.meta.get("query", "")].append(entry.path)
        relevant_paths = [answers[str(line.id)] for line in lines]
    else:
        for line in lines:
            answers[_get_scene_prefix(line.image)].append(line.image)
        relevant_paths = [answers[_get_scene_prefix(line.image)] for line in lines]
    paths = sorted({*(line.image for line in lines), *(path for query_paths in relevant_paths for path in query_paths)})
    ids_by_path: dict[Path, set[int]] = defaultdict(set)
    for shard_ids in view.map_shards(find_picture_ids, paths):
        for path, pictures in zip(paths, shard_ids, strict=True):
            ids_by_path[path].update(pictures)
    queries = []
    for line, query_paths in zip(lines, relevant_paths, strict=True):
        if missing_paths := [path for path in query_paths if not ids_by_path[path]]:
            raise Error(f"{missing_paths[0]} is an answer of the set but is not in the store; ingest it first.")
        relevant_ids = frozenset().union(*(ids_by_path[path] for path in query_paths)) - ids_by_path[line.image]
        if not relevant_ids:
            raise Error(
                f"The query {line.id} has no answer but itself; list its answers in {directory / ANSWERS_FILE}, "
                "or name the "
                "pictures of one scene with a common prefix before a hyphen."
            )
        queries.append(LabelledQuery(line, frozenset(ids_by_path[line.image]), relevant_ids))
    if not queries:
        raise Error(f"{directory / QUERIES_FILE} holds no queries.")
    return queries


def _get_scene_prefix(path: Path) -> str:
    return path.name.split("-")[0]


def find_picture_ids(snapshot: Snapshot, paths: list[Path]) -> list[list[int]]:
    return [
        [
            snapshot.base + picture
            for path_variant in {str(path), os.path.realpath(path)}
            for source in sources.find_sources_at_path(snapshot, path_variant)
            if not source.removed
            for picture in source.list_picture_ids().tolist()
        ]
        for path in paths
    ]
