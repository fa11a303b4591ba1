"""Turns events into actions. It has no disk, clock or engine, and an event costs only what it touches."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

from sisyphus import global_constants as s
from sisyphus.manager import events as e

FAILED = (s.STATE_ERROR, s.STATE_INTERRUPTED_NOT_RESUMABLE, s.STATE_RETRY_ERROR)
ACTIVE = (s.STATE_QUEUE, s.STATE_RUNNING)
WITH_ENGINE = (*ACTIVE, s.STATE_QUEUE_ERROR)
TO_SUBMIT = (s.STATE_RUNNABLE, s.STATE_INTERRUPTED_RESUMABLE)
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
)


def combined_state(counts: Mapping[str, int]) -> str:
    return next((state for state in _PRECEDENCE if counts.get(state)), s.STATE_FINISHED)


class Steps:
    """How far a job whose inputs exist has come."""

    def __init__(self, id_counts: Sequence[int]) -> None:
        self.id_counts = id_counts
        self.current = 0
        self.statuses: dict[int, e.Status] = {}
        self.counts: Counter[str] = Counter()

    @property
    def active(self) -> int:
        return sum(self.counts[state] for state in ACTIVE)

    def set(self, task_id: int, status: e.Status) -> None:
        if task_id in self.statuses:
            self.counts[self.statuses[task_id].state] -= 1
        self.statuses[task_id] = status
        self.counts[status.state] += 1


class JobState:
    __slots__ = ("broken", "held", "open_needs", "ready", "state", "steps")

    def __init__(self) -> None:
        self.state: str | None = None
        self.open_needs = 0
        self.ready = False
        self.held = False
        self.broken = ""
        self.steps: Steps | None = None


class Scheduler:
    def __init__(self) -> None:
        self.jobs: dict[str, JobState] = {}
        self.counts: Counter[str] = Counter()
        self.open_targets: dict[int, int] = {}
        self.active_ids = 0
        self.started = False
        self._satisfied: set[Hashable] = set()
        self._waiting: defaultdict[Hashable, list[str | int]] = defaultdict(list)  # job ids, and targets' numbers

    def handle(self, event: e.Event) -> list[e.Action]:
        job = self.jobs.get(getattr(event, "job", ""))
        if job is not None and job.state == s.STATE_FINISHED:
            return []  # another manager may finish a job at any point, with answers about it still on their way
        return list(self._actions(event))

    def is_satisfied(self, key: Hashable) -> bool:
        return key in self._satisfied

    def _actions(self, event: e.Event) -> Iterator[e.Action]:
        match event:
            case e.Started():
                self.started = True
                for job in [job for job, state in self.jobs.items() if state.ready]:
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
                self._reset(job)
                yield from self._announce(job, s.STATE_FINISHED)
                yield from self._satisfy(job)
            case e.Broken(job, why, new):
                self._reset(job).broken = why
                yield from self._announce(job, new)
            case e.Cleared(job):
                self._reset(job)
                yield from self._announce(job, s.STATE_WAITING)
                yield e.Prepare(job)

    def _wait_for(self, waiter: str | int, needs: Sequence[e.Need]) -> Iterator[e.Action]:
        open_keys = [key for key in dict.fromkeys(need.key for need in needs) if key not in self._satisfied]
        for key in open_keys:
            self._waiting[key].append(waiter)
        for need in needs:
            if need.creator is not None and need.creator not in self.jobs:
                self.jobs[need.creator] = JobState()
                yield e.Inspect(need.creator)
        yield from self._count_open(waiter, len(open_keys))

    def _satisfy(self, key: Hashable) -> Iterator[e.Action]:
        self._satisfied.add(key)
        for waiter in self._waiting.pop(key, ()):
            yield from self._count_open(waiter, -1)

    def _count_open(self, waiter: str | int, change: int) -> Iterator[e.Action]:
        if isinstance(waiter, int):
            self.open_targets[waiter] += change
            if not self.open_targets[waiter]:
                del self.open_targets[waiter]
                yield e.Reach(waiter)
            return
        self.jobs[waiter].open_needs += change
        yield from self._announce(waiter, s.STATE_WAITING) if self.jobs[waiter].open_needs else [e.Prepare(waiter)]

    def _proceed(self, job: str) -> Iterator[e.Action]:
        """For a ready job, whenever something that held it back has gone."""
        state = self.jobs[job]
        if state.steps is not None:
            yield e.Observe(job, state.steps.current)  # what was seen earlier may be hours old
        elif state.ready:
            yield from self._announce(job)
            if self.started:
                yield e.SetUp(job)

    def _enter_step(self, job: str, steps: Steps, step: int) -> Iterator[e.Action]:
        steps.current = next((n for n in range(step, len(steps.id_counts)) if steps.id_counts[n]), len(steps.id_counts))
        steps.statuses.clear()
        steps.counts.clear()
        yield e.MarkFinished(job) if steps.current == len(steps.id_counts) else e.Observe(job, steps.current)

    def _observe(self, job: str, step: int, statuses: Mapping[int, e.Status]) -> Iterator[e.Action]:
        state = self.jobs[job]
        steps = state.steps
        if steps is None or steps.current != step:
            return
        may_submit = self.started and not state.held
        to_submit = {n: status for n, status in statuses.items() if may_submit and status.state in TO_SUBMIT}
        self.active_ids -= steps.active
        for task_id, status in statuses.items():
            steps.set(task_id, e.Status(s.STATE_QUEUE) if task_id in to_submit else status)
        self.active_ids += steps.active
        if steps.counts[s.STATE_FINISHED] == steps.id_counts[step]:
            yield from self._enter_step(job, steps, step + 1)
            return
        yield from self._announce(job)
        if to_submit:
            yield e.Submit(job, step, list(to_submit), why=next((one.why for one in to_submit.values() if one.why), ""))

    def _reset(self, job: str) -> JobState:
        state = self.jobs[job]
        self.active_ids -= 0 if state.steps is None else state.steps.active
        state.steps, state.ready, state.held, state.broken = None, False, False, ""
        return state

    def _announce(self, job: str, new: str | None = None) -> Iterator[e.Action]:
        state = self.jobs[job]
        if new is None and state.held and not (state.steps and state.steps.active):
            new = s.STATE_HOLD
        elif new is None:
            new = s.STATE_RUNNABLE if state.steps is None else combined_state(state.steps.counts)
        if new != state.state:
            before, state.state = state.state, new
            self.counts[new] += 1
            if before is not None:
                self.counts[before] -= 1
            yield e.Announce(job, new, before)
