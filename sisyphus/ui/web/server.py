"""Serves a site on loopback only, and only to who knows the token, because login nodes are shared."""

import contextlib
import logging
import secrets
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from sisyphus.base.errors import UserError, describe_exception

_LOOPBACK = "127.0.0.1"
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; connect-src 'self'; img-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_REFUSAL = "This address has no valid token. Each start of sis prints a new address: open that one."
_HEADERS = {"Content-Security-Policy": _POLICY, "Referrer-Policy": "no-referrer", "X-Content-Type-Options": "nosniff"}


class HttpRequest(NamedTuple):
    path: str
    query: dict[str, str]  # without the token
    token: str  # it goes into each link, since a cookie would also go to other users' ports


class Response(NamedTuple):
    text: str
    status: HTTPStatus = HTTPStatus.OK
    kind: str = "text/html"
    caching: str = "no-store"


Site = Callable[[HttpRequest], Response]


class Door(NamedTuple):
    listener: socket.socket
    token: str

    @classmethod
    def open(cls, port: int) -> "Door":
        """Port 0 takes any free one. The token is new: between two starts, anyone may listen and get the old one."""
        try:
            return cls(socket.create_server((_LOOPBACK, port)), secrets.token_urlsafe(24))
        except (OSError, OverflowError) as error:
            raise UserError(f"Port {port} cannot be used: {error}. Name another, or 0 for any free one.") from None

    @property
    def address(self) -> str:
        return f"http://{_LOOPBACK}:{self.listener.getsockname()[1]}/?token={self.token}"


class _Application:
    def __init__(self, site: Site, token: str) -> None:
        self._token = token
        self._site = site

    def __call__(self, environ: dict[str, Any], start_response: Callable[..., Any]) -> list[bytes]:
        response = self._answer(environ)
        body = response.text.encode(errors="replace")
        headers = _HEADERS | {"Content-Type": f"{response.kind}; charset=utf-8", "Content-Length": str(len(body))}
        headers["Cache-Control"] = response.caching
        start_response(f"{response.status.value} {response.status.phrase}", list(headers.items()))
        return [body]

    def _answer(self, environ: dict[str, Any]) -> Response:
        query = dict(parse_qsl(environ.get("QUERY_STRING", "")))
        if not secrets.compare_digest(query.pop("token", "").encode(), self._token.encode()):
            return Response(_REFUSAL, HTTPStatus.FORBIDDEN, "text/plain")
        if environ["REQUEST_METHOD"] != "GET":
            return Response("", HTTPStatus.METHOD_NOT_ALLOWED)
        path = environ["PATH_INFO"].encode("latin-1").decode(errors="replace")
        try:
            return self._site(HttpRequest(path, query, self._token))
        except Exception as error:
            text = f"This page could not be made:\n{describe_exception(error)}"
            logging.warning("%s", text)
            return Response(text, HTTPStatus.INTERNAL_SERVER_ERROR, "text/plain")


@contextlib.contextmanager
def serving(site: Site, door: Door) -> Iterator[None]:
    """In the background."""
    application, listener = _Application(site, door.token), door.listener
    try:
        run, stop = _waitress(application, listener)
    except ImportError:
        run, stop = _standard_server(application, listener)
    thread = threading.Thread(target=run, name="pages", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop()
        thread.join(1)
        listener.close()


_Controls = tuple[Callable[[], None], Callable[[], None]]


def _waitress(application: _Application, listener: socket.socket) -> _Controls:
    from waitress import wasyncore
    from waitress.server import create_server

    logging.getLogger("waitress").setLevel(logging.ERROR)
    channels: dict[int, Any] = {}
    # A manager may hold more descriptors than select() can name.
    server: Any = create_server(application, channels, sockets=[listener], asyncore_use_poll=True)

    def stop() -> None:
        server.task_dispatcher.shutdown(timeout=1)
        server.trigger.pull_trigger(lambda: wasyncore.close_all(channels))

    return server.run, stop


def _standard_server(application: _Application, listener: socket.socket) -> _Controls:
    """`--http` has never needed the extra, so it must work without."""
    from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

    class Server(socketserver.ThreadingMixIn, WSGIServer):
        daemon_threads = True
        server_name, server_port = listener.getsockname()

        def handle_error(self, request: Any, client_address: Any) -> None:
            """A browser has hung up."""

    class Handler(WSGIRequestHandler):
        timeout = 30

        def log_message(self, format: str, *args: Any) -> None:
            """Requests hold the token, and would clutter the manager's output."""

    server = Server(listener.getsockname(), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    server.setup_environ()
    server.set_app(application)
    return server.serve_forever, server.shutdown
