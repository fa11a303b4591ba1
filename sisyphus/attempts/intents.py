"""Puts the intent to submit task ids on record, before any backend hears of it."""

import dataclasses
import logging
import os
import time
from collections.abc import Iterable
from typing import NamedTuple

from sisyphus import global_settings as gs
from sisyphus.attempts.policy import decide
from sisyphus.attempts.verdicts import cancel_unclaimed, settled_history
from sisyphus.backend import Backend, Submission
from sisyphus.backend.requirements import Planned, plan_submission
from sisyphus.base import copies, filesystem
from sisyphus.base.process import ProcessId
from sisyphus.base.settings_files import work_dir_path
from sisyphus.engine import EngineBase
from sisyphus.job import Job
from sisyphus.model.job_progress import check_inputs_still_finished
from sisyphus.provenance.staging import prepare_code
from sisyphus.store import removals
from sisyphus.store.job_folder import folder_of
from sisyphus.store.records import Cause, Intent, Outcome, Step
from sisyphus.store.task_files import History
from sisyphus.task import Task, files_of, job_of, policy_of


class Batch(NamedTuple):
    """Ids of one task with equal resources, whose intents are written."""

    task: Task
    backend: Backend
    template: Submission  # without ids
    bundle_size: int
    completed_fraction: float | None
    attempts: dict[int, int]  # by task id

    def submission(self, task_ids: Iterable[int]) -> Submission:
        return dataclasses.replace(self.template, task_ids=list(task_ids))


def announce(engine: EngineBase, task: Task, task_ids: Iterable[int], set_up: bool) -> list[Batch]:
    """Leaves out ids that are no longer to be submitted, or that another manager has just taken."""
    job = job_of(task)
    histories = {
        task_id: history
        for task_id, history in _fresh_histories(task, list(task_ids)).items()
        if history.open_attempt is None and decide(policy_of(task), history).step is Step.SUBMIT
    }
    if not histories:
        return []
    for task_id, history in histories.items():
        if history.last is not None and (source := files_of(task, task_id).copied_from(history.last.latest_record)):
            copies.separate(folder_of(job).path, source)
    prepare_code(job)
    environment = job._sis_environment
    plans = {task_id: plan_submission(engine, task, task_id, history) for task_id, history in histories.items()}
    call = task.get_worker_call()
    fraction = job.completed_fraction()
    fraction = None if fraction is None else float(fraction)
    resumed = any(history.started for history in histories.values())
    if set_up or resumed or job._sis_environment is not environment:  # the hooks above may have called set_env
        job._sis_setup_directory(force=True)

    _tell_what_was_raised(task, plans, histories)
    origin, work_dir = copies.origin_of(folder_of(job).path), os.path.realpath(work_dir_path())
    batches: list[Batch] = []
    for task_id, plan in plans.items():
        backend, resources = plan.backend, plan.resources
        number, cluster = histories[task_id].next_number, plan.placement.cluster
        intent = Intent(
            submitter=ProcessId.own(),
            engine=backend.kind,
            engine_key=plan.key,
            asked=plan.asked,
            raised=plan.raised,
            rqmt=resources.as_dict(),
            policy=policy_of(task),
            completed_fraction=fraction,
            time=time.time(),
            origin=origin,
            cluster=cluster,
            work_dir=work_dir,
            notify_on=_notify_on(),
        )
        if files_of(task, task_id).publish(number, intent):
            batch = next(
                (one for one in batches if one.backend is backend and one.template.resources == resources), None
            )
            if batch is None:
                batch = Batch(task, backend, plan.submission(task, (), call), plan.placement.bundle_size, fraction, {})
                batches.append(batch)
            batch.attempts[task_id] = number
    if sum(len(batch.attempts) for batch in batches) < len(plans):
        folder_of(job).refresh_records()  # or we would lose the same race until this host's cache runs out
    if batches := _unless_finished(task, batches):
        _secure_inputs(job, batches)
    return batches


def _secure_inputs(job: Job, batches: list[Batch]) -> None:
    """The intents keep away any removal that begins from now on. One that began earlier is stopped, or has won."""
    try:
        removals.protect_inputs(folder_of(job).path)
        check_inputs_still_finished(job)
    except Exception:
        for batch in batches:
            withdraw(batch, list(batch.attempts), "one of its inputs was taken away")
        raise


def _fresh_histories(task: Task, task_ids: list[int]) -> dict[int, History]:
    """A cached listing may hide an attempt or how it ended, and so may a marker that its worker died before writing."""
    folder = folder_of(job_of(task))
    before = folder.histories(task.name(), task_ids)
    with_attempts = [task_id for task_id, history in before.items() if history.attempts]
    if not with_attempts:
        return before
    filesystem.refresh(folder.path)
    for task_id in with_attempts:
        files_of(task, task_id).refresh_records()
    now = folder.histories(task.name(), task_ids)
    return {n: settled_history(files_of(task, n), now[n]) for n in now if now[n].attempts == before[n].attempts}


def _unless_finished(task: Task, batches: list[Batch]) -> list[Batch]:
    """Another manager may have finished the job, and archived the intents that would have kept ours out."""
    folder = folder_of(job_of(task))
    filesystem.refresh(folder.path)
    if not folder.is_finished():
        return batches
    for batch in batches:
        for task_id, number in batch.attempts.items():
            files_of(task, task_id).retract_intent(number)
    return []


def _tell_what_was_raised(task: Task, plans: dict[int, Planned], histories: dict[int, History]) -> None:
    changes = {
        f"{key}={plan.resources[key]:g} instead of {history.submissions[-1][key]:g}"
        for plan, history in ((plans[task_id], histories[task_id]) for task_id in plans)
        for key in ("mem", "time")
        if history.submissions and 0 < history.submissions[-1].get(key, 0) < plan.resources.get(key, 0)
    }
    if changes:
        logging.info("Task %s of %s now asks for %s.", task.name(), job_of(task), ", ".join(sorted(changes)))


def withdraw(batch: Batch, task_ids: list[int], why: str) -> None:
    for task_id in task_ids:
        files, outcome = files_of(batch.task, task_id), Outcome(Cause.WITHDRAWN, why)
        cancel_unclaimed(files, batch.attempts[task_id], policy_of(batch.task), files.history(), outcome)


def _notify_on() -> list[str]:
    kinds = gs.NOTIFY_ON if isinstance(gs.NOTIFY_ON, list | tuple | set | frozenset) else [gs.NOTIFY_ON]
    return sorted(filter(str.isalpha, map(str, kinds))) if gs.NOTIFY else []
