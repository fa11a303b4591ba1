"""`sis launch`: a manager for one training, which acts like a command in the foreground."""

import argparse
import logging
import os
import re
import shlex
import signal
import sys
import time
from collections import Counter
from typing import Any

from sisyphus import global_constants as s
from sisyphus import global_settings as gs
from sisyphus import graph
from sisyphus.attempts.observer import Observer
from sisyphus.attempts.policy import WITH_ENGINE
from sisyphus.backend.adapter import backend_of, backends_of
from sisyphus.backend.requirements import why_refused
from sisyphus.base import invocation, settings_files, units, visible_gpus
from sisyphus.base.errors import BadValue, UserError
from sisyphus.base.notices import counted
from sisyphus.cli import launch_settings, streams
from sisyphus.cli.command import Parser, typed_arguments
from sisyphus.engine import EngineBase, last_used, process_engine, route
from sisyphus.engines import HostsEngine, LocalEngine
from sisyphus.job import Job
from sisyphus.job_path import hashed_path
from sisyphus.jobs import Recovery, TrainingJob
from sisyphus.jobs.training.job import run_ranks_in
from sisyphus.manager import events as e
from sisyphus.manager.driver import Driver
from sisyphus.manager.loop import Loop
from sisyphus.manager.removal import clear
from sisyphus.manager.scheduler import FAILED
from sisyphus.manager.stopper import Stopper
from sisyphus.manager.task_watch import adopt_orphans
from sisyphus.model import job_setup
from sisyphus.model.job_progress import tasks_of
from sisyphus.store.job_folder import folder_of
from sisyphus.store.records import Rqmt
from sisyphus.task import bind, files_of
from sisyphus.ui.terminal.log_stream import LogStream
from sisyphus.ui.terminal.removing import refuse_if_kept
from sisyphus.ui.terminal.reporter import Reporter

_NAME = re.compile(r"\w[\w.=+,@-]*(/\w[\w.=+,@-]*)*")
_NAME_VARIABLE = "UPHILL_LAUNCH_NAME"
_FOR_TRAININGS = ("NCCL_*", "GLOO_*", "TORCH_*", "PYTORCH_*", "HF_*", "WANDB_*")
_RQMT_FLAGS = ("cpu", "gpu", "gpu_mem", "mem", "time", "partition", "image")
_EARLIER_LINES = 20


def add_arguments(parser: Parser) -> None:
    parser.usage = "sis launch [FLAG...] SCRIPT [ARG...]"
    parser.description = (
        "Runs a script once per rank, in this folder, and shows its log. Ctrl-C stops it. "
        "The same command again follows it if it still runs, and continues it if it has failed or was stopped."
    )
    parser.epilog = "Example: sis launch --nodes 2 --procs-per-node 8 --hostfile hosts train.py --lr 0.1"
    parser.allow_abbrev = False
    parser.add_argument("words", nargs=argparse.REMAINDER, action=_Script, metavar="SCRIPT [ARG...]")
    parser.add_argument("-m", "--module", action="store_true", help="SCRIPT is the name of a module")
    parser.add_argument("--name", help="stands for the script's content, so that the run can go on after an edit")
    parser.add_argument("--again", action="store_true", help="set the earlier run aside, and start from scratch")
    parser.add_argument("--detach", action="store_true", help="return as soon as it needs this command no more")
    parser.add_argument("--all-ranks", action="store_true", help="show every rank's output, not only the first's")

    where = parser.add_argument_group("where", "By default on the engine from settings.py.")
    where.add_argument("--nodes", type=int, default=1, metavar="N")
    where.add_argument("--procs-per-node", type=int, default=1, metavar="N")
    where.add_argument("--hostfile", metavar="FILE", help="run on these hosts")
    where.add_argument("--runner", help="reaches the hosts: ssh (the default), pdsh or mpirun")
    where.add_argument("--runner-args", type=_words, default=[], metavar="TEXT", help="as in --runner-args='-p 2222'")
    where.add_argument("--partition")

    needs = parser.add_argument_group("requirements", "For each node.")
    needs.add_argument("--cpu", type=int, metavar="N", help="default: one for each process")
    needs.add_argument("--gpu", type=int, metavar="N", help="default: one for each process, if the engine has as many")
    needs.add_argument("--gpu-mem", type=float, metavar="GB")
    needs.add_argument("--mem", metavar="GB")
    needs.add_argument("--time", metavar="HOURS", help="or H:M:S")
    needs.add_argument("--rqmt", type=_pair, action="append", default=[], metavar="K=V", help="any other; repeatable")

    how = parser.add_argument_group("how")
    how.add_argument("--launcher", default="direct", help="starts the ranks: direct, torchrun, srun or mpirun")
    how.add_argument("--launcher-args", type=_words, default=[], metavar="TEXT", help="further options for it")
    how.add_argument("--framework", help="hf or lightning: their Trainer then reports, saves when asked, and resumes")
    how.add_argument("--env", type=_pair, action="append", default=[], metavar="K=V", help="a variable; repeatable")
    how.add_argument("--python", metavar="PROGRAM", help="default: the one that runs sis")
    how.add_argument("--image", help="run the ranks in this container image")
    how.add_argument("--debug", action="store_true", help="switch on the diagnostics of torch and NCCL")

    recovery = parser.add_argument_group("recovery", "Without these, a failure is final.")
    recovery.add_argument("--recover", metavar="MODE", help="auto, fault, resume or disabled")
    recovery.add_argument("--retries", type=int, metavar="N", help="how many failures in a row to put up with")
    recovery.add_argument(
        "--hang-timeout", type=float, metavar="SECONDS", help="restart after so long without progress"
    )
    recovery.add_argument("--spare-nodes", type=int, default=0, metavar="N", help="these wait to replace a lost one")
    recovery.add_argument("--min-nodes", type=int, metavar="N", help="start and go on with so few, and grow again")
    recovery.add_argument("--standby", action="store_true", default=None, help="keep each rank's successor warm")
    parser.set_defaults(needs_settings=False)


