"""The base class of engines, and the selector that routes tasks between several."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from sisyphus import global_settings as gs
from sisyphus.backend import requirements
from sisyphus.base import measuring, notices, units
from sisyphus.base.errors import BadValue, UserError
from sisyphus.base.process import ProcessId, user_name
from sisyphus.store.records import Claim, Intent, Outcome, Rqmt
from sisyphus.store.task_files import History, TaskFiles
from sisyphus.task import files_of, origin_of, typed_rqmt

if TYPE_CHECKING:
    from sisyphus.task import Task

__all__ = ["DeferSubmission", "EngineBase", "EngineSelector"]

_LISTING_LAG_S = 5
NEVER_LISTED = "never listed"  # it has ended long ago, or it lives where this engine does not know to look

_engine: EngineBase | None = None


class DeferSubmission(Exception):
    """Raised by `submit_call` to be asked again later, without using up a retry."""


class Refused(UserError):
    """The engine can never run this task."""


class Allocation(NamedTuple):
    """The resources in which a worker finds itself."""

    id: str  # equal on all its nodes, and different after a requeue
    hosts: Sequence[str] = ()
    end_time: float | None = None
    node_name: str | None = None  # this host's, as the scheduler knows it
    cpus: int | None = None  # on its smallest node


class Call(NamedTuple):
    """A worker command, with what `submit_call` is told about it."""

    argv: list[str]
    logpath: str
    name: str
    task_name: str


class Preview(NamedTuple):
    """What a submission would be."""

    place: str  # the partition, queue or hosts; empty if the engine has no such choice
    env: Mapping[str, str]  # what the engine and that place give the task
    command: Sequence[str]  # what the engine would execute
    script: str = ""  # and send to its stdin


class FoundWorker(NamedTuple):
    """A worker that some other manager started."""

    process: ProcessId
    gpus: str


class Submitted(NamedTuple):
    """By whom a task id was last submitted, and where to. What the records do not say is None."""

    name: str | None  # a worker does not know its task's
    task_id: int
    uid: int | None = None
    kind: str | None = None  # of the engine
    cluster: str | None = None
    work_dir: str | None = None

    @classmethod
    def of(cls, name: str | None, files: TaskFiles, history: History) -> Submitted:
        intent = history.last_intent
        if intent is None:
            return cls(name, files.task_id, files.last_submitter() if history.submissions else None)
        if files.copied_from(intent) is not None:
            return cls(name, files.task_id)
        cluster = _cluster_of(intent, history)
        return cls(name, files.task_id, intent.submitter.uid, intent.engine, cluster, intent.work_dir)

    @property
    def colleague(self) -> str | None:
        """The submitter's name, unless that is this user."""
        return None if self.uid is None or self.uid == os.getuid() else user_name(self.uid)


def _cluster_of(intent: Intent, history: History) -> str | None:
    """Where it was meant to go, unless Slurm's reply to the same request named another cluster, as in "123;gpu"."""
    entry = history.submissions[-1] if history.submissions and intent.engine == "slurm" else {}
    is_same = all(entry.get(key) == intent.rqmt.get(key) for key in ("partition", "sbatch_args"))
    match entry.get("engine_info"):
        case [[_, str(job)], *_] if is_same and ";" in job:
            return job.partition(";")[2]
    return intent.cluster


