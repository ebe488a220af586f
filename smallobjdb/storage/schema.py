"""How a dataclass is stored as a msgpack map, so that renaming a field in Python does not change what is on disk."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from smallobjdb.storage.keyspace import Keyspace, WritableKeyspace


class Schema[T]:
    """The stored name of each field of a dataclass.

        SOURCE = Schema(Source, "id path tracks", renamed={"path": "file"}, nested={"tracks": TRACK})

    `stored` lists the names on disk. `renamed` gives the Python name of each field that differs from its stored name.
    `nested` gives, by stored name, the schema of a field that holds a record, a list of records or None.

    A field that a stored record lacks takes its default, and a stored field that the schema lacks is ignored. Adding a
    field with a default, or dropping one, therefore needs no migration step.
    """

    def __init__(
        self,
        kind: type[T],
        stored: str,
        *,
        renamed: Mapping[str, str] | None = None,
        nested: Mapping[str, Schema[Any]] | None = None,
    ) -> None:
        self._kind, self._nested = kind, nested or {}
        self._attributes = {name: (renamed or {}).get(name, name) for name in stored.split()}
        declared = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
        if mismatched_names := declared ^ set(self._attributes.values()):
            raise TypeError(f"{kind.__name__} and its schema disagree about {', '.join(sorted(mismatched_names))}.")

    def encode(self, record: T) -> dict[str, Any]:
        fields = {name: getattr(record, attribute) for name, attribute in self._attributes.items()}
        return fields | {name: _convert_nested(schema.encode, fields[name]) for name, schema in self._nested.items()}

    def decode(self, fields: Mapping[str, Any]) -> T:
        values = {attribute: fields[name] for name, attribute in self._attributes.items() if name in fields}
        for name in self._nested.keys() & fields.keys():
            values[self._attributes[name]] = _convert_nested(self._nested[name].decode, fields[name])
        return self._kind(**values)

    def read(self, keys: Keyspace, space: str, name: bytes = b"") -> T | None:
        fields = keys.read_record(space, name)
        return None if fields is None else self.decode(fields)

    def write(self, keys: WritableKeyspace, space: str, name: bytes, record: T) -> None:
        keys.put_record(space, name, self.encode(record))


def _convert_nested(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list):
        return [function(item) for item in value]
    return None if value is None else function(value)
