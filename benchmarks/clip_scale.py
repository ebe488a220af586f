"""Times `airings` against many hours of footage: python -m benchmarks.clip_scale VIDEOS WORK [--hours 1000]

It grows a copy of the spliced store of `benchmarks.clips`. Each distractor hash is that of a real look of the store,
with two more real signatures mixed in at 0.8 of its size, so the hashes crowd where real ones do. Distractors point to
real pictures at random, so their false seeds are read and aligned like any others. The MiniBOF lists are not grown:
`benchmarks.scenes` times those, and a clip makes at most eight searches of them.
"""

import argparse
import shutil
import time
from pathlib import Path

import numpy as np

import smallobjdb
from benchmarks.clips import group_by_clip, overlaps_truth, prepare_spliced_set
from benchmarks.measurement import print_metrics
from smallobjdb.index.clips import pages, table, writer
from smallobjdb.index.clips.signatures import compute_signatures, pack_hashes
from smallobjdb.index.clips.viewports import FULL_FRAME
from smallobjdb.storage.keyspace import unpack_key
from smallobjdb.storage.snapshot import Snapshot

_MIXED_IN = 0.8


def _read_real_entries(snapshot: Snapshot) -> tuple[np.ndarray, table.Entries]:
    stored_pages = (pages.read_page(snapshot, *unpack_key(name)) for name in snapshot.iter_keys(pages.SAMPLES_SPACE))
    values = np.concatenate(
        [compute_signatures(entry.spectra, FULL_FRAME)[:, :64] for page in stored_pages for entry in page.values()]
    )
    entries = np.concatenate(
        [table.read_entries(snapshot, segment) for segment in table.SPACES.read_manifest(snapshot).segments]
    )
    return values / (np.linalg.norm(values, axis=1, keepdims=True) + 1), entries


def _generate_distractors(
    values: np.ndarray, real: table.Entries, count: int, random: np.random.Generator
) -> table.Entries:
    entries = real.take(random.integers(len(real), size=count))
    for first in range(0, count, 1 << 14):
        a, b, c = values.take(random.integers(len(values), size=(3, min(1 << 14, count - first))), axis=0)
        entries["hash"][first : first + len(a)] = pack_hashes(a + np.float32(_MIXED_IN) * (b - c) > 0)
    return entries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--hours", type=float, default=1000)
    args, random = parser.parse_args(), np.random.default_rng(0)
    small, truth = prepare_spliced_set(args.videos, args.work, seed=1)
    with small, small._shards.read() as view:
        (values, real), rows = view.call_primary_shard(_read_real_entries), view.pictures[view.pictures.ids]
    count = int(len(real) * args.hours * 3600 / (rows["end"] - rows["start"]).sum())
    clip, clip_truth = next(
        (clip, clip_truth)
        for clip, clip_truth in group_by_clip(truth).items()
        if max(airing.clip_end for airing in clip_truth) == 30
    )
    grown = shutil.copytree(small.path, args.work / "grown.store")
    try:
        with smallobjdb.open(grown, writable=True) as archive:
            size = int(writer.POLICY.max_entries)
            with archive._shards.write_lock("benchmark"):
                for first in range(0, count, size):
                    entries = _generate_distractors(values, real, min(size, count - first), random)
                    archive._shards.commit(0, table.append_segment, entries, len(rows))
            for run in ("first", "warm", "warm"):
                wall, cpu = time.perf_counter(), time.process_time()
                airings = archive.airings(args.work / clip)
                wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
                correct = sum(any(overlaps_truth(row, true) for row in airings) for true in clip_truth)
                print_metrics(
                    run=run,
                    entries=count,
                    seconds=round(wall, 2),
                    cpu=round(cpu, 2),
                    rows=len(airings),
                    right=correct,
                    of=len(clip_truth),
                )
    finally:
        shutil.rmtree(grown)


if __name__ == "__main__":
    main()
