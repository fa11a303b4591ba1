"""The manager's live view on a terminal, with a line for each task that is running or queued."""

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from sisyphus import global_constants as s
from sisyphus.base.errors import UserError
from sisyphus.base.notices import printable
from sisyphus.job import Job
from sisyphus.manager.driver import Driver
from sisyphus.manager.scheduler import FAILED, Steps
from sisyphus.model.job_progress import completed_fraction_of, job_info
from sisyphus.store import metrics_file
from sisyphus.store.job_folder import folder_of
from sisyphus.store.task_files import Attempt, TaskFiles
from sisyphus.task import Task, files_of, job_of
from sisyphus.ui.text import can_redraw
from sisyphus.views.status import elastic_roster, shortage

_MOST_METRICS = 4
_REDRAW_S = 0.25
_READING_DUTY = 100  # reading progress takes at most this fraction's inverse of the time
_GAP = "  "
_SHORTEST_TEXT = 6
STATE_STYLES = {  # in the order shown
    s.STATE_RUNNING: "cyan",
    s.STATE_QUEUE: "yellow",
    s.STATE_RUNNABLE: "",
    s.STATE_WAITING: "dim",
    s.STATE_HOLD: "magenta",
    s.STATE_PAUSED: "blue",
    s.STATE_FINISHED: "green",
    **dict.fromkeys((*FAILED, s.STATE_QUEUE_ERROR, s.STATE_INACCESSIBLE, s.STATE_INPUT_MISSING), "red"),
}


class Activity(NamedTuple):
    job: str
    task: str  # empty if it is the job's only one
    text: str
    running: bool
    fraction: float | None = None
    started_at: float | None = None


def activity_of(task: Task, steps: Steps) -> Activity:
    job = job_of(task)
    name = _one_line(job.get_one_alias() or job.get_vis_name() or job._sis_id().rpartition("/")[2])
    step = task.name() if len(steps.id_counts) > 1 else ""
    running = next((n for n, status in steps.statuses.items() if status.state == s.STATE_RUNNING), None)
    if running is None:
        why = next((one.why for one in steps.statuses.values() if one.state == s.STATE_QUEUE and one.why), "")
        return Activity(name, step, _one_line(why), running=False)

    files = files_of(task, running)
    attempt = next(reversed(files.attempts()), None)
    progress = None if attempt is None else files.progress(attempt.number)
    done, n_ids = steps.counts[s.STATE_FINISHED], len(steps.statuses)
    if n_ids > 1:
        fraction: float | None = done / n_ids
        text = f"{done}/{n_ids} done, {steps.counts[s.STATE_RUNNING]} running"
    elif progress is not None and progress.total:
        fraction, text = progress.step / progress.total, f"step {progress.step:.10g}/{progress.total:.10g}"
    else:
        fraction, text = completed_fraction_of(job), "" if progress is None else f"step {progress.step:.10g}"
    mishaps = () if attempt is None else _mishaps(files, attempt)
    return Activity(
        name,
        step,
        _one_line(", ".join(filter(None, (text, _latest_metrics(job), job_info(job), *mishaps)))),
        running=True,
        fraction=None if fraction is None else min(1, max(0, fraction)),
        started_at=None if attempt is None or attempt.claim is None else attempt.claim.time,
    )


def _mishaps(files: TaskFiles, attempt: Attempt) -> tuple[str | None, str | None]:
    faults = sum(not restart.outcome.resizing for restart in attempt.restarts)
    roster = elastic_roster(files, attempt)
    short = shortage(len(roster.ids), max(attempt.claim.sizes)) if roster and attempt.claim else None
    return short, f"restart {faults}" if faults else None


def _latest_metrics(job: Job) -> str:
    with contextlib.suppress(OSError, UserError):
        points = metrics_file.latest(metrics_file.file_of(folder_of(job).path))
        return ", ".join(f"{name} {point.value:.4g}" for name, point in list(points.items())[:_MOST_METRICS])
    return ""


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())


