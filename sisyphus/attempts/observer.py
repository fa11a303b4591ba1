"""Finds out the state of task ids, and ends attempts whose worker is gone."""

import dataclasses
import os
import shlex
import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sisyphus import global_constants as s
from sisyphus import global_settings as gs
from sisyphus.attempts import foreign
from sisyphus.attempts.false_starts import outcome_of_false_start
from sisyphus.attempts.policy import Status, as_seen_from_outside, decide, judge, with_verdict
from sisyphus.attempts.verdicts import (
    WITHDRAWN,
    cancel_unclaimed,
    end_copied,
    give_verdict,
    outcome_of_copied,
    settled_history,
    stop_if_cancelled,
)
from sisyphus.backend import Answer, Backend, Handle, QueueState, Resources
from sisyphus.backend.adapter import backend_of, locate
from sisyphus.backend.handles import TaskHandle
from sisyphus.base import notices
from sisyphus.base.descendants import Shutdown, sweep_of
from sisyphus.base.errors import UserError
from sisyphus.base.notices import note
from sisyphus.base.process import Lease, ProcessId
from sisyphus.engine import EngineBase, route
from sisyphus.store.gang_files import RegistryFiles
from sisyphus.store.hints import heartbeat_of
from sisyphus.store.job_folder import folder_of
from sisyphus.store.records import Cause, Claim, Intent, Outcome, Rqmt, Step
from sisyphus.store.task_files import Attempt, History, TaskFiles
from sisyphus.task import Task, files_of, job_of, policy_of, typed_rqmt


class FoundWorker(NamedTuple):
    process: ProcessId
    gpus: str
    has_joined: bool = False  # from another allocation


_RUNNING = Status(s.STATE_RUNNING)
_QUEUED = Status(s.STATE_QUEUE)
_QUEUES_IN_A_MANAGER = ("local", "hosts")


