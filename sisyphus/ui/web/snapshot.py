"""The graph and its states at one moment. Pages are made in the server's threads, so none calls a job's hooks."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from sisyphus import global_constants as s
from sisyphus.base.errors import describe_denial
from sisyphus.graph import OutputTarget
from sisyphus.job import Job
from sisyphus.job_path import AbstractPath, availability_hook
from sisyphus.jobs.selection.results import CheckpointResults
from sisyphus.manager.events import Status
from sisyphus.manager.scheduler import FAILED
from sisyphus.model.job_parts import folder_of
from sisyphus.task import Task
from sisyphus.views.naming import aliases, is_output, output_name

NOT_NEEDED = "not needed"  # unfinished, but only finished jobs use it

# The colour of each state, the most urgent first.
TONES = {
    **dict.fromkeys((*FAILED, s.STATE_QUEUE_ERROR, s.STATE_INACCESSIBLE, s.STATE_INPUT_MISSING), "failed"),
    s.STATE_RUNNING: "running",
    s.STATE_QUEUE: "queued",
    s.STATE_INTERRUPTED_RESUMABLE: "queued",
    s.STATE_HOLD: "held",
    s.STATE_RUNNABLE: "ready",
    s.STATE_WAITING: "waiting",
    s.STATE_FINISHED: "finished",
    s.STATE_INPUT_PATH: "finished",
    NOT_NEEDED: "waiting",
}
_URGENCY = {state: rank for rank, state in enumerate(TONES)}


def urgency(state: str) -> int:
    return _URGENCY.get(state, 0)


class Seen(NamedTuple):
    """What the thread that may call a job's hooks has found out."""

    state: str
    reason: str = ""
    task: Task | None = None  # the first unfinished one
    ids: Mapping[int, Status] = MappingProxyType({})  # of that task
    info: str | None = None  # from the job's info()
    fraction: float | None = None  # from its completed_fraction()


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    job: Job
    id: str
    names: list[str]  # its aliases and its display name
    seen: Seen
    paths: list[AbstractPath]  # its inputs
    inputs: list["Node"] = dataclasses.field(default_factory=list)
    users: list["Node"] = dataclasses.field(default_factory=list)
    outputs: list[str] = dataclasses.field(default_factory=list)  # the names under which it is registered
    depth: int = 0  # the longest chain of jobs before it

    @property
    def state(self) -> str:
        return self.seen.state

    @property
    def kind(self) -> str:
        return type(self.job).__name__

    @property
    def short_id(self) -> str:
        return self.id.rpartition("/")[2]

    @property
    def name(self) -> str:
        return next(iter(self.names), self.short_id)


class Output(NamedTuple):
    name: str
    paths: list[AbstractPath]
    makers: list[Node]


class Snapshot:
    def __init__(self, known: Mapping[Job, Seen], targets: Sequence[OutputTarget]) -> None:
        self.nodes = _connected(known)
        self.outputs = [
            Output(output_name(target), target.required_full_list, self._makers(target.required_full_list))
            for target in filter(is_output, targets)
        ]
        for output in self.outputs:
            for node in output.makers:
                node.outputs.append(output.name)

    def _makers(self, paths: Iterable[AbstractPath]) -> list[Node]:
        ids = sorted({path.creator._sis_id() for path in paths if path.creator is not None})
        return [self.nodes[job_id] for job_id in ids if job_id in self.nodes]

    @functools.cached_property
    def missing_inputs(self) -> dict[str, list[Node]]:
        """Files that no job makes and that do not exist, with the jobs that wait for them."""
        users = {file: list[Node]() for output in self.outputs for file in outside_files(output.paths)}
        for node in self.nodes.values():
            for file in outside_files(node.paths) if node.state == s.STATE_WAITING else ():
                users.setdefault(file, []).append(node)
        return {file: nodes for file, nodes in users.items() if not os.path.exists(file)}

    @functools.cached_property
    def blocked(self) -> set[Node]:
        """The jobs that cannot finish until someone steps in."""
        failed = [node for node in self.nodes.values() if TONES.get(node.state) == "failed"]
        starved = [node for nodes in self.missing_inputs.values() for node in nodes]
        return reach([*failed, *starved], "users", through=s.STATE_WAITING)


def outside_files(paths: Iterable[AbstractPath]) -> list[str]:
    """Those that no job makes, and that are available when they exist."""
    return [path.get_path() for path in paths if path.creator is None and availability_hook(path) is None]


def _connected(known: Mapping[Job, Seen]) -> dict[str, Node]:
    """By id, each after its inputs. It adds the jobs behind finished ones, at which nobody has looked."""
    nodes: dict[str, Node] = {}
    begun: dict[str, Node] = {}
    stack = sorted(known, key=Job._sis_id, reverse=True)
    while stack:
        job = stack.pop()
        job_id = job._sis_id()
        if job_id not in begun:
            paths = _inputs_of(job)
            names = [str(name) for name in (*aliases(job), job._sis_vis_name) if name]
            begun[job_id] = Node(job, job_id, names, known.get(job) or _by_its_marker(job), paths)
            stack += [job, *sorted((p.creator for p in paths if p.creator is not None), key=Job._sis_id, reverse=True)]
        elif job_id not in nodes:
            node = nodes[job_id] = begun[job_id]
            made_by = sorted({path.creator._sis_id() for path in node.paths if path.creator is not None})
            node.inputs = [nodes[one] for one in made_by if one in nodes]
            for source in node.inputs:
                source.users.append(node)
                node.depth = max(node.depth, source.depth + 1)
    return nodes


def _inputs_of(job: Job) -> list[AbstractPath]:
    """With the evaluations that a collection has gathered so far. Each copy is one step: another thread may add."""
    paths = list(job._sis_inputs)
    collections = [path for path in paths if isinstance(path, CheckpointResults)]
    gathered = [
        path for one in collections for step in one._targets.copy().values() for path in step.required_full_list
    ]
    return list({*paths, *gathered}) if gathered else paths


def _by_its_marker(job: Job) -> Seen:
    try:
        return Seen(s.STATE_FINISHED if job._sis_is_finished or folder_of(job).is_finished() else NOT_NEEDED)
    except PermissionError as error:
        return Seen(s.STATE_INACCESSIBLE, describe_denial(error))


def reach(start: Iterable[Node], along: str, through: str | None = None) -> set[Node]:
    """These jobs, and all that `along` ("inputs" or "users") leads to; with `through`, only jobs in that state."""
    found = set(start)
    stack = list(found)
    while stack:
        for node in getattr(stack.pop(), along):
            if node not in found and through in (None, node.state):
                found.add(node)
                stack.append(node)
    return found


def by_urgency(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: (urgency(node.state), node.depth, node.name))
