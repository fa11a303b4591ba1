"""The interface between Uphill and a scheduler. docs/engines/own-engine.md shows how to write a backend."""

from __future__ import annotations

import abc
import signal
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from sisyphus.backend.values import (
    CAPABILITIES,
    Allocation,
    Answer,
    DeferSubmission,
    Finding,
    Handle,
    Placement,
    Preview,
    QueueState,
    Refused,
    Request,
    Resources,
    Submission,
    warning,
)
from sisyphus.base.errors import BadValue

__all__ = [
    "Allocation",
    "Answer",
    "Backend",
    "DeferSubmission",
    "Ending",
    "Finding",
    "Handle",
    "NodeEnvironment",
    "Placement",
    "Preview",
    "QueueState",
    "Refused",
    "Request",
    "Resources",
    "Submission",
    "Watcher",
]


class Watcher:
    """For a backend that runs workers itself, and so hears of their end before any poll."""

    def adopt(self, handle: Handle, resources: Resources, gpus_by_pid: Mapping[int, str]) -> None:
        """Tells of workers on this machine that an earlier manager may have started."""

    def events(self) -> list[tuple[str, int]]:
        """The names and ids whose state has changed. It is called at each turn of the manager, and must not block."""
        return []

    def event_sources(self) -> list[int]:
        """File descriptors that become readable when there are events."""
        return []

    def reports_end_of(self, name: str, task_id: int) -> bool:
        """Whether there will be an event for it, so that nobody needs to look at its files."""
        return False


class Backend(abc.ABC):
    """Decides where tasks run. Only `submit`, `poll` and `cancel` must be defined, and no constructor be called."""

    kind: str = ""  # its name in records. By default that of the class
    capabilities: frozenset[str] = frozenset()
    default_rqmt: Mapping[str, Any] = MappingProxyType({"cpu": 1, "mem": 1, "time": 1})
    env: Mapping[str, str] = MappingProxyType({})  # for each of its tasks
    is_remote = True  # tasks may run on other machines
    carries_environment = False  # a worker gets the manager's variables, and they are written nowhere
    queues_in_manager = False  # what has not started is gone when the manager ends
    submits_in_thread = False  # `submit` may hang, and is safe beside the manager's other calls
    cancel_signal: signal.Signals | None = signal.SIGTERM  # what `cancel` sends first. None if it cannot cancel
    watcher: Watcher = Watcher()

    def __init_subclass__(cls) -> None:
        cls.kind = cls.kind or cls.__name__
        if unknown := sorted(set(cls.capabilities) - CAPABILITIES.keys()):
            raise BadValue(f"{cls.__name__} has the unknown capability {unknown[0]!r}. Use: {', '.join(CAPABILITIES)}.")

    @abc.abstractmethod
    def submit(self, submission: Submission) -> Any:
        """Returns a receipt for the submit log, which is any literal. It may raise DeferSubmission."""

    @abc.abstractmethod
    def poll(self, handle: Handle) -> Answer:
        """It is called very often, so answer from a listing of the queue that is kept until `refresh`."""

    @abc.abstractmethod
    def cancel(self, handles: Sequence[Handle]) -> None:
        """They are ids of one task, and may have ended."""

    # Its life

    def start(self) -> None:  # noqa: B027
        """In a manager. Without it the backend only answers questions."""

    def refresh(self) -> None:  # noqa: B027
        """Once in each WAIT_PERIOD_BETWEEN_CHECKS."""

    def stop(self) -> None:  # noqa: B027
        """Running tasks must go on."""

    def node(self) -> NodeEnvironment:
        """Only in a worker that this backend started."""
        return NodeEnvironment(self.env)

    def check(self) -> Iterable[Finding]:
        """For `sis doctor`."""
        text = f"{self.kind} was built, but there is no check of what lies behind it."
        return [warning(text, "Try it with a real task: sis doctor --rendezvous")]

    # Before a submission. None of these writes anything.

    def place(self, request: Request) -> Placement:
        """Completes or caps the resources, or raises Refused."""
        return Placement(request.resources)

    def render(self, submission: Submission) -> Preview:
        return Preview(submission.argv, env=self.env)

    def room(self, submission: Submission) -> Sequence[int]:
        """Those of its ids that one `submit` may have right now."""
        return submission.task_ids

    def gpus_per_node(self, nodes: int = 1) -> int:
        """The most GPUs that a task on this many nodes can have on each, as far as is known."""
        return 0

    # For a backend that does more

    def submit_bundle(self, submissions: Sequence[Submission]) -> list[Any]:
        """Where a placement has a `bundle_size`. Each submission has one id, and gets a receipt."""
        return [self.submit(submission) for submission in submissions]

    def ending(self, handle: Handle) -> Ending:
        """Called for each id that is due again, before any is asked, so that one query can serve many."""
        return Ending()


class Ending:
    """How a submission ended. Finding out may take a query, so only what is needed is asked."""

    def was_cancelled(self) -> bool:
        """By somebody with the scheduler's own command."""
        return False

    def usage(self) -> dict[str, Any]:
        """For the hook that raises requirements: `out_of_time` and `out_of_memory`, where they are known."""
        return {}


class NodeEnvironment:
    """What a worker learns from its scheduler, and asks of it. By default, its command line tells all."""

    def __init__(self, env: Mapping[str, str] = Backend.env) -> None:
        self._env = env

    def task_id(self) -> int:
        """If the command line has none."""
        return 1

    def allocation(self) -> Allocation | None:
        return None

    def node_count(self, resources: Resources) -> int:
        """How many workers run the task, apart from spares."""
        return resources.nodes

    def worker_count(self, resources: Resources) -> int:
        """How many this allocation has, spares included. An elastic task may have got fewer than it asked for."""
        return self.node_count(resources) + resources.spare_nodes

    def variables(self, resources: Resources) -> Mapping[str, str]:
        """For the task. They survive the clean-up of its environment."""
        return self._env

    def launcher_variables(self) -> Mapping[str, str]:
        """Those that the scheduler's own launcher needs, such as srun."""
        return {}

    def container_command(self, image: str, mounts: Sequence[str], workdir: str) -> list[str]:
        """The words in front of a command that run it on this node in one of a request's `images`."""
        return []

    def succeeds(self, allocation: str) -> bool:
        """Whether the scheduler started this allocation in place of that one, which has therefore ended."""
        return False

    def is_over_memory(self) -> bool:
        """Whether the signal to stop, which this worker has received, was sent because its task exceeded `mem`."""
        return False

    def requeue(self, resources: Resources, pardoned: Sequence[str]) -> str | None:
        """Asks for this allocation to be queued again, and says what came of that. None if it does not ask.

        `pardoned` are hosts that it may have been avoiding, and need no longer.
        """
        return None

    def release(self, allocation: str, workers: int, keep_chain: bool) -> None:
        """Ends an allocation that has lost a node, and so may not end by itself, and the jobs chained to it."""
