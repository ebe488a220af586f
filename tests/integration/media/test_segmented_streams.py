"""HLS playlists, DASH manifests and fragmented MP4 files are each read as one recording."""

import contextlib
import shutil
from fractions import Fraction

import av
import numpy as np
import pytest

from smallobjdb.media.excerpts import write_video_excerpt
from smallobjdb.media.video import SelectedFrameReader, list_programmes, read_frame_at
from tests.support.ingest_inputs import SIZE, get_statuses, list_source_times, write_still_shots
from tests.support.videos import compute_mean_difference, make_scenery

PIXELS, FRAME_RATE, SAMPLE_RATE = 100_000, 10, 48_000
HLS = {"hls_time": "2", "hls_list_size": "0"}
DASH = {"seg_duration": "2"}
LAYOUTS = {
    "hls-ts": ("index.m3u8", HLS),
    "hls-fmp4": ("index.m3u8", HLS | {"hls_segment_type": "fmp4"}),
    "hls-byte-ranges": ("index.m3u8", HLS | {"hls_segment_type": "fmp4", "hls_flags": "single_file"}),
    "hls-master": ("v%v/index.m3u8", HLS | {"var_stream_map": "v:0,agroup:a a:0,agroup:a", "master_pl_name": "m.m3u8"}),
    "dash-timeline": ("index.mpd", DASH | {"hls_playlist": "1"}),
    "dash-time-names": ("index.mpd", DASH | {"media_seg_name": "s-$RepresentationID$-$Time$.m4s"}),
    "dash-duration": ("index.mpd", DASH | {"use_timeline": "0"}),
    "dash-byte-ranges": ("index.mpd", DASH | {"single_file": "1"}),
}


