"""Random bags of words for the MiniBOF tests."""

import numpy as np

from smallobjdb.index.minibof.bags import BAG_LENGTH, WORDS


def pack_entries(words, angles, x, y):
    return (words | angles << 11 | np.int64(x) << 16 | np.int64(y) << 24).astype(np.uint32)


def make_random_bags(count, seed=0):
    random, shape = np.random.default_rng(seed), (count, BAG_LENGTH)
    return pack_entries(*(random.integers(limit, size=shape) for limit in (WORDS, 32, 255, 255)))


def perturb_bags(bags, retained_fraction, seed=1):
    return np.where(
        np.random.default_rng(seed).random(bags.shape) < retained_fraction,
        bags,
        make_random_bags(len(bags), seed + 100),
    )
