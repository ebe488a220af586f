"""Conversion of a decoded video frame to a thumbnail, or to a deinterlaced, upright still with square pixels."""

import threading
from dataclasses import dataclass, field
from fractions import Fraction

import av
import cv2
import numpy as np
from av.sidedata.sidedata import Type
from av.video.reformatter import Colorspace, VideoReformatter
from numpy.typing import NDArray

from smallobjdb.errors import Error, UnreadableError
from smallobjdb.media.file_access import describe_file_error
from smallobjdb.media.keyframes import THUMBNAIL_SIZE, Thumbnail, make_thumbnail
from smallobjdb.media.stills import Still, apply_orientation, compute_upright_size, compute_working_size, make_still

# The ITU-T H.273 matrix coefficients that FFmpeg's scaler supports.
_SCALER_SPACES = {0, 1, 2, 4, 5, 6, 7, 9}
# Other codes are treated as BT.2020, unless `_TO_RGB` has a matrix for them.
_YCGCO = np.array([[1, -1, 1], [1, 1, 0], [1, -1, -1]])
# ICtCp is converted through LMS (ITU-R BT.2100). Mixing LMS without linearising it is exact for greys only.
_ICTCP = np.linalg.inv(
    np.array([[2048, 2048, 0], [6610, -13613, 7003], [17933, -17390, -543]])
    @ np.array([[1688, 2146, 262], [683, 2951, 462], [99, 309, 3688]])
    / 4096**2
)
_TO_RGB = {8: _YCGCO, 14: _ICTCP, 16: _YCGCO, 17: _YCGCO}
_FULL_RANGE = _UNSPECIFIED_SPACE = 2
_MIN_HD_WIDTH, _MAX_SD_HEIGHT = 1280, 576  # From these sizes, players assume BT.709 for untagged video.


class _Scalers(threading.local):
    """FFmpeg scalers, cached per thread because they are slow to initialise."""

    def __init__(self) -> None:
        self.to_grey, self.to_size, self.to_rgb = VideoReformatter(), VideoReformatter(), VideoReformatter()


_scalers = _Scalers()


@dataclass(eq=False)
class DecodedFrame:
    decoded: av.VideoFrame
    pixel_aspect: Fraction
    is_interlaced: bool
    """Whether its two fields were captured at different times."""
    orientation: int = 1
    """The EXIF orientation code."""
    _conversion_lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def size(self) -> tuple[int, int]:
        """The displayed (width, height). A single field is scaled to the full frame's height."""
        width, height = self.decoded.width, self.decoded.height
        aspect = self.pixel_aspect
        if self.decoded.interlaced_frame and not self.is_interlaced and width * aspect > 2.2 * height:
            height *= 2
        return compute_upright_size((max(1, round(width * aspect)), height), self.orientation)

    def to_thumbnail(self) -> Thumbnail:
        """Limited-range luma (black is 16) for every pixel format, as stored: before `orientation` is applied."""
        decoded, pixel_format = self.decoded, self.decoded.format
        if pixel_format.name.startswith(("yuv", "nv")) and pixel_format.components[0].bits == 8:
            cells = make_thumbnail(_get_plane(decoded, 0)[:, : decoded.width])
            if decoded.color_range != _FULL_RANGE:
                return cells.copy()
        else:
            grey = _reformat_frame(
                _scalers.to_grey, decoded, THUMBNAIL_SIZE, "gray", "AREA", _choose_colorspace(decoded)
            )
            cells = np.asarray(grey.to_ndarray(), np.uint8)
        return np.asarray(cv2.convertScaleAbs(cells, alpha=219 / 255, beta=16), np.uint8)

    def to_still(self, max_pixels: int) -> Still:
        with self._conversion_lock:
            if self.is_interlaced:
                _deinterlace(self.decoded)
            size = compute_upright_size(compute_working_size(*self.size, max_pixels), self.orientation)
            rgb = _convert_to_rgb(self.decoded, size)
        return make_still(apply_orientation(rgb, self.orientation), *self.size, max_pixels)


