"""What cameras and codecs do to an image. Images are (batch, height, width) tensors in [0, 1]."""

import math

import torch
from torch import Tensor
from torch.nn import functional

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_BLOCK_SIZE = 8


def sample_uniform(count: int, low: float = 0, high: float = 1) -> Tensor:
    """One value for each image, shaped to broadcast over its pixels."""
    return low + (high - low) * torch.rand(count, 1, 1, device=DEVICE)


def sample_normal(count: int, deviation: float) -> Tensor:
    return deviation * torch.randn(count, 1, 1, device=DEVICE)


def sample_smooth_field(count: int, cells: tuple[int, int], size: tuple[int, int]) -> Tensor:
    return functional.interpolate(torch.randn(count, 1, *cells, device=DEVICE), size, mode="bilinear")[:, 0]


def make_resampling_matrix(output_size: int, input_size: int, step: Tensor, sigma: Tensor) -> Tensor:
    """Return (batch, output_size, input_size) Gaussian weights. `step` and `sigma` are in input pixels."""
    centres = (torch.arange(output_size, device=DEVICE)[:, None] + 0.5) * step
    distances = torch.arange(input_size, device=DEVICE) + 0.5 - centres
    return (-0.5 * (distances / sigma) ** 2).softmax(2)


def change_exposure(images: Tensor, strength: Tensor) -> Tensor:
    count, height, width = images.shape
    lighting = sample_smooth_field(count, (3, 5), (height, width)) * sample_uniform(count) ** 2 * 0.3 * strength
    images = images.clamp(1e-3, 1) ** (sample_normal(count, 0.25) * strength).exp() * (1 + lighting)
    gain = 1 + sample_uniform(count, -0.6, 0.3) * strength
    return ((images - 0.5) * gain + 0.5 + sample_normal(count, 0.07) * strength).clamp(0, 1)


def compress_images(images: Tensor, strength: Tensor) -> Tensor:
    """Add noise, sharpening halos and block quantisation. Both sides must be multiples of 8."""
    count, height, width = images.shape
    smoothed = functional.avg_pool2d(images[:, None], 3, 1, 1, count_include_pad=False)[:, 0]
    images = images + (images - smoothed) * (sample_uniform(count, -2, 1.5) * strength).clamp(min=0)
    images = images + torch.randn_like(images) * sample_uniform(count) ** 3 * 0.03 * strength
    index = torch.arange(_BLOCK_SIZE, device=DEVICE)
    basis = (
        torch.cos(math.pi / _BLOCK_SIZE * index[:, None] * (index + 0.5))
        * torch.where(index == 0, 8**-0.5, 0.5)[:, None]
    )
    transform = (basis[:, None, :, None] * basis[None, :, None, :]).reshape(_BLOCK_SIZE**2, -1)
    blocks = functional.pixel_unshuffle(images[:, None], _BLOCK_SIZE).flatten(2).transpose(1, 2)
    steps = (0.045 + 0.016 * (index[:, None] + index)).flatten() * (0.02 + sample_uniform(count) ** 1.3 * strength)
    blocks = ((blocks @ transform.T / steps).round() * steps) @ transform
    blocks = blocks.transpose(1, 2).reshape(count, -1, height // _BLOCK_SIZE, width // _BLOCK_SIZE)
    return functional.pixel_shuffle(blocks, _BLOCK_SIZE)[:, 0].clamp(0, 1)
