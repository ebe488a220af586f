"""Synthetic landscapes. All outlines are random, so no two pictures have matching details."""

import colorsys

import cv2
import numpy as np
from numpy.typing import NDArray

Colour = NDArray[np.float64]

_SUBPIXEL_BITS = 4
_DETAIL_HEIGHT = 480  # details keep their size in pixels up to this height, and grow with the picture beyond it


def render_landscape(seed: int, width: int, height: int) -> NDArray[np.uint8]:
    """(height, width, 3) RGB: sky, mountains, fields, trees, and stones and flowers in front."""
    renderer = _LandscapeRenderer(np.random.default_rng([seed, 1]), width, height)
    renderer.draw_sky()
    renderer.draw_terrain()
    renderer.draw_foreground()
    return renderer.apply_grain()


def convert_hsv_to_rgb(hue: float, saturation: float, value: float) -> Colour:
    return 255 * np.array(colorsys.hsv_to_rgb(hue % 1, saturation, value))


def generate_blob(rng: np.random.Generator, corners: int, roughness: float) -> NDArray[np.float64]:
    """(corners, 2): an irregular outline of about unit radius around the origin."""
    angles = (np.arange(corners) + rng.uniform(-0.4, 0.4, corners)) * (2 * np.pi / corners) + rng.uniform(0, 7)
    radii = rng.uniform(1 - roughness, 1 + roughness, corners)
    return np.stack([radii * np.cos(angles), radii * np.sin(angles)], axis=1)


