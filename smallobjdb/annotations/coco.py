"""The parser for COCO files, including the variants that annotation tools write."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from smallobjdb import boxes
from smallobjdb.boxes import Box
from smallobjdb.errors import Error, get_error_type
from smallobjdb.media.file_access import describe_file_error

_DETECTRON_XYXY, _DETECTRON_XYWHA = 0, 4  # Values of Detectron2's `bbox_mode`.


@dataclass(frozen=True)
class CocoImage:
    file_name: str
    size: tuple[float, float] | None
    picture_id: int | None
    """The `picture` key of an export, if the tool preserved it."""
    start: float | None
    """The `start` key of an export: a frame's offset in its video, in seconds."""


@dataclass(frozen=True)
class CocoAnnotation:
    label: str
    """Identifies the annotation in error messages."""
    image_id: str
    category_id: str
    box: Box
    """Axis-aligned, in the coordinates of the annotated image."""


@dataclass(frozen=True)
class CocoFile:
    """Ids are strings, because tools write the same id as a number in one list and as a string in another."""

    path: Path
    images: dict[str, CocoImage]
    category_names: dict[str, str]
    annotations: list[CocoAnnotation]
    min_confidence: float
    """The export's threshold. An instance below it is absent from the file although nobody deleted it."""


def read_coco(path: Path) -> CocoFile:
    try:
        document = json.loads(path.read_bytes())
        entries = {key: list(document[key]) for key in ("images", "categories", "annotations")}
        min_confidence = float((document.get("info") or {}).get("min_confidence", 0))
    except OSError as error:
        raise get_error_type(error)(f"{path} cannot be read: {describe_file_error(error)}.") from None
    except KeyError as error:
        raise Error(f"{path} is not a COCO file: the key {error} is missing.") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise Error(f"{path} is not a COCO file: {error}.") from None

    def parse_list[T](key: str, noun: str, parse_entry: Callable[[dict[str, Any], str], T]) -> list[T]:
        results = []
        for index, entry in enumerate(entries[key]):
            label = f"{noun} {entry['id']}" if isinstance(entry, dict) and "id" in entry else f"{key}[{index}]"
            try:
                results.append(parse_entry(entry, label))
            except KeyError as error:
                raise Error(f"In {path}, {label} is invalid: the key {error} is missing.") from None
            except (ValueError, TypeError, AttributeError, OverflowError) as error:
                raise Error(f"In {path}, {label} is invalid: {error}.") from None
        return results

    def parse_by_id[T](key: str, noun: str, parse_entry: Callable[[dict[str, Any]], T]) -> dict[str, T]:
        by_id: dict[str, T] = {}
        for entry_id, value in parse_list(key, noun, lambda entry, _: (str(entry["id"]), parse_entry(entry))):
            if by_id.setdefault(entry_id, value) != value:
                raise Error(f"In {path}, two different {key} have the id {entry_id}.")
        return by_id

    def parse_annotation(entry: dict[str, Any], label: str) -> CocoAnnotation:
        image_id, category_id = str(entry["image_id"]), str(entry["category_id"])
        if image_id not in images:
            raise ValueError(f"image_id {image_id} is not in the list of images")
        if category_id not in category_names:
            raise ValueError(f"category_id {category_id} is not in the list of categories")
        return CocoAnnotation(label, image_id, category_id, _parse_box(entry))

    images = parse_by_id("images", "image", _parse_image)
    category_names = parse_by_id("categories", "category", lambda entry: str(entry["name"]))
    annotations = parse_list("annotations", "annotation", parse_annotation)
    return CocoFile(path, images, category_names, annotations, min_confidence)


def _parse_image(entry: dict[str, Any]) -> CocoImage:
    width, height = float(entry.get("width") or 0), float(entry.get("height") or 0)
    if not (0 <= width < math.inf and 0 <= height < math.inf):
        raise ValueError(f"width and height must be positive, got {width:g} and {height:g}")
    picture_id, start = entry.get("picture"), entry.get("start")
    return CocoImage(
        file_name=str(entry["file_name"]),
        size=(width, height) if width and height else None,
        picture_id=None if picture_id is None else int(picture_id),
        start=None if start is None else float(start),
    )


def _parse_box(entry: dict[str, Any]) -> Box:
    """Return the axis-aligned bounding box of an annotation, whose own shape may be rotated."""
    values = [float(value) for value in entry.get("bbox") or ()]
    if not all(map(math.isfinite, values)):
        raise ValueError(f"bbox must contain finite numbers, got {values}")
    segmentation, mode = entry.get("segmentation"), entry.get("bbox_mode")
    match values:
        case [_, _, _, _] if mode == _DETECTRON_XYXY:
            return _compute_bounds(values)
        case [x, y, width, height]:
            # CVAT writes the box before rotation, and `rotation` in degrees about its centre.
            attributes = entry.get("attributes")
            fields = entry | attributes if isinstance(attributes, dict) else entry
            return _rotate_box((x, y, width, height), float(fields.get("rotation") or 0))
        case [centre_x, centre_y, width, height, degrees] if mode == _DETECTRON_XYWHA:
            return _rotate_box((centre_x - width / 2, centre_y - height / 2, width, height), degrees)
        case _ if segmentation and isinstance(segmentation, list):
            return _compute_bounds(np.hstack(segmentation).tolist())
        case _ if len(values) == 8:
            return _compute_bounds(values)
    # Tools disagree on the origin and the angle's unit in a bbox of five numbers.
    raise ValueError(f"bbox must be [x, y, width, height], with any angle in attributes.rotation, got {values}")


def _rotate_box(box: Box, degrees: float) -> Box:
    _, _, width, height = box
    if min(width, height) <= 0 or not math.isfinite(degrees):
        raise ValueError(f"bbox must have a positive size and a finite rotation, got {list(box)} and {degrees:g}")
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    new_width, new_height = width * cos + height * sin, width * sin + height * cos
    centre_x, centre_y = boxes.compute_centre(box)
    return centre_x - new_width / 2, centre_y - new_height / 2, new_width, new_height


def _compute_bounds(coordinates: list[float]) -> Box:
    """Return the bounding box of the points [x1, y1, x2, y2, ...]."""
    points = np.array(coordinates, np.float64).reshape(-1, 2)
    (x, y), (width, height) = points.min(axis=0).tolist(), np.ptp(points, axis=0).tolist()
    return x, y, width, height
