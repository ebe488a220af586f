"""Train the network of matching/embedding.py: python -m training.train_embedding PHOTOS FONTS WIDE_FONT WORK

It needs `torch` and `fonttools`. PHOTOS is a folder of about 1,500 everyday photos. FONTS is searched for typefaces and
for fonts of pictograms, and WIDE_FONT has Cyrillic and Chinese. The drawings are kept in WORK. Run `fit_confidence`
afterwards.

The network learns to give a high resemblance to two drawings of one invented mark, and a low one to its relatives and
to its decoys, which are the places that a search for it finds in the photos.
"""

import argparse
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fontTools.ttLib import TTFont
from numpy.typing import NDArray
from torch import nn

import smallobjdb
from benchmarks.measurement import print_metrics
from datasets import marks
from datasets.signs import Pixels
from smallobjdb.matching import edge_fields, embedding
from smallobjdb.matching.grid import SamplingGrid
from smallobjdb.matching.template import Exemplars
from smallobjdb.matching.verification import exemplars_at
from smallobjdb.media.pictures import read_picture
from smallobjdb.media.stills import convert_array_to_still
from smallobjdb.search.regions.engine import SearchOptions, run_search
from smallobjdb.search.regions.region import region_of_still
from smallobjdb.shards.shard_set import ShardSet
from smallobjdb.shards.view import View
from smallobjdb.threads import parallel_map

FAMILIES = {(44, 44): 6000, (60, 32): 3600, (82, 24): 2400}  # for each grid's columns and rows
DRAWINGS, DECOYS = 4, 16  # of each member, and of each family
MAX_DECOY_SIMILARITY = 0.85  # A place that is more alike is the photo that the mark was cut from.
TAPS, CHANNELS = (4, 4, 3, 1), (embedding.INPUTS, 16, 32, 32, 32)
STEPS, BATCH = 8000, 8  # families to a step
PICTOGRAMS = range(0x25A0, 0x27C0), range(0xE000, 0xF900), range(0x1F300, 0x1F700), range(0xF0000, 0x100000)
MIN_PICTOGRAMS = 600  # in a font, for it to count as a font of pictograms
UNIT = 32  # Inputs are kept as bytes, in steps of one over this.


def load_material(photos: Path, fonts: Path, wide_font: Path) -> marks.Material:
    faces, symbols = defaultdict(list), []
    for path in sorted(fonts.rglob("*.[ot]tf")):
        codes = TTFont(path, lazy=True).getBestCmap() or {}
        pictograms = [(path, chr(code)) for code in codes if any(code in block for block in PICTOGRAMS)]
        if len(pictograms) >= MIN_PICTOGRAMS:
            symbols += pictograms
        elif all(ord(letter) in codes for letter in "azAZ"):
            faces[path.parent].append(path)
    greys = [read_picture(path, 640 * 640).grey for path in sorted(photos.iterdir())]
    return marks.Material(list(faces.values()), wide_font, symbols, greys)


def generate_examples(view: View, assets: marks.Material, grid: SamplingGrid, seed: int) -> NDArray[np.int8]:
    """One family's (drawings and decoys, rows, columns, inputs), each in the polarity that search would give it."""
    artwork, drawings = marks.render_family(assets, grid, seed, DRAWINGS)
    box = marks.MARGIN, marks.MARGIN, marks.SCALE * grid.columns, marks.SCALE * grid.rows
    region = region_of_still(convert_array_to_still(artwork, artwork.size), box, view.model)
    candidates = run_search(view, region, SearchOptions(expand=False, probes=24)).found
    candidates = candidates[(candidates["similarity"] < MAX_DECOY_SIMILARITY) & (candidates["visible"] > 0.8)]
    candidates = np.resize(candidates[np.argsort(-candidates["similarity"])], DECOYS) if len(candidates) else candidates
    decoys = (
        exemplars_at(view, grid, candidates).greys
        if len(candidates)
        else np.zeros((DECOYS, len(grid.window)), np.uint8)
    )
    inputs = _compute_inputs(np.vstack([*drawings, decoys]), grid)
    gradients, numbers = inputs[..., :2].reshape(len(inputs), -1), np.arange(len(inputs))
    leads = np.where(numbers < marks.MEMBERS * DRAWINGS, numbers - numbers % DRAWINGS, 0)
    products = gradients @ gradients.T
    inputs[(products[numbers, leads] < 0) != (products[leads, 0] < 0)] *= -1
    return np.asarray(np.rint(inputs * UNIT).clip(-127, 127), np.int8)


