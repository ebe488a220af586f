"""Configuration and input: `init`, `train` and `ingest`."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypedDict, Unpack

import numpy as np

from smallobjdb.api.context import ArchiveContext, PathLike, Time, operation
from smallobjdb.cancellation import CallOptions
from smallobjdb.errors import UsageError
from smallobjdb.features.model import Model
from smallobjdb.fields import normalise_fields
from smallobjdb.items import IngestInput, Item
from smallobjdb.records import IngestResult
from smallobjdb.shards.shard_file import find_shard_file
from smallobjdb.shards.shard_set import ShardSet


class SettingsKeywords(TypedDict, total=False):
    """The fields of `Settings`, for type checkers."""

    timezone: str
    photo_pixels: int
    frame_pixels: int
    features: int
    frame_density: int
    minibofs: int
    scenes_only: bool


def _wrap_single_input(paths: IngestInput | Iterable[IngestInput]) -> Iterable[IngestInput]:
    """Wrap a single path, item or pair in a list."""
    is_pair = isinstance(paths, tuple) and len(paths) == 2 and isinstance(paths[1], np.ndarray)
    return [paths] if isinstance(paths, (str, os.PathLike, Item)) or is_pair else paths  # type: ignore[list-item,return-value]


def load_model(path: PathLike) -> Model:
    """Load a model from a file that `train` wrote, or from another store."""
    if not (Path(path).is_dir() or find_shard_file(Path(path))):
        return Model.load(path)
    shards = ShardSet(Path(path))
    try:
        with shards.read_unchecked() as view:
            return view.model
    finally:
        shards.close()


@operation("init")
def configure_store(
    context: ArchiveContext, *, model: PathLike | Model | None = None, **settings: Unpack[SettingsKeywords]
) -> None:
    """Set an empty store's model, and any of the fields of `Settings`."""
    context.prepare_write()
    loaded_model = model if model is None or isinstance(model, Model) else load_model(model)
    context.shards.configure(replace(context.settings, **settings), loaded_model)


@operation("train")
def train_model(
    context: ArchiveContext,
    paths: IngestInput | Iterable[IngestInput],
    *,
    seed: int = 0,
    output: PathLike | None = None,
    **options: Unpack[CallOptions],
) -> Model:
    """Train an empty store's model on pictures or videos. `output` also saves it, for `init`."""
    from smallobjdb.ingest.inputs import InputLabels, Inputs
    from smallobjdb.ingest.training import train_feature_model

    context.prepare_write()
    context.shards.configure(None, None)  # This fails before training if the store is not empty.
    if seed < 0:
        raise UsageError(f"seed must be at least 0, got {seed}.")
    with Inputs(_wrap_single_input(paths), InputLabels(), context.settings.zone) as inputs:
        model = train_feature_model(inputs, context.settings, seed, context.progress)
    if output is not None:
        model.save(output)
    context.shards.configure(None, model)
    return model


@operation("ingest")
def ingest_inputs(
    context: ArchiveContext,
    paths: IngestInput | Iterable[IngestInput] = (),
    *,
    manifest: PathLike | None = None,
    pattern: str | None = None,
    channel: str | None = None,
    time: Time | None = None,
    recording: str | None = None,
    fps: float | None = None,
    meta: Mapping[str, object] | None = None,
    force: bool = False,
    correct: bool = False,
    report: Callable[[IngestResult], None] | None = None,
    **options: Unpack[CallOptions],
) -> list[IngestResult]:
    """Add pictures, videos, playlists, directories, `Item`s and (name, RGB uint8 array) pairs, and update the indexes.

    Returns a result for each input; an unreadable one does not stop the rest. `report` is called with each result
    after its commit, and for each skipped file. `pattern` extracts a channel, a time and fields from each path.
    `force` ingests removed sources again. `correct` assigns the new time or channel to a stored source, instead of
    adding an airing.
    """
    from smallobjdb.ingest.inputs import InputLabels, Inputs
    from smallobjdb.ingest.pipeline import ingest

    context.prepare_write()
    if fps is not None and not (math.isfinite(fps) and 0 < fps <= 500):
        raise UsageError(f"fps must be above 0 and at most 500, got {fps}.")
    if fps is not None and not recording and manifest is None and pattern is None:
        raise UsageError(f"fps={fps:g} applies to the frame files of a recording, so it requires --recording NAME.")
    fields = normalise_fields(meta)
    labels = InputLabels(channel or None, context.parse_time(time), recording or None, fields, fps, correct=correct)
    results: list[IngestResult] = []

    def record_result(result: IngestResult) -> None:
        if result.status != "passed-over":
            results.append(result)
        if report:
            report(result)

    manifest_path = None if manifest is None else Path(manifest)
    with Inputs(_wrap_single_input(paths), labels, context.settings.zone, manifest_path, pattern) as inputs:
        ingest(context.shards, inputs, force=force, progress=context.progress, report=record_result)
    return results
