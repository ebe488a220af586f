"""The records of a store's identity, format version and counters."""

from dataclasses import dataclass, field, fields
from pathlib import Path

from smallobjdb.errors import Error
from smallobjdb.settings import Settings
from smallobjdb.storage.keyspace import Keyspace, WritableKeyspace
from smallobjdb.storage.schema import Schema

FORMAT_NAME = "smallobjdb"
FORMAT_VERSION = 3
MIN_READABLE_VERSION = 2  # Format 3 only adds key spaces, and record fields that have defaults.


@dataclass
class Header:
    uuid: str
    settings: Settings
    model: str
    """The digest of the model."""
    members: list[list[str]] = field(default_factory=list)
    """The UUID and directory name of each shard of the archive, by shard number. Empty for a standalone store."""
    next_picture: int = 0
    next_source: int = 0
    pictures: int = 0
    """The number of live pictures."""
    features: int = 0
    """The number of indexed features, each counted once for its run."""
    sources: int = 0
    sizes: dict[str, int] = field(default_factory=dict)
    """The bytes of LMDB pages that each key space uses."""
    format_version: int = FORMAT_VERSION
    """A copy of the version in the `format` record, which takes precedence."""
    is_migration_pending: bool = False
    """The store has or had an earlier format, and its indexes have not been updated since."""
    extents: dict[str, int] = field(default_factory=dict)
    """By store UUID, the `next_picture` of each shard at the last write through the shard file."""
    extents_time: float = 0.0
    """When `extents` last changed, in seconds since 1970."""
    region_weights: str = ""
    """The digest of the weights that made the region index."""
    region_end: int = 0
    """The id of the first picture that the region index lacks."""


# Settings are stored under the names that users give to `init`, which never change.
_SETTINGS = Schema(Settings, " ".join(setting.name for setting in fields(Settings)))
_HEADER = Schema(
    Header,
    "uuid settings model roster next_picture next_source pictures features sources sizes format_version "
    "is_migration_pending extents extents_time region_weights region_end",
    renamed={"roster": "members"},
    nested={"settings": _SETTINGS},
)


def read_version(keys: Keyspace) -> int:
    """Return the format version. Raise for another program's database, or a later format."""
    format_record = keys.read_record("format")
    if not isinstance(format_record, dict) or format_record.get("name") != FORMAT_NAME:
        name = format_record.get("name") if isinstance(format_record, dict) else "unknown"
        raise Error(f"{keys.path} is not a smallobjdb store: its format is {name!r}.")
    if format_record["version"] > FORMAT_VERSION:
        raise Error(
            f"The store {keys.path} has format version {format_record['version']}, and this release reads version "
            f"{FORMAT_VERSION}; upgrade smallobjdb to open it."
        )
    return format_record["version"]


def write_version(keys: WritableKeyspace, version: int) -> None:
    keys.put_record("format", b"", {"name": FORMAT_NAME, "version": version})


def read_header(keys: Keyspace) -> Header:
    """Read the header of a store of any released format."""
    version = read_version(keys)
    header = _HEADER.read(keys, "header")
    if header is None:
        raise keys.make_damaged_error("its header is missing")
    header.format_version = version
    header.is_migration_pending |= version < FORMAT_VERSION
    return header


def require_readable_format(path: Path | str, header: Header) -> None:
    if header.format_version < MIN_READABLE_VERSION:
        raise Error(
            f"The store {path} has format version {header.format_version}, which this release cannot read; run "
            "`smallobjdb migrate` on it. `smallobjdb backup` copies it in its present format."
        )


def write_header(keys: WritableKeyspace, header: Header) -> None:
    """Write the header, and mark the store as having the current format."""
    header.format_version = FORMAT_VERSION
    write_version(keys, FORMAT_VERSION)
    _HEADER.write(keys, "header", b"", header)
