"""Writes a scene search data set for `smallobjdb evaluate`, and provides the converters' command line."""

import argparse
import csv
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from smallobjdb.evaluation.scene_sets import ANSWERS_FILE, QUERIES_FILE

Answers = Mapping[Path, Sequence[Path]]
"""For each query's picture, the pictures of its scene."""


def write_scene_set(answers: Answers, output: Path) -> None:
    output.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps({"id": query.name, "image": str(query.absolute())}) + "\n" for query in answers)
    (output / QUERIES_FILE).write_text("".join(lines), "utf-8")
    with (output / ANSWERS_FILE).open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        rows = [(path.absolute(), query.name) for query, relevant_paths in answers.items() for path in relevant_paths]
        csv.writer(file).writerows([("path", "query"), *rows])


def run_converter(description: str | None, read: Callable[[Path], Answers]) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="where the download was unpacked")
    parser.add_argument("output", type=Path, help="the directory for the set; no picture is copied")
    args = parser.parse_args()
    answers = read(args.directory)
    if not answers:
        parser.error(f"{args.directory} holds no whole scene of this benchmark")
    write_scene_set(answers, args.output)
    print(json.dumps({"queries": len(answers), "set": str(args.output)}))
