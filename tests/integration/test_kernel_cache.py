"""The cache of compiled kernels, tested on a copy of the package with extra kernels."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import pytest

import smallobjdb
from smallobjdb import jit, kernel_digest

KERNEL = """
import numpy as np
from smallobjdb.constants import ANSWER
from smallobjdb.jit import kernel

@kernel
def answer():
    return int(np.full(3, ANSWER).max())

@kernel
def doubled():
    return np.full(1, 2 * answer())
"""
CALL = "from smallobjdb.kernels import answer; print(answer(), sum(answer._cache_hits.values()))"


@pytest.fixture
def package(tmp_path):
    source, skipped = Path(smallobjdb.__file__).parent, shutil.ignore_patterns("__pycache__")
    directory = shutil.copytree(source, tmp_path / "smallobjdb", ignore=skipped)
    (directory / "constants.py").write_text("ANSWER = 1")
    (directory / "kernels.py").write_text(KERNEL)
    return directory


def run_python(package, code=CALL, **environment):
    inherited = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
    inherited["HOME"] = str(package.parent)
    command = [sys.executable, "-B", "-c", code]
    return subprocess.run(command, cwd=package.parent, env=inherited | environment, capture_output=True, text=True)


def test_kernel_is_cached_until_referenced_constant_changes(package):
    assert [run_python(package).stdout.split() for _ in range(2)] == [["1", "0"], ["1", "1"]]
    (package / "constants.py").write_text("# A comment.\nANSWER = 1\nUNUSED = 5")
    (package / "kernels.py").write_text("# Every line moves.\n" + KERNEL)
    assert run_python(package).stdout.split() == ["1", "1"]
    (package / "constants.py").write_text("ANSWER = 2")
    assert run_python(package).stdout.split() == ["2", "0"]


DIGEST_SOURCE = '''
from typing import NamedTuple
import numpy as np
from numba import extending
from smallobjdb.jit import inline, kernel

TABLE = np.arange(3)
UNUSED = 1

class Pair(NamedTuple):
    left: int
    right: int

def lowered(value): ...

extending.overload(lowered)(lambda value: lambda value: value * 11)

@inline
def helper(value, step=7):
    """A docstring."""
    total = value + step + TABLE[1]
    return total

@kernel
def callee(pair):
    return helper(pair.left) + 13

@kernel
def entry(pair):
    return callee(pair)

@kernel
def extended(pair):
    return lowered(pair.left)
'''


@pytest.mark.parametrize(
    ("name", "old", "new", "is_changed"),
    [
        ("entry", "A docstring.", "Other\n    text.", False),
        ("entry", "total", "renamed", False),
        ("entry", "UNUSED = 1", "UNUSED = 2", False),
        ("entry", "+ 13", "+ 14", True),
        ("entry", "step=7", "step=8", True),
        ("entry", "arange(3)", "arange(1, 4)", True),
        ("entry", "left: int\n    right: int", "right: int\n    left: int", True),
        ("extended", "A docstring.", "Other\n    text.", False),
        ("extended", "* 11", "* 12", True),
    ],
)
def test_digest_changes_only_with_reachable_code(name, old, new, is_changed, tmp_path, monkeypatch):
    digests = []
    for index, source in enumerate([DIGEST_SOURCE, DIGEST_SOURCE.replace(old, new)]):
        (path := tmp_path / f"version{index}.py").write_text(source)
        spec = importlib.util.spec_from_file_location("digest_example", path)
        monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        kernel_digest._hash_module_syntax.cache_clear()
        digests.append(kernel_digest.compute_digest(getattr(module, name), numba.typeof(module.Pair(1, 2))))
    assert (digests[0] != digests[1]) == is_changed


def test_failed_write_after_upgrade_never_runs_stale_code(package):
    run_python(package)
    (package / "constants.py").write_text("ANSWER = 2")
    result = run_python(package, "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)); " + CALL)
    assert result.stdout.split() == ["2", "0"] and "NUMBA_CACHE_DIR" in result.stderr
    assert run_python(package).stdout.split() == ["2", "0"]


def test_empty_or_corrupt_entry_is_recompiled(package):
    run_python(package)
    [entry] = (package / "__pycache__" / "kernels").iterdir()
    content = entry.read_bytes()
    for corrupt_content in (b"", content[:500] + bytes([content[500] ^ 1]) + content[501:]):
        entry.write_bytes(corrupt_content)
        assert run_python(package).stdout.split() == ["1", "0"]
    assert run_python(package).stdout.split() == ["1", "1"]


@pytest.mark.parametrize("private_name", ["._reduce()", "._rebuild(", "_nrt_python", "._cache.load_overload"])
def test_changed_numba_private_api_falls_back_to_public_cache(package, private_name):
    source = (package / "jit.py").read_text()
    assert private_name in source
    (package / "jit.py").write_text(source.replace(private_name, private_name.replace("_", "_removed_", 1)))
    assert [run_python(package).stdout.split() for _ in range(3)][-1] == ["1", "1"]
    assert list(package.rglob("*.nbc"))


def test_least_recently_used_entries_are_evicted(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(jit, "_MAX_CACHE_BYTES", 2500)
    for timestamp, digest in enumerate("ab"):
        jit._write_entry(digest, bytes(1000))
        os.utime(tmp_path / "smallobjdb-kernels" / digest, (timestamp, timestamp))
    jit._read_entry("a")
    jit._write_entry("c", bytes(1000))
    assert [digest for digest in "abc" if jit._read_entry(digest)] == ["a", "c"]


def test_cached_kernels_run_without_the_compiler_and_can_be_compiled_into_others(package):
    run_python(package)
    compiler = "'numba.np.arraymath' in sys.modules"
    both = f"import sys; from smallobjdb.kernels import *; print(answer(), *doubled(), {compiler})"
    assert [run_python(package, both).stdout.split() for _ in range(2)] == [["1", "2", "True"], ["1", "2", "False"]]


def test_unwritable_cache_warning_names_numba_cache_dir(package, tmp_path):
    blocked = package / "__pycache__"
    blocked.write_text("A file at the directory's path blocks writes even for root.")
    result = run_python(package, HOME=str(blocked))
    assert result.stdout.split() == ["1", "0"]
    assert "NUMBA_CACHE_DIR" in result.stderr
    assert not run_python(package, HOME=str(blocked), NUMBA_CACHE_DIR=str(tmp_path / "kernels")).stderr
