"""Feature selection respects the budget, and retains small and low-contrast logos."""

import cv2
import numpy as np
import pytest

from smallobjdb import Settings, boxes
from smallobjdb.demos.synthetic import paste, render_emblem, render_landscape
from smallobjdb.features.extraction import extract_picture_features, merge_run_features
from smallobjdb.features.keypoint_format import unpack_keypoints, unpack_spans
from smallobjdb.features.model import Model
from smallobjdb.features.selection import argsort_descending
from smallobjdb.index.ivf.reader import read_indexed_features

LOGO = np.full((150, 150, 3), 128, np.uint8)
paste(LOGO, render_emblem(3, 200), (75, 75), 130)


def render_text_page(width, height, seed=0):
    """Render black text on white, with several times as many blobs as the feature limit."""
    page, random = np.full((height, width, 3), 255, np.uint8), np.random.default_rng(seed)
    for y in range(24, height, 26):
        line = "".join(random.choice(list("abcdefghkmnpqrstuwxyz   "), width // 9))
        cv2.putText(page, line, (4, y), cv2.FONT_HERSHEY_SIMPLEX, 0.7, (0, 0, 0), 2, cv2.LINE_AA)
    return page


@pytest.mark.parametrize(("size", "position"), [((1200, 1700), (600, 900)), ((400, 16_000), (120, 15_000))])
def test_low_contrast_logo_is_found_on_text_page(archive, size, position):
    page, (x, y) = render_text_page(*size), position
    page[y : y + 150, x : x + 150] = faint_logo = LOGO // 2 + 80
    archive.ingest([("page", page)])
    (hit,) = archive.query(faint_logo)
    with archive._shards.read() as view:
        indexed = unpack_keypoints(view.call_primary_shard(read_indexed_features, 0, 1).keypoints)
    assert np.count_nonzero(boxes.contains_points((x + 10, y + 10, 130, 130), indexed[indexed[:, 2] < 8, :2])) > 25
    assert boxes.compute_fraction_inside(hit.box, (x, y, 150, 150)) > 0.8


def test_run_respects_budget_and_indexes_static_logo_once():
    settings, pictures = Settings(frame_density=800), []
    for seed in range(6):
        frame = render_text_page(640, 360, seed) if seed % 2 else render_landscape(seed, 640, 360).copy()
        frame[20:170, 470:620] = LOGO
        pictures.append(
            extract_picture_features(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), Model.load_default(), settings)
        )
    features, indexed = merge_run_features(pictures, settings, frames=True)
    assert 1100 < len(indexed) <= 800 * 7 * 640 * 360 / 1e6 < len(features) / 3
    first, last = unpack_spans(features.keypoints)
    counts = [np.count_nonzero((first <= offset) & (offset <= last)) for offset in range(6)]
    assert counts == [len(picture.features) for picture in pictures]
    static = np.flatnonzero((first == 0) & (last == 5))
    assert (
        len(static) > 30
        and boxes.contains_points((460, 10, 170, 170), unpack_keypoints(features.keypoints[static])[:, :2]).all()
    )
    assert np.isin(static, indexed).mean() > 3 * len(indexed) / len(features)
    assert np.bincount(first[indexed], minlength=6).min() > 20, "no frame is starved"


def test_argsort_descending_is_stable():
    values = np.random.default_rng(0).choice([0, 1e-30, 0.5, 1, 1250, 3e9], 500).astype(np.float32)
    assert (argsort_descending(values) == np.argsort(-values, kind="stable")).all()
