"""Follows the graph downstream."""

from collections import defaultdict
from collections.abc import Iterable

from sisyphus.job import Job
from sisyphus.model.job_parts import creators_of


def with_descendants(roots: Iterable[Job], among: Iterable[Job]) -> set[Job]:
    users: defaultdict[Job, list[Job]] = defaultdict(list)
    for job in among:
        for creator in creators_of(job):
            users[creator].append(job)
    found = set(roots)
    stack = list(found)
    while stack:
        for user in users[stack.pop()]:
            if user not in found:
                found.add(user)
                stack.append(user)
    return found
