"""Colour, black level and frame rate do not depend on how a video is coded."""

from fractions import Fraction

import av
import numpy as np
import pytest

from datasets.broadcast import Encoding, write_video
from smallobjdb.media.conversion import DecodedFrame
from smallobjdb.media.excerpts import write_video_excerpt
from smallobjdb.media.programmes import list_programmes
from tests.support.videos import make_scenery


def build_frame(width, height, luma, cb=128, cr=128):
    planes = np.repeat(np.array([luma, cb, cr], np.uint8), np.array([4, 1, 1]) * width * height // 4)
    return av.VideoFrame.from_ndarray(planes.reshape(-1, width), "yuv420p")


@pytest.mark.parametrize("pixels", [20_000, 2_000_000])
@pytest.mark.parametrize(
    ("size", "colorspace", "green"),
    [((1280, 720), 2, (133, 63, 52)), ((720, 576), 2, (112, 72, 58)), ((1280, 720), 5, (112, 72, 58))],
    ids=["untagged-hd-709", "untagged-sd-601", "tagged-hd-601"],
)
def test_colour_matrix_follows_the_tag_or_else_the_size(size, colorspace, green, pixels):
    decoded = build_frame(*size, *green)
    decoded.colorspace = colorspace
    assert DecodedFrame(decoded, Fraction(1), False).to_still(pixels).rgb[9, 9].tolist() == pytest.approx(
        [0, 191, 0], abs=4
    )


@pytest.mark.parametrize("pixel_format", ["yuv420p10le", "yuv422p12le", "p010le", "uyvy422", "rgb24", "full-range"])
@pytest.mark.parametrize("luma", [16, 28, 40, 200])
def test_thumbnail_levels_do_not_depend_on_the_pixel_format(pixel_format, luma):
    if pixel_format == "full-range":
        decoded = build_frame(384, 216, round((luma - 16) * 255 / 219))
        decoded.color_range = 2
    else:
        decoded = build_frame(384, 216, luma).reformat(format=pixel_format)
    assert DecodedFrame(decoded, Fraction(1), False).to_thumbnail().mean() == pytest.approx(luma, abs=1.5)


@pytest.mark.parametrize("rate", [Fraction(10), Fraction(24000, 1001), Fraction(30000, 1001), Fraction(50)])
@pytest.mark.parametrize("start", [0, 0.517])
def test_excerpt_keeps_the_frame_rate(tmp_path, rate, start):
    frames = ((index / rate, make_scenery(1, 64, 48)) for index in range(round(3 * rate)))
    write_video(path := tmp_path / "a.mp4", frames, Encoding(rate=rate))
    write_video_excerpt(path, list_programmes(path)[0], start, start + 2, tmp_path / "cut.mp4")
    with av.open(str(tmp_path / "cut.mp4")) as container:
        assert container.streams.video[0].average_rate == rate
        times = [frame.time for frame in container.decode(video=0)]
    assert len(times) == pytest.approx(2 * rate, abs=1.2) and np.diff(times) == pytest.approx(float(1 / rate))
