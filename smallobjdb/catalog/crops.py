"""Small stored crops that keep a watch, name or correction usable after its pictures are removed."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from smallobjdb import boxes
from smallobjdb.boxes import Box, Pose
from smallobjdb.catalog.instances import get_box
from smallobjdb.catalog.object_records import CONTENTS, CROP_SPACES, CROPS
from smallobjdb.catalog.transaction import CatalogTransaction
from smallobjdb.index.watermarks import Watermark
from smallobjdb.pixels.decoding import read_rgb
from smallobjdb.storage.keyspace import Keyspace, WritableKeyspace, pack_key
from smallobjdb.storage.schema import Schema
from smallobjdb.storage.snapshot import Snapshot

if TYPE_CHECKING:
    from smallobjdb.media.stills import Still

MARGIN = 0.25  # Padding as a fraction of the box's mean side, for features near its edge.
MAX_PIXELS = 50_000  # A larger crop is shrunk to this area, so that no whole photo is kept at full size.

DESIGN, CLIP, EXEMPLAR, CONFIRMED, REJECTED = "design", "clip", "exemplar", "confirmed", "rejected"
POSITIVE_ROLES = DESIGN, EXEMPLAR, CONFIRMED
"""The roles of crops that are positive examples."""


@dataclass(frozen=True, kw_only=True)
class StoredCrop:
    """Crop metadata. The content (a PNG file or a clip's signatures) is stored under a separate key."""

    object: int = 0
    number: int = 0
    """A crop of a confirmed or rejected instance has the number of that correction."""
    role: str
    picture: int | None = None
    """The stored picture that it shows a part of, if any."""
    box: Sequence[float] = ()
    """In the picture or file from which it was cut."""
    pose: Sequence[float] = ()
    """From the object's plane to that picture or file, by rows."""
    window: Sequence[float] = ()
    """The part of that picture or file that the content shows. It is empty until the content has been cut."""
    file_size: Sequence[int] = ()
    """The width and height of the file, if it was cut from one."""
    is_artwork: bool = False
    """The file was a logo on plain or transparent padding, so all the content is the query."""
    searched: Watermark | None = None
    """The watermark of the watch that uses it as a query, or None."""
    look_alikes: Sequence[int] = ()
    """Pictures in which the watch's search identified a hard negative."""
    receiver: int | None = None
    """After a split, the object that receives instances similar to this rejected one."""

    @property
    def extent(self) -> Box:
        x, y, width, height = self.box
        return x, y, width, height

    @property
    def from_plane(self) -> Pose:
        return np.reshape(self.pose, (2, 3)).astype(np.float64)

    def with_geometry(self, box: Box, pose: Pose, window: Sequence[float] = ()) -> StoredCrop:
        return replace(self, box=[*map(float, box)], pose=pose.ravel().tolist(), window=window)

    def compute_content_transform(self, width: int, height: int) -> Pose:
        """Return the transform from source coordinates to content of `width` by `height` pixels."""
        x, y, window_width, window_height = self.window
        return compute_box_transform((x, y, window_width, window_height), (0, 0, width, height))


CROP = Schema(
    StoredCrop, "object number role picture box pose window file_size is_artwork searched look_alikes receiver"
)


def compute_box_transform(source: Box, target: Box) -> Pose:
    """Return the axis-aligned transform that maps `source` onto `target`."""
    x, y = target[2] / source[2], target[3] / source[3]
    return np.array([[x, 0.0, target[0] - x * source[0]], [0.0, y, target[1] - y * source[1]]])


def read_crops(keys: Keyspace, object_id: int | None = None) -> list[StoredCrop]:
    """Return the crops of `object_id`, or of all objects, oldest first."""
    return [
        CROP.decode(fields) for _, fields in keys.iter_records(CROPS, b"" if object_id is None else pack_key(object_id))
    ]


def write_crop(keys: WritableKeyspace, crop: StoredCrop, content: bytes | None = None) -> None:
    CROP.write(keys, CROPS, pack_key(crop.object, crop.number), crop)
    if content is not None:
        keys.put(CONTENTS, pack_key(crop.object, crop.number), content)


def delete_crop(keys: WritableKeyspace, crop: StoredCrop) -> None:
    for space in CROP_SPACES:
        keys.delete(space, pack_key(crop.object, crop.number))


def read_content(keys: Keyspace, crop: StoredCrop) -> bytes:
    return bytes(keys.require_value(CONTENTS, pack_key(crop.object, crop.number)))


def read_pixels(keys: Keyspace, crop: StoredCrop) -> NDArray[np.uint8]:
    """RGB, or RGBA for a design that has transparent parts."""
    from PIL import Image

    return np.asarray(Image.open(io.BytesIO(read_content(keys, crop)), formats=["PNG"]))


def encode_crop(pixels: NDArray[np.uint8], size: tuple[int, int], box: Box) -> tuple[Box, bytes]:
    """Return the window and PNG content of a padded crop around `box`. `size` is the display size of `pixels`."""
    from PIL import Image

    display_box, pixel_box = (0, 0, *size), (0, 0, pixels.shape[1], pixels.shape[0])
    padded_box = boxes.clip_box(boxes.pad_box(box, MARGIN * math.sqrt(boxes.compute_area(box))), *size)
    x, y, width, height = boxes.map_box(compute_box_transform(display_box, pixel_box), padded_box)
    left, top = max(int(x), 0), max(int(y), 0)
    image = Image.fromarray(pixels[top : math.ceil(y + height), left : math.ceil(x + width)])
    window = boxes.map_box(compute_box_transform(pixel_box, display_box), (left, top, *image.size))
    if (scale := math.sqrt(MAX_PIXELS / math.prod(image.size))) < 1:
        image = image.resize(
            (math.ceil(scale * image.width), math.ceil(scale * image.height)), Image.Resampling.LANCZOS
        )
    image.save(file := io.BytesIO(), "PNG")
    return window, file.getvalue()


def encode_still_crop(still: Still, box: Box) -> tuple[Box, bytes]:
    pixels = still.rgb if still.alpha is None else np.dstack([still.rgb, still.alpha])
    return encode_crop(pixels, (still.width, still.height), box)


def encode_stored_crop(snapshot: Snapshot, picture: int, box: Box) -> tuple[Box, bytes]:
    row = snapshot.pictures[picture]
    return encode_crop(read_rgb(snapshot, picture), (int(row["width"]), int(row["height"])), box)


def materialise_crop(transaction: CatalogTransaction, crop: StoredCrop) -> StoredCrop:
    """Extract the content of `crop` from its stored picture, and write both."""
    assert crop.picture is not None
    window, content = transaction.archive.call_owner_shard(crop.picture, encode_stored_crop, crop.extent)
    write_crop(transaction, crop := replace(crop, window=window), content)
    return crop


def store_instance_crop(
    transaction: CatalogTransaction,
    object_id: int,
    row: np.void,
    role: str,
    number: int = 0,
    receiver: int | None = None,
) -> StoredCrop:
    """Store a crop of the instance `row`. If `number` is 0, a new number is allocated."""
    crop = StoredCrop(
        object=object_id,
        number=number or transaction.allocate_number(),
        role=role,
        picture=int(row["picture"]),
        receiver=receiver,
    )
    return materialise_crop(transaction, crop.with_geometry(get_box(row), row["pose"]))
