"""`demo`: generate pictures with pasted objects, then run ingest, mine, query and report."""

import csv
import io
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from smallobjdb import api as archives
from smallobjdb.api.context import PathLike
from smallobjdb.arguments import check_arguments
from smallobjdb.demos.synthetic import read_jsonl, write_planted_dataset
from smallobjdb.exports.files import write_file
from smallobjdb.exports.reports import CompletedSearch, report, write_query_report
from smallobjdb.progress import Progress, ignore_progress

DEFAULT_DIRECTORY = "smallobjdb-demo"
_PICTURE_COUNT, _OBJECT_COUNT = 60, 6
_CHANNELS = ("north", "south", "west")
_FIRST_DAY, _DAY_COUNT = datetime(2026, 3, 2, 18, tzinfo=UTC), 5


@dataclass(frozen=True)
class Demo:
    store: Path
    report: Path
    query_report: Path
    pictures: int
    planted: int
    """The number of distinct pasted objects."""
    objects: int
    """The number of mined objects."""
    hits: int
    """The number of hits for a query with one pasted object's box."""


@check_arguments
def demo(folder: PathLike = DEFAULT_DIRECTORY, *, progress: Progress = ignore_progress) -> Demo:
    """Leave pictures, a store and two reports in a folder. Running it again there adds nothing."""
    root = Path(folder).absolute()
    write_file(root / "README.txt", "Made by `smallobjdb demo`, from generated pictures. It is safe to delete.\n")
    write_planted_dataset(root, pictures=_PICTURE_COUNT, objects=_OBJECT_COUNT)
    truth = read_jsonl(root / "truth.jsonl")
    manifest = write_file(root / "manifest.csv", _build_manifest(truth))
    with archives.open(root / "demo.store", writable=True, progress=progress) as archive:
        archive.ingest(manifest=manifest)
        archive.mine()
        image, box = root / truth[0]["path"], tuple(truth[0]["box"])
        hits = archive.query(image, box=box)
        return Demo(
            store=archive.path,
            report=report(archive, root / "report.html"),
            query_report=write_query_report(archive, CompletedSearch(hits, image, box), root / "query.html"),
            pictures=archive.info().pictures,
            planted=_OBJECT_COUNT,
            objects=len(archive.objects()),
            hits=len(hits),
        )


def _build_manifest(truth: list[dict[str, Any]]) -> str:
    """Assign channels and times for the timelines. One object occurs on a single day, so it ranks as an event."""
    event_paths = {instance["path"] for instance in truth if instance["label"] == truth[0]["label"]}
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["path", "channel", "time"])
    for index in range(_PICTURE_COUNT):
        path = f"pictures/{index:04}.jpg"
        time = _FIRST_DAY + timedelta(
            days=_DAY_COUNT // 2 if path in event_paths else index % _DAY_COUNT, minutes=3 * index
        )
        writer.writerow([path, _CHANNELS[index % len(_CHANNELS)], time.isoformat()])
    return text.getvalue()
