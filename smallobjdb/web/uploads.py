"""Uploaded query pictures and clips. They are validated and cached in memory, and never added to a store."""

import hashlib
import io
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Request

from smallobjdb.errors import Error, UnreadableError
from smallobjdb.media.file_types import FileType, detect_file_type
from smallobjdb.media.pictures import read_picture, read_pixel_count
from smallobjdb.media.stills import Still
from smallobjdb.web.body_limits import MAX_BODY_BYTES

MAX_PICTURE_BYTES = 32 << 20
MAX_PIXELS = 64_000_000  # A small file can declare far more pixels than a camera has, and each takes 4 bytes to decode.
_MAX_CACHE_BYTES = 64 << 20
_MAX_CACHE_FILES = 64

FILE_BODY: dict[str, Any] = {
    "requestBody": {
        "required": True,
        "description": (
            f"A file's bytes. A picture has at most {MAX_PICTURE_BYTES >> 20} MB and {MAX_PIXELS:,} pixels, and a "
            f"clip at most {MAX_BODY_BYTES >> 20} MB."
        ),
        "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
    }
}


def is_clip(data: bytes) -> bool:
    try:
        return detect_file_type(io.BytesIO(data)) in (FileType.VIDEO, FileType.TRANSPORT_STREAM)
    except UnreadableError:
        return False


@contextmanager
def write_temporary_clip(data: bytes) -> Iterator[Path]:
    """Write `data` to a temporary file for the video decoder, and strip its path from error messages."""
    if not is_clip(data):
        raise UnreadableError("The upload is not a video, so it has no airings.")
    with tempfile.TemporaryDirectory(prefix="smallobjdb-") as directory:
        (path := Path(directory).resolve() / "clip").write_bytes(data)
        try:
            yield path
        except Error as error:
            message = str(error).replace(f"The clip {path}", "The clip").replace(str(path), "The clip")
            raise type(error)(message) from None


def decode_still(data: bytes, side: int) -> Still:
    """Decode a picture, or the middle frame of a clip."""
    from smallobjdb.media.video import list_programmes, read_frame_at

    noun = "clip" if is_clip(data) else "picture"
    try:
        if noun == "picture":
            return read_picture(data, side * side)
        with write_temporary_clip(data) as path:
            programme = list_programmes(path)[0]
            return read_frame_at(path, (programme.duration or 0) / 2, side * side, programme)
    except UnreadableError as error:
        raise UnreadableError(f"The {noun} cannot be read: {error}.") from None


def require_picture(data: bytes) -> bytes:
    if is_clip(data):
        raise UnreadableError("The upload is a video; search for its airings instead.")
    return data


async def _read_body(request: Request) -> bytes:
    chunks = []
    try:
        async for chunk in request.stream():
            chunks.append(chunk)
        return b"".join(chunks)
    finally:
        chunks.clear()  # An exception's traceback would retain them until the next garbage collection.


def _validate_upload(data: Annotated[bytes, Depends(_read_body)]) -> bytes:
    if is_clip(data):
        return data
    if len(data) > MAX_PICTURE_BYTES:
        raise HTTPException(413, f"A picture can have at most {MAX_PICTURE_BYTES >> 20} MB.")
    try:
        pixels = read_pixel_count(data)
    except UnreadableError as error:
        raise UnreadableError(f"The picture cannot be read: {error}.") from None
    if pixels > MAX_PIXELS:
        raise HTTPException(413, f"An upload can have at most {MAX_PIXELS:,} pixels, and this has {pixels:,}.")
    return data


UploadBody = Annotated[bytes, Depends(_validate_upload)]


class UploadCache:
    """An LRU cache of uploads, keyed by content hash."""

    def __init__(self) -> None:
        self._content_by_id: OrderedDict[str, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def add(self, data: bytes) -> str:
        upload_id = hashlib.blake2b(data, digest_size=12).hexdigest()
        with self._lock:
            self._content_by_id[upload_id] = data
            self._content_by_id.move_to_end(upload_id)
            while (
                len(self._content_by_id) > _MAX_CACHE_FILES
                or sum(map(len, self._content_by_id.values())) > _MAX_CACHE_BYTES
            ):
                self._content_by_id.popitem(last=False)
        return upload_id

    def get(self, upload_id: str) -> bytes:
        with self._lock:
            if upload_id not in self._content_by_id:
                raise HTTPException(404, "The server no longer holds that file; upload it again.")
            self._content_by_id.move_to_end(upload_id)
            return self._content_by_id[upload_id]


async def _get_upload_cache(request: Request) -> UploadCache:
    return request.app.state.uploads


CachedUploads = Annotated[UploadCache, Depends(_get_upload_cache)]
