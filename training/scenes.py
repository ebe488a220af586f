"""Generated training images for the detector: artwork, rows of boards, captions and insets on real photos."""

import math
import random
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from training.artwork import SCRIPT_WEIGHTS, ArtworkGenerator, LayeredArtwork, join_artworks, scale_artwork
from training.glyphs import Font, Mask
from training.symbols import fill_polygon, resize_mask

SCENE_SIZE, MASK_STRIDE = 320, 8
MAX_PARTS, MAX_GROUPS = 64, 20
IGNORED, ABSENT, SYMBOL, TEXT = -1, 0, 1, 2
"""The last column of a label, after the centre and the half-axes u and v."""
MIN_LABEL_HEIGHT = 5.0
_POOL_SIZE = 600  # Rendering costs more than pasting, so each artwork is pasted several times.

Matrix = NDArray[np.float64]


def _project_box(homography: Matrix, x: float, y: float, width: float, height: float) -> Matrix:
    corners = np.array([[[x, y], [x + width, y], [x + width, y + height], [x, y + height]]], np.float64)
    return np.asarray(cv2.perspectiveTransform(corners, homography)[0], np.float64)


def _make_translation(x: float, y: float, scale: float = 1) -> Matrix:
    return np.array([[scale, 0, x], [0, scale, y], [0, 0, 1]], np.float64)


