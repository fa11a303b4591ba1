"""Tells of what a job's state does not show: restarts inside an allocation, and trouble after its work was done."""

import contextlib
import logging
import time

from sisyphus import global_constants as s
from sisyphus.base import notices
from sisyphus.base.errors import UserError
from sisyphus.manager.driver import Driver
from sisyphus.manager.task_watch import next_poll_at
from sisyphus.store.records import Cause, Restart
from sisyphus.task import Task, files_of, job_of, policy_of
from sisyphus.ui.terminal.text import printable


class Restarts:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._look_at = 0.0
        self._tasks: dict[str, list[tuple[Task, int]]] = {}  # by job: the ids that may restart
        self._known: dict[str, set[tuple[int, int]]] = {}  # by log: attempts and generations

    def note(self, job_id: str, state: str) -> None:
        """A task that leaves the engine may have restarted since the last look."""
        for task, task_id in self._tasks.pop(job_id, ()):
            self._tell(task, task_id)
        steps = self._driver.scheduler.jobs[job_id].steps
        if state in (s.STATE_QUEUE, s.STATE_RUNNING) and steps is not None and steps.statuses:
            task = self._driver.task(job_id, steps.current)
            if policy_of(task).checkpoints is not None:
                self._tasks[job_id] = [(task, task_id) for task_id in steps.statuses]
                for task_id in steps.statuses:
                    self._tell(task, task_id)

    def turn(self, now: float) -> None:
        if now >= self._look_at:
            began = time.monotonic()
            for task, task_id in (one for ids in self._tasks.values() for one in ids):
                self._tell(task, task_id)
            self._look_at = next_poll_at(began)

    def _tell(self, task: Task, task_id: int) -> None:
        files = files_of(task, task_id)
        with contextlib.suppress(OSError, UserError):
            attempts = files.attempts()
            is_first_look = files.log not in self._known  # what has ended by then is no news
            found = {(one.number, restart.generation): restart for one in attempts for restart in one.restarts}
            over = {one.number for one in attempts if one.verdict is not None}
            for key in sorted(found.keys() - self._known.get(files.log, set())):
                if not (is_first_look and key[0] in over):
                    logging.warning("restarted: %s", printable(f"{job_of(task)}: {_describe(found[key])}"))
            self._known[files.log] = set(found)
            last = attempts[-1].verdict if attempts else None
            if last and last.outcome.cause is Cause.SUCCEEDED and last.outcome.detail and notices.is_new(files.log):
                logging.warning("%s", printable(f"{job_of(task)} is complete, but {last.outcome.detail}."))


def _describe(restart: Restart) -> str:
    outcome = restart.outcome
    where = "" if outcome.log is None else f" (see {outcome.log})"
    progress = (
        "It has no checkpoint yet" if restart.checkpoint is None else f"Its checkpoint is step {restart.checkpoint}"
    )
    return f"{outcome.detail.rstrip('.')}{where}. {progress}."
