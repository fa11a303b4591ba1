"""Tells the user, once each, what happens inside an allocation: restarts, lost nodes, new sizes and warnings."""

import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from sisyphus import global_constants as s
from sisyphus.base import filesystem, notices
from sisyphus.base.errors import UserError
from sisyphus.base.notices import counted, printable
from sisyphus.base.settings_files import PRIVATE
from sisyphus.manager.driver import Driver
from sisyphus.manager.task_watch import next_poll_at
from sisyphus.store.job_records import JobRecords
from sisyphus.store.records import Cause, Restart
from sisyphus.store.task_files import Attempt, TaskFiles
from sisyphus.task import Task, files_of, job_of, policy_of, typed_rqmt
from sisyphus.views.attempts import amount
from sisyphus.views.nodes import NodeHistory
from sisyphus.views.trainings import warnings_of


class _News(NamedTuple):
    generation: int
    key: str  # unique within the attempt
    label: str
    text: str
    level: int = logging.WARNING


class RecoveryNews:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._look_at = 0.0
        self._tasks: dict[str, list[tuple[Task, int]]] = {}  # by job: the ids that may restart
        # By log. A claim's time tells an attempt from that of the same number before the job was cleared.
        self._closed: dict[str, set[float]] = {}
        self._told: dict[str, set[tuple[float, str]]] = defaultdict(set)

    def note(self, job_id: str, state: str) -> None:
        """A task that leaves the engine may have restarted since the last look."""
        for task, task_id in self._tasks.pop(job_id, ()):
            if state not in (s.STATE_QUEUE, s.STATE_RUNNING):  # the last look must not be at a remembered listing
                filesystem.refresh(f"{files_of(task, task_id).job_folder}/{PRIVATE}")
            self._tell(task, task_id)
        steps = self._driver.scheduler.jobs[job_id].steps
        if state in (s.STATE_QUEUE, s.STATE_RUNNING) and steps is not None and steps.statuses:
            task = self._driver.agenda.task(job_id, steps.current)
            if policy_of(task).checkpoints is not None or amount(typed_rqmt(task), "spare_nodes"):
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
            for text in warnings_of(job_of(task)):
                if notices.is_new(f"{files.job_folder} {text}"):
                    logging.warning("%s", printable(f"{job_of(task)} warns: {text}"))
            attempts = files.attempts()
            claimed = {one.claim.time: one for one in attempts if one.claim is not None}
            over = {claimed_at for claimed_at, one in claimed.items() if one.verdict is not None}
            closed = self._closed.setdefault(files.log, over)  # what has ended by the first look is no news
            for claimed_at, attempt in claimed.items():
                for news in () if claimed_at in closed else _news_of(files, attempt):
                    if (claimed_at, news.key) not in self._told[files.log]:
                        self._told[files.log].add((claimed_at, news.key))
                        logging.log(news.level, "%s: %s", news.label, printable(f"{job_of(task)}: {news.text}"))
            self._closed[files.log] = over
            last = attempts[-1].verdict if attempts else None
            if last and last.outcome.cause is Cause.SUCCEEDED and last.outcome.detail and notices.is_new(files.log):
                logging.warning("%s", printable(f"{job_of(task)} is complete, but {last.outcome.detail}."))


def _news_of(files: TaskFiles, attempt: Attempt) -> list[_News]:
    """In the order in which it happened."""
    news, claim = [], attempt.claim
    if claim is not None and claim.has_registry:
        nodes = NodeHistory(JobRecords(files.job_folder), files.task_name, files.task_id, attempt.number, claim)
        news += [*_sizes(nodes, max(claim.sizes, default=0)), *_lost_nodes(nodes)]
    for restart in attempt.restarts:
        if not restart.outcome.resizing:
            news.append(_News(restart.generation, f"restart {restart.generation}", "restarted", _described(restart)))
    return sorted(news, key=lambda one: one.generation)


def _sizes(nodes: NodeHistory, full: int) -> Iterator[_News]:
    before = full
    for generation in nodes.started if full else ():
        size, number = len(generation.roster.ids), generation.number
        now = f"{size} of {counted(full, 'node')}"
        if size != before and generation is nodes.started[0]:
            yield _News(number, f"size {number}", "short of nodes", f"it has started on {now}.")
        elif size < before:
            yield _News(number, f"size {number}", "shrunk", f"it goes on with {now}.")
        elif size > before:
            yield _News(number, f"size {number}", "grown", f"it goes on with {now}.", logging.INFO)
        before = size


def _lost_nodes(nodes: NodeHistory) -> Iterator[_News]:
    for node in nodes.lost():
        name = (node.host or "an unknown host") + (", a spare" if node.was_idle else "")
        why = " is alive, but takes no further part" if node.is_unfit and not node.was_idle else ""
        yield _News(node.generation, f"node {node.id}", "node lost", f"{name}{why}.")


def _described(restart: Restart) -> str:
    outcome = restart.outcome
    where = "" if outcome.log is None else f" (see {outcome.log})"
    progress = (
        "It has no checkpoint yet" if restart.checkpoint is None else f"Its checkpoint is step {restart.checkpoint}"
    )
    return f"{outcome.detail.rstrip('.')}{where}. {progress}."
