"""Parsing local HLS master and media playlists (RFC 8216)."""

import contextlib
import re
from dataclasses import replace
from pathlib import Path

from smallobjdb.errors import UnreadableError
from smallobjdb.media.streams.segments import (
    ENCRYPTED,
    FileExtent,
    MediaSegment,
    Playlist,
    UriResolver,
    has_files,
    parse_date,
    read_playlist_bytes,
)

MIN_DATE_JUMP_SECONDS = 1.5  # A smaller difference between a date tag and the summed durations is clock jitter.

_ATTRIBUTE = re.compile(r'([A-Z0-9-]+)=(?:"([^"]*)"|([^,]*))')
_AUDIO_CODECS = re.compile(r"((mp4a|ac-3|ec-3|ac-4|opus|flac|alac)[^,]*,?\s*)+", re.IGNORECASE)


def parse_hls(path: Path, resolver: UriResolver) -> Playlist:
    """Of a master playlist, returns the video variant with the highest bandwidth that has segments on disk."""
    lines = _read_lines(path)
    if not any(line.startswith("#EXT-X-STREAM-INF") for line in lines):
        return _parse_media_playlist(path, lines, resolver)
    variants: list[tuple[dict[str, str], Playlist]] = []
    audio_groups: dict[str, Playlist] = {}
    errors, attributes = [], {}
    for line in lines:
        tag, _, value = line.partition(":")
        if tag in ("#EXT-X-STREAM-INF", "#EXT-X-MEDIA", "#EXT-X-I-FRAME-STREAM-INF"):
            attributes = _parse_attributes(value)
            uri = attributes.get("URI")
        else:
            uri = None if line.startswith("#") else line
        if not uri:
            continue
        try:
            child_path = resolver.resolve(path.parent, uri)
            child = _parse_media_playlist(child_path, _read_lines(child_path), resolver)
        except UnreadableError as error:
            errors.append(f"its variant {uri} cannot be read: {error}")
            continue
        if uri == line and not _AUDIO_CODECS.fullmatch(attributes.get("CODECS", "")):
            variants.append((attributes, child))
        elif attributes.get("TYPE") == "AUDIO" and has_files(child.video):
            group = attributes.get("GROUP-ID", "")
            if group not in audio_groups or attributes.get("DEFAULT") == "YES":
                audio_groups[group] = child
    if not variants:
        raise UnreadableError(errors[0] if errors else "the playlist has no video variant")
    attributes, playlist = max(variants, key=lambda pair: (has_files(pair[1].video), int(pair[0].get("BANDWIDTH", 0))))
    if audio := audio_groups.get(attributes.get("AUDIO", "")):
        delay = audio.date - playlist.date if audio.date and playlist.date else 0.0
        playlist.audio = [replace(segment, start=segment.start + delay) for segment in audio.video]
    return playlist


def _read_lines(path: Path) -> list[str]:
    text = read_playlist_bytes(path).decode("utf-8-sig", "surrogateescape")
    return [stripped for line in text.splitlines() if (stripped := line.strip())]


def _parse_attributes(text: str) -> dict[str, str]:
    return {name: quoted or bare.strip() for name, quoted, bare in _ATTRIBUTE.findall(text)}


def _parse_extent(path: Path, byte_range: str | None, default_offset: int = 0) -> FileExtent:
    if not byte_range:
        return FileExtent(path)
    length, _, offset = byte_range.partition("@")
    first_byte = int(offset) if offset else default_offset
    return FileExtent(path, first_byte, first_byte + int(length))


def _parse_media_playlist(path: Path, lines: list[str], resolver: UriResolver) -> Playlist:
    playlist = Playlist([], is_live="#EXT-X-ENDLIST" not in lines)
    tags: dict[str, str] = {}  # The tags since the previous segment.
    sequence, start, next_byte = 0, 0.0, 0
    initialisation, initialisation_error, key_error = None, None, None
    for line in lines:
        tag, _, value = line.partition(":")
        if tag == "#EXT-X-MEDIA-SEQUENCE":
            sequence = int(value)
        elif tag == "#EXT-X-KEY":
            attributes = _parse_attributes(value)
            key_error = None if attributes.get("METHOD") == "NONE" else ENCRYPTED
            with contextlib.suppress(UnreadableError, KeyError):
                resolver.resolve(path.parent, attributes["URI"])
        elif tag == "#EXT-X-MAP":
            attributes, initialisation_error = _parse_attributes(value), None
            try:
                map_path = resolver.resolve(path.parent, attributes["URI"])
                initialisation = _parse_extent(map_path, attributes.get("BYTERANGE"))
            except UnreadableError as error:
                initialisation_error = str(error)
        elif line.startswith("#"):
            tags[tag] = value
        elif "#EXTINF" in tags:
            duration = float(tags["#EXTINF"].partition(",")[0])
            if (date := parse_date(tags.get("#EXT-X-PROGRAM-DATE-TIME", ""))) is not None:
                playlist.date = date - start if playlist.date is None else playlist.date
                start = date - playlist.date if date - playlist.date > start + MIN_DATE_JUMP_SECONDS else start
            extent, cause = None, key_error or initialisation_error
            try:
                extent = _parse_extent(resolver.resolve(path.parent, line), tags.get("#EXT-X-BYTERANGE"), next_byte)
                next_byte = extent.end_byte or 0
            except UnreadableError as error:
                cause = cause or str(error)
            if "#EXT-X-GAP" not in tags:
                is_discontinuous = "#EXT-X-DISCONTINUITY" in tags
                playlist.video.append(
                    MediaSegment(sequence, extent, initialisation, start, duration, is_discontinuous, cause)
                )
            sequence, start, tags = sequence + 1, start + duration, {}
    return playlist
