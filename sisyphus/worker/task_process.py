"""The supervisor's child that loads the settings and the job, and calls the task's method.

It inherits no user code from a parent, so the threads and locks of that code are its own, as in any program.
"""

import argparse
import contextlib
import faulthandler
import logging
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

from sisyphus import global_settings as gs
from sisyphus.attempts.logs import redirect_output
from sisyphus.backend import Resources, containers, interpreters
from sisyphus.backend.adapter import active_node
from sisyphus.base import descendants, filesystem, settings_files, units
from sisyphus.base.errors import CannotStart, UserError, describe_exception
from sisyphus.base.ipc import Channel, Message
from sisyphus.base.process import change_environment, environment_changes
from sisyphus.base.versioned_json import build, plain
from sisyphus.engine import EngineBase
from sisyphus.job import Job
from sisyphus.job_path import FileEdited, Path
from sisyphus.model import task_context
from sisyphus.model.job_progress import tasks_of
from sisyphus.model.task_context import TaskContext
from sisyphus.provenance import recording, task_sources
from sisyphus.provenance.task_sources import await_inputs
from sisyphus.store.job_folder import JobFolder
from sisyphus.store.records import Cause, Outcome
from sisyphus.store.task_files import TaskFiles
from sisyphus.task import Task, calls_of, id_count, policy_of, typed_rqmt
from sisyphus.worker import processes, start_up
from sisyphus.worker.error_lines import headline, with_cause
from sisyphus.worker.exit import Exit, exit_promptly, flush_output, prepare_for_failure
from sisyphus.worker.failures import KILLED, LINES_SEARCHED, outcome_of_status, without_banner

DEBUG_VARIABLE = "UPHILL_DEBUG"  # for `tk.debug`
AT_START, ON_ERROR = "start", "error"
_LONGEST_COMMAND = 60


class Assignment(NamedTuple):
    files: TaskFiles
    resources: Resources
    context: TaskContext
    submitted_elsewhere: bool
    python: str | None = None  # of the task's process, unless that is Uphill's own
    engine_env: Mapping[str, str] | None = None  # if the supervisor has worked it out

    def order(self) -> Message:
        """What makes `main` run the task."""
        run: Message = {"rqmt": self.resources.as_dict(), "context": self.context._asdict(), "python": self.python}
        if self.python is not None:  # a bare Python 3.10 cannot read a cluster file
            with contextlib.suppress(UserError):  # the task's process meets it too, and reports it
                run["engine_env"] = dict(active_node().variables(self.resources))
        return question(self.files) | run | {"submitted_elsewhere": self.submitted_elsewhere}


def question(files: TaskFiles) -> Message:
    """What makes `main` only tell the task's policy and requirements."""
    return {"job_folder": files.job_folder, "task_name": files.task_name, "task_id": files.task_id}


def _load_job(files: TaskFiles) -> Job:
    task_sources.use_snapshot(files.job_folder)
    job: Job = JobFolder(files.job_folder).load_job()
    job._sis_inputs = set(list(job._sis_inputs))  # noqa: C414  # old pickles hash members before they are complete
    return job


def _named_task(job: Job, files: TaskFiles) -> Task:
    task = next((task for task in tasks_of(job) if task.name() == files.task_name), None)
    if task is None or not 1 <= files.task_id <= id_count(task):
        known = ", ".join(f"{task.name()} (ids 1 to {id_count(task)})" for task in tasks_of(job))
        raise UserError(f"{job._sis_id()} has no task {files.task_name!r} with id {files.task_id}. It has: {known}.")
    return task


def begin() -> Exit:
    """Before any user code."""
    _log_the_line_of_a_segfault()
    return Exit()


