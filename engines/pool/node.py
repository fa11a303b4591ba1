"""What a dispatcher tells a worker, and the name under which that worker claims its attempt."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from sisyphus.backend import Allocation, Answer, Backend, Handle, NodeEnvironment, QueueState, Submission
from sisyphus.engines.pool.files import OUT_OF_MEMORY, STOPPING, PoolFiles

_VARIABLE = "UPHILL_POOLED"

_RUN = re.compile(r"pool\.([0-9a-f]+\.\d+)\.([0-9a-f]+)\.(.+)")


class Told(NamedTuple):
    allocation: str
    token: str
    task_id: int
    end_time: float  # the task's own
    gpus: int

    @classmethod
    def read(cls, env: Mapping[str, str]) -> "Told | None":
        return cls(*json.loads(env[_VARIABLE])) if _VARIABLE in env else None

    def variables(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(self)}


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

    def __init__(self, job: Allocation, variables: Mapping[str, str], told: Told) -> None:
        super().__init__(variables)
        self._job, self._told = job, told

    def task_id(self) -> int:
        return self._told.task_id

    def allocation(self) -> Allocation:
        """Without hosts, for which the worker would run `git status`: that can take longer than the task."""
        run = Run(self._told.allocation, self._told.token, self._job.id)
        return dataclasses.replace(self._job, id=str(run), hosts=(), end_time=self._told.end_time)

    def is_over_memory(self) -> bool:
        allocation = PoolFiles().allocation(self._told.allocation)
        with contextlib.suppress(OSError):  # the task must be stopped all the same
            allocation.look()
        stopping = allocation.event(STOPPING, self._told.token)
        return stopping is not None and stopping.detail == OUT_OF_MEMORY


class ResidentBackend(Backend):
    """For a pool's resident supervisor, which runs none of a site's code. Questions are left to a manager."""

    def __init__(self, kind: str, job: Mapping[str, Any], variables: Mapping[str, str]) -> None:
        self.kind, self.env = kind, variables
        self._job = Allocation(**job)

    def node(self) -> NodeEnvironment:
        told = Told.read(os.environ)
        return super().node() if told is None else PooledNode(self._job, self.env, told)

    def poll(self, handle: Handle) -> Answer:
        return Answer(QueueState.CANNOT_TELL)

    def submit(self, submission: Submission) -> NoReturn:
        raise AssertionError("a pooled task has no nodes to add")

    def cancel(self, handles: Sequence[Handle]) -> NoReturn:
        raise AssertionError("a pooled task has no nodes to give up")
