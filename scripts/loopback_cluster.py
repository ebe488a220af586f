"""A Dask scheduler and worker processes on 127.0.0.1, started with Dask's own commands."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from distributed import Client

_START_SECONDS = 120.0
_PROJECT = Path(__file__).parents[1]  # workers start here, so that they can import the functions that tests send


def wait_until(condition: Callable[[], object], timeout: float = _START_SECONDS) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} was still false after {timeout} seconds")
        time.sleep(0.05)


class LoopbackCluster:
    """Dask's settings reach its processes through the environment. Their logs are left in `folder`."""

    def __init__(self, log_directory: Path, protocol: str = "tcp") -> None:
        self._log_directory, self._protocol = log_directory, protocol
        self.workers: dict[str, subprocess.Popen[bytes]] = {}
        record = log_directory / "scheduler.json"
        self.scheduler = self._start("scheduler", ["scheduler", "--port", "0", "--scheduler-file", str(record)])
        try:
            wait_until(lambda: record.exists() and record.read_text().rstrip().endswith("}"))
            self.address: str = json.loads(record.read_text())["address"]
            self.client = Client(self.address, set_as_default=False)
        except BaseException:
            self.scheduler.kill()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.client.close()
        for process in [*self.workers.values(), self.scheduler]:
            process.kill()
            process.wait()

    def list_worker_names(self) -> set[str]:
        return {str(worker["name"]) for worker in self.client.scheduler_info(-1)["workers"].values()}

    def start(self, *names: str, cores: Sequence[int] = ()) -> None:
        """Start those of these workers that are not running, with one thread each, and each on its core if given."""
        options = [
            "--nthreads",
            "1",
            "--no-nanny",
            "--memory-limit",
            "0",
            "--local-directory",
            str(self._log_directory),
        ]
        options += ["--death-timeout", str(_START_SECONDS)]  # A worker whose scheduler has gone does not wait for ever.
        for index, name in enumerate(names):
            if name not in self.workers:
                self.workers[name] = self._start(name, ["worker", self.address, "--name", name, *options])
                if cores:
                    os.sched_setaffinity(self.workers[name].pid, {cores[index]})
        wait_until(lambda: self.list_worker_names() >= set(names))

    def kill(self, name: str) -> None:
        process = self.workers.pop(name)
        process.kill()
        process.wait()
        wait_until(lambda: name not in self.list_worker_names())

    def _start(self, name: str, arguments: list[str]) -> subprocess.Popen[bytes]:
        # Even with no dashboard Dask serves a few pages, on every interface unless it is told which.
        local = ["--protocol", self._protocol, "--host", "127.0.0.1", "--no-dashboard"]
        command = [sys.executable, "-m", "dask", *arguments, *local, "--dashboard-address", "127.0.0.1:0"]
        with (self._log_directory / f"{name}.log").open("ab") as log:
            environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # as a nanny would
            return subprocess.Popen(command, stdout=log, stderr=log, env=environment, cwd=_PROJECT)
