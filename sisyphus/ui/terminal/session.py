"""One run of the manager, as its user sees it: look, ask, work, conclude."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from sisyphus import global_constants as s
from sisyphus import global_settings as gs
from sisyphus.base.errors import UserError
from sisyphus.base.notices import ProgressLine
from sisyphus.base.settings_files import work_dir_path
from sisyphus.engine import EngineBase
from sisyphus.graph import SISGraph, graph
from sisyphus.job import Job
from sisyphus.loader import loading
from sisyphus.manager import events as e
from sisyphus.manager.driver import Driver
from sisyphus.manager.loop import Loop
from sisyphus.manager.task_watch import adopt_orphans
from sisyphus.manager.upkeep import Upkeep
from sisyphus.ui.terminal.reporter import Reporter
from sisyphus.ui.text import ask, sis_command, someone_is_typing

if TYPE_CHECKING:
    from sisyphus.ui.terminal.notifier import Notifier

_ALL_DONE = "All calculations are done, print verbose overview (v), update outputs and alias (u), cancel (c)? "
_START = (
    "Start manager (y), print verbose overview (v), update aliases and outputs (u), "
    "setup runnable jobs (s), or exit (n)? "
)


class Options(NamedTuple):
    link_outputs: bool
    clear_errors: bool
    clear_interrupted: bool
    ignore_failed: bool
    start_at_once: bool
    interactive: bool


class Session:
    def __init__(self, sis_graph: SISGraph, engine: EngineBase, options: Options) -> None:
        self.driver = Driver(sis_graph, engine)
        self.on_ready: Callable[[], None] = lambda: None  # when the state of every needed job is known
        self._graph = sis_graph
        self._options = options
        self._upkeep = Upkeep(self.driver, sis_command)
        self._loop = Loop(self.driver, self._upkeep if options.link_outputs else None)
        self._reporter = Reporter(self.driver, self._loop.declined)
        self._notifier: Notifier | None = None
        self.driver.on_announce = self._note
        if options.interactive:
            self.driver.tasks.may_submit = self._ask_to_submit

    def run(self) -> int:
        """Returns the exit status."""
        if gs.NOTIFY:
            from sisyphus.ui.terminal import notifier

            self._notifier = notifier.Notifier(self.driver)
        status = None
        try:
            return (status := self._run())
        finally:
            self.driver.tasks.stop_engine()
            if self._notifier is not None:
                self._notifier.close(is_over=status is not None and not self._loop.stopping)
            if loading.async_configs is not None and self._graph is graph:
                loading.async_configs.close()

    def stop(self) -> None:
        self._loop.stopping = True

    def _note(self, change: e.Announce) -> None:
        self._loop.note(change)
        self._reporter.note(change)
        if self._notifier is not None:
            self._notifier.note(change)

    def _turn(self, now: float) -> float:
        wake_at = self._reporter.turn(now)
        return wake_at if self._notifier is None else min(wake_at, self._notifier.turn(now))

    def _run(self) -> int:
        _check_work_dir()
        adopt_orphans(self.driver.tasks.engine)
        progress = ProgressLine(lambda: f"Looking at the work directory: {len(self.driver.scheduler.jobs):,} jobs")
        while self.driver.busy:
            self.driver.work(budget_s=0.1)
            progress.tell_if_due()
        self.on_ready()
        if not self.driver.targets.taken and not loading.has_unfinished():
            logging.warning("The config registers no output, so there is nothing to do. Call tk.register_output().")
        if not (self._options.start_at_once or self.driver.scheduler.open_targets or loading.has_unfinished()):
            self._offer_last_steps()
            return self._status_without_work()
        self._reporter.overview()
        self._clear_failed_jobs()
        answer = "y" if self._options.start_at_once else self._ask_to_start()
        if answer is None:
            command = sis_command("manager", "-r")
            logging.error("Nothing was started, because there is no input to answer with. Run `%s`.", command)
            return 1
        return self._work() if answer == "y" else self._status_without_work()

    def _status_without_work(self) -> int:
        return int(bool(self.driver.targets.failed_hooks or self.driver.links.failed_reports))

    def _offer_last_steps(self) -> None:
        paths = [path for target in self.driver.targets.taken for path in target.required_full_list]
        self._upkeep.stale.finish([path.creator for path in paths if path.creator is not None])
        answer = ask(_ALL_DONE)
        if answer in ("v", "y"):
            self._reporter.overview(verbose=True)
        elif answer in ("u", "", None):
            self._update_links()

    def _clear_failed_jobs(self) -> None:
        may_ask = not self._options.ignore_failed and (not self._options.start_at_once or someone_is_typing())
        errors, interrupted = self._options.clear_errors or gs.CLEAR_ERROR, self._options.clear_interrupted
        for state, wanted in ((s.STATE_ERROR, errors), (s.STATE_INTERRUPTED_NOT_RESUMABLE, interrupted)):
            job_ids = [job for job in self._reporter.jobs_in(state) if not self.driver.scheduler.jobs[job].broken]
            job_ids = [job for job in job_ids if not self._reporter.is_stopped(job)]  # it would lose its checkpoints
            if job_ids and (wanted or (may_ask and ask(f"Clear jobs in {state} state? [y/N] ") == "y")):
                self.driver.clear([job_id for job_id in job_ids if self.driver.has_still_failed(job_id)])
                self.driver.work()

    def _ask_to_start(self) -> str | None:
        while (answer := ask(_START)) not in ("y", "n", None):
            if answer == "v":
                self._reporter.overview(verbose=True)
            elif answer == "u":
                self._update_links()
            elif answer == "s":
                for job_id in self._reporter.jobs_in(s.STATE_RUNNABLE):
                    self.driver.agenda.guarded(job_id, self.driver.agenda.job(job_id)._sis_setup_directory)
                self.driver.work()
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
        self.driver.links.finish()
        self.driver.links.write_reports(everything=True)

    def _work(self) -> int:
        if sys.stderr.isatty() and not self._options.interactive and self.driver.scheduler.open_targets:
            self._work_with_live_view()
        else:
            self._loop.on_turn = self._turn
            self._loop.run()
        if self._loop.stopping:
            return 1
        if self._options.link_outputs:
            self.driver.links.finish()
        return self._reporter.conclusion()

    def _work_with_live_view(self) -> None:
        from sisyphus.ui.terminal.live import LiveView  # rich is slow to import

        def turn(now: float) -> float:
            redraw_at = view.turn(now)
            self._reporter.announce_progress = not view.is_shown
            return min(redraw_at, self._turn(now))

        self._loop.on_turn = turn
        with contextlib.closing(LiveView(self.driver)) as view:
            turn(time.monotonic())
            self._loop.run()


def _check_work_dir() -> None:
    """Behind a dangling link every job would look new."""
    work = os.path.normpath(work_dir_path())
    if os.path.islink(work) and not os.path.exists(work):
        raise UserError(
            f"{work} is a link to {os.readlink(work)}, which does not exist. Mount that disk, or create the folder."
        )
