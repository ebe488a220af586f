"""Authentication of the HTTP API."""

import logging
import signal
import threading

import httpx2
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

import smallobjdb
from scripts.browser import run_server
from smallobjdb.web.access import AccessPolicy
from smallobjdb.web.app import create_app

BASE_URL = "http://127.0.0.1:8000"
TOKEN = "é cret;"


@pytest.fixture
def client(archive):
    return TestClient(create_app(archive, AccessPolicy(TOKEN)), base_url=BASE_URL)


def test_every_route_requires_the_token(client):
    for url in (
        "/",
        "/?token=wrong",
        "/?token=",
        "/openapi.json",
        "/api/info",
        "/api/info?session=",
        "/static/main.js",
    ):
        assert client.get(url).status_code == 401
    assert client.post("/api/unwatch", json={"name": "Acme"}).status_code == 401
    assert client.get("/", params={"token": TOKEN}).url == f"{BASE_URL}/"
    assert client.get("/api/info").status_code == 200


@pytest.mark.parametrize(
    ("prefix", "expected_status"),
    [("Bearer ", 200), ("bearer ", 200), ("BEARER  ", 200), ("Basic ", 401), ("NotBearer ", 401), ("", 401)],
)
def test_bearer_scheme_is_case_insensitive(client, prefix, expected_status):
    assert client.get("/api/info", headers={"authorization": (prefix + TOKEN).encode()}).status_code == expected_status


def test_api_requires_cookie_and_session_key(client):
    page_url = client.get("/", params={"token": TOKEN}, headers={"accept": "text/html"}).url
    assert client.get("/static/main.js").status_code == 200
    assert client.get("/api/info").status_code == 401
    assert client.get("/api/info", params=page_url.params).status_code == 200
    client.cookies.clear()
    assert client.get("/api/info", params=page_url.params).status_code == 401


def test_credentials_do_not_reach_fastapi(archive, monkeypatch):
    scopes, call_fastapi = [], FastAPI.__call__

    async def record_scope(self, scope, receive, send):
        scopes.append(repr((scope["query_string"], scope["headers"])))
        await call_fastapi(self, scope, receive, send)

    monkeypatch.setattr(FastAPI, "__call__", record_scope)
    client = TestClient(create_app(archive, AccessPolicy("s3cret")), base_url=BASE_URL)
    session_key = client.get("/?token=s3cret", headers={"accept": "text/html"}).url.params["session"]
    client.get("/api/objects?token=s3cret&limit=1", headers={"authorization": "Bearer s3cret"})
    assert len(scopes) == 2 and "limit=1" in scopes[1]
    assert not any(secret in scope for scope in scopes for secret in ("s3cret", session_key, *client.cookies.values()))


def test_token_is_not_logged_at_any_level(archive, caplog):
    caplog.set_level(1)
    statuses = []

    def open_page(url):
        try:
            statuses.append(httpx2.get(url, trust_env=False, timeout=120).status_code)
        finally:
            signal.raise_signal(signal.SIGINT)

    def start_client(url):
        threading.Thread(target=open_page, args=(url,)).start()

    smallobjdb.serve(archive, port=0, token="s3cret", ready=start_client)
    server_records = [record for record in caplog.records if not record.name.startswith(("httpx", "httpcore"))]
    assert statuses == [303]
    assert not any("s3cret" in logging.Formatter().format(record) for record in server_records)


def test_serve_command_generates_token_on_loopback(archive):
    with (
        run_server(archive.path, "--read-only") as server,
        httpx2.Client(base_url=server.base_url, trust_env=False, timeout=120) as client,
    ):
        assert client.get("api/info").status_code == 401
        client.headers["authorization"] = server.authorization
        assert client.get("api/info").status_code == 200
        assert client.post("api/hide", json={"objects": [1]}).json() == {"error": "This server is read-only."}


def test_allowed_host_name_is_accepted(archive):
    app = create_app(archive, AccessPolicy("secret", frozenset({"archive.test"})))
    client = TestClient(app, headers={"authorization": "Bearer secret"})
    assert client.get("/api/info", headers={"host": "archive.test"}).status_code == 200
    assert client.get("/api/info", headers={"host": "other.test"}).status_code == 403
