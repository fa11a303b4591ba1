"""Decides whether this worker may run its task, claims the attempt if so, and waits for a lost predecessor to stop."""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

from sisyphus import global_settings as gs
from sisyphus.attempts.foreign import original_worker
from sisyphus.attempts.policy import (
    STOPPED_BY_USER,
    as_seen_from_outside,
    continues_run,
    decide,
    pause_before_restart_s,
)
from sisyphus.attempts.verdicts import end_copied, give_verdict, own_ending, settled_history, stop_if_cancelled
from sisyphus.backend import Allocation, Backend, QueueState, Resources
from sisyphus.backend.handles import handle_of
from sisyphus.base import copies, filesystem
from sisyphus.base.descendants import sweep_of
from sisyphus.base.process import ProcessId, beat_interval_s
from sisyphus.store import removals
from sisyphus.store.job_folder import JobFolder
from sisyphus.store.records import Cause, Claim, Outcome, Policy, Step
from sisyphus.store.task_files import History, TaskFiles

ON_ITS_OWN = "own-"  # starts the allocation id of a worker whose engine names none
_GIVEN_UP = (Cause.LOST, Cause.NEVER_STARTED)
_SWEEP_PAUSE_S = 0.02


class TaskSpec(NamedTuple):
    policy: Policy
    resources: Resources


class ClaimedAttempt(NamedTuple):
    number: int
    spec: TaskSpec
    claim: Claim
    history: History
    is_owner: bool  # the others are further nodes
    admitted_at: float  # on the monotonic clock
    request: int = 0  # the number of the JoinRequest, if this worker is of another allocation than the claim

    @property
    def local_manager(self) -> ProcessId | None:
        """The one whose local engine tells it of this attempt's start and end, so that it needs no note."""
        attempt = self.history.open_attempt
        intent = None if attempt is None else attempt.intent
        return intent.submitter if intent is not None and intent.engine == self.claim.engine == "local" else None

    def pause_s(self) -> float:
        """What is left of the pause that the user asked for between two runs."""
        rules, attempts = self.spec.policy.recovery, reversed(self.history.attempts)
        last = next((attempt.verdict for attempt in attempts if attempt.verdict is not None), None)
        if rules is None or last is None or self.request or not continues_run(self.history):
            return 0
        pause_s = pause_before_restart_s(rules, self.history) if last.outcome.cause.ran else rules.after
        return min(max(last.time + pause_s - time.time(), 0), pause_s)


class ClaimRefused(Exception):
    """The worker leaves, and touches neither markers nor logs."""


def admit(
    files: TaskFiles, backend: Backend, allocation: Allocation, ask_job: Callable[[], TaskSpec], force: bool
) -> ClaimedAttempt:
    """`ask_job` is for a worker that no manager of ours announced. `force` lets it repeat a failed task."""
    claimed = _claim(files, backend, allocation, ask_job, force)
    filesystem.refresh(files.job_folder)
    if JobFolder(files.job_folder).is_finished():  # clean-up removes the claims that would have kept us out
        raise ClaimRefused("it is finished")
    if claimed.history.open_attempt is None:  # no manager has done this for it
        removals.protect_inputs(files.job_folder)
    return claimed


def admit_to_running(files: TaskFiles, number: int, request: int) -> ClaimedAttempt:
    """For a worker that was submitted to join attempt `number`. It never begins one."""
    admitted_at, history = time.monotonic(), files.history(fresh=True)
    attempt, intent = history.open_attempt, history.last_intent
    if attempt is None or attempt.number != number or attempt.claim is None or intent is None or history.stopped:
        raise ClaimRefused(f"attempt {number}, which it was to join, has ended")
    spec = TaskSpec(intent.policy, Resources(intent.rqmt))
    return ClaimedAttempt(number, spec, attempt.claim, history, False, admitted_at, request)


