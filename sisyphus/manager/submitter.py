"""Works out how task ids are to be submitted, and puts that intent on record before any engine hears of it."""

import logging
import os
import time
from collections.abc import Iterable
from typing import NamedTuple

from sisyphus import global_settings as gs
from sisyphus.attempts.policy import decide
from sisyphus.attempts.verdicts import settled_history
from sisyphus.backend import containers, requirements
from sisyphus.base.errors import BadValue, UserError
from sisyphus.base.process import ProcessId
from sisyphus.engine import EngineBase, Refused, with_engine_key
from sisyphus.job import Job
from sisyphus.manager.observer import Observer
from sisyphus.manager.outbox import Batch, Outbox, withdraw
from sisyphus.manager.scheduler import TO_SUBMIT
from sisyphus.model.job_parts import folder_of
from sisyphus.model.job_progress import check_inputs_still_finished
from sisyphus.provenance.staging import prepare_code
from sisyphus.rendezvous.addresses import port_range
from sisyphus.store import copies, faulty_hosts, filesystem, removals
from sisyphus.store.job_folder import work_dir_path
from sisyphus.store.records import Intent, Rqmt, Step
from sisyphus.store.task_files import History
from sisyphus.task import Task, files_of, job_of, needs_of, origin_of, policy_of, typed_rqmt


class Planned(NamedTuple):
    """What is to be submitted for one task id, and where."""

    key: str | None  # the engine's name in a selector
    engine: EngineBase
    asked: Rqmt
    raised: Rqmt
    final: Rqmt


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
    for task_id, (key, member, asked, raised, rqmt) in plans.items():
        number, cluster = histories[task_id].next_number, member._sis_cluster_for(rqmt)
        intent = Intent(
            ProcessId.own(), member._sis_kind, key, asked, raised, rqmt, policy_of(task), fraction, time.time()
        )._replace(origin=origin, cluster=cluster, work_dir=work_dir)
        if files_of(task, task_id).publish(number, intent):
            taker = member._sis_on(cluster)
            batch = next((batch for batch in batches if batch.engine is taker and batch.rqmt == rqmt), None)
            if batch is None:
                argv = containers.worker_call(with_engine_key(call, key), task, rqmt)
                batches.append(batch := Batch(task, taker, argv, rqmt, fraction, {}))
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
        f"{key}={plan.final[key]:g} instead of {history.submissions[-1][key]:g}"
        for plan, history in ((plans[task_id], histories[task_id]) for task_id in plans)
        for key in ("mem", "time")
        if history.submissions and 0 < history.submissions[-1].get(key, 0) < plan.final.get(key, 0)
    }
    if changes:
        logging.info("Task %s of %s now asks for %s.", task.name(), job_of(task), ", ".join(sorted(changes)))


def plan_submission(selector: EngineBase, task: Task, task_id: int, history: History) -> Planned:
    """The engine that the recipe names gives the defaults. The one that the hooks name gets the task."""
    named = selector._sis_route(typed_rqmt(task))[1]
    plan = requirements.requirements(selector, task, task_id, history, update=True)
    final = plan.final if type(named).get_rqmt is EngineBase.get_rqmt else named.get_rqmt(task, task_id)
    if policy_of(task).recovery is not None and (faulty := faulty_hosts.current()):
        final = final | {"avoid": faulty}
    try:
        key, engine = selector._sis_route(final)
        final = containers.checked(engine, task, final)
        if objection := requirements.objection(type(engine).__name__, engine._sis_capabilities, final, needs_of(task)):
            raise Refused(objection)
        if engine._sis_worker_count(final) > 1:
            port_range(gs.MASTER_PORT_RANGE)
        return Planned(key, engine, plan.asked, plan.raised, engine._sis_fit(task, final, plan.asked))
    except (Refused, BadValue) as refusal:
        raise UserError(f"{origin_of(task)}: task {task.name()!r} is refused: {refusal}") from None


def submit_ready_ids(engine: EngineBase, task: Task, set_up: bool = True) -> list[int]:
    """A single submission, outside a manager. Returns the ids that the engine took."""
    statuses = Observer(engine).statuses(task, task.task_ids())
    outbox = Outbox(patience_s=None)
    for batch in announce(engine, task, [n for n, status in statuses.items() if status.state in TO_SUBMIT], set_up):
        outbox.add(batch)
    taken: list[int] = []
    try:
        while sent := list(outbox.send(more_to_come=False)):
            for _, task_ids, error in sent:
                if error is not None:
                    raise error
                taken += task_ids
    finally:
        outbox.withdraw_all("the engine deferred it")
    return taken
