"""Labelled examples for mining's scorers: what the miner measures in a store, beside what a set's truth says of it."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray

from smallobjdb import boxes
from smallobjdb.boxes import Box
from smallobjdb.catalog.instances import Instances, compute_overlap_mask, concatenate_instances
from smallobjdb.catalog.listing import LISTED_KINDS
from smallobjdb.demos.synthetic import read_jsonl
from smallobjdb.evaluation.mining_runs import UnminedView
from smallobjdb.mining import box_regression, kinds, membership, merging
from smallobjdb.mining.comparison import ExemplarComparison
from smallobjdb.mining.hypotheses import (
    EXEMPLARS,
    ObjectHypothesis,
    change_reference_frame,
    compute_overlaps,
    make_box_mapping,
    map_boxes,
    project_boxes,
    sample_instances,
    suppress_duplicates,
)
from smallobjdb.mining.miner import Miner, MiningOptions
from smallobjdb.mining.priors import LinkPrior
from smallobjdb.mining.stack import AlignedStack
from smallobjdb.shards.view import View
from smallobjdb.storage.snapshot import Snapshot

STACKS_PER_OBJECT = 14
DECOYS = 60  # of each sort, for a thing


class MiningExample(NamedTuple):
    group: str
    """What is left out together in validation."""
    evidence: NDArray[Any]
    targets: NDArray[Any]
    """One for each row of evidence."""


@dataclass(frozen=True)
class LabelledBox:
    kind: str
    """`thing`, `text`, or anything else for scenery and people."""
    label: str | None
    box: Box


def _get_file_name(snapshot: Snapshot, picture: int) -> str:
    """For a frame of a video, with the second at which it starts."""
    row = snapshot.pictures[picture]
    source = snapshot.get_source(int(row["source"]))
    return Path(os.fsdecode(source.path)).name + (f"@{row['start']:.1f}" if source.kind == "video" else "")


class TrainingTruth:
    """What is marked in each picture of a store. In a `complete` set, nothing that is unmarked is a thing."""

    def __init__(self, view: View, directory: Path, *, complete: bool, labels: Path | None = None) -> None:
        self.complete, by_name, spans = complete, defaultdict[str, list[LabelledBox]](list), defaultdict(list)
        for row in read_jsonl(directory / "truth.jsonl") if (directory / "truth.jsonl").exists() else []:
            marks = by_name[Path(row["path"]).name]
            if "start" in row:  # a span of a video
                spans[Path(row["path"]).name].append(row)
            elif "box" in row:
                marks.append(LabelledBox(row.get("kind", "thing"), row.get("label"), tuple(row["box"])))
            if row.get("logo"):
                marks.append(LabelledBox("thing", row["channel"], tuple(row["logo"])))
            if "lines" in row:  # the lines in the top left corner are the channel's logo
                corner = [line for line in row["lines"] if line[0] + line[2] < 240 and line[1] + line[3] < 110]
                marks += [LabelledBox("text", None, tuple(line)) for line in row["lines"] if line not in corner]
                if len(corner) == 2:
                    low = np.min(corner, axis=0)[:2]
                    high = np.max([(x + width, y + height) for x, y, width, height in corner], axis=0)
                    marks.append(LabelledBox("thing", row["channel"], (*low, *(high - low))))
        self.set, self.nearly_complete = directory.name, complete or directory.name == "wild"
        self._judged = defaultdict(list)
        for row in read_jsonl(labels) if labels else []:
            if row["set"] == directory.name:
                self._judged[row["path"]].append(LabelledBox(row["kind"], row.get("label"), tuple(row["box"])))
        ids = view.pictures.ids.tolist()
        self.names = dict(zip(ids, view.map_pictures(_get_file_name, ids), strict=True))
        # The generated week has a ticker and a clock in the lowest fifth of every frame, which its truth leaves out.
        self._tickers = dict(zip(ids, 0.8 * view.pictures[ids]["height"], strict=True)) if self.set == "week" else {}
        self.marks: dict[int, list[LabelledBox]] = {picture: by_name[name] for picture, name in self.names.items()}
        for picture, name in self.names.items():
            start, video_spans = view.pictures[picture]["start"], spans[name.partition("@")[0]]
            active_spans = (row for row in video_spans if row["start"] <= start < row["end"])
            self.marks[picture] += [LabelledBox("thing", row["label"], tuple(row["box"])) for row in active_spans]

    def get_group(self, picture: int) -> str:
        """The picture's match, or else its set."""
        return self.names[picture].split("-")[0] if self.set == "boards" else self.set

    def list_objects(self, picture: int) -> list[LabelledBox]:
        return [mark for mark in self.marks[picture] if mark.kind == "thing"]

    def list_named_objects(self, picture: int) -> list[LabelledBox]:
        """Also the things that the added labels name. Their boxes are the miner's own, so they teach no extent."""
        return self.list_objects(picture) + [mark for mark in self._judged[self.names[picture]] if mark.label]

    def find_best_label(self, picture: int, box: Box) -> tuple[str | None, float]:
        """The label of the thing that a box overlaps most, and their IoU."""
        fits = [(mark.label, boxes.compute_iou(mark.box, box)) for mark in self.list_named_objects(picture)]
        return max([(None, 0.0), *fits], key=lambda fit: fit[1])

    def vote_on_kind(self, rows: Instances) -> str | None:
        """`thing`, `text` or `scenery` for what these instances show, or None if the marks do not settle it."""
        if self.is_mixed(rows):
            return "scenery"
        votes: Counter[str] = Counter()
        for picture, box in zip(rows["picture"].tolist(), rows["box"], strict=True):
            marks = self.marks[picture] + self._judged[self.names[picture]]
            ious, insides = compute_overlaps(np.reshape([mark.box for mark in marks], (-1, 4)), box)
            kinds = np.array([mark.kind for mark in marks])
            object_iou = ious[kinds == "thing"].max(initial=0)
            if object_iou > 0.27:
                votes["thing" if object_iou > 0.5 else "unsure"] += 1
            elif insides[kinds == "text"].max(initial=0) > 0.6 or box[1] > self._tickers.get(picture, np.inf):
                votes["text"] += 1
            elif (
                self.complete or object_iou > 0.08 or ious[(kinds != "thing") & (kinds != "text")].max(initial=0) > 0.3
            ):
                votes["scenery"] += 1
        kind, count = max(votes.items(), key=lambda vote: vote[1], default=("unsure", 0))
        return kind if kind != "unsure" and count >= max(0.6 * votes.total(), len(rows) / 4) else None

    def is_mixed(self, rows: Instances) -> bool:
        """Whether a quarter or more of the instances lie on other things than the commonest."""
        matches = [
            self.find_best_label(picture, box)
            for picture, box in zip(rows["picture"].tolist(), rows["box"], strict=True)
        ]
        votes = Counter(label for label, iou in matches if iou > 0.12)
        return 4 * (votes.total() - max(votes.values(), default=0)) >= len(rows)

    def vote_on_label(self, rows: Instances) -> str | None:
        """The thing that at least two of the instances lie on, and four fifths of those that lie on any."""
        matches = [
            self.find_best_label(picture, box)
            for picture, box in zip(rows["picture"].tolist(), rows["box"], strict=True)
        ]
        votes = Counter(label for label, iou in matches if iou > 0.12)
        label, count = max(votes.items(), key=lambda vote: vote[1], default=(None, 0))
        return label if count >= max(2, 0.8 * votes.total(), len(rows) * (0.6 if self.complete else 0.2)) else None

    def compute_ious(self, rows: Instances, candidates: NDArray[np.float64]) -> NDArray[np.float64]:
        """For boxes of the instances' plane, their mean IoU with the truth. NaN where the truth may be missing."""
        instance_ious = np.zeros((len(rows), len(candidates)))
        for index, row in enumerate(rows):
            if marked := [mark.box for mark in self.list_objects(int(row["picture"]))]:
                instance_ious[index] = compute_overlaps(map_boxes(row["pose"], candidates)[:, None], marked)[0].max(
                    axis=1
                )
        counts = (instance_ious > 0.02).sum(axis=0)
        return np.where(counts > 0, instance_ious.sum(axis=0) / np.maximum(counts, 1), 0 if self.complete else np.nan)


