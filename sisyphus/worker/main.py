"""`sis worker`: claims one attempt of one task id and supervises it."""

import argparse
import contextlib
import logging
import os
import signal
import time
from typing import NamedTuple, NoReturn

from sisyphus import global_settings as gs
from sisyphus.attempts.claims import (
    ON_ITS_OWN,
    ClaimedAttempt,
    ClaimRefused,
    TaskSpec,
    admit,
    admit_to_running,
    await_predecessor,
)
from sisyphus.backend import Allocation, Resources
from sisyphus.backend.adapter import backend_of
from sisyphus.base import settings_files
from sisyphus.base.errors import UserError
from sisyphus.base.ipc import STOP_SIGNALS, Channel, Signals
from sisyphus.engine import EngineBase
from sisyphus.store.job_folder import JobFolder
from sisyphus.store.records import Cause, Policy
from sisyphus.store.task_files import TaskFiles
from sisyphus.worker import children, start_up, task_process
from sisyphus.worker.children import SUPERVISOR_VARIABLE, Children
from sisyphus.worker.generation import grace_s
from sisyphus.worker.supervisor import OutputMode, Supervisor


class Served(NamedTuple):
    status: int
    is_free: bool = False  # for another attempt: nothing of this one is left in the process, or on its way to it


def run(options: argparse.Namespace) -> int:
    """Returns 0 whenever the files tell what happened, as the original does. Only by hand is a failure 1."""
    if descriptor := os.environ.pop(SUPERVISOR_VARIABLE, None):
        _become_task(Channel.inherited(int(descriptor)), options)
    try:
        if settings_files.start is None:  # else a site's own command has loaded them, and it is too late to fork
            children.fork_task_early(lambda supervisor: _become_task(supervisor, options))
            start_up.load_settings()
            start_up.warn_of_missing_settings()
        return supervise(options, start_up.activate_engine(options.engine)).status
    finally:
        children.dismiss_early_task()


def _become_task(supervisor: Channel, options: argparse.Namespace) -> NoReturn:
    children.await_order(supervisor)
    task_process.main(supervisor, options, task_process.begin())


def supervise(options: argparse.Namespace, engine: EngineBase, may_stay: bool = False) -> Served:
    folder = JobFolder(os.path.abspath(options.jobdir))
    backend = backend_of(engine)
    scheduled = backend.node().allocation() if options.task_id is None else None
    if not _appears(folder, gs.WAIT_PERIOD_FOR_INPUTS_AVAILABLE if scheduled else 0):
        raise UserError(
            f"There is no job folder {options.jobdir} in {os.getcwd()}. Start workers in the setup's folder."
        )
    files = folder.task(options.task_name, int(engine.get_task_id(options.task_id)))
    allocation = Allocation(options.allocation) if options.allocation else scheduled
    allocation = allocation or Allocation(ON_ITS_OWN + os.urandom(8).hex())
    to_log_only = options.redirect_output or scheduled is not None
    by_hand = not to_log_only and os.isatty(0) and os.isatty(1)

    try:
        if options.join:
            claimed = admit_to_running(files, *options.join)
        else:
            claimed = admit(files, backend, allocation, lambda: _ask_job(files), options.force_resume or by_hand)
    except ClaimRefused as reason:
        logging.info("Not running %s.%s of %s: %s.", files.task_name, files.task_id, options.jobdir, reason)
        return Served(0)
    await_predecessor(files, claimed)
    signals = Signals(STOP_SIGNALS)
    signals.note_warning()
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # meant for the task, but often sent to its whole group
        signals.ignore(number)
    output = OutputMode.LOG if to_log_only else OutputMode.TERMINAL if by_hand else OutputMode.LOG_AND_ECHO
    processes = Children(str(claimed.claim.allocation), signals, grace_s(claimed.spec.policy))
    supervisor = Supervisor(files, engine, allocation, claimed, signals, processes, output)
    outcome = supervisor.run()
    status = int(by_hand and (outcome is None or outcome.cause is not Cause.SUCCEEDED))
    if not (may_stay and supervisor.gave_verdict and processes.are_gone() and _is_forgotten(files, claimed)):
        return Served(status)
    signals.restore()
    return Served(status, is_free=signals.received is None)


def _is_forgotten(files: TaskFiles, claimed: ClaimedAttempt) -> bool:
    """After the verdict: whether nobody will wait for this process, or signal it, on account of the attempt.

    Whoever stops a task writes the marker, and then signals only an attempt that has no verdict. So one of the two
    sees the other. A training's marker may have been taken back, and the nodes of a gang watch each other's processes.
    """
    if claimed.claim.has_registry or claimed.spec.policy.checkpoints is not None:
        return False
    with contextlib.suppress(OSError):
        return not files.is_stopped()
    return False


def _appears(folder: JobFolder, patience_s: float) -> bool:
    """A node may still remember that the folder did not exist."""
    deadline = time.monotonic() + patience_s
    while not folder.exists():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.2)
    return True


def _ask_job(files: TaskFiles) -> TaskSpec:
    """In a child, so that the supervisor never imports a recipe."""
    signals = Signals()
    try:
        pid, channel = Children(ON_ITS_OWN, signals, grace_s=0).start_task(task_process.question(files), log=None)
        answers = channel.receive(block=True)
        channel.close()
        os.waitpid(pid, 0)
    finally:
        signals.restore()
    if not answers:  # it cannot be loaded; the attempt will say why, in its log
        return TaskSpec(Policy(), Resources({}))
    if "error" in answers[0]:
        raise UserError(answers[0]["error"])
    return TaskSpec(Policy.parse(answers[0]["policy"]), Resources(answers[0]["rqmt"]))
