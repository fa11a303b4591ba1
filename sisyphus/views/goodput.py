"""Where the time of a task id went, and what its restarts cost."""

import contextlib
import itertools
import math
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from sisyphus.checkpoints import finding
from sisyphus.store.job_records import JobRecords
from sisyphus.store.records import Cause, Policy, Restart, Step, Verdict
from sisyphus.store.task_files import Attempt
from sisyphus.store.timing import Timing
from sisyphus.views.attempts import AttemptRow


class Goodput(NamedTuple):
    """Hours, which add up to `hours`. A part is None if it was not measured. The fields are keys of JSON."""

    hours: float
    training: float | None
    saving: float | None
    restarting: float | None
    repeated: float | None
    waiting: float
    start_and_end: float | None
    unknown: float


class Losses(NamedTuple):
    restarts: int = 0
    lost_hours: float = 0  # of work that had to be done again
    lost_gpu_hours: float = 0
    waited_hours: float = 0  # for the next allocation, where no user had to step in
    goodput: Goodput | None = None  # of a training that has run


class _Run(NamedTuple):
    """One generation of an attempt, from the end of the one before."""

    row: AttemptRow
    policy: Policy
    fraction: float  # completed before it
    started: float
    ended: float
    end: Restart | Verdict | None
    goes_on: bool  # another is to follow, without a user's act
    timing: Timing

    @property
    def has_failed(self) -> bool:
        return self.end is not None and self.end.outcome.cause is not Cause.SUCCEEDED

    @property
    def has_paused(self) -> bool:
        return self.row.paused and isinstance(self.end, Verdict)


_Seconds = dict[str, float]  # by the name of the part


def losses(records: JobRecords, rows: Sequence[AttemptRow]) -> Losses:
    """`rows`: the attempts of one task id."""
    by_number = {row.number: row for row in rows}
    own = records.attempts(rows[0].task, rows[0].task_id) if rows else []
    history = [(attempt, by_number[attempt.number]) for attempt in own if attempt.number in by_number]
    runs = list(_runs(records, history))
    seconds: _Seconds = defaultdict(float, waiting=sum(_waits(history)))
    lost_gpu_h = 0.0
    for run, parts in zip(runs, _splits(records, runs), strict=True):
        for name, part in parts.items():
            seconds[name] += part
        if run.row.hours:
            lost_gpu_h += parts.get("repeated", 0) / 3600 * run.row.gpu_hours / run.row.hours
    ends = [(run, following) for run, following in itertools.pairwise(runs) if run.has_failed and not run.has_paused]
    waits = (after.started - run.ended for run, after in ends if run.goes_on and isinstance(run.end, Verdict))
    is_training = any(run.policy.checkpoints is not None for run in runs)
    return Losses(
        restarts=sum(run.end is not None and not run.end.outcome.resizing for run, _ in ends),
        lost_hours=seconds["repeated"] / 3600,
        lost_gpu_hours=lost_gpu_h,
        waited_hours=sum(max(0, wait) for wait in waits) / 3600,
        goodput=_goodput(seconds, has_restarted=bool(ends)) if is_training else None,
    )


def total(goodputs: Iterable[Goodput | None]) -> Goodput | None:
    """A part that one did not measure and the others did not have is still not known."""
    sums = []
    for values in zip(*filter(None, goodputs), strict=True):
        known = sum(value or 0 for value in values)
        sums.append(None if None in values and not known else known)
    return Goodput._make(sums) if sums else None


def _goodput(seconds: _Seconds, has_restarted: bool) -> Goodput:
    hours = {name: seconds[name] / 3600 for name in Goodput._fields[1:]}
    hidden = ["saving"]  # a script's own saves pass for training
    if hours["unknown"]:
        hidden += ["training", "start_and_end", *(["restarting", "repeated"] if has_restarted else [])]
    parts = (None if name in hidden and not value else value for name, value in hours.items())
    return Goodput._make([sum(hours.values()), *parts])


def _goes_on(attempt: Attempt) -> bool:
    verdict = attempt.verdict
    is_due = verdict is not None and verdict.step is Step.SUBMIT and verdict.outcome.cause is not Cause.WITHDRAWN
    return is_due and not attempt.stopped


def _waits(history: Sequence[tuple[Attempt, AttemptRow]]) -> Iterator[float]:
    """The time for which it lay failed, stopped or paused is left out."""
    since = None
    for attempt, row in history:
        until = next((at for at in (row.started, row.ended) if at is not None), time.time())
        since = row.submitted if since is None else since
        yield 0 if since is None else max(0, until - since)
        since = row.ended if _goes_on(attempt) else None


