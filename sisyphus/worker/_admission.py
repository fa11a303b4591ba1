"""Decides whether this worker may run its task, and claims the attempt if so."""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

from sisyphus import global_settings as gs
from sisyphus._process import ProcessId
from sisyphus.engine import EngineBase, _Allocation
from sisyphus.rendezvous._lease import beat_interval_s
from sisyphus.store._records import Cause, Claim, Outcome, Policy, Rqmt, Step
from sisyphus.store._task_files import History, TaskFiles
from sisyphus.worker._foreign import original_worker
from sisyphus.worker._policy import STOPPED_BY_USER, decide
from sisyphus.worker._verdicts import give_verdict, settled_history


class Terms(NamedTuple):
    policy: Policy
    rqmt: Rqmt


class Ticket(NamedTuple):
    number: int
    terms: Terms
    nodes: int
    history: History
    is_owner: bool  # the others are further nodes of the same allocation

    @property
    def restart_count(self) -> int:
        causes = [attempt.verdict.outcome.cause for attempt in self.history.attempts if attempt.verdict is not None]
        return sum(cause.ran for cause in causes)

    def fencing_wait_s(self) -> float:
        """A worker declared lost may be alive on a host that was cut off. It stops at its next heartbeat."""
        last = next((attempt for attempt in reversed(self.history.attempts) if attempt.verdict is not None), None)
        if last is None or last.verdict is None or last.verdict.outcome.cause is not Cause.LOST or last.claim is None:
            return 0
        if last.claim.process.is_alive() is False:
            return 0
        wait_s = 2 * beat_interval_s(gs.HEARTBEAT_TIMEOUT)
        return min(max(last.verdict.time + wait_s - time.time(), 0), wait_s)


class TurnedAway(Exception):
    """The worker leaves, and touches neither markers nor logs."""


def admit(
    files: TaskFiles, engine: EngineBase, allocation: _Allocation, ask_job: Callable[[], Terms], force: bool
) -> Ticket:
    """`ask_job` is for a worker that no manager of ours announced. `force` lets it repeat a failed task."""
    while True:
        history = settled_history(files, files.history())
        _check_unfinished(history, allocation)
        attempt = history.open_attempt
        if attempt is not None and attempt.claim is not None:
            if attempt.claim.allocation == allocation.id and attempt.claim.nodes > 1:
                return Ticket(attempt.number, _terms(history, ask_job), attempt.claim.nodes, history, is_owner=False)
            if _has_ended(files, attempt.number, attempt.claim, engine):
                lost = Outcome(Cause.LOST, f"its allocation {attempt.claim.allocation} ended without a verdict")
                give_verdict(files, attempt.number, _terms(history, ask_job).policy, history, lost)
                continue
            raise TurnedAway(f"attempt {attempt.number} was started on {attempt.claim.process.host} and has not ended")

        if history.started and original_worker(files) is not None:
            raise TurnedAway("a worker of the original is running it")
        terms = _terms(history, ask_job)
        if attempt is None:
            _check_unannounced(history, terms.policy, force)
        number = history.next_number if attempt is None else attempt.number
        nodes = engine._sis_node_count(terms.rqmt)
        if nodes > 1 and allocation.id.startswith(ON_ITS_OWN):
            raise TurnedAway(f"it needs {nodes} nodes, which only an engine can start. Run it with `sis manager`")
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        if files.publish(number, Claim(allocation.id, engine._sis_kind, ProcessId.own(), nodes, gpus, time.time())):
            return Ticket(number, terms, nodes, history, is_owner=True)


ON_ITS_OWN = "own-"  # starts the allocation id of a worker whose engine names none


def _has_ended(files: TaskFiles, number: int, claim: Claim, engine: EngineBase) -> bool:
    if engine._sis_is_requeue_of(claim):
        return True
    # Each surplus worker of an array comes this way, so the scheduler is asked only if there is reason to doubt.
    return files.silent_s(number) > gs.HEARTBEAT_TIMEOUT and engine._sis_state_of(claim) == gs.STATE_UNKNOWN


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
