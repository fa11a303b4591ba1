"""Archives finished jobs in the background."""

import threading
import time
from collections.abc import Iterable

from sisyphus import _notices
from sisyphus import global_settings as gs
from sisyphus.job import Job
from sisyphus.store import _archive

_PATIENCE_AT_EXIT_S = 5


class Cleanup:
    """Its thread is a daemon: a clean-up may be cut off anywhere, and the next one repeats it."""

    def __init__(self) -> None:
        self._settled: set[Job] = set()
        self._thread: threading.Thread | None = None
        self._stopping = False
        self.due_at = 0.0 if gs.JOB_AUTO_CLEANUP else float("inf")

    def sweep(self, jobs: Iterable[Job]) -> None:
        self.due_at = time.monotonic() + max(gs.JOB_CLEANER_INTERVAL, 0.1)
        if self._thread is None or not self._thread.is_alive():
            todo = [job for job in jobs if job not in self._settled]
            self._thread = threading.Thread(target=self._clean, args=(todo,), name="clean-up", daemon=True)
            self._thread.start()

    def finish(self, jobs: Iterable[Job]) -> None:
        """Gives the sweep under way a moment, and adds one if the next was about to start."""
        deadline = time.monotonic() + _PATIENCE_AT_EXIT_S
        self._join(deadline)
        if self.due_at < deadline:
            self.sweep(jobs)
            self._join(deadline)
        self.stop()

    def stop(self) -> None:
        self._stopping = True

    def _join(self, deadline: float) -> None:
        if self._thread is not None:
            self._thread.join(max(0, deadline - time.monotonic()))

    def _clean(self, jobs: list[Job]) -> None:
        for job in jobs:
            if self._stopping:
                return
            folder = job._sis_folder()
            try:
                if _archive.is_cleanable(folder.path):
                    if folder.finished_age_s() < gs.WAIT_PERIOD_JOB_CLEANUP and not folder.has_archive():
                        continue
                    _archive.clean_up(folder.path)
                elif not folder.is_finished():
                    continue
            except FileNotFoundError:
                continue  # another manager is at it
            except OSError as error:
                _notices.warn("clean-up", f"{job} was not cleaned up: {error}. Its results are not affected.", "")
            self._settled.add(job)
