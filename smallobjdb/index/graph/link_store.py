"""Storage of the match graph's links. A link maps a box in one picture into another by a similarity transform.

A link is stored under both of its pictures. All the links of one picture are one value.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from smallobjdb.index.watermarks import JoinWatermark
from smallobjdb.storage.ids import get_shard_number, to_local_id
from smallobjdb.storage.keyspace import pack_key, unpack_key
from smallobjdb.storage.snapshot import Snapshot, Transaction

SPACE = "link"
WATERMARK = JoinWatermark("linked")
MAX_LINKS = 64  # per picture, by score; bounds the value of a picture that many others match
# A link within both limits preserves its screen row, as the links of overlays and tickers do.
MAX_ROW_SHIFT, MAX_ROW_DISTORTION = 1.5, 0.08  # vertical shift in working pixels; scale change plus rotation

STORED_LINK = np.dtype(
    [
        ("partner", "<i8"),
        ("box", "<f2", 4),  # in this picture, in working pixels
        ("target", "<f2", 2),  # where the box's centre lies in the partner, in working pixels
        ("rotation", "<f2", 2),  # scale * (cos, sin) of the rotation from this picture to the partner
        ("score", "<f2"),  # about the number of independent matches
    ]
)
LINK = np.dtype([("picture", "<i8"), *STORED_LINK.descr])
"""A stored link with its source picture. Both ids are global."""

Links = NDArray[np.void]


def reverse_links(links: Links) -> Links:
    """Return the links with source and partner swapped."""
    box, (cos, sin) = links["box"].astype(np.float32), links["rotation"].astype(np.float32).T
    size = np.hypot(box[:, 2:] * cos[:, None], box[:, :1:-1] * sin[:, None])
    other = links.copy()
    other["picture"], other["partner"] = links["partner"], links["picture"]
    other["box"] = np.column_stack([links["target"] - size / 2, size]).clip(-(2**15), 2**15)
    other["target"] = box[:, :2] + box[:, 2:] / 2
    other["rotation"] = np.column_stack([cos, -sin]) / (cos * cos + sin * sin)[:, None]
    return other


def _read_rows(snapshot: Snapshot, name: bytes) -> NDArray[np.void]:
    return np.frombuffer(snapshot.get_value(SPACE, name) or b"", STORED_LINK)


def _write_rows(transaction: Transaction, name: bytes, rows: NDArray[np.void]) -> None:
    if not len(rows):
        transaction.delete(SPACE, name)
    elif transaction.get_value(SPACE, name) != rows.tobytes():
        transaction.put(SPACE, name, rows.tobytes())


def add_links(transaction: Transaction, links: Links) -> None:
    """Merge links into their pictures' lists. Idempotent and independent of order."""
    links = links[np.argsort(links["picture"], kind="stable")]
    rows = links[list(STORED_LINK.names or ())].astype(STORED_LINK)
    rows["partner"] = transaction.convert_portable_ids(links["partner"])
    pictures, starts = np.unique(links["picture"], return_index=True)
    for picture, new in zip(
        transaction.convert_portable_ids(pictures).tolist(), np.split(rows, starts[1:]), strict=False
    ):
        records = np.concatenate([_read_rows(transaction, pack_key(picture)), new]).view(f"V{STORED_LINK.itemsize}")
        distinct = np.unique(records).view(STORED_LINK)
        _write_rows(transaction, pack_key(picture), distinct[np.argsort(-distinct["score"], kind="stable")[:MAX_LINKS]])


def read_links(snapshot: Snapshot, pictures: NDArray[np.int64]) -> Links:
    """Read the links of this store's `pictures`. Partners may be removed, or on a shard that is not open."""
    parts = [
        snapshot.get_value(SPACE, pack_key(picture)) or b""
        for picture in snapshot.convert_portable_ids(pictures).tolist()
    ]
    rows = np.frombuffer(b"".join(parts), STORED_LINK)
    links = np.empty(len(rows), LINK)
    links[list(STORED_LINK.names or ())] = rows
    links["picture"] = pictures.repeat([len(part) // STORED_LINK.itemsize for part in parts])
    links["partner"] = snapshot.convert_portable_ids(rows["partner"])
    return links


def delete_links(transaction: Transaction, pictures: ArrayLike) -> None:
    """Delete the links of removed pictures, and those of their reverse links that are in this store."""
    removed = transaction.convert_portable_ids(np.asarray(pictures, np.int64))
    partners = set()
    for picture in removed.tolist():
        partners.update(_read_rows(transaction, pack_key(picture))["partner"].tolist())
        transaction.delete(SPACE, pack_key(picture))
    for partner in sorted(partners - set(removed.tolist())):
        rows = _read_rows(transaction, pack_key(partner))
        _write_rows(transaction, pack_key(partner), rows[~np.isin(rows["partner"], removed)])


def clear_links(transaction: Transaction) -> None:
    """Delete all links and the watermark, so that the next update joins every picture."""
    transaction.clear(SPACE)
    transaction.delete(WATERMARK.space)


def check_links(snapshot: Snapshot) -> Iterator[str]:
    WATERMARK.read(snapshot)
    alive = snapshot.rows.load_all()["alive"]
    for name in snapshot.iter_keys(SPACE):
        (picture,) = unpack_key(name)
        if len(snapshot.require_value(SPACE, name)) % STORED_LINK.itemsize:
            yield f"the links of picture {picture} have the wrong size"
        if get_shard_number(picture) or not (to_local_id(picture) < len(alive) and alive[to_local_id(picture)]):
            yield f"removed picture {picture} still has links"
