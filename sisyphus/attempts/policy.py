"""What follows for a task id that is not running. Pure: supervisor and manager both decide with it."""

from collections.abc import Sequence
from typing import NamedTuple

from sisyphus import global_constants as states
from sisyphus.store.records import Cause, Outcome, Policy, RecoveryRules, Restart, Step, Verdict
from sisyphus.store.task_files import ERROR, FINISHED, Attempt, History

ACTIVE = (states.STATE_QUEUE, states.STATE_RUNNING)
WITH_ENGINE = (*ACTIVE, states.STATE_QUEUE_ERROR)
TO_SUBMIT = (states.STATE_RUNNABLE, states.STATE_INTERRUPTED_RESUMABLE)


class Status(NamedTuple):
    """Of one task id."""

    state: str
    why: str = ""


class RetryCounts(NamedTuple):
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


def retry_counts(history: History) -> RetryCounts:
    """Since the last new checkpoint, or since the user reopened the task."""
    found, newest = RetryCounts(), -1
    reached: set[int] = set()  # a checkpoint that is lost and saved again, over and over, is no progress
    for attempt in history.attempts:
        for run in runs_of(attempt):
            step = -1 if run.checkpoint is None else run.checkpoint
            failed_restarts = found.failed_restarts + int(is_crash(run.outcome)) if step == newest >= 0 else 0
            found = found._replace(failed_restarts=failed_restarts)
            has_progressed, newest = step > newest and step not in reached, step
            reached.add(step)
            if has_progressed:
                found = RetryCounts()
            if is_failure(run.outcome):
                kills = found.kills + 1 if is_kill(run.outcome) else 0
                found = found._replace(failures=found.failures + 1, kills=kills)
            elif not (run.outcome.resizing or (has_progressed and run.outcome.planned)):
                found = found._replace(interruptions=found.interruptions + 1, kills=0)
        if attempt.reopened or needs_user(attempt):
            found, reached = RetryCounts(), set()
    return found


def pause_before_restart_s(rules: RecoveryRules | None, history: History, has_stepped: bool = False) -> float:
    """After the last run in `history`. `has_stepped`: that run has reported a step, which it may not have saved."""
    last = next((run for attempt in reversed(history.attempts) for run in reversed(runs_of(attempt))), None)
    if rules is None or last is None or last.outcome.planned or last.outcome.resizing:
        return 0
    counts = retry_counts(history)
    is_first = counts.failures + counts.interruptions <= 1 and (has_stepped or last.checkpoint is not None)
    return 0 if rules.skips_first_pause and is_first else rules.after


def runs_of(attempt: Attempt) -> list[Restart | Verdict]:
    """How each of its generations ended."""
    ran = attempt.verdict is not None and attempt.verdict.outcome.cause.ran
    return [*attempt.restarts, *([attempt.verdict] if attempt.verdict is not None and ran else [])]


def saved_step(history: History) -> int | None:
    """That of the newest whole checkpoint when the last attempt ended."""
    verdict = _last_that_ran(history)
    return None if verdict is None else verdict.checkpoint


def _has_paused(history: History) -> bool:
    verdict = _last_that_ran(history)
    return verdict is not None and verdict.step is Step.PAUSE


def _last_that_ran(history: History) -> Verdict | None:
    verdicts = (attempt.verdict for attempt in reversed(history.attempts))
    return next((verdict for verdict in verdicts if verdict and verdict.outcome.cause.ran), None)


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


STOPPED_BY_USER = "it was stopped by the user"
RESIZED = Outcome(Cause.INTERRUPTED, "it stopped to change its number of nodes", resizing=True)
PAUSED = Outcome(Cause.INTERRUPTED, "it has paused, since nothing needs its later steps", planned=True)
_NO_CHECKPOINT = (
    ". No whole checkpoint was found. If the script saves any, check its checkpoints=CheckpointPattern(...)"
)


class Decision(NamedTuple):
    step: Step
    state: str  # the original's name for it
    why: str = ""


