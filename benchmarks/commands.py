"""Time and peak memory of each command on a set with pictures/, queries.jsonl and truth.jsonl.

    python -m benchmarks.commands SET [--baseline SCRIPT] [--scorer SCRIPT] [--seeds N] [--parts N]

Prints a line of JSON for each phase. Give it an otherwise idle machine.
"""

import argparse
import itertools
import json
import shutil
import tempfile
import time
from pathlib import Path

import smallobjdb
from benchmarks.measurement import ProcessUsage, measure_process, print_metrics, run_scorer, run_smallobjdb
from smallobjdb.media.manifests import read_batch

RANKING_OPTIONS = "--min-confidence", 0, "--limit", 100


def warm_up(directory: Path, scratch_directory: Path) -> None:
    """Compile the kernels and load the pictures into the page cache, so that neither is timed."""
    pictures = sorted((directory / "pictures").iterdir())
    for path in pictures:
        path.read_bytes()
    run_smallobjdb("ingest", scratch_directory / "warm", *pictures[:150])
    for command in ("query", "similar"):
        run_smallobjdb(command, scratch_directory / "warm", pictures[0])
    run_smallobjdb("mine", scratch_directory / "warm")


def time_ingest_phases(directory: Path, store: Path) -> dict[str, float]:
    """Seconds in each phase of one ingest through the library."""
    marks = [("start", time.perf_counter())]

    def record_phase(phase: str, done: float, total: float | None) -> None:
        if phase != marks[-1][0]:
            marks.append((phase, time.perf_counter()))

    with smallobjdb.open(store, writable=True, progress=record_phase) as archive:
        archive.ingest(directory / "pictures")
    record_phase("end", 0, None)
    return {phase: round(end - start_time, 2) for (phase, start_time), (_, end) in itertools.pairwise(marks)}


def time_query_batch(store: Path, batch: Path, expand: bool) -> float:
    """Time a batch through the library, after a warm-up query."""
    lines = list(read_batch(batch))
    with smallobjdb.open(store) as archive:
        archive.query(lines[0].image, box=lines[0].box, expand=expand)
        start_time = time.perf_counter()
        list(archive.query_batch(lines, min_confidence=0, expand=expand))
        return round(time.perf_counter() - start_time, 2)


def measure_fastest_run(*arguments: object) -> ProcessUsage:
    return min((run_smallobjdb(*arguments) for _ in range(3)), key=lambda usage: usage.seconds)


def search_and_mine(directory: Path, store: Path, scorer: Path | None, seeds: int, **labels: object) -> None:
    rows, batch = store.with_name("rows.jsonl"), directory / "queries.jsonl"
    for options in ((*RANKING_OPTIONS, "--no-expand"), RANKING_OPTIONS, ()):
        run = run_smallobjdb("query", store, "--batch", batch, *options, output=rows)
        phase = " ".join(map(str, ("query --batch", *options)))
        print_metrics(phase=phase, **labels, **run.to_metrics(), **run_scorer(scorer, "search", directory, rows))
    for seed in reversed(range(seeds)):
        mined = shutil.copytree(store, store.with_name("mined")) if seed else store
        run = run_smallobjdb("mine", mined, "--seed", seed)
        run_smallobjdb("instances", mined, output=rows)
        print_metrics(
            phase="mine", seed=seed, **labels, **run.to_metrics(), **run_scorer(scorer, "mine", directory, rows)
        )
        if seed:
            shutil.rmtree(mined)


def main(
    directory: Path, baseline: Path | None, scorer: Path | None, seeds: int, parts: int, scratch_directory: Path
) -> None:
    store, batch = scratch_directory / "store", directory / "queries.jsonl"
    warm_up(directory, scratch_directory)
    if baseline:
        run = measure_process(baseline, "search", directory, output=scratch_directory / "rows.jsonl")
        times = json.loads(run.messages.splitlines()[-1])
        print_metrics(
            phase="baseline",
            **run.to_metrics(),
            **times,
            **run_scorer(scorer, "search", directory, scratch_directory / "rows.jsonl"),
        )
    print_metrics(phase="ingest", **run_smallobjdb("ingest", store, directory / "pictures").to_metrics())
    print_metrics(phase="library ingest", **time_ingest_phases(directory, scratch_directory / "library"))
    print_metrics(
        phase="library batch",
        plain=time_query_batch(store, batch, False),
        expanded=time_query_batch(store, batch, True),
    )
    search_and_mine(directory, store, scorer, seeds)
    first = next(read_batch(batch))
    box = ("--box", ",".join(map(str, first.box))) if first.box else ()
    print_metrics(phase="--help", **measure_fastest_run("--help").to_metrics())
    print_metrics(phase="query", **measure_fastest_run("query", store, first.image, *box).to_metrics())
    print_metrics(phase="similar", **measure_fastest_run("similar", store, first.image).to_metrics())
    print_metrics(phase="ingest again", **measure_fastest_run("ingest", store, directory / "pictures").to_metrics())
    for command in ("info", "list", "objects", "instances", "events", "scenes", "check"):
        print_metrics(phase=command, **measure_fastest_run(command, store).to_metrics())
    print_metrics(
        phase="report", **run_smallobjdb("report", store, "--output", scratch_directory / "report.html").to_metrics()
    )
    print_metrics(phase="backup", **run_smallobjdb("backup", store, scratch_directory / "backup").to_metrics())
    print_metrics(phase="compact", **run_smallobjdb("compact", store).to_metrics(), **measure_store_sizes(store))
    print_metrics(phase="remove all", **run_smallobjdb("remove", store, directory).to_metrics())
    if parts > 1:
        pictures = sorted((directory / "pictures").iterdir())
        for part in range(parts):
            run_smallobjdb(
                "ingest",
                scratch_directory / "parts",
                *pictures[part * len(pictures) // parts : (part + 1) * len(pictures) // parts],
            )
        search_and_mine(directory, scratch_directory / "parts", scorer, 1, parts=parts)


def measure_store_sizes(store: Path) -> dict[str, float]:
    with smallobjdb.open(store) as archive:
        info, previews = archive.info(), sum(len(archive.preview(row.picture)) for row in archive.sources())
    return {
        "features": info.features,
        "preview_bytes_a_picture": round(previews / info.pictures),
        "bytes_a_feature": round((info.bytes - previews) / info.features, 1),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("set", type=Path)
    parser.add_argument("--baseline", type=Path, help="a rival, called as `SCRIPT search SET`")
    parser.add_argument("--scorer", type=Path, help="called as `SCRIPT search|mine SET ROWS`")
    parser.add_argument("--seeds", type=int, default=1, help="how many times to mine")
    parser.add_argument("--parts", type=int, default=1, help="also ingest the set in this many parts, and score that")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(args.set.absolute(), args.baseline, args.scorer, args.seeds, args.parts, Path(temporary_directory))
