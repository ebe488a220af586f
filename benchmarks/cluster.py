"""Shards and workers, on a set with pictures/, queries.jsonl and truth.jsonl. Linux only.

    python -m benchmarks.cluster SET accuracy --scorer SCRIPT    three shards against one store
    python -m benchmarks.cluster SET speed                       two one-core workers against one
    python -m benchmarks.cluster SET traffic                     bytes sent for a picture and for a query
    python -m benchmarks.cluster VIDEOS sizing                   what 100 such channels need; a folder or a manifest

Prints lines of JSON. Give all but the first an otherwise idle machine.
"""

import argparse
import json
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

import smallobjdb
from benchmarks.commands import RANKING_OPTIONS
from benchmarks.measurement import print_metrics, run_scorer, run_smallobjdb, set_cpu_affinity
from scripts.loopback_cluster import LoopbackCluster
from smallobjdb.media.manifests import read_batch
from smallobjdb.shards.cluster import serialisation
from smallobjdb.shards.cluster.connection import SchedulerConnection

_WARM_PICTURES = 150  # enough to load every kernel that an ingest uses
_QUERIES, _ITEMISED_QUERIES = 30, 10
_IDLE_SECONDS = 5.0
_CHANNELS = 100


def create_sharded_archive(scratch_directory: Path, shards: int) -> Path:
    """Return the path of a single store if `shards` is 0, and of a shard file otherwise."""
    directory = Path(tempfile.mkdtemp(dir=scratch_directory))
    if not shards:
        return directory / "lone.store"
    (directory / "all.toml").write_text(f"shards = {json.dumps([f'{number}.store' for number in range(shards)])}")
    return directory / "all.toml"


def measure_accuracy(
    directory: Path, pictures: list[Path], scorer: Path | None, seeds: int, scratch_directory: Path
) -> None:
    rows = scratch_directory / "rows.jsonl"
    for shards in (0, 3):
        store = create_sharded_archive(scratch_directory, shards)
        run_smallobjdb("ingest", store, *pictures)
        run_smallobjdb("query", store, "--batch", directory / "queries.jsonl", *RANKING_OPTIONS, output=rows)
        print_metrics(phase="query", shards=shards or 1, **run_scorer(scorer, "search", directory, rows))
        for seed in range(seeds):
            copy = store.with_name(f"seed-{seed}")
            run_smallobjdb("backup", store, copy)
            run_smallobjdb("mine", copy, "--seed", seed)
            run_smallobjdb("instances", copy, output=rows)
            print_metrics(phase="mine", shards=shards or 1, seed=seed, **run_scorer(scorer, "mine", directory, rows))


def time_ingest(cluster: LoopbackCluster, store: Path, pictures: list[Path]) -> dict[str, float]:
    """The whole call, and its first phase: until the last picture is extracted."""
    phase_times: dict[str, float] = {}

    def record_phase(phase: str, done: float, total: float | None) -> None:
        phase_times[phase] = time.perf_counter()

    with smallobjdb.open(store, writable=True, scheduler=cluster.address, progress=record_phase) as archive:
        start_time = time.perf_counter()
        archive.ingest(pictures)
        return {"ingest": time.perf_counter() - start_time, "extraction": phase_times["ingest"] - start_time}


def measure_speedup(pictures: list[Path], scratch_directory: Path) -> None:
    """With only two cores, a client and scheduler that may use both have one to themselves beside one worker, and none
    beside two. So one worker is also timed with them confined to its core."""
    cores = sorted(os.sched_getaffinity(0))
    arrangements = {"one": (1, cores), "one_confined": (1, cores[:1]), "two": (2, cores)}
    seconds: dict[int, dict[str, dict[str, float]]] = {0: {}, 2: {}}
    with LoopbackCluster(scratch_directory) as cluster:
        for name, (workers, allowed) in arrangements.items():
            for process in (os.getpid(), cluster.scheduler.pid):
                set_cpu_affinity(process, allowed)
            cluster.start(*map(str, range(workers)), cores=cores)
            time_ingest(cluster, create_sharded_archive(scratch_directory, 2), pictures[:_WARM_PICTURES])
            time_ingest(cluster, create_sharded_archive(scratch_directory, 0), pictures[:_WARM_PICTURES])
            for shards, arrangement_times in seconds.items():
                arrangement_times[name] = time_ingest(
                    cluster, create_sharded_archive(scratch_directory, shards), pictures
                )
    for shards, arrangement_times in seconds.items():
        for phase in ("ingest", "extraction"):
            times = {name: round(phase_times[phase], 2) for name, phase_times in arrangement_times.items()}
            gains = {
                f"gain_over_{name}": round(arrangement_times[name][phase] / arrangement_times["two"][phase], 2)
                for name in list(arrangement_times)[:2]
            }
            print_metrics(phase=phase, shards=shards, pictures=len(pictures), cores=len(cores), seconds=times, **gains)


