"""The original's interface to engines, and the choice between several."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from sisyphus import global_settings as gs
from sisyphus.backend import Backend, DeferSubmission, Handle, QueueState, Resources, Submission
from sisyphus.backend.handles import handle_of
from sisyphus.base import measuring
from sisyphus.base.errors import BadValue, UserError
from sisyphus.store.records import Rqmt
from sisyphus.store.task_files import History
from sisyphus.task import files_of, typed_rqmt

if TYPE_CHECKING:
    from sisyphus.task import Task

__all__ = ["DeferSubmission", "EngineBase", "EngineSelector"]

_engine: EngineBase | None = None
_passing: ContextVar[Submission | Handle | None] = ContextVar("passing", default=None)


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
        from sisyphus.backend.requirements import requirements

        return requirements(self, task, task_id, files_of(task, task_id).history(), update).final

    def submit(self, task: Task) -> None:
        """Submits the ids of `task` that are ready to run."""
        from sisyphus.manager.outbox import submit_ready_ids

        submit_ready_ids(self, task)


class BackendEngine(EngineBase):
    """Gives a backend the original's methods, for recipes to call and for a site to override."""

    def __init__(self, backend: Backend, default_rqmt: Rqmt | None = None) -> None:
        self._backend = backend
        self.default_rqmt = dict(backend.default_rqmt) if default_rqmt is None else default_rqmt

    def start_engine(self) -> None:
        self._backend.start()

    def stop_engine(self) -> None:
        self._backend.stop()

    def reset_cache(self) -> None:
        self._backend.refresh()

    def get_default_rqmt(self, task: Task) -> Rqmt:
        return self.default_rqmt

    def get_task_id(self, task_id: int | None) -> int:
        return self._backend.node().task_id() if task_id is None else task_id

    def gpus_per_node(self, nodes: int = 1) -> int:
        return self._backend.gpus_per_node(nodes)

    def task_state(self, task: Task, task_id: int) -> str:
        handle = _passing.get()
        if not isinstance(handle, Handle) or (handle.name, handle.task_id) != (task.task_name(), task_id):
            files = files_of(task, task_id)
            handle = handle_of(self._backend.kind, task, files, files.history())
        answer = self._backend.poll(handle)
        if answer.is_listed:
            return str(answer.state.value)
        return gs.STATE_QUEUE if answer.state is QueueState.NO_ANSWER else gs.STATE_UNKNOWN

    def submit_call(
        self, call: list[str], logpath: str, rqmt: Rqmt, name: str, task_name: str, task_ids: list[int]
    ) -> tuple[str, Any]:
        submission = Submission(name, task_name, task_ids, call, logpath, Resources(rqmt))
        if isinstance(ours := _passing.get(), Submission):
            has_own_avoid = rqmt.get("avoid") != ours.resources.get("avoid")
            resources = Resources(rqmt, avoid=None if has_own_avoid else ours.resources.avoid)
            submission = dataclasses.replace(
                submission, resources=resources, cluster=ours.cluster, warning_s=ours.warning_s, mounts=ours.mounts
            )
        return self._backend.kind, self._backend.submit(submission)

    def get_task_termination_info(self, task: Task, task_id: int, submit_info: Rqmt) -> dict[str, Any]:
        files = files_of(task, task_id)
        history = files.history()._replace(submissions=[submit_info])
        return self._backend.ending(handle_of(self._backend.kind, task, files, history)).usage()


@contextlib.contextmanager
def passing_through(value: Submission | Handle) -> Iterator[None]:
    """Carries what the original's signatures have no room for past a subclass's method, to its call of super()."""
    token = _passing.set(value)
    try:
        yield
    finally:
        _passing.reset(token)


def own_backend(engine: EngineBase) -> Backend | None:
    return engine._backend if isinstance(engine, BackendEngine) else None


def kind_of(engine: EngineBase) -> str:
    """Its name in records."""
    backend = own_backend(engine)
    return type(engine).__name__ if backend is None else backend.kind


def class_name_of(engine: EngineBase) -> str:
    """As settings.py has it."""
    return type(own_backend(engine) if type(engine) is BackendEngine else engine).__name__


class EngineSelector(EngineBase):
    """Routes each task by `rqmt["engine"]`, which is "short" for a mini task."""

    def __init__(self, engines: dict[str, Any], default_engine: str) -> None:
        """Each of `engines` is an EngineBase or a Backend."""
        wrapped = {id(one): BackendEngine(one) for one in engines.values() if isinstance(one, Backend)}
        self.engines: dict[str, EngineBase] = engines
        if wrapped:
            self.engines = {name: wrapped.get(id(one), one) for name, one in engines.items()}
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
        return last_used(self, task, files_of(task, task_id).history()).task_state(task, task_id)

    def submit_call(
        self, call: list[str], logpath: str, rqmt: Rqmt, name: str, task_name: str, task_ids: list[int]
    ) -> tuple[str, Any]:
        key, engine = route(self, rqmt)
        return engine.submit_call(with_engine_key(call, key), logpath, rqmt, name, task_name, task_ids)

    def gpus_per_node(self, nodes: int = 1) -> int:
        return self.get_used_engine(self.default_engine).gpus_per_node(nodes)


def route(engine: EngineBase, rqmt: Mapping[str, Any]) -> tuple[str | None, EngineBase]:
    """The engine that takes a task, and its name in a selector. Through nested selectors that is "outer/inner"."""
    if not isinstance(engine, EngineSelector):
        return None, engine
    chosen = engine.get_used_engine_by_rqmt(dict(rqmt))
    inner_key, member = route(chosen, rqmt)
    return _nested_key(next(key for key, one in engine.engines.items() if one is chosen), inner_key), member


def members(engine: EngineBase) -> dict[str | None, EngineBase]:
    """All that are no selectors, by the names that `route` gives them."""
    if not isinstance(engine, EngineSelector):
        return {None: engine}
    found = [(key, *inner) for key, one in engine.engines.items() for inner in members(one).items()]
    # Earlier releases named an engine by its inner key alone, in records and in the commands of queued workers.
    by_inner_key: dict[str | None, EngineBase] = {inner_key: member for _, inner_key, member in found if inner_key}
    return by_inner_key | {_nested_key(key, inner_key): member for key, inner_key, member in found}


def last_used(engine: EngineBase, task: Task, history: History) -> EngineBase:
    """The member that had the task last. A hook may have chosen it, and the recipe may have changed since."""
    intent = history.last_intent
    key = intent.engine_key if intent else history.submissions[-1].get("engine") if history.submissions else None
    known = members(engine)
    member = known.get(key) or route(engine, typed_rqmt(task))[1]
    if intent is None:
        return member
    # A setup that shares work/ may give its engines other names.
    return next((one for one in (member, *known.values()) if kind_of(one) == intent.engine), member)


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
        if isinstance(engine, Backend):
            engine = BackendEngine(engine)
        if not isinstance(engine, EngineBase):
            raise UserError(f"engine() in settings.py returned {engine!r}. It must return an engine object.")
        _engine = engine
    return _engine
