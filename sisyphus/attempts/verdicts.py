"""Ends an attempt. Its worker and whoever thinks it lost may both try; exactly one succeeds."""

import time

from sisyphus.attempts.acceptance import as_wished
from sisyphus.attempts.policy import as_seen_from_outside, judge
from sisyphus.backend import Backend, Ending
from sisyphus.backend.handles import handle_of
from sisyphus.base import copies
from sisyphus.base.process import ProcessId
from sisyphus.checkpoints import finding
from sisyphus.store.records import Cause, Claim, Outcome, Policy, Step
from sisyphus.store.task_files import Attempt, History, TaskFiles

WITHDRAWN = Outcome(Cause.WITHDRAWN, "its manager ended before it started")


def give_verdict(files: TaskFiles, number: int, policy: Policy, history: History, outcome: Outcome) -> bool:
    step = newest_step(files, policy)
    return publish_verdict(files, number, policy, history, as_wished(files, number, policy, outcome, step), step)


def publish_verdict(
    files: TaskFiles, number: int, policy: Policy, history: History, outcome: Outcome, step: int | None
) -> bool:
    """For an outcome that `as_wished` has seen."""
    verdict = judge(policy, history, number, outcome, time.time(), step)
    is_last = verdict.step is Step.FAIL and verdict.marker is None and policy.resumable and not history.stopped
    if is_last and not history.submissions and (intent := history.last_intent) is not None:
        files.record_submission(intent)  # or it would look as if the user had deleted the submit log to go on
    if not files.publish(number, verdict):
        return False
    files.write_marker(number, verdict)
    return True


def own_ending(backend: Backend, files: TaskFiles, history: History) -> Ending:
    """In a worker."""
    return backend.ending(handle_of(backend.kind, None, files, history))


def stop_if_cancelled(files: TaskFiles, ending: Ending, policy: Policy, history: History) -> bool:
    """A run that recovers from everything must still end when its user cancels it."""
    last = history.last
    if policy.recovery is None or last is None or last.stopped or last.reopened or history.stopped:
        return False
    if files.copied_from(last.latest_record) is not None:
        return False
    if cancelled := ending.was_cancelled():
        files.mark_stopped("Its job was cancelled in the scheduler.")
    return cancelled


def newest_step(files: TaskFiles, policy: Policy) -> int | None:
    """That of the newest whole checkpoint."""
    if policy.checkpoints is None:
        return None
    finding.look_again(files.job_folder, policy.checkpoints)
    newest = finding.newest_whole(files.job_folder, policy.checkpoints)
    return None if newest is None else newest.step


def cancel_unclaimed(files: TaskFiles, number: int, policy: Policy, history: History, outcome: Outcome) -> bool:
    """Takes the claim first, because a worker that is merely late may be reaching for it right now."""
    keep_out = Claim(None, "", ProcessId.own(), nodes=0, gpus="", time=time.time())
    return files.publish(number, keep_out) and give_verdict(files, number, policy, history, outcome)


def outcome_of_copied(attempt: Attempt, source: str) -> Outcome:
    """For a copy, the attempt was cut off when the copy was made."""
    if isinstance(attempt.latest_record, Claim):
        return Outcome(Cause.LOST, f"this folder is a copy of {source}, made while the task ran there")
    return Outcome(Cause.WITHDRAWN, f"this folder is a copy of {source}, made while the task was queued there")


def end_copied(files: TaskFiles, attempt: Attempt, policy: Policy, history: History, source: str) -> None:
    """In the copy alone. Nothing reaches the worker or the scheduler's job, which are the other folder's."""
    copies.separate(files.job_folder, source)
    end = give_verdict if attempt.claim is not None else cancel_unclaimed
    end(files, attempt.number, policy, history, as_seen_from_outside(outcome_of_copied(attempt, source), history))


def settled_history(files: TaskFiles, history: History) -> History:
    """Completes what a process that died halfway through ending an attempt left undone."""
    last = history.last
    if last is not None and last.verdict is not None and last.verdict.marker is not None and not last.marked:
        files.write_marker(last.number, last.verdict)
    elif last is not None and last.verdict is None and last.claim is not None and last.claim.allocation is None:
        give_verdict(files, last.number, last.intent.policy if last.intent else Policy(), history, WITHDRAWN)
    else:
        return history
    return files.history()
