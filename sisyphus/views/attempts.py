"""A job's attempts, what they asked for and used, and what restarts cost. The records' fields are keys of JSON."""

import contextlib
import itertools
import math
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from sisyphus import global_settings as gs
from sisyphus.attempts.foreign import OWN_USAGE_KEY
from sisyphus.base import units
from sisyphus.checkpoints import finding
from sisyphus.job import Job
from sisyphus.store.job_folder import folder_of
from sisyphus.store.job_records import JobRecords
from sisyphus.store.records import Cause, Policy, Restart, Rqmt, Step, Verdict
from sisyphus.store.task_files import Attempt
from sisyphus.views.snapshot import class_of
from sisyphus.views.states import passing_over_denial

_TIME_MARGIN, _MEMORY_MARGIN = 1.5, 1.25
_SPARE_HOURS, _SPARE_GIGABYTES = 0.1, 0.25  # with less to spare, an interrupted task's request is doubled
_CPU_SLACK = 0.1  # the supervisor's own share must not cost a core


class RestartRow(NamedTuple):
    time: float
    cause: str
    detail: str
    checkpoint: int | None  # the step of the newest whole one


class AttemptRow(NamedTuple):
    task: str
    task_id: int
    number: int | None  # None for a run by the original, of which only the last leaves a trace
    engine: str | None
    allocation: str | None
    host: str | None  # of its first node
    nodes: int
    rqmt: Rqmt
    submitted: float | None
    started: float | None
    ended: float | None
    hours: float  # for which it held its allocation
    gpu_hours: float
    cause: str | None  # None while it goes on
    detail: str | None
    log: str | None  # the one that shows its end best
    restarts: Sequence[RestartRow] = ()  # inside its allocation


def attempts(records: JobRecords) -> list[AttemptRow]:
    """Oldest first."""
    rows = []
    for task, task_id in records.task_ids():
        own = records.attempts(task, task_id)
        rqmt: Rqmt = {}
        for attempt in own:
            rqmt = rqmt if attempt.intent is None else attempt.intent.rqmt  # a requeue has no intent of its own
            rows.append(_row(records, task, task_id, attempt, rqmt))
        usage = {} if any(attempt.claim for attempt in own) else records.usage(task, task_id)
        if usage and OWN_USAGE_KEY not in usage:
            rows.append(_row_of_the_original(task, task_id, usage))
    return sorted(rows, key=lambda row: row.submitted or row.started or row.ended or 0)


def _row(records: JobRecords, task: str, task_id: int, attempt: Attempt, rqmt: Rqmt) -> AttemptRow:
    intent, verdict = attempt.intent, attempt.verdict
    claim = attempt.claim if attempt.claim is not None and attempt.claim.allocation is not None else None
    hours, ended = 0.0, None if verdict is None else verdict.time
    if claim is not None:
        rqmt = rqmt or records.usage(task, task_id).get("requested_resources") or {}
        last_sign = max(claim.time, records.last_heartbeat(task, task_id, attempt.number))
        if verdict is not None and verdict.outcome.cause is Cause.LOST:  # it may have been noticed days later
            ended = min(verdict.time, last_sign)
        hours = max(0, (ended or min(time.time(), last_sign + gs.HEARTBEAT_TIMEOUT)) - claim.time) / 3600
    return AttemptRow(
        task,
        task_id,
        attempt.number,
        engine=intent.engine if intent else claim.engine if claim else None,
        allocation=claim.allocation if claim else None,
        host=claim.process.host if claim else None,
        nodes=claim.nodes if claim else node_count(rqmt),
        rqmt=rqmt,
        submitted=intent.time if intent else None,
        started=claim.time if claim else None,
        ended=ended,
        hours=hours,
        gpu_hours=hours * amount(rqmt, "gpu") * (claim.workers if claim else 0),
        cause=verdict.outcome.cause.value if verdict else None,
        detail=(verdict.outcome.detail or None) if verdict else None,
        log=verdict.outcome.log if verdict else None,
        restarts=[
            RestartRow(one.time, one.outcome.cause.value, one.outcome.detail, one.checkpoint)
            for one in attempt.restarts
        ],
    )


