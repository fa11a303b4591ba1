"""Follows submitted tasks: by an engine's events, by workers' notes, and by slow polling as the safety net."""

import contextlib
import logging
import os
import time
from collections.abc import Iterable

from sisyphus import global_settings as gs
from sisyphus.attempts.foreign import LocalWorker, running_here
from sisyphus.attempts.observer import workers_of
from sisyphus.attempts.policy import WITH_ENGINE
from sisyphus.backend import Handle, Resources
from sisyphus.backend.adapter import backend_of, backends_of
from sisyphus.base.errors import UserError
from sisyphus.base.process import beat_interval_s
from sisyphus.base.settings_files import work_dir_path
from sisyphus.engine import EngineBase, members
from sisyphus.manager.driver import Tasks, call_hook
from sisyphus.store.hints import Inbox, subject_of
from sisyphus.store.job_folder import JobFolder

SHORTEST_POLL_S = 0.25

_POLL_DUTY = 200  # polling takes at most this fraction's inverse of the time, however slow the filesystem
_SHORTEST_INBOX_POLL_S, _INBOX_POLL_S = 0.01, 0.2
_MOST_NAMED = 10


def next_poll_at(began: float) -> float:
    now = time.monotonic()
    return now + min(max(SHORTEST_POLL_S, _POLL_DUTY * (now - began)), max(gs.WAIT_PERIOD_BETWEEN_CHECKS, 0.05))


class TaskWatch:
    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._watchers = [backend.watcher for backend in backends_of(tasks.engine)]
        self._inbox: Inbox | None = None
        self._has_unannounced = False
        self._poll_at = self._inbox_at = self._beat_at = self._noted_at = 0.0
        self._round_at = time.monotonic() + gs.WAIT_PERIOD_BETWEEN_CHECKS

    def sources(self) -> list[int]:
        return [source for watcher in self._watchers for source in watcher.event_sources()]

    @property
    def wake_at(self) -> float:
        if not self._tasks.in_flight:
            return float("inf")
        return min(
            self._poll_at,
            self._beat_at,
            self._tasks.growth.wake_at,
            self._inbox_at if self._expects_notes else float("inf"),
        )

    @property
    def _expects_notes(self) -> bool:
        return self._has_unannounced or self._tasks.awaits_remote_workers

    def turn(self) -> None:
        self.hear_engines()
        now = time.monotonic()
        if self._tasks.in_flight and self._expects_notes and now >= self._inbox_at:
            self._read_inbox()
            # In a pool, the next task of a chain ends soon after the last. With many under way, notes may gather.
            pause_s = max(_SHORTEST_INBOX_POLL_S, (now - self._noted_at) / 10, len(self._tasks.in_flight) / 1000)
            self._inbox_at = now + min(pause_s, _INBOX_POLL_S)
        if now >= self._beat_at and (self._tasks.in_flight or self._tasks.outbox.waiting):
            self._beat(now)
        if now >= self._poll_at:
            self.poll()
        self._tasks.growth.turn(now)

    def hear_engines(self) -> bool:
        changed: dict[str, list[int]] = {}
        for watcher in self._watchers:
            for name, task_id in watcher.events():
                changed.setdefault(name, []).append(task_id)
        for name, task_ids in changed.items():
            self._observe(name, task_ids)
        return bool(changed)

    def poll(self) -> None:
        tasks, began = self._tasks, time.monotonic()
        if began >= self._round_at:
            self._round_at = began + gs.WAIT_PERIOD_BETWEEN_CHECKS
            if tasks.in_flight:
                call_hook("The engine's reset_cache()", tasks.engine.reset_cache)
        self._has_unannounced = tasks.awaits_remote_workers = False
        for name in list(tasks.in_flight):
            task_ids = self._active_ids(name)
            if not task_ids:
                del tasks.in_flight[name]
            unannounced = [n for n in task_ids if not any(one.reports_end_of(name, n) for one in self._watchers)]
            self._has_unannounced |= bool(unannounced)
            self._observe(name, unannounced)
        self._poll_at = next_poll_at(began)

    def close(self) -> None:
        if self._inbox is not None:
            self._inbox.close()

    def _beat(self, now: float) -> None:
        """Tells managers on other hosts that the tasks which wait inside this one are still in hand."""
        self._beat_at = now + beat_interval_s(gs.HEARTBEAT_TIMEOUT)
        if self._inbox is not None:
            self._inbox.keep_open()
        self._read_inbox()

    def _read_inbox(self) -> None:
        if self._inbox is None:
            self._inbox = Inbox()
            self._inbox.keep_open()
            self._poll_at = 0  # for what ended before there was an inbox
        notes = self._inbox.take_notes()
        if notes:
            self._noted_at = time.monotonic()
        for name, (job_id, _) in list(self._tasks.in_flight.items()) if notes else ():
            task_name = name.removeprefix(f"{job_id}.")
            noted = notes.get(subject_of(self._tasks.agenda.job(job_id)._sis_path(), task_name))
            if noted:
                self._observe(name, set(noted).intersection(self._active_ids(name)))

    def _active_ids(self, name: str) -> list[int]:
        job_id, step = self._tasks.in_flight[name]
        steps = self._tasks.agenda.scheduler.jobs[job_id].steps
        statuses = steps.statuses if steps is not None and steps.current == step else {}
        return [task_id for task_id, status in statuses.items() if status.state in WITH_ENGINE]

    def _observe(self, name: str, task_ids: Iterable[int]) -> None:
        tasks = self._tasks
        if task_ids and name in tasks.in_flight:
            job_id, step = tasks.in_flight[name]
            steps = tasks.agenda.scheduler.jobs[job_id].steps
            if steps is not None and steps.current == step:
                tasks.agenda.guarded(job_id, lambda: tasks.observe(job_id, step, sorted(set(task_ids))))


