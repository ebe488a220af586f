"""How well `ingest` uses more cores: several recordings, one long one, and photos.

    python -m benchmarks.cores DATA            # Wall-clock time on one core and on all. It needs a quiet machine.
    python -m benchmarks.cores DATA --shares   # Where the CPU time goes, by thread. It works on a busy machine too.

DATA has the folders `footage` and `logos/pictures`.
"""

import argparse
import json
import os
import shutil
import tempfile
import time
from pathlib import Path

from benchmarks.measurement import measure_process, print_metrics, run_smallobjdb


def list_inputs(data: Path) -> dict[str, Path]:
    longest = max((data / "footage").iterdir(), key=lambda path: path.stat().st_size)
    return {"several recordings": data / "footage", "one recording": longest, "photos": data / "logos" / "pictures"}


def measure_speedup(source: Path, scratch_directory: Path, repeats: int) -> dict[str, float]:
    """Time whole commands, start-up included, and take the minimum of `repeats` runs."""
    cores, seconds = sorted(os.sched_getaffinity(0)), {}
    for allowed in (cores[:1], cores):
        os.sched_setaffinity(0, allowed)
        runs = []
        for _ in range(repeats):
            runs.append(run_smallobjdb("ingest", scratch_directory / "store", source).seconds)
            shutil.rmtree(scratch_directory / "store")
        seconds[len(allowed)] = min(runs)
    one, all_cores = seconds[1], seconds[len(cores)]
    return {
        "cores": len(cores),
        "seconds_on_one": round(one, 2),
        "seconds": round(all_cores, 2),
        "gain": round(one / all_cores, 2),
    }


def profile_threads(source: Path, store: Path) -> None:
    """In a process of its own. The calling thread is alone before the first picture is read and after the last."""
    import smallobjdb
    from smallobjdb.ingest import pipeline

    cpu_times, commits = {}, []
    add, commit = pipeline._run_pipeline, pipeline._Committer._commit_batches

    def measure_add(*arguments: object) -> None:
        cpu_times["start_up"] = time.thread_time()
        add(*arguments)  # type: ignore[arg-type]
        cpu_times["feeding"] = time.thread_time() - cpu_times["start_up"]

    def measure_commit(*arguments: object) -> object:
        start_time, finished = time.thread_time(), commit(*arguments)  # type: ignore[arg-type]
        commits.append(time.thread_time() - start_time)
        return finished

    pipeline._run_pipeline, pipeline._Committer._commit_batches = measure_add, measure_commit  # type: ignore[assignment,method-assign]
    with smallobjdb.open(store, writable=True) as archive:
        archive.ingest(source)
    cpu_times |= {
        "joining": time.thread_time() - sum(cpu_times.values()),
        "commits": sum(commits),
        "last_commit": commits[-1],
    }
    total, alone = time.process_time(), cpu_times["start_up"] + cpu_times["last_commit"] + cpu_times["joining"]
    figures = {"core_seconds": total, **cpu_times, "serial_share": alone / total}
    print_metrics(**{name: round(value, 3) for name, value in figures.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--shares", action="store_true")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--store", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.store:
        return profile_threads(options.data, options.store)
    for name, source in list_inputs(options.data).items():
        with tempfile.TemporaryDirectory() as scratch_directory:
            if options.shares:
                output = Path(scratch_directory, "shares.json")
                measure_process(
                    "-m", "benchmarks.cores", source, "--store", Path(scratch_directory, "store"), output=output
                )
                print_metrics(set=name, **json.loads(output.read_text()))
            else:
                print_metrics(set=name, **measure_speedup(source, Path(scratch_directory), options.repeats))


if __name__ == "__main__":
    main()
