"""Measures `airings`, `repeats` and `similar` on a spliced set: python -m benchmarks.clips VIDEOS WORK [PART...]

The set is made in WORK from the folder VIDEOS, and ingested there, unless that has been done. The parts are `airings`,
`repeats`, `moments` and `signature`. The last runs FFmpeg's MPEG-7 filter, and needs `ffmpeg` on the path.
"""

import argparse
import contextlib
import json
import re
import resource
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import smallobjdb
from benchmarks.measurement import print_metrics
from datasets import spliced
from datasets.spliced import Truth
from smallobjdb.index.clips import table
from smallobjdb.index.clips.links import LINKS_SPACE, RepeatLinks
from smallobjdb.index.clips.pages import SAMPLES_SPACE
from smallobjdb.index.clips.samples import describe_samples
from smallobjdb.index.clips.writer import ClipHashes
from smallobjdb.ingest import tasks as describing
from smallobjdb.media.video import list_programmes
from smallobjdb.records import PictureLocation
from smallobjdb.storage.keyspace import Keyspace


def ingest_and_profile(archive: smallobjdb.Archive, directory: Path) -> None:
    """Ingest on one thread if the store is empty, and print the fraction of time and bytes that clips use."""
    if archive.info().pictures:
        return
    cpu_times: dict[str, float] = defaultdict(float)

    def measure_call(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        start_time = time.thread_time()
        result = function(*arguments, **keywords)
        cpu_times[function.__name__] += time.thread_time() - start_time
        return result

    smallobjdb.set_threads(1)
    with contextlib.ExitStack() as patches:
        for owner, name in (
            (describing, describe_samples.__name__),
            (ClipHashes, "add"),
            (ClipHashes, "merge"),
            (RepeatLinks, "update"),
        ):
            original = getattr(owner, name)
            patches.enter_context(
                mock.patch.object(owner, name, lambda *a, _f=original, **k: measure_call(_f, *a, **k))
            )
        start_time = time.process_time()
        archive.ingest([directory])
    total = time.process_time() - start_time
    smallobjdb.set_threads(None)
    with archive._shards.read() as view:
        size = view.call_primary_shard(_count_clip_bytes)
    print_metrics(
        ingested=directory.name,
        cpu_seconds=round(total, 1),
        **{name: round(seconds, 2) for name, seconds in cpu_times.items()},
    )
    print_metrics(
        clips_share_of_time=round(sum(cpu_times.values()) / total, 3),
        of_bytes=round(size / archive.info().bytes, 3),
        bytes=size,
    )


def _count_clip_bytes(keys: Keyspace) -> int:
    """As LMDB stores them, in whole pages of 4 kB."""
    spaces = SAMPLES_SPACE, table.PAGE_SPACE, table.DIRECTORY_SPACE, LINKS_SPACE
    return sum(-(-(len(keys.require_value(s, name)) + 24) // 4096) * 4096 for s in spaces for name in keys.iter_keys(s))


def prepare_spliced_set(videos: Path, work: Path, seed: int = 0) -> tuple[smallobjdb.Archive, list[Truth]]:
    if not (work / "truth.jsonl").exists():
        spliced.make(work, sorted(videos.iterdir()), seed=seed)
    archive = smallobjdb.open(work / "spliced.store", writable=True)
    ingest_and_profile(archive, work / "recordings")
    return archive, [Truth(**json.loads(line)) for line in (work / "truth.jsonl").read_text().splitlines()]


def group_by_clip(truth: list[Truth]) -> dict[str, list[Truth]]:
    return {
        clip: [airing for airing in truth if airing.clip == clip] for clip in sorted({airing.clip for airing in truth})
    }


def overlaps_truth(row: PictureLocation, true: Truth) -> bool:
    """Return whether the intervals overlap by more than half of the longer one."""
    assert row.start is not None and row.end is not None
    shared = min(row.end, true.end) - max(row.start, true.start)
    return row.path.endswith(true.path) and 2 * shared > max(row.end - row.start, true.end - true.start)


def compute_boundary_error(row: PictureLocation, true: Truth) -> float:
    assert row.start is not None and row.end is not None
    return max(abs(row.start - true.start), abs(row.end - true.end))


def read_cpu_seconds() -> float:
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure_airings(archive: smallobjdb.Archive, work: Path, truth: list[Truth]) -> None:
    errors: dict[str, list[float]] = defaultdict(list)
    archive.airings(work / truth[0].clip, end=2)
    incorrect, start_time = 0, read_cpu_seconds()
    for clip, clip_truth in group_by_clip(truth).items():
        rows = list(archive.airings(work / clip))
        for true in clip_truth:
            row = next((row for row in rows if overlaps_truth(row, true)), None)
            errors["inset" if true.edit == "inset" else "full frame"].append(
                compute_boundary_error(row, true) if row else np.inf
            )
            if not row or compute_boundary_error(row, true) > 0.5:
                print_metrics(missed=vars(true), row=row and (row.start, row.end))
        for row in (row for row in rows if not any(overlaps_truth(row, true) for true in clip_truth)):
            incorrect += 1
            print_metrics(wrong=clip, path=Path(row.path).name, start=row.start, end=row.end, confidence=row.confidence)
    for kind, kind_errors in errors.items():
        recall, exact = np.isfinite(kind_errors).mean(), np.mean(np.array(kind_errors) <= 0.5)
        print_metrics(
            airings=kind, count=len(kind_errors), found=round(recall, 3), within_half_a_second=round(exact, 3)
        )
    print_metrics(
        wrong_rows=incorrect, cpu_seconds_a_clip=round((read_cpu_seconds() - start_time) / len(group_by_clip(truth)), 3)
    )


def measure_repeats(archive: smallobjdb.Archive, truth: list[Truth]) -> None:
    rows, whole = archive.repeats(), defaultdict(list)
    for clip, clip_truth in group_by_clip(truth).items():
        ids = [
            next(
                (row.repeat for row in rows if overlaps_truth(row, true) and compute_boundary_error(row, true) <= 1),
                None,
            )
            for true in clip_truth
        ]
        for kind, expected in (
            ("all airings", clip_truth),
            ("all but insets", [true for true in clip_truth if true.edit != "inset"]),
        ):
            repeat_ids = {number for number, true in zip(ids, clip_truth, strict=True) if true in expected}
            pure = all(
                any(overlaps_truth(row, true) for true in clip_truth) for row in rows if row.repeat in repeat_ids
            )
            whole[kind].append(len(repeat_ids) == 1 and None not in repeat_ids and pure)
        if not whole["all airings"][-1]:
            print_metrics(
                broken=clip, repeats=[(true.edit, number) for number, true in zip(ids, clip_truth, strict=True)]
            )
    unmatched_rows = [row for row in rows if not any(overlaps_truth(row, true) for true in truth)]
    print_metrics(
        one_repeat_with={kind: round(np.mean(outcomes), 3) for kind, outcomes in whole.items()},
        other_rows=len(unmatched_rows),
    )


def sample_frames(videos: Sequence[Path], count: int, seed: int) -> list[tuple[Path, float, np.ndarray]]:
    """Sample frames uniformly, including ones that ingest skips. Timestamps use the store's time base."""
    random, frames = np.random.default_rng(seed), []
    for path, indexes in zip(videos, np.array_split(range(count), len(videos)), strict=True):
        timestamps = sorted(random.uniform(0, spliced.get_usable_seconds(path), len(indexes)))
        for seconds, frame in spliced.iter_timed_frames(path):
            while timestamps and timestamps[0] <= seconds:
                frames.append((path, seconds + list_programmes(path)[0].start, frame.to_ndarray(format="rgb24")))
                del timestamps[0]
    return frames


def measure_moments(videos: Path, work: Path, seed: int) -> None:
    """Measure `similar` on the unspliced videos, in a separate store."""
    with smallobjdb.open(work / "videos.store", writable=True) as archive:
        ingest_and_profile(archive, videos)
        misses = []
        for path, seconds, rgb in sample_frames(sorted(videos.iterdir()), 200, seed):
            spans = [(row.start or 0, row.end or 0) for row in archive.similar(rgb) if Path(row.path) == path]
            misses.append(min((max(start - seconds, seconds - end, 0) for start, end in spans), default=np.inf))
            if misses[-1] > 0.05:
                print_metrics(missed=path.name, at=round(seconds, 2), by=round(misses[-1], 2))
    print_metrics(moments=len(misses), **{f"within_{s}_s": np.mean(np.array(misses) <= s) for s in (0.05, 0.25, 0.5)})


def measure_signature(work: Path, truth: list[Truth], pairs: int, timeout: float) -> None:
    """The filter compares two videos at a time and reports one match, so it gets each recording that holds the clip.

    It counts as right if that match lies anywhere on an airing. `pairs` of clip and recording are drawn at random.
    """
    all_pairs = sorted({(airing.clip, airing.path) for airing in truth})
    match_count = count = timeout_count = 0
    start_time = read_cpu_seconds()
    for index in np.random.default_rng(0).permutation(len(all_pairs))[:pairs]:
        clip, path = all_pairs[index]
        pair_truth = [airing for airing in truth if (airing.clip, airing.path) == (clip, path)]
        command = ["ffmpeg", "-nostdin", "-threads", "1", "-i", str(work / path), "-i", str(work / clip)]
        command += ["-filter_complex", "signature=nb_inputs=2:detectmode=full", "-an", "-f", "null", "-"]
        limited = ["prlimit", f"--cpu={int(timeout)}", *command]
        done = subprocess.run(limited, capture_output=True, text=True, check=False)
        times = [float(match) for match in re.findall(r"matching of video 0 at ([\d.]+)", done.stderr)]
        match_count += any(true.start - 0.5 <= at <= true.end + 0.5 for true in pair_truth for at in times)
        count, timeout_count = count + len(pair_truth), timeout_count + (done.returncode != 0)
    seconds_per_pair = (read_cpu_seconds() - start_time) / min(pairs, len(all_pairs))
    recordings = len({airing.path for airing in truth})
    print_metrics(
        signature_pairs=min(pairs, len(all_pairs)), airings=count, found=match_count, stopped_at_the_limit=timeout_count
    )
    print_metrics(
        signature_cpu_seconds_a_pair=round(seconds_per_pair, 2),
        for_a_clip_against_every_recording=round(seconds_per_pair * recordings, 1),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("parts", nargs="*", default=["airings", "repeats", "moments", "signature"])
    parser.add_argument("--seed", type=int, default=1, help="of the set; the weights were fitted on seed 0")
    parser.add_argument("--pairs", type=int, default=12, help="how many comparisons FFmpeg makes")
    parser.add_argument("--timeout", type=float, default=20, help="CPU-seconds for each of those")
    args = parser.parse_args()
    archive, truth = prepare_spliced_set(args.videos, args.work, args.seed)
    with archive:
        if "airings" in args.parts:
            measure_airings(archive, args.work, truth)
        if "repeats" in args.parts:
            measure_repeats(archive, truth)
    if "moments" in args.parts:
        measure_moments(args.videos.resolve(), args.work, args.seed)
    if "signature" in args.parts:
        measure_signature(args.work, truth, args.pairs, args.timeout)


if __name__ == "__main__":
    main()