class _LandscapeRenderer:
    def __init__(self, rng: np.random.Generator, width: int, height: int) -> None:
        self.rng, self.width, self.height = rng, width, height
        self.canvas = np.zeros((height, width, 3), np.uint8)
        self.unit = max(1.0, min(height, width) / _DETAIL_HEIGHT)
        self.horizon = height * rng.uniform(0.28, 0.45)
        self.season = rng.uniform(0.08, 0.3)  # The vegetation hue.
        self.haze = convert_hsv_to_rgb(
            float(rng.choice([0.04, 0.09, 0.13, 0.55, 0.58, 0.93])), rng.uniform(0.12, 0.45), 0.97
        )

    def fill(self, outline: NDArray, fill_colour: Colour) -> None:
        points = (outline * (1 << _SUBPIXEL_BITS)).astype(np.int32)
        cv2.fillPoly(self.canvas, [points], fill_colour.tolist(), cv2.LINE_AA, _SUBPIXEL_BITS)

    def generate_noise(
        self, width: int, height: int, coarsest: float, finest: float, persistence: float
    ) -> NDArray[np.float32]:
        """Sum noise octaves with cell sizes from `coarsest` to `finest`, scaling each amplitude by `persistence`."""
        field, cell_size, amplitude = np.zeros((1, 1), np.float32), coarsest, 1.0
        while cell_size >= finest:
            shape = int(height / cell_size) + 2, int(width / cell_size) + 2
            field = np.asarray(cv2.resize(field, shape[::-1], interpolation=cv2.INTER_CUBIC))
            field += amplitude * self.rng.standard_normal(shape, np.float32)
            cell_size, amplitude = cell_size / 2, amplitude * persistence
        return np.asarray(cv2.resize(field, (width, height), interpolation=cv2.INTER_CUBIC))

    def draw_sky(self) -> None:
        depth = int(self.horizon * 1.3) + 1
        zenith = convert_hsv_to_rgb(
            self.rng.uniform(0.54, 0.66), self.rng.uniform(0.45, 0.75), self.rng.uniform(0.6, 0.92)
        )
        clear = np.linspace(zenith, self.haze, depth, dtype=np.float32)[:, None]
        clouds = self.generate_noise(self.width, depth * 3, 160 * self.unit, 5 * self.unit, 0.58)[::3, :, None]
        self.canvas[:depth] = clear + (250 - clear) * (0.7 * clouds - 0.1).clip(0, 0.9)

    def draw_terrain(self) -> None:
        """Ridges from far to near: jagged and hazy first, then rolling and green."""
        rng, columns = self.rng, np.arange(self.width)
        rock = convert_hsv_to_rgb(rng.uniform(0.55, 0.8), 0.35, 0.42)
        for layer in range(7):
            if layer < 3:
                level, amplitude, persistence = self.horizon * (0.68 + 0.15 * layer), 0.15 * self.horizon, 0.52
                fill_colour = rock + (self.haze - rock) * (0.55 - 0.22 * layer)
            else:
                level = self.horizon * 1.1 + (self.height - self.horizon) * 0.2 * (layer - 3)
                amplitude, persistence = 0.025 * self.height, 0.25
                fill_colour = convert_hsv_to_rgb(
                    self.season + rng.normal(0, 0.035), rng.uniform(0.4, 0.65), rng.uniform(0.5, 0.78)
                )
            ridge = (
                level + amplitude * self.generate_noise(self.width, 1, 220 * self.unit, 4 * self.unit, persistence)[0]
            )
            if layer == 3:
                ridge = np.minimum(ridge, self.horizon * 1.25)
            base_vertices = [[self.width, ridge[-1]], [self.width, self.height], [0, self.height]]
            self.fill(np.vstack([np.stack([columns, ridge], axis=1)[::2], base_vertices]), fill_colour)

    def draw_foreground(self) -> None:
        rng = self.rng
        count = int(self.width * self.height / self.unit**2 / 1500) + 8
        blossom_probability = rng.uniform(0.02, 0.3)
        for proximity in np.sort(rng.uniform(0, 1, count)):
            y = self.horizon * 1.22 + proximity * (self.height - self.horizon * 1.22)
            base = np.array([rng.uniform(0, self.width), y])
            size = self.unit * (7 + 20 * proximity) * rng.uniform(0.6, 1.4)
            selector = rng.random()
            if proximity > 0.72 or selector > 0.75:
                (self.draw_stone if rng.random() < 0.35 else self.draw_flowers)(base, size)
            else:
                self.draw_tree(base, size, blossom=selector < blossom_probability)

    def draw_tree(self, base: NDArray, size: float, *, blossom: bool) -> None:
        rng = self.rng
        trunk = np.array([[-0.12, 0], [0.12, 0], [0.04, -1], [-0.04, -1]]) + rng.normal(0, 0.04, (4, 2))
        self.fill(base + size * trunk, convert_hsv_to_rgb(0.07, 0.55, rng.uniform(0.15, 0.35)))
        hue, shape = self.season + rng.normal(0, 0.05), rng.uniform([0.25, 0.25], [0.42, 0.5])
        for light in np.linspace(0, 1, 7):
            centre = base + size * (rng.normal(0, 0.7, 2) * shape + [0, -1.05 - 0.25 * light])
            leaves = convert_hsv_to_rgb(hue - 0.04 * light, 0.72, rng.uniform(0.2, 0.34) + 0.45 * light)
            if blossom:
                leaves = convert_hsv_to_rgb(hue + 0.75, 0.6 - 0.45 * light, rng.uniform(0.45, 0.6) + 0.4 * light)
            self.fill(centre + size * (0.62 - 0.4 * light) * generate_blob(rng, 11, 0.28), leaves)

    def draw_stone(self, base: NDArray, size: float) -> None:
        fill_colour = convert_hsv_to_rgb(
            self.rng.uniform(0.05, 0.15), self.rng.uniform(0.05, 0.25), self.rng.uniform(0.35, 0.55)
        )
        for scale, light in (0.55, 0.7), (0.42, 1.1), (0.22, 1.6):
            outline = generate_blob(self.rng, 7, 0.3) * [1.2, 0.7] * scale + [0, scale - 0.55]
            self.fill(base + size * outline, light * fill_colour)

    def draw_flowers(self, base: NDArray, size: float) -> None:
        rng = self.rng
        leaves = convert_hsv_to_rgb(self.season + rng.normal(0.03, 0.03), 0.7, rng.uniform(0.22, 0.45))
        self.fill(base + size * generate_blob(rng, 18, 0.6) * [0.6, 0.35], leaves)
        hue = rng.uniform(0.75, 1.17)
        for _ in range(5):
            petals = rng.normal(0, [0.4, 0.22]) + rng.uniform(0.06, 0.16) * generate_blob(rng, 7, 0.4)
            self.fill(base + size * petals, convert_hsv_to_rgb(hue, rng.uniform(0.1, 0.8), rng.uniform(0.85, 1)))

    def apply_grain(self) -> NDArray[np.uint8]:
        """Apply multiplicative noise, so that flat regions also differ between pictures."""
        grain = self.generate_noise(self.width, self.height, 48 * self.unit, 3 * self.unit, 0.9)
        grain *= np.interp(np.arange(self.height), [0.3 * self.horizon, self.horizon], [0.008, 0.04])[:, None]
        return np.asarray(cv2.multiply(self.canvas, cv2.merge([1 + grain] * 3), dtype=cv2.CV_8U))
