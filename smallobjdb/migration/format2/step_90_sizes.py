"""Format 2 counts the bytes of each key space as it writes them. What was copied from format 1 is counted here."""

from smallobjdb.progress import Progress
from smallobjdb.storage.keyspace import Keyspace
from smallobjdb.storage.store import Store


def migrate(old: Keyspace, new: Store, progress: Progress) -> None:
    with new.write() as transaction:
        transaction.recount_sizes()