class _Script(argparse.Action):
    """As a positional argument of its own, the script would swallow a `--` that follows it."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, option_string: Any = None
    ) -> None:
        words = values[1:] if values[:1] == ["--"] else values
        if not words:
            parser.error("name the script to run")
        namespace.script, *namespace.args = words


def _pair(text: str) -> tuple[str, str]:
    key, has_value, value = text.partition("=")
    if not key or not has_value:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return key, value


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} cannot be split into words: {error}") from None


def _warn_of_flags_without_effect(options: argparse.Namespace) -> None:
    for flag, pairs in (("--env", options.env), ("--rqmt", options.rqmt)):
        for key, values in Counter(key for key, _ in set(pairs)).items():
            if values > 1:
                logging.warning("%s sets %s more than once. Only the last value counts.", flag, key)
    typed, rqmt = typed_arguments(options), dict(options.rqmt)
    for key in _RQMT_FLAGS:
        if key in typed and key in rqmt:
            logging.warning("--rqmt %s=%s has no effect with %s.", key, rqmt[key], typed[key])
    if options.retries and options.recover in ("resume", "disabled"):
        logging.warning("--retries has no effect with --recover %s.", options.recover)


def run(options: argparse.Namespace) -> int:
    _warn_of_flags_without_effect(options)
    streams.make_dispensable(sys.stdout)  # the work matters more than what is printed
    invocation.become("manager")
    engine = _chosen_engine(options)
    job = _training_job(options, engine)
    state = _prepare(job, engine, options.again)
    if options.name is not None:
        _warn_if_name_moves(job, options.name)
    launch = _Run(job, engine, options, is_joined=state in (*WITH_ENGINE, s.STATE_FINISHED))
    if state == s.STATE_FINISHED:
        launch.logs.copy(to_the_end=True)
        logging.info("This run had already finished, in %s. To run it once more, add --again.", job._sis_path())
        return 0
    verb = "Following" if state in WITH_ENGINE else "Starting" if state == s.STATE_RUNNABLE else "Continuing"
    each = ", ".join(f"{key}={value}" for key, value in job.rqmt.items())
    size = "" if state in WITH_ENGINE else f" on {counted(job.nodes, 'node')} with {each}"
    logging.info("%s %s%s.", verb, job._sis_path(), size)
    return launch.follow()


# From the flags to an engine and a job


def _chosen_engine(options: argparse.Namespace) -> EngineBase:
    """Without a settings file it acts as torchrun would: on all of this machine, and with the shell's variables."""
    named = filter(None, os.environ.get(settings_files.FILES_VARIABLE, "settings.py").split(":"))
    files = [name for name in named if name not in settings_files.missing_files]
    if not files and "SIS_CLEANUP_ENVIRONMENT" not in os.environ:
        gs.CLEANUP_ENVIRONMENT = False
    if options.hostfile is not None:
        files.append(launch_settings.__file__)
        hosts = HostsEngine(
            options.hostfile, options.runner or "ssh", runner_args=options.runner_args, export=_FOR_TRAININGS
        )
        gs.engine = lambda: hosts
    elif options.runner or options.runner_args:
        raise UserError("--runner and --runner-args say how to reach the hosts of --hostfile. Give that as well.")
    elif not files:
        workers = options.nodes + options.spare_nodes
        cpus = max(os.cpu_count() or 1, workers * (options.cpu or options.procs_per_node))
        gs.engine = lambda: LocalEngine(cpus=cpus, gpus=visible_gpus.count(os.environ))
    os.environ[settings_files.FILES_VARIABLE] = ":".join(files)
    return process_engine()


