"""Finds out the state of task ids, and ends attempts whose worker is gone."""

import dataclasses
import itertools
import os
import shlex
import time
from collections.abc import Iterable, Mapping

from sisyphus import global_constants as s
from sisyphus import global_settings as gs
from sisyphus.attempts import foreign
from sisyphus.attempts.lease import Lease
from sisyphus.attempts.logs import note
from sisyphus.attempts.policy import as_seen_from_outside, decide, judge, with_verdict
from sisyphus.attempts.verdicts import (
    WITHDRAWN,
    cancel_unclaimed,
    end_copied,
    give_verdict,
    outcome_of_copied,
    settled_history,
    stop_if_cancelled,
)
from sisyphus.base import notices
from sisyphus.base.descendants import Shutdown, sweep_of
from sisyphus.base.errors import UserError
from sisyphus.base.process import ProcessId
from sisyphus.engine import NEVER_LISTED, EngineBase, FoundWorker, Submitted
from sisyphus.manager.events import Status
from sisyphus.manager.scheduler import WITH_ENGINE
from sisyphus.model.job_parts import folder_of
from sisyphus.store.inbox import heartbeat_of
from sisyphus.store.records import Cause, Claim, Intent, Outcome, Rqmt, Step
from sisyphus.store.registry_files import RegistryFiles
from sisyphus.store.task_files import Attempt, History, TaskFiles
from sisyphus.task import Task, files_of, job_of, policy_of, typed_rqmt

_RUNNING = Status(s.STATE_RUNNING)
_QUEUED = Status(s.STATE_QUEUE)
_QUEUES_IN_A_MANAGER = ("local", "hosts")


@dataclasses.dataclass
class _Doubt:
    """What has to be remembered between two looks at an attempt that may be over."""

    number: int
    unlisted_since: float | None = None
    submitters_beat: str = ""
    lease: Lease | None = None
    sweep: Shutdown | None = None


