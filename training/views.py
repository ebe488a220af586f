"""Augmented views of artwork and of photo crops, as the embedder receives them from the detector or a SIFT pose."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from training.degradation import (
    DEVICE,
    change_exposure,
    compress_images,
    make_resampling_matrix,
    sample_normal,
    sample_smooth_field,
    sample_uniform,
)
from training.networks import PATCH_HEIGHT, PATCH_MARGIN, PATCH_WIDTH

ARTWORK_SIZE = 48, 144
CROP_SIZE, CROP_MARGIN = (64, 192), 1.5
_MAX_SOURCE_SIZE = 40, 112


def _make_grid() -> tuple[Tensor, Tensor]:
    ys, xs = ((torch.arange(size, device=DEVICE) + 0.5) / size * 2 - 1 for size in ARTWORK_SIZE)
    return xs[None, None], ys[None, :, None]


def _sample_coordinates(aspects: Tensor, strength: Tensor) -> tuple[Tensor, Tensor]:
    """For each pixel of a view, its position in the region's box, which spans [-1, 1], under a pose error."""
    count, (xs, ys) = len(aspects), _make_grid()

    def sample_error(deviation: float) -> Tensor:
        return sample_normal(count, deviation).clamp(-2.3 * deviation, 2.3 * deviation) * strength

    compactness = (1.2 / aspects).clamp(max=1)  # The angle of a compact mark is less certain than a word's.
    rotation, curvature = sample_error(0.17) * compactness**0.5, sample_error(0.2) * (sample_uniform(count) < 0.3)
    depth = 1 + xs * sample_error(0.055) + ys * sample_error(0.04) * compactness
    us = xs * PATCH_MARGIN * (sample_error(0.055) * (1 + compactness)).exp() + sample_error(0.045) * (1 + compactness)
    us = us + ys * (sample_error(0.14) + rotation) * compactness + (xs**3 - xs) * curvature.abs() * 0.6
    vs = ys * PATCH_MARGIN * sample_error(0.11).exp() + sample_error(0.085) + xs * (sample_error(0.08) - rotation)
    vs = vs + (xs**2 - 0.4) * curvature
    ripple_u, ripple_v = (sample_smooth_field(count, (3, 5), ARTWORK_SIZE) * strength for _ in range(2))
    return us / depth + ripple_u * (0.007 + 0.014 * compactness), vs / depth + ripple_v * 0.025


def _sample_planes(planes: Tensor, us: Tensor, vs: Tensor, padding: str = "zeros") -> Tensor:
    return functional.grid_sample(planes, torch.stack([us, vs], -1), padding_mode=padding, align_corners=False)


def _sample_contrasting_tone(backdrop: Tensor, min_contrast: float) -> Tensor:
    count = len(backdrop)
    direction = torch.where(backdrop + sample_uniform(count, -0.2, 0.2) < 0.5, 1.0, -1.0)
    return (backdrop + direction * sample_uniform(count, min_contrast, 0.9)).clamp(0, 1)


def _paint_artwork(
    image: Tensor, layers: Tensor, us: Tensor, vs: Tensor, compactness: Tensor, strength: Tensor
) -> Tensor:
    count, (plate, accent, ink) = len(image), _sample_planes(layers, us, vs).unbind(1)
    coverage = torch.maximum(plate, torch.maximum(accent, ink))
    backdrop = (image * coverage).sum((1, 2), keepdim=True) / (coverage.sum((1, 2), keepdim=True) + 1e-3)
    plate_tone = _sample_contrasting_tone(backdrop, 0.12)
    backdrop = torch.where(plate.amax((1, 2), keepdim=True) > 0.5, plate_tone, backdrop)
    ink_tone, accent_tone = _sample_contrasting_tone(backdrop, 0.25), _sample_contrasting_tone(backdrop, 0.15)
    # One-colour versions of a logo merge the accent with the ink.
    accent_tone = torch.where(sample_uniform(count) < 0.2, ink_tone, accent_tone)
    shape = torch.maximum(accent, ink)
    relief = (
        _sample_planes(
            layers[:, 1:], us + sample_normal(count, 0.05) * compactness, vs + sample_normal(count, 0.06)
        ).amax(1)
        - shape
    )
    texture = sample_smooth_field(count, (4, 10), ARTWORK_SIZE) * sample_uniform(count) ** 4 * 0.3 * strength
    texture = texture + vs.clamp(-1, 1) * sample_normal(count, 0.07) * strength
    is_embossed = sample_uniform(count) < 0.2 * strength
    opacity = torch.where(
        sample_uniform(count) < (0.05 + 0.3 * is_embossed) * strength, sample_uniform(count, 0.3, 0.8), 1.0
    )
    for alpha, tone in (plate, plate_tone), (accent, accent_tone), (ink, ink_tone):
        image = image + opacity * alpha * (tone + texture - image)
    return image + is_embossed * relief * sample_uniform(count, 0.15, 0.5)


