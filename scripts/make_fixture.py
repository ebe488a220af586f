"""Write tests/stores/format-N.zip for a new version of the format: python -m scripts.make_fixture

It holds a small store of the demo's pictures with something of every kind that is stored, and one picture that is not
in it. A fixture that exists is never replaced.
"""

import tempfile
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

import smallobjdb
from datasets.broadcast import Encoding, write_video
from smallobjdb.demos.synthetic import read_jsonl, write_planted_dataset
from smallobjdb.storage.header import FORMAT_VERSION

FIXTURE = Path(__file__).parents[1] / f"tests/stores/format-{FORMAT_VERSION}.zip"


def populate_store(store: Path, directory: Path) -> Path:
    """Returns the picture that is left out, which shows the object that is named "first"."""
    write_planted_dataset(directory)
    truth = read_jsonl(directory / "truth.jsonl")
    labels = list(dict.fromkeys(row["label"] for row in truth))[:2]
    first, second = ([row for row in truth if row["label"] == label][:5] for label in labels)
    paths = list(dict.fromkeys(directory / row["path"] for row in first + second))
    shots = [np.asarray(Image.open(path)) for path in paths[-2:]]
    write_video(directory / "news.mp4", [(step / 5, shots[step // 20]) for step in range(40)], Encoding())
    with smallobjdb.open(store, writable=True) as archive:
        archive.init(timezone="Europe/Paris", features=500)
        archive.ingest(paths[1:-4], channel="press", time="2026-03-02", meta={"desk": "sport"})
        archive.ingest(paths[-4:-2], channel="south", recording="late", time="2026-03-03T22:00", fps=0.02)
        archive.ingest(directory / "news.mp4", channel="north", time="2026-03-04T20:00")
        archive.ingest(("spare", shots[0][::-1].copy()))
        archive.remove("spare")
        (directory / "cut.jpg").write_bytes(paths[1].read_bytes()[:100])
        archive.ingest(directory / "cut.jpg")
        archive.mine()
        archive.mine(prior="paper", probes=1)
        named_object = archive.name(archive.objects_in(0)[0].object, "first")
        archive.confirm(named_object.id, picture=0)
        archive.watch(directory / second[0]["path"], box=second[0]["box"], name="second")
        watched = archive.watch(directory / second[1]["path"], box=second[1]["box"], name="second")
        archive.reject(watched.id, picture=watched.instances[-1].picture, box=watched.instances[-1].box)
        archive.watch(directory / "news.mp4", name="clip")
        archive.relocate(directory, "/archive")
        archive.compact()
    return paths[0]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        store = Path(name, "old.store")
        unseen = populate_store(store, Path(name, "demo"))
        FIXTURE.parent.mkdir(exist_ok=True)
        with zipfile.ZipFile(FIXTURE, "x", zipfile.ZIP_LZMA) as packed:
            packed.write(unseen, "unseen.jpg")
            for path in store / "smallobjdb.current", *store.glob("*/data.mdb"):
                packed.write(path, path.relative_to(name))


if __name__ == "__main__":
    main()
