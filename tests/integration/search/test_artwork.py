"""Searching with a logo's artwork, of which the store shows only the wordmark."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from smallobjdb import boxes
from smallobjdb.demos.synthetic import paste, render_landscape

FONT = ImageFont.load_default(90)


def render_artwork(text, ink, background, *, has_symbol=True):
    """RGBA with wide padding: a ring above the wordmark."""
    image = Image.new("RGBA", (900, 600), background)
    draw = ImageDraw.Draw(image)
    draw.text((450, 380), text, ink, FONT, "mm", stroke_width=2)
    if has_symbol:
        draw.ellipse((380, 130, 520, 270), outline=ink, width=22)
    return np.asarray(image)


@pytest.fixture
def board_boxes(archive):
    board = render_artwork("HARBOUR", "white", "navy", has_symbol=False)[320:440, 210:690]
    pictures = [render_landscape(seed, 320, 180).copy() for seed in range(4)]
    board_boxes = [paste(picture, board, (90 + 40 * index, 90), 110) for index, picture in enumerate(pictures)]
    archive.ingest([(str(index), picture) for index, picture in enumerate(pictures)], channel="sport")
    return board_boxes


@pytest.mark.parametrize("colours", [("black", "white"), ("black", (0, 0, 0, 0)), ("white", (0, 0, 0, 0))])
def test_wordmark_is_found_without_symbol_in_either_polarity(archive, board_boxes, colours):
    hits = sorted(archive.query(render_artwork("HARBOUR", *colours)), key=lambda hit: hit.path)
    assert [(hit.path, hit.is_part) for hit in hits] == [(str(index), True) for index in range(4)]
    assert all(boxes.compute_iou(hit.box, box) > 0.4 for hit, box in zip(hits, board_boxes, strict=True))


def test_padded_wordmark_is_a_whole_match(archive, board_boxes):
    hits = archive.query(render_artwork("HARBOUR", "black", "white", has_symbol=False))
    assert [hit.is_part for hit in hits] == [False] * len(board_boxes)


def test_other_wordmark_under_same_symbol_is_not_found(archive, board_boxes):
    assert archive.query(render_artwork("MILKWAY", "black", "white")) == []
