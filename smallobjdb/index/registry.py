"""Every index of a store. To add one, subclass `protocol.Index` in a package of its own and list it here."""

from smallobjdb.index.clips.links import RepeatLinks
from smallobjdb.index.clips.writer import ClipHashes
from smallobjdb.index.graph.writer import MatchGraph
from smallobjdb.index.ivf.writer import InvertedFile
from smallobjdb.index.minibof.writer import MiniBofLists
from smallobjdb.index.protocol import Index
from smallobjdb.index.regions.writer import RegionIndex
from smallobjdb.index.rmmh.writer import RmmhTables
from smallobjdb.index.scenes.groups import SceneLinks
from smallobjdb.settings import Settings

# They are called in this order, so an index comes after those that it reads.
_INDEXES: list[Index] = [
    InvertedFile(),
    RegionIndex(),
    RmmhTables(),
    MiniBofLists(),
    SceneLinks(),
    ClipHashes(),
    RepeatLinks(),
    MatchGraph(),
]


def list_indexes(settings: Settings) -> list[Index]:
    """The indexes that a store with these settings keeps."""
    return [index for index in _INDEXES if not (index.needs_features and settings.scenes_only)]
