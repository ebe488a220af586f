"""Train the region embedder by contrastive learning on generated artwork, photo crops and tracked real regions."""

import functools
import logging
import math
import pickle
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from training.artwork import PHOTO, ArtworkGenerator
from training.degradation import DEVICE, sample_uniform
from training.glyphs import Font, Mask, load_fonts
from training.loop import HAS_GPU, TrainingOptions, compile_on_gpu, load_photos, start_workers, train_network
from training.networks import Embedder
from training.symbols import resize_mask
from training.views import ARTWORK_SIZE, CROP_MARGIN, CROP_SIZE, render_artwork_views, render_crop_views

logger = logging.getLogger(__name__)

FAMILY_SIZE = 4
FAMILIES_PER_BATCH, BUFFER_CAPACITY = (640, 128_000) if HAS_GPU else (24, 8000)
FONT_CHANGE_PROBABILITY = 0.5
LOGIT_SCALE = 20.0


def sample_crop_pair(photos: Sequence[tuple[Mask, Mask]], rng: random.Random) -> tuple[Mask, float]:
    """Return two crops of a photo that overlap too little to be one region, and their aspect ratio."""
    photo, aspect = rng.choice(photos)[0], math.exp(rng.uniform(-0.6, 1.2))
    height = min(rng.uniform(24, 90) * rng.choice((1, 1, 2.5)), photo.shape[0] / 1.3, photo.shape[1] / 1.3 / aspect)
    size = np.array([height * aspect, height])
    centre = size / 2 + (photo.shape[::-1] - size) * (rng.random(), rng.random())
    shift = (
        np.array(rng.choice(((1.0, 0.0), (0.0, 1.0), (0.7, 0.7))))
        * np.where(centre < np.divide(photo.shape[::-1], 2), 1, -1)
        * size
    )
    window = tuple((size * CROP_MARGIN).round().astype(int).tolist())
    centres = centre, centre + shift * rng.uniform(0.45, 0.9)
    crops = np.stack(
        [resize_mask(np.asarray(cv2.getRectSubPix(photo, window, each.tolist())), *CROP_SIZE[::-1]) for each in centres]
    )
    return (crops, aspect) if crops[:, 16:48, 48:144].std((1, 2)).min() > 14 else sample_crop_pair(photos, rng)


def load_region_pairs(asset_directory: Path, photos: Sequence[tuple[Mask, Mask]]) -> tuple[Tensor, Tensor]:
    """Return the (n, 2, 64, 192) crops of the pairs that `training.tracks` listed, and their aspect ratios."""
    packs, crops, aspects = {"photos": photos, "frames": load_photos(asset_directory, "frames")}, [], []
    height, width = CROP_SIZE
    to_square = np.array([[2 / width, 0, 1 / width - 1], [0, 2 / height, 1 / height - 1], [0, 0, 1 / CROP_MARGIN]])
    for name, indices, quads in pickle.loads((asset_directory / "pairs.pickle").read_bytes()):
        for index, quad in zip(indices, np.array(quads), strict=True):
            matrix, flags = quad @ to_square * CROP_MARGIN - [0, 0, 0.5], cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            crops.append(
                cv2.warpAffine(packs[name][index][0], matrix, (width, height), None, flags, cv2.BORDER_REPLICATE)
            )
        aspects.append(math.hypot(*quad[:, 0]) / math.hypot(*quad[:, 1]))
    return torch.from_numpy(np.array(crops)).view(-1, 2, height, width).to(DEVICE), torch.tensor(aspects, device=DEVICE)


def make_family_generator(
    fonts: dict[str, list[Font]], photos: Sequence[tuple[Mask, Mask]], rng: random.Random
) -> Callable[[], Sequence[Any]]:
    generator = ArtworkGenerator(fonts, rng)

    def generate_family() -> Sequence[Any]:
        """Designs that are hard negatives of each other, in two styles each, and a pair of photo crops."""
        base, artworks, aspects, identities = generator.sample_design(), [], [], []
        for design in base, *(generator.mutate_design(base) for _ in range(FAMILY_SIZE - 1)):
            for change_font in False, rng.random() < FONT_CHANGE_PROBABILITY:
                artwork, identity = generator.render_design(design, change_font=change_font)
                artworks.append(resize_mask(artwork.layers, *ARTWORK_SIZE[::-1]).transpose(2, 0, 1))
                aspects.append(artwork.layers.shape[1] / artwork.layers.shape[0])
            identities.append(identity)
        crops, crop_aspect = sample_crop_pair(photos, rng)
        return (
            np.stack(artworks),
            np.array(aspects, np.float32),
            np.array(identities),
            base.kind,
            crops,
            np.float32(crop_aspect),
        )

    return generate_family


