"""Write a week of generated television, one recording for each channel and day, with the truth about what recurs.

Each recording cuts between stills and pans under a channel logo, a ticker and a clock, and shows two insets from a
small pool. One advert runs once a day. On the middle day, one more inset is shown on every channel.

videos/         MPEG-TS: anamorphic MPEG-2 at 576 lines, H.264 at 1080, both interlaced
manifest.csv    path, channel and time of each
truth.jsonl     path, channel, time, label, kind (inset, event, advert or logo), start, end and box of each appearance
objects/        a clean picture of each label
queries.jsonl   a batch with a query for each of those
"""

import argparse
import csv
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from datasets.broadcast import (
    RATE,
    STANDARDS,
    BroadcastOverlay,
    BroadcastShot,
    BroadcastStandard,
    render_broadcast,
    write_video,
)
from smallobjdb.demos.synthetic import generate_emblem_name, render_emblem, write_jsonl
from smallobjdb.threads import parallel_map

FIRST_EVENING = datetime(2026, 3, 2, 20, tzinfo=UTC)
CHANNELS = ("north", "south", "east", "west", "coast", "hills")
INSETS = 6  # in the pool
SHOT_SECONDS = (3.0, 7.0)
MIN_SECONDS = 12  # Enough for three overlays of two seconds, with gaps between them.
# Side lengths, as fractions of the picture height.
LOGO_SIDE, INSET_SIDES, ADVERT_SIDE = 0.13, (0.17, 0.26), 0.6

_ARTWORK_SIDE = 720
_QUERY_SIDE = 256
_EVENT, _ADVERT, _FIRST_LOGO = INSETS, INSETS + 1, INSETS + 2  # the seeds of emblems; those below are the pool's


@dataclass(frozen=True)
class ScheduledOverlay:
    """One appearance of one emblem."""

    seed: int
    kind: str
    box: tuple[int, int, int, int]
    start: float
    end: float


@dataclass(frozen=True)
class ScheduledRecording:
    channel: str
    time: datetime
    shots: list[BroadcastShot]
    showings: list[ScheduledOverlay]

    @property
    def path(self) -> str:
        return f"videos/{self.time:%Y-%m-%d}-{self.channel}.ts"


def write_week(
    directory: Path, *, lines: int = 576, days: int = 7, channels: int = 3, seconds: int = 20, seed: int = 0
) -> None:
    standard, rng = STANDARDS[lines], np.random.default_rng(seed)
    recordings = [
        _schedule_recording(
            rng, standard, seconds, day, channel, event=day == days // 2, advert=channel == day % channels
        )
        for day in range(days)
        for channel in range(channels)
    ]
    seeds = sorted({overlay.seed for recording in recordings for overlay in recording.showings})
    artworks = {emblem_seed: render_emblem(emblem_seed, _ARTWORK_SIDE) for emblem_seed in seeds}
    for name in "videos", "objects":
        (directory / name).mkdir(parents=True, exist_ok=True)

    def write_recording(recording: ScheduledRecording) -> None:
        overlays = [
            BroadcastOverlay(artworks[overlay.seed], overlay.box, overlay.start, overlay.end)
            for overlay in recording.showings
        ]
        frames = render_broadcast(standard, recording.shots, overlays, recording.time)
        write_video(directory / recording.path, frames, standard.encoding)

    list(parallel_map(write_recording, recordings))
    _write_truth(directory, recordings)
    _write_queries(directory, artworks)


def _schedule_recording(
    rng: np.random.Generator,
    standard: BroadcastStandard,
    seconds: int,
    day: int,
    channel: int,
    *,
    event: bool,
    advert: bool,
) -> ScheduledRecording:
    width, height = standard.displayed_width, standard.lines
    logo_side = round(LOGO_SIDE * height)
    logo_box = round(0.96 * width) - logo_side, round(0.04 * height), logo_side, logo_side
    showings = [ScheduledOverlay(_FIRST_LOGO + channel, "logo", logo_box, 0.0, float(seconds))]

    scheduled = [(int(inset_seed), "inset") for inset_seed in rng.choice(INSETS, 2, replace=False)]
    scheduled += [(_EVENT, "event")] * event + [(_ADVERT, "advert")] * advert
    slot_seconds = seconds / len(scheduled)
    for slot_index, (seed, kind) in zip(rng.permutation(len(scheduled)), scheduled, strict=True):
        start = _round_to_frame(slot_seconds * (slot_index + rng.uniform(0.05, 0.2)))
        end = _round_to_frame(start + slot_seconds * rng.uniform(0.6, 0.75))
        side = round(height * (ADVERT_SIDE if kind == "advert" else rng.uniform(*INSET_SIDES)))
        x, y = rng.uniform([0.04 * width, 0.06 * height], [0.85 * width - side, 0.85 * height - side])
        showings.append(ScheduledOverlay(seed, kind, (round(x), round(y), side, side), start, end))

    shots: list[BroadcastShot] = []
    while (start := shots[-1].end if shots else 0.0) < seconds:
        end = min(seconds, _round_to_frame(start + rng.uniform(*SHOT_SECONDS)))
        shots.append(BroadcastShot(int(rng.integers(1 << 40)), start, end, pan=int(rng.choice([0, 0, 1, -1]))))
    return ScheduledRecording(
        CHANNELS[channel], FIRST_EVENING + timedelta(days=day, minutes=10 * channel), shots, showings
    )


def _round_to_frame(seconds: float) -> float:
    return round(seconds * RATE) / RATE


def _write_truth(directory: Path, recordings: list[ScheduledRecording]) -> None:
    with (directory / "manifest.csv").open("w", encoding="utf-8", newline="") as file:
        rows = [(recording.path, recording.channel, recording.time.isoformat()) for recording in recordings]
        csv.writer(file).writerows([("path", "channel", "time"), *rows])
    truth = (
        {
            "path": recording.path,
            "channel": recording.channel,
            "time": (recording.time + timedelta(seconds=overlay.start)).isoformat(),
            "label": generate_emblem_name(overlay.seed),
            "kind": overlay.kind,
            "start": overlay.start,
            "end": overlay.end,
            "box": overlay.box,
        }
        for recording in recordings
        for overlay in recording.showings
    )
    write_jsonl(directory / "truth.jsonl", truth)


def _write_queries(directory: Path, artworks: dict[int, NDArray[np.uint8]]) -> None:
    queries = []
    for seed, artwork in artworks.items():
        queries.append({"id": generate_emblem_name(seed), "image": f"objects/{generate_emblem_name(seed)}.png"})
        Image.fromarray(artwork).resize((_QUERY_SIDE, _QUERY_SIDE)).save(directory / queries[-1]["image"])
    write_jsonl(directory / "queries.jsonl", queries)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--lines", type=int, choices=sorted(STANDARDS), default=576)
    parser.add_argument("--days", type=int, default=7, help="default 7")
    parser.add_argument("--channels", type=int, choices=range(1, len(CHANNELS) + 1), default=3, help="default 3")
    parser.add_argument("--seconds", type=int, default=20, help="the length of each recording; default 20")
    parser.add_argument("--seed", type=int, default=0, help="another seed gives other scenery and another schedule")
    options = parser.parse_args()
    if options.days < 1 or options.seconds < MIN_SECONDS or options.seed < 0:
        parser.error(f"--days must be at least 1, --seconds at least {MIN_SECONDS} and --seed at least 0")
    write_week(**vars(options))


if __name__ == "__main__":
    main()
