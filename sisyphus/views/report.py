"""What tasks asked for and used, and what restarts cost. The records' fields are keys of JSON."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from sisyphus.job import Job
from sisyphus.store.job_folder import folder_of
from sisyphus.store.job_records import JobRecords
from sisyphus.views.attempts import AttemptRow, amount, attempts
from sisyphus.views.goodput import Goodput, Losses, losses, total
from sisyphus.views.snapshot import class_of
from sisyphus.views.states import passing_over_denial

_TIME_MARGIN, _MEMORY_MARGIN = 1.5, 1.25
_SPARE_HOURS, _SPARE_GIGABYTES = 0.1, 0.25  # with less to spare, an interrupted task's request is doubled
_CPU_SLACK = 0.1  # the supervisor's own share must not cost a core


class TaskReport(NamedTuple):
    job_class: str
    task: str
    jobs: int
    finished_ids: int
    requested: dict[str, float]  # the most that one asked for
    used: dict[str, float]
    suggested: dict[str, float]
    hours: float
    gpu_hours: float
    restarts: int
    lost_hours: float
    lost_gpu_hours: float
    waited_hours: float
    goodput: Goodput | None  # of trainings


class _TaskId(NamedTuple):
    job: str
    attempts: list[AttemptRow]
    usage: dict[str, Any]
    is_finished: bool
    losses: Losses


def report(jobs: Iterable[Job]) -> list[TaskReport]:
    """The costliest first."""
    groups = defaultdict(list)
    for job in jobs:
        with passing_over_denial(job._sis_id()):
            for task, one in list(_task_ids(job)):
                groups[class_of(one.job), task].append(one)
    reports = [_summarised(*key, ids) for key, ids in groups.items()]
    return sorted(reports, key=lambda one: (-one.gpu_hours, -one.hours))


def _task_ids(job: Job) -> Iterator[tuple[str, _TaskId]]:
    records, by_id = JobRecords(folder_of(job).path), defaultdict(list)
    for row in attempts(records):
        by_id[row.task, row.task_id].append(row)
    for key, rows in by_id.items():
        if ran := [row for row in rows if row.started is not None or row.number is None]:
            usage, is_finished = records.usage(*key), records.has_finished(*key)
            yield key[0], _TaskId(job._sis_id(), ran, usage, is_finished, losses(records, rows))


def _summarised(job_class: str, task: str, ids: list[_TaskId]) -> TaskReport:
    rows = [row for one in ids for row in one.attempts]
    requested = {key: max(amount(row.rqmt, key) for row in rows) for key in ("time", "mem", "cpu", "gpu", "gpu_mem")}
    return TaskReport(
        job_class,
        task,
        jobs=len({one.job for one in ids}),
        finished_ids=sum(one.is_finished for one in ids),
        requested={key: value for key, value in requested.items() if value},
        used=_used(ids),
        suggested=_suggested(ids),
        hours=sum(row.hours for row in rows),
        gpu_hours=sum(row.gpu_hours for row in rows),
        restarts=sum(one.losses.restarts for one in ids),
        lost_hours=sum(one.losses.lost_hours for one in ids),
        lost_gpu_hours=sum(one.losses.lost_gpu_hours for one in ids),
        waited_hours=sum(one.losses.waited_hours for one in ids),
        goodput=total(one.losses.goodput for one in ids),
    )


def _used(ids: Sequence[_TaskId]) -> dict[str, float]:
    """The most that one used, but of the GPU load the mean."""
    peaks = [one.usage.get("max") or {} for one in ids]
    means = [one.usage.get("mean") or one.usage.get("max") or {} for one in ids]  # the original has no mean
    used = {"time": max(row.hours for one in ids for row in one.attempts)}
    for name, figures, key, unit in (
        ("mem", peaks, "rss", 1),
        ("cpu", means, "cpu", 100),
        ("gpu_mem", peaks, "gpu_mem", 1),
    ):
        if any(key in one for one in figures):
            used[name] = max(amount(one, key) for one in figures) / unit
    loads = [
        (amount(mean, "gpu"), amount(one.usage, "used_time"))
        for one, mean in zip(ids, means, strict=True)
        if "gpu" in mean
    ]
    if total_h := sum(hours for _, hours in loads):
        used["gpu_load"] = sum(load * hours for load, hours in loads) / total_h
    return used


def _suggested(ids: Sequence[_TaskId]) -> dict[str, float]:
    """Only a task that has finished shows what is enough, and one that has not may show that more is needed."""
    if not any(one.is_finished for one in ids):
        return {}
    used, suggested = _used(ids), {}
    in_parts = any(one.losses.restarts or any(row.paused for row in one.attempts) for one in ids)
    if not in_parts:  # else no single run shows how long it takes
        suggested["time"] = _rounded_up(max(used["time"] * _TIME_MARGIN, used["time"] + _SPARE_HOURS), 0.25)
    if used.get("mem") and not any(one.usage.get("out_of_memory") for one in ids):
        suggested["mem"] = _rounded_up(max(used["mem"] * _MEMORY_MARGIN, used["mem"] + _SPARE_GIGABYTES), 0.5)
    if "cpu" in used:
        suggested["cpu"] = max(1, math.ceil(used["cpu"] - _CPU_SLACK))
    if used.get("gpu_mem"):
        suggested["gpu_mem"] = math.ceil(used["gpu_mem"])
    return suggested


def _rounded_up(value: float, step: float) -> float:
    return math.ceil(value / step) * step if value < 2 else math.ceil(value)