def _find_best_box(stack: AlignedStack, truth: TrainingTruth, random: np.random.Generator) -> NDArray[np.float64]:
    corners = box_regression.sample_boxes(stack, random, 100)
    for step in 0.2, 0.1, 0.05:
        corners = corners[(corners[:, 2:] > corners[:, :2] + 2).all(axis=1)]
        best = corners[np.nan_to_num(truth.compute_ious(stack.rows, stack.to_plane(corners))).argmax()]
        corners = np.vstack([best, box_regression.jitter_boxes(best[None], random, 40, step)])
    return np.asarray(best)


@dataclass
class MiningTrace:
    """All that the miner measured in one run. Each entry starts with the instances that it is about."""

    stacks: list[tuple[Instances, Box]] = field(default_factory=list)
    kinds: list[tuple[Instances, list[float]]] = field(default_factory=list)
    members: list[tuple[Instances, Instances]] = field(default_factory=list)
    """An object's exemplars, and candidates with their evidence."""
    pairs: list[tuple[Instances, Instances, list[float]]] = field(default_factory=list)
    drafts: list[ObjectHypothesis] = field(default_factory=list)


def trace_mining(view: View) -> MiningTrace:
    """Mine as if nothing had been mined, with the present scorers, and write nothing."""
    trace, (of_kind, of_members, of_pair) = MiningTrace(), (kinds.measure, membership.score_matches, merging.measure)

    def kind(view: View, stack: AlignedStack, box: Box, quality: float) -> dict[str, float]:
        evidence = of_kind(view, stack, box, quality)
        trace.stacks.append((stack.rows, stack.box))
        trace.kinds.append((project_boxes(view, stack.rows, box), [*evidence.values()]))
        return evidence

    def members(draft: ObjectHypothesis, *rest: Any) -> Instances:
        trace.members.append((draft.exemplars, rows := of_members(draft, *rest)))
        return rows

    def pair(view: View, stack: AlignedStack, primary: NDArray[np.bool_], meeting: Any) -> dict[str, float]:
        evidence = of_pair(view, stack, primary, meeting)
        trace.pairs.append((stack.rows[primary], stack.rows[~primary], [*evidence.values()]))
        return evidence

    with (
        patch.object(kinds, "measure", kind),
        patch.object(membership, "score_matches", members),
        patch.object(merging, "measure", pair),
    ):
        miner = Miner(UnminedView(view), LinkPrior(), MiningOptions())
        for _ in miner.iter_rounds():
            pass
    trace.drafts = list(miner.changed)
    return trace