def _training_job(options: argparse.Namespace, engine: EngineBase) -> TrainingJob:
    if options.name is not None and not _NAME.fullmatch(options.name):
        raise UserError(f"--name {options.name!r} cannot be a file's name. Use letters, digits and - _ . /")
    if not options.module and not os.path.isfile(options.script):
        raise UserError(f"There is no script {options.script} in {os.getcwd()}. For a module, put -m before its name.")
    env, script = dict(options.env), os.path.normpath(options.script)
    job = TrainingJob(
        None if options.module else script if options.name else hashed_path(script),
        options.args,
        module=options.script if options.module else None,
        nodes=options.nodes,
        procs_per_node=options.procs_per_node,
        launcher=options.launcher,
        launcher_args=options.launcher_args,
        python=options.python,
        env=env if options.name else None,
        hashed_env={_NAME_VARIABLE: options.name} if options.name else env,
        spare_nodes=options.spare_nodes,
        min_nodes=options.min_nodes,
        recover=_recovery(options),
        debug=options.debug,
        framework=options.framework,
    )
    job._sis_origin = job_setup.LAUNCH_ORIGIN
    job.rqmt |= _rqmt(options)
    if "gpu" not in job.rqmt:
        job.rqmt["gpu"] = _default_gpus(job, route(engine, job.rqmt)[1], options)
    run_ranks_in(job, os.getcwd())
    return job if options.name is None else job.add_alias(options.name)


def _recovery(options: argparse.Namespace) -> Recovery | None:
    given = {"mode": options.recover, "retries": options.retries, "hang_timeout": options.hang_timeout}
    given = {name: value for name, value in (*given.items(), ("standby", options.standby)) if value is not None}
    try:
        return Recovery(**given) if given or options.min_nodes is not None else None
    except BadValue as error:  # its traceback would show only the dataclass's generated code
        raise UserError(str(error)) from None


def _rqmt(options: argparse.Namespace) -> Rqmt:
    flags = {key: getattr(options, key) for key in _RQMT_FLAGS}
    rqmt: dict[str, Any] = {key: settings_files.literal_or_text(text) for key, text in options.rqmt}
    if own_flag := next((key for key in ("nodes", "spare_nodes", "min_nodes") if key in rqmt), None):
        raise UserError(f"--rqmt cannot set {own_flag}. Use --{own_flag.replace('_', '-')}.")
    rqmt |= {key: value for key, value in flags.items() if value is not None}
    return units.normalised(rqmt)


def _default_gpus(job: TrainingJob, engine: EngineBase, options: argparse.Namespace) -> int:
    procs, most = job.procs_per_node, engine.gpus_per_node(job.nodes + options.spare_nodes)
    if 0 < most < procs:
        remedy = "Choose with --gpu N" + ("" if options.hostfile is None else ", or give the hosts more slots")
        logging.warning("The ranks get no GPU: there are %d on a node, but the engine has %d. %s.", procs, most, remedy)
    if procs <= most and "partition" in job.rqmt:
        task = next(job.tasks())
        bind(task, job)
        if why_refused(engine, task, {"partition": job.rqmt["partition"], "gpu": 1}):
            return 0
    return procs if procs <= most else 0


# The run


def _prepare(job: Job, engine: EngineBase, again: bool) -> str:
    """Deals with an earlier run of the same command, and returns its state."""
    folder, (task,) = folder_of(job), tasks_of(job)
    if not folder.exists():
        return s.STATE_RUNNABLE
    state = s.STATE_FINISHED if folder.is_finished() else Observer(engine).statuses(task, [1])[1].state
    if again and state in WITH_ENGINE:
        raise UserError(f"This run has not ended, so --again cannot replace it. First: sis stop {_name(job)}")
    if again:
        result = clear([job])
        refuse_if_kept(result)
        logging.info("The earlier run is now in %s.", os.path.relpath(str(result.gone[folder.path])))
        return s.STATE_RUNNABLE
    if state in FAILED:
        files_of(task, 1).reopen()
    return state


