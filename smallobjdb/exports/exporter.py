"""`export`: selects the rows and dispatches to the format's writer."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Unpack

from smallobjdb.api import Archive
from smallobjdb.api.clips import Airing
from smallobjdb.api.context import Filters, ObjectKey, PathLike
from smallobjdb.api.objects import Kinds
from smallobjdb.api.scenes import MIN_CONFIDENCE
from smallobjdb.arguments import check_arguments
from smallobjdb.cancellation import cancellable
from smallobjdb.errors import UsageError
from smallobjdb.exports import edit_lists, extraction, findings, sidecars, text_formats
from smallobjdb.exports.files import (
    ArchiveOrPath,
    TextStream,
    open_archive,
    truncate_file_name,
    write_file,
    write_stream,
)
from smallobjdb.exports.findings import Findings

DEFAULT_FILE_NAMES = {
    "csv": "instances.csv",
    "coco": "coco.json",
    "annotations": "annotations.jsonld",
    "edl": "edit.edl",
}
DIRECTORY_WRITERS: dict[str, Callable[[Archive, Findings, Path], list[Path]]] = {
    "webvtt": lambda _, results, directory: [
        write_file(directory / name, text) for name, text in text_formats.format_webvtt(results).items()
    ],
    "crops": extraction.write_crops,
    "clips": extraction.write_excerpts,
    "xmp": lambda _, results, directory: sidecars.write_sidecars(results, directory),
}


def get_available_formats() -> list[str]:
    """Return the values of `export`'s `format` whose optional dependencies are installed."""
    from smallobjdb.media.conversion import has_h264_encoder

    is_available = {"edl": edit_lists.has_opentimelineio(), "clips": has_h264_encoder()}
    return [name for name in DEFAULT_FILE_NAMES | DIRECTORY_WRITERS if is_available.get(name, True)]


@cancellable
@check_arguments
def export(
    store: ArchiveOrPath,
    output: PathLike | TextStream | None = None,
    *,
    format: str = "csv",
    objects: Iterable[ObjectKey] = (),
    kind: Kinds = None,
    clip: PathLike | None = None,
    repeats: bool | Iterable[int] = False,
    min_confidence: float = 0.0,
    min_seconds: float = 0.0,
    each_picture: bool = False,
    **filters: Unpack[Filters],
) -> list[Path]:
    """Write the instances of these objects, or of all that `objects` lists, and return the files written.

    With `clip`, a video file, it writes that clip's airings instead. With `repeats`, which is True or their ids, it
    writes the airings of repeated footage.

    `csv`, `coco`, `annotations` and `edl` go to one file or text stream, and `webvtt`, `crops`, `clips` and `xmp` to a
    directory. The default `output` is named after the store, in the current directory.
    """
    if format not in DEFAULT_FILE_NAMES | DIRECTORY_WRITERS:
        raise UsageError(f"format must be one of {', '.join(DEFAULT_FILE_NAMES | DIRECTORY_WRITERS)}, got {format!r}.")
    if not 0 <= min_confidence <= 1:
        raise UsageError(f"min_confidence must be in [0, 1], got {min_confidence}.")
    is_path = output is None or isinstance(output, (str, os.PathLike))
    if not (is_path or hasattr(output, "write")):
        raise UsageError(f"output must be a path or a text stream, got {output!r}.")
    if not is_path and format in DIRECTORY_WRITERS:
        raise UsageError(f"format={format!r} writes several files, so output must be a directory, not a stream.")
    objects = list(objects)
    check_one_subject(objects or kind, clip, repeats)
    with open_archive(store) as archive:
        if clip is not None:
            rows = archive.airings(clip, min_confidence=min_confidence or MIN_CONFIDENCE, **filters)
            long_rows = [row for row in rows if (row.end or 0) - (row.start or 0) >= min_seconds]
            results = findings.collect_search_findings(archive, Path(clip).name, Airing, long_rows)
        elif repeats:
            repeat_rows = findings.select_repeats(archive, repeats, min_seconds, filters)
            results = findings.collect_repeat_findings(
                archive, [row for row in repeat_rows if row.confidence >= min_confidence]
            )
        else:
            selected_objects = list(map(archive.object, objects)) or archive.objects(kind=kind, **filters)
            # A channel logo's excerpts would span all its recordings.
            if format == "clips" and not objects and kind is None:
                selected_objects = [object for object in selected_objects if object.kind != "overlay"]
            options: dict[str, Any] = {"min_confidence": min_confidence, "min_seconds": min_seconds, **filters}
            options["each_picture"] = each_picture or format == "coco"  # A COCO box belongs to one image.
            object_ids = dict.fromkeys(object.id for object in selected_objects)
            instances = [row for object_id in object_ids for row in archive.instances(object_id, **options)]
            results = findings.collect_object_findings(archive, selected_objects, instances, min_confidence)
        default_output = f"{archive.path.stem}-{DEFAULT_FILE_NAMES.get(format, format)}"
        return write_findings(archive, results, format, default_output if output is None else output)


def check_one_subject(objects: object, clip: object, repeats: object) -> None:
    if bool(objects) + (clip is not None) + bool(repeats) > 1:
        raise UsageError("objects (or kind), clip and repeats are mutually exclusive; pass only one of the three.")


def write_findings(archive: Archive, results: Findings, format: str, output: PathLike | TextStream) -> list[Path]:
    """Return the files written. An edit list that needs several is `NAME.edl`, `NAME-2.edl` and so on."""
    if not isinstance(output, (str, os.PathLike)):
        texts = _format_texts(archive, results, format, "")
        if len(texts) > 1:
            raise UsageError(
                f"CMX 3600 holds 999 events and 24 hours, so this export needs {len(texts)} files; give an output path."
            )
        write_stream(output, texts[0])
        return []
    path = Path(output)
    if format in DIRECTORY_WRITERS:
        return DIRECTORY_WRITERS[format](archive, results, path)
    return [
        write_file(
            path.with_name(truncate_file_name(path.stem, f"-{number}{path.suffix}")) if number > 1 else path, text
        )
        for number, text in enumerate(_format_texts(archive, results, format, path.suffix), 1)
    ]


def _format_texts(archive: Archive, results: Findings, format: str, suffix: str) -> list[str]:
    if format == "edl":
        return edit_lists.format_edit_lists(archive, results, as_json=suffix.lower() == ".otio")
    if format == "csv":
        return [text_formats.format_csv(results.columns, [finding.as_row() for finding in results.rows])]
    if format == "coco":
        return [text_formats.format_coco(results)]
    return [text_formats.format_web_annotations(results, extraction.describe_programmes(archive, results))]
