"""Decides jobs' states, and turns events into actions. No disk, clock or engine; an event costs what it touches."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from sisyphus import global_constants as s
from sisyphus.attempts.policy import ACTIVE, TO_SUBMIT, Status
from sisyphus.manager import events as e

if TYPE_CHECKING:
    from sisyphus.job_path import AbstractPath

FAILED = (s.STATE_ERROR, s.STATE_INTERRUPTED_NOT_RESUMABLE, s.STATE_RETRY_ERROR)
# A task has the first of these that any of its ids has.
_PRECEDENCE = (
    s.STATE_ERROR,
    s.STATE_QUEUE_ERROR,
    s.STATE_INTERRUPTED_RESUMABLE,
    s.STATE_INTERRUPTED_NOT_RESUMABLE,
    s.STATE_RUNNABLE,
    s.STATE_QUEUE,
    s.STATE_RUNNING,
    s.STATE_RETRY_ERROR,
    s.STATE_PAUSED,
)


def combined_state(counts: Mapping[str, int]) -> str:
    return next((state for state in _PRECEDENCE if counts.get(state)), s.STATE_FINISHED)


def further(horizon: int | None, other: int | None) -> int | None:
    """Of two steps up to which a training is needed. None is its end."""
    return None if horizon is None or other is None else max(horizon, other)


class Steps:
    """How far a job whose inputs exist has come."""

    def __init__(self, id_counts: Sequence[int], current: int = 0) -> None:
        self.id_counts = id_counts
        self.current = current
        self.statuses: dict[int, Status] = {}
        self.counts: Counter[str] = Counter()

    @property
    def active(self) -> int:
        return sum(self.counts[state] for state in ACTIVE)

    def set(self, task_id: int, status: Status) -> None:
        if task_id in self.statuses:
            self.counts[self.statuses[task_id].state] -= 1
        self.statuses[task_id] = status
        self.counts[status.state] += 1


@dataclasses.dataclass(slots=True)
class JobFacts:
    """What is known of a job. A manager learns it from events, and a command from the files."""

    finished: bool = False
    broken: str = ""  # what its own code raised, why its engine refuses it, or why its folder is closed to us
    denied: bool = False  # it is the last of those
    open_needs: int = 0
    ready: bool = False  # all inputs exist, and update() adds no more
    held: bool = False
    horizon: int | None = None  # the furthest of all its needs
    steps: Steps | None = None  # once it has a folder
    state: str | None = None  # the last that a scheduler has announced


def job_state(job: JobFacts) -> str:
    """The only place where a job's state is decided."""
    if job.finished:
        return s.STATE_FINISHED
    if job.broken:
        return s.STATE_INACCESSIBLE if job.denied else s.STATE_ERROR
    if job.open_needs or not job.ready:
        return s.STATE_WAITING
    if job.held and not (job.steps and job.steps.active):  # a hold stops nothing that is under way
        return s.STATE_HOLD
    return s.STATE_RUNNABLE if job.steps is None else combined_state(job.steps.counts)


class JobStatus(NamedTuple):
    """One job's part of a snapshot. Nothing in it changes."""

    state: str
    task: str | None = None  # the name of the first unfinished one, once the job has a folder
    ids: Mapping[int, Status] = {}  # of that task
    broken: str = ""
    info: str | None = None  # what the job's hooks said, if it runs and they were asked
    fraction: float | None = None
    open_inputs: Sequence["AbstractPath"] = ()  # of a waiting job

    def ids_in(self, *states: str) -> list[int]:
        return [task_id for task_id, status in sorted(self.ids.items()) if status.state in states]

    @property
    def reason(self) -> str:
        whys = (self.ids[task_id].why for task_id in self.ids_in(self.state))
        return self.broken or next(filter(None, whys), "")


def job_status(job: JobFacts, task_names: Sequence[str]) -> JobStatus:
    steps = job.steps  # read once: a page's thread asks while the manager's goes on
    if steps is None or not (ids := steps.statuses.copy()):
        return JobStatus(job.state or job_state(job), broken=job.broken)
    return JobStatus(job.state or job_state(job), next(iter(task_names[steps.current :]), None), ids, job.broken)


