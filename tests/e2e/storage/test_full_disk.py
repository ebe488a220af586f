"""A really full disk: a small tmpfs in a private mount namespace."""

import shutil
import subprocess
import sys
from contextlib import suppress

import pytest

import smallobjdb
from tests.support.cli import run_cli
from tests.support.pictures import render_photo
from tests.support.stores import PROJECT_ROOT


def fill_disk(directory):
    with suppress(OSError), (directory / "filler").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    assert shutil.disk_usage(directory).free == 0


def check_removal(directory):
    with smallobjdb.open(directory / "s", writable=True) as archive:
        for channel, seeds in ("old", range(40)), ("new", range(40, 44)):
            archive.ingest([(str(seed), render_photo(seed, logo=1)) for seed in seeds], channel=channel)
        archive.compact()
        pixel_bytes = archive.info().parts["pixels"]
        fill_disk(directory)
        assert len(archive.remove(channel="old")) == 40
        assert shutil.disk_usage(directory).free > pixel_bytes / 2
        assert archive.check() == []
        archive.ingest([("later", render_photo(50))])
        assert archive.query(render_photo(41, logo=1))[0].path == "41" and archive.check() == []


def check_repeated_removal(directory):
    with smallobjdb.open(directory / "s", writable=True) as archive:
        archive.ingest([(str(seed), render_photo(seed)) for seed in range(3)], channel="old", time="2026-03-02")
        archive.compact()
        fill_disk(directory)
        assert archive.remove(until="2026-01-01") == []
        fill_disk(directory)  # A recorder uses whatever space the first call released.
        assert len(archive.remove(channel="old")) == 3
        assert archive.check() == []


def check_missing_lock_file(directory):
    smallobjdb.open(directory / "s", writable=True).close()
    next(directory.rglob("lock.mdb")).unlink()
    fill_disk(directory)
    for _ in range(2):
        assert "lock.mdb needs" in run_cli("list", directory / "s", status=1).stderr
    (directory / "filler").unlink()
    run_cli("list", directory / "s")


@pytest.mark.parametrize("scenario", [check_removal, check_repeated_removal, check_missing_lock_file])
def test_full_disk(tmp_path, scenario):
    command = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=24m tmpfs "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*command, "true"]).returncode:
        pytest.skip("This system has no unprivileged mount namespaces.")
    script = f"import pathlib, sys, {__name__} as module; module.{scenario.__name__}(pathlib.Path(sys.argv[1]))"
    subprocess.run([*command, sys.executable, "-c", script, tmp_path], check=True, cwd=PROJECT_ROOT)
