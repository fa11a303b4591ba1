"""Finds out the state of task ids, and ends attempts whose worker is gone."""

import dataclasses
import itertools
import time
from collections.abc import Iterable, Mapping

from sisyphus import global_constants as s
from sisyphus import global_settings as gs
from sisyphus._process import ProcessId
from sisyphus.engine import EngineBase, _Worker
from sisyphus.manager._events import Status
from sisyphus.manager._scheduler import WITH_ENGINE
from sisyphus.rendezvous._lease import Lease
from sisyphus.store._records import Cause, Claim, Intent, Outcome, Rqmt, Step
from sisyphus.store._registry_files import RegistryFiles
from sisyphus.store._task_files import Attempt, History, TaskFiles
from sisyphus.task import Task
from sisyphus.worker import _foreign
from sisyphus.worker._descendants import Shutdown, sweep_of
from sisyphus.worker._logs import note
from sisyphus.worker._policy import as_seen_from_outside, decide, judge, with_verdict
from sisyphus.worker._verdicts import WITHDRAWN, cancel_unclaimed, give_verdict, settled_history, stop_if_cancelled

_RUNNING = Status(s.STATE_RUNNING)
_QUEUED = Status(s.STATE_QUEUE)


@dataclasses.dataclass
class _Doubt:
    """What has to be remembered between two looks at an attempt that may be over."""

    number: int
    unlisted_since: float | None = None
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
        name, engine = task.task_name(), self._engine._sis_route(task._rqmt)[1]
        found = {
            n: Status(engine.task_state(task, n)) if engine._sis_reports_end_of(name, n) else None for n in task_ids
        }
        unknown = [task_id for task_id, status in found.items() if status is None]
        if histories is None:
            histories = task._job._sis_folder().histories(task.name(), unknown) if unknown else {}
        return {n: status or self._status(task, task._files(n), histories[n]) for n, status in found.items()}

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
            found = self._look_at(task, files, history, attempt)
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

    def _engine_of(self, task: Task, history: History) -> EngineBase:
        return self._engine._sis_last_used(task, history)

    def _status_between_attempts(self, task: Task, files: TaskFiles, history: History) -> Status:
        decision = decide(task._policy(), history)
        # In a folder that was there before us, the original may have queued the task and left no trace of that.
        is_inherited = not task._job._sis_is_set_up
        has_past = is_inherited or history.started or history.submissions
        if not has_past or decision.state in (s.STATE_FINISHED, s.STATE_ERROR):
            return Status(decision.state, decision.why)
        engine, is_due = self._engine_of(task, history), decision.step is Step.SUBMIT
        may_be_foreign = not history.attempts or bool(_foreign.original_usage(files))
        may_be_listed = may_be_foreign or (is_due and (is_inherited or _may_be_requeued(history)))
        if may_be_listed and (state := engine.task_state(task, files.task_id)) in WITH_ENGINE:
            return Status(state)
        is_unfinished = may_be_foreign and history.started and not history.error
        if is_unfinished and self._original_runs(task, files, history, engine):
            return _RUNNING
        if is_due and history.submissions:
            engine._sis_expect_end(history.submissions[-1], files.task_id)
            if not self._read_only and stop_if_cancelled(files, engine, task._policy(), history):
                decision = decide(task._policy(), history._replace(stopped=True))
        return Status(decision.state, decision.why)

    def _original_runs(self, task: Task, files: TaskFiles, history: History, engine: EngineBase) -> bool:
        process = _foreign.original_worker(files)
        if process is None:
            ran_locally = bool(history.submissions) and history.submissions[-1].get("engine_name") == "local"
            return _foreign.original_was_recently_alive(files, ran_locally)
        rqmt = files.usage().get("requested_resources") or {}
        self._adopt(engine, task, files, rqmt, [_Worker(process, _foreign.visible_gpus(process))])
        return True

    def _adopt(self, engine: EngineBase, task: Task, files: TaskFiles, rqmt: Rqmt, workers: list[_Worker]) -> None:
        if not self._read_only:
            engine._sis_adopt(task.task_name(), files.task_id, rqmt, workers)

    def _look_at(self, task: Task, files: TaskFiles, history: History, attempt: Attempt) -> Status | Outcome:
        """The status of an attempt that goes on, or the outcome of one that is over."""
        engine = self._engine_of(task, history)
        if attempt.claim is not None:
            return self._look_at_claimed(task, files, history, attempt.number, attempt.claim, engine)
        state = engine.task_state(task, files.task_id)
        if state in WITH_ENGINE:
            self._doubts.pop(files.log, None)
            return Status(state, engine._sis_why_waiting(task, files.task_id))
        if attempt.intent is None:
            return WITHDRAWN
        found = self._look_at_unlisted(task, files, attempt.number, attempt.intent, engine)
        if isinstance(found, Outcome) and found.cause is Cause.NEVER_STARTED and history.submissions:
            return engine._sis_explain_no_start(history.submissions[-1], files.task_id, found)
        return found

    def _look_at_unlisted(
        self, task: Task, files: TaskFiles, number: int, intent: Intent, engine: EngineBase
    ) -> Status | Outcome:
        ours = (task.task_name(), files.task_id) in self.submitted
        submitter_alive = intent.submitter != ProcessId.own() and intent.submitter.is_alive()
        if submitter_alive:
            return _QUEUED  # it waits in that manager's engine, and is that manager's concern
        doubt = self._doubt(files, number)
        if doubt.unlisted_since is None:
            doubt.unlisted_since = time.monotonic()
        unlisted_s = time.monotonic() - doubt.unlisted_since
        if submitter_alive is None and unlisted_s < gs.HEARTBEAT_TIMEOUT:
            return _QUEUED
        if not engine._sis_would_list(intent, unlisted_s) or engine.task_state(task, files.task_id) in WITH_ENGINE:
            return _QUEUED
        if not ours and (engine._sis_queue_dies_with_manager or files.engine_output() is None):
            return WITHDRAWN
        return Outcome(Cause.NEVER_STARTED, "its worker ended before the task had started")

    def _look_at_claimed(
        self, task: Task, files: TaskFiles, history: History, number: int, claim: Claim, engine: EngineBase
    ) -> Status | Outcome:
        if claim.allocation is None:
            return WITHDRAWN
        workers = workers_of(files, number, claim)
        answers = [worker.process.is_alive() for worker in workers]
        if any(answers):
            rqmt = history.last_intent.rqmt if history.last_intent else {}
            self._adopt(engine, task, files, rqmt, list(itertools.compress(workers, answers)))
            return _RUNNING
        state = engine._sis_state_of(claim)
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
        can_write = self._read_only or files.can_write()
        lease.observe(files.heartbeat(number), time.monotonic(), can_write)
        return not lease.expired

    def _swept(self, files: TaskFiles, number: int, allocation: str, workers: list[_Worker]) -> bool:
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
            return with_verdict(history, seen.number, judge(task._policy(), history, seen.number, outcome, 0))
        end = give_verdict if seen.claim is not None else cancel_unclaimed
        if end(files, seen.number, task._policy(), history, outcome) and history.started:
            note(files.log, f"The manager ended attempt {seen.number}: {outcome.detail}.")
        return files.history()


def _fails_unexpectedly(task: Task, history: History) -> bool:
    """As it looks if this host sees a new attempt's log, but not yet its claim."""
    verdict = history.last and history.last.verdict
    return bool(verdict and verdict.step is Step.SUBMIT and decide(task._policy(), history).step is Step.FAIL)


def _may_be_requeued(history: History) -> bool:
    outcome, intent = history.last_outcome, history.last_intent
    return outcome is None or outcome.cause is not Cause.FAILED or bool(intent and intent.policy.recovery)


def workers_of(files: TaskFiles, number: int, claim: Claim) -> list[_Worker]:
    owner = _Worker(claim.process, claim.gpus)
    if claim.workers <= 1:
        return [owner]
    entries = RegistryFiles(files, number).entries()
    return list({owner, *(_Worker(entry.process, entry.gpus) for entry in entries)})
