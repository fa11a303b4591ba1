"""Tasks that an earlier manager left running on this machine, which today's config may no longer mention."""

import contextlib
import logging
import os
import time

from sisyphus import global_settings as gs
from sisyphus.attempts.foreign import LocalWorker, running_here
from sisyphus.attempts.lease import beat_interval_s
from sisyphus.attempts.observer import workers_of
from sisyphus.backend import Handle, Resources
from sisyphus.backend.adapter import backend_of
from sisyphus.base.errors import UserError
from sisyphus.engine import EngineBase, members
from sisyphus.store.job_folder import JobFolder, work_dir_path

_MOST_NAMED = 10


def adopt_orphans(engine: EngineBase) -> None:
    """Their slots stay taken until they end, so that no GPU is handed out twice."""
    workers = list(running_here())
    _await_end([worker for worker in workers if not worker.has_folder])
    tasks = {(one.job_id, one.task_name, one.task_id): one for one in workers if one.has_folder}
    adopted = []
    for worker in tasks.values():
        with contextlib.suppress(OSError, UserError):  # if the graph has this job, it is reported there
            if _adopt(engine, worker):
                adopted.append(worker)
    for worker in adopted[:_MOST_NAMED]:
        task = f"{worker.task_name}.{worker.task_id} of {os.path.join(gs.WORK_DIR, worker.job_id)}"
        logging.info("Adopted task %s from an earlier manager. To stop it: kill %d", task, worker.process.pid)


def _adopt(engine: EngineBase, worker: LocalWorker) -> bool:
    files = JobFolder(os.path.join(work_dir_path(), worker.job_id)).task(worker.task_name, worker.task_id)
    attempt = files.history().open_attempt
    if attempt is None or attempt.intent is None or attempt.claim is None or attempt.intent.submitter.is_alive():
        return False
    member = members(engine).get(attempt.intent.engine_key)
    workers = workers_of(files, attempt.number, attempt.claim)
    alive = {one.process.pid: one.gpus for one in workers if one.process.is_alive()}
    if member is not None:
        handle = Handle(f"{worker.job_id}.{worker.task_name}", worker.task_id)
        backend_of(member).watcher.adopt(handle, Resources(attempt.intent.rqmt), alive)
    return member is not None and bool(alive)


def _await_end(workers: list[LocalWorker]) -> None:
    """They stop at their next heartbeat. Until then their tasks would write into any new folder of the same name."""
    if workers:
        logging.info("Waiting for the task of %s to stop, whose folder was removed.", workers[0].job_id)
    deadline = time.monotonic() + 3 * beat_interval_s(gs.HEARTBEAT_TIMEOUT)
    while any(worker.process.is_alive() for worker in workers) and time.monotonic() < deadline:
        time.sleep(0.05)
