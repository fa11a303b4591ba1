"""A pool's pure decisions, in a seeded world of queue waits, late news, lost allocations and absent managers.

POOL_SEEDS=5000 runs more. The judge does its own arithmetic.
"""

import dataclasses
import math
import os
import random
from collections import Counter

import pytest

from sisyphus.engines.pool import packing
from sisyphus.engines.pool.packing import START_UP_S, Offer, Rules, Size

SEEDS = range(int(os.environ.get("POOL_SEEDS", "60")))
TICK_S = 20
FAULTS_END_S, LATEST_END_S = 4000, 200_000


@dataclasses.dataclass(eq=False)
class Task:
    size: Size
    needs_s: float
    after: "Task | None"
    token: str = ""  # once it is submitted
    started_at: float = 0
    is_done: bool = False


@dataclasses.dataclass(eq=False)
class Allocation:
    id: str
    size: Size
    starts_at: float
    end_time: float = 0  # once it has started
    active_at: float = 0
    tasks: list = dataclasses.field(default_factory=list)


class World:
    def __init__(self, seed, rules=None, tasks=None, has_faults=True):
        self.dice = dice = random.Random(seed)
        self.rules = rules or self._draw_rules()
        self.tasks = tasks or []
        for _ in range(0 if tasks else dice.randint(1, 40)):
            size = self._draw_size()
            after = dice.choice(self.tasks) if self.tasks and dice.random() < 0.5 else None
            self.tasks.append(Task(size, size.seconds * dice.choice([0.01, 0.3, 1]), after))
        self.has_faults = has_faults
        self.now, self.manager_back_at = 0, 0
        self.waiting, self.open, self.seen = [], [], Counter()

    def _draw_rules(self):
        dice = self.dice
        if dice.random() < 0.3:
            return Rules(Size(2, 4, 0, dice.randint(2, 6) * 300 + START_UP_S), math.inf, 0, in_turn=True)
        size = Size(dice.randint(1, 8), dice.choice([0, 4, 16]), dice.choice([0, 0, 4]), dice.choice([700, 3000]))
        return Rules(size, dice.randint(1, 4), dice.choice([0, 60]))

    def _draw_size(self):
        most = self.rules.usable
        if self.rules.in_turn:
            return most.lasting(300)
        amounts = (self.dice.randint(min(1, amount), amount) for amount in most[:3])
        return Size(*amounts, self.dice.choice([60, 300, most.seconds]))

    def run(self):
        while self.open or not all(task.is_done for task in self.tasks):
            self.now += TICK_S
            assert self.now < LATEST_END_S, "a task never ran, or an allocation never ended"
            if self.has_faults and self.now < FAULTS_END_S:
                self._strike()
            # The manager decides on what it saw before the dispatchers' turn.
            decision = self._manage() if self.now >= self.manager_back_at else None
            for allocation in self.dice.sample(self.open, len(self.open)):
                self._dispatch(allocation)
            if decision is not None:
                self._carry_out(decision)
            self._judge()
        return self.seen

    def _strike(self):
        if self.open and self.dice.random() < 0.02:
            self.seen["lost"] += 1
            lost = self.open.pop(self.dice.randrange(len(self.open)))
            for task in lost.tasks:
                task.token = ""
        if self.dice.random() < 0.01:
            self.manager_back_at = self.now + self.dice.choice([100, 2000])

    def _manage(self):
        for number, task in enumerate(self.tasks):
            if not task.token and (task.after is None or task.after.is_done):
                task.token = f"{self.now:09}.{number:03}"
                self.waiting.append(task)
        return packing.decide(self.rules, Counter(task.size for task in self.waiting), map(self._offer, self.open))

    def _offer(self, allocation):
        size = allocation.size
        if not allocation.end_time:
            return Offer(allocation.id, size.lasting(size.seconds - START_UP_S), has_started=False)
        if not self.rules.in_turn:
            return Offer(allocation.id, self._free(allocation), has_started=True)
        free_at = max((task.started_at + task.size.seconds for task in allocation.tasks), default=self.now)
        return Offer(allocation.id, size.lasting(allocation.end_time - free_at), has_started=True)

    def _carry_out(self, decision):
        for allocation in [one for one in self.open if one.id in decision.unneeded and not one.end_time]:
            self.seen["cancelled"] += 1
            self.open.remove(allocation)
        for size in decision.requests:
            self.seen["requested"] += 1
            wait_s = self.dice.choice([0, 0, 100, 1500]) if self.has_faults else 0
            self.open.append(Allocation(str(self.seen["requested"]), size, self.now + wait_s))

    def _free(self, allocation):
        return allocation.size.beside(task.size for task in allocation.tasks).lasting(allocation.end_time - self.now)

    def _dispatch(self, allocation):
        if self.now < allocation.starts_at:
            return
        if not allocation.end_time:
            allocation.end_time = self.now + allocation.size.seconds - self.dice.randint(0, START_UP_S)
            allocation.active_at = self.now
        for task in [task for task in allocation.tasks if self.now + TICK_S > task.started_at + task.needs_s]:
            assert not task.is_done
            task.is_done, allocation.active_at = True, self.now
            allocation.tasks.remove(task)
        while size := packing.next_size(self._free(allocation), {one.size: one.token for one in self.waiting[::-1]}):
            task = next(one for one in self.waiting if one.size == size)
            self.waiting.remove(task)
            task.started_at = self.now
            allocation.tasks.append(task)
        idle_for_s = self.now - allocation.active_at
        if not allocation.tasks and (end := packing.end_of_empty(bool(self.waiting), idle_for_s, self.rules.idle_s)):
            self.seen[end.name] += 1
            self.open.remove(allocation)

    def _judge(self):
        assert len(self.open) <= self.rules.max_allocations, "too many allocations"
        for allocation in (one for one in self.open if one.end_time):
            for unit in ("cpu", "mem", "gpu"):
                taken = sum(getattr(task.size, unit) for task in allocation.tasks)
                assert taken <= getattr(allocation.size, unit), "an allocation is overfull"
            for task in allocation.tasks:
                assert task.started_at + task.size.seconds <= allocation.end_time, "a task's time does not fit"
            assert allocation.tasks or self.now - allocation.active_at <= self.rules.idle_s, "it idles too long"


