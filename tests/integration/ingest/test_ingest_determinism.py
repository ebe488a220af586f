"""The stored result is independent of the thread count."""

from types import SimpleNamespace

import smallobjdb
from smallobjdb.ingest import pipeline, planner, steps
from smallobjdb.storage.store import Store
from tests.support.ingest_inputs import make_small_photo, write_small_photo, write_still_shots


def ingest_and_dump(path, inputs, threads):
    smallobjdb.set_threads(threads)
    try:
        with smallobjdb.open(path, writable=True) as archive:
            archive.ingest(inputs)
            archive.ingest([(str(n), make_small_photo(n // 3)) for n in range(70)], recording="frames")
            rows = [picture.as_row() for picture in archive.pictures()]
    finally:
        smallobjdb.set_threads(None)
    with Store(path).read() as snapshot:
        values = {name: bytes(value) for name, value in snapshot.iter_entries((b"header/",)) if value is not None}
        return rows, {name: value[:-8].replace(snapshot.uuid.encode(), b"") for name, value in values.items()}


def test_stored_bytes_are_independent_of_thread_count(tmp_path, monkeypatch):
    inputs = [
        write_still_shots(tmp_path / "long.ts", [n % 9 for n in range(70)]),
        write_still_shots(tmp_path / "short.mp4", range(3)),
    ]
    inputs += [write_small_photo(seed, tmp_path / f"{seed}.png") for seed in range(6)]
    monkeypatch.setattr(steps, "MAX_SHORT_VIDEO_BYTES", inputs[0].stat().st_size - 1)
    monkeypatch.setattr(pipeline, "MIN_COMMIT_PIXELS", 2e5)
    monkeypatch.setattr(planner, "time", SimpleNamespace(time=lambda: 1e9))  # Each source records when it went in.
    (rows, values), (other_rows, other_values) = (ingest_and_dump(tmp_path / f"{n}.store", inputs, n) for n in (1, 5))
    assert len(rows) > 100 and rows == other_rows and values.keys() == other_values.keys()
    assert [name for name in values if values[name] != other_values[name]] == []