def _compute_inputs(greys: Pixels, grid: SamplingGrid) -> edge_fields.Floats:
    cells = greys.shape[1]
    inputs = np.zeros((len(greys), cells // grid.stride + 2, grid.stride + 2, embedding.INPUTS), np.float32)
    work = np.zeros((3, edge_fields.DIRECTIONS * cells), np.float32)
    for patch, patch_inputs in zip(Exemplars(greys, greys, np.zeros(len(greys))).patches, inputs, strict=True):
        embedding.fill_inputs(patch, 1.0, grid.stride, work, patch_inputs)
    return inputs[:, 1:-1, 1:-1]


def build_network() -> nn.Sequential:
    layers: list[nn.Module] = []
    for n, (taps, step) in enumerate(zip(TAPS, embedding.STRIDES, strict=True)):
        convolution = nn.Conv2d(CHANNELS[n], CHANNELS[n + 1], taps, step, (taps - 1) // 2, bias=False)
        layers += [convolution, nn.BatchNorm2d(CHANNELS[n + 1], affine=taps > 1), nn.ReLU()]
    return nn.Sequential(*layers[:-1]).to(memory_format=torch.channels_last)


def train_network(sets: dict[SamplingGrid, NDArray[np.int8]], steps: int) -> nn.Sequential:
    """Every pair in a batch is classed as one mark or two by its resemblance, with one threshold for all."""
    torch.manual_seed(0)
    model, random, grids = build_network(), np.random.default_rng(0), list(sets)
    log_slope, threshold = nn.Parameter(torch.tensor(math.log(12))), nn.Parameter(torch.tensor(0.55))
    groups = [{"params": model.parameters()}, {"params": [log_slope, threshold], "weight_decay": 0}]
    optimiser = torch.optim.AdamW(groups, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 6e-3, total_steps=steps, pct_start=0.1)
    drawn, sizes = marks.MEMBERS * DRAWINGS, np.array([len(grid_examples) for grid_examples in sets.values()])
    labels = torch.arange(BATCH * drawn) // DRAWINGS
    same = labels[:, None] == torch.cat([labels, torch.full((BATCH * DECOYS,), -1)])
    for step in range(steps):
        grid = grids[random.choice(len(grids), p=sizes / sizes.sum())]
        batch = sets[grid][random.choice(len(sets[grid]), BATCH, replace=False)].astype(np.float32) / UNIT
        batch *= random.choice(np.array([-1, 1], np.float32), (BATCH, 1, 1, 1, 1))
        inputs = torch.from_numpy(np.vstack([*batch[:, :drawn], *batch[:, drawn:]])).permute(0, 3, 1, 2)
        for gradient in np.flatnonzero(random.random(2) < 0.3).tolist():  # mirror them
            inputs = inputs.flip(3 - gradient)
            inputs[:, gradient] *= -1
        with torch.autocast("cpu", torch.bfloat16):
            maps = model(inputs)
        rows = nn.functional.normalize(
            (maps.float() * torch.from_numpy(embedding.pooled_window(grid.window, grid.stride))).flatten(1)
        )
        odds = (rows[: len(labels)] @ rows.T - threshold) * log_slope.exp()
        losses = nn.functional.softplus(torch.where(same, -odds, odds)) / torch.where(same, DRAWINGS - 1, 1)
        loss = (losses.sum() - losses.trace()) / len(labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        if step % 1000 == 999:
            print_metrics(step=step + 1, loss=round(loss.item(), 2), threshold=round(threshold.item(), 2))
    return model.eval()


def save_weights(model: nn.Sequential) -> None:
    arrays: dict[str, Any] = {}
    for n in range(len(TAPS)):
        layer = nn.utils.fuse_conv_bn_eval(model[3 * n], model[3 * n + 1]).half().requires_grad_(False)
        arrays |= {f"weights.{n}": layer.weight.permute(2, 3, 1, 0).numpy(), f"biases.{n}": layer.bias.numpy()}
    np.savez_compressed(embedding.WEIGHTS, **arrays)


def main(photos: Path, fonts: Path, wide_font: Path, work: Path) -> None:
    grids = {SamplingGrid.from_box((0, 0, *size)): count for size, count in FAMILIES.items()}
    paths = {grid: work / f"marks-{grid.columns}.npy" for grid in grids}
    if not all(path.exists() for path in paths.values()):
        assets = load_material(photos, fonts, wide_font)
        with smallobjdb.open(work / "photos.store", writable=True) as archive:
            archive.ingest(photos)
        with ShardSet(work / "photos.store").read() as view:
            for grid, count in grids.items():
                jobs = ((grid, grid.columns * 10**6 + number) for number in range(count))
                np.save(
                    paths[grid], np.array(list(parallel_map(lambda job: generate_examples(view, assets, *job), jobs)))
                )
    save_weights(train_network({grid: np.load(path) for grid, path in paths.items()}, STEPS))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in "photos", "fonts", "wide_font", "work":
        parser.add_argument(name, type=Path)
    main(**vars(parser.parse_args()))
