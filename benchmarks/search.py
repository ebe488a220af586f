"""Region search on real television and photos: python -m benchmarks.search DATA WORK --scorer SCRIPT [PART...]

DATA holds the labelled sets, and WORK keeps their stores. The parts are boards, inset, logos, wild and channels.
`inset` is `boards` with every frame set in the middle of a 1280 by 720 picture of other footage.
"""

import argparse
import shutil
from collections import Counter
from pathlib import Path

from PIL import Image

import smallobjdb
from benchmarks.labelled_sets import CHANNEL_LOGO, read_set
from benchmarks.measurement import print_metrics, run_scorer, run_smallobjdb
from smallobjdb.demos.synthetic import read_jsonl, write_jsonl

EXPOSURE = "exposure", ("--each-picture", "--limit", 5000)
PARTS = {
    "boards": EXPOSURE,
    "inset": EXPOSURE,
    "logos": ("search", ("--min-confidence", 0)),
    "wild": ("search", ("--min-confidence", 0, "--limit", 1000)),
}
INSET_SIZE = 1280, 720
CHANNEL_QUERIES = "179.jpg", "093.jpg"


def build_inset(data: Path, directory: Path) -> None:
    boards, backgrounds = data / "boards", sorted((data / "tv-frames" / "pictures").iterdir())
    (directory / "pictures").mkdir(parents=True)
    corners = {}
    for number, path in enumerate(sorted((boards / "pictures").iterdir())):
        with Image.open(backgrounds[number % len(backgrounds)]) as background, Image.open(path) as frame:
            picture = background.resize(INSET_SIZE)
            corners[path.name] = (picture.width - frame.width) // 2, (picture.height - frame.height) // 2
            picture.paste(frame, corners[path.name])
        picture.save(directory / "pictures" / path.name, quality=92)
    for name, key in ("truth.jsonl", "path"), ("queries.jsonl", "image"):
        rows = read_jsonl(boards / name)
        for row in rows:
            row["box"][:2] = map(sum, zip(row["box"], corners[Path(row[key]).name], strict=False))
        write_jsonl(directory / name, rows)
    shutil.copy(boards / "manifest.csv", directory)


def measure_channel_logos(directory: Path, work: Path) -> None:
    labels = read_set(directory)
    frames = Counter(annotations[0][0] for annotations in labels.truth.values())
    with smallobjdb.open(labels.prepare_store(work)) as archive:
        for name in CHANNEL_QUERIES:
            hits = archive.query(directory / "pictures" / name, box=CHANNEL_LOGO, limit=5000, each_picture=True)
            frame_counts = Counter[object](channel for _, channel in {(hit.path, hit.channel) for hit in hits})
            fractions = {str(channel): round(frame_counts[channel] / count, 3) for channel, count in frames.items()}
            print_metrics(set="channels", query=name, of=labels.truth[name][0][0], shares=fractions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("parts", nargs="*", default=[*PARTS, "channels"])
    parser.add_argument("--scorer", type=Path, help="called as `SCRIPT exposure|search SET ROWS`")
    args = parser.parse_intermixed_args()
    for part in args.parts:
        directory = (args.work if part == "inset" else args.data) / part
        if part == "channels":
            measure_channel_logos(directory, args.work)
            continue
        if not directory.exists():
            build_inset(args.data, directory)
        (kind, options), rows = PARTS[part], args.work / f"{part}.rows.jsonl"
        store = read_set(directory).prepare_store(args.work)
        run = run_smallobjdb("query", store, "--batch", directory / "queries.jsonl", *options, output=rows)
        print_metrics(set=part, **run.to_metrics(), **run_scorer(args.scorer, kind, directory, rows))


if __name__ == "__main__":
    main()
