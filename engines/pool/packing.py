"""A pool's decisions, which are pure: the task that an allocation starts, its end, and how many the backlog needs."""

import enum
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

START_UP_S = 60  # of an allocation's time, on which no task can count


class Size(NamedTuple):
    """What a task takes, or an allocation has to give, rounded as the scheduler would."""

    cpu: int
    mem: int  # gigabytes; 0 where that is not counted
    gpu: int
    seconds: float

    def holds(self, task: "Size") -> bool:
        return all(needed <= there for needed, there in zip(task, self, strict=True))

    def beside(self, tasks: Iterable["Size"]) -> "Size":
        """What is left while these run."""
        cpu, mem, gpu, seconds = self
        for task in tasks:
            cpu, mem, gpu = cpu - task.cpu, mem - task.mem, gpu - task.gpu
        return Size(cpu, mem, gpu, seconds)

    def lasting(self, seconds: float) -> "Size":
        return self._replace(seconds=seconds)

    def as_rqmt(self) -> dict[str, float]:
        return {"cpu": self.cpu, "mem": self.mem, "gpu": self.gpu, "time": self.seconds / 3600}


class Rules(NamedTuple):
    size: Size  # of the largest allocation
    max_allocations: float
    idle_s: float
    in_turn: bool = False  # a bundle: each task takes all of an allocation, which asks only for their time

    @property
    def usable(self) -> Size:
        return self.size.lasting(self.size.seconds - START_UP_S)


# In an allocation


class End(enum.Enum):
    """Why an allocation gave itself up."""

    IDLE = "it had no more work"
    TOO_SHORT = "no waiting task fitted into the time that it had left"
    SIGNALLED = "the scheduler ended it"
    CUT_OFF = "it could not take tasks from the work directory"
    GIVEN_UP = "a manager took it for lost"


def next_size(free: Size, oldest: Mapping[Size, str]) -> Size | None:
    """That of the task to start: the oldest that fits. `oldest` has the first token of each size that waits."""
    return min((size for size in oldest if free.holds(size)), key=oldest.__getitem__, default=None)


def end_of_empty(has_backlog: bool, idle_for_s: float, idle_s: float) -> End | None:
    """For one that runs nothing, and can start nothing. With a backlog, it would keep out one that has the time."""
    if has_backlog:
        return End.TOO_SHORT
    return End.IDLE if idle_for_s >= idle_s else None


# In a manager


class Offer(NamedTuple):
    """An allocation that is queued or running."""

    id: str
    free: Size  # in turn: all of it, with the seconds that are left after the running task's
    has_started: bool


class Decision(NamedTuple):
    requests: list[Size]
    unneeded: list[str]  # queued ones


def decide(rules: Rules, backlog: Mapping[Size, int], offers: Iterable[Offer]) -> Decision:
    """Enough allocations for all that waits to start at once, or in turn to be sure of its time. Oldest offer first."""
    left, unneeded, kept = +Counter(backlog), [], 0
    for offer in sorted(offers, key=lambda one: not one.has_started):
        if offer.has_started:
            _fill(offer.free, left, rules.in_turn)
            kept += 1
        elif kept < rules.max_allocations and _fill(offer.free, left, rules.in_turn):
            kept += 1
        else:
            unneeded.append(offer.id)
    requests: list[Size] = []
    # One that is not needed for now still counts, since it is cancelled only after a while.
    while kept + len(unneeded) + len(requests) < rules.max_allocations:
        if not (busy_s := _fill(rules.usable, left, rules.in_turn)):
            break
        requests.append(rules.size.lasting(busy_s + START_UP_S) if rules.in_turn else rules.size)
    return Decision(requests, unneeded)


def lifetimes(rules: Rules, backlog: Mapping[Size, int]) -> list[float]:
    """An estimate, in seconds, of each allocation that would work it off: in rounds, as long as their longest task."""
    left, usable, lives_s = +Counter(backlog), rules.usable, []
    while requests := decide(rules, left, ()).requests:
        busy_s = [0.0] * len(requests)
        while any(rounds_s := [_round(usable.lasting(usable.seconds - spent_s), left) for spent_s in busy_s]):
            busy_s = [spent_s + more_s for spent_s, more_s in zip(busy_s, rounds_s, strict=True)]
        lives_s += [min(seconds + rules.idle_s, rules.size.seconds) for seconds in busy_s]
    return lives_s


def _round(free: Size, left: Counter[Size]) -> float:
    before = left.copy()
    _fill(free, left, in_turn=False)
    return max((size.seconds for size in before - left), default=0)


def _fill(free: Size, left: Counter[Size], in_turn: bool) -> float:
    """Takes out of `left` what fits, the largest first. Returns the sum of their seconds."""
    busy_s = 0.0
    for size in sorted(left, reverse=True):
        if not free.holds(size):
            continue
        if in_turn:
            count = min(left[size], math.floor(free.seconds / size.seconds))
            free = free.lasting(free.seconds - count * size.seconds)
        else:
            pairs = (size.cpu, free.cpu), (size.mem, free.mem), (size.gpu, free.gpu)
            count = min(left[size], *(there // needed for needed, there in pairs if needed))
            free = free.beside([size] * count)
        left -= Counter({size: count})
        busy_s += count * size.seconds
    return busy_s
