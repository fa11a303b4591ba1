"""Takes events to the scheduler, and hands out its actions in the best order."""

import functools
import itertools
import os
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from sisyphus import global_constants as s
from sisyphus.base.errors import describe_exception, is_denial
from sisyphus.base.filesystem import BATCH, FEWEST, overlapped
from sisyphus.job import Job
from sisyphus.manager import events as e
from sisyphus.manager.scheduler import JobStatus, Scheduler, job_status
from sisyphus.model.job_progress import tasks_of
from sisyphus.store.job_folder import JobFolder, folder_of
from sisyphus.store.task_files import History
from sisyphus.task import Task, set_pause


class Prefetched(NamedTuple):
    """What an action will want from the filesystem. Whatever is missing here is read when it is needed."""

    listed: frozenset[str] | None = None  # the job's folder
    inputs_are_there: bool = False  # those that jobs make, and those jobs are finished
    histories: Mapping[int, History] | None = None


NOTHING = Prefetched()


class Agenda:
    def __init__(self, jobs: Mapping[str, Job]) -> None:
        self.scheduler = Scheduler()
        self.trace: Callable[[str], None] | None = None  # gets a line for each event
        self._jobs = jobs
        self._actions: deque[e.Action] = deque()
        self._submissions: deque[e.Submit] = deque()
        self._due: set[tuple[str, int, int]] = set()  # the job, step and id of each of those
        self._set_ups: deque[e.Action] = deque()
        self._prefetched: deque[Prefetched | None] = deque()  # one for each of the first actions

    def __bool__(self) -> bool:
        return bool(self._actions or self._submissions or self._set_ups)

    def job(self, job_id: str) -> Job:
        return self._jobs[job_id]

    def task(self, job_id: str, step: int) -> Task:
        return set_pause(tasks_of(self._jobs[job_id])[step], self.scheduler.jobs[job_id].horizon)

    def status(self, job_id: str) -> JobStatus:
        """It calls none of the job's hooks, so any thread may ask."""
        names = [task.name() for task in self._jobs[job_id]._sis_task_cache or ()]
        return job_status(self.scheduler.jobs[job_id], names)

    def tell(self, event: e.Event) -> None:
        actions = self.scheduler.handle(event)
        if self.trace is not None:
            self.trace(e.trace_line(event, actions))
        for action in actions:
            if isinstance(action, e.Submit):
                self._queue_submission(action)
            else:
                (self._set_ups if isinstance(action, e.SetUp) else self._actions).append(action)

    def tell_available(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            self.tell(e.Available(key))

    def guarded(self, job_id: str, step: Callable[[], None]) -> None:
        """A mistake in one job's code, or trouble with its folder, stops only what depends on that job."""
        try:
            step()
        except Exception as error:
            self.give_up(job_id, error)

    def give_up(self, job_id: str, error: BaseException) -> None:
        state = s.STATE_INACCESSIBLE if is_denial(error) else s.STATE_ERROR
        self.tell(e.Broken(job_id, describe_exception(error), state))

    def pop(self) -> tuple[e.Action, Prefetched]:
        # Looking comes first, so that all running tasks are adopted before a new one takes their slots.
        if self._actions:
            if not self._prefetched and not self.scheduler.started and len(self._actions) >= FEWEST:
                self._prefetched += overlapped([self._reader(one) for one in itertools.islice(self._actions, BATCH)])
            prefetched = self._prefetched.popleft() if self._prefetched else None
            return self._actions.popleft(), prefetched or NOTHING
        if self._submissions:
            action = self._submissions.popleft()
            self._due.difference_update((action.job, action.step, n) for n in action.task_ids)
            return action, NOTHING
        return self._set_ups.popleft(), NOTHING  # last, so that the first new job runs while the others are written

    def _queue_submission(self, action: e.Submit) -> None:
        """A worker's note and a poll may both find that an id is due, but the user is told or asked only once."""
        if new := [n for n in action.task_ids if (action.job, action.step, n) not in self._due]:
            self._due.update((action.job, action.step, n) for n in new)
            self._submissions.append(action._replace(task_ids=new))

    def _reader(self, action: e.Action) -> Callable[[], Prefetched] | None:
        """Jobs and paths are asked here, because a user's subclass need not be safe in a thread."""
        if not isinstance(action, e.Inspect | e.Prepare | e.Observe):
            return None
        try:
            job = self._jobs[action.job]
            folder = folder_of(job)
            if isinstance(action, e.Observe):
                task = (job._sis_task_cache or [])[action.step]
                return functools.partial(_read_histories, folder, task.name(), task.task_ids())
            paths = job._sis_inputs if isinstance(action, e.Prepare) else ()
            made = [(folder_of(path.creator), path.get_path()) for path in paths if path.creator is not None]
        except Exception:  # the action itself will report it
            return None
        return functools.partial(_read_folders, folder, made)


def _read_folders(folder: JobFolder, inputs: Sequence[tuple[JobFolder, str]]) -> Prefetched:
    return Prefetched(folder.names(), all(creator.is_finished() and os.path.exists(file) for creator, file in inputs))


def _read_histories(folder: JobFolder, task_name: str, task_ids: Sequence[int]) -> Prefetched:
    return Prefetched(histories=folder.histories(task_name, task_ids))