def compute_contrastive_loss(embeddings: Tensor, identities: Tensor) -> tuple[Tensor, Tensor]:
    """Rows 2n and 2n + 1 are a positive pair. Return the InfoNCE loss, and the same with the batch's mean denominator.

    The second term makes similarities comparable between queries, so that one threshold serves all of them.
    """
    embeddings = functional.normalize(embeddings.float())
    positives = (embeddings[::2] * embeddings[1::2]).sum(1).repeat_interleave(2) * LOGIT_SCALE
    logits = (embeddings @ embeddings.T * LOGIT_SCALE).masked_fill(identities[:, None] == identities, -1e4)
    negatives = logits.logsumexp(1)
    batch_negatives = negatives.logsumexp(0) - math.log(len(negatives))
    return functional.softplus(negatives - positives).mean(), functional.softplus(batch_negatives - positives).mean()


def train_embedder(options: TrainingOptions) -> None:
    fonts, photos, network = (
        load_fonts(options.asset_directory),
        load_photos(options.asset_directory, "photos"),
        Embedder(),
    )

    @compile_on_gpu
    def render_views(
        artworks: Tensor, aspects: Tensor, backgrounds: Tensor, crops: Tensor, crop_aspects: Tensor, strength: Tensor
    ) -> Tensor:
        return torch.cat(
            [render_artwork_views(artworks, aspects, backgrounds), render_crop_views(crops, crop_aspects, strength)]
        )

    @compile_on_gpu
    def compute_view_losses(views: Tensor, identities: Tensor, kinds: Tensor) -> dict[str, Tensor]:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=HAS_GPU):
            embeddings, kind_logits = network(views)
        anchor_loss, batch_loss = compute_contrastive_loss(embeddings, identities)
        kind_loss = functional.cross_entropy(kind_logits[: len(kinds)].float(), kinds)
        return {"anchor": anchor_loss, "batch": batch_loss * 0.3, "kind": kind_loss * 0.15}

    with start_workers(functools.partial(make_family_generator, fonts, photos), options, BUFFER_CAPACITY) as buffer:
        real_pairs = load_region_pairs(options.asset_directory, photos) if options.stage > 1 else None

        def compute_losses() -> dict[str, Tensor]:
            artworks, aspects, identities, kinds, crops, crop_aspects = buffer.sample_batch(FAMILIES_PER_BATCH)
            crops, photo_count = crops.flatten(0, 1), FAMILIES_PER_BATCH
            backgrounds = crops[torch.randint(len(crops), (2 * FAMILY_SIZE * FAMILIES_PER_BATCH,), device=DEVICE)]
            crops, crop_aspects = (
                crops[:photo_count].repeat_interleave(2, 0),
                crop_aspects.repeat_interleave(4)[: 2 * photo_count],
            )
            kinds = torch.cat([kinds.repeat_interleave(2 * FAMILY_SIZE), kinds.new_full((len(crops),), PHOTO)])
            strength = sample_uniform(len(crops), 0.3, 1.15)
            if real_pairs:
                indices = torch.randperm(len(real_pairs[0]), device=DEVICE)[: FAMILIES_PER_BATCH // 2]
                crops = torch.cat([crops, real_pairs[0][indices].flatten(0, 1)])
                crop_aspects = torch.cat([crop_aspects, real_pairs[1][indices].repeat_interleave(2)])
                strength = torch.cat([strength, sample_uniform(2 * len(indices), 0.2, 0.9)])
            identities = torch.cat([identities.flatten(), -1 - torch.arange(len(crops) // 2, device=DEVICE)])
            views = render_views(artworks.flatten(0, 1), aspects.flatten(), backgrounds, crops, crop_aspects, strength)
            return compute_view_losses(views, identities.repeat_interleave(2), kinds)

        train_network("embedder", network, compute_losses, options)
        logger.info("The embedder's workers generated %d families.", buffer.generated_count)
