"""Fit the RMMH hyperplanes that turn region embeddings into signatures."""

import pickle
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from sklearn.svm import SVC

from smallobjdb.features.keypoint_format import SIGNATURE_BITS
from smallobjdb.features.regions.extraction import describe_run, detect_in_picture
from smallobjdb.features.regions.records import decode_embeddings
from training.glyphs import decode_luma

PHOTO_COUNT, SPLIT_SIZE, CANDIDATE_COUNT = 600, 32, 2048


def fit_hyperplanes(asset_directory: Path, seed: int) -> NDArray[np.float16]:
    """Return (EMBEDDING_SIZE, SIGNATURE_BITS) normals, fitted on the regions that the installed networks find.

    Each is the maximum-margin split of a few embeddings with random labels (Joly and Buisson, equation 6). The
    least correlated are kept, so that a Hamming distance estimates an angle.
    """
    photos = (
        decode_luma(luma) for luma, _ in pickle.loads((asset_directory / "photos.pickle").read_bytes())[:PHOTO_COUNT]
    )
    regions = [describe_run([detect_in_picture(photo, is_frame=False)], photo.shape[1]) for photo in photos]
    embeddings = decode_embeddings(np.concatenate([rows["embedding"] for rows in regions]))
    rng, labels, classifier = np.random.default_rng(seed), np.arange(SPLIT_SIZE) % 2, SVC(kernel="linear", C=1e4)
    samples = (rng.choice(embeddings, SPLIT_SIZE, replace=False) for _ in range(CANDIDATE_COUNT))
    normals = np.array([classifier.fit(sample, labels).coef_[0] for sample in samples])
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    costs, indices = np.zeros(len(normals)), list[int]()
    for _ in range(SIGNATURE_BITS):
        indices.append(int(costs.argmin()))
        costs += (normals @ normals[indices[-1]]) ** 2
        costs[indices[-1]] = np.inf
    return normals[indices].T.astype(np.float16)
