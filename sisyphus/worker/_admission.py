"""Decides whether this worker may run its task, and claims the attempt if so."""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

from sisyphus import global_settings as gs
from sisyphus._process import ProcessId
from sisyphus.engine import _NEVER_LISTED, EngineBase, _Allocation, _Submitted
from sisyphus.store import _copies, _files, _removals
from sisyphus.store._job_folder import JobFolder
from sisyphus.store._records import Cause, Claim, Outcome, Policy, Rqmt, Step
from sisyphus.store._task_files import History, TaskFiles
from sisyphus.worker._foreign import original_worker
from sisyphus.worker._policy import STOPPED_BY_USER, as_seen_from_outside, decide
from sisyphus.worker._setbacks import continues_run
from sisyphus.worker._verdicts import end_copied, give_verdict, settled_history, stop_if_cancelled


class Terms(NamedTuple):
    policy: Policy
    rqmt: Rqmt


class Ticket(NamedTuple):
    number: int
    terms: Terms
    claim: Claim
    history: History
    is_owner: bool  # the others are further nodes of the same allocation
    admitted_at: float  # on the monotonic clock

    def pause_s(self) -> float:
        """What is left of the pause that the user asked for between two runs."""
        rules, attempts = self.terms.policy.recovery, reversed(self.history.attempts)
        last = next((attempt.verdict for attempt in attempts if attempt.verdict is not None), None)
        if rules is None or last is None or last.outcome.planned or not continues_run(self.history):
            return 0
        return min(max(last.time + rules.after - time.time(), 0), rules.after)


class TurnedAway(Exception):
    """The worker leaves, and touches neither markers nor logs."""


def admit(
    files: TaskFiles, engine: EngineBase, allocation: _Allocation, ask_job: Callable[[], Terms], force: bool
) -> Ticket:
    """`ask_job` is for a worker that no manager of ours announced. `force` lets it repeat a failed task."""
    ticket = _claim(files, engine, allocation, ask_job, force)
    _files.refresh(files.job_folder)
    if JobFolder(files.job_folder).is_finished():  # clean-up removes the claims that would have kept us out
        raise TurnedAway("it is finished")
    if ticket.history.open_attempt is None:  # no manager has done this for it
        _removals.protect_inputs(files.job_folder)
    return ticket


def _claim(
    files: TaskFiles, engine: EngineBase, allocation: _Allocation, ask_job: Callable[[], Terms], force: bool
) -> Ticket:
    while True:
        admitted_at, history = time.monotonic(), files.history()
        has_others = any(one.claim and one.claim.allocation != allocation.id for one in history.attempts)
        if not history.finished and (has_others or history.open_attempt is None):
            history = files.history(fresh=True)
        history = settled_history(files, history)
        _check_unfinished(history, allocation)
        attempt = history.open_attempt
        if attempt is not None and (source := files.copied_from(attempt.latest_record)):
            end_copied(files, attempt, _terms(history, ask_job).policy, history, source)
            continue
        if attempt is not None and attempt.claim is not None:
            if attempt.claim.allocation == allocation.id and attempt.claim.workers > 1:
                return Ticket(attempt.number, _terms(history, ask_job), attempt.claim, history, False, admitted_at)
            if _has_ended(files, history, attempt.number, attempt.claim, engine):
                lost = Outcome(Cause.LOST, f"its allocation {attempt.claim.allocation} ended without a verdict")
                policy = _terms(history, ask_job).policy
                stop_if_cancelled(files, engine, policy, history)
                history = files.history(fresh=True)
                give_verdict(files, attempt.number, policy, history, as_seen_from_outside(lost, history))
                continue
            raise TurnedAway(f"attempt {attempt.number} was started on {attempt.claim.process.host} and has not ended")

        if history.started and original_worker(files) is not None:
            raise TurnedAway("a worker of the original is running it")
        terms = _terms(history, ask_job)
        if attempt is None:
            _check_unannounced(history, terms.policy, force)
        number = history.next_number if attempt is None else attempt.number
        nodes, is_on_its_own = engine._sis_node_count(terms.rqmt), allocation.id.startswith(ON_ITS_OWN)
        if nodes > 1 and is_on_its_own:
            raise TurnedAway(f"it needs {nodes} nodes, which only an engine can start. Run it with `sis manager`")
        spares = 0 if is_on_its_own else engine._sis_worker_count(terms.rqmt) - nodes
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        origin = _copies.origin_of(files.job_folder)
        claim = Claim(allocation.id, engine._sis_kind, ProcessId.own(), nodes, gpus, time.time(), spares, origin)
        if files.publish(number, claim):
            return Ticket(number, terms, claim, history, True, admitted_at)


ON_ITS_OWN = "own-"  # starts the allocation id of a worker whose engine names none


def _has_ended(files: TaskFiles, history: History, number: int, claim: Claim, engine: EngineBase) -> bool:
    if engine._sis_is_requeue_of(claim):
        return True
    # Each surplus worker of an array comes this way, so the scheduler is asked only if there is reason to doubt.
    if files.silent_s(number) <= gs.HEARTBEAT_TIMEOUT:
        return False
    return engine._sis_state_of(claim, _Submitted.of(None, files, history)) in (gs.STATE_UNKNOWN, _NEVER_LISTED)


def _terms(history: History, ask_job: Callable[[], Terms]) -> Terms:
    intent = history.last_intent
    return ask_job() if intent is None else Terms(intent.policy, intent.rqmt)


def _check_unfinished(history: History, allocation: _Allocation) -> None:
    if history.finished:
        raise TurnedAway("it is finished")
    if history.stopped:
        raise TurnedAway(STOPPED_BY_USER)
    if any(a.verdict and a.claim and a.claim.allocation == allocation.id for a in history.attempts):
        raise TurnedAway("the attempt of this allocation has already ended")


def _check_unannounced(history: History, policy: Policy, force: bool) -> None:
    decision = decide(policy, history)
    queued_by_original = not history.attempts and not history.error
    if decision.step is not Step.SUBMIT and not queued_by_original and not force:
        raise TurnedAway(f"its state is {decision.state}. To run it again all the same, add --force_resume")
