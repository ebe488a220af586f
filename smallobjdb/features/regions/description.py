"""From a parallelogram of pixels to an embedding."""

import numpy as np
from numpy.typing import NDArray

from smallobjdb.features.regions.records import EMBEDDING_SCALE, EMBEDDING_SIZE, Quads
from smallobjdb.features.regions.runtime import run_network
from smallobjdb.jit import kernel
from smallobjdb.threads import map_slices

PATCH_HEIGHT, PATCH_WIDTH, PATCH_MARGIN = 32, 96, 1.15
_CONTRAST_FLOOR = 0.02 * 255  # It is added to the standard deviation, so that noise in a flat patch is not amplified.
_MAX_SUBSAMPLES = 4  # along each axis of a patch's pixel
_BATCH_SIZE = 16  # Larger batches leave the CPU's cache.

type Patches = NDArray[np.float32]
"""(n, PATCH_HEIGHT, PATCH_WIDTH), each with zero mean and about unit variance."""


@kernel
def _sample_patches(grey: NDArray[np.uint8], warps: NDArray[np.float32], patches: Patches) -> None:
    max_x, max_y, half = np.float32(grey.shape[1] - 1), np.float32(grey.shape[0] - 1), np.float32(0.5)
    for index in range(len(warps)):
        warp, patch = warps[index], patches[index]
        columns = int(min(max(np.hypot(warp[0, 0], warp[1, 0]) * 2 / PATCH_WIDTH + 0.75, 1), _MAX_SUBSAMPLES))
        rows = int(min(max(np.hypot(warp[0, 1], warp[1, 1]) * 2 / PATCH_HEIGHT + 0.75, 1), _MAX_SUBSAMPLES))
        u_step, v_step = np.float32(2 * PATCH_MARGIN / PATCH_WIDTH), np.float32(2 * PATCH_MARGIN / PATCH_HEIGHT)
        patch[:] = 0
        for row in range(PATCH_HEIGHT * rows):
            v, line = np.float32((row + 0.5) / rows * v_step - PATCH_MARGIN), patch[row // rows]
            for subsample in range(columns):
                first_u = np.float32((subsample + 0.5) / columns * u_step - PATCH_MARGIN)
                for column in range(PATCH_WIDTH):
                    u = first_u + np.float32(column) * u_step
                    depth = np.float32(1) / max(warp[2, 0] * u + warp[2, 1] * v + warp[2, 2], np.float32(0.1))
                    x = min(max((warp[0, 0] * u + warp[0, 1] * v + warp[0, 2]) * depth - half, np.float32(0)), max_x)
                    y = min(max((warp[1, 0] * u + warp[1, 1] * v + warp[1, 2]) * depth - half, np.float32(0)), max_y)
                    left, top = np.uint32(x), np.uint32(y)
                    right, bottom = np.uint32(min(x + np.float32(1), max_x)), np.uint32(min(y + np.float32(1), max_y))
                    x, y = x - np.float32(left), y - np.float32(top)
                    upper = np.float32(grey[top, left]) * (np.float32(1) - x) + np.float32(grey[top, right]) * x
                    lower = np.float32(grey[bottom, left]) * (np.float32(1) - x) + np.float32(grey[bottom, right]) * x
                    line[column] += upper + y * (lower - upper)
        values, mean, variance = patch.reshape(-1), np.float32(0), np.float32(0)
        for position in range(len(values)):
            mean += values[position]
        mean /= np.float32(len(values))
        for position in range(len(values)):
            variance += (values[position] - mean) ** 2
        gain = np.float32(1 / (np.sqrt(variance / len(values)) + _CONTRAST_FLOOR * rows * columns))
        for position in range(len(values)):
            values[position] = (values[position] - mean) * gain


def rectify_patches(grey: NDArray[np.uint8], quads: Quads) -> Patches:
    """`quads` are (n, 2, 3) affine maps or (n, 3, 3) homographies, from the unit square into `grey`."""
    warps = np.zeros((len(quads), 3, 3), np.float32)
    warps[:, 2, 2], warps[:, : quads.shape[1]] = 1, np.nan_to_num(quads)
    patches = np.empty((len(quads), PATCH_HEIGHT, PATCH_WIDTH), np.float32)
    _sample_patches(np.ascontiguousarray(grey), warps, patches)
    return patches


def embed_patches(patches: Patches) -> NDArray[np.int8]:
    """Return (n, EMBEDDING_SIZE) embeddings as they are stored."""
    embeddings = np.zeros((len(patches), EMBEDDING_SIZE), np.int8)

    def embed_slice(part: slice) -> None:
        for start in range(part.start, part.stop, _BATCH_SIZE):
            batch = slice(start, min(start + _BATCH_SIZE, part.stop))
            (vectors,) = run_network("embedder", patches[batch, None])
            vectors *= EMBEDDING_SCALE / np.linalg.norm(vectors, axis=1, keepdims=True)
            embeddings[batch] = vectors.round().clip(-127, 127)

    map_slices(embed_slice, len(patches), min_length=2 * _BATCH_SIZE)
    return embeddings
