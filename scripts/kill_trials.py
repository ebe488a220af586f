"""Kill `ingest`, `remove`, `compact`, `backup --update` and `migrate` at random times, and check the store.

python -m scripts.kill_trials [--kills 100] [--seed 0]

A fifth of the kills hit the migration of the format-1 fixture.
"""

import argparse
import json
import multiprocessing
import random
import shutil
import tempfile
import time
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from PIL import Image

import smallobjdb
from datasets.broadcast import Encoding, write_video
from scripts.migration_trials import migrate_with_kills
from smallobjdb.demos.synthetic import render_landscape

OPERATIONS = ("ingest", "backup", "remove", "backup", "ingest", "compact")
PHOTO_COUNT, SHOT_COUNT = 24, 12
FORMAT_1_FIXTURE = Path(__file__).parents[1] / "tests/stores/format-1.zip"

type SourceRows = list[tuple[str, int, float | None]]


def write_inputs(directory: Path) -> None:
    for seed in range(PHOTO_COUNT):
        path = directory / ("early" if seed % 2 else "late") / f"{seed}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(render_landscape(seed, 320, 240)).save(path)
    shots = [render_landscape(PHOTO_COUNT + seed, 320, 240) for seed in range(SHOT_COUNT)]
    frames = ((index / 5, shots[index // 10]) for index in range(10 * SHOT_COUNT))
    write_video(directory / "film.mp4", frames, Encoding(options={"preset": "ultrafast"}))


def run_operation(operation: str, store: Path, inputs: Path, sender: Connection) -> None:
    """Run in a child process, with commits so small and frequent that most kills hit or separate them."""
    from smallobjdb.index.ivf import writer as ivf_writer
    from smallobjdb.ingest import pipeline, steps, tasks
    from smallobjdb.maintenance import removal

    pipeline.COMMIT_BYTES, tasks.MAX_RUN_LENGTH, steps.MAX_SHORT_VIDEO_BYTES = 1, 2, 0
    ivf_writer.BATCH_ENTRIES, removal._COMMIT_PICTURES = 2000, 2
    if operation == "ingest":  # Load the kernels before the timeout starts.
        with tempfile.TemporaryDirectory() as directory, smallobjdb.open(directory, writable=True) as archive:
            archive.ingest([inputs / "early" / "1.jpg", inputs / "late" / "0.jpg"])
    with smallobjdb.open(store, writable=True) as archive:
        sender.send(time.monotonic())
        match operation:
            case "ingest":
                archive.ingest(inputs, force=True)
            case "remove":
                archive.remove([inputs / "early", inputs / "film.mp4"])
            case "backup":
                archive.backup(store.with_suffix(".backup"), update=True)
            case "compact":
                archive.compact()
        sender.send(time.monotonic())


def run_until_timeout(operation: str, store: Path, inputs: Path, timeout: float | None) -> float | None:
    """Return the operation's duration, or None if it was killed after `timeout` seconds."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["smallobjdb.ingest.pipeline", "smallobjdb.api"])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=run_operation, args=(operation, store, inputs, sender))
    process.start()
    sender.close()
    try:
        start_time = receiver.recv()  # An EOFError here or below means that the operation raised.
        return receiver.recv() - start_time if receiver.poll(timeout) else None
    finally:
        process.kill()
        process.join()


def list_sources(store: Path) -> SourceRows:
    with smallobjdb.open(store) as archive:
        return sorted((row.path, row.pictures, row.end) for row in archive.sources())


def check_store(store: Path, operation: str) -> list[str]:
    with smallobjdb.open(store) as archive:
        return [f"{store.name} after {operation}: {fault.part}: {fault.problem}" for fault in archive.check()]


def run_trials(directory: Path, *, kills: int, seed: int) -> dict[str, Any]:
    inputs, store, generator = directory / "inputs", directory / "killed.store", random.Random(seed)
    clean_store, backup = directory / "clean.store", store.with_suffix(".backup")
    write_inputs(inputs)
    durations = {
        "ingest": run_until_timeout("ingest", clean_store, inputs, None) or 1.0,
        "backup": run_until_timeout("backup", store, inputs, None) or 0.1,
        "remove": 0.2,
        "compact": 0.1,
    }
    kill_counts: Counter[str] = Counter()
    faults, trial_count = [], 0
    while kill_counts.total() < kills:
        operation, trial_count = OPERATIONS[trial_count % len(OPERATIONS)], trial_count + 1
        previous_backup = list_sources(backup)
        elapsed = run_until_timeout(operation, store, inputs, generator.uniform(0, durations[operation]))
        if elapsed is None:
            kill_counts[operation] += 1
            durations[operation] *= 1.1
        else:
            durations[operation] = (durations[operation] + elapsed) / 2.5
        faults += check_store(store, operation)
        if operation == "backup":
            faults += check_store(backup, operation)
            actual = list_sources(backup)
            if actual != list_sources(store) and (elapsed is not None or actual != previous_backup):
                faults.append(f"the backup has unexpected sources after trial {trial_count}")
    run_until_timeout("ingest", store, inputs, None)
    run_until_timeout("backup", store, inputs, None)
    for path in store, backup:
        if list_sources(path) != list_sources(clean_store):
            faults.append(f"{path.name} differs from a store that was never killed")
    return {"kills": kill_counts.total(), "by_operation": dict(kill_counts), "faults": faults}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, migration_kills = Path(temporary_directory), args.kills // 5
        result = run_trials(directory, kills=args.kills - migration_kills, seed=args.seed)
        shutil.unpack_archive(FORMAT_1_FIXTURE, directory)
        old_store, new_store = directory / "old.store", directory / "migrated.store"
        migration = migrate_with_kills(old_store, new_store, kills=migration_kills, seed=args.seed)
    result["kills"] += migration["kills"]
    result["by_operation"]["migrate"] = migration["kills"]
    result["faults"] += migration["faults"]
    print(json.dumps(result))


if __name__ == "__main__":
    main()
