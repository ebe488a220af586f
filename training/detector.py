"""Train the region detector on generated scenes."""

import logging

import torch
from torch import Tensor
from torch.nn import functional

from training.degradation import DEVICE, change_exposure, compress_images, make_resampling_matrix, sample_uniform
from training.glyphs import load_fonts
from training.loop import HAS_GPU, TrainingOptions, compile_on_gpu, load_photos, start_workers, train_network
from training.networks import GROUP_STRIDE, PART_STRIDE, Detector
from training.scenes import ABSENT, IGNORED, SCENE_SIZE, TEXT, SceneGenerator

logger = logging.getLogger(__name__)

BATCH_SIZE, BUFFER_CAPACITY = (128, 128_000) if HAS_GPU else (8, 4000)


def degrade_scenes(scenes: Tensor) -> Tensor:
    """From uint8 scenes to the detector's input."""
    count, images = len(scenes), scenes.float() / 255
    strength, step = sample_uniform(count, 0.1, 1.2).clamp(max=1), torch.ones(count, 1, 1, device=DEVICE)
    sigma = 0.25 + sample_uniform(count) ** 2.5 * 0.9
    vertical = make_resampling_matrix(SCENE_SIZE, SCENE_SIZE, step, sigma)
    horizontal = make_resampling_matrix(SCENE_SIZE, SCENE_SIZE, step, sigma + sample_uniform(count) ** 8 * 1.3)
    images = vertical @ images @ horizontal.transpose(1, 2)
    return compress_images(change_exposure(images, strength), strength)[:, None] * 2 - 1


def compute_head_loss(output: Tensor, labels: Tensor, text_mask: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    """Return the quality focal loss of the scores, and the L1 loss of the geometry in each label's own axes."""
    cells = (torch.arange(SCENE_SIZE // stride, device=DEVICE) + 0.5) * stride
    cell_x, cell_y = cells.repeat(len(cells))[None], cells.repeat_interleave(len(cells))[None]
    x, y, ux, uy, vx, vy, kind = labels.unbind(2)
    width = torch.hypot(ux, uy).clamp(min=0.5)
    cosine, sine = ux / width, uy / width
    height = (cosine * vy - sine * vx).clamp(min=0.5)
    targets = torch.stack([x, y, cosine, sine, width, height, (cosine * vx + sine * vy) / height, kind], 2)

    x, y, cosine, sine, width, height, _, kind = targets[:, None].unbind(3)
    dx, dy = cell_x[..., None] - x, cell_y[..., None] - y
    along, across, min_radius = (dx * cosine + dy * sine).abs(), (dy * cosine - dx * sine).abs(), 0.6 * stride
    distances = torch.maximum(
        along / (0.4 * width).clamp(min=min_radius), across / (0.5 * height).clamp(min=min_radius)
    )
    is_ignored = ((kind == IGNORED) & (distances < 2.2)).any(2) | (text_mask.flatten(1) > 0)
    distances, nearest = torch.where(kind > ABSENT, distances, 1e3).min(2)
    is_positive = (distances <= 1).float()
    cells_per_label = torch.zeros_like(labels[..., 0]).scatter_add(1, nearest, is_positive).gather(1, nearest)
    weights = is_positive * cells_per_label.clamp(min=1) ** -0.6

    x, y, cosine, sine, width, height, shear, kind = targets.gather(1, nearest[..., None].expand(-1, -1, 8)).unbind(2)
    logit, text_logit, dx, dy, log_width, log_height, cosine2, sine2, predicted_shear = (
        output.float().flatten(2).unbind(1)
    )
    dx, dy = cell_x + dx * stride - x, cell_y + dy * stride - y
    angle_error = torch.hypot(cosine2 - (cosine**2 - sine**2), sine2 - 2 * sine * cosine + 1e-6) / 2
    errors = (
        2 * ((dx * cosine + dy * sine).abs() / width.clamp(min=5) + (log_width - width.log()).abs())
        + (dy * cosine - dx * sine).abs() / height.clamp(min=3)
        + (log_height - height.log()).abs()
        + angle_error * (width / height).clamp(0.7, 5)
        + (predicted_shear - shear).abs() * 0.5
    )
    quality = is_positive * (1.15 * (-0.55 * errors.detach()).exp()).clamp(0.25, 1)
    focal = (
        functional.binary_cross_entropy_with_logits(logit, quality, reduction="none") * (logit.sigmoid() - quality) ** 2
    )
    focal = focal * torch.where(is_positive > 0, weights, 0.4 * ~is_ignored)
    text_loss = functional.binary_cross_entropy_with_logits(text_logit, (kind == TEXT).float(), reduction="none")
    total_weight = weights.sum().clamp(min=1)
    return (3 * focal + 0.3 * text_loss * weights).sum() / total_weight, (errors * weights).sum() / total_weight


def train_detector(options: TrainingOptions) -> None:
    fonts, network = load_fonts(options.asset_directory), Detector()
    photos = load_photos(options.asset_directory, "photos") + load_photos(options.asset_directory, "frames")[::2]

    @compile_on_gpu
    def compute_batch_losses(scenes: Tensor, text_mask: Tensor, parts: Tensor, groups: Tensor) -> dict[str, Tensor]:
        images = degrade_scenes(scenes)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=HAS_GPU):
            part_map, group_map = network(images)
        part_score, part_geometry = compute_head_loss(part_map, parts, text_mask, PART_STRIDE)
        group_score, group_geometry = compute_head_loss(
            group_map, groups, functional.max_pool2d(text_mask.float(), 2), GROUP_STRIDE
        )
        return {
            "part score": part_score,
            "part geometry": part_geometry,
            "group score": group_score / 2,
            "group geometry": group_geometry / 2,
        }

    with start_workers(
        lambda rng: SceneGenerator(fonts, photos, rng).generate_scene, options, BUFFER_CAPACITY
    ) as buffer:
        train_network("detector", network, lambda: compute_batch_losses(*buffer.sample_batch(BATCH_SIZE)), options)
        logger.info("The detector's workers generated %d scenes.", buffer.generated_count)
