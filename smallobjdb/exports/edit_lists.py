"""Edit lists of the appearances, in each source file's timecode and frame rate."""

import functools
import importlib.util
import itertools
import re
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from smallobjdb.api import Archive
from smallobjdb.errors import Error, Notice
from smallobjdb.escaping import escape_controls
from smallobjdb.exports.extraction import ORIGINAL_UNAVAILABLE, describe_programme, load_programmes, report_skipped_rows
from smallobjdb.exports.findings import Finding, Findings, get_time_sort_key
from smallobjdb.records import to_json_value

if TYPE_CHECKING:
    from opentimelineio.schema import Clip, Timeline

    from smallobjdb.media.excerpts import SourceTiming
    from smallobjdb.media.programmes import Programme

_MAX_REEL_LENGTH = 8
_RESERVED_REELS = {"", "AX", "BL", "BLK", "BLACK", "BARS"}  # Readers take these for generators, not files.


def has_opentimelineio() -> bool:
    return importlib.util.find_spec("opentimelineio") is not None


def format_edit_lists(archive: Archive, findings: Findings, *, as_json: bool) -> list[str]:
    """Return one OpenTimelineIO JSON document, or as many CMX 3600 lists as that format's limits require."""
    if not has_opentimelineio():
        raise Error("An edit list needs the edit-lists extra: pip install 'smallobjdb[edit-lists]'")
    from smallobjdb.exports import cmx3600

    timeline = _build_timeline(archive, findings)
    if as_json:
        return [timeline.to_json_string()]
    rates = dict.fromkeys(f"{cmx3600.Timebase.from_clip(clip).rate:.5g}" for clip in timeline.find_clips())
    if len(rates) > 1:
        message = f"The sources have the frame rates {', '.join(rates)}, and most readers of CMX 3600 assume one"
        warnings.warn(f"{message}; an output that ends in .otio declares each.", Notice, stacklevel=2)
    return cmx3600.format_lists(timeline)


def _build_timeline(archive: Archive, findings: Findings) -> Timeline:
    from opentimelineio import schema

    from smallobjdb.media.excerpts import probe_timing

    timed = sorted(
        (finding for finding in findings.rows if finding.duration), key=lambda finding: get_time_sort_key(finding.row)
    )
    if not timed:
        raise Error("Nothing appears in a recording, so there is no edit list to write.")
    programmes = load_programmes(archive, timed)
    missing = (finding for finding in timed if finding.row.picture not in programmes)
    causes = [
        (finding, ORIGINAL_UNAVAILABLE if finding.picture.kind == "video" else "it is not a video file")
        for finding in missing
    ]
    report_skipped_rows("edit", causes, len(timed))
    track, get_timing = schema.Track(), functools.cache(probe_timing)
    reels: dict[tuple[Path, int], str] = {}
    used_reels = set(_RESERVED_REELS)
    for finding in timed:
        if programme := programmes.get(finding.row.picture):
            path = Path(finding.row.path)
            if (key := (path, programme.stream)) not in reels:
                reels[key] = _choose_reel(path.stem, used_reels)
                used_reels.add(reels[key].upper())
            track.append(_build_clip(finding, programme, get_timing(path, programme), reels[key]))
    return schema.Timeline(escape_controls(archive.path.stem), [track])


def _choose_reel(stem: str, used_reels: Collection[str]) -> str:
    """Return up to 8 ASCII characters of `stem`, with a numeric suffix if that is in the upper-case `used_reels`."""
    base = re.sub(r"\W", "", stem, flags=re.ASCII)
    suffixes = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
    candidates = (base[: _MAX_REEL_LENGTH - len(suffix)] + suffix for suffix in suffixes)
    return next(reel for reel in candidates if reel.upper() not in used_reels)


def _build_clip(finding: Finding, programme: Programme, timing: SourceTiming, reel: str) -> Clip:
    from opentimelineio import opentime, schema

    def build_range(start_frame: int, frame_count: int) -> opentime.TimeRange:
        times = (opentime.RationalTime(frames, float(timing.rate)) for frames in (start_frame, max(frame_count, 1)))
        return opentime.TimeRange(*times)

    row = finding.row
    start, end = (max(0, round(((time or 0) - timing.start_seconds) * timing.rate)) for time in (row.start, row.end))
    frame_count = max(end, round((programme.duration or 0) * timing.rate))
    available_range = build_range(timing.start_frame, frame_count) if programme.duration else None
    labels = {"channel": row.channel, "time": to_json_value(row.time), "recording": row.recording}
    labels = {name: escape_controls(text) for name, text in labels.items() if text}
    comments = [f"AIRED: {', '.join(labels.values())}"]
    if description := describe_programme(finding, programme):
        labels["programme"] = escape_controls(description)
        comments.append(f"PROGRAMME: {labels['programme']}")
    details = {"picture": row.picture, "confidence": finding.confidence, "drop_frame": timing.is_drop_frame}
    return schema.Clip(
        name=escape_controls(finding.subject.label),
        media_reference=schema.ExternalReference(Path(row.path).as_uri(), available_range),
        source_range=build_range(timing.start_frame + start, end - start),
        metadata={"smallobjdb": labels | details, "cmx_3600": {"reel": reel, "comments": comments}},
    )
