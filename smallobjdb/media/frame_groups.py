"""H.264 coding of a recording's stored pixels, in groups of a few consecutive frames: a quarter of JPEG's size.

Each frame is predicted from the previous one, so a truncated group decodes to the same leading frames. Samples are
full-range YCbCr, as in JPEG, so the luma plane is the grey picture without conversion.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import av
import cv2
import msgpack
import numpy as np
from av.video.plane import VideoPlane
from numpy.typing import NDArray

from smallobjdb.errors import DamagedError
from smallobjdb.media.conversion import require_h264_encoder
from smallobjdb.media.stills import Still

MAX_SIDE = 8192  # The limit of H.264's highest level.
H264_QP = 33  # QP + 6 would halve the size, but blur text under 10 pixels high.
# Slower presets take 50% longer to save 5%. "psnr" disables the psychovisual tuning, which adds grain.
_OPTIONS = {
    "preset": "superfast",
    "tune": "psnr",
    "x264-params": f"qp={H264_QP}:chroma-qp-offset=2:bframes=0:ref=1:weightp=0:scenecut=0:rc-lookahead=0",
}
# At 1 fps a pan moves a wide frame beyond the default motion search range; a wider search saves up to 20%. Text is
# larger in such frames, so they tolerate QP + 1, and trellis quantisation recovers half of the added error.
_MIN_WIDE_WIDTH, _WIDE_OPTIONS = 800, f":me=umh:merange=96:qp={H264_QP + 1}:trellis=1:subme=2"
_START_CODE, _SEI = b"\0\0\1", 6


@dataclass(frozen=True, eq=False)
class FramePlanes:
    grey: NDArray[np.uint8]
    """(height, width)"""
    chroma: NDArray[np.uint8]
    """Cr and Cb along the last axis, at half the height and width."""

    def to_rgb(self) -> NDArray[np.uint8]:
        height, width = self.grey.shape
        return _convert_to_rgb(self.grey, cv2.resize(self.chroma, None, fx=2, fy=2)[:height, :width])

    def to_half_rgb(self) -> NDArray[np.uint8]:
        return _convert_to_rgb(cv2.resize(self.grey, self.chroma.shape[1::-1]), self.chroma)


def _convert_to_rgb(grey: NDArray, chroma: NDArray) -> NDArray[np.uint8]:
    return np.asarray(cv2.cvtColor(cv2.merge([grey, *cv2.split(chroma)]), cv2.COLOR_YCrCb2RGB), np.uint8)


def encode_group(stills: Sequence[Still]) -> bytes:
    """Encode frames of one size as the msgpack list [width, height, packets], with one packet per frame."""
    require_h264_encoder()
    height, width = stills[0].grey.shape
    encoder = av.CodecContext.create("libx264", "w")
    assert isinstance(encoder, av.VideoCodecContext)
    encoder.width, encoder.height, encoder.pix_fmt = width + width % 2, height + height % 2, "yuv420p"
    encoder.time_base, encoder.options = Fraction(1, 25), dict(_OPTIONS)
    if width >= _MIN_WIDE_WIDTH:
        encoder.options["x264-params"] = _OPTIONS["x264-params"] + _WIDE_OPTIONS
    encoder.thread_count = 1  # The output would otherwise depend on the thread count.
    packets = []
    for frame_index, still in enumerate(stills):
        frame = av.VideoFrame.from_ndarray(_pack_yuv420(still), "yuv420p")
        frame.pts = frame_index
        packets += encoder.encode(frame)
    packets += encoder.encode(None)
    return msgpack.packb([width, height, [_strip_sei(bytes(packet)) for packet in packets]])


def _pack_yuv420(still: Still) -> NDArray[np.uint8]:
    """Return the Y, Cb and Cr planes concatenated, with odd sides padded to even."""
    height, width = still.grey.shape
    luma = cv2.copyMakeBorder(still.grey, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
    half = cv2.resize(still.rgb, (luma.shape[1] // 2, luma.shape[0] // 2))
    _, cr, cb = cv2.split(cv2.cvtColor(half, cv2.COLOR_RGB2YCrCb))
    return np.concatenate([luma.ravel(), cb.ravel(), cr.ravel()], dtype=np.uint8).reshape(-1, luma.shape[1])


def _strip_sei(packet: bytes) -> bytes:
    """x264 lists its settings in an SEI unit of 600 bytes at the start of every group."""
    return _START_CODE.join(unit for unit in packet.split(_START_CODE) if not unit or unit[0] & 31 != _SEI)


def decode_group(group: bytes | memoryview) -> list[FramePlanes]:
    width, height, packets = msgpack.unpackb(group)
    decoder = av.CodecContext.create("h264", "r")
    assert isinstance(decoder, av.VideoCodecContext)
    decoder.thread_count = 1
    try:
        frames = [frame for packet in [*map(av.Packet, packets), None] for frame in decoder.decode(packet)]
    except av.FFmpegError:
        frames = []
    if len(frames) != len(packets):
        raise DamagedError("A stored group of frames cannot be decoded; run `smallobjdb check` on the store.")
    decoded = []
    for frame in frames:
        luma, cb, cr = map(_get_plane_samples, frame.planes)
        decoded.append(FramePlanes(luma[:height, :width].copy(), np.asarray(cv2.merge([cr, cb]), np.uint8)))
    return decoded


def _get_plane_samples(plane: VideoPlane) -> NDArray[np.uint8]:
    return np.frombuffer(memoryview(plane), np.uint8).reshape(plane.height, -1)[:, : plane.width]


def truncate_group_frames(group: bytes | memoryview, count: int) -> bytes:
    """Return the group truncated to its first `count` frames."""
    width, height, packets = msgpack.unpackb(group)
    return msgpack.packb([width, height, packets[:count]])
