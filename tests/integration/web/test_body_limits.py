"""Stalled and aborted uploads, against a real server on the loopback interface."""

import contextlib
import socket
import threading
import time

import pytest
import uvicorn

from scripts.browser import TIMEOUT_SECONDS
from smallobjdb.web import body_limits
from smallobjdb.web.access import AccessPolicy
from smallobjdb.web.app import create_app


@pytest.fixture
def start_request(archive, caplog):
    """A function that starts a request, sends only part of its body, and returns the connection."""
    server = uvicorn.Server(uvicorn.Config(create_app(archive, AccessPolicy("secret")), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as connections:

        def begin(path, sent_bytes, content_length=1 << 20):
            connection = connections.enter_context(socket.create_connection(listener.getsockname(), TIMEOUT_SECONDS))
            headers = "Host: localhost\r\nAuthorization: Bearer secret\r\n"
            headers += f"Content-Type: application/json\r\nContent-Length: {content_length}"
            connection.sendall(f"POST /api/{path} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + bytes(sent_bytes))
            return connection

        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        yield begin
        connections.close()
        server.should_exit = True
        thread.join()
    assert [record.getMessage() for record in caplog.records if record.levelname == "ERROR"] == []


def read_status(connection):
    return int(connection.recv(4096).split()[1])


@pytest.mark.parametrize("path", ["uploads", "name"])
def test_stalled_upload_times_out_and_abort_logs_no_error(start_request, monkeypatch, path):
    start_request(path, 1000).close()
    monkeypatch.setattr(body_limits, "MAX_IDLE_SECONDS", 0.2)
    assert read_status(start_request(path, 1000)) == 408
    monkeypatch.setattr(body_limits, "MAX_IDLE_SECONDS", 10 * TIMEOUT_SECONDS)
    monkeypatch.setattr(body_limits, "MAX_BODY_SECONDS", 0.2)
    assert read_status(start_request(path, 1000)) == 408


def test_stalled_uploads_are_bounded_in_total(start_request, monkeypatch):
    def wait_for_status(status):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while read_status(start_request("uploads", 100_000, 100_000)) != status:
            assert time.monotonic() < deadline

    monkeypatch.setattr(body_limits, "MAX_TOTAL_BYTES", 150_000)
    monkeypatch.setattr(body_limits, "MAX_IDLE_SECONDS", 10 * TIMEOUT_SECONDS)
    stalled = [start_request("uploads", 60_000) for _ in range(3)]
    wait_for_status(429)
    assert read_status(start_request("name", 10, 10)) == 400  # A small body is exempt, and fails as invalid JSON.
    for connection in stalled:
        connection.close()
    wait_for_status(400)  # The body is accepted, and fails as an invalid picture.
