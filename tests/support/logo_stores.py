"""Photos with logos at known positions, for the mining and catalogue tests."""

import shutil

import numpy as np

import smallobjdb
from smallobjdb import boxes
from smallobjdb.demos.synthetic import paste, render_emblem, render_landscape

GROUND_TRUTH = {}
"""The logo and its box, by the picture's name."""


def make_logo_photos(seeds, logo=None):
    """Yield (name, pixels) for `ingest`, with `logo` at a random position, size and angle."""
    for seed in seeds:
        picture, random = render_landscape(seed, 400, 300).copy(), np.random.default_rng(seed)
        if logo is not None:
            centre, side = random.uniform((90, 80), (310, 220)), random.uniform(80, 115)
            box = paste(picture, render_emblem(logo, 240), tuple(centre), side, angle=random.uniform(-12, 12))
            GROUND_TRUTH[f"{logo}-{seed}"] = logo, box
        yield f"{logo}-{seed}", picture


def get_instance_logos(archive_object):
    """Return the sorted ground-truth logo numbers of the instances, with -1 for a false positive."""
    truths = [(GROUND_TRUTH.get(instance.path), instance.box) for instance in archive_object.instances]
    return sorted(truth[0] if truth and boxes.compute_iou(truth[1], box) > 0.5 else -1 for truth, box in truths)


def get_objects_by_logo(archive, **options):
    return {get_instance_logos(archive_object)[-1]: archive_object for archive_object in archive.objects(**options)}


_store_paths = {}


def copy_logo_store(tmp_path_factory, *, is_mined):
    """Logo 1 in five photos of one channel and day, logo 2 in four over two of each, and six photos with neither."""
    if is_mined not in _store_paths:
        _store_paths[is_mined] = (
            copy_logo_store(tmp_path_factory, is_mined=False) if is_mined else tmp_path_factory.mktemp("m") / "s"
        )
        with smallobjdb.open(_store_paths[is_mined], writable=True) as archive:
            if is_mined:
                archive.mine()
            else:
                archive.ingest(
                    [*make_logo_photos(range(5), 1), *make_logo_photos([5, 6], 2)],
                    channel="north",
                    time="2026-03-02T20:00",
                )
                archive.ingest(
                    [*make_logo_photos([7, 8], 2), *make_logo_photos(range(9, 15))],
                    channel="south",
                    time="2026-03-04T20:00",
                )
    return shutil.copytree(_store_paths[is_mined], tmp_path_factory.mktemp("m") / "s")
