"""Looks for stale jobs in the background, and tells the user."""

import contextlib
import logging
import threading
import time
from collections.abc import Collection, Iterable

from sisyphus import global_settings as gs
from sisyphus.job import Job
from sisyphus.model.early_path import EarlyPath
from sisyphus.model.job_parts import folder_of
from sisyphus.provenance.staleness import Present
from sisyphus.store import sources
from sisyphus.store.indexes import CHECKED
from sisyphus.ui.terminal.text import printable, sis_command

_PATIENCE_S = 2
_PAUSE_S = 2  # between two rounds, so that each has enough to do
_MOST_LISTED = 10
_MOST_UNSAVED = 500


class StaleWatch:
    """Its thread is a daemon, because an outside input may lie on a file server that does not answer."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._round_at = self._recheck_at = 0.0
        self._n_known = 0
        self._just_finished: list[Job] = []
        self._told: set[Job] = set()
        # Written by the thread:
        self._seen: set[Job] = set()
        self._with_early_inputs: set[Job] = set()  # a training that starts afresh makes them stale at any time
        self._checked: dict[str, str] | None = None
        self._unsaved: dict[str, str | None] = {}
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
        deadline = time.monotonic() + _PATIENCE_S
        if self._join(deadline):
            self._start(jobs, recheck=True)
        if not self._join(deadline):
            logging.info("Not every finished job was checked for staleness. The next manager goes on with that.")
        self._tell()
        self._save()

    def _save(self) -> None:
        changes, self._unsaved = self._unsaved, {}
        if changes:
            CHECKED.update(changes.copy())

    @property
    def _is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def _join(self, deadline: float) -> bool:
        if self._thread is not None:
            self._thread.join(max(0, deadline - time.monotonic()))
        return not self._is_busy

    def _start(self, jobs: Collection[Job], recheck: bool) -> None:
        new = [job for job in jobs if job not in self._seen] if len(jobs) != self._n_known else []
        again = list(self._with_early_inputs) if recheck else []
        finished, self._just_finished, self._n_known = set(self._just_finished), [], len(jobs)
        if gs.WARNING_STALE_JOBS and (new or again or finished):
            self._thread = threading.Thread(target=self._look, args=(new, again, finished), name="stale", daemon=True)
            self._thread.start()

    def _look(self, new: list[Job], again: list[Job], finished: set[Job]) -> None:
        present = Present()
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

    def _check(self, job: Job, present: Present, checked: dict[str, str], just_finished: bool) -> None:
        job_id, signature = job._sis_id(), present.signature(job)
        if not just_finished and checked.get(job_id) == signature:
            return
        if not (job._sis_is_finished or folder_of(job).is_finished()):
            return
        recorded = sources.sources_of(folder_of(job).path)
        if just_finished and (edited := sorted({name for task in recorded.values() for name in task.edited})):
            self._edited[job] = edited
        if reasons := present.changes(job, recorded):
            self._stale[job] = reasons
            if checked.pop(job_id, None):
                self._unsaved[job_id] = None
        elif checked.get(job_id) != signature:
            checked[job_id] = self._unsaved[job_id] = signature

    def _tell(self) -> None:
        if self._edited:
            job, files = self._edited.popitem()
            others = f" So did {len(self._edited)} more." * bool(self._edited)
            self._edited.clear()
            message = f"{job} ran code that was edited while it waited or between its attempts: {', '.join(files)}."
            logging.warning(
                "%s", printable(message + others + " STAGE_CODE = True prevents that." * (not gs.STAGE_CODE))
            )
        stale = {job: reasons for job, reasons in self._stale.copy().items() if job not in self._told}
        self._told.update(stale)
        for job in sorted(stale)[:_MOST_LISTED]:
            logging.warning("stale: %s", printable(f"{job} is finished, but {' and '.join(stale[job][:3])}."))
        if len(stale) > _MOST_LISTED:
            logging.warning("stale: and %d more", len(stale) - _MOST_LISTED)
        if stale:
            logging.warning("%s", printable(_remedy(min(stale))))


def _remedy(job: Job) -> str:
    command = sis_command("retry", "--fresh", job)
    return (
        f"A stale job is not rerun by itself. To rerun one and all that used it: `{command}`, "
        f"then start the manager. To accept its result, delete {sources.SOURCES} in its folder."
    )