def adopt_orphans(engine: EngineBase) -> None:
    """What an earlier manager left running here keeps its slots, even if today's config no longer mentions it."""
    workers = list(running_here())
    _await_end([worker for worker in workers if not worker.has_folder])
    tasks = {(one.job_id, one.task_name, one.task_id): one for one in workers if one.has_folder}
    adopted = []
    for worker in tasks.values():
        with contextlib.suppress(OSError, UserError):  # if the graph has this job, it is reported there
            if _adopt(engine, worker):
                adopted.append(worker)
    for worker in adopted[:_MOST_NAMED]:
        task = f"{worker.task_name}.{worker.task_id} of {os.path.join(gs.WORK_DIR, worker.job_id)}"
        logging.info("Adopted task %s from an earlier manager. To stop it: kill %d", task, worker.process.pid)


def _adopt(engine: EngineBase, worker: LocalWorker) -> bool:
    files = JobFolder(os.path.join(work_dir_path(), worker.job_id)).task(worker.task_name, worker.task_id)
    attempt = files.history().open_attempt
    if attempt is None or attempt.intent is None or attempt.claim is None or attempt.intent.submitter.is_alive():
        return False
    member = members(engine).get(attempt.intent.engine_key)
    workers = workers_of(files, attempt.number, attempt.claim)
    alive = {one.process.pid: one.gpus for one in workers if one.process.is_alive()}
    if member is not None:
        handle = Handle(f"{worker.job_id}.{worker.task_name}", worker.task_id)
        backend_of(member).watcher.adopt(handle, Resources(attempt.intent.rqmt), alive)
    return member is not None and bool(alive)


def _await_end(workers: list[LocalWorker]) -> None:
    """They stop at their next heartbeat. Until then their tasks would write into any new folder of the same name."""
    if workers:
        logging.info("Waiting for the task of %s to stop, whose folder was removed.", workers[0].job_id)
    deadline = time.monotonic() + 3 * beat_interval_s(gs.HEARTBEAT_TIMEOUT)
    while any(worker.process.is_alive() for worker in workers) and time.monotonic() < deadline:
        time.sleep(0.05)