class EngineBase:
    """Decides where tasks run. docs/engines/own-engine.md shows how to write one."""

    # A subclass defines these seven.

    def start_engine(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define start_engine().")

    def stop_engine(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define stop_engine().")

    def reset_cache(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define reset_cache().")

    def get_default_rqmt(self, task: Task) -> Rqmt:
        raise NotImplementedError(f"{type(self).__name__} must define get_default_rqmt().")

    def get_task_id(self, task_id: int | None) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define get_task_id().")

    def task_state(self, task: Task, task_id: int) -> str:
        raise NotImplementedError(f"{type(self).__name__} must define task_state().")

    def submit_call(
        self, call: list[str], logpath: str, rqmt: Rqmt, name: str, task_name: str, task_ids: list[int]
    ) -> tuple[str, Any]:
        raise NotImplementedError(f"{type(self).__name__} must define submit_call().")

    # It may define these.

    def init_worker(self, task: Task) -> None:
        """Runs in the task's process, before the environment is cleaned."""

    def get_task_termination_info(self, task: Task, task_id: int, submit_info: Rqmt) -> dict[str, Any]:
        """What the engine knows about the last attempt's end, such as `out_of_time` and `out_of_memory`."""
        return {}

    def get_job_used_resources(self, current_process: Any) -> dict[str, float]:
        return measuring.measure(current_process)

    def get_job_node_hostnames(self) -> list[str]:
        from sisyphus import runtime

        return runtime.job_nodes()

    def gpus_per_node(self, nodes: int = 1) -> int:
        """The most GPUs that a task on this many nodes can have on each, as far as the engine knows."""
        return 0

    # It inherits these.

    def get_used_engine(self, name: str) -> EngineBase:
        return self

    def get_used_engine_by_rqmt(self, rqmt: Rqmt) -> EngineBase:
        return self

    def get_rqmt(self, task: Task, task_id: int, update: bool = True) -> Rqmt:
        """The requirements with which this id would be submitted now."""
        return requirements.requirements(self, task, task_id, files_of(task, task_id).history(), update).final

    def submit(self, task: Task) -> None:
        """Submits the ids of `task` that are ready to run."""
        from sisyphus.manager.submitter import submit_ready_ids

        submit_ready_ids(self, task)

    # The rest is private. It is what our own engines add to the original's interface.

    _sis_capabilities = frozenset({"multi_node_slots"})  # which a site's own engine may well know
    _sis_queue_dies_with_manager = False
    _sis_submits_in_thread = False  # `submit_call` may hang, and is safe beside the manager's other calls
    _sis_cancel_kills = False  # `_sis_cancel` leaves a running task no time to save

    @property
    def _sis_kind(self) -> str:
        return type(self).__name__

    def _sis_route(self, rqmt: Rqmt) -> tuple[str | None, EngineBase]:
        """The engine that takes a task, and its name in a selector. Through nested selectors that is "outer/inner"."""
        return None, self

    def _sis_members(self) -> dict[str | None, EngineBase]:
        return {None: self}

    def _sis_last_used(self, task: Task, history: History) -> EngineBase:
        """The member that had the task last. A hook may have chosen it, and the recipe may have changed since."""
        intent = history.last_intent
        key = intent.engine_key if intent else history.submissions[-1].get("engine") if history.submissions else None
        members = self._sis_members()
        member = members.get(key) or self._sis_route(typed_rqmt(task))[1]
        if intent is None:
            return member
        # A setup that shares work/ may give its engines other names.
        of_its_kind = (one for one in (member, *members.values()) if one._sis_kind == intent.engine)
        return next((one._sis_on(_cluster_of(intent, history)) for one in of_its_kind), member)

    def _sis_cluster_for(self, rqmt: Rqmt) -> str | None:
        """The name of the cluster to which a request goes that has been through `_sis_fit`."""
        return None

    def _sis_on(self, cluster: str | None) -> EngineBase:
        """This engine, speaking to that cluster if it can."""
        return self

    def _sis_node_count(self, rqmt: Rqmt) -> int:
        return units.node_count(rqmt)

    def _sis_worker_count(self, rqmt: Rqmt) -> int:
        """How many workers to start: one for each node and one for each spare."""
        return self._sis_node_count(rqmt) + units.spare_count(rqmt)

    def _sis_fit(self, task: Task, rqmt: Rqmt, asked: Rqmt) -> Rqmt:
        """Returns the request to submit, or raises Refused. What exceeds `asked` was raised and may be capped."""
        if (slots := int(rqmt.get("multi_node_slots") or 1)) > 1:
            message = (
                f"task {task.name()!r} has multi_node_slots={slots}, but on {type(self).__name__} only one worker runs "
                "it, and any others leave. Let the task start its processes on the other hosts itself, "
                "or derive the engine from SlurmEngine, which runs one worker on each."
            )
            notices.warn("one worker", message, origin_of(task))
        return rqmt

    def _sis_preview(self, call: Call, task_ids: Sequence[int], rqmt: Rqmt) -> Preview:
        """For a request that has been through `_sis_fit`. It writes and submits nothing."""
        return Preview("", {}, call.argv)

    def _sis_room_for(self, rqmt: Rqmt, task_ids: list[int]) -> list[int]:
        """The ids that one `submit_call` may have right now."""
        return task_ids

    def _sis_bundle_size(self, rqmt: Rqmt) -> int:
        """How many task ids with these requirements should share an allocation."""
        return 1

    def _sis_submit_bundle(self, members: Sequence[tuple[Call, int]], rqmt: Rqmt) -> list[tuple[str, Any]]:
        """What `submit_call` would return, for each member."""
        return [self.submit_call(c.argv, c.logpath, rqmt, c.name, c.task_name, [task_id]) for c, task_id in members]

    def _sis_look_for(self, submitted: Submitted) -> None:
        """Comes before questions about a task id, so that the engine can ask beyond this user's own jobs."""

    def _sis_why_unseen(self, submitted: Submitted) -> str:
        """Why the submission may be alive although `task_state` does not know it. Empty if it cannot be."""
        if submitted.colleague is not None:  # an engine written for the original lists its caller's jobs
            return f"it was submitted by {submitted.colleague}, whose jobs {type(self).__name__} may not list"
        return ""

    def _sis_would_list(self, intent: Intent, unlisted_s: float) -> bool:
        """Whether `task_state` is by now sure to know this submission, if it is still there."""
        if unlisted_s >= _LISTING_LAG_S:
            self.reset_cache()
        return unlisted_s >= _LISTING_LAG_S

    def _sis_state_of(self, claim: Claim, submitted: Submitted) -> str | None:
        """That of the claim's allocation: unknown if it has ended, NEVER_LISTED, or None for "cannot tell"."""
        return None

    def _sis_expect_end(self, submit_info: Rqmt, task_id: int) -> None:
        """Announces a call of `get_task_termination_info`, so that many can be answered by one query."""

    def _sis_explain_no_start(self, submit_info: Rqmt, task_id: int, outcome: Outcome) -> Outcome:
        """Adds what the engine knows about why a submission ended without a worker."""
        return outcome

    def _sis_explain_loss(self, claim: Claim, outcome: Outcome) -> Outcome:
        """Adds what the engine knows about why an allocation ended."""
        return outcome

    def _sis_was_cancelled(self, files: TaskFiles, history: History) -> bool:
        """Whether someone ended the last submission with the scheduler's own command. Workers ask too."""
        return False

    def _sis_why_waiting(self, task: Task, task_id: int) -> str:
        return ""

    def _sis_adopt(self, name: str, task_id: int, rqmt: Rqmt, workers: Sequence[FoundWorker]) -> None:
        """Takes note of a task that was found running."""

    def _sis_cancel(self, name: str, task_ids: Sequence[int]) -> None:
        raise UserError(f"{type(self).__name__} cannot cancel tasks. Cancel {name} with the scheduler's own command.")

    def _sis_reports_end_of(self, name: str, task_id: int) -> bool:
        """Whether `_sis_changes` will announce this id, so that nobody needs to poll it."""
        return False

    def _sis_event_sources(self) -> list[int]:
        """File descriptors that become readable when `_sis_changes` has news."""
        return []

    def _sis_changes(self) -> list[tuple[str, int]]:
        """The task names and ids whose state has changed. It must not block."""
        return []

    def _sis_allocation(self) -> Allocation | None:
        """In a worker: read from the scheduler's variables."""
        return None

    def _sis_is_requeue_of(self, claim: Claim) -> bool:
        """In a worker: whether the scheduler started it in place of the claim's."""
        return False

    def _sis_requeue(self, rqmt: Rqmt) -> str | None:
        """In a worker: asks for its allocation to be queued again, and says what came of that."""
        return None

    def _sis_release(self, claim: Claim, keep_chain: bool = False) -> None:
        """Ends an allocation that has lost a node, and so may not end by itself, and the jobs chained to it."""

    def _sis_launcher_environment(self) -> Mapping[str, str]:
        """In a worker: the variables that the scheduler's own launcher needs."""
        return {}

    def _sis_environment(self, rqmt: Rqmt) -> Mapping[str, str]:
        """In a worker: the variables that this engine gives to the task."""
        return {}


class EngineSelector(EngineBase):
    """Routes each task by `rqmt["engine"]`, which is "short" for a mini task."""

    def __init__(self, engines: dict[str, EngineBase], default_engine: str) -> None:
        self.engines = engines
        self.default_engine = default_engine
        self.get_used_engine(default_engine)

    def get_used_engine(self, name: str) -> EngineBase:
        if name not in self.engines:
            raise BadValue(
                f"The EngineSelector has no engine {name!r}, only {', '.join(map(repr, self.engines))}. "
                "Add it in settings.py, or change the task's rqmt[\"engine\"]. Mini tasks need one named 'short'."
            )
        return self.engines[name]

    def get_used_engine_by_rqmt(self, rqmt: Rqmt) -> EngineBase:
        return self.get_used_engine(rqmt.get("engine", self.default_engine))

    def _distinct(self) -> list[EngineBase]:
        return list({id(engine): engine for engine in self.engines.values()}.values())

    def start_engine(self) -> None:
        for engine in self._distinct():
            engine.start_engine()

    def stop_engine(self) -> None:
        for engine in self._distinct():
            engine.stop_engine()

    def reset_cache(self) -> None:
        for engine in self._distinct():
            engine.reset_cache()

    def get_default_rqmt(self, task: Task) -> Rqmt:
        return self.get_used_engine_by_rqmt(typed_rqmt(task)).get_default_rqmt(task)

    def get_task_id(self, task_id: int | None) -> int:
        return self.get_used_engine(self.default_engine).get_task_id(task_id)

    def task_state(self, task: Task, task_id: int) -> str:
        return self._sis_last_used(task, files_of(task, task_id).history()).task_state(task, task_id)

    def submit_call(
        self, call: list[str], logpath: str, rqmt: Rqmt, name: str, task_name: str, task_ids: list[int]
    ) -> tuple[str, Any]:
        key, engine = self._sis_route(rqmt)
        return engine.submit_call(with_engine_key(call, key), logpath, rqmt, name, task_name, task_ids)

    def gpus_per_node(self, nodes: int = 1) -> int:
        return self.get_used_engine(self.default_engine).gpus_per_node(nodes)

    def _sis_route(self, rqmt: Rqmt) -> tuple[str | None, EngineBase]:
        chosen = self.get_used_engine_by_rqmt(rqmt)
        inner_key, engine = chosen._sis_route(rqmt)
        return _nested_key(next(key for key, one in self.engines.items() if one is chosen), inner_key), engine

    def _sis_members(self) -> dict[str | None, EngineBase]:
        found = [
            (key, inner_key, engine)
            for key, member in self.engines.items()
            for inner_key, engine in member._sis_members().items()
        ]
        # Earlier releases named an engine by its inner key alone, in records and in the commands of queued workers.
        members: dict[str | None, EngineBase] = {inner_key: engine for _, inner_key, engine in found if inner_key}
        return members | {_nested_key(key, inner_key): engine for key, inner_key, engine in found}


def _nested_key(key: str, inner_key: str | None) -> str:
    return key if inner_key is None else f"{key}/{inner_key}"


def with_engine_key(call: list[str], key: str | None) -> list[str]:
    if key is None or gs.CMD_WORKER not in call:
        return call
    behind = call.index(gs.CMD_WORKER) + 1
    return [*call[:behind], "--engine", key, *call[behind:]]


def process_engine() -> EngineBase:
    global _engine
    if _engine is None:
        engine = gs.engine()
        if not isinstance(engine, EngineBase):
            raise UserError(f"engine() in settings.py returned {engine!r}. It must return an engine object.")
        _engine = engine
    return _engine
