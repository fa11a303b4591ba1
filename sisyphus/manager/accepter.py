"""Ends trainings as finished at their newest checkpoint. A running one has its verdict from its own worker."""

import dataclasses
import time
from collections.abc import Sequence

from sisyphus import global_constants as s
from sisyphus import global_settings as gs
from sisyphus.attempts import acceptance
from sisyphus.attempts.acceptance import Wish
from sisyphus.attempts.observer import why_unseen
from sisyphus.attempts.policy import WITH_ENGINE, Status
from sisyphus.attempts.verdicts import give_verdict, newest_step, settled_history
from sisyphus.backend.adapter import locate
from sisyphus.base import filesystem
from sisyphus.base.errors import UserError
from sisyphus.base.process import ProcessId
from sisyphus.engine import process_engine
from sisyphus.job import Job
from sisyphus.manager.stopper import GENTLE, PAUSE_S, Cancel, Stopper, signal_workers
from sisyphus.model.job_progress import tasks_of
from sisyphus.model.traits import is_training
from sisyphus.store import archive, training_notes
from sisyphus.store.hints import notify_managers
from sisyphus.store.job_folder import JobFolder, folder_of
from sisyphus.store.records import Claim, Policy
from sisyphus.store.task_files import ERROR, STOPPED, Attempt, History, TaskFiles
from sisyphus.task import Task, files_of, policy_of


class NoTraining(UserError):
    pass


@dataclasses.dataclass
class Acceptance:
    """Of one job, as far as it has got."""

    name: str
    job: Job
    task_ids: dict[str, list[int]] = dataclasses.field(default_factory=dict)  # empty if there was nothing to do
    ended: bool = False
    step: int | None = None  # None if it got to its own end
    has_not_saved: bool = False  # it was running, and ends at a checkpoint that it did not save on request
    attempts: Sequence[Attempt] | None = None  # at the last look
    asked_at: float | None = None
    step_when_asked: int | None = None