class LiveView:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._terminal = sys.stderr
        self._console = Console(stderr=True, soft_wrap=True)  # log lines keep their paths in one piece, for copying
        self._live = Live(
            console=self._console, auto_refresh=False, transient=True, redirect_stdout=sys.stdout.isatty()
        )
        self._redraw_at = self._read_at = 0.0
        self._activities: dict[tuple[str, int, bool], Activity] = {}

    @property
    def is_shown(self) -> bool:
        return self._live.is_started

    def turn(self, now: float) -> float:
        """A manager may be sent to the background, or lose its terminal, and has to work on."""
        if now >= self._redraw_at:
            self._redraw_at = now + _REDRAW_S
            if can_redraw(self._terminal):
                self._draw(now)
            else:
                self.close()
        return self._redraw_at

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._live.stop()

    def _draw(self, now: float) -> None:
        with contextlib.suppress(OSError):
            if not self.is_shown:
                self._live.start()
                self._console.show_cursor()  # or Ctrl-Z and SIGKILL would leave the shell without one
            self._live.update(self._render(now), refresh=True)

    def _render(self, now: float) -> RenderableType:
        width, height = self._console.size
        active = self._active_jobs()
        shown = self._read(active[: max(height // 2 - 3, 1)], now)
        more = [Text(f"and {len(active) - len(shown)} more", "dim")] if len(active) > len(shown) else []
        return Group(Text(), *rows(shown, width, time.time()), *more, *count_lines(self._counts(active), width))

    def _active_jobs(self) -> list[tuple[str, Steps]]:
        jobs = self._driver.scheduler.jobs
        active = [
            (job_id, steps)
            for job_id, step in self._driver.tasks.in_flight.values()
            if (steps := jobs[job_id].steps) and steps.current == step and steps.active
        ]
        return sorted(active, key=lambda one: not one[1].counts[s.STATE_RUNNING])

    def _read(self, jobs: list[tuple[str, Steps]], now: float) -> list[Activity]:
        known, began = self._activities if now < self._read_at else {}, time.monotonic()
        self._activities = {}
        for job_id, steps in jobs:
            key = job_id, steps.current, bool(steps.counts[s.STATE_RUNNING])
            self._activities[key] = known.get(key) or activity_of(
                self._driver.agenda.task(job_id, steps.current), steps
            )
        if not known:
            self._read_at = now + _READING_DUTY * (time.monotonic() - began)
        return list(self._activities.values())

    def _counts(self, active: list[tuple[str, Steps]]) -> Counter[str]:
        """An array is in the state `queue` while any id is, but here it should agree with its row."""
        jobs = self._driver.scheduler.jobs
        begun = sum(jobs[job].state == s.STATE_QUEUE and steps.counts[s.STATE_RUNNING] > 0 for job, steps in active)
        missing = len(self._driver.needs.missing())
        changes = {s.STATE_RUNNING: begun, s.STATE_QUEUE: -begun, s.STATE_INPUT_MISSING: missing}
        return self._driver.scheduler.counts + Counter(changes)


def count_lines(counts: Counter[str], width: int) -> list[Text]:
    lines: list[Text] = []
    for state in dict.fromkeys([*STATE_STYLES, *counts]):
        if counts[state]:
            entry = Text.assemble((f"{counts[state]} {state}", STATE_STYLES.get(state, "")))
            if lines and len(lines[-1]) + len(_GAP) + len(entry) <= width:
                lines[-1] += Text(_GAP) + entry
            else:
                lines.append(entry)
    return lines


class _Widths(NamedTuple):
    """Of the columns. 0 leaves one out."""

    name: int
    bar: int
    percent: int
    clock: int
    text: int


def rows(activities: Sequence[Activity], width: int, now: float) -> list[Text]:
    widths = _share_out(activities, width, now)
    return [_row(activity, widths, now) for activity in activities]


def _share_out(activities: Sequence[Activity], width: int, now: float) -> _Widths:
    """A narrow terminal loses the bar first, then the text."""
    bar = percent = 0
    if any(one.fraction is not None for one in activities):
        bar, percent = 20 if width >= 120 else 10 if width >= 80 else 0, len("100%")
    clock = max((len(_clock(one, now)) for one in activities), default=0)
    rest = width - sum(one + len(_GAP) for one in (bar, percent, clock) if one)
    longest_name = max((_name(one).cell_len for one in activities), default=0)
    longest_text = max((Text(one.text).cell_len for one in activities), default=0)
    text = min(longest_text, rest - len(_GAP) - min(longest_name, max(rest // 2, 24)))
    if text < min(longest_text, _SHORTEST_TEXT):
        text = 0
    left = rest - text - len(_GAP) if text else rest
    return _Widths(max(1, min(longest_name, left)), bar, percent, clock, text)


def _row(activity: Activity, widths: _Widths, now: float) -> Text:
    fraction = activity.fraction
    cells = (
        _without_middle(_name(activity), widths.name),
        Text() if fraction is None else _bar(fraction, widths.bar),
        Text("" if fraction is None else f"{int(fraction * 100):3d}%"),
        Text(_clock(activity, now).rjust(widths.clock), "dim"),
        Text(activity.text),
    )
    for cell, width in zip(cells, widths, strict=True):
        cell.truncate(width, overflow="ellipsis", pad=True)
    row = Text(_GAP, "" if activity.running else "dim").join(c for c, w in zip(cells, widths, strict=True) if w)
    row.rstrip()
    return row


def _name(activity: Activity) -> Text:
    return Text.assemble(activity.job, (f" {activity.task}" if activity.task else "", "dim"))


def _without_middle(name: Text, width: int) -> Text:
    """Aliases differ at their ends, and ids at both."""
    head = (width - 1) // 2
    return name if len(name) <= width else name[:head] + "…" + name[len(name) - (width - 1 - head) :]


def _bar(fraction: float, width: int) -> Text:
    done = int(fraction * width)
    return Text.assemble(("━" * done, "cyan"), ("─" * (width - done), "dim"))


def _clock(activity: Activity, now: float) -> str:
    if activity.started_at is None:
        return "" if activity.running else "queued"
    minutes, seconds = divmod(max(int(now - activity.started_at), 0), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}"
