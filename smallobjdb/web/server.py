"""`serve`: opens the listening socket, creates the token and runs uvicorn."""

import contextlib
import os
import socket
import warnings
from collections.abc import Callable, Iterable
from urllib.parse import quote

from smallobjdb.api import Archive, open
from smallobjdb.api.context import PathLike
from smallobjdb.arguments import check_arguments
from smallobjdb.errors import Error, Notice

WRITE_WAIT_SECONDS = 5.0  # Short, so that a write request during a long ingest fails with 409 instead of hanging.
_SHUTDOWN_TIMEOUT_SECONDS = 3


@check_arguments
def serve(
    store: Archive | PathLike,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    allow_hosts: Iterable[str] = (),
    ready: Callable[[str], None] | None = None,
) -> None:
    """Run the explorer and its API until interrupted. `ready` is given the address to open, with the token in it.

    An archive that was opened for reading refuses changes. Every request requires `token`, on the loopback interface
    too. If it is None, a random one is generated.
    """
    try:
        import uvicorn

        from smallobjdb.web.access import AccessPolicy, generate_secret, is_loopback
        from smallobjdb.web.app import create_app
    except ModuleNotFoundError:
        raise Error("`serve` needs the web extra: pip install 'smallobjdb[web]'") from None

    with contextlib.ExitStack() as stack:
        if not isinstance(store, Archive):
            open(store).close()  # Rejects format 1, which a writable open would migrate.
            store = stack.enter_context(open(store, writable=True, create=False, wait=WRITE_WAIT_SECONDS))
        listener = stack.enter_context(_open_listener(host, port))
        address, port = listener.getsockname()[:2]
        host_names, is_public = {url_host.lower() for url_host in allow_hosts}, not is_loopback(address)
        token = token or generate_secret()
        if is_public:
            host_names |= {host.lower(), socket.gethostname().lower()}
        app = create_app(store, AccessPolicy(token, frozenset(host_names), is_public))
        # Uvicorn's access log, and its other logs below the warning level, contain URLs and therefore the token.
        config = uvicorn.Config(
            app,
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        if ready:
            url_host = (
                socket.gethostname() if address in ("0.0.0.0", "::") else f"[{address}]" if ":" in address else address
            )
            ready(f"http://{url_host}:{port}/?token={quote(token, safe='')}")
        with contextlib.suppress(KeyboardInterrupt), warnings.catch_warnings():
            warnings.simplefilter("ignore", Notice)  # Notices concern one request, not the operator.
            uvicorn.Server(config).run([listener])


def _open_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        error_number = getattr(error, "errno", None)
        cause = os.strerror(error_number).lower() if error_number and error_number > 0 else "there is no such address"
        raise Error(f"Cannot listen on {host} port {port}: {cause}. Choose another with --host or --port.") from None
    # Connections inherit this. Without it, a reply's body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
