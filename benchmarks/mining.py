"""Ingest a set in some parts, mine after each, and write the instances for a scorer.

    python -m benchmarks.mining SET ROWS [--parts N] [--seed N]

SET is a folder with a `manifest.csv`, or with pictures or videos. ROWS gets the rows of `instances --each-picture`,
best object first. It prints the core-seconds and the seconds that mining took, without start-up.
"""

import argparse
import csv
import tempfile
import time
from pathlib import Path

import numpy as np

import smallobjdb
from benchmarks.measurement import print_metrics
from smallobjdb.demos.synthetic import write_jsonl


def split_manifest(directory: Path, parts: int, work: Path) -> list[Path]:
    """Split the set's manifest, or a list of all its files, into `parts` consecutive manifests."""
    if (directory / "manifest.csv").exists():
        with (directory / "manifest.csv").open(encoding="utf-8", newline="") as file:
            rows = [row | {"path": str(directory / row["path"])} for row in csv.DictReader(file)]
    else:
        rows = [{"path": str(path)} for path in sorted(directory.rglob("*.*")) if path.suffix != ".jsonl"]
    paths = [work / f"{number}.csv" for number in range(parts)]
    for path, row_indexes in zip(paths, np.array_split(np.arange(len(rows)), parts), strict=True):
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows[index] for index in row_indexes)
    return paths


def main(directory: Path, rows: Path, parts: int, seed: int) -> None:
    with tempfile.TemporaryDirectory() as work, smallobjdb.open(Path(work) / "store", writable=True) as archive:
        cpu_times = np.zeros(2)
        for manifest in split_manifest(directory.resolve(), parts, Path(work)):
            archive.ingest(manifest=manifest)
            cpu_times -= time.process_time(), time.perf_counter()
            archive.mine(seed=seed)
            cpu_times += time.process_time(), time.perf_counter()
        write_jsonl(rows, (instance.as_row() for instance in archive.instances(each_picture=True)))
        events = [
            (event.kind, event.as_row()["channels"], event.picture, event.box) for event in archive.events(limit=3)
        ]
        print_metrics(
            core_seconds=round(cpu_times[0], 1),
            seconds=round(cpu_times[1], 1),
            objects=len(archive.objects()),
            events=events,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="SET")
    parser.add_argument("rows", type=Path)
    parser.add_argument("--parts", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
