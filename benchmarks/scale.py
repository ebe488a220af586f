"""A set inside ever more distractors: speed, memory and quality from 1 M features up.

    python -m benchmarks.scale SET FOLDER [--millions 10 30 100] [--scorer SCRIPT]

FOLDER needs about 130 bytes a feature. Prints a line of JSON for each measure.
"""

import argparse
import os
import shutil
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

import smallobjdb
from benchmarks.commands import RANKING_OPTIONS, warm_up
from benchmarks.distractors import DistractorGenerator, add_distractors, compare_distributions
from benchmarks.measurement import print_metrics, run_scorer, run_smallobjdb
from smallobjdb.demos.synthetic import read_jsonl
from smallobjdb.media.manifests import read_batch
from smallobjdb.shards.shard_set import ShardSet

_FIRST_PICTURES = 900  # about 1 M features


def time_first_query(store: Path, line: Any) -> dict[str, float]:
    """Time one `query` from a new process, with a warm and then a cold page cache."""
    command = "query", store, line.image, "--box", ",".join(map(str, line.box))
    cached = run_smallobjdb(*command).seconds
    for path in store.rglob("data.mdb"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return {
        "first_query_s": round(cached, 2),
        "first_query_from_disk_s": round(run_smallobjdb(*command).seconds, 2),
    }


def measure_search(directory: Path, store: Path, scorer: Path | None) -> None:
    rows, lines = store.with_name("rows.jsonl"), list(read_batch(directory / "queries.jsonl"))
    with smallobjdb.open(store) as archive:
        info, times = archive.info(), []
        for line in lines[::4] * 2:
            start_time = time.perf_counter()
            archive.query(line.image, box=line.box, expand=False)
            times.append(time.perf_counter() - start_time)
    run = run_smallobjdb("query", store, "--batch", directory / "queries.jsonl", *RANKING_OPTIONS, output=rows)
    warm = round(1000 * statistics.median(times[len(times) // 2 :]), 1)
    print_metrics(
        phase="query",
        features=info.features,
        pictures=info.pictures,
        bytes=info.bytes,
        parts=info.parts,
        plain_warm_median_ms=warm,
        **time_first_query(store, lines[0]),
        **run.to_metrics(),
        **run_scorer(scorer, "search", directory, rows),
    )


def measure_mining(directory: Path, store: Path, scorer: Path | None) -> None:
    run, rows = run_smallobjdb("mine", store), store.with_name("rows.jsonl")
    run_smallobjdb("instances", store, output=rows)
    print_metrics(phase="mine", store=store.name, **run.to_metrics(), **run_scorer(scorer, "mine", directory, rows))


def main(directory: Path, scratch_directory: Path, millions: list[float], scorer: Path | None) -> None:
    scratch_directory.mkdir(parents=True)
    store = scratch_directory / "large"
    warm_up(directory, scratch_directory)
    labelled_paths = {directory / row["path"] for row in read_jsonl(directory / "truth.jsonl")}
    pictures = sorted((directory / "pictures").iterdir(), key=lambda path: (path not in labelled_paths, path))
    for subset in (pictures[:_FIRST_PICTURES], pictures):
        run_smallobjdb("ingest", store, *subset)
        measure_search(directory, store, scorer)
    measure_mining(directory, Path(shutil.copytree(store, scratch_directory / "alone")), scorer)
    shards = ShardSet(store)
    with shards.read() as view:
        material = DistractorGenerator.from_view(view, view.pictures.ids[len(labelled_paths) :])
        unseen = np.concatenate(
            [view.load_features(picture).signatures for picture in range(0, len(labelled_paths), 10)]
        )
        features = view.feature_count
    shards.close()
    print_metrics(
        phase="distractors", **compare_distributions(material, np.random.default_rng(0).permutation(unseen)[:200])
    )
    distractor_count = 0
    for target in millions:
        added_count = round((target * 1e6 - features) * len(material.rows) / len(material.features)) + 10
        start_time = time.perf_counter()
        add_distractors(store, material, range(distractor_count, distractor_count + added_count))
        seconds, distractor_count, before = time.perf_counter() - start_time, distractor_count + added_count, features
        with smallobjdb.open(store) as archive:
            features = archive.info().features
        print_metrics(
            phase="build", features=features, microseconds_a_feature=round(1e6 * seconds / (features - before), 2)
        )
        measure_search(directory, store, scorer)
    measure_mining(directory, store, scorer)
    line = next(read_batch(directory / "queries.jsonl"))
    for command in (
        ("info",),
        ("query", line.image, "--box", ",".join(map(str, line.box or ()))),
        ("similar", line.image),
    ):
        print_metrics(phase=f"one {command[0]}", **run_smallobjdb(command[0], store, *command[1:]).to_metrics())
    (scratch_directory / "more").mkdir()
    for path in pictures:
        ImageOps.mirror(Image.open(path)).save(scratch_directory / "more" / path.name, quality=90)
    for target_store in (scratch_directory / "empty", store):
        print_metrics(
            phase="add photos",
            store=target_store.name,
            **run_smallobjdb("ingest", target_store, scratch_directory / "more").to_metrics(),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("set", type=Path)
    parser.add_argument("folder", type=Path, help="a new folder, which is left behind")
    parser.add_argument("--millions", type=float, nargs="+", default=[10, 30, 100])
    parser.add_argument("--scorer", type=Path, help="called as `SCRIPT search|mine SET ROWS`")
    args = parser.parse_args()
    main(args.set.absolute(), args.folder, args.millions, args.scorer)
