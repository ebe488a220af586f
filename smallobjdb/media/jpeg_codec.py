"""JPEG coding of stored photo pixels and of returned pictures. It is the fastest format to decode.

OpenCV is imported on first use, since opening a store must not load it.
"""

import numpy as np
from numpy.typing import NDArray

from smallobjdb.errors import DamagedError

STORED_QUALITY = 68
RECODED_QUALITY = 90  # For pixels that were already compressed once, to avoid visible generation loss.


def encode_preview(rgb: NDArray[np.uint8], quality: int = STORED_QUALITY) -> bytes:
    """Encode (height, width, 3) RGB as a JPEG of the same size."""
    import cv2

    _, jpeg = cv2.imencode(".jpg", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), (cv2.IMWRITE_JPEG_QUALITY, quality))
    return jpeg.tobytes()


def decode_grey(preview: bytes | memoryview) -> NDArray[np.uint8]:
    """Return (height, width) luma."""
    import cv2

    return _decode(preview, cv2.IMREAD_GRAYSCALE)


def decode_rgb(preview: bytes | memoryview) -> NDArray[np.uint8]:
    """Return (height, width, 3) RGB."""
    import cv2

    return _decode(preview, cv2.IMREAD_COLOR_RGB)


def decode_half_rgb(preview: bytes | memoryview) -> NDArray[np.uint8]:
    """Return RGB at half the width and height, which is the stored chroma resolution."""
    import cv2

    return np.asarray(cv2.cvtColor(_decode(preview, cv2.IMREAD_REDUCED_COLOR_2), cv2.COLOR_BGR2RGB), np.uint8)


def _decode(preview: bytes | memoryview, mode: int) -> NDArray[np.uint8]:
    import cv2

    pixels = cv2.imdecode(np.frombuffer(preview, np.uint8), mode) if len(preview) else None
    if pixels is None:
        raise DamagedError("A stored preview cannot be decoded; run `smallobjdb check` on the store.")
    return np.asarray(pixels, np.uint8)
