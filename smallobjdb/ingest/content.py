"""Content identity independent of the path: digests of a file's bytes, written prefix, packets or pixels."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray
from PIL.Image import Image

from smallobjdb.errors import UnreadableError
from smallobjdb.ingest import stream_content
from smallobjdb.media.file_access import describe_file_error, open_file
from smallobjdb.media.file_types import is_playlist, is_video
from smallobjdb.media.stills import Still, resize_antialiased
from smallobjdb.media.streams.playlists import load_playlist
from smallobjdb.media.streams.segments import Playlist
from smallobjdb.storage.sources import Source

_HEAD_BYTES = 65_536  # Recorders rewrite lengths and indexes within this prefix when they close a file.
_BLOCK_BYTES = 1 << 20
_SECTOR_BYTES = 1024  # The granularity of hole detection.
_MAX_HOLES = 256
_TAGGED_CONTAINER = re.compile(rb"....ftyp|\x1a\x45\xdf\xa3", re.DOTALL)
_THUMBNAIL_SIDE, _MIN_DOWNSCALE_FACTOR = 48, 4

FileStamp = list[int]
"""[size, mtime_ns, ctime_ns, hash of mode, owner and link count]."""


@dataclass(frozen=True)
class ContentIdentity:
    size: int
    digest: bytes
    body_digest: bytes
    stamp: FileStamp
    is_video: bool
    holes: list[list[int]] = field(default_factory=list)
    playlist: Playlist | None = None


def create_file_stamp(status: os.stat_result) -> FileStamp:
    """An equal stamp implies equal content: copy tools can set mtime, but not ctime."""
    permissions_hash = xxhash.xxh32_intdigest(
        repr((status.st_mode, status.st_uid, status.st_gid, status.st_nlink)).encode()
    )
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, permissions_hash]


def read_file_stamp(path: Path) -> FileStamp | None:
    try:
        stamp = create_file_stamp(path.stat())
        return _add_segment_times(stamp, load_playlist(path)) if is_playlist(path) else stamp
    except OSError, ValueError, UnreadableError:
        return None


def _add_segment_times(stamp: FileStamp, playlist: Playlist) -> FileStamp:
    """Replace ctime with a hash of the segments' mtimes, since segments change independently of the playlist."""
    return [*stamp[:2], stream_content.get_change_time(playlist), *stamp[3:]]


def is_same_stamp(left: FileStamp | None, right: FileStamp | None) -> bool:
    return bool(left and right and left[:3] == right[:3])


def get_source_identity(source: Source) -> ContentIdentity:
    return ContentIdentity(
        source.size, source.digest, source.body_digest, source.stamp, source.kind == "video", source.holes
    )


def compute_pixel_identity(pixels: NDArray[np.uint8] | Image) -> ContentIdentity:
    if isinstance(pixels, Image):
        data, kind = pixels.tobytes(), f"{pixels.size}{pixels.mode}{pixels.getpalette()}"
    else:
        data, kind = pixels.tobytes(), f"{pixels.shape}{pixels.dtype}"
    digest = xxhash.xxh3_128_digest(kind.encode() + data)
    return ContentIdentity(len(data), digest, digest, [], is_video=False)


