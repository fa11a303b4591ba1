"""Ends the queued and running tasks of jobs, and waits for that."""

import contextlib
import itertools
import logging
import os
import signal
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import psutil

from sisyphus import global_settings as gs
from sisyphus.attempts.foreign import original_worker
from sisyphus.attempts.observer import Observer, why_unseen, workers_of
from sisyphus.attempts.policy import STOPPED_BY_USER, TO_SUBMIT, WITH_ENGINE, Status
from sisyphus.attempts.verdicts import cancel_unclaimed
from sisyphus.backend import Backend, Handle
from sisyphus.backend.adapter import locate
from sisyphus.base.descendants import terminate_worker
from sisyphus.base.errors import UserError
from sisyphus.base.notices import some
from sisyphus.base.process import user_name
from sisyphus.base.versioned_json import NewerFormat
from sisyphus.engine import process_engine
from sisyphus.job import Job
from sisyphus.manager.liveness import submitted_ids
from sisyphus.model.job_progress import tasks_of
from sisyphus.store.job_folder import folder_of
from sisyphus.store.records import Cause, Outcome
from sisyphus.store.task_files import Attempt, History, TaskFiles
from sisyphus.task import Task, files_of, policy_of

PAUSE_S = 0.1
GENTLE = "USR1"
_WITHDRAWN = Outcome(Cause.WITHDRAWN, STOPPED_BY_USER)


class Stopped(NamedTuple):
    """The fields are keys of the JSON."""

    job: str
    name: str
    task_ids: dict[str, list[int]]  # by task
    ended: bool = False


class Cancel(NamedTuple):
    """What the ids share that go to an engine in one call."""

    backend: Backend
    task_name: str
    colleague: str | None
    why_unseen: str
    heeds_marker: bool  # the original's workers do not


