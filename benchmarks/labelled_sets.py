"""The labelled sets that region search is fitted and measured on: their stores, their queries, and what is right."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import smallobjdb
from smallobjdb import boxes
from smallobjdb.boxes import Box
from smallobjdb.demos.synthetic import read_jsonl

Row = dict[str, Any]

MIN_CORRECT_IOU = 0.25
CHANNEL_LOGO = (58.0, 38.0, 128.0, 58.0)  # where the logo is in every frame of `channels`
OVERLAY_QUERIES = 12  # in a set that has labels for its channels' logos, and no queries


@dataclass(frozen=True)
class LabelledRegionQuery:
    image: Path
    box: Box | None
    label: object


@dataclass(frozen=True)
class LabelledSet:
    directory: Path
    truth: dict[str, list[tuple[object, Box]]]
    """The labels and boxes in each picture, by its file's name."""
    queries: list[LabelledRegionQuery]
    may_show: Callable[[object, str], bool]
    """Whether a picture may show a label in a place that has no box."""

    def prepare_store(self, work: Path) -> Path:
        """Return the path of the set's store in `work`, after ingesting it if it is missing."""
        path, manifest = work / f"{self.directory.name}.store", self.directory / "manifest.csv"
        if not path.exists():
            with smallobjdb.open(path, writable=True) as archive:
                archive.ingest(manifest=manifest) if manifest.exists() else archive.ingest(self.directory / "pictures")
        return path

    def judge_hit(self, label: object, name: str, box: Box) -> bool | None:
        """Whether a box in a picture is on the label. None where the labels do not say."""
        centre = np.array([boxes.compute_centre(box)])
        near = [
            (boxes.compute_iou(true, box), true_label)
            for true_label, true in self.truth.get(name, ())
            if boxes.contains_points(true, centre)[0]
        ]
        iou, under = max(near, key=lambda pair: pair[0], default=(0, None))
        if iou >= MIN_CORRECT_IOU:
            return under == label
        return None if self.may_show(label, name) else False


def read_set(directory: Path) -> LabelledSet:
    """A folder with `pictures/`, `truth.jsonl` and perhaps `queries.jsonl` and `manifest.csv`."""
    truth = defaultdict(list)
    for row in read_jsonl(directory / "truth.jsonl"):
        box = row["box"] if "box" in row else row.get("logo", CHANNEL_LOGO)
        if box:
            truth[Path(row["path"]).name].append((row.get("label", row.get("channel")), tuple(box)))
    if (directory / "queries.jsonl").exists():
        queries = [_parse_query(directory, row, truth) for row in read_jsonl(directory / "queries.jsonl")]
    else:
        names = sorted(truth)[1 :: len(truth) // OVERLAY_QUERIES]
        queries = [
            LabelledRegionQuery(directory / "pictures" / name, truth[name][0][1], truth[name][0][0]) for name in names
        ]
    # Boards are labelled only where they are legible, so a brand may be anywhere in a match that shows it.
    group = (lambda name: name.split("-")[0]) if directory.name == "boards" else (lambda name: name)
    labels_by_group = {(label, group(name)) for name, annotations in truth.items() for label, _ in annotations}
    if directory.name == "tv-frames":  # A frame has its channel's logo once.
        labels_by_group.clear()
    return LabelledSet(directory, dict(truth), queries, lambda label, name: (label, group(name)) in labels_by_group)


def sample_negative_queries(labelled_set: LabelledSet, count: int) -> list[LabelledRegionQuery]:
    """Random boxes, and some whole pictures, from the pictures of a set that have no label. Ask them of another set."""
    random, queries = np.random.default_rng(0), []
    empty = [
        path for path in sorted((labelled_set.directory / "pictures").iterdir()) if path.name not in labelled_set.truth
    ]
    for number in range(count):
        path = empty[random.integers(len(empty))]
        with Image.open(path) as image:
            size = np.minimum(random.uniform(35, 180, 2), image.size)
            box = (*(random.random(2) * (image.size - size)).tolist(), *size.tolist())
        queries.append(LabelledRegionQuery(path, box if number % 5 else None, None))
    return queries


def _parse_query(directory: Path, row: Row, truth: dict[str, list[tuple[object, Box]]]) -> LabelledRegionQuery:
    box = tuple(row["box"]) if "box" in row else None
    label = (
        row["label"]
        if "label" in row
        else next(true_label for true_label, true in truth[Path(row["image"]).name] if true == box)
    )
    return LabelledRegionQuery(directory / row["image"], box, label)
