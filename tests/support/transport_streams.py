"""Builders of transport streams with tables and faults that FFmpeg's muxer cannot produce."""

import io
from datetime import UTC, date, datetime
from fractions import Fraction

import av
import numpy as np

from tests.support.videos import make_scenery

RATE, SIZE = 10, (160, 96)
VIDEO_PID, FIRST_MAP_PID = 0x100, 0x1000
OPTIONS = {
    "libx264": {"preset": "ultrafast", "g": "10", "bf": "2"},
    "libx265": {"preset": "ultrafast", "g": "10", "x265-params": "log-level=none:pools=none:frame-threads=1"},
    "mpeg2video": {"g": "10", "bf": "2", "b": "600k"},
}


def build_capture(*videos, first=100.0, codec="libx264", sound=0, name=None, **muxer):
    """Each video is (seed, start, end) with one static scene. `sound` is the duration of a silent audio stream."""
    file = io.BytesIO()
    with av.open(file, "w", "mpegts", container_options={key: str(value) for key, value in muxer.items()}) as container:
        if name:
            container.metadata["service_name"] = name
        streams = [container.add_stream(codec, RATE, OPTIONS[codec], width=SIZE[0], height=SIZE[1]) for _ in videos]
        audio = container.add_stream("mp2", 48000, layout="mono") if sound else None
        for stream, (seed, start, end) in zip(streams, videos, strict=True):
            for frame_number in range(start * RATE, end * RATE):
                frame = av.VideoFrame.from_ndarray(make_scenery(seed, *SIZE))
                frame.pts, frame.time_base = round(first * RATE) + frame_number, Fraction(1, RATE)
                container.mux(stream.encode(frame))
            container.mux(stream.encode(None))
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 48000 * sound), np.int16), layout="mono")
            silence.sample_rate, silence.pts = 48000, round(first * 48000)
            container.mux([*audio.encode(silence), *audio.encode(None)])
    return sort_packets_by_time(file.getvalue())


def sort_packets_by_time(data):
    """FFmpeg holds back only ten seconds to interleave streams, so streams written one after another need sorting."""
    timed_packets, latest, tables = [], {}, []
    for packet in split_packets(data):
        if get_pid(packet) < 0x20 or get_pid(packet) >= 0x1000 or get_pid(packet) == 99:
            tables.append(packet)
            continue
        head = packet[5 + packet[4] :] if packet[3] & 0x20 else packet[4:]
        if packet[1] & 0x40:
            a, b, c, d, e = head[14:19] if head[7] & 0x40 else head[9:14]
            stamp = (a >> 1 & 7) << 30 | b << 22 | c >> 1 << 15 | d << 7 | e >> 1
            first = timed_packets[0][0] if timed_packets else stamp
            latest[get_pid(packet)] = first + (stamp - first + 2**32) % 2**33 - 2**32
        timed_packets.append((latest[get_pid(packet)], b"".join([*tables, packet])))
        tables = []
    head = timed_packets[0][1][:-188]
    return head + b"".join(packet for _, packet in sorted(timed_packets, key=lambda entry: entry[0]))


def split_packets(data):
    return [data[offset : offset + 188] for offset in range(0, len(data), 188)]


def get_pid(packet):
    return (packet[1] & 0x1F) << 8 | packet[2]


def drop_pids(data, *pids):
    return b"".join(packet for packet in split_packets(data) if get_pid(packet) not in pids)


def mark_scrambled(data):
    """The pictures are noise and are marked as scrambled. Tables and clock references stay clear."""
    rng = np.random.default_rng(0)

    def encrypt_packet(packet):
        clear = 5 + packet[4] if packet[3] & 0x20 else 4
        return packet[:3] + bytes([packet[3] | 0x80]) + packet[4:clear] + rng.bytes(188 - clear)

    return b"".join(
        encrypt_packet(packet) if get_pid(packet) == VIDEO_PID else packet for packet in split_packets(data)
    )


def build_table(pid, table_id, body, checksum=True):
    section = bytes([table_id]) + (0xF000 | len(body) + 4 * checksum).to_bytes(2) + body
    crc = 0xFFFFFFFF
    for byte in section:
        crc ^= byte << 24
        for _ in range(8):
            crc = crc << 1 ^ (0x104C11DB7 if crc >> 31 else 0)
    return (b"G" + (0x4000 | pid).to_bytes(2) + b"\x10\0" + section + crc.to_bytes(4) * checksum).ljust(188, b"\xff")


def build_dvb_name(name):
    descriptor = bytes([0x48, len(name) + 3, 1, 0, len(name)]) + name
    entry = b"\0\1\xfc" + (0x8000 | len(descriptor)).to_bytes(2) + descriptor
    return build_table(0x11, 0x42, b"\0\1\xc1\0\0\0\1\xff" + entry)


def build_atsc_name(name):
    entry = name.encode("utf-16-be").ljust(22, b"\0") + b"\0\1" + b"\0\1" + bytes(6)
    return build_table(0x1FFB, 0xC8, b"\0\1\xc1\0\0\0\1" + entry + bytes(2))


def build_dvb_time(moment):
    day = (moment.date() - date(1858, 11, 17)).days
    return build_table(0x14, 0x70, day.to_bytes(2) + bytes.fromhex(f"{moment:%H%M%S}"), checksum=False)


def build_atsc_time(moment):
    leap_seconds = 18
    seconds = round((moment - datetime(1980, 1, 6, tzinfo=UTC)).total_seconds()) + leap_seconds
    return build_table(0x1FFB, 0xCD, b"\0\0\xc1\0\0\0" + seconds.to_bytes(4) + bytes([leap_seconds, 0, 0]))


def insert_before_frame(data, frame_number, packet):
    """Insert `packet` before the frame with this index in stored order."""
    parts = split_packets(data)
    starts = [index for index, part in enumerate(parts) if get_pid(part) == VIDEO_PID and part[1] & 0x40]
    parts.insert(starts[frame_number], packet)
    return b"".join(parts)


def build_tables(video_pids):
    """An association table, and a programme map for each (service number, video packet id)."""
    entries = b"".join(
        frame_number.to_bytes(2) + (0xE000 | FIRST_MAP_PID + frame_number).to_bytes(2) for frame_number in video_pids
    )
    maps = (
        build_table(
            FIRST_MAP_PID + frame_number,
            2,
            frame_number.to_bytes(2) + b"\xc1\0\0\xe1\0\xf0\0\x1b" + (0xE000 | pid).to_bytes(2) + b"\xf0\0",
        )
        for frame_number, pid in video_pids.items()
    )
    return build_table(0, 0, b"\0\1\xc1\0\0" + entries) + b"".join(maps)


def replace_tables(data, video_pids):
    tables = build_tables(video_pids)
    return b"".join(
        tables if get_pid(packet) == 0 else packet for packet in split_packets(drop_pids(data, FIRST_MAP_PID))
    )