def write_stream(path, seeds, options, *, first_second=0, size=SIZE, has_audio=True):
    """Write a 2-second still shot for each seed, with a tone."""
    (path.parent.parent if "%v" in str(path) else path.parent).mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", container_options=options) as container:
        encoder_options = {"preset": "ultrafast", "g": "20", "bf": "2", "sc_threshold": "0", "b": "300k"}
        video = container.add_stream("libx264", FRAME_RATE, encoder_options, width=size[0], height=size[1])
        audio = container.add_stream("aac", SAMPLE_RATE, layout="mono") if has_audio else None
        tone = np.sin(np.arange(SAMPLE_RATE // FRAME_RATE, dtype=np.float32) * np.pi / 24)[None] / 2
        for index in range(2 * FRAME_RATE * len(seeds)):
            frame = av.VideoFrame.from_ndarray(make_scenery(seeds[index // (2 * FRAME_RATE)], *SIZE))
            frame.pts, frame.time_base = first_second * FRAME_RATE + index, Fraction(1, FRAME_RATE)
            samples = av.AudioFrame.from_ndarray(tone, "fltp", "mono")
            samples.sample_rate, samples.pts = SAMPLE_RATE, frame.pts * tone.size
            container.mux([*video.encode(frame), *(audio.encode(samples) if audio else ())])
        container.mux([*video.encode(None), *(audio.encode(None) if audio else ())])
    return path


def write_playlist(path, *lines, sequence=0):
    """Each line is a tag, or the URI of a 2-second segment."""
    entries = [line if line.startswith("#") else f"#EXTINF:2.0,\n{line}" for line in lines]
    path.write_text("\n".join(["#EXTM3U", f"#EXT-X-MEDIA-SEQUENCE:{sequence}", *entries]))
    return path


def list_segment_names(*indexes):
    return [f"index{index}.ts" for index in indexes]


def identify_seed(rgb):
    return int(np.argmin([compute_mean_difference(rgb, make_scenery(seed, *SIZE)) for seed in range(8)]))


def read_shots(path):
    """The shots as (seed, start, end) and the gaps as (kind, start, end), in whole seconds."""
    footage = SelectedFrameReader(path, list_programmes(path)[0], PIXELS)
    spans = [(identify_seed(frame.still.rgb), round(frame.start), round(frame.end)) for frame in footage]
    return spans, [(gap.kind, round(gap.start), round(gap.end)) for gap in footage.gaps]


def list_stored_shots(archive):
    """The first second at which each seed is stored."""
    starts = {}
    for picture in sorted(archive.pictures(), key=lambda picture: picture.start):
        starts.setdefault(identify_seed(archive.crop(picture.picture)), round(picture.start))
    return starts


@pytest.fixture
def playlist(tmp_path):
    return write_stream(tmp_path / "hls" / "index.m3u8", range(8), HLS, has_audio=False)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_directory_is_one_recording_with_seeking_and_excerpts(archive, tmp_path, layout):
    name, options = LAYOUTS[layout]
    write_stream(tmp_path / "stream" / name, range(4), options)
    [outcome] = archive.ingest(tmp_path / "stream")
    assert (outcome.status, outcome.gaps) == ("added", [])
    assert get_statuses(archive.ingest(tmp_path / "stream")) == ["unchanged"]
    path = archive.original(0).path
    assert read_shots(path) == ([(seed, 2 * seed, 2 * seed + 2) for seed in range(4)], [])
    assert identify_seed(read_frame_at(path, 7, PIXELS).rgb) == 3
    write_video_excerpt(path, list_programmes(path)[0], 3, 7, tmp_path / "excerpt.mp4")
    assert read_shots(tmp_path / "excerpt.mp4")[0] == [(1, 0, 1), (2, 1, 3), (3, 3, 4)]
    with av.open(tmp_path / "excerpt.mp4") as excerpt:
        samples = np.hstack([frame.to_ndarray() for frame in excerpt.decode(audio=0)])
    assert samples.shape[1] / SAMPLE_RATE == pytest.approx(4, abs=0.1) and np.abs(samples).mean() > 0.1


def test_segments_named_with_their_playlist_are_not_separate_inputs(archive, playlist):
    assert [outcome.path for outcome in archive.ingest(sorted(playlist.parent.iterdir()))] == [str(playlist)]


def test_live_stream_continues_after_retention_removed_its_start(archive, playlist):
    write_playlist(playlist, *list_segment_names(0, 1))
    archive.ingest(playlist, time="2026-03-02T20:00")
    archive.remove(until="2026-03-03")
    write_playlist(playlist, *list_segment_names(1, 2), sequence=1)
    assert get_statuses(archive.ingest(playlist, time="2026-03-02T20:00")) == ["resumed"]
    assert list_stored_shots(archive)[2] == 4 and archive.check() == []


def test_timeline_honours_dates_discontinuities_and_missing_segments(archive, playlist):
    write_stream(playlist.with_name("ad.m3u8"), [7], HLS, first_second=5000, size=(192, 108))
    write_playlist(
        playlist,
        "#EXT-X-PROGRAM-DATE-TIME:2026-03-02T21:00:00+0100",
        "index0.ts?token=1",
        "#EXT-X-DISCONTINUITY",
        "ad0.ts",
        "#EXT-X-DISCONTINUITY",
        *list_segment_names(1, 99, 3),
        "#EXT-X-PROGRAM-DATE-TIME:2026-03-02T20:00:30Z",
        "index4.ts",
    )
    expected_shots = [(0, 0, 2), (7, 2, 4), (1, 4, 6), (3, 8, 10), (4, 30, 32)]
    assert read_shots(playlist) == (expected_shots, [("unread", 6, 8), ("lost", 10, 30)])
    [outcome] = archive.ingest(playlist)
    assert "segment files are missing" in outcome.cause
    assert list_source_times(archive, "%d %H:%M:%S") == ["02 20:00:00"] and archive.list()[0].time_source == "playlist"


def test_truncated_fragment_does_not_hide_later_segments(tmp_path):
    path = write_stream(tmp_path / "index.m3u8", range(4), LAYOUTS["hls-fmp4"][1])
    segment = tmp_path / "index1.m4s"
    segment.write_bytes(segment.read_bytes()[:1500])
    spans, gaps = read_shots(path)
    assert spans[-2:] == [(2, 4, 6), (3, 6, 8)] and gaps == [("unread", 2, 4)]


@pytest.mark.parametrize("is_dated", [False, True])
def test_growing_and_sliding_window_extends_one_source(archive, playlist, is_dated):
    outcomes = []
    for window in [0, 1], [0, 1, 2], [2, 3, 4], [6, 7]:
        date = [f"#EXT-X-PROGRAM-DATE-TIME:2026-03-02T20:00:{2 * window[0]:02}Z"] * is_dated
        write_playlist(playlist, *date, *list_segment_names(*window), sequence=window[0])
        outcomes += archive.ingest(playlist.parent, channel="north", time=None if is_dated else "2026-03-02T20:00")
    assert get_statuses(outcomes) == ["added"] + ["resumed"] * 3
    assert list_stored_shots(archive) == {seed: 2 * seed for seed in (0, 1, 2, 3, 4, 6, 7)}
    [row] = archive.list()
    assert [(gap.kind, round(gap.start), round(gap.end)) for gap in row.gaps] == [("lost", 10, 12)]
    assert list_source_times(archive, "%H:%M:%S") == ["20:00:00"] and archive.check() == []
    original = archive.original(max(picture.picture for picture in archive.pictures()))
    [programme] = list_programmes(original.path, anchor=original.anchor)
    assert identify_seed(read_frame_at(playlist, 13, PIXELS, programme).rgb) == 6


def test_late_segment_is_read_and_deleted_segment_stays_stored(archive, playlist):
    late = playlist.with_name("index2.ts")
    data = late.read_bytes()
    late.unlink()
    archive.ingest(playlist)
    late.write_bytes(data)
    archive.ingest(playlist)
    playlist.with_name("index0.ts").unlink()
    playlist.with_name("index7.ts").unlink()
    archive.ingest(playlist)
    assert list_stored_shots(archive) == {seed: 2 * seed for seed in range(8)}
    assert len(archive.list()) == 1 and archive.check() == []


def test_moved_directory_is_the_same_source_and_new_content_is_another(archive, playlist, tmp_path):
    archive.ingest(playlist.parent)
    directory = playlist.parent.rename(tmp_path / "2026-03-02")
    assert get_statuses(archive.ingest(directory, pattern="%F")) == ["moved"] and list_source_times(archive) == ["02"]
    write_stream(directory / "index.m3u8", range(7, -1, -1), HLS, has_audio=False)
    assert get_statuses(archive.ingest(directory)) == ["added"]


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (['#EXT-X-KEY:METHOD=AES-128,URI="key.bin"', "index0.ts", "index1.ts"], "encrypted"),
        (["https://example.invalid/0.ts"], "URLs"),
        (["#EXT-X-STREAM-INF:BANDWIDTH=1", "//example.invalid/v.m3u8"], "URLs"),
        (["../outside.ts", "%2e%2e/outside.ts"], "outside its own directory"),
        (["link.ts"], "outside its own directory"),
        (['#EXT-X-MAP:URI="absent.mp4"', "index0.ts"], "no initialisation file"),
        (["#EXT-X-BYTERANGE:x", "index0.ts"], "malformed"),
    ],
)
def test_unreadable_playlist_names_the_cause(archive, playlist, tmp_path, lines, cause):
    playlist.with_name("link.ts").symlink_to(write_still_shots(tmp_path / "outside.ts", [0]))
    [outcome] = archive.ingest(write_playlist(playlist, *lines))
    assert outcome.status == "failed" and cause in outcome.cause


def test_directory_without_initialisation_file_fails_once(archive, tmp_path):
    path = write_stream(tmp_path / "hls" / "index.m3u8", range(3), LAYOUTS["hls-fmp4"][1])
    path.with_name("init.mp4").unlink()
    for _ in "with a playlist", "without one":
        [outcome] = archive.ingest(path.parent)
        assert outcome.status == "failed" and "no initialisation file" in outcome.cause
        with contextlib.suppress(FileNotFoundError):
            path.unlink()


def test_encrypted_dash_and_url_are_refused(archive, tmp_path):
    path = write_stream(tmp_path / "dash" / "index.mpd", [0], DASH)
    path.write_text(path.read_text().replace("<Representation", "<ContentProtection/><Representation"))
    encrypted, remote = archive.ingest([path.parent, "https://example.invalid/index.m3u8"])
    assert "encrypted" in encrypted.cause and "URL" in remote.cause


def test_dash_periods_follow_each_other(tmp_path):
    periods = []
    for name, seeds in ("a", [0, 1]), ("b", [2]):
        write_stream(tmp_path / name / "index.mpd", seeds, DASH, has_audio=False)
        periods.append(
            f'<Period duration="PT{2 * len(seeds)}S"><BaseURL>{name}/</BaseURL><AdaptationSet mimeType="video/mp4">'
            '<SegmentTemplate duration="2" initialization="init-stream0.m4s" media="chunk-stream0-$Number%05d$.m4s"/>'
            '<Representation id="0"/></AdaptationSet></Period>'
        )
    (path := tmp_path / "all.mpd").write_text(f"<MPD>{''.join(periods)}</MPD>")
    assert read_shots(path) == ([(0, 0, 2), (1, 2, 4), (2, 4, 6)], [])


def build_fragments(directory, seeds, first_second, size=SIZE):
    """The header and the fragments of a stream whose clock starts at `first_second`."""
    options = LAYOUTS["hls-fmp4"][1] | {"hls_segment_options": "use_editlist=0:avoid_negative_ts=disabled"}
    write_stream(directory / "index.m3u8", seeds, options, size=size, has_audio=False)
    header = (directory / "init.mp4").read_bytes()
    timescale = int.from_bytes(header[header.index(b"mdhd") + 16 :][:4])
    fragments = []
    for index in range(len(seeds)):
        data = bytearray((directory / f"index{index}.m4s").read_bytes())
        offset = data.index(b"tfdt") + 8
        data[offset : offset + 8] = ((first_second + 2 * index) * timescale).to_bytes(8)
        fragments.append(bytes(data[data.index(b"moof") - 4 :]))
    shutil.rmtree(directory)
    return header, b"".join(fragments)


@pytest.mark.parametrize(
    ("clocks", "advert_size", "repeats_header"),
    [
        ((0, 0, 6), SIZE, True),
        ((1800, 0, 1806), SIZE, True),
        ((1800, 0, 1804), (192, 108), True),
        ((0, 500, 6), SIZE, True),
        ((1800, 0, 1806), SIZE, False),
    ],
)
def test_fragmented_mp4_advert_break_preserves_timeline(tmp_path, clocks, advert_size, repeats_header):
    sections = zip(([0, 1], [2], [3]), clocks, (SIZE, advert_size, SIZE), strict=True)
    parts = [build_fragments(tmp_path / "parts", *section) for section in sections]
    path = tmp_path / "capture.mp4"
    path.write_bytes(b"".join(header * (repeats_header or not i) + body for i, (header, body) in enumerate(parts)))
    assert read_shots(path) == ([(seed, 2 * seed, 2 * seed + 2) for seed in range(4)], [])
    assert [identify_seed(read_frame_at(path, second, PIXELS).rgb) for second in (3, 5, 7)] == [1, 2, 3]


def test_fragmented_mp4_with_a_late_clock_keeps_a_signal_loss(tmp_path):
    header, before = build_fragments(tmp_path / "parts", [0, 1], 1800)
    (path := tmp_path / "capture.mp4").write_bytes(header + before)
    assert read_shots(path) == ([(0, 0, 2), (1, 2, 4)], [])
    path.write_bytes(header + before + build_fragments(tmp_path / "parts", [2], 1810)[1])
    assert read_shots(path) == ([(0, 0, 2), (1, 2, 4), (2, 10, 12)], [("lost", 4, 10)])


def test_fragmented_mp4_that_grows_by_an_advert_is_resumed(archive, tmp_path):
    programme, advert = (b"".join(build_fragments(tmp_path / "parts", seeds, 0)) for seeds in ([0, 1], [2]))
    (path := tmp_path / "capture.mp4").write_bytes(programme)
    archive.ingest(path)
    path.write_bytes(programme + advert)
    assert get_statuses(archive.ingest(path)) == ["resumed"]
    assert list_stored_shots(archive) == {0: 0, 1: 2, 2: 4}
