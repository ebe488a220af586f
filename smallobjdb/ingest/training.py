"""Training a feature model on a sample of the user's pictures."""

import itertools
import warnings
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from smallobjdb.errors import Notice, UnreadableError
from smallobjdb.features import rmmh, sift
from smallobjdb.features.model import Model
from smallobjdb.ingest.inputs import Input, Inputs
from smallobjdb.ingest.tasks import read_stills, to_task_input
from smallobjdb.media.file_types import is_video
from smallobjdb.media.stills import Still
from smallobjdb.progress import Progress
from smallobjdb.settings import Settings
from smallobjdb.threads import parallel_map

_MAX_INPUTS = 1000
_MAX_DESCRIPTORS = 200_000  # Far more than whitening needs to converge.
_MAX_FRAMES_PER_VIDEO = 20


def train_feature_model(inputs: Inputs, settings: Settings, seed: int, progress: Progress) -> Model:
    candidates = [request for request in inputs if not request.skip_reason]
    selected = [candidates[index] for index in np.random.default_rng(seed).permutation(len(candidates))[:_MAX_INPUTS]]
    descriptors_per_input = _MAX_DESCRIPTORS // max(1, len(selected))

    def sample_descriptors(request: Input) -> list[NDArray[np.float32]]:
        try:
            stills = _sample_stills(request, settings)
        except UnreadableError as error:
            warnings.warn(f"{request.path} is left out: {error}.", Notice, stacklevel=1)
            return []
        max_count = min(settings.features, max(1, descriptors_per_input // max(1, len(stills))))
        return [sift.compute_sift(still.grey, max_count=max_count).descriptors for still in stills]

    parts = [np.empty((0, 128), np.float32)]
    for done_count, descriptors in enumerate(parallel_map(sample_descriptors, selected), 1):
        parts += descriptors
        progress("train", done_count, len(selected))
    return rmmh.train_model(np.concatenate(parts), seed=seed)


def _sample_stills(request: Input, settings: Settings) -> list[Still]:
    path = request.readable
    if request.error:
        raise UnreadableError(request.error)
    if not (isinstance(path, Path) and is_video(path)):
        return [next(read_stills(to_task_input(path), settings.photo_pixels))]
    from smallobjdb.media import video

    footage = video.SelectedFrameReader(path, video.list_programmes(path)[0], settings.frame_pixels)
    return [frame.still for frame in itertools.islice(footage, 0, 5 * _MAX_FRAMES_PER_VIDEO, 5)]
