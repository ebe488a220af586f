import io
import re
import socket
import struct
import subprocess
import sys
import threading
import zipfile
import zlib

import pandas
import pytest
from fastapi.testclient import TestClient
from PIL import Image

import smallobjdb
from scripts.browser import run_server
from smallobjdb.web.access import AccessPolicy
from smallobjdb.web.app import create_app
from smallobjdb.web.body_limits import MAX_BODY_BYTES
from smallobjdb.web.uploads import MAX_PICTURE_BYTES, UploadCache
from tests.support.cli import read_cli_rows, run_cli
from tests.support.pictures import render_photo, save_picture
from tests.support.report_stores import MARKUP, copy_store, get_broadcast_store, get_week_store

BASE_URL = "http://127.0.0.1:8000"


def create_client(archive):
    return TestClient(
        create_app(archive, AccessPolicy("secret")), base_url=BASE_URL, headers={"authorization": "Bearer secret"}
    )


@pytest.fixture
def archive(tmp_path_factory, tmp_path):
    with smallobjdb.open(
        copy_store(get_broadcast_store(tmp_path_factory), tmp_path), writable=True, wait=0.1
    ) as opened:
        yield opened


@pytest.fixture
def client(archive):
    with create_client(archive) as opened:
        yield opened


def test_concatenated_pages_equal_cli_rows(archive, client):
    def fetch_all_rows(url):
        rows, offset = [], 0
        while offset is not None:
            page = client.get(f"{url}&limit=2&offset={offset}").json()
            rows, offset = rows + page["rows"], page["next"]
        return rows

    hits = fetch_all_rows("/api/query?picture=0&box=110,70,100,100")
    assert len(hits) == 3 and hits == read_cli_rows("query", archive.path, "--picture", 0, "--box", "110,70,100,100")
    assert fetch_all_rows("/api/objects?kind=all") == [
        stored_object.as_row() for stored_object in archive.objects(kind="all")
    ]
    assert fetch_all_rows("/api/list?where=by=@desk") == [archive.list()[0].as_row()]
    assert [row["picture"] for row in fetch_all_rows("/api/pictures?")] == list(range(archive.info().pictures))[::-1]


def test_search_and_watch_accept_uploaded_picture(client, tmp_path):
    data = save_picture(render_photo(9, logo=3), tmp_path / "own.png").read_bytes()
    direct = client.post("/api/query?box=110,70,100,100", content=data).json()
    upload = client.post("/api/uploads", content=data).json()
    assert (upload["width"], upload["height"]) == (320, 240) and len(direct["rows"]) == 3
    assert client.get(f"/api/query?box=110,70,100,100&upload={upload['upload']}").json() == direct
    watched = client.post("/api/watch", json={"name": "mine", "upload": upload["upload"], "box": [110, 70, 100, 100]})
    assert watched.json()["instances"] == 3
    copy = save_picture(render_photo(1, logo=3), tmp_path / "copy.png").read_bytes()
    assert client.post("/api/similar", content=copy).json()["rows"][0]["picture"] == 0


def test_new_picture_is_served_from_preview_until_removed(archive, client, tmp_path):
    path = save_picture(render_photo(11, size=(900, 600)), tmp_path / "late \udcff.jpg")
    run_cli("ingest", archive.path, path, "--channel", "west")
    (row,) = client.get("/api/pictures?channel=west").json()["rows"]
    assert row["path"] == str(path) and "west" in client.get("/api/server").json()["channels"]
    path.unlink()
    for part in ("image", "heat", "crop"):
        assert Image.open(io.BytesIO(client.get(f"/api/pictures/{row['picture']}/{part}").content)).width >= 320
    url = f"/api/pictures/{row['picture']}/image"
    cache_headers = {"if-none-match": client.get(url).headers["etag"]}
    assert client.get(url, headers=cache_headers).status_code == 304
    archive.remove(path)
    assert client.get(url, headers=cache_headers).status_code == 404


@pytest.mark.parametrize("host", ["archive.test", "localhost.archive.test:8000", "192.0.2.7", "x@localhost", "[", ""])
def test_unknown_host_returns_403(client, host):
    assert client.get("/api/info", headers={"host": host}).status_code == 403
    assert client.get("/api/info", headers={"host": "[::1]:8000"}).status_code == 200


@pytest.mark.parametrize(
    "headers", [{"origin": "http://127.0.0.1:9"}, {"origin": "null"}, {"sec-fetch-site": "cross-site"}]
)
def test_cross_site_write_returns_403(archive, client, headers):
    (stored_object,) = archive.objects()
    assert client.post("/api/hide", json={"objects": [stored_object.id]}, headers=headers).status_code == 403
    assert archive.objects()
    assert (
        client.post("/api/hide", json={"objects": [stored_object.id]}, headers={"origin": BASE_URL}).status_code == 200
    )
    assert not archive.objects()


def test_serve_reports_port_in_use(archive):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "already in use" in run_cli("serve", archive.path, "--port", listener.getsockname()[1], status=1).stderr


def test_edit_lists_are_not_offered_without_their_extra(client, monkeypatch):
    monkeypatch.setitem(sys.modules, "opentimelineio", None)
    formats = client.get("/api/server").json()["formats"]
    assert "coco" in formats and "edl" not in formats


@pytest.mark.parametrize(
    ("url", "expected_message"),
    [
        ("objects?since=2026-03-05&until=2026-03-03", "The first date is later than the last."),
        ("objects/9999", "There is no object 9999."),
        ("query?picture=0", "This store can find only whole scenes."),
    ],
)
def test_error_message_omits_command_line_terms(tmp_path, url, expected_message):
    run_cli("init", tmp_path / "scenes.store", "--scenes-only")
    with smallobjdb.open(tmp_path / "scenes.store", writable=True) as archive:
        archive.ingest(save_picture(render_photo(1), tmp_path / "photo.jpg"))
        assert create_client(archive).get(f"/api/{url}").json() == {"error": expected_message}


