"""The graph and each job's state at one moment: as a manager knows them, or as a command finds them."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from sisyphus import global_constants as s
from sisyphus.attempts.policy import Status, decide
from sisyphus.base.errors import UserError, describe_exception
from sisyphus.engine import EngineBase
from sisyphus.graph import OutputPath, OutputReport, OutputTarget, SISGraph, added_targets, name_below_output
from sisyphus.job import Job
from sisyphus.job_path import AbstractPath, availability_hook
from sisyphus.manager.scheduler import FAILED, JobStatus, combined_state
from sisyphus.model.traits import EarlyPath, is_training, traits_of
from sisyphus.provenance.staleness import StalenessCheck
from sisyphus.store import work_directory
from sisyphus.store.hints import CHECKED
from sisyphus.store.job_folder import folder_of
from sisyphus.task import files_of, policy_of, recorded_task
from sisyphus.views.outline import Outline, outline_of
from sisyphus.views.states import (
    StateReader,
    broken_by,
    creators_of,
    has_paused,
    inputs_of,
    known_status,
    real,
    with_hooks,
)
from sisyphus.views.survey import Survey

if TYPE_CHECKING:
    from sisyphus.manager.driver import Driver


_Item = TypeVar("_Item")

NOT_NEEDED = "not needed"  # unfinished, but only finished jobs use it

# What needs the user comes first, then what is under way.
BY_URGENCY = (
    *FAILED,
    s.STATE_QUEUE_ERROR,
    s.STATE_INACCESSIBLE,
    s.STATE_INPUT_MISSING,
    s.STATE_HOLD,
    s.STATE_RUNNING,
    s.STATE_QUEUE,
    s.STATE_INTERRUPTED_RESUMABLE,
    s.STATE_RUNNABLE,
    s.STATE_WAITING,
    s.STATE_PAUSED,
    s.STATE_FINISHED,
)
_URGENCY = {state: rank for rank, state in enumerate((*BY_URGENCY, NOT_NEEDED))}


def urgency(state: str) -> int:
    return _URGENCY.get(state, 0)


def is_stuck(state: str) -> bool:
    """Whether something has gone wrong that only the user can mend."""
    return urgency(state) < urgency(s.STATE_HOLD)


@dataclasses.dataclass(eq=False, slots=True)
class Entry:
    """A job at its place in the graph."""

    job: Job
    id: str
    paths: list[AbstractPath]  # its inputs
    status_of: Callable[[Job], JobStatus]
    inputs: list[Entry] = dataclasses.field(default_factory=list)
    users: list[Entry] = dataclasses.field(default_factory=list)
    outputs: list[str] = dataclasses.field(default_factory=list)  # the names under which it is registered
    depth: int = 0  # the longest chain of jobs before it

    @property
    def status(self) -> JobStatus:
        return self.status_of(self.job)

    @property
    def state(self) -> str:
        return self.status.state

    @property
    def kind(self) -> str:
        return type(self.job).__name__

    @property
    def names(self) -> list[str]:
        """Its aliases and its display name."""
        return [str(name) for name in (*aliases(self.job), self.job._sis_vis_name) if name]

    @property
    def name(self) -> str:
        return next(iter(self.names), self.id.rpartition("/")[2])


class Output(NamedTuple):
    name: str
    paths: list[AbstractPath]
    makers: list[Entry]


class Snapshot:
    """Its statuses are plain values by job id, and it calls no hook, so any thread may read it."""

    def __init__(self, targets: Iterable[OutputTarget], statuses: dict[str, JobStatus]) -> None:
        self.statuses = statuses
        self.targets: list[OutputTarget] = []
        self.entries: dict[str, Entry] = {}  # by id, each after its inputs
        self.outputs: list[Output] = []
        for target in targets:
            self.targets.append(target)
            makers = self._add(creators_of(target.required_full_list))
            if is_output(target):
                self.outputs.append(output := Output(output_name(target), target.required_full_list, makers))
                for entry in makers:
                    entry.outputs.append(output.name)
        self.jobs = [entry.job for entry in self.entries.values()]

    def _add(self, roots: list[Job]) -> list[Entry]:
        begun: dict[str, tuple[Entry, list[Job]]] = {}
        stack = roots[::-1]
        while stack:
            if (job_id := (job := stack.pop())._sis_id()) in self.entries:
                continue
            if job_id not in begun:
                self._visit(job)
                paths = inputs_of(job)
                begun[job_id] = Entry(job, job_id, paths, self.status), (creators := creators_of(paths))
                stack += [job, *(creator for creator in reversed(creators) if creator._sis_id() not in begun)]
                continue
            entry, creators = begun[job_id]
            entry.inputs = self._entries_of(creators)
            for source in entry.inputs:
                source.users.append(entry)
                entry.depth = max(entry.depth, source.depth + 1)
            self.entries[job_id] = entry
        return self._entries_of(roots)

    def _entries_of(self, jobs: Iterable[Job]) -> list[Entry]:
        return [self.entries[job._sis_id()] for job in jobs if job._sis_id() in self.entries]

    def _visit(self, job: Job) -> None:
        """A manager looks neither behind finished jobs nor at them again, so there the files have to tell."""
        if job._sis_id() not in self.statuses:
            try:
                is_finished = folder_of(job).is_finished() or _is_finished_unmarked(job)
                is_paused = not is_finished and is_training(job) and has_paused(job)
                state = s.STATE_FINISHED if is_finished else s.STATE_PAUSED if is_paused else NOT_NEEDED
                self.statuses[job._sis_id()] = JobStatus(state)
            except PermissionError as error:
                self.statuses[job._sis_id()] = broken_by(error)

    def status(self, job: Job) -> JobStatus:
        return self.statuses[job._sis_id()]

    def __contains__(self, job: Job) -> bool:
        return job._sis_id() in self.entries

    def creators(self, job: Job) -> list[Job]:
        entry = self.entries.get(job._sis_id())
        return [] if entry is None else [source.job for source in entry.inputs]

    def users(self, job: Job) -> list[Job]:
        entry = self.entries.get(job._sis_id())
        return [] if entry is None else [user.job for user in entry.users]

    def reachable(self, roots: Iterable[Job], step: Callable[[Job], Iterable[Job]]) -> list[Job]:
        """The roots and all that `step` leads to, such as `creators` or `users`. Each comes after its inputs."""
        found = reach(map(real, roots), step)
        return [job for job in self.jobs if job in found]

    @functools.cached_property
    def missing_inputs(self) -> dict[str, list[Entry]]:
        """Files that no job makes and that do not exist, with the jobs that wait for them."""
        users = {file: list[Entry]() for output in self.outputs for file in outside_files(output.paths)}
        for entry in self.entries.values():
            for file in outside_files(entry.paths) if entry.state == s.STATE_WAITING else ():
                users.setdefault(file, []).append(entry)
        return {file: entries for file, entries in users.items() if not os.path.exists(file)}


class Overview(StateReader, Snapshot):
    """A snapshot that is filled in on demand, so that a command pays only for the jobs that it asks about."""

    def __init__(self, graph: SISGraph, engine: EngineBase) -> None:
        self.gaps: dict[str, str] = {}  # by job: what its hook raised instead of adding to the graph
        self._present = StalenessCheck()
        self._grown: set[Job] = set()
        StateReader.__init__(self, engine)
        targets = (target for target in added_targets(graph) if target in graph.targets)  # an update() may add more
        Snapshot.__init__(self, targets, self.statuses)

    def _visit(self, job: Job) -> None:
        if fault := self.update(job):
            self.gaps[job._sis_id()] = fault
        early = (path.creator for path in list(job._sis_inputs) if isinstance(path, EarlyPath))
        for one in [job, *filter(None, early)]:  # which adds to what those paths stand for
            if one not in self._grown:
                self._grown.add(one)
                try:
                    traits_of(one).grow()
                except Exception as error:
                    self.gaps[one._sis_id()] = describe_exception(error)

    def is_needed(self, job: Job) -> bool:
        """False if only finished jobs use it, so that no manager would run it."""
        return self.outline.numbers.get(job._sis_id()) in self.survey.needed

    def is_paused(self, job: Job) -> bool:
        """Needed or not: a sweep's losers are still its result. It looks at no state but a training's."""
        return is_training(job) and self.state(job) == s.STATE_PAUSED

    def is_shown(self, job: Job) -> bool:
        return self.is_finished(job) or self.is_needed(job) or self.is_paused(job)

    @functools.cached_property
    def outline(self) -> Outline:
        return outline_of(list(self.entries.values()))

    @functools.cached_property
    def survey(self) -> Survey:
        creators = (path.creator for target in self.targets for path in target.required_full_list)
        return Survey(self.outline, self, [self.outline.numbers[job._sis_id()] for job in creators if job is not None])

    def why_stale(self, job: Job) -> list[str]:
        """Each reason completes "it is finished, but"."""
        try:
            return self._present.why_stale(job) if self.is_finished(job) else []
        except (OSError, UserError):  # its record, or an input, cannot be read
            return []

    def maybe_stale(self, finished: list[int]) -> list[int]:
        """Of these jobs, those that no manager has vouched for. Of those that are alike, one answers for all."""
        outline, checked = self.outline, CHECKED.read() if finished else {}
        kinds = [(outline.likeness[number], checked.get(outline.ids[number])) for number in finished]
        examples = {kind: number for kind, number in dict(zip(kinds, finished, strict=True)).items() if kind[0]}
        sound = {
            kind for kind, number in examples.items() if self._present.is_vouched_for(outline.jobs[number], checked)
        }
        return [number for number, kind in zip(finished, kinds, strict=True) if kind not in sound]

    def completed(self) -> Snapshot:
        """With every state found, for other threads."""
        shown = (job for job in self.jobs if self.is_shown(job) or self.is_closed(job))
        statuses = dict.fromkeys(self.entries, JobStatus(NOT_NEEDED))
        return Snapshot(self.targets, statuses | {job._sis_id(): with_hooks(job, self.status(job)) for job in shown})


class RestoredOverview(Overview):
    """Of a graph from the index. A job is restored only when a query comes to it."""

    def __init__(self, graph: SISGraph, outline: Outline, engine: EngineBase) -> None:
        StateReader.__init__(self, engine, graph)
        self.gaps, self._present = {}, StalenessCheck()
        self.targets, self.outline = list(added_targets(graph)), outline

    def __getattr__(self, name: str) -> Any:
        if name not in ("entries", "outputs", "jobs"):
            raise AttributeError(name)
        Snapshot.__init__(self, self.targets, self.statuses)
        return vars(self)[name]

    def _visit(self, job: Job) -> None:
        """Dynamic jobs had their say before the graph was saved."""

    def __contains__(self, job: Job) -> bool:
        return job._sis_id() in self.outline.numbers

    def creators(self, job: Job) -> list[Job]:
        outline = self.outline
        return [outline.jobs[source] for source in outline.sources[outline.numbers[job._sis_id()]]]

    def reachable(self, roots: Iterable[Job], step: Callable[[Job], Iterable[Job]]) -> list[Job]:
        return sorted(reach(roots, step), key=lambda job: self.outline.numbers[job._sis_id()])


def snapshot_of(driver: Driver) -> tuple[Snapshot, list[Entry]]:
    """What a manager knows, and the jobs that it wrongly takes for finished: they have been cleared or reopened since.

    Its thread goes on meanwhile, so each container is copied in one step.
    """
    known = {job_id: known_status(driver, job_id) for job_id in list(driver.scheduler.jobs)}
    finished = {
        job_id
        for job_id, status in known.items()
        if status.state == s.STATE_FINISHED and type(driver.agenda.job(job_id))._sis_finished is Job._sis_finished
    }
    snapshot = Snapshot(driver.targets.taken.copy(), {one: known[one] for one in known.keys() - finished})
    cleared = [entry for entry in snapshot.entries.values() if entry.id in finished and entry.state != s.STATE_FINISHED]
    needed = reach(cleared, lambda entry: (source for source in entry.inputs if source.state == NOT_NEEDED))
    for entry in snapshot.entries.values():
        if entry in needed and entry.state == NOT_NEEDED:
            unfinished = {source.job for source in entry.inputs if source.state != s.STATE_FINISHED}
            waiting = JobStatus(s.STATE_WAITING, open_inputs=[one for one in entry.paths if one.creator in unfinished])
            snapshot.statuses[entry.id] = waiting if unfinished else _recorded_status(entry.job)
    return snapshot, [entry for entry in cleared if entry.state != s.STATE_FINISHED]


def _is_finished_unmarked(job: Job) -> bool:
    return job._sis_is_finished and _recorded_status(job).state == s.STATE_FINISHED


def _recorded_status(job: Job) -> JobStatus:
    """Of a job that has no marker, by its records alone: it calls no hook and asks no engine."""
    last = JobStatus(s.STATE_RUNNABLE)
    for name, task_ids in work_directory.submitted_ids(folder_of(job).path).items():
        task, ids = recorded_task(job, name, min(task_ids, default=1)), {}
        for task_id in task_ids:
            history = files_of(task, task_id).history()
            if (attempt := history.open_attempt) is not None and not history.finished:
                ids[task_id] = Status(s.STATE_RUNNING if attempt.claim else s.STATE_QUEUE)
            else:
                decision = decide(policy_of(task), history)
                ids[task_id] = Status(decision.state, decision.why)
        if (state := combined_state(Counter(one.state for one in ids.values()))) != s.STATE_FINISHED:
            return JobStatus(state, name, ids)
        last = JobStatus(s.STATE_FINISHED) if job._sis_is_finished else last
    return last


def reach(start: Iterable[_Item], step: Callable[[_Item], Iterable[_Item]]) -> set[_Item]:
    """These, and all that `step` leads to."""
    found = set(start)
    stack = list(found)
    while stack:
        for item in step(stack.pop()):
            if item not in found:
                found.add(item)
                stack.append(item)
    return found


def with_descendants(roots: Iterable[Job], among: Iterable[Job]) -> set[Job]:
    users: defaultdict[Job, list[Job]] = defaultdict(list)
    for job in among:
        for path in job._sis_inputs:
            if path.creator is not None:
                users[path.creator].append(job)
    return reach(roots, users.__getitem__)


def by_urgency(entries: Iterable[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: (urgency(entry.state), entry.depth, entry.name, entry.id))


def state_counts(entries: Iterable[Entry]) -> dict[str, int]:
    """The most urgent state first."""
    counts = Counter(entry.state for entry in entries)
    return {state: counts[state] for state in sorted(counts, key=urgency)}


def outside_files(paths: Iterable[AbstractPath]) -> list[str]:
    """Those that no job makes, and that are available when they exist."""
    return [path.get_path() for path in paths if path.creator is None and availability_hook(path) is None]


def aliases(job: Job) -> list[str]:
    """As they are named under alias/."""
    prefixes = getattr(job, "_sis_alias_prefixes", None) or [""]
    return sorted({os.path.join(prefix, alias) for alias in job.get_aliases() or () for prefix in prefixes})


def is_output(target: OutputTarget) -> bool:
    return isinstance(target, OutputPath | OutputReport)


def output_name(target: OutputTarget) -> str:
    if isinstance(target, OutputPath) and target._sis_path.creator is not None:
        return name_below_output(target)
    return os.fspath(target.name)


def class_of(job_id: str) -> str:
    """With its module."""
    return job_id.partition(".")[0]
