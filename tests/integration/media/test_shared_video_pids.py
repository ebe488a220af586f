"""Transport streams whose services share a video stream, or whose tables announce a later version."""

from smallobjdb.ingest import tasks
from smallobjdb.media.video import list_programmes
from tests.support.transport_streams import (
    VIDEO_PID,
    build_capture,
    build_dvb_name,
    build_table,
    insert_before_frame,
    replace_tables,
)


def list_spans(path):
    return [(entry.service.number, round(entry.start), round(entry.duration)) for entry in list_programmes(path)]


def test_shared_video_is_extracted_once_and_stored_per_service(archive, tmp_path, monkeypatch):
    (path := tmp_path / "regions.ts").write_bytes(
        replace_tables(build_capture((1, 0, 4)), {1: VIDEO_PID, 2: VIDEO_PID})
    )
    calls, build_run = [], tasks.build_run
    monkeypatch.setattr(tasks, "build_run", lambda *args, **kwargs: calls.append(1) or build_run(*args, **kwargs))
    [outcome] = archive.ingest(path)
    rows = [(row.recording, round(row.start), round(row.end)) for row in archive.pictures()]
    assert sorted(rows) == [("regions.ts#0", 0, 4), ("regions.ts#1", 0, 4)]
    assert len(calls) == 1 and outcome.gaps == [] and archive.check() == []


def test_service_that_joins_a_stream_does_not_interrupt_the_other(tmp_path):
    before = replace_tables(build_capture((1, 0, 3)), {1: VIDEO_PID})
    after = replace_tables(build_capture((1, 3, 6)), {1: VIDEO_PID, 2: VIDEO_PID})
    (path := tmp_path / "regions.ts").write_bytes(before + after)
    assert list_spans(path) == [(1, 0, 6), (2, 3, 6)]
    assert len(list_programmes(path)[0].service.sections) == 1


def test_table_that_is_not_yet_current_is_ignored(tmp_path):
    section = build_dvb_name(b"Later")[5:]
    body = section[3 : int.from_bytes(section[1:3]) % 0x1000 - 1]
    announcement = build_table(0x11, 0x42, body[:2] + b"\xc2" + body[3:])
    (path := tmp_path / "a.ts").write_bytes(
        insert_before_frame(build_capture((1, 0, 4), name="North"), 20, announcement)
    )
    assert [(entry.name, len(entry.service.sections)) for entry in list_programmes(path)] == [("North", 1)]
