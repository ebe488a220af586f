"""Format 1 kept no pose with a link, so its links are dropped and every picture is joined again."""

from smallobjdb.progress import Progress
from smallobjdb.storage.keyspace import Keyspace
from smallobjdb.storage.store import Store

REPLACES = ("credit", "joined")


def migrate(old: Keyspace, new: Store, progress: Progress) -> None:
    """The join needs every shard, so it is left to the next `ingest` or `mine`."""
