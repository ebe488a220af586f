"""Equal days of frames, each ingested under a watch and mined: does a day cost the same, and does the store level off?

    python -m benchmarks.days [--days 30] [--frames 200] [--keep DAYS] [--memory]

Start-up is left out, since it would hide any growth. Prints a line of JSON for each day, and a summary.
"""

import argparse
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import smallobjdb
from benchmarks.measurement import print_metrics
from smallobjdb.demos.synthetic import paste, render_emblem, render_landscape
from smallobjdb.threads import parallel_map

CHANNELS = ("north", "south")
FIRST_DAY = datetime(2026, 3, 1)
SIZE = 640, 360
_SHOT_FRAMES, _PAN_PIXELS = 4, 24


def generate_frames(day: int, channel: int, count: int) -> list[tuple[str, NDArray[np.uint8]]]:
    """Generate panning shots that are unique to `day`, under the channel's constant logo."""
    logo, shots = render_emblem(channel, 160), count // _SHOT_FRAMES
    seeds = range((day * len(CHANNELS) + channel) * shots, (day * len(CHANNELS) + channel + 1) * shots)
    named_frames = []
    for seed, wide in zip(
        seeds,
        parallel_map(lambda n: render_landscape(n, SIZE[0] + _SHOT_FRAMES * _PAN_PIXELS, SIZE[1]), seeds),
        strict=True,
    ):
        for step in range(_SHOT_FRAMES):
            frame = wide[:, step * _PAN_PIXELS :][:, : SIZE[0]].copy()
            paste(frame, logo, (SIZE[0] - 60, 50), 70)
            named_frames.append((f"{seed}-{step}", frame))
    return named_frames


def measure_cost(work: Callable[[], object], *, memory: bool) -> float:
    """Return core-seconds or, with `memory`, the peak megabytes that Python and numpy allocated."""
    if not memory:
        start_time = time.process_time()
        work()
        return round(time.process_time() - start_time, 2)
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return round(peak / 1e6, 1)


def main(store: Path, days: int, count: int, keep: int | None, memory: bool) -> None:
    """North's logo is watched from the first day on, which ingest pays for. South's is left to `mine`."""
    costs: dict[str, list[float]] = {"ingest": [], "mine": []}
    with smallobjdb.open(store, writable=True) as archive:
        for day in range(days):
            today = FIRST_DAY + timedelta(day)
            recordings = [generate_frames(day, number, count // len(CHANNELS)) for number in range(len(CHANNELS))]

            def ingest(today: datetime = today, recordings: list[Any] = recordings) -> None:
                for channel, channel_frames in zip(CHANNELS, recordings, strict=True):
                    archive.ingest(channel_frames, channel=channel, time=today, recording=f"{channel} {today}")

            costs["ingest"].append(measure_cost(ingest, memory=memory))
            if not day:
                archive.watch(picture=0, box=(SIZE[0] - 95, 15, 70, 70), name="North")
            costs["mine"].append(measure_cost(archive.mine, memory=memory))
            if keep:
                archive.remove(until=today - timedelta(keep - 1))
            info, instance_counts = (
                archive.info(),
                [mined_object.as_row()["instances"] for mined_object in archive.objects(limit=2)],
            )
            latest = {name: daily_costs[-1] for name, daily_costs in costs.items()}
            print_metrics(
                day=day + 1,
                **latest,
                instances=instance_counts,
                features=info.features,
                megabytes=round(info.bytes / 1e6),
            )
    for name, daily_costs in costs.items():
        print_metrics(
            of=name,
            last_to_second=round(daily_costs[-1] / daily_costs[1], 2),
            worst_to_second=round(max(daily_costs[1:]) / daily_costs[1], 2),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--days", type=int, default=30)
    parser.add_argument("--frames", type=int, default=200, help="in a day, over both channels")
    parser.add_argument("--keep", type=int, help="remove all but this many days after each ingest")
    parser.add_argument("--memory", action="store_true", help="measure peak megabytes in place of core-seconds")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory) / "store", args.days, args.frames, args.keep, args.memory)
