"""The TOML file that lists an archive's shards. docs/shards.md specifies it."""

import json
import reprlib
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from smallobjdb.errors import Error, get_error_type
from smallobjdb.media.directory_walk import make_absolute
from smallobjdb.storage.directory import StoreDirectory

DEFAULT_SHARD_FILE_NAME = "shards.toml"
"""A directory that contains a shard file of this name, as a backup does, is opened through that file."""

_EXAMPLE = 'shards = ["a.store", "b.store"]'


@dataclass(frozen=True)
class ShardAddress:
    """One shard as the file gives it."""

    path: Path
    worker: str | None = None
    """The name of the Dask worker that owns it, if the file specifies one."""

    def __str__(self) -> str:
        return f"{self.path} on worker {self.worker}" if self.worker else str(self.path)


def find_shard_file(path: Path) -> Path | None:
    """Return the shard file that a STORE argument refers to, or None for a standalone store."""
    if path.is_dir():
        return (
            path / DEFAULT_SHARD_FILE_NAME
            if (path / DEFAULT_SHARD_FILE_NAME).is_file() and not StoreDirectory(path).contains_store()
            else None
        )
    return path if path.suffix.lower() == ".toml" else None


def read_addresses(file: Path) -> list[ShardAddress]:
    try:
        fields = tomllib.loads(file.read_text("utf-8-sig"))
    except OSError as error:
        raise get_error_type(error)(f"The shard file {file} cannot be read: {error.strerror}.") from None
    except RecursionError:
        raise Error(f"The shard file {file} is nested too deeply; it needs a line such as {_EXAMPLE}.") from None
    except ValueError as error:
        raise Error(f"The shard file {file} is not valid TOML: {error}.") from None
    entries = fields.pop("shards", None)
    if not entries or not isinstance(entries, list):
        raise Error(f"The shard file {file} lists no shards; it needs a line such as {_EXAMPLE}.")
    if fields:
        raise Error(f"The shard file {file} has the key {next(iter(fields))!r}, and `shards` is the only one.")
    addresses = [_parse_address(file, entry) for entry in entries]
    if duplicate := next((address for index, address in enumerate(addresses) if address in addresses[:index]), None):
        raise Error(f"The shard file {file} lists {duplicate} twice.")
    return addresses


def _parse_address(file: Path, entry: object) -> ShardAddress:
    fields: dict[str, Any] = entry if isinstance(entry, dict) else {"path": entry}
    is_text = all(isinstance(value, str) and value and "\0" not in value for value in fields.values())
    if not is_text or fields.keys() - {"worker"} != {"path"}:
        text = reprlib.repr(entry)
        raise Error(f'The shard file {file} lists {text}; give a path, or {{ path = "...", worker = "..." }}.')
    path = make_absolute(file.parent / fields["path"])
    if path.suffix.lower() == ".toml":
        raise Error(f"The shard file {file} lists {path}; a shard is a store, not another shard file.")
    return ShardAddress(path, fields.get("worker"))


def get_members_file(file: Path) -> Path:
    """The sidecar that lists a shard file's shards, so that their loss is detected even if all are deleted."""
    return file.with_name(f"{file.name}.members")


def read_member_names(file: Path) -> list[str]:
    try:
        return get_members_file(file).read_text("utf-8", "surrogateescape").splitlines()
    except FileNotFoundError:
        return []


def write_member_names(file: Path, names: list[str]) -> None:
    with suppress(OSError):  # The directory may be read-only, and a full disk must not stop `remove`.
        if read_member_names(file) != names:
            _replace_file(get_members_file(file), "".join(f"{name}\n" for name in names))


def _replace_file(file: Path, text: str) -> None:
    temporary_file = file.with_name(f"{file.name}.new")
    temporary_file.write_text(text, "utf-8", "surrogateescape")
    temporary_file.replace(file)


def write_addresses(file: Path, addresses: list[ShardAddress]) -> None:
    """Write relative paths, so that the directory can be moved. The shards must be in the directory of `file`."""
    lines = []
    for address in addresses:
        path, worker = (json.dumps(text, ensure_ascii=False) for text in (address.path.name, address.worker))
        lines.append(f"  {{ path = {path}, worker = {worker} }},\n" if address.worker else f"  {path},\n")
    try:
        _replace_file(file, f"shards = [\n{''.join(lines)}]\n")
    except OSError as error:
        raise Error(f"The shard file {file} cannot be written: {error.strerror}.") from None