def generate_extent_examples(view: View, truth: TrainingTruth, trace: MiningTrace) -> Iterator[MiningExample]:
    """For some stacks on each thing: boxes all over, near the truth and near the scorer's choice, with their IoUs."""
    random, taken = np.random.default_rng(0), Counter[str | None]()
    for rows, box in trace.stacks:
        label = truth.vote_on_label(project_boxes(view, rows, box))
        taken[label] += 1
        if taken[label] > (STACKS_PER_OBJECT if label else 4 * STACKS_PER_OBJECT * truth.complete):
            continue
        stack = AlignedStack(view, rows, box)
        best, predicted = (
            _find_best_box(stack, truth, random),
            stack.to_cells(box_regression.find_best_box(stack, np.empty((0, 4)))[0]),
        )
        near = (
            box_regression.jitter_boxes(centre_box[None], random, 14, step)
            for centre_box, step in ((best, 0.1), (best, 0.3), (predicted, 0.1))
        )
        describe = box_regression.BoxDescriber(stack)
        cells = describe.round_to_cells(np.vstack([box_regression.sample_boxes(stack, random, 30), predicted, *near]))
        if (is_labelled := ~np.isnan(ious := truth.compute_ious(rows, stack.to_plane(cells)))).any():
            yield MiningExample(
                truth.get_group(int(rows["picture"][0])), describe(cells)[is_labelled], ious[is_labelled]
            )


def generate_kind_examples(view: View, truth: TrainingTruth, trace: MiningTrace) -> Iterator[MiningExample]:
    for rows, evidence in trace.kinds:
        if kind := truth.vote_on_kind(rows):
            targets = np.array([[kind == "thing", kind == "text"]])
            yield MiningExample(truth.get_group(int(rows["picture"][0])), np.array([evidence]), targets)


def generate_member_examples(view: View, truth: TrainingTruth, trace: MiningTrace) -> Iterator[MiningExample]:
    """Where the truth may be missing, a candidate is wrong only on another thing, or in a match without its own."""
    groups = defaultdict(set)
    for picture in truth.marks:
        for mark in truth.list_named_objects(picture):
            groups[mark.label].add(truth.get_group(picture))
    for exemplars, rows in trace.members:
        if (label := truth.vote_on_label(exemplars)) and truth.vote_on_kind(exemplars) in ("thing", None):
            for row in sample_instances(rows, 150):
                true_label, iou = truth.find_best_label(picture := int(row["picture"]), row["box"])
                size = view.pictures[picture][["width", "height"]].tolist()
                if iou < 0.25 and (row["box"][:2].min() < 1 or (row["box"][:2] + row["box"][2:] + 1 > size).any()):
                    continue  # The truth leaves out what the picture's edge cuts.
                if true_label is None and not truth.complete and row["evidence"][membership.CORRELATION] > 0.85:
                    continue  # A near copy that lies on no mark is more likely a gap in the truth.
                if true_label not in (label, None) and row["evidence"][-1] > 0.5:
                    continue  # A sister channel's logo in the same place is for the merging scorer to tell apart.
                if iou > 0.25 or (
                    iou < 0.05 and (truth.nearly_complete or truth.get_group(picture) not in groups[label])
                ):
                    right = np.array([iou > 0.25 and true_label == label])
                    yield MiningExample(truth.get_group(picture), row["evidence"][None].astype(np.float32), right)
    yield from generate_decoy_examples(view, truth, trace)


