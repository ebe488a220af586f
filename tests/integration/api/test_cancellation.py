"""`timeout`, `cancel` and progress reports of long calls."""

import itertools
import threading
import time

import pytest

import smallobjdb
from smallobjdb import cancellation
from smallobjdb.threads import parallel_map
from tests.support.logo_stores import get_objects_by_logo
from tests.support.pictures import render_photo


def test_expired_timeout_stops_any_call_and_leaves_the_archive_usable(mined_archive, tmp_path):
    calls = {
        "query": lambda **options: mined_archive.query(picture=0, **options),
        "similar": lambda **options: mined_archive.similar(picture=0, **options),
        "mine": mined_archive.mine,
        "check": mined_archive.check,
        "backup": lambda **options: smallobjdb.backup(mined_archive.path, tmp_path / "copy", **options),
    }
    for name, call in calls.items():
        with pytest.raises(smallobjdb.TimedOutError, match=rf"{name}\(\).*timeout=0") as caught:
            call(timeout=0)
        assert isinstance(caught.value, TimeoutError)
        call(timeout=3600)


@pytest.mark.parametrize("options", [{"timeout": -1}, {"timeout": "1"}, {"timeout": float("nan")}, {"cancel": True}])
def test_invalid_options_are_usage_errors(archive, options):
    with pytest.raises(smallobjdb.UsageError, match=next(iter(options))):
        archive.ingest([], **options)


def test_cancelled_ingest_keeps_its_commits_and_resumes(archive, monkeypatch):
    monkeypatch.setattr("smallobjdb.ingest.pipeline.MIN_COMMIT_PIXELS", 1)
    cancel, committed_ids = threading.Event(), set()

    def record_result(result):
        committed_ids.add(result.id)
        cancel.set()

    items = (smallobjdb.Item(seed, render_photo(seed)) for seed in itertools.count())
    with pytest.raises(smallobjdb.CancelledError, match="ingest"):
        archive.ingest(items, report=record_result, cancel=cancel)
    stored_ids = {source.id for source in archive.list()}
    assert committed_ids and committed_ids <= stored_ids
    assert archive.check() == archive.failures() == []
    results = archive.ingest([smallobjdb.Item(seed, render_photo(seed)) for seed in range(len(stored_ids) + 1)])
    assert [result.status for result in results] == ["unchanged"] * len(stored_ids) + ["added"]


def test_mining_that_was_cancelled_finds_the_same_objects_later(unmined_archive):
    cancel = threading.Event()
    with smallobjdb.open(unmined_archive.path, writable=True, progress=lambda *_: cancel.set()) as archive:
        with pytest.raises(smallobjdb.CancelledError):
            archive.mine(cancel=cancel)
        assert archive.check() == []
        archive.mine()
        assert get_objects_by_logo(archive).keys() == {1, 2}


def test_another_thread_cancels_a_wait_for_the_write_lock(archive):
    cancel = threading.Event()
    with archive.context.shards.write_lock("test"), smallobjdb.open(archive.path, writable=True, wait=30) as other:
        threading.Timer(0.2, cancel.set).start()
        with pytest.raises(smallobjdb.CancelledError):
            other.ingest(("a", render_photo(0)), cancel=cancel)
    assert archive.ingest(("a", render_photo(0)))[0].status == "added"


def test_cancel_applies_to_a_lazy_batch_but_not_to_its_consumer(unmined_archive):
    cancel = threading.Event()
    answers = unmined_archive.similar_batch([{"image": render_photo(0)}] * 50, cancel=cancel)
    next(answers)
    cancel.set()
    assert unmined_archive.similar(picture=0)
    with pytest.raises(smallobjdb.CancelledError, match="similar_batch"):
        next(answers)


def test_timeout_reaches_tasks_on_the_thread_pool():
    def poll_cancellation(_):
        for _ in range(3000):
            cancellation.check_cancellation()
            time.sleep(0.01)
        pytest.fail("The task was not interrupted.")

    with pytest.raises(smallobjdb.TimedOutError):
        cancellation.cancellable(lambda: list(parallel_map(poll_cancellation, range(4))))(timeout=0.1)


def test_slow_query_reports_its_elapsed_seconds(unmined_archive, monkeypatch):
    monkeypatch.setattr(cancellation, "HEARTBEAT_SECONDS", 0)
    reports = []
    with smallobjdb.open(unmined_archive.path, progress=lambda *report: reports.append(report)) as archive:
        archive.query(picture=0)
    phases, seconds, totals = zip(*reports, strict=True)
    assert (set(phases), set(totals)) == ({"seconds"}, {None})
    assert list(seconds) == sorted(seconds)
