"""A stored picture's pixels: from its preview, or from its file if that is unchanged and more resolution is needed."""

import contextlib
import math
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from smallobjdb import boxes
from smallobjdb.boxes import Box
from smallobjdb.errors import Error, NotFoundError, UsageError
from smallobjdb.ingest.content import create_file_stamp
from smallobjdb.media.drawing import Pixels, shrink_to_fit
from smallobjdb.media.jpeg_codec import decode_rgb
from smallobjdb.media.pictures import read_pictures
from smallobjdb.media.stills import resize_antialiased
from smallobjdb.pixels.decoding import read_preview
from smallobjdb.storage.ids import to_local_id
from smallobjdb.storage.snapshot import Snapshot
from smallobjdb.storage.sources import Source
from smallobjdb.stream_anchor import StreamAnchor

_MIN_PREVIEW_SCALE = 0.75  # With this fraction of the requested resolution, the preview is used instead of the file.
_MAX_LEVEL_DIFFERENCE = 8.0  # A preview's compression costs a few levels on average, and another frame far more.
_SEEK_MARGIN_SECONDS = 0.002  # Stored times are rounded, so a seek needs this margin to land within the frame.


@dataclass(frozen=True)
class PictureOrigin:
    preview: bytes | None
    width: int
    height: int
    path: str
    stamp: list[int]
    second: float | None
    """Its time offset in a video."""
    stream: int | None
    """The stream index of its programme in a video."""
    page: int | None
    anchor: StreamAnchor | None = None


@dataclass(frozen=True)
class Original:
    """The file that a picture came from."""

    path: Path
    stream: int | None
    """For a video, the `stream` of the picture's programme."""
    anchor: StreamAnchor | None = None
    """For a playlist, the `anchor` to pass to `programmes`."""


def get_picture_origin(snapshot: Snapshot, picture: int) -> PictureOrigin:
    row = snapshot.rows.get_rows(to_local_id(picture))
    source = snapshot.get_source(int(row["source"]))
    return PictureOrigin(
        preview=None if snapshot.settings.scenes_only else read_preview(snapshot, picture),
        width=int(row["width"]),
        height=int(row["height"]),
        path=source.path,
        stamp=source.stamp,
        second=float(row["start"]) + _SEEK_MARGIN_SECONDS if source.kind == "video" else None,
        stream=next((track.stream for track in source.tracks if track.code == int(row["recording"])), None),
        page=get_page_number(source, picture),
        anchor=source.anchor,
    )


def get_page_number(source: Source, picture: int) -> int | None:
    """Counted from 1, in a photo file that has several pages."""
    pictures = source.list_picture_ids().tolist() if source.kind == "photo" else []
    return pictures.index(to_local_id(picture)) + 1 if len(pictures) > 1 else None


def locate_original(origin: PictureOrigin) -> Original | None:
    """A file that has been copied, or has grown, is still the original if it shows the stored picture."""
    is_original = _is_unmodified(origin)
    if not is_original and origin.stamp and origin.preview is not None:
        preview = decode_rgb(origin.preview)
        rgb = _decode_original(origin, preview.shape[1] / origin.width)
        is_original = rgb is not None and _matches_preview(rgb, preview)
    return Original(Path(origin.path), origin.stream, origin.anchor) if is_original else None


def crop_pixels(origin: PictureOrigin, box: Box | None, side: int | None, seek: bool) -> Pixels:
    window = boxes.clip_box(box or (0, 0, origin.width, origin.height), origin.width, origin.height)
    if not boxes.compute_area(window) > 0:
        raise UsageError(f"The box {box} covers no pixel of the picture, which is {origin.width} by {origin.height}.")
    rgb = _load_pixels(origin, None if side is None else min(1.0, side / max(window[2:])), seek)
    scale_x, scale_y = rgb.shape[1] / origin.width, rgb.shape[0] / origin.height
    x, y = min(round(window[0] * scale_x), rgb.shape[1] - 1), min(round(window[1] * scale_y), rgb.shape[0] - 1)
    return shrink_to_fit(
        rgb[y : y + max(1, round(window[3] * scale_y)), x : x + max(1, round(window[2] * scale_x))], side
    )


def _load_pixels(origin: PictureOrigin, zoom: float | None, seek: bool) -> Pixels:
    """Return the whole picture at the scale `zoom` if possible, or with None at the highest resolution available."""
    if origin.preview is None:
        if (rgb := _load_original(origin, zoom or 1)) is None:
            raise NotFoundError(f"{origin.path} is gone or has changed, and a scenes-only store keeps no previews.")
        return rgb
    preview = decode_rgb(origin.preview)
    is_sufficient = zoom and preview.shape[1] / origin.width >= (_MIN_PREVIEW_SCALE * zoom if zoom < 1 else 1)
    if is_sufficient or not (seek or origin.second is None):
        return preview
    rgb = _load_original(origin, zoom or 1)
    return rgb if rgb is not None and _matches_preview(rgb, preview) else preview


def _load_original(origin: PictureOrigin, zoom: float) -> Pixels | None:
    """Return None if the file is missing or modified."""
    return _decode_original(origin, zoom) if _is_unmodified(origin) else None


def _is_unmodified(origin: PictureOrigin) -> bool:
    try:
        return bool(origin.stamp) and create_file_stamp(Path(origin.path).stat())[:2] == origin.stamp[:2]
    except OSError:
        return False


def _decode_original(origin: PictureOrigin, zoom: float) -> Pixels | None:
    path, pixels = Path(origin.path), math.ceil(origin.width * origin.height * zoom**2)
    try:
        if origin.second is None:
            with contextlib.closing(read_pictures(path, pixels)) as pages:
                return next((still.rgb for still in islice(pages, (origin.page or 1) - 1, None)), None)
        from smallobjdb.media.video import list_programmes, read_frame_at

        programmes = list_programmes(path, origin.second, origin.anchor)
        programme = next((programme for programme in programmes if programme.stream == origin.stream), None)
        return read_frame_at(path, origin.second, pixels, programme).rgb if programme else None
    except OSError, Error:
        return None


def _matches_preview(rgb: Pixels, preview: Pixels) -> bool:
    """Whether a file still shows the stored picture. An edit may preserve its size and mtime."""
    thumbnail = shrink_to_fit(preview, 96)
    return bool(
        np.abs(resize_antialiased(rgb, (thumbnail.shape[1], thumbnail.shape[0])).astype(np.int16) - thumbnail).mean()
        < _MAX_LEVEL_DIFFERENCE
    )