def has_h264_encoder() -> bool:
    return "libx264" in av.codecs_available


def require_h264_encoder() -> None:
    if not has_h264_encoder():
        raise Error(
            "PyAV's FFmpeg was built without libx264, which stored video and excerpts need; "
            "install PyAV's wheel: pip install --force-reinstall --only-binary av av"
        )


def get_frame_orientation(frame: av.VideoFrame) -> int | None:
    """Return the EXIF orientation nearest to the frame's display matrix, or None if it has no matrix."""
    if (matrix := frame.side_data.get(Type.DISPLAYMATRIX)) is None:
        return None
    (a, b, _), (c, d, _), _ = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3).tolist()
    base_code, x_scale, y_scale = (1, a, d) if abs(a) >= abs(b) else (5, c, b)
    return base_code + [[0, 3], [1, 2]][x_scale < 0][y_scale < 0]


def _choose_colorspace(frame: av.VideoFrame) -> Colorspace | None:
    """Return the matrix to convert with, or None to use the frame's own tag (BT.601 if it has none)."""
    is_hd = frame.width >= _MIN_HD_WIDTH or frame.height > _MAX_SD_HEIGHT
    if frame.colorspace == _UNSPECIFIED_SPACE and is_hd:
        return Colorspace.ITU709
    return None if frame.colorspace in _SCALER_SPACES else Colorspace["BT2020"]


def _reformat_frame(
    scaler: VideoReformatter,
    frame: av.VideoFrame,
    size: tuple[int, int],
    pixel_format: str,
    method: str,
    space: Colorspace | None,
) -> av.VideoFrame:
    try:
        return scaler.reformat(frame, *size, pixel_format, space, space, interpolation=method, threads=1)
    except av.FFmpegError as error:
        raise UnreadableError(f"its frames cannot be converted ({describe_file_error(error)})") from None


def _convert_to_rgb(frame: av.VideoFrame, size: tuple[int, int]) -> NDArray[np.uint8]:
    space = _choose_colorspace(frame)
    if (matrix := _TO_RGB.get(frame.colorspace)) is None:
        # Scaling and converting separately is three times faster than in one call.
        scaled = _reformat_frame(_scalers.to_size, frame, size, "yuv420p", "BICUBIC", space)
        return np.asarray(
            _reformat_frame(_scalers.to_rgb, scaled, size, "rgb24", "BILINEAR", space).to_ndarray(), np.uint8
        )
    scaled = _reformat_frame(_scalers.to_size, frame, size, "yuv444p", "BICUBIC", space)
    planes = cv2.merge([_get_plane(scaled, index)[:, : size[0]] for index in range(3)])
    black, gains = (0, np.ones(3)) if frame.color_range == _FULL_RANGE else (16, 255 / np.array([219, 224, 224]))
    matrix = matrix * gains
    return np.asarray(cv2.transform(planes, np.column_stack([matrix, -matrix @ [black, 128, 128]])), np.uint8)


def _get_plane(frame: av.VideoFrame, index: int) -> NDArray:
    """Return a 2-D view of one plane, including row padding."""
    plane = frame.planes[index]
    samples = np.frombuffer(memoryview(plane), np.uint16 if frame.format.components[0].bits > 8 else np.uint8)
    return samples.reshape(plane.height, -1)


def _deinterlace(frame: av.VideoFrame) -> None:
    """Clamp each line of the second field between the lines above and below it. Doing so twice changes nothing.

    That removes combing and keeps the full detail of still edges, without the neighbouring frames that FFmpeg's
    filters need and that mostly go undecoded.
    """
    if frame.format.has_palette:
        return
    frame.make_writable()
    for index in range(len(frame.planes)):
        rows = _get_plane(frame, index)
        above, between, below = rows[:-2:2], rows[1:-1:2], rows[2::2]
        if len(between):
            between[:] = cv2.min(cv2.max(between, cv2.min(above, below)), cv2.max(above, below))
