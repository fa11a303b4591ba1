"""What the scheduler hears, and what it asks for. Jobs appear by id, so a logged list of these replays a run."""

import json
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from sisyphus.attempts.policy import Status
from sisyphus.global_constants import STATE_ERROR


class Need(NamedTuple):
    """Something to wait for. Its key is a job's id if that job's end satisfies it."""

    key: Hashable
    creator: str | None  # the job to run for it
    horizon: int | None = None  # the step up to which that job must train; None is its end


# Events


class Started(NamedTuple):
    """From now on jobs may be set up and submitted."""


class TargetAdded(NamedTuple):
    target: int
    needs: Sequence[Need]


class NeedsFound(NamedTuple):
    job: str
    needs: Sequence[Need]


class Available(NamedTuple):
    key: Hashable


class Ready(NamedTuple):
    """All inputs exist, and update() adds no more."""

    job: str
    has_folder: bool
    held: bool


class WasSetUp(NamedTuple):
    job: str


class TasksListed(NamedTuple):
    job: str
    id_counts: Sequence[int]


class Observed(NamedTuple):
    job: str
    step: int
    statuses: Mapping[int, Status]


class HoldChanged(NamedTuple):
    job: str
    held: bool


class Finished(NamedTuple):
    job: str


class Broken(NamedTuple):
    """The job cannot even be submitted."""

    job: str
    why: str
    state: str = STATE_ERROR


class Cleared(NamedTuple):
    job: str


Event = (
    Started
    | TargetAdded
    | NeedsFound
    | Available
    | Ready
    | WasSetUp
    | TasksListed
    | Observed
    | HoldChanged
    | Finished
    | Broken
    | Cleared
)

# Actions


class Inspect(NamedTuple):
    """Answered by Finished or NeedsFound."""

    job: str


class Prepare(NamedTuple):
    """Answered by NeedsFound or Ready."""

    job: str


class SetUp(NamedTuple):
    """Answered by WasSetUp."""

    job: str


class ListTasks(NamedTuple):
    """Answered by TasksListed."""

    job: str


class Observe(NamedTuple):
    """Answered by Observed, for every id of the step."""

    job: str
    step: int


class Submit(NamedTuple):
    job: str
    step: int
    task_ids: Sequence[int]
    why: str


class MarkFinished(NamedTuple):
    """Answered by Finished."""

    job: str


class ReachTarget(NamedTuple):
    target: int


class Announce(NamedTuple):
    job: str
    state: str
    before: str | None


Action = Inspect | Prepare | SetUp | ListTasks | Observe | Submit | MarkFinished | ReachTarget | Announce


def trace_line(event: Event, actions: Sequence[Action]) -> str:
    def record(one: Event | Action) -> dict[str, Any]:
        return {"type": type(one).__name__, **one._asdict()}

    return json.dumps({"event": record(event), "actions": [record(action) for action in actions]}, default=str)