def _claim(
    files: TaskFiles, backend: Backend, allocation: Allocation, ask_job: Callable[[], TaskSpec], force: bool
) -> ClaimedAttempt:
    while True:
        admitted_at, history = time.monotonic(), files.history()
        has_others = any(one.claim and one.claim.allocation != allocation.id for one in history.attempts)
        if not history.finished and (has_others or history.open_attempt is None):
            history = files.history(fresh=True)
        history = settled_history(files, history)
        _check_unfinished(history, allocation)
        attempt = history.open_attempt
        if attempt is not None and (source := files.copied_from(attempt.latest_record)):
            end_copied(files, attempt, _spec(history, ask_job).policy, history, source)
            continue
        if attempt is not None and attempt.claim is not None:
            if attempt.claim.allocation == allocation.id and attempt.claim.has_registry:
                return ClaimedAttempt(
                    attempt.number, _spec(history, ask_job), attempt.claim, history, False, admitted_at
                )
            if _has_ended(files, history, attempt.number, attempt.claim, backend):
                lost = Outcome(Cause.LOST, f"its allocation {attempt.claim.allocation} ended without a verdict")
                policy = _spec(history, ask_job).policy
                stop_if_cancelled(files, own_ending(backend, files, history), policy, history)
                history = files.history(fresh=True)
                give_verdict(files, attempt.number, policy, history, as_seen_from_outside(lost, history))
                continue
            raise ClaimRefused(
                f"attempt {attempt.number} was started on {attempt.claim.process.host} and has not ended"
            )

        if history.started and original_worker(files) is not None:
            raise ClaimRefused("a worker of the original is running it")
        spec = _spec(history, ask_job)
        if attempt is None:
            _check_unannounced(history, spec.policy, force)
        number = history.next_number if attempt is None else attempt.number
        nodes, is_on_its_own = backend.node().node_count(spec.resources), allocation.id.startswith(ON_ITS_OWN)
        if nodes > 1 and is_on_its_own:
            raise ClaimRefused(f"it needs {nodes} nodes, which only an engine can start. Run it with `sis manager`")
        workers = nodes if is_on_its_own else backend.node().worker_count(spec.resources)
        sizes = [size for size in spec.policy.sizes if size <= nodes and spec.resources.is_elastic]
        nodes = min(nodes, workers)
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        origin = copies.origin_of(files.job_folder)
        claim = Claim(
            allocation.id, backend.kind, ProcessId.own(), nodes, gpus, time.time(), workers - nodes, origin, sizes
        )
        if files.publish(number, claim):
            return ClaimedAttempt(number, spec, claim, history, True, admitted_at)


def _has_ended(files: TaskFiles, history: History, number: int, claim: Claim, backend: Backend) -> bool:
    if claim.allocation is not None and backend.node().succeeds(claim.allocation):
        return True
    # Each surplus worker of an array comes this way, so the scheduler is asked only if there is reason to doubt.
    if files.silent_s(number) <= gs.HEARTBEAT_TIMEOUT:
        return False
    handle = handle_of(backend.kind, None, files, history, claim)
    return claim.allocation is not None and backend.poll(handle).state in (QueueState.ENDED, QueueState.UNLISTED)


def _spec(history: History, ask_job: Callable[[], TaskSpec]) -> TaskSpec:
    intent = history.last_intent
    return ask_job() if intent is None else TaskSpec(intent.policy, Resources(intent.rqmt))


def _check_unfinished(history: History, allocation: Allocation) -> None:
    if history.finished:
        raise ClaimRefused("it is finished")
    if history.stopped:
        raise ClaimRefused(STOPPED_BY_USER)
    if any(a.verdict and a.claim and a.claim.allocation == allocation.id for a in history.attempts):
        raise ClaimRefused("the attempt of this allocation has already ended")


def _check_unannounced(history: History, policy: Policy, force: bool) -> None:
    decision = decide(policy, history)
    queued_by_original = not history.attempts and not history.error
    if decision.step is not Step.SUBMIT and not queued_by_original and not force:
        raise ClaimRefused(f"its state is {decision.state}. To run it again all the same, add --force_resume")


def await_predecessor(files: TaskFiles, claimed: ClaimedAttempt) -> None:
    if (predecessor := _given_up(files, claimed)) is None:
        return
    time.sleep(fencing_wait_s(files, claimed))
    _, claim = predecessor
    if claim.process.is_alive() is False:  # it ran on this host, and may have left processes
        sweep = sweep_of(str(claim.allocation), 0)
        while not sweep.advance():
            time.sleep(_SWEEP_PAUSE_S)


def fencing_wait_s(files: TaskFiles, claimed: ClaimedAttempt) -> float:
    """A worker that was given up may be alive on a host that was cut off. It stops at its next heartbeat."""
    if (predecessor := _given_up(files, claimed)) is None:
        return 0
    number, claim = predecessor
    if claim.process.is_alive() is False and not files.join_requests(number):
        return 0
    return max(2 * beat_interval_s(gs.HEARTBEAT_TIMEOUT) - files.verdict_age_s(number, claimed.number), 0)


def _given_up(files: TaskFiles, claimed: ClaimedAttempt) -> tuple[int, Claim] | None:
    """The number and the claim of the latest such attempt, unless its worker belongs to the folder that was copied."""
    for attempt in reversed(claimed.history.attempts):
        claim, verdict = attempt.claim, attempt.verdict
        if claim and claim.allocation and verdict and verdict.outcome.cause in _GIVEN_UP:
            return None if files.copied_from(claim) else (attempt.number, claim)
    return None
