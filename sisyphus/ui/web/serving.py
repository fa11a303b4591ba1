"""Leads each address to its view, and keeps the views supplied with snapshots. No address becomes a file name."""

import contextlib
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from http import HTTPStatus
from importlib import resources
from typing import Any

from sisyphus.engine import process_engine
from sisyphus.graph import SISGraph, graph_for
from sisyphus.job import Job
from sisyphus.manager.driver import Driver
from sisyphus.ui.web import frame as f
from sisyphus.ui.web import graph_view, job_view, overview, timeline
from sisyphus.ui.web.html import tag
from sisyphus.ui.web.server import HttpRequest, Response, serving
from sisyphus.views.snapshot import Overview, Snapshot, snapshot_of

_VIEWS = {
    f.OVERVIEW: overview.render,
    f.JOBS: overview.render_list,
    f.GRAPH: graph_view.render,
    f.GRAPH.rstrip("/"): graph_view.render,
    f.TIMELINE: timeline.render,
}
_STATIC = {"page.css": "text/css", "page.js": "text/javascript", "icon.svg": "image/svg+xml"}
_SHORTEST_LIFE_S = 1
_DUTY = 10  # taking snapshots uses at most a tenth of the time
_PATIENCE_S = 0.5


class Routes:
    def __init__(self, snapshot: Callable[[], Snapshot], configs: Sequence[str]) -> None:
        self._snapshot = snapshot
        self._configs = configs
        folder = resources.files("sisyphus.ui.web") / "static"
        self._static = {
            f"/static/{name}": Response((folder / name).read_text("utf-8"), kind=kind) for name, kind in _STATIC.items()
        }

    def answer(self, request: HttpRequest) -> Response:
        if request.path in self._static:
            return self._static[request.path]
        page = f.Page(request, self._snapshot(), self._configs)
        if request.path in _VIEWS:
            return Response(_VIEWS[request.path](page))
        if request.path.startswith(f.JOB) and (entry := page.snapshot.entries.get(request.path.removeprefix(f.JOB))):
            return Response(job_view.render(page, entry))
        missing = page.document("Not found", tag("h1", "Not found"), f.dim("This graph has no such job or page."))
        return Response(missing, HTTPStatus.NOT_FOUND)


def show_jobs_in_webserver(port: int, jobs: Any) -> None:
    """Serves pages about these jobs until Ctrl-C. Port 0 takes any free one."""
    serve_graph(port, graph_for(jobs))


def serve_graph(port: int, graph: SISGraph, configs: Sequence[str] = ()) -> None:
    """Until Ctrl-C. It looks in this thread, because that runs the jobs' hooks, and only while someone watches."""
    watcher = _Watcher(graph)
    with _announced(Routes(watcher.snapshot, configs), port), contextlib.suppress(KeyboardInterrupt):
        watcher.run()


def serve_manager(port: int, driver: Driver, configs: Sequence[str]) -> contextlib.AbstractContextManager[None]:
    """Shows what the manager already knows, and so asks no engine."""
    return _announced(Routes(_ManagersKnowledge(driver).snapshot, configs), port)


@contextlib.contextmanager
def _announced(site: Routes, port: int) -> Iterator[None]:
    with serving(site.answer, port) as address:
        print(f"The jobs are shown at {address}", file=sys.stderr, flush=True)
        yield


def _expiry(began: float) -> float:
    now = time.monotonic()
    return now + max(_SHORTEST_LIFE_S, _DUTY * (now - began))


class _Watcher:
    def __init__(self, graph: SISGraph) -> None:
        self._graph = graph
        self._wanted = threading.Event()
        self._news = threading.Condition()
        self._latest, self._expires_at = self._look([])

    def snapshot(self) -> Snapshot:
        """Rather an old one than a page that hangs with the filesystem or the scheduler."""
        with self._news:
            if time.monotonic() > self._expires_at:
                self._wanted.set()
                self._news.wait(_PATIENCE_S)
            return self._latest

    def run(self) -> None:
        while self._wanted.wait():
            found = self._look(self._latest.jobs)
            with self._news:
                self._latest, self._expires_at = found
                self._wanted.clear()
                self._news.notify_all()

    def _look(self, seen_before: list[Job]) -> tuple[Snapshot, float]:
        began, engine = time.monotonic(), process_engine()
        engine.reset_cache()
        for job in seen_before:
            job._sis_is_finished = False  # it may have been cleared or reopened since
        return Overview(self._graph, engine).completed(), _expiry(began)


class _ManagersKnowledge:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._lock = threading.Lock()
        self._latest, self._expires_at = Snapshot([], {}), -math.inf

    def snapshot(self) -> Snapshot:
        with self._lock:
            if (began := time.monotonic()) > self._expires_at:
                self._latest = snapshot_of(self._driver, self._latest)
                self._expires_at = _expiry(began)
            return self._latest
