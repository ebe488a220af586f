"""The stored record of a region, and the geometry of its parallelogram."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

WEIGHTS_DIRECTORY = Path(__file__).with_name("weights")
EMBEDDING_SIZE = 128
EMBEDDING_SCALE = 360.0  # 127 steps span four standard deviations of a unit vector's component.

REGION = np.dtype(
    [
        ("quad", "<f4", (2, 3)),  # the affine map from the square [-1, 1] x [-1, 1] to the picture as displayed
        ("frame_mask", "<u4"),  # a bit for each picture of its run that shows it
        ("score", "u1"),  # the detector's, times 255
        ("is_group", "?"),  # a whole logo, phrase or panel, as opposed to one word, character or symbol
        ("embedding", "i1", EMBEDDING_SIZE),  # a unit vector times EMBEDDING_SCALE
    ]
)

type Regions = NDArray[np.void]
type Quads = NDArray[Any]
"""(..., 2, 3) parallelograms. The columns are the half-axis along the text, the other half-axis, and the centre."""


def decode_embeddings(embeddings: NDArray[np.int8]) -> NDArray[np.float32]:
    """Return vectors of about unit length."""
    return np.multiply(embeddings, np.float32(1 / EMBEDDING_SCALE), dtype=np.float32)


def expand_frame_masks(masks: NDArray[np.uint32]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """For each set bit, in order, return the index of its mask and its picture's offset in the run."""
    indices, offsets = np.nonzero(np.unpackbits(masks.astype("<u4").view(np.uint8), bitorder="little").reshape(-1, 32))
    return indices, offsets


def convert_boxes_to_quads(boxes: NDArray[np.floating]) -> NDArray[np.float64]:
    quads = np.zeros((*boxes.shape[:-1], 2, 3))
    quads[..., 0, 0], quads[..., 1, 1] = boxes[..., 2] / 2, boxes[..., 3] / 2
    quads[..., 2] = boxes[..., :2] + boxes[..., 2:] / 2
    return quads


def compute_bounding_boxes(quads: Quads) -> NDArray[np.float64]:
    half_sizes = np.abs(quads[..., 0], dtype=np.float64) + np.abs(quads[..., 1])
    return np.concatenate([quads[..., 2] - half_sizes, 2 * half_sizes], axis=-1)


def invert_quads(quads: Quads) -> NDArray[np.float64]:
    """Return the affine maps from the picture to each quad's unit square."""
    linear = np.linalg.inv(quads[..., :2].astype(np.float64))
    return np.concatenate([linear, -linear @ quads[..., 2:]], axis=-1)


@functools.cache
def compute_weights_digest() -> str:
    """Identifies the weights that regions and their signatures depend on."""
    return xxhash.xxh3_128_hexdigest(b"".join(path.read_bytes() for path in sorted(WEIGHTS_DIRECTORY.iterdir())))
