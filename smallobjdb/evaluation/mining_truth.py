"""Ground truth for mining: the labelled instances, and their recall by mined objects."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from smallobjdb import boxes
from smallobjdb.boxes import Box
from smallobjdb.errors import Error
from smallobjdb.evaluation import TRUTH_FILE
from smallobjdb.evaluation.scene_sets import find_picture_ids
from smallobjdb.media.directory_walk import make_absolute
from smallobjdb.mining.priors import Prior, PriorInput
from smallobjdb.shards.view import View

MIN_MATCH_IOU = 0.1  # Low, so that a part of a logo matches. The true box must also contain the centre.
MIN_MATCHED_INSTANCES = 3  # Per label and object, unless the label has fewer instances.


@dataclass(frozen=True, eq=False)
class TrueInstance:
    label: str
    box: Box


class MiningTruth:
    def __init__(self, by_picture: dict[int, list[TrueInstance]]) -> None:
        self.by_picture = by_picture
        self.counts = Counter(instance.label for instances in by_picture.values() for instance in instances)

    def match_instance(self, picture: int, box: Box) -> TrueInstance | None:
        """Return the true instance that `box` matches, or None."""
        centre = np.array([boxes.compute_centre(box)])
        containing = (
            instance for instance in self.by_picture.get(picture, ()) if boxes.contains_points(instance.box, centre)[0]
        )
        best = max(containing, key=lambda instance: boxes.compute_iou(instance.box, box), default=None)
        return best if best and boxes.compute_iou(best.box, box) >= MIN_MATCH_IOU else None

    def compute_recall(self, objects: Iterable[Iterable[tuple[int, Box]]]) -> tuple[float, float]:
        """Return instance recall and object recall. Each label counts its best object in which it has a majority."""
        best_counts: Counter[str] = Counter()
        for regions in objects:
            matches = [self.match_instance(*region) for region in regions]
            label_counts = Counter(instance.label for instance in set(matches) if instance)
            for label, count in label_counts.items():
                has_majority = 2 * count > label_counts.total() + matches.count(None)
                if has_majority and count >= min(MIN_MATCHED_INSTANCES, self.counts[label]):
                    best_counts[label] = max(best_counts[label], count)
        return best_counts.total() / self.counts.total(), len(best_counts) / len(self.counts)

    def compute_feature_masks(self, context: PriorInput) -> NDArray[np.bool_]:
        """Return an (instances, features) mask of the features inside each true instance of a picture."""
        masks = [
            boxes.contains_points(instance.box, context.places) for instance in self.by_picture.get(context.picture, ())
        ]
        return np.array(masks, bool).reshape(len(masks), len(context))


class OraclePrior(Prior):
    """An upper bound: uniform sampling mass on the true instances only."""

    def __init__(self, truth: MiningTruth) -> None:
        self._truth = truth

    def prepare(self, view: View, pictures: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.intersect1d(pictures, list(self._truth.by_picture))

    def compute_scores(self, seen: PriorInput) -> NDArray[np.floating]:
        return np.any(self._truth.compute_feature_masks(seen), axis=0).astype(np.float64)

    def compute_window(self, seen: PriorInput, seed: int) -> Box:
        return self._truth.by_picture[seen.picture][int(self._truth.compute_feature_masks(seen)[:, seed].argmax())].box


def read_truth(view: View, directory: Path) -> MiningTruth:
    try:
        lines = (directory / TRUTH_FILE).read_text("utf-8-sig", "surrogateescape").split("\n")
    except OSError as error:
        raise Error(f"{directory / TRUTH_FILE} cannot be read: {error.strerror}.") from None
    rows = [_parse_truth_line(directory, number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if not rows:
        raise Error(f"{directory / TRUTH_FILE} holds no instances.")
    by_picture = defaultdict(list)
    for (path, instance), *ids_by_shard in zip(
        rows, *view.map_shards(find_picture_ids, [path for path, _ in rows]), strict=True
    ):
        if not any(ids_by_shard):
            raise Error(f"{path} holds an instance of the set but is not in the store; ingest it first.")
        by_picture[next(filter(None, ids_by_shard))[0]].append(instance)
    return MiningTruth(dict(by_picture))


def _parse_truth_line(directory: Path, line_number: int, line: str) -> tuple[Path, TrueInstance]:
    try:
        row = json.loads(line)
        x, y, width, height = map(float, row["box"])
        if width > 0 and height > 0 and math.isfinite(x + y + width + height):
            return make_absolute(directory / row["path"]), TrueInstance(str(row["label"]), (x, y, width, height))
    except ValueError, KeyError, TypeError:
        pass
    example = '{"path": "a.jpg", "label": "name", "box": [x, y, width, height]}'
    raise Error(f"{directory / TRUTH_FILE}, line {line_number}: expected {example} with a non-empty box.")
