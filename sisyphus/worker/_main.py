"""`sis worker`: claims one attempt of one task id and supervises it."""

import argparse
import logging
import os
import signal
import sys
import time

from sisyphus import _role, _units
from sisyphus import global_settings as gs
from sisyphus._errors import UserError, describe_exception
from sisyphus.engine import EngineBase, _Allocation, _process_engine
from sisyphus.store._job_folder import JobFolder
from sisyphus.store._records import Cause, Policy, plain
from sisyphus.store._task_files import TaskFiles
from sisyphus.worker import _task_process
from sisyphus.worker._admission import ON_ITS_OWN, Terms, TurnedAway, admit
from sisyphus.worker._channel import Channel
from sisyphus.worker._fencing import await_predecessor
from sisyphus.worker._signals import STOP_SIGNALS, Signals
from sisyphus.worker._supervisor import Output, Supervisor


def run(options: argparse.Namespace) -> int:
    """Returns 0 whenever the files tell what happened, as the original does. Only by hand is a failure 1."""
    _role.become("worker")
    _activate_engine(options.engine)
    engine: EngineBase = gs.active_engine
    folder = JobFolder(os.path.abspath(options.jobdir))
    scheduled = engine._sis_allocation() if options.task_id is None else None
    if not _appears(folder, gs.WAIT_PERIOD_FOR_INPUTS_AVAILABLE if scheduled else 0):
        raise UserError(
            f"There is no job folder {options.jobdir} in {os.getcwd()}. Start workers in the setup's folder."
        )
    files = folder.task(options.task_name, int(engine.get_task_id(options.task_id)))
    allocation = _Allocation(options.allocation) if options.allocation else scheduled
    allocation = allocation or _Allocation(ON_ITS_OWN + os.urandom(8).hex())
    to_log_only = options.redirect_output or scheduled is not None
    by_hand = not to_log_only and os.isatty(0) and os.isatty(1)

    try:
        ticket = admit(files, engine, allocation, lambda: _ask_job(files, engine), options.force_resume or by_hand)
    except TurnedAway as reason:
        logging.info("Not running %s.%s of %s: %s.", files.task_name, files.task_id, options.jobdir, reason)
        return 0
    await_predecessor(files, ticket)
    signals = Signals(STOP_SIGNALS)
    signals.note_warning()
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # meant for the task, but often sent to its whole group
        signals.ignore(number)
    output = Output.LOG if to_log_only else Output.TERMINAL if by_hand else Output.LOG_AND_ECHO
    outcome = Supervisor(files, engine, allocation, ticket, signals, output).run()
    return int(by_hand and (outcome is None or outcome.cause is not Cause.SUCCEEDED))


def _appears(folder: JobFolder, patience_s: float) -> bool:
    """A node may still remember that the folder did not exist."""
    deadline = time.monotonic() + patience_s
    while not folder.exists():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.2)
    return True


def _activate_engine(name: str) -> None:
    gs.ENGINE_NOT_SETUP_WARNING = False
    engine = _process_engine()
    gs.active_engine = engine._sis_members().get(name) or engine._sis_route({})[1]


def _ask_job(files: TaskFiles, engine: EngineBase) -> Terms:
    """In a child, so that the supervisor never imports a recipe, with whatever threads that would start."""
    ours, theirs = Channel.pair()
    sys.stdout.flush()
    pid = os.fork()
    if pid == 0:
        try:
            theirs.send(_describe(files, engine))
        finally:
            os._exit(0)
    theirs.close()
    answers = ours.receive(block=True)
    ours.close()
    os.waitpid(pid, 0)
    if not answers:  # it cannot be loaded; the attempt will say why, in its log
        return Terms(Policy(), {})
    if "error" in answers[0]:
        raise UserError(answers[0]["error"])
    return Terms(Policy.parse(answers[0]["policy"]), answers[0]["rqmt"])


def _describe(files: TaskFiles, engine: EngineBase) -> dict[str, object]:
    try:
        task = _task_process.named_task(_task_process.load_job(files), files)
    except UserError as error:
        return {"error": describe_exception(error).splitlines()[-1]}
    try:
        rqmt = engine.get_rqmt(task, files.task_id, update=False)
    except Exception:  # a site's check_engine_limits may work only where the manager runs
        rqmt = _units.normalised(task._rqmt)
    return {"policy": plain(task._policy()), "rqmt": rqmt}
