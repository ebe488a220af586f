"""Measure the ingest of generated television through the command line, and print JSON.

insets   every inset, advert and logo of the generated week, sought by one query each after the videos are deleted
speed    footage that never stops moving: times real time, and seconds and bytes for a channel-hour
memory   the peak for a recording of one hour against one of 24 (small pictures, one a second)

Run it from the project's root: python -m benchmarks.television [PART]...
"""

import argparse
import json
import shutil
import tempfile
import time
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

import smallobjdb
from benchmarks.measurement import run_smallobjdb
from datasets.broadcast import STANDARDS, BroadcastOverlay, BroadcastShot, Encoding, render_broadcast, write_video
from datasets.tv_week import FIRST_EVENING, write_week
from smallobjdb.boxes import compute_iou
from smallobjdb.demos.synthetic import read_jsonl, render_emblem, render_landscape

Row = dict[str, Any]

MIN_OVERLAP = 0.5  # of a row's box with the true one
MOVING_SECONDS = {576: 150, 1080: 60}
SHOT_SECONDS = 6
HOUR = 3600


def collect_command_rows(command: str, store: Path, *arguments: object) -> list[Row]:
    run_smallobjdb(command, store, *arguments, output=store.with_suffix(".jsonl"))
    return read_jsonl(store.with_suffix(".jsonl"))


def measure_insets(directory: Path, options: argparse.Namespace) -> Row:
    results = {}
    for lines in options.lines:
        week = directory / f"week-{lines}"
        write_week(week, lines=lines, days=options.days)
        run_smallobjdb("ingest", week / "store", "--manifest", week / "manifest.csv")
        shutil.rmtree(week / "videos")
        rows = collect_command_rows("query", week / "store", "--batch", week / "queries.jsonl")
        results[f"{lines}i"] = score_rows(rows, read_jsonl(week / "truth.jsonl"))
    return results


def score_rows(rows: list[Row], truth: list[Row]) -> Row:
    """Match rows to true appearances one to one. Every unmatched row is a false positive."""
    unclaimed, errors = list(rows), []
    for true in truth:
        if row := next((row for row in unclaimed if _matches_truth(row, true)), None):
            unclaimed.remove(row)
            errors.append(max(abs(row["start"] - true["start"]), abs(row["end"] - true["end"])))
    return {
        "appearances": len(truth),
        "found": len(errors),
        "found_within_a_second": sum(error <= 1 for error in errors),
        "worst_edge_s": round(max(errors), 3) if errors else None,
        "wrong_rows": len(unclaimed),
    }


def _matches_truth(row: Row, true: Row) -> bool:
    return (
        row["query"] == true["label"]
        and Path(row["path"]).name == Path(true["path"]).name
        and max(row["start"], true["start"]) < min(row["end"], true["end"])
        and compute_iou(row["box"], true["box"]) >= MIN_OVERLAP
    )


def measure_speed(directory: Path, options: argparse.Namespace) -> Row:
    results = {}
    for lines in options.lines:
        seconds, standard = MOVING_SECONDS[lines], STANDARDS[lines]
        video, store = directory / f"moving-{lines}.ts", directory / f"moving-{lines}.store"
        shots = [BroadcastShot(start, start, start + SHOT_SECONDS, pan=1) for start in range(0, seconds, SHOT_SECONDS)]
        logo = BroadcastOverlay(
            render_emblem(0, 256), (lines * 3 // 2, lines // 20, lines // 8, lines // 8), 0, seconds
        )
        write_video(video, render_broadcast(standard, shots, [logo], FIRST_EVENING), standard.encoding)
        run, cpu_times = run_smallobjdb("ingest", store, video), min(_time_library_ingest(video) for _ in range(3))
        run_smallobjdb("compact", store)
        (info,) = collect_command_rows("info", store)
        results[f"{lines}i"] = {
            "footage_s": seconds,
            "times_real_time": round(seconds / cpu_times, 1),
            "channel_hour_s": round(cpu_times * HOUR / seconds),
            "channel_hour_bytes": round(info["bytes"] * HOUR / seconds),
            "channel_hour_pictures": round(info["pictures"] * HOUR / seconds),
            **run.to_metrics(),
        }
    return results


def _time_library_ingest(video: Path) -> float:
    """Without the start of a process, which is nothing beside a real recording."""
    with (
        tempfile.TemporaryDirectory(dir=video.parent) as temporary_directory,
        smallobjdb.open(temporary_directory, writable=True) as archive,
    ):
        start_time = time.perf_counter()
        archive.ingest(video)
        return time.perf_counter() - start_time


def measure_memory(directory: Path, _: argparse.Namespace) -> Row:
    """The day is the hour 24 times over, so its clock jumps back each hour as well."""
    hour = _write_slides(directory / "1.ts", HOUR)
    (directory / "24.ts").write_bytes(hour.read_bytes() * 24)
    results = {}
    for hours in 1, 24:
        run = run_smallobjdb("ingest", directory / f"{hours}.store", directory / f"{hours}.ts")
        results[f"{hours}_h"] = {
            "pictures": collect_command_rows("info", directory / f"{hours}.store")[0]["pictures"],
            **run.to_metrics(),
        }
    return results


def _write_slides(path: Path, seconds: int) -> Path:
    shots = ((start, render_landscape(start, 256, 144)) for start in range(0, seconds, SHOT_SECONDS))
    frames = ((start + second, view) for start, view in shots for second in range(SHOT_SECONDS))
    write_video(path, frames, Encoding(rate=Fraction(1), options={"preset": "veryfast"}))
    return path


PARTS: dict[str, Callable[[Path, argparse.Namespace], Row]] = {
    "insets": measure_insets,
    "speed": measure_speed,
    "memory": measure_memory,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    parser.add_argument("--lines", type=int, nargs="+", choices=sorted(STANDARDS), default=sorted(STANDARDS))
    parser.add_argument("--days", type=int, default=7, help="of the week; default 7")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part named {unknown.pop()}")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        run_smallobjdb(
            "ingest", directory / "warm.store", _write_slides(directory / "warm.ts", 120)
        )  # compiles the kernels
        print(json.dumps({part: PARTS[part](directory, options) for part in options.parts or PARTS}, indent=2))


if __name__ == "__main__":
    main()
