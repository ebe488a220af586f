"""A use of each method of the library, for `make lint` to check with the options of `mypy --strict`. It is never run.

Each `type: ignore` marks a mistake that must stay an error, since mypy reports an unused one.
"""
# mypy: disallow-any-generics, disallow-subclassing-any, disallow-untyped-calls, disallow-untyped-decorators
# mypy: warn-return-any, strict-equality, extra-checks, disallow-any-unimported

import threading
from datetime import datetime, timedelta
from pathlib import Path
from typing import BinaryIO, assert_type

import numpy as np
from numpy.typing import NDArray
from PIL import Image

import smallobjdb
from smallobjdb import Archive, Hit, IngestStatus, Instance, Item, Object, ObjectKind, Results

BOX = (40, 30, 120, 80)


def ingest_sources(file: BinaryIO, pixels: NDArray[np.uint8], cancel: threading.Event) -> None:
    with smallobjdb.open("tv.store", writable=True, progress=lambda phase, done, total: None) as archive:
        archive.init(timezone="Europe/Paris")
        archive.init(time_zone="UTC")  # type: ignore[call-arg]
        archive.train("photos/", timeout=600)
        items = [Item("INA/1", file, meta={"tape": 7, "tags": ["news"]}), Item(2, Image.open("a.jpg")), Item(3, pixels)]
        result = archive.ingest(items, channel="north", timeout=60, cancel=cancel)[0]
        assert_type(result.status, IngestStatus)
        assert_type(result.id, str | int | None)
        assert_type(archive.settings, smallobjdb.Settings)
        assert result.status != "faild"  # type: ignore[comparison-overlap]
        archive.ingest("photos/", timeuot=60)  # type: ignore[call-arg]
    archive.close()


def search_pictures(archive: Archive, file: BinaryIO) -> Hit:
    hits = archive.query(Image.open("frame.jpg"), box=BOX, since=timedelta(days=90), where={"tape": 7}, timeout=5)
    assert_type(hits[:10][0].time, datetime | None)
    assert_type(archive.query(id="INA/1")[0].id, str | int | None)
    assert_type(archive.query(object="Acme")[0].confidence, float)
    for answer in archive.query_batch([{"id": 1, "image": file, "box": BOX}, {"image": "a.jpg"}]):
        assert_type(answer.rows[0].path, str)
    assert_type(archive.similar(id=2)[0].mirrored, bool)
    assert_type(next(archive.similar_batch(Path("batch.jsonl"))).cause, str | None)
    assert_type(archive.scenes(repeated=True)[0].scene, int)
    assert_type(archive.airings(file), Results[smallobjdb.Airing])
    assert_type(archive.repeats(), Results[smallobjdb.Repeat])
    hits.to_pandas()
    print(hits[0].confidense)  # type: ignore[attr-defined]
    archive.qeury("frame.jpg")  # type: ignore[attr-defined]
    archive.query("frame.jpg", chanel="north")  # type: ignore[call-arg]
    print(smallobjdb.Misspelt)  # type: ignore[attr-defined]
    return hits[0]


def mine_objects(archive: Archive) -> None:
    assert_type(archive.mine(probes=100, timeout=60).new, int)
    sampler = archive.sampler()
    for probe in sampler:
        sampler.update(probe, archive.query(probe))
    assert_type(archive.prior(0)[0].score, float)
    archive.explain("Acme")[0].as_row()
    assert_type(archive.objects(kind=["object", "overlay"])[0].kind, ObjectKind)
    assert_type(archive.events(size="small"), Results[Object])
    assert_type(archive.object("Acme").instances[0], Instance)
    assert_type(archive.parts("Acme"), Results[Object])
    assert_type(archive.instances("Acme")[0], Instance)
    assert_type(archive.review("Acme")[0].box, tuple[float, float, float, float])
    assert_type(archive.objects_in(0)[0], Instance)
    assert_type(archive.timeline("Acme", by="day")[0].seconds, float)
    archive.objects(kind="overlya")  # type: ignore[arg-type]


def curate_objects(archive: Archive, hit: Hit) -> None:
    assert_type(archive.watch(hit, name="Acme", timeout=60), Object)
    assert_type(archive.watch(id="INA/1", box=BOX, name="Acme"), Object)
    assert_type(archive.name("Acme", "Acme Ltd"), Object)
    assert_type(archive.hide(1, "Acme"), list[Object])
    assert_type(archive.preview_merge("Acme", 2).merged, Object)
    assert_type(archive.merge(["Acme", 2]), list[Object])
    assert_type(archive.reject("Acme", picture=hit.picture), Object)
    assert_type(archive.confirm("Acme", picture=hit.picture, box=hit.box), Object)
    assert_type(archive.split("Acme", picture=hit.picture), list[Object])
    assert_type(archive.read_review("coco.json")[0].confirmed, int)
    assert_type(archive.crops("Acme")[0].png, bytes | None)
    assert_type(archive.unwatch("Acme"), Object)


def read_pictures(archive: Archive) -> list[NDArray[np.uint8]]:
    assert archive.picture(0).kind != "foto"  # type: ignore[comparison-overlap]
    for pictures in (archive.pictures(channel="north"), archive.around(0), archive.frames(0)):
        assert_type(pictures[0].width, int)
    if original := archive.original(0):
        assert_type(original.path, Path)
    assert_type(archive.preview(0), bytes)
    assert_type(archive.channels(), list[str])
    archive.holdings(expect="north")[0].as_row()
    return [archive.crop(0, BOX), archive.outline(b"", box=BOX), archive.heat_map(0)]


def maintain_store(archive: Archive) -> None:
    assert_type(archive.info().pictures, int)
    assert_type(archive.list()[0].pictures, int)
    assert_type(next(archive.sources()).complete, bool)
    for failures in (archive.list(failed=True), archive.failures(), archive.partial_failures()):
        assert_type(failures[0].cause, str)
    assert_type(archive.remove(ids=["INA/1", 2])[0].whole, bool)
    assert_type(archive.relocate("old", "new")[0].was, str)
    assert_type(archive.check(timeout=60)[0].problem, str)
    assert_type(archive.compact()[0].bytes, int)
    archive.migrate(timeout=60)
    archive.backup("copy.store", update=True)


def call_functions(archive: Archive) -> None:
    smallobjdb.set_threads(2)
    smallobjdb.backup("tv.store", "copy.store", timeout=60)
    assert_type(smallobjdb.export(archive, "rows.csv", objects=["Acme"]), list[Path])
    assert_type(smallobjdb.report(archive, objects=["Acme", 2], timeout=60), Path)
    smallobjdb.evaluate(archive, "set/")[0].as_row()
    assert_type(smallobjdb.demo().store, Path)
    smallobjdb.serve(archive, port=8000)
