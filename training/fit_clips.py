"""Fits the confidences of clip matches and of moments: python -m training.fit_clips VIDEOS WORK...

Each WORK is a spliced set as `benchmarks.clips` keeps it, and is made with a seed of its own if it is missing.
Moments are fitted on the videos themselves. Each model is printed as fitted on everything, with the calibration that it
has on each half when it is fitted on the other half.
"""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import cv2
import numpy as np
from sklearn.linear_model import LogisticRegression

import smallobjdb
from benchmarks.clips import group_by_clip, ingest_and_profile, prepare_spliced_set, sample_frames
from benchmarks.measurement import print_metrics
from datasets.spliced import Truth
from smallobjdb.index.clips import links, table
from smallobjdb.index.clips.alignment import SequenceComparison, SequenceQuery, align_seed
from smallobjdb.index.clips.matches import SequenceMatch
from smallobjdb.index.clips.seeds import vote_on_offsets
from smallobjdb.index.clips.sequences import FrameSequence
from smallobjdb.index.watermarks import PendingRange
from smallobjdb.media.keyframes import make_thumbnail
from smallobjdb.search.clips.clip import read_clip
from smallobjdb.search.scenes.moments import iter_nearest_moments
from smallobjdb.shards.view import View
from smallobjdb.storage.snapshot import Snapshot

_SEEDS, _MOMENTS = 50, 14  # for each clip, and for each frame
_FRAMES = 750
_MAX_SHOT_DISTANCE = 0.2  # Two moments of one video that are nearer than this are of one shot.
_WRONG_WEIGHT = 3  # A real archive holds many more near misses for each airing than this set does.
_MAX_ERROR, _MIN_WRONG_ERROR = 0.2, 1.0  # What misses by something between these is neither right nor wrong.
LogisticExample = tuple[int, bool, list[float]]
"""Its half of the data, whether it is right, and its evidence."""


def fit_logistic_model(name: str, examples: list[LogisticExample], wrong_weight: float = 1) -> None:
    """The first column of the evidence is a constant."""
    halves, correct, evidence = (np.array(column) for column in zip(*examples, strict=True))

    def model(mask: np.ndarray) -> LogisticRegression:
        return LogisticRegression(C=3, max_iter=1000, class_weight={False: wrong_weight, True: 1}).fit(
            evidence[mask, 1:], correct[mask]
        )

    whole, left_out = model(halves >= 0), np.empty(len(correct))
    for half in (0, 1):
        left_out[halves == half] = model(halves != half).predict_proba(evidence[halves == half, 1:])[:, 1]
    print_metrics(
        model=name,
        weights=np.append(whole.intercept_, whole.coef_).round(2).tolist(),
        right=int(correct.sum()),
        of=len(correct),
    )
    for low, high in itertools.pairwise((0, 0.1, 0.5, 0.9, 0.99, 1.01)):
        if (band := (low <= left_out) & (left_out < high)).any():
            print_metrics(
                stated=round(left_out[band].mean(), 3), right=round(correct[band].mean(), 3), count=int(band.sum())
            )


def _get_source_path(snapshot: Snapshot, picture: int) -> str:
    return snapshot.get_source(int(snapshot.rows.get_rows(picture)["source"])).path


def _map_to_clip_times(snapshot: Snapshot, truth: list[Truth], picture: int, time: float) -> list[tuple[str, float]]:
    """Which moment of which clip a moment of a recording may show. A cut-down has an offset for each part."""
    path = _get_source_path(snapshot, picture)
    during = [true for true in truth if path.endswith(true.path) and true.start - 0.3 <= time <= true.end + 0.3]
    return [
        (true.clip, time - at) for true in during for at in (true.start - true.clip_start, true.end - true.clip_end)
    ]


def _compute_time_error(actual: list[tuple[str, float]], expected: list[tuple[str, float]]) -> float:
    return min((abs(a - b) for clip, a in actual for other, b in expected if clip == other), default=np.inf)


