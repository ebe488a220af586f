"""Parsing local DASH manifests (ISO/IEC 23009-1)."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from smallobjdb.errors import UnreadableError
from smallobjdb.media.streams.segments import (
    ENCRYPTED,
    MAX_SEGMENT_COUNT,
    FileExtent,
    MediaSegment,
    Playlist,
    UriResolver,
    has_files,
    parse_date,
    read_playlist_bytes,
)

_DURATION = re.compile(r"P(?:0+Y)?(?:0+M)?(?:([\d.]+)D)?(?:T(?:([\d.]+)H)?(?:([\d.]+)M)?(?:([\d.]+)S)?)?")
_IDENTIFIER = re.compile(r"\$(\w*)(?:%0?(\d{1,2})d)?\$")
_MIN_LAST_SEGMENT_SECONDS = 0.5  # Audio or rounding can make a period this much longer than its video segments.


def parse_dash(path: Path, resolver: UriResolver) -> Playlist:
    """Takes from each period the video and audio representations of highest bandwidth that have segments on disk."""
    root = ElementTree.fromstring(read_playlist_bytes(path).lstrip())
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    playlist, periods, start = Playlist([], is_live=root.get("type") == "dynamic"), root.findall("Period"), 0.0
    for period, following in itertools.zip_longest(periods, periods[1:]):
        start = _parse_duration(period.get("start")) or start
        end = _parse_duration(root.get("mediaPresentationDuration") if following is None else following.get("start"))
        if following is None and len(periods) == 1 and end:
            end += start
        duration = _parse_duration(period.get("duration")) or (end - start if end else None)
        candidates: dict[str, list[tuple[int, list[MediaSegment]]]] = {"video": [], "audio": []}
        for adaptation in period.findall("AdaptationSet"):
            for element in adaptation.findall("Representation"):
                representation = _Representation([root, period, adaptation, element], path.parent, resolver)
                segments = representation.list_segments(start, duration)
                candidates.get(representation.content_type, []).append((int(element.get("bandwidth", 0)), segments))
        for selected, options in (playlist.video, candidates["video"]), (playlist.audio, candidates["audio"]):
            _, segments = max(options, key=lambda option: (has_files(option[1]), option[0]), default=(0, []))
            if segments:
                shift = max(0, selected[-1].sequence + 1 - segments[0].sequence) if selected else 0
                segments[0] = replace(segments[0], is_discontinuous=True)
                selected += [replace(segment, sequence=segment.sequence + shift) for segment in segments]
        start = start + duration if duration else playlist.video[-1].end if playlist.video else start
    zero = min((segments[0].start for segments in (playlist.video, playlist.audio) if segments), default=0.0)
    for segments in playlist.video, playlist.audio:
        segments[:] = [replace(segment, start=segment.start - zero) for segment in segments]
    available = parse_date(root.get("availabilityStartTime", ""))
    # Live packagers count from the epoch, but in a static manifest that value means that the time is unset.
    playlist.date = available + zero if available is not None and available + zero > 86_400 else None
    return playlist


def _parse_duration(text: str | None) -> float | None:
    if text is None:
        return None
    if not (match := _DURATION.fullmatch(text.strip())):
        raise ValueError(f"{text!r} is not a duration")
    return sum(float(value or 0) * unit for value, unit in zip(match.groups(), (86_400, 3600, 60, 1), strict=True))


class _Representation:
    """A Representation element with what it inherits. `levels` run from the MPD element down to it."""

    def __init__(self, levels: list[Element], directory: Path, resolver: UriResolver) -> None:
        self._directory, self._resolver = directory, resolver
        self._attributes = levels[-2].attrib | levels[-1].attrib
        default_type = "video" if "width" in self._attributes else ""
        self.content_type = (self._attributes.get("mimeType") or self._attributes.get("contentType", default_type))[:5]
        self._is_encrypted = any(level.find("ContentProtection") is not None for level in levels[-2:])
        self._base = ""
        self._addressing: dict[str, str] = {}
        self._children: dict[str, list[Element]] = {}
        for level in levels:
            self._base = self._join(level.findtext("BaseURL", "").strip())
            for element in [*level.findall("SegmentTemplate"), *level.findall("SegmentList")]:
                self._addressing |= element.attrib
                self._children |= {tag: element.findall(tag) for tag in {child.tag for child in element}}

    def list_segments(self, period_start: float, period_duration: float | None) -> list[MediaSegment]:
        urls, template = self._children.get("SegmentURL"), self._addressing.get("media")
        timescale, time_offset = self._get_integer("timescale", 1), self._get_integer("presentationTimeOffset", 0)
        first_number = self._get_integer("startNumber", 1)
        segments: list[MediaSegment] = []
        for number, time, ticks in itertools.islice(self._iterate_timeline(period_duration), MAX_SEGMENT_COUNT):
            if urls and number - first_number >= len(urls):
                break
            url = urls[number - first_number].attrib if urls else {"media": self._expand(template or "", number, time)}
            extent, initialisation, cause = None, None, ENCRYPTED if self._is_encrypted else None
            try:
                extent = self._resolve(url.get("media", ""), url.get("mediaRange"))
                initialisation = segments[-1].initialisation if segments else None
                initialisation = initialisation or self._resolve_initialisation()
            except UnreadableError as error:
                cause = cause or str(error)
            start = period_start + (time - time_offset) / timescale
            segments.append(MediaSegment(number, extent, initialisation, start, ticks / timescale, error=cause))
        return segments

    def _iterate_timeline(self, period_duration: float | None) -> Iterator[tuple[int, int, int]]:
        """The number, start and duration of each segment, in units of the timescale."""
        timescale, time = self._get_integer("timescale", 1), self._get_integer("presentationTimeOffset", 0)
        number, end = self._get_integer("startNumber", 1), time + (period_duration or 0) * timescale
        if timelines := self._children.get("SegmentTimeline"):
            entries, time = timelines[0].findall("S"), 0
            for entry, following in itertools.zip_longest(entries, entries[1:]):
                time, ticks, count = int(entry.get("t", time)), int(entry.attrib["d"]), int(entry.get("r", 0)) + 1
                if count <= 0:  # It repeats until the next entry, the end of the period, or the last file.
                    limit = end if following is None else int(following.get("t", end))
                    count = (
                        math.ceil((limit - time) / ticks) if limit > time else self._count_files(number, time, ticks)
                    )
                for _ in range(count):
                    yield number, time, ticks
                    number, time = number + 1, time + ticks
        elif ticks := self._get_integer("duration", 0):
            if "SegmentURL" in self._children:
                indexes = range(len(self._children["SegmentURL"]))
            elif period_duration:
                indexes = range(max(1, math.ceil((period_duration - _MIN_LAST_SEGMENT_SECONDS) * timescale / ticks)))
            else:
                stored = [value - number for value in self._find_values("Number")]
                indexes = range(max(0, min(stored, default=0)), max(stored, default=0) + 1)
            yield from ((number + index, time + index * ticks, ticks) for index in indexes)
        else:
            yield number, time, round(end - time)

    def _count_files(self, number: int, time: int, ticks: int) -> int:
        """How many segments from this one on it takes to reach the last file on disk."""
        counts = [value - number + 1 for value in self._find_values("Number")]
        return max([1, *counts, *((value - time) // ticks + 1 for value in self._find_values("Time"))])

    def _find_values(self, identifier: str) -> list[int]:
        """The values of `$Number$` or `$Time$` in the names of the files on disk that match the media template."""
        template = re.sub(rf"\${identifier}(%\w+)?\$", "*", self._addressing.get("media", ""), count=1)
        try:
            pattern = self._resolver.resolve(self._directory, self._join(self._expand(template, 0, 0)))
        except UnreadableError:
            return []
        prefix, wildcard, suffix = pattern.name.partition("*")
        texts = (path.name.removeprefix(prefix).removesuffix(suffix) for path in pattern.parent.glob(pattern.name))
        return [int(text) for text in texts if text.isdecimal()] if wildcard else []

    def _resolve_initialisation(self) -> FileExtent | None:
        if template := self._addressing.get("initialization"):
            return self._resolve(self._expand(template, 0, 0), None)
        elements = self._children.get("Initialization")
        return self._resolve(elements[0].get("sourceURL", ""), elements[0].get("range")) if elements else None

    def _resolve(self, uri: str, byte_range: str | None) -> FileExtent:
        path = self._resolver.resolve(self._directory, self._join(uri))
        first, _, last = (byte_range or "0-").partition("-")
        return FileExtent(path, int(first), int(last) + 1 if last else None)

    def _join(self, uri: str) -> str:
        """Unlike `urljoin`, this keeps a leading `..`, so that the resolver can refuse it."""
        if not uri:
            return self._base
        return uri if urlsplit(uri).scheme or uri.startswith("/") else "".join(self._base.rpartition("/")[:2]) + uri

    def _expand(self, template: str, number: int, time: int) -> str:
        values = {"": "$", "Number": number, "Time": time}
        values |= {
            "RepresentationID": self._attributes.get("id", ""),
            "Bandwidth": self._attributes.get("bandwidth", ""),
        }
        return _IDENTIFIER.sub(lambda match: str(values[match[1]]).zfill(int(match[2] or 0)), template)

    def _get_integer(self, name: str, default: int) -> int:
        return int(self._addressing.get(name, default))
