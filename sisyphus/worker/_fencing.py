"""Keeps a task from starting while an attempt that was given up may still be running it."""

import time

from sisyphus import global_settings as gs
from sisyphus.rendezvous._lease import beat_interval_s
from sisyphus.store._records import Cause, Claim
from sisyphus.store._task_files import TaskFiles
from sisyphus.worker._admission import Ticket
from sisyphus.worker._descendants import sweep_of

_GIVEN_UP = (Cause.LOST, Cause.NEVER_STARTED)
_SWEEP_PAUSE_S = 0.02


def await_predecessor(files: TaskFiles, ticket: Ticket) -> None:
    if (predecessor := _given_up(files, ticket)) is None:
        return
    time.sleep(fencing_wait_s(files, ticket))
    _, claim = predecessor
    if claim.process.is_alive() is False:  # it ran on this host, and may have left processes
        sweep = sweep_of(str(claim.allocation), 0)
        while not sweep.advance():
            time.sleep(_SWEEP_PAUSE_S)


def fencing_wait_s(files: TaskFiles, ticket: Ticket) -> float:
    """A worker that was given up may be alive on a host that was cut off. It stops at its next heartbeat."""
    if (predecessor := _given_up(files, ticket)) is None:
        return 0
    number, claim = predecessor
    if claim.process.is_alive() is False:
        return 0
    return max(2 * beat_interval_s(gs.HEARTBEAT_TIMEOUT) - files.verdict_age_s(number, ticket.number), 0)


def _given_up(files: TaskFiles, ticket: Ticket) -> tuple[int, Claim] | None:
    """The number and the claim of the latest such attempt, unless its worker belongs to the folder that was copied."""
    for attempt in reversed(ticket.history.attempts):
        claim, verdict = attempt.claim, attempt.verdict
        if claim and claim.allocation and verdict and verdict.outcome.cause in _GIVEN_UP:
            return None if files.copied_from(claim) else (attempt.number, claim)
    return None
