"""Synthetic distractors: pictures' worth of features that are spread like real ones and show nothing that recurs.

A signature is a real one with some of its bits taken from one of its real neighbours, so the density of signatures
follows the real density at any size. Keypoints are real but shuffled, so no two pictures agree on a pose.
"""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smallobjdb import Archive
from smallobjdb.features.keypoint_format import SIGNATURE_BITS, Features
from smallobjdb.index.ivf.layout import ENTRY_WORDS
from smallobjdb.index.ivf.quantiser import train_quantiser
from smallobjdb.index.ivf.reader import NO_NEIGHBOUR, SignatureQuery, search_runs
from smallobjdb.index.ivf.writer import CELL_ENTRIES
from smallobjdb.ingest.tasks import PhotoResult
from smallobjdb.pixels.runs import Run
from smallobjdb.pixels.sift_features import load_run_features
from smallobjdb.shards.shard_set import ShardSet
from smallobjdb.shards.view import View
from smallobjdb.storage.pictures import ROW, Rows
from smallobjdb.threads import parallel_map

_NEIGHBOURS = 8
_DONORS = 4  # real pictures whose signatures are mixed into one distractor, so that it has subjects of its own


@dataclass(frozen=True)
class DistractorGenerator:
    features: Features
    mates: NDArray[np.uint64]
    """(n, _NEIGHBOURS, 4): the signatures nearest to each, from other pictures."""
    starts: NDArray[np.int64]
    rows: Rows
    previews: list[bytes]

    @staticmethod
    def from_view(view: View, pictures: NDArray[np.int64]) -> DistractorGenerator:
        """From the given photos of a store alone."""
        pictures = pictures[view.pictures[pictures]["features"] > 0]
        others, neighbours = np.setdiff1d(view.pictures.ids, pictures), []
        parts = [
            features[indexed]
            for features, indexed in parallel_map(partial(view.call_primary_shard, load_run_features), pictures)
        ]
        for picture, picture_features in zip(pictures.tolist(), parts, strict=True):
            excluded = np.append(others, picture)
            lookup = SignatureQuery(
                picture_features.signatures, _NEIGHBOURS, 2, SIGNATURE_BITS, exclude=excluded, with_signatures=True
            )
            matches, nearest = (
                search_runs(view, lookup),
                np.repeat(picture_features.signatures[:, None], _NEIGHBOURS, axis=1),
            )
            np.copyto(nearest[..., :ENTRY_WORDS], matches.signatures, where=matches.distance[..., None] < NO_NEIGHBOUR)
            neighbours.append(nearest)
        starts, previews = np.cumsum([0, *map(len, parts)]), [view.read_preview(picture) for picture in pictures]
        return DistractorGenerator(
            Features.concatenate(parts), np.concatenate(neighbours), starts, view.pictures[pictures], previews
        )

    def generate_picture(self, seed: int) -> Run:
        random = np.random.default_rng(seed)
        model = int(random.integers(len(self.rows)))
        keypoints = random.permutation(self.features.keypoints[self.starts[model] : self.starts[model + 1]])
        donors = np.searchsorted(self.starts, random.integers(len(self.features), size=_DONORS), side="right") - 1
        donor_ids = random.choice(donors, len(keypoints))
        parents = random.integers(self.starts[donor_ids], self.starts[donor_ids + 1])
        signatures, neighbours = (
            self.features.signatures.take(parents, axis=0),
            self.mates[parents, random.integers(_NEIGHBOURS, size=len(keypoints))],
        )
        eighth = np.bitwise_and.reduce(random.integers(0, 2**64, (3, len(keypoints), 4), np.uint64))
        row = np.zeros(1, ROW)
        for name in "width", "height", "zoom", "alive":
            row[name] = self.rows[model][name]
        row["features"] = row["stored"] = len(keypoints)
        # Bytes after a JPEG's end make it a new picture to the cache of decoded pixels, as a real distractor would be.
        preview = self.previews[model] + seed.to_bytes(4)
        return Run(
            0,
            row,
            Features(keypoints, signatures ^ ((signatures ^ neighbours) & eighth)),
            np.arange(len(keypoints)),
            [preview],
        )


class _SynthesisingShards(ShardSet):
    """Replaces only decoding and SIFT. The later stages of ingest run unchanged."""

    material: DistractorGenerator

    def map_tasks(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Generator[Any]:
        def synthesise(work: Any) -> PhotoResult | None:
            seed = None if work is None else int(work.content.view(np.uint32)[0, 0])
            return None if seed is None else PhotoResult([self.material.generate_picture(seed)], b"", None)

        return parallel_map(synthesise, items)


def add_distractors(store: Path, material: DistractorGenerator, seeds: range) -> None:
    shards = _SynthesisingShards(store)
    shards.material = material
    with Archive(shards, writable=True) as archive:
        archive.ingest((f"distractor {seed}", np.array([[seed]], np.uint32).view(np.uint8)) for seed in seeds)


def compare_distributions(material: DistractorGenerator, unseen: NDArray[np.uint64]) -> dict[str, Any]:
    """Real and synthetic sets of one size side by side: exact distances from unseen real signatures, and cell sizes."""
    real, random = material.features.signatures, np.random.default_rng(0)
    synthetic = np.concatenate(
        [material.generate_picture(seed).features.signatures for seed in range(len(material.rows) * 11 // 10)]
    )
    sample = real[random.choice(len(real), len(real) // 16)]
    centres, figures = train_quantiser(sample, len(real) // CELL_ENTRIES), {}
    for name, signatures in (("real", real), ("synthetic", synthetic[: len(real)])):
        columns = np.ascontiguousarray(signatures.T)

        def find_rank_distances(query: NDArray[np.uint64], columns: NDArray[np.uint64] = columns) -> NDArray[np.int64]:
            distances = np.bitwise_count(columns ^ query[:, None]).sum(axis=0, dtype=np.uint16)
            return np.searchsorted(np.cumsum(np.bincount(distances)), [1, 10, 100])

        sizes = np.bincount(centres.assign_cells(signatures), minlength=len(centres))
        figures[name] = {
            "mean_distance_at_rank_1_10_100": np.mean(list(parallel_map(find_rank_distances, unseen)), axis=0)
            .round(1)
            .tolist(),
            "cell_size_percentiles_10_50_90_99": np.percentile(sizes, [10, 50, 90, 99]).round().tolist(),
        }
    return figures
