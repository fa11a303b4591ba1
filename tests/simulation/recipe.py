"""A small graph, drawn from the seed."""

from typing import NamedTuple

from sisyphus import Job, Task
from sisyphus.graph import OutputPath, SISGraph
from sisyphus.job import created_jobs
from sisyphus.store.records import Policy, RecoveryRules

RAISES, IS_KILLED, RETURNS = "raises", "is killed", "returns"


class Step(NamedTuple):
    name: str
    ids: int
    seconds: float
    resumable: bool
    tries: int
    recovers: bool  # like a training: it restarts in its allocation, and requeues itself when warned
    nodes: int
    chain: int
    mishaps: tuple[str, ...]  # how its first runs end, if they get that far


class Plan(NamedTuple):
    name: str
    inputs: tuple[str, ...]
    steps: tuple[Step, ...]


class Work(Job):
    def __init__(self, name, inputs, steps):
        self.inputs, self.steps = inputs, steps
        self.out = self.output_path("out")

    @classmethod
    def hash(cls, parsed_args):
        return parsed_args["name"]

    def tasks(self):
        for step in map(Step._make, self.steps):
            rqmt = {key: count for key, count in (("nodes", step.nodes), ("chain", step.chain)) if count > 1}
            task = Task(step.name, step.name if step.resumable else None, rqmt, args=range(step.ids), tries=step.tries)
            if step.recovers:
                task._own_policy = Policy(resumable=True, recovery=RecoveryRules(retries=1, after=2, grace=5))
            yield task

    def first(self, _):
        """Only its start and end are simulated."""

    second = first


def draw_plans(random, engine_kind, is_long):
    plans, ids_left = [], random.choice([1, 2] if is_long else [1, 2, 2, 3, 4])
    while ids_left:
        steps = []
        for name in ("first", "second")[: random.choice([1, 1, 2])]:
            if ids_left:
                steps.append(_draw_step(random, name, min(ids_left, random.choice([1, 1, 2, 3])), engine_kind))
                if is_long:
                    steps[-1] = steps[-1]._replace(seconds=100, resumable=True, mishaps=())
                ids_left -= steps[-1].ids
        inputs = tuple(plan.name for plan in plans if random.random() < 0.6)
        plans.append(Plan("abcdefgh"[len(plans)], inputs, tuple(steps)))
    return plans


def _draw_step(random, name, ids, engine_kind):
    recovers = random.random() < 0.2
    resumable, tries = recovers or random.random() < 0.7, 1 if recovers else random.choice([1, 1, 2])
    mishaps = random.choice([(), (), (), (), (), (), (), (RAISES,), (RAISES,) * 2, (IS_KILLED,), (IS_KILLED,) * 6])
    seconds = random.choice([0.05, 3] if len(mishaps) > 1 else [0.05, 3, 25, 70])
    nodes = 2 if engine_kind != "own" and ids == 1 and random.random() < 0.1 else 1
    chain = 2 if engine_kind == "slurm" and recovers and random.random() < 0.4 else 1
    return Step(name, ids, seconds, resumable, tries, recovers, nodes, chain, mishaps)


def build(plans):
    """Objects for one process alone. Returns the graph, and the jobs by name."""
    graph, jobs = SISGraph(), {}
    for plan in plans:
        jobs[plan.name] = Work(plan.name, [jobs[name].out for name in plan.inputs], list(map(tuple, plan.steps)))
    created_jobs.clear()
    for name in sorted(jobs.keys() - {name for plan in plans for name in plan.inputs}):
        graph.add_target(OutputPath(name, jobs[name].out))
    return graph, jobs
