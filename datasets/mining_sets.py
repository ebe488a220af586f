"""Writes a mining data set in the layout that `smallobjdb evaluate` reads."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from smallobjdb.demos.synthetic import write_jsonl
from smallobjdb.evaluation import TRUTH_FILE
from smallobjdb.evaluation.scene_sets import QUERIES_FILE


class TruthLine(TypedDict):
    path: str
    label: str
    box: list[int]


def write_mining_set(truth: Sequence[TruthLine], output: Path) -> None:
    """Each instance is also a region query."""
    output.mkdir(parents=True, exist_ok=True)
    write_jsonl(output / TRUTH_FILE, truth)
    write_jsonl(
        output / QUERIES_FILE,
        ({"id": index, "image": line["path"], "box": line["box"]} for index, line in enumerate(truth)),
    )


def format_summary(truth: Sequence[TruthLine], output: Path) -> str:
    return json.dumps({"instances": len(truth), "objects": len({line["label"] for line in truth}), "set": str(output)})