def _label_matches(
    snapshot: Snapshot,
    truth: list[Truth],
    comparison: SequenceComparison,
    matches: list[SequenceMatch],
    clip: str | None = None,
) -> Iterator[LogisticExample]:
    """The query is either `clip` or stored footage. Nothing is known of a match between two pieces of filler."""
    clips = list(group_by_clip(truth))
    for match in matches:
        middle = float(np.mean(comparison.get_span(match)))
        actual, query_time = (
            _map_to_clip_times(snapshot, truth, int(comparison.stored.pictures[0]), middle),
            middle - match.offset,
        )
        expected = (
            [(clip, query_time)]
            if clip
            else _map_to_clip_times(snapshot, truth, int(comparison.query.footage.pictures[0]), query_time)
        )
        if (clip_times := expected + actual) and not _MAX_ERROR < (
            error := _compute_time_error(actual, expected)
        ) < _MIN_WRONG_ERROR:
            yield clips.index(clip_times[0][0]) % 2, error <= _MAX_ERROR, match.evidence


def _compare_around_seeds(
    snapshot: Snapshot, footage: FrameSequence
) -> Iterator[tuple[SequenceComparison, list[SequenceMatch]]]:
    """Compare around more seeds than a search does, to collect more hard negatives."""
    probes, query, visited = footage.make_probes(4), SequenceQuery(footage), set()
    hits = table.lookup_hashes(snapshot, probes.values, table.HashProbeOptions(3, 34))
    for seed in itertools.islice(vote_on_offsets(snapshot, footage, probes, hits, 0.2), _SEEDS):
        seed_key = seed.recording, seed.offset // 3, round(seed.viewport[2] - seed.viewport[0], 1)
        if seed_key not in visited:
            visited.add(seed_key)
            yield align_seed(snapshot, query, seed, seed.offset + footage.start - 3, seed.offset + footage.end + 3)


def collect_airing_examples(snapshot: Snapshot, work: Path, truth: list[Truth]) -> list[LogisticExample]:
    return [
        example
        for clip in group_by_clip(truth)
        for result in _compare_around_seeds(snapshot, read_clip(work / clip).footage)
        for example in _label_matches(snapshot, truth, *result, clip)
    ]


def collect_repeat_examples(view: View, truth: list[Truth]) -> list[LogisticExample]:
    """Every match that ingest judges while it links the store."""
    examples: list[LogisticExample] = []

    def noted(snapshot: Snapshot, *arguments: Any) -> tuple[SequenceComparison, list[SequenceMatch]]:
        result = align_seed(snapshot, *arguments)
        examples.extend(_label_matches(snapshot, truth, *result))
        return result

    with mock.patch.object(links, "align_seed", noted):
        links.find_links(view, PendingRange(0, 0, len(view.pictures.ids), (0,)), 1)
    return examples


def collect_moment_examples(snapshot: Snapshot, videos: list[Path]) -> list[LogisticExample]:
    """From the unspliced videos. Another moment of the same shot is neither right nor wrong: it is one scene."""
    examples = []
    for path, seconds, rgb in sample_frames(videos, _FRAMES, seed=2):
        cells = make_thumbnail(np.asarray(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), np.uint8))
        for moment in itertools.islice(iter_nearest_moments(snapshot, cells, None), _MOMENTS):
            same = Path(_get_source_path(snapshot, min(moment.pictures))) == path
            error = abs(moment.time - seconds) if same else np.inf
            incorrect = not same or (error > 2 * _MIN_WRONG_ERROR and moment.distance > _MAX_SHOT_DISTANCE)
            if moment.is_between_samples and (incorrect or error < 2 * _MAX_ERROR):
                examples.append((int(seconds // 20 % 2), not incorrect, moment.evidence))
    return examples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", type=Path)
    parser.add_argument("works", type=Path, nargs="+", metavar="work")
    args, matches = parser.parse_args(), []
    for seed, work in enumerate(args.works):
        archive, truth = prepare_spliced_set(args.videos, work, seed)
        with archive, archive._shards.read() as view:
            matches += view.call_primary_shard(collect_airing_examples, work, truth) + collect_repeat_examples(
                view, truth
            )
    fit_logistic_model("matches.WEIGHTS", matches, _WRONG_WEIGHT)
    with smallobjdb.open(args.works[0] / "videos.store", writable=True) as archive:
        ingest_and_profile(archive, videos := args.videos.resolve())
        with archive._shards.read() as view:
            fit_logistic_model(
                "moments.WEIGHTS", view.call_primary_shard(collect_moment_examples, sorted(videos.iterdir()))
            )


if __name__ == "__main__":
    main()
