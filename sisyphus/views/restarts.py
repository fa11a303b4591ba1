"""What a task's restarts have cost."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sisyphus.checkpoints import finding
from sisyphus.store.job_records import JobRecords
from sisyphus.store.records import Cause, Policy, Restart, Step, Verdict
from sisyphus.views.attempts import AttemptRow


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
        found = dict(finding.candidates(finding.folder_of(records.folder, policy.checkpoints), policy.checkpoints))
        with contextlib.suppress(KeyError, OSError):
            return os.path.getmtime(found[step])
    return None