def main(supervisor: Channel, options: argparse.Namespace, end: Exit) -> NoReturn:
    """Waits for the supervisor's order. `options` are the worker's."""
    orders = supervisor.receive(block=True)
    if not orders:
        os._exit(1)
    (order,) = orders
    descendants.bind_to_supervisor(order["supervisor"], order["label"])
    redirect_output(order["log"])
    files = JobFolder(order["job_folder"]).task(order["task_name"], order["task_id"])
    if "context" not in order:
        try:
            supervisor.send(_describe(files, _load_engine(options)))
        finally:
            exit_promptly(0)
    context = build(TaskContext, order["context"])
    assignment = Assignment(files, Resources(order["rqmt"]), context, order["submitted_elsewhere"])
    assignment = assignment._replace(python=order["python"], engine_env=order.get("engine_env"))
    own_pid, outputs = os.getpid(), None
    try:
        engine = _load_engine(options)
        processes.connect(supervisor)
        outputs = _run(assignment, engine, options.engine, order["log"])
        outcome = Outcome(Cause.SUCCEEDED)
    except processes.CutShort:
        outcome = Outcome(Cause.SUCCEEDED)  # the master knows better, and the other nodes may go on saving
    except BaseException as error:
        if isinstance(error, SystemExit) and os.getpid() != own_pid:  # a child that the task forked ends as it asks
            exit_promptly(_status_of(error))
        outcome = _outcome_of(error, order["log"], _remedy(error, assignment))
    flush_output()
    succeeded = outcome.cause is Cause.SUCCEEDED
    if not succeeded:
        prepare_for_failure()
    if os.getpid() == own_pid:  # not in a child that the task forked and let return
        supervisor.send({"outcome": outcome._asdict(), "outputs": outputs})
    if succeeded:
        end.after_success()
    exit_promptly(1)


def _status_of(end: SystemExit) -> int:
    if end.code is None or isinstance(end.code, int):
        return end.code or 0
    print(end.code, file=sys.stderr)
    return 1


def _load_engine(options: argparse.Namespace) -> EngineBase:
    if settings_files.start is None:
        start_up.load_settings()
    engine = start_up.activate_engine(options.engine)
    engine.get_task_id(options.task_id)  # a site's engine may keep the answer for its init_worker
    return engine


def _describe(files: TaskFiles, engine: EngineBase) -> Message:
    try:
        task = _named_task(_load_job(files), files)
    except UserError as error:
        return {"error": describe_exception(error).splitlines()[-1]}
    try:
        rqmt = engine.get_rqmt(task, files.task_id, update=False)
    except Exception:  # a site's check_engine_limits may work only where the manager runs
        rqmt = units.normalised(typed_rqmt(task))
    return {"policy": plain(policy_of(task)), "rqmt": rqmt}


def _log_the_line_of_a_segfault() -> None:
    if sys.version_info >= (3, 14):
        faulthandler.enable(2, c_stack=False)  # which would push it out of the lines that the manager shows
    else:
        faulthandler.enable(2)


def _run(assignment: Assignment, engine: EngineBase, engine_name: str, log: str | None) -> list[str] | None:
    """Returns the names of the job's outputs, if this id alone can vouch for them."""
    files = assignment.files
    job = _load_job(files)
    start_up.prepare_spawned_children(job, engine_name)
    await_inputs(job, assignment.submitted_elsewhere)
    while job._sis_update_inputs():
        pass
    task = _named_task(job, files)
    if type(engine).init_worker is not EngineBase.init_worker:
        engine.init_worker(task)
        redirect_output(log)  # engines written for the original put a link to their own log in its place
    recording.begin(job, files, assignment.context)

    if gs.check_engine_limits is not settings_files.DEFAULT_LIMITS_HOOK:
        with contextlib.suppress(Exception):  # it may call set_env, but it may also work only where the manager runs
            engine.get_rqmt(task, files.task_id, update=False)
    resources = assignment.resources
    of_engine = active_node().variables(resources) if assignment.engine_env is None else assignment.engine_env
    debug = os.environ.pop(DEBUG_VARIABLE, None)
    inherited = dict(os.environ)
    engine_env = {**containers.image_variables(inherited), **of_engine}
    env = settings_files.without_secrets(_environment(job, assignment, inherited, engine_env))
    change_environment(environment_changes(inherited, env))
    chosen = [*engine_env, *job._sis_environment.names_set_by_job()]
    task_context.enter(assignment.context._replace(n_tasks=id_count(task), chosen_variables=chosen))
    if resources.multi_node_slots > 1:
        os.environ.update(processes.torchrun_defaults() | dict(os.environ))
    for output in job._sis_outputs.values():
        output.cached = False
    Path.cacheing_enabled = True
    outputs = [file.rpartition(f"{job._sis_id()}/{gs.JOB_OUTPUT}/")[2] for file in job._sis_outputs]

    work = JobFolder(files.job_folder).work
    filesystem.make_folder(work)
    os.chdir(work)
    with task_sources.recorded(job, files), recording.completed():
        for args in calls_of(task, files.task_id):
            if debug is None:
                getattr(job, files.task_name)(*args)
            else:
                _debug(getattr(job, files.task_name), args, stop_at_start=debug == AT_START)
    return outputs if id_count(task) == 1 else None