def _warn_if_name_moves(job: Job, name: str) -> None:
    """Whoever repeats a name may expect to go on from its checkpoints, and can no longer stop that run by it."""
    link = graph.place(gs.ALIAS_DIR, gs.ALIAS_AND_OUTPUT_SUBDIR, name, "--name")
    earlier = os.path.realpath(link)
    if os.path.islink(link) and os.path.isdir(earlier) and earlier != os.path.realpath(job._sis_path(abspath=True)):
        logging.warning(
            "The name %s belonged to %s, which has another script, other arguments or another number of ranks. "
            "This run neither continues nor stops that one.",
            name,
            os.path.relpath(earlier),
        )


def _name(job: Job) -> str:
    """One by which other commands find it without a config."""
    return shlex.quote(job._sis_path())


class _Run:
    def __init__(self, job: Job, engine: EngineBase, options: argparse.Namespace, is_joined: bool) -> None:
        self.logs = LogStream(folder_of(job).path, options.all_ranks, _EARLIER_LINES if is_joined else 0)
        self._job = job
        self._engine = engine
        self._detach: bool = options.detach
        self._driver = Driver(graph.graph_for(job), engine)
        self._loop = Loop(self._driver)
        self._reporter = Reporter(self._driver)
        self._is_interrupted = False
        self._why_waiting = ""
        self._driver.on_announce = self._loop.note
        self._loop.on_turn = self._turn
        self._driver.links.link_aliases(job)

    def follow(self) -> int:
        signal.signal(signal.SIGINT, self._note_signal)
        signal.signal(signal.SIGQUIT, self._note_signal)
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        if not self._detach:
            logging.info("Ctrl-C stops it. Ctrl-\\ leaves it running, and so does a closed terminal.")
        try:
            adopt_orphans(self._engine)
            self._loop.run()
            if self._is_interrupted:
                return self._stop()
        finally:
            self._driver.tasks.stop_engine()
        self.logs.copy(to_the_end=not self._loop.stopping)
        return self._conclude()

    def _note_signal(self, number: int, frame: object) -> None:
        """The loop ends at a safe point, so that no submission is half made."""
        self._loop.stopping = True
        if number == signal.SIGINT:
            self._is_interrupted = True
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _turn(self, now: float) -> float:
        job = self._driver.scheduler.jobs.get(self._job._sis_id())
        status = job.steps.statuses.get(1) if job is not None and job.steps is not None else None
        if status is not None and status.state == s.STATE_QUEUE and status.why not in ("", self._why_waiting):
            self._why_waiting = status.why
            logging.info("It waits: %s.", status.why)
        if self._detach and status is not None and self._is_on_its_own(status.state):
            self._loop.stopping = True
        return self.logs.turn(now)

    def _is_on_its_own(self, state: str | None) -> bool:
        task = tasks_of(self._job)[0]
        backend = backend_of(last_used(self._engine, task, files_of(task, 1).history()))
        is_queued = state == s.STATE_QUEUE and not backend.queues_in_manager
        return (is_queued or state == s.STATE_RUNNING) and not self._driver.tasks.outbox.waiting

    def _stop(self) -> int:
        logging.info("Stopping it. Another Ctrl-C leaves without waiting for its end.")
        stopper = Stopper("TERM", after_round=self._catch_up)
        stopper.stop({_name(self._job): self._job})
        self.logs.copy(to_the_end=True)
        for trouble in stopper.troubles:
            logging.error("%s", trouble)
        if not stopper.troubles:
            logging.info("Stopped. The same command continues it.")
        return 128 + signal.SIGINT

    def _catch_up(self) -> None:
        """Our engine has started the task, and learns of its end only if it is asked for news."""
        for backend in backends_of(self._engine):
            backend.watcher.events()
        self.logs.turn(time.monotonic())

    def _conclude(self) -> int:
        job_id, driver = self._job._sis_id(), self._driver
        job = driver.scheduler.jobs.get(job_id)
        if job is not None and job.state == s.STATE_FINISHED:
            logging.info("Finished. Its logs are in %s.", self._job._sis_path())
            return 0
        if job is not None and job.state == s.STATE_INACCESSIBLE:
            raise UserError(job.broken)
        if job is not None and job.state in FAILED:
            outcome = None if job.broken else files_of(tasks_of(self._job)[0], 1).history().last_outcome
            if outcome is not None and outcome.log is not None and self.logs.shows(outcome.log):
                gs.PRINT_ERROR = False
            self._reporter.note(e.Announce(job_id, job.state, None))
            logging.error("It has failed. The same command tries again, and --again starts from scratch.")
            return 1
        if not self._loop.stopping:
            return self._reporter.conclusion()
        if job is None or not self._is_on_its_own(job.state):
            logging.warning("It had not started, and will not without this command.")
            return 1
        logging.info("It goes on. The same command follows it, and this stops it: sis stop %s", _name(self._job))
        return 0
