"""Our own files in a job folder. docs/reference/work-directory.md specifies them."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from sisyphus.base.copies import Origin
from sisyphus.base.process import ProcessId
from sisyphus.base.versioned_json import build

Rqmt = dict[str, Any]


class Cause(str, enum.Enum):
    """Why an attempt ended."""

    SUCCEEDED = "succeeded"
    FAILED = "failed"
    INTERRUPTED = "interrupted"  # by a signal, a memory kill or sys.exit
    LOST = "lost"  # its worker or one of its nodes vanished
    NEVER_STARTED = "never_started"  # the engine was done with it before any worker wrote a log
    NOT_RUN = "not_run"  # its worker started, but had to give up before calling the task
    WITHDRAWN = "withdrawn"  # it was still waiting inside a manager that ended

    @property
    def is_false_start(self) -> bool:
        return self in (Cause.NEVER_STARTED, Cause.NOT_RUN)

    @property
    def ran(self) -> bool:
        return not self.is_false_start and self is not Cause.WITHDRAWN


class Step(str, enum.Enum):
    """What follows an attempt."""

    DONE = "done"
    SUBMIT = "submit"
    FAIL = "fail"
    PAUSE = "pause"  # until somebody needs more of it


class CheckpointLayout(NamedTuple):
    """How a training names its checkpoints. Without a pattern they are output/checkpoints/step-N."""

    pattern: str | None = None
    complete: Sequence[str] = ()  # what a checkpoint holds once it is whole
    world_size: int = 1


class RecoveryRules(NamedTuple):
    """What a user's Recovery asks of the supervisor. Times are in seconds."""

    retries: int = 0  # of failures, since the last new checkpoint
    after: float = 0
    hang_timeout: float | None = None
    startup_timeout: float | None = None
    warning: float = 60
    grace: float | None = None
    node_faults: Sequence[str] = ()
    avoid_for: float = 3600
    standby: bool = False
    skips_first_pause: bool = False  # of those since the last progress


class Policy(NamedTuple):
    """How often a task may run again."""

    resumable: bool = False
    tries: int = 1
    max_resubmissions: int = 3
    continuable: bool = False
    checkpoints: CheckpointLayout | None = None  # where progress shows
    recovery: RecoveryRules | None = None
    done_file: str | None = None  # in the job's folder
    sizes: Sequence[int] = ()  # the numbers of nodes on which an elastic task can run, the smallest first
    pause_at: int | None = None  # the step of a training beyond which nothing needs it

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "Policy":
        kinds = {"checkpoints": CheckpointLayout, "recovery": RecoveryRules}
        return build(cls, data | {name: build(kind, data[name]) for name, kind in kinds.items() if data.get(name)})


class Intent(NamedTuple):
    """Written before the engine is called, so that no submission is unknown to the next manager."""

    submitter: ProcessId
    engine: str  # its kind, such as "local"
    engine_key: str | None  # its name in an EngineSelector
    asked: Rqmt  # by the recipe
    raised: Rqmt  # after earlier attempts ran out
    rqmt: Rqmt  # as submitted
    policy: Policy
    completed_fraction: float | None
    time: float
    origin: Origin | None = None
    cluster: str | None = None  # to which it goes, if the engine knows a name
    work_dir: str | None = None  # its real path on the submitter's host, from which a scheduler's tag is made
    notify_on: Sequence[str] = ()  # what its submitter wanted to hear of, so that a later manager can tell it

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "Intent":
        parts = {"submitter": ProcessId(**data["submitter"]), "policy": Policy.parse(data["policy"])}
        return build(cls, data | parts | {"origin": Origin.within(data)})


class Claim(NamedTuple):
    """Whoever publishes it owns the attempt. Without an allocation it only keeps workers out."""

    allocation: str | None
    engine: str
    process: ProcessId
    nodes: int
    gpus: str
    time: float
    spares: int = 0
    origin: Origin | None = None
    sizes: Sequence[int] = ()  # as in Policy. Then `nodes` is what this allocation has, which may be less than the last

    @property
    def workers(self) -> int:
        return self.nodes + self.spares

    @property
    def has_registry(self) -> bool:
        return self.workers > 1 or bool(self.sizes)

    @property
    def survives_losses(self) -> bool:
        return self.spares > 0 or bool(self.sizes)

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "Claim":
        return build(cls, data | {"process": ProcessId(**data["process"]), "origin": Origin.within(data)})


class JoinRequest(NamedTuple):
    """The intent to submit more nodes for an attempt that runs short of them."""

    name: str  # of its submission
    submitter: ProcessId
    nodes: int
    min_nodes: int
    time: float

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "JoinRequest":
        return build(cls, data | {"submitter": ProcessId(**data["submitter"])})


class Outcome(NamedTuple):
    cause: Cause
    detail: str = ""
    log: str | None = None  # the file in the job folder that shows it best
    out_of_memory: bool = False
    planned: bool = False  # it stopped because it was warned of its time limit
    hung: bool = False
    faulty_host: str | None = None  # by one of the user's rules
    resizing: bool = False  # it stopped to go on with another number of nodes
    lasting: bool = False  # the task could not start, and would not at another try

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "Outcome":
        return build(cls, data | {"cause": Cause(data["cause"])})


class Verdict(NamedTuple):
    outcome: Outcome
    marker: str | None  # the original's marker that it calls for: "finished" or "error"
    step: Step
    time: float
    checkpoint: int | None = None  # the step of the newest whole one

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "Verdict":
        return build(cls, data | {"outcome": Outcome.parse(data["outcome"]), "step": Step(data["step"])})


class Restart(NamedTuple):
    """How a generation ended that another followed in the same allocation."""

    outcome: Outcome
    checkpoint: int | None
    time: float
    generation: int = 0

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "Restart":
        return build(cls, data | {"outcome": Outcome.parse(data["outcome"])})


class Heartbeat(NamedTuple):
    beat: int

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "Heartbeat":
        return build(cls, data)


class Progress(NamedTuple):
    step: float
    total: float | None


class UsableSizes(NamedTuple):
    """The numbers of nodes among which a script can divide its batch."""

    nodes: Sequence[int]


class OutputSizes(NamedTuple):
    """What a finished task left, by name under output/: bytes, -1 for a folder, None if it wrote nothing."""

    host: str
    sizes: dict[str, int | None]
    time: float
