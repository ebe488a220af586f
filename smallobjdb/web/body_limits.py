"""Limits on request bodies: size and duration per request, and total buffered bytes."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.exceptions import HTTPException
from starlette.types import Message, Receive

MAX_BODY_BYTES = 64 << 20
MAX_TOTAL_BYTES = 128 << 20
MAX_IDLE_SECONDS = 20.0
MAX_BODY_SECONDS = 300.0
_MAX_EXEMPT_BYTES = 64 << 10  # Exempt from MAX_TOTAL_BYTES, so that large uploads cannot block curation requests.
_CLOSE_HEADERS = {"connection": "close"}


class BodyLimiter:
    """Tracks the buffered bytes of all requests. Only the event loop uses it, so it needs no lock."""

    def __init__(self) -> None:
        self.total_bytes = 0

    @contextmanager
    def wrap_receive(self, receive: Receive) -> Iterator[Receive]:
        """Wrap one request's `receive`. Its bytes count towards `total_bytes` until the response is sent."""
        clock = asyncio.get_running_loop().time
        received_bytes, deadline, is_complete = 0, None, False

        async def receive_within_limits() -> Message:
            nonlocal received_bytes, deadline, is_complete
            if is_complete:  # A streaming response keeps calling `receive` to detect a disconnect.
                return await receive()
            deadline = deadline or clock() + MAX_BODY_SECONDS
            try:
                async with asyncio.timeout_at(min(deadline, clock() + MAX_IDLE_SECONDS)):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, "The upload took too long; try it again.", _CLOSE_HEADERS) from None
            except asyncio.CancelledError:
                raise HTTPException(503, "The server is stopping.", _CLOSE_HEADERS) from None
            if message["type"] == "http.disconnect":
                raise HTTPException(400, "The upload was broken off.", _CLOSE_HEADERS)
            chunk_bytes, is_complete = len(message.get("body", b"")), not message.get("more_body")
            if received_bytes + chunk_bytes > MAX_BODY_BYTES:
                raise HTTPException(413, f"An upload can have at most {MAX_BODY_BYTES >> 20} MB.")
            if received_bytes + chunk_bytes > _MAX_EXEMPT_BYTES and self.total_bytes + chunk_bytes > MAX_TOTAL_BYTES:
                retry_headers = {"retry-after": f"{MAX_IDLE_SECONDS:.0f}"}
                raise HTTPException(429, "The server is busy with other uploads; try again in a moment.", retry_headers)
            received_bytes, self.total_bytes = received_bytes + chunk_bytes, self.total_bytes + chunk_bytes
            return message

        try:
            yield receive_within_limits
        finally:
            self.total_bytes -= received_bytes
