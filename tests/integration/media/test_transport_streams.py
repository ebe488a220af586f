"""Transport stream captures: timelines, service names, wall clocks and gap reporting."""

import itertools
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from smallobjdb.errors import UnreadableError
from smallobjdb.media.capture_times import read_capture_time
from smallobjdb.media.video import SelectedFrameReader, list_programmes, read_frame_at
from tests.support import transport_streams
from tests.support.transport_streams import (
    SIZE,
    build_capture,
    build_dvb_time,
    drop_pids,
    insert_before_frame,
    mark_scrambled,
    split_packets,
)
from tests.support.videos import compute_mean_difference, make_scenery, write_test_video

PIXELS = 100_000
BROADCAST_TIME = datetime(2026, 3, 2, 20, tzinfo=UTC)
OTHER_SERVICE = {"mpegts_start_pid": 777, "mpegts_service_id": 9, "mpegts_pmt_start_pid": 99}


@pytest.fixture
def write_capture(tmp_path):
    numbers = itertools.count()

    def save(*parts):
        path = tmp_path / f"{next(numbers)}.ts"
        path.write_bytes(b"".join(parts))
        return path

    return save


def identify_seed(still):
    differences = [compute_mean_difference(still.rgb, make_scenery(seed, *SIZE)) for seed in range(4)]
    return int(np.argmin(differences)) if min(differences) < 12 else None


def read_shots(path, programme=0, after=0.0):
    """The shots as (seed, start, end), and the gaps as (kind, start, end), to the nearest second."""
    footage = SelectedFrameReader(path, list_programmes(path)[programme], PIXELS, after=after)
    shots = [(identify_seed(frame.still), round(frame.start), round(frame.end)) for frame in footage]
    return shots, [(gap.kind, round(gap.start), round(gap.end)) for gap in footage.gaps]


@pytest.mark.parametrize("codecs", [("mpeg2video", "libx264"), ("libx265", "libx264"), ("libx264", "mpeg2video")])
@pytest.mark.parametrize("second_starts", [103, 0], ids=["same clock", "new clock"])
def test_codec_change_preserves_timeline(write_capture, codecs, second_starts):
    path = write_capture(
        build_capture((1, 0, 3), codec=codecs[0]), build_capture((2, 0, 3), codec=codecs[1], first=second_starts)
    )
    assert len(list_programmes(path)) == 1
    assert read_shots(path) == ([(1, 0, 3), (2, 3, 6)], [])
    assert read_shots(path, after=4.0) == ([(2, 4, 6)], [])
    assert [identify_seed(read_frame_at(path, seconds, PIXELS)) for seconds in (2, 4)] == [1, 2]


def test_pid_change_preserves_programme(write_capture):
    path = write_capture(
        build_capture((1, 0, 3), name="North"), build_capture((2, 0, 3), name="North", first=9000, **OTHER_SERVICE)
    )
    assert read_shots(path) == ([(1, 0, 3), (2, 3, 6)], [])


@pytest.mark.parametrize("ids", [{}, OTHER_SERVICE], ids=["same ids", "other ids"])
def test_service_change_creates_programme_on_same_timeline(write_capture, ids):
    path = write_capture(
        build_capture((1, 0, 5), name="North"), build_capture((2, 0, 5), name="South", first=9000, **ids)
    )
    assert [programme.name for programme in list_programmes(path)] == ["North", "South"]
    assert read_shots(path, 0) == ([(1, 0, 5)], [("lost", 5, 10)])
    assert read_shots(path, 1) == ([(2, 5, 10)], [("lost", 0, 5)])
    assert identify_seed(read_frame_at(path, 7, PIXELS)) == 2


@pytest.mark.parametrize("start", [3, 40])
def test_late_video_is_timed_from_file_start(write_capture, start):
    expected = [(2, start, start + 2)], [("lost", 0, start)]
    assert read_shots(write_capture(build_capture((2, start, start + 2), sound=start + 2))) == expected
    assert read_shots(write_capture(build_capture((1, 0, start + 2), (2, start, start + 2))), 1) == expected


@pytest.mark.parametrize(("first", "seconds"), [(100, 4), (100, 90), (100, 20 * 3600), (95_430, 90), (95_430, 36_000)])
def test_signal_loss_preserves_later_times(write_capture, first, seconds):
    path = write_capture(
        build_capture((1, 0, 2), first=first, sound=2), build_capture((2, 0, 2), first=first + 2 + seconds, sound=2)
    )
    assert read_shots(path) == ([(1, 0, 2), (2, 2 + seconds, 4 + seconds)], [("lost", 2, 2 + seconds)])
    assert identify_seed(read_frame_at(path, 3 + seconds, PIXELS)) == 2


