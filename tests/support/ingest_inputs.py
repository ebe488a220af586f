"""Minimal photos and videos for ingest tests."""

import os
from fractions import Fraction

from datasets.broadcast import Encoding, write_video
from tests.support.pictures import render_photo, save_picture
from tests.support.videos import make_scenery

SIZE = (128, 72)


def make_small_photo(seed):
    return render_photo(seed, size=(96, 72))


def write_small_photo(seed, path):
    return save_picture(make_small_photo(seed), path)


def write_still_shots(path, seeds, *, shot_seconds=1, first=0.0, **options):
    """A still shot of `shot_seconds` seconds for each seed, at 5 fps with one key frame a second."""
    path.parent.mkdir(parents=True, exist_ok=True)
    options.setdefault("options", {"preset": "ultrafast", "g": "5"})
    frames = (
        (first + number / 5, make_scenery(seeds[number // (5 * shot_seconds)], *SIZE))
        for number in range(5 * shot_seconds * len(seeds))
    )
    write_video(path, frames, Encoding(rate=Fraction(5), **options))
    return path


def rewrite_unchanged(path):
    """Rewrite the same bytes, with a modification time one day later."""
    path.write_bytes(path.read_bytes())
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 86_400 * 10**9))


def get_statuses(outcomes):
    return [outcome.status for outcome in outcomes]


def list_source_times(archive, time_format="%d", **filters):
    return sorted(f"{row.time:{time_format}}" if row.time else "" for row in archive.list(**filters))
