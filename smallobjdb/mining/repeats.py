"""Repeated scenes. Ingest has linked them already, so they cost no probe."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from smallobjdb.catalog.instances import allocate_instances
from smallobjdb.catalog.listing import SCENE
from smallobjdb.index.clips.repeats import find_repeats
from smallobjdb.index.scenes.groups import compute_member_confidences, get_scene_members
from smallobjdb.mining.copies import compute_copy_labels
from smallobjdb.mining.hypotheses import ObjectHypothesis
from smallobjdb.shards.view import View
from smallobjdb.storage.filters import PictureFilter
from smallobjdb.tracking.appearances import group_appearances
from smallobjdb.tracking.independence import select_independent


def iter_repeated_scenes(
    view: View, new_pictures: NDArray[np.int64], selection: PictureFilter | None
) -> Iterator[ObjectHypothesis]:
    """Yield a whole-frame hypothesis for each repeated sequence or still that includes one of `new_pictures`."""
    in_footage = [new_pictures[:0]]
    for footage in find_repeats(view, selection):
        airings = [airing for airing in footage.airings if len(airing.pictures)]
        pictures, sizes = (
            np.concatenate([new_pictures[:0], *(airing.pictures for airing in airings)]),
            [len(airing.pictures) for airing in airings],
        )
        in_footage.append(pictures)
        if len(airings) > 1 and np.isin(pictures, new_pictures).any():
            first_pictures, confidences = (
                np.repeat([airing.pictures[0] for airing in airings], sizes),
                [airing.confidence for airing in airings],
            )
            yield _make_scene_hypothesis(view, pictures, first_pictures, np.repeat(confidences, sizes))
    pictures, labels = get_scene_members(view)
    is_candidate = np.isin(labels, labels[np.isin(pictures, new_pictures)]) & ~np.isin(
        labels, labels[np.isin(pictures, np.concatenate(in_footage))]
    )
    is_candidate[is_candidate] = view.match_pictures(pictures[is_candidate], selection)
    is_candidate[is_candidate] = compute_copy_labels(view, pictures[is_candidate]) == labels[is_candidate]
    order = np.argsort(labels[is_candidate], kind="stable")
    pictures, labels = pictures[is_candidate][order], labels[is_candidate][order]
    for scene_pictures in np.split(pictures, np.flatnonzero(np.diff(labels)) + 1):
        rows = view.pictures[scene_pictures]
        if (
            len(select_independent(rows, scene_pictures, scene_pictures)) > 1
            and len(group_appearances(scene_pictures, rows)) > 1
        ):
            yield _make_scene_hypothesis(
                view, scene_pictures, scene_pictures, compute_member_confidences(view, scene_pictures)
            )


def _make_scene_hypothesis(
    view: View, pictures: NDArray[np.int64], occurrences: ArrayLike, confidences: ArrayLike
) -> ObjectHypothesis:
    rows, picture_rows = allocate_instances(len(pictures)), view.pictures[pictures]
    rows["picture"], rows["scene"], rows["confidence"] = pictures, occurrences, confidences
    rows["box"][:, 2] = rows["pose"][:, 0, 0] = picture_rows["width"]
    rows["box"][:, 3] = rows["pose"][:, 1, 1] = picture_rows["height"]
    return ObjectHypothesis((0.0, 0.0, 1.0, 1.0), rows[:1], rows, SCENE, 1.0)
