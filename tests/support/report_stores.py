"""Shared stores for report, export and explorer tests. Each is built once; copy it before modifying it."""

import functools
import shutil

import smallobjdb
from datasets.broadcast import Encoding, write_video
from smallobjdb.demos.synthetic import render_emblem
from tests.support.logo_stores import make_logo_photos
from tests.support.pictures import render_photo, save_picture
from tests.support.videos import make_pan_frame, write_test_video

MARKUP = '<b>"x"</b>'
LOGO_BOX = (110, 70, 100, 100)


def get_demo(tmp_path_factory):
    return _build_demo(tmp_path_factory.getbasetemp())


@functools.cache
def _build_demo(base):
    return smallobjdb.demo(base / "report-demo/smallobjdb-demo")


def copy_store(store, directory):
    return shutil.copytree(store, directory / store.name)


def get_broadcast_store(tmp_path_factory):
    """A store with one watched logo: in a photo, in one frame file, and from 2 to 4 seconds of a video."""
    return _build_broadcast_store(tmp_path_factory.getbasetemp() / "report-broadcast")


@functools.cache
def _build_broadcast_store(directory):
    still = save_picture(render_photo(1, logo=3), directory / "=a <i>photo.jpg")
    frames = [
        save_picture(render_photo(seed, logo), directory / f"frames/{seed}.jpg") for seed, logo in ((5, None), (6, 3))
    ]
    shots = [render_photo(2), render_photo(3, logo=3), render_photo(4)]
    write_video(directory / "news.mp4", [(step / 5, shots[step // 10]) for step in range(30)], Encoding())
    with smallobjdb.open(directory / "tv.store", writable=True) as archive:
        archive.ingest(still, channel="<u>press</u>", meta={"by": "@desk"})
        archive.ingest(frames, channel="south", recording="../late", time="2026-03-03T22:00", fps=0.5)
        archive.ingest(directory / "news.mp4", channel="north", time="2026-03-02T20:00")
        archive.watch(still, box=LOGO_BOX, name=f"={MARKUP} -->\n\n&")
    return directory / "tv.store"


def get_week_store(tmp_path_factory):
    """A store with an advert that airs twice on north and once on south, and three watched logos in photos.

    Acme is on north on 2 March and on south on 4 March. Bolt is only on north, and Cove only on south.
    """
    return _build_week_store(tmp_path_factory.getbasetemp() / "report-week")


@functools.cache
def _build_week_store(directory):
    def draw_advert(seconds):
        return make_pan_frame(3 + int(seconds // 2), seconds)

    def make_programme(seed, start):
        return lambda t: draw_advert(t - start) if 0 <= t - start < 4 else make_pan_frame(seed + int(t // 3), t)

    directory.mkdir()
    write_test_video(directory / "advert.mp4", draw_advert, 4)
    airings = [("north", "02T20:00", 1.2), ("north", "02T20:35", 0.4), ("south", "04T21:00", 2)]
    with smallobjdb.open(directory / "week.store", writable=True) as archive:
        archive.ingest(
            [*make_logo_photos(range(3), 1), *make_logo_photos([3, 4], 2)], channel="north", time="2026-03-02T12:00"
        )
        archive.ingest(
            [*make_logo_photos([5, 6], 1), *make_logo_photos([7, 8], 3)], channel="south", time="2026-03-04T12:00"
        )
        for number, (channel, time, start) in enumerate(airings):
            video = write_test_video(directory / f"{number}.mp4", make_programme(20 + 5 * number, start), 7)
            archive.ingest(video, channel=channel, time=f"2026-03-{time}")
        for logo, name in enumerate(["Acme", "Bolt", "Cove"], 1):
            archive.watch(render_emblem(logo, 240), name=name)
    return directory / "week.store"
