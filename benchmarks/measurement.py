"""Running a command for its time and memory, and scoring its rows. Linux only, for the memory."""

import json
import os
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class ProcessUsage:
    seconds: float
    core_seconds: float
    peak_mb: int
    """Peak RSS, including the store's mapped pages, which the kernel can evict."""
    private_mb: int
    """Peak anonymous RSS."""
    messages: str

    def to_metrics(self) -> dict[str, float]:
        return {name: round(value, 2) for name, value in vars(self).items() if name != "messages"}


def read_private_mb(process: int | str = "self") -> int:
    return _read_status_mb(process, "RssAnon")


def _read_status_mb(process: int | str, field: str) -> int:
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next((int(line.split()[1]) // 1024 for line in lines if line.startswith(field)), 0)


def measure_process(*command: object, output: Path | None = None) -> ProcessUsage:
    """Run a Python script or module, and return its resource usage. Raise if its exit status is not 0."""
    peaks, finished = [(0, 0)], threading.Event()

    def poll() -> None:
        while not finished.wait(_POLL_SECONDS):
            peaks.append((_read_status_mb(process.pid, "VmHWM"), read_private_mb(process.pid)))

    with (output or Path(os.devnull)).open("wb") as rows:
        start_time = time.perf_counter()
        process = subprocess.Popen([sys.executable, *map(str, command)], stdout=rows, stderr=subprocess.PIPE, text=True)
        poller = threading.Thread(target=poll)
        poller.start()
        assert process.stderr
        messages = process.stderr.read()
        finished.set()
        poller.join()
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start_time, os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise RuntimeError(f"{command} ended with {process.returncode}: {messages}")
    peak, private = map(max, zip(*peaks, strict=True))  # the child's own rusage counts this process's memory too
    return ProcessUsage(seconds, usage.ru_utime + usage.ru_stime, peak, private, messages)


def run_smallobjdb(*arguments: object, output: Path | None = None) -> ProcessUsage:
    return measure_process(
        "-m", "smallobjdb_cli", *arguments, *(["--format", "jsonl"] if output else []), output=output
    )


def run_scorer(scorer: Path | None, kind: str, directory: Path, rows: Path) -> dict[str, Any]:
    """What a scorer, called as `SCORER KIND SET ROWS`, prints as JSON."""
    if scorer is None:
        return {}
    return dict(json.loads(subprocess.check_output([sys.executable, scorer, kind, directory, rows])))


def print_metrics(**figures: object) -> None:
    print(json.dumps(figures), flush=True)


def set_cpu_affinity(process: int, cores: list[int]) -> None:
    for thread in psutil.Process(process).threads():
        os.sched_setaffinity(thread.id, cores)
