"""Self-training data: the regions that the first stage's detector finds in real photos, and tracks in real video."""

import pickle
from pathlib import Path

import numpy as np

from smallobjdb import boxes
from smallobjdb.features.regions.description import rectify_patches
from smallobjdb.features.regions.detection import detect_regions
from smallobjdb.features.regions.records import compute_bounding_boxes
from training.glyphs import decode_luma

MIN_TRACK_IOU, MIN_TRACK_CORRELATION = 0.4, 0.5
MAX_REGIONS_PER_PHOTO = 12  # so that pages of text do not dominate
MAX_DUPLICATE_CORRELATION = 0.8


def pack_region_pairs(asset_directory: Path) -> None:
    """Write (pack name, two picture indices, two quads) for each positive pair. The installed detector finds them.

    A pair is one region of a photo twice, or a region in two frames. Only geometry and pixels decide what is a pair.
    """
    photos, frames = (
        [decode_luma(luma) for luma, _ in pickle.loads((asset_directory / f"{name}.pickle").read_bytes())]
        for name in ("photos", "frames")
    )
    pairs, seen_patches = [], list[np.ndarray]()

    def add_pair(name: str, indices: tuple[int, int], quads: np.ndarray, patch: np.ndarray) -> None:
        """A caption or a watermark that recurs is added once, since its copies would be false negatives."""
        vector = patch[::4, ::4].ravel() / (np.linalg.norm(patch[::4, ::4]) + 1e-6)
        if not seen_patches or abs(np.array(seen_patches[-2000:]) @ vector).max() < MAX_DUPLICATE_CORRELATION:
            seen_patches.append(vector)
            pairs.append((name, indices, quads.tolist()))

    for index, photo in enumerate(photos):
        quads = detect_regions(photo, min_score=0.15)["quad"][:MAX_REGIONS_PER_PHOTO]
        for quad, patch in zip(quads, rectify_patches(photo, quads), strict=True):
            add_pair("photos", (index, index), np.array([quad, quad]), patch)
    for index in range(0, len(frames), 2):
        first, second = (detect_regions(frame)["quad"] for frame in frames[index : index + 2])
        patches = rectify_patches(frames[index], first), rectify_patches(frames[index + 1], second)
        correlations = np.einsum("iyx,jyx->ij", *patches) / np.prod(patches[0].shape[1:])
        correlations *= (
            boxes.compute_ious(compute_bounding_boxes(first)[:, None], compute_bounding_boxes(second)) > MIN_TRACK_IOU
        )
        for row in np.flatnonzero(correlations.max(axis=1, initial=0) > MIN_TRACK_CORRELATION).tolist():
            add_pair(
                "frames",
                (index, index + 1),
                np.array([first[row], second[correlations[row].argmax()]]),
                patches[0][row],
            )
    (asset_directory / "pairs.pickle").write_bytes(pickle.dumps(pairs))
