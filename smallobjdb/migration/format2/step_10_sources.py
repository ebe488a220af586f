"""Format 2 records where each time came from, indexes videos by airing, and marks the sources to be refreshed."""

from itertools import islice

from smallobjdb.progress import Progress
from smallobjdb.storage import sources
from smallobjdb.storage.keyspace import Keyspace
from smallobjdb.storage.store import Store

_MAX_COMMIT_SOURCES = 20_000


def migrate(old: Keyspace, new: Store, progress: Progress) -> None:
    remaining = sources.iter_sources(old)
    while batch := list(islice(remaining, _MAX_COMMIT_SOURCES)):
        with new.write() as transaction:
            for source in batch:
                source.time_source = None if source.time is None else "given"
                source.length = max((track.reached for track in source.tracks), default=0.0)
                source.migrated = not source.removed
                if len(source.tracks) == 1:  # In format 1 a lone programme's name was not its channel.
                    source.tracks[0].name = None
                sources.write_source(transaction, source)
            progress("sources", batch[-1].id + 1, transaction.header.next_source)
