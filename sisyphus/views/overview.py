"""One look at a graph: its jobs, how they hang together, and their states. Make a new one to look again."""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from sisyphus import global_constants as s
from sisyphus import global_settings as gs
from sisyphus.base import notices
from sisyphus.base.errors import UserError, describe_exception
from sisyphus.engine import EngineBase
from sisyphus.graph import OutputTarget, SISGraph, added_targets
from sisyphus.job import Job, created_jobs
from sisyphus.job_path import AbstractPath
from sisyphus.jobs.selection.results import CheckpointResults
from sisyphus.manager.events import Status
from sisyphus.manager.needs import must_be_on_disk, state_after, was_never_written, why_missing
from sisyphus.manager.observer import Observer
from sisyphus.manager.scheduler import ACTIVE, combined_state
from sisyphus.model.early_path import EarlyPath
from sisyphus.model.job_parts import folder_of
from sisyphus.model.job_progress import follows_creator, is_held, tasks_of
from sisyphus.provenance.staleness import Present
from sisyphus.task import Task


class JobStatus(NamedTuple):
    state: str
    task: Task | None = None  # the first unfinished one, once the job has a folder
    ids: Mapping[int, Status] = MappingProxyType({})  # of that task
    open_inputs: Sequence[AbstractPath] = ()
    broken: str = ""  # what the job's own code raised, or why its folder is closed to us

    def ids_in(self, *states: str) -> list[int]:
        return [task_id for task_id, status in sorted(self.ids.items()) if status.state in states]


_FINISHED = JobStatus(s.STATE_FINISHED)


