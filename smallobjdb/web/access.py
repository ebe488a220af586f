"""Access control: allowed host names, the same-origin check and authentication.

A script authenticates with the token. A browser exchanges the token for a session, which is two random secrets: a
cookie and a session key. Browsers send a host's cookies to all of its ports, where another account may listen, so the
cookie alone gives access only to static files. The API also requires the session key, which the page keeps in
`localStorage`. That storage is isolated by port. Both secrets expire with the process.
"""

import ipaddress
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import Scope

_CREDENTIAL_HEADERS = (b"authorization", b"cookie", b"referer")
_CREDENTIAL_PARAMETERS = (b"token", b"session")


def _parse_ip_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def is_loopback(name: str) -> bool:
    address = _parse_ip_address(name)
    return name == "localhost" if address is None else address.is_loopback


def generate_secret() -> str:
    return secrets.token_urlsafe(24)


@dataclass(frozen=True)
class AccessPolicy:
    token: str = field(repr=False)
    host_names: frozenset[str] = frozenset()
    """Allowed host names, in addition to those of the loopback interface."""
    is_public: bool = False
    """The server listens on a non-loopback address, so any numeric host is allowed."""
    _page_cookie: str = field(default_factory=generate_secret, repr=False)
    _session_key: str = field(default_factory=generate_secret, repr=False)

    def is_allowed_host(self, header: str) -> bool:
        """Check the Host header, which defeats DNS rebinding."""
        try:
            parts = urlsplit(f"//{header}")
        except ValueError:
            return False
        name = parts.hostname or ""
        if parts.netloc != header or "@" in header:
            return False
        return is_loopback(name) or name in self.host_names or (self.is_public and _parse_ip_address(name) is not None)

    def is_login(self, request: Request) -> bool:
        return request.scope["path"] == "/" and _is_equal(request.query_params.get("token", ""), self.token)

    def create_session(self, request: Request) -> Response:
        """Redirect a login request to the page, without the token.

        A client that is not a browser has no `localStorage` and visits no other site, so its cookie holds both secrets.
        """
        is_browser = "text/html" in request.headers.get("accept", "")
        response = RedirectResponse(f"./?session={self._session_key}" if is_browser else "./", 303)
        cookie = self._page_cookie if is_browser else f"{self._page_cookie}.{self._session_key}"
        response.set_cookie(_get_cookie_name(request), cookie, httponly=True, samesite="lax")
        return response

    def is_authenticated(self, request: Request) -> bool:
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        # Starlette decodes headers as Latin-1, and clients encode a non-ASCII token as UTF-8.
        bearer_token = credentials.strip(" ").encode("latin-1").decode(errors="surrogateescape")
        if scheme.lower() == "bearer" and _is_equal(bearer_token, self.token):
            return True
        page_cookie, _, session_key = request.cookies.get(_get_cookie_name(request), "").partition(".")
        session_key = session_key or request.query_params.get("session", "")
        return _is_equal(page_cookie, self._page_cookie) and (
            is_static_request(request) or _is_equal(session_key, self._session_key)
        )


def _is_equal(actual: str, expected: str) -> bool:
    return secrets.compare_digest(ascii(actual), ascii(expected))


def _get_cookie_name(request: Request) -> str:
    return f"smallobjdb-{request.scope['server'][1]}"


def is_static_request(request: Request) -> bool:
    """Whether the request reads a file of the explorer itself, which contains no data from the store."""
    return request.method in ("GET", "HEAD") and not request.scope["path"].startswith("/api/")


def is_cross_site(headers: Mapping[str, str]) -> bool:
    """Whether a browser sent the request from another origin. Other clients send neither header."""
    origin, host = headers.get("origin"), headers.get("host")
    is_foreign = origin is not None and origin not in (f"http://{host}", f"https://{host}")
    return is_foreign or headers.get("sec-fetch-site", "none") not in ("same-origin", "none")


def strip_credentials(scope: Scope) -> Scope:
    """Copy `scope` without its credentials, so that FastAPI's telemetry and other instrumentation cannot record any."""
    parameters = [
        pair for pair in scope["query_string"].split(b"&") if pair.split(b"=")[0] not in _CREDENTIAL_PARAMETERS
    ]
    headers = [(name, value) for name, value in scope["headers"] if name not in _CREDENTIAL_HEADERS]
    return {**scope, "query_string": b"&".join(parameters), "headers": headers}
