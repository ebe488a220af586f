"""Rebuild the default model, and the noise that all training allows for: python -m training.train_model

docs/internals/features.md credits the photographs. The lettering and graphics are drawn here. Stores keep their own
copy of the model, so those made before and after a change of it cannot be joined.
"""

import json
import string
from collections.abc import Iterator

import cv2
import numpy as np
import skimage.data
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from sklearn.datasets import load_sample_image
from sklearn.neighbors import KDTree

from smallobjdb.features import rmmh, sift
from smallobjdb.features.keypoint_format import ANGLE, LIGHT, SCALE
from smallobjdb.features.model import DEFAULT_FILE

Grey = NDArray[np.uint8]

SEED = 0
PHOTOGRAPHS = ("astronaut", "brick", "camera", "chelsea", "coffee", "coins", "grass", "gravel", "rocket", "text")
POSTERS = 48
MAX_PICTURE_FEATURES = 1500  # features from one picture, so that grass and gravel do not outvote the rest
SCALE_TOLERANCE = 1.4  # features within a sigma of each other, this ratio of scales and
ANGLE_TOLERANCE = 0.5  # this many radians are two views of one: about what search still counts as agreeing


def load_photographs() -> list[Grey]:
    images = [getattr(skimage.data, name)() for name in PHOTOGRAPHS]
    images += [load_sample_image(name) for name in ("china.jpg", "flower.jpg")]
    return [np.asarray(Image.fromarray(pixels).convert("L")) for pixels in images]


def draw_emblem(random: np.random.Generator) -> Image.Image:
    """A few shapes and a word, with a transparent background."""
    picture = Image.new("LA", (320, 240))
    draw, middle = ImageDraw.Draw(picture), np.array([160, 120])
    for _ in range(random.integers(0, 4)):
        fill, outline = ((int(grey), 255) for grey in random.integers(0, 256, 2))
        half = random.uniform((40, 30), (150, 110))
        box, width = [*(middle - half), *(middle + half)], int(random.integers(1, 12))
        match random.integers(3):
            case 0:
                draw.ellipse(box, fill, outline, width)
            case 1:
                draw.rounded_rectangle(box, random.uniform(0, 25), fill, outline, width)
            case _:
                draw.polygon(random.uniform(box[:2], box[2:], (5, 2)).ravel().tolist(), fill)
    letters = string.ascii_uppercase + string.digits if random.random() < 0.5 else string.ascii_lowercase
    word = "".join(random.choice(list(letters), random.integers(2, 8)))
    font = ImageFont.load_default(random.uniform(45, 80))
    text_colour = (int(random.choice((0, 255))), 255)
    draw.text((160, 120), word, text_colour, font, anchor="mm", stroke_width=int(random.integers(0, 5)))
    return picture


def draw_poster(background: Grey, random: np.random.Generator) -> Grey:
    """Emblems of many sizes and proportions over a blurred photograph."""
    picture = Image.fromarray(cv2.resize(cv2.GaussianBlur(background, (0, 0), 6), (640, 480)))
    for top in range(0, 480, 96):
        for left in range(0, 640, 128):
            size = (320, 240) * random.uniform(0.75, 1.25, 2) * random.uniform(0.25, 0.6)
            mark = draw_emblem(random).rotate(random.normal(0, 8), Image.Resampling.BICUBIC)
            mark = mark.resize((int(size[0]), int(size[1])), Image.Resampling.LANCZOS)
            picture.paste(mark, (left, top), mark)
    return np.asarray(picture)


def generate_picture_pairs() -> Iterator[tuple[Grey, Grey]]:
    """Pairs of pictures that show the same things in the same places; emblems change their background, as logos do."""
    photos = load_photographs()
    for photo in photos:
        for zoom in (1, 0.7):
            shrunk = np.asarray(cv2.resize(photo, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA), np.uint8)
            yield from ((shrunk, shrunk), (shrunk[:, ::-1], shrunk[:, ::-1]))
    for i in range(POSTERS):
        first, second = (draw_poster(photos[(i + j) % len(photos)], np.random.default_rng([SEED, i])) for j in (0, 5))
        yield first, second


def augment_picture(grey: Grey, random: np.random.Generator) -> tuple[Grey, NDArray[np.float64]]:
    """The picture blurred, slanted, lit otherwise and compressed, and the (2, 3) map of its pixels."""
    size = np.array(grey.shape[::-1])
    slant = random.uniform(0, 180)
    turn, back = (cv2.getRotationMatrix2D((0, 0), angle, 1)[:, :2] for angle in (slant, random.normal(-slant, 12)))
    linear = random.uniform(0.6, 1) * back @ np.diag([1, random.uniform(0.6, 1)]) @ turn
    warp = np.column_stack([linear, (size - linear @ size) / 2])
    blurred = cv2.GaussianBlur(grey, (0, 0), random.uniform(0.4, 1.3))
    warped = cv2.warpAffine(blurred, warp, size.tolist(), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)
    lit = 255 * (warped / 255) ** random.lognormal(0, 0.4) + random.normal(0, 2, warped.shape)
    quality = [cv2.IMWRITE_JPEG_QUALITY, int(random.integers(35, 90))]
    packed = cv2.imencode(".jpg", lit.clip(0, 255).astype(np.uint8), quality)[1]
    return np.asarray(cv2.imdecode(packed, cv2.IMREAD_GRAYSCALE)), warp


def compute_descriptor_differences(
    first: sift.SiftFeatures, second: sift.SiftFeatures, warp: NDArray[np.float64]
) -> NDArray[np.float32]:
    """Between the descriptors of features that `warp` shows to be the same."""
    frames, linear = first.keypoints, warp[:, :2]
    positions = (frames[:, :2] - 0.5) @ linear.T + warp[:, 2] + 0.5
    scales = frames[:, SCALE, None] * np.sqrt(np.linalg.det(linear))
    gradients = np.column_stack([np.cos(frames[:, ANGLE]), np.sin(frames[:, ANGLE])]) @ np.linalg.inv(linear)
    angles = np.arctan2(gradients[:, 1:], gradients[:, :1])
    distances, nearest = KDTree(second.keypoints[:, :2]).query(positions, 3)
    others = second.keypoints[nearest]
    same = (distances < scales) & (others[..., LIGHT] == frames[:, LIGHT, None])
    same &= abs(np.log(others[..., SCALE] / scales)) < np.log(SCALE_TOLERANCE)
    same &= np.cos(others[..., ANGLE] - angles) > np.cos(ANGLE_TOLERANCE)
    return first.descriptors[same.nonzero()[0]] - second.descriptors[nearest[same]]


def main() -> None:
    random = np.random.default_rng(SEED)
    descriptors, changes = [], []
    for grey, counterpart in generate_picture_pairs():
        view, warp = augment_picture(counterpart, random)
        first, second = (
            sift.compute_sift(grey, max_count=MAX_PICTURE_FEATURES),
            sift.compute_sift(view, max_count=MAX_PICTURE_FEATURES),
        )
        descriptors += [first.descriptors, second.descriptors]
        changes.append(compute_descriptor_differences(first, second, warp))
    noise = np.concatenate(changes)
    np.save(rmmh.NOISE_FILE, noise.T @ noise / len(noise))
    model = rmmh.train_model(np.concatenate(descriptors), seed=SEED)
    model.save(DEFAULT_FILE)
    print(json.dumps({"digest": model.digest, "descriptors": sum(map(len, descriptors)), "pairs": len(noise)}))


if __name__ == "__main__":
    main()