class Stopper:
    def __init__(self, signal_name: str, after_round: Callable[[], None] = lambda: None) -> None:
        self.troubles: list[str] = []
        self.passed_over: dict[str, str] = {}  # by job: why. Unlike a trouble, this does not end the wait
        self._signal = signal_name
        self._after_round = after_round
        self._observer = Observer(process_engine(), read_only=True)
        self._marked: defaultdict[str, defaultdict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
        self._patience_s = gs.STOP_GRACE_PERIOD

    def stop(self, jobs: dict[str, Job]) -> list[Stopped]:
        """Looks again until all has ended, since a manager may meanwhile submit the task that follows."""
        began = time.monotonic()
        live = self._round(jobs)
        while live and self._signal != GENTLE and not self.troubles:
            if time.monotonic() - began > self._patience_s + 2 * gs.HEARTBEAT_TIMEOUT:
                self.troubles.append(f"{some(sorted(live))} did not end in time. Try --signal KILL.")
                break
            time.sleep(PAUSE_S)
            live = self._round({name: jobs[name] for name in live}) or self._round(jobs)
        return [
            Stopped(jobs[name]._sis_id(), name, {task: sorted(ids) for task, ids in tasks.items()}, name not in live)
            for name, tasks in self._marked.items()
        ]

    def _round(self, jobs: dict[str, Job]) -> set[str]:
        """All markers come first, or a queued task would start in the room that a stopped one leaves."""
        live, new = set(), []
        for name, job in jobs.items():
            for task, task_id, status in self._submitted_ids(job):
                is_live_id, files = status.state in WITH_ENGINE, files_of(task, task_id)
                if (is_live_id or status.state in TO_SUBMIT) and (why := files.why_unwritable()):
                    self.passed_over[job._sis_id()] = f"{name} is not stopped: {why}"
                    continue
                if is_live_id:
                    live.add(name)
                is_marked = name in self._marked and task_id in self._marked[name].get(task.name(), ())
                if (is_live_id or status.state in TO_SUBMIT) and not is_marked:
                    if self._signal == GENTLE and name not in self._marked:
                        _stop_the_next_task(job, task.name())
                    files.mark_stopped(self._signal)
                    self._marked[name][task.name()].add(task_id)
                    if is_live_id:
                        new.append((task, files))
        to_cancel: defaultdict[Cancel, list[Handle]] = defaultdict(list)
        for task, files in new:
            history = files.history()
            backend, handle = locate(process_engine(), task, files, history)
            if self._end(task, files, history, backend):
                unseen = why_unseen(handle, backend.poll(handle))
                cancel = Cancel(backend, handle.name, handle.colleague, unseen, bool(history.attempts))
                to_cancel[cancel].append(handle)
        for cancel, handles in to_cancel.items():
            self._cancel(cancel, handles)
        self._after_round()
        return live

    def _cancel(self, cancel: Cancel, handles: list[Handle]) -> None:
        why = cancel.why_unseen
        try:
            cancel.backend.cancel(handles)
        except UserError as error:
            if cancel.colleague is None:
                self.troubles.append(str(error))
                return
            why = f"only {cancel.colleague} can cancel it"
        if why and cancel.heeds_marker:
            logging.warning(
                "The job of %s stays with its scheduler until its worker sees the stop: %s.", cancel.task_name, why
            )
        elif why:
            self.troubles.append(
                f"The original queued {cancel.task_name}, and will run it if it is still there: {why}."
            )

    def _submitted_ids(self, job: Job) -> list[tuple[Task, int, Status]]:
        try:
            return list(submitted_ids(folder_of(job).path, self._observer))
        except NewerFormat as error:
            self.passed_over[job._sis_id()] = f"{job._sis_id()} is not stopped: {error}"
            return []

    def _end(self, task: Task, files: TaskFiles, history: History, backend: Backend) -> bool:
        """Does what this host can, and returns whether the engine must cancel it. Workers also heed the marker."""
        attempt = history.open_attempt
        if attempt is None:
            if (process := original_worker(files)) is not None and self._signal != GENTLE:
                self._end_original(task, process.pid)
            is_unreachable = self._signal == GENTLE and history.started and not history.attempts
            if is_unreachable:
                self.troubles.append(f"The original runs {task.task_name()}, and takes no {GENTLE}. Omit --signal.")
            return not is_unreachable
        if attempt.claim is None:
            if cancel_unclaimed(files, attempt.number, policy_of(task), history, _WITHDRAWN):
                return backend.cancel_signal is not None  # if not, its worker will be turned away
            return self._end(task, files, files.history(), backend)  # a worker has just taken it
        recovery = policy_of(task).recovery
        self._patience_s = max(self._patience_s, (recovery.grace or 0) if recovery else 0)
        signal_workers(files, attempt, self._signal)
        if backend.cancel_signal is signal.SIGKILL:
            return self._signal == "KILL"  # otherwise the marker ends it, with time to save
        return self._signal != GENTLE and backend.cancel_signal is not None

    def _end_original(self, task: Task, pid: int) -> None:
        with contextlib.suppress(psutil.Error):
            if os.getuid() not in (0, owner := psutil.Process(pid).uids().real):
                self.troubles.append(f"The original runs {task.task_name()} for {user_name(owner)}, who must stop it.")
        terminate_worker(pid)


def signal_workers(files: TaskFiles, attempt: Attempt, signal_name: str) -> None:
    """Those on this host. The others see the marker at their next heartbeat.

    Only once the marker is written: a supervisor that sees none after its verdict may go on to another task.
    """
    claim = attempt.claim
    if claim is None or not claim.allocation or not files.is_current(attempt.number, claim.allocation):
        return
    for worker in workers_of(files, attempt.number, claim):
        if worker.process.is_alive():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(worker.process.pid, signal.SIGURG if signal_name == GENTLE else signal.SIGTERM)


def _stop_the_next_task(job: Job, task_name: str) -> None:
    """A task that was only warned may run to its end, and nobody waits to stop what follows."""
    try:
        tasks = tasks_of(folder_of(job).load_job() if type(job) is Job else job)
    except Exception as error:
        logging.warning("The later tasks of %s are unknown, and not stopped: %r", job._sis_path(), error)
        return
    for earlier, task in itertools.pairwise(tasks):
        for task_id in task.task_ids() if earlier.name() == task_name else ():
            folder_of(job).task(task.name(), task_id).mark_stopped(GENTLE)
