"""Where the page gets its snapshots, and what it must say about them so that old news does not look live."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from sisyphus import global_constants as s
from sisyphus import global_settings as gs
from sisyphus.attempts.policy import TO_SUBMIT
from sisyphus.base.notices import some
from sisyphus.engine import process_engine
from sisyphus.graph import SISGraph
from sisyphus.index.dependencies import Findings, changes
from sisyphus.index.index_file import Index
from sisyphus.index.restoring import restore
from sisyphus.job import Job
from sisyphus.manager.driver import Driver
from sisyphus.store.hints import has_manager
from sisyphus.ui.text import sis_command
from sisyphus.ui.web import frame as f
from sisyphus.ui.web.html import Content, Html, tag
from sisyphus.views.outline import NeedsConfig
from sisyphus.views.snapshot import Overview, RestoredOverview, Snapshot, snapshot_of

_SHORTEST_LIFE_S = 1
_DUTY = 10  # taking snapshots uses at most a tenth of the time
_PATIENCE_S = 0.5
_LATE_S = 30
_RETRY_S = 10  # a broken config may be mended in a file that was never loaded


def _expiry(began: float, shortest_s: float = _SHORTEST_LIFE_S) -> float:
    now = time.monotonic()
    return now + max(shortest_s, _DUTY * (now - began))


def _notice(tone: str, *content: Content) -> Html:
    return tag(f"div.notice.tone-{tone}", content)


def _have_changed(files: Iterable[str]) -> str:
    names = sorted(file.removeprefix(f"{gs.BASE_DIR}/") for file in files)
    return f"{some(names)} {'has' if len(names) == 1 else 'have'} changed"


class Watcher:
    """Looks at the files and the engine in the thread that calls `run`, because that runs the jobs' hooks."""

    def __init__(self, graph: SISGraph, configs: Sequence[str] | None = None, files: Findings = ()) -> None:
        """Without `configs`, the graph does not come from any. `files` are those that they have read."""
        self._graph = graph
        self._configs = configs
        self._files = files
        self._tried: object = {}  # the edited files' versions at the last attempt to load them
        self._retry_at = math.inf
        self._about_config: list[Html] = []
        self._wanted = threading.Event()
        self._fresh = threading.Condition()
        self._latest, self._expires_at = self._look([])

    def news(self) -> f.News:
        """Rather old ones than a page that hangs with the filesystem or the scheduler."""
        with self._fresh:
            if time.monotonic() > self._expires_at:
                self._wanted.set()
                self._fresh.wait(_PATIENCE_S)
            news = self._latest._replace(notices=[*self._about_config, *self._latest.notices])
            if time.monotonic() < self._expires_at + _LATE_S:
                return news
        late = _notice("queued", f"These states are from {f.moment(news.time)}. Newer ones are being read.")
        return news._replace(notices=[late, *news.notices], pulse="delayed")

    def run(self, reload: Callable[[], str] | None = None) -> None:
        """`reload` returns only if it fails, and says why."""
        while self._wanted.wait():
            if reload is not None:
                self._reload_if_edited(reload)
            found = self._look(self._latest.snapshot.jobs)
            with self._fresh:
                self._latest, self._expires_at = found
                self._wanted.clear()
                self._fresh.notify_all()

    def note_broken_config(self, why: str) -> None:
        self._retry_at = time.monotonic() + _RETRY_S
        text = (
            "The config cannot be loaded now, so these jobs may be out of date. It is loaded again once it is mended."
        )
        self._about_config = [_notice("failed", text, tag("pre", why))]

    def _reload_if_edited(self, reload: Callable[[], str]) -> None:
        edited, began = dict(changes(self._files)), time.monotonic()
        if edited == self._tried and began < self._retry_at:
            return
        if edited and edited != self._tried:
            self._about_config = [_notice("queued", f"{_have_changed(edited)}. The config is being loaded again.")]
        self._tried = edited
        self.note_broken_config(reload())
        self._retry_at = _expiry(began, _RETRY_S)

    def _look(self, seen_before: list[Job]) -> tuple[f.News, float]:
        began, now, engine = time.monotonic(), time.time(), process_engine()
        engine.reset_cache()
        for job in seen_before:
            job._sis_is_finished = False  # it may have been cleared or reopened since
        news = f.News(Overview(self._graph, engine).completed(), time=now)
        return news._replace(notices=list(_about_manager(news, self._configs))), _expiry(began)


def news_from_index(index: Index, configs: Sequence[str]) -> f.News | None:
    """None if the states need the config."""
    try:
        news = f.News(RestoredOverview(*restore(index), process_engine()).completed(), time=time.time())
        return news._replace(notices=list(_about_manager(news, configs)))
    except NeedsConfig:
        return None


def _about_manager(news: f.News, configs: Sequence[str] | None) -> Iterator[Html]:
    unstarted = (one for one in news.snapshot.entries.values() if one.state in (*TO_SUBMIT, s.STATE_WAITING))
    is_needed = any(not news.blocking.culprit(entry.job).needs_user for entry in unstarted)
    if is_needed and configs is not None and not has_manager():
        command = tag("code", sis_command("manager", "-r", configs=configs))
        yield _notice("queued", "No manager is running, so no further job starts. To go on: ", command)


class ManagersKnowledge:
    """What the manager already knows. It asks no engine."""

    def __init__(self, driver: Driver, configs: Sequence[str], files: Findings) -> None:
        self._driver = driver
        self._configs = configs
        self._files = files
        self._lock = threading.Lock()
        self._latest, self._expires_at = f.News(Snapshot([], {})), -math.inf
        self._has_ended = False

    def news(self) -> f.News:
        with self._lock:
            if (began := time.monotonic()) > self._expires_at:
                snapshot, cleared = snapshot_of(self._driver)
                notices = list(self._notices([entry.name for entry in cleared]))
                self._latest = f.News(snapshot, notices, "ended" if self._has_ended else "live", time.time())
                self._expires_at = _expiry(began)
            return self._latest

    def end(self) -> None:
        with self._lock:
            self._has_ended, self._expires_at = True, -math.inf

    def _notices(self, cleared: list[str]) -> Iterator[Html]:
        if self._has_ended:
            text = f"The manager has ended. This is how things stood at {f.moment(time.time())}. To look further: "
            yield _notice("held", text, tag("code", sis_command("web", configs=self._configs)))
            return
        if edited := dict(changes(self._files)):
            yield _notice("queued", f"{_have_changed(edited)} since this manager started. Restart it to apply that.")
        if cleared:
            text = f"This manager takes {some(cleared)} for finished, which is no longer so. Restart it to catch up."
            yield _notice("queued", text)
