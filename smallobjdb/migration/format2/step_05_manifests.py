"""Format 1 gave each segmented index a manifest of its own kind. The segments themselves are unchanged."""

from smallobjdb.index.minibof import layout as minibof
from smallobjdb.index.rmmh import tables as rmmh
from smallobjdb.index.segments import Segment, SegmentManifest
from smallobjdb.progress import Progress
from smallobjdb.storage.keyspace import Keyspace
from smallobjdb.storage.store import Store

# The RMMH tables are dropped. The next writer rebuilds them, and until then readers build them in memory.
REPLACES = ("scenes.lists", "rmmh.sift", "rmmh-runs.sift", "rmmh-table.sift")


def migrate(old: Keyspace, new: Store, progress: Progress) -> None:
    with new.write() as transaction:
        if lists := old.read_record("scenes.lists"):
            segments = [
                Segment(*(block[name] for name in ("id", "codebook", "first", "end", "pictures", "removed")))
                for block in lists["blocks"]
            ]
            manifest = SegmentManifest(
                segments, lists["codebook"], lists["learnt_from"], lists["removed"], lists["next_id"]
            )
            minibof.SPACES.publish_manifest(transaction, manifest)
        if index := old.read_record("rmmh.sift"):
            rmmh.SPACES.publish_manifest(transaction, SegmentManifest(quantiser=index["tables"]))
