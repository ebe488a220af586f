"""An object's artwork, for pages and reports that must show it without an instance."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from smallobjdb.api import Archive
from smallobjdb.catalog.crops import DESIGN, EXEMPLAR
from smallobjdb.media.stills import convert_array_to_still


def read_artwork(archive: Archive, object_id: int) -> NDArray[np.uint8] | None:
    """Return the RGB pixels of the first design, or else of the first retained exemplar, or None."""
    crops = archive.crops(object_id)
    for content in (crop.png for role in (DESIGN, EXEMPLAR) for crop in crops if crop.role == role):
        if content:
            pixels = np.asarray(Image.open(io.BytesIO(content), formats=["PNG"]))
            return convert_array_to_still(pixels, pixels.size).rgb
    return None
