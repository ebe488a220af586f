"""Frame selection, seeking and damage handling in video files."""

import itertools
from fractions import Fraction

import av
import numpy as np
import pytest

from datasets.broadcast import Encoding, write_video
from smallobjdb.errors import UnreadableError, UsageError
from smallobjdb.media.file_types import is_video
from smallobjdb.media.video import SelectedFrameReader, list_programmes, read_frame_at
from tests.support.videos import (
    H264,
    HEIGHT,
    MPEG2,
    WIDTH,
    add_inset,
    compute_mean_difference,
    make_pan_frame,
    make_scenery,
    write_slides,
    write_test_video,
)

PIXELS = 921_600
MAX_ENCODING_ERROR = 9  # Mean grey levels. Encoding error is below this, and different scenes differ by over 25.


def read_selected_frames(path, after=0.0, pixels=PIXELS):
    frames = list(SelectedFrameReader(path, list_programmes(path)[0], pixels, after=after))
    assert all(previous.start < previous.end == following.start for previous, following in itertools.pairwise(frames))
    return frames


def assert_shots(frames, seeds, starts, end, within=0.35):
    assert [frame.start for frame in frames] == pytest.approx(starts, abs=within)
    assert frames[-1].end == pytest.approx(end, abs=within)
    for frame, seed in zip(frames, seeds, strict=True):
        assert compute_mean_difference(frame.still.rgb, make_scenery(seed)) < MAX_ENCODING_ERROR


def count_unread_gaps(footage):
    return sum(gap.kind == "unread" for gap in footage.gaps)


def concatenate_files(path, *parts):
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    return path


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.ts", {"codec": "mpeg2video"}),
        ("a.m2ts", {}),
        ("a.mp4", {}),
        ("a.mp4", {"container_options": {"movflags": "frag_keyframe+empty_moov"}}),
        ("a.mkv", {}),
        ("a.mkv", {"pixel_format": "yuv420p10le"}),
        ("a.mxf", {"codec": "mpeg2video"}),
        ("a.mpg", {"codec": "mpeg2video"}),
        ("a.flv", {}),
        ("a.avi", {}),
        ("a.avi", {"codec": "mpeg4", "options": {"b": "2M", "bf": "2"}}),
        ("a.avi", {"codec": "mjpeg", "pixel_format": "yuvj420p", "options": {"b": "9M"}}),
        ("a.mov", {"codec": "qtrle", "pixel_format": "rgb24"}),
        ("a.webm", {"codec": "libvpx-vp9", "options": {"deadline": "realtime", "cpu-used": "8", "b": "1M"}}),
    ],
)
def test_shots_are_selected_in_all_formats(tmp_path, name, options):
    path = write_slides(tmp_path / name, [1, 2], **options).rename(tmp_path / "news at 20:00.JPG")
    assert is_video(path)
    assert_shots(read_selected_frames(path), [1, 2], [0, 2], 4)
    assert compute_mean_difference(read_frame_at(path, 2.5, PIXELS).rgb, make_scenery(2)) < MAX_ENCODING_ERROR


@pytest.mark.parametrize("first", [1000.0, 2**33 / 90_000 - 3], ids=["offset", "wrap"])
def test_times_are_relative_to_file_start(tmp_path, first):
    assert_shots(read_selected_frames(write_slides(tmp_path / "a.ts", [1, 2, 3], first=first)), [1, 2, 3], [0, 2, 4], 6)


@pytest.mark.parametrize("name", ["a.mkv", "a.flv", "a.mp4", "a.vob"])
def test_spans_exclude_signal_loss(tmp_path, name):
    frames = [(start + number / 25, make_scenery(seed)) for seed, start in ((1, 0), (2, 300)) for number in range(50)]
    write_video(
        tmp_path / name,
        frames,
        Encoding(codec="mpeg2video", options=MPEG2) if name == "a.vob" else Encoding(options=H264),
    )
    footage = SelectedFrameReader(tmp_path / name, list_programmes(tmp_path / name)[0], PIXELS)
    assert [(round(frame.start), round(frame.end)) for frame in footage] == [(0, 2), (300, 302)]
    assert [(gap.kind, round(gap.start), round(gap.end)) for gap in footage.gaps] == [("lost", 2, 300)]


