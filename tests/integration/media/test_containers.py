"""Frame times, orientation and colour in every documented container and codec."""

import os
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from smallobjdb import threads
from smallobjdb.errors import UnreadableError
from smallobjdb.media import decoding
from smallobjdb.media.file_types import is_picture, is_video
from smallobjdb.media.video import SelectedFrameReader, iter_thumbnails, list_programmes, read_frame_at, read_frames_at
from tests.support.picture_variants import encode_with_pillow
from tests.support.videos import compute_mean_difference, make_scenery

PIXELS = 500_000
# With AVX-512, x264's macroblock tree makes its bytes differ from run to run.
X264 = "libx264", {"preset": "veryfast", "g": "10", "bf": "2", "b_strategy": "0", "sc_threshold": "0", "mbtree": "0"}
X265 = "libx265", {"preset": "ultrafast", "g": "10", "x265-params": "log-level=none:pools=none:frame-threads=1"}
MPEG2 = "mpeg2video", {"g": "12", "bf": "2", "b": "2M"}
MPEG4 = "mpeg4", {"g": "12", "bf": "2", "b": "2M"}


def draw_numbered_frame(number, size=(176, 144)):
    """A frame whose number is written across it in eight black or white bars."""
    bars = np.repeat(np.unpackbits(np.uint8(number)) * np.uint8(255), size[0] // 8)
    return np.ascontiguousarray(np.broadcast_to(bars[None, :, None], (size[1], size[0], 3)))


def read_frame_number(grey):
    return int(np.packbits(grey[len(grey) // 2, grey.shape[1] // 16 :: grey.shape[1] // 8][:8] > 127)[0])


def write_container(path, muxer, codec, frames, pixel_format="yuv420p", prepare=None, **options):
    frames = list(frames)
    with av.open(path, "w", muxer, container_options=options) as container:
        height, width = frames[0].shape[:2]
        stream = container.add_stream(codec[0], 25, dict(codec[1]), width=width, height=height, pix_fmt=pixel_format)
        if prepare:
            prepare(stream)
        for number, array in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(array, "rgb24" if array.ndim == 3 else "yuv420p")
            frame.pts, frame.time_base = number, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def assert_frame_times(path, count):
    footage = SelectedFrameReader(path, list_programmes(path)[0], PIXELS)
    frames = list(footage)
    samples = [sample for frame in frames for sample in frame.samples]
    assert [read_frame_number(thumbnail) for _, thumbnail in samples] == [round(25 * time) for time, _ in samples]
    assert [read_frame_number(frame.still.grey) for frame in frames] == [round(25 * frame.start) for frame in frames]
    assert (samples[0][0], footage.gaps) == (0, [])
    assert max(np.diff([time for time, _ in samples] + [count / 25])) < 0.45
    assert frames[-1].end == pytest.approx(count / 25, abs=0.09)
    assert [read_frame_number(read_frame_at(path, n / 25 + 0.01, PIXELS).grey) for n in (7, count - 3)] == [
        7,
        count - 3,
    ]
    return frames


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(decoding, "CHUNK_SECONDS", 0.3)


@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize(
    ("muxer", "codec", "pixel_format"),
    [
        *[(muxer, X264, "yuv420p") for muxer in ["mpegts", "mp4", "matroska", "mxf", "asf", "avi"]],
        *[(muxer, X264, "yuv420p") for muxer in ["flv", "wtv", "nut", "vob", "h264"]],
        *[(muxer, MPEG2, "yuv420p") for muxer in ["mpegts", "mxf", "vob", "wtv", "mpeg2video"]],
        *[(muxer, MPEG4, "yuv420p") for muxer in ["avi", "asf", "m4v"]],
        *[(muxer, X265, "yuv420p") for muxer in ["mpegts", "mp4", "hevc"]],
        ("mpegts", (X264[0], X264[1] | {"x264-params": "open-gop=1"}), "yuv420p"),
        ("mpegts", (X264[0], {"g": "10", "x264-params": "intra-refresh=1"}), "yuv420p"),
        ("asf", ("wmv2", {"b": "2M"}), "yuv420p"),
        ("rm", ("rv20", {"b": "2M"}), "yuv420p"),
        ("ogg", ("libvpx", {"g": "10", "deadline": "realtime"}), "yuv420p"),
        ("ivf", ("libvpx-vp9", {"g": "10", "deadline": "realtime"}), "yuv420p"),
        ("mov", ("prores", {}), "yuv422p10le"),
        ("matroska", ("ffv1", {}), "yuv420p"),
        ("avi", ("huffyuv", {}), "yuv422p"),
        ("mjpeg", ("mjpeg", {}), "yuvj420p"),
        ("mpjpeg", ("mjpeg", {}), "yuvj420p"),
        ("yuv4mpegpipe", ("rawvideo", {}), "yuv420p"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_frame_times_match_encoded_numbers(tmp_path, muxer, codec, pixel_format):
    path = write_container(tmp_path / "recording", muxer, codec, map(draw_numbered_frame, range(75)), pixel_format)
    assert is_video(path)
    assert_frame_times(path, 75)


def test_raw_dv_frame_times_are_correct(tmp_path):
    assert_frame_times(
        write_container(
            tmp_path / "tape", "dv", ("dvvideo", {}), (draw_numbered_frame(n, (720, 576)) for n in range(15))
        ),
        15,
    )


def test_mxf_run_in_is_skipped(tmp_path):
    path = write_container(tmp_path / "a.mxf", "mxf", MPEG2, map(draw_numbered_frame, range(30)))
    path.write_bytes(b"run-in " * 3000 + path.read_bytes())
    assert_frame_times(path, 30)


@pytest.mark.parametrize("max_bytes", [decoding.MAX_CHUNK_BYTES, 60_000], ids=["whole groups", "split groups"])
@pytest.mark.usefixtures("short_chunks")
def test_decoding_is_independent_of_thread_count(tmp_path, monkeypatch, max_bytes):
    monkeypatch.setattr(decoding, "MAX_CHUNK_BYTES", max_bytes)
    path, results = write_container(tmp_path / "a.ts", "mpegts", MPEG2, map(draw_numbered_frame, range(200))), []
    for count in 1, 3:
        monkeypatch.setattr(threads, "_configured_count", count)
        results.append([(frame.start, frame.end, frame.still.rgb.tobytes()) for frame in assert_frame_times(path, 200)])
    assert results[0] == results[1]


@pytest.mark.usefixtures("short_chunks")
def test_chunk_boundary_selects_no_extra_frame(tmp_path):
    path = write_container(tmp_path / "a.ts", "mpegts", MPEG2, [make_scenery(1)] * 100)
    assert len(list(SelectedFrameReader(path, list_programmes(path)[0], PIXELS))) == 1


def test_thumbnails_and_frames_match_requested_times(tmp_path):
    path = write_container(tmp_path / "a.mp4", "mp4", X264, map(draw_numbered_frame, range(75)))
    clip = [
        (round(25 * time), read_frame_number(thumbnail), read_frame_number(still(PIXELS).grey))
        for time, thumbnail, still in iter_thumbnails(path, 1, 2)
    ]
    assert clip == [(number,) * 3 for number in range(25, 50)]
    stills = read_frames_at(path, list_programmes(path)[0], [0.2, 0.21, 2.0, 9.0], PIXELS)
    assert [still and read_frame_number(still.grey) for still in stills] == [5, 5, 50, None]


@pytest.mark.parametrize(("muxer", "options"), [("mp4", {"movflags": "faststart"}), ("matroska", {}), ("avi", {})])
def test_truncated_file_reports_missing_range(tmp_path, muxer, options):
    frames = (np.roll(make_scenery(1, 96, 64), number, axis=1) for number in range(200))
    path = write_container(tmp_path / "a", muxer, ("mpeg4", {"g": "1", "qmin": "5", "qmax": "5"}), frames, **options)
    os.truncate(path, path.stat().st_size // 2)
    footage = SelectedFrameReader(path, list_programmes(path)[0], PIXELS)
    end = list(footage)[-1].end
    assert [(gap.start, gap.end, gap.cause) for gap in footage.gaps] == [(end, 8, "the file is cut short")]


@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("flip", ["hflip", "vflip"])
def test_mirrored_display_matrix_is_applied(tmp_path, degrees, flip):
    def set_mirror(stream):
        stream.set_display_rotation(degrees, **{flip: True})

    path = write_container(
        tmp_path / "a.mp4",
        "mp4",
        X264,
        [make_scenery(2, 96, 64)] * 30 + [make_scenery(1, 96, 64)] * 10,
        prepare=set_mirror,
    )
    expected = np.flip(np.rot90(make_scenery(1, 96, 64), degrees // 90), 1 if flip == "hflip" else 0)
    last = list(SelectedFrameReader(path, list_programmes(path)[0], PIXELS))[-1]
    assert last.still.rgb.shape == expected.shape
    assert compute_mean_difference(last.still.rgb, expected) < 9
    assert compute_mean_difference(last.samples[0][1], 16 + last.still.grey * (219 / 255)) < 9


def test_hevc_fields_are_scaled_to_frame_height(tmp_path):
    codec = X265[0], X265[1] | {"x265-params": X265[1]["x265-params"] + ":interlace=tff"}
    path = write_container(
        tmp_path / "a.ts", "mpegts", codec, [make_scenery(1, 256, 144)[field::2].copy() for field in (0, 1)] * 5
    )
    (frame,) = SelectedFrameReader(path, list_programmes(path)[0], PIXELS)
    assert frame.still.rgb.shape == (144, 256, 3)
    assert compute_mean_difference(frame.still.rgb, make_scenery(1, 256, 144)) < 10


LMS = np.array([[1688, 2146, 262], [683, 2951, 462], [99, 309, 3688]]) / 4096


@pytest.mark.parametrize(
    ("space", "from_rgb"),
    [
        (8, np.array([[1, 2, 1], [-1, 2, -1], [2, 0, -2]]) / 4),
        (14, np.array([[2048, 2048, 0], [6610, -13613, 7003], [17933, -17390, -543]]) / 4096 @ LMS),
        (10, np.array([[0.2627, 0.678, 0.0593], [-0.1396, -0.3604, 0.5], [0.5, -0.4598, -0.0402]])),
    ],
    ids=["YCgCo", "ICtCp", "constant luminance"],
)
@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv420p10le"])
def test_colour_spaces_unsupported_by_swscale_are_converted(tmp_path, space, from_rgb, pixel_format):
    rgb = make_scenery(1, 96, 64)
    planes = (rgb @ from_rgb.T * [219 / 255, 224 / 255, 224 / 255] + [16, 128, 128]).round().clip(0, 255)
    stored = np.concatenate([planes[..., 0], *(planes[::2, ::2, channel] for channel in (1, 2))], axis=None).astype(
        np.uint8
    )
    codec = X264[0], {"crf": "10", "colorspace": str(space)}
    path = write_container(tmp_path / "a.mkv", "matroska", codec, [stored.reshape(-1, 96)] * 3, pixel_format)
    with av.open(path) as container:
        assert next(container.decode(video=0)).colorspace == space
    (frame,) = SelectedFrameReader(path, list_programmes(path)[0], PIXELS)
    assert compute_mean_difference(frame.still.rgb, rgb) < 6


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "AVIF"])
def test_animation_is_readable_as_video_and_picture(tmp_path, kind):
    first, *rest = (Image.fromarray(make_scenery(seed, 96, 64)) for seed in (1, 2, 3))
    path = tmp_path / "animation"
    path.write_bytes(
        encode_with_pillow(first, kind, save_all=True, append_images=rest, duration=[500, 3000, 1000], quality=90)
    )
    assert is_video(path)
    assert is_picture(path)
    frames = list(SelectedFrameReader(path, list_programmes(path)[0], PIXELS))
    assert [(frame.start, frame.end) for frame in frames] == [(0, 0.5), (0.5, 3.5), (3.5, 4.5)]
    assert all(
        compute_mean_difference(frame.still.rgb, make_scenery(seed, 96, 64)) < 9 for seed, frame in enumerate(frames, 1)
    )
    assert compute_mean_difference(read_frame_at(path, 3, PIXELS).rgb, make_scenery(2, 96, 64)) < 9


def test_non_utf8_tags_are_tolerated(tmp_path):
    def set_title(stream):
        stream.container.metadata["title"] = "cafe!"

    path = write_container(tmp_path / "a.mkv", "matroska", X264, map(draw_numbered_frame, range(15)), prepare=set_title)
    path.write_bytes(path.read_bytes().replace(b"cafe!", b"caf\xe9!"))
    assert_frame_times(path, 15)


@pytest.mark.parametrize(
    "text", ["ffconcat version 1.0\nfile {}\n", "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{}\n"]
)
def test_playlist_with_nul_byte_is_rejected(tmp_path, text):
    other = write_container(tmp_path / "other.ts", "mpegts", X264, map(draw_numbered_frame, range(15)))
    (tmp_path / "list.ts").write_bytes(text.format(other).encode() + b"#\0\n")
    with pytest.raises(UnreadableError, match="known format"):
        list_programmes(tmp_path / "list.ts")
