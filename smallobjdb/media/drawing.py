"""Rendering for display: JPEG encoding, box outlines and heat maps."""

import base64
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from smallobjdb.boxes import Box
from smallobjdb.media.stills import resize_antialiased

Pixels = NDArray[np.uint8]

_OUTLINE_COLOUR, _BORDER_COLOUR = (255, 196, 32), (20, 20, 20)
_DIM_FACTOR = 0.7
_HEAT_SIGMA_FRACTION = 0.014  # Of the picture's longer side.


def encode_jpeg(rgb: Pixels, quality: int = 85) -> bytes:
    """Encode as JPEG. Small pictures are not chroma-subsampled."""
    sampling = cv2.IMWRITE_JPEG_SAMPLING_FACTOR_420 if rgb.size > 200_000 else cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444
    options = cv2.IMWRITE_JPEG_QUALITY, quality, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, sampling
    return cv2.imencode(".jpg", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), options)[1].tobytes()


def encode_data_url(rgb: Pixels) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(encode_jpeg(rgb, 80)).decode()


def shrink_to_fit(rgb: Pixels, side: int | None) -> Pixels:
    """Downscale so that neither side exceeds `side`."""
    zoom = 1.0 if side is None else min(1.0, side / max(rgb.shape[:2]))
    return resize_antialiased(rgb, (max(1, round(rgb.shape[1] * zoom)), max(1, round(rgb.shape[0] * zoom))))


def pad_to_aspect_ratio(rgb: Pixels, aspect_ratio: float) -> Pixels:
    """Pad to `aspect_ratio` with a dimmed, blurred copy, which is visibly not part of the picture."""
    height, width = rgb.shape[:2]
    padded_width, padded_height = max(width, round(height * aspect_ratio)), max(height, round(width / aspect_ratio))
    blur = cv2.GaussianBlur(cv2.resize(rgb, (24, 24), interpolation=cv2.INTER_AREA), (0, 0), 4)
    tile = np.asarray(cv2.resize(cv2.convertScaleAbs(blur, alpha=_DIM_FACTOR), (padded_width, padded_height)), np.uint8)
    left, top = (padded_width - width) // 2, (padded_height - height) // 2
    tile[top : top + height, left : left + width] = rgb
    return tile


def draw_box_outline(rgb: Pixels, box: Box, displayed_width: int) -> Pixels:
    """Outline `box` and dim the rest. `box` is in the coordinates of a picture `displayed_width` wide."""
    zoom, line_width = rgb.shape[1] / displayed_width, max(2, round(max(rgb.shape) / 160))
    edges = np.array([box[0], box[1], box[0] + box[2], box[1] + box[3]]) * zoom
    left, top, right, bottom = edges.clip(0, rgb.shape[1::-1] * 2).round().astype(int).tolist()
    output = (rgb * np.float32(_DIM_FACTOR)).astype(np.uint8)
    for margin, colour in ((line_width + 1, _BORDER_COLOUR), (line_width, _OUTLINE_COLOUR)):
        output[max(top - margin, 0) : bottom + margin, max(left - margin, 0) : right + margin] = colour
    output[top:bottom, left:right] = rgb[top:bottom, left:right]
    return output


def draw_heat_map(rgb: Pixels, weights: Sequence[tuple[float, float, float]], displayed_width: int) -> Pixels:
    """Overlay the density of (x, y, weight) points on the picture in grey, normalised to its maximum."""
    density = np.zeros(rgb.shape[:2], np.float32)
    x, y, weight = np.array(weights, np.float32).reshape(-1, 3).T
    zoom = rgb.shape[1] / displayed_width
    cells = (y * zoom).astype(int).clip(0, rgb.shape[0] - 1), (x * zoom).astype(int).clip(0, rgb.shape[1] - 1)
    np.add.at(density, cells, weight)
    density = cv2.GaussianBlur(density, (0, 0), max(1.0, _HEAT_SIGMA_FRACTION * max(rgb.shape))).clip(0)
    heat = np.sqrt(density / (density.max() or 1))[..., None]  # The square root keeps minor peaks visible.
    colours = cv2.applyColorMap((heat * 255).astype(np.uint8), cv2.COLORMAP_INFERNO)[..., ::-1]
    grey, opacity = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)[..., None] * _DIM_FACTOR, np.minimum(1.5 * heat, 0.8)
    return (grey * (1 - opacity) + colours * opacity).astype(np.uint8)