def _add_occluder(image: Tensor, occluder: Tensor, probability: Tensor) -> Tensor:
    count, (xs, ys) = len(image), _make_grid()
    across = (xs - sample_uniform(count, -1.1, 1.1) + ys * sample_normal(count, 0.12)) / sample_uniform(
        count, 0.04, 0.26
    )
    down = (ys - sample_uniform(count, -1, 1.3)) / sample_uniform(count, 0.4, 1.6)
    image = torch.where((across**2 + down**2 < 1) & (sample_uniform(count) < probability), occluder, image)
    # The frame's edge may cut a region. The product replicates the last visible pixels.
    is_cut = (xs * sample_normal(count, 1).sign() > sample_uniform(count, 0.55, 0.9)) & (
        sample_uniform(count) < probability / 4
    )
    return torch.where(is_cut, occluder.mean(2, keepdim=True), image)


def _capture_views(image: Tensor, aspects: Tensor, strength: Tensor, min_height: float) -> Tensor:
    """Sample each image at a camera's resolution, compress it, and resample it to a standardised patch."""
    count, (max_rows, max_columns) = len(image), _MAX_SOURCE_SIZE
    min_rows = min_height * (4 / aspects).clamp(1, 5) ** 0.65
    rows = min_rows * (sample_uniform(count) ** (1.25 * strength) * (math.log(56) - min_rows.log())).exp()
    columns = (rows * aspects * sample_normal(count, 0.25).exp()).clamp(12, max_columns - 4)
    rows, blur = rows.clamp(max=max_rows - 4), 0.28 + sample_uniform(count) ** 2.5 * 0.55 * strength
    motion_blur = sample_uniform(count) ** 10 * 1.2 * strength
    row_step, column_step = ARTWORK_SIZE[0] / rows, ARTWORK_SIZE[1] / columns
    vertical = make_resampling_matrix(max_rows, ARTWORK_SIZE[0], row_step, row_step * blur)
    horizontal = make_resampling_matrix(max_columns, ARTWORK_SIZE[1], column_step, column_step * (blur + motion_blur))
    source = compress_images(vertical @ change_exposure(image, strength) @ horizontal.transpose(1, 2), strength)
    xs = (torch.arange(PATCH_WIDTH, device=DEVICE) + 0.5) / PATCH_WIDTH * columns / max_columns * 2 - 1
    ys = (torch.arange(PATCH_HEIGHT, device=DEVICE)[:, None] + 0.5) / PATCH_HEIGHT * rows / max_rows * 2 - 1
    xs, ys = torch.broadcast_tensors(xs, ys)
    patches = _sample_planes(source[:, None], xs, ys, "border")
    return (patches - patches.mean((2, 3), keepdim=True)) / (patches.std((2, 3), keepdim=True) + 0.02)


def render_artwork_views(artworks: Tensor, aspects: Tensor, backgrounds: Tensor) -> Tensor:
    """One view of each (3, 48, 144) uint8 artwork. `backgrounds` are as many uint8 photo crops."""
    count, layers, aspects = len(artworks), artworks.float() / 255, aspects[:, None, None]
    strength = torch.where(sample_uniform(count) < 0.12, 0.15, sample_uniform(count, 0.4, 1.15))
    compactness, (us, vs) = (1.2 / aspects).clamp(max=1), _sample_coordinates(aspects, strength)
    zoom = sample_uniform(count, 0.1, 0.8)
    photo = _sample_planes(backgrounds[:, None].float() / 255, us * zoom, vs * zoom, "reflection")[:, 0]
    half_width, half_height = (
        1.02 + sample_uniform(count) ** 2 * 1.2 * compactness**0.5,
        1.05 + sample_uniform(count) ** 1.5 * 1.2,
    )
    is_panel = ((us.abs() < half_width) & (vs.abs() < half_height) & (sample_uniform(count) < 0.8)) | (strength < 0.2)
    image = photo + is_panel * sample_uniform(count, 0.7, 2).clamp(max=1) * (sample_uniform(count) - photo)
    # The neighbouring word or line intrudes at the margin.
    is_beside, side = sample_uniform(count) < 0.55, sample_normal(count, 1).sign()
    offset_u = side * is_beside * (2 + sample_uniform(count, 0.15, 0.9) * compactness)
    offset_v = side * ~is_beside * sample_uniform(count, 2.1, 2.7) + 9 * (sample_uniform(count) > 0.45 * strength)
    neighbour = _sample_planes(layers[:, 2:].roll(5, 0), us + offset_u, vs + offset_v)[:, 0]
    image = image + neighbour * (_sample_contrasting_tone(image.mean((1, 2), keepdim=True), 0.25) - image)
    image = _add_occluder(
        _paint_artwork(image, layers, us, vs, compactness, strength), photo.roll(1, 0), 0.2 * strength
    )
    return _capture_views(image, aspects, strength, 8)


def render_crop_views(crops: Tensor, aspects: Tensor, strength: Tensor) -> Tensor:
    """One view of each (64, 192) uint8 crop of a real picture, which has a margin of `CROP_MARGIN`."""
    aspects = aspects[:, None, None]
    us, vs = _sample_coordinates(aspects, strength * 0.85)
    image = _sample_planes(crops[:, None].float() / 255, us / CROP_MARGIN, vs / CROP_MARGIN, "border")[:, 0]
    # The surroundings of a poster or an inset differ between its instances.
    is_outside = (torch.maximum(us.abs(), vs.abs()) > 1.03) & (sample_uniform(len(crops)) < 0.6 * strength)
    image = _add_occluder(torch.where(is_outside, image.roll(2, 0), image), image.roll(1, 0), 0.25 * strength)
    return _capture_views(image, aspects, strength, 11)