def decide(policy: Policy, history: History) -> Decision:
    """The original's markers outrank our records: deleting them by hand reopens a task."""
    outcome = history.last_outcome
    detail = "" if outcome is None or outcome.cause is Cause.SUCCEEDED else outcome.detail
    if history.finished:
        return Decision(Step.DONE, states.STATE_FINISHED)
    if history.stopped:
        return Decision(Step.FAIL, states.STATE_INTERRUPTED_NOT_RESUMABLE, STOPPED_BY_USER)
    if history.error and not _is_half_set_aside(history):
        if not history.started or history.failed_tries + 1 >= policy.tries or _gave_up(history):
            return Decision(Step.FAIL, states.STATE_ERROR, detail)
        return Decision(Step.SUBMIT, states.STATE_RUNNABLE, f"try {history.failed_tries + 1} of {policy.tries} failed")
    if policy.pause_at is not None and (step := saved_step(history)) is not None and step >= policy.pause_at:
        return Decision(Step.PAUSE, states.STATE_PAUSED, f"nothing needs it beyond step {step}")
    if not history.started or (outcome is not None and outcome.cause is Cause.NOT_RUN):
        false_start = outcome is not None and outcome.cause.is_false_start
        return Decision(Step.SUBMIT, states.STATE_RUNNABLE, detail if false_start else "")
    if _is_just_reopened(history) or _has_paused(history):
        return Decision(Step.SUBMIT, states.STATE_RUNNABLE)
    ended = detail or "it ended without a marker"
    count = _runs_without_progress(policy, history)
    if count > policy.max_resubmissions:
        runs = "submissions" if policy.recovery is None else "runs"
        why = f"{count} {runs} made no progress; last, {ended}"
        if _misses_checkpoints(policy, history):
            why += _NO_CHECKPOINT
        return Decision(Step.FAIL, states.STATE_RETRY_ERROR, why)
    if policy.resumable:
        return Decision(Step.SUBMIT, states.STATE_INTERRUPTED_RESUMABLE, ended)
    return Decision(Step.FAIL, states.STATE_INTERRUPTED_NOT_RESUMABLE, ended)


def judge(
    policy: Policy, history: History, number: int, outcome: Outcome, now: float, checkpoint: int | None = None
) -> Verdict:
    """The verdict on attempt `number`, given how it ended and the step of its newest whole checkpoint."""
    verdict = Verdict(outcome, None, Step.SUBMIT, now, checkpoint)
    failures = retry_counts(with_verdict(history, number, verdict)).failures if policy.recovery else 0
    verdict = verdict._replace(marker=_marker(policy, history, outcome, failures))
    return verdict._replace(step=decide(policy, with_verdict(history, number, verdict)).step)


def as_seen_from_outside(outcome: Outcome, history: History) -> Outcome:
    """A worker that vanished before it opened the log, and removed the last try's marker, had not started its task."""
    is_early = outcome.cause is Cause.LOST and (history.error or not history.started)
    return outcome._replace(cause=Cause.NEVER_STARTED) if is_early else outcome


def may_restart(policy: Policy, history: History, number: int, restart: Restart) -> bool:
    """Whether a new generation should follow in the same allocation, if that has enough healthy nodes."""
    outcome = restart.outcome
    if outcome.cause is Cause.SUCCEEDED or not outcome.cause.ran or outcome.planned:
        return False
    if policy.recovery is None and outcome.cause is not Cause.LOST:
        return False
    verdict = judge(policy, history, number, outcome, restart.time, restart.checkpoint)
    # One kill may be anyone's. Two in a row look like a lack of memory, which only a new submission can raise.
    is_short_of_memory = is_kill(outcome) and retry_counts(with_verdict(history, number, verdict)).kills > 1
    return verdict.step is Step.SUBMIT and verdict.marker is None and not is_short_of_memory


