"""Rebuild the vocabulary of scene search from the default model's pictures: python -m training.train_words [OUTPUT]"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sklearn.cluster import KMeans

from smallobjdb.features import keypoint_format, sift
from smallobjdb.index.minibof.bags import CENTRES
from smallobjdb.media.stills import resize_antialiased
from training.train_model import MAX_PICTURE_FEATURES, SEED, Grey, draw_poster, load_photographs

DEFAULT_OUTPUT = Path(__file__).parent.parent / "smallobjdb" / "index" / "minibof" / "words.npy"
MIN_SIGMA = 1.6  # pixels of sigma: bags hold coarse features, and finer ones look like the pixel grid
POSTERS = 12  # fewer than the model has: whole scenes are mostly not lettering


def generate_pictures(random: np.random.Generator) -> Iterator[Grey]:
    photos = load_photographs()
    for photo in photos:
        for zoom in (1, 0.8, 0.6):
            shrunk = resize_antialiased(photo, (round(zoom * photo.shape[1]), round(zoom * photo.shape[0])))
            yield from (shrunk, shrunk[:, ::-1])
    yield from (draw_poster(photos[i % len(photos)], random) for i in range(POSTERS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=DEFAULT_OUTPUT)
    output = parser.parse_args().output
    described = [
        sift.compute_sift(grey, max_count=MAX_PICTURE_FEATURES)
        for grey in generate_pictures(np.random.default_rng(SEED))
    ]
    descriptors = np.concatenate(
        [features.descriptors[features.keypoints[:, keypoint_format.SCALE] > MIN_SIGMA] for features in described]
    )
    centres = KMeans(CENTRES, init="random", n_init=1, max_iter=10, random_state=SEED).fit(descriptors).cluster_centers_
    np.save(output, np.rint(255 * centres / centres.max(axis=1, keepdims=True)).astype(np.uint8))
    print(json.dumps({"vocabulary": str(output), "descriptors": len(descriptors)}))


if __name__ == "__main__":
    main()
