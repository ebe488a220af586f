"""`Still`, a decoded picture at working size, and its construction from arrays of any size."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.typing import NDArray

from smallobjdb.errors import UnreadableError
from smallobjdb.features.keypoint_format import MAX_PICTURE_SIDE

MAX_REGULAR_ASPECT = 2  # The pixel budget of a more elongated picture, such as a panorama, grows in proportion,
MAX_ELONGATED_PIXELS = 16_000_000  # up to this limit.
BACKGROUND_LEVELS = (255, 0, 128)  # Background grey levels for transparent artwork, in order of preference.
FULL_CONTRAST_LEVELS = 64  # Outline contrast is capped at this when backgrounds are compared.

# The transform for each EXIF orientation. Orientations 5 to 8 swap width and height.
_TO_UPRIGHT: dict[int, Callable[[NDArray], NDArray]] = {
    2: lambda array: cv2.flip(array, 1),
    3: lambda array: cv2.flip(array, -1),
    4: lambda array: cv2.flip(array, 0),
    5: cv2.transpose,
    6: lambda array: cv2.rotate(array, cv2.ROTATE_90_CLOCKWISE),
    7: lambda array: cv2.flip(cv2.transpose(array), -1),
    8: lambda array: cv2.rotate(array, cv2.ROTATE_90_COUNTERCLOCKWISE),
}


@dataclass(frozen=True, eq=False)
class Artwork:
    """A picture with transparency, before it is scaled to working size or composited."""

    rgb: NDArray[np.uint8]
    """(height, width, 3), not premultiplied. Values are arbitrary where `alpha` is 0."""
    alpha: NDArray[np.uint8]
    """(height, width)"""


@dataclass(frozen=True, eq=False)
class Still:
    rgb: NDArray[np.uint8]
    """(h, w, 3) at working size."""
    grey: NDArray[np.uint8]
    """(h, w) at working size."""
    width: int
    """As displayed: full size, upright, square pixels."""
    height: int
    alpha: NDArray[np.uint8] | None = None
    """(h, w) at working size, if the picture has transparency. `rgb` and `grey` are then composited."""
    artwork: Artwork | None = None
    """Set with `alpha` for a query picture. It has the displayed size, up to `pictures.MAX_ARTWORK_PIXELS`."""

    @property
    def zoom(self) -> float:
        """Working pixels per displayed pixel."""
        return self.grey.shape[1] / self.width


def compute_working_size(width: int, height: int, max_pixels: int) -> tuple[int, int]:
    """Return the largest size of this aspect ratio within `max_pixels` (more if elongated). It never upscales."""
    elongation = max(width, height) / min(width, height) / MAX_REGULAR_ASPECT
    max_pixels = max(max_pixels, min(int(max_pixels * elongation), MAX_ELONGATED_PIXELS))
    zoom = min(1.0, math.sqrt(max_pixels / (width * height)), MAX_PICTURE_SIDE / max(width, height))
    # The height follows the rounded width, so that one zoom serves both axes.
    for scaled_width in range(min(max_pixels, math.floor(width * zoom + 1e-6)), 1, -1):
        scaled_height = max(1, round(height * scaled_width / width))
        if scaled_width * scaled_height <= max_pixels:
            return scaled_width, scaled_height
    return 1, min(max(1, round(height / width)), max_pixels, MAX_PICTURE_SIDE)


def convert_array_to_still(array: NDArray[np.uint8], max_pixels: int) -> Still:
    """Convert (h, w, 3) RGB, (h, w, 4) RGBA or (h, w) grey. The result shares no memory with `array`."""
    if not isinstance(array, np.ndarray):
        raise UnreadableError(f"array must be a numpy array, got {type(array).__name__}")
    if array.dtype != np.uint8:
        raise UnreadableError(f"array must have dtype uint8, got {array.dtype}")
    if array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)) or array.size == 0:
        raise UnreadableError(f"array must have shape (height, width, 3), got {array.shape}")
    height, width = array.shape[:2]
    array = array.copy()
    return attach_artwork(make_still(array, width, height, max_pixels), array)


def attach_artwork(still: Still, array: NDArray[np.uint8]) -> Still:
    """Add views of the upright `array` that `still` was made from, if it has transparency."""
    return still if still.alpha is None else replace(still, artwork=Artwork(array[..., :3], array[..., 3]))


def make_still(array: NDArray[np.uint8], width: int, height: int, max_pixels: int) -> Still:
    """Convert upright grey, RGB or RGBA of any size. `width` and `height` are the displayed size."""
    size, alpha = compute_working_size(width, height, max_pixels), None
    if array.shape[2:] == (4,):
        array, alpha = _composite_on_background(array)
    array, alpha = resize_antialiased(array, size), None if alpha is None else resize_antialiased(alpha, size)
    if array.shape[2:] == (3,):
        return Still(array, np.asarray(cv2.cvtColor(array, cv2.COLOR_RGB2GRAY)), width, height, alpha)
    return Still(np.asarray(cv2.cvtColor(array, cv2.COLOR_GRAY2RGB)), array.reshape(array.shape[:2]), width, height)


def apply_orientation(array: NDArray[np.uint8], orientation: int) -> NDArray[np.uint8]:
    return _TO_UPRIGHT[orientation](array) if orientation in _TO_UPRIGHT else array


def compute_upright_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return size[::-1] if 5 <= orientation <= 8 else size


def resize_antialiased(array: NDArray[np.uint8], size: tuple[int, int]) -> NDArray[np.uint8]:
    """Resize without aliasing. Repeated halving comes first, as it is several times faster than area averaging."""
    while array.shape[1] >= 2 * size[0] and array.shape[0] >= 2 * size[1]:
        # With an odd side the two-tap filter still averages nearly every pixel, and keeps the edges in place.
        half = (array.shape[1] + 1) // 2, (array.shape[0] + 1) // 2
        array = np.asarray(cv2.resize(array, half, interpolation=cv2.INTER_LINEAR))
    if array.shape[1::-1] != size:
        array = np.asarray(cv2.resize(array, size, interpolation=cv2.INTER_AREA))
    return np.ascontiguousarray(array)


def _composite_on_background(rgba: NDArray[np.uint8]) -> tuple[NDArray[np.uint8], NDArray[np.uint8] | None]:
    """Return RGB composited on the grey that contrasts most with the outline, and alpha (None if unused)."""
    rgb, alpha = np.asarray(cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB), np.uint8), np.ascontiguousarray(rgba[..., 3])
    if alpha.min() == 255 or alpha.max() == 0:  # Some programs write an unused fourth channel as zeros.
        return rgb, None
    opaque_mask = alpha > alpha.max() // 2
    outline = opaque_mask & (cv2.erode(opaque_mask.view(np.uint8), np.ones((5, 5), np.uint8)) == 0)
    levels = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)[outline if outline.any() else opaque_mask].astype(np.int32)
    background_level = max(
        BACKGROUND_LEVELS, key=lambda level: np.abs(levels - level).clip(max=FULL_CONTRAST_LEVELS).mean() // 4
    )
    opacity = cv2.merge([alpha] * 3)
    background = cv2.convertScaleAbs(cv2.bitwise_not(opacity), alpha=background_level / 255)
    return np.asarray(cv2.add(cv2.multiply(rgb, opacity, scale=1 / 255), background)), alpha
