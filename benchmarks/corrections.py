"""How well three rejections clear a planted look-alike out of a watch, and keep it out for ten more days.

    python -m benchmarks.corrections

Each look-alike is a generated emblem with a square of a sixteenth of its area turned half round. Both are pasted at 60
to 115 pixels into generated scenery.
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import smallobjdb
from benchmarks.measurement import print_metrics
from smallobjdb.demos.synthetic import paste, render_emblem, render_landscape

SIDE, TURNED = 240, np.s_[85:145, 90:150]


def generate_day(logo: int, day: int, count: int) -> Iterator[tuple[str, NDArray[np.uint8]]]:
    true = render_emblem(logo, SIDE)
    lookalike = true.copy()
    lookalike[TURNED] = true[TURNED][::-1, ::-1]
    for number in range(2 * count):
        random = np.random.default_rng([logo, day, number])
        picture, (x, y) = render_landscape(1000 * day + number, 320, 240).copy(), random.uniform((80, 75), (240, 165))
        paste(
            picture, lookalike if number % 2 else true, (x, y), random.uniform(60, 115), angle=random.uniform(-15, 15)
        )
        yield f"{'alike' if number % 2 else 'true'}-{day}-{number}", picture


def count_instances(archive: smallobjdb.Archive, object_id: int, *, rejected: bool = False) -> Counter[str]:
    return Counter(instance.path.split("-")[0] for instance in archive.instances(object_id, rejected=rejected))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logos", type=int, nargs="+", default=[7, 8, 9])
    for logo in parser.parse_args().logos:
        with (
            tempfile.TemporaryDirectory() as scratch_directory,
            smallobjdb.open(Path(scratch_directory, "s"), writable=True) as archive,
        ):
            first_day = list(generate_day(logo, 1, 20))
            watched = archive.watch(render_emblem(logo, SIDE), name="Logo").id
            # The search refuses a look-alike that it sees beside the thing, so the look-alikes go in first.
            for half in (first_day[1::2], first_day[::2]):
                archive.ingest(half, time="2026-03-01")
            before = count_instances(archive, watched)
            for instance in [instance for instance in archive.instances(watched) if instance.path.startswith("alike")][
                :3
            ]:
                archive.reject(watched, picture=instance.picture, box=instance.box)
            after = count_instances(archive, watched)
            for day in range(2, 12):
                archive.ingest(list(generate_day(logo, day, 2)), time=f"2026-03-{day:02}")
                archive.mine()
            print_metrics(
                logo=logo,
                found=before,
                after_three_rejections=after,
                ten_days_later=count_instances(archive, watched),
                kept_out=count_instances(archive, watched, rejected=True),
            )


if __name__ == "__main__":
    main()