def test_path_traversal_returns_404(client):
    for url in ("/static/%2e%2e/app.py", "/static/..%2fapp.py", "/api/uploads/app.py/image"):
        assert client.get(url).status_code == 404


def test_oversized_or_undecodable_upload_is_rejected(client):
    small = io.BytesIO()
    Image.new("L", (8, 8)).save(small, "PNG")
    header = b"IHDR" + struct.pack(">II", 9000, 9000) + small.getvalue()[24:29]
    oversized_png = small.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + small.getvalue()[33:]
    for url in ("/api/uploads", "/api/query", "/api/similar"):
        assert client.post(url, content=oversized_png).status_code == 413
        assert "cannot be read" in client.post(url, content=b"not a picture").json()["error"]
    for size in (MAX_PICTURE_BYTES, MAX_BODY_BYTES):
        assert client.post("/api/uploads", content=iter([bytes(size), b"!"])).status_code == 413


def test_upload_cache_evicts_least_recently_used():
    uploads = UploadCache()
    names = [uploads.add(bytes([number]) * (30 << 20)) for number in range(3)]
    assert len(uploads.get(names[1])) == 30 << 20
    with pytest.raises(Exception, match="no longer holds"):
        uploads.get(names[0])


def test_write_during_ingest_returns_409(archive, client, tmp_path):
    responses = []

    def rename_during_ingest(outcome):
        thread = threading.Thread(target=lambda: responses.append(client.post("/api/name", json=request_body)))
        thread.start()
        thread.join()

    request_body = {"object": archive.objects()[0].id, "text": MARKUP}
    archive.ingest(save_picture(render_photo(12), tmp_path / "new.jpg"), report=rename_during_ingest)
    assert [response.status_code for response in responses] == [409] and "--wait" not in responses[0].text
    assert client.post("/api/name", json=request_body).json()["name"] == MARKUP


def test_correction_routes_apply_and_undo(archive, client):
    (stored_object,) = archive.objects()
    row = client.get("/api/review").json()["rows"][0]
    request_body = {name: row[name] for name in ("object", "picture", "box")}
    assert client.post("/api/reject", json=request_body).json()["appearances"] == 2
    assert (
        client.get(f"/api/objects/{stored_object.id}/instances?rejected=true").json()["rows"][0]["origin"] == "rejected"
    )
    assert client.post("/api/reject", json=request_body | {"undo": True}).json()["appearances"] == 3
    client.post("/api/confirm", json=request_body)
    assert len(client.get("/api/review").json()["rows"]) == 2
    new, old = client.post("/api/split", json={"object": stored_object.id, "pictures": [0]}).json()["rows"]
    assert new["appearances"] + old["appearances"] == 3 and old["object"] == stored_object.id
    assert client.post("/api/split", json={"object": new["object"], "undo": True}).json()["rows"][0]["appearances"] == 3


def test_download_ignores_pagination(archive, client):
    url = f"/api/objects/{archive.objects()[0].id}/instances?limit=1&format="
    response = client.get(url + "csv")
    assert len(pandas.read_csv(io.BytesIO(response.content))) == 3
    assert response.headers["content-disposition"].startswith("attachment")
    assert len(zipfile.ZipFile(io.BytesIO(client.get(url + "crops").content)).namelist()) == 3 + 1
    for other in (url, "/api/query?picture=0&box=110,70,100,100&format=", "/api/objects?format="):
        assert "What was searched" in client.get(other + "report").text
    for route in ("objects", "events", "timeline", "review", "pictures", "holdings", "list", "failures", "repeats"):
        rows = client.get(f"/api/{route}").json()["rows"]
        assert len(pandas.read_csv(io.BytesIO(client.get(f"/api/{route}?format=csv").content))) == len(rows), route


def test_airings_and_watch_accept_uploaded_clip(tmp_path_factory, tmp_path):
    store = get_week_store(tmp_path_factory)
    clip = (store.parent / "advert.mp4").read_bytes()
    with smallobjdb.open(copy_store(store, tmp_path), writable=True) as archive, create_client(archive) as client:
        rows = client.post("/api/airings", content=clip).json()["rows"]
        assert [row["start"] for row in rows] == pytest.approx([1.2, 0.4, 2], abs=0.4)
        upload = client.post("/api/uploads", content=clip).json()["upload"]
        assert "3 airings" in client.get(f"/api/airings?upload={upload}&format=report").text
        assert client.get(f"/api/airings?upload={upload}&end=0.4").json()["error"].startswith("The clip lasts 0.4")
        assert client.post("/api/watch", json={"name": "Advert", "upload": upload}).json()["appearances"] == 3
        assert "is a video" in client.get(f"/api/query?upload={upload}").json()["error"]


def test_schemathesis_finds_no_server_error(archive, tmp_path):
    options = "--checks not_a_server_error,response_schema_conformance --phases fuzzing --max-examples 10 --seed 1"
    config = f'[parameters]\n"path.picture" = 0\n"query.picture" = 0\n"path.object" = {archive.objects()[0].id}\n'
    (tmp_path / "schemathesis.toml").write_text(config)  # Otherwise most requests would return 404.
    with run_server(archive.path) as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.base_url}openapi.json", *options.split()]
        command += ["--header", f"Authorization: {server.authorization}"]
        process = subprocess.run([*command, "--request-timeout", "120"], capture_output=True, text=True, cwd=tmp_path)
    assert process.returncode == 0 and re.search(r"\d{3,} generated", process.stdout), process.stdout + process.stderr
    assert not any("Traceback" in line for line in server.messages)
