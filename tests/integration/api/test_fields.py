"""User-defined fields keep their types, and `where` matches them."""

from datetime import date

import numpy as np

from smallobjdb import Item
from tests.support.pictures import render_photo

FIELDS = {"tape": 7, "gain": 0.5, "live": True, "note": None, "tags": ["news", 2026], "code": "007", "rights": {"a": 1}}


def test_fields_keep_their_types(archive):
    converted = {"count": np.int64(3), "gap": np.nan, "day": date(2026, 3, 2), "serial": 1 << 70, "pair": (1, 2)}
    item = Item("a", render_photo(0), meta=FIELDS)
    archive.ingest(item, meta=converted)
    expected = {"count": 3, "gap": None, "day": "2026-03-02", "serial": str(1 << 70), "pair": [1, 2]}
    assert repr(archive.picture(0).meta) == repr(expected | FIELDS | {"id": "a"})
    assert archive.ingest(item, meta=converted)[0].status == "unchanged"


def test_where_matches_values_by_text_and_lists_by_element(archive):
    archive.ingest([Item("a", render_photo(0), meta=FIELDS), Item("b", render_photo(1), meta={"tape": "7"})])
    for where, expected_ids in [
        ({"tape": 7}, "ab"),
        ({"tape": "7"}, "ab"),
        ({"tape": 7.0}, "ab"),
        ({"code": 7}, ""),
        ({"live": "true"}, "a"),
        ({"note": None}, "a"),
        ({"tags": "news"}, "a"),
        ({"tags": ["sport", "2026"]}, "a"),
        ({"tags": "sport"}, ""),
    ]:
        for rows in (archive.pictures(where=where), archive.list(where=where)):
            assert "".join(sorted(row.id for row in rows)) == expected_ids, where
    archive.ingest(Item("a", render_photo(0), meta={"tags": ["sport"]}))
    assert [len(archive.pictures(where={"tags": tag})) for tag in ("news", "sport")] == [0, 1]
    assert archive.check() == []


def test_timeline_groups_by_fields_of_mixed_types(archive):
    tags = [["news", "sport"], 7, "weather"]
    archive.ingest([Item(seed, render_photo(seed, 1), meta={"tag": tag}) for seed, tag in enumerate(tags)])
    archive.watch(picture=0, box=(110, 70, 100, 100), name="Logo")
    assert {row.meta["tag"] for row in archive.timeline("Logo", by="tag")} == {"news, sport", "7", "weather"}
