"""One run of the manager: look, ask, work, conclude."""

import logging
import sys
import threading
import time

from sisyphus import global_constants as s
from sisyphus import global_settings as gs
from sisyphus.engine import EngineBase
from sisyphus.graph import SISGraph, graph
from sisyphus.job import Job
from sisyphus.loader import config_manager
from sisyphus.manager import _events as e
from sisyphus.manager._driver import Driver
from sisyphus.manager._loop import Loop
from sisyphus.manager._reporter import Reporter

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
        self._reporter = Reporter(self._driver)
        self._loop = Loop(self._driver, upkeep=link_outputs)
        self._driver.on_announce = self._note
        if interactive:
            self._driver.may_submit = self._ask_to_submit

    def run(self) -> None:
        try:
            self.exit_status = self._work() if self._look_and_ask() else int(self._driver.failed_hooks > 0)
        finally:
            self._driver.stop_engine()
            if config_manager._async is not None and self.sis_graph is graph:
                config_manager._async.close()

    def stop(self) -> None:
        """Ends the run within a second. Submitted tasks go on."""
        self._loop.stopping = True

    def _note(self, change: e.Announce) -> None:
        self._loop.note(change)
        self._reporter.note(change)

    def _look_and_ask(self) -> bool:
        """Whether to start."""
        driver = self._driver
        driver.work()
        if not driver.targets:
            logging.warning("The config registers no output, so there is nothing to do. Call tk.register_output().")
        all_done = not driver.scheduler.open_targets and not (
            config_manager._async and config_manager._async.unfinished
        )
        if all_done and not self._start_at_once:
            answer = _ask(_ALL_DONE, at_end_of_input="u")
            if answer in ("v", "y"):
                self._reporter.overview(verbose=True)
            elif answer in ("u", ""):
                self._update_links()
            return False
        self._reporter.overview()
        self._clear_failed_jobs()
        return self._start_at_once or self._ask_to_start()

    def _clear_failed_jobs(self) -> None:
        driver = self._driver
        may_ask = not self._ignore_failed and (
            not self._start_at_once or (sys.stdin is not None and sys.stdin.isatty())
        )
        for state, wanted in self._to_clear.items():
            job_ids = [job_id for job_id in self._reporter.jobs_in(state) if not driver.scheduler.jobs[job_id].broken]
            automatic = state == s.STATE_ERROR and gs.CLEAR_ERROR
            if job_ids and (wanted or automatic or (may_ask and _ask(f"Clear jobs in {state} state? [y/N] ") == "y")):
                for job_id in job_ids:
                    steps = driver.scheduler.jobs[job_id].steps
                    if steps is not None and steps.active:
                        logging.warning("%s is not cleared, because some of its ids still run.", driver.job(job_id))
                    else:
                        driver.guarded(job_id, lambda job_id=job_id: driver.clear(job_id))  # type: ignore[misc]
                driver.work()

    def _ask_to_start(self) -> bool:
        while (answer := _ask(_START, at_end_of_input="end")) not in ("y", "n", "end"):
            if answer == "v":
                self._reporter.overview(verbose=True)
            elif answer == "u":
                self._update_links()
            elif answer == "s":
                for job_id in self._reporter.jobs_in(s.STATE_RUNNABLE):
                    self._driver.guarded(job_id, self._driver.job(job_id)._sis_setup_directory)
                self._driver.work()
        if answer == "end":
            logging.error("Nothing was started, because there is no input to answer with. Run `sis manager -r`.")
            self._driver.failed_hooks += 1
        return answer == "y"

    def _ask_to_submit(self, job: Job, again: bool) -> bool:
        answer = _ask(f"{'Resubmit' if again else 'Submit'} job ({job})? (Yes/skip/never)", at_end_of_input="never")
        if answer in ("", "y", "yes"):
            return True
        pause_s = float("inf") if answer in ("n", "never") else gs.WAIT_PERIOD_BETWEEN_CHECKS
        self._loop.declined[job._sis_id()] = time.monotonic() + pause_s
        return False

    def _update_links(self) -> None:
        self._driver.links.work()
        self._driver.links.write_reports(everything=True)

    def _work(self) -> int:
        self._loop.on_turn = self._reporter.turn
        if sys.stderr.isatty() and not self._interactive and self._driver.scheduler.open_targets:
            from sisyphus.manager._live import LiveView  # rich is slow to import

            view = LiveView(self._driver)
            self._loop.on_turn, self._reporter.announce_progress = view.turn, False
            with view.shown():
                self._loop.run()
        else:
            self._loop.run()
        return 1 if self._loop.stopping else self._reporter.conclusion()


def _ask(prompt: str, at_end_of_input: str = "n") -> str:
    try:
        return input(prompt).strip().lower()
    except (EOFError, RuntimeError):  # the latter if stdin is closed
        print()
        return at_end_of_input