class SceneGenerator:
    def __init__(self, fonts: dict[str, list[Font]], photos: Sequence[tuple[Mask, Mask]], rng: random.Random) -> None:
        self._fonts, self._photos, self._rng = fonts, photos, rng
        self._generator = ArtworkGenerator(fonts, rng)
        self._logos: list[LayeredArtwork] = []
        self._lines: list[LayeredArtwork] = []

    def generate_scene(self) -> tuple[Mask, Mask, NDArray[np.float32], NDArray[np.float32]]:
        """Return the image, the mask of real text at `MASK_STRIDE`, and the labels of parts and of groups."""
        rng = self._rng
        self._roll = rng.uniform(-1.25, 1.25) if rng.random() < 0.14 else 0.0
        self._image, text_mask = self._sample_background(SCENE_SIZE, SCENE_SIZE, self._roll)
        if rng.random() < 0.06:
            self._image[:] = rng.choice((0, 255, 255, rng.randrange(256)))
            text_mask[:] = 0
        background = self._image[::-1].copy()
        self._occupied = np.zeros((SCENE_SIZE, SCENE_SIZE), np.uint8)
        self._parts: list[list[float]] = []
        self._groups: list[list[float]] = []
        painters = self._paint_logo, self._paint_boards, self._paint_caption, self._paint_inset, self._paint_clutter
        for painter in rng.choices(painters, (50, 17, 17, 4, 12), k=rng.choice((2, 7, 11, 14, 18))):
            painter()
        for _ in range(rng.choice((0, 0, 2, 5))):
            self._paint_occluder(background)
        labels = []
        for rows, capacity in (self._parts, MAX_PARTS), (self._groups, MAX_GROUPS):
            labels.append(np.zeros((capacity, 7), np.float32))
            labels[-1][: len(rows)] = np.reshape(rows[:capacity], (-1, 7))
        cell_count = SCENE_SIZE // MASK_STRIDE
        return self._image, resize_mask(text_mask, cell_count, cell_count), labels[0], labels[1]

    def _sample_background(self, width: int, height: int, roll: float = 0) -> tuple[Mask, Mask]:
        rng = self._rng
        photo, text_mask = rng.choice(self._photos)
        centre = rng.uniform(0.25, 0.75) * photo.shape[1], rng.uniform(0.25, 0.75) * photo.shape[0]
        matrix = cv2.getRotationMatrix2D(centre, rng.gauss(-math.degrees(roll), 5), 2 ** rng.uniform(-0.7, 1.3))
        matrix[:, 2] += np.subtract((width / 2, height / 2), centre)
        image, mask = (
            np.asarray(cv2.warpAffine(plane, matrix, (width, height), None, flags, cv2.BORDER_REFLECT), np.uint8)
            for plane, flags in ((photo, cv2.INTER_LINEAR), (text_mask, cv2.INTER_NEAREST))
        )
        return image, mask

    def _sample_artwork(self, pool: list[LayeredArtwork]) -> LayeredArtwork:
        rng, generator = self._rng, self._generator
        if len(pool) < _POOL_SIZE or rng.random() < 0.2:
            if pool is self._logos:
                artwork = generator.render_design(generator.sample_design())[0]
            else:
                script = rng.choices(list(SCRIPT_WEIGHTS), list(SCRIPT_WEIGHTS.values()))[0]
                font_index = rng.randrange(len(self._fonts.get(script, self._fonts["latin"])))
                case = generator.sample_case()
                scripts = [
                    "digits" if script == "latin" and rng.random() < 0.1 else script for _ in range(rng.randint(4, 7))
                ]
                words = [generator.apply_case(generator.sample_word(name, font_index), case) for name in scripts]
                artwork = generator.render_line(words, script, font_index)
            pool.append(artwork)
            del pool[:-_POOL_SIZE]
            return artwork
        return rng.choice(pool)

    def _sample_homography(self, width: float, height: float, scale: float, *, is_overlay: bool = False) -> Matrix:
        """Map a box of `width` by `height` to a random position. An overlay is parallel to the frame."""
        rng, angle, shear, keystone = self._rng, 0.0, 0.0, 0.0
        if not is_overlay:
            angle = rng.choices((rng.gauss(0, 0.04), rng.gauss(0, 0.3), rng.uniform(-1.57, 1.57)), (48, 38, 14))[0]
            # A vertical board that is seen from the side keeps its upright edges upright.
            shear = math.tan(np.clip(angle, -1.05, 1.05)) if rng.random() < 0.45 else 0
            shear += rng.gauss(0, 0.6) if rng.random() < 0.2 else rng.gauss(0, 0.05)
            keystone = rng.gauss(0, 0.14) / max(width, height)
        angle, stretch = angle + self._roll, math.exp(rng.gauss(-0.05, 0.13 if is_overlay else 0.27))
        cosine, sine = math.cos(angle), math.sin(angle)
        linear = np.array([[cosine, -sine], [sine, cosine]]) @ np.array([[stretch, np.clip(shear, -1.8, 1.8)], [0, 1]])
        homography = np.eye(3)
        homography[:2, :2], homography[2, 0] = linear * scale, keystone
        position = _make_translation(rng.uniform(10, SCENE_SIZE - 10), rng.uniform(6, SCENE_SIZE - 6))
        return position @ homography @ _make_translation(-width / 2, -height / 2)

    def _sample_scale(self, max_text_height: float) -> float:
        """Artwork has capitals of about 28 pixels. Small sizes are the commonest."""
        return 5.5 * (max_text_height / 5.5) ** self._rng.random() ** 1.35 / 28

    def _reserve_area(self, corners: Matrix) -> bool:
        area = np.zeros_like(self._occupied)
        cv2.fillConvexPoly(area, corners.round().astype(np.int32), (1,))
        if cv2.countNonZero(area & self._occupied):
            return False
        self._occupied |= area
        return True

    def _paint_panel(self, corners: Matrix, opacity: float = 1) -> None:
        tone = self._rng.choice((self._rng.randrange(256), self._rng.randrange(60), self._rng.randrange(190, 256)))
        original = self._image.copy() if opacity < 1 else None
        fill_polygon(self._image, corners - 0.5, tone)
        if original is not None:
            cv2.addWeighted(self._image, opacity, original, 1 - opacity, 0, self._image)

    def _add_label(self, labels: list[list[float]], corners: Matrix, kind: int) -> None:
        (x0, y0), (x1, y1), (x2, y2), (x3, y3) = corners.tolist()
        x, y = (x0 + x1 + x2 + x3) / 4, (y0 + y1 + y2 + y3) / 4
        ux, uy, vx, vy = (
            (x1 - x0 + x2 - x3) / 4,
            (y1 - y0 + y2 - y3) / 4,
            (x3 - x0 + x2 - x1) / 4,
            (y3 - y0 + y2 - y1) / 4,
        )
        height = 2 * abs(ux * vy - uy * vx) / math.hypot(ux, uy)
        overhang = (
            max(abs(x - SCENE_SIZE / 2) + 0.6 * abs(ux), abs(y - SCENE_SIZE / 2) + 0.6 * abs(vy)) - SCENE_SIZE / 2
        )
        is_legible = height >= MIN_LABEL_HEIGHT * (1 if kind == TEXT else 1.7) and math.hypot(ux, uy) > 2
        if overhang < 2 * math.hypot(ux, uy):
            labels.append([x, y, ux, uy, vx, vy, kind if is_legible and overhang < 0 else IGNORED])

    def _paste_artwork(self, artwork: LayeredArtwork, homography: Matrix, *, is_group: bool = True) -> None:
        rng, (height, width) = self._rng, artwork.layers.shape[:2]
        corners = _project_box(homography, 0, 0, width, height)
        left, top = np.clip(corners.min(0) - 2, 0, SCENE_SIZE).astype(int)
        right, bottom = np.clip(corners.max(0) + 3, 0, SCENE_SIZE).astype(int)
        if right - left < 2 or bottom - top < 2:
            return
        scale = min(1, 1.2 * math.dist(corners[0], corners[3]) / height)
        layers = resize_mask(artwork.layers, width * scale, height * scale)
        to_artwork = np.diag([width / layers.shape[1], height / layers.shape[0], 1]) @ _make_translation(0.5, 0.5)
        matrix = _make_translation(-left - 0.5, -top - 0.5) @ homography @ to_artwork
        warped = cv2.warpPerspective(layers, matrix, (right - left, bottom - top))
        plate, accent, ink = (plane * np.float32(1 / 255) for plane in cv2.split(warped))
        area = self._image[top:bottom, left:right].astype(np.float32)
        backdrop = float((area * ink).sum() / (ink.sum() + 1e-3))
        plate_tone = self._sample_contrasting_tone(backdrop, 30)
        backdrop = plate_tone if plate.any() else backdrop
        ink_tone, accent_tone = self._sample_contrasting_tone(backdrop, 45), self._sample_contrasting_tone(backdrop, 30)
        if rng.random() < 0.14:  # a drop shadow, or embossing
            area += np.roll(np.maximum(ink, accent), (1, 1), (0, 1)) * 0.7 * (255 * (ink_tone < 90) - area)
        gradient = np.linspace(-1, 1, len(area), dtype=np.float32)[:, None] * rng.gauss(0, 16)
        opacity = rng.uniform(0.5, 0.9) if rng.random() < 0.1 else 1
        for alpha, tone in (plate, plate_tone), (accent, accent_tone), (ink, ink_tone):
            area += opacity * alpha * (tone + gradient - area)
        self._image[top:bottom, left:right] = area.clip(0, 255)
        for *box, is_text in artwork.parts:
            self._add_label(self._parts, _project_box(homography, *box), TEXT if is_text else SYMBOL)
        if is_group and (len(artwork.parts) > 1 or artwork.parts[0][2] < 0.87 * width):
            is_all_text = all(part[4] for part in artwork.parts) and not artwork.layers[..., 0].any()
            self._add_label(self._groups, corners, TEXT if is_all_text else SYMBOL)

    def _sample_contrasting_tone(self, backdrop: float, min_contrast: float) -> float:
        direction = 1 if backdrop + self._rng.uniform(-50, 50) < 128 else -1
        return min(max(backdrop + direction * self._rng.uniform(min_contrast, 230), 0), 255)

    def _paint_logo(self) -> None:
        rng, artwork = self._rng, self._sample_artwork(self._logos)
        height, width = artwork.layers.shape[:2]
        scale = min(self._sample_scale(70), 260 / width, 170 / height)
        homography = self._sample_homography(width, height, scale, is_overlay=rng.random() < 0.2)
        margin_x, margin_y = 3 + 70 * rng.random() ** 2, 2 + 40 * rng.random() ** 2
        panel = _project_box(homography, -margin_x, -margin_y, width + 2 * margin_x, height + 2 * margin_y)
        if self._reserve_area(panel):
            if rng.random() < 0.55:
                self._paint_panel(panel, rng.choice((1, 1, 0.8)))
            self._paste_artwork(artwork, homography)

    def _paint_boards(self) -> None:
        rng, boards, length = self._rng, list[tuple[LayeredArtwork, float, float, float]](), 0.0
        artwork, height = self._sample_artwork(self._logos), 28 * rng.uniform(1.15, 2.2)
        for _ in range(rng.randint(2, 6)):
            artwork = artwork if rng.random() < 0.35 else self._sample_artwork(self._logos)
            scale, margin = min(1.2, 0.88 * height / artwork.layers.shape[0]), rng.uniform(14, 55)
            boards.append((artwork, length, margin, scale))
            length += artwork.layers.shape[1] * scale + 2 * margin
        homography = self._sample_homography(length, height, self._sample_scale(26))
        if not self._reserve_area(_project_box(homography, 0, 0, length, height)):
            return
        has_one_colour = rng.random() < 0.4
        for artwork, start, margin, scale in boards:
            if not (start and has_one_colour):
                self._paint_panel(_project_box(homography, start, 0, length - start, height))
            offset = _make_translation(start + margin, (height - artwork.layers.shape[0] * scale) / 2, scale)
            self._paste_artwork(artwork, homography @ offset)

    def _paint_caption(self) -> None:
        rng = self._rng
        lines = [self._sample_artwork(self._lines) for _ in range(rng.choice((1, 1, 2, 3)))]
        lines = [scale_artwork(line, rng.uniform(0.6, 1)) if rng.random() < 0.3 else line for line in lines]
        block = join_artworks(lines, rng.randint(5, 22), vertical=True, alignment=rng.choice((0, 0, 0.5)))
        height, width = block.layers.shape[:2]
        homography = self._sample_homography(width, height, self._sample_scale(34), is_overlay=rng.random() < 0.75)
        margin = rng.uniform(4, 20)
        panel = _project_box(homography, -2 * margin, -margin, width + 4 * margin, height + 2 * margin)
        if len(self._parts) + len(block.parts) <= MAX_PARTS and self._reserve_area(panel):
            if rng.random() < 0.8:
                self._paint_panel(panel, rng.choice((1, 1, 0.75)))
            self._paste_artwork(block, homography, is_group=False)

    def _paint_inset(self) -> None:
        """A framed picture, such as a poster or a thumbnail, is a group with no parts."""
        rng = self._rng
        width = rng.randint(30, 150)
        height = int(width * rng.uniform(0.55, 1.45))
        homography = self._sample_homography(width, height, 1, is_overlay=rng.random() < 0.6)
        corners, (photo, text_mask) = _project_box(homography, 0, 0, width, height), rng.choice(self._photos)
        if not text_mask.any() and self._reserve_area(corners):
            border = rng.choice((0, 2, 3))
            self._paint_panel(_project_box(homography, -border, -border, width + 2 * border, height + 2 * border))
            size = SCENE_SIZE, SCENE_SIZE
            cv2.warpPerspective(
                resize_mask(photo, width, height), homography, size, self._image, borderMode=cv2.BORDER_TRANSPARENT
            )
            self._add_label(self._groups, corners, SYMBOL)

    def _paint_clutter(self) -> None:
        """Empty panels, lines and stripes are negatives."""
        rng = self._rng
        width, height, count = rng.uniform(10, 400), 1.5 * 30 ** rng.random(), rng.choice((1, 1, 2, 6))
        homography = self._sample_homography(width, 2 * height * count, 1)
        if self._reserve_area(_project_box(homography, 0, 0, width, height * (2 * count - 1))):
            for index in range(count):
                self._paint_panel(_project_box(homography, 0, 2 * height * index, width, height))

    def _paint_occluder(self, background: Mask) -> None:
        """Cover up to about a third of one part with a piece of a photo, as a player does."""
        rng = self._rng
        if not self._parts:
            return
        x, y, ux, uy, vx, vy, _ = rng.choice(self._parts)
        position, radius = rng.uniform(-1.1, 1.1), math.hypot(ux, uy) * rng.uniform(0.06, 0.28)
        centre = round(x + position * ux), round(y + position * uy + rng.uniform(-1, 2) * vy)
        mask = np.zeros_like(self._image)
        axes = max(1, round(radius)), max(2, round(math.hypot(vx, vy) * rng.uniform(0.6, 2.5)))
        cv2.ellipse(mask, centre, axes, math.degrees(self._roll) + rng.gauss(0, 20), 0, 360, (1,), -1)
        cv2.copyTo(background, mask, self._image)
