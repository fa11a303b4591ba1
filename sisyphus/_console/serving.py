"""Serves the pages: on loopback only, and only to who knows the token, because login nodes are shared."""

import contextlib
import logging
import secrets
import socketserver
import sys
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qs, unquote

from sisyphus import global_constants as s
from sisyphus import global_settings as gs
from sisyphus._console._pages import Pages, States
from sisyphus._console._parameters import one_or_many
from sisyphus._errors import UserError, describe_exception
from sisyphus.job import Job
from sisyphus.manager import Manager
from sisyphus.views._states import job_state

_LOOPBACK = "127.0.0.1"
_HEADERS = {
    "Content-Type": "text/html; charset=utf-8",
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def show_jobs_in_webserver(port: int, jobs: Any) -> None:
    """Serves pages about these jobs until Ctrl-C. Port 0 takes any free one."""

    def look() -> States:
        return {job: job_state(job, None) for job in one_or_many(jobs)}

    states = look()
    server = _start(port, lambda: states)
    with server, contextlib.suppress(KeyboardInterrupt):
        try:
            while True:
                time.sleep(max(gs.WAIT_PERIOD_BETWEEN_CHECKS, 1))
                states = look()  # in this thread, because it runs the jobs' hooks
        finally:
            server.shutdown()


def serve_manager(port: int, manager: Manager) -> None:
    """Shows what the manager already knows, for as long as the process lives."""
    driver = manager._driver

    def states() -> dict[Job, str]:
        return {
            driver.job(job_id): one.state or s.STATE_WAITING for job_id, one in driver.scheduler.jobs.copy().items()
        }

    _start(port, states)


def _start(port: int, states: Callable[[], States]) -> "_Server":
    try:
        server = _Server(port, states)
    except (OSError, OverflowError) as error:
        raise UserError(f"Port {port} cannot be used: {error}. Name another, or 0 for any free one.") from None
    threading.Thread(target=server.serve_forever, name="pages", daemon=True).start()
    url = f"http://{_LOOPBACK}:{server.server_address[1]}/?token={server.token}"
    print(f"The jobs are shown at {url}", file=sys.stderr, flush=True)
    return server


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, port: int, states: Callable[[], States]) -> None:
        super().__init__((_LOOPBACK, port), _Handler)
        self.token = secrets.token_urlsafe(24)  # in each link: a cookie would also go to other users' ports
        self.pages = Pages(states, self.token)

    def handle_error(self, request: Any, client_address: Any) -> None:
        error = sys.exc_info()[1]
        if error is not None and not isinstance(error, ConnectionError):
            logging.warning("A page could not be made:\n%s", describe_exception(error))


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 30

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        token = parse_qs(query).get("token", [""])[0]
        if not secrets.compare_digest(token.encode(), self.server.token.encode()):
            self._answer(HTTPStatus.FORBIDDEN, "")
        elif (page := self.server.pages.render(unquote(path))) is None:
            self._answer(HTTPStatus.NOT_FOUND, "There is no such page.")
        else:
            self._answer(HTTPStatus.OK, page)

    def _answer(self, status: HTTPStatus, text: str) -> None:
        body = text.encode(errors="replace")
        self.send_response_only(status)
        for name, value in (_HEADERS | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Requests hold the token, and would clutter the manager's output."""