def compute_file_identity(path: Path) -> ContentIdentity:
    try:
        if is_playlist(path):
            stamp, playlist = create_file_stamp(path.stat()), load_playlist(path)
            stamp, (size, digest) = _add_segment_times(stamp, playlist), stream_content.compute_digest(playlist)
            missing_ranges = stream_content.list_unavailable_ranges(playlist)
            return ContentIdentity(size, digest, digest, stamp, True, missing_ranges, playlist)
        with open_file(path) as file:
            status, video = os.fstat(file.fileno()), is_video(path)
            size, hasher, zeros = status.st_size, xxhash.xxh3_128(), [np.zeros(0, bool)]
            head = file.read(_get_head_size(size))
            for block in _iter_blocks(file, len(head), size):
                hasher.update(block)
                if video:
                    padded = block + bytes(-len(block) % _SECTOR_BYTES)
                    zeros.append(np.frombuffer(padded, np.uint64).reshape(-1, _SECTOR_BYTES // 8).max(axis=1) == 0)
            holes = _find_holes(np.concatenate(zeros), len(head), size) if video else []
            body = _compute_body_digest(file, size, holes) if holes else hasher.digest()
    except OSError as error:
        raise UnreadableError(describe_file_error(error)) from None
    return ContentIdentity(
        size, xxhash.xxh3_128_digest(head + hasher.digest()), body, create_file_stamp(status), video, holes
    )


def _get_head_size(size: int) -> int:
    return min(_HEAD_BYTES, size // 4)


def _iter_blocks(file: BinaryIO, start: int, end: int) -> Iterator[bytes]:
    file.seek(start)
    while start < end and (block := file.read(min(end - start, _BLOCK_BYTES))):
        start += len(block)
        yield block


def _find_holes(zeros: NDArray[np.bool_], first: int, size: int) -> list[list[int]]:
    """The longest zero-filled byte ranges, each padded by one sector, which may be partly written."""
    ranges = np.flatnonzero(np.diff(zeros, prepend=False, append=False)).reshape(-1, 2)
    ranges = ranges[np.sort(np.argsort(ranges[:, 0] - ranges[:, 1], kind="stable")[:_MAX_HOLES])]
    return (first + (ranges + np.array([-1, 1])) * _SECTOR_BYTES).clip(first, size).tolist()


def _compute_body_digest(file: BinaryIO, size: int, holes: list[list[int]]) -> bytes:
    hasher, edges = xxhash.xxh3_128(), [_get_head_size(size), *(edge for hole in holes for edge in hole), size]
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        for block in _iter_blocks(file, start, end):
            hasher.update(block)
    return hasher.digest()


def contains_source(path: Path, source: Source) -> bool:
    """Whether the file contains every written byte of `source`. It may have grown or had its holes filled."""
    if source.anchor:
        return stream_content.is_continuation(path, source)
    try:
        with open_file(path) as file:
            size = os.fstat(file.fileno()).st_size
            return size >= source.size and _compute_body_digest(file, source.size, source.holes) == source.body_digest
    except OSError as error:
        raise UnreadableError(describe_file_error(error)) from None


def has_new_footage(source: Source, current: ContentIdentity) -> bool:
    """Whether a video that contains `source` differs from it by more than a rewritten header."""
    is_resized = (current.size, current.holes) != (source.size, source.holes)
    return current.is_video and current.digest != source.digest and (is_resized or source.anchor is not None)


def has_only_grown(source: Source, current: ContentIdentity) -> bool:
    """Whether a file that contains `source` was only appended to, with no inner hole filled."""
    if current.playlist:
        return not stream_content.needs_reread(source, current.playlist)
    inner_holes = [hole for hole in source.holes if hole[1] < source.size]
    # The sectors are counted from the end of the head, which moves as a small file grows.
    return all(
        any(max(abs(start - new_start), abs(end - new_end)) <= _SECTOR_BYTES for new_start, new_end in current.holes)
        for start, end in inner_holes
    )


def is_file_missing(source: Source) -> bool:
    """Whether the source's file was deleted, moved or overwritten with other content."""
    if not source.stamp:
        return False
    try:
        path = Path(source.path)
        return not is_same_stamp(create_file_stamp(path.stat()), source.stamp) and not contains_source(path, source)
    except FileNotFoundError, NotADirectoryError:
        return True
    except OSError, UnreadableError:
        return False


def compute_pixel_digest(pages: Iterable[bytes]) -> bytes:
    """Combine the digests of a file's pages."""
    return xxhash.xxh3_64_digest(b"".join(pages))


def compute_page_digest(still: Still) -> bytes:
    return xxhash.xxh3_64_digest(np.ascontiguousarray(still.rgb).data, seed=still.width << 32 | still.height)


def compute_packet_digest(path: Path) -> bytes:
    """Hash the video packets of an MP4 or Matroska file, ignoring its editable tags. Empty for other files."""
    import av

    from smallobjdb.media.containers import list_video_streams, open_container
    from smallobjdb.media.streams.fragments import find_segments

    with open_file(path) as file:
        # One demuxer does not see every packet of an MP4 file that has several clocks.
        if not _TAGGED_CONTAINER.match(file.read(8)) or len(find_segments(path)) > 1:
            return b""
    hasher = xxhash.xxh3_64()
    try:
        with open_container(path) as container:
            for packet in container.demux(tuple(list_video_streams(container))):
                hasher.update(bytes(packet))
    except av.FFmpegError, UnreadableError, IndexError:
        return b""
    return hasher.digest()


def has_new_tags(path: Path, video: Source) -> bool:
    return bool(video.pixel_digest) and compute_packet_digest(path) == video.pixel_digest


def compute_thumbnail_difference(left: NDArray[np.uint8], right: NDArray[np.uint8]) -> NDArray[np.int16]:
    """Absolute differences of two pictures, downscaled to a common size that suppresses compression noise."""
    height, width = (
        (np.minimum(left.shape[:2], right.shape[:2]) // _MIN_DOWNSCALE_FACTOR).clip(1, _THUMBNAIL_SIDE).tolist()
    )
    size = width, height
    return np.abs(resize_antialiased(left, size).astype(np.int16) - resize_antialiased(right, size))