@dataclasses.dataclass
class _Suspicion:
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
        self._suspicions: dict[str, _Suspicion] = {}  # by log

    def statuses(
        self, task: Task, task_ids: Iterable[int], histories: Mapping[int, History] | None = None
    ) -> dict[int, Status]:
        """`histories` are those of all the task's ids, if they have just been read."""
        backend = backend_of(route(self._engine, typed_rqmt(task))[1])
        found = {task_id: _if_reported(backend, task, task_id) for task_id in task_ids}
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
                self._drop_suspicion(files)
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

    def _suspicion(self, files: TaskFiles, number: int) -> _Suspicion:
        if files.log not in self._suspicions or self._suspicions[files.log].number != number:
            self._suspicions[files.log] = _Suspicion(number)
        return self._suspicions[files.log]

    def _drop_suspicion(self, files: TaskFiles) -> None:
        if not self._read_only:  # with no verdict written, the next look would take a lost attempt for alive again
            self._suspicions.pop(files.log, None)

    def _settled(self, files: TaskFiles, history: History) -> History:
        if not self._read_only:
            return settled_history(files, history)
        last = history.last
        return (
            with_verdict(history, last.number, last.verdict) if last and last.verdict and not last.marked else history
        )

    def _if_out_of_sight(self, files: TaskFiles, handle: TaskHandle, answer: Answer) -> Status | None:
        """What waits in a queue has no heartbeat. So where the backend cannot tell, only the user can."""
        why = why_unseen(handle, answer)
        if not why:
            return None
        job = os.path.relpath(files.job_folder)
        why += f". If it is no longer queued, give it up with: sis stop {shlex.quote(job)}"
        if not self._read_only:
            kind = f"unseen {handle.colleague} {handle.other_kind} {handle.cluster}"
            notices.warn(kind, f"Task {files.task_name} of {job}, and any like it, counts as queued: {why}", where="")
        return Status(s.STATE_QUEUE, why)

    def _status_between_attempts(self, task: Task, files: TaskFiles, history: History) -> Status:
        decision = decide(policy_of(task), history)
        # In a folder that was there before us, the original may have queued the task and left no trace of that.
        is_inherited = not job_of(task)._sis_is_set_up
        has_past = is_inherited or history.started or history.submissions
        if not has_past or decision.state in (s.STATE_FINISHED, s.STATE_ERROR):
            return Status(decision.state, decision.why)
        (backend, handle), is_due = locate(self._engine, task, files, history), decision.step is Step.SUBMIT
        may_be_foreign = not history.attempts or bool(foreign.original_usage(files))
        # After a copy, an engine that goes by names would list the other setup's job.
        is_copy = history.last is not None and files.copied_from(history.last.latest_record) is not None
        may_be_listed = may_be_foreign or (is_due and not is_copy and (is_inherited or _may_be_requeued(history)))
        is_due_to_start = is_due and _is_due_to_start(files, history)
        answer = backend.poll(handle) if may_be_listed or is_due_to_start else Answer(QueueState.UNLISTED)
        if may_be_listed and (status := _if_waiting_or_running(answer)):
            return _after_a_loss(history, status)
        is_unfinished = may_be_foreign and history.started and not history.error
        if is_unfinished and self._original_runs(files, history, backend, handle):
            return _RUNNING
        if is_due_to_start and (status := self._if_out_of_sight(files, handle, answer)):
            return status
        if is_due and history.submissions:
            ending = backend.ending(handle)
            if not self._read_only and stop_if_cancelled(files, ending, policy_of(task), history):
                decision = decide(policy_of(task), history._replace(stopped=True))
        return Status(decision.state, decision.why)

    def _original_runs(self, files: TaskFiles, history: History, backend: Backend, handle: Handle) -> bool:
        process = foreign.original_worker(files)
        if process is None:
            ran_locally = bool(history.submissions) and history.submissions[-1].get("engine_name") == "local"
            return foreign.original_was_recently_alive(files, ran_locally)
        rqmt = files.usage().get("requested_resources") or {}
        self._adopt(backend, handle, rqmt, [FoundWorker(process, foreign.visible_gpus(process))])
        return True

    def _adopt(self, backend: Backend, handle: Handle, rqmt: Rqmt, workers: list[FoundWorker]) -> None:
        if not self._read_only:
            backend.watcher.adopt(handle, Resources(rqmt), {worker.process.pid: worker.gpus for worker in workers})

    def _look_at(self, task: Task, files: TaskFiles, history: History, attempt: Attempt) -> Status | Outcome:
        """The status of an attempt that goes on, or the outcome of one that is over."""
        backend, handle = locate(self._engine, task, files, history, attempt.claim)
        if attempt.claim is not None:
            return self._look_at_claimed(files, history, attempt.number, attempt.claim, backend, handle)
        answer = backend.poll(handle)
        if status := _if_waiting_or_running(answer):
            self._suspicions.pop(files.log, None)
            return _after_a_loss(history, status)
        if attempt.intent is None:
            return WITHDRAWN
        return self._look_at_unlisted(files, attempt.number, attempt.intent, backend, handle, answer)

    def _look_at_unlisted(
        self, files: TaskFiles, number: int, intent: Intent, backend: Backend, handle: TaskHandle, answer: Answer
    ) -> Status | Outcome:
        ours = (handle.name, handle.task_id) in self.submitted
        submitter_alive = intent.submitter != ProcessId.own() and intent.submitter.is_alive()
        if submitter_alive:
            return _QUEUED  # it waits in that manager's engine, and is that manager's concern
        suspicion = self._suspicion(files, number)
        beat = heartbeat_of(intent.submitter) if submitter_alive is None else ""
        if suspicion.unlisted_since is None or (beat and beat != suspicion.submitters_beat):
            suspicion.unlisted_since, suspicion.submitters_beat = time.monotonic(), beat
        unlisted_s = time.monotonic() - suspicion.unlisted_since
        if not ours and (status := self._if_out_of_sight(files, handle, answer)):
            return status
        if submitter_alive is None and unlisted_s < gs.HEARTBEAT_TIMEOUT:
            return _QUEUED
        answer = backend.poll(dataclasses.replace(handle, missing_s=unlisted_s))
        if _if_waiting_or_running(answer) or answer.state is QueueState.CANNOT_TELL:
            return _QUEUED
        if not ours and (backend.queues_in_manager or files.engine_output() is None):
            return WITHDRAWN
        ending = answer.reason or "its worker ended before the task had started"
        if answer.state is QueueState.REJECTED:
            return Outcome(Cause.FAILED, ending)
        return outcome_of_false_start(files, number, files.history(), ending)

    def _look_at_claimed(
        self, files: TaskFiles, history: History, number: int, claim: Claim, backend: Backend, handle: Handle
    ) -> Status | Outcome:
        if claim.allocation is None:
            return WITHDRAWN
        workers = workers_of(files, number, claim)
        is_alive = {worker: worker.process.is_alive() for worker in workers}  # None on another host
        if alive := [worker for worker in workers if is_alive[worker]]:
            self._adopt(backend, handle, history.last_intent.rqmt if history.last_intent else {}, alive)
            return _RUNNING
        answer = backend.poll(handle)
        if answer.state is not QueueState.RUNNING and _may_outlive_allocation(files, number, is_alive):
            answer = Answer(QueueState.UNLISTED, answer.reason)
        if answer.state is QueueState.QUEUED:  # the next worker will write the verdict
            return _queued_again(f"its run on {claim.process.host} was lost", answer.reason)
        if answer.is_listed:
            return Status(answer.state.value)
        if answer.state is QueueState.NO_ANSWER:
            return _RUNNING
        has_ended = answer.state in (QueueState.ENDED, QueueState.REJECTED)
        if answer.state is QueueState.UNLISTED:  # two weak signs make a proof
            has_ended = files.silent_s(number) > gs.HEARTBEAT_TIMEOUT
        if not has_ended and None in is_alive.values():
            by_name = dataclasses.replace(handle, allocation=None)
            if self._lease_holds(files, number) or backend.poll(by_name).state is QueueState.RUNNING:
                return _RUNNING
        if not self._swept(files, number, claim.allocation, workers):
            return _RUNNING
        return Outcome(Cause.LOST, answer.reason or f"its worker on {claim.process.host} was killed or lost")

    def _lease_holds(self, files: TaskFiles, number: int) -> bool:
        suspicion = self._suspicion(files, number)
        lease = suspicion.lease = suspicion.lease or Lease(gs.HEARTBEAT_TIMEOUT)
        can_write = self._read_only or files.can_write() or bool(files.why_unwritable())
        lease.observe(files.heartbeat(number), time.monotonic(), can_write)
        return not lease.expired

    def _swept(self, files: TaskFiles, number: int, allocation: str, workers: list[FoundWorker]) -> bool:
        """What a killed worker left running must be gone before its task may start again."""
        if self._read_only or not any(worker.process.is_local for worker in workers):
            return True
        suspicion = self._suspicion(files, number)
        suspicion.sweep = suspicion.sweep or sweep_of(allocation, gs.STOP_GRACE_PERIOD)
        return suspicion.sweep.advance()

    def _end(self, task: Task, files: TaskFiles, seen: Attempt, outcome: Outcome) -> History:
        self._drop_suspicion(files)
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


