"""Videos and frame files: appearances, spans, resuming, and removal of part of a span."""

import numpy as np
import pytest

from datasets.broadcast import Encoding, write_video
from smallobjdb.ingest import pipeline
from tests.support.pictures import render_photo, save_picture

LOGO = render_photo(99, logo=3)
LOGO_BOX = (110, 70, 100, 100)
NOON = "2026-03-02T12:00:00"


def render_frame(second):
    """A shot that changes every 4 seconds, with the logo over it from second 6 to second 14."""
    return render_photo(int(second) // 4, logo=3 if 6 <= second < 14 else None)


@pytest.fixture(scope="module")
def footage(tmp_path_factory):
    path = tmp_path_factory.mktemp("footage") / "news.ts"
    seconds = [render_frame(second) for second in range(20)]
    write_video(
        path, ((n / 25, seconds[n // 25]) for n in range(500)), Encoding(options={"g": "25", "preset": "ultrafast"})
    )
    return path


@pytest.fixture
def frames(tmp_path):
    for second in range(20):
        save_picture(render_frame(second), tmp_path / "frames" / f"frame{second}.png")
    return tmp_path / "frames"


def query_spans(archive, **options):
    return sorted((round(hit.start), round(hit.end)) for hit in archive.query(LOGO, box=LOGO_BOX, **options))


def test_inset_is_one_appearance_after_file_deletion(archive, footage, tmp_path):
    copy = tmp_path / "news.ts"
    copy.write_bytes(footage.read_bytes())
    archive.ingest(copy, channel="north", time=NOON)
    copy.unlink()
    [hit] = archive.query(LOGO, box=LOGO_BOX)
    assert (hit.channel, hit.recording, hit.time.second) == ("north", "news.ts", 6)
    assert query_spans(archive) == query_spans(archive, limit=1) == [(6, 14)]
    assert query_spans(archive, each_picture=True) == [(6, 8), (8, 12), (12, 14)]
    assert query_spans(archive, since="2026-03-02T12:00:09", until="2026-03-02T12:00:13") == [(9, 13)]
    assert [round(hit.start) for hit in archive.query(copy, at=9, box=LOGO_BOX)] == [6]


def test_static_features_are_stored_once(archive, frames, tmp_path):
    archive.ingest([frames / "frame4.png", frames / "frame6.png"])
    apart = archive.info().features
    archive.ingest([(str(n), render_frame(n)) for n in (4, 6)], recording="film")
    assert archive.info().pictures == 4
    assert archive.info().features - apart < 0.8 * apart


def test_partial_removal_trims_span(archive, footage):
    archive.ingest(footage, time=NOON)
    [removed] = archive.remove(until="2026-03-02T12:00:09")
    assert not removed.whole and query_spans(archive) == [(9, 14)]
    assert archive.ingest(footage, time=NOON)[0].status == "unchanged"
    archive.compact()
    assert query_spans(archive) == [(9, 14)] and archive.check() == []
    archive.ingest(footage, force=True)
    assert query_spans(archive, since=NOON) == [(6, 14)] and len(archive.list()) == 1


def test_grown_file_is_resumed(archive, footage, tmp_path):
    growing, whole = tmp_path / "today.ts", footage.read_bytes()
    growing.write_bytes(whole[: len(whole) // 2])
    archive.ingest(growing)
    growing.write_bytes(whole)
    assert archive.ingest(growing, channel="north")[0].status == "resumed"
    [row] = archive.list()
    assert row.complete and round(row.end) == 20
    assert query_spans(archive, channel="north") == [(6, 14)] and archive.check() == []


def test_interrupted_ingest_is_resumed(archive, footage, monkeypatch):
    monkeypatch.setattr(pipeline, "COMMIT_BYTES", 1)
    monkeypatch.setattr("smallobjdb.ingest.tasks.MAX_RUN_LENGTH", 2)
    monkeypatch.setattr("smallobjdb.ingest.steps.MAX_SHORT_VIDEO_BYTES", 0)

    def raise_interrupt(phase, done, total):
        if done > 0.75:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(archive.context, "progress", raise_interrupt)
        archive.ingest(footage)
    [row] = archive.list()
    assert not row.complete and 0 < row.end < 20
    assert archive.ingest(footage)[0].status == "resumed"
    assert archive.info().pictures == 7 and query_spans(archive) == [(6, 14)]


def test_frame_files_give_same_spans_as_video(archive, frames):
    archive.ingest(frames, recording="news", time=NOON, fps=1)
    assert archive.info().pictures == 7 and len(archive.list()) == 20
    [hit] = archive.query(LOGO, box=LOGO_BOX)
    assert (hit.path, hit.start, hit.end, hit.recording) == (str(frames / "frame6.png"), 6, 14, "news")
    result = archive.query(LOGO, box=LOGO_BOX, each_picture=True)
    assert sorted(hit.path for hit in result) == sorted(str(frames / f"frame{n}.png") for n in range(6, 14))
    assert query_spans(archive, since="2026-03-02T12:00:09") == [(9, 14)]
    archive.remove(until="2026-03-02T12:00:10")
    [hit] = archive.query(LOGO, box=LOGO_BOX)
    assert (hit.path, hit.start, hit.end) == (str(frames / "frame10.png"), 10, 14)
    assert {result.status for result in archive.ingest(frames, recording="news", time=NOON)} == {"removed", "unchanged"}
    assert archive.check() == []


def test_frame_times_are_stable_in_rotating_directory(archive, frames, tmp_path):
    late = [(frames / f"frame{n}.png").rename(tmp_path / f"frame{n}.png") for n in range(10, 20)]
    archive.ingest(frames, recording="news", time=NOON, fps=2)
    for n in range(8):
        (frames / f"frame{n}.png").unlink()
    for path in late:
        path.rename(frames / path.name)
    archive.ingest(frames, recording="news", time=NOON, fps=2)
    assert [row.start for row in archive.list()] == [n / 2 for n in range(20)]
    assert query_spans(archive) == [(3, 7)]
    named = sorted(frames.iterdir(), key=lambda path: int(path.stem[5:]))
    assert {result.status for result in archive.ingest(named, recording="news", time="2026-03-03")} == {"updated"}
    assert archive.list()[-1].time.day == 3


def test_earlier_frames_shift_recording_origin(archive, frames, tmp_path):
    def write_manifest(seconds):
        lines = [f"frames/frame{n}.png,north,2026-03-02T12:00:{n:02}Z,news,take {n}" for n in seconds]
        (tmp_path / "list.csv").write_text("\n".join(["path,channel,time,recording,note", *lines]))
        return tmp_path / "list.csv"

    archive.ingest(manifest=write_manifest(range(19, 9, -1)))
    assert query_spans(archive) == [(0, 4)]
    archive.ingest(manifest=write_manifest(range(10)))
    assert query_spans(archive) == [(6, 14)]
    assert query_spans(archive, where={"note": "take 9"}) == [(9, 10)]
    assert {result.status for result in archive.ingest(manifest=write_manifest(range(20)))} == {"unchanged"}
    assert archive.check() == []


def test_recording_label_converts_photos_to_frames(archive, frames):
    archive.ingest(frames)
    assert len(archive.query(LOGO, box=LOGO_BOX)) == 8
    archive.ingest(frames, recording="news")
    assert query_spans(archive) == [(6, 14)] and archive.check() == []


def test_undecodable_video_fails_without_aborting_ingest(archive, footage, tmp_path):
    noise = np.random.default_rng(0).bytes(187)
    (tmp_path / "noise.ts").write_bytes((b"G" + noise) * 500)
    bad, good = archive.ingest([tmp_path / "noise.ts", footage])
    assert (bad.status, good.status) == ("failed", "added") and bad.cause
    assert [row.path for row in archive.list()] == [str(footage)]
