"""The region detector and embedder, and the linking of static regions."""

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from smallobjdb import boxes
from smallobjdb.features.regions import runtime
from smallobjdb.features.regions.description import PATCH_MARGIN, embed_patches, rectify_patches
from smallobjdb.features.regions.detection import detect_regions
from smallobjdb.features.regions.extraction import describe_run, detect_in_picture
from smallobjdb.features.regions.records import compute_bounding_boxes, convert_boxes_to_quads, decode_embeddings


def render_word(text, size=20, position=(60, 50), background=220, ink=20):
    image = Image.new("L", (256, 128), background)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(size)
    draw.text(position, text, ink, font)
    left, top, right, bottom = draw.textbbox(position, text, font)
    return np.asarray(image), (left, top, right - left, bottom - top)


def embed_word(*arguments, **options):
    grey, box = render_word(*arguments, **options)
    return decode_embeddings(embed_patches(rectify_patches(grey, convert_boxes_to_quads(np.array([box], float)))))[0]


@pytest.mark.parametrize("size", [11, 20, 36])
def test_best_detection_is_on_the_word(size):
    grey, box = render_word("HARBOUR", size)
    assert boxes.compute_iou(tuple(compute_bounding_boxes(detect_regions(grey)["quad"][0])), box) > 0.5


@pytest.mark.parametrize("shape", [(1, 1), (3, 500), (128, 256)])
def test_blank_picture_has_no_regions(shape):
    assert len(describe_run([detect_in_picture(np.full(shape, 90, np.uint8), is_frame=False)], shape[1])) == 0


def test_rectified_patch_matches_opencv_warp():
    grey = cv2.GaussianBlur(np.random.default_rng(0).integers(0, 256, (120, 160), np.uint8), (0, 0), 2)
    quad = np.array([[35.0, -4, 80], [9, 11, 60]])
    to_square = np.array([[2 / 96, 0, 1 / 96 - 1], [0, 2 / 32, 1 / 32 - 1], [0, 0, 1 / PATCH_MARGIN]]) * PATCH_MARGIN
    matrix = quad @ to_square - [0, 0, 0.5]
    expected = cv2.warpAffine(grey.astype(np.float32), matrix, (96, 32), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
    assert np.corrcoef(rectify_patches(grey, quad[None]).ravel(), expected.ravel())[0, 1] > 0.999


def test_embedding_prefers_same_word_in_other_size_and_polarity():
    reference = embed_word("HARBOUR")
    assert reference @ embed_word("HARBOUR", 13, background=30, ink=240) > 0.7 > reference @ embed_word("MILKWAY")


def test_static_region_is_stored_once_and_changed_region_again():
    greys = [render_word(text)[0] for text in ("HARBOUR", "HARBOUR", "HARBOUR", "HARVEST", "HARVEST")]
    regions = describe_run([detect_in_picture(grey, is_frame=True) for grey in greys], 256)
    assert set(regions["frame_mask"].tolist()) == {0b00111, 0b11000}


def test_opencv_runtime_agrees_with_onnx_runtime(monkeypatch):
    pytest.importorskip("onnxruntime")
    grey = render_word("HARBOUR")[0]
    expected = describe_run([detect_in_picture(grey, is_frame=False)], 256)
    monkeypatch.setattr(runtime, "_HAS_ONNX_RUNTIME", False)
    actual = describe_run([detect_in_picture(grey, is_frame=False)], 256)
    assert len(expected) and actual["quad"] == pytest.approx(expected["quad"], abs=0.01)
    assert abs(actual["embedding"].astype(int) - expected["embedding"]).max() <= 1