def _row_of_the_original(task: str, task_id: int, usage: dict[str, Any]) -> AttemptRow:
    rqmt, hours = usage.get("requested_resources") or {}, amount(usage, "used_time")
    nodes = node_count(rqmt)
    gpu_hours = hours * amount(rqmt, "gpu") * nodes
    host = usage.get("host")
    return AttemptRow(
        task, task_id, None, None, None, host, nodes, rqmt, None, None, None, hours, gpu_hours, None, None, None
    )


def amount(figures: dict[str, Any], key: str) -> float:
    """0 for what is no amount: a site's own engine may take requirements of any kind."""
    number = units.number_in(figures.get(key))
    return number if number is not None and 0 <= number < math.inf else 0.0


def node_count(rqmt: Rqmt) -> int:
    return int(max(1, amount(rqmt, "nodes"), amount(rqmt, "multi_node_slots")))


class Losses(NamedTuple):
    restarts: int = 0
    lost_hours: float = 0  # of work that had to be done again
    lost_gpu_hours: float = 0
    waited_hours: float = 0  # for the next allocation, where no user had to step in


class _Run(NamedTuple):
    """One generation of an attempt."""

    row: AttemptRow
    policy: Policy
    fraction: float  # completed before it
    started: float
    ended: float
    end: Restart | Verdict | None


def losses(records: JobRecords, rows: Sequence[AttemptRow]) -> Losses:
    """`rows`: the attempts of one task id."""
    restarts, lost_h, lost_gpu_h, waited_h, newest = 0, 0.0, 0.0, 0.0, -1
    for run, following in itertools.pairwise(_runs(records, rows) if rows[1:] or rows[0].restarts else ()):
        if run.end is None:
            continue
        step = -1 if run.end.checkpoint is None else run.end.checkpoint
        has_saved, newest = step > newest, step
        if run.end.outcome.cause is Cause.SUCCEEDED:
            continue
        kept_until = run.ended if following.fraction > run.fraction else run.started
        if has_saved:
            kept_until = max(run.started, _saved_at(records, run.policy, step) or run.ended)
        hours = max(0, run.ended - kept_until) / 3600
        restarts += 1
        lost_h += hours
        lost_gpu_h += hours * run.row.gpu_hours / run.row.hours if run.row.hours else 0
        if isinstance(run.end, Verdict) and run.end.step is Step.SUBMIT:
            waited_h += max(0, following.started - run.ended) / 3600
    return Losses(restarts, lost_h, lost_gpu_h, waited_h)


def _runs(records: JobRecords, rows: Sequence[AttemptRow]) -> Iterator[_Run]:
    by_number = {row.number: row for row in rows}
    policy, fraction = Policy(), 0.0
    for attempt in records.attempts(rows[0].task, rows[0].task_id):
        row = by_number.get(attempt.number)
        if attempt.intent is not None:
            policy, fraction = attempt.intent.policy, attempt.intent.completed_fraction or 0
        if row is not None and row.started is not None:
            times = [row.started, *(restart.time for restart in attempt.restarts), row.started + row.hours * 3600]
            ends: list[Restart | Verdict | None] = [*attempt.restarts, attempt.verdict]
            for (started, ended), end in zip(itertools.pairwise(times), ends, strict=True):
                yield _Run(row, policy, fraction, started, ended, end)


def _saved_at(records: JobRecords, policy: Policy, step: int) -> float | None:
    """None once the checkpoint has been pruned."""
    if policy.checkpoints is not None:
        found = dict(finding.candidates(finding.root_of(records.folder, policy.checkpoints), policy.checkpoints))
        with contextlib.suppress(KeyError, OSError):
            return os.path.getmtime(found[step])
    return None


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
        if row.started is not None or row.number is None:
            by_id[row.task, row.task_id].append(row)
    for key, rows in by_id.items():
        usage, is_finished = records.usage(*key), records.has_finished(*key)
        yield key[0], _TaskId(job._sis_id(), rows, usage, is_finished, losses(records, rows))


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
    if not any(one.losses.restarts for one in ids):  # else no single run shows how long it takes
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
