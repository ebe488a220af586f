"""Edit lists relink: source timecodes, rates, reels and the limits of CMX 3600."""

import io
import json
import re
from dataclasses import replace
from fractions import Fraction
from urllib.parse import unquote

import av
import pytest

import smallobjdb
from smallobjdb.exports import findings
from smallobjdb.exports.exporter import write_findings
from tests.support.videos import make_scenery

otio = pytest.importorskip("opentimelineio")
pytest.importorskip("otio_cmx3600_adapter")

NTSC = Fraction(30000, 1001)
NAME = "\u0645\u06cc\u200c\u062e\u0648\u0627\u0647\u0645"


def ingest_video(archive, path, rate=25, timecode=None, stream_count=1):
    with av.open(str(path), "w") as container:
        container.metadata.update({"timecode": timecode} if timecode else {})
        streams = [container.add_stream("libx264", rate, width=128, height=72) for _ in range(stream_count)]
        for index in range(round(3 * rate)):
            for stream in streams:
                frame = av.VideoFrame.from_ndarray(make_scenery(len(path.name) + stream.index, 128, 72))
                frame.pts = index
                container.mux(stream.encode(frame))
        container.mux([packet for stream in streams for packet in stream.encode()])
    archive.ingest(path)


def build_findings(archive, spans=((1.0, 2.0),)):
    """Give each recording a row for each (start, end) in `spans`."""
    pictures = {picture.recording: picture for picture in archive.pictures()}.values()
    rows = [replace(picture, start=start, end=end) for picture in pictures for start, end in spans]
    return findings.collect_search_findings(archive, NAME, type(rows[0]), rows)


def parse_events(path):
    return [line.split() for line in path.read_text().splitlines() if re.match(r"\d", line)]


@pytest.mark.parametrize(
    ("name", "rate", "timecode", "expected"),
    [
        ("a.mov", 25, "10:00:00:00", ["10:00:01:00", "10:00:02:00"]),
        ("a.mov", NTSC, "01:00:58;15", ["01:00:59;15", "01:01:00;17"]),
        ("a.mov", NTSC, "01:00:58:15", ["01:00:59:15", "01:01:00:15"]),
        ("a.mkv", Fraction(24000, 1001), "02:00:00:00", ["02:00:01:00", "02:00:02:00"]),
        ("a.mp4", 50, None, ["00:00:01:00", "00:00:02:00"]),
    ],
)
def test_source_times_use_the_files_timecode(archive, tmp_path, name, rate, timecode, expected):
    is_drop_frame = ";" in expected[0]
    ingest_video(archive, tmp_path / name, rate, timecode)
    [edl], [document] = (
        write_findings(archive, build_findings(archive), "edl", tmp_path / f"a.{suffix}") for suffix in ("edl", "otio")
    )
    assert parse_events(edl)[0][4:6] == expected
    assert edl.read_text().splitlines()[1] == ("FCM: DROP FRAME" if is_drop_frame else "FCM: NON-DROP FRAME")
    [edl_clip] = otio.adapters.read_from_file(str(edl), rate=float(rate)).find_clips()
    [clip] = otio.adapters.read_from_file(str(document)).find_clips()
    assert clip.name == edl_clip.name == NAME and clip.source_range == edl_clip.source_range
    assert clip.source_range.start_time.rate == float(rate)
    assert clip.available_range().start_time == otio.opentime.from_timecode(timecode or "00:00:00:00", float(rate))
    assert clip.available_range().duration.to_seconds() == pytest.approx(3, abs=0.1)


def test_reels_are_unique_and_each_timebase_is_declared(archive, tmp_path):
    ingest_video(archive, tmp_path / "recording-1.mov", 25, "10:00:00:00")
    ingest_video(archive, tmp_path / "RECORDING-10.mov", NTSC, "01:00:00;00")
    with pytest.warns(smallobjdb.Notice, match="frame rates 29.97, 25"):
        [path] = write_findings(archive, build_findings(archive), "edl", tmp_path / "a.edl")
    assert [event[1] for event in parse_events(path)] == ["RECORDIN", "record_2"]
    assert re.findall(r"FCM: (.*)", path.read_text()) == ["DROP FRAME", "NON-DROP FRAME"]


def test_long_lists_are_split(archive, tmp_path):
    ingest_video(archive, tmp_path / "a.mov", 25, "23:59:58:00")
    paths = write_findings(archive, build_findings(archive, [(0.0, 1.0)] * 1001), "edl", tmp_path / "many.edl")
    assert [(path.name, parse_events(path)[-1][0]) for path in paths] == [("many.edl", "999"), ("many-2.edl", "002")]
    long_findings = build_findings(archive, [(1.0, 30 * 3600 + 2.0)])
    paths = write_findings(archive, long_findings, "edl", tmp_path / "long.edl")
    assert [event[4:6] for path in paths for event in parse_events(path)] == [
        ["23:59:59:00", "24:00:00:00"],
        ["00:00:00:00", "24:00:00:00"],
        ["00:00:00:00", "06:00:00:00"],
    ]
    seconds = sum(otio.adapters.read_from_file(str(path), rate=25).duration().to_seconds() for path in paths)
    assert seconds == 30 * 3600 + 1
    with pytest.raises(smallobjdb.UsageError, match="needs 3 files"):
        write_findings(archive, long_findings, "edl", io.StringIO())


@pytest.mark.parametrize(
    ("name", "expected"), [("two.mkv", ["stream 0", "stream 1"]), ("two.ts", ["1, PID 256", "1, PID 257"])]
)
def test_exports_name_the_programme(archive, tmp_path, name, expected):
    ingest_video(archive, tmp_path / name, stream_count=2)
    [edl], [page] = (
        write_findings(archive, build_findings(archive), kind, tmp_path / kind) for kind in ("edl", "annotations")
    )
    assert sorted(re.findall(r"PROGRAMME: (.*)", edl.read_text())) == expected
    assert len({event[1] for event in parse_events(edl)}) == 2
    fragments = [item["target"]["selector"]["value"] for item in json.loads(page.read_text())["items"]]
    assert sorted(unquote(fragment.partition("track=")[2]) for fragment in fragments) == expected
