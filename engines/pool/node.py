"""What a dispatcher tells a worker, and the name under which that worker claims its attempt."""

import dataclasses
import re
from collections.abc import Mapping
from typing import NamedTuple

from sisyphus.backend import Allocation, NodeEnvironment, Resources

VARIABLE = "UPHILL_POOLED"

_RUN = re.compile(r"pool\.([0-9a-f]+\.\d+)\.([0-9a-f]+)\.(.+)")


class Told(NamedTuple):
    allocation: str
    token: str
    task_id: int
    end_time: float  # the task's own


class Run(NamedTuple):
    """Each task has a share of its own, since an allocation's id labels processes and may claim only once."""

    allocation: str
    token: str
    job: str  # the scheduler's own id of the allocation

    @classmethod
    def parse(cls, text: str | None) -> "Run | None":
        match = _RUN.fullmatch(text or "")
        return match and cls(*match.groups())

    def __str__(self) -> str:
        return f"pool.{self.allocation}.{self.token}.{self.job}"


class PooledNode(NodeEnvironment):
    """It can neither requeue nor release the scheduler's job, which is not its task's alone."""

    def __init__(self, job: NodeEnvironment, told: Told) -> None:
        self._job, self._told = job, told

    def task_id(self) -> int:
        return self._told.task_id

    def allocation(self) -> Allocation | None:
        job, told = self._job.allocation() or Allocation("unknown"), self._told
        return dataclasses.replace(job, id=str(Run(told.allocation, told.token, job.id)), end_time=told.end_time)

    def variables(self, resources: Resources) -> Mapping[str, str]:
        return self._job.variables(resources)

    def launcher_variables(self) -> Mapping[str, str]:
        return self._job.launcher_variables()
