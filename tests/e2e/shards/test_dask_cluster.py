"""A real scheduler and two workers. This process never opens a shard: only the workers that own them do."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import dask.config
import numpy as np
import pytest
from distributed import Status

import smallobjdb
from scripts.loopback_cluster import LoopbackCluster, wait_until
from smallobjdb.ingest import batches
from smallobjdb.shards.cluster import connection, serialisation
from smallobjdb.storage.ids import get_shard_number
from tests.support.cli import read_cli_rows, run_cli
from tests.support.pictures import render_photo, save_picture
from tests.support.stores import LOGO_BOX, find_logo_object, write_shard_file

CONNECT_TIMEOUT_KEY = "distributed.comm.timeouts.connect"


@pytest.fixture(scope="module")
def loopback(tmp_path_factory):
    with LoopbackCluster(tmp_path_factory.mktemp("dask")) as running:
        yield running


@pytest.fixture
def cluster(loopback):
    loopback.start("one", "two")
    return loopback


@pytest.fixture
def pinned_file(tmp_path):
    file = tmp_path / "pinned.toml"
    file.write_text('shards = [{ path = "a.store", worker = "one" }, { path = "b.store", worker = "two" }]')
    return file


def connect(cluster, path, **options):
    return smallobjdb.open(path, scheduler=cluster.address, **{"writable": True} | options)


def make_photos(seeds, logo=None):
    return [(f"photo{seed}", render_photo(seed, logo)) for seed in seeds]


def get_process_id(store):
    return os.getpid()


def list_owner_pids(archive):
    return [archive._shards.run(shard, get_process_id) for shard in range(archive.info().shards)]


def test_shards_are_opened_only_by_their_workers(cluster, tmp_path):
    file = write_shard_file(tmp_path, "a", "b", "c")
    with connect(cluster, file) as archive:
        archive.ingest(make_photos(range(3), logo=1) + make_photos(range(3, 6)))
        hits = archive.query(render_photo(0, 1), box=LOGO_BOX)
        assert sorted((hit.path, get_shard_number(hit.picture)) for hit in hits) == [(f"photo{n}", n) for n in range(3)]
        assert archive.similar(render_photo(4))[0].path == "photo4"
        archive.mine()
        assert archive.name(find_logo_object(archive).id, "logo").name == "logo"
        archive.backup(tmp_path / "copy")
        archive.remove("photo5")
        assert archive.check() == []
        first = list_owner_pids(archive)
        assert set(first) == {process.pid for process in cluster.workers.values()}
        if sys.platform == "linux":
            assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    with connect(cluster, write_shard_file(tmp_path, "c", "b", "a")) as archive:
        assert list_owner_pids(archive) == first
    with connect(cluster, tmp_path / "copy") as archive:
        assert (archive.info().pictures, find_logo_object(archive).name) == (6, "logo")


def test_query_rpc_count_is_bounded(cluster, pinned_file, monkeypatch):
    calls, send = [], connection.SchedulerConnection.send
    with connect(cluster, pinned_file) as archive:
        archive.ingest(make_photos(range(12), logo=1))
        monkeypatch.setattr(
            connection.SchedulerConnection, "send", lambda *args: calls.append(args[1].name) or send(*args)
        )
        assert len(archive.query(render_photo(0, 1), box=LOGO_BOX, expand=False)) == 12
    assert 0 < calls.count("one") <= 12 + 1  # The region index adds one lookup to the calls of a SIFT search.


@pytest.mark.parametrize(
    ("dtype", "minimum", "maximum", "width"),
    [("i8", 3 << 32, (3 << 32) + 255, 1), ("i8", -1, 255, 2), ("i8", -(2**63), 2**63 - 1, 8), ("i2", -128, 127, 1)],
)
def test_integer_arrays_are_narrowed_losslessly(dtype, minimum, maximum, width):
    sent = np.array([[minimum, maximum]] * 2000, dtype)
    data = serialisation.pack_result(lambda: sent)
    received = serialisation.unpack_result(data)
    assert received.dtype == sent.dtype and np.array_equal(received, sent)
    assert len(data) // sent.size == width


def test_standalone_store_uses_workers_only_for_extraction(cluster, tmp_path):
    files = [save_picture(render_photo(seed), tmp_path / f"{seed}.jpg") for seed in range(3)]
    (tmp_path / "cut.jpg").write_bytes(files[0].read_bytes()[:100])
    files.append(tmp_path / "cut.jpg")

    def count_executed_tasks():
        return sum(cluster.client.run(lambda dask_worker: dask_worker.state.executed_count).values())

    before = count_executed_tasks()
    with (
        connect(cluster, tmp_path / "far.store") as remote_archive,
        smallobjdb.open(tmp_path / "near.store", writable=True) as local_archive,
    ):
        assert remote_archive.ingest(files) == local_archive.ingest(files)
        assert remote_archive.ingest(make_photos(range(3)), recording="news") == local_archive.ingest(
            make_photos(range(3)), recording="news"
        )
        assert remote_archive.preview(5) == local_archive.preview(5)
        assert remote_archive.info().features == local_archive.info().features > 0
        assert list_owner_pids(remote_archive) == [os.getpid()]
    assert count_executed_tasks() >= before + 3


def test_remote_errors_keep_their_type(cluster, pinned_file):
    with connect(cluster, pinned_file) as archive, connect(cluster, pinned_file, wait=0) as second_writer:
        with pytest.raises(smallobjdb.Error, match="There is no object 7"):
            archive.query(object=7)
        with archive._shards.write_lock("ingest"), pytest.raises(smallobjdb.BusyError, match=f"process {os.getpid()}"):
            second_writer.compact()
        assert len(second_writer.compact()) == 2
    with pytest.raises(smallobjdb.UsageError, match="--scheduler"):
        smallobjdb.open(pinned_file)


def test_invalid_scheduler_address_gives_one_line_error(pinned_file):
    assert run_cli("info", pinned_file, "--scheduler", "tpc://127.0.0.1:8786", status=1).stderr.count("\n") == 1


def test_killed_client_releases_write_lock(cluster, pinned_file):
    script = (
        "import smallobjdb, sys\n"
        "with smallobjdb.open(sys.argv[1], writable=True, scheduler=sys.argv[2])._shards.write_lock('ingest'):\n"
        "    print('holding', flush=True); input()"
    )
    command = [sys.executable, "-c", script, pinned_file, cluster.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        assert client.stdout.readline() == b"holding\n"
        with connect(cluster, pinned_file, wait=1) as archive, pytest.raises(smallobjdb.BusyError):
            archive.compact()
        client.kill()
    with connect(cluster, pinned_file, wait=60) as archive:
        assert len(archive.compact()) == 2


def assert_sources_stored_once(archive, count):
    assert sorted(row.path for row in archive.list()) == sorted(f"photo{seed}" for seed in range(count))
    assert archive.info().pictures == count
    assert archive.check() == []


def test_ingest_survives_killed_worker(cluster, tmp_path):
    def kill_midway(phase, done, total):
        if phase == "ingest" and done >= 8 and "two" in cluster.workers:
            cluster.kill("two")

    with connect(cluster, write_shard_file(tmp_path, "a", "b"), progress=kill_midway) as archive:
        assert len(set(list_owner_pids(archive))) == 2
        outcomes = archive.ingest(iter(make_photos(range(70))))
        assert [outcome.status for outcome in outcomes] == ["added"] * 70
        assert list_owner_pids(archive) == [cluster.workers["one"].pid] * 2
        assert_sources_stored_once(archive, 70)


def run_and_kill_worker(function, store, *arguments):
    """On the worker "two": do the work, and die before answering."""
    function(store, *arguments)
    if store.shard == 1:
        os.kill(os.getpid(), signal.SIGKILL)


ORIGINAL_COMMIT = batches.commit_batch


def commit_and_die(store, batch):
    run_and_kill_worker(ORIGINAL_COMMIT, store, batch)


@pytest.mark.parametrize("recoverable", [True, False])
def test_commit_with_lost_response_is_not_repeated(cluster, pinned_file, monkeypatch, recoverable):
    def restart_worker():
        cluster.workers["two"].wait()
        cluster.kill("two")
        cluster.start("two")

    with connect(cluster, pinned_file) as archive:
        restarting = threading.Thread(target=restart_worker, daemon=True)
        restarting.start()
        with monkeypatch.context() as patch:
            patch.setattr(batches, "commit_batch", commit_and_die)
            patch.setattr("smallobjdb.ingest.pipeline.COMMIT_SECONDS", 600)
            if recoverable:
                patch.setattr(commit_and_die, "is_done", ORIGINAL_COMMIT.is_done, raising=False)
                archive.ingest(make_photos(range(4)))
            else:
                with pytest.raises(
                    smallobjdb.UnreachableError, match=r"b\.store on worker two was lost during a write"
                ):
                    archive.ingest(make_photos(range(4)))
        restarting.join()
        assert {outcome.status for outcome in archive.ingest(make_photos(range(4)))} == {"unchanged"}
        assert_sources_stored_once(archive, 4)


@pytest.mark.filterwarnings("ignore:These results are partial")
def test_unreachable_shard_raises_unless_partial(cluster, pinned_file):
    with (
        connect(cluster, pinned_file) as strict_archive,
        connect(cluster, pinned_file, partial=True) as partial_archive,
    ):
        strict_archive.ingest(make_photos(range(4), logo=1))
        assert [hit.partial for hit in partial_archive.query(render_photo(0, 1), box=LOGO_BOX)] == [False] * 4
        cluster.kill("two")
        with pytest.raises(smallobjdb.UnreachableError, match=r"b\.store on worker two"):
            strict_archive.query(render_photo(0, 1), box=LOGO_BOX)
        with pytest.warns(smallobjdb.Notice, match=r"partial.*b\.store"):
            assert [hit.partial for hit in partial_archive.query(render_photo(0, 1), box=LOGO_BOX)] == [True] * 2
        with pytest.raises(smallobjdb.UnreachableError, match=r"b\.store"):
            partial_archive.ingest(make_photos([9]))
        assert "b.store" in run_cli("list", pinned_file, "--scheduler", cluster.address, status=1).stderr
        assert [
            row["partial"] for row in read_cli_rows("list", pinned_file, "--scheduler", cluster.address, "--partial")
        ] == [True] * 2
        cluster.start("two")
        assert len(strict_archive.list()) == 4
        assert [row.partial for row in partial_archive.list()] == [False] * 4


def test_frozen_worker_is_named_in_error(cluster, pinned_file):
    with dask.config.set({CONNECT_TIMEOUT_KEY: "3s"}), connect(cluster, pinned_file) as archive:
        cluster.workers["two"].send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(smallobjdb.UnreachableError, match=r"b\.store on worker two"):
                archive.info()
        finally:
            cluster.workers["two"].send_signal(signal.SIGCONT)


def test_frozen_worker_is_named_in_error_of_new_client(cluster, pinned_file):
    with connect(cluster, pinned_file) as archive:
        archive.info()
    cluster.workers["two"].send_signal(signal.SIGSTOP)
    try:
        with (
            dask.config.set({CONNECT_TIMEOUT_KEY: "3s"}),
            pytest.raises(smallobjdb.UnreachableError, match=r"b\.store on worker two"),
            connect(cluster, pinned_file, writable=False) as archive,
        ):
            archive.info()
    finally:
        cluster.workers["two"].send_signal(signal.SIGCONT)


def set_worker_status(name, dask_worker):
    dask_worker.status = Status[name]


@pytest.mark.parametrize("status", ["running", "paused"])
def test_new_client_reads_from_busy_or_paused_workers(cluster, pinned_file, tmp_path, status):
    with connect(cluster, pinned_file) as archive:
        archive.ingest(make_photos(range(2)))
    stop_file = tmp_path / "stop"
    tasks = [cluster.client.submit(wait_until, stop_file.exists, workers=name, pure=False) for name in cluster.workers]
    try:
        wait_until(lambda: all(cluster.client.run(lambda dask_worker: dask_worker.state.executing_count).values()))
        cluster.client.run(set_worker_status, status)
        with connect(cluster, pinned_file, writable=False) as archive:
            assert len(archive.list()) == 2
        assert not any(task.done() for task in tasks)
    finally:
        stop_file.touch()
        cluster.client.run(set_worker_status, "running")


def test_tls_uses_dask_configuration(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=smallobjdb"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    settings = {"distributed.comm.require-encryption": True, "distributed.comm.tls.ca-file": str(certificate)}
    for role in ("scheduler", "worker", "client"):
        settings |= {
            f"distributed.comm.tls.{role}.key": str(key),
            f"distributed.comm.tls.{role}.cert": str(certificate),
        }
    for name, value in settings.items():
        monkeypatch.setenv("DASK_" + name.upper().replace(".", "__").replace("-", "_"), str(value))
    with dask.config.set(settings):
        secured = LoopbackCluster(tmp_path, "tls")
    with secured:
        secured.start("one")
        assert secured.address.startswith("tls://")
        file = write_shard_file(tmp_path, "a", "b")
        with dask.config.set(settings), connect(secured, file) as archive:
            archive.ingest(make_photos(range(2)))
            assert_sources_stored_once(archive, 2)
        with (
            dask.config.set({CONNECT_TIMEOUT_KEY: "1s"}),
            pytest.raises(smallobjdb.UnreachableError, match="scheduler at tls://"),
        ):
            connect(secured, file)