def test_lost_gap_includes_adjacent_corrupt_frames(write_capture):
    whole = split_packets(build_capture((1, 0, 30)))
    shots, gaps = read_shots(write_capture(*whole[: len(whole) // 5 + 1], *whole[len(whole) * 4 // 5 + 1 :]))
    assert [seed for seed, _, _ in shots] == [1, 1]
    assert (gaps, shots[-1][2]) == ([("lost", shots[0][2], shots[1][1])], 30)


@pytest.mark.parametrize("second", [{"first": 0}, {"first": 5000, "mpegts_flags": "initial_discontinuity"}])
def test_backward_or_flagged_clock_jump_is_spliced(write_capture, second):
    data = bytearray(build_capture((2, 0, 2), **second))
    if "mpegts_flags" in second:  # FFmpeg marks packets of their own, and the mark counts beside a clock reference.
        index = next(index for index in range(0, len(data), 188) if data[index + 3] & 0x20 and data[index + 5] & 0x10)
        data[index + 5] |= 0x80
    assert read_shots(write_capture(build_capture((1, 0, 2)), data)) == ([(1, 0, 2), (2, 2, 4)], [])


@pytest.mark.parametrize(("second_starts", "later"), [(0, 600), (7000, 60), (100, 3 * 86_400)])
def test_time_table_sets_gap_duration(write_capture, second_starts, later):
    first_capture = insert_before_frame(
        build_capture((1, 0, 3)), 12, build_dvb_time(BROADCAST_TIME + timedelta(seconds=1))
    )
    second_capture = insert_before_frame(
        build_capture((2, 0, 3), first=second_starts), 12, build_dvb_time(BROADCAST_TIME + timedelta(seconds=later + 1))
    )
    assert read_shots(write_capture(first_capture, second_capture)) == (
        [(1, 0, 3), (2, later, later + 3)],
        [("lost", 3, later)],
    )


@pytest.mark.parametrize("time_table", [build_dvb_time, transport_streams.build_atsc_time])
def test_time_table_sets_capture_time(write_capture, time_table):
    data, zone = build_capture((1, 0, 4)), ZoneInfo("Asia/Tokyo")
    assert read_capture_time(write_capture(data), zone) is None
    data = insert_before_frame(data, 32, time_table(BROADCAST_TIME + timedelta(seconds=3)))
    assert read_capture_time(write_capture(data), zone) == (BROADCAST_TIME.timestamp(), "broadcast")


@pytest.mark.parametrize(
    "sign",
    [
        transport_streams.build_table(0x24, 0xC4, bytes(9)),
        transport_streams.build_table(0x1001, 2, b"\0\2\xc1\0\0\xe2\0\xf0\0\6\xe2\1\xf0\4\xfd\2\0\x08"),
    ],
    ids=["broadcaster table", "captions"],
)
def test_isdb_time_table_is_local_time(write_capture, sign):
    data = sign + insert_before_frame(build_capture((1, 0, 2)), 2, build_dvb_time(BROADCAST_TIME))
    assert read_capture_time(write_capture(data), ZoneInfo("Asia/Tokyo")) == (
        BROADCAST_TIME.timestamp() - 9 * 3600,
        "broadcast",
    )


def test_corrupt_timestamp_is_ignored(write_capture):
    parts = split_packets(build_capture((1, 0, 6)))
    index = [
        index for index, packet in enumerate(parts) if transport_streams.get_pid(packet) == 0x100 and packet[1] & 0x40
    ][25]
    packet = bytearray(parts[index])
    head = packet.index(b"\0\0\1\xe0")
    for stamp in (9, 14) if packet[head + 7] & 0x40 else (9,):
        packet[head + stamp + 1] ^= 0x20
    assert read_shots(write_capture(*parts[:index], packet, *parts[index + 1 :])) == ([(1, 0, 6)], [])


def test_multiplex_supports_independent_clocks(write_capture):
    first_capture, second_capture = (
        split_packets(build_capture((1, 0, 6))),
        split_packets(build_capture((1, 0, 6), first=50_000, **OTHER_SERVICE)),
    )
    path = write_capture(
        *(a + b * (transport_streams.get_pid(b) > 0x20) for a, b in zip(first_capture, second_capture, strict=False))
    )
    assert [read_shots(path, programme) for programme in (0, 1)] == [([(1, 0, 6)], [])] * 2


@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
@pytest.mark.parametrize("dropped", [(0,), (0, 0x11, 0x1000)], ids=["no association table", "no tables"])
def test_capture_without_programme_tables_is_read(write_capture, codec, dropped):
    assert read_shots(write_capture(drop_pids(build_capture((1, 0, 3), codec=codec), *dropped))) == ([(1, 0, 3)], [])


@pytest.mark.parametrize(("before", "after"), [(4, 0), (0, 16)])
def test_padded_packets_after_recorder_header_are_read(write_capture, before, after):
    padded = (bytes(before) + packet + bytes(after) for packet in split_packets(build_capture((1, 0, 3))))
    assert read_shots(write_capture(b"TFrc" + bytes(3000), *padded)) == ([(1, 0, 3)], [])


def test_scrambled_range_is_unread_gap(write_capture):
    parts = [build_capture((seed, 0, 4), first=100 + 4 * seed) for seed in range(3)]
    path = write_capture(
        parts[0], mark_scrambled(parts[1]), parts[2], mark_scrambled(build_capture((3, 0, 6), first=112))
    )
    assert read_shots(path) == ([(0, 0, 4), (2, 8, 12)], [("unread", 4, 8), ("unread", 12, 18)])
    footage = SelectedFrameReader(path, list_programmes(path)[0], PIXELS)
    assert len(list(footage)) == len(footage.gaps) == 2
    assert {gap.cause for gap in footage.gaps} == {"it is scrambled"}
    with pytest.raises(UnreadableError, match=r"^it is scrambled$"):
        read_shots(write_capture(mark_scrambled(parts[0])))


def test_unsupported_codec_range_is_unread_gap(write_capture):
    avs3 = transport_streams.build_table(0x1000, 2, b"\0\1\xc3\0\0\xe1\0\xf0\0" + b"\xd4\xe1\0\xf0\0")
    unknown = b"".join(
        avs3 if transport_streams.get_pid(packet) == 0x1000 else packet
        for packet in split_packets(build_capture((2, 3, 8)))
    )
    shots, gaps = read_shots(
        write_capture(
            build_capture((1, 0, 3)), unknown.replace(b"\0\0\1\x09", b"\0\0\1\xb0"), build_capture((3, 8, 10))
        )
    )
    assert (shots, gaps) == ([(1, 0, 3), (3, 8, 10)], [("unread", 3, 8)])


def test_unsignalled_codec_change_is_unread_gap(write_capture):
    data = build_capture((1, 0, 8), codec="mpeg2video") + build_capture((2, 8, 13))
    shots, gaps = read_shots(write_capture(drop_pids(data, 0, 0x11, 0x1000)))
    assert (shots, gaps) == ([(1, 0, 8)], [("unread", 8, 13)])


def test_zero_filled_tail_is_unread_gap(write_capture):
    data = build_capture((1, 0, 6))
    shots, [(kind, start, end)] = read_shots(write_capture(data, bytes(len(data))))
    assert (shots, kind, start, end) == ([(1, 0, 6)], "unread", 6, pytest.approx(12, abs=1))


@pytest.mark.parametrize(
    ("name", "sent"),
    [
        ("Télé Nord", b"T\xc2el\xc2e \x86Nord\x87"),
        ("Łódź TV", b"\xe8\xc2od\xc2z TV"),
        ("Łódź TV", b"\x10\0\2" + "Łódź TV".encode("iso8859-2")),
        ("Север", b"\x01" + "Север".encode("iso8859-5")),
        ("Юг", b"\x11" + "Юг".encode("utf-16-be")),
        ("북쪽", b"\x12" + "북쪽".encode("euc-kr")),
        ("北方台", b"\x13" + "北方台".encode("gb2312")),
        ("Βορράς", b"\x15" + "Βορράς".encode()),
        (None, b"\x1f\1compressed"),
        ("Télé", "Télé".encode()),
        (None, b"Service01"),
    ],
)
def test_dvb_service_name_is_decoded(write_capture, name, sent):
    path = write_capture(transport_streams.build_dvb_name(sent), drop_pids(build_capture((1, 0, 1)), 0x11))
    assert [programme.name for programme in list_programmes(path)] == [name]


def test_atsc_channel_name_is_decoded(write_capture):
    assert (
        list_programmes(
            write_capture(transport_streams.build_atsc_name("KNTH-HD"), drop_pids(build_capture((1, 0, 1)), 0x11))
        )[0].name
        == "KNTH-HD"
    )


def test_black_and_frozen_ranges_are_detected(tmp_path):
    def draw(t):
        moving = np.roll(make_scenery(1, *SIZE), round(20 * t), axis=1)
        return (
            np.zeros_like(moving) if 3 <= t < 18 or 21 <= t < 24 else make_scenery(2, *SIZE) if 30 <= t < 45 else moving
        )

    assert read_shots(write_test_video(tmp_path / "a.mkv", draw, 48, rate=4))[1] == [
        ("black", 3, 18),
        ("frozen", 30, 45),
    ]
