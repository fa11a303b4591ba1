"""Runs jobs from a script or the console."""

import contextlib
import logging
import os
import subprocess
import time
from collections.abc import Iterator
from typing import Any

from sisyphus import global_constants as s
from sisyphus import global_settings as gs
from sisyphus import logging_format
from sisyphus.backend.adapter import backend_of
from sisyphus.base.errors import BadValue, UserError
from sisyphus.engine import EngineBase, last_used, process_engine
from sisyphus.graph import graph, graph_for
from sisyphus.job import Job
from sisyphus.job_path import AbstractPath
from sisyphus.loader import loading
from sisyphus.manager import Manager
from sisyphus.manager import events as e
from sisyphus.manager.driver import Driver
from sisyphus.manager.loop import Loop
from sisyphus.manager.outbox import submit_ready_ids
from sisyphus.manager.scheduler import FAILED
from sisyphus.task import Task, files_of
from sisyphus.toolkit import BlockedWorkflow
from sisyphus.ui.console.querying import Subject, get_job
from sisyphus.ui.console.serial_engine import SerialEngine
from sisyphus.ui.terminal.reporter import Reporter
from sisyphus.ui.text import sis_command
from sisyphus.worker import task_process

_POLL_S = 0.02
_SCRIPT_SETTINGS = {
    "WAIT_PERIOD_JOB_FS_SYNC": 0,
    "WAIT_PERIOD_JOB_CLEANUP": 0,
    "WAIT_PERIOD_MTIME_OF_INPUTS": 0,
    "ENGINE_NOT_SETUP_WARNING": False,
}


def setup_script_mode() -> None:
    """Sets up logging, and drops the waits for a shared filesystem, here and in the workers started from here."""
    logging_format.log_to_stderr(logging.INFO)
    for name, value in _SCRIPT_SETTINGS.items():
        setattr(gs, name, value)
        os.environ[f"SIS_{name}"] = repr(value)


def run(obj: Any, quiet: bool = False) -> None:
    """Computes the paths and jobs in `obj` on this machine, one task at a time. `quiet` shows only failures."""
    engine = SerialEngine()
    driver = Driver(graph_for(obj), engine)
    loop, reporter = Loop(driver), Reporter(driver)

    def announce(change: e.Announce) -> None:
        loop.note(change)
        if not quiet or change.state in FAILED:
            reporter.note(change)

    driver.on_announce = announce
    if not quiet:
        loop.on_turn = engine.echo_logs
    try:
        with _configs_set_aside():
            loop.run()
    except KeyboardInterrupt:
        engine.cancel_own_tasks()
        raise
    finally:
        driver.tasks.stop_engine()
    if not quiet:
        engine.echo_logs(0)
    if driver.scheduler.open_targets:
        raise BlockedWorkflow("\n  ".join(["tk.run cannot go on, because of:", *_obstacles(driver)]))


@contextlib.contextmanager
def _configs_set_aside() -> Iterator[None]:
    """Async configs wait for the main graph, so a loop over another graph must not wait for them."""
    waiting, loading.async_configs = loading.async_configs, None
    try:
        yield
    finally:
        loading.async_configs = waiting


def _obstacles(driver: Driver) -> Iterator[str]:
    for job_id, job in sorted(driver.scheduler.jobs.items()):
        if job.state not in (s.STATE_FINISHED, s.STATE_WAITING):
            yield f"{job.state}: {driver.agenda.job(job_id)}"
    for watch in driver.needs.missing():
        yield f"{s.STATE_INPUT_MISSING}: {watch.path.get_path()}"


def setup_job_directory(job: Job | AbstractPath) -> None:
    """Writes the folder of a job, or of a path's creator, as the manager does before it submits."""
    job = _runnable(job)
    job._sis_setup_directory(force=True)
    logging.info("Set up %s", job)


def run_job(
    job: Job | AbstractPath, task_name: str | None = None, task_id: int = 1, force_resume: bool = False
) -> None:
    """Runs one task id, by default of the first task, in the foreground.

    A failed or interrupted one runs again, with or without `force_resume`.
    """
    subprocess.run(_worker_call(job, task_name, task_id), cwd=gs.BASE_DIR)


