"""The library API for integrations: item ids, content types, pagination and argument validation."""

import inspect
import io
import tempfile

import numpy as np
import pytest
from PIL import Image

import smallobjdb
from smallobjdb.items import Item
from tests.support.ingest_inputs import get_statuses, make_small_photo, write_small_photo, write_still_shots


def get_ids(rows):
    return [row.meta["id"] for row in rows]


def test_item_accepts_every_content_type_and_overrides_labels(archive, tmp_path, monkeypatch):
    video, picture = write_still_shots(tmp_path / "a.mp4", [0, 1]), write_small_photo(2, tmp_path / "a.png")
    (spool := tmp_path / "spool").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(spool))

    def generate_items():
        yield Item(1, picture, channel="south", time="2026-03-05", meta={"tape": 7})
        yield Item(2, picture.read_bytes())
        yield Item(3, Image.fromarray(make_small_photo(3)).convert("P"))
        yield Item(4, make_small_photo(4))
        yield Item(5, video.read_bytes())
        with video.open("rb") as file:
            yield Item(6, file)
        yield Item(7, io.BytesIO(b"not a picture"))

    outcomes = archive.ingest(generate_items(), channel="north", time="2026-03-02")
    assert [(outcome.id, outcome.status) for outcome in outcomes] == [
        *((n, "added") for n in range(1, 7)),
        (7, "failed"),
    ]
    rows = archive.list()
    assert [row.kind for row in rows] == ["photo"] * 4 + ["video"] * 2
    assert [(row.path, row.channel, row.time.day) for row in rows[:2]] == [
        (str(picture), "south", 5),
        ("2", "north", 2),
    ]
    assert rows[0].meta == {"tape": 7, "id": 1} and list(spool.iterdir()) == []
    assert get_statuses(archive.ingest(generate_items()))[:6] == ["unchanged"] * 6


def test_new_content_replaces_the_item_with_the_same_id(archive, tmp_path):
    archive.ingest([Item("INA/1", make_small_photo(0)), Item("INA/1/thumb", make_small_photo(1))])
    assert get_statuses(archive.ingest(Item("INA/1", make_small_photo(0), channel="north"))) == ["updated"]
    assert get_statuses(archive.ingest(Item("INA/1", b"damaged"))) == ["failed"] and len(archive.list()) == 2
    versions = [write_still_shots(tmp_path / "a.ts", [2, 3]), make_small_photo(4), make_small_photo(0)]
    assert get_statuses(archive.ingest(Item("INA/1", content) for content in versions)) == ["replaced"] * 3
    assert get_ids(archive.list()) == ["INA/1/thumb", "INA/1"] and archive.info().pictures == 2
    assert archive.remove(ids=[], channel="north") == archive.remove(ids="INA") == []
    assert len(archive.remove("INA/1")) == 1 and get_ids(archive.list()) == ["INA/1/thumb"]
    assert get_statuses(archive.ingest(Item("INA/1", make_small_photo(0)))) == ["removed"]
    assert get_statuses(archive.ingest(Item("INA/1", make_small_photo(5)))) == ["added"] and archive.check() == []


def test_path_and_item_of_one_file_share_a_source(archive, tmp_path):
    path = write_small_photo(0, tmp_path / "a.png")
    archive.ingest(path)
    assert get_statuses(archive.ingest(Item(9, path))) == ["updated"]
    assert get_statuses(archive.ingest(path)) == ["duplicate"]
    archive.relocate(path, tmp_path / "b.png")
    assert [row.path for row in archive.remove(ids=[9])] == [str(tmp_path / "b.png")]


def test_where_accepts_lists_and_results_paginate(archive):
    archive.ingest(Item(n, make_small_photo(n), meta={"desk": n % 2}) for n in range(6))
    assert get_ids(archive.list(where={"id": [1, 2, 5], "desk": 1})) == [1, 5]
    assert get_ids(archive.pictures(where={"id": np.array([1, 2])})) == [2, 1]
    assert archive.list(where={"id": []}) == []
    assert get_ids(archive.list(limit=2, offset=3)) == get_ids(archive.sources(offset=3, limit=2)) == [3, 4]


PUBLIC_METHODS = [
    name for name, _ in inspect.getmembers(smallobjdb.Archive, inspect.isfunction) if not name.startswith("_")
]


@pytest.mark.parametrize("name", [name for name in PUBLIC_METHODS if name != "close"])
def test_no_method_raises_a_bare_type_error(name, tmp_path_factory):
    with smallobjdb.open(tmp_path_factory.getbasetemp() / "wrong.store", writable=True) as archive:
        method = getattr(archive, name)
        parameters = inspect.signature(method).parameters.values()
        keyword_parameters = [
            parameter
            for parameter in parameters
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        ]
        for invalid_name in ["no_such_option", *(parameter.name for parameter in keyword_parameters)]:
            with pytest.raises(smallobjdb.Error):
                method(
                    **{
                        parameter.name: object()
                        for parameter in keyword_parameters
                        if parameter.default is parameter.empty
                    }
                    | {invalid_name: object()}
                )


@pytest.mark.parametrize(
    "call",
    [
        lambda archive: archive.list(limit="5"),
        lambda archive: archive.list(offset=-1),
        lambda archive: archive.list(where="desk=sport"),
        lambda archive: archive.list(channel=[1]),
        lambda archive: archive.list(since=2026),
        lambda archive: archive.ingest(None),
        lambda archive: archive.ingest(b"a.jpg"),
        lambda archive: archive.ingest(iter([5])),
        lambda archive: archive.ingest("a.jpg", force="no"),
        lambda archive: archive.init(features="many"),
        lambda archive: archive.query(make_small_photo(0), box=(1, 2, 3)),
        lambda archive: archive.remove(iter([5])),
        lambda archive: Item("a", 5),
        lambda archive: Item("a", io.StringIO()),
        lambda archive: Item(None, b""),
        lambda archive: Item("a"),
        lambda archive: smallobjdb.set_threads("2"),
    ],
)
def test_invalid_argument_raises_usage_error(archive, call):
    with pytest.raises(smallobjdb.UsageError):
        call(archive)
