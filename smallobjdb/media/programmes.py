"""Listing the programmes of a video file, and opening their streams."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import av
from av.audio.stream import AudioStream
from av.container import InputContainer
from av.video.stream import VideoStream

from smallobjdb.errors import UnreadableError
from smallobjdb.media.containers import list_video_streams, open_container
from smallobjdb.media.decoding import MAX_FRAME_PIXELS
from smallobjdb.media.file_access import open_file
from smallobjdb.media.file_types import FileType, detect_file_type
from smallobjdb.media.streams.fragments import find_segments
from smallobjdb.media.streams.playlists import find_offset, load_playlist
from smallobjdb.media.streams.runs import SegmentRun, group_segments, measure_video_delay
from smallobjdb.media.streams.segments import MediaSegment
from smallobjdb.media.timeline import Section, get_format_name, is_broadcast
from smallobjdb.media.transport.clock import TICKS_PER_SECOND, WRAP_TICKS
from smallobjdb.media.transport.layout import Service, TransportLayout, TransportSection, read_layout
from smallobjdb.stream_anchor import StreamAnchor

NO_FRAME = "none of its frames can be decoded: it is damaged, scrambled or too short"
NO_PICTURES = "it holds no pictures"


@dataclass(frozen=True)
class Programme:
    stream: int
    """Identifies the programme within its file. Stable while the file grows."""
    name: str | None = None
    """The name that a broadcast gives its service."""
    duration: float | None = None
    """Seconds from the start of the file to the programme's end, as the container declares it."""
    clock: float | None = None
    """The transport stream's clock value at second 0, in seconds."""
    start: float = 0.0
    """The time in seconds of a transport stream programme's first video frame."""
    service: Service | None = field(default=None, repr=False, compare=False)
    layout: TransportLayout | None = field(default=None, repr=False, compare=False)
    runs: list[SegmentRun] = field(default_factory=list, repr=False, compare=False)
    """The video of a playlist, or of a fragmented MP4 file with several headers or clocks."""
    audio_runs: list[SegmentRun] = field(default_factory=list, repr=False, compare=False)
    """The audio of a playlist that keeps it in separate segments."""
    video_index: int = field(default=0, repr=False, compare=False)
    """Which of each run's video streams it is."""


def detect_video_type(path: Path) -> FileType:
    with open_file(path) as file:
        kind = detect_file_type(file)
    if kind is FileType.PICTURE:
        raise UnreadableError("it is a picture, not a video")
    return kind


def get_demuxer_name(kind: FileType) -> str | None:
    return {FileType.TRANSPORT_STREAM: "mpegts", FileType.MOTION_JPEG: "mjpeg"}.get(kind)


def list_programmes(path: Path, until: float = math.inf, anchor: StreamAnchor | None = None) -> list[Programme]:
    """The programmes with video in at least the first `until` seconds. Raises `UnreadableError` if there are none.

    With its source's `anchor`, a playlist keeps the stored timeline even if its window has advanced.
    """
    kind = detect_video_type(path)
    if kind is FileType.PLAYLIST:
        playlist = load_playlist(path)
        offset = find_offset(playlist, anchor) if anchor else measure_video_delay(playlist.video)
        if offset is None:
            raise UnreadableError("the playlist now lists another recording")
        return _create_segmented_programmes(playlist.video, playlist.audio, offset)[:1]
    if kind is FileType.VIDEO and (segments := find_segments(path)):
        return _create_segmented_programmes(segments, [], measure_video_delay(segments), keep_index=True)
    if kind is FileType.ANIMATION:
        return [Programme(0)]
    if kind is FileType.TRANSPORT_STREAM:
        return _list_service_programmes(read_layout(path, until))
    with open_container(path, get_demuxer_name(kind)) as container:
        streams = list_video_streams(container)
        if not streams:
            raise UnreadableError(NO_PICTURES)
        if all(map(get_decoding_error, streams)):
            raise UnreadableError(get_decoding_error(streams[0]))
        return [Programme(stream.index, duration=_get_duration(container, stream)) for stream in streams]


def _create_segmented_programmes(
    video: list[MediaSegment], audio: list[MediaSegment], offset: float, *, keep_index: bool = False
) -> list[Programme]:
    """`keep_index` numbers them as FFmpeg does, so that a file's programmes stay the same when a second run appears."""
    runs, audio_runs, indexes = group_segments(video, offset), group_segments(audio, offset), [0]
    if keep_index:
        with runs[0].open() as container:
            indexes = [stream.index for stream in list_video_streams(container)] or indexes
    return [
        Programme(index, duration=runs[-1].end, runs=runs, audio_runs=audio_runs, video_index=video_index)
        for video_index, index in enumerate(indexes)
    ]


