"""The training loop that both networks share: CPU workers fill a replay buffer, and the device samples it."""

import logging
import os
import pickle
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from training.degradation import DEVICE
from training.glyphs import Mask, decode_luma

logger = logging.getLogger(__name__)

HAS_GPU = DEVICE == "cuda"
CHUNK_SIZE = 64 if HAS_GPU else 8
PEAK_LEARNING_RATE, WARMUP_FRACTION, DECAY_FRACTION = 4e-3, 0.02, 0.7
CHECKPOINT_SECONDS = 30

SampleFactory = Callable[[random.Random], Callable[[], Sequence[Any]]]
"""Given a worker's random generator, returns the function that generates one sample's arrays."""


@dataclass(frozen=True)
class TrainingOptions:
    asset_directory: Path
    output_directory: Path
    stage: int
    """1 trains on generated data. 2 starts from stage 1's weights, and adds regions of real video to the embedder."""
    seconds: float
    seed: int = 0
    worker_count: int = max(1, (os.cpu_count() or 1) // 2 - 1)

    def get_checkpoint_path(self, name: str, stage: int | None = None) -> Path:
        return self.output_directory / f"{name}-{stage or self.stage}.pt"


def load_photos(asset_directory: Path, name: str) -> list[tuple[Mask, Mask]]:
    pack = pickle.loads((asset_directory / f"{name}.pickle").read_bytes())
    return [(decode_luma(luma), decode_luma(mask)) for luma, mask in pack]


def compile_on_gpu(function: Any) -> Any:
    return torch.compile(function, dynamic=False) if HAS_GPU else function


def _run_worker(factory: SampleFactory, seed: str, queue: Any) -> None:
    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    generate_sample = factory(random.Random(seed))
    while True:
        samples = [generate_sample() for _ in range(CHUNK_SIZE)]
        queue.put([torch.from_numpy(np.stack(column)) for column in zip(*samples, strict=True)])


class ReplayBuffer:
    def __init__(self, queue: Any, capacity: int) -> None:
        self._queue, self._capacity, self.generated_count = queue, capacity, 0
        self._columns: list[Tensor] = []

    def _receive_chunk(self) -> None:
        chunk, start = self._queue.get(timeout=120), self.generated_count % self._capacity
        if not self._columns:
            self._columns = [column.new_empty(self._capacity, *column.shape[1:], device=DEVICE) for column in chunk]
        for column, values in zip(self._columns, chunk, strict=True):
            column[start : start + CHUNK_SIZE] = values
        self.generated_count += CHUNK_SIZE

    def sample_batch(self, count: int) -> list[Tensor]:
        for _ in range(self._queue.qsize()):
            self._receive_chunk()
        while self.generated_count < 2 * count:
            self._receive_chunk()
        indices = torch.randperm(min(self.generated_count, self._capacity), device=DEVICE)[:count]
        return [column[indices] for column in self._columns]


@contextmanager
def start_workers(factory: SampleFactory, options: TrainingOptions, capacity: int) -> Iterator[ReplayBuffer]:
    """Workers are forked, so that they share the decoded assets. Call this before the first use of the GPU."""
    context = torch.multiprocessing.get_context("fork")
    queue = context.Queue(256 if HAS_GPU else 2)
    seeds = [f"{options.seed}/{options.stage}/{index}" for index in range(options.worker_count)]
    workers = [context.Process(target=_run_worker, args=(factory, seed, queue), daemon=True) for seed in seeds]
    for worker in workers:
        worker.start()
    torch.manual_seed(options.seed + options.stage)
    try:
        yield ReplayBuffer(queue, capacity)
    finally:
        for worker in workers:
            worker.terminate()


def train_network(
    name: str, network: nn.Module, compute_losses: Callable[[], dict[str, Tensor]], options: TrainingOptions
) -> None:
    """Train until the stage has had `options.seconds` in total. An interrupted stage resumes from its checkpoint."""
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    torch.set_flush_denormal(True)
    network.to(DEVICE, memory_format=torch.channels_last)
    path, elapsed, step = options.get_checkpoint_path(name), 0.0, 0
    if options.stage > 1 or path.exists():
        checkpoint = torch.load(path if path.exists() else options.get_checkpoint_path(name, options.stage - 1), DEVICE)
        network.load_state_dict(checkpoint["weights"])
        elapsed = checkpoint["elapsed"] if path.exists() else 0.0
    matrices, vectors = ([p for p in network.parameters() if (p.ndim > 1) == is_matrix] for is_matrix in (True, False))
    groups = [{"params": matrices, "weight_decay": 0.03}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)
    sum(compute_losses().values(), torch.zeros((), device=DEVICE)).backward()  # Compilation is not training time.
    resumed_at, start = elapsed, time.monotonic() - elapsed
    while elapsed < options.seconds:
        next_checkpoint = min(elapsed + CHECKPOINT_SECONDS, options.seconds)
        while (elapsed := time.monotonic() - start) < next_checkpoint:
            warmup, decay = (elapsed - resumed_at) / WARMUP_FRACTION, (options.seconds - elapsed) / DECAY_FRACTION
            for group in optimizer.param_groups:
                group["lr"] = PEAK_LEARNING_RATE * min(1, warmup / options.seconds, decay / options.seconds)
            optimizer.zero_grad()
            losses = compute_losses()
            torch.stack(list(losses.values())).sum().backward()
            nn.utils.clip_grad_norm_(network.parameters(), 5.0)
            optimizer.step()
            step += 1
        logger.info("%s %.0f s, step %d: %s", name, elapsed, step, {k: round(v.item(), 3) for k, v in losses.items()})
        torch.save({"weights": network.state_dict(), "elapsed": elapsed}, path.with_suffix(".tmp"))
        path.with_suffix(".tmp").replace(path)
