"""A job's attempts, and what they asked for and held. The records' fields are keys of JSON."""

import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from sisyphus import global_settings as gs
from sisyphus.attempts.foreign import OWN_USAGE_KEY
from sisyphus.base import units
from sisyphus.store.job_records import JobRecords
from sisyphus.store.records import Cause, Rqmt, Step
from sisyphus.store.task_files import Attempt
from sisyphus.views.nodes import NodeHistory, Size


class RestartRow(NamedTuple):
    time: float
    cause: str
    detail: str
    checkpoint: int | None  # the step of the newest whole one
    resizing: bool = False  # it was no fault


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
    sizes: Sequence[Size] = ()  # of an elastic task: the first, and each change
    full_size: int | None = None
    paused: bool = False  # it ended so, which is no fault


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
    node_hours, sizes = 0.0, []
    if claim is not None:
        rqmt = rqmt or records.usage(task, task_id).get("requested_resources") or {}
        last_sign = max(claim.time, records.last_heartbeat(task, task_id, attempt.number))
        if verdict is not None and verdict.outcome.cause is Cause.LOST:  # it may have been noticed days later
            ended = min(verdict.time, last_sign)
        hours = max(0, (ended or min(time.time(), last_sign + gs.HEARTBEAT_TIMEOUT)) - claim.time) / 3600
        nodes = NodeHistory(records, task, task_id, attempt.number, claim)
        node_hours, sizes = nodes.node_hours(hours), nodes.sizes(hours)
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
        gpu_hours=node_hours * amount(rqmt, "gpu"),
        cause=verdict.outcome.cause.value if verdict else None,
        detail=(verdict.outcome.detail or None) if verdict else None,
        log=verdict.outcome.log if verdict else None,
        restarts=[
            RestartRow(one.time, one.outcome.cause.value, one.outcome.detail, one.checkpoint, one.outcome.resizing)
            for one in attempt.restarts
        ],
        sizes=sizes,
        full_size=max(claim.sizes, default=None) if claim else None,
        paused=verdict is not None and verdict.step is Step.PAUSE and verdict.outcome.planned,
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
