"""The ASGI application: routers, access control middleware and JSON error responses."""

from importlib import resources
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import smallobjdb
from smallobjdb.api import Archive
from smallobjdb.errors import BusyError, DamagedError, Error, UnreachableError
from smallobjdb.web import curation_routes, object_routes, picture_routes, search_routes, store_routes
from smallobjdb.web.access import AccessPolicy, is_cross_site, is_static_request, strip_credentials
from smallobjdb.web.body_limits import BodyLimiter
from smallobjdb.web.error_messages import rewrite_error_message
from smallobjdb.web.responses import AsciiJsonResponse, ErrorBody
from smallobjdb.web.uploads import UploadCache

_STATUS_BY_ERROR_TYPE = {BusyError: 409, DamagedError: 500, UnreachableError: 503}
_SECURITY_HEADERS = {
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "private, no-cache",  # Pictures removed from the store must not stay in a browser's cache.
}


def create_app(archive: Archive, access: AccessPolicy) -> ASGIApp:
    app = FastAPI(
        title="smallobjdb",
        version=smallobjdb.__version__,
        description="Lists come as `rows`, the same as the command line's, with the `next` offset or null.",
        docs_url=None,  # FastAPI's own pages load their scripts from the internet.
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.archive, app.state.uploads = archive, UploadCache()
    error_responses: dict[int | str, dict[str, Any]] = {
        "4XX": {"model": ErrorBody, "description": "Why it was refused"}
    }
    for module in (object_routes, curation_routes, search_routes, picture_routes, store_routes):
        app.include_router(module.router, prefix="/api", responses=error_responses)
    for error_type in (Error, HTTPException, RequestValidationError):
        app.add_exception_handler(error_type, _handle_error)
    index_html = (resources.files("smallobjdb.web") / "static/index.html").read_bytes()
    theme_css = (resources.files("smallobjdb.exports") / "templates/theme.css").read_bytes()
    app.add_route("/", lambda request: Response(index_html, media_type="text/html"), include_in_schema=False)
    app.add_route("/theme.css", lambda request: Response(theme_css, media_type="text/css"), include_in_schema=False)
    app.mount("/static", StaticFiles(packages=[("smallobjdb.web", "static")]))
    return _AccessMiddleware(
        app, access
    )  # Not `add_middleware`: FastAPI traces a request's URL before its middleware runs.


def _create_error_response(status: int, message: str, headers: Any = None) -> Response:
    return AsciiJsonResponse({"error": message}, status, headers)


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _create_error_response(error.status_code, error.detail, error.headers)
    if isinstance(error, RequestValidationError):
        first_error = error.errors()[0]
        return _create_error_response(422, f"{first_error['msg']}: {'.'.join(map(str, first_error['loc']))}.")
    status = next(
        (status for error_type, status in _STATUS_BY_ERROR_TYPE.items() if isinstance(error, error_type)), 400
    )
    return _create_error_response(status, rewrite_error_message(error, request.app.state.archive.path))


class _AccessMiddleware:
    """Check access, limit the request body and add the security headers to every response."""

    def __init__(self, app: ASGIApp, access: AccessPolicy) -> None:
        self._app, self._access, self._body_limiter = app, access, BodyLimiter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        with self._body_limiter.wrap_receive(receive) as limited_receive:
            handler = self._check_access(Request(scope)) or self._app
            await handler(strip_credentials(scope), limited_receive, send_with_headers)

    def _check_access(self, request: Request) -> Response | None:
        """Return a refusal or the login redirect, or None if the application may handle the request."""
        access, headers = self._access, request.headers
        if not access.is_allowed_host(headers.get("host", "")):
            return _create_error_response(
                403, "This server does not answer to that host name; --allow-host NAME adds one."
            )
        if not is_static_request(request) and is_cross_site(headers):
            return _create_error_response(403, "Requests from other sites are refused.")
        if access.is_login(request):
            return access.create_session(request)
        if access.is_authenticated(request):
            return None
        message = "A token is required: open the address that `serve` printed, or send Authorization: Bearer TOKEN."
        return _create_error_response(401, message, {"www-authenticate": "Bearer"})
