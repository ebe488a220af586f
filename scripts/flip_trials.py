"""Flip one bit of a store at a time, and then run `list`, `query`, `backup` and `compact` on it.

    python -m scripts.flip_trials [--flips 200] [--seed 0]

Each command must give the right answer or a plain error. Most flips are aimed at the B-tree's structure, where
checksums do not reach. The file keeps its size and modified time, as it does when a disk decays.
"""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import smallobjdb
from smallobjdb.demos.synthetic import render_landscape
from smallobjdb.storage import environment
from smallobjdb.storage.directory import DATA_FILE, StoreDirectory
from smallobjdb.storage.store import Store

PHOTOS = 30
_MAX_SECONDS = 120  # A trial that takes longer is taken to hang.


def find_live_offsets(store: Path) -> dict[str, list[int]]:
    """The offsets of the data file's live bytes, by what they hold."""
    generation, offsets_by_kind = StoreDirectory(store).get_current_generation(), defaultdict[str, list[int]](list)
    data = (generation / DATA_FILE).read_bytes()
    with (
        environment.open_environment(generation) as opened,
        environment.begin_transaction(generation, opened) as (_, tree),
    ):
        size = tree.meta.free.page_size
        offsets_by_kind["commit header"] = [*range(152), *range(size, size + 152)]
        for root in tree.meta.free, tree.meta.main:
            for page in tree.walk_pages(root):
                start = page.number * size
                offsets_by_kind["page header"] += range(start, start + 16)
                offsets_by_kind["node pointer"] += range(start + 16, start + 16 + 2 * len(page.keys))
                for index, key in enumerate(page.keys):
                    node = start + int.from_bytes(data[start + 16 + 2 * index : start + 18 + 2 * index], "little")
                    offsets_by_kind["branch node" if page.children else "leaf node"] += range(node, node + 8)
                    end = node + 8 + (len(key) if index or page.values else 0)
                    offsets_by_kind["branch key" if page.children else "key"] += range(node + 8, end)
                    kind = "value" if root is tree.meta.main else "free list"
                    if page.values and isinstance(value := page.values[index], bytes):
                        offsets_by_kind[kind] += range(end, end + len(value))
                    elif page.values and isinstance(value, tuple):
                        offsets_by_kind["overflow pointer"] += range(end, end + 8)
                        offsets_by_kind["overflow header"] += range(value[0] * size, value[0] * size + 16)
                        offsets_by_kind[kind] += range(value[0] * size + 16, value[0] * size + 16 + value[1], 97)
    return {kind: offsets for kind, offsets in offsets_by_kind.items() if offsets}


def copy_with_flipped_bit(clean: Path, copy: Path, offset: int, bit: int) -> None:
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(clean, copy)
    data = StoreDirectory(copy).get_current_generation() / DATA_FILE
    status = data.stat()
    with data.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1 << bit]))
    os.utime(data, ns=(status.st_atime_ns, status.st_mtime_ns))


def read_all_values(store: Path) -> dict[bytes, bytes]:
    with Store(store).read_raw() as keys:
        return {name: bytes(value or b"") for name, value in keys.iter_entries(())}


def build_commands(store: Path) -> dict[str, Callable[[], Any]]:
    """Return commands whose results are equal for all intact copies of a store."""

    def list_rows() -> Any:
        with smallobjdb.open(store) as archive:
            return [row.as_row() for row in archive.list() + archive.list(where={"desk": "1"})]

    def query() -> Any:
        with smallobjdb.open(store) as archive:
            return [hit.as_row() for hit in archive.query(render_landscape(3, 160, 120), expand=False)]

    def backup() -> Any:
        shutil.rmtree(target := store.with_name("backup"), ignore_errors=True)
        with smallobjdb.open(store) as archive:
            archive.backup(target)
        return read_all_values(target)

    def compact() -> Any:
        with smallobjdb.open(store, writable=True) as archive:
            archive.compact()
        return read_all_values(store)

    return {"list": list_rows, "query": query, "backup": backup, "compact": compact}


def make_store(store: Path) -> None:
    """Several commits and a removal leave it with free pages that hold older copies of live ones."""
    with smallobjdb.open(store, writable=True) as archive:
        for desk in range(3):
            photos = [(f"photo {seed}", render_landscape(seed, 160, 120)) for seed in range(desk, PHOTOS, 3)]
            archive.ingest(photos, meta={"desk": str(desk)})
        archive.remove("photo 7")


def _run_flips(clean: Path, flips: list[tuple[str, int, int]], report: Connection) -> None:
    """Run in a child process, which may crash. Send each command's outcome after each flip."""
    store = clean.with_name("flipped.store")
    shutil.rmtree(store, ignore_errors=True)
    shutil.copytree(clean, store)
    expected = {name: command() for name, command in build_commands(store).items()}
    for _, offset, bit in flips:
        copy_with_flipped_bit(clean, store, offset, bit)
        outcomes, generation = {}, StoreDirectory(store).get_current_generation()
        for name, command in build_commands(store).items():
            try:
                outcomes[name] = "right" if command() == expected[name] else "wrong answer"
            except smallobjdb.Error:
                outcomes[name] = "refused" if (generation / DATA_FILE).exists() else "lost the original"
            except Exception as error:
                outcomes[name] = repr(error)
        report.send(outcomes)


def run_trials(directory: Path, *, flips: int, seed: int) -> dict[str, Any]:
    clean, generator = directory / "clean.store", random.Random(seed)
    make_store(clean)
    kinds = list(find_live_offsets(clean).items())
    pending = [(kind, generator.choice(offsets), generator.randrange(8)) for kind, offsets in (kinds * flips)[:flips]]
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    faults, context = [], multiprocessing.get_context("spawn")
    while pending:
        receiver, report = context.Pipe(duplex=False)
        process = context.Process(target=_run_flips, args=(clean, pending, report))
        process.start()
        report.close()
        outcomes: dict[str, str] = {}
        while pending and "process" not in outcomes:
            try:
                outcomes = receiver.recv() if receiver.poll(_MAX_SECONDS) else {"process": "hung"}
            except EOFError:
                outcomes = {"process": "crashed"}
            flip = pending.pop(0)
            for name, outcome in outcomes.items():
                counts[name][outcome] += 1
                if outcome not in ("right", "refused"):
                    faults.append(f"{name}: {outcome}, after the flip {flip}")
        process.kill()
        process.join()
    return {"flips": flips, "outcomes": counts, "faults": faults}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--flips", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        print(json.dumps(run_trials(Path(temporary_directory), flips=args.flips, seed=args.seed)))
