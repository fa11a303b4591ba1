"""What Uphill and a backend tell each other. All of it is frozen."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from sisyphus import global_constants as s
from sisyphus.base import units
from sisyphus.base.errors import UserError
from sisyphus.base.hostlist import named_hosts

Rqmt = dict[str, Any]

# Each completes "the engine cannot ...".
CAPABILITIES = {
    "nodes": "run a task on several nodes",
    "spare_nodes": "keep spare nodes waiting",
    "min_nodes": "run a task on fewer nodes than it wants, and add the others later",
    "multi_node_slots": "give a task the scheduler's slots on several hosts",
    "srun": "start ranks with srun",
    "nodelist": "keep a task to named hosts",
    "exclude": "keep a task off named hosts",
    "begin": "hold a task back until a time",
    "deadline": "give up a task that cannot end by a time",
    "requeue": "queue a task again while no manager runs",
    "chain": "queue a chain of dependent jobs",
    "container_image": "start an image in the form of Slurm's --container-image",
}


class Refused(UserError):
    """The backend can never run this task. The message completes "the task is refused: ..."."""


class DeferSubmission(Exception):
    """Raised by `submit` or `submit_call` to be asked again later, without using up a retry."""

    __module__ = "sisyphus.engine"


@dataclass(frozen=True, init=False, eq=False)
class Resources(Mapping[str, Any]):  # noqa: PLW1641  # no mapping has a hash
    """A task's requirements after the user's hooks. Amounts are for each node.

    As a mapping it has what the user wrote, a site's own keys included.
    """

    nodes: int
    spare_nodes: int
    _keys: Rqmt
    _avoid: tuple[str, ...] | None

    def __init__(self, rqmt: Mapping[str, Any], *, avoid: Iterable[str] | None = None) -> None:
        """`avoid` is Uphill's own choice of such hosts. It outranks the key, and stays out of the mapping."""
        keys = units.normalised(dict(rqmt))
        vars(self).update(nodes=units.node_count(keys), spare_nodes=units.spare_count(keys), _keys=keys)
        vars(self).update(_avoid=None if avoid is None else tuple(avoid))

    # These are read at first use, since an EngineBase may take what we would refuse, such as gpu="a100:2".

    @functools.cached_property
    def cpu(self) -> float:
        return units.amount(self, "cpu")

    @functools.cached_property
    def gpu(self) -> int:
        return int(units.amount(self, "gpu"))

    @functools.cached_property
    def mem(self) -> float:
        """In gigabytes. 0 if none was asked for."""
        return units.amount(self, "mem")

    @functools.cached_property
    def time(self) -> float:
        """In hours. 0 if none was asked for."""
        return units.amount(self, "time")

    @functools.cached_property
    def min_nodes(self) -> int:
        """With how many it should start rather than wait. Unless it `is_elastic`, that is `nodes`."""
        return units.min_node_count(self._keys)

    @property
    def is_elastic(self) -> bool:
        """Then its spares are optional too, and the loss of a worker must not end the others."""
        return self.get("min_nodes") is not None

    @functools.cached_property
    def multi_node_slots(self) -> int:
        """The original's way to ask for several hosts."""
        return int(self.get("multi_node_slots") or 1)

    @functools.cached_property
    def nodelist(self) -> tuple[str, ...]:
        """The only hosts to use. Empty if any will do."""
        return tuple(named_hosts(self.get("nodelist"), "nodelist"))

    @functools.cached_property
    def exclude(self) -> tuple[str, ...]:
        return tuple(named_hosts(self.get("exclude"), "exclude"))

    @functools.cached_property
    def avoid(self) -> tuple[str, ...]:
        """Hosts to keep off, as far as the task can do without them."""
        return tuple(named_hosts(self.get("avoid"), "avoid")) if self._avoid is None else self._avoid

    @functools.cached_property
    def chain(self) -> int:
        """How many jobs to queue, each behind the last."""
        return units.count(self._keys, "chain", "jobs", least=1)

    def as_dict(self) -> Rqmt:
        """As records have it: with the hosts that are really avoided."""
        rqmt = dict(self._keys)
        if self._avoid is not None and (self._avoid or "avoid" in rqmt):
            rqmt["avoid"] = list(self._avoid)
        return rqmt

    def __or__(self, changes: Mapping[str, Any]) -> Resources:
        return Resources({**self, **changes}, avoid=None if "avoid" in changes else self._avoid)

    def __getitem__(self, key: str) -> Any:
        return self._keys[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __eq__(self, other: object) -> bool:
        return self.as_dict() == (other.as_dict() if isinstance(other, Resources) else other)

    def __repr__(self) -> str:
        return f"Resources({self.as_dict()!r})"


@dataclass(frozen=True)
class Request:
    """A task id that is to be placed."""

    resources: Resources
    _: KW_ONLY
    own: Mapping[str, Any] = field(default_factory=dict)  # what the recipe wrote
    asked: Mapping[str, Any] = field(default_factory=dict)  # that over the defaults, before hooks and earlier attempts
    has_started: bool = False  # then what exceeds `asked` was raised after it ran out, and may be capped
    is_resumable: bool = False
    warning_s: float | None = None  # how long before its time limit it wants to hear of that; None without recovery
    id_count: int = 1  # of its task
    images: Sequence[str] = ()  # that only the scheduler can start
    passed_variables: Sequence[str] = ()  # whose values it needs as the manager has them now
    needs: Sequence[str] = ()  # the capabilities on which the task insists
    # For messages:
    job: str = ""
    task_name: str = ""
    origin: str = ""  # the recipe's file and line


@dataclass(frozen=True)
class Placement:
    """What a task id will get."""

    resources: Resources
    _: KW_ONLY
    cluster: str | None = None  # if the backend reaches several, or may be given another. It is recorded
    bundle_size: int = 1  # how many ids that are placed alike should share an allocation
    nodes: int | None = None  # how many workers will run the task, apart from spares, if not `resources.nodes`


@dataclass(frozen=True)
class Submission:
    """Ids of one task that are placed alike. Each needs a worker on each of its nodes, spares included."""

    name: str  # unique in the work directory: the job's id and the task's name
    task_name: str
    task_ids: Sequence[int]
    argv: Sequence[str]  # starts a worker in the setup's folder. It lacks the id
    log_folder: str  # for the scheduler's own output, relative to the setup's folder
    resources: Resources
    _: KW_ONLY
    cluster: str | None = None  # as in Placement
    warning_s: float | None = None  # as in Request
    mounts: Sequence[str] | None = None  # if given, the backend itself starts the worker in resources["image"]
    joins: bool = False  # it adds nodes to an id that is running, and has a name of its own

    def command(self, task_id: int, allocation: str | None = None) -> list[str]:
        """For a worker whose NodeEnvironment tells nothing. Those of one id share a unique `allocation`."""
        argv = [*self.argv, str(task_id), "--redirect_output"]
        return argv if allocation is None else [*argv, "--allocation", allocation]


@dataclass(frozen=True)
class Preview:
    """What `sis plan` shows of a submission."""

    command: Sequence[str]
    _: KW_ONLY
    script: str = ""  # for the command's stdin
    place: str = ""  # the partition, queue or hosts
    env: Mapping[str, str] = field(default_factory=dict)  # what the backend and that place give the task


@dataclass(frozen=True)
class Handle:
    """Names a submitted task id. It is made from the records, so any manager has it, however the last one ended."""

    name: str  # as in Submission. Empty if a worker asks, which does so about an allocation
    task_id: int
    _: KW_ONLY
    task_name: str = ""
    log_folder: str = ""
    colleague: str | None = None  # who submitted it, unless this user did
    cluster: str | None = None
    work_dir: str | None = None  # its real path on the submitter's host
    # Of the last submission in the submit log, which may be an earlier one:
    receipt: Any = None  # what `submit` returned
    rqmt: Mapping[str, Any] = field(default_factory=dict)
    used: Sequence[str | None] = ()  # for each attempt so far, the allocation that ran it
    # If the question is about one allocation:
    allocation: str | None = None
    host: str = ""  # of its first worker
    uid: int | None = None  # likewise
    time: float = 0  # when that started, or else when it was submitted; by the clock of another host
    missing_s: float | None = None  # how long it has been UNLISTED. If given, one more such answer is final


class QueueState(enum.Enum):
    QUEUED = s.STATE_QUEUE
    RUNNING = s.STATE_RUNNING
    STUCK = s.STATE_QUEUE_ERROR  # it stays in the queue until somebody sees to it
    ENDED = "ended"  # surely
    REJECTED = "rejected"  # it ended before it started, and so would a new submission
    UNLISTED = "unlisted"  # it has ended, or it lives where the backend does not know to look
    NO_ANSWER = "no answer"  # for now. The task keeps its state
    CANNOT_TELL = "cannot tell"  # asking again will not help. Heartbeats decide, or the user


@dataclass(frozen=True)
class Answer:
    """To a poll."""

    state: QueueState
    reason: str = ""  # why it waits, how it ended, or why the backend cannot tell

    @property
    def is_listed(self) -> bool:
        return self.state in (QueueState.QUEUED, QueueState.RUNNING, QueueState.STUCK)


@dataclass(frozen=True)
class Allocation:
    """The resources in which a worker finds itself."""

    id: str  # equal on all its nodes, and different after a requeue
    hosts: Sequence[str] = ()
    end_time: float | None = None
    node_name: str | None = None  # this host's, as the scheduler knows it
    cpus: int | None = None  # on its smallest node


@dataclass(frozen=True)
class Finding:
    """One line of `sis doctor`."""

    level: Literal["ok", "warning", "error"]  # an error will keep tasks from running
    text: str
    remedy: str = ""


def ok(text: str) -> Finding:
    return Finding("ok", text)


def warning(text: str, remedy: str) -> Finding:
    return Finding("warning", text, remedy)


def error(text: str, remedy: str) -> Finding:
    return Finding("error", text, remedy)