def select_video_stream(container: InputContainer, programme: Programme, section: Section) -> VideoStream | None:
    streams = list_video_streams(container)
    if isinstance(section, SegmentRun):
        return streams[programme.video_index] if programme.video_index < len(streams) else None
    if isinstance(section, TransportSection):
        return next((stream for stream in streams if stream.id == section.pid), None)
    return next((stream for stream in streams if stream.index == programme.stream), None)


def open_section(path: Path, section: Section) -> contextlib.AbstractContextManager[InputContainer]:
    if isinstance(section, SegmentRun):
        return section.open()
    if isinstance(section, TransportSection):
        return open_container(path, "mpegts", section.window_byte, section.end_byte)
    return open_container(path, get_demuxer_name(detect_video_type(path)))


def iterate_video_streams(
    path: Path, programme: Programme, start: float, end: float
) -> Iterator[tuple[InputContainer, VideoStream, Section]]:
    """Open each section of the programme that overlaps [start, end) seconds."""
    for container, section in _iterate_containers(path, programme, programme.runs, start, end):
        if stream := select_video_stream(container, programme, section):
            yield container, stream, section


def iterate_audio_streams(
    path: Path, programme: Programme, start: float, end: float
) -> Iterator[tuple[InputContainer, AudioStream, Section]]:
    """Like `iterate_video_streams`, for the programme's main audio."""
    for container, section in _iterate_containers(path, programme, programme.audio_runs or programme.runs, start, end):
        stream = container.streams.best("audio", select_video_stream(container, programme, section))
        if isinstance(stream, AudioStream) and stream.codec_context is not None:
            yield container, stream, section


def _iterate_containers(
    path: Path, programme: Programme, runs: list[SegmentRun], start: float, end: float
) -> Iterator[tuple[InputContainer, Section]]:
    if detect_video_type(path) is FileType.ANIMATION:
        return
    pieces = programme.service.sections if programme.service else []
    sections: list[Section] = (
        [*pieces, *(run for run in runs if not run.error)] if programme.service or runs else [None]
    )
    for section in sections:
        if section is None or (section.start < end and section.end > start):
            with open_section(path, section) as container:
                yield container, section


def get_decoding_error(stream: VideoStream) -> str | None:
    """Why `stream` cannot be decoded according to its header, or None."""
    codec = stream.codec_context
    if codec is None or not stream.time_base:
        return "its pictures are in a codec that FFmpeg cannot decode"
    if codec.width * codec.height > MAX_FRAME_PIXELS:
        return f"its frames have more than {MAX_FRAME_PIXELS:,} pixels"
    return None


def get_declared_duration(container: InputContainer, stream: VideoStream) -> float | None:
    """The stream's duration in seconds, for formats whose header is exact and survives truncation."""
    name = get_format_name(container)
    if name == "matroska":
        with contextlib.suppress(KeyError, ValueError):
            hours, minutes, seconds = map(float, stream.metadata["DURATION"].split(":"))
            return (hours * 60 + minutes) * 60 + seconds - (container.start_time or 0) / av.time_base
    ticks = stream.frames if name == "avi" else stream.duration if name in ("mov", "mxf") else None
    return float(ticks * stream.time_base) if ticks and stream.time_base else None


def _list_service_programmes(layout: TransportLayout) -> list[Programme]:
    if not layout.services:
        raise UnreadableError(NO_FRAME if layout.lists_video else NO_PICTURES)
    # Number by first appearance, which is stable as the file grows.
    by_first_byte = sorted(layout.services, key=lambda service: service.first_byte)
    return [_create_service_programme(by_first_byte.index(service), service, layout) for service in layout.services]


def _create_service_programme(number: int, service: Service, layout: TransportLayout) -> Programme:
    if not service.sections:
        return Programme(number, service.name, service=service, layout=layout)
    first, last = service.sections[0], service.sections[-1]
    clock = -first.spans[0].offset % (WRAP_TICKS / TICKS_PER_SECOND)
    return Programme(number, service.name, last.end, clock, round(first.start, 3), service, layout)


def _get_duration(container: InputContainer, stream: VideoStream) -> float | None:
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    return container.duration / av.time_base if container.duration and not is_broadcast(container) else None
