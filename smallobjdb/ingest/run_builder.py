"""Building a run from pixels: feature extraction, feature selection and encoding.

This needs no store, so it runs on any core or machine, and its result depends only on its arguments.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from smallobjdb.features.extraction import PictureFeatures, extract_picture_features, merge_run_features
from smallobjdb.features.model import Model
from smallobjdb.features.regions.extraction import Detections, describe_run, detect_in_picture
from smallobjdb.media.jpeg_codec import encode_preview
from smallobjdb.media.stills import Still
from smallobjdb.pixels.runs import GROUP_LENGTH, Run
from smallobjdb.settings import Settings
from smallobjdb.storage.pictures import ROW
from smallobjdb.threads import parallel_map


@dataclass(frozen=True)
class _EncodedGroup:
    """The features and encoded pixels of a group of pictures."""

    size: tuple[int, int, float]
    extracted: list[PictureFeatures]
    previews: list[bytes]
    groups: list[bytes]
    detections: list[Detections]


def build_run(stills: Iterable[Still], settings: Settings, model: Model, *, frames: bool) -> Run:
    """From one photo, or from consecutive `frames` of one size. The caller gives the run its id, times and labels."""
    work = partial(_build_part, settings, model, frames)
    parts = list(parallel_map(work, _iter_groups(stills), prefetch=1)) if frames else [work(list(stills))]
    extracted = [extraction for part in parts for extraction in part.extracted]
    features, indexed = merge_run_features(extracted, settings, frames=frames)
    if settings.scenes_only:
        indexed = indexed[:0]
    rows = np.zeros(len(extracted), ROW)
    rows["width"], rows["height"], rows["zoom"] = parts[0].size
    rows["features"], rows["offset"] = [len(extraction.features) for extraction in extracted], np.arange(len(rows))
    rows["alive"], rows["stored"][0] = True, len(indexed)
    previews = [preview for part in parts for preview in part.previews]
    regions = describe_run([detections for part in parts for detections in part.detections], parts[0].size[0])
    return Run(0, rows, features, indexed, previews, [group for part in parts for group in part.groups], regions)


def _iter_groups(stills: Iterable[Still]) -> Iterator[list[Still]]:
    rest = iter(stills)
    while group := list(islice(rest, GROUP_LENGTH)):
        yield group


def _build_part(settings: Settings, model: Model, frames: bool, stills: list[Still]) -> _EncodedGroup:
    size = stills[0].width, stills[0].height, stills[0].zoom
    extracted = [extract_picture_features(still.grey, model, settings, frames=frames) for still in stills]
    if settings.scenes_only:
        return _EncodedGroup(size, extracted, [], [], [])
    detections = [detect_in_picture(still.grey, is_frame=frames) for still in stills]
    if frames:
        from smallobjdb.media import frame_groups  # PyAV is slow to import, and photos do without it.

        if max(stills[0].grey.shape) <= frame_groups.MAX_SIDE:
            return _EncodedGroup(size, extracted, [], [frame_groups.encode_group(stills)], detections)
    return _EncodedGroup(size, extracted, [encode_preview(still.rgb) for still in stills], [], detections)
