"""What the actions of a starting manager will want from the filesystem, read for many of them at once."""

import functools
import itertools
import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from sisyphus.job import Job
from sisyphus.manager import events as e
from sisyphus.manager.overlap import BATCH, FEWEST, overlapped
from sisyphus.model.job_parts import folder_of
from sisyphus.store.job_folder import JobFolder
from sisyphus.store.task_files import History


class Look(NamedTuple):
    """Whatever is missing here is read when it is needed."""

    listed: frozenset[str] | None = None  # the job's folder
    inputs_are_there: bool = False  # those that jobs make, and those jobs are finished
    histories: Mapping[int, History] | None = None


NOTHING = Look()


class ReadAhead:
    def __init__(self, jobs: Mapping[str, Job]) -> None:
        self._jobs = jobs
        self._looks: deque[Look | None] = deque()  # one for each action at the front of the queue

    def for_first_of(self, queue: deque[e.Action], is_starting: bool) -> Look:
        """To be called once for each action, before it is taken from the queue."""
        if not self._looks and is_starting and len(queue) >= FEWEST:
            self._looks += overlapped([self._reader(action) for action in itertools.islice(queue, BATCH)])
        return (self._looks.popleft() or NOTHING) if self._looks else NOTHING

    def _reader(self, action: e.Action) -> Callable[[], Look] | None:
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


def _read_folders(folder: JobFolder, inputs: Sequence[tuple[JobFolder, str]]) -> Look:
    return Look(folder.names(), all(creator.is_finished() and os.path.exists(file) for creator, file in inputs))


def _read_histories(folder: JobFolder, task_name: str, task_ids: Sequence[int]) -> Look:
    return Look(histories=folder.histories(task_name, task_ids))
