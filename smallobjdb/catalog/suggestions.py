"""Name suggestions from OCR of each object's exemplars. Requires the `text` extra (RapidOCR)."""

import difflib
import functools
import importlib.util
import logging
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smallobjdb import boxes
from smallobjdb.boxes import Box
from smallobjdb.catalog import instances
from smallobjdb.catalog.instances import Instances
from smallobjdb.catalog.listing import LISTED_KINDS, list_object_views
from smallobjdb.catalog.transaction import CatalogTransaction, edit_catalog
from smallobjdb.progress import Progress, ignore_progress
from smallobjdb.shards.shard_set import ShardSet
from smallobjdb.shards.view import View
from smallobjdb.threads import parallel_map

_log = logging.getLogger(__name__)

MAX_OBJECTS = 200  # Per run, in descending order of score.
MIN_EXEMPLARS, MAX_EXEMPLARS = 2, 6  # More than the first two are read only if those disagree.
MIN_SCORE = 0.8  # The minimum OCR confidence of a line.
MIN_AGREEMENT = 0.5  # The minimum mean similarity between the selected text and all OCR results.
MIN_LETTERS = 2
MIN_LINE_HEIGHT_RATIO = 0.6  # Relative to the tallest line. Smaller lines are slogans.
MAX_PAGES = 16  # Exemplars are chosen from this many of the latest pages of instances.
MIN_CONFIDENCE = 0.9  # The minimum instance confidence, lowered to the median if necessary.
MIN_PATCH_HEIGHT, MIN_PATCH_SIDE = (
    64,
    128,
)  # A patch has at least this height, and the area of this square.
MARGIN = 0.15  # Padding as a fraction of the shorter side, since a box may clip letters.

_MODELS = {"Det": "PP-OCRv6_det_small.onnx", "Rec": "PP-OCRv6_rec_small.onnx"}


def is_available() -> bool:
    return all(importlib.util.find_spec(name) for name in ("rapidocr", "onnxruntime"))


def suggest_names(shards: ShardSet, progress: Progress = ignore_progress) -> None:
    """Read each listed object that has no name and has not been read. Without the extra it does nothing."""
    if not is_available():
        return
    with shards.read() as view:
        transaction = CatalogTransaction(view)
        listed = (
            entry
            for entry in list_object_views(view)
            if entry.matches_kinds(LISTED_KINDS) and entry.name is None and not entry.hidden
        )
        records = [
            record for entry in listed for record in entry.records if record.box and record.suggested_name is None
        ]
        records = [entry for entry in records if len(transaction.read_exemplars(entry.id))][:MAX_OBJECTS]

        def recognise_object_name(object_id: int) -> str:
            return recognise_name(
                _extract_rectified_patches(
                    view, _select_legible_instances(transaction, object_id), transaction.objects[object_id].extent
                )
            )

        names = {}
        for record, name in zip(
            records, parallel_map(recognise_object_name, [entry.id for entry in records]), strict=True
        ):
            names[record.id] = name
            progress("reading names", len(names), len(records))
    if names:
        with edit_catalog(shards, "mine") as transaction:
            for object_id in names.keys() & transaction.objects.keys():
                transaction.update_object(object_id, suggested_name=names[object_id])


def _select_legible_instances(transaction: CatalogTransaction, object_id: int) -> Instances:
    """Return the largest high-confidence recent instances, one per scene. Mining's exemplars can be too small."""
    pages = instances.list_object_pages(transaction, object_id)[-MAX_PAGES:]
    rows = instances.concatenate_instances(
        [
            transaction.read_exemplars(object_id),
            transaction.filter_alive(instances.filter_accepted(instances.read_rows(transaction, object_id, pages))),
        ]
    )
    rows = rows[rows["confidence"] >= min(np.median(rows["confidence"]), MIN_CONFIDENCE)]
    rows = rows[np.argsort(-rows["box"][:, 2:].prod(axis=1), kind="stable")]
    return rows[np.sort(np.unique(rows["scene"], return_index=True)[1])][:MAX_EXEMPLARS]


def _extract_rectified_patches(view: View, rows: Instances, box: Box) -> NDArray[np.uint8]:
    """Return the instances warped to their object's reference plane."""
    from smallobjdb.catalog import patches

    padded_box = boxes.pad_box(box, MARGIN * min(box[2:]))
    scale = max(MIN_PATCH_HEIGHT / min(padded_box[2:]), MIN_PATCH_SIDE / math.sqrt(boxes.compute_area(padded_box)))
    width, height = (round(side * scale) for side in padded_box[2:])
    return patches.extract_instance_patches(view, rows, padded_box, (width, height))


def recognise_name(images: NDArray[np.uint8]) -> str:
    """Return the OCR result on which `images` agree best, or an empty string."""
    readings, image_count = list[tuple[str, float]](), 0
    for image_count, image in enumerate(images, 1):
        readings += filter(None, [_recognise_text(image)])
        if image_count == MIN_EXEMPLARS and (
            not readings or [text for text, _ in readings] == [readings[0][0]] * image_count
        ):
            break

    def compute_support(text: str) -> float:
        return sum(
            score * difflib.SequenceMatcher(None, text.casefold(), other.casefold()).ratio()
            for other, score in readings
        )

    best = max((text for text, _ in readings), key=compute_support, default="")
    _log.debug("Read %s, and chose %r.", readings, best)
    return best if compute_support(best) >= MIN_AGREEMENT * image_count else ""


def _recognise_text(rgb: NDArray[np.uint8]) -> tuple[str, float] | None:
    # The detector misses text that fills the image, so pad by edge replication. It expects BGR.
    result = _load_ocr_engine()(np.pad(rgb[..., ::-1], [(MIN_PATCH_HEIGHT // 4,) * 2] * 2 + [(0, 0)], "edge"))
    if not getattr(result, "txts", None):
        return None
    lines = [
        (text.strip(), score, min(math.dist(*corners[:2]), math.dist(*corners[1:3])))
        for text, score, corners in zip(result.txts, result.scores, result.boxes, strict=True)
        if score >= MIN_SCORE and sum(map(str.isalpha, text)) >= MIN_LETTERS
    ]
    lines = [line for line in lines if line[2] >= MIN_LINE_HEIGHT_RATIO * max(height for _, _, height in lines)]
    return (" ".join(line[0] for line in lines), min(line[1] for line in lines)) if lines else None


@functools.cache
def _load_ocr_engine() -> Any:
    """The models are named by their paths in RapidOCR's wheel, so that it never tries to download one."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reports its use to Microsoft unless this is set first.
    import rapidocr

    model_directory = Path(rapidocr.__file__).parent / "models"
    settings: dict[str, object] = {f"{part}.model_path": str(model_directory / name) for part, name in _MODELS.items()}
    settings |= {
        "Global.use_cls": False,
        "Global.log_level": "critical",
        "Det.limit_side_len": MIN_PATCH_HEIGHT,
        "EngineConfig.onnxruntime.intra_op_num_threads": 1,
        "EngineConfig.onnxruntime.inter_op_num_threads": 1,
    }
    return rapidocr.RapidOCR(params=settings)