class Observer:
    def __init__(self, engine: EngineBase, read_only: bool = False) -> None:
        self.submitted: set[tuple[str, int]] = set()  # by this manager, and not yet over: task name and id
        self._engine = engine
        self._read_only = read_only
        self._doubts: dict[str, _Doubt] = {}  # by log

    def statuses(
        self, task: Task, task_ids: Iterable[int], histories: Mapping[int, History] | None = None
    ) -> dict[int, Status]:
        """`histories` are those of all the task's ids, if they have just been read."""
        name, engine = task.task_name(), self._engine._sis_route(typed_rqmt(task))[1]
        found = {
            n: Status(engine.task_state(task, n)) if engine._sis_reports_end_of(name, n) else None for n in task_ids
        }
        unknown = [task_id for task_id, status in found.items() if status is None]
        if histories is None:
            histories = folder_of(job_of(task)).histories(task.name(), unknown) if unknown else {}
        return {n: status or self._status(task, files_of(task, n), histories[n]) for n, status in found.items()}

    def _status(self, task: Task, files: TaskFiles, history: History) -> Status:
        is_fresh = self._read_only
        while True:
            history = self._settled(files, history)
            attempt = history.open_attempt
            if attempt is None and not is_fresh and _fails_unexpectedly(task, history):
                history, is_fresh = files.history(fresh=True), True
                continue
            if attempt is None or history.finished:
                self.submitted.discard((task.task_name(), files.task_id))
                self._drop_doubt(files)
                return self._status_between_attempts(task, files, history)
            source = files.copied_from(attempt.latest_record)
            if source is not None and not self._read_only:
                end_copied(files, attempt, policy_of(task), history, source)
                history = files.history(fresh=True)
                continue
            found = outcome_of_copied(attempt, source) if source else self._look_at(task, files, history, attempt)
            if isinstance(found, Status):
                return found
            history = self._end(task, files, attempt, found)

    def _doubt(self, files: TaskFiles, number: int) -> _Doubt:
        if files.log not in self._doubts or self._doubts[files.log].number != number:
            self._doubts[files.log] = _Doubt(number)
        return self._doubts[files.log]

    def _drop_doubt(self, files: TaskFiles) -> None:
        if not self._read_only:  # with no verdict written, the next look would take a lost attempt for alive again
            self._doubts.pop(files.log, None)

    def _settled(self, files: TaskFiles, history: History) -> History:
        if not self._read_only:
            return settled_history(files, history)
        last = history.last
        return (
            with_verdict(history, last.number, last.verdict) if last and last.verdict and not last.marked else history
        )

    def engine_of(self, task: Task, files: TaskFiles, history: History) -> tuple[EngineBase, Submitted]:
        """The one to ask about this id, and what it has been told to look for."""
        engine, submitted = self._engine._sis_last_used(task, history), Submitted.of(task.task_name(), files, history)
        engine._sis_look_for(submitted)
        return engine, submitted

    def _if_out_of_sight(self, files: TaskFiles, engine: EngineBase, submitted: Submitted) -> Status | None:
        """What waits in a queue has no heartbeat. So where the engine cannot tell, only the user can."""
        why = why_unseen(engine, submitted)
        if not why:
            return None
        job = os.path.relpath(files.job_folder)
        why += f". If it is no longer queued, give it up with: sis stop {shlex.quote(job)}"
        if not self._read_only:
            kind = f"unseen {submitted.uid} {submitted.kind} {submitted.cluster}"
            notices.warn(kind, f"Task {files.task_name} of {job}, and any like it, counts as queued: {why}", where="")
        return Status(s.STATE_QUEUE, why)

    def _status_between_attempts(self, task: Task, files: TaskFiles, history: History) -> Status:
        decision = decide(policy_of(task), history)
        # In a folder that was there before us, the original may have queued the task and left no trace of that.
        is_inherited = not job_of(task)._sis_is_set_up
        has_past = is_inherited or history.started or history.submissions
        if not has_past or decision.state in (s.STATE_FINISHED, s.STATE_ERROR):
            return Status(decision.state, decision.why)
        (engine, submitted), is_due = self.engine_of(task, files, history), decision.step is Step.SUBMIT
        may_be_foreign = not history.attempts or bool(foreign.original_usage(files))
        # After a copy, an engine that goes by names would list the other setup's job.
        is_copy = history.last is not None and files.copied_from(history.last.latest_record) is not None
        may_be_listed = may_be_foreign or (is_due and not is_copy and (is_inherited or _may_be_requeued(history)))
        if may_be_listed and (state := engine.task_state(task, files.task_id)) in WITH_ENGINE:
            return Status(state)
        is_unfinished = may_be_foreign and history.started and not history.error
        if is_unfinished and self._original_runs(task, files, history, engine):
            return _RUNNING
        if is_due and _is_due_to_start(files, history) and (status := self._if_out_of_sight(files, engine, submitted)):
            return status
        if is_due and history.submissions:
            engine._sis_expect_end(history.submissions[-1], files.task_id)
            if not self._read_only and stop_if_cancelled(files, engine, policy_of(task), history):
                decision = decide(policy_of(task), history._replace(stopped=True))
        return Status(decision.state, decision.why)

    def _original_runs(self, task: Task, files: TaskFiles, history: History, engine: EngineBase) -> bool:
        process = foreign.original_worker(files)
        if process is None:
            ran_locally = bool(history.submissions) and history.submissions[-1].get("engine_name") == "local"
            return foreign.original_was_recently_alive(files, ran_locally)
        rqmt = files.usage().get("requested_resources") or {}
        self._adopt(engine, task, files, rqmt, [FoundWorker(process, foreign.visible_gpus(process))])
        return True

    def _adopt(self, engine: EngineBase, task: Task, files: TaskFiles, rqmt: Rqmt, workers: list[FoundWorker]) -> None:
        if not self._read_only:
            engine._sis_adopt(task.task_name(), files.task_id, rqmt, workers)

    def _look_at(self, task: Task, files: TaskFiles, history: History, attempt: Attempt) -> Status | Outcome:
        """The status of an attempt that goes on, or the outcome of one that is over."""
        engine, submitted = self.engine_of(task, files, history)
        if attempt.claim is not None:
            return self._look_at_claimed(task, files, history, attempt.number, attempt.claim, engine, submitted)
        state = engine.task_state(task, files.task_id)
        if state in WITH_ENGINE:
            self._doubts.pop(files.log, None)
            return Status(state, engine._sis_why_waiting(task, files.task_id))
        if attempt.intent is None:
            return WITHDRAWN
        found = self._look_at_unlisted(task, files, attempt.number, attempt.intent, engine, submitted)
        if isinstance(found, Outcome) and found.cause is Cause.NEVER_STARTED and history.submissions:
            return engine._sis_explain_no_start(history.submissions[-1], files.task_id, found)
        return found

    def _look_at_unlisted(
        self, task: Task, files: TaskFiles, number: int, intent: Intent, engine: EngineBase, submitted: Submitted
    ) -> Status | Outcome:
        ours = (task.task_name(), files.task_id) in self.submitted
        submitter_alive = intent.submitter != ProcessId.own() and intent.submitter.is_alive()
        if submitter_alive:
            return _QUEUED  # it waits in that manager's engine, and is that manager's concern
        doubt = self._doubt(files, number)
        beat = heartbeat_of(intent.submitter) if submitter_alive is None else ""
        if doubt.unlisted_since is None or (beat and beat != doubt.submitters_beat):
            doubt.unlisted_since, doubt.submitters_beat = time.monotonic(), beat
        unlisted_s = time.monotonic() - doubt.unlisted_since
        if not ours and (status := self._if_out_of_sight(files, engine, submitted)):
            return status
        if submitter_alive is None and unlisted_s < gs.HEARTBEAT_TIMEOUT:
            return _QUEUED
        if not engine._sis_would_list(intent, unlisted_s) or engine.task_state(task, files.task_id) in WITH_ENGINE:
            return _QUEUED
        if not ours and (engine._sis_queue_dies_with_manager or files.engine_output() is None):
            return WITHDRAWN
        return Outcome(Cause.NEVER_STARTED, "its worker ended before the task had started")

    def _look_at_claimed(
        self,
        task: Task,
        files: TaskFiles,
        history: History,
        number: int,
        claim: Claim,
        engine: EngineBase,
        submitted: Submitted,
    ) -> Status | Outcome:
        if claim.allocation is None:
            return WITHDRAWN
        workers = workers_of(files, number, claim)
        answers = [worker.process.is_alive() for worker in workers]
        if any(answers):
            rqmt = history.last_intent.rqmt if history.last_intent else {}
            self._adopt(engine, task, files, rqmt, list(itertools.compress(workers, answers)))
            return _RUNNING
        state = engine._sis_state_of(claim, submitted)
        if state == NEVER_LISTED:  # two weak signs make a proof
            state = s.STATE_UNKNOWN if files.silent_s(number) > gs.HEARTBEAT_TIMEOUT else None
        if state is None and None in answers:
            alive = self._lease_holds(files, number) or engine.task_state(task, files.task_id) == s.STATE_RUNNING
            state = s.STATE_RUNNING if alive else None
        if state in WITH_ENGINE:
            return Status(state, engine._sis_why_waiting(task, files.task_id) if state == s.STATE_QUEUE else "")
        if not self._swept(files, number, claim.allocation, workers):
            return _RUNNING
        lost = Outcome(Cause.LOST, f"its worker on {claim.process.host} was killed or lost")
        return engine._sis_explain_loss(claim, lost)

    def _lease_holds(self, files: TaskFiles, number: int) -> bool:
        doubt = self._doubt(files, number)
        lease = doubt.lease = doubt.lease or Lease(gs.HEARTBEAT_TIMEOUT)
        can_write = self._read_only or files.can_write() or bool(files.why_unwritable())
        lease.observe(files.heartbeat(number), time.monotonic(), can_write)
        return not lease.expired

    def _swept(self, files: TaskFiles, number: int, allocation: str, workers: list[FoundWorker]) -> bool:
        """What a killed worker left running must be gone before its task may start again."""
        if self._read_only or not any(worker.process.is_local for worker in workers):
            return True
        doubt = self._doubt(files, number)
        doubt.sweep = doubt.sweep or sweep_of(allocation, gs.STOP_GRACE_PERIOD)
        return doubt.sweep.advance()

    def _end(self, task: Task, files: TaskFiles, seen: Attempt, outcome: Outcome) -> History:
        self._drop_doubt(files)
        history = files.history(fresh=not self._read_only)
        if history.open_attempt != seen:
            return history  # it has moved on since we looked
        outcome = as_seen_from_outside(outcome, history)
        if self._read_only:
            return with_verdict(history, seen.number, judge(policy_of(task), history, seen.number, outcome, 0))
        if why := files.why_unwritable():
            raise UserError(f"Task {task.name()!r} is over ({outcome.detail}), but cannot be taken up: {why}")
        end = give_verdict if seen.claim is not None else cancel_unclaimed
        if end(files, seen.number, policy_of(task), history, outcome) and history.started:
            note(files.log, f"The manager ended attempt {seen.number}: {outcome.detail}.")
        return files.history()


