"""Archives finished jobs in the background."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterable

from sisyphus import global_settings as gs
from sisyphus.base import notices
from sisyphus.job import Job
from sisyphus.manager.overlap import BATCH, overlapped
from sisyphus.model.job_parts import folder_of
from sisyphus.store.indexes import CLEANED
from sisyphus.ui.terminal.text import sis_command

_PATIENCE_AT_EXIT_S = 5


class Cleanup:
    """Its thread is a daemon: a clean-up may be cut off anywhere, and the next one repeats it."""

    def __init__(self) -> None:
        self._settled: set[str] = set()
        self._reopened: set[str] = set()  # seen unfinished, whatever the index says
        self._indexed: set[str] | None = None
        self._unsaved: dict[str, str | None] = {}
        self._thread: threading.Thread | None = None
        self._stopping = False
        self.due_at = 0.0 if gs.JOB_AUTO_CLEANUP else float("inf")

    def note_unfinished(self, job_id: str) -> None:
        if gs.JOB_AUTO_CLEANUP:
            self._reopened.add(job_id)

    def sweep(self, jobs: Iterable[Job]) -> None:
        self.due_at = time.monotonic() + max(gs.JOB_CLEANER_INTERVAL, 0.1)
        if self._thread is not None and self._thread.is_alive():
            return
        if self._indexed is None:
            self._indexed = set(CLEANED.read())
        self._unsaved |= dict.fromkeys(self._reopened & self._indexed)
        self._indexed -= self._reopened
        self._reopened.clear()
        self._save()
        todo = [job for job in jobs if (job_id := job._sis_id()) not in self._indexed and job_id not in self._settled]
        if todo:
            self._thread = threading.Thread(target=self._clean, args=(todo,), name="clean-up", daemon=True)
            self._thread.start()

    def finish(self, jobs: Iterable[Job]) -> None:
        """Gives the sweep under way a moment, and adds one if the next was about to start."""
        deadline = time.monotonic() + _PATIENCE_AT_EXIT_S
        self._join(deadline)
        if self.due_at < deadline:
            self.sweep(jobs)
            self._join(deadline)
        if self._thread is not None and self._thread.is_alive():
            command = sis_command("shortcut", "clean_jobs")
            logging.info("Clean-up is not through. The next manager goes on with it, and so does `%s`.", command)
        self.stop()
        self._save()

    def stop(self) -> None:
        self._stopping = True

    def _save(self) -> None:
        changes, self._unsaved = self._unsaved, {}
        if changes:
            CLEANED.update(changes.copy())

    def _join(self, deadline: float) -> None:
        if self._thread is not None:
            self._thread.join(max(0, deadline - time.monotonic()))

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