def with_verdict(history: History, number: int, verdict: Verdict) -> History:
    """The history as it will be once the verdict and its marker are written."""
    attempts = {attempt.number: attempt for attempt in history.attempts}
    attempts[number] = attempts.get(number, Attempt(number))._replace(verdict=verdict, marked=True)
    return history._replace(
        finished=history.finished or verdict.marker == FINISHED,
        error=history.error or verdict.marker == ERROR,
        attempts=list(attempts.values()),
    )


def _marker(policy: Policy, history: History, outcome: Outcome, failures: int) -> str | None:
    if outcome.cause is Cause.SUCCEEDED:
        return None if policy.continuable else FINISHED
    if outcome.cause.is_false_start and (outcome.lasting or _false_starts(history) >= policy.max_resubmissions):
        return ERROR
    if policy.recovery is not None:
        return ERROR if is_failure(outcome) and failures > policy.recovery.retries else None
    return ERROR if outcome.cause is Cause.FAILED else None


def _misses_checkpoints(policy: Policy, history: History) -> bool:
    runs = (run for attempt in history.attempts for run in runs_of(attempt))
    return policy.recovery is not None and policy.resumable and all(run.checkpoint is None for run in runs)


def _gave_up(history: History) -> bool:
    verdict = history.last.verdict if history.last is not None else None
    return verdict is not None and verdict.outcome.cause.is_false_start and verdict.marker == ERROR


def _is_half_set_aside(history: History) -> bool:
    """A worker died after it had renamed the last try's log, and before it removed that try's marker."""
    outcome = history.last_outcome
    died_starting = outcome is not None and outcome.cause.is_false_start and not _gave_up(history)
    return died_starting and history.failed_tries > 0 and not history.started


def _false_starts(history: History) -> int:
    """How many attempts in a row never reached the task, since the task last ran or was reopened."""
    count = 0
    for verdict in (attempt.verdict for attempt in reversed(history.attempts) if attempt.verdict is not None):
        if verdict.marker is not None or verdict.outcome.cause.ran:
            break
        count += verdict.outcome.cause.is_false_start
    return count


def _is_just_reopened(history: History) -> bool:
    later = since_reopening(history)
    return len(later) < len(history.attempts) and not any(a.verdict and a.verdict.outcome.cause.ran for a in later)


def _runs_without_progress(policy: Policy, history: History) -> int:
    if policy.recovery is not None:  # most of its runs are in no submit log
        return retry_counts(history).interruptions
    submissions = max(_logged_without_progress(history), _announced_without_progress(policy, history))
    if any(attempt.reopened or (attempt.verdict and attempt.verdict.checkpoint) for attempt in history.attempts):
        found = retry_counts(history)
        return min(submissions, found.interruptions + found.failures)
    return submissions


def _announced_without_progress(policy: Policy, history: History) -> int:
    """A manager that is killed just after submitting leaves only its intent. Deleting the submit log still goes on."""
    fractions: list[float] = []
    has_given_up = False
    for attempt in history.attempts:
        if has_given_up:
            fractions = []
        has_given_up = attempt.verdict is not None and attempt.verdict.step is Step.FAIL
        if attempt.intent and attempt.verdict and attempt.verdict.outcome.cause is not Cause.WITHDRAWN:
            fractions.append(attempt.intent.completed_fraction or 0)
    is_lowered = history.last_intent and policy.max_resubmissions < history.last_intent.policy.max_resubmissions
    if (has_given_up or is_lowered) and not history.submissions:
        return 0
    return sum(fraction >= fractions[-1] for fraction in fractions)


def _logged_without_progress(history: History) -> int:
    fractions = [entry.get("completed_fraction") or 0 for entry in history.submissions]
    latest = fractions[-1] if fractions else 0
    causes = [
        attempt.verdict.outcome.cause
        for attempt in history.attempts
        if attempt.intent and attempt.verdict and (attempt.intent.completed_fraction or 0) >= latest
    ]
    logged, withdrawn = sum(fraction >= latest for fraction in fractions), causes.count(Cause.WITHDRAWN)
    # A withdrawn submission is free, but it may never have reached the submit log.
    return max(logged - withdrawn, min(logged, len(causes) - withdrawn))