def debug(job: Subject, task_name: str | None = None, task_id: int = 1, on_error: bool = False) -> None:
    """Runs one task id in the foreground under pdb, by default of the first unfinished task.

    It stops at the method's first line, or with `on_error` only where it raises.
    """
    if not (os.isatty(0) and os.isatty(1)):
        raise UserError("tk.debug needs a terminal. tk.run_job runs a task without one.")
    found = _runnable(job)
    unfinished = [] if found._sis_finished() else [task for task in found._sis_tasks() if not task.finished()]
    if not unfinished:
        command = sis_command("retry", "--reopen", found)
        raise UserError(f"{found} is finished. To run it again, first reopen it with `{command}`.")
    call = _worker_call(found, task_name or unfinished[0].name(), task_id)
    env = os.environ | {task_process.DEBUG_VARIABLE: task_process.ON_ERROR if on_error else task_process.AT_START}
    with subprocess.Popen(call, cwd=gs.BASE_DIR, env=env) as worker:
        while worker.poll() is None:
            with contextlib.suppress(KeyboardInterrupt):  # it reaches the worker too, which needs the terminal to end
                worker.wait()


def _worker_call(subject: Subject, task_name: str | None, task_id: int) -> list[str]:
    job = _runnable(subject)
    task = _named_task(job, task_name)
    if not job._sis_setup():
        job._sis_setup_directory()
    return [*task.get_worker_call(task_id), "--force_resume"]


def submit_next_task(job: Job | AbstractPath, setup_directory: bool = True) -> None:
    """Hands the first unfinished task to the engine. Without `setup_directory`, a saved job is left as it is.

    With a local engine it returns once all of the task's ids have started.
    """
    job = _runnable(job)
    task = None if job._sis_finished() else next((task for task in job._sis_tasks() if not task.finished()), None)
    if task is None:
        logging.info("%s is finished, so nothing was submitted.", job)
        return
    engine = process_engine()
    engine.start_engine()
    engine.reset_cache()
    if task_ids := submit_ready_ids(engine, task, set_up=setup_directory or not job._sis_setup()):
        logging.info("Submitted task %s of %s", task.name(), job)
        _see_them_start(last_used(engine, task, files_of(task, task_ids[0]).history()), task, task_ids)
    else:
        logging.warning("Task %s of %s was not submitted: its state is %s.", task.name(), job, task.state(engine))


def _see_them_start(engine: EngineBase, task: Task, task_ids: list[int]) -> None:
    """A local engine's queue is in this process, and moves on only while somebody looks at it."""

    def is_waiting(task_id: int) -> bool:
        attempt = files_of(task, task_id).history().open_attempt
        return attempt is not None and attempt.claim is None and engine.task_state(task, task_id) != s.STATE_UNKNOWN

    for task_id in task_ids if backend_of(engine).queues_in_manager else ():
        while is_waiting(task_id):
            time.sleep(_POLL_S)
            engine.reset_cache()


def start_manager(job_engine: EngineBase | None = None, start_computations: bool = False) -> Manager:
    """A manager for the loaded graph. Call its `run()`, or its `start()` to work in the background."""
    return Manager(graph, job_engine or process_engine(), start_computations=start_computations)


def _runnable(subject: Subject) -> Job:
    job = get_job(subject)
    if not job._sis_runnable():
        missing = ", ".join(sorted(path.rel_path() for path in job._sis_inputs if not path.available()))
        raise BadValue(f"{job} cannot run yet, because it waits for {missing}. Compute it with tk.run(job).")
    return job


def _named_task(job: Job, name: str | None) -> Task:
    tasks = job._sis_tasks()
    task = next((task for task in tasks if name in (None, task.name())), None)
    if task is None:
        raise BadValue(f"{job} has no task {name!r}. Name one of: {', '.join(task.name() for task in tasks)}.")
    return task