def test_every_task_runs_within_the_limits_and_every_allocation_ends():
    seen = Counter()
    for seed in SEEDS:
        try:
            seen += World(seed).run()
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
    assert {"lost", "cancelled", "IDLE", "TOO_SHORT"} <= seen.keys()


@pytest.mark.parametrize(
    ("name", "broken", "promise"),
    [
        (
            "next_size",
            lambda free, oldest: next((one for one in oldest if one.cpu <= free.cpu), None),
            "overfull|not fit",
        ),
        ("end_of_empty", lambda *_: None, "idles too long"),
    ],
)
def test_it_notices_a_broken_decision(monkeypatch, name, broken, promise):
    monkeypatch.setattr(packing, name, broken)
    with pytest.raises(AssertionError, match=promise):
        for seed in SEEDS:
            World(seed).run()


def test_a_chain_takes_one_allocation_and_a_backlog_only_as_many_as_it_fills():
    rules, size = Rules(Size(8, 32, 0, 14400), max_allocations=4, idle_s=60), Size(1, 1, 0, 3600)
    chain = []
    for _ in range(40):
        chain.append(Task(size, 1, chain[-1] if chain else None))
    assert World(0, rules, chain, has_faults=False).run()["requested"] == 1
    for count, wanted in ((8, 1), (9, 2), (500, 4)):
        assert (
            World(0, rules, [Task(size, 1, None) for _ in range(count)], has_faults=False).run()["requested"] == wanted
        )


def test_bundles_ask_for_the_time_of_their_tasks():
    rules = Rules(Size(1, 1, 0, 3 * 600 + START_UP_S), math.inf, idle_s=0, in_turn=True)
    requests = packing.decide(rules, {Size(1, 1, 0, 600): 7}, []).requests
    assert [one.seconds - START_UP_S for one in requests] == [1800, 1800, 600]
    assert packing.lifetimes(rules, {Size(1, 1, 0, 600): 7}) == [1800, 1200, 1200]