def _fails_unexpectedly(task: Task, history: History) -> bool:
    """As it looks if this host sees a new attempt's log, but not yet its claim."""
    verdict = history.last and history.last.verdict
    return bool(verdict and verdict.step is Step.SUBMIT and decide(policy_of(task), history).step is Step.FAIL)


def _may_be_requeued(history: History) -> bool:
    outcome, intent = history.last_outcome, history.last_intent
    return outcome is None or outcome.cause is not Cause.FAILED or bool(intent and intent.policy.recovery)


def _is_due_to_start(files: TaskFiles, history: History) -> bool:
    """With no intent of its own: the original has queued it, or it has saved in time for a requeue or its chain."""
    last, intent = history.last, history.last_intent
    if last is None:
        return bool(history.submissions) and not history.error and files.was_submitted_since_it_ran()
    goes_on = intent is not None and bool(intent.rqmt.get("requeue") or intent.rqmt.get("chain"))
    return goes_on and last.verdict is not None and last.verdict.outcome.planned and not last.reopened


def why_unseen(engine: EngineBase, submitted: Submitted) -> str:
    """Empty if a submission that the engine does not list is gone, or waits inside a manager."""
    if submitted.kind in (None, engine._sis_kind):
        return engine._sis_why_unseen(submitted)
    if submitted.kind in _QUEUES_IN_A_MANAGER:
        return ""
    return f"it was submitted to {submitted.kind}, and settings.py has no such engine"


def workers_of(files: TaskFiles, number: int, claim: Claim) -> list[FoundWorker]:
    owner = FoundWorker(claim.process, claim.gpus)
    if claim.workers <= 1:
        return [owner]
    entries = RegistryFiles(files, number).entries()
    return list({owner, *(FoundWorker(entry.process, entry.gpus) for entry in entries)})
