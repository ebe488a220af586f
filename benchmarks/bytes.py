"""What real sets cost to ingest and to keep, beside an earlier release.

    python -m benchmarks.bytes SET... [--earlier PYTHON] [--baseline SCRIPT]

A set is a folder with a manifest.csv, with a folder of pictures, or of recordings. PYTHON is the interpreter of an
environment that has the earlier release. SCRIPT is a rival, called as `SCRIPT search SET`, which is timed on the
first 1,000 photos of each set that has them. Prints a line of JSON for each set.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.measurement import measure_process, print_metrics, run_smallobjdb

TIMED_PHOTOS = 1000


def measure_ingest_cost(python: Path, directory: Path) -> dict[str, Any]:
    """The core-seconds of one `ingest`, start-up included, and `info` after `compact`."""
    inputs: list[str | Path] = [directory / "pictures" if (directory / "pictures").is_dir() else directory]
    if (directory / "manifest.csv").exists():
        inputs = ["--manifest", directory / "manifest.csv"]
    with tempfile.TemporaryDirectory() as scratch_directory:

        def run(command: str, *arguments: str | Path) -> bytes:
            # With -I, the earlier release cannot pick up this one from the working folder.
            isolation = [] if python == Path(sys.executable) else ["-I"]
            line = [python, *isolation, "-m", "smallobjdb_cli", command, Path(scratch_directory, "store"), *arguments]
            return subprocess.run(line, check=True, capture_output=True).stdout

        before = os.times()
        run("ingest", *inputs)
        after = os.times()
        run("compact")
        info = json.loads(run("info", "--format", "jsonl"))
    cpu_times = after.children_user + after.children_system - before.children_user - before.children_system
    columns = "pictures", "features", "bytes", "parts", "channel_hour_bytes"
    return {"core_seconds": round(cpu_times, 1)} | {name: info[name] for name in columns if name in info}


def compare_with_baseline(script: Path, photos: list[Path]) -> dict[str, float]:
    """Compare the fastest of three `ingest` processes with the baseline, which excludes its start-up."""
    with tempfile.TemporaryDirectory() as name:
        (pictures := Path(name, "pictures")).mkdir()
        Path(name, "queries.jsonl").touch()
        for path in photos:
            shutil.copy(path, pictures)
        ingest_seconds = min(run_smallobjdb("ingest", Path(name, f"{n}.store"), pictures).seconds for n in range(3))
        baseline_seconds = json.loads(measure_process(script, "search", name).messages.splitlines()[-1])["ingest_s"]
    return {
        "photos_s": round(ingest_seconds, 2),
        "rival_s": baseline_seconds,
        "times_as_fast": round(baseline_seconds / ingest_seconds, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", type=Path, nargs="+", metavar="SET")
    parser.add_argument("--earlier", type=Path, metavar="PYTHON")
    parser.add_argument("--baseline", type=Path, metavar="SCRIPT")
    args = parser.parse_args()
    for directory in args.sets:
        current = measure_ingest_cost(Path(sys.executable), directory)
        if args.earlier:
            earlier = measure_ingest_cost(args.earlier, directory)
            ratios = {f"share_of_{name}": round(current[name] / earlier[name], 3) for name in ("bytes", "core_seconds")}
            current |= {"earlier": earlier, **ratios}
        photos = [] if (directory / "manifest.csv").exists() else sorted(directory.glob("pictures/*"))[:TIMED_PHOTOS]
        if args.baseline and len(photos) == TIMED_PHOTOS:
            current |= compare_with_baseline(args.baseline, photos)
        print_metrics(set=directory.name, **current)


if __name__ == "__main__":
    main()