def generate_decoy_examples(view: View, truth: TrainingTruth, trace: MiningTrace) -> Iterator[MiningExample]:
    """Wrong places for each thing: other things' instances, and random places of any size in its own pictures.

    On television the truth leaves out what is small or blurred, so it calls few such candidates wrong. A scorer that
    saw only the miner's own would learn that every blur belongs.
    """
    random = np.random.default_rng(0)
    objects = [other for other in trace.drafts if other.kind in LISTED_KINDS]
    labels = [truth.vote_on_label(other.exemplars) for other in objects]
    for draft, label in zip(objects, labels, strict=True):
        others = [other for other, other_label in zip(objects, labels, strict=True) if other_label not in (None, label)]
        if label is None or not others:
            continue
        laid = concatenate_instances(
            change_reference_frame(other.instances, make_box_mapping(draft.box, other.box)) for other in others
        )
        anywhere = random.choice(draft.instances, DECOYS)
        pictures, poses = view.pictures[anywhere["picture"]], anywhere["pose"]
        poses[:, :, :2] *= random.uniform(0.2, 1, (DECOYS, 1, 1))
        centres = random.random((DECOYS, 2)) * np.column_stack([pictures["width"], pictures["height"]])
        poses[:, :, 2] = centres - poses[:, :, :2] @ boxes.compute_centre(draft.box)
        comparison = ExemplarComparison(view, draft.box, sample_instances(draft.exemplars, EXEMPLARS // 2 + 1))
        rows = membership.score_matches(
            draft, comparison, comparison.verify(concatenate_instances([random.choice(laid, DECOYS), anywhere]))
        )
        for row in suppress_duplicates(
            rows[~compute_overlap_mask(rows, draft.instances) & (rows["evidence"][:, -1] == 0)]
        ):
            if truth.find_best_label(picture := int(row["picture"]), row["box"])[0] != label:
                yield MiningExample(
                    truth.get_group(picture), row["evidence"][None].astype(np.float32), np.array([False])
                )


def generate_pair_examples(view: View, truth: TrainingTruth, trace: MiningTrace) -> Iterator[MiningExample]:
    """The pairs that the miner weighed, and pairs of different things as if they shared a few places by mistake."""
    random, pairs = np.random.default_rng(0), list(trace.pairs)
    objects = [draft for draft in trace.drafts if draft.kind in LISTED_KINDS and truth.vote_on_label(draft.exemplars)]
    objects.sort(key=lambda draft: draft.box[2] / draft.box[3])
    for primary, secondary in pairwise(objects):
        comparison = ExemplarComparison(view, primary.box, primary.exemplars)
        others = comparison.to_instances(
            comparison.verify(change_reference_frame(secondary.exemplars, make_box_mapping(primary.box, secondary.box)))
        )
        stack, shared = (
            AlignedStack(view, concatenate_instances([primary.exemplars, others]), primary.box, margin=0),
            random.uniform(0, 0.4),
        )
        meeting = shared, shared * random.random(), random.uniform(0.2, 0.9)
        evidence = merging.measure(view, stack, np.arange(len(stack.rows)) < len(primary.exemplars), meeting)
        pairs.append((primary.exemplars, secondary.exemplars, [*evidence.values()]))
    for left, right, values in pairs:
        first, second = truth.vote_on_label(left), truth.vote_on_label(right)
        if (first and second) or ((first or second) and (truth.complete or truth.is_mixed(right if first else left))):
            yield MiningExample(
                truth.get_group(int(left["picture"][0])), np.array([values]), np.array([first == second])
            )


EXAMPLES = {
    "extent": generate_extent_examples,
    "kind": generate_kind_examples,
    "membership": generate_member_examples,
    "merging": generate_pair_examples,
}
