"""`serve` leaves a store of an earlier format unchanged until a request writes to it."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest

import smallobjdb
import tests
from scripts.browser import run_server
from tests.support.cli import run_cli

FIXTURE_DIRECTORY = Path(tests.__file__).parent / "stores"


def unpack_store(store_format, directory):
    shutil.unpack_archive(FIXTURE_DIRECTORY / f"format-{store_format}.zip", directory)
    return directory / "old.store"


def read_data_files(store):
    """Return the contents by path, except for lock files, in which LMDB also registers readers."""
    contents = {path: path.read_bytes() for path in store.rglob("*") if path.is_file() and "lock" not in path.name}
    assert contents
    return contents


def assert_only_write_migrates(store, original_contents, base_url, authorization):
    with httpx2.Client(
        base_url=f"{base_url}api/", headers={"authorization": authorization}, trust_env=False, timeout=300
    ) as client:
        assert client.get("server").json()["writable"]
        object_id = client.get("objects").json()["rows"][0]["object"]
        for route in ("holdings", "review", "repeats", "similar?picture=0", f"objects/{object_id}/instances"):
            assert client.get(route).status_code == 200, route
        assert client.get("info").json()["format"] == 2
        assert read_data_files(store) == original_contents

        assert client.post("name", json={"object": object_id, "text": "Renamed"}).json()["name"] == "Renamed"
        assert client.get("info").json()["format"] == 3


def test_serve_command_migrates_format_2_on_first_write(tmp_path):
    store = unpack_store(2, tmp_path)
    original_contents = read_data_files(store)
    with run_server(store) as server:
        assert_only_write_migrates(store, original_contents, server.base_url, server.authorization)


def test_serve_function_migrates_format_2_on_first_write(tmp_path):
    store = unpack_store(2, tmp_path)
    original_contents, futures = read_data_files(store), []

    def run_client(url):
        try:
            assert_only_write_migrates(store, original_contents, url.partition("?")[0], "Bearer secret")
        finally:
            signal.raise_signal(signal.SIGINT)

    with ThreadPoolExecutor() as pool:
        smallobjdb.serve(store, port=0, token="secret", ready=lambda url: futures.append(pool.submit(run_client, url)))
    futures[0].result()


def test_serve_rejects_format_1_without_modifying_it(tmp_path):
    store = unpack_store(1, tmp_path)
    original_contents = read_data_files(store)
    with pytest.raises(smallobjdb.Error, match="migrate"):
        smallobjdb.serve(store, port=0, ready=pytest.fail)
    assert "migrate" in run_cli("serve", store, "--port", 0, status=1).stderr
    assert read_data_files(store) == original_contents
