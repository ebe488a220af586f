"""Fits the confidences of `similar`: python -m training.fit_scenes PHOTOS VIDEOS WORK

Right pairs are edited copies of photos, one subject in one layout twice, and frames of a shot that lie within a second.
Wrong pairs are whatever else the search brings up, among which are other subjects in the same layout.
"""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from PIL import Image

import smallobjdb
from datasets.edited_copies import EDITS, add_caption, compress_jpeg
from datasets.layouts import WINDOWS, compose_layout, render_post
from datasets.spliced import get_integer_rate
from smallobjdb.index.scenes.confidence import compute_bag_features, compute_pixel_features
from smallobjdb.search.scenes.similar import (
    SHORTLIST_SIZE,
    SceneQuery,
    make_image_query,
    retrieve_shortlist,
    verify_shortlist,
)
from smallobjdb.storage.snapshot import Snapshot
from training.fit_clips import LogisticExample, fit_logistic_model

_PHOTOS, _BACKGROUNDS, _SUBJECTS = 200, 6, 5
_WRONG_WEIGHT = 10  # A channel shows one layout around far more subjects than this set does.
Pair = tuple[Image.Image, Image.Image, str | None]
"""A stored picture, a query that should find it, and a name that they share with pairs that may be the same scene."""


def generate_photo_pairs(directory: Path) -> Iterator[Pair]:
    random = np.random.default_rng(0)
    paths = sorted(directory.rglob("*.jpg"))
    photos = (Image.open(paths[index]).convert("RGB") for index in random.permutation(len(paths)))
    for photo, edit in zip(itertools.islice(photos, _PHOTOS), itertools.cycle(EDITS.values())):
        yield photo, edit(photo, random), None
    seeds = itertools.count()
    for layout, number in itertools.product(WINDOWS, range(_BACKGROUNDS)):
        background = next(photos)
        for _ in range(_SUBJECTS):
            frame = compose_layout(
                render_post(next(seeds)) if number % 2 and layout != "side panels" else next(photos), layout, background
            )
            yield frame, compress_jpeg(add_caption(frame, random) if random.random() < 0.3 else frame, 30), None


def generate_frame_pairs(directory: Path) -> Iterator[Pair]:
    """Frames 0.4 seconds apart, where no cut and no fast movement lies between them."""
    for path in sorted(directory.iterdir()):
        with av.open(f"file:{path}") as container:
            rate = get_integer_rate(container.streams.video[0])
            frames = container.decode(video=0)
            while len(window := list(itertools.islice(frames, 3 * rate))) > rate:
                pair = window[0].to_image(), window[round(0.4 * rate)].to_image()
                small = [
                    np.asarray(image.convert("L").resize((64, 36), Image.Resampling.BOX))[:26].ravel() for image in pair
                ]
                if np.corrcoef(small)[0, 1] > 0.93:
                    yield *pair, path.name


def _label_candidates(
    snapshot: Snapshot, query: SceneQuery, number: int, unknown: list[int]
) -> list[list[LogisticExample]]:
    candidates, odds, _ = retrieve_shortlist(snapshot, query, SHORTLIST_SIZE, None)
    is_labelled = ~np.isin(candidates["picture"], unknown)
    candidates, odds = candidates[is_labelled], odds[is_labelled]
    checked = verify_shortlist(snapshot, query.images, candidates, odds)[0]
    examples = []
    for stage_candidates, evidence in (
        (candidates, compute_bag_features(candidates, snapshot.settings.minibofs)),
        (checked, compute_pixel_features(checked)),
    ):
        correct = stage_candidates["picture"] == number
        best = np.argmax(np.where(correct, stage_candidates["cover"], -1))  # The other is the mirror image.
        selected = np.flatnonzero(~correct | (np.arange(len(stage_candidates)) == best))
        examples.append(
            [(number // _SUBJECTS % 2, bool(correct[index]), evidence[index].tolist()) for index in selected]
        )
    return examples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("photos", "videos", "work"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    pairs = [*generate_photo_pairs(args.photos), *generate_frame_pairs(args.videos)]
    bags: list[LogisticExample] = []
    pixels: list[LogisticExample] = []
    with smallobjdb.open(args.work / "scenes.store", writable=True) as archive:
        archive.ingest([(str(number), np.asarray(pair[0])) for number, pair in enumerate(pairs)])
        with archive._shards.read() as view:
            for number, (_, image, video) in enumerate(pairs):
                unknown = [other for other, pair in enumerate(pairs) if video and pair[2] == video and other != number]
                query_examples = view.call_primary_shard(
                    _label_candidates, make_image_query(view, np.asarray(image.convert("L"))), number, unknown
                )
                bags += query_examples[0]
                pixels += query_examples[1]
    fit_logistic_model("BAG_WEIGHTS", bags)
    fit_logistic_model("PIXEL_WEIGHTS", pixels, _WRONG_WEIGHT)


if __name__ == "__main__":
    main()
