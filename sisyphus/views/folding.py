"""Folds a graph of any size into few enough nodes to be read."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from sisyphus import global_constants as s
from sisyphus.job import Job
from sisyphus.views.overview import Overview
from sisyphus.views.status import urgency


class Group(NamedTuple):
    jobs: list[Job]
    counts: dict[str, int]  # by state, the most urgent first
    inputs: list[int]  # other groups, by their index

    @property
    def state(self) -> str:
        return next(iter(self.counts))

    @property
    def kind(self) -> str:
        classes = {type(job).__name__ for job in self.jobs}
        return classes.pop() if len(classes) == 1 else f"{len(classes)} classes"


def fold(overview: Overview, jobs: Sequence[Job], most: int) -> list[Group]:
    """At most `most` groups; 0 folds nothing. `jobs` must come after their inputs, as in `Overview.jobs`.

    Jobs of one class at one depth fold first. Coarser groups can form cycles.
    """
    depths: dict[Job, int] = {}
    for job in jobs:
        depths[job] = 1 + max((depths.get(creator, 0) for creator in overview.creators(job)), default=0)
    common = {kind for kind, _ in Counter(map(type, jobs)).most_common(most - 1)}
    levels: list[Callable[[Job], Hashable]] = [
        lambda job: job,
        lambda job: (type(job), depths[job]),
        type,
        lambda job: type(job) if type(job) in common else None,
    ]
    level = next(level for level in levels if not most or len(set(map(level, jobs))) <= most)
    keys = {job: level(job) for job in jobs}
    _single_out(overview, keys, most)
    members = defaultdict(list)
    for job in jobs:
        members[keys[job]].append(job)
    index = {job: number for number, group in enumerate(members.values()) for job in group}
    groups = []
    for number, group in enumerate(members.values()):
        counts = Counter(map(overview.state, group))
        inputs = {index[creator] for job in group for creator in overview.creators(job) if creator in index}
        groups.append(
            Group(group, {state: counts[state] for state in sorted(counts, key=urgency)}, sorted(inputs - {number}))
        )
    return groups


def _single_out(overview: Overview, keys: dict[Job, Hashable], most: int) -> None:
    """Jobs that need the user get a node of their own, as far as there is room."""
    room = most - len(set(keys.values()))
    stuck = [job for job in keys if urgency(overview.state(job)) < urgency(s.STATE_HOLD)]
    for job in stuck[: max(room, 0)]:
        keys[job] = job
