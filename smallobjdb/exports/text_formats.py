"""Serialisers for CSV, COCO, WebVTT and W3C Web Annotations."""

import html
import io
import json
import uuid
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from smallobjdb.boxes import compute_area
from smallobjdb.csv_output import write_csv
from smallobjdb.exports.files import sanitize_file_name, truncate_file_name
from smallobjdb.exports.findings import Finding, Findings

_MEDIA_FRAGMENTS = "http://www.w3.org/TR/media-frags/"
_PAGE_FRAGMENTS = "http://tools.ietf.org/rfc/rfc3778"
_IMAGE_KEYS = ("width", "height", "picture", "page", "channel", "time", "start", "end", "duration", "recording", "meta")


def format_csv(columns: list[str], rows: list[dict[str, Any]]) -> str:
    if any("partial" in row for row in rows):
        columns, rows = [*columns, "partial"], [{"partial": False, **row} for row in rows]
    text = io.StringIO()
    write_csv(text, columns, rows)
    return text.getvalue()


def format_coco(findings: Findings) -> str:
    """A COCO image is a file, a `page` of a TIFF, or one stored video frame, identified by its `start`."""
    images: dict[tuple[str, int], dict[str, Any]] = {}
    annotations = []
    for number, finding in enumerate(findings.rows, 1):
        row = finding.as_row()
        image = {"id": len(images) + 1, "file_name": row["path"], **{name: row[name] for name in _IMAGE_KEYS}}
        annotations.append(
            {
                "id": number,
                "image_id": images.setdefault((row["path"], row["picture"]), image)["id"],
                "category_id": finding.subject.id,
                "bbox": finding.box,
                "area": round(compute_area(finding.box), 2),
                "iscrowd": 0,
                "segmentation": [],
                "score": finding.confidence,
                "origin": row.get("origin", "found"),
            }
        )
    # On import as a review, `min_confidence` distinguishes filtered rows from deleted ones.
    info = {"description": "Objects found by smallobjdb", "min_confidence": findings.min_confidence}
    categories = [{"id": subject.id, "name": subject.label, "supercategory": "object"} for subject in findings.subjects]
    parts = {"images": list(images.values()), "annotations": annotations, "categories": categories}
    return json.dumps({"info": info, "licenses": [], **parts}) + "\n"


def format_webvtt(findings: Findings) -> dict[str, str]:
    """Return one track per recording, keyed by file name. Photos are skipped."""
    recordings: dict[tuple[str, str | None, str | None], list[Finding]] = defaultdict(list)
    for finding in findings.rows:
        if finding.row.recording is not None:
            video = finding.row.path if finding.picture.kind == "video" else None
            recordings[finding.row.recording, finding.row.channel, video].append(finding)
    tracks: dict[str, str] = {}
    for (recording, channel, video), recording_rows in sorted(recordings.items(), key=lambda item: str(item[0])):
        stem = (
            Path(video).stem
            if video and recording == Path(video).name
            else sanitize_file_name(recording) or "recording"
        )
        name, copy_number = truncate_file_name(stem, ".vtt"), 1
        while name.casefold() in map(str.casefold, tracks):
            copy_number += 1
            name = truncate_file_name(stem, f"-{copy_number}.vtt")
        cues = [
            _format_cue(number, finding) for number, finding in enumerate(sorted(recording_rows, key=_get_cue_range), 1)
        ]
        note = _escape_cue_text(
            ", ".join(filter(None, [video, None if video and recording == Path(video).name else recording, channel]))
        )
        tracks[name] = "\n\n".join(["WEBVTT", f"NOTE {note}", *cues]) + "\n"
    return tracks


def _get_cue_range(finding: Finding) -> tuple[int, int]:
    """Return (start, end) in milliseconds. WebVTT requires end > start."""
    start = round(1000 * (finding.row.start or 0))
    return start, max(round(1000 * (finding.row.end or 0)), start + 1)


def _format_cue(number: int, finding: Finding) -> str:
    start, end = (
        f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms % 60_000 / 1000:06.3f}" for ms in _get_cue_range(finding)
    )
    subject = finding.subject
    return f"{number}-{subject.noun.lower()}-{subject.id}\n{start} --> {end}\n{_escape_cue_text(subject.label)}"


def _escape_cue_text(text: str) -> str:
    """Escape markup and collapse whitespace, since a blank line would end the cue."""
    return html.escape(" ".join(text.split()), quote=False)


def format_web_annotations(findings: Findings, programmes: Mapping[int, str]) -> str:
    """One AnnotationPage. An annotation's id follows from its object and target, so a later export repeats it.

    `programmes` describes, by picture id, the programme of each row whose file has several.
    """
    items = []
    for finding in findings.rows:
        row = finding.row
        source = Path(row.path).as_uri() if Path(row.path).is_absolute() else _make_urn(row.path)
        x, y, width, height = finding.box
        fragment = f"xywh=pixel:{round(x)},{round(y)},{max(1, round(width))},{max(1, round(height))}"
        if finding.picture.kind == "video":
            fragment = f"t={row.start:.3f},{row.end:.3f}&{fragment}"
        if programme := programmes.get(row.picture):
            fragment += f"&track={quote(programme, safe='', errors='replace')}"
        selector: dict[str, Any] = {"type": "FragmentSelector", "conformsTo": _MEDIA_FRAGMENTS, "value": fragment}
        if finding.picture.page:
            on_page = {
                "type": "FragmentSelector",
                "conformsTo": _PAGE_FRAGMENTS,
                "value": f"page={finding.picture.page}",
            }
            selector = on_page | {"refinedBy": selector}
        target = {"type": "SpecificResource", "source": source, "selector": selector}
        if row.recording:
            target["label"] = ", ".join(filter(None, [row.recording, row.channel]))
        body = {"type": "TextualBody", "purpose": "tagging", "format": "text/plain", "value": finding.subject.label}
        items.append(
            {
                "id": _make_urn(f"{source}#{fragment} {row.picture} {finding.subject.id}"),
                "type": "Annotation",
                "motivation": "tagging",
                "body": body,
                "target": target,
            }
        )
    page = {"id": _make_urn(" ".join(str(item["id"]) for item in items)), "type": "AnnotationPage", "items": items}
    return json.dumps({"@context": "http://www.w3.org/ns/anno.jsonld", **page}) + "\n"


def _make_urn(name: str) -> str:
    return uuid.uuid5(uuid.NAMESPACE_URL, ascii(name)).urn
