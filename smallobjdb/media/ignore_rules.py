"""Rules for the files and directories that a directory walk skips, each with the reason that is reported."""

import functools
import mimetypes
import os
import re
import stat
from collections.abc import Collection
from pathlib import Path

from smallobjdb.errors import UnreadableError
from smallobjdb.media.file_access import open_file
from smallobjdb.media.file_types import RAW_SUFFIXES, FileType, UnsupportedError, detect_file_type

MIN_UNKNOWN_RECORDING_BYTES = 16 << 20  # A file this large of no known type is more likely a recording than a sidecar.

_NAME_RULES = {
    reason: re.compile(pattern, re.IGNORECASE | re.DOTALL)
    for reason, pattern in {
        "a snapshot folder": r"[#~@.]snapshots?|@recently-snapshot|@sharesnap|\.zfs|@gmt-[\d.-]+|\.stversions",
        "a recycle bin": r"[#@.$]recycle(\.bin)?|recycle[rd]|trashbox|network trash folder|\.trash(es|-\d+)?",
        "hidden": r"\..*",
        "a system file": r"(eh)?thumbs\.db|desktop\.ini|icon\r|__macosx|lost\+found|system volume information"
        r"|temporary items|dfsrprivate|@(tmp|sharebin|synoresource)",
        "a cache of previews": r"@eadir|@__thumb|@transcode|.*\.(lrdata|cop|cot)|ipod photo cache",
        "a copy under way": r".*\.(part|partial|filepart|crdownload|!qb|!sync)",
        "a camera proxy": r".*\.(lrv|lrf|thm|scr)",
    }.items()
}
# The parent/name of the proxy directories on camera cards.
_CARD_PROXIES = re.compile(r"(m4root|xdroot|bpav)/(sub|thmbnl)|contents/(proxy|icon)|avchd/avchdtn", re.IGNORECASE)
_PHOTOS_CACHES = re.compile(r".*\.photoslibrary/(resources|scopes|private)", re.IGNORECASE)
_VIDEO_SUFFIXES = "ts|m2ts|mts|m2t|trp|tp|rec|tod|mod|mpe?g|vob|m2v|mp4|m4v|mov|mkv|webm|avi|mxf|flv|asf|wmv|wtv|dv|nuv"
# A recorder's preview is named after the whole of its recording's name, as in 1001_20260302190000.ts.png.
_RECORDER_PREVIEW = re.compile(rf"(.+\.(?:{_VIDEO_SUFFIXES}))(\.[\w.-]+)?\.(png|jpe?g)", re.IGNORECASE)
# An unreadable file is reported as a failure if it has one of these suffixes or an image or video MIME type.
_MEDIA_SUFFIX = re.compile(
    rf"\.({_VIDEO_SUFFIXES}|dvr-ms|rm|rmvb|ogv|h26[456]|hevc|mjpe?g|dav|r3d|braw|crm|ari|iso|webp|avif|hei[cf]|jxl|jp2"
    rf"|svgz?|dpx|exr|psd|xcf|djvu|pcd|raw|{RAW_SUFFIXES})"
)
_AUDIO_SUFFIX = re.compile(r"\.(mp[23a]|wav|aiff?|m4[ab]|aac|ac3|flac|opus|og[ag]|wma|mka|ra|amr|3ga)")


def match_name_rules(name: str, siblings: Collection[str]) -> str | None:
    if (preview := _RECORDER_PREVIEW.fullmatch(name)) and preview[1] in siblings:
        return "a recorder's preview"
    return next((reason for reason, pattern in _NAME_RULES.items() if pattern.fullmatch(name)), None)


def match_directory_rules(directory: Path, names: list[str]) -> str | None:
    path_suffix = f"{directory.parent.name}/{directory.name}"
    if _PHOTOS_CACHES.fullmatch(path_suffix):
        return "a cache of previews"
    if directory.name.lower() in ("proxy", "proxies"):
        # An archive may have only proxies, so skip them only if their originals are present.
        originals = {sibling.stem.lower() for sibling in directory.parent.iterdir()}
        stems = (Path(name.lower()).stem.removesuffix("_proxy") for name in names if not name.startswith("."))
        if originals.issuperset(stems):
            return "camera proxies"
    return "camera proxies" if _CARD_PROXIES.fullmatch(path_suffix) else None


def match_content_rules(path: Path, status: os.stat_result) -> str | None:
    """A file with a picture or video suffix is never skipped, so that a read error is reported."""
    suffix = path.suffix.lower()
    mime_type = _load_mime_types().get(suffix, "")
    if _MEDIA_SUFFIX.fullmatch(suffix) or mime_type.startswith(("image/", "video/")):
        return None
    if _AUDIO_SUFFIX.fullmatch(suffix) or mime_type.startswith("audio/"):
        return None if _has_pictures(path) else "sound only"
    if not stat.S_ISREG(status.st_mode):
        return "not a regular file"
    header = b""
    try:
        with open_file(path) as file:
            header = file.read(4096)
            detect_file_type(file)
    except UnsupportedError:
        return None
    except UnreadableError, OSError:
        is_unknown = not mime_type and suffix not in mimetypes.encodings_map
        is_large = is_unknown and status.st_size >= MIN_UNKNOWN_RECORDING_BYTES
        return None if is_large and b"\0" in header and not header.startswith(b"SQLite") else "a sidecar"
    return None


@functools.cache
def _load_mime_types() -> dict[str, str]:
    """Python's built-in table, without the system's additions."""
    return mimetypes.MimeTypes().types_map[True]


def _has_pictures(path: Path) -> bool:
    try:
        with open_file(path) as file:
            if detect_file_type(file) is FileType.PICTURE:
                return True
        from smallobjdb.media.containers import list_video_streams, open_container

        with open_container(path) as container:
            return bool(list_video_streams(container))
    except UnreadableError:
        return False
