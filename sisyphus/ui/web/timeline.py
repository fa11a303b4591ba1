"""When the most recently active jobs waited and ran."""

import contextlib
import functools
import math
import os
import time
from collections.abc import Iterator

from sisyphus import global_constants as s
from sisyphus.attempts.policy import WITH_ENGINE
from sisyphus.store.job_folder import folder_of
from sisyphus.store.job_records import JobRecords
from sisyphus.ui.web import frame as f
from sisyphus.ui.web.html import Html, tag
from sisyphus.ui.web.job_view import outcome, restart_text
from sisyphus.views.attempts import AttemptRow, attempts
from sisyphus.views.query import select
from sisyphus.views.snapshot import Entry
from sisyphus.views.states import passing_over_denial
from sisyphus.views.status import shortage

_LANES = 50
_MOST_SPANS = 300
_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_WINDOWS = {None: "all", str(7 * 24): "7 days", "24": "24 hours", "1": "1 hour"}
_TICKS_S = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, _HOUR, 3 * _HOUR, 6 * _HOUR, 12 * _HOUR, _DAY, 2 * _DAY, 7 * _DAY)
_MOST_TICKS = 9
_LEGEND = {
    "queued": "queued",
    "running": "running",
    "finished": "succeeded",
    "held": "interrupted",
    "paused": "paused",
    "failed": "failed",
}


def render(page: f.Page) -> Html:
    now, hours = time.time(), page.number("hours", 0)
    since = now - hours * _HOUR if hours else 0
    changed = {entry: _changed_at(entry) for entry in select(page.snapshot, page.filters)}
    active = [entry for entry, at in changed.items() if at > since or entry.state in WITH_ENGINE]
    shown, pager = page.paged(sorted(active, key=lambda entry: -changed[entry]), _LANES)
    runs = {
        entry: [run for run in _runs(entry, changed[entry]) if _begin(run) and _end(entry, run) > since]
        for entry in shown
    }
    lanes = sorted(((entry, own) for entry, own in runs.items() if own), key=lambda lane: _begin(lane[1][0]))
    legend = (tag(f"span.key.tone-{tone}", name) for tone, name in _LEGEND.items())
    windows = tag("span.buttons", page.tabs("hours", _WINDOWS.items(), page.query.get("hours")))
    toolbar = tag("div.toolbar", legend, page.active_filters(), windows)
    chart = (
        _chart(page, lanes, since) if lanes else f.nothing("None of these jobs has a recorded attempt in this time.")
    )
    return page.document("Timeline", tag("section.card", toolbar, chart, pager))


def _changed_at(entry: Entry) -> float:
    """One look at the folder ranks the jobs, so that only the shown ones have their records read."""
    if entry.state == s.STATE_RUNNING:
        return math.inf
    with contextlib.suppress(OSError):
        return 0 if entry.state == s.STATE_WAITING else os.stat(folder_of(entry.job).path).st_mtime
    return 0


def _runs(entry: Entry, changed_at: float) -> list[AttemptRow]:
    folder = folder_of(entry.job).path
    with passing_over_denial(entry.id):
        return _past_runs(folder, changed_at) if entry.state == s.STATE_FINISHED else attempts(JobRecords(folder))
    return []


@functools.lru_cache(maxsize=4 * _LANES)
def _past_runs(folder: str, changed_at: float) -> list[AttemptRow]:
    return attempts(JobRecords(folder))


def _begin(run: AttemptRow) -> float:
    return run.submitted or run.started or 0


def _end(entry: Entry, run: AttemptRow) -> float:
    if run.ended is None and entry.state in WITH_ENGINE:
        return time.time()
    return run.ended or (run.started or _begin(run)) + run.hours * _HOUR


def _chart(page: f.Page, lanes: list[tuple[Entry, list[AttemptRow]]], since: float) -> Html:
    first = max(since, min(_begin(run) for _, runs in lanes for run in runs))
    last = max(first + 1, *(_end(entry, run) for entry, runs in lanes for run in runs))
    wanted = (last - first) / _MOST_TICKS
    tick = next((tick for tick in _TICKS_S if tick >= wanted), math.ceil(wanted / _DAY) * _DAY)
    first_tick = -(first + time.localtime(first).tm_gmtoff) % tick
    length = last - first

    def span(kind: str, begin: float, end: float, title: str, style: str = "") -> Html | None:
        left, width = (max(begin, first) - first) / length, (end - max(begin, first)) / length
        return tag(kind, style=f"left:{left:.2%};width:{width:.2%}{style}", title=title) if width >= 0 else None

    def spans(entry: Entry, runs: list[AttemptRow]) -> Iterator[Html | None]:
        for run in runs[-_MOST_SPANS:]:
            name, end, (word, tone) = f"{run.task}.{run.task_id} #{run.number}", _end(entry, run), outcome(run)
            if run.submitted:
                left_at = run.started or end
                title = f"{name} queued for {f.duration(left_at - run.submitted)}"
                yield span("i.wait.tone-queued", run.submitted, left_at, title)
            if run.started:
                title = f"{name} {word}: {f.duration(end - run.started)} from {f.moment(run.started)} on {run.host}"
                yield span(f"i.tone-{tone}", run.started, end, f"{title}\n{run.detail or ''}".strip())
            for size in run.sizes:
                if run.full_size and (short := shortage(size.nodes, run.full_size)):
                    title = f"{name} on {short}: {f.duration(size.hours * _HOUR)} from {f.moment(size.time)}"
                    until = end if size is run.sizes[-1] else size.time + size.hours * _HOUR
                    yield span("i.short", size.time, until, title, f";--missing:{1 - size.nodes / run.full_size:.0%}")
            for restart in run.restarts:
                mark = "i.restart.tone-waiting" if restart.resizing else "i.restart.tone-failed"
                yield span(mark, restart.time, restart.time, f"{name} {restart_text(restart)}")

    form = "%H:%M:%S" if tick < _MINUTE else "%H:%M" if tick < 3 * _HOUR else "%a %H:%M" if tick < _DAY else "%b %d"
    labels = (
        tag("span", time.strftime(form, time.localtime(first + offset)), style=f"left:{offset / length:.2%}")
        for offset in (first_tick + n * tick for n in range(math.floor((length - first_tick) / tick) + 1))
    )
    axis = tag("div.lane.axis", f.dim(time.strftime("%b %d, %Y", time.localtime(first))), tag("div.track", labels))
    rows = (tag("div.lane", page.link(entry), tag("div.track", spans(entry, runs))) for entry, runs in lanes)
    return tag("div.timeline", axis, rows)