class Accepter(Stopper):
    """Without a signal, a training is asked to save, and gets SIGTERM after its grace period."""

    def __init__(self, signal_name: str | None) -> None:
        super().__init__(signal_name or GENTLE)
        self.no_trainings: dict[str, str] = {}  # by name: the complaint
        self._wish = Wish.BY_SIGNAL if signal_name else Wish.WITHIN_GRACE
        self._waits = signal_name != GENTLE

    def accept(self, jobs: dict[str, Job]) -> list[Acceptance]:
        """Those that were not refused."""
        going = {name: Acceptance(name, job) for name, job in jobs.items()}
        while True:
            for one in [one for one in going.values() if not one.ended]:
                try:
                    self._advance(one)
                except NoTraining as error:
                    self.no_trainings[going.pop(one.name).name] = str(error)
                except UserError as error:
                    self.troubles.append(f"{going.pop(one.name).name} is not accepted: {error}")
            if all(one.ended or (one.asked_at is not None and not self._waits) for one in going.values()):
                return list(going.values())
            time.sleep(PAUSE_S)

    def _advance(self, one: Acceptance) -> None:
        folder = folder_of(one.job)
        found = None if folder.is_finished() else self._training_of(one)
        if found is None or found[3].state == s.STATE_FINISHED:
            record = training_notes.cut_short(folder.path)
            one.ended, one.step = True, record and record.step
            one.has_not_saved |= one.step is not None and one.step == one.step_when_asked
            return
        task, files, policy, status = found
        if why := files.why_unwritable():
            raise UserError(why)
        one.task_ids = {task.name(): [files.task_id]}
        history, before = settled_history(files, files.history(fresh=True)), one.attempts
        one.attempts = history.attempts
        claim = history.open_attempt and history.open_attempt.claim
        if history.finished or history.attempts != before:  # the status must be of these very attempts
            return
        if claim is None or claim.allocation is None or status.state not in WITH_ENGINE:
            self._accept_here(task, files, policy, history, status)
        elif one.asked_at is None:
            self._ask_worker(one, files, policy, history)
        else:
            self._check_worker(one, files, policy, time.monotonic() - one.asked_at)

    def _training_of(self, one: Acceptance) -> tuple[Task, TaskFiles, Policy, Status]:
        submitted = self._submitted_ids(one.job)
        if why := self.passed_over.pop(one.job._sis_id(), None):
            raise UserError(why)
        # As the config has them now, since `last_checkpoint` goes by those.
        present = {task.name(): task for task in tasks_of(one.job)} if submitted and type(one.job) is not Job else {}
        for task, task_id, status in submitted:
            if (policy := policy_of(present.get(task.name(), task))).checkpoints is not None:
                return task, files_of(task, task_id), policy, status
        if is_training(one.job):
            raise UserError("it has not started, so it has no checkpoint.")
        raise NoTraining(f"{one.name} is no training that has run, so it cannot be accepted. Omit --accept to stop it.")

    def _ask_worker(self, one: Acceptance, files: TaskFiles, policy: Policy, history: History) -> None:
        one.step_when_asked = newest_step(files, policy)
        if one.step_when_asked is None and not policy.resumable:
            raise UserError('it has no whole checkpoint, and with mode="disabled" it saves none. It goes on.')
        if one.step_when_asked is None and self._signal != GENTLE:
            raise UserError("it has no whole checkpoint yet, and goes on. Omit --signal, so that it is asked to save.")
        _let_later_tasks_start(files)
        acceptance.make_wish(files, self._wish, self._signal)
        one.asked_at = time.monotonic()
        assert history.open_attempt is not None
        signal_workers(files, history.open_attempt, self._signal)  # a scheduler might not wait for the verdict

    def _check_worker(self, one: Acceptance, files: TaskFiles, policy: Policy, waited_s: float) -> None:
        wish = acceptance.wish_of(files)
        one.has_not_saved |= wish is Wish.OVERDUE
        if wish is None and newest_step(files, policy) is None:
            raise UserError("it has no whole checkpoint, and saved none on request. Omit --accept to stop it.")
        if wish is None:
            raise UserError("the request was taken back before it had saved. Try again.")
        grace_s = max(gs.STOP_GRACE_PERIOD, (policy.recovery and policy.recovery.grace) or 0)
        if waited_s > 2 * (grace_s + gs.HEARTBEAT_TIMEOUT):
            raise UserError("it did not end in time. Try again with --signal KILL.")

    def _accept_here(self, task: Task, files: TaskFiles, policy: Policy, history: History, status: Status) -> None:
        """No worker has it. If one is quicker, the next round finds that."""
        step, attempt = newest_step(files, policy), history.open_attempt
        if step is None:
            raise UserError("it has no whole checkpoint. Omit --accept to stop it.")
        number = history.next_number if attempt is None else attempt.number
        backend, handle = locate(process_engine(), task, files, history)
        _let_later_tasks_start(files)
        keep_out = Claim(None, "", ProcessId.own(), nodes=0, gpus="", time=time.time())
        outcome = acceptance.accepted(
            files, policy, step
        )  # first, since a manager withdraws a claim that it finds open
        is_ours = (attempt is not None and attempt.claim is not None) or files.publish(number, keep_out)
        if not (is_ours and give_verdict(files, number, policy, history, outcome)):
            return
        filesystem.remove(files.path(ERROR))
        notify_managers(files)
        if status.state in WITH_ENGINE and backend.cancel_signal is not None:  # if not, its worker will be turned away
            unseen = why_unseen(handle, backend.poll(handle))
            self._cancel(Cancel(backend, handle.name, handle.colleague, unseen, heeds_marker=True), [handle])


def _let_later_tasks_start(files: TaskFiles) -> None:
    """An earlier stop may have marked them."""
    folder = JobFolder(files.job_folder)
    for task_name, task_id in archive.stopped_ids(folder):
        if task_name != files.task_name:
            filesystem.remove(folder.task(task_name, task_id).path(STOPPED))
