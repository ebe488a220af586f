"""Whether search's confidence means what it says: python -m benchmarks.confidence STORE SET

SET holds `pictures/`, `truth.jsonl` (path, label and box) and `queries.jsonl`, and STORE holds its pictures. It prints
how often rows near each confidence are right, and how many regions that show none of the objects get an answer. Those
regions are placed at random in the pictures that have no object, and each is searched for in all the other pictures.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import smallobjdb
from benchmarks.measurement import print_metrics
from smallobjdb import boxes
from smallobjdb.boxes import Box
from smallobjdb.demos.synthetic import read_jsonl
from smallobjdb.media.pictures import read_picture
from smallobjdb.search.regions.engine import DEFAULT_CONFIDENCE, SearchOptions, search
from smallobjdb.search.regions.region import region_of_still
from smallobjdb.shards.shard_set import ShardSet
from smallobjdb.threads import parallel_map

BANDS = {"0.5": (0.4, 0.6), "0.8": (0.75, 0.85), "0.95": (0.925, 0.975), "default": (DEFAULT_CONFIDENCE, 1.0)}
ABSENT_REGIONS = 200
ABSENT_SIDES = 50, 160

Row = dict[str, Any]


def is_correct_hit(query: Row, true: Row | None, box: Box) -> bool:
    """Return whether the picture shows the query's object and, for a region query, the box is on it."""
    if true is None or true["label"] != query["label"]:
        return False
    centred = bool(boxes.contains_points(true["box"], np.array([boxes.compute_centre(box)]))[0])
    return "box" not in query or (centred and boxes.compute_iou(true["box"], box) >= 0.1)


def measure_calibration(archive: smallobjdb.Archive, directory: Path, truth: dict[str, Row], expand: bool) -> Row:
    def label_hits(query: Row) -> list[tuple[float, bool]]:
        query_name = Path(query["image"]).name
        hits = archive.query(directory / query["image"], box=query["box"], min_confidence=0.4, expand=expand)
        labelled, others = (
            query | {"label": truth[query_name]["label"]},
            [h for h in hits if Path(h.path).name != query_name],
        )
        return [(hit.confidence, is_correct_hit(labelled, truth.get(Path(hit.path).name), hit.box)) for hit in others]

    rows = [row for judged in parallel_map(label_hits, read_jsonl(directory / "queries.jsonl")) for row in judged]
    bands = {name: [correct for value, correct in rows if low <= value <= high] for name, (low, high) in BANDS.items()}
    return {name: {"rows": len(band), "right": round(sum(band) / max(len(band), 1), 3)} for name, band in bands.items()}


def count_false_positive_queries(store: Path, empty: Sequence[tuple[int, str]], expand: bool) -> int:
    random = np.random.default_rng(0)
    jobs = [(empty[n], random.random(4)) for n in random.integers(len(empty), size=ABSENT_REGIONS).tolist()]
    with ShardSet(store).read() as view:

        def is_answered(stored: tuple[int, str], draws: np.ndarray) -> bool:
            picture, path = stored
            still = read_picture(Path(path), view.settings.photo_pixels)
            whole = np.array([still.width, still.height])
            width, height = size = np.minimum(np.interp(draws[:2], (0, 1), ABSENT_SIDES), whole)
            x, y = draws[2:] * (whole - size)
            region = region_of_still(still, (x, y, width, height), view.model)
            return bool(search(view, region, SearchOptions(expand=expand, exclude=[picture], warn=False)))

        return sum(parallel_map(lambda job: is_answered(*job), jobs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--no-expand", dest="expand", action="store_false")
    options = parser.parse_args()
    truth = {Path(row["path"]).name: row for row in read_jsonl(options.folder / "truth.jsonl")}
    with smallobjdb.open(options.store) as archive:
        bands = measure_calibration(archive, options.folder, truth, options.expand)
        empty = [(row.picture, row.path) for row in archive.sources() if Path(row.path).name not in truth]
    print_metrics(
        confidence=bands,
        absent_regions=ABSENT_REGIONS,
        answered=count_false_positive_queries(options.store, empty, options.expand),
    )


if __name__ == "__main__":
    main()