def test_size_and_aspect_changes_are_applied(tmp_path):
    wide = write_slides(tmp_path / "1.ts", [1], size=(360, 288), codec="mpeg2video", aspect=Fraction(64, 45))
    narrow = write_slides(tmp_path / "2.ts", [2], size=(176, 144), codec="mpeg2video", aspect=Fraction(12, 11))
    stills = [frame.still for frame in read_selected_frames(concatenate_files(tmp_path / "a.ts", wide, narrow))]
    assert [(still.width, still.height) for still in stills] == [(512, 288), (192, 144)]
    assert [still.grey.shape for still in stills] == [(288, 512), (144, 192)]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_variable_frame_rate_selects_all_long_frames(tmp_path, name):
    times = [0, 0.04, 0.08, 5, 9, 9.04, 200, 200.04]
    seeds = [1, 1, 1, 2, 3, 3, 4, 4]
    write_video(tmp_path / name, zip(times, map(make_scenery, seeds), strict=True), Encoding(options=H264))
    frames = read_selected_frames(tmp_path / name)
    assert [frame.start for frame in frames] == [0, 5, 9, 69, 129, 189, 200]
    assert compute_mean_difference(frames[1].still.rgb, make_scenery(2)) < MAX_ENCODING_ERROR
    assert (
        compute_mean_difference(read_frame_at(tmp_path / name, 8.9, PIXELS).rgb, make_scenery(2)) < MAX_ENCODING_ERROR
    )


