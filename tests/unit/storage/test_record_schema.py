"""Stored names are independent of Python's."""

from dataclasses import dataclass, field

import pytest

from smallobjdb.storage.schema import Schema


@dataclass
class Part:
    size: int


@dataclass
class Whole:
    title: str
    parts: list[Part] = field(default_factory=list)
    best: Part | None = None


PART = Schema(Part, "size")
WHOLE = Schema(Whole, "name parts best", renamed={"name": "title"}, nested={"parts": PART, "best": PART})


@pytest.mark.parametrize(("best", "stored_best"), [(None, None), (Part(2), {"size": 2})])
def test_records_use_stored_field_names(best, stored_best):
    record, stored = Whole("a", [Part(1)], best), {"name": "a", "parts": [{"size": 1}], "best": stored_best}
    assert WHOLE.encode(record) == stored
    assert WHOLE.decode(stored) == record


def test_decode_defaults_missing_fields_and_ignores_unknown_fields():
    assert WHOLE.decode({"name": "a", "dropped": 1}) == Whole("a")


def test_schema_rejects_mismatched_field_names():
    with pytest.raises(TypeError, match="name, title"):
        Schema(Whole, "name parts best")
