"""The live view for a terminal: counts by state, and the running jobs with progress and elapsed time."""

import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from sisyphus import global_constants as s
from sisyphus.job import Job
from sisyphus.manager._driver import Driver
from sisyphus.manager._reporter import job_info, printable
from sisyphus.manager._scheduler import FAILED, Steps
from sisyphus.task import Task

_REDRAW_S = 0.25
_DETAILS_DUTY = 100  # reading progress takes at most this fraction's inverse of the time
_STYLES = {s.STATE_RUNNING: "cyan", s.STATE_FINISHED: "green", s.STATE_QUEUE: "yellow", s.STATE_WAITING: "dim"}


class _Details(NamedTuple):
    started_at: float
    fraction: float | None
    text: str


class LiveView:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._console = Console(stderr=True)
        self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stdout=False)
        self._redraw_at = self._details_at = 0.0
        self._details: dict[str, _Details] = {}

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        self._console.soft_wrap = True  # log lines keep their paths in one piece, for copying
        with self._live:
            yield

    def turn(self, now: float) -> float:
        if now >= self._redraw_at:
            self._redraw_at = now + _REDRAW_S
            self._live.update(self._render(now), refresh=True)
        return self._redraw_at

    def _render(self, now: float) -> RenderableType:
        driver = self._driver
        running = [
            (driver.task(job_id, step), steps)
            for job_id, step in driver.in_flight.values()
            if (steps := driver.scheduler.jobs[job_id].steps)
            and steps.current == step
            and steps.counts[s.STATE_RUNNING]
        ]
        shown = running[: max(self._console.height // 2 - 2, 1)]
        known = self._details if now < self._details_at else {}
        self._details = {
            task.task_name(): known.get(task.task_name()) or _details(task, steps) for task, steps in shown
        }
        if not known:
            self._details_at = now + _DETAILS_DUTY * (time.monotonic() - now)

        table = Table.grid(padding=(0, 2), expand=True)
        table.add_column(no_wrap=True, overflow="ellipsis", ratio=3)
        table.add_column(width=20)
        table.add_column(no_wrap=True, overflow="ellipsis", ratio=2)
        table.add_column(no_wrap=True, justify="right")
        for task, _ in shown:
            details = self._details[task.task_name()]
            bar = "" if details.fraction is None else ProgressBar(total=1, completed=details.fraction, width=20)
            name = Text.assemble(printable(_short_name(task._job)), (f" {task.name()}", "dim"))
            table.add_row(name, bar, Text(printable(details.text)), _clock(time.time() - details.started_at))
        if len(running) > len(shown):
            table.add_row(Text(f"and {len(running) - len(shown)} more", "dim"))
        counts = [
            Text(f"{state} {count}", "red" if state in FAILED else _STYLES.get(state, ""))
            for state, count in sorted(driver.scheduler.counts.items())
            if count
        ]
        return Group(Text(), Text("   ").join(counts), table)


def _details(task: Task, steps: Steps) -> _Details:
    files = task._files(next(n for n, status in steps.statuses.items() if status.state == s.STATE_RUNNING))
    attempt = next(reversed(files.attempts()), None)
    started_at = attempt.claim.time if attempt is not None and attempt.claim is not None else time.time()
    progress = None if attempt is None else files.progress(attempt.number)
    n_ids, fraction, text = len(steps.statuses), _completed_fraction(task._job), ""
    if n_ids > 1:
        fraction, text = steps.counts[s.STATE_FINISHED] / n_ids, f"{steps.counts[s.STATE_FINISHED]}/{n_ids} done"
    elif progress is not None and progress.total:
        fraction, text = progress.step / progress.total, f"step {progress.step:.10g}/{progress.total:.10g}"
    elif progress is not None:
        text = f"step {progress.step:.10g}"
    return _Details(started_at, fraction, " ".join(f"{text} {job_info(task._job) or ''}".split()))


def _completed_fraction(job: Job) -> float | None:
    with contextlib.suppress(Exception):
        return job.completed_fraction()
    return None


def _short_name(job: Job) -> str:
    return job.get_one_alias() or job.get_vis_name() or job._sis_id().rpartition("/")[2]


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(max(int(seconds), 0), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}"