def _may_outlive_allocation(files: TaskFiles, number: int, is_alive: Mapping[FoundWorker, bool | None]) -> bool:
    """Nodes that have joined from other allocations may go on alone."""
    has_joined = any(worker.has_joined and alive is None for worker, alive in is_alive.items())
    return has_joined and files.silent_s(number) <= gs.HEARTBEAT_TIMEOUT


def _if_reported(backend: Backend, task: Task, task_id: int) -> Status | None:
    """No file need be read about an id whose end its backend will report."""
    name = task.task_name()
    if not backend.watcher.reports_end_of(name, task_id):
        return None
    return _if_waiting_or_running(backend.poll(TaskHandle(name, task_id, task=task)))


def _if_waiting_or_running(answer: Answer) -> Status | None:
    """For an id that no worker has claimed."""
    if answer.is_listed:
        return Status(answer.state.value, answer.reason)
    return _QUEUED if answer.state is QueueState.NO_ANSWER else None


def _after_a_loss(history: History, status: Status) -> Status:
    verdict = next((attempt.verdict for attempt in reversed(history.attempts) if attempt.verdict), None)
    if status.state == s.STATE_QUEUE and verdict is not None and verdict.outcome.cause is Cause.LOST:
        return _queued_again(verdict.outcome.detail, status.why)
    return status


def _queued_again(loss: str, reason: str) -> Status:
    return Status(s.STATE_QUEUE, f"{loss}, so it is queued again" + (f", and waits: {reason}" if reason else ""))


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
    has_saved_in_time = (
        last.verdict is not None and last.verdict.outcome.planned and last.verdict.step is not Step.PAUSE
    )
    return goes_on and has_saved_in_time and not last.reopened


def why_unseen(handle: TaskHandle, answer: Answer) -> str:
    """Why a submission may be alive although it is not listed. Empty if it is gone, or waits inside a manager."""
    if answer.is_listed or answer.state is QueueState.NO_ANSWER or handle.other_kind in _QUEUES_IN_A_MANAGER:
        return ""
    if handle.other_kind is not None:
        return f"it was submitted to {handle.other_kind}, and settings.py has no such engine"
    return (answer.reason or "its engine cannot tell") if answer.state is QueueState.CANNOT_TELL else ""


def workers_of(files: TaskFiles, number: int, claim: Claim) -> list[FoundWorker]:
    owner = FoundWorker(claim.process, claim.gpus)
    if not claim.has_registry:
        return [owner]
    entries = RegistryFiles(files, number).entries()
    return list({owner, *(FoundWorker(entry.process, entry.gpus, bool(entry.request)) for entry in entries)})
