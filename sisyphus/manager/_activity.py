"""What the live view says about a task that is running or queued."""

import contextlib
from typing import NamedTuple

from sisyphus import global_constants as s
from sisyphus._errors import UserError
from sisyphus.job import Job
from sisyphus.manager._reporter import job_info
from sisyphus.manager._scheduler import Steps
from sisyphus.manager._terminal import printable
from sisyphus.store import _metrics
from sisyphus.task import Task

_MOST_METRICS = 4


class Activity(NamedTuple):
    job: str
    task: str  # empty if it is the job's only one
    text: str
    running: bool
    fraction: float | None = None
    started_at: float | None = None


def activity_of(task: Task, steps: Steps) -> Activity:
    job = task._job
    name = _one_line(job.get_one_alias() or job.get_vis_name() or job._sis_id().rpartition("/")[2])
    step = task.name() if len(steps.id_counts) > 1 else ""
    running = next((n for n, status in steps.statuses.items() if status.state == s.STATE_RUNNING), None)
    if running is None:
        why = next((one.why for one in steps.statuses.values() if one.state == s.STATE_QUEUE and one.why), "")
        return Activity(name, step, _one_line(why), running=False)

    files = task._files(running)
    attempt = next(reversed(files.attempts()), None)
    progress = None if attempt is None else files.progress(attempt.number)
    done, n_ids = steps.counts[s.STATE_FINISHED], len(steps.statuses)
    if n_ids > 1:
        fraction: float | None = done / n_ids
        text = f"{done}/{n_ids} done, {steps.counts[s.STATE_RUNNING]} running"
    elif progress is not None and progress.total:
        fraction, text = progress.step / progress.total, f"step {progress.step:.10g}/{progress.total:.10g}"
    else:
        fraction, text = _completed_fraction(job), "" if progress is None else f"step {progress.step:.10g}"
    restarts = f"restart {len(attempt.restarts)}" if attempt is not None and attempt.restarts else ""
    return Activity(
        name,
        step,
        _one_line(", ".join(filter(None, (text, _latest_metrics(job), job_info(job), restarts)))),
        running=True,
        fraction=None if fraction is None else min(1, max(0, fraction)),
        started_at=None if attempt is None or attempt.claim is None else attempt.claim.time,
    )


def _latest_metrics(job: Job) -> str:
    with contextlib.suppress(OSError, UserError):
        points = _metrics.latest(_metrics.file_of(job._sis_folder().path))
        return ", ".join(f"{name} {point.value:.4g}" for name, point in list(points.items())[:_MOST_METRICS])
    return ""


def _completed_fraction(job: Job) -> float | None:
    with contextlib.suppress(Exception):
        fraction = job.completed_fraction()
        return None if fraction is None else float(fraction)
    return None


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())