def _environment(
    job: Job, assignment: Assignment, inherited: Mapping[str, str], engine_env: Mapping[str, str]
) -> dict[str, str]:
    python = assignment.context.python
    if assignment.python is not None:
        python = sys.executable  # behind any wrapper script
    elif python is None or containers.images_in(assignment.resources):
        return job._sis_environment.applied_to(inherited, engine_env)
    inherited = interpreters.without_our_packages(inherited)
    return interpreters.activated(job._sis_environment.applied_to(inherited, engine_env), python)


def _remedy(error: BaseException, assignment: Assignment) -> str:
    """For what works where the config is loaded, but not in a task."""
    if isinstance(error, ModuleNotFoundError) and assignment.python and sys.executable not in str(error):
        return (
            f"The task runs under {sys.executable}. Install it there or, if only other jobs of that recipe need it, "
            "import it inside those."
        )
    name = error.filename if isinstance(error, FileNotFoundError) else None
    if isinstance(name, str | os.PathLike) and not os.path.isabs(name) and os.path.isfile(f"{gs.BASE_DIR}/{name}"):
        return f"A task runs in its job's work/, not in the setup. Pass the job tk.Path({str(name)!r})."
    return ""


def _outcome_of(error: BaseException, log: str | None, remedy: str) -> Outcome:
    if isinstance(error, SystemExit):
        logging.error("The task called sys.exit(%r). A task is finished only when its method returns.", error.code)
        return Outcome(Cause.INTERRUPTED, f"it called sys.exit({error.code!r})")
    if isinstance(error, _DebuggerQuit):
        return Outcome(Cause.INTERRUPTED, "the user quit its debugger")
    # Before our own traceback is in the log.
    detail = _failed_command(error, log) if isinstance(error, subprocess.CalledProcessError) else _headline(error)
    detail = f"{detail}. {remedy}" if remedy else detail
    print(describe_exception(error), file=sys.stderr)
    if isinstance(error, KeyboardInterrupt):
        return Outcome(Cause.INTERRUPTED, "it received SIGINT")
    if isinstance(error, subprocess.CalledProcessError) and error.returncode in KILLED:
        return Outcome(Cause.INTERRUPTED, "a command was killed, probably for using too much memory", None, True)
    if isinstance(error, CannotStart):
        return Outcome(Cause.NOT_RUN, detail, lasting=True)
    return Outcome(Cause.NOT_RUN if isinstance(error, FileEdited) else Cause.FAILED, detail)


def _headline(error: Any) -> str:
    text = headline(str(error).splitlines())
    return text if isinstance(error, UserError) else f"{type(error).__name__}: {text}".removesuffix(": ")


def _failed_command(error: subprocess.CalledProcessError, log: str | None) -> str:
    command = shlex.join(map(str, error.cmd)) if isinstance(error.cmd, list | tuple) else str(error.cmd)
    command = " ".join(command.removeprefix("set -ueo pipefail && ").split())
    if len(command) > _LONGEST_COMMAND:
        command = f"{command[:_LONGEST_COMMAND]}..."
    ending = outcome_of_status(f"the command `{command}`", error.returncode).detail
    logged = "" if log is None else filesystem.tail(log, LINES_SEARCHED, vars(error).get("log_offset", 0))
    outputs = (error.stderr, without_banner(logged), error.output)
    texts = (one.decode(errors="replace") if isinstance(one, bytes) else str(one or "") for one in outputs)
    details = (with_cause(ending, text, trust_last_line=True) for text in texts)
    return next((detail for detail in details if detail != ending), ending)


class _DebuggerQuit(BaseException):
    pass


def _debug(method: Callable[..., Any], args: list[Any], stop_at_start: bool) -> None:
    import bdb
    import pdb
    import traceback

    has_quit = False

    class Debugger(pdb.Pdb):
        def set_quit(self) -> None:
            nonlocal has_quit
            has_quit = True
            super().set_quit()

    try:
        Debugger().runcall(method, *args) if stop_at_start else method(*args)
    except bdb.BdbQuit:
        has_quit = True
    except Exception as error:
        print("".join(traceback.format_exception_only(error)), end="", file=sys.stderr)
        pdb.post_mortem(error.__traceback__)
        raise
    if has_quit:  # runcall returns as if all had gone well, and the task would count as finished
        raise _DebuggerQuit