def count_loopback_bytes(work: Callable[[], object], idle_rate: float = 0.0) -> float:
    """Count the loopback traffic during `work`, headers included, minus the idle traffic."""
    before, start_time = psutil.net_io_counters(pernic=True)["lo"].bytes_sent, time.perf_counter()
    work()
    sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before
    return sent - idle_rate * (time.perf_counter() - start_time)


def count_bytes_by_function(work: Callable[[], object]) -> Counter[str]:
    """The bytes of each request to a worker and of its answer, by the function that was sent."""
    sizes, send = Counter[str](), SchedulerConnection.send

    def count_call(connection: SchedulerConnection, worker: Any, method: Any, token: Any, *arguments: Any) -> Any:
        name = getattr(arguments[0], "__name__", method.__name__)
        sizes[f"{name}, sent"] += len(serialisation.pack_message(arguments))
        answer = send(connection, worker, method, token, *arguments)
        answer.add_done_callback(lambda done: sizes.update({f"{name}, back": len(done.result())}))
        return answer

    with mock.patch.object(SchedulerConnection, "send", count_call):
        work()
    return sizes


def measure_traffic(
    directory: Path, pictures: list[Path], shards: int, cluster: LoopbackCluster, scratch_directory: Path
) -> None:
    queries = list(read_batch(directory / "queries.jsonl"))[:_QUERIES]
    with smallobjdb.open(
        create_sharded_archive(scratch_directory, shards), writable=True, scheduler=cluster.address
    ) as archive:
        idle_rate = count_loopback_bytes(lambda: time.sleep(_IDLE_SECONDS)) / _IDLE_SECONDS
        ingested = count_loopback_bytes(lambda: archive.ingest(pictures), idle_rate)

        def run_queries(lines: list[Any] = queries) -> None:
            for line in lines:
                archive.query(line.image, box=line.box)

        queried, parts = (
            count_loopback_bytes(run_queries, idle_rate),
            count_bytes_by_function(partial(run_queries, queries[:_ITEMISED_QUERIES])),
        )
        print_metrics(
            phase="traffic",
            shards=shards,
            file_bytes_a_picture=sum(path.stat().st_size for path in pictures) // len(pictures),
            features_a_picture=archive.info().features // len(pictures),
            bytes_a_picture=round(ingested / len(pictures)),
            bytes_a_query=round(queried / len(queries)) if shards else 0,
            by_function={name: size // _ITEMISED_QUERIES for name, size in parts.most_common(8)},
        )


def estimate_sizing(videos: Path, cluster: LoopbackCluster, scratch_directory: Path) -> None:
    """The costs of a second of footage over three shards. The first ingest only warms the workers."""
    workers = [process.pid for process in cluster.workers.values()]
    roles = {"client": [os.getpid()], "scheduler": [cluster.scheduler.pid], "workers": workers}
    inputs: dict[str, Any] = {"manifest": videos} if videos.suffix == ".csv" else {"paths": videos}

    def measure_cpu_seconds() -> dict[str, float]:
        return {role: sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids) for role, pids in roles.items()}

    for _ in range(2):
        with smallobjdb.open(
            create_sharded_archive(scratch_directory, 3), writable=True, scheduler=cluster.address
        ) as archive:
            before = measure_cpu_seconds()
            sent = count_loopback_bytes(partial(archive.ingest, **inputs))
            cpu_times = {role: seconds - before[role] for role, seconds in measure_cpu_seconds().items()}
            footage = sum((row.end or 0) - (row.start or 0) for row in archive.sources())
            info = archive.info()
    print_metrics(
        phase="sizing",
        channels=_CHANNELS,
        footage_seconds=round(footage),
        pictures_a_second=round(info.pictures / footage, 2),
        bytes_sent_a_picture=round(sent / info.pictures),
        cores={role: round(_CHANNELS * seconds / footage, 1) for role, seconds in cpu_times.items()},
        network_mbit_a_second=round(_CHANNELS * sent * 8 / footage / 1e6),
        disk_gb_a_day=round(_CHANNELS * 86_400 * info.bytes / footage / 1e9),
    )


def main(args: argparse.Namespace, scratch_directory: Path) -> None:
    directory = args.set.absolute()
    pictures = sorted(directory.glob("pictures/*"))[: args.pictures]
    if args.part == "accuracy":
        measure_accuracy(directory, pictures, args.scorer, args.seeds, scratch_directory)
    elif args.part == "speed":
        measure_speedup(pictures, scratch_directory)
    else:
        with LoopbackCluster(scratch_directory) as cluster:
            cluster.start("0", "1")
            if args.part == "sizing":
                estimate_sizing(directory, cluster, scratch_directory)
                return
            for shards in (0, 1, 3):
                measure_traffic(directory, pictures, shards, cluster, scratch_directory)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("set", type=Path)
    parser.add_argument("part", choices=["accuracy", "speed", "traffic", "sizing"])
    parser.add_argument("--scorer", type=Path, help="called as `SCRIPT search|mine SET ROWS`")
    parser.add_argument("--seeds", type=int, default=1, help="how many times to mine")
    parser.add_argument("--pictures", type=int, help="use only the first so many")
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(parser.parse_args(), Path(temporary_directory))
