"""One run of the manager: look, ask, work, conclude."""

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Callable

from sisyphus import global_constants as s
from sisyphus import global_settings as gs
from sisyphus.base.errors import UserError
from sisyphus.base.notices import Progress
from sisyphus.engine import EngineBase
from sisyphus.graph import SISGraph, graph
from sisyphus.job import Job
from sisyphus.loader import loading
from sisyphus.manager import events as e
from sisyphus.manager.driver import Driver
from sisyphus.manager.loop import Loop
from sisyphus.manager.orphans import adopt_orphans
from sisyphus.manager.scheduler import FAILED
from sisyphus.store.job_folder import work_dir_path
from sisyphus.ui.terminal.reporter import Reporter
from sisyphus.ui.terminal.text import ask, sis_command, someone_is_typing

_ALL_DONE = "All calculations are done, print verbose overview (v), update outputs and alias (u), cancel (c)? "
_START = (
    "Start manager (y), print verbose overview (v), update aliases and outputs (u), "
    "setup runnable jobs (s), or exit (n)? "
)


class Manager(threading.Thread):
    """Computes a graph's targets. `run()` works in this thread and `start()` in another; both set `exit_status`."""

    __module__ = "sisyphus.manager"

    def __init__(
        self,
        sis_graph: SISGraph,
        job_engine: EngineBase,
        link_outputs: bool = True,
        *,
        clear_errors_once: bool = False,
        clear_interrupted_once: bool = False,
        ignore_once: bool = False,
        start_computations: bool = False,
        interactive: bool = False,
    ) -> None:
        super().__init__(name="manager")
        self.sis_graph = sis_graph
        self.job_engine = job_engine
        self.exit_status: int | None = None
        self._to_clear = {s.STATE_ERROR: clear_errors_once, s.STATE_INTERRUPTED_NOT_RESUMABLE: clear_interrupted_once}
        self._ignore_failed = ignore_once
        self._start_at_once = start_computations
        self._interactive = interactive
        self._driver = Driver(sis_graph, job_engine)
        self._on_ready: Callable[[], None] = lambda: None  # when the state of every needed job is known
        self._link_outputs = link_outputs
        self._loop = Loop(self._driver, upkeep=link_outputs)
        self._reporter = Reporter(self._driver, self._loop.declined)
        self._driver.on_announce = self._note
        if interactive:
            self._driver.may_submit = self._ask_to_submit

    def run(self) -> None:
        try:
            self.exit_status = self._run()
        finally:
            self._driver.stop_engine()
            if loading.async_configs is not None and self.sis_graph is graph:
                loading.async_configs.close()

    def stop(self) -> None:
        """Ends the run within a second. Submitted tasks go on."""
        self._loop.stopping = True

    def _note(self, change: e.Announce) -> None:
        self._loop.note(change)
        self._reporter.note(change)

    def _run(self) -> int:
        _check_work_dir()
        adopt_orphans(self.job_engine)
        progress = Progress(lambda: f"Looking at the work directory: {len(self._driver.scheduler.jobs):,} jobs")
        while self._driver.busy:
            self._driver.work(budget_s=0.1)
            progress.tell_if_due()
        self._on_ready()
        if not self._driver.targets and not loading.has_unfinished():
            logging.warning("The config registers no output, so there is nothing to do. Call tk.register_output().")
        if not (self._start_at_once or self._driver.scheduler.open_targets or loading.has_unfinished()):
            self._offer_last_steps()
            return self._status_without_work()
        self._reporter.overview()
        self._clear_failed_jobs()
        answer = "y" if self._start_at_once else self._ask_to_start()
        if answer is None:
            command = sis_command("manager", "-r")
            logging.error("Nothing was started, because there is no input to answer with. Run `%s`.", command)
            return 1
        return self._work() if answer == "y" else self._status_without_work()

    def _status_without_work(self) -> int:
        return int(bool(self._driver.failed_hooks or self._driver.links.failed_reports))

    def _offer_last_steps(self) -> None:
        paths = [path for target in self._driver.targets for path in target.required_full_list]
        self._loop.stale.finish([path.creator for path in paths if path.creator is not None])
        answer = ask(_ALL_DONE)
        if answer in ("v", "y"):
            self._reporter.overview(verbose=True)
        elif answer in ("u", "", None):
            self._update_links()

    def _clear_failed_jobs(self) -> None:
        may_ask = not self._ignore_failed and (not self._start_at_once or someone_is_typing())
        for state, flagged in self._to_clear.items():
            job_ids = [job for job in self._reporter.jobs_in(state) if not self._driver.scheduler.jobs[job].broken]
            job_ids = [job for job in job_ids if not self._reporter.is_stopped(job)]  # it would lose its checkpoints
            wanted = flagged or (state == s.STATE_ERROR and gs.CLEAR_ERROR)
            if job_ids and (wanted or (may_ask and ask(f"Clear jobs in {state} state? [y/N] ") == "y")):
                self._driver.clear([job_id for job_id in job_ids if self._has_still_failed(job_id)])
                self._driver.work()

    def _has_still_failed(self, job_id: str) -> bool:
        """Looks again first: the question may have stood for hours, while someone else restarted the job."""
        driver, job = self._driver, self._driver.scheduler.jobs[job_id]
        if (steps := job.steps) is not None:
            driver.guarded(job_id, lambda: driver.observe(job_id, steps.current, list(steps.statuses)))
        if steps is not None and steps.active:
            logging.warning("%s is not cleared, because a task of it is queued or running.", driver.job(job_id))
            return False
        return steps is not None and not job.broken and any(steps.counts[state] for state in FAILED)

    def _ask_to_start(self) -> str | None:
        while (answer := ask(_START)) not in ("y", "n", None):
            if answer == "v":
                self._reporter.overview(verbose=True)
            elif answer == "u":
                self._update_links()
            elif answer == "s":
                for job_id in self._reporter.jobs_in(s.STATE_RUNNABLE):
                    self._driver.guarded(job_id, self._driver.job(job_id)._sis_setup_directory)
                self._driver.work()
        return answer

    def _ask_to_submit(self, job: Job, again: bool) -> bool:
        answer = ask(f"{'Resubmit' if again else 'Submit'} job ({job})? (Yes/skip/never) ")
        if answer in ("", "y"):
            self._loop.declined.pop(job._sis_id(), None)
            return True
        pause_s = float("inf") if answer in ("n", None) else gs.WAIT_PERIOD_BETWEEN_CHECKS
        self._loop.declined[job._sis_id()] = time.monotonic() + pause_s
        return False

    def _update_links(self) -> None:
        self._driver.links.finish()
        self._driver.links.write_reports(everything=True)

    def _work(self) -> int:
        if sys.stderr.isatty() and not self._interactive and self._driver.scheduler.open_targets:
            self._work_with_live_view()
        else:
            self._loop.on_turn = self._reporter.turn
            self._loop.run()
        if self._loop.stopping:
            return 1
        if self._link_outputs:
            self._driver.links.finish()
        return self._reporter.conclusion()

    def _work_with_live_view(self) -> None:
        from sisyphus.ui.terminal.live import LiveView  # rich is slow to import

        def turn(now: float) -> float:
            redraw_at = view.turn(now)
            self._reporter.announce_progress = not view.is_shown
            return min(redraw_at, self._reporter.turn(now))

        self._loop.on_turn = turn
        with contextlib.closing(LiveView(self._driver)) as view:
            turn(time.monotonic())
            self._loop.run()


def _check_work_dir() -> None:
    """Behind a dangling link every job would look new."""
    work = os.path.normpath(work_dir_path())
    if os.path.islink(work) and not os.path.exists(work):
        raise UserError(
            f"{work} is a link to {os.readlink(work)}, which does not exist. Mount that disk, or create the folder."
        )


def call_when_ready(manager: Manager, callback: Callable[[], None]) -> None:
    """That is when the state of every needed job is known."""
    manager._on_ready = callback
