"""What a manager does on the side: links and reports, the search for stale jobs, and clean-up."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable

from sisyphus import global_constants as s
from sisyphus import global_settings as gs
from sisyphus.base import notices
from sisyphus.base.filesystem import BATCH, overlapped
from sisyphus.base.notices import printable
from sisyphus.job import Job
from sisyphus.manager import events as e
from sisyphus.manager.driver import Driver
from sisyphus.model.traits import EarlyPath
from sisyphus.provenance import staleness
from sisyphus.provenance.staleness import StalenessCheck
from sisyphus.store import snapshots
from sisyphus.store.hints import CHECKED, CLEANED, JobIndex
from sisyphus.store.job_folder import folder_of

_STALE_PATIENCE_S = 2
_PAUSE_S = 2  # between two rounds, so that each has enough to do
_MOST_LISTED = 10
_MOST_UNSAVED = 500
_CLEANUP_PATIENCE_S = 5


class _Background:
    """Work in a thread, with an index of what is done. A daemon, since a file server may never answer."""

    def __init__(self, index: JobIndex) -> None:
        self._index = index
        self._unsaved: dict[str, str | None] = {}
        self._thread: threading.Thread | None = None

    def _run(self, name: str, work: Callable[[], None]) -> None:
        self._thread = threading.Thread(target=work, name=name, daemon=True)
        self._thread.start()

    def _save(self) -> None:
        changes, self._unsaved = self._unsaved, {}
        if changes:
            self._index.update(changes.copy())

    @property
    def _is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def _join(self, deadline: float) -> bool:
        if self._thread is not None:
            self._thread.join(max(0, deadline - time.monotonic()))
        return not self._is_busy


class StaleWatch(_Background):
    """Looks for stale jobs, and tells the user."""

    def __init__(self, command: Callable[..., str]) -> None:
        super().__init__(CHECKED)
        self._command = command
        self._round_at = self._recheck_at = 0.0
        self._n_known = 0
        self._just_finished: list[Job] = []
        self._told: set[Job] = set()
        # Written by the thread:
        self._seen: set[Job] = set()
        self._with_early_inputs: set[Job] = set()  # a training that starts afresh makes them stale at any time
        self._checked: dict[str, str] | None = None
        self._stale: dict[Job, list[str]] = {}
        self._edited: dict[Job, list[str]] = {}

    def note_finished(self, job: Job) -> None:
        self._just_finished.append(job)

    def turn(self, jobs: Collection[Job]) -> None:
        """For when the manager has nothing else to do. `jobs` only grows, and stands for all behind them too."""
        now = time.monotonic()
        if self._is_busy:
            return
        self._tell()
        if now >= self._round_at:
            self._round_at = now + _PAUSE_S
            if recheck := now >= self._recheck_at:
                self._recheck_at = now + gs.WAIT_PERIOD_BETWEEN_CHECKS
            self._start(jobs, recheck)

    def finish(self, jobs: Collection[Job]) -> None:
        """Gives it a moment. The next manager goes on where it stopped."""
        deadline = time.monotonic() + _STALE_PATIENCE_S
        if self._join(deadline):
            self._start(jobs, recheck=True)
        if not self._join(deadline):
            logging.info("Not every finished job was checked for staleness. The next manager goes on with that.")
        self._tell()
        self._save()

    def _start(self, jobs: Collection[Job], recheck: bool) -> None:
        new = [job for job in jobs if job not in self._seen] if len(jobs) != self._n_known else []
        again = list(self._with_early_inputs) if recheck else []
        finished, self._just_finished, self._n_known = set(self._just_finished), [], len(jobs)
        if gs.WARNING_STALE_JOBS and (new or again or finished):
            self._run("stale", lambda: self._look(new, again, finished))

    def _look(self, new: list[Job], again: list[Job], finished: set[Job]) -> None:
        present = StalenessCheck()
        if self._checked is None:
            self._checked = CHECKED.read()
        for job in dict.fromkeys([*finished, *self._unseen_behind(new), *again]):
            with contextlib.suppress(Exception):  # whatever is wrong with a job is reported where it is needed
                self._check(job, present, self._checked, job in finished)
        if len(self._unsaved) > _MOST_UNSAVED:  # managers that run for weeks are ended by Ctrl-C
            self._save()

    def _unseen_behind(self, stack: list[Job]) -> Iterable[Job]:
        while stack:
            if (job := stack.pop()) not in self._seen:
                self._seen.add(job)
                inputs = list(job._sis_inputs)
                stack += [path.creator for path in inputs if path.creator is not None]
                if any(isinstance(path, EarlyPath) for path in inputs):
                    self._with_early_inputs.add(job)
                yield job

    def _check(self, job: Job, present: StalenessCheck, checked: dict[str, str], just_finished: bool) -> None:
        job_id = job._sis_id()
        if not just_finished and present.is_vouched_for(job, checked):
            return
        if not (job._sis_is_finished or folder_of(job).is_finished()):
            return
        recorded = snapshots.sources_of(folder_of(job).path)
        if just_finished and (edited := sorted({name for task in recorded.values() for name in task.edited})):
            self._edited[job] = edited
        if reasons := present.changes(job, recorded):
            self._stale[job] = reasons
            if checked.pop(job_id, None):
                self._unsaved[job_id] = None
            return
        modules = staleness.module_names(recorded)
        names = "\0".join(modules)
        list_key = staleness.digest(os.fsencode(names))  # many jobs share a list, which the index holds once
        for key, text in ((job_id, f"{present.signature(job, modules)} {list_key}"), (list_key, names)):
            if checked.get(key) != text:
                checked[key] = self._unsaved[key] = text

    def _tell(self) -> None:
        if self._edited:
            job, files = self._edited.popitem()
            message = f"{job} ran code that was edited while it waited or between its attempts: {', '.join(files)}."
            if self._edited:
                message += f" So did {len(self._edited)} more."
            if not gs.STAGE_CODE:
                message += " STAGE_CODE = True prevents that."
            self._edited.clear()
            logging.warning("%s", printable(message))
        stale = {job: reasons for job, reasons in self._stale.copy().items() if job not in self._told}
        self._told.update(stale)
        for job in sorted(stale)[:_MOST_LISTED]:
            logging.warning("stale: %s", printable(f"{job} is finished, but {' and '.join(stale[job][:3])}."))
        if len(stale) > _MOST_LISTED:
            logging.warning("stale: and %d more", len(stale) - _MOST_LISTED)
        if stale:
            logging.warning(
                "A stale job is not rerun by itself. To rerun one and all that used it: `%s`, "
                "then start the manager. To accept its result, delete %s in its folder.",
                printable(self._command("retry", "--fresh", min(stale))),
                snapshots.SOURCES,
            )


class Cleanup(_Background):
    """Archives finished jobs. That may be cut off anywhere, and the next clean-up repeats it."""

    def __init__(self, command: Callable[..., str]) -> None:
        super().__init__(CLEANED)
        self._command = command
        self._settled: set[str] = set()
        self._reopened: set[str] = set()  # seen unfinished, whatever the index says
        self._indexed: set[str] | None = None
        self._stopping = False
        self.due_at = 0.0 if gs.JOB_AUTO_CLEANUP else float("inf")

    def note_unfinished(self, job_id: str) -> None:
        if gs.JOB_AUTO_CLEANUP:
            self._reopened.add(job_id)

    def sweep(self, jobs: Iterable[Job]) -> None:
        self.due_at = time.monotonic() + max(gs.JOB_CLEANER_INTERVAL, 0.1)
        if self._is_busy:
            return
        if self._indexed is None:
            self._indexed = set(CLEANED.read())
        self._unsaved |= dict.fromkeys(self._reopened & self._indexed)
        self._indexed -= self._reopened
        self._reopened.clear()
        self._save()
        todo = [job for job in jobs if (job_id := job._sis_id()) not in self._indexed and job_id not in self._settled]
        if todo:
            self._run("clean-up", lambda: self._clean(todo))

    def finish(self, jobs: Iterable[Job]) -> None:
        """Gives the sweep under way a moment, and adds one if the next was about to start."""
        deadline = time.monotonic() + _CLEANUP_PATIENCE_S
        self._join(deadline)
        if self.due_at < deadline:
            self.sweep(jobs)
            self._join(deadline)
        if self._is_busy:
            command = self._command("shortcut", "clean_jobs")
            logging.info("Clean-up is not through. The next manager goes on with it, and so does `%s`.", command)
        self.stop()
        self._save()

    def stop(self) -> None:
        self._stopping = True

    def _clean(self, jobs: list[Job]) -> None:
        for start in range(0, len(jobs), BATCH):
            batch = jobs[start : start + BATCH]
            for job, is_cleaned in zip(batch, overlapped([folder_of(job).is_cleaned for job in batch]), strict=True):
                if self._stopping:
                    return
                if is_cleaned or self._clean_if_due(job):
                    self._settled.add(job._sis_id())
                    with contextlib.suppress(OSError):
                        if is_cleaned or folder_of(job).is_cleaned():
                            self._unsaved[job._sis_id()] = ""

    @staticmethod
    def _clean_if_due(job: Job) -> bool:
        """False if it is worth another look later."""
        from sisyphus.store import archive  # tarfile is slow to import

        folder = folder_of(job)
        try:
            if not archive.is_cleanable(folder.path):
                return folder.is_finished()
            if folder.finished_age_s() < gs.WAIT_PERIOD_JOB_CLEANUP and not folder.has_archive():
                return False
            archive.clean_up(folder.path)
        except FileNotFoundError:
            return False  # another manager is at it
        except OSError as error:
            notices.warn("clean-up", f"{job} was not cleaned up: {error}. Its results are not affected.", "")
        return True


class Upkeep:
    def __init__(self, driver: Driver, command: Callable[..., str]) -> None:
        """`command` makes a command line of the words after `sis`."""
        self.stale = StaleWatch(command)
        self.cleanup = Cleanup(command)
        self._driver = driver
        self._links = driver.links

    def note(self, change: e.Announce) -> None:
        if change.state == s.STATE_FINISHED and change.before is not None:
            self.stale.note_finished(self._driver.agenda.job(change.job))
        if change.state != s.STATE_FINISHED and change.before is None:
            self.cleanup.note_unfinished(change.job)

    def turn(self, now: float, budget_s: float) -> float:
        """Returns when it next wants a turn."""
        self._links.work(budget_s)
        self._links.write_reports()
        if self._links.busy:
            return now
        self.stale.turn(self._links.jobs)
        if now >= self.cleanup.due_at:
            known = self._driver.scheduler.jobs
            self.cleanup.sweep(
                job for job in self._links.jobs if (one := known.get(job._sis_id())) is None or one.finished
            )
        return min(self._links.next_report_at, self.cleanup.due_at)

    def finish(self) -> None:
        self._links.work()
        self._links.write_reports(everything=True)
        self.stale.finish(self._links.jobs)
        self.cleanup.finish(self._links.jobs)
