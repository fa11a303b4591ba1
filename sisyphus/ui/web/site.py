"""Leads each address to its view. No part of an address ever becomes a file's name."""

from collections.abc import Callable, Sequence
from http import HTTPStatus
from importlib import resources

from sisyphus.ui.web import frame as f
from sisyphus.ui.web import graph_view, job_view, overview, timeline
from sisyphus.ui.web.html import tag
from sisyphus.ui.web.server import Request, Response
from sisyphus.views.snapshot import Snapshot

_VIEWS = {
    f.OVERVIEW: overview.render,
    f.JOBS: overview.render_list,
    f.GRAPH: graph_view.render,
    f.GRAPH.rstrip("/"): graph_view.render,
    f.TIMELINE: timeline.render,
}
_STATIC = {"page.css": "text/css", "page.js": "text/javascript", "icon.svg": "image/svg+xml"}


class Site:
    def __init__(self, snapshot: Callable[[], Snapshot], configs: Sequence[str]) -> None:
        self._snapshot = snapshot
        self._configs = configs
        folder = resources.files("sisyphus.ui.web") / "static"
        self._static = {
            f"/static/{name}": Response((folder / name).read_text("utf-8"), kind=kind) for name, kind in _STATIC.items()
        }

    def answer(self, request: Request) -> Response:
        if request.path in self._static:
            return self._static[request.path]
        page = f.Page(request, self._snapshot(), self._configs)
        if request.path in _VIEWS:
            return Response(_VIEWS[request.path](page))
        if request.path.startswith(f.JOB) and (entry := page.snapshot.entries.get(request.path.removeprefix(f.JOB))):
            return Response(job_view.render(page, entry))
        missing = page.document("Not found", tag("h1", "Not found"), f.dim("This graph has no such job or page."))
        return Response(missing, HTTPStatus.NOT_FOUND)
