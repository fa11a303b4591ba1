"""Counts what has befallen a task since it last made progress. Pure."""

from collections.abc import Sequence
from typing import NamedTuple

from sisyphus.store._records import Cause, Outcome, Restart, Verdict
from sisyphus.store._task_files import Attempt, History


class Setbacks(NamedTuple):
    failures: int = 0  # the task's own fault
    interruptions: int = 0  # the machines' or the scheduler's
    kills: int = 0  # how many of the very last were by SIGKILL
    failed_restarts: int = 0  # crashes of runs that began at the newest checkpoint


def is_kill(outcome: Outcome) -> bool:
    return outcome.cause is Cause.INTERRUPTED and outcome.out_of_memory


def is_crash(outcome: Outcome) -> bool:
    return outcome.cause is Cause.FAILED and outcome.faulty_host is None


def is_failure(outcome: Outcome) -> bool:
    return is_kill(outcome) or is_crash(outcome)


def setbacks(history: History) -> Setbacks:
    """Since the last new checkpoint, or since the user reopened the task."""
    found, newest = Setbacks(), -1
    reached: set[int] = set()  # a checkpoint that is lost and saved again, over and over, is no progress
    for attempt in history.attempts:
        for run in runs_of(attempt):
            step = -1 if run.checkpoint is None else run.checkpoint
            failed_restarts = found.failed_restarts + is_crash(run.outcome) if step == newest >= 0 else 0
            found = found._replace(failed_restarts=failed_restarts)
            has_progressed, newest = step > newest and step not in reached, step
            reached.add(step)
            if has_progressed:
                found = Setbacks()
            if is_failure(run.outcome):
                found = found._replace(failures=found.failures + 1, kills=(found.kills + 1) * is_kill(run.outcome))
            elif not (has_progressed and run.outcome.planned):
                found = found._replace(interruptions=found.interruptions + 1, kills=0)
        if attempt.reopened or needs_user(attempt):
            found, reached = Setbacks(), set()
    return found


def runs_of(attempt: Attempt) -> list[Restart | Verdict]:
    """How each of its generations ended."""
    ran = attempt.verdict is not None and attempt.verdict.outcome.cause.ran
    return [*attempt.restarts, *([attempt.verdict] if attempt.verdict is not None and ran else [])]


def needs_user(attempt: Attempt) -> bool:
    """Whether nothing follows it by itself."""
    return attempt.stopped or (attempt.verdict is not None and attempt.verdict.marker is not None)


def since_reopening(history: History) -> Sequence[Attempt]:
    first = max((index + 1 for index, attempt in enumerate(history.attempts) if attempt.reopened), default=0)
    return history.attempts[first:]


def continues_run(history: History) -> bool:
    """False at the first start, and after the user has deleted a marker. `sis retry` continues."""
    last = next((attempt for attempt in reversed(history.attempts) if runs_of(attempt) or attempt.reopened), None)
    return last is not None and (last.reopened or not needs_user(last))
