"""Keeps the page supplied with snapshots: from a manager's knowledge, or by looking for itself."""

import contextlib
import math
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sisyphus import global_constants as s
from sisyphus.engine import process_engine
from sisyphus.graph import SISGraph, graph_for
from sisyphus.job import Job
from sisyphus.manager import Manager
from sisyphus.manager.driver import Driver
from sisyphus.manager.events import Status
from sisyphus.manager.scheduler import JobState
from sisyphus.ui.terminal.live import completed_fraction_of
from sisyphus.ui.terminal.reporter import job_info
from sisyphus.ui.web.server import serving
from sisyphus.ui.web.site import Site
from sisyphus.ui.web.snapshot import NOT_NEEDED, Seen, Snapshot
from sisyphus.views.overview import Overview

_SHORTEST_LIFE_S = 1
_DUTY = 10  # taking snapshots uses at most a tenth of the time
_PATIENCE_S = 0.5


def show_jobs_in_webserver(port: int, jobs: Any) -> None:
    """Serves pages about these jobs until Ctrl-C. Port 0 takes any free one."""
    serve_graph(port, graph_for(jobs))


def serve_graph(port: int, graph: SISGraph, configs: Sequence[str] = ()) -> None:
    """Until Ctrl-C. It looks in this thread, because that runs the jobs' hooks, and only while someone watches."""
    watcher = _Watcher(graph)
    with _announced(Site(watcher.snapshot, configs), port), contextlib.suppress(KeyboardInterrupt):
        watcher.run()


def serve_manager(port: int, manager: Manager, configs: Sequence[str]) -> contextlib.AbstractContextManager[None]:
    """Shows what the manager already knows, and so asks no engine."""
    return _announced(Site(_ManagersKnowledge(manager._driver).snapshot, configs), port)


@contextlib.contextmanager
def _announced(site: Site, port: int) -> Iterator[None]:
    with serving(site.answer, port) as address:
        print(f"The jobs are shown at {address}", file=sys.stderr, flush=True)
        yield


def _expiry(began: float) -> float:
    now = time.monotonic()
    return now + max(_SHORTEST_LIFE_S, _DUTY * (now - began))


def _seen(state: str, broken: str, ids: Mapping[int, Status]) -> Seen:
    reasons = (status.why for status in ids.values() if status.state == state and status.why)
    return Seen(state, broken or next(reasons, ""), ids=ids)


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
            found = self._look([node.job for node in self._latest.nodes.values()])
            with self._news:
                self._latest, self._expires_at = found
                self._wanted.clear()
                self._news.notify_all()

    def _look(self, seen_before: list[Job]) -> tuple[Snapshot, float]:
        began, engine = time.monotonic(), process_engine()
        engine.reset_cache()
        for job in seen_before:
            job._sis_is_finished = False  # it may have been cleared or reopened since
        overview = Overview(self._graph, engine)
        return Snapshot({job: _look_at(overview, job) for job in overview.jobs}, overview.targets), _expiry(began)


def _look_at(overview: Overview, job: Job) -> Seen:
    if not (overview.is_finished(job) or overview.is_needed(job) or overview.is_closed(job)):
        return Seen(NOT_NEEDED)
    status = overview.status(job)
    seen = _seen(status.state, status.broken, status.ids)._replace(task=status.task)
    if status.ids_in(s.STATE_RUNNING):
        return seen._replace(info=job_info(job), fraction=completed_fraction_of(job))
    return seen


class _ManagersKnowledge:
    """Read while the manager's thread changes it, so each container is copied in one step."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._lock = threading.Lock()
        self._latest, self._expires_at = Snapshot({}, []), -math.inf
        self._ancestors: dict[Job, Seen] = {}  # finished, and behind finished jobs: the manager never looks there

    def snapshot(self) -> Snapshot:
        with self._lock:
            if (began := time.monotonic()) > self._expires_at:
                states = {self._driver.job(job_id): one for job_id, one in self._driver.scheduler.jobs.copy().items()}
                known = self._ancestors | {job: _known_of(job, one) for job, one in states.items()}
                self._latest = Snapshot(known, self._driver.targets.copy())
                nodes = self._latest.nodes.values()
                self._ancestors = {node.job: node.seen for node in nodes if node.state == s.STATE_FINISHED}
                self._expires_at = _expiry(began)
            return self._latest


def _known_of(job: Job, known: JobState) -> Seen:
    steps, tasks = known.steps, job._sis_task_cache or []
    seen = _seen(known.state or s.STATE_WAITING, known.broken, {} if steps is None else steps.statuses.copy())
    return seen if steps is None else seen._replace(task=next(iter(tasks[steps.current :]), None))
