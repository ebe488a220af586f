"""The patch embedding: its arithmetic and its discrimination."""

import cv2
import numpy as np
import pytest

from datasets import lookalikes, signs
from smallobjdb.demos.synthetic import paste, render_landscape
from smallobjdb.matching import edge_fields, embedding
from smallobjdb.matching.grid import SamplingGrid


def render_patch(grid, artwork, seed):
    picture = render_landscape(seed, 320, 200).copy()
    box = paste(picture, artwork, (160, 100), 150)
    return grid.sample_patches([cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY)], grid.fit_warps(np.array([box], float)))


def embed_patches(grid, patches, inverted=False):
    window = embedding.pooled_window(grid.window, grid.stride)
    return embedding.embed(patches, np.full(len(patches), inverted), grid.stride, window)


def compare_patches(grid, patches, references, log_odds):
    shares, window = np.ones(len(references), np.float32), embedding.pooled_window(grid.window, grid.stride)
    exemplars = embedding.References.of(embed_patches(grid, references), np.array(log_odds, float), shares, window)
    rows = embedding.compare(embed_patches(grid, patches), np.ones(len(patches), np.float32), exemplars)
    return [dict(zip(embedding.RESEMBLANCES, row, strict=True)) for row in rows]


@pytest.mark.parametrize("size", [(1, 1), (3, 1), (1, 20)])
def test_kernel_equals_reference_convolutions(size):
    grid = SamplingGrid.from_box((0, 0, *size))
    patches = render_patch(grid, lookalikes.render_flag(1, 0), 0)
    maps = np.zeros((grid.rows + 6, grid.stride + 2, embedding.INPUTS), np.float32)
    work = np.zeros((3, edge_fields.DIRECTIONS * patches.size), np.float32)
    embedding.fill_inputs(patches[0], 1.0, grid.stride, work, maps)
    for weights, biases, step in zip(*embedding.layers(), embedding.STRIDES, strict=True):
        source = maps if len(weights) > 1 else maps[1:-1, 1:-1]
        windows = np.lib.stride_tricks.sliding_window_view(source, weights.shape[:2], (0, 1))[::step, ::step]
        sums = np.einsum("yxirc,rcio->yxo", windows, weights) + biases
        maps = np.pad(sums.clip(0), ((1, 1), (1, 1), (0, 0)))
    expected = (sums * embedding.pooled_window(grid.window, grid.stride)[..., None]).ravel()
    assert embed_patches(grid, patches)[0] == pytest.approx(expected / np.linalg.norm(expected), abs=1e-4)


def test_embedding_is_invariant_to_polarity():
    grid = SamplingGrid.from_box((0, 0, 1, 1))
    patch = render_patch(grid, lookalikes.render_flag(1, 0), 0)
    negative = np.where(patch < 0, patch, 255 - patch)
    assert embed_patches(grid, negative, inverted=True) == pytest.approx(embed_patches(grid, patch), abs=1e-3)


def test_degraded_word_is_closer_than_clean_lookalike():
    grid, wins = SamplingGrid.from_box((0, 0, 3, 1)), 0
    for family in range(40, 60):
        original, relative = (lookalikes.render_word(family, member) for member in range(2))
        worn = signs.degrade_artwork(original.copy(), np.random.default_rng(family))
        patches = np.vstack([render_patch(grid, worn, 1), render_patch(grid, relative, 2)])
        true, false = compare_patches(grid, patches, render_patch(grid, original, 0), [40])
        wins += true["resemblance"] > false["resemblance"]
    assert wins >= 16


def test_copy_of_low_confidence_exemplar_is_not_trusted():
    grid = SamplingGrid.from_box((0, 0, 1, 1))
    region, other = (render_patch(grid, signs.render_sign(number, np.random.default_rng(0)), 0) for number in (2, 6))
    (doubted,), (vouched,) = (compare_patches(grid, other, np.vstack([region, other]), [40, odds]) for odds in (-2, 40))
    assert doubted["nearest_resemblance"] > 0.99 < vouched["trusted_resemblance"]
    assert embedding.log_odds_of(doubted["trusted_resemblance"]) == pytest.approx(-2, abs=0.01)
    assert doubted["chained_resemblance"] == pytest.approx(doubted["query_resemblance"], abs=1e-4)