def _runs(records: JobRecords, history: Sequence[tuple[Attempt, AttemptRow]]) -> Iterator[_Run]:
    policy, fraction = Policy(), 0.0
    for attempt, row in history:
        if attempt.intent is not None:
            policy, fraction = attempt.intent.policy, attempt.intent.completed_fraction or 0
        if row.started is None:
            continue
        timings = {one.number: one.timing for one in records.generations(row.task, row.task_id, attempt.number)}
        started, last = row.started, row.started + row.hours * 3600
        for restart in attempt.restarts:
            ended = _within(restart.time, started, last)  # the clocks may be those of several hosts
            timing = timings.get(restart.generation) or Timing()
            yield _Run(row, policy, fraction, started, ended, restart, True, timing)
            started = ended
        done = max((restart.generation for restart in attempt.restarts), default=-1)
        timing = next((one for number, one in timings.items() if one and number > done), Timing())
        yield _Run(row, policy, fraction, started, last, attempt.verdict, _goes_on(attempt), timing)


def _splits(records: JobRecords, runs: Sequence[_Run]) -> Iterator[_Seconds]:
    """The parts of each run add up to its length."""
    reports_steps = any(run.timing.stride for run in runs)  # a single step could not be told from the start
    newest, opening = -1, "start_and_end"
    for run, following, resumed in zip(runs, [*runs[1:], None], _resumed_from(runs), strict=False):
        step = newest if run.end is None else -1 if run.end.checkpoint is None else run.end.checkpoint
        saved, newest = step if step > newest else None, step
        saving_s = _within(run.timing.saving_s, 0, run.ended - run.started)
        rest_s = run.ended - run.started - saving_s
        if reports_steps and run.timing.first_step is not None:
            parts = _by_steps(run, rest_s, opening, resumed)
        elif reports_steps and (saved is None or saving_s):  # it stopped in its first step at the latest
            parts = {"restarting" if run.goes_on else opening: rest_s}
        else:
            is_redone = run.has_failed and not run.has_paused and following is not None
            lost_s = run.ended - _kept_until(records, run, following, saved) if following and is_redone else 0
            repeated_s = _within(lost_s, 0, rest_s)
            parts = {"repeated": repeated_s, "unknown": rest_s - repeated_s}
        yield parts | {"saving": saving_s}
        opening = "restarting" if run.goes_on else "start_and_end"


def _resumed_from(runs: Sequence[_Run]) -> list[float]:
    """For each run, the earliest step that a later one went on from. Checkpoints may be numbered otherwise."""
    stride = next((run.timing.stride for run in runs if run.timing.stride), 0)
    found, earliest = [], math.inf
    for run in reversed(runs):
        earliest = earliest if run.has_failed else math.inf
        found.append(earliest)
        if run.timing.first_step is not None:
            earliest = min(earliest, run.timing.first_step - (run.timing.stride or stride))
    return found[::-1]


def _by_steps(run: _Run, length_s: float, opening: str, resumed_from: float) -> _Seconds:
    timing = run.timing
    assert timing.first_step is not None
    head_s = _within(timing.first_step_at - run.started, 0, length_s)
    steps_s = _within(timing.busy_until - timing.first_step_at, 0, length_s - head_s)
    parts: _Seconds = defaultdict(float)
    closing = "training" if run.end is None else "restarting" if run.goes_on else "start_and_end"
    parts[closing] += length_s - head_s - steps_s
    steps = timing.step - timing.first_step
    step_s = max(0, timing.step_at - timing.first_step_at) / steps if steps > 0 else 0
    first_s = min(head_s, step_s * timing.stride)  # a step is reported when it is over
    parts[opening] += head_s - first_s
    parts["repeated"] = min(first_s + steps_s, max(0, timing.step - resumed_from) * step_s)
    parts["training"] += first_s + steps_s - parts["repeated"]
    return parts


def _kept_until(records: JobRecords, run: _Run, following: _Run, saved: int | None) -> float:
    """For a script that reports no steps. `saved` is the step of its last checkpoint, if it made one."""
    if saved is None:
        return run.ended if following.fraction > run.fraction else run.started
    layout = run.policy.checkpoints
    if layout is not None:
        found = dict(finding.candidates(finding.root_of(records.folder, layout), layout))
        with contextlib.suppress(KeyError, OSError):
            return os.path.getmtime(found[saved])
    return run.timing.busy_until + run.timing.saving_s if run.timing.saving_s else run.ended  # it has been pruned


def _within(value: float, least: float, most: float) -> float:
    return max(least, min(value, most))