@pytest.mark.parametrize("rotation", [90, 180, -90])
def test_rotation_is_applied(tmp_path, rotation):
    (frame,) = read_selected_frames(
        write_slides(tmp_path / "a.mp4", [1], slide_seconds=1, rotation=rotation), pixels=40_000
    )
    upright = np.rot90(make_scenery(1), rotation // 90)
    assert (frame.still.height, frame.still.width) == upright.shape[:2]
    assert frame.still.grey.size <= 40_000
    assert compute_mean_difference(frame.still.rgb, upright) < MAX_ENCODING_ERROR


@pytest.mark.parametrize("codec", ["mpeg2video", "libx264"])
def test_interlaced_frames_are_not_combed(tmp_path, codec):
    def measure_combing(rgb):
        rows = rgb[..., 1].astype(float)
        return np.abs(rows[1:] - rows[:-1]).mean() / np.abs(rows[2:] - rows[:-2]).mean()

    def render_interlaced(t):
        frame = make_pan_frame(1, 10 * t)
        frame[1::2] = make_pan_frame(1, 10 * t + 0.2)[1::2]
        return frame

    path = write_test_video(
        tmp_path / "a.ts", render_interlaced, 1, codec=codec, options={"b": "4M", "flags": "+ildct+ilme"}
    )
    assert measure_combing(render_interlaced(0)) > 1.2
    assert all(measure_combing(frame.still.rgb) < 0.8 for frame in read_selected_frames(path))


@pytest.mark.parametrize("moving", [False, True])
def test_inset_start_and_end_select_frames(tmp_path, moving):
    def draw(t):
        picture = make_pan_frame(1, t * moving)
        return add_inset(picture) if 2.1 <= t < 4.3 else picture

    starts = [frame.start for frame in read_selected_frames(write_test_video(tmp_path / "a.mp4", draw, 7))]
    for edge in 2.1, 4.3:
        assert any(edge <= start < edge + 0.35 for start in starts)
    if moving:
        assert max(np.diff(starts)) < 1.001
        assert len(starts) <= 11
    else:
        assert len(starts) == 3


def test_static_shot_is_selected_once_per_minute(tmp_path):
    frames = read_selected_frames(write_slides(tmp_path / "a.mp4", [1], slide_seconds=130, rate=2))
    assert [(frame.start, frame.end) for frame in frames] == [(0, 60), (60, 120), (120, pytest.approx(130, abs=0.5))]


@pytest.mark.parametrize("name", ["a.ts", "a.mp4", "a.mkv"])
def test_resume_and_seek_match_full_read(tmp_path, name):
    options = H264 | {"x264-params": "open-gop=1"}
    path = write_test_video(tmp_path / name, lambda t: make_pan_frame(1, t), 9, options=options)
    if name == "a.ts":
        concatenate_files(path, path, path)
    whole = read_selected_frames(path)
    for frame in whole[1::4]:
        rest = read_selected_frames(path, after=frame.start)
        assert (rest[0].start, rest[-1].end) == (frame.start, whole[-1].end)
        assert np.array_equal(rest[0].still.rgb, frame.still.rgb)
        assert np.array_equal(read_frame_at(path, frame.start, PIXELS).rgb, frame.still.rgb)
    assert read_selected_frames(path, after=whole[-1].end) == []
    for number in range(170, 178):
        still = read_frame_at(path, number / 25 + 0.01, PIXELS)
        assert (
            np.argmin(
                [compute_mean_difference(still.rgb, make_pan_frame(1, (number + off) / 25)) for off in (-1, 0, 1)]
            )
            == 1
        )


def test_out_of_range_time_is_rejected(tmp_path):
    path = write_slides(tmp_path / "a.mp4", [1])
    with pytest.raises(UsageError, match="ends at 2 seconds"):
        read_frame_at(path, 30, PIXELS)
    with pytest.raises(UsageError, match="0 or more"):
        read_frame_at(path, -1, PIXELS)


def test_multiplex_lists_all_programmes(tmp_path):
    with av.open(tmp_path / "a.ts", "w") as container:
        container.metadata["service_name"] = "Télé Nord"
        streams = [container.add_stream("mpeg2video", 25, MPEG2, width=WIDTH, height=HEIGHT) for _ in range(2)]
        for number, (seed, stream) in itertools.product([*range(25), None], enumerate(streams)):
            container.mux(stream.encode(None if number is None else av.VideoFrame.from_ndarray(make_scenery(seed))))
    programme_list = list_programmes(tmp_path / "a.ts")
    assert [programme.name for programme in programme_list] == ["Télé Nord"] * 2
    for seed, programme in enumerate(programme_list):
        assert_shots(list(SelectedFrameReader(tmp_path / "a.ts", programme, PIXELS)), [seed], [0], 1)


@pytest.mark.parametrize("name", ["a.ts", "a.mp4", "a.mkv"])
def test_damaged_range_is_skipped_and_reported(tmp_path, name):
    path = write_test_video(tmp_path / name, lambda t: make_pan_frame(1, t), 8)
    intact = SelectedFrameReader(path, list_programmes(path)[0], PIXELS)
    assert list(intact)
    assert count_unread_gaps(intact) == 0
    data = bytearray(path.read_bytes())
    start, length = len(data) * 4 // 10, len(data) // 10
    data[start : start + length] = np.random.default_rng(0).bytes(length)
    path.write_bytes(data)
    footage = SelectedFrameReader(path, list_programmes(path)[0], PIXELS)
    frames = list(footage)
    assert count_unread_gaps(footage) == 1
    assert frames[-1].end == pytest.approx(8, abs=0.1)
    assert all(
        compute_mean_difference(frame.still.rgb, make_pan_frame(1, frame.start)) < MAX_ENCODING_ERROR
        for frame in frames
    )


def test_spans_exclude_long_damaged_range(tmp_path):
    path = write_slides(tmp_path / "a.ts", [1], slide_seconds=12)
    data = bytearray(path.read_bytes())
    data[len(data) // 3 : len(data) * 2 // 3] = bytes(len(data) * 2 // 3 - len(data) // 3)
    path.write_bytes(data)
    before, after = SelectedFrameReader(path, list_programmes(path)[0], PIXELS)
    assert (before.start, before.end, after.start, after.end) == pytest.approx((0, 4, 8.5, 12), abs=1.2)


@pytest.mark.parametrize("name", ["a.avi", "a.ts", "a.mkv"])
def test_all_frames_are_sampled_at_one_fps(tmp_path, name):
    seeds = [1, 2, 3, 4, 5, 6]
    write_video(tmp_path / name, enumerate(map(make_scenery, seeds)), Encoding(rate=Fraction(1), options=H264))
    assert_shots(read_selected_frames(tmp_path / name), seeds, range(6), 6)


def test_capture_cut_mid_packet_has_no_unread_gap(tmp_path):
    data = write_test_video(tmp_path / "whole.ts", lambda t: make_pan_frame(1, t), 6).read_bytes()
    path = tmp_path / "a.ts"
    path.write_bytes(data[len(data) // 10 + 7 : len(data) * 8 // 10])
    assert is_video(path)
    footage = SelectedFrameReader(path, list_programmes(path)[0], PIXELS)
    assert len(list(footage)) >= 4
    assert count_unread_gaps(footage) == 0


def test_file_without_video_reports_cause(tmp_path):
    data = write_slides(tmp_path / "a.mp4", [1]).read_bytes()
    (tmp_path / "cut.mp4").write_bytes(data[: len(data) // 2])
    with av.open(tmp_path / "sound.mkv", "w") as container:
        stream = container.add_stream("pcm_s16le", 8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.int16), layout="mono")
        silence.sample_rate = 8000
        container.mux(stream.encode(silence))
    for name, cause in ("cut.mp4", "unfinished"), ("sound.mkv", "no pictures"), ("gone.ts", "no such file"):
        with pytest.raises(UnreadableError, match=cause):
            list_programmes(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text", "demuxer"),
    [
        ("list.mp4", "ffconcat version 1.0\nfile other.ts\n", None),
        ("list.ts", "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nother.ts\n#EXT-X-ENDLIST\n", "hls"),
    ],
)
def test_playlist_with_a_video_suffix_opens_no_other_file(tmp_path, name, text, demuxer):
    write_slides(tmp_path / "other.ts", [1])
    (tmp_path / name).write_text(text)
    with av.open(tmp_path / name, format=demuxer) as unguarded:
        assert unguarded.streams.video
    assert not is_video(tmp_path / name)
    with pytest.raises(UnreadableError):
        read_frame_at(tmp_path / name, 0, PIXELS)
