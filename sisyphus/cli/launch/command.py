"""`sis launch`: a manager for one training, which acts like a command in the foreground."""

import argparse
import logging
import os
import shlex
import signal
import sys
import time

from sisyphus import global_constants as s
from sisyphus import global_settings as gs
from sisyphus import graph
from sisyphus.attempts.observer import Observer
from sisyphus.backend.adapter import backend_of, backends_of
from sisyphus.base import invocation
from sisyphus.base.errors import UserError
from sisyphus.cli.launch.job import chosen_engine, training_job
from sisyphus.cli.launch.log_stream import LogStream
from sisyphus.cli.stopper import Stopper
from sisyphus.cli.text import counted
from sisyphus.engine import EngineBase, last_used
from sisyphus.job import Job
from sisyphus.manager import events as e
from sisyphus.manager.driver import Driver
from sisyphus.manager.loop import Loop
from sisyphus.manager.orphans import adopt_orphans
from sisyphus.manager.removal import clear
from sisyphus.manager.scheduler import FAILED, WITH_ENGINE
from sisyphus.model.job_parts import folder_of
from sisyphus.model.job_progress import tasks_of
from sisyphus.task import files_of
from sisyphus.ui.console.removing import refuse_if_kept
from sisyphus.ui.console.running import graph_for
from sisyphus.ui.terminal.reporter import Reporter

_EARLIER_LINES = 20


def launch(options: argparse.Namespace) -> int:
    invocation.become("manager")
    engine = chosen_engine(options)
    job = training_job(options, engine)
    state = _prepare(job, engine, options.again)
    if options.name is not None:
        _warn_if_name_moves(job, options.name)
    run = _Run(job, engine, options, is_joined=state in (*WITH_ENGINE, s.STATE_FINISHED))
    if state == s.STATE_FINISHED:
        run.logs.copy(to_the_end=True)
        logging.info("This run had already finished, in %s. To run it once more, add --again.", job._sis_path())
        return 0
    verb = "Following" if state in WITH_ENGINE else "Starting" if state == s.STATE_RUNNABLE else "Continuing"
    each = ", ".join(f"{key}={value}" for key, value in job.rqmt.items())
    size = "" if state in WITH_ENGINE else f" on {counted(job.nodes, 'node')} with {each}"
    logging.info("%s %s%s.", verb, job._sis_path(), size)
    return run.follow()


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


class _OwnStopper(Stopper):
    """Its engine has started the task, and learns of the end only if it is asked for news."""

    def __init__(self, engine: EngineBase, logs: LogStream) -> None:
        super().__init__("TERM")
        self._backends = backends_of(engine)
        self._logs = logs

    def _round(self, jobs: dict[str, Job]) -> set[str]:
        live = super()._round(jobs)
        for backend in self._backends:
            backend.watcher.events()
        self._logs.turn(time.monotonic())
        return live


class _Run:
    def __init__(self, job: Job, engine: EngineBase, options: argparse.Namespace, is_joined: bool) -> None:
        self.logs = LogStream(folder_of(job).path, options.all_ranks, _EARLIER_LINES if is_joined else 0)
        self._job = job
        self._engine = engine
        self._detach: bool = options.detach
        self._driver = Driver(graph_for(job), engine)
        self._loop = Loop(self._driver, upkeep=False)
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
            self._driver.stop_engine()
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
        return (is_queued or state == s.STATE_RUNNING) and not self._driver.outbox.waiting

    def _stop(self) -> int:
        logging.info("Stopping it. Another Ctrl-C leaves without waiting for its end.")
        stopper = _OwnStopper(self._engine, self.logs)
        stopper.stop({_name(self._job): self._job})
        self.logs.copy(to_the_end=True)
        for trouble in stopper.troubles:
            logging.error("%s", trouble)
        if not stopper.troubles:
            logging.info("Stopped. The same command continues it.")
        return 128 + signal.SIGINT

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