class Overview:
    """States are found on demand, and once. A mistake in one job's code is that job's `error`."""

    def __init__(self, graph: SISGraph, engine: EngineBase) -> None:
        self.engine = engine
        self.targets: list[OutputTarget] = []
        self.jobs: list[Job] = []  # each after its inputs
        self.gaps: dict[str, str] = {}  # by job: what its hook raised instead of adding to the graph
        self._observer = Observer(engine, read_only=True)
        self._present = Present()
        self._creators: dict[str, list[Job]] = {}
        self._statuses: dict[str, JobStatus] = {}
        self._finished: dict[str, bool] = {}
        for target in added_targets(graph):  # an update() may add to them meanwhile
            if target in graph.targets:
                self.targets.append(target)
                self._add(creators_of(target.required_full_list))

    def _add(self, roots: list[Job]) -> None:
        stack = [(job, False) for job in reversed(roots)]
        while stack:
            job, inputs_added = stack.pop()
            if inputs_added:
                self.jobs.append(job)
            elif job not in self:
                self._update(job)
                creators = self._creators[job._sis_id()] = creators_of(self._inputs(job))
                stack += [(job, True), *((creator, False) for creator in reversed(creators))]

    def _update(self, job: Job) -> None:
        try:
            if job._sis_update_possible():
                job._sis_runnable()
        except Exception as error:
            self._statuses[job._sis_id()] = _FINISHED if _has_marker(job) else _broken(error)
            self.gaps[job._sis_id()] = describe_exception(error)
        try:
            job._sis_grow()
        except Exception as error:
            self.gaps[job._sis_id()] = describe_exception(error)

    def _inputs(self, job: Job) -> list[AbstractPath]:
        """A collection of results by checkpoint also stands for all that it has gathered."""
        paths = list(job._sis_inputs)
        for collection in [path for path in paths if isinstance(path, CheckpointResults)]:
            self.is_available(collection)  # which lets it gather
            paths += [path for target in collection._targets.values() for path in target.required_full_list]
        return paths

    # The graph

    def __contains__(self, job: Job) -> bool:
        return job._sis_id() in self._creators

    def creators(self, job: Job) -> list[Job]:
        return self._creators.get(job._sis_id(), [])

    def users(self, job: Job) -> list[Job]:
        return self._users.get(job._sis_id(), [])

    @functools.cached_property
    def _users(self) -> dict[str, list[Job]]:
        users = defaultdict(list)
        for job in self.jobs:
            for creator in self.creators(job):
                users[creator._sis_id()].append(job)
        return users

    def reachable(self, roots: Iterable[Job], step: Callable[[Job], Iterable[Job]]) -> list[Job]:
        """The roots and all that `step` leads to, such as `creators` or `users`. Each comes after its inputs."""
        stack = list(roots)
        found = {job._sis_id() for job in stack}
        while stack:
            for job in step(stack.pop()):
                if job._sis_id() not in found:
                    found.add(job._sis_id())
                    stack.append(job)
        return [job for job in self.jobs if job._sis_id() in found]

    def is_needed(self, job: Job) -> bool:
        """False if only finished jobs use it, so that no manager would run it."""
        return job._sis_id() in self._needed

    @functools.cached_property
    def _needed(self) -> set[str]:
        roots = creators_of(path for target in self.targets for path in target.required_full_list)
        jobs = self.reachable(roots, lambda job: () if self.is_finished(job) else self.creators(job))
        return {job._sis_id() for job in jobs}

    # States

    def is_finished(self, job: Job) -> bool:
        job_id = job._sis_id()
        if job_id not in self._finished:
            try:
                self._finished[job_id] = job._sis_finished()
            except Exception as error:
                self._finished[job_id], self._statuses[job_id] = False, _broken(error)
        return self._finished[job_id]

    def is_closed(self, job: Job) -> bool:
        """Whether we may not even see if it is finished. Unlike `state`, this asks no engine."""
        known = None if self.is_finished(job) else self._statuses.get(job._sis_id())
        return known is not None and known.state == s.STATE_INACCESSIBLE

    def is_available(self, path: AbstractPath) -> bool:
        if path.creator is not None and follows_creator(path):
            return self.is_finished(real(path.creator))
        try:
            return path.available()
        except Exception as error:
            notices.warn("availability", f"testing whether it is available failed: {error!r}", path.rel_path())
            return False

    def awaited(self, job: Job) -> list[Job]:
        """The unfinished jobs that it waits for directly."""
        return [creator for creator in creators_of(self.status(job).open_inputs) if not self.is_finished(creator)]

    def is_missing(self, open_path: AbstractPath) -> bool:
        """Whether no job is going to make a path that is waited for."""
        if isinstance(open_path, EarlyPath) and open_path.creator is not None:
            self.is_finished(real(open_path.creator))  # which the path asks of the job
            return why_missing(open_path) is not None
        return open_path.creator is None or self.is_finished(real(open_path.creator))

    def why_stale(self, job: Job) -> list[str]:
        """Each reason completes "it is finished, but"."""
        try:
            return self._present.why_stale(job) if self.is_finished(job) else []
        except (OSError, UserError):  # its record, or an input, cannot be read
            return []

    def state(self, job: Job) -> str:
        return self.status(job).state

    def status(self, job: Job) -> JobStatus:
        job_id = job._sis_id()
        if self.is_finished(job):
            return _FINISHED
        if job_id not in self._statuses:
            try:
                self._statuses[job_id] = self._status_of_unfinished(job)
            except Exception as error:
                self._statuses[job_id] = _broken(error)
        return self._statuses[job_id]

    def _status_of_unfinished(self, job: Job) -> JobStatus:
        if not all(map(self.is_available, job._sis_inputs)):
            open_inputs = (path for path in self._inputs(job) if not self.is_available(path))
            return JobStatus(s.STATE_WAITING, open_inputs=sorted(open_inputs))
        folder = folder_of(job)
        listed = folder.names()
        if gs.TASK_INPUTS_MUST_BE_AVAILABLE and not folder.was_submitted(listed):
            unwritten = [path for path in job._sis_inputs if must_be_on_disk(path) and was_never_written(path)]
            if unwritten:
                return JobStatus(s.STATE_WAITING, open_inputs=sorted(unwritten))
        status = self._status_of_tasks(job) if listed else JobStatus(s.STATE_RUNNABLE)
        return status._replace(state=s.STATE_HOLD) if is_held(job) and not status.ids_in(*ACTIVE) else status

    def _status_of_tasks(self, job: Job) -> JobStatus:
        for task in tasks_of(job):
            ids = self._observer.statuses(task, task.task_ids())
            state = combined_state(Counter(status.state for status in ids.values()))
            if state != s.STATE_FINISHED:
                return JobStatus(state, task, ids)
        return _FINISHED


def real(job: Job) -> Job:
    """Recipes make stand-ins with a real job's id."""
    return created_jobs.get(job._sis_id(), job)


def creators_of(paths: Iterable[AbstractPath]) -> list[Job]:
    by_id = {path.creator._sis_id(): path.creator for path in paths if path.creator is not None}
    return [real(by_id[job_id]) for job_id in sorted(by_id)]


def _has_marker(job: Job) -> bool:
    with contextlib.suppress(PermissionError):  # its state will say so
        return folder_of(job).is_finished()
    return False


def _broken(error: Exception) -> JobStatus:
    return JobStatus(state_after(error), broken=describe_exception(error))
