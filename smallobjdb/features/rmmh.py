"""Random maximum margin hashing (Joly and Buisson, 2011): training a model, and hashing descriptors with it."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smallobjdb.errors import Error, UsageError
from smallobjdb.features.keypoint_format import SIGNATURE_BITS, SIGNATURE_WORDS
from smallobjdb.features.model import DESCRIPTOR_LENGTH, DESCRIPTOR_STEPS, PLANE_STEPS, Model
from smallobjdb.jit import inline, kernel
from smallobjdb.simd import as_int16, broadcast, dot_pairs, load, mask_less, store
from smallobjdb.threads import limit_blas_threads

Matrix = NDArray[np.float64]

SPLIT_SIZE = 40  # the paper's M: descriptors that one hyperplane separates, half on each side
CANDIDATE_COUNT = 2048  # hyperplanes trained, of which the best SIGNATURE_BITS are selected
DIMENSIONS = 96  # retained axes: on the others, the noise between views nearly equals the variance between features
WHITENING = 0.1  # exponent of the variance by which an axis is divided; 0.5 would amplify the noise
NOISE_FLOOR = 0.2  # fraction of the mean noise added to every axis: real views vary more than synthetic ones
NOISE_COST = 5  # cost of average noise, in duplicated hyperplanes; lowers the distance of true matches by a few bits
NOISE_FILE = Path(__file__).with_name("noise.npy")
"""(128, 128) the covariance of the difference between two views of one feature. training/train_model.py measures it."""
MIN_DESCRIPTORS = 2000  # distinct ones: fewer do not determine the axes
MAX_DESCRIPTORS = 50_000  # a larger sample only takes longer
BLOCK = 48  # descriptors projected together while a group of hyperplanes is in the L1 cache
_ROWS = 6  # descriptors accumulated at once: the most that fit in AVX2's registers
_PAIRS = DESCRIPTOR_LENGTH // 2


def train_model(descriptors: NDArray[np.floating], *, seed: int) -> Model:
    """Train on (n, 128) descriptors. Each hyperplane is the max-margin split of a randomly labelled subset (eq. 6)."""
    random = np.random.default_rng(seed)
    indices = random.permutation(len(descriptors))[:MAX_DESCRIPTORS]
    sample = np.unique(_check_descriptors(descriptors[indices]), axis=0)
    if len(sample) < MIN_DESCRIPTORS:
        raise Error(
            f"Training needs at least {MIN_DESCRIPTORS:,} different features, and these pictures have "
            f"{len(sample):,}; add more pictures."
        )
    with limit_blas_threads():
        return _fit_model(sample, random)


def _fit_model(sample: NDArray[np.float32], random: np.random.Generator) -> Model:
    from sklearn.svm import SVC

    signal, noise = np.cov(sample.T), np.load(NOISE_FILE).astype(np.float64)
    whitening = _compute_whitening(signal, noise)
    labels, svm = np.arange(SPLIT_SIZE) % 2, SVC(kernel="linear", C=1e4)  # a hard margin
    splits = [
        svm.fit(sample[random.choice(len(sample), SPLIT_SIZE, replace=False)] @ whitening, labels).coef_[0]
        for _ in range(CANDIDATE_COUNT)
    ]
    normals = _select_planes(np.array(splits) @ whitening.T, signal, noise)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    offsets = -np.median(sample @ normals.T, axis=0)  # a split of a small subset balances the whole sample only roughly
    return Model(
        np.rint(normals * PLANE_STEPS).astype(np.int16),
        np.rint(offsets * PLANE_STEPS * DESCRIPTOR_STEPS).astype(np.int32),
    )


def _compute_whitening(signal: Matrix, noise: Matrix) -> Matrix:
    """Return the (128, DIMENSIONS) projection to the training space, in which noise is isotropic."""
    variances, axes = np.linalg.eigh(noise)
    isotropic = axes / np.sqrt(variances + NOISE_FLOOR * variances.mean())
    variances, axes = np.linalg.eigh(isotropic.T @ signal @ isotropic)
    return isotropic @ axes[:, -DIMENSIONS:] / np.maximum(variances[-DIMENSIONS:], 1e-9) ** WHITENING


def _select_planes(normals: Matrix, signal: Matrix, noise: Matrix) -> Matrix:
    """Greedily select the hyperplanes with the lowest sum of noise and squared correlation with those selected."""
    covariance = normals @ signal @ normals.T
    variances = covariance.diagonal()
    redundancy = covariance**2 / np.outer(variances, variances)
    np.fill_diagonal(redundancy, np.inf)
    noisiness = (normals @ noise * normals).sum(axis=1) / variances
    cost, selected = NOISE_COST * noisiness / noisiness.mean(), []
    for _ in range(SIGNATURE_BITS):
        selected.append(cost.argmin())
        cost += redundancy[selected[-1]]
    return normals[selected]


def hash_descriptors(model: Model, descriptors: NDArray[np.floating]) -> NDArray[np.uint64]:
    """(n, 4) signatures: bit j of word w is set on the positive side of plane 64 w + j."""
    signatures = np.empty((len(descriptors), SIGNATURE_WORDS), np.uint64)
    _hash_blocks(*_interleave_normals(model), _check_descriptors(descriptors), signatures.view(np.uint16))
    return signatures


def _check_descriptors(descriptors: NDArray[np.floating]) -> NDArray[np.float32]:
    if descriptors.shape[1:] != (DESCRIPTOR_LENGTH,):
        raise UsageError(f"descriptors must have shape (n, {DESCRIPTOR_LENGTH}), got {descriptors.shape}.")
    return np.require(descriptors, np.float32, ["C", "W"])


@functools.lru_cache(maxsize=8)
def _interleave_normals(model: Model) -> tuple[NDArray[np.int16], NDArray[np.int32]]:
    """Return the normals ordered by (group of 16 hyperplanes, component pair, hyperplane), and the offsets."""
    return model.normals.reshape(-1, 16, _PAIRS, 2).transpose(0, 2, 1, 3).copy(), model.offsets.copy()


@inline
def _multiply_pair(normal: Any, pairs: NDArray[np.int32], at: int) -> Any:
    return dot_pairs(normal, as_int16(broadcast(pairs[np.uint64(at)])))


@kernel
def _hash_blocks(
    normals: NDArray[np.int16],
    offsets: NDArray[np.int32],
    descriptors: NDArray[np.float32],
    signatures: NDArray[np.uint16],
) -> None:
    """Evaluate equation 7 in fixed point. Fill (n, 16) `signatures`."""
    pairs, sums = np.zeros(BLOCK * _PAIRS, np.int32), np.zeros(BLOCK * SIGNATURE_BITS, np.int32)
    fixed = pairs.view(np.int16)
    for start in range(0, len(descriptors), BLOCK):
        block = descriptors[start : start + BLOCK]
        for row in range(len(block)):
            for j in range(DESCRIPTOR_LENGTH):
                fixed[row * DESCRIPTOR_LENGTH + j] = np.int32(block[row, j] * np.float32(DESCRIPTOR_STEPS))
        for plane in range(0, SIGNATURE_BITS, 16):
            for row in range(0, len(block), _ROWS):
                a = b = c = d = e = f = load(offsets, plane)
                for j in range(_PAIRS):
                    normal, at = load(normals, plane * DESCRIPTOR_LENGTH + 32 * j), row * _PAIRS + j
                    a += _multiply_pair(normal, pairs, at)
                    b += _multiply_pair(normal, pairs, at + _PAIRS)
                    c += _multiply_pair(normal, pairs, at + 2 * _PAIRS)
                    d += _multiply_pair(normal, pairs, at + 3 * _PAIRS)
                    e += _multiply_pair(normal, pairs, at + 4 * _PAIRS)
                    f += _multiply_pair(normal, pairs, at + 5 * _PAIRS)
                for i, vector in enumerate((a, b, c, d, e, f)):
                    store(sums, (row + i) * SIGNATURE_BITS + plane, vector)
        for row in range(len(block)):
            for j in range(SIGNATURE_BITS // 16):
                signatures[start + row, j] = mask_less(0, load(sums, row * SIGNATURE_BITS + 16 * j))
