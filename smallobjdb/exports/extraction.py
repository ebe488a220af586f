"""Exports extracted from the original media: a crop of each row's box, or a video excerpt of its time range."""

import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from smallobjdb.api import Archive
from smallobjdb.errors import Error, Notice, UnreadableError
from smallobjdb.exports import text_formats
from smallobjdb.exports.files import sanitize_file_name, write_atomically, write_file
from smallobjdb.exports.findings import Finding, Findings
from smallobjdb.threads import parallel_map

if TYPE_CHECKING:
    from smallobjdb.media.programmes import Programme

_CROP_QUALITY = 95
ORIGINAL_UNAVAILABLE = "the original is gone or has changed"


def write_crops(archive: Archive, findings: Findings, output_directory: Path) -> list[Path]:
    """Write a directory of crops per subject, and `write_crops.csv` with the source of each."""
    from smallobjdb.media.drawing import encode_jpeg

    def format_file_name(finding: Finding) -> str:
        box = "-".join(str(round(value)) for value in finding.box)
        return f"{_format_subject_directory(finding)}/{finding.row.picture}-{box}.jpg"

    def write_crop(name: str) -> Path:
        finding = findings_by_name[name]
        return write_file(
            output_directory / name, encode_jpeg(archive.crop(finding.row.picture, finding.box), _CROP_QUALITY)
        )

    findings_by_name = {format_file_name(finding): finding for finding in findings.rows}
    paths = list(parallel_map(write_crop, findings_by_name))
    rows = [{"file": format_file_name(finding), **finding.as_row()} for finding in findings.rows]
    return [
        *paths,
        write_file(output_directory / "crops.csv", text_formats.format_csv(["file", *findings.columns], rows)),
    ]


def write_excerpts(archive: Archive, findings: Findings, output_directory: Path) -> list[Path]:
    """Write a directory of excerpts per subject, and `clips.csv` with every appearance and any failure's cause."""
    from smallobjdb.media.excerpts import write_mp4, write_video_excerpt

    def format_file_name(finding: Finding) -> str:
        row = finding.row
        timestamp = f"{row.time:%Y-%m-%d-%H%M%S}" if row.time else None
        source_name = sanitize_file_name(row.channel or row.recording or "")
        parts = timestamp, source_name, str(row.picture), f"{row.start:.2f}-{row.end:.2f}"
        return f"{_format_subject_directory(finding)}/{'_'.join(filter(None, parts))}.mp4"

    def write_excerpt(name: str) -> str | None:
        """Return the cause of a failure, or None."""
        row = findings_by_name[name].row
        start, end = row.start or 0, row.end or 0
        if row.picture not in programmes and (row.picture in video_pictures or not archive.original(row.picture)):
            return ORIGINAL_UNAVAILABLE
        try:
            with write_atomically(output_directory / name) as temporary_path:
                if row.picture in programmes:
                    write_video_excerpt(Path(row.path), programmes[row.picture], start, end, temporary_path)
                else:
                    stored_frames = archive.frames(row.picture, start=start, end=end)
                    frames = (
                        (max((frame.start or 0) - start, 0), archive.crop(frame.picture)) for frame in stored_frames
                    )
                    write_mp4(temporary_path, frames, end - start)
        except UnreadableError as error:
            return str(error)
        return None

    timed_findings = [finding for finding in findings.rows if finding.duration]
    findings_by_name = {format_file_name(finding): finding for finding in timed_findings}
    programmes = load_programmes(archive, timed_findings)
    video_pictures = {finding.row.picture for finding in timed_findings if finding.picture.kind == "video"}
    causes = {name: write_excerpt(name) for name in findings_by_name}  # Sequential, since the codecs are multithreaded.
    report_skipped_rows(
        "excerpt", [(findings_by_name[name], cause) for name, cause in causes.items() if cause], len(findings_by_name)
    )
    rows = [
        {"file": None if causes[name] else name, "cause": causes[name], **finding.as_row()}
        for finding, name in zip(timed_findings, map(format_file_name, timed_findings), strict=True)
    ]
    index = (
        [
            write_file(
                output_directory / "clips.csv", text_formats.format_csv(["file", *findings.columns, "cause"], rows)
            )
        ]
        if rows
        else []
    )
    return [*((output_directory / name).absolute() for name, cause in causes.items() if not cause), *index]


def load_programmes(archive: Archive, rows: Iterable[Finding]) -> dict[int, Programme]:
    """Map each picture id to its programme, for the rows whose video file still exists."""
    from smallobjdb.media.programmes import list_programmes

    by_path: dict[Path, dict[int, Programme]] = {}
    by_picture = {}
    for picture in {finding.row.picture for finding in rows if finding.picture.kind == "video"}:
        if (original := archive.original(picture)) and original.stream is not None:
            if original.path not in by_path:
                file_programmes = list_programmes(original.path, anchor=original.anchor)
                by_path[original.path] = {programme.stream: programme for programme in file_programmes}
            by_picture[picture] = by_path[original.path][original.stream]
    return by_picture


def is_multiplexed(finding: Finding) -> bool:
    """Whether the row's video file may hold several programmes. Their recordings are named `FILE#PROGRAMME`."""
    return finding.picture.kind == "video" and "#" in (finding.row.recording or "")


def describe_programme(finding: Finding, programme: Programme) -> str | None:
    """Return the MPEG programme number, service name and video PID, or else the stream index in a file with several."""
    if service := programme.service:
        pids = (f"PID {pid}" for pid in dict.fromkeys(service.pids))
        return ", ".join(str(part) for part in (service.number, programme.name, *pids) if part)
    return f"stream {programme.stream}" if is_multiplexed(finding) else None


def describe_programmes(archive: Archive, findings: Findings) -> dict[int, str]:
    """Map the picture id of each row in a multiplexed file that still exists to its `describe_programme`."""
    rows = {finding.row.picture: finding for finding in findings.rows if is_multiplexed(finding)}
    programmes = load_programmes(archive, rows.values())
    return {picture: describe_programme(rows[picture], programme) or "" for picture, programme in programmes.items()}


def report_skipped_rows(noun: str, failed: Sequence[tuple[Finding, str]], total: int) -> None:
    """Raise `Error` if all `total` rows failed, and warn if only some did."""
    if failed:
        first, cause = failed[0]
        if len(failed) == total:
            raise Error(f"No {noun} can be made, as with {first.row.path}: {cause}.")
        message = f"{len(failed):,} of {total:,} appearances have no {noun}, as with {first.row.path}: {cause}."
        warnings.warn(message, Notice, stacklevel=2)


def _format_subject_directory(finding: Finding) -> str:
    return f"{finding.subject.id}-{sanitize_file_name(finding.subject.name or '')}".rstrip("-")
