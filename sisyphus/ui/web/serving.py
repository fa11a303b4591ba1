"""Leads each address to its view, for as long as its command runs. No address becomes a file name."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from http import HTTPStatus
from importlib import resources
from typing import Any

from sisyphus.base.errors import describe_exception
from sisyphus.graph import graph, graph_for
from sisyphus.index.dependencies import Findings
from sisyphus.index.index_file import Index
from sisyphus.index.recorder import Recorder
from sisyphus.manager.driver import Driver
from sisyphus.ui.web import charts, compare, graph_view, job_view, overview, reloading, timeline
from sisyphus.ui.web import frame as f
from sisyphus.ui.web.html import tag
from sisyphus.ui.web.server import Door, HttpRequest, Response, serving
from sisyphus.ui.web.sources import ManagersKnowledge, Watcher, news_from_index
from sisyphus.views.outline import NeedsConfig

_VIEWS = {
    f.OVERVIEW: overview.render,
    f.JOBS: overview.render_list,
    f.GRAPH: graph_view.render,
    f.GRAPH.rstrip("/"): graph_view.render,
    f.TIMELINE: timeline.render,
    f.COMPARE: compare.render,
}
_STATIC = {"page.css": "text/css", "page.js": "text/javascript", "icon.svg": "image/svg+xml"}
_STATIC |= {"charts.css": "text/css", "charts.js": "text/javascript"}
_TAB_IS_GONE_S = 2.5  # page.js asks for the pulse each second
_LONGEST_FAREWELL_S = 15


class Routes:
    def __init__(self, news: Callable[[], f.News], configs: Sequence[str]) -> None:
        self._news = news
        self._is_ending = False
        self._watched_at = -math.inf
        self._configs = configs
        folder = resources.files("sisyphus.ui.web") / "static"
        self._static = {
            f"/static/{name}": Response((folder / name).read_text("utf-8"), kind=kind) for name, kind in _STATIC.items()
        }

    def answer(self, request: HttpRequest) -> Response:
        if request.path in self._static:
            return self._static[request.path]
        if request.path == charts.LIBRARY and (script := charts.library()):
            return Response(script, kind="text/javascript", caching="private, max-age=86400")  # it has 5 MB
        if request.path == f.PULSE:
            self._watched_at = time.monotonic()
            return Response("ending" if self._is_ending else "", kind="text/plain")
        page = f.Page(request, self._news(), self._configs)
        if request.path in _VIEWS:
            return Response(_VIEWS[request.path](page))
        if request.path.startswith(f.JOB) and (entry := page.snapshot.entries.get(request.path.removeprefix(f.JOB))):
            return Response(job_view.render(page, entry))
        if request.path.startswith(charts.CURVES):
            return Response(charts.curves_json(page), kind="application/json")
        missing = page.document("Not found", tag("h1", "Not found"), f.dim("This graph has no such job or page."))
        return Response(missing, HTTPStatus.NOT_FOUND)

    def see_off(self) -> None:
        """Waits for the open tabs to fetch the last news. Each asks for the pulse until it has them."""
        self._is_ending, deadline = True, time.monotonic() + _LONGEST_FAREWELL_S
        while (left_s := min(self._watched_at + _TAB_IS_GONE_S, deadline) - time.monotonic()) > 0:
            time.sleep(left_s)


def show_jobs_in_webserver(port: int, jobs: Any) -> None:
    """Serves pages about these jobs until Ctrl-C. Port 0 takes any free one."""
    watcher = Watcher(graph_for(jobs))
    with serving(Routes(watcher.news, ()).answer, _announced(port)), contextlib.suppress(KeyboardInterrupt):
        watcher.run()


def serve_configs(port: int, load: Callable[[], Recorder], configs: Sequence[str], index: Index | None) -> None:
    """Until Ctrl-C. It looks only while someone watches, and starts afresh when the configs are edited.

    While the configs load, it shows what it can from the `index`.
    """
    if reloading.is_trial():
        load()
        return
    door = reloading.inherited_door()
    is_restart = door is not None

    def loaded() -> Watcher:
        try:
            return Watcher(graph, configs, load().users_files())
        except (Exception, SystemExit) as error:
            if not is_restart:
                raise
            watcher = Watcher(graph_for([]), configs)  # it was edited once more since its trial
            watcher.note_broken_config(describe_exception(error))
            return watcher

    early = None if index is None else news_from_index(index, configs)
    watcher: Future[Watcher] = Future()
    if early is None:
        watcher.set_result(loaded())
    routes = Routes(lambda: early if early and not watcher.done() else watcher.result().news(), configs)

    def answer(request: HttpRequest) -> Response:
        try:
            return routes.answer(request)
        except NeedsConfig:
            watcher.result()
            return routes.answer(request)

    door = door or _announced(port)
    with serving(answer, door), contextlib.suppress(KeyboardInterrupt):
        if not watcher.done():
            try:
                watcher.set_result(loaded())
            finally:
                watcher.cancel()  # or requests would wait for a load that has failed
        watcher.result().run(lambda: reloading.start_afresh(door))


@contextlib.contextmanager
def serve_manager(port: int, driver: Driver, configs: Sequence[str], files: Findings) -> Iterator[None]:
    knowledge = ManagersKnowledge(driver, configs, files)
    routes = Routes(knowledge.news, configs)
    with serving(routes.answer, _announced(port)):
        try:
            yield
        finally:
            knowledge.end()
            routes.see_off()


def _announced(port: int) -> Door:
    door = Door.open(port)
    print(f"The jobs are shown at {door.address}", file=sys.stderr, flush=True)
    return door