class Scheduler:
    def __init__(self) -> None:
        self.jobs: dict[str, JobFacts] = {}
        self.counts: Counter[str] = Counter()
        self.open_targets: dict[int, int] = {}
        self.active_ids = 0
        self.started = False
        self._satisfied: set[Hashable] = set()
        self._waiting: defaultdict[Hashable, list[str | int]] = defaultdict(list)  # job ids, and targets' numbers

    def handle(self, event: e.Event) -> list[e.Action]:
        job = self.jobs.get(getattr(event, "job", ""))
        if job is not None and job.finished:
            return []  # another manager may finish a job at any point, with answers about it still on their way
        return list(self._actions(event))

    def is_satisfied(self, key: Hashable) -> bool:
        return key in self._satisfied

    def _actions(self, event: e.Event) -> Iterator[e.Action]:
        match event:
            case e.Started():
                self.started = True
                for job in [job for job, facts in self.jobs.items() if facts.ready]:
                    yield from self._proceed(job)
            case e.TargetAdded(target, needs):
                self.open_targets[target] = 0
                yield from self._wait_for(target, needs)
            case e.NeedsFound(job, needs):
                yield from self._wait_for(job, needs)
            case e.Available(key):
                yield from self._satisfy(key)
            case e.Ready(job, has_folder, held):
                self.jobs[job].ready, self.jobs[job].held = True, held
                yield from [e.ListTasks(job)] if has_folder else self._proceed(job)
            case e.WasSetUp(job) if not self.jobs[job].held and self.jobs[job].steps is None:
                yield e.ListTasks(job)
            case e.TasksListed(job, id_counts):
                self.jobs[job].steps = steps = Steps(id_counts)
                yield from self._enter_step(job, steps, 0)
            case e.Observed(job, step, statuses):
                yield from self._observe(job, step, statuses)
            case e.HoldChanged(job, held):
                self.jobs[job].held = held
                yield from self._announce(job) if held else self._proceed(job)
            case e.Finished(job):
                self._reset(job).finished = True
                yield from self._announce(job)
                yield from self._satisfy(job)
            case e.Broken(job, why, state):
                facts = self._reset(job)
                facts.broken, facts.denied = why, state == s.STATE_INACCESSIBLE
                yield from self._announce(job)
            case e.Cleared(job):
                self._reset(job)
                yield from self._announce(job)
                yield e.Prepare(job)

    def _wait_for(self, waiter: str | int, needs: Sequence[e.Need]) -> Iterator[e.Action]:
        open_keys = [key for key in dict.fromkeys(need.key for need in needs) if key not in self._satisfied]
        for key in open_keys:
            self._waiting[key].append(waiter)
        for need in needs:
            if need.creator is not None:
                yield from self._demand(need.creator, need.horizon)
        yield from self._count_open(waiter, len(open_keys))

    def _demand(self, job: str, horizon: int | None) -> Iterator[e.Action]:
        if (facts := self.jobs.get(job)) is None:
            self.jobs[job] = JobFacts(horizon=horizon)
            yield e.Inspect(job)
        elif (horizon := further(facts.horizon, horizon)) != facts.horizon:
            facts.horizon = horizon
            if facts.steps is not None and facts.steps.counts[s.STATE_PAUSED]:
                yield from self._proceed(job)

    def _satisfy(self, key: Hashable) -> Iterator[e.Action]:
        self._satisfied.add(key)
        for waiter in self._waiting.pop(key, ()):
            yield from self._count_open(waiter, -1)

    def _count_open(self, waiter: str | int, change: int) -> Iterator[e.Action]:
        if isinstance(waiter, int):
            self.open_targets[waiter] += change
            if not self.open_targets[waiter]:
                del self.open_targets[waiter]
                yield e.ReachTarget(waiter)
            return
        self.jobs[waiter].open_needs += change
        yield from self._announce(waiter) if self.jobs[waiter].open_needs else [e.Prepare(waiter)]

    def _proceed(self, job: str) -> Iterator[e.Action]:
        """For a ready job, whenever something that held it back has gone."""
        facts = self.jobs[job]
        if facts.steps is not None:
            yield e.Observe(job, facts.steps.current)  # what was seen earlier may be hours old
        elif facts.ready:
            yield from self._announce(job)
            if self.started:
                yield e.SetUp(job)

    def _enter_step(self, job: str, steps: Steps, step: int) -> Iterator[e.Action]:
        steps.current = next((n for n in range(step, len(steps.id_counts)) if steps.id_counts[n]), len(steps.id_counts))
        steps.statuses.clear()
        steps.counts.clear()
        yield e.MarkFinished(job) if steps.current == len(steps.id_counts) else e.Observe(job, steps.current)

    def _observe(self, job: str, step: int, statuses: Mapping[int, Status]) -> Iterator[e.Action]:
        facts = self.jobs[job]
        steps = facts.steps
        if steps is None or steps.current != step:
            return
        may_submit = self.started and not facts.held
        to_submit = {n: status for n, status in statuses.items() if may_submit and status.state in TO_SUBMIT}
        self.active_ids -= steps.active
        for task_id, status in statuses.items():
            steps.set(task_id, Status(s.STATE_QUEUE) if task_id in to_submit else status)
        self.active_ids += steps.active
        if steps.counts[s.STATE_FINISHED] == steps.id_counts[step]:
            yield from self._enter_step(job, steps, step + 1)
            return
        yield from self._announce(job)
        if to_submit:
            yield e.Submit(job, step, list(to_submit), why=next((one.why for one in to_submit.values() if one.why), ""))

    def _reset(self, job: str) -> JobFacts:
        facts = self.jobs[job]
        self.active_ids -= 0 if facts.steps is None else facts.steps.active
        facts.steps, facts.ready, facts.held, facts.broken = None, False, False, ""
        return facts

    def _announce(self, job: str) -> Iterator[e.Action]:
        facts = self.jobs[job]
        if (new := job_state(facts)) != facts.state:
            before, facts.state = facts.state, new
            self.counts[new] += 1
            if before is not None:
                self.counts[before] -= 1
            yield e.Announce(job, new, before)
