"""Migrate a curated store that an earlier release wrote, killing the migration at random, and compare the two.

    python -m scripts.migration_trials SET VIDEOS WORK --release PROGRAM [--scorer SCRIPT] [--kills 20]

SET has pictures/, queries.jsonl and truth.jsonl. PROGRAM is the earlier release's `smallobjdb`. It ingests the pictures
and the videos, mines, curates, and is told that the files have moved to a folder that does not exist. The folder WORK
keeps that store and its rows, so that a second run need not make them again. Prints lines of JSON.
"""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import subprocess
import time
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import xxhash

import smallobjdb
from benchmarks.commands import RANKING_OPTIONS
from benchmarks.measurement import print_metrics, run_scorer, run_smallobjdb
from smallobjdb.storage.directory import DATA_FILE, StoreDirectory

EVERY_OBJECT = "objects", "--kind", "all", "--hidden"
COMPARED: dict[str, tuple[tuple[str, ...], str]] = {
    "sources": (("list",), "path kind channel time recording start end pictures meta"),
    "objects": (EVERY_OBJECT, "object kind name hidden watched instances"),
    "instances": (("instances", "--kind", "all", "--each-picture"), "object picture path box start end"),
}
"""The listings that must survive, each with its command and the columns that must be the same."""


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_old_store(release: Path, directory: Path, videos: Path, work: Path) -> None:
    store = work / "old.store"

    def run(command: str, *arguments: object, keep: str = "last") -> list[dict[str, Any]]:
        with (work / f"old-{keep}.jsonl").open("wb") as rows:
            words = map(str, (release, command, store, *arguments, "--format", "jsonl"))
            subprocess.run(list(words), stdout=rows, check=True, env=os.environ | {"PYTHONPATH": ""})
        return read_rows(work / f"old-{keep}.jsonl")

    run("ingest", directory / "pictures")
    run("ingest", videos, "--channel", "north", "--time", "2026-03-02")
    run("mine")
    objects = run("objects")
    run("name", objects[0]["object"], "Première")
    run("name", objects[1]["object"], "merged")
    run("merge", objects[1]["object"], objects[2]["object"])
    run("hide", objects[3]["object"])
    run("watch", "--picture", objects[4]["picture"], "--box", ",".join(map(str, objects[4]["box"])), "--name", "stored")
    query = read_rows(directory / "queries.jsonl")[0]
    shutil.copy(directory / query["image"], work / "design.jpg")
    run("watch", work / "design.jpg", "--box", ",".join(map(str, query["box"])), "--name", "from a file")
    run("relocate", directory, "/deleted/set")
    run("relocate", videos, "/deleted/videos")
    for name, (command, _) in COMPARED.items():
        run(*command, keep=name)
    run("query", "--batch", directory / "queries.jsonl", *RANKING_OPTIONS, keep="query")


def _run_migration(store: Path, report: Connection) -> None:
    report.send("starting")
    with smallobjdb.open(store, writable=True, progress=lambda phase, done, total: report.send(phase)) as archive:
        archive.migrate()
    report.send("")


def migrate_until_timeout(store: Path, timeout: float | None) -> tuple[str, float]:
    """Migrate in a child process, killed after `timeout`. Return its last phase ("" if done) and duration."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["smallobjdb.api", "smallobjdb.maintenance.integrity"])
    receiver, report = context.Pipe(duplex=False)
    process = context.Process(target=_run_migration, args=(store, report))
    process.start()
    report.close()
    try:
        phase, start_time = receiver.recv(), time.monotonic()  # An EOFError means that the migration failed by itself.
        while phase and receiver.poll(timeout and max(0, start_time + timeout - time.monotonic())):
            phase = receiver.recv()
        return phase, time.monotonic() - start_time
    finally:
        process.kill()
        process.join()


def migrate_with_kills(old: Path, store: Path, *, kills: int, seed: int) -> dict[str, Any]:
    """Leaves a migrated copy at `store`. Until a migration switches over, the old data file must not change at all."""

    def start_again() -> None:
        shutil.rmtree(store, ignore_errors=True)
        shutil.copytree(old, store)

    def read_state(path: Path) -> tuple[str, int]:
        generation = StoreDirectory(path).get_current_generation()
        return generation.name, xxhash.xxh3_64_intdigest((generation / DATA_FILE).read_bytes())

    generator, before, phases, faults = random.Random(seed), read_state(old), Counter[str](), []
    start_again()
    seconds = migrate_until_timeout(store, None)[1]
    start_again()
    while phases.total() < kills:
        phase, elapsed = migrate_until_timeout(store, generator.uniform(0, seconds))
        phases.update([phase] if phase else [])
        if (now := read_state(store))[0] != before[0]:
            with smallobjdb.open(store) as archive:
                faults += [f"after a kill in {phase}: {fault.problem}" for fault in archive.check()]
            seconds = elapsed
            start_again()
        elif now != before:
            faults.append(f"a kill in {phase} changed the old generation")
    migrate_until_timeout(store, None)
    with smallobjdb.open(store) as archive:
        faults += [fault.problem for fault in archive.check()]
    if len(StoreDirectory(store).list_generations()) != 1:
        faults.append("an unfinished generation is left")
    return {"kills": phases.total(), "by_phase": dict(phases), "faults": faults}


def main(args: argparse.Namespace) -> None:
    directory, work = args.set.absolute(), args.work.absolute()
    old, store, rows = work / "old.store", work / "new.store", work / "new.jsonl"
    if not (work / "old-query.jsonl").exists():
        work.mkdir(parents=True, exist_ok=True)
        write_old_store(args.release, directory, args.videos.absolute(), work)
    if args.kills:
        print_metrics(phase="kills", **migrate_with_kills(old, store, kills=args.kills, seed=args.seed))
    else:
        shutil.rmtree(store, ignore_errors=True)
        shutil.copytree(old, store)
        print_metrics(phase="migration", **run_smallobjdb("migrate", store).to_metrics())
    sizes = {
        name: (StoreDirectory(path).get_current_generation() / DATA_FILE).stat().st_size
        for name, path in (("old", old), ("new", store))
    }
    print_metrics(phase="bytes", **sizes)
    for name, (command, columns) in COMPARED.items():
        run_smallobjdb(command[0], store, *command[1:], output=rows)
        before, after = (
            Counter(json.dumps([row[column] for column in columns.split()]) for row in read_rows(path))
            for path in (work / f"old-{name}.jsonl", rows)
        )
        print_metrics(phase=name, rows=before.total(), lost=(before - after).total(), new=(after - before).total())
    if args.scorer:
        run_smallobjdb("query", store, "--batch", directory / "queries.jsonl", *RANKING_OPTIONS, output=rows)
        for release, path in ("old", work / "old-query.jsonl"), ("new", rows):
            # The videos may really show a brand, and the set's truth would call those hits wrong.
            photos = work / "photos.jsonl"
            photos.write_text("".join(json.dumps(row) + "\n" for row in read_rows(path) if not row["recording"]))
            for rows_of, scored in ("all", path), ("photos", photos):
                print_metrics(
                    phase="query", release=release, rows=rows_of, **run_scorer(args.scorer, "search", directory, scored)
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for argument in ("set", "videos", "work"):
        parser.add_argument(argument, type=Path)
    parser.add_argument("--release", type=Path, required=True)
    parser.add_argument("--scorer", type=Path, help="called as `SCRIPT search SET ROWS`")
    parser.add_argument("--kills", type=int, default=20, help="with 0, the migration is timed instead")
    parser.add_argument("--seed", type=int, default=0)
    main(parser.parse_args())
