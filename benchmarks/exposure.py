"""Watching every brand of a set of sponsor boards: its cost, its seconds against the labels', and suggested names.

    python -m benchmarks.exposure DATA/boards [--names] [--sheets FOLDER]

The set has `manifest.csv`, `queries.jsonl` and `truth.jsonl`. Each query is cut out as one design of its brand.
"""

import argparse
import difflib
import statistics
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from PIL import Image

import smallobjdb
from benchmarks.measurement import print_metrics, run_smallobjdb
from smallobjdb import boxes
from smallobjdb.demos.synthetic import read_jsonl
from smallobjdb.records import ListedSource

MIN_OVERLAP = 0.5  # An instance lies on a label if this much of the smaller box is in the larger.
MIN_NAME_SIMILARITY = 0.8
SHEET_CROPS = 20


def crop_designs(data: Path, directory: Path, max_count: int | None) -> None:
    labels = {(row["path"], *row["box"]): row["label"] for row in read_jsonl(data / "truth.jsonl")}
    for number, query in enumerate(read_jsonl(data / "queries.jsonl")):
        (x, y, width, height), brand = query["box"], directory / labels[query["image"], *query["box"]]
        brand.mkdir(parents=True, exist_ok=True)
        if max_count is None or len(list(brand.iterdir())) < max_count:
            Image.open(data / query["image"]).crop((x, y, x + width, y + height)).save(brand / f"{number}.png")


def find_overlapping_label(instance: smallobjdb.Instance, truth: dict[str, list[dict[str, Any]]]) -> str | None:
    for row in truth[Path(instance.path).name]:
        if (
            max(
                boxes.compute_fraction_inside(row["box"], instance.box),
                boxes.compute_fraction_inside(instance.box, row["box"]),
            )
            > MIN_OVERLAP
        ):
            return str(row["label"])
    return None


def compare_seconds_with_labels(store: Path, truth: dict[str, list[dict[str, Any]]], sheets: Path | None) -> None:
    with smallobjdb.open(store) as archive:
        listed = (source for source in archive.list() if isinstance(source, ListedSource))
        seconds = {Path(source.path).name: (source.end or 0) - (source.start or 0) for source in listed}
        ratios, recalls, unlabelled = [], [], {}
        for total in archive.timeline(by=()):
            rows = archive.instances(total.object, each_picture=True)
            labelled = {name for name, labels in truth.items() if any(row["label"] == total.name for row in labels)}
            expected_seconds, detected_names = (
                sum(seconds[name] for name in labelled),
                {Path(instance.path).name for instance in rows},
            )
            ratios.append(total.seconds / expected_seconds)
            recalls.append(sum(seconds[name] for name in labelled & detected_names) / expected_seconds)
            unlabelled[total.name] = [instance for instance in rows if Path(instance.path).name not in labelled]
            incorrect = sum(find_overlapping_label(instance, truth) not in (None, total.name) for instance in rows)
            print_metrics(
                brand=total.name,
                seconds=total.seconds,
                labelled=round(expected_seconds, 1),
                found=round(recalls[-1], 2),
                on_other_brands=incorrect,
                mean_share=total.mean_share,
            )
        print_metrics(
            median_seconds_over_labels=round(statistics.median(ratios), 2),
            median_labelled_seconds_found=round(statistics.median(recalls), 2),
        )
        if sheets:
            sheet = Image.new("RGB", (96 * SHEET_CROPS, 44 * len(unlabelled)), "white")
            for line, instances in enumerate(unlabelled.values()):
                for column, instance in enumerate(instances[:: max(1, -(-len(instances) // SHEET_CROPS))]):
                    sheet.paste(
                        Image.fromarray(archive.crop(instance.picture, instance.box)).resize((94, 42)),
                        (96 * column, 44 * line),
                    )
            sheet.save(sheets / "unlabelled.png")


def score_suggested_names(store: Path, truth: dict[str, list[dict[str, Any]]]) -> None:
    """A brand's object is the first listed one most of whose labelled instances lie on it."""
    run_smallobjdb("mine", store)
    named: dict[str, str | None] = {}
    with smallobjdb.open(store) as archive:
        for mined_object in archive.objects():
            rows = archive.instances(mined_object.id, each_picture=True)
            labels = Counter(filter(None, (find_overlapping_label(row, truth) for row in rows)))
            for brand, count in labels.most_common(1):
                if count >= max(3, 0.8 * labels.total(), 0.2 * len(rows)):
                    named.setdefault(brand, mined_object.suggested_name)

    def is_right(brand: str, text: str | None) -> bool:
        letters = ("".join(filter(str.isalnum, string.casefold())) for string in (brand, text or ""))
        return difflib.SequenceMatcher(None, next(letters), next(letters)).ratio() >= MIN_NAME_SIMILARITY

    print_metrics(suggested=named, right=sum(is_right(*pair) for pair in named.items()), listed=len(named))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--designs", type=int, help="the most designs of one brand; all of its queries unless given")
    parser.add_argument("--names", action="store_true", help="also mine, and judge the suggested names")
    parser.add_argument("--sheets", type=Path, help="a folder for a sheet of the hits in frames with no such label")
    options = parser.parse_args()
    truth = defaultdict(list)
    for row in read_jsonl(options.data / "truth.jsonl"):
        truth[Path(row["path"]).name].append(row)
    with tempfile.TemporaryDirectory() as scratch_directory:
        plain, watched, brands = (Path(scratch_directory, name) for name in ("plain", "watched", "brands"))
        crop_designs(options.data, brands, options.designs)
        with smallobjdb.open(watched, writable=True) as archive:
            archive.watch(brands)
        costs = [
            run_smallobjdb("ingest", store, "--manifest", options.data / "manifest.csv") for store in (plain, watched)
        ]
        print_metrics(
            ingest=costs[0].to_metrics(),
            ingest_while_watching=costs[1].to_metrics(),
            designs=len(list(brands.glob("*/*"))),
        )
        compare_seconds_with_labels(watched, truth, options.sheets)
        if options.names:
            score_suggested_names(plain, truth)


if __name__ == "__main__":
    main()
